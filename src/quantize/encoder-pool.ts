// A thread pool for the scalar encoders. The calling thread encodes too, and never waits for a worker to start.
import { yieldIfDue } from "../base/host/event-loop.js";
import { singleThreadReason } from "../base/host/system.js";
import { setUnrefTimeout } from "../base/host/workers.js";
import { MessageThread } from "../base/message-thread.js";
import { bytesFor } from "../dtypes/layout.js";
import { type ChunkReader, type TranscodeChunk, transcodeInline } from "../formats/tensors/recode.js";
import {
  buffersOf,
  claimAndEncode,
  createClaims,
  type EncodeRequest,
  encodeSlice,
  type SharedChunk,
} from "./shared-chunk.js";

const IDLE_MILLISECONDS = 1000;
const MIN_VALUES_PER_THREAD = 2 ** 14;
const CALLER = 1;
const FIRST_WORKER = 2;

/** Workers start on first use, and end after a second without work. One that dies is not replaced until then. */
export class EncoderPool {
  readonly #script: URL;
  readonly #workers: MessageThread<EncodeRequest>[] = [];
  /** Shared memory is freed only when every thread has garbage-collected it, so buffers are reused. */
  readonly #spares: SharedArrayBuffer[] = [];
  #activeCalls = 0;
  #cancelShutdown: (() => void) | undefined;

  constructor(script: URL = new URL("./encode-worker.js", import.meta.url)) {
    this.#script = script;
  }

  async encode(chunk: TranscodeChunk, read: ChunkReader, bytes: Uint8Array, threads: number): Promise<void> {
    if (singleThreadReason()) return transcodeInline(chunk, read, bytes);
    const memory = this.#takeMemory(bytesFor(chunk.from, chunk.count) + bytes.length);
    const shared = { chunk, memory, claims: createClaims(chunk) };
    const buffers = buffersOf(shared);
    this.#activeCalls++;
    this.#cancelShutdown?.();
    try {
      await read(buffers.stored);
      await this.#distribute(shared, Math.min(threads, Math.ceil(chunk.count / MIN_VALUES_PER_THREAD)) - 1);
      bytes.set(buffers.bytes);
      // The buffer is not reused after a failure, since a worker may still be writing to it.
      this.#spares.push(memory);
    } finally {
      if (--this.#activeCalls === 0) this.#cancelShutdown = setUnrefTimeout(IDLE_MILLISECONDS, () => this.#shutDown());
    }
  }

  async #distribute(shared: SharedChunk, workerCount: number): Promise<void> {
    while (this.#workers.length < workerCount) this.#workers.push(new MessageThread(this.#script));
    const workers = this.#workers.slice(0, workerCount);
    const requests = workers.map((worker, i) => worker.post({ ...shared, thread: FIRST_WORKER + i }));
    for (const slice of shared.claims.keys()) {
      claimAndEncode(shared, slice, CALLER);
      await yieldIfDue();
    }
    for (const [i, worker] of workers.entries()) {
      if (shared.claims.some((thread) => Math.abs(thread) === FIRST_WORKER + i)) await worker.handled(requests[i]);
    }
    for (const [slice, thread] of shared.claims.entries()) if (thread < 0) encodeSlice(shared, slice);
  }

  #takeMemory(byteLength: number): SharedArrayBuffer {
    const spare = this.#spares.pop();
    return spare && spare.byteLength >= byteLength ? spare : new SharedArrayBuffer(byteLength);
  }

  #shutDown(): void {
    for (const worker of this.#workers.splice(0)) worker.end();
    this.#spares.length = 0;
  }
}

export const encoderPool = new EncoderPool();
