// Lowers a list of C's nodes to a graph for the planner. The result is cached by a structural key, so a program that
// rebuilds an equal graph for each token lowers it only once.
import { referenceBackend } from "../../backends/reference.js";
import { LruCache } from "../../base/lru.js";
import { attrsKey } from "../../graph/key.js";
import { apply, asOp, type Node } from "../../graph/node.js";
import { literalOp, stateOp } from "../../ops/leaves.js";
import { alias } from "../../ops/views.js";
import { type KeyedGraph, keyedGraph } from "../../plan/computation.js";
import { Placement } from "../../plan/placement.js";
import { makePlan, type Plan } from "../../plan/plan.js";
import { simplify } from "../../plan/simplify.js";
import { kernelSteps } from "../../plan/step.js";
import { GGML_BACKEND_BUFFER_USAGE_WEIGHTS, GGML_TENSOR_FLAG_COMPUTE, GGML_TENSOR_FLAG_PARAM } from "../constants.js";
import type { GgmlDevice } from "./device.js";
import {
  BACKWARD_OPERATION,
  followsForward,
  resultsOf,
  SymbolicMemory,
  Tape,
  writeGradients,
} from "./functionalize.js";
import type { GgmlTensor, Operation } from "./tensor.js";

/** Whether a root has storage, and so must keep its value. Other roots can be fused away. */
export type IsMaterialized = (root: GgmlTensor) => boolean;

interface LoweredTemplate {
  readonly keyed: KeyedGraph;
  /** For each leaf: its tensor's index in `GraphStructure.tensors`, or a literal's bytes. */
  readonly sources: readonly (number | Uint8Array)[];
}

export interface LoweredGraph {
  readonly keyed: KeyedGraph;
  /** For each leaf: the tensor to bind to it, or a literal's bytes. */
  readonly sources: readonly (GgmlTensor | Uint8Array)[];
}

const templateCache = new LruCache<LoweredTemplate>(64);
const supportCache = new LruCache<boolean>(512);

export function lower(nodes: readonly GgmlTensor[], isMaterialized: IsMaterialized): LoweredGraph {
  const structure = new GraphStructure(nodes, isMaterialized);
  const { keyed, sources } = templateCache.getOrCreate(structure.key, () => structure.lower());
  return {
    keyed,
    sources: sources.map((source) => (typeof source === "number" ? structure.tensors[source] : source)),
  };
}

/** The arena size for the results that are not materialised. It generates no kernel and allocates nothing. */
export function arenaBytes(device: GgmlDevice, nodes: readonly GgmlTensor[], isMaterialized: IsMaterialized): number {
  return planOn(device, new GraphStructure(nodes, isMaterialized).lower().keyed).arenaBytes;
}

/** Whether the device has a kernel for every step of a node, with no fallback to the reference. */
export function hasKernels(device: GgmlDevice, node: GgmlTensor): boolean {
  if (node.operation === undefined || device.core === referenceBackend) return true;
  const structure = new GraphStructure([node], () => true);
  return supportCache.getOrCreate(`${device.name}\n${structure.key}`, () =>
    kernelSteps(planOn(device, structure.lower().keyed).steps).every((step) => step.backend.name === device.name),
  );
}

function planOn({ core, accelerator }: GgmlDevice, keyed: KeyedGraph): Plan {
  const placement = accelerator && new Placement(accelerator, keyed, []);
  const backends = [...(placement ? [placement.capabilities] : []), core, referenceBackend];
  return makePlan(simplify(keyed, core, placement), backends, { fusion: true, memoryReuse: true });
}

/** Nodes in execution order, with a structural key that covers everything their lowered form depends on. */
export class GraphStructure {
  readonly key: string;
  readonly tensors: readonly GgmlTensor[];
  readonly #nodes: readonly GgmlTensor[];
  readonly #positions = new Map<GgmlTensor, number>();
  readonly #hasPass: boolean;
  readonly #isMaterialized: IsMaterialized;
  readonly #isFrozen: (root: GgmlTensor) => boolean;

  constructor(all: readonly GgmlTensor[], isMaterialized: IsMaterialized) {
    this.#nodes = all.filter((node) => node.operation !== undefined);
    this.#hasPass = this.#nodes.some((node) => node.pass);
    this.#isMaterialized = isMaterialized;
    this.#isFrozen = frozenWeights(this.#nodes);
    const ops = this.#nodesKey(this.#nodes);
    // `#tensorKey` can number further tensors, which this iterator then visits too.
    const lines = Array.from(this.#positions.keys(), (tensor) => this.#tensorKey(tensor));
    this.tensors = [...this.#positions.keys()];
    this.key = `${lines.join("\n")}\n${ops}`;
  }

  lower(): LoweredTemplate {
    const newLeaf = (root: GgmlTensor): Node =>
      apply(stateOp, [], { dtype: root.dtype, shape: root.shape, frozen: this.#isFrozen(root), owner: {} });
    const memory = this.#hasPass ? new Tape(newLeaf) : new SymbolicMemory(newLeaf);
    lowerInto(memory, this.#nodes, (gradient) => this.#isWanted(gradient));
    const kept = [...memory.written].filter(([root]) => this.#isMaterialized(root));
    const writes = kept.map(([root, value]) => ({ state: memory.leaf(root), value, inPlace: true }));
    const keyed = keyedGraph({ outputs: [], writes });
    const owners = new Map([...memory.leaves].map(([root, leaf]) => [leaf, this.#positions.get(root) as number]));
    const sources = keyed.leaves.map((leaf) => (leaf.is(literalOp) ? leaf.attrs.bytes : (owners.get(leaf) as number)));
    return { keyed, sources };
  }

  #isWanted(gradient: GgmlTensor): boolean {
    return this.#isMaterialized(gradient.root) || (gradient.flags & GGML_TENSOR_FLAG_COMPUTE) !== 0;
  }

  /** Numbers tensors in order of first use. */
  #position(tensor: GgmlTensor): number {
    if (!this.#positions.has(tensor)) this.#positions.set(tensor, this.#positions.size);
    return this.#positions.get(tensor) as number;
  }

  #tensorKey(tensor: GgmlTensor): string {
    const { type, ne, nb, src, view_src, view_offs, snapshot } = tensor;
    // A view's parent decides which gradient it contributes to.
    const parent = this.#hasPass && tensor.operation === undefined && src[0] ? this.#position(src[0]) : "";
    const location = view_src
      ? `${this.#position(view_src)}+${view_offs} ${parent}`
      : `${this.#isMaterialized(tensor)} ${this.#isFrozen(tensor)} ${snapshot ? this.#position(snapshot) : ""}`;
    return `${type} ${ne[0]},${ne[1]},${ne[2]},${ne[3]} ${nb[0]},${nb[1]},${nb[2]},${nb[3]} ${location}`;
  }

  #nodesKey(nodes: readonly GgmlTensor[]): string {
    const pairs = (entries: [GgmlTensor, GgmlTensor][]): string =>
      entries.map(([tensor, gradient]) => `${this.#position(tensor)}>${this.#position(gradient)}`).join();
    const lines = nodes.map((node, index) => {
      const { name, params } = node.operation as Operation;
      let line = `${this.#position(node)} ${name} ${attrsKey(params)}`;
      for (const [slot, source] of node.src.entries()) if (source) line += ` ${slot}:${this.#position(source)}`;
      if (node.pass === undefined) return line;
      const { forward, seeds, gradients } = node.pass;
      const wanted = [...gradients].filter(([, gradient]) => this.#isWanted(gradient));
      const recomputed = followsForward(nodes, index) ? "" : `(${this.#nodesKey(forward)})`;
      return `${line} ${pairs([...seeds])} ${pairs(wanted)} ${recomputed}`;
    });
    return lines.join("\n");
  }
}

/** Lowers nodes in order. `memory` must be a `Tape` if they include a backward pass. */
export function lowerInto(
  memory: SymbolicMemory,
  nodes: readonly GgmlTensor[],
  isWanted: (gradient: GgmlTensor) => boolean,
): void {
  for (const [index, node] of nodes.entries()) {
    const { src, pass } = node;
    const operation = node.operation as Operation;
    if (pass) {
      // A pass in another segment than its forward ops recomputes them from the leaves' snapshots.
      const mustRecompute = !followsForward(nodes, index);
      const tape = mustRecompute ? new Tape((root) => alias(memory.leaf(root.snapshot ?? root))) : (memory as Tape);
      if (mustRecompute) lowerInto(tape, pass.forward, isWanted);
      asOp(operation.name, () => writeGradients(pass, tape, memory, isWanted));
    }
    if (operation === BACKWARD_OPERATION) continue;
    asOp(operation.name, () => {
      const operands = src.map((source) => (source === null ? undefined : memory.read(source))) as Node[];
      memory.write(
        node,
        operation.lower(operands, operation.params, (source, value) => memory.write(src[source] as GgmlTensor, value)),
      );
    });
  }
}

/** The roots that these nodes write. */
export function rootsWrittenBy(nodes: readonly GgmlTensor[]): Set<GgmlTensor> {
  const written = new Set<GgmlTensor>();
  for (const node of nodes) {
    for (const { root } of resultsOf(node)) written.add(root);
    for (const source of node.operation?.writes ?? []) written.add((node.src[source] as GgmlTensor).root);
  }
  return written;
}

/** Selects the weights that these nodes neither write nor train, which may therefore be packed. */
function frozenWeights(nodes: readonly GgmlTensor[]): (root: GgmlTensor) => boolean {
  const written = rootsWrittenBy(nodes);
  return (root) =>
    root.owner?.usage === GGML_BACKEND_BUFFER_USAGE_WEIGHTS &&
    !written.has(root) &&
    !(root.flags & GGML_TENSOR_FLAG_PARAM);
}
