import { readFile } from "node:fs/promises";
import { GgmlError } from "../gguf.js";

/** Reads a file as editors save it: UTF-8, or UTF-16 with a byte-order mark, and with any kind of line ending. */
export async function readTextFile(path: string): Promise<string> {
  const bytes = await readFile(path).catch((cause: Error) => {
    // Node's form is "ENOENT: no such file or directory, open '/the/path'".
    throw new GgmlError("IO", `cannot read ${path}: ${cause.message.replace(/^E[A-Z]+: ([^,]+).*/s, "$1")}`, { cause });
  });
  const mark = bytes.toString("hex", 0, 2);
  const text = decode(bytes, mark === "fffe" ? "utf-16le" : mark === "feff" ? "utf-16be" : "utf-8");
  // UTF-16 without a mark, and UTF-32, decode without complaint but leave NULs.
  if (text !== undefined && !text.includes("\0")) return text.replace(/\r\n?/g, "\n");
  throw new GgmlError("FORMAT", `${path} is not text in UTF-8, or in UTF-16 with a byte-order mark; save it as UTF-8`);
}

function decode(bytes: Uint8Array, encoding: string): string | undefined {
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    return undefined;
  }
}
