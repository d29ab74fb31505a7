// ggml-alloc.h: giving memory to tensors that outlive a graph.
import { GgmlError } from "../base/errors.js";
import { GGML_STATUS_SUCCESS } from "./constants.js";
import { checkAllocator, GgmlGraphAllocator, type Placement } from "./core/allocator.js";
import { firstItems } from "./core/arguments.js";
import { checkBackend, type GgmlBackend } from "./core/backend.js";
import { checkContext, type GgmlContext } from "./core/builder.js";
import { checkBufferType, type GgmlBufferType } from "./core/device.js";
import { checkGraph, type GgmlGraph } from "./core/graph.js";
import type { GgmlTensor } from "./core/tensor.js";
import { ALIGNMENT, bufferFor, checkBuffer, type GgmlBuffer, paddedSize, totalSize } from "./core/tensor.js";
import { ggml_backend_tensor_alloc } from "./ggml-backend/buffer.js";

/** C's `struct ggml_tallocr`. */
export interface GgmlTensorAllocator {
  readonly buffer: GgmlBuffer;
  readonly base: number;
  readonly alignment: number;
  offset: number;
}

export function ggml_tallocr_new(buffer: GgmlBuffer): GgmlTensorAllocator {
  return { buffer: checkBuffer("ggml_tallocr_new", buffer), base: 0, alignment: ALIGNMENT, offset: 0 };
}

export function ggml_tallocr_alloc(talloc: GgmlTensorAllocator, tensor: GgmlTensor): number {
  if (typeof talloc?.offset !== "number") {
    throw new GgmlError("ARGUMENT", "ggml_tallocr_alloc: expected an allocator from ggml_tallocr_new");
  }
  ggml_backend_tensor_alloc(talloc.buffer, tensor, talloc.offset);
  talloc.offset += paddedSize(tensor);
  return GGML_STATUS_SUCCESS;
}

function withoutMemory(caller: string, ctx: GgmlContext): GgmlTensor[] {
  return checkContext(caller, ctx).tensors.filter((tensor) => tensor.view_src === null && tensor.storage === undefined);
}

export function ggml_backend_alloc_ctx_tensors_from_buft_size(ctx: GgmlContext, buft: GgmlBufferType): number {
  const caller = "ggml_backend_alloc_ctx_tensors_from_buft_size";
  checkBufferType(caller, buft);
  return totalSize(withoutMemory(caller, ctx));
}

/** Null if every tensor has memory already. */
export function ggml_backend_alloc_ctx_tensors_from_buft(ctx: GgmlContext, buft: GgmlBufferType): GgmlBuffer | null {
  const caller = "ggml_backend_alloc_ctx_tensors";
  const tensors = withoutMemory(caller, ctx);
  return tensors.length === 0 ? null : bufferFor(checkBufferType(caller, buft), tensors);
}

export function ggml_backend_alloc_ctx_tensors(ctx: GgmlContext, backend: GgmlBackend<unknown>): GgmlBuffer | null {
  const { bufferType } = checkBackend("ggml_backend_alloc_ctx_tensors", backend).device;
  return ggml_backend_alloc_ctx_tensors_from_buft(ctx, bufferType);
}

// ggml-alloc.h: the graph allocator.

/** A buffer for each node, or each leaf, of a graph. Null puts all of them in the first. */
type BufferIds = ArrayLike<number> | null;

/** The graph is one run, whose arena counts towards the first buffer. */
function placement(
  caller: string,
  galloc: GgmlGraphAllocator,
  graph: GgmlGraph,
  nodeIds: BufferIds,
  leafIds: BufferIds,
): Placement {
  const { bufferCount } = checkAllocator(caller, galloc);
  const ids = new Map<GgmlTensor, number>();
  const place = (tensors: readonly GgmlTensor[], given: BufferIds): void => {
    for (let i = 0; given && i < tensors.length; i++) {
      if (!(Number.isInteger(given[i]) && given[i] >= 0 && given[i] < bufferCount)) {
        throw new GgmlError("INDEX", `${caller}: ${tensors[i]} is placed in buffer ${given[i]}, of ${bufferCount}`);
      }
      ids.set(tensors[i], given[i]);
    }
  };
  place(checkGraph(caller, graph).nodes, nodeIds);
  place(graph.leafs, leafIds);
  return { bufferOf: (root) => ids.get(root) ?? 0, runs: [{ buffer: 0, nodes: graph.toCompute }] };
}

/** The ids that each allocator was last reserved with, which hold for later graphs of the same size. */
const reservedIds = new WeakMap<GgmlGraphAllocator, { size: string; nodeIds: BufferIds; leafIds: BufferIds }>();

function sizeOf({ nodes, leafs }: GgmlGraph): string {
  return `${nodes.length} ${leafs.length}`;
}

export function ggml_gallocr_new(buft: GgmlBufferType): GgmlGraphAllocator {
  return ggml_gallocr_new_n([buft], 1);
}

export function ggml_gallocr_new_n(bufts: readonly GgmlBufferType[], n_bufs: number): GgmlGraphAllocator {
  const caller = "ggml_gallocr_new";
  if (n_bufs === 0) throw new GgmlError("ARGUMENT", `${caller}: an allocator needs at least one buffer type`);
  return new GgmlGraphAllocator(firstItems(caller, bufts, n_bufs).map((buft) => checkBufferType(caller, buft)));
}

export function ggml_gallocr_free(galloc: GgmlGraphAllocator | null): void {
  if (galloc !== null && !galloc?.isFreed) checkAllocator("ggml_gallocr_free", galloc).free();
}

/** Plans the graph, so that `ggml_gallocr_get_buffer_size` tells what it needs. Memory is taken when it is used. */
export function ggml_gallocr_reserve(galloc: GgmlGraphAllocator, graph: GgmlGraph): boolean {
  return ggml_gallocr_reserve_n(galloc, graph, null, null);
}

export function ggml_gallocr_reserve_n(
  galloc: GgmlGraphAllocator,
  graph: GgmlGraph,
  node_buffer_ids: BufferIds,
  leaf_buffer_ids: BufferIds,
): boolean {
  const placed = placement("ggml_gallocr_reserve", galloc, graph, node_buffer_ids, leaf_buffer_ids);
  galloc.reserve(graph, placed);
  const [nodeIds, leafIds] = [node_buffer_ids, leaf_buffer_ids].map((ids) => ids && Array.from(ids));
  reservedIds.set(galloc, { size: sizeOf(graph), nodeIds, leafIds });
  return true;
}

/** Puts in `sizes` what the graph needs of each buffer, and changes nothing else. */
export function ggml_gallocr_reserve_n_size(
  galloc: GgmlGraphAllocator,
  graph: GgmlGraph,
  node_buffer_ids: BufferIds,
  leaf_buffer_ids: BufferIds,
  sizes: number[],
): void {
  const placed = placement("ggml_gallocr_reserve_n_size", galloc, graph, node_buffer_ids, leaf_buffer_ids);
  Object.assign(sizes, galloc.measure(graph, placed));
}

/** Gives memory to the graph's leaves and outputs that have none, and frees that of the last graph. */
export function ggml_gallocr_alloc_graph(galloc: GgmlGraphAllocator, graph: GgmlGraph): boolean {
  const caller = "ggml_gallocr_alloc_graph";
  const reserved = reservedIds.get(galloc);
  const ids = reserved?.size === sizeOf(checkGraph(caller, graph)) ? reserved : { nodeIds: null, leafIds: null };
  const placed = placement(caller, galloc, graph, ids.nodeIds, ids.leafIds);
  galloc.allocate(caller, graph, placed);
  return true;
}

/** The most that a reserved graph, or the one now allocated, needs. It never shrinks. */
export function ggml_gallocr_get_buffer_size(galloc: GgmlGraphAllocator, buffer_id: number): number {
  const caller = "ggml_gallocr_get_buffer_size";
  return checkAllocator(caller, galloc).bufferSize(caller, buffer_id);
}
