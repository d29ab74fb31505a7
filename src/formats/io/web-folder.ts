import type { ByteSource, TransferOptions } from "./byte-source.js";
import { checkContainedName, type Folder } from "./folder.js";
import { encodePath, labelOfUrl, request, statusError } from "./http.js";
import { openUrl } from "./url-source.js";

/** The files under a URL that ends with a slash. Its query goes with every request. */
export function webFolder(url: URL, options: TransferOptions): Folder {
  const urlOf = (name: string): URL => new URL(encodePath(checkContainedName(name)) + url.search, url);

  async function exists(file: URL): Promise<boolean> {
    const reply = await request(file, { method: "HEAD", signal: options.signal });
    reply.discard();
    // For a missing file, a bucket may deny access, and a single-page site sends its page.
    if (reply.status === 404 || reply.status === 403) return false;
    if (reply.status !== 200) throw statusError(labelOfUrl(file), reply);
    return !reply.headers.get("content-type")?.startsWith("text/html");
  }

  return {
    label: labelOfUrl(url),
    async find(names: readonly string[]): Promise<string | undefined> {
      for (const name of names) if (await exists(urlOf(name))) return name;
      return undefined;
    },
    open: async (name: string): Promise<ByteSource> => openUrl(urlOf(name), options),
  };
}
