// ggml-backend.h: the scheduler, which splits a graph among backends.
import { GgmlError } from "../../base/errors.js";
import { firstItems, itemAt } from "../core/arguments.js";
import { checkBackend, type GgmlBackend } from "../core/backend.js";
import { checkBufferType, type GgmlBufferType } from "../core/device.js";
import { checkGraph, type GgmlGraph } from "../core/graph.js";
import { checkScheduler, GgmlScheduler } from "../core/scheduler.js";
import { checkTensor, type GgmlTensor } from "../core/tensor.js";

/** With `ask`, returns whether it wants to observe the node. Without, observes it, and returns false to stop. */
export type GgmlSchedEvalCallback<Data = unknown> = (t: GgmlTensor, ask: boolean, user_data: Data) => boolean;

/** Each op goes to the first of the backends that has kernels for it, and otherwise to the reference. */
export function ggml_backend_sched_new<Backend extends GgmlBackend<unknown>>(
  backends: readonly Backend[],
  bufts: readonly GgmlBufferType[] | null,
  n_backends: number,
  _graph_size: number,
  _parallel: boolean,
  _op_offload: boolean,
): GgmlScheduler<Backend extends GgmlBackend<infer Status> ? Status : never> {
  const caller = "ggml_backend_sched_new";
  const listed = firstItems(caller, backends, n_backends).map((backend) => checkBackend(caller, backend));
  if (listed.length === 0) throw new GgmlError("ARGUMENT", `${caller}: a scheduler needs at least one backend`);
  const types = listed.map(({ device }, i) => (bufts ? checkBufferType(caller, bufts[i]) : device.bufferType));
  return new GgmlScheduler(listed, types);
}

/** The backends are still the caller's to free. */
export function ggml_backend_sched_free(sched: GgmlScheduler<unknown> | null): void {
  if (sched !== null && !sched?.isFreed) checkScheduler("ggml_backend_sched_free", sched).free();
}

/** Writes to `sizes` the bytes that the graph needs on each backend. */
export function ggml_backend_sched_reserve_size(
  sched: GgmlScheduler<unknown>,
  measure_graph: GgmlGraph,
  sizes: number[],
): void {
  const caller = "ggml_backend_sched_reserve_size";
  const split = checkScheduler(caller, sched).split(caller, checkGraph(caller, measure_graph));
  Object.assign(sizes, sched.allocator.measure(measure_graph, split));
}

/** Plans the graph for `ggml_backend_sched_get_buffer_size`, and then resets the scheduler. */
export function ggml_backend_sched_reserve(sched: GgmlScheduler<unknown>, measure_graph: GgmlGraph): boolean {
  const caller = "ggml_backend_sched_reserve";
  const split = checkScheduler(caller, sched).split(caller, checkGraph(caller, measure_graph));
  sched.allocator.reserve(measure_graph, split);
  sched.reset();
  return true;
}

export function ggml_backend_sched_get_n_backends(sched: GgmlScheduler<unknown>): number {
  return checkScheduler("ggml_backend_sched_get_n_backends", sched).backends.length;
}

export function ggml_backend_sched_get_backend<Status>(sched: GgmlScheduler<Status>, i: number): GgmlBackend<Status> {
  const caller = "ggml_backend_sched_get_backend";
  return itemAt(caller, checkScheduler(caller, sched).backends, i) as GgmlBackend<Status>;
}

/** The last graph's number of splits: ranges of consecutive nodes on one backend. */
export function ggml_backend_sched_get_n_splits(sched: GgmlScheduler<unknown>): number {
  return checkScheduler("ggml_backend_sched_get_n_splits", sched).splitCount;
}

/** Always 1: splits are not pipelined. */
export function ggml_backend_sched_get_n_copies(sched: GgmlScheduler<unknown>): number {
  checkScheduler("ggml_backend_sched_get_n_copies", sched);
  return 1;
}

export function ggml_backend_sched_get_buffer_type(
  sched: GgmlScheduler<unknown>,
  backend: GgmlBackend<unknown>,
): GgmlBufferType {
  const caller = "ggml_backend_sched_get_buffer_type";
  return checkScheduler(caller, sched).bufferTypes[sched.indexOf(caller, backend)];
}

export function ggml_backend_sched_get_buffer_size(
  sched: GgmlScheduler<unknown>,
  backend: GgmlBackend<unknown>,
): number {
  const caller = "ggml_backend_sched_get_buffer_size";
  return checkScheduler(caller, sched).allocator.bufferSize(caller, sched.indexOf(caller, backend));
}

/** The assignment lasts until the next reset. */
export function ggml_backend_sched_set_tensor_backend(
  sched: GgmlScheduler<unknown>,
  node: GgmlTensor,
  backend: GgmlBackend<unknown>,
): void {
  const caller = "ggml_backend_sched_set_tensor_backend";
  checkScheduler(caller, sched).pin(caller, checkTensor(caller, node), backend);
}

/** For an op that no listed backend has kernels for, returns a reference backend that the scheduler owns. */
export function ggml_backend_sched_get_tensor_backend<Status>(
  sched: GgmlScheduler<Status>,
  node: GgmlTensor,
): GgmlBackend<Status> | null {
  const caller = "ggml_backend_sched_get_tensor_backend";
  return checkScheduler(caller, sched).backendOf(checkTensor(caller, node)) as GgmlBackend<Status> | null;
}

export function ggml_backend_sched_split_graph(sched: GgmlScheduler<unknown>, graph: GgmlGraph): void {
  const caller = "ggml_backend_sched_split_graph";
  checkScheduler(caller, sched).split(caller, checkGraph(caller, graph));
}

export function ggml_backend_sched_alloc_graph(sched: GgmlScheduler<unknown>, graph: GgmlGraph): boolean {
  const caller = "ggml_backend_sched_alloc_graph";
  checkScheduler(caller, sched).allocate(caller, checkGraph(caller, graph));
  return true;
}

/** Allocates the graph first, unless it is the one that was allocated last. */
export function ggml_backend_sched_graph_compute<Status>(sched: GgmlScheduler<Status>, graph: GgmlGraph): Status {
  const caller = "ggml_backend_sched_graph_compute";
  checkScheduler(caller, sched);
  return sched.compute(caller, checkGraph(caller, graph));
}

/** The same as `ggml_backend_sched_graph_compute`. */
export function ggml_backend_sched_graph_compute_async<Status>(sched: GgmlScheduler<Status>, graph: GgmlGraph): Status {
  return ggml_backend_sched_graph_compute(sched, graph);
}

export function ggml_backend_sched_synchronize(sched: GgmlScheduler<unknown>): void {
  checkScheduler("ggml_backend_sched_synchronize", sched);
}

export function ggml_backend_sched_reset(sched: GgmlScheduler<unknown>): void {
  checkScheduler("ggml_backend_sched_reset", sched).reset();
}

/** The callback can read the observed node and its sources. */
export function ggml_backend_sched_set_eval_callback<Data>(
  sched: GgmlScheduler<unknown>,
  callback: GgmlSchedEvalCallback<Data> | null,
  user_data: Data,
): void {
  checkScheduler("ggml_backend_sched_set_eval_callback", sched).observer = callback
    ? (node, ask) => callback(node, ask, user_data)
    : undefined;
}
