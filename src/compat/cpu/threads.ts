// Thread pools. All backends share the process's workers, which sleep when idle, so a pool is only a thread count.
import { checkInteger } from "../../base/checks.js";
import { GGML_MAX_N_THREADS, GGML_SCHED_PRIO_NORMAL } from "../constants.js";
import { checkThreadpool, GgmlThreadpool } from "../core/threadpool.js";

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

/** As in C, `paused` does not count. */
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
