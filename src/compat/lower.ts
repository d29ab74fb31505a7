// Turns C's mutable tensors, taken in the graph's order, into the core's immutable nodes and explicit writes.
import type { Binding } from "../backends/executor.js";
import { Lru } from "../base/lru.js";
import { apply, type Node } from "../graph/node.js";
import { asOp } from "../graph/origin.js";
import { literalOp, stateOp } from "../ops/leaves.js";
import { reshape } from "../ops/views.js";
import { type Recipe, recipeFor, spell } from "../plan/computation.js";
import { readThrough, writeThrough } from "./builder.js";
import { GGML_BACKEND_BUFFER_USAGE_WEIGHTS, GGML_OP_OPT_STEP_ADAMW, GGML_TENSOR_FLAG_PARAM } from "./constants.js";
import type { GgmlTensor } from "./tensor.js";

/** Which tensors have memory of their own, and so keep their values. The others' can be fused away. */
export type Keeps = (root: GgmlTensor) => boolean;

interface Structure {
  readonly recipe: Recipe;
  /** For each leaf: the position of its tensor in the survey, or its constant bytes. */
  readonly sources: readonly (number | Uint8Array)[];
}

export interface Lowered {
  readonly recipe: Recipe;
  /** For each leaf: the tensor whose memory it is, or its constant bytes. */
  readonly sources: readonly (GgmlTensor | Uint8Array)[];
}

const structures = new Lru<Structure>(32);

/** Every tensor that computing these nodes involves, each with its position. */
function survey(nodes: readonly GgmlTensor[]): Map<GgmlTensor | null, number> {
  const positions = new Map<GgmlTensor | null, number>([[null, -1]]);
  for (const node of nodes) {
    for (const tensor of [...node.src, node]) {
      for (const each of [tensor?.view_src ?? null, tensor])
        if (!positions.has(each)) positions.set(each, positions.size - 1);
    }
  }
  return positions;
}

/** Weights that nothing here writes to or trains. */
function frozenAmong(nodes: readonly GgmlTensor[]): (root: GgmlTensor) => boolean {
  const written = new Set(
    nodes.flatMap((node) => (node.op === GGML_OP_OPT_STEP_ADAMW ? node.src : [node])).map((tensor) => tensor?.root),
  );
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
    this.written.set(
      root,
      root === tensor && root.operation ? reshape(value, root.shape) : writeThrough(tensor, this.#latest(root), value),
    );
  }

  #latest(root: GgmlTensor): Node {
    return this.written.get(root) ?? this.leaf(root);
  }
}

function build(nodes: readonly GgmlTensor[], keeps: Keeps, memory: Memory): Recipe {
  for (const node of nodes) {
    const { operation, src } = node;
    if (operation === undefined) continue;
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

/** Lowers tensors that are to be computed in this order. Graphs of equal structure are lowered only once. */
export function lower(all: readonly GgmlTensor[], keeps: Keeps): Lowered {
  const nodes = all.filter((node) => node.operation !== undefined);
  const positions = survey(nodes);
  const tensors = [...positions.keys()].slice(1) as GgmlTensor[];
  const isFrozen = frozenAmong(nodes);
  const lines = [
    ...tensors.map((tensor) => {
      const place = tensor.view_src
        ? `${positions.get(tensor.view_src)}+${tensor.view_offs}`
        : `${keeps(tensor)} ${isFrozen(tensor)}`;
      return `${tensor.type} ${tensor.ne} ${tensor.nb} ${place}`;
    }),
    ...nodes.map(
      (node) =>
        `${positions.get(node)} ${node.operation?.name} ${spell(node.operation?.params)} ${node.src.map((source) => positions.get(source))}`,
    ),
  ];
  const { recipe, sources } = structures.obtain(lines.join("\n"), () => {
    const memory = new Memory(isFrozen);
    const recipe = build(nodes, keeps, memory);
    const owners = new Map([...memory.leaves].map(([root, leaf]) => [leaf, positions.get(root) as number]));
    return {
      recipe,
      sources: recipe.leaves.map((leaf) => (leaf.is(literalOp) ? leaf.attrs.bytes : (owners.get(leaf) as number))),
    };
  });
  return { recipe, sources: sources.map((source) => (typeof source === "number" ? tensors[source] : source)) };
}

export function bindingsOf(caller: string, { sources }: Lowered): Binding[] {
  return sources.map((source) => (source instanceof Uint8Array ? source : source.allocated(caller)));
}
