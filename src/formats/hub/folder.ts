// A folder on the Hugging Face hub, read through the local cache.
import { GgmlError, throwIfAborted } from "../../base/errors.js";
import { isFile, listTree, statusOf } from "../../base/host/files.js";
import { type ByteSource, openLocalFile, type TransferOptions } from "../io/byte-source.js";
import type { Folder } from "../io/folder.js";
import { isTransient } from "../io/http.js";
import { addressText, type HubAddress, isCommit, namesInFolder, pathInRepo } from "./address.js";
import { downloadBlob, RepoCache } from "./cache.js";
import { HubClient, type RemoteFile, readHubSettings } from "./client.js";

/** All files come from one commit. The cached commit is preferred, so a model that was used once works offline. */
export class HubFolder implements Folder {
  readonly label: string;
  readonly #address: HubAddress;
  readonly #options: TransferOptions;
  readonly #settings = readHubSettings();
  readonly #cache: RepoCache;
  readonly #client: HubClient;
  readonly #metadataByPath = new Map<string, RemoteFile | undefined>();
  #commit: string | undefined;
  /** Set once the hub has confirmed the commit or one of its files has been found. Until then the commit may change. */
  #isPinned = false;
  #queue: Promise<unknown> = Promise.resolve();

  constructor(address: HubAddress, options: TransferOptions) {
    this.label = addressText(address);
    this.#address = address;
    this.#options = options;
    this.#cache = new RepoCache(this.#settings.cacheFolder, address.repo);
    this.#client = new HubClient(this.#settings, options.signal);
  }

  find(names: readonly string[]): Promise<string | undefined> {
    return this.#enqueue(async () => {
      for (const name of names) if (await this.#cached(pathInRepo(this.#address, name))) return name;
      for (const name of names) if (await this.#existsOnHub(pathInRepo(this.#address, name))) return name;
      return undefined;
    });
  }

  open(name: string): Promise<ByteSource> {
    return this.#enqueue(async () => {
      const path = pathInRepo(this.#address, name);
      return openLocalFile((await this.#cached(path)) ?? (await this.#download(path)), this.#labelOf(path));
    });
  }

  /** Lists the files recursively. If the hub is unreachable, lists the cached ones. */
  list(): Promise<string[]> {
    return this.#enqueue(async () => {
      const { path, revision } = this.#address;
      const snapshot = this.#commit && this.#cache.filePath(this.#commit, path);
      const cached = snapshot && (await statusOf(snapshot)) ? await listTree(snapshot) : undefined;
      if (cached && this.#settings.offline) return cached;
      this.#checkOnline(path);
      try {
        const paths = await this.#client.list({ ...this.#address, revision: this.#commit ?? revision });
        return namesInFolder(this.#address, paths);
      } catch (error) {
        if (cached && isTransient(error)) return cached;
        throw error;
      }
    });
  }

  /** Serialises calls, so that all agree on the commit and no file is fetched twice. */
  #enqueue<T>(call: () => Promise<T>): Promise<T> {
    const result = this.#queue.then(async () => {
      throwIfAborted(this.#options.signal);
      this.#commit ??= await this.#cache.commitOf(this.#address.revision);
      return call();
    });
    this.#queue = result.catch(() => {});
    return result;
  }

  #labelOf(path: string): string {
    return addressText({ ...this.#address, path });
  }

  async #cached(path: string): Promise<string | undefined> {
    const file = this.#commit && this.#cache.filePath(this.#commit, path);
    if (!file || !(await isFile(file))) return undefined;
    this.#isPinned = true;
    return file;
  }

  async #existsOnHub(path: string): Promise<boolean> {
    if (this.#commit && this.#settings.offline) return false;
    try {
      return (await this.#describe(path)) !== undefined;
    } catch (error) {
      // A cache that huggingface_hub filled records few missing files, and must still work offline.
      if (this.#commit && isTransient(error)) return false;
      throw error;
    }
  }

  async #describe(path: string): Promise<RemoteFile | undefined> {
    if (this.#metadataByPath.has(path)) return this.#metadataByPath.get(path);
    if (this.#commit && (await this.#cache.isKnownAbsent(this.#commit, path))) return undefined;
    return this.#fetchMetadata(path, this.#commit ?? this.#address.revision);
  }

  #checkOnline(path: string): void {
    if (!this.#settings.offline) return;
    const reason = `it is not in the cache at ${this.#settings.cacheFolder}, and HF_HUB_OFFLINE is set`;
    throw new GgmlError("NOT_FOUND", `cannot open ${this.#labelOf(path)}: ${reason}`);
  }

  async #fetchMetadata(path: string, revision: string): Promise<RemoteFile | undefined> {
    this.#checkOnline(path);
    const metadata = await this.#client.describe({ ...this.#address, revision, path });
    const file = "etag" in metadata ? metadata : undefined;
    // A mistyped name must not move the ref to a newer commit, which would orphan the cached files.
    if (!isCommit(revision) && metadata.commit && (file || !this.#commit)) await this.#pinCommit(metadata.commit);
    this.#metadataByPath.set(path, file);
    const commit = isCommit(revision) ? revision : metadata.commit;
    if (!file && commit) await this.#cache.recordAbsence(commit, path);
    return file;
  }

  async #pinCommit(commit: string): Promise<void> {
    await this.#cache.recordCommit(this.#address.revision, commit);
    // Earlier metadata is for an older commit, or else is missing files that a mirror reported without a commit.
    if (this.#commit) this.#metadataByPath.clear();
    for (const path of this.#metadataByPath.keys()) await this.#cache.recordAbsence(commit, path);
    this.#commit = commit;
    this.#isPinned = true;
  }

  async #download(path: string): Promise<string> {
    const { revision } = this.#address;
    let file = await this.#describe(path);
    // The file may be newer than the cached commit.
    if (!file && this.#commit && !this.#isPinned && !isCommit(revision))
      file = await this.#fetchMetadata(path, revision);
    if (!file) throw this.#notFoundError(path);

    const { commit, etag, size } = file;
    const blob = this.#cache.blobPath(etag);
    if (!(await isFile(blob))) {
      const { signal, onProgress } = this.#options;
      await downloadBlob(
        {
          label: this.#labelOf(path),
          file,
          signal,
          fetchFrom: (start: number) => this.#client.fetchFrom({ ...this.#address, revision: commit, path }, start),
          report: (loaded: number) => onProgress?.({ file: path, loaded, total: size }),
        },
        blob,
      );
    }
    await this.#cache.addToSnapshot(commit, path, etag);
    this.#isPinned = true;
    return this.#cache.filePath(commit, path);
  }

  #notFoundError(path: string): GgmlError {
    const reason = this.#commit
      ? `${this.#address.repo} has no such file at commit ${this.#commit.slice(0, 7)}`
      : "the hub has no such model or file; check the name";
    return new GgmlError("NOT_FOUND", `cannot open ${this.#labelOf(path)}: ${reason}`);
  }
}
