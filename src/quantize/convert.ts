import { checkOptions } from "../base/checks.js";
import { GgmlError } from "../base/errors.js";
import { defaultThreadCount } from "../base/host/system.js";
import type { TensorInfo, TensorSource } from "../dtypes/layout.js";
import { type DType, isQuantized } from "../dtypes/layout.js";
import { describe } from "../formats/messages.js";
import { checkTensorInfo, forTensor, lazyTensorsOf } from "../formats/tensors/lazy-tensor.js";
import { recode, type Transcoder, transcodeInline } from "../formats/tensors/recode.js";
import { TensorTable } from "../formats/tensors/sources.js";
import { hasEncoderKernel } from "../kernels/encode/types.js";

/** How `convertTensors` encodes. */
export interface ConvertTensorsOptions {
  /** How many threads may encode, counting the caller; by default one a core. The bytes do not depend on it. */
  readonly threads?: number;
  /**
   * Asked about each tensor that becomes quantised: how much the error in each column matters, as one finite weight
   * of zero or more for each index of the last axis. Undefined makes all columns equal.
   */
  readonly importance?: (info: TensorInfo) => Float32Array | undefined;
}

function checkFunction(value: unknown, gives: string): void {
  if (typeof value === "function") return;
  throw new GgmlError("ARGUMENT", `expected a function that gives each tensor's ${gives}, but got ${describe(value)}`);
}

function checkEncoding(options: ConvertTensorsOptions): ConvertTensorsOptions {
  const { threads, importance } = checkOptions(options, ["threads", "importance"]);
  if (threads !== undefined && !(Number.isInteger(threads) && threads >= 1)) {
    throw new GgmlError("ARGUMENT", `threads must be a whole number from 1 up, not ${describe(threads)}`);
  }
  if (importance !== undefined) checkFunction(importance, "importance");
  return { threads, importance };
}

/** A copy, so that the caller cannot change it between two reads. */
function checkedImportance(weights: Float32Array, { shape }: TensorInfo): Float32Array {
  const columns = shape.at(-1);
  if (!(weights instanceof Float32Array) || weights.length !== columns) {
    const given = weights instanceof Float32Array ? `${weights.length} weights` : describe(weights);
    throw new GgmlError(
      "ARGUMENT",
      `importance is a Float32Array of ${columns} weights, one a column, but got ${given}`,
    );
  }
  const bad = weights.findIndex((weight) => !(weight >= 0 && Number.isFinite(weight)));
  if (bad < 0) return weights.slice();
  throw new GgmlError("ARGUMENT", `importance must be finite and not negative, but column ${bad} has ${weights[bad]}`);
}

/**
 * A view of `source` in other dtypes. Values are converted in small chunks as they are read, so memory stays bounded.
 * `source` must stay open while the view is in use.
 * @param typeFor Gives a tensor's new dtype, or undefined to keep its bytes as they are.
 * @example convertTensors(file, ({ shape }) => (shape.length === 2 && shape[1] % 32 === 0 ? "q8_0" : undefined))
 */
export function convertTensors(
  source: TensorSource,
  typeFor: (info: TensorInfo) => DType | undefined,
  options: ConvertTensorsOptions = {},
): TensorSource {
  checkFunction(typeFor, "dtype");
  options = checkEncoding(options);
  const transcoder = fastestTranscoder(options.threads);
  const tensors = lazyTensorsOf(source).map((tensor, i) => {
    const info = source.tensors[i];
    const dtype = typeFor(info) ?? tensor.dtype;
    checkTensorInfo({ ...tensor, dtype });
    const weights = dtype !== tensor.dtype && isQuantized(dtype) ? options.importance?.(info) : undefined;
    const importance = weights === undefined ? weights : forTensor(info.name, () => checkedImportance(weights, info));
    return recode({ ...tensor, borrow: TensorTable.borrowFrom(source, tensor.name) }, dtype, transcoder, importance);
  });
  return new TensorTable("the converted source", tensors);
}

// Kept, since under a loader such as tsx each `import` takes longer than encoding a chunk.
let onKernels: typeof import("./on-kernels.js") | undefined;
let onWorkers: typeof import("./on-workers.js") | undefined;

/** Picks the fastest way to convert each chunk, and loads it only then, so that reading files starts quickly. */
export function fastestTranscoder(requestedThreads: number | undefined): Transcoder {
  return async (chunk, read, bytes) => {
    const threads = requestedThreads ?? defaultThreadCount();
    // However small the chunk, because a kernel's q4_k differs from the plain encoder's.
    if (!chunk.importance && hasEncoderKernel(chunk)) {
      onKernels ??= await import("./on-kernels.js");
      return onKernels.encodeOnKernels(chunk, read, bytes, threads);
    }
    // Decoding is too quick to gain from the copies that sharing takes.
    if (threads === 1 || chunk.to === "f32") return transcodeInline(chunk, read, bytes);
    onWorkers ??= await import("./on-workers.js");
    return onWorkers.encoderPool.encode(chunk, read, bytes, threads);
  };
}
