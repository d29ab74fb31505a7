import type { Node } from "../graph/node.js";
import { storageNodes } from "../graph/traverse.js";
import { literalOp, stateOp } from "../ops/leaves.js";

/** The value that a piece of state is to hold after a run. */
export interface Write {
  readonly state: Node;
  readonly value: Node;
  /** The value may be built up in the state's own memory during the run, instead of being committed at its end. */
  readonly inPlace: boolean;
}

export interface Computation {
  readonly outputs: readonly Node[];
  readonly writes: readonly Write[];
}

/** A computation, with what it takes to find a plan for it and to run that. */
export interface Recipe extends Computation {
  /** Spells out the whole structure: computations with equal keys differ only in what their leaves hold. */
  readonly key: string;
  /** What a run must supply, in this order. */
  readonly leaves: readonly Node[];
  readonly slotOf: ReadonlyMap<Node, number>;
}

/** The values that must reach their state all together or not at all. */
export function committedValues({ writes }: Computation): Set<Node> {
  return new Set(writes.filter((write) => !write.inPlace).map((write) => write.value));
}

export function rootsOf({ outputs, writes }: Computation): Node[] {
  return [...outputs, ...writes.flatMap(({ state, value }) => [state, value])];
}

const identities = new WeakMap<object, number>();
let identityCount = 0;

/** Names do not tell ops apart, since users name their own. */
function identityOf(thing: object): number {
  if (!identities.has(thing)) identities.set(thing, identityCount++);
  return identities.get(thing) as number;
}

/** Unlike JSON, this tells NaN, the infinities and the zeros apart, and one function from another. */
export function spell(attrs: unknown): string {
  if (typeof attrs === "function") return `#${identityOf(attrs)}`;
  if (typeof attrs !== "object" || attrs === null) return Object.is(attrs, -0) ? "-0" : String(attrs);
  if (Array.isArray(attrs)) return `[${attrs.map(spell)}]`;
  return `{${Object.entries(attrs).map(([name, value]) => `${name}:${spell(value)}`)}}`;
}

function spellOperand(operand: Node, numberOf: (storage: Node) => number | undefined): string {
  const storage = numberOf(operand.storage);
  return operand.storage === operand
    ? `${storage}`
    : `${storage}(${operand.shape};${operand.strides};${operand.offset})`;
}

/** Equal for nodes that compute the same value, given numbers that identify their inputs' storage. */
export function spellNode(node: Node, numberOf: (storage: Node) => number | undefined): string {
  const operands = node.inputs.map((input) => spellOperand(input, numberOf));
  return `${identityOf(node.op)} ${node.dtype} ${node.shape} ${spell(node.attrs)} ${operands.join(" ")}`;
}

export function recipeFor(computation: Computation): Recipe {
  const leaves: Node[] = [];
  const slotOf = new Map<Node, number>();
  const slotsByIdentity = new Map<unknown, number>();
  const numbers = new Map<Node, number>();
  const lines: string[] = [];

  // Leaves are numbered as they are first used, so the order in which they were made does not matter.
  const numberOf = (storage: Node): number | undefined => {
    if (storage.op.kind !== "leaf") return numbers.get(storage);
    const identity = (storage.is(literalOp) && storage.attrs.identity) || storage;
    let slot = slotsByIdentity.get(identity);
    if (slot === undefined) {
      slot = leaves.push(storage) - 1;
      slotsByIdentity.set(identity, slot);
      lines.push(`${storage.is(stateOp) ? `state ${storage.attrs.frozen}` : "host"} ${storage.dtype} ${storage.shape}`);
    }
    slotOf.set(storage, slot);
    return -1 - slot;
  };

  const roots = rootsOf(computation);
  for (const node of storageNodes(roots)) {
    if (node.op.kind === "leaf") continue;
    numbers.set(node, numbers.size);
    // A plan's errors and its profile name the ops that the user called.
    lines.push(`${spellNode(node, numberOf)} ${node.origin}`);
  }
  const rootLine = roots.map((root) => spellOperand(root, numberOf)).join(" ");
  lines.push(rootLine, computation.writes.map((write) => write.inPlace).join());
  return { ...computation, key: lines.join("\n"), leaves, slotOf };
}
