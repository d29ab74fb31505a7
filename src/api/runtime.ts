// The state behind a Device: its executor, its variables' memory, and the FIFO queue that orders its runs, reads and
// writes. Weights are loaded outside that queue (loading.ts), and only work that uses them waits for that.
import type { Accelerator } from "../backends/backend.js";
import { Executor } from "../backends/executor.js";
import type { BackendSelection } from "../backends/select.js";
import { type Binding, RemoteStorage, Storage } from "../backends/storage.js";
import { abortError, GgmlError, throwIfAborted } from "../base/errors.js";
import { yieldIfDue } from "../base/host/event-loop.js";
import { setUnrefTimeout } from "../base/host/workers.js";
import type { DType } from "../dtypes/layout.js";
import type { Node } from "../graph/node.js";
import { stateOp } from "../ops/leaves.js";
import type { Optimizations } from "../plan/plan.js";
import { Tensor } from "./tensor.js";

export interface DebugSettings extends Optimizations {
  readonly nanCheck: boolean;
}

const IDLE_POLL_MILLISECONDS = 20;

export class Runtime {
  readonly executor: Executor;
  readonly accelerator: Accelerator | undefined;
  readonly checksNan: boolean;
  readonly #storages = new Set<Storage | RemoteStorage>();
  readonly #holds = new Set<Promise<void>>();
  /** The load that is filling each storage. One that has failed stays, to fail the work that uses the storage. */
  readonly #loads = new Map<Binding, Promise<void>>();
  readonly #queue = new SerialQueue();
  #idleWork: AbortController | undefined;
  #disposal: Promise<void> | undefined;

  constructor({ backend, accelerator }: BackendSelection, options: DebugSettings) {
    this.accelerator = accelerator;
    this.checksNan = options.nanCheck;
    this.executor = new Executor(backend, options, accelerator && { accelerator, partialOffload: true });
  }

  /** Whether work that is queued now is sure to start at once. */
  get isIdle(): boolean {
    return this.#queue.isIdle && this.#loads.size === 0;
  }

  /** Whether a plan here may run at several sizes of a dynamic axis. */
  get canResize(): boolean {
    return this.executor.backend.isResizable !== undefined && !this.accelerator && !this.checksNan;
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

  /** Does the work once everything queued before it has settled, and the storages that it `uses` have been loaded. */
  enqueue<T>(work: () => T | Promise<T>, signal?: AbortSignal, uses: readonly Binding[] = []): Promise<T> {
    this.checkOpen();
    if (signal !== this.#idleWork?.signal) this.#idleWork?.abort();
    const loads = this.#loads.size === 0 ? [] : [...new Set(uses.flatMap((each) => this.#loads.get(each) ?? []))];
    return this.#queue.add(loads.length === 0 ? work : () => Promise.all(loads).then(work), signal);
  }

  /**
   * Does optional work when the device is found with none. Other work aborts its signal, and it is then started again
   * later. Waiting keeps no process alive.
   */
  whenIdle(work: (signal: AbortSignal) => Promise<void>): void {
    setUnrefTimeout(IDLE_POLL_MILLISECONDS, async () => {
      if (this.isDisposed) return;
      if (!this.isIdle || this.#idleWork) return this.whenIdle(work);
      this.#idleWork = new AbortController();
      const { signal } = this.#idleWork;
      await work(signal).catch(ignore);
      this.#idleWork = undefined;
      if (signal.aborted) this.whenIdle(work);
    });
  }

  /** Marks storages as being filled until `load` resolves. */
  markLoading(storages: readonly (Storage | RemoteStorage)[], load: Promise<void>): void {
    for (const storage of storages) this.#loads.set(storage, load);
    load.then(() => {
      for (const storage of storages) this.#loads.delete(storage);
    }, ignore);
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

  /** Frees the storage after the work that is already queued, and after any load that is filling it. */
  release(storage: Storage | RemoteStorage): Promise<void> {
    const free = (): void => {
      this.#loads.delete(storage);
      this.#storages.delete(storage);
      storage.free();
    };
    return this.#disposal ?? this.enqueue(() => this.#loads.get(storage)?.then(free, free) ?? free());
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
