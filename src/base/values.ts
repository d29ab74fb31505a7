import { GgmlError } from "./errors.js";

// For values of unknown type, from a file or a caller.

/** A promise is none: it has no keys, so a forgotten `await` would pass for an empty record. */
export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value) && !(value instanceof Promise);
}

export function isPlainObject(value: object): boolean {
  const prototype = Object.getPrototypeOf(value);
  return prototype === null || Object.getPrototypeOf(prototype) === null;
}

export function describeValue(value: unknown): string {
  if (value === null || value === undefined) return String(value);
  if (typeof value !== "object") return typeof value === "number" ? `the number ${value}` : `a ${typeof value}`;
  const name = value.constructor?.name ?? "Object";
  return `${/^[AEIO]/.test(name) ? "an" : "a"} ${name}`;
}

function plain(_key: string, value: unknown): unknown {
  if (typeof value === "object" && value !== null && !Array.isArray(value) && !isPlainObject(value))
    return describeValue(value);
  return typeof value === "bigint" ? Number(value) : value;
}

function textOf(value: unknown): string {
  if (value instanceof Promise) return "a Promise; is an await missing?";
  if (typeof value !== "string" && typeof value !== "object") return String(value);
  if (isRecord(value) && !isPlainObject(value)) return describeValue(value);
  try {
    return JSON.stringify(value, plain) ?? "an object";
  } catch {
    return "an object that contains itself";
  }
}

/** Short enough for a message. */
export function show(value: unknown): string {
  const text = textOf(value);
  return text.length > 80 ? `${text.slice(0, 77)}...` : text;
}

const DEEPEST = 64;

/**
 * Builds the same nesting with each leaf replaced. Whatever is not a plain object or an array counts as a leaf, and so
 * does anything that `isLeaf` accepts. Null and undefined stay as they are.
 */
export function mapTree(
  tree: unknown,
  replace: (leaf: unknown, path: string) => unknown,
  isLeaf?: (value: object) => boolean,
): unknown {
  const visit = (value: unknown, path: string, depth: number): unknown => {
    if (value === null || value === undefined) return value;
    if (typeof value !== "object" || isLeaf?.(value)) return replace(value, path);
    if (depth > DEEPEST)
      throw new GgmlError("ARGUMENT", `objects are nested over ${DEEPEST} deep; does one contain itself?`);
    if (Array.isArray(value)) return value.map((item, index) => visit(item, `${path}[${index}]`, depth + 1));
    if (!isPlainObject(value)) return replace(value, path);
    const prefix = path === "" ? "" : `${path}.`;
    return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, visit(item, prefix + key, depth + 1)]));
  };
  return visit(tree, "", 0);
}
