import { encodePath } from "../io/http.js";
import type { HubAddress } from "./address.js";

export const PUBLIC_HUB = "https://huggingface.co";

export function routeTo({ repo, revision, path }: HubAddress): string {
  return `${repo}/resolve/${encodeURIComponent(revision)}/${encodePath(path)}`;
}

export function routeToListing({ repo, revision }: HubAddress): string {
  return `api/models/${repo}/revision/${encodeURIComponent(revision)}`;
}
