import type { Accelerator } from "../backends/backend.js";
import { Executor } from "../backends/executor.js";
import type { BackendSelection } from "../backends/select.js";
import { RemoteStorage, Storage } from "../backends/storage.js";
import { abortError, GgmlError, throwIfAborted } from "../base/errors.js";
import { yieldIfDue } from "../base/host/event-loop.js";
import type { DType } from "../dtypes/layout.js";
import type { Optimizations } from "../plan/plan.js";

export interface DebugSettings extends Optimizations {
  readonly nanCheck: boolean;
}

/** What a device's variables and programs share: its executor, its memory, and the queue that orders their work. */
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

  /** Whether work that is queued now starts before `enqueue` returns. */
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

  /** Does the work once all that was queued before it has settled. */
  enqueue<T>(work: () => T | Promise<T>, signal?: AbortSignal): Promise<T> {
    this.checkOpen();
    return this.#queue.add(work, signal);
  }

  /** Does work outside the queue, and keeps the device's memory from being freed under it. */
  async holding(work: () => Promise<void>): Promise<void> {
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

interface Waiter {
  readonly signal: AbortSignal;
  readonly reject: (error: Error) => void;
}

function ignore(): void {}

/** Does work in the order of the calls, each piece once those before it have settled. */
export class SerialQueue {
  readonly #waiters = new Set<Waiter>();
  #length = 0;
  #last: Promise<void> = Promise.resolve();

  /** Whether work that is added now starts before `add` returns. */
  get isIdle(): boolean {
    return this.#length === 0;
  }

  /** An abort rejects work that is still waiting at once. Work that has started must watch the signal itself. */
  add<T>(work: () => T | Promise<T>, signal?: AbortSignal): Promise<T> {
    throwIfAborted(signal);
    return new Promise((resolve, reject) => {
      const waiter = this.isIdle || signal === undefined ? undefined : this.#watch({ signal, reject });
      const earlier = this.#last;
      let settle = ignore;
      // Set before the work starts, since a custom op in it may add more.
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

  #watch(waiter: Waiter): Waiter {
    this.#waiters.add(waiter);
    waiter.signal.addEventListener("abort", this.#rejectAborted);
    return waiter;
  }

  /** Throws if it has been aborted. */
  #unwatch(waiter: Waiter): void {
    const { signal } = waiter;
    this.#waiters.delete(waiter);
    throwIfAborted(signal);
    for (const other of this.#waiters) if (other.signal === signal) return;
    signal.removeEventListener("abort", this.#rejectAborted);
  }
}
