// Helpers for values of unknown type, from a file or a caller: type tests, descriptions for messages, and tree mapping.
import { GgmlError } from "./errors.js";

/** A promise does not count: it has no keys, so a forgotten `await` would pass for an empty record. */
export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value) && !(value instanceof Promise);
}

export function isPlainObject(value: object): boolean {
  const prototype = Object.getPrototypeOf(value);
  return prototype === null || Object.getPrototypeOf(prototype) === null;
}

/** Names a value's type, such as "a Float32Array". Only a number is given with its value. */
export function describeValue(value: unknown): string {
  if (value === null || value === undefined) return String(value);
  if (typeof value !== "object") return typeof value === "number" ? `the number ${value}` : `a ${typeof value}`;
  const name = value.constructor?.name ?? "Object";
  return `${/^[AEIO]/.test(name) ? "an" : "a"} ${name}`;
}

function jsonReplacer(_key: string, value: unknown): unknown {
  if (typeof value === "object" && value !== null && !Array.isArray(value) && !isPlainObject(value))
    return describeValue(value);
  return typeof value === "bigint" ? Number(value) : value;
}

function textOf(value: unknown): string {
  if (value instanceof Promise) return "a Promise; is an await missing?";
  if (typeof value !== "string" && typeof value !== "object") return String(value);
  if (isRecord(value) && !isPlainObject(value)) return describeValue(value);
  try {
    return JSON.stringify(value, jsonReplacer) ?? "an object";
  } catch {
    return "an object that contains itself";
  }
}

/** The value itself, as JSON where possible, cut short enough for a message. */
export function show(value: unknown): string {
  const text = textOf(value);
  return text.length > 80 ? `${text.slice(0, 77)}...` : text;
}

const MAX_TREE_DEPTH = 64;

/**
 * Maps the leaves of a tree of plain objects and arrays, like JAX's `tree_map`. Any other value is a leaf, and so is
 * anything that `isLeaf` accepts. Null and undefined stay as they are.
 */
export function mapTree(
  tree: unknown,
  replace: (leaf: unknown, path: string) => unknown,
  isLeaf?: (value: object) => boolean,
): unknown {
  const visit = (value: unknown, path: string, depth: number): unknown => {
    if (value === null || value === undefined) return value;
    if (typeof value !== "object" || isLeaf?.(value)) return replace(value, path);
    if (depth > MAX_TREE_DEPTH)
      throw new GgmlError("ARGUMENT", `objects are nested over ${MAX_TREE_DEPTH} deep; does one contain itself?`);
    if (Array.isArray(value)) return value.map((item, index) => visit(item, `${path}[${index}]`, depth + 1));
    if (!isPlainObject(value)) return replace(value, path);
    const prefix = path === "" ? "" : `${path}.`;
    return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, visit(item, prefix + key, depth + 1)]));
  };
  return visit(tree, "", 0);
}
