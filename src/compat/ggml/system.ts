// ggml.h: versions, clocks, logging and aborting.
import { GgmlError } from "../../base/errors.js";
import { processorMicroseconds } from "../../base/host/system.js";
import type { Ref } from "../core/arguments.js";
import { format } from "../core/format.js";
import { defaultLogCallback, type GgmlLogCallback, logger } from "../core/log.js";

/** The version of ggml whose API this is. */
export function ggml_version(): string {
  return "0.21.0";
}

/** What C gives when it is built outside a repository. */
export function ggml_commit(): string {
  return "unknown";
}

export function ggml_guid_matches(guid_a: ArrayLike<number>, guid_b: ArrayLike<number>): boolean {
  return Array.from(guid_a).join() === Array.from(guid_b).join();
}

/** The clock needs no setting up. */
export function ggml_time_init(): void {}

export function ggml_time_ms(): number {
  return Math.floor(performance.now());
}

export function ggml_time_us(): number {
  return Math.floor(performance.now() * 1000);
}

/** Processor time, as C's `clock` counts it. */
export function ggml_cycles(): number {
  return processorMicroseconds();
}

export function ggml_cycles_per_ms(): number {
  return 1000;
}

/** Null restores the default, which writes to standard error. */
export function ggml_log_set<Data>(log_callback: GgmlLogCallback<Data> | null, user_data: Data): void {
  logger.callback = (log_callback as GgmlLogCallback | null) ?? defaultLogCallback;
  logger.data = user_data;
}

export function ggml_log_get(log_callback: Ref<GgmlLogCallback>, user_data: Ref<unknown>): void {
  log_callback.value = logger.callback;
  user_data.value = logger.data;
}

type AbortListener = ((message: string) => void) | null;

let abortListener: AbortListener = null;

/** Only `ggml_abort` calls it. Gives the one that it replaces. */
export function ggml_set_abort_callback(callback: AbortListener): AbortListener {
  const previous = abortListener;
  abortListener = callback;
  return previous;
}

/** Throws, where C ends the process. */
export function ggml_abort(file: string, line: number, fmt: string, ...values: unknown[]): never {
  const message = `${file}:${line}: ${format(fmt, values)}`;
  abortListener?.(message);
  throw new GgmlError("ABORTED", message);
}
