import { fileURLToPath } from "node:url";
import { GgmlError, messageOf } from "../errors.js";

export { basename as baseName, dirname as parentPath, join as joinPath } from "node:path";

/** In a browser, a relative string is a URL relative to the page. Here it is a path, and stays as it is. */
export function resolveOnPage(text: string): string {
  return text;
}

export function pathOfUrl(url: URL | string): string {
  try {
    return fileURLToPath(url);
  } catch (cause) {
    throw new GgmlError("ARGUMENT", `${url} is not the URL of a local file: ${messageOf(cause)}`, { cause });
  }
}
