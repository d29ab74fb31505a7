// ggml-backend.h: backends, and computing on one.

import { GgmlError } from "../../base/errors.js";
import { firstItems, handleCheck } from "../core/arguments.js";
import {
  checkBackend,
  checkCpuBackend,
  computeOn,
  computeRuns,
  dropOriginals,
  type GgmlAnyBackend,
  type GgmlBackend,
  keepOriginals,
  type Run,
} from "../core/backend.js";
import type { GgmlContext } from "../core/builder.js";
import type { GgmlBufferType, GgmlDevice } from "../core/device.js";
import { checkDevice } from "../core/device.js";
import { mapPass } from "../core/functionalize.js";
import { checkGraph, GgmlGraph } from "../core/graph.js";
import { bufferFor, checkTensor, copyBytes, type GgmlBuffer, GgmlTensor } from "../core/tensor.js";
import { ggml_free, ggml_init } from "../ggml/context.js";
import {
  ggml_backend_buffer_free,
  ggml_backend_buft_alloc_buffer,
  ggml_backend_buft_get_alignment,
  ggml_backend_buft_get_max_size,
} from "./buffer.js";
import { ggml_backend_dev_offload_op, ggml_backend_dev_supports_buft, ggml_backend_dev_supports_op } from "./device.js";

export function ggml_backend_get_device(backend: GgmlAnyBackend): GgmlDevice {
  return checkBackend("ggml_backend_get_device", backend).device;
}

/** `"native"`, `"wasm"`, `"webgpu"` or `"reference"`. */
export function ggml_backend_name(backend: GgmlAnyBackend): string {
  return checkBackend("ggml_backend_name", backend).device.name;
}

/** 16 bytes, which are equal for backends of one device. */
export function ggml_backend_guid(backend: GgmlAnyBackend): Uint8Array {
  return new TextEncoder().encode(checkBackend("ggml_backend_guid", backend).device.name.padEnd(16, "\0"));
}

export function ggml_backend_free(backend: GgmlAnyBackend | null): void {
  if (backend !== null && !backend?.isFreed) checkBackend("ggml_backend_free", backend).free();
}

export function ggml_backend_get_default_buffer_type(backend: GgmlAnyBackend): GgmlBufferType {
  return checkBackend("ggml_backend_get_default_buffer_type", backend).device.bufferType;
}

export function ggml_backend_alloc_buffer(backend: GgmlAnyBackend, size: number): GgmlBuffer {
  return ggml_backend_buft_alloc_buffer(ggml_backend_get_default_buffer_type(backend), size);
}

export function ggml_backend_get_alignment(backend: GgmlAnyBackend): number {
  return ggml_backend_buft_get_alignment(ggml_backend_get_default_buffer_type(backend));
}

export function ggml_backend_get_max_size(backend: GgmlAnyBackend): number {
  return ggml_backend_buft_get_max_size(ggml_backend_get_default_buffer_type(backend));
}

/** Whether no step of the op needs the reference. Any backend computes any op, but those steps are slow. */
export function ggml_backend_supports_op(backend: GgmlAnyBackend, op: GgmlTensor): boolean {
  return ggml_backend_dev_supports_op(ggml_backend_get_device(backend), op);
}

export function ggml_backend_supports_buft(backend: GgmlAnyBackend, buft: GgmlBufferType): boolean {
  return ggml_backend_dev_supports_buft(ggml_backend_get_device(backend), buft);
}

export function ggml_backend_offload_op(backend: GgmlAnyBackend, op: GgmlTensor): boolean {
  return ggml_backend_dev_offload_op(ggml_backend_get_device(backend), op);
}

/** Gives `GGML_STATUS_SUCCESS`, or `GGML_STATUS_ABORTED` if the abort callback asked for that. A failure throws. */
export function ggml_backend_graph_compute<Status>(backend: GgmlBackend<Status>, cgraph: GgmlGraph): Status {
  const caller = "ggml_backend_graph_compute";
  return computeOn(caller, backend, checkGraph(caller, cgraph).toCompute);
}

/** The same as `ggml_backend_graph_compute`. */
export function ggml_backend_graph_compute_async<Status>(backend: GgmlBackend<Status>, cgraph: GgmlGraph): Status {
  return ggml_backend_graph_compute(backend, cgraph);
}

export function ggml_backend_synchronize(backend: GgmlAnyBackend): void {
  checkBackend("ggml_backend_synchronize", backend);
}

/** C's `ggml_backend_graph_plan_t`: a graph's nodes as they were when it was made. */
class GgmlGraphPlan {
  /** Keeps other values from passing for one. */
  declare protected readonly opaque: never;
  /** @internal */
  readonly nodes: readonly GgmlTensor[];
  /** @internal */
  isFreed = false;

  /** @internal */
  constructor(nodes: readonly GgmlTensor[]) {
    this.nodes = nodes;
  }
}

export type { GgmlGraphPlan };

const checkPlan = handleCheck(GgmlGraphPlan, "graph plan");

export function ggml_backend_graph_plan_create(backend: GgmlAnyBackend, cgraph: GgmlGraph): GgmlGraphPlan {
  checkBackend("ggml_backend_graph_plan_create", backend);
  return new GgmlGraphPlan(checkGraph("ggml_backend_graph_plan_create", cgraph).toCompute);
}

export function ggml_backend_graph_plan_compute<Status>(backend: GgmlBackend<Status>, plan: GgmlGraphPlan): Status {
  const caller = "ggml_backend_graph_plan_compute";
  return computeOn(caller, backend, checkPlan(caller, plan).nodes);
}

export function ggml_backend_graph_plan_free(_backend: GgmlAnyBackend, plan: GgmlGraphPlan | null): void {
  if (plan !== null && !plan?.isFreed) checkPlan("ggml_backend_graph_plan_free", plan).isFreed = true;
}

// ggml-backend.h: events. All work has finished when its call returns, so an event has always happened.

/** C's `ggml_backend_event_t`. */
class GgmlEvent {
  /** Keeps other values from passing for one. */
  declare protected readonly opaque: never;
  /** @internal */
  isFreed = false;
}

export type { GgmlEvent };

const checkEvent = handleCheck(GgmlEvent, "backend event");

export function ggml_backend_event_new(device: GgmlDevice): GgmlEvent {
  checkDevice("ggml_backend_event_new", device);
  return new GgmlEvent();
}

export function ggml_backend_event_free(event: GgmlEvent | null): void {
  if (event !== null && !event?.isFreed) checkEvent("ggml_backend_event_free", event).isFreed = true;
}

export function ggml_backend_event_record(event: GgmlEvent, backend: GgmlBackend<unknown>): void {
  checkEvent("ggml_backend_event_record", event);
  checkBackend("ggml_backend_event_record", backend);
}

export function ggml_backend_event_synchronize(event: GgmlEvent): void {
  checkEvent("ggml_backend_event_synchronize", event);
}

export function ggml_backend_event_wait(backend: GgmlBackend<unknown>, event: GgmlEvent): void {
  checkBackend("ggml_backend_event_wait", backend);
  checkEvent("ggml_backend_event_wait", event);
}

// ggml-backend.h: copying a graph with its tensors, and comparing two backends on it.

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
