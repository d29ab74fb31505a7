// The state behind a Device: its executor, its variables' memory, and the FIFO queue that orders its runs, reads and
// writes. Weights are loaded outside that queue, by several concurrent readers.
import type { Accelerator } from "../backends/backend.js";
import { Executor } from "../backends/executor.js";
import type { BackendSelection } from "../backends/select.js";
import { RemoteStorage, Storage } from "../backends/storage.js";
import { abortError, GgmlError, throwIfAborted } from "../base/errors.js";
import { yieldIfDue } from "../base/host/event-loop.js";
import type { DType, TensorSource } from "../dtypes/layout.js";
import type { Node } from "../graph/node.js";
import { stateOp } from "../ops/leaves.js";
import type { Optimizations } from "../plan/plan.js";
import { Tensor } from "./tensor.js";

export interface DebugSettings extends Optimizations {
  readonly nanCheck: boolean;
}

export class Runtime {
  readonly executor: Executor;
  readonly accelerator: Accelerator | undefined;
  readonly checksNan: boolean;
  readonly #storages = new Set<Storage | RemoteStorage>();
  readonly #holds = new Set<Promise<void>>();
  readonly #queue = new SerialQueue();
  #disposal: Promise<void> | undefined;

  constructor({ backend, accelerator }: BackendSelection, options: DebugSettings) {
    this.accelerator = accelerator;
    this.checksNan = options.nanCheck;
    this.executor = new Executor(backend, options, accelerator && { accelerator, partialOffload: true });
  }

  get isIdle(): boolean {
    return this.#queue.isIdle;
  }

  get isDisposed(): boolean {
    return this.#disposal !== undefined;
  }

  get storageBytes(): number {
    return [...this.#storages].reduce((total, storage) => total + storage.block.byteLength, 0);
  }

  checkOpen(): void {
    if (this.isDisposed) throw new GgmlError("DISPOSED", "the device has been disposed of");
  }

  /** Does the work once everything queued before it has settled. */
  enqueue<T>(work: () => T | Promise<T>, signal?: AbortSignal): Promise<T> {
    this.checkOpen();
    return this.#queue.add(work, signal);
  }

  /** Does work outside the queue, and delays the device's disposal until that work ends. */
  async whileOpen(work: () => Promise<void>): Promise<void> {
    this.checkOpen();
    const pending = Promise.resolve(work());
    this.#holds.add(pending);
    try {
      await pending;
    } finally {
      this.#holds.delete(pending);
    }
    this.checkOpen();
  }

  allocate(dtype: DType, shape: readonly number[], frozen: boolean, onHost: boolean): Storage | RemoteStorage {
    this.checkOpen();
    const storage =
      this.accelerator && !onHost
        ? new RemoteStorage(this.accelerator, dtype, shape)
        : new Storage(this.executor.backend, dtype, shape, frozen);
    this.#storages.add(storage);
    return storage;
  }

  /** Frees the storage after the work that is already queued. */
  release(storage: Storage | RemoteStorage): Promise<void> {
    return (
      this.#disposal ??
      this.enqueue(() => {
        this.#storages.delete(storage);
        storage.free();
      })
    );
  }

  dispose(): Promise<void> {
    this.#disposal ??= this.enqueue(async () => {
      await Promise.allSettled(this.#holds);
      this.executor.dispose();
      for (const storage of this.#storages) storage.free();
      this.#storages.clear();
      this.accelerator?.dispose();
    });
    return this.#disposal;
  }
}

/** A Variable as tracing and loading see it. The class itself is in device.ts, which depends on them. */
export interface VariableHandle extends Tensor {
  readonly device: { readonly runtime: Runtime };
  readonly frozen: boolean;
  /** The variable's value when a run starts. */
  readonly leaf: Node;
  readonly storage: Storage | RemoteStorage;
}

export function isVariable(value: unknown): value is VariableHandle {
  return value instanceof Tensor && "leaf" in value;
}

/** The variable that a leaf reads, if it reads one. */
export function variableOf(leaf: Node): VariableHandle | undefined {
  return leaf.is(stateOp) ? (leaf.attrs.owner as { variable: VariableHandle }).variable : undefined;
}

interface QueueWaiter {
  readonly signal: AbortSignal;
  readonly reject: (error: Error) => void;
}

function ignore(): void {}

/** Runs tasks one at a time, in the order in which they were added. */
class SerialQueue {
  readonly #waiters = new Set<QueueWaiter>();
  #length = 0;
  #last: Promise<void> = Promise.resolve();

  /** Whether work that is added now starts before `add` returns. */
  get isIdle(): boolean {
    return this.#length === 0;
  }

  /** An abort rejects a waiting task at once. A task that has started must watch the signal itself. */
  add<T>(work: () => T | Promise<T>, signal?: AbortSignal): Promise<T> {
    throwIfAborted(signal);
    return new Promise((resolve, reject) => {
      const waiter = this.isIdle || signal === undefined ? undefined : this.#watch({ signal, reject });
      const earlier = this.#last;
      let settle = ignore;
      // Set before the task starts, since a custom op in it may add another.
      this.#last = new Promise((settled) => {
        settle = settled;
      });
      const perform = async (): Promise<T> => {
        try {
          if (waiter) this.#unwatch(waiter);
          return await work();
        } finally {
          const pause = yieldIfDue();
          if (pause) await pause;
          this.#length--;
          settle();
        }
      };
      const result = this.#length++ === 0 ? perform() : earlier.then(perform);
      result.then(resolve, reject);
    });
  }

  /** One listener serves all waiters, since Node warns about a signal that has many. */
  readonly #rejectAborted = (): void => {
    for (const { signal, reject } of this.#waiters) if (signal.aborted) reject(abortError(signal));
  };

  #watch(waiter: QueueWaiter): QueueWaiter {
    this.#waiters.add(waiter);
    waiter.signal.addEventListener("abort", this.#rejectAborted);
    return waiter;
  }

  /** Throws if the waiter's signal has been aborted. */
  #unwatch(waiter: QueueWaiter): void {
    const { signal } = waiter;
    this.#waiters.delete(waiter);
    throwIfAborted(signal);
    for (const other of this.#waiters) if (other.signal === signal) return;
    signal.removeEventListener("abort", this.#rejectAborted);
  }
}

/** Small enough for steady progress and prompt cancelling, large enough to read at the disk's speed. */
const CHUNK_BYTES = 16 * 2 ** 20;
/** The size of libuv's thread pool, which does Node's file reads. */
const MAX_READERS = 4;

/**
 * Reads straight into the variables' memory. Each reader takes consecutive tensors, so that two seldom fault on the
 * same fresh page.
 */
export async function readWeights(
  runtime: Runtime,
  source: TensorSource,
  variables: ReadonlyMap<string, VariableHandle>,
  { signal, onProgress }: { signal?: AbortSignal; onProgress?: (progress: { loaded: number; total: number }) => void },
): Promise<void> {
  const total = [...variables.values()].reduce((sum, variable) => sum + variable.storage.byteLength, 0);
  const readers = total > CHUNK_BYTES ? Math.min(runtime.executor.backend.threads, MAX_READERS) : 1;
  const partitions = Array.from({ length: readers }, (): [string, VariableHandle][] => []);
  let before = 0;
  for (const [name, variable] of variables) {
    partitions[Math.floor((readers * before) / (total + 1))].push([name, variable]);
    before += variable.storage.byteLength;
  }

  let loaded = 0;
  const failures: unknown[] = [];
  const read = async (partition: readonly [string, VariableHandle][]): Promise<void> => {
    for (const [name, { storage }] of partition) {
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
  // Even after a failure, no memory may be freed until every read has ended.
  await Promise.all(partitions.map((partition) => read(partition).catch((error) => failures.push(error))));
  if (failures.length > 0) throw failures[0];
}
