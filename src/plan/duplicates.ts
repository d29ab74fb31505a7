import { Vocabulary } from "../graph/form.js";
import type { Node } from "../graph/node.js";

const HASH_FACTOR = 0x9e3779b1;

const mix = (hash: number, { storage }: Node): number => (Math.imul(hash, HASH_FACTOR) >>> 2) ^ storage.id;

function sameValue(a: Node, b: Node): boolean {
  return a.form === b.form && a.inputs.every(({ storage }, i) => storage === b.inputs[i].storage);
}

/** Finds nodes that compute the same value from the same memory. */
export class Duplicates {
  readonly #forms = new Vocabulary();
  readonly #byHash = new Map<number, Node[]>();

  /** The first node that it was given with this one's value. */
  first(node: Node): Node {
    if (node.op.distinct) return node;
    const hash = node.inputs.reduce(mix, this.#forms.numberOf(node.form));
    const candidates = this.#byHash.get(hash);
    const known = candidates?.find((other) => sameValue(node, other));
    if (known === undefined) this.#byHash.set(hash, candidates ? [...candidates, node] : [node]);
    return known ?? node;
  }
}
