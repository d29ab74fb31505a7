// `ggml-ts edit`: sets, removes and renames a GGUF file's metadata keys, from flags or from a file of edits.
import { dirname, resolve } from "node:path";
import { isPipe, isStandardInput, labelOfPath } from "../base/host/files.js";
import { localPath } from "../formats/locate.js";
import { GgmlError, type GgufInput, type GgufMetadata, type GgufType, ggufValue } from "../gguf.js";
import { inputPath } from "./flags.js";
import { rewrite } from "./model-files.js";
import { readTextFile } from "./text-file.js";

const VERBS = ["set", "set-file", "remove", "rename"] as const;

export interface EditFlag {
  readonly verb: (typeof VERBS)[number] | "from";
  readonly text: string;
}

interface Edit extends EditFlag {
  /** The flag or the line that the edit came from, for error messages. */
  readonly origin: string;
  /** The folder that the edit's paths are relative to. */
  readonly folder: string;
}

const TYPED_KEY = /^(.*):\s*((?:[uif]\d+|bool|string|array)(?:\[\])?)$/is;

export async function edit(
  input: string,
  output: string,
  flags: readonly EditFlag[],
  signal: AbortSignal,
): Promise<void> {
  const edits: Edit[] = [];
  for (const flag of flags) {
    if (flag.verb === "from") edits.push(...(await readEdits(inputPath(flag.text), signal)));
    else edits.push({ ...flag, origin: `--${flag.verb} ${flag.text.slice(0, 80)}`, folder: "." });
  }
  if (edits.length === 0)
    throw argumentError("there is nothing to change; give --set, --set-file, --remove or --rename");
  const change = async (original: GgufMetadata): Promise<GgufMetadata> => {
    let metadata = original;
    for (const each of edits) {
      metadata = await apply(metadata, each, signal).catch((cause: unknown) => {
        throw cause instanceof GgmlError ? new GgmlError(cause.code, `${each.origin}: ${cause.message}`) : cause;
      });
    }
    return metadata;
  };
  await rewrite(input, output, signal, { change, mayBeInPlace: true });
}

function argumentError(message: string): GgmlError {
  return new GgmlError("ARGUMENT", message);
}

/** Each line is a flag, with or without its dashes. Blank lines and lines that start with # are skipped. */
async function readEdits(path: string, signal: AbortSignal): Promise<Edit[]> {
  const folder = isStandardInput(path) || (await isPipe(path)) ? "." : dirname(localPath(path));
  return (await readTextFile(path, signal)).split("\n").flatMap((line, index) => {
    if (/^\s*(#|$)/.test(line)) return [];
    const origin = `${labelOfPath(path)}, line ${index + 1}`;
    const [, word, rest] = /^(?:--)?(\S+)\s+(.*)$/s.exec(line.trim()) ?? [];
    const verb = VERBS.find((each) => each === word?.toLowerCase());
    if (!verb)
      throw argumentError(
        `${origin}: expected one of ${VERBS.join(", ")}, and then a key, but got "${line.slice(0, 40)}"`,
      );
    return [{ verb, text: rest.replace(/=\s*(.*)/s, (_, value) => `=${unquoted(value)}`), origin, folder }];
  });
}

/** Double quotes keep a value's outer spaces, and allow JSON's escapes. */
function unquoted(value: string): string {
  if (!/^".*"$/s.test(value)) return value;
  try {
    return JSON.parse(value);
  } catch {
    return value;
  }
}

async function apply(metadata: GgufMetadata, { verb, text, folder }: Edit, signal: AbortSignal): Promise<GgufMetadata> {
  if (verb === "remove") return metadata.with(new Map([[existing(metadata, text), undefined]]));
  const at = text.indexOf("=");
  if (at < 0) throw argumentError(`expected ${verb === "rename" ? "OLD=NEW" : "KEY=VALUE"}, but "${text}" has no "="`);
  const [left, right] = [text.slice(0, at).trim(), text.slice(at + 1)];
  if (verb === "rename") return rename(metadata, existing(metadata, left), right.trim());

  const [, key = left, explicitType] = metadata.has(left) ? [] : (TYPED_KEY.exec(left) ?? []);
  if (key.includes(":") && !explicitType && !metadata.has(key)) {
    throw argumentError(`"${key}" ends in no known type; write it as in key:u32, key:f32, key:bool or key:string[]`);
  }
  const type = (explicitType?.toLowerCase() as GgufType | undefined) ?? metadata.entry(key)?.type;
  const value =
    verb === "set"
      ? parseValue(right, type)
      : parseValue(await readTextFile(pathIn(folder, right), signal), type ?? "string");
  return metadata.with(new Map([[key.trim(), value]]));
}

function pathIn(folder: string, text: string): string {
  const path = localPath(inputPath(text));
  return isStandardInput(path) ? path : resolve(folder, path);
}

function existing(metadata: GgufMetadata, key: string): string {
  if (metadata.has(key)) return key;
  throw new GgmlError("NOT_FOUND", `the file has no key "${key}"; ggml-ts info lists its keys`);
}

/** The key keeps its position, type and bytes. */
function rename(metadata: GgufMetadata, from: string, to: string): GgufMetadata {
  if (to !== from && metadata.has(to)) throw argumentError(`the file already has a key "${to}"; remove that first`);
  const keys = [...metadata.keys()];
  const emptied = metadata.with(new Map(keys.map((key) => [key, undefined])));
  return emptied.with(new Map(keys.map((key) => [key === from ? to : key, metadata.entry(key)])));
}

const INTEGER = /^[+-]?\d+$/;
const REAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
const NOT_FINITE = /^([+-]?inf(inity)?|nan)$/i;
const BOOLEAN = /^(true|false)$/i;

/** Parses a value as a user types it. Without `type`, it is a number, boolean or array if it looks like one. */
export function parseValue(text: string, type: GgufType | undefined): GgufInput {
  if (type === "string") return text;
  const trimmed = text.trim();
  if (type) return ggufValue(type, type.endsWith("[]") ? parseArray(trimmed, type) : parseScalar(trimmed, type));
  if (INTEGER.test(trimmed)) return parseScalar(trimmed, "i64");
  if (REAL.test(trimmed)) return parseValue(trimmed, "f32");
  if (BOOLEAN.test(trimmed)) return parseScalar(trimmed, "bool");
  return parseJsonArray(trimmed) ?? text;
}

/** Returns invalid text unchanged, so that `ggufValue` reports it. */
function parseScalar(text: string, type: string): GgufInput {
  if (type === "bool") return BOOLEAN.test(text) ? text.toLowerCase() === "true" : text;
  if (!type.startsWith("f")) {
    if (!INTEGER.test(text)) return text;
    return Number.isSafeInteger(Number(text)) ? Number(text) : BigInt(text);
  }
  if (NOT_FINITE.test(text)) return Number(text.replace(/inf.*/i, "Infinity"));
  return REAL.test(text) && Number.isFinite(Number(text)) ? Number(text) : text;
}

function parseArray(text: string, type: GgufType): GgufInput {
  const isJson = type === "string[]" || type === "array[]";
  const items = isJson ? parseJsonArray(text) : parseScalars(text, type.slice(0, -2));
  if (items) return items;
  const message = `a value of the type ${type} is a JSON array, such as ${isJson ? '["a"]' : "[1, 2]"}`;
  throw new GgmlError("ARGUMENT", message);
}

/** JSON.parse would round 64-bit integers. */
function parseScalars(text: string, type: string): GgufInput[] | undefined {
  const inner = /^\[(.*)\]$/s.exec(text)?.[1].trim();
  return inner === "" ? [] : inner?.split(",").map((item) => parseScalar(item.trim(), type));
}

function parseJsonArray(text: string): GgufInput[] | undefined {
  try {
    return text.startsWith("[") ? JSON.parse(text) : undefined;
  } catch {
    return undefined;
  }
}
