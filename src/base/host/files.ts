// Paths and asynchronous file system operations. A failure becomes a `GgmlError` that says what was attempted.
import { renameSync, rmSync } from "node:fs";
import * as fs from "node:fs/promises";
import { rename } from "node:fs/promises";
import { dirname, relative, sep } from "node:path";
import { fileURLToPath } from "node:url";
import { GgmlError, messageOf } from "../errors.js";

export { basename as baseName, dirname as parentPath, join as joinPath } from "node:path";

export interface FileStatus {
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

/** Renames over any file at `to`. Readers that have the old file open keep seeing its contents. */
export function replaceFile(from: string, to: string): Promise<void> {
  return rename(from, to).catch((error) => retryOnWindows(error, from, to));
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
