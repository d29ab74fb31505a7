// Structural keys: strings that are equal exactly when two computations have the same structure. They drive the plan
// cache, common subexpression elimination (CSE) and the reuse of kernel calls between repeated layers.
import { type Layout, type Shape, sameLayout, sameShape } from "./layout.js";

/** A node, as an input of another: a layout over a storage. */
interface StorageView extends Layout {
  readonly storage: Layout;
}

const objectIds = new WeakMap<object, number>();
let nextObjectId = 0;

/** Ops and functions are keyed by identity, since users choose their names. */
export function objectId(object: object): number {
  const known = objectIds.get(object);
  if (known !== undefined) return known;
  objectIds.set(object, nextObjectId);
  return nextObjectId++;
}

/** Serialises an op's attributes. Unlike JSON, this distinguishes NaN, the infinities, -0 and functions. */
export function attrsKey(attrs: unknown): string {
  if (typeof attrs === "string") return attrs;
  if (typeof attrs === "function") return `#${objectId(attrs)}`;
  if (typeof attrs !== "object" || attrs === null) return Object.is(attrs, -0) ? "-0" : String(attrs);
  if (Array.isArray(attrs)) return `[${attrs.map(attrsKey).join()}]`;
  let fields = "";
  for (const name in attrs) fields += `${name}:${attrsKey((attrs as Record<string, unknown>)[name])},`;
  return `{${fields}}`;
}

function hasStorageLayout(operand: StorageView): boolean {
  return sameLayout(operand, operand.storage);
}

/** Says how an operand views its storage, but not which storage that is. */
export function operandKey(operand: StorageView): string {
  return hasStorageLayout(operand) ? "." : `(${operand.shape.join()};${operand.strides.join()};${operand.offset})`;
}

/** `operandKey(a) === operandKey(b)`, without building the strings. */
export function sameOperandKey(a: StorageView, b: StorageView): boolean {
  return hasStorageLayout(a) ? hasStorageLayout(b) : !hasStorageLayout(b) && sameLayout(a, b);
}

/** Interns strings as small integers, so that a key holds each distinct string only once. */
export class Interner {
  readonly #ids = new Map<string, number>();

  /** In order of id. */
  readonly strings: string[] = [];

  intern(text: string): number {
    let id = this.#ids.get(text);
    if (id === undefined) {
      id = this.strings.push(text) - 1;
      this.#ids.set(text, id);
    }
    return id;
  }
}

export const HASH_FACTOR = 0x9e3779b1;

/** A table keyed by lists of integers, which are cheaper to hash and compare than to turn into strings. */
export class NumericKeys<Value> {
  /** Open addressing: a key that finds its hash taken has the next. */
  readonly #entries = new Map<number, { readonly key: readonly number[]; readonly value: Value }>();

  /** The first value that was given with an equal key. */
  intern(key: readonly number[], value: Value): Value {
    let hash = 0;
    for (let i = 0; i < key.length; i++) hash = Math.imul(hash ^ (hash >>> 15) ^ key[i], HASH_FACTOR);
    for (hash >>>= 3; this.#entries.has(hash); hash++) {
      const known = this.#entries.get(hash);
      if (known && sameShape(known.key, key)) return known.value;
    }
    this.#entries.set(hash, { key, value });
    return value;
  }
}

/** Appends a shape to a numeric key, prefixed with its rank so that the key stays unambiguous. */
export function pushShape(key: number[], shape: Shape): void {
  key.push(shape.length, ...shape);
}
