// ggml-alloc.h: the tensor allocator, for tensors that outlive a graph, and then the graph allocator.
import { GgmlError } from "../base/errors.js";
import { GGML_STATUS_SUCCESS } from "./constants.js";
import { type BufferAssignment, checkAllocator, GgmlGraphAllocator } from "./core/allocator.js";
import { firstItems } from "./core/arguments.js";
import { checkBackend, type GgmlBackend } from "./core/backend.js";
import { checkContext, type GgmlContext } from "./core/builder.js";
import { checkBufferType, type GgmlBufferType } from "./core/device.js";
import { checkGraph, type GgmlGraph } from "./core/graph.js";
import type { GgmlTensor } from "./core/tensor.js";
import { ALIGNMENT, allocateBuffer, checkBuffer, type GgmlBuffer, paddedSize, totalSize } from "./core/tensor.js";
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

export function ggml_backend_alloc_ctx_tensors_from_buft_size(ctx: GgmlContext, buft: GgmlBufferType): number {
  const caller = "ggml_backend_alloc_ctx_tensors_from_buft_size";
  checkBufferType(caller, buft);
  return totalSize(unallocatedTensors(caller, ctx));
}

/** Null if every tensor has memory already. */
export function ggml_backend_alloc_ctx_tensors_from_buft(ctx: GgmlContext, buft: GgmlBufferType): GgmlBuffer | null {
  const caller = "ggml_backend_alloc_ctx_tensors";
  const tensors = unallocatedTensors(caller, ctx);
  return tensors.length === 0 ? null : allocateBuffer(checkBufferType(caller, buft), tensors);
}

export function ggml_backend_alloc_ctx_tensors(ctx: GgmlContext, backend: GgmlBackend<unknown>): GgmlBuffer | null {
  const { bufferType } = checkBackend("ggml_backend_alloc_ctx_tensors", backend).device;
  return ggml_backend_alloc_ctx_tensors_from_buft(ctx, bufferType);
}

/** A buffer index for each node, or each leaf, of a graph. Null puts all of them in the first buffer. */
type BufferIds = ArrayLike<number> | null;

/** Each allocator's buffer ids from its last reserve, which also apply to later graphs of the same size. */
const reservedIds = new WeakMap<GgmlGraphAllocator, { size: string; nodeIds: BufferIds; leafIds: BufferIds }>();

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

/** Plans the graph for `ggml_gallocr_get_buffer_size`. Memory is allocated only when it is used. */
export function ggml_gallocr_reserve(galloc: GgmlGraphAllocator, graph: GgmlGraph): boolean {
  return ggml_gallocr_reserve_n(galloc, graph, null, null);
}

export function ggml_gallocr_reserve_n(
  galloc: GgmlGraphAllocator,
  graph: GgmlGraph,
  node_buffer_ids: BufferIds,
  leaf_buffer_ids: BufferIds,
): boolean {
  const assignment = assignBuffers("ggml_gallocr_reserve", galloc, graph, node_buffer_ids, leaf_buffer_ids);
  galloc.reserve(graph, assignment);
  const [nodeIds, leafIds] = [node_buffer_ids, leaf_buffer_ids].map((ids) => ids && Array.from(ids));
  reservedIds.set(galloc, { size: sizeKey(graph), nodeIds, leafIds });
  return true;
}

/** Writes to `sizes` the bytes that the graph needs in each buffer, without reserving them. */
export function ggml_gallocr_reserve_n_size(
  galloc: GgmlGraphAllocator,
  graph: GgmlGraph,
  node_buffer_ids: BufferIds,
  leaf_buffer_ids: BufferIds,
  sizes: number[],
): void {
  const assignment = assignBuffers("ggml_gallocr_reserve_n_size", galloc, graph, node_buffer_ids, leaf_buffer_ids);
  Object.assign(sizes, galloc.measure(graph, assignment));
}

/** Allocates the graph's unallocated leaves and outputs, and frees the previous graph's. */
export function ggml_gallocr_alloc_graph(galloc: GgmlGraphAllocator, graph: GgmlGraph): boolean {
  const caller = "ggml_gallocr_alloc_graph";
  const reserved = reservedIds.get(galloc);
  const ids = reserved?.size === sizeKey(checkGraph(caller, graph)) ? reserved : { nodeIds: null, leafIds: null };
  const assignment = assignBuffers(caller, galloc, graph, ids.nodeIds, ids.leafIds);
  galloc.allocate(caller, graph, assignment);
  return true;
}

/** The largest size that any reserved graph, or the allocated one, needs. It never shrinks. */
export function ggml_gallocr_get_buffer_size(galloc: GgmlGraphAllocator, buffer_id: number): number {
  const caller = "ggml_gallocr_get_buffer_size";
  return checkAllocator(caller, galloc).bufferSize(caller, buffer_id);
}

function unallocatedTensors(caller: string, ctx: GgmlContext): GgmlTensor[] {
  return checkContext(caller, ctx).tensors.filter((tensor) => tensor.view_src === null && tensor.storage === undefined);
}

function sizeKey({ nodes, leafs }: GgmlGraph): string {
  return `${nodes.length} ${leafs.length}`;
}

/** The graph is one segment, whose arena is counted in the first buffer. */
function assignBuffers(
  caller: string,
  galloc: GgmlGraphAllocator,
  graph: GgmlGraph,
  nodeIds: BufferIds,
  leafIds: BufferIds,
): BufferAssignment {
  const { bufferCount } = checkAllocator(caller, galloc);
  const ids = new Map<GgmlTensor, number>();
  const assign = (tensors: readonly GgmlTensor[], given: BufferIds): void => {
    for (let i = 0; given && i < tensors.length; i++) {
      if (!(Number.isInteger(given[i]) && given[i] >= 0 && given[i] < bufferCount)) {
        throw new GgmlError("INDEX", `${caller}: ${tensors[i]} is placed in buffer ${given[i]}, of ${bufferCount}`);
      }
      ids.set(tensors[i], given[i]);
    }
  };
  assign(checkGraph(caller, graph).nodes, nodeIds);
  assign(graph.leafs, leafIds);
  return { bufferOf: (root) => ids.get(root) ?? 0, segments: [{ buffer: 0, nodes: graph.toCompute }] };
}
