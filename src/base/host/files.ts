// The file system: paths, status, atomic renames, and streams from pipes. A failure becomes a `GgmlError`.
import { createReadStream, fstatSync, renameSync, rmSync } from "node:fs";
import * as fs from "node:fs/promises";
import { dirname, relative, sep } from "node:path";
import type { Readable } from "node:stream";
import { fileURLToPath } from "node:url";
import { abortError, GgmlError, messageOf, throwIfAborted } from "../errors.js";

export { basename as baseName, dirname as parentPath, join as joinPath } from "node:path";

/** In a browser, a relative string is a URL relative to the page. Here it is a path, and stays as it is. */
export function resolveOnPage(text: string): string {
  return text;
}

export function pathOfUrl(url: URL | string): string {
  try {
    return fileURLToPath(url);
  } catch (cause) {
    throw new GgmlError("ARGUMENT", `${url} is not the URL of a local file: ${messageOf(cause)}`, { cause });
  }
}

interface FileStatus {
  readonly kind: "file" | "folder" | "special";
  readonly modifiedAt: number;
  readonly permissions: number;
  readonly owner: { readonly uid: number; readonly gid: number };
  readonly size: number;
  /** Equal for all links to one file. */
  readonly identity: string;
}

function isMissing(error: unknown): boolean {
  const { code } = error as NodeJS.ErrnoException;
  return code === "ENOENT" || code === "ENOTDIR";
}

/** Rephrases a system call's failure as "cannot <action>: <reason>". */
export function failureTo(action: string, cause: unknown): GgmlError {
  if (cause instanceof GgmlError) return cause;
  // Node's form is "ENOSPC: no space left on device, write '/the/path'".
  const reason = /^E[A-Z]+: ([^,]+)/.exec(messageOf(cause))?.[1] ?? messageOf(cause);
  return new GgmlError(isMissing(cause) ? "NOT_FOUND" : "IO", `cannot ${action}: ${reason}`, { cause });
}

export async function attempt<T>(action: string, call: () => Promise<T>): Promise<T> {
  try {
    return await call();
  } catch (cause) {
    throw failureTo(action, cause);
  }
}

function unlessMissing<T>(action: string, call: () => Promise<T>): Promise<T | undefined> {
  return attempt(action, () => call().catch((error) => (isMissing(error) ? undefined : Promise.reject(error))));
}

/** Follows symlinks. Returns undefined if nothing is there. */
export function statusOf(path: string): Promise<FileStatus | undefined> {
  return unlessMissing(`open ${path}`, async () => {
    const status = await fs.stat(path, { bigint: true });
    const kind = status.isFile() ? "file" : status.isDirectory() ? "folder" : "special";
    return {
      kind,
      modifiedAt: Number(status.mtimeMs),
      permissions: Number(status.mode) & 0o777,
      owner: { uid: Number(status.uid), gid: Number(status.gid) },
      size: Number(status.size),
      // Some file systems have no inode numbers.
      identity: status.ino > 0 ? `${status.dev} ${status.ino}` : await fs.realpath(path),
    };
  });
}

export async function isFile(path: string): Promise<boolean> {
  return (await statusOf(path))?.kind === "file";
}

export function readTextIfPresent(path: string): Promise<string | undefined> {
  return unlessMissing(`read ${path}`, () => fs.readFile(path, "utf8"));
}

export function listFolder(path: string): Promise<string[]> {
  return attempt(`list ${path}`, () => fs.readdir(path));
}

/** The paths of everything below a folder, with slashes on every system. */
export async function listTree(path: string): Promise<string[]> {
  const paths = await attempt(`list ${path}`, () => fs.readdir(path, { recursive: true }));
  return paths.map((each) => each.replaceAll(sep, "/"));
}

export async function makeFolder(path: string): Promise<void> {
  await attempt(`create the folder ${path}`, () => fs.mkdir(path, { recursive: true }));
}

export function removeFile(path: string): Promise<void> {
  return attempt(`remove ${path}`, () => fs.rm(path, { force: true }));
}

/** Renames atomically, over any file at `to`. Returns false if `from` has gone, as when another process took it. */
export async function moveFile(from: string, to: string): Promise<boolean> {
  return (await unlessMissing(`write ${to}`, () => replaceFile(from, to).then(() => true))) ?? false;
}

/** A unique name in the same folder, and so on the same file system, as an atomic rename requires. */
export function temporaryPathBeside(path: string): string {
  return `${dirname(path)}/.ggml-${crypto.randomUUID()}.tmp`;
}

/** Atomically puts a relative symlink at `path`. Returns false if the system allows none, as Windows may. */
export async function linkFile(target: string, path: string): Promise<boolean> {
  const temporary = temporaryPathBeside(path);
  try {
    await fs.symlink(relative(dirname(path), target), temporary);
  } catch {
    return false;
  }
  return moveFile(temporary, path);
}

/** Renames over any file at `to`. Readers that have the old file open keep seeing its contents. */
export function replaceFile(from: string, to: string): Promise<void> {
  return fs.rename(from, to).catch((error) => retryOnWindows(error, from, to));
}

export function replaceFileSync(from: string, to: string): void {
  try {
    renameSync(from, to);
  } catch (error) {
    retryOnWindows(error, from, to);
  }
}

/**
 * Windows refuses to rename over an open file, as when a model is rewritten from itself, but allows moving that file
 * aside. A crash between the two renames leaves the old file in the same folder, with a name that ends in `.old`.
 */
function retryOnWindows(error: unknown, from: string, to: string): void {
  if (process.platform !== "win32" || (error as NodeJS.ErrnoException).code !== "EPERM") throw error;
  const aside = `${to}.${crypto.randomUUID().slice(0, 8)}.old`;
  try {
    renameSync(to, aside);
  } catch {
    throw error;
  }
  try {
    renameSync(from, to);
  } catch (second) {
    renameSync(aside, to);
    throw second;
  }
  try {
    rmSync(aside);
  } catch {
    // The new file is in place, so the write has succeeded.
  }
}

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
  return (await fs.stat(path).catch(() => undefined))?.isFIFO() ?? false;
}

/** Reads sequentially, which is all that a pipe allows. */
export async function* readStream(path: string, signal?: AbortSignal): AsyncGenerator<Uint8Array<ArrayBuffer>> {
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
