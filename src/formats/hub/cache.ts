import { writeAtomically } from "../../base/host/file-writer.js";
import { isFile, linkFile, makeFolder, moveFile, readTextIfPresent } from "../../base/host/files.js";
import { joinPath, parentPath } from "../../base/host/paths.js";
import { isCommit } from "./address.js";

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
