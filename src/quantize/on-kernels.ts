/** Encoding with generated kernels, on the engine's threads. Importing this loads the engine. */
import { type Engine, nativeEngine, wasmEngine } from "../backends/cpu/engine.js";
import { Job, KernelFault } from "../backends/cpu/threads/job.js";
import type { Block } from "../backends/memory/heap.js";
import { copyApart } from "../base/host/copy.js";
import { bytesOf, encode } from "../dtypes/codec.js";
import { bytesFor } from "../dtypes/layout.js";
import { CHUNK_VALUES } from "../formats/tensors/lazy-tensor.js";
import type { ChunkReader } from "../formats/tensors/recode.js";
import { type Chunk, transcode } from "../formats/tensors/transcode.js";
import { encodeWork } from "../kernels/encode/index.js";
import type { EncodedType, Encoding } from "../kernels/encode/types.js";

function fastestEngine(): Engine {
  const native = nativeEngine();
  return "unavailable" in native ? wasmEngine() : native;
}

/** Native q8_0 and q4_0 are as quick as reading their values into the caller's cache, so sharing only costs. */
function usefulThreads(engine: Engine, { to }: Encoding, threads: number): number {
  return engine.name === "native" && (to === "q8_0" || to === "q4_0") ? 1 : threads;
}

/** A job that encodes `count` values, with room for them and their bytes where kernels can reach. */
class Workspace {
  readonly stored: Uint8Array;
  readonly encoded: Uint8Array;
  readonly job: Job;
  readonly #block: Block;

  constructor(engine: Engine, { from, to }: Encoding, count: number, threads: number) {
    const [storedLength, encodedLength] = [bytesFor(from, count), bytesFor(to, count)];
    const problem = { from, to, count, values: { region: 0, offset: 0 }, out: { region: 0, offset: storedLength } };
    this.#block = engine.allocate(storedLength + encodedLength);
    try {
      this.job = new Job(engine, [{ work: encodeWork(engine.target, problem, threads), barrier: true }], { threads });
    } catch (error) {
      this.#block.free();
      throw error;
    }
    this.job.bind([engine.addressOf(this.#block)]);
    this.stored = this.#block.bytes(0, storedLength);
    this.encoded = this.#block.bytes(storedLength, encodedLength);
  }

  dispose(): void {
    this.job.dispose();
    this.#block.free();
  }
}

export async function encodeOnKernels(
  chunk: Chunk & Encoding,
  read: ChunkReader,
  bytes: Uint8Array,
  threads: number,
  engine: Engine = fastestEngine(),
): Promise<void> {
  const workspace = new Workspace(engine, chunk, chunk.count, usefulThreads(engine, chunk, threads));
  try {
    await read(workspace.stored);
    await workspace.job.run();
    copyApart(workspace.encoded, bytes);
  } catch (error) {
    if (!(error instanceof KernelFault)) throw error;
    // The plain encoder finds the value at fault, and says what is wrong with it.
    transcode(chunk, workspace.stored, bytes);
  } finally {
    workspace.dispose();
  }
}

/** As `encode`, on the calling thread. */
export function encodeOnKernelsSync(
  to: EncodedType,
  values: Float32Array,
  bytes: Uint8Array,
  firstIndex: number,
): void {
  for (let start = 0; start < values.length; start += CHUNK_VALUES) {
    const [part, target] = [values.subarray(start, start + CHUNK_VALUES), bytes.subarray(bytesFor(to, start))];
    const workspace = new Workspace(fastestEngine(), { from: "f32", to }, part.length, 1);
    try {
      copyApart(bytesOf(part), workspace.stored);
      workspace.job.runSync();
      copyApart(workspace.encoded, target);
    } catch (error) {
      if (!(error instanceof KernelFault)) throw error;
      encode(to, part, target, firstIndex + start);
    } finally {
      workspace.dispose();
    }
  }
}
