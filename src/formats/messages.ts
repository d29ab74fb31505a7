// Error messages about files: escaping of untrusted text, the errors that all parsers share, and format sniffing.
import { GgmlError } from "../base/errors.js";

export interface FileInfo {
  readonly label: string;
  readonly size: number;
}

/** Truncates and escapes untrusted text, from a file or a server, so that it is safe to print in a terminal. */
export function quote(text: string): string {
  return quoteUpTo(120, text);
}

export function quoteUpTo(maxLength: number, text: string): string {
  const short = text.length > maxLength ? `${text.slice(0, maxLength)}...` : text;
  return printable(JSON.stringify(short));
}

/** Escapes control characters. */
export function printable(text: string): string {
  return text.replace(/\p{Cc}/gu, (control) => `\\u${control.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** Describes an invalid argument, for an error message. */
export function describe(value: unknown): string {
  if (typeof value === "string") return quote(value);
  if (typeof value === "function") return "a function";
  if (value instanceof Promise) return "a Promise; is an await missing?";
  if (typeof value !== "object" || value === null) return String(value);
  return `an object of type ${Object.prototype.toString.call(value).slice(8, -1)}`;
}

export function shapeText(shape: readonly number[]): string {
  return `[${shape.join(", ")}]`;
}

/** Prefixes `context` to the message of any `GgmlError` that `action` throws. */
export function withContext<T>(context: string, action: () => T): T {
  try {
    return action();
  } catch (cause) {
    throw cause instanceof GgmlError ? new GgmlError(cause.code, `${context}: ${cause.message}`, { cause }) : cause;
  }
}

export function damaged(file: FileInfo, reason: string): GgmlError {
  return new GgmlError("FORMAT", `${file.label} is damaged: ${reason}`);
}

export function truncated(file: FileInfo, what: string, end: number): GgmlError {
  const reason = `it has ${file.size} bytes, but ${what} needs at least ${end}`;
  return new GgmlError("FORMAT", `${file.label} is truncated or damaged: ${reason}; download or copy it again`);
}

const CONVERT_PICKLE =
  "a pickled PyTorch checkpoint, which only Python can load. Convert it there: " +
  "import torch, safetensors.torch; " +
  'safetensors.torch.save_file({k: v.clone().contiguous() for k, v in torch.load(FILE, "cpu").items()}, "model.safetensors")';

/** How many leading bytes identify a file's format. */
export const SNIFF_BYTES = 256;

/** Files that are often mistaken for a model, by their first bytes as Latin-1. */
const SIGNATURES: readonly (readonly [RegExp, string])[] = [
  [/^$/, "empty"],
  [/^version https:\/\/git-lfs/, "a Git LFS pointer, which stands in for the real file; run `git lfs pull`"],
  [/^(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)/i, "an HTML or XML page; use the file's download link"],
  // whisper.cpp's header has the vocabulary's size, and then 1500 audio positions.
  [
    /^lmgg.{4}\xdc\cE\0\0/s,
    "in whisper.cpp's own format; load the original model, such as hf:openai/whisper-base, or make a GGUF file of that with `ggml-ts convert`",
  ],
  [/^(lmgg|fmgg|tjgg|algg)/, "in an old ggml format from before GGUF; convert the original model again"],
  [/^GGUF/, "a GGUF file; open it with openGguf, or change its types with `ggml-ts quantize`"],
  [
    /^.{4}\0{4}\{\s*"/s,
    "a safetensors file; open it with openSafetensors, load its folder as a model, or make a GGUF file with `ggml-ts convert`",
  ],
  [/^\s*\{\s*"/, "JSON; for a Hugging Face model or its tokenizer, name the folder"],
  [/^PK\cC\cD.*\.pkl|^\x80[\cB-\cE]/s, CONVERT_PICKLE],
  [/^PK\cC\cD/, "a zip archive; unpack it first"],
  [/^.\x8b\cH/, "compressed with gzip; unpack it first"],
  [/^\0{16,}$/, "blank at its start, as an unfinished download can be; download it again"],
];

/** Says what the file is instead of the expected format, or gives `fallback` if its signature is not recognised. */
export function wrongFormat(label: string, expected: string, head: Uint8Array, fallback?: string): GgmlError {
  const text = String.fromCharCode(...head.subarray(0, SNIFF_BYTES));
  const what = SIGNATURES.find(([pattern]) => pattern.test(text))?.[1];
  const reason = what ? `it is ${what}` : (fallback ?? `it starts with ${quote(text.slice(0, 16))}`);
  return new GgmlError("FORMAT", `${label} is not ${expected}: ${reason}`);
}

export function onlyPickled(label: string, name: string): GgmlError {
  return new GgmlError("UNSUPPORTED", `${label} has no safetensors weights, only ${name}: ${CONVERT_PICKLE}`);
}
