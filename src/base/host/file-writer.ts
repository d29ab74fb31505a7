// Atomic file writes: write a temporary file beside the target, fsync it, and rename it into place. The temporary file
// is removed on an error, on exit, and on a fatal signal.
import { type Stats, unlinkSync } from "node:fs";
import * as fs from "node:fs/promises";
import { constants } from "node:os";
import { basename, dirname, join, sep } from "node:path";
import { setImmediate } from "node:timers";
import { GgmlError } from "../errors.js";
import { attempt, failureTo, removeFile, replaceFile, statusOf, temporaryPathBeside } from "./files.js";

export interface FileWriter {
  write(bytes: Uint8Array, position: number): Promise<void>;
}

type Ownership = Pick<Stats, "mode" | "uid" | "gid">;

/** Opens or creates a file without truncating it, for the duration of `use`, and fsyncs it if `use` succeeds. */
export async function withFileWriter(
  path: string,
  use: (writer: FileWriter) => Promise<void>,
  { label = path, like }: { label?: string; like?: Ownership } = {},
): Promise<void> {
  const action = `write ${label}`;
  const handle = await attempt(action, () => fs.open(path, fs.constants.O_WRONLY | fs.constants.O_CREAT, like?.mode));
  const write = async (bytes: Uint8Array, position: number): Promise<void> => {
    for (let done = 0; done < bytes.length; ) {
      done += (await handle.write(bytes, done, bytes.length - done, position + done)).bytesWritten;
    }
  };
  try {
    if (like) await copyOwnership(handle, like);
    await use({ write: (bytes: Uint8Array, position: number) => attempt(action, () => write(bytes, position)) });
    await attempt(action, () => handle.sync());
  } finally {
    await attempt(action, () => handle.close());
  }
}

/** The umask has masked the mode. Only root may change the owner, and some file systems have no owners or modes. */
async function copyOwnership(handle: fs.FileHandle, { mode, uid, gid }: Ownership): Promise<void> {
  await handle
    .chown(uid, gid)
    .catch(() => handle.chown(-1, gid))
    .catch(() => {});
  await handle.chmod(mode).catch(() => {});
}

export function writeAtomically(path: string, fill: (writer: FileWriter) => Promise<void>): Promise<void> {
  return writeAllAtomically([path], fill);
}

/** Writes several files in one folder. None is replaced until all are written and flushed. */
export async function writeAllAtomically(
  paths: readonly string[],
  fill: (writer: FileWriter, index: number) => Promise<void>,
): Promise<void> {
  const temporaries = paths.map(temporaryPathBeside);
  const release = removeOnExit(temporaries);
  try {
    for (const [index, path] of paths.entries()) {
      const options = { label: path, like: await ownershipOf(path) };
      await withFileWriter(temporaries[index], (writer) => fill(writer, index), options);
    }
    for (const [index, path] of paths.entries()) {
      await attempt(`write ${path}`, () => replaceFile(temporaries[index], path));
    }
  } catch (error) {
    for (const temporary of temporaries) await removeFile(temporary).catch(() => {});
    throw error;
  } finally {
    await release();
  }
  // An fsync of the folder makes the renames survive a power cut. Some systems, such as Windows, cannot do it.
  await flushFolder(dirname(paths[0])).catch(() => {});
}

/** The ownership of the file that a write to `path` would replace. */
async function ownershipOf(path: string): Promise<Ownership | undefined> {
  const old = await statusOf(path);
  if (!old || old.kind === "file") return old && { mode: old.permissions, ...old.owner };
  const kind = old.kind === "folder" ? "a folder" : "a pipe or a device";
  throw new GgmlError("ARGUMENT", `cannot write ${path}: it is ${kind}; name a regular file`);
}

/** Fails wherever `writeAtomically` would, short of a full disk. Returns the path, with its folder resolved. */
export async function checkWritable(path: string): Promise<string> {
  await ownershipOf(path);
  if (path.endsWith("/") || path.endsWith(sep)) {
    throw new GgmlError("ARGUMENT", `cannot write ${path}: it names a folder; add the file's name`);
  }
  // Permission bits are not enough: root passes them all, and a file server may have rules of its own.
  const probe = temporaryPathBeside(path);
  const release = removeOnExit([probe]);
  try {
    await fs.writeFile(probe, "", { flag: "wx" });
    await fs.rm(probe);
    return join(await fs.realpath(dirname(path)), basename(path));
  } catch (cause) {
    const isFolderError = /^E(NOENT|NOTDIR|ACCES|PERM|ROFS)$/.test((cause as NodeJS.ErrnoException).code ?? "");
    const { code, message } = failureTo(`write ${path}`, cause);
    const aboutFolder = `cannot write ${path}: the folder ${dirname(path)} is missing or read-only`;
    throw new GgmlError(code, isFolderError ? aboutFolder : message, { cause });
  } finally {
    await release();
  }
}

async function flushFolder(path: string): Promise<void> {
  const folder = await fs.open(path, "r");
  await folder.sync().finally(() => folder.close());
}

const SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"] as const;
const unfinished = new Set<string>();

/** Removes these files if the process exits or gets a fatal signal before the returned function is called. */
function removeOnExit(paths: readonly string[]): () => Promise<void> {
  for (const path of paths) unfinished.add(path);
  updateListeners();
  return async () => {
    // A caught signal is lost if its listener is removed before this turn of the event loop ends.
    await new Promise((resolve) => setImmediate(resolve));
    for (const path of paths) unfinished.delete(path);
    updateListeners();
  };
}

function updateListeners(): void {
  const isWanted = unfinished.size > 0;
  if (isWanted === process.listeners("exit").includes(removeUnfinished)) return;
  process[isWanted ? "on" : "off"]("exit", removeUnfinished);
  for (const signal of SIGNALS) {
    if (isWanted) process.prependOnceListener(signal, onSignal);
    else process.off(signal, onSignal);
  }
}

/** This listener runs first and only once, so the program's own listeners behave as if it did not exist. */
function onSignal(signal: NodeJS.Signals): void {
  if (process.listenerCount(signal) > 0) {
    setImmediate(() => {
      process.off(signal, onSignal);
      if (unfinished.size > 0) process.prependOnceListener(signal, onSignal);
    });
    return;
  }
  removeUnfinished();
  try {
    process.kill(process.pid, signal);
  } finally {
    // Windows cannot raise every signal, and a container's first process is immune to its own.
    process.exit(128 + constants.signals[signal]);
  }
}

function removeUnfinished(): void {
  for (const path of unfinished) {
    try {
      unlinkSync(path);
    } catch {
      // The file has not been created yet, or has already been renamed.
    }
  }
}
