import { hasProcessEnded, processTag } from "../../base/host/environment.js";
import { isFile, listFolder, makeFolder, moveFile, removeFile, statusOf } from "../../base/host/files.js";
import { baseName, joinPath, parentPath } from "../../base/host/paths.js";

/*
 * Node has no file locks, so no two downloads share a file. Each writes <blob>.<owner>.<random>.incomplete, and
 * takes over an abandoned one by renaming it, which only one taker can do.
 */

const PARTIAL_NAME = /^([\w-]+)\.([\w-]+)\.[0-9a-f]+\.incomplete$/;
const NO_OWNER = "paused";
/** A file that has not grown for this long is abandoned, whichever machine was writing it. */
const IDLE_MILLISECONDS = 10 * 60_000;

function partialPath(blob: string, owner: string): string {
  return `${blob}.${owner}.${crypto.randomUUID().slice(0, 8)}.incomplete`;
}

async function abandonedPartials(blob: string): Promise<string[]> {
  const folder = parentPath(blob);
  const abandoned: string[] = [];
  for (const name of await listFolder(folder)) {
    const [, etag, owner] = PARTIAL_NAME.exec(name) ?? [];
    if (etag !== baseName(blob)) continue;
    const path = joinPath(folder, name);
    const status = await statusOf(path);
    const isIdle = status !== undefined && Date.now() - status.modifiedAt > IDLE_MILLISECONDS;
    if (owner === NO_OWNER || isIdle || hasProcessEnded(owner)) abandoned.push(path);
  }
  return abandoned;
}

/** A path for this download alone. It holds the start of the blob if an earlier one left that behind. */
export async function claimPartial(blob: string): Promise<string> {
  await makeFolder(parentPath(blob));
  const mine = partialPath(blob, processTag());
  for (const path of await abandonedPartials(blob)) if (await moveFile(path, mine)) break;
  return mine;
}

export async function leavePartial(partial: string, blob: string): Promise<void> {
  await moveFile(partial, partialPath(blob, NO_OWNER));
}

/** Gives a verified download its final name, and says whether the blob is now there. */
export async function completePartial(partial: string, blob: string): Promise<boolean> {
  if (!(await isFile(blob))) await moveFile(partial, blob);
  for (const path of [partial, ...(await abandonedPartials(blob))]) await removeFile(path);
  return isFile(blob);
}
