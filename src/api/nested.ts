// Tensors nested in objects and arrays, as a program returns them and as `scan` and `checkpoint` pass them.
import { mapTree } from "../base/values.js";
import type { Node } from "../graph/node.js";
import { nodeOf, Tensor } from "./tensor.js";

/** The same nesting, with a plain Tensor for each Tensor or Variable. */
export type Nested<Tree> = Tree extends Tensor
  ? Tensor
  : Tree extends object
    ? { -readonly [K in keyof Tree]: Nested<Tree[K]> }
    : Tree;

/** A tree of tensors, as a list. */
export interface Flat {
  readonly nodes: readonly Node[];
  /** For each node, what an error calls it. */
  readonly names: readonly string[];
  /** The tree, with each tensor replaced by its index in `nodes`. */
  readonly nesting: unknown;
}

/** @internal */
export function flatten(tree: unknown, role: string): Flat {
  const [nodes, names]: [Node[], string[]] = [[], []];
  const nesting = mapTree(tree, (leaf, path) => {
    const name = path === "" ? `the ${role}` : `${role} "${path}"`;
    nodes.push(nodeOf(leaf, name));
    return names.push(name) - 1;
  });
  return { nodes, names, nesting };
}

/** @internal The same nesting, with these nodes. */
export function nest({ nesting }: Flat, nodes: readonly Node[]): unknown {
  return mapTree(nesting, (index) => new Tensor(nodes[index as number]));
}
