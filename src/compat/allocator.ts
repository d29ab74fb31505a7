// ggml-alloc.h's graph allocator. It gives memory only to the tensors that a caller can see: leaves and outputs. The
// rest is planned at each compute, by the graph's whole structure, so there is no plan here that could go stale.
import type { GgmlBufferType } from "./backend.js";
import { GgmlBuffer } from "./buffer.js";
import { GGML_TENSOR_FLAG_INPUT, GGML_TENSOR_FLAG_OUTPUT } from "./constants.js";
import { checkGraph, type GgmlGraph } from "./graph.js";
import type { GgmlTensor } from "./tensor.js";

/** C's `ggml_gallocr_t`. */
export class GgmlGraphAllocator {
  /** @internal */
  readonly buffer: GgmlBuffer;

  /** @internal */
  constructor(type: GgmlBufferType) {
    this.buffer = new GgmlBuffer(type, 0);
  }
}

/** As in C, a result that nothing uses counts as an output. */
function visibleRoots({ nodes, leafs }: GgmlGraph): Set<GgmlTensor> {
  const used = new Set(nodes.flatMap((node) => node.src));
  const isVisible = (tensor: GgmlTensor): boolean =>
    tensor.root.operation === undefined ||
    !used.has(tensor) ||
    Boolean(tensor.flags & (GGML_TENSOR_FLAG_INPUT | GGML_TENSOR_FLAG_OUTPUT));
  return new Set([...leafs, ...nodes].filter(isVisible).map((tensor) => tensor.root));
}

export function ggml_gallocr_new(buft: GgmlBufferType): GgmlGraphAllocator {
  return new GgmlGraphAllocator(buft);
}

export function ggml_gallocr_alloc_graph(galloc: GgmlGraphAllocator, graph: GgmlGraph): boolean {
  const { buffer } = galloc;
  const visible = visibleRoots(checkGraph("ggml_gallocr_alloc_graph", graph));
  for (const { root } of [...graph.leafs, ...graph.nodes]) {
    if (root.storage !== undefined) continue;
    if (visible.has(root)) buffer.add(root);
    else Object.assign(root, { owner: buffer, isFreed: false });
  }
  return true;
}

export function ggml_gallocr_free(galloc: GgmlGraphAllocator | null): void {
  galloc?.buffer.release();
}
