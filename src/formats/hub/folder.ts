import { GgmlError, throwIfAborted } from "../../base/errors.js";
import { isFile, listTree, statusOf } from "../../base/host/files.js";
import { type ByteSource, openLocalFile, type TransferOptions } from "../io/byte-source.js";
import { checkContainedName, type Folder } from "../io/folder.js";
import { isOutOfReach } from "../io/http.js";
import { addressText, type HubAddress, isCommit } from "./address.js";
import { downloadBlob, RepoCache } from "./cache.js";
import { HubClient, type RemoteFile, readHubSettings } from "./client.js";

/**
 * A folder on the hub, seen through the cache. All of its files come from one commit: the cached one if there is one,
 * so that what has been used once needs no network.
 */
export class HubFolder implements Folder {
  readonly label: string;
  readonly #address: HubAddress;
  readonly #options: TransferOptions;
  readonly #settings = readHubSettings();
  readonly #cache: RepoCache;
  readonly #client: HubClient;
  readonly #answers = new Map<string, RemoteFile | undefined>();
  #commit: string | undefined;
  /** Whether the hub has confirmed the commit, or a file of it has been found. Until then it may change. */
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
    return this.#inTurn(async () => {
      for (const name of names) if (await this.#cached(this.#pathOf(name))) return name;
      for (const name of names) if (await this.#existsOnHub(this.#pathOf(name))) return name;
      return undefined;
    });
  }

  open(name: string): Promise<ByteSource> {
    return this.#inTurn(async () => {
      const path = this.#pathOf(name);
      return openLocalFile((await this.#cached(path)) ?? (await this.#download(path)), this.#labelOf(path));
    });
  }

  /** The files in it and below it. With the hub out of reach, those that are cached. */
  list(): Promise<string[]> {
    return this.#inTurn(async () => {
      const { path, revision } = this.#address;
      const snapshot = this.#commit && this.#cache.filePath(this.#commit, path);
      const cached = snapshot && (await statusOf(snapshot)) ? await listTree(snapshot) : undefined;
      if (cached && this.#settings.offline) return cached;
      this.#checkOnline(path);
      try {
        const paths = await this.#client.list({ ...this.#address, revision: this.#commit ?? revision });
        const start = path && `${path}/`;
        return paths.filter((each) => each.startsWith(start)).map((each) => each.slice(start.length));
      } catch (error) {
        if (cached && isOutOfReach(error)) return cached;
        throw error;
      }
    });
  }

  /** One call at a time, so that all agree on the commit and no file is fetched twice. */
  #inTurn<T>(call: () => Promise<T>): Promise<T> {
    const result = this.#queue.then(async () => {
      throwIfAborted(this.#options.signal);
      this.#commit ??= await this.#cache.commitOf(this.#address.revision);
      return call();
    });
    this.#queue = result.catch(() => {});
    return result;
  }

  #pathOf(name: string): string {
    return [this.#address.path, checkContainedName(name)].filter(Boolean).join("/");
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
      // A cache that Python filled knows few absences, and must still serve with no network.
      if (this.#commit && isOutOfReach(error)) return false;
      throw error;
    }
  }

  async #describe(path: string): Promise<RemoteFile | undefined> {
    if (this.#answers.has(path)) return this.#answers.get(path);
    if (this.#commit && (await this.#cache.isKnownAbsent(this.#commit, path))) return undefined;
    return this.#ask(path, this.#commit ?? this.#address.revision);
  }

  #checkOnline(path: string): void {
    if (!this.#settings.offline) return;
    const reason = `it is not in the cache at ${this.#settings.cacheFolder}, and HF_HUB_OFFLINE is set`;
    throw new GgmlError("NOT_FOUND", `cannot open ${this.#labelOf(path)}: ${reason}`);
  }

  async #ask(path: string, revision: string): Promise<RemoteFile | undefined> {
    this.#checkOnline(path);
    const answer = await this.#client.describe({ ...this.#address, revision, path });
    const file = "etag" in answer ? answer : undefined;
    // A mistyped name is no reason to leave the cached commit, and with it the cached files.
    if (!isCommit(revision) && answer.commit && (file || !this.#commit)) await this.#adopt(answer.commit);
    this.#answers.set(path, file);
    const commit = isCommit(revision) ? revision : answer.commit;
    if (!file && commit) await this.#cache.recordAbsence(commit, path);
    return file;
  }

  async #adopt(commit: string): Promise<void> {
    await this.#cache.recordCommit(this.#address.revision, commit);
    // Answers so far are about an older commit, or are absences that a mirror gave with none.
    if (this.#commit) this.#answers.clear();
    for (const path of this.#answers.keys()) await this.#cache.recordAbsence(commit, path);
    this.#commit = commit;
    this.#isPinned = true;
  }

  async #download(path: string): Promise<string> {
    const { revision } = this.#address;
    let file = await this.#describe(path);
    // The file may be newer than the cached commit.
    if (!file && this.#commit && !this.#isPinned && !isCommit(revision)) file = await this.#ask(path, revision);
    if (!file) throw this.#absence(path);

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

  #absence(path: string): GgmlError {
    const reason = this.#commit
      ? `${this.#address.repo} has no such file at commit ${this.#commit.slice(0, 7)}`
      : "the hub has no such model or file; check the name";
    return new GgmlError("NOT_FOUND", `cannot open ${this.#labelOf(path)}: ${reason}`);
  }
}
