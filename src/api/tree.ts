import { GgmlError } from "../base/errors.js";
import { isPlainObject } from "../base/values.js";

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
