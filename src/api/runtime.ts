import type { Accelerator } from "../backends/backend.js";
import { Executor } from "../backends/executor.js";
import type { BackendSelection } from "../backends/select.js";
import { RemoteStorage, Storage } from "../backends/storage.js";
import { GgmlError } from "../base/errors.js";
import type { DType } from "../dtypes/layout.js";
import type { Optimizations } from "../plan/plan.js";
import { Queue } from "./queue.js";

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
  readonly #queue = new Queue();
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
