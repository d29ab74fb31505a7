// Reads the text that users give to a command, from a file, a pipe or standard input.
import { constants } from "node:buffer";
import { TextDecoder } from "node:util";
import { isPipe, isStandardInput, labelOfPath, readStream } from "../base/host/files.js";
import { encodingOf } from "../formats/io/text.js";
import { localPath } from "../formats/locate.js";
import { GgmlError } from "../gguf.js";

let isInputTaken = false;

/** The text of a command that takes either -p or -f. */
export async function readPrompt(
  { prompt, file }: { readonly prompt?: string; readonly file?: string },
  signal: AbortSignal,
): Promise<string> {
  if (prompt !== undefined) return prompt;
  if (file !== undefined) return readTextFile(file, signal);
  throw new GgmlError("ARGUMENT", "give a text with --prompt, or a file with --file, where - is standard input");
}

/** Reads text as editors save it: UTF-8, or UTF-16 with a byte-order mark. Every kind of line ending becomes \n. */
export async function readTextFile(path: string, signal?: AbortSignal): Promise<string> {
  claimInput(path);
  let text = "";
  for await (const decoded of decodeChunks(path, signal)) text = concatChecked(path, text, decoded);
  return text;
}

/** Yields a pipe's lines as they arrive, and a file's only once all of it has been decoded without error. */
export async function* readLines(path: string, signal: AbortSignal): AsyncGenerator<string> {
  const chunks = (await isPipe(path)) ? decodeChunks(path, signal) : await collectAll(decodeChunks(path, signal));
  let unfinished = "";
  for await (const decoded of chunks) {
    const [first, ...others] = decoded.split("\n");
    const lines = [concatChecked(path, unfinished, first), ...others];
    unfinished = lines.pop() ?? "";
    yield* lines;
  }
  if (unfinished !== "") yield unfinished;
}

/** A second reader of standard input would find it empty. */
export function claimInput(path: string): void {
  if (!isStandardInput(path)) return;
  if (isInputTaken) throw new GgmlError("ARGUMENT", "standard input can be read only once; name a file for the other");
  isInputTaken = true;
}

async function* decodeChunks(path: string, signal: AbortSignal | undefined): AsyncGenerator<string> {
  let decoder: TextDecoder | undefined;
  let endsInCarriageReturn = false;
  const decode = (bytes: Uint8Array, stream: boolean): string => {
    decoder ??= new TextDecoder(encodingOf(bytes), { fatal: true });
    const raw = decodeOrRefuse(path, decoder, bytes, stream);
    const text = endsInCarriageReturn ? raw.replace(/^\n/, "") : raw;
    if (raw !== "") endsInCarriageReturn = raw.endsWith("\r");
    return text.replace(/\r\n?/g, "\n");
  };
  let pending = new Uint8Array();
  for await (const chunk of readStream(localPath(path), signal)) {
    const bytes = pending.length > 0 ? Buffer.concat([pending, chunk]) : chunk;
    // A pipe may deliver the first byte of a byte-order mark alone.
    pending = !decoder && bytes.length === 1 && bytes[0] >= 0xfe ? bytes : new Uint8Array();
    if (pending.length === 0) yield decode(bytes, true);
  }
  yield decode(pending, false);
}

function decodeOrRefuse(path: string, decoder: TextDecoder, bytes: Uint8Array, stream: boolean): string {
  try {
    const text = decoder.decode(bytes, { stream });
    // UTF-32, and UTF-16 without a byte-order mark, decode without error but leave NULs.
    if (!text.includes("\0")) return text;
  } catch {
    // Refused below.
  }
  const rule = "is not text in UTF-8, or in UTF-16 with a byte-order mark; save it as UTF-8";
  throw new GgmlError("FORMAT", `${labelOfPath(path)} ${rule}`);
}

async function collectAll(chunks: AsyncIterable<string>): Promise<string[]> {
  const all: string[] = [];
  for await (const decoded of chunks) all.push(decoded);
  return all;
}

function concatChecked(path: string, text: string, more: string): string {
  if (text.length + more.length <= constants.MAX_STRING_LENGTH) return text + more;
  const limit = `over ${constants.MAX_STRING_LENGTH} characters`;
  throw new GgmlError("FORMAT", `${labelOfPath(path)} is too long, at ${limit}; split it`);
}
