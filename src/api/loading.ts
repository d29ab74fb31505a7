// Fills a device's variables from a tensor source, with several concurrent readers and outside the device's queue.
import { throwIfAborted } from "../base/errors.js";
import { yieldIfDue } from "../base/host/event-loop.js";
import type { TensorSource } from "../dtypes/layout.js";
import type { Runtime, VariableHandle } from "./runtime.js";

/** Small enough for steady progress and prompt cancelling, large enough to read at the disk's speed. */
const CHUNK_BYTES = 16 * 2 ** 20;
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

/**
 * Reads straight into the variables' memory. Each reader takes consecutive tensors, so that two seldom fault on the
 * same fresh page.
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
  const partitions = Array.from({ length: readers }, (): [string, VariableHandle["storage"]][] => []);
  let before = 0;
  for (const [name, { storage }] of variables) {
    partitions[Math.floor((readers * before) / (total + 1))].push([name, storage]);
    before += storage.byteLength;
  }

  let loaded = 0;
  const failures: unknown[] = [];
  const read = async (partition: readonly [string, VariableHandle["storage"]][]): Promise<void> => {
    for (const [name, storage] of partition) {
      for (let offset = 0; offset < storage.byteLength; offset += CHUNK_BYTES) {
        const length = Math.min(CHUNK_BYTES, storage.byteLength - offset);
        await runtime.whileOpen(() => storage.fill(offset, length, (target) => source.readBytes(name, target, offset)));
        if (failures.length > 0) return;
        loaded += length;
        onProgress?.({ loaded, total });
        await yieldIfDue();
        runtime.checkOpen();
        throwIfAborted(signal);
      }
    }
  };
  const cancel = (reason: unknown): void => void failures.push(reason);
  const finished = Promise.all(partitions.map((partition) => read(partition).catch(cancel))).then(() => {
    if (failures.length > 0) throw failures[0];
  });
  runtime.markLoading(storages, finished);
  return { finished, cancel };
}
