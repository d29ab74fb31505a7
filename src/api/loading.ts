// Fills a device's variables from a tensor source, with several concurrent readers and outside the device's queue.
import { throwIfAborted } from "../base/errors.js";
import { yieldIfDue } from "../base/host/event-loop.js";
import type { TensorSource } from "../dtypes/layout.js";
import type { Runtime, VariableHandle } from "./runtime.js";

/** Small enough for steady progress and prompt cancelling, large enough to read at the disk's speed. */
const CHUNK_BYTES = 16 * 2 ** 20;
/** Keeps a reader busy for as long as the calling thread may be. A GPU's batch is one chunk, since it is staged. */
const BATCH_BYTES = 4 * CHUNK_BYTES;
/** The size of libuv's thread pool, which does Node's file reads. */
const MAX_READERS = 4;

interface ReadOptions {
  readonly signal?: AbortSignal;
  readonly onProgress?: (progress: { loaded: number; total: number }) => void;
}

/** Reads that go on in the background. Queued work that uses their variables waits for them. */
export interface Reads {
  /** Settles once no read is in flight, even after a failure, since until then no memory may be freed. */
  readonly finished: Promise<void>;
  /** Gives `finished`, and says that the calling thread will only wait, so that a reader may have its core. */
  wait(): Promise<void>;
  /** Starts no more reads, and rejects `finished` with the reason if any were left. */
  cancel(reason: unknown): void;
}

/** A byte range of one variable. */
interface Chunk {
  readonly name: string;
  readonly storage: VariableHandle["storage"];
  readonly offset: number;
  readonly length: number;
}

/**
 * Reads straight into the variables' memory. A reader starts a whole batch of reads at once where the source gathers
 * them, so that it seldom needs the calling thread, which has other work meanwhile.
 */
export function readWeights(
  runtime: Runtime,
  source: TensorSource,
  variables: ReadonlyMap<string, VariableHandle>,
  { signal, onProgress }: ReadOptions,
): Reads {
  const storages = [...variables.values()].map(({ storage }) => storage);
  const total = storages.reduce((sum, storage) => sum + storage.byteLength, 0);
  const { threads } = runtime.executor.backend;
  const readers = Math.min(threads, MAX_READERS);
  const batchBytes = runtime.accelerator ? CHUNK_BYTES : Math.max(CHUNK_BYTES, Math.min(BATCH_BYTES, total / readers));
  const batches = splitIntoBatches(variables, batchBytes).reverse();
  let loaded = 0;
  const failures: unknown[] = [];

  const fill = async ({ name, storage, offset, length }: Chunk): Promise<void> =>
    storage.fill(offset, length, (target) => source.readBytes(name, target, offset));
  const cancel = (reason: unknown): void => void failures.push(reason);
  const readBatch = async (batch: readonly Chunk[]): Promise<void> => {
    const started = batch.map((chunk) => (source.gathersReads?.(chunk.name) ? fill(chunk).catch(cancel) : undefined));
    try {
      for (let i = 0; i < batch.length; i++) {
        await (started[i] ?? fill(batch[i]));
        runtime.checkOpen();
        if (failures.length > 0) return;
        loaded += batch[i].length;
        onProgress?.({ loaded, total });
        if (!started[i]) await yieldIfDue();
        runtime.checkOpen();
        throwIfAborted(signal);
      }
    } finally {
      await Promise.all(started);
    }
  };
  const read = async (): Promise<void> => {
    while (batches.length > 0 && failures.length === 0) {
      await runtime.whileOpen(() => readBatch(batches.pop() as Chunk[])).catch(cancel);
    }
  };

  // With a reader on every core, the calling thread would be preempted, and hold its event loop for several times as long.
  const early = Math.max(1, Math.min(readers, threads - 1));
  const earlyReaders = Promise.all(Array.from({ length: early }, read));
  let lateReader: Promise<void> | undefined;
  const finished = earlyReaders.then(async () => {
    await lateReader;
    if (failures.length > 0) throw failures[0];
  });
  const wait = (): Promise<void> => {
    if (early < readers) lateReader ??= read();
    return finished;
  };
  runtime.markLoading(storages, finished);
  return { finished, wait, cancel };
}

/** A batch has consecutive tensors, so that two readers seldom fault on the same fresh page. */
function splitIntoBatches(variables: ReadonlyMap<string, VariableHandle>, maxBytes: number): Chunk[][] {
  const batches: Chunk[][] = [];
  let batchBytes = 0;
  for (const [name, { storage }] of variables) {
    for (let offset = 0; offset < storage.byteLength; offset += CHUNK_BYTES) {
      const length = Math.min(CHUNK_BYTES, storage.byteLength - offset);
      if (batches.length === 0 || batchBytes + length > maxBytes) {
        batches.push([]);
        batchBytes = 0;
      }
      batches[batches.length - 1].push({ name, storage, offset, length });
      batchBytes += length;
    }
  }
  return batches;
}
