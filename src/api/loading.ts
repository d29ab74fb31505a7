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
  const readers = total > CHUNK_BYTES ? Math.min(runtime.executor.backend.threads, MAX_READERS) : 1;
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
  const read = async (batches: readonly Chunk[][]): Promise<void> => {
    for (const batch of batches) if (failures.length === 0) await runtime.whileOpen(() => readBatch(batch));
  };

  const partitions = partition(variables, total, readers, runtime.accelerator ? CHUNK_BYTES : BATCH_BYTES);
  const finished = Promise.all(partitions.map((each) => read(each).catch(cancel))).then(() => {
    if (failures.length > 0) throw failures[0];
  });
  runtime.markLoading(storages, finished);
  return { finished, cancel };
}

/** Each reader's batches. A reader takes consecutive tensors, so that two seldom fault on the same fresh page. */
function partition(
  variables: ReadonlyMap<string, VariableHandle>,
  total: number,
  readers: number,
  maxBatchBytes: number,
): Chunk[][][] {
  const partitions = Array.from({ length: readers }, (): Chunk[][] => []);
  let before = 0;
  let batchBytes = 0;
  for (const [name, { storage }] of variables) {
    const batches = partitions[Math.floor((readers * before) / (total + 1))];
    for (let offset = 0; offset < storage.byteLength; offset += CHUNK_BYTES) {
      const length = Math.min(CHUNK_BYTES, storage.byteLength - offset);
      if (batches.length === 0 || batchBytes + length > maxBatchBytes) {
        batches.push([]);
        batchBytes = 0;
      }
      batches[batches.length - 1].push({ name, storage, offset, length });
      batchBytes += length;
    }
    before += storage.byteLength;
  }
  return partitions;
}
