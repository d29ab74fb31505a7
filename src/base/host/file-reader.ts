import * as fs from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import { GgmlError } from "../errors.js";
import { attempt, statusOf } from "./files.js";

const open = promisify(fs.open);
const read = promisify(fs.read);
const close = promisify(fs.close);

/** One read must be under 2 GiB. */
const MAX_READ_BYTES = 2 ** 30;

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

  async read(target: Uint8Array, position: number): Promise<void> {
    if (this.#closing) throw new GgmlError("DISPOSED", `cannot read ${this.path}: it has been closed`);
    const reading = attempt(`read ${this.path}`, () => this.#fill(target, position));
    this.#reads.add(reading);
    await reading.finally(() => this.#reads.delete(reading));
  }

  /** Waits for reads in progress, since the OS may reuse the descriptor for another file. */
  close(): Promise<void> {
    unclosed.unregister(this);
    this.#closing ??= Promise.allSettled(this.#reads).then(() =>
      attempt(`close ${this.path}`, () => close(this.#descriptor)),
    );
    return this.#closing;
  }

  async #fill(target: Uint8Array, position: number): Promise<void> {
    for (let done = 0; done < target.length; ) {
      const part = target.subarray(done, done + MAX_READ_BYTES);
      const { bytesRead } = await read(this.#descriptor, part, 0, part.length, position + done);
      if (bytesRead === 0) throw this.#changed("shrunk");
      done += bytesRead;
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
