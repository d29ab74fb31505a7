import { GgmlError } from "../../base/errors.js";
import { isContainedName } from "../io/folder.js";
import { decodePath } from "../io/http.js";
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
