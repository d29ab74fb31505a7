// Which ops go to an accelerator when some variables stay on the host: each goes to where its weights lie.
import type { Node } from "../graph/node.js";
import type { KeyedGraph } from "./computation.js";
import { slotOp } from "./simplify.js";
import type { Capabilities } from "./step.js";

/**
 * The nodes that stay on the host. An op follows its largest variable; without one, its largest operand; and one that
 * depends on no variable at all follows its first user.
 * @param onHost For each leaf, whether it is a variable on the host; undefined if it is no variable.
 */
function nodesOnHost({ nodes, slotOf }: KeyedGraph, onHost: readonly (boolean | undefined)[]): Set<Node> {
  if (!onHost.includes(true)) return new Set();
  const sides = new Map<Node, boolean | undefined>();
  const isLeaf = (node: Node): number => Number(node.op.kind === "leaf");
  for (const node of nodes) {
    const placed = node.inputs.map(({ storage }) => storage).filter((input) => sides.get(input) !== undefined);
    const base = node.op.updates && placed[0] === node.inputs[0].storage ? placed[0] : undefined;
    const leader = base ?? placed.sort((a, b) => isLeaf(b) - isLeaf(a) || b.size - a.size || b.id - a.id).at(0);
    sides.set(node, isLeaf(node) ? onHost[slotOf.get(node) as number] : leader && sides.get(leader));
  }
  const followers = new Set(nodes.filter((node) => sides.get(node) === undefined));
  for (const node of nodes.toReversed()) {
    for (const { storage } of node.inputs) if (followers.has(storage)) sides.set(storage, sides.get(node));
  }
  return new Set(nodes.filter((node) => sides.get(node)));
}

/** Decides each node's side while a recipe is simplified, and then tells the planner. */
export class Placement {
  /** The accelerator, as one that supports only the nodes that were given to it. */
  readonly capabilities: Capabilities;
  readonly #accelerator: Capabilities;
  readonly #onHost: readonly (boolean | undefined)[];
  #staying: Set<Node>;
  readonly #isOffloaded = new Map<Node, boolean>();
  #latest = true;

  constructor(accelerator: Capabilities, recipe: KeyedGraph, onHost: readonly (boolean | undefined)[]) {
    this.#accelerator = accelerator;
    this.#onHost = onHost;
    this.#staying = nodesOnHost(recipe, onHost);
    this.capabilities = {
      name: accelerator.name,
      maxOperands: accelerator.maxOperands,
      lower: (node) => node,
      supports: (node) => this.#goes(node) && accelerator.supports(node),
      fuses: (node) => accelerator.fuses(node),
    };
  }

  /** The accelerator's form of a node; undefined if it stays on the host, or the accelerator cannot compute it. */
  offload(node: Node, original: Node): Node | undefined {
    const lowered = this.#staying.has(original) ? undefined : this.#accelerator.lower(node);
    this.#latest = lowered !== undefined && this.#accelerator.supports(lowered.storage);
    return this.#latest ? lowered : undefined;
  }

  /** Notes a node that the latest was lowered to. */
  record(node: Node): Node {
    if (!this.#isOffloaded.has(node)) this.#isOffloaded.set(node, this.#latest);
    return node;
  }

  /** Lets go of the recipe, which holds a user's data. */
  close(): void {
    this.#staying = new Set();
  }

  /** A copy that the planner adds goes with its source. */
  #goes(node: Node): boolean {
    if (node.is(slotOp)) return !this.#onHost[node.attrs.index];
    return this.#isOffloaded.get(node) ?? this.#goes(node.inputs[0].storage);
  }
}
