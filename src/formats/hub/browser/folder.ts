import { GgmlError, throwIfAborted } from "../../../base/errors.js";
import type { PublicPart } from "../../../base/host/browser/stubs.js";
import { download, keep, recall } from "../../io/browser/downloads.js";
import { type ByteSource, sourceOfBlob, type TransferOptions } from "../../io/byte-source.js";
import { checkContainedName } from "../../io/folder.js";
import { type Reply, statusError } from "../../io/http.js";
import { addressText, type HubAddress, isCommit, PUBLIC_HUB, routeTo, routeToListing } from "../address.js";
import type * as node from "../folder.js";

interface Listing {
  readonly commit: string;
  readonly paths: readonly string[];
}

/**
 * A folder on the hub. A page cannot read the redirects in which the hub describes files, so it asks for the list of a
 * commit's files. That is cached with them, so what has been used once needs no network.
 */
export class HubFolder implements PublicPart<node.HubFolder> {
  readonly label: string;
  readonly #address: HubAddress;
  readonly #options: TransferOptions;
  #listing: Listing | undefined;

  constructor(address: HubAddress, options: TransferOptions) {
    this.label = addressText(address);
    this.#address = address;
    this.#options = options;
  }

  async find(names: readonly string[]): Promise<string | undefined> {
    const { paths } = await this.#list();
    return names.find((name) => paths.includes(this.#pathOf(name)));
  }

  async open(name: string): Promise<ByteSource> {
    const path = this.#pathOf(name);
    const label = addressText({ ...this.#address, path });
    const { commit, paths } = await this.#list();
    if (!paths.includes(path)) {
      const reason = `${this.#address.repo} has no such file at commit ${commit.slice(0, 7)}`;
      throw new GgmlError("NOT_FOUND", `cannot open ${label}: ${reason}`);
    }
    const url = new URL(routeTo({ ...this.#address, revision: commit, path }), PUBLIC_HUB);
    const cached = await recall(url);
    const blob = cached?.blob ?? (await keep(url, await download(url, path, this.#options, refusalOf(label))));
    return sourceOfBlob(blob, label);
  }

  async list(): Promise<string[]> {
    const start = this.#address.path && `${this.#address.path}/`;
    const { paths } = await this.#list();
    return paths.filter((each) => each.startsWith(start)).map((each) => each.slice(start.length));
  }

  #pathOf(name: string): string {
    return [this.#address.path, checkContainedName(name)].filter(Boolean).join("/");
  }

  async #list(): Promise<Listing> {
    const { signal } = this.#options;
    throwIfAborted(signal);
    if (this.#listing) return this.#listing;
    const url = new URL(routeToListing(this.#address), PUBLIC_HUB);
    const cached = await recall(url);
    const answer = cached ?? (await download(url, this.label, { signal }, refusalOf(this.label)));
    const listing = parseListing(await answer.blob.text(), this.label);
    if (!cached) await keep(url, answer);
    // Calls that overlap must agree on the commit.
    this.#listing ??= listing;
    return this.#listing;
  }
}

function parseListing(text: string, label: string): Listing {
  try {
    const { sha, siblings }: { sha: string; siblings: { rfilename: string }[] } = JSON.parse(text);
    if (isCommit(sha)) return { commit: sha, paths: siblings.map(({ rfilename }) => String(rfilename)) };
  } catch {}
  throw new GgmlError("NETWORK", `cannot fetch ${label}: the answer is not the Hugging Face hub's; check any proxy`);
}

/** The hub answers alike for a model that is private and one that does not exist. */
function refusalOf(label: string): (reply: Reply) => GgmlError {
  return (reply: Reply): GgmlError => {
    if (![401, 403, 404].includes(reply.status)) return statusError(label, reply);
    const advice = "check the name, or if it is private or gated, download it and pass the File";
    return new GgmlError("NOT_FOUND", `cannot fetch ${label}: the hub has no such public model; ${advice}`);
  };
}
