// Quantises with generated kernels, on the engine's thread pool. Importing this module loads the engine.
import type { Engine } from "../backends/cpu/engine.js";
import { KernelError } from "../backends/cpu/engines/linker.js";
import { nativeEngine } from "../backends/cpu/engines/native.js";
import { wasmEngine } from "../backends/cpu/engines/wasm.js";
import { Job } from "../backends/cpu/threads/job.js";
import type { Block } from "../backends/heap.js";
import { fastCopy } from "../base/host/copy.js";
import { nativeHostIfLoaded } from "../base/host/native.js";
import { bytesOf, encode } from "../dtypes/codec.js";
import { bytesFor, type QuantizedDType } from "../dtypes/layout.js";
import { CHUNK_VALUES } from "../formats/tensors/lazy-tensor.js";
import { type ChunkReader, type TranscodeChunk, transcode } from "../formats/tensors/recode.js";
import { encodeWork } from "../kernels/encode/tensor.js";
import type { Encoding } from "../kernels/encode/types.js";

function fastestEngine(): Engine {
  const native = nativeEngine();
  return "unavailable" in native ? wasmEngine() : native;
}

/** Region 0 of the job is the input, and region 1 the output. */
function encodingJob(engine: Engine, { from, to }: Encoding, count: number, threads: number): Job {
  const problem = { from, to, count, values: { region: 0, offset: 0 }, out: { region: 1, offset: 0 } };
  return new Job(engine, [{ work: encodeWork(engine.target, problem, threads), barrier: true }], { threads });
}

/** A job that encodes `count` values, with input and output buffers in the engine's heap. */
class Workspace {
  readonly stored: Uint8Array;
  readonly encoded: Uint8Array;
  readonly job: Job;
  readonly #block: Block;

  constructor(engine: Engine, { from, to }: Encoding, count: number, threads: number) {
    const [storedLength, encodedLength] = [bytesFor(from, count), bytesFor(to, count)];
    this.#block = engine.allocate(storedLength + encodedLength);
    try {
      this.job = encodingJob(engine, { from, to }, count, threads);
    } catch (error) {
      this.#block.free();
      throw error;
    }
    this.job.bind([engine.addressOf(this.#block), engine.addressOf(this.#block) + storedLength]);
    this.stored = this.#block.bytes(0, storedLength);
    this.encoded = this.#block.bytes(storedLength, encodedLength);
  }

  dispose(): void {
    this.job.dispose();
    this.#block.free();
  }
}

/**
 * Native kernels can address the user's own arrays, which saves copies that take as long as the encoding. This runs
 * synchronously, since the arrays could be transferred during an await. Returns false if the arrays cannot be used, or
 * a value cannot be encoded.
 */
function encodeZeroCopy(
  engine: Engine,
  chunk: Encoding & { readonly count: number },
  stored: Uint8Array,
  bytes: Uint8Array,
  threads: number,
): boolean {
  const host = engine.name === "native" && nativeHostIfLoaded();
  const isWhole = stored.length >= bytesFor(chunk.from, chunk.count) && bytes.length >= bytesFor(chunk.to, chunk.count);
  if (!host || !isWhole || stored.buffer === bytes.buffer) return false;
  const job = encodingJob(engine, chunk, chunk.count, threads);
  try {
    job.bind([stored, bytes].map(({ buffer, byteOffset }) => host.addressOf(buffer) + byteOffset));
    job.runSync();
    return true;
  } catch (error) {
    if (error instanceof KernelError) return false;
    throw error;
  } finally {
    job.dispose();
  }
}

export async function encodeOnKernels(
  chunk: TranscodeChunk & Encoding,
  read: ChunkReader,
  bytes: Uint8Array,
  threads: number,
  engine: Engine = fastestEngine(),
): Promise<void> {
  if (read.borrow && encodeZeroCopy(engine, chunk, read.borrow(), bytes, threads)) return;
  const workspace = new Workspace(engine, chunk, chunk.count, threads);
  try {
    await read(workspace.stored);
    await workspace.job.run();
    fastCopy(workspace.encoded, bytes);
  } catch (error) {
    if (!(error instanceof KernelError)) throw error;
    // The scalar encoder runs to find the first bad value, and throws.
    transcode(chunk, workspace.stored, bytes);
  } finally {
    workspace.dispose();
  }
}

/** As `encode`, on the calling thread. */
export function encodeOnKernelsSync(
  to: QuantizedDType,
  values: Float32Array,
  bytes: Uint8Array,
  firstIndex: number,
): void {
  for (let start = 0; start < values.length; start += CHUNK_VALUES) {
    const [part, target] = [values.subarray(start, start + CHUNK_VALUES), bytes.subarray(bytesFor(to, start))];
    if (encodeZeroCopy(fastestEngine(), { from: "f32", to, count: part.length }, bytesOf(part), target, 1)) continue;
    const workspace = new Workspace(fastestEngine(), { from: "f32", to }, part.length, 1);
    try {
      fastCopy(bytesOf(part), workspace.stored);
      workspace.job.runSync();
      fastCopy(workspace.encoded, target);
    } catch (error) {
      if (!(error instanceof KernelError)) throw error;
      encode(to, part, target, firstIndex + start);
    } finally {
      workspace.dispose();
    }
  }
}
