// Reads whole text and JSON files, such as a model's config, in the encodings and dialects that real tools write.
import { GgmlError, messageOf } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import { damaged, type FileInfo, printable, wrongFormat } from "../messages.js";
import { type ByteSource, readPrefix } from "./byte-source.js";

/** Well within the longest string that an engine can hold. */
const MAX_TEXT_BYTES = 2 ** 28;
const DECODE_SLICE_BYTES = 2 ** 19;
const NAN_PLACEHOLDER = "\0NaN";

/** Reads the whole source, and closes it. */
export async function readText(source: ByteSource): Promise<string> {
  const bytes = await readAndClose(source);
  const encoding = encodingOf(bytes);
  const decoder = new TextDecoder(encoding, { fatal: true });
  let text = "";
  for (let at = 0; at < bytes.length; at += DECODE_SLICE_BYTES) {
    const end = at + DECODE_SLICE_BYTES;
    try {
      text += decoder.decode(bytes.subarray(at, end), { stream: end < bytes.length });
    } catch {
      throw invalidText(source, encoding);
    }
    await yieldIfDue();
  }
  return text;
}

/** Reads the whole source, which holds an object or an array, and closes it. */
export async function readJson(source: ByteSource): Promise<unknown> {
  const bytes = await readAndClose(source);
  const text = decodeText(bytes, source, encodingOf(bytes));
  if (!/^\s*[[{]/.test(text)) throw wrongFormat(source.label, "a JSON file", bytes);
  try {
    return JSON.parse(text);
  } catch {
    return parsePythonJson(text, source);
  }
}

export async function readAndClose(source: ByteSource): Promise<Uint8Array> {
  try {
    if (source.size <= MAX_TEXT_BYTES) return await readPrefix(source, source.size);
    throw new GgmlError("FORMAT", `${source.label} is too large to read as text: it has ${source.size} bytes`);
  } finally {
    await source.close();
  }
}

export function decodeText(bytes: Uint8Array, file: FileInfo, encoding: string = "utf-8"): string {
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    throw invalidText(file, encoding);
  }
}

function invalidText(file: FileInfo, encoding: string): GgmlError {
  return damaged(file, `its text is not valid ${encoding.toUpperCase()}`);
}

export function parseJson(text: string, file: FileInfo, revive?: (key: string, value: unknown) => unknown): unknown {
  try {
    return JSON.parse(text, revive);
  } catch (error) {
    throw damaged(file, `its JSON is invalid (${printable(messageOf(error))})`);
  }
}

/** Detects UTF-16, which Windows programs often save, by its byte-order mark. */
export function encodingOf([first, second]: Uint8Array): string {
  if (first === 0xff && second === 0xfe) return "utf-16le";
  return first === 0xfe && second === 0xff ? "utf-16be" : "utf-8";
}

/** Python's json module reads and writes NaN and Infinity, and some real configs contain them. */
function parsePythonJson(text: string, file: FileInfo): unknown {
  let isInString = false;
  const standard = text.replace(/\\.|"|NaN|Infinity/gs, (token) => {
    if (token === '"') isInString = !isInString;
    if (isInString) return token;
    return token === "NaN" ? JSON.stringify(NAN_PLACEHOLDER) : token.replace("Infinity", "1e999");
  });
  return parseJson(standard, file, (_, value) => (value === NAN_PLACEHOLDER ? Number.NaN : value));
}
