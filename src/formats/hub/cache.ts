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
import { contentRange, isOutOfReach, type Reply } from "../io/http.js";
import { isCommit } from "./address.js";
import type { RemoteFile } from "./client.js";

/**
 * One repository in the cache that Python's huggingface_hub keeps:
 *
 *     blobs/<etag>                 a file's contents
 *     snapshots/<commit>/<path>    a link to its blob
 *     refs/<revision>              the commit of a branch or a tag
 *     .no_exist/<commit>/<path>    empty: the commit has no such file
 *
 * Every entry appears in one step and whole, so readers need no lock.
 */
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
    // Python takes a ref that has no snapshot for a sign of corruption.
    await makeFolder(this.filePath(commit, ""));
    await writeSmallFile(this.#refPath(revision), commit);
  }

  isKnownAbsent(commit: string, path: string): Promise<boolean> {
    return isFile(this.#absencePath(commit, path));
  }

  /** This only saves a question later, so a cache that cannot be written is no reason to fail. */
  async recordAbsence(commit: string, path: string): Promise<void> {
    await writeSmallFile(this.#absencePath(commit, path), "").catch(() => {});
  }

  /** Where links are not allowed, the blob itself moves into the snapshot, as it does with Python. */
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

export interface DownloadJob {
  readonly label: string;
  readonly file: RemoteFile;
  readonly signal: AbortSignal | undefined;
  fetchFrom(start: number): Promise<Reply>;
  report(loaded: number): void;
}

/** Downloads to the path `blob`, where nothing appears until it is whole and verified. */
export async function downloadBlob(job: DownloadJob, blob: string): Promise<void> {
  const partial = await claimPartial(blob);
  const download = new Download(job);
  try {
    await withFileWriter(partial, async (writer) => {
      await download.takeIn(partial);
      await download.fetchRest(writer);
    });
  } catch (error) {
    await (download.loaded > 0 ? leavePartial(partial, blob) : removeFile(partial)).catch(() => {});
    throw error;
  }

  const fault = download.fault();
  if (fault) {
    await removeFile(partial);
    // The damage may lie in what an earlier download left.
    if (download.isResumed) return downloadBlob(job, blob);
    throw new GgmlError("NETWORK", `the download of ${job.label} is corrupt, and was discarded: ${fault}; try again`);
  }
  if (!(await completePartial(partial, blob))) {
    throw new GgmlError("IO", `the download of ${job.label} was removed from the cache while it ran; try again`);
  }
}

/** A large file's etag is its SHA-256, and a small one's is its name in git. A mirror may use neither. */
function hashFor({ etag, size }: RemoteFile): Hash | undefined {
  if (/^[0-9a-f]{64}$/.test(etag)) return startHash("sha256");
  if (!/^[0-9a-f]{40}$/.test(etag)) return undefined;
  const hash = startHash("sha1");
  hash.update(`blob ${size}\0`);
  return hash;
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
  async takeIn(partial: string): Promise<void> {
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

  /** Connects again after a break, for as long as each try gets further than the last. */
  async fetchRest(writer: FileWriter): Promise<void> {
    const { file, label } = this.#job;
    if (this.loaded <= file.size) this.#job.report(this.loaded);
    while (this.loaded < file.size) {
      const before = this.loaded;
      try {
        await this.#receive(await this.#job.fetchFrom(before), writer);
      } catch (error) {
        if (this.loaded <= before || !isOutOfReach(error)) throw error;
      }
      if (this.loaded <= before) {
        throw new GgmlError(
          "NETWORK",
          `cannot fetch ${label}: the server stops at ${this.loaded} of ${file.size} bytes`,
        );
      }
    }
  }

  fault(): string | undefined {
    const { etag, size } = this.#job.file;
    if (this.loaded !== size) return `it has more than the promised ${size} bytes`;
    const digest = this.#hash?.digest("hex") ?? etag;
    return digest === etag ? undefined : `its hash is ${digest}, and not ${etag}`;
  }

  async #receive(reply: Reply, writer: FileWriter): Promise<void> {
    const { file, label } = this.#job;
    if (reply.status === 200) {
      this.loaded = 0;
      this.#hash = hashFor(file);
    } else if (contentRange(reply)?.start !== this.loaded) {
      reply.discard();
      throw new GgmlError("NETWORK", `cannot fetch ${label}: the server sent another range than was asked for`);
    }
    for await (const chunk of reply.body()) {
      await writer.write(chunk, this.loaded);
      this.#hash?.update(chunk);
      this.loaded += chunk.length;
      if (this.loaded > file.size) return;
      this.#job.report(this.loaded);
    }
  }
}

/*
 * Node has no file locks, so no two downloads share a file. Each writes <blob>.<owner>.<random>.incomplete, and
 * takes over an abandoned one by renaming it, which only one taker can do.
 */

const PARTIAL_NAME = /^([\w-]+)\.([\w-]+)\.[0-9a-f]+\.incomplete$/;
const NO_OWNER = "paused";
/** A file that has not grown for this long is abandoned, whichever machine was writing it. */
const IDLE_MILLISECONDS = 10 * 60_000;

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

/** A path for this download alone. It holds the start of the blob if an earlier one left that behind. */
export async function claimPartial(blob: string): Promise<string> {
  await makeFolder(parentPath(blob));
  const mine = partialPath(blob, processTag());
  for (const path of await abandonedPartials(blob)) if (await moveFile(path, mine)) break;
  return mine;
}

export async function leavePartial(partial: string, blob: string): Promise<void> {
  await moveFile(partial, partialPath(blob, NO_OWNER));
}

/** Gives a verified download its final name, and says whether the blob is now there. */
export async function completePartial(partial: string, blob: string): Promise<boolean> {
  if (!(await isFile(blob))) await moveFile(partial, blob);
  for (const path of [partial, ...(await abandonedPartials(blob))]) await removeFile(path);
  return isFile(blob);
}
