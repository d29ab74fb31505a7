import { GgmlError } from "../../base/errors.js";
import { isContainedName } from "../io/folder.js";
import { decodePath, encodePath } from "../io/http.js";
import { quote } from "../messages.js";

export interface HubAddress {
  /** `owner/name`. */
  readonly repo: string;
  /** A branch, a tag or a commit. */
  readonly revision: string;
  /** A file or a folder in the repository, or "" for its root. */
  readonly path: string;
  /** Picks one of a repository's GGUF models, as in `hf:owner/name:Q8_0`. */
  readonly tag?: string;
}

const DEFAULT_REVISION = "main";
/** A revision ends at a slash, unless it is a pull request's. Other slashes in one are written %2F. */
const ADDRESS = /^hf:(\w[\w.-]{0,95}\/\w[\w.-]{0,95})(?:@(refs\/pr\/\d+|[^/]+))?(?:\/(.*))?$/;
/** It comes before or after the revision. No name, revision or path has a colon. */
const TAG = /(?<=^hf:[^:]+):([\w.-]+)(?=@|$)/;

export function isHubAddress(text: string): boolean {
  return text.startsWith("hf:");
}

export function isCommit(revision: string): boolean {
  return /^[0-9a-f]{40}$/.test(revision);
}

export function parseHubAddress(text: string): HubAddress {
  const tag = TAG.exec(text)?.[1];
  const [, repo = "", encodedRevision = DEFAULT_REVISION, rest = ""] = ADDRESS.exec(text.replace(TAG, "")) ?? [];
  const revision = decodePath(encodedRevision);
  const path = rest.replace(/\/$/, "");
  // The hub forbids "--" in a name, which lets the cache use it for the slash.
  if (repo && !/--|\.\./.test(repo) && isContainedName(revision) && (path === "" || (!tag && isContainedName(path)))) {
    return { repo, revision, path, tag };
  }
  const form = "hf:owner/name[@revision][/path], as in hf:openai-community/gpt2, or hf:owner/name:Q8_0";
  throw new GgmlError("ARGUMENT", `${quote(text)} is not a valid hub address; the form is ${form}`);
}

export function addressText({ repo, revision, path }: HubAddress): string {
  return `hf:${repo}${revision === DEFAULT_REVISION ? "" : `@${revision}`}${path && `/${path}`}`;
}

export const PUBLIC_HUB = "https://huggingface.co";

export function routeTo({ repo, revision, path }: HubAddress): string {
  return `${repo}/resolve/${encodeURIComponent(revision)}/${encodePath(path)}`;
}

export function routeToListing({ repo, revision }: HubAddress): string {
  return `api/models/${repo}/revision/${encodeURIComponent(revision)}`;
}

/** GGUF files that are no model, such as projectors, or that a model's first shard stands for. */
const NO_MODEL = /(^|[/._-])(mmproj|imatrix)[^/]*$|-(?!00001)\d{5}-of-\d{5}\.gguf$/i;
/** A draft for speculative decoding. In capitals, as in m-MTP-Q8_0.gguf, the word is part of a whole model's name. */
const DRAFT = /(^|[/._-])(mtp|dflash|eagle3|dspark)-[^/]*$/;
/** A type in a file's name, with the shard's number after it. */
const TYPE_SUFFIX = /(^|[._-])(UD-)?([it]?q\d\w*|b?fp?(16|32)|(mx|nv)fp4\w*)(-\d{5}-of-\d{5})?\.gguf$/i;
const DEFAULT_TAGS = ["Q4_K_M", "Q8_0"];
const MOST_LISTED = 40;

/** The tag must be a whole word of the path, so that F16 does not find BF16. */
function hasTag(path: string, tag: string): boolean {
  return new RegExp(`(^|[./_-])${tag.replaceAll(".", "\\.")}([.-]|$)`, "i").test(path);
}

/**
 * Picks a GGUF model from a repository's files as llama.cpp's -hf does: by the tag, or else Q4_K_M, Q8_0 or the first.
 * The first will do only if the files are types of one model.
 */
export function chooseGguf(label: string, paths: readonly string[], tag: string | undefined): string {
  const models = paths.filter((path) => /\.gguf$/i.test(path) && !NO_MODEL.test(path) && !DRAFT.test(path)).sort();
  if (models.length === 0) throw new GgmlError("NOT_FOUND", `${label} has no GGUF model`);
  for (const wanted of tag ? [tag] : DEFAULT_TAGS) {
    const found = models.find((path) => hasTag(path, wanted));
    if (found) return found;
  }
  const stems = new Set(models.map((path) => path.slice(path.lastIndexOf("/") + 1).replace(TYPE_SUFFIX, "")));
  if (!tag && (models.length === 1 || (stems.size === 1 && TYPE_SUFFIX.test(models[0])))) return models[0];
  const listed = models.slice(0, MOST_LISTED).map(quote).join(", ") + (models.length > MOST_LISTED ? ", ..." : "");
  if (tag) throw new GgmlError("NOT_FOUND", `${label} has no ${tag} model, only ${listed}`);
  throw new GgmlError(
    "ARGUMENT",
    `${label} has ${models.length} GGUF models; write ${label}/FILE with one of ${listed}`,
  );
}
