import { GgmlError, throwIfAborted } from "../../../base/errors.js";
import type { PublicPart } from "../../../base/host/browser/stubs.js";
import { download, readCached, storeInCache } from "../../io/browser/downloads.js";
import { type ByteSource, sourceOfBlob, type TransferOptions } from "../../io/byte-source.js";
import { type HttpResponse, statusError } from "../../io/http.js";
import {
  addressText,
  fileRoute,
  type HubAddress,
  isCommit,
  listingRoute,
  namesInFolder,
  PUBLIC_HUB,
  pathInRepo,
} from "../address.js";
import type * as node from "../folder.js";

interface RepoListing {
  readonly commit: string;
  readonly paths: readonly string[];
}

/**
 * A folder on the hub, in a browser. A page cannot read the redirects that carry a file's metadata, so this fetches the
 * commit's file listing instead. The listing is cached with the files, so a model that was used once works offline.
 */
export class HubFolder implements PublicPart<node.HubFolder> {
  readonly label: string;
  readonly #address: HubAddress;
  readonly #options: TransferOptions;
  #listing: RepoListing | undefined;

  constructor(address: HubAddress, options: TransferOptions) {
    this.label = addressText(address);
    this.#address = address;
    this.#options = options;
  }

  async find(names: readonly string[]): Promise<string | undefined> {
    const { paths } = await this.#list();
    return names.find((name) => paths.includes(pathInRepo(this.#address, name)));
  }

  async open(name: string): Promise<ByteSource> {
    const path = pathInRepo(this.#address, name);
    const label = addressText({ ...this.#address, path });
    const { commit, paths } = await this.#list();
    if (!paths.includes(path)) {
      const reason = `${this.#address.repo} has no such file at commit ${commit.slice(0, 7)}`;
      throw new GgmlError("NOT_FOUND", `cannot open ${label}: ${reason}`);
    }
    const url = new URL(fileRoute({ ...this.#address, revision: commit, path }), PUBLIC_HUB);
    const cached = await readCached(url);
    const blob =
      cached?.blob ?? (await storeInCache(url, await download(url, path, this.#options, hubErrorFor(label))));
    return sourceOfBlob(blob, label);
  }

  async list(): Promise<string[]> {
    return namesInFolder(this.#address, (await this.#list()).paths);
  }

  async #list(): Promise<RepoListing> {
    const { signal } = this.#options;
    throwIfAborted(signal);
    if (this.#listing) return this.#listing;
    const url = new URL(listingRoute(this.#address), PUBLIC_HUB);
    const cached = await readCached(url);
    const fetched = cached ?? (await download(url, this.label, { signal }, hubErrorFor(this.label)));
    const listing = parseListing(await fetched.blob.text(), this.label);
    if (!cached) await storeInCache(url, fetched);
    // Concurrent calls must agree on the commit.
    this.#listing ??= listing;
    return this.#listing;
  }
}

function parseListing(text: string, label: string): RepoListing {
  try {
    const { sha, siblings }: { sha: string; siblings: { rfilename: string }[] } = JSON.parse(text);
    if (isCommit(sha)) return { commit: sha, paths: siblings.map(({ rfilename }) => String(rfilename)) };
  } catch {}
  throw new GgmlError("NETWORK", `cannot fetch ${label}: the answer is not the Hugging Face hub's; check any proxy`);
}

/** The hub does not distinguish a private model from one that does not exist. */
function hubErrorFor(label: string): (response: HttpResponse) => GgmlError {
  return (response: HttpResponse): GgmlError => {
    if (![401, 403, 404].includes(response.status)) return statusError(label, response);
    const advice = "check the name, or if it is private or gated, download it and pass the File";
    return new GgmlError("NOT_FOUND", `cannot fetch ${label}: the hub has no such public model; ${advice}`);
  };
}
