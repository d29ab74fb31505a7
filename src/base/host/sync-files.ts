// Blocking file access, for compat's synchronous API. Writes are atomic in the same way as file-writer.ts's.
import * as fs from "node:fs";
import { dirname } from "node:path";
import { GgmlError } from "../errors.js";
import { failureTo, replaceFileSync, temporaryPathBeside } from "./files.js";

/** One read or write must be under 2 GiB. */
const MAX_TRANSFER_BYTES = 2 ** 30;

export interface SyncSource {
  readonly label: string;
  readonly size: number;
  /** Reads at most `target.length` bytes, and returns their number, which is 0 only at the end. */
  readSome(target: Uint8Array, position: number): number;
}

/** Produces a file's contents in order, through the function that it is given. */
export type SyncFiller = (append: (bytes: Uint8Array) => void) => void;

function attemptSync<T>(action: string, call: () => T): T {
  try {
    return call();
  } catch (cause) {
    throw failureTo(action, cause);
  }
}

function checkRegular(action: string, status: fs.Stats): fs.Stats {
  if (status.isFile()) return status;
  const kind = status.isDirectory() ? "a folder" : "a pipe or a device";
  throw new GgmlError("IO", `cannot ${action}: it is ${kind}; name a regular file`);
}

function withDescriptor<T>(action: string, open: () => number, use: (descriptor: number) => T): T {
  const descriptor = attemptSync(action, open);
  try {
    return use(descriptor);
  } finally {
    attemptSync(action, () => fs.closeSync(descriptor));
  }
}

export function sourceOfDescriptor(descriptor: number, label: string): SyncSource {
  const action = `read ${label}`;
  const { size } = attemptSync(action, () => checkRegular(action, fs.fstatSync(descriptor)));
  const readSome = (target: Uint8Array, position: number): number =>
    attemptSync(action, () => fs.readSync(descriptor, target.subarray(0, MAX_TRANSFER_BYTES), { position }));
  return { label, size, readSome };
}

export function withSourceOfFile<T>(path: string, use: (source: SyncSource) => T): T {
  const action = `open ${path}`;
  // Checked before opening, since opening a pipe blocks until it has a writer.
  attemptSync(action, () => checkRegular(action, fs.statSync(path)));
  const open = (): number => fs.openSync(path, "r");
  return withDescriptor(action, open, (descriptor) => use(sourceOfDescriptor(descriptor, path)));
}

/** Writes at the descriptor's file position, and advances it. */
export function appendSync(descriptor: number, label: string, fill: SyncFiller): void {
  fill((bytes) => {
    for (let done = 0; done < bytes.length; ) {
      done += attemptSync(`write ${label}`, () =>
        fs.writeSync(descriptor, bytes.subarray(done, done + MAX_TRANSFER_BYTES)),
      );
    }
  });
}

export function writeAtomicallySync(path: string, fill: SyncFiller): void {
  const action = `write ${path}`;
  const old = attemptSync(action, () => fs.statSync(path, { throwIfNoEntry: false }));
  const permissions = old && checkRegular(action, old).mode & 0o777;
  const temporary = temporaryPathBeside(path);
  const create = (): number => fs.openSync(temporary, "wx", permissions);
  try {
    withDescriptor(action, create, (descriptor) => {
      if (old) {
        ignoreErrors(() => fs.fchownSync(descriptor, -1, old.gid));
        ignoreErrors(() => fs.fchownSync(descriptor, old.uid, -1));
        // The umask has masked the mode.
        ignoreErrors(() => fs.fchmodSync(descriptor, old.mode & 0o777));
      }
      appendSync(descriptor, path, fill);
      attemptSync(action, () => fs.fsyncSync(descriptor));
    });
    attemptSync(action, () => replaceFileSync(temporary, path));
  } catch (error) {
    ignoreErrors(() => fs.unlinkSync(temporary));
    throw error;
  }
  // An fsync of the folder makes the rename survive a power cut. Some systems, such as Windows, cannot do it.
  ignoreErrors(() => withDescriptor(action, () => fs.openSync(dirname(path), "r"), fs.fsyncSync));
}

function ignoreErrors(call: () => void): void {
  try {
    call();
  } catch {}
}
