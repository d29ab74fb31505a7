import { fileURLToPath } from "node:url";
import { GgmlError, messageOf } from "../errors.js";

export { basename as baseName, dirname as parentPath, join as joinPath } from "node:path";

export function pathOfUrl(url: URL | string): string {
  try {
    return fileURLToPath(url);
  } catch (cause) {
    throw new GgmlError("ARGUMENT", `${url} is not the URL of a local file: ${messageOf(cause)}`, { cause });
  }
}
