import { dirname, resolve } from "node:path";
import { isPipe, isStandardInput, labelOfPath } from "../base/host/pipes.js";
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
  /** Where it was written, for messages. */
  readonly origin: string;
  /** What the paths in it are relative to. */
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
  if (edits.length === 0) throw refusal("there is nothing to change; give --set, --set-file, --remove or --rename");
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

function refusal(message: string): GgmlError {
  return new GgmlError("ARGUMENT", message);
}

/** Each line is a flag, with or without its dashes. Blank lines and those that start with # are passed over. */
async function readEdits(path: string, signal: AbortSignal): Promise<Edit[]> {
  const folder = isStandardInput(path) || (await isPipe(path)) ? "." : dirname(localPath(path));
  return (await readTextFile(path, signal)).split("\n").flatMap((line, index) => {
    if (/^\s*(#|$)/.test(line)) return [];
    const origin = `${labelOfPath(path)}, line ${index + 1}`;
    const [, word, rest] = /^(?:--)?(\S+)\s+(.*)$/s.exec(line.trim()) ?? [];
    const verb = VERBS.find((each) => each === word?.toLowerCase());
    if (!verb)
      throw refusal(`${origin}: expected one of ${VERBS.join(", ")}, and then a key, but got "${line.slice(0, 40)}"`);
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
  if (at < 0) throw refusal(`expected ${verb === "rename" ? "OLD=NEW" : "KEY=VALUE"}, but "${text}" has no "="`);
  const [left, right] = [text.slice(0, at).trim(), text.slice(at + 1)];
  if (verb === "rename") return rename(metadata, existing(metadata, left), right.trim());

  const [, key = left, stated] = metadata.has(left) ? [] : (TYPED_KEY.exec(left) ?? []);
  if (key.includes(":") && !stated && !metadata.has(key)) {
    throw refusal(`"${key}" ends in no known type; write it as in key:u32, key:f32, key:bool or key:string[]`);
  }
  const type = (stated?.toLowerCase() as GgufType | undefined) ?? metadata.entry(key)?.type;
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

/** The key keeps its place, type and bytes. */
function rename(metadata: GgufMetadata, from: string, to: string): GgufMetadata {
  if (to !== from && metadata.has(to)) throw refusal(`the file already has a key "${to}"; remove that first`);
  const keys = [...metadata.keys()];
  const emptied = metadata.with(new Map(keys.map((key) => [key, undefined])));
  return emptied.with(new Map(keys.map((key) => [key === from ? to : key, metadata.entry(key)])));
}

// Metadata values as people type them.

const INTEGER = /^[+-]?\d+$/;
const REAL = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i;
const NOT_FINITE = /^([+-]?inf(inity)?|nan)$/i;
const BOOLEAN = /^(true|false)$/i;

/** Without a type, the text is a number, a boolean or an array if it looks like one, and otherwise a string. */
export function parseValue(text: string, type: GgufType | undefined): GgufInput {
  if (type === "string") return text;
  const bare = text.trim();
  if (type) return ggufValue(type, type.endsWith("[]") ? parseArray(bare, type) : parseScalar(bare, type));
  if (INTEGER.test(bare)) return parseScalar(bare, "i64");
  if (REAL.test(bare)) return parseValue(bare, "f32");
  if (BOOLEAN.test(bare)) return parseScalar(bare, "bool");
  return parseJsonArray(bare) ?? text;
}

/** Gives back text that is no such value, for `ggufValue` to refuse. */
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
  throw new GgmlError(
    "ARGUMENT",
    `a value of the type ${type} is a JSON array, such as ${isJson ? '["a"]' : "[1, 2]"}`,
  );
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
