// ggml-backend.h: backends, computing a graph, events, and comparing two backends on a copy of a graph.
import { GgmlError } from "../../base/errors.js";
import { firstItems, handleCheck } from "../core/arguments.js";
import {
  checkBackend,
  checkCpuBackend,
  computeOn,
  computeSegments,
  freeSnapshots,
  type GgmlAnyBackend,
  type GgmlBackend,
  type Segment,
  snapshotLeaves,
} from "../core/backend.js";
import type { GgmlContext } from "../core/builder.js";
import { checkDevice, type GgmlBufferType, type GgmlDevice } from "../core/device.js";
import { mapPass } from "../core/functionalize.js";
import { checkGraph, GgmlGraph } from "../core/graph.js";
import { allocateBuffer, checkTensor, copyBytes, type GgmlBuffer, GgmlTensor } from "../core/tensor.js";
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

/** Whether every step of the op has a kernel. Any backend computes any op, but the reference fallback is slow. */
export function ggml_backend_supports_op(backend: GgmlAnyBackend, op: GgmlTensor): boolean {
  return ggml_backend_dev_supports_op(ggml_backend_get_device(backend), op);
}

export function ggml_backend_supports_buft(backend: GgmlAnyBackend, buft: GgmlBufferType): boolean {
  return ggml_backend_dev_supports_buft(ggml_backend_get_device(backend), buft);
}

export function ggml_backend_offload_op(backend: GgmlAnyBackend, op: GgmlTensor): boolean {
  return ggml_backend_dev_offload_op(ggml_backend_get_device(backend), op);
}

/** Returns `GGML_STATUS_SUCCESS`, or `GGML_STATUS_ABORTED` if the abort callback stopped it. A failure throws. */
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
  /** Makes the type nominal. */
  declare protected readonly brand: never;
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

/** C's `ggml_backend_event_t`. Work is complete when its call returns, so an event is always signalled. */
class GgmlEvent {
  /** Makes the type nominal. */
  declare protected readonly brand: never;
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

/** C's `struct ggml_backend_graph_copy`. */
export interface GgmlGraphCopy {
  readonly buffer: GgmlBuffer;
  readonly ctx_allocated: GgmlContext;
  /** Lists the views. */
  readonly ctx_unallocated: GgmlContext;
  readonly graph: GgmlGraph;
}

/** Receives one node as each backend computed it. Returns false to stop. */
export type GgmlEvalCallback<Data = unknown> = (
  node_index: number,
  t1: GgmlTensor,
  t2: GgmlTensor,
  user_data: Data,
) => boolean;

/** Every tensor of the copy is allocated, and holds its original's current value. */
export function ggml_backend_graph_copy(backend: GgmlBackend<unknown>, graph: GgmlGraph): GgmlGraphCopy {
  const caller = "ggml_backend_graph_copy";
  const { bufferType } = checkBackend(caller, backend).device;
  const copies = copyTensors(checkGraph(caller, graph));
  for (const tensor of copies.keys()) if (tensor.root.operation === undefined) tensor.allocated(caller);
  const [ctx_allocated, ctx_unallocated] = [ggml_init({ no_alloc: true }), ggml_init({ no_alloc: true })];
  for (const copy of copies.values()) (copy.view_src ? ctx_unallocated : ctx_allocated).adopt(copy);
  const buffer = allocateBuffer(bufferType, ctx_allocated.tensors);
  for (const [tensor, copy] of copies) {
    if (tensor.storage && (tensor.operation === undefined || tensor.isSet)) copyBytes(caller, tensor, copy);
    copy.isSet = tensor.isSet && tensor.root.storage !== undefined;
  }
  const copyOf = (tensor: GgmlTensor): GgmlTensor => copies.get(tensor) as GgmlTensor;
  const lists = { nodes: graph.nodes.map(copyOf), leafs: graph.leafs.map(copyOf), visited: new Set(copies.values()) };
  const pass = graph.pass && mapPass(graph.pass, copyOf);
  return { buffer, ctx_allocated, ctx_unallocated, graph: Object.assign(new GgmlGraph(graph.size), lists, { pass }) };
}

export function ggml_backend_graph_copy_free({ buffer, ctx_allocated, ctx_unallocated }: GgmlGraphCopy): void {
  ggml_backend_buffer_free(buffer);
  ggml_free(ctx_allocated);
  ggml_free(ctx_unallocated);
}

/**
 * Computes the graph on `backend1` and a copy of it on `backend2`. The callback receives each test node as soon as both
 * have computed it. With no test nodes, it receives every node but plain views.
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
  const graphCopy = ggml_backend_graph_copy(backend2, graph);
  const copies = graphCopy.graph.toCompute;
  const indices = new Map(graph.nodes.map((node, index) => [node, index]));

  function* segments(): Generator<Segment> {
    let start = 0;
    for (const [i, node] of nodes.entries()) {
      const isObserved = tested.size > 0 ? tested.has(node) : node.operation !== undefined;
      if (!isObserved && i < nodes.length - 1) continue;
      backend2.compute(caller, copies.slice(start, i + 1));
      // As in C, only the node-by-node walk can be stopped.
      const observe = (): boolean =>
        callback(indices.get(node) as number, node, copies[i], user_data) || tested.size > 0;
      yield { backend: backend1, nodes: nodes.slice(start, i + 1), observe: isObserved ? observe : undefined };
      start = i + 1;
    }
  }

  try {
    snapshotLeaves(caller, copies);
    computeSegments(caller, nodes, segments());
    return true;
  } finally {
    freeSnapshots(copies);
    ggml_backend_graph_copy_free(graphCopy);
  }
}

/** An unallocated copy of each tensor that the graph reaches. */
function copyTensors({ leafs, nodes }: GgmlGraph): Map<GgmlTensor, GgmlTensor> {
  const copies = new Map<GgmlTensor, GgmlTensor>();
  const copyOf = (tensor: GgmlTensor): GgmlTensor => {
    if (!copies.has(tensor)) copies.set(tensor, new GgmlTensor(tensor.type, tensor.ne));
    return copies.get(tensor) as GgmlTensor;
  };
  for (const tensor of [...leafs, ...nodes]) copyOf(tensor);
  // `copyOf` can add further tensors, which this iterator then visits too.
  for (const [{ nb, name, opNumber, flags, view_offs, operation, src, view_src, pass }, copy] of copies) {
    Object.assign(copy, {
      nb: [...nb],
      name,
      opNumber,
      flags,
      view_offs,
      operation,
      pass: pass && mapPass(pass, copyOf),
    });
    Object.assign(copy, { src: src.map((source) => source && copyOf(source)), view_src: view_src && copyOf(view_src) });
  }
  return copies;
}
