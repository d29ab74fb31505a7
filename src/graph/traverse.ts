import type { Node } from "./node.js";

/** The roots and all that they reach, oldest first. Iterative, since a graph can be deeper than the stack. */
export function reachable(roots: Iterable<Node>, inputsOf: (node: Node) => readonly Node[]): Node[] {
  const seen = new Set(roots);
  // A set's iterator also visits what is added on the way.
  for (const node of seen) for (const input of inputsOf(node)) seen.add(input);
  return [...seen].sort((a, b) => a.id - b.id);
}

/** The nodes that own memory and that these values need, oldest first. */
export function storageNodes(values: readonly Node[]): Node[] {
  const storageOf = (nodes: readonly Node[]): Node[] => nodes.map((node) => node.storage);
  return reachable(storageOf(values), (node) => storageOf(node.inputs));
}
