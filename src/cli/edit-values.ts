// Metadata values as people type them.
import { GgmlError, type GgufInput, type GgufType, ggufValue } from "../gguf.js";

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
