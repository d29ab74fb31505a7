import { defaultThreadCount } from "../base/host/cores.js";
import { type Transcoder, transcodeInline } from "../formats/tensors/recode.js";
import { hasEncoderKernel } from "../kernels/encode/types.js";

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
