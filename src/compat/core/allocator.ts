// The graph allocator gives memory only to the tensors that a caller can see: leaves and outputs. The rest is planned
// at each compute, by the graph's whole structure, so there is no plan here that could go stale.
import {
  GGML_BACKEND_BUFFER_USAGE_COMPUTE,
  GGML_TENSOR_FLAG_INPUT,
  GGML_TENSOR_FLAG_LOSS,
  GGML_TENSOR_FLAG_OUTPUT,
} from "../constants.js";
import { handleCheck, itemAt } from "./arguments.js";
import { lastUses, rootsAround } from "./backend.js";
import type { GgmlBufferType } from "./device.js";
import type { GgmlGraph } from "./graph.js";
import { arenaBytes } from "./lower.js";
import type { GgmlTensor } from "./tensor.js";
import { GgmlBuffer, paddedSize, releaseTensor, takeMemory } from "./tensor.js";

/** Which of an allocator's buffers a graph's tensors belong to. */
export interface Placement {
  bufferOf(root: GgmlTensor): number;
  /** The runs that the graph will be computed in, each with the buffer that its arena counts towards. */
  readonly runs: readonly { readonly buffer: number; readonly nodes: readonly GgmlTensor[] }[];
}

const VISIBLE = GGML_TENSOR_FLAG_INPUT | GGML_TENSOR_FLAG_OUTPUT | GGML_TENSOR_FLAG_LOSS;

/** Each root in a graph, with whether a caller can see it. As in C, a result that nothing uses counts as an output. */
function visibility({ nodes, leafs }: GgmlGraph): Map<GgmlTensor, boolean> {
  const used = new Set<GgmlTensor | null>();
  for (const node of nodes) for (const source of node.src) used.add(source);
  const roots = new Map<GgmlTensor, boolean>();
  for (const tensor of [...leafs, ...used, ...nodes]) {
    if (tensor === null) continue;
    const { root } = tensor;
    const isVisible = root.operation === undefined || !used.has(tensor) || (tensor.flags & VISIBLE) !== 0;
    roots.set(root, isVisible || roots.get(root) === true);
  }
  for (const { pass } of nodes) {
    for (const gradient of pass?.gradients.values() ?? []) {
      if (!roots.has(gradient.root)) roots.set(gradient.root, (gradient.flags & VISIBLE) !== 0);
    }
  }
  return roots;
}

/** C's `ggml_gallocr_t`. */
export class GgmlGraphAllocator {
  /** @internal */
  isFreed = false;
  readonly #buffers: readonly GgmlBuffer[];
  /** Planning takes time, so an allocated graph is measured only if someone asks. */
  #unmeasured: (() => void) | undefined;

  /** @internal */
  constructor(types: readonly GgmlBufferType[]) {
    this.#buffers = types.map((type) => new GgmlBuffer(type, 0, GGML_BACKEND_BUFFER_USAGE_COMPUTE));
  }

  /** @internal */
  get bufferCount(): number {
    return this.#buffers.length;
  }

  /** @internal The bytes that a graph needs of each buffer: its visible tensors, those that cross a cut, and an arena. */
  measure(graph: GgmlGraph, { bufferOf, runs }: Placement): number[] {
    const needsMemory = visibility(graph);
    const last = lastUses(runs.flatMap((run) => run.nodes));
    let end = 0;
    for (const { nodes } of runs) {
      end += nodes.length;
      for (const root of nodes.flatMap(rootsAround)) if ((last.get(root) as number) >= end) needsMemory.set(root, true);
    }
    const keeps = (root: GgmlTensor): boolean => needsMemory.get(root) || this.#isForeign(root);
    const sizes = this.#buffers.map(() => 0);
    for (const { buffer, nodes } of runs) {
      sizes[buffer] = Math.max(sizes[buffer], arenaBytes(this.#buffers[buffer].type.device, nodes, keeps));
    }
    for (const [root, isNeeded] of needsMemory) {
      if (isNeeded && !this.#isForeign(root)) sizes[bufferOf(root)] += paddedSize(root);
    }
    return sizes;
  }

  /** @internal */
  reserve(graph: GgmlGraph, placement: Placement): void {
    const sizes = this.measure(graph, placement);
    for (const [id, buffer] of this.#buffers.entries()) buffer.size = Math.max(buffer.size, sizes[id]);
  }

  /** @internal */
  bufferSize(caller: string, id: number): number {
    this.#unmeasured?.();
    this.#unmeasured = undefined;
    return itemAt(caller, this.#buffers, id).size;
  }

  /** @internal Frees the last graph's memory, apart from that of tensors which this graph has too. */
  allocate(caller: string, graph: GgmlGraph, placement: Placement): void {
    const roots = visibility(graph);
    // New memory would turn a freed weight into zeros without a word.
    for (const root of roots.keys()) if (root.freedBy === "owner") root.allocated(caller);
    for (const { tensors } of this.#buffers) {
      for (const root of tensors) {
        if (!roots.has(root) && tensors.delete(root)) releaseTensor(root, "allocator");
        else if (!roots.get(root)) takeMemory(root);
      }
    }
    for (const node of graph.nodes) if (node.root.storage === undefined) node.isSet = false;
    for (const [root, isVisible] of roots) {
      if (root.storage !== undefined) continue;
      const buffer = this.#buffers[placement.bufferOf(root)];
      if (isVisible) buffer.add(root);
      else buffer.claim(root);
    }
    this.#unmeasured = () => this.reserve(graph, placement);
  }

  /** @internal */
  free(): void {
    for (const buffer of this.#buffers) buffer.free("allocator");
    this.#unmeasured = undefined;
    this.isFreed = true;
  }

  #isForeign({ storage, owner }: GgmlTensor): boolean {
    return storage !== undefined && (owner === null || !this.#buffers.includes(owner));
  }
}

export const checkAllocator = handleCheck(GgmlGraphAllocator, "graph allocator");
