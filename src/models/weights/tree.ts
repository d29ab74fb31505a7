// Declared weights, nested in objects and arrays, and how they become loaded ones.

import { isRecord, show } from "../../base/values.js";
import { GgmlError, type Tensor, type Variable } from "../../index.js";
import type { Part } from "./arrange.js";
import type { LinearLayers } from "./linear.js";
import type { Role } from "./precision.js";

/** A name in the checkpoint; or, where the formats differ, the one in transformers and the one in GGUF. */
export type Name = string | readonly [transformers: string, gguf: string];

/** @internal Gives a value once the tensors have been read. */
export type Later<Value> = () => Value | Promise<Value>;

/** @internal What a declaration asks for its tensors. Each request is checked against the checkpoint at once. */
export interface Loader {
  readonly isGguf: boolean;
  readonly linearLayers: LinearLayers;
  /** Which of how many layers is being declared, if any. */
  layer?: { readonly index: number; readonly count: number };
  /** Whether what is being declared only serves to compute another tensor. */
  isSource?: boolean;
  /** The parts, end to end along the first axis. Neighbours that come out in one type share a variable. */
  request(this: Loader, role: Role, parts: readonly Part[]): () => Variable[];
  has(name: string): boolean;
  /** Says that the second of two requested tensors may be a copy of the first, and is then to be held once. */
  tie(name: string, copy: string): void;
  /** Computes a tensor into a frozen variable. */
  keep(tensor: Tensor): Promise<Variable>;
}

/** A weight that has been declared with `stored`. Loading turns it into a `Value`. */
export class Stored<Value> {
  /** Only for the type checker. */
  declare protected readonly value: Value;
  /** @internal */
  readonly prepare: (loader: Loader) => Later<Value>;

  /** @internal */
  constructor(prepare: (loader: Loader) => Later<Value>) {
    this.prepare = prepare;
  }
}

export type WeightTree = Stored<unknown> | undefined | readonly WeightTree[] | { readonly [key: string]: WeightTree };

/** The same nesting, with each declaration's value in its place. */
export type Loaded<Tree> =
  Tree extends Stored<infer Value> ? Value : { readonly [Key in keyof Tree]: Loaded<Tree[Key]> };

/** @internal */
export function prepareTree(loader: Loader, tree: unknown): Later<unknown> {
  if (tree === undefined) return () => undefined;
  if (tree instanceof Stored) return tree.prepare(loader);
  if (!Array.isArray(tree) && !isRecord(tree)) {
    throw new GgmlError("ARGUMENT", `weights are declared with stored.tensor and its kin, not as ${show(tree)}`);
  }
  const branches = Object.entries(tree).map(([key, branch]) => [key, prepareTree(loader, branch)] as const);
  return async () => {
    const loaded = (Array.isArray(tree) ? [] : {}) as Record<string, unknown>;
    for (const [key, later] of branches) loaded[key] = await later();
    return loaded;
  };
}

/** @internal */
export function nameIn(isGguf: boolean, name: Name): string {
  return typeof name === "string" ? name : name[isGguf ? 1 : 0];
}
