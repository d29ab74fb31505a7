// `convertTensors`: a lazy view of a tensor source in other dtypes, and the choice of encoder for each chunk.
import { checkCallback, checkInteger, checkOptions, refuseArgument } from "../base/checks.js";
import { GgmlError } from "../base/errors.js";
import { defaultThreadCount } from "../base/host/system.js";
import { type DType, isQuantized, type TensorInfo, type TensorSource } from "../dtypes/layout.js";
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
   * Called for each tensor that becomes quantised. Returns the weight of each column's error: one finite number of zero
   * or more for each index of the last axis. With undefined, all columns count equally.
   */
  readonly importance?: (info: TensorInfo) => Float32Array | undefined;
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
  if (typeof typeFor !== "function") refuseArgument("typeFor", "a function that gives each tensor's dtype", typeFor);
  options = checkOptions(options, ["threads", "importance"]);
  if (options.threads !== undefined) checkInteger("threads", options.threads, 1);
  checkCallback("importance", options.importance);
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

/** Returns a copy, so that the caller cannot change the weights between two reads. */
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

// Cached, since under a loader such as tsx each `import()` takes longer than encoding a chunk.
let kernelModule: typeof import("./kernel-encoder.js") | undefined;
let poolModule: typeof import("./encoder-pool.js") | undefined;

/** Picks the fastest encoder for each chunk, and loads it lazily, so that reading files starts quickly. */
function fastestTranscoder(requestedThreads: number | undefined): Transcoder {
  return async (chunk, read, bytes) => {
    const threads = requestedThreads ?? defaultThreadCount();
    // Even a tiny chunk goes to the kernel, whose q4_k bytes differ from the scalar encoder's.
    if (!chunk.importance && hasEncoderKernel(chunk)) {
      kernelModule ??= await import("./kernel-encoder.js");
      return kernelModule.encodeOnKernels(chunk, read, bytes, threads);
    }
    // Decoding is too fast to repay the copies into shared memory.
    if (threads === 1 || chunk.to === "f32") return transcodeInline(chunk, read, bytes);
    poolModule ??= await import("./encoder-pool.js");
    return poolModule.encoderPool.encode(chunk, read, bytes, threads);
  };
}
