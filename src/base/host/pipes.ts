// Sequential reading of pipes, standard input and files.
import { createReadStream, fstatSync } from "node:fs";
import { stat } from "node:fs/promises";
import type { Readable } from "node:stream";
import { abortError, GgmlError, throwIfAborted } from "../errors.js";
import { failureTo } from "./files.js";

/** Read through its descriptor, since Windows has no such path, and Linux cannot open a socket by it. */
export const STANDARD_INPUT = "/dev/stdin";

export function isStandardInput(path: string): boolean {
  return path === STANDARD_INPUT || path === "/dev/fd/0";
}

export function labelOfPath(path: string): string {
  return isStandardInput(path) ? "standard input" : path;
}

export async function isPipe(path: string): Promise<boolean> {
  if (isStandardInput(path)) return process.platform === "win32" || !fstatSync(0).isFile();
  return (await stat(path).catch(() => undefined))?.isFIFO() ?? false;
}

export async function* readStream(
  path: string,
  signal: AbortSignal | undefined,
): AsyncGenerator<Uint8Array<ArrayBuffer>> {
  throwIfAborted(signal);
  // Node would read a folder as an empty stream.
  if (isStandardInput(path) && fstatSync(0).isDirectory()) {
    throw new GgmlError("IO", "cannot read standard input: it is a folder");
  }
  const stream: Readable = isStandardInput(path) ? process.stdin : createReadStream(path);
  const chunks = stream[Symbol.asyncIterator]();
  // A read of a named pipe cannot be cancelled, so an abort does not wait for it.
  let abort = (): void => {};
  const onAbort = (): void => abort();
  signal?.addEventListener("abort", onAbort);
  try {
    for (;;) {
      throwIfAborted(signal);
      const { done, value } = await new Promise<IteratorResult<Uint8Array<ArrayBuffer>>>((resolve, reject) => {
        abort = (): void => signal && reject(abortError(signal));
        chunks.next().then(resolve, reject);
      });
      if (done) return;
      yield value;
    }
  } catch (cause) {
    throw failureTo(`read ${labelOfPath(path)}`, cause);
  } finally {
    signal?.removeEventListener("abort", onAbort);
    // A pipe that is still open would keep the process alive.
    stream.destroy();
  }
}
