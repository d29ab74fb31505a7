/** Encoding with the plain encoders on several threads. The caller encodes too, and never waits for a worker to start. */

import { yieldIfDue } from "../base/host/event-loop.js";
import { singleThreadReason } from "../base/host/system.js";
import { MessageThread, setUnrefTimeout } from "../base/host/workers.js";
import { bytesFor } from "../dtypes/layout.js";
import type { TranscodeChunk } from "../formats/tensors/recode.js";
import { type ChunkReader, transcodeInline } from "../formats/tensors/recode.js";
import { createClaims, encodePiece, partsOf, type Request, type SharedChunk, tryPiece } from "./shared-chunk.js";

const IDLE_MILLISECONDS = 1000;
/** Fewer values than this are not worth another thread. */
const VALUES_PER_THREAD = 2 ** 14;
const CALLER = 1;
const FIRST_WORKER = 2;

/** Workers start when they are first needed, and end after a second without work. One that dies is missed until then. */
export class EncoderPool {
  readonly #script: URL;
  readonly #workers: MessageThread<Request>[] = [];
  /** Shared memory is freed only when every thread has collected it, so it is used again. */
  readonly #spares: SharedArrayBuffer[] = [];
  #users = 0;
  #keepWorkers: (() => void) | undefined;

  constructor(script: URL = new URL("./encode-worker.js", import.meta.url)) {
    this.#script = script;
  }

  async encode(chunk: TranscodeChunk, read: ChunkReader, bytes: Uint8Array, threads: number): Promise<void> {
    if (singleThreadReason()) return transcodeInline(chunk, read, bytes);
    const memory = this.#takeMemory(bytesFor(chunk.from, chunk.count) + bytes.length);
    const shared = { chunk, memory, claims: createClaims(chunk) };
    const parts = partsOf(shared);
    this.#users++;
    this.#keepWorkers?.();
    try {
      await read(parts.stored);
      await this.#share(shared, Math.min(threads, Math.ceil(chunk.count / VALUES_PER_THREAD)) - 1);
      bytes.set(parts.bytes);
      // Not after a failure, when a worker may still be writing to it.
      this.#spares.push(memory);
    } finally {
      if (--this.#users === 0) this.#keepWorkers = setUnrefTimeout(IDLE_MILLISECONDS, () => this.#rest());
    }
  }

  async #share(shared: SharedChunk, workerCount: number): Promise<void> {
    while (this.#workers.length < workerCount) this.#workers.push(new MessageThread(this.#script));
    const workers = this.#workers.slice(0, workerCount);
    const requests = workers.map((worker, i) => worker.post({ ...shared, thread: FIRST_WORKER + i }));
    for (const piece of shared.claims.keys()) {
      tryPiece(shared, piece, CALLER);
      await yieldIfDue();
    }
    for (const [i, worker] of workers.entries()) {
      if (shared.claims.some((thread) => Math.abs(thread) === FIRST_WORKER + i)) await worker.handled(requests[i]);
    }
    for (const [piece, thread] of shared.claims.entries()) if (thread < 0) encodePiece(shared, piece);
  }

  #takeMemory(byteLength: number): SharedArrayBuffer {
    const spare = this.#spares.pop();
    return spare && spare.byteLength >= byteLength ? spare : new SharedArrayBuffer(byteLength);
  }

  #rest(): void {
    for (const worker of this.#workers.splice(0)) worker.end();
    this.#spares.length = 0;
  }
}

export const encoderPool = new EncoderPool();
