// ggml.h: versions, clocks, logging, aborting, and the names of ops and statuses.
import { GgmlError } from "../../base/errors.js";
import { processorMicroseconds } from "../../base/host/system.js";
import * as constants from "../constants.js";
import type { Ref } from "../core/arguments.js";
import { defaultLogCallback, type GgmlLogCallback, logger, sprintf } from "../core/log.js";
import { checkTensor, type GgmlTensor } from "../core/tensor.js";
import { ggml_get_glu_op, ggml_get_unary_op } from "../ops/elementwise.js";

/** The version of ggml whose API this is. */
export function ggml_version(): string {
  return "0.21.0";
}

/** What C returns when it is built outside a repository. */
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

/** Only `ggml_abort` calls the callback. Returns the previous one. */
export function ggml_set_abort_callback(callback: AbortListener): AbortListener {
  const previous = abortListener;
  abortListener = callback;
  return previous;
}

/** Throws, where C ends the process. */
export function ggml_abort(file: string, line: number, fmt: string, ...values: unknown[]): never {
  const message = `${file}:${line}: ${sprintf(fmt, values)}`;
  abortListener?.(message);
  throw new GgmlError("ABORTED", message);
}

/** An enum's names by value, without their prefix. */
function enumNames(prefix: RegExp): Map<number, string> {
  const members = Object.entries(constants).filter(([name]) => prefix.test(name) && !name.endsWith("_COUNT"));
  return new Map(members.map(([name, value]) => [value, name.replace(prefix, "")]));
}

// The pooling modes share the prefix of the ops.
const OP_NAMES = enumNames(/^GGML_OP_(?!POOL_MAX|POOL_AVG)/);
const UNARY_OP_NAMES = enumNames(/^GGML_UNARY_OP_/);
const GLU_OP_NAMES = enumNames(/^GGML_GLU_OP_/);

const SYMBOLS: Readonly<Record<string, string>> = {
  NONE: "none",
  DUP: "x",
  ADD: "x+y",
  SUB: "x-y",
  MUL: "x*y",
  DIV: "x/y",
  SQR: "x^2",
  SQRT: "√x",
  SUM: "Σx",
  MUL_MAT: "X*Y",
};

const STATUSES = new Map<number, string>([
  [constants.GGML_STATUS_ALLOC_FAILED, "error (failed to allocate memory)"],
  [constants.GGML_STATUS_FAILED, "error (operation failed)"],
  [constants.GGML_STATUS_SUCCESS, "success"],
  [constants.GGML_STATUS_ABORTED, "warning (operation aborted)"],
]);

function opName(caller: string, names: ReadonlyMap<number, string>, op: number): string {
  const name = names.get(op);
  if (name !== undefined) return name;
  throw new GgmlError("ARGUMENT", `${caller}: the ops are numbered from 0 to ${names.size - 1}, but got ${String(op)}`);
}

export function ggml_status_to_string(status: number): string {
  return `GGML status: ${STATUSES.get(status) ?? "unknown"}`;
}

export function ggml_op_name(op: number): string {
  return opName("ggml_op_name", OP_NAMES, op);
}

/** A formula for arithmetic, and otherwise a call such as `rms_norm(x)`. */
export function ggml_op_symbol(op: number): string {
  const name = opName("ggml_op_symbol", OP_NAMES, op);
  return SYMBOLS[name] ?? `${name.toLowerCase()}(x)`;
}

export function ggml_unary_op_name(op: number): string {
  return opName("ggml_unary_op_name", UNARY_OP_NAMES, op);
}

export function ggml_glu_op_name(op: number): string {
  return opName("ggml_glu_op_name", GLU_OP_NAMES, op);
}

export function ggml_op_desc(t: GgmlTensor): string {
  const { op } = checkTensor("ggml_op_desc", t);
  if (op === constants.GGML_OP_UNARY) return ggml_unary_op_name(ggml_get_unary_op(t));
  return op === constants.GGML_OP_GLU ? ggml_glu_op_name(ggml_get_glu_op(t)) : ggml_op_name(op);
}
