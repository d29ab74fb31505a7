// The local Hugging Face cache, in the layout of Python's huggingface_hub, and resumable downloads into it.
//
//     blobs/<etag>                 a file's contents
//     snapshots/<commit>/<path>    a symlink to its blob
//     refs/<revision>              the commit of a branch or a tag
//     .no_exist/<commit>/<path>    empty: the commit has no such file
//
// Every entry appears atomically, so readers need no lock. Node has no file locks, so writers never share a file: each
// downloads to <blob>.<owner>.<random>.incomplete, and claims an abandoned one by an atomic rename.
import { GgmlError, throwIfAborted } from "../../base/errors.js";
import { FileReader } from "../../base/host/file-reader.js";
import { type FileWriter, withFileWriter, writeAtomically } from "../../base/host/file-writer.js";
import {
  baseName,
  isFile,
  joinPath,
  linkFile,
  listFolder,
  makeFolder,
  moveFile,
  parentPath,
  readTextIfPresent,
  removeFile,
  statusOf,
} from "../../base/host/files.js";
import { type Hash, startHash } from "../../base/host/hash.js";
import { hasProcessEnded, processTag } from "../../base/host/system.js";
import { CHUNK_BYTES } from "../io/byte-source.js";
import { contentRange, type HttpResponse, isTransient } from "../io/http.js";
import { isCommit } from "./address.js";
import type { RemoteFile } from "./client.js";

interface DownloadJob {
  readonly label: string;
  readonly file: RemoteFile;
  readonly signal: AbortSignal | undefined;
  fetchFrom(start: number): Promise<HttpResponse>;
  report(loaded: number): void;
}

const PARTIAL_NAME = /^([\w-]+)\.([\w-]+)\.[0-9a-f]+\.incomplete$/;
const NO_OWNER = "paused";
/** A file that has not grown for this long is abandoned, whichever machine was writing it. */
const IDLE_MILLISECONDS = 10 * 60_000;

/** One repository's folder in the cache. */
export class RepoCache {
  readonly #root: string;

  constructor(cacheFolder: string, repo: string) {
    this.#root = joinPath(cacheFolder, `models--${repo.replace("/", "--")}`);
  }

  blobPath(etag: string): string {
    return joinPath(this.#root, "blobs", etag);
  }

  filePath(commit: string, path: string): string {
    return joinPath(this.#root, "snapshots", commit, path);
  }

  async commitOf(revision: string): Promise<string | undefined> {
    const commit = isCommit(revision) ? revision : (await readTextIfPresent(this.#refPath(revision)))?.trim();
    return commit && isCommit(commit) ? commit : undefined;
  }

  async recordCommit(revision: string, commit: string): Promise<void> {
    // huggingface_hub treats a ref without a snapshot as corruption.
    await makeFolder(this.filePath(commit, ""));
    await writeSmallFile(this.#refPath(revision), commit);
  }

  isKnownAbsent(commit: string, path: string): Promise<boolean> {
    return isFile(this.#absencePath(commit, path));
  }

  /** The marker only saves a later request, so failing to write it is not an error. */
  async recordAbsence(commit: string, path: string): Promise<void> {
    await writeSmallFile(this.#absencePath(commit, path), "").catch(() => {});
  }

  /** Where symlinks are not allowed, the blob is moved into the snapshot, as huggingface_hub does. */
  async addToSnapshot(commit: string, path: string, etag: string): Promise<void> {
    const file = this.filePath(commit, path);
    await makeFolder(parentPath(file));
    if (!(await linkFile(this.blobPath(etag), file))) await moveFile(this.blobPath(etag), file);
  }

  #refPath(revision: string): string {
    return joinPath(this.#root, "refs", revision);
  }

  #absencePath(commit: string, path: string): string {
    return joinPath(this.#root, ".no_exist", commit, path);
  }
}

async function writeSmallFile(path: string, text: string): Promise<void> {
  await makeFolder(parentPath(path));
  await writeAtomically(path, (writer) => writer.write(new TextEncoder().encode(text), 0));
}

/** Downloads to the path `blob`, where the file appears only once it is complete and verified. */
export async function downloadBlob(job: DownloadJob, blob: string): Promise<void> {
  const partial = await claimPartial(blob);
  const download = new Download(job);
  try {
    await withFileWriter(partial, async (writer) => {
      await download.hashExisting(partial);
      await download.fetchRest(writer);
    });
  } catch (error) {
    await (download.loaded > 0 ? releasePartial(partial, blob) : removeFile(partial)).catch(() => {});
    throw error;
  }

  const corruption = download.verify();
  if (corruption) {
    await removeFile(partial);
    // The corruption may be in the resumed part, so start again from nothing.
    if (download.isResumed) return downloadBlob(job, blob);
    const message = `the download of ${job.label} is corrupt, and was discarded: ${corruption}; try again`;
    throw new GgmlError("NETWORK", message);
  }
  if (!(await completePartial(partial, blob))) {
    throw new GgmlError("IO", `the download of ${job.label} was removed from the cache while it ran; try again`);
  }
}

class Download {
  loaded = 0;
  isResumed = false;
  readonly #job: DownloadJob;
  #hash: Hash | undefined;

  constructor(job: DownloadJob) {
    this.#job = job;
    this.#hash = hashFor(job.file);
  }

  /** Hashes the bytes that are already on disk. */
  async hashExisting(partial: string): Promise<void> {
    const reader = await FileReader.open(partial);
    this.loaded = reader.size;
    this.isResumed = reader.size > 0;
    try {
      const buffer = new Uint8Array(Math.min(CHUNK_BYTES, reader.size));
      for (let at = 0; at < reader.size; at += buffer.length) {
        throwIfAborted(this.#job.signal);
        const chunk = buffer.subarray(0, reader.size - at);
        await reader.read(chunk, at);
        this.#hash?.update(chunk);
      }
    } finally {
      await reader.close();
    }
  }

  /** Reconnects after a broken connection, as long as each attempt makes progress. */
  async fetchRest(writer: FileWriter): Promise<void> {
    const { file, label } = this.#job;
    if (this.loaded <= file.size) this.#job.report(this.loaded);
    while (this.loaded < file.size) {
      const before = this.loaded;
      try {
        await this.#receive(await this.#job.fetchFrom(before), writer);
      } catch (error) {
        if (this.loaded <= before || !isTransient(error)) throw error;
      }
      if (this.loaded <= before) {
        const message = `cannot fetch ${label}: the server stops at ${this.loaded} of ${file.size} bytes`;
        throw new GgmlError("NETWORK", message);
      }
    }
  }

  /** Says how the file differs from its expected size and hash, if it does. */
  verify(): string | undefined {
    const { etag, size } = this.#job.file;
    if (this.loaded !== size) return `it has more than the promised ${size} bytes`;
    const digest = this.#hash?.digest("hex") ?? etag;
    return digest === etag ? undefined : `its hash is ${digest}, and not ${etag}`;
  }

  async #receive(response: HttpResponse, writer: FileWriter): Promise<void> {
    const { file, label } = this.#job;
    if (response.status === 200) {
      this.loaded = 0;
      this.#hash = hashFor(file);
    } else if (contentRange(response)?.start !== this.loaded) {
      response.discard();
      throw new GgmlError("NETWORK", `cannot fetch ${label}: the server sent another range than was asked for`);
    }
    for await (const chunk of response.body()) {
      await writer.write(chunk, this.loaded);
      this.#hash?.update(chunk);
      this.loaded += chunk.length;
      if (this.loaded > file.size) return;
      this.#job.report(this.loaded);
    }
  }
}

/** An LFS file's etag is its SHA-256, and a small file's is its git blob id. A mirror may use neither. */
function hashFor({ etag, size }: RemoteFile): Hash | undefined {
  if (/^[0-9a-f]{64}$/.test(etag)) return startHash("sha256");
  if (!/^[0-9a-f]{40}$/.test(etag)) return undefined;
  const hash = startHash("sha1");
  hash.update(`blob ${size}\0`);
  return hash;
}

/** Returns a path that only this download uses. If an earlier download was abandoned, its bytes are moved there. */
async function claimPartial(blob: string): Promise<string> {
  await makeFolder(parentPath(blob));
  const claimed = partialPath(blob, processTag());
  for (const path of await abandonedPartials(blob)) if (await moveFile(path, claimed)) break;
  return claimed;
}

async function releasePartial(partial: string, blob: string): Promise<void> {
  await moveFile(partial, partialPath(blob, NO_OWNER));
}

/** Renames a verified download to its blob, removes leftovers, and returns whether the blob now exists. */
async function completePartial(partial: string, blob: string): Promise<boolean> {
  if (!(await isFile(blob))) await moveFile(partial, blob);
  for (const path of [partial, ...(await abandonedPartials(blob))]) await removeFile(path);
  return isFile(blob);
}

function partialPath(blob: string, owner: string): string {
  return `${blob}.${owner}.${crypto.randomUUID().slice(0, 8)}.incomplete`;
}

async function abandonedPartials(blob: string): Promise<string[]> {
  const folder = parentPath(blob);
  const abandoned: string[] = [];
  for (const name of await listFolder(folder)) {
    const [, etag, owner] = PARTIAL_NAME.exec(name) ?? [];
    if (etag !== baseName(blob)) continue;
    const path = joinPath(folder, name);
    const status = await statusOf(path);
    const isIdle = status !== undefined && Date.now() - status.modifiedAt > IDLE_MILLISECONDS;
    if (owner === NO_OWNER || isIdle || hasProcessEnded(owner)) abandoned.push(path);
  }
  return abandoned;
}
