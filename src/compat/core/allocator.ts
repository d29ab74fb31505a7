// The graph allocator. Unlike C's, it allocates only the tensors that the user can see: leaves and outputs. The memory
// planner lays out intermediates at each compute, keyed by the graph's structure, so no plan here can go stale.
import {
  GGML_BACKEND_BUFFER_USAGE_COMPUTE,
  GGML_TENSOR_FLAG_INPUT,
  GGML_TENSOR_FLAG_LOSS,
  GGML_TENSOR_FLAG_OUTPUT,
} from "../constants.js";
import { handleCheck, itemAt } from "./arguments.js";
import { lastUses, rootsTouchedBy } from "./backend.js";
import type { GgmlBufferType } from "./device.js";
import type { GgmlGraph } from "./graph.js";
import { arenaBytes } from "./lower.js";
import { freeStorage, GgmlBuffer, type GgmlTensor, paddedSize, releaseTensor } from "./tensor.js";

/** Assigns a graph's tensors to an allocator's buffers. */
export interface BufferAssignment {
  bufferOf(root: GgmlTensor): number;
  /** The graph's segments, each with the buffer that its arena is counted in. */
  readonly segments: readonly { readonly buffer: number; readonly nodes: readonly GgmlTensor[] }[];
}

const VISIBLE_FLAGS = GGML_TENSOR_FLAG_INPUT | GGML_TENSOR_FLAG_OUTPUT | GGML_TENSOR_FLAG_LOSS;

/** C's `ggml_gallocr_t`. */
export class GgmlGraphAllocator {
  /** @internal */
  isFreed = false;
  readonly #buffers: readonly GgmlBuffer[];
  /** Planning is slow, so an allocated graph is measured only when a buffer size is asked for. */
  #pendingReserve: (() => void) | undefined;

  /** @internal */
  constructor(types: readonly GgmlBufferType[]) {
    this.#buffers = types.map((type) => new GgmlBuffer(type, 0, GGML_BACKEND_BUFFER_USAGE_COMPUTE));
  }

  /** @internal */
  get bufferCount(): number {
    return this.#buffers.length;
  }

  /** @internal Bytes needed in each buffer: visible tensors, tensors that cross a cut, and the arena. */
  measure(graph: GgmlGraph, { bufferOf, segments }: BufferAssignment): number[] {
    const needsMemory = visibleRoots(graph);
    const last = lastUses(segments.flatMap((segment) => segment.nodes));
    let end = 0;
    for (const { nodes } of segments) {
      end += nodes.length;
      for (const root of nodes.flatMap(rootsTouchedBy))
        if ((last.get(root) as number) >= end) needsMemory.set(root, true);
    }
    const isMaterialized = (root: GgmlTensor): boolean => needsMemory.get(root) || this.#isAllocatedElsewhere(root);
    const sizes = this.#buffers.map(() => 0);
    for (const { buffer, nodes } of segments) {
      sizes[buffer] = Math.max(sizes[buffer], arenaBytes(this.#buffers[buffer].type.device, nodes, isMaterialized));
    }
    for (const [root, isNeeded] of needsMemory) {
      if (isNeeded && !this.#isAllocatedElsewhere(root)) sizes[bufferOf(root)] += paddedSize(root);
    }
    return sizes;
  }

  /** @internal */
  reserve(graph: GgmlGraph, assignment: BufferAssignment): void {
    const sizes = this.measure(graph, assignment);
    for (const [id, buffer] of this.#buffers.entries()) buffer.size = Math.max(buffer.size, sizes[id]);
  }

  /** @internal */
  bufferSize(caller: string, id: number): number {
    this.#pendingReserve?.();
    this.#pendingReserve = undefined;
    return itemAt(caller, this.#buffers, id).size;
  }

  /** @internal Allocates a graph, and frees the previous graph's tensors that this one does not share. */
  allocate(caller: string, graph: GgmlGraph, assignment: BufferAssignment): void {
    const roots = visibleRoots(graph);
    // Reallocating a freed weight would silently turn it into zeros, so throw instead.
    for (const root of roots.keys()) if (root.freedBy === "owner") root.allocated(caller);
    for (const { tensors } of this.#buffers) {
      for (const root of tensors) {
        if (!roots.has(root) && tensors.delete(root)) releaseTensor(root, "allocator");
        else if (!roots.get(root)) freeStorage(root);
      }
    }
    for (const node of graph.nodes) if (node.root.storage === undefined) node.isSet = false;
    for (const [root, isVisible] of roots) {
      if (root.storage !== undefined) continue;
      const buffer = this.#buffers[assignment.bufferOf(root)];
      if (isVisible) buffer.add(root);
      else buffer.claim(root);
    }
    this.#pendingReserve = () => this.reserve(graph, assignment);
  }

  /** @internal */
  free(): void {
    for (const buffer of this.#buffers) buffer.free("allocator");
    this.#pendingReserve = undefined;
    this.isFreed = true;
  }

  #isAllocatedElsewhere({ storage, owner }: GgmlTensor): boolean {
    return storage !== undefined && (owner === null || !this.#buffers.includes(owner));
  }
}

export const checkAllocator = handleCheck(GgmlGraphAllocator, "graph allocator");

/** Maps each root to whether the user can see it. As in C, an unused result counts as an output. */
function visibleRoots({ nodes, leafs }: GgmlGraph): Map<GgmlTensor, boolean> {
  const used = new Set<GgmlTensor | null>();
  for (const node of nodes) for (const source of node.src) used.add(source);
  const roots = new Map<GgmlTensor, boolean>();
  for (const tensor of [...leafs, ...used, ...nodes]) {
    if (tensor === null) continue;
    const { root } = tensor;
    const isVisible = root.operation === undefined || !used.has(tensor) || (tensor.flags & VISIBLE_FLAGS) !== 0;
    roots.set(root, isVisible || roots.get(root) === true);
  }
  for (const { pass } of nodes) {
    for (const gradient of pass?.gradients.values() ?? []) {
      if (!roots.has(gradient.root)) roots.set(gradient.root, (gradient.flags & VISIBLE_FLAGS) !== 0);
    }
  }
  return roots;
}
