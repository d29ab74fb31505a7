// ggml-cpu.h: CPU backends, computing without a backend, and thread pools. All backends share the process's workers,
// which sleep when idle, so a `ggml_threadpool` is only a thread count.
import { checkInteger } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import { GGML_DEFAULT_N_THREADS, GGML_MAX_N_THREADS, GGML_SCHED_PRIO_NORMAL } from "../constants.js";
import {
  checkBackend,
  checkThreadpool,
  computeOn,
  defaultBackend,
  type GgmlAbortCallback,
  GgmlBackend,
  GgmlThreadpool,
} from "../core/backend.js";
import { checkContext, type GgmlContext } from "../core/builder.js";
import { bestDevice, cpuRegistry, type GgmlRegistry } from "../core/device.js";
import { checkGraph, type GgmlGraph } from "../core/graph.js";

/** C's `struct ggml_cplan`. No work buffer is needed. */
export interface GgmlComputePlan {
  work_size: number;
  work_data: ArrayBufferView | null;
  n_threads: number;
  threadpool: GgmlThreadpool | null;
  abort_callback: GgmlAbortCallback<never> | null;
  abort_callback_data: unknown;
  use_ref: boolean;
}

/** Nothing needs setting up. */
export function ggml_cpu_init(): void {}

export function ggml_backend_cpu_reg(): GgmlRegistry {
  return cpuRegistry();
}

/** The best CPU backend: native, or else wasm. */
export function ggml_backend_cpu_init(): GgmlBackend {
  return new GgmlBackend(bestDevice());
}

export function ggml_backend_is_cpu(backend: GgmlBackend<unknown> | null): boolean {
  return backend instanceof GgmlBackend && backend.device.accelerator === undefined;
}

export function ggml_backend_cpu_set_n_threads(backend_cpu: GgmlBackend, n_threads: number): void {
  checkBackend("ggml_backend_cpu_set_n_threads", backend_cpu).configure({ threads: n_threads });
}

/** The backend takes the pool's thread count. */
export function ggml_backend_cpu_set_threadpool(backend_cpu: GgmlBackend, threadpool: GgmlThreadpool | null): void {
  const caller = "ggml_backend_cpu_set_threadpool";
  checkBackend(caller, backend_cpu).configure(
    threadpool ? { threads: checkThreadpool(caller, threadpool).threads } : {},
  );
}

/** The callback is polled between nodes, up to 16 times per graph. No fusion crosses a polling point. */
export function ggml_backend_cpu_set_abort_callback<Data>(
  backend_cpu: GgmlBackend,
  abort_callback: GgmlAbortCallback<Data> | null,
  abort_callback_data: Data,
): void {
  checkBackend("ggml_backend_cpu_set_abort_callback", backend_cpu).shouldAbort = abort_callback
    ? () => abort_callback(abort_callback_data)
    : undefined;
}

/** Makes the backend compute on the reference. */
export function ggml_backend_cpu_set_use_ref(backend_cpu: GgmlBackend, use_ref: boolean): void {
  checkBackend("ggml_backend_cpu_set_use_ref", backend_cpu).configure({ usesReference: Boolean(use_ref) });
}

export function ggml_graph_plan(
  cgraph: GgmlGraph,
  n_threads: number,
  threadpool: GgmlThreadpool | null = null,
): GgmlComputePlan {
  checkGraph("ggml_graph_plan", cgraph);
  const defaultThreads = threadpool ? checkThreadpool("ggml_graph_plan", threadpool).threads : GGML_DEFAULT_N_THREADS;
  return {
    work_size: 0,
    work_data: null,
    n_threads: n_threads <= 0 ? defaultThreads : n_threads,
    threadpool,
    abort_callback: null,
    abort_callback_data: null,
    use_ref: false,
  };
}

function compute(caller: string, cgraph: GgmlGraph, cplan: GgmlComputePlan): number {
  if (typeof cplan !== "object" || cplan === null) {
    throw new GgmlError("ARGUMENT", `${caller}: expected a plan from ggml_graph_plan, but got ${String(cplan)}`);
  }
  const backend = defaultBackend();
  backend.configure({ threads: cplan.n_threads, usesReference: Boolean(cplan.use_ref) });
  ggml_backend_cpu_set_abort_callback(backend, cplan.abort_callback, cplan.abort_callback_data as never);
  return computeOn(caller, backend, checkGraph(caller, cgraph).toCompute);
}

/** Computes on the best CPU backend. */
export function ggml_graph_compute(cgraph: GgmlGraph, cplan: GgmlComputePlan): number {
  return compute("ggml_graph_compute", cgraph, cplan);
}

/** Computes on the best CPU backend. */
export function ggml_graph_compute_with_ctx(ctx: GgmlContext, cgraph: GgmlGraph, n_threads: number): number {
  const caller = "ggml_graph_compute_with_ctx";
  checkContext(caller, ctx);
  return compute(caller, cgraph, ggml_graph_plan(checkGraph(caller, cgraph), n_threads));
}

/** C's `struct ggml_threadpool_params`. Only `n_threads` has an effect. */
export interface GgmlThreadpoolParams {
  cpumask: boolean[];
  n_threads: number;
  prio: number;
  poll: number;
  strict_cpu: boolean;
  paused: boolean;
}

export function ggml_threadpool_params_default(n_threads: number): GgmlThreadpoolParams {
  const cpumask = new Array<boolean>(GGML_MAX_N_THREADS).fill(false);
  return { cpumask, n_threads, prio: GGML_SCHED_PRIO_NORMAL, poll: 50, strict_cpu: false, paused: false };
}

export function ggml_threadpool_params_init(p: Partial<GgmlThreadpoolParams>, n_threads: number): void {
  Object.assign(p, ggml_threadpool_params_default(n_threads));
}

/** As in C, `paused` is not compared. */
export function ggml_threadpool_params_match(p0: GgmlThreadpoolParams, p1: GgmlThreadpoolParams): boolean {
  return (["n_threads", "prio", "poll", "strict_cpu", "cpumask"] as const).every(
    (key) => `${p0[key]}` === `${p1[key]}`,
  );
}

export function ggml_threadpool_new(params: Pick<GgmlThreadpoolParams, "n_threads">): GgmlThreadpool {
  return new GgmlThreadpool(checkInteger(["ggml_threadpool_new", "n_threads"], params?.n_threads, 0));
}

export function ggml_threadpool_free(threadpool: GgmlThreadpool | null): void {
  if (threadpool !== null && !threadpool?.isFreed) checkThreadpool("ggml_threadpool_free", threadpool).isFreed = true;
}

export function ggml_threadpool_get_n_threads(threadpool: GgmlThreadpool): number {
  return checkThreadpool("ggml_threadpool_get_n_threads", threadpool).threads;
}

export function ggml_threadpool_pause(threadpool: GgmlThreadpool): void {
  checkThreadpool("ggml_threadpool_pause", threadpool);
}

export function ggml_threadpool_resume(threadpool: GgmlThreadpool): void {
  checkThreadpool("ggml_threadpool_resume", threadpool);
}
