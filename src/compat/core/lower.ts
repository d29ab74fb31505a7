// Turns C's mutable tensors, taken in the graph's order, into the core's immutable nodes and explicit writes.
import { Lru } from "../../base/lru.js";
import { apply, type Node } from "../../graph/node.js";
import { asOp } from "../../graph/origin.js";
import { literalOp, stateOp } from "../../ops/leaves.js";
import { reshape } from "../../ops/views.js";
import { type Recipe, recipeFor, spell } from "../../plan/computation.js";
import { type Operation, readThrough, writeThrough } from "../builder.js";
import { GGML_BACKEND_BUFFER_USAGE_WEIGHTS, GGML_OP_SET_ROWS, GGML_TENSOR_FLAG_PARAM } from "../constants.js";
import type { GgmlTensor } from "../tensor.js";
import { setRowsInRoot } from "./set-rows.js";

/** Which tensors have memory of their own, and so keep their values. The others' can be fused away. */
export type Keeps = (root: GgmlTensor) => boolean;

interface Template {
  readonly recipe: Recipe;
  /** For each leaf: the position of its tensor, or its constant bytes. */
  readonly sources: readonly (number | Uint8Array)[];
}

export interface Lowered {
  readonly recipe: Recipe;
  /** For each leaf: the tensor whose memory it is, or its constant bytes. */
  readonly sources: readonly (GgmlTensor | Uint8Array)[];
}

const templates = new Lru<Template>(64);

/** Every tensor that computing these nodes involves, each with its position. */
function positionsIn(nodes: readonly GgmlTensor[]): Map<GgmlTensor, number> {
  const positions = new Map<GgmlTensor, number>();
  const add = (tensor: GgmlTensor | null): void => {
    if (tensor === null || positions.has(tensor)) return;
    add(tensor.view_src);
    positions.set(tensor, positions.size);
  };
  for (const node of nodes) {
    for (const source of node.src) add(source);
    add(node);
  }
  return positions;
}

/** Weights that nothing here writes to or trains. */
function frozenAmong(nodes: readonly GgmlTensor[]): (root: GgmlTensor) => boolean {
  const written = new Set<GgmlTensor>();
  for (const { root, operation, src } of nodes) {
    written.add(root);
    for (const source of operation?.writes ?? []) written.add((src[source] as GgmlTensor).root);
  }
  return (root) =>
    root.owner?.usage === GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
    !written.has(root) &&
    !(root.flags & GGML_TENSOR_FLAG_PARAM);
}

/** The graph's memory while it is lowered: the latest value of each root. */
class Memory {
  readonly leaves = new Map<GgmlTensor, Node>();
  readonly written = new Map<GgmlTensor, Node>();
  readonly #isFrozen: (root: GgmlTensor) => boolean;

  constructor(isFrozen: (root: GgmlTensor) => boolean) {
    this.#isFrozen = isFrozen;
  }

  leaf(root: GgmlTensor): Node {
    const { dtype, shape } = root;
    if (!this.leaves.has(root))
      this.leaves.set(root, apply(stateOp, [], { dtype, shape, frozen: this.#isFrozen(root), owner: {} }));
    return this.leaves.get(root) as Node;
  }

  read(tensor: GgmlTensor): Node {
    return readThrough(tensor, this.#latest(tensor.root));
  }

  write(tensor: GgmlTensor, value: Node): void {
    const { root } = tensor;
    if (root === tensor && root.operation) {
      this.written.set(root, reshape(value, root.shape));
      return;
    }
    const before = this.#latest(root);
    const inRoot = tensor.op === GGML_OP_SET_ROWS ? setRowsInRoot(before, tensor.layout, value) : undefined;
    this.written.set(root, inRoot ?? writeThrough(tensor, before, value));
  }

  #latest(root: GgmlTensor): Node {
    return this.written.get(root) ?? this.leaf(root);
  }
}

function build(nodes: readonly GgmlTensor[], keeps: Keeps, memory: Memory): Recipe {
  for (const node of nodes) {
    const { src } = node;
    const operation = node.operation as Operation;
    asOp(operation.name, () => {
      const operands = src.map((source) => (source === null ? undefined : memory.read(source))) as Node[];
      memory.write(
        node,
        operation.lower(operands, operation.params, (source, value) => memory.write(src[source] as GgmlTensor, value)),
      );
    });
  }
  const kept = [...memory.written].filter(([root]) => keeps(root));
  return recipeFor({
    outputs: [],
    writes: kept.map(([root, value]) => ({ state: memory.leaf(root), value, inPlace: true })),
  });
}

/** Tensors that are to be computed in this order, and all that their lowered form depends on. */
export class Structure {
  readonly key: string;
  readonly tensors: readonly GgmlTensor[];
  readonly #nodes: readonly GgmlTensor[];
  readonly #positions: Map<GgmlTensor, number>;
  readonly #keeps: Keeps;
  readonly #isFrozen: (root: GgmlTensor) => boolean;

  constructor(all: readonly GgmlTensor[], keeps: Keeps) {
    this.#nodes = all.filter((node) => node.operation !== undefined);
    this.#positions = positionsIn(this.#nodes);
    this.#keeps = keeps;
    this.#isFrozen = frozenAmong(this.#nodes);
    this.tensors = [...this.#positions.keys()];
    const lines = this.tensors.map((tensor) => this.#spellTensor(tensor));
    for (const node of this.#nodes) lines.push(this.#spellNode(node));
    this.key = lines.join("\n");
  }

  lower(): Template {
    const memory = new Memory(this.#isFrozen);
    const recipe = build(this.#nodes, this.#keeps, memory);
    const owners = new Map([...memory.leaves].map(([root, leaf]) => [leaf, this.#positions.get(root) as number]));
    const sources = recipe.leaves.map((leaf) => (leaf.is(literalOp) ? leaf.attrs.bytes : (owners.get(leaf) as number)));
    return { recipe, sources };
  }

  #spellTensor(tensor: GgmlTensor): string {
    const { type, ne, nb, view_src, view_offs } = tensor;
    const place = view_src
      ? `${this.#positions.get(view_src)}+${view_offs}`
      : `${this.#keeps(tensor)} ${this.#isFrozen(tensor)}`;
    return `${type} ${ne[0]},${ne[1]},${ne[2]},${ne[3]} ${nb[0]},${nb[1]},${nb[2]},${nb[3]} ${place}`;
  }

  #spellNode(node: GgmlTensor): string {
    const { name, params } = node.operation as Operation;
    let line = `${this.#positions.get(node)} ${name} ${spell(params)}`;
    for (const [slot, source] of node.src.entries()) if (source) line += ` ${slot}:${this.#positions.get(source)}`;
    return line;
  }
}

/** Graphs of equal structure are lowered only once. */
export function lower(nodes: readonly GgmlTensor[], keeps: Keeps): Lowered {
  const structure = new Structure(nodes, keeps);
  const { recipe, sources } = templates.obtain(structure.key, () => structure.lower());
  return {
    recipe,
    sources: sources.map((source) => (typeof source === "number" ? structure.tensors[source] : source)),
  };
}
