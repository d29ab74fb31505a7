import * as fs from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { GgmlError } from "../errors.js";
import { attempt, statusOf } from "./files.js";

const open = promisify(fs.open);
const readv = promisify(fs.readv);
const close = promisify(fs.close);

/** One read must be under 2 GiB. */
const MAX_READ_BYTES = 2 ** 30;

/** Reads are gathered into one system call up to this size, and across gaps such as a file's padding. */
const MAX_GATHERED_BYTES = 2 ** 24;
const MAX_GAP_BYTES = 2 ** 14;

/** Receives the gaps. Nothing reads it, so all reads share it. */
const discarded = new Uint8Array(MAX_GAP_BYTES);

interface Request {
  readonly target: Uint8Array;
  readonly position: number;
  /** Settles the request as `read` does. */
  readonly resolve: (read: Promise<void>) => void;
}

/** The coarsest granularity of modification times that is allowed for. */
const MTIME_TICK_MILLISECONDS = 16;

/** Node warns when it collects an open FileHandle, so readers hold raw descriptors, which this closes on collection. */
const unclosed = new FinalizationRegistry<number>((descriptor) => fs.close(descriptor, () => {}));

/** Random access to a file. It keeps reading the same file if that is replaced, and fails if it is modified. */
export class FileReader {
  readonly path: string;
  readonly size: number;
  readonly #descriptor: number;
  readonly #modifiedAt: bigint;
  readonly #reads = new Set<Promise<void>>();
  #requests: Request[] = [];
  #closing: Promise<void> | undefined;

  private constructor(path: string, { size, mtimeNs }: fs.BigIntStats, descriptor: number) {
    this.path = path;
    this.size = Number(size);
    this.#modifiedAt = mtimeNs;
    this.#descriptor = descriptor;
    unclosed.register(this, descriptor, this);
  }

  static async open(path: string): Promise<FileReader> {
    // Checked before opening, since opening a pipe blocks until it has a writer.
    const kind = (await statusOf(path))?.kind;
    if (kind === "folder") throw new GgmlError("ARGUMENT", `${path} is a folder; name a file in it`);
    if (kind === "special") throw new GgmlError("ARGUMENT", `${path} is a pipe or a device; save it to a file first`);
    return attempt(`open ${path}`, async () => {
      const descriptor = await open(path, "r");
      const status = await settledStatus(descriptor).catch((error) =>
        close(descriptor).then(() => Promise.reject(error)),
      );
      return new FileReader(path, status, descriptor);
    });
  }

  /** Reads of neighbouring ranges that are asked for together become one, since each costs two thread switches. */
  read(target: Uint8Array, position: number): Promise<void> {
    return new Promise((resolve) => {
      if (this.#closing) throw new GgmlError("DISPOSED", `cannot read ${this.path}: it has been closed`);
      if (this.#requests.push({ target, position, resolve }) === 1) queueMicrotask(() => this.#submit());
    });
  }

  /** Waits for reads in progress, since the OS may reuse the descriptor for another file. */
  close(): Promise<void> {
    unclosed.unregister(this);
    this.#submit();
    this.#closing ??= Promise.allSettled(this.#reads).then(() =>
      attempt(`close ${this.path}`, () => close(this.#descriptor)),
    );
    return this.#closing;
  }

  #submit(): void {
    const requests = this.#requests.sort((a, b) => a.position - b.position);
    this.#requests = [];
    for (let next = 0; next < requests.length; ) {
      const [first, start] = [next, requests[next].position];
      const targets: Uint8Array[] = [];
      for (let end = start; next < requests.length; next++) {
        const { target, position } = requests[next];
        const gap = position - end;
        end = position + target.length;
        if (next > first && (gap < 0 || gap > MAX_GAP_BYTES || end - start > MAX_GATHERED_BYTES)) break;
        if (gap > 0) targets.push(discarded.subarray(0, gap));
        if (target.length > 0) targets.push(target);
      }
      const reading = attempt(`read ${this.path}`, () => this.#fill(targets, start)).finally(() =>
        this.#reads.delete(reading),
      );
      this.#reads.add(reading);
      for (let i = first; i < next; i++) requests[i].resolve(reading);
    }
  }

  /** Fills the targets in turn, from consecutive bytes. */
  async #fill(targets: Uint8Array[], position: number): Promise<void> {
    for (let at = position; targets.length > 0; ) {
      const parts = targets.length === 1 ? [targets[0].subarray(0, MAX_READ_BYTES)] : targets;
      let { bytesRead } = await readv(this.#descriptor, parts, at);
      if (bytesRead === 0) throw this.#changed("shrunk");
      at += bytesRead;
      let filled = 0;
      while (filled < targets.length && bytesRead >= targets[filled].length) bytesRead -= targets[filled++].length;
      targets.splice(0, filled);
      if (bytesRead > 0) targets[0] = targets[0].subarray(bytesRead);
    }
    // Checked after the read, so that a concurrent write is detected too.
    const { size, mtimeNs } = fs.fstatSync(this.#descriptor, { bigint: true });
    if (Number(size) === this.size && mtimeNs === this.#modifiedAt) return;
    // The system shows no difference between `touch` and a write that keeps the size.
    const change = Number(size) === this.size ? "been written to or touched" : "changed";
    throw this.#changed(size < this.size ? "shrunk" : change);
  }

  #changed(change: string): GgmlError {
    return new GgmlError("IO", `cannot read ${this.path}: it has ${change} since it was opened; open it again`);
  }
}

/** A second write within one tick would not change the mtime, so for a fresh file this waits for the tick to end. */
async function settledStatus(descriptor: number): Promise<fs.BigIntStats> {
  const status = fs.fstatSync(descriptor, { bigint: true });
  const age = Date.now() - Number(status.mtimeMs);
  if (age < 0 || age >= MTIME_TICK_MILLISECONDS) return status;
  await sleep(MTIME_TICK_MILLISECONDS - age);
  return fs.fstatSync(descriptor, { bigint: true });
}
