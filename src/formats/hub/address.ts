// Addresses on the Hugging Face hub: parses `hf:owner/name[@revision][/path]`, maps it to the hub's URL routes, and
// chooses a GGUF model where an address names only a repository.
import { GgmlError } from "../../base/errors.js";
import { checkContainedName, isContainedName } from "../io/folder.js";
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
/** A revision ends at the next slash, except for a pull request's. Other slashes in a revision are written %2F. */
const ADDRESS = /^hf:(\w[\w.-]{0,95}\/\w[\w.-]{0,95})(?:@(refs\/pr\/\d+|[^/]+))?(?:\/(.*))?$/;
/** The tag may come before or after the revision. No name, revision or path contains a colon. */
const TAG = /(?<=^hf:[^:]+):([\w.-]+)(?=@|$)/;

export const PUBLIC_HUB = "https://huggingface.co";

/** GGUF files to skip: multimodal projectors, importance matrices, and all shards but the first. */
const NOT_A_MODEL = /(^|[/._-])(mmproj|imatrix)[^/]*$|-(?!00001)\d{5}-of-\d{5}\.gguf$/i;
/** A draft model for speculative decoding. In capitals, as in m-MTP-Q8_0.gguf, the word marks a full model instead. */
const DRAFT = /(^|[/._-])(mtp|dflash|eagle3|dspark)-[^/]*$/;
/** The quantisation type at the end of a file name, with any shard number. */
const TYPE_SUFFIX = /(^|[._-])(UD-)?([it]?q\d\w*|b?fp?(16|32)|(mx|nv)fp4\w*)(-\d{5}-of-\d{5})?\.gguf$/i;
const DEFAULT_TAGS = ["Q4_K_M", "Q8_0"];
const MAX_LISTED = 40;

export function isHubAddress(text: string): boolean {
  return text.startsWith("hf:");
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

export function isCommit(revision: string): boolean {
  return /^[0-9a-f]{40}$/.test(revision);
}

/** The path in the repository of a file in the address's folder. */
export function pathInRepo({ path }: HubAddress, name: string): string {
  return [path, checkContainedName(name)].filter(Boolean).join("/");
}

/** The reverse of `pathInRepo`, for those of a repository's paths that lie under the address's folder. */
export function namesInFolder({ path }: HubAddress, paths: readonly string[]): string[] {
  const prefix = path && `${path}/`;
  return paths.filter((each) => each.startsWith(prefix)).map((each) => each.slice(prefix.length));
}

export function fileRoute({ repo, revision, path }: HubAddress): string {
  return `${repo}/resolve/${encodeURIComponent(revision)}/${encodePath(path)}`;
}

export function listingRoute({ repo, revision }: HubAddress): string {
  return `api/models/${repo}/revision/${encodeURIComponent(revision)}`;
}

/**
 * Chooses a GGUF model with the same preferences as llama.cpp's -hf: the tag, or else Q4_K_M, Q8_0 or the first file.
 * The first file is used only if all are quantisations of one model.
 */
export function chooseGguf(label: string, paths: readonly string[], tag: string | undefined): string {
  const models = paths.filter((path) => /\.gguf$/i.test(path) && !NOT_A_MODEL.test(path) && !DRAFT.test(path)).sort();
  if (models.length === 0) throw new GgmlError("NOT_FOUND", `${label} has no GGUF model`);
  const [preferred] = (tag ? [tag] : DEFAULT_TAGS).flatMap((each) => models.filter((path) => hasTag(path, each)));
  if (preferred) return preferred;
  const stems = new Set(models.map((path) => path.slice(path.lastIndexOf("/") + 1).replace(TYPE_SUFFIX, "")));
  if (!tag && (models.length === 1 || (stems.size === 1 && TYPE_SUFFIX.test(models[0])))) return models[0];
  const listed = models.slice(0, MAX_LISTED).map(quote).join(", ") + (models.length > MAX_LISTED ? ", ..." : "");
  if (tag) throw new GgmlError("NOT_FOUND", `${label} has no ${tag} model, only ${listed}`);
  const message = `${label} has ${models.length} GGUF models; write ${label}/FILE with one of ${listed}`;
  throw new GgmlError("ARGUMENT", message);
}

/** A tag is bounded by separators, since one type's name is often part of another's, as Q2_K is of Q2_K_L. */
function hasTag(path: string, tag: string): boolean {
  return new RegExp(`(^|[./_-])${tag.replaceAll(".", "\\.")}([.-]|$)`, "i").test(path);
}
