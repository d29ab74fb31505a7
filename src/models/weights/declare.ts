// How an architecture says which tensors it needs, and in what form.
import type { Variable } from "../../index.js";

/** Decides what a weight is converted to. */
export type Role = "matrix" | "vocabulary" | "exact";

/** A tensor in the checkpoint, with the shape that it must have there. */
export interface Part {
  readonly name: string;
  readonly shape: readonly number[];
  readonly isTransposed: boolean;
}

/** One variable to be: its parts, end to end along the first axis. */
export class Weight {
  readonly role: Role;
  readonly parts: readonly Part[];

  constructor(role: Role, parts: readonly Part[]) {
    this.role = role;
    this.parts = parts;
  }
}

/** Matrices that read one input. Neighbours of one type become one variable, since one large matmul is faster. */
export class Stack {
  readonly matrices: readonly Weight[];

  constructor(matrices: readonly Weight[]) {
    this.matrices = matrices;
  }
}

export type WeightTree = Weight | Stack | undefined | readonly WeightTree[] | { readonly [key: string]: WeightTree };

export type Loaded<Tree> = Tree extends Weight
  ? Variable
  : Tree extends Stack
    ? readonly Variable[]
    : Tree extends readonly (infer Item)[]
      ? readonly Loaded<Item>[]
      : { readonly [K in keyof Tree]: Loaded<Tree[K]> };

/** A linear layer's weight, which takes the type that the model is loaded in. */
export function matrix(name: string, shape: readonly number[]): Weight {
  return new Weight("matrix", [{ name, shape, isTransposed: false }]);
}

/** The token embedding or the output layer, which suffer most from coarse types, and get at least 8 bits. */
export function vocabulary(name: string, shape: readonly number[]): Weight {
  return new Weight("vocabulary", [{ name, shape, isTransposed: false }]);
}

/** A small tensor, such as a bias or a norm's scale, which is held in f32. */
export function exact(name: string, shape: readonly number[]): Weight {
  return new Weight("exact", [{ name, shape, isTransposed: false }]);
}

export function transposed({ role, parts: [part] }: Weight): Weight {
  return new Weight(role, [{ ...part, isTransposed: true }]);
}

export function joined(weights: readonly Weight[]): Weight {
  const parts = weights.flatMap((weight) => weight.parts);
  return new Weight(weights[0].role, parts);
}

/** The same nesting, with each weight and stack replaced. */
export function mapWeights(tree: WeightTree, replace: (leaf: Weight | Stack) => unknown): unknown {
  if (tree === undefined) return undefined;
  if (tree instanceof Weight || tree instanceof Stack) return replace(tree);
  if (Array.isArray(tree)) return tree.map((branch) => mapWeights(branch, replace));
  return Object.fromEntries(Object.entries(tree).map(([key, branch]) => [key, mapWeights(branch, replace)]));
}

/** Picks a column from a table of names in transformers and in GGUF, and puts a layer's number in place of `#`. */
export function moduleNames<Module extends string>(
  table: Readonly<Record<Module, readonly [string, string]>>,
  isGguf: boolean,
): (layer?: number) => Record<Module, string> {
  const rows = Object.entries<readonly string[]>(table);
  return (layer = 0): Record<Module, string> => {
    const names = rows.map(([module, both]) => [module, both[isGguf ? 1 : 0].replace("#", String(layer))]);
    return Object.fromEntries(names);
  };
}
