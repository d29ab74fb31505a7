// ggml-backend.h: copying a graph with its tensors, and comparing two backends on it.
import { GgmlError } from "../../base/errors.js";
import type { GgmlContext } from "../context.js";
import { firstItems } from "../core/arguments.js";
import { checkBackend, checkCpuBackend, type GgmlBackend } from "../core/backend.js";
import { bufferFor, copyBytes, type GgmlBuffer } from "../core/buffer.js";
import { checkGraph, GgmlGraph } from "../core/graph.js";
import { mapPass } from "../core/pass.js";
import { computeRuns, dropOriginals, keepOriginals, type Run } from "../core/runs.js";
import { ggml_free, ggml_init } from "../ggml/contexts.js";
import { checkTensor, GgmlTensor } from "../tensor.js";
import { ggml_backend_buffer_free } from "./buffers.js";

/** C's `struct ggml_backend_graph_copy`. */
export interface GgmlGraphCopy {
  readonly buffer: GgmlBuffer;
  readonly ctx_allocated: GgmlContext;
  /** Lists the views. */
  readonly ctx_unallocated: GgmlContext;
  readonly graph: GgmlGraph;
}

/** Sees one node as each backend computed it, and gives false to stop. */
export type GgmlEvalCallback<Data = unknown> = (
  node_index: number,
  t1: GgmlTensor,
  t2: GgmlTensor,
  user_data: Data,
) => boolean;

/** A twin without memory for each tensor that the graph reaches. */
function twinsOf({ leafs, nodes }: GgmlGraph): Map<GgmlTensor, GgmlTensor> {
  const twins = new Map<GgmlTensor, GgmlTensor>();
  const twinOf = (tensor: GgmlTensor): GgmlTensor => {
    if (!twins.has(tensor)) twins.set(tensor, new GgmlTensor(tensor.type, tensor.ne));
    return twins.get(tensor) as GgmlTensor;
  };
  for (const tensor of [...leafs, ...nodes]) twinOf(tensor);
  // A map's iterator also visits what is added on the way.
  for (const [{ nb, name, opNumber, flags, view_offs, operation, src, view_src, pass }, twin] of twins) {
    Object.assign(twin, {
      nb: [...nb],
      name,
      opNumber,
      flags,
      view_offs,
      operation,
      pass: pass && mapPass(pass, twinOf),
    });
    Object.assign(twin, { src: src.map((source) => source && twinOf(source)), view_src: view_src && twinOf(view_src) });
  }
  return twins;
}

/** Every tensor of the copy has memory, and the value that its original has now. */
export function ggml_backend_graph_copy(backend: GgmlBackend<unknown>, graph: GgmlGraph): GgmlGraphCopy {
  const caller = "ggml_backend_graph_copy";
  const { bufferType } = checkBackend(caller, backend).device;
  const twins = twinsOf(checkGraph(caller, graph));
  for (const tensor of twins.keys()) if (tensor.root.operation === undefined) tensor.allocated(caller);
  const [ctx_allocated, ctx_unallocated] = [ggml_init({ no_alloc: true }), ggml_init({ no_alloc: true })];
  for (const twin of twins.values()) (twin.view_src ? ctx_unallocated : ctx_allocated).adopt(twin);
  const buffer = bufferFor(bufferType, ctx_allocated.tensors);
  for (const [tensor, twin] of twins) {
    if (tensor.storage && (tensor.operation === undefined || tensor.isSet)) copyBytes(caller, tensor, twin);
    twin.isSet = tensor.isSet && tensor.root.storage !== undefined;
  }
  const twinOf = (tensor: GgmlTensor): GgmlTensor => twins.get(tensor) as GgmlTensor;
  const lists = { nodes: graph.nodes.map(twinOf), leafs: graph.leafs.map(twinOf), visited: new Set(twins.values()) };
  const pass = graph.pass && mapPass(graph.pass, twinOf);
  return { buffer, ctx_allocated, ctx_unallocated, graph: Object.assign(new GgmlGraph(graph.size), lists, { pass }) };
}

export function ggml_backend_graph_copy_free({ buffer, ctx_allocated, ctx_unallocated }: GgmlGraphCopy): void {
  ggml_backend_buffer_free(buffer);
  ggml_free(ctx_allocated);
  ggml_free(ctx_unallocated);
}

/**
 * Computes the graph on `backend1` and a copy of it on `backend2`. The callback sees each test node, or with none each
 * node that is not a plain view, as soon as both have computed it.
 */
export function ggml_backend_compare_graph_backend<Data>(
  backend1: GgmlBackend,
  backend2: GgmlBackend,
  graph: GgmlGraph,
  callback: GgmlEvalCallback<Data>,
  user_data: Data,
  test_nodes: readonly GgmlTensor[] | null = null,
  num_test_nodes = 0,
): boolean {
  const caller = "ggml_backend_compare_graph_backend";
  for (const backend of [backend1, backend2]) checkCpuBackend(caller, backend);
  const nodes = checkGraph(caller, graph).toCompute;
  const tested = new Set(firstItems(caller, test_nodes ?? [], num_test_nodes));
  for (const node of tested) {
    if (nodes.includes(checkTensor(caller, node))) continue;
    throw new GgmlError("ARGUMENT", `${caller}: the graph does not compute the test node ${node}`);
  }
  const copy = ggml_backend_graph_copy(backend2, graph);
  const twins = copy.graph.toCompute;
  const indices = new Map(graph.nodes.map((node, index) => [node, index]));

  function* runs(): Generator<Run> {
    let start = 0;
    for (const [i, node] of nodes.entries()) {
      const isShown = tested.size > 0 ? tested.has(node) : node.operation !== undefined;
      if (!isShown && i < nodes.length - 1) continue;
      backend2.compute(caller, twins.slice(start, i + 1));
      // As in C, only the node-by-node walk can be stopped.
      const observe = (): boolean =>
        callback(indices.get(node) as number, node, twins[i], user_data) || tested.size > 0;
      yield { backend: backend1, nodes: nodes.slice(start, i + 1), observe: isShown ? observe : undefined };
      start = i + 1;
    }
  }

  try {
    keepOriginals(caller, twins);
    computeRuns(caller, nodes, runs());
    return true;
  } finally {
    dropOriginals(twins);
    ggml_backend_graph_copy_free(copy);
  }
}
