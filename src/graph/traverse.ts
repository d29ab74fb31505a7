import type { Node } from "./node.js";

function walk(roots: Iterable<Node>, inputsOf: (node: Node) => readonly Node[], select: (input: Node) => Node): Node[] {
  const seen = new Set(roots);
  // This also visits what is added on the way.
  seen.forEach((node) => {
    const inputs = inputsOf(node);
    for (let i = 0; i < inputs.length; i++) seen.add(select(inputs[i]));
  });
  return [...seen].sort((a, b) => a.id - b.id);
}

/** The roots and all that they reach, oldest first. Iterative, since a graph can be deeper than the stack. */
export function reachable(roots: Iterable<Node>, inputsOf: (node: Node) => readonly Node[]): Node[] {
  return walk(roots, inputsOf, (input) => input);
}

const storageOf = (node: Node): Node => node.storage;

/** The nodes that own memory and that these values need, oldest first. */
export function storageNodes(values: readonly Node[]): Node[] {
  return walk(values.map(storageOf), (node) => node.inputs, storageOf);
}
