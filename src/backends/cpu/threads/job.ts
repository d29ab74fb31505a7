// A job is a list of stages compiled into a job table, ready to run many times: on the thread pool if it is large
// enough to gain from that, and otherwise on the calling thread alone. `CpuExecutable` adapts one to the executor.
import { GgmlError, throwIfAborted } from "../../../base/errors.js";
import { yieldIfDue } from "../../../base/host/event-loop.js";
import { defaultThreadCount, singleThreadReason } from "../../../base/host/system.js";
import type { Executable, Regions } from "../../backend.js";
import { type Block, wasmByteLength, wasmMemory } from "../../heap.js";
import type { Engine } from "../engine.js";
import { type Invoke, KernelError, Linker } from "../engines/linker.js";
import { MAX_THREADS } from "./control-block.js";
import { ITEM, runItem } from "./dispatcher.js";
import { JobTable, type Stage, schedule } from "./job-table.js";
import {
  currentScratch,
  type ParallelRun,
  type PoolJob,
  reserveScratch,
  runOnPool,
  tryStartOnPool,
} from "./thread-pool.js";

export interface JobOptions {
  /** The most threads that may take part, including the caller. */
  readonly threads: number;
  /** The first stage of the commit phase, which runs fully or not at all unless one of its own stages fails. */
  readonly commitFrom?: number;
}

type ErrorMapper = (error: KernelError, regions: Regions["host"]) => Error;

/** A job that is bound to heap blocks, and that turns a `KernelError` into an error for the user. */
export class CpuExecutable implements Executable {
  readonly #engine: Engine;
  readonly #job: Job;
  readonly #toUserError: ErrorMapper | undefined;
  readonly #bound: (Block | undefined)[] = [];
  readonly #addresses: number[] = [];
  /** Whether the job has yet to be bound to `#addresses`. */
  #isStale = true;

  constructor(engine: Engine, stages: readonly Stage[], options: JobOptions, toUserError?: ErrorMapper) {
    this.#engine = engine;
    this.#job = new Job(engine, stages, options);
    this.#toUserError = toUserError;
  }

  /** A loop calls this for each iteration, so it costs only what has moved. */
  bind(regions: Regions["host"]): void {
    for (let region = 0; region < regions.length; region++) {
      const block = regions[region];
      if (block === this.#bound[region] && region < this.#bound.length) continue;
      this.#isStale = true;
      this.#addresses[region] = block ? this.#engine.addressOf(block) : 0;
      this.#bound[region] = block;
    }
    if (this.#isStale) this.#job.bind(this.#addresses);
    this.#isStale = false;
  }

  start(): () => boolean {
    return this.#job.start();
  }

  run(signal?: AbortSignal): Promise<void> | undefined {
    try {
      return this.#job.run(signal)?.catch((error) => this.#rethrow(error));
    } catch (error) {
      this.#rethrow(error);
    }
  }

  runSync(): void {
    try {
      this.#job.runSync();
    } catch (error) {
      this.#rethrow(error);
    }
  }

  dispose(): void {
    this.#job.dispose();
  }

  #rethrow(error: unknown): never {
    throw error instanceof KernelError && this.#toUserError ? this.#toUserError(error, this.#bound) : error;
  }
}

let callerLinker: Linker | undefined;

/**
 * A run throws or rejects with a `KernelError` or a `GgmlError` (ABORTED or BACKEND). By then, as after success, no
 * thread is touching the job's memory.
 */
export class Job {
  readonly #table: JobTable;
  readonly #info: PoolJob;
  readonly #linker: Linker;
  readonly #invoke: Invoke;
  #started: ParallelRun | undefined;
  #running = false;
  #disposed = false;

  constructor(engine: Engine, stages: readonly Stage[], options: JobOptions) {
    const allowed = singleThreadReason() ? 1 : Math.min(options.threads, MAX_THREADS);
    const { items, commit, parallelism } = schedule(stages, allowed, defaultThreadCount(), options.commitFrom);
    const threads = parallelism > 1 ? allowed : 1;
    const scratchBytes = stages.reduce((max, { work }) => Math.max(max, work.scratchBytes), 0);
    const { trampoline } = engine;
    reserveScratch(scratchBytes, threads);
    callerLinker ??= new Linker(wasmMemory());
    this.#linker = callerLinker;
    this.#invoke = callerLinker.invoker(trampoline);
    this.#table = new JobTable(engine.kernels, stages, items);
    this.#info = { table: this.#table.start, items: items.length, commit, threads, parallelism, trampoline };
  }

  /** Points the kernels' arguments at these regions. Rebinding a region that has not moved is free. */
  bind(regionAddresses: ArrayLike<number>): void {
    this.#checkIdle();
    this.#table.bind(regionAddresses);
  }

  /** Lets the workers begin, if the pool is free. See `Executable.start`. */
  start(): () => boolean {
    this.#checkReady();
    this.#started = this.#takeParallelRun();
    this.#started?.wakeWorkers();
    return () => this.#started?.isDone() ?? false;
  }

  /** Returns undefined if it finished synchronously. */
  run(signal?: AbortSignal): Promise<void> | undefined {
    this.#checkReady();
    const pending = this.#dispatch(signal);
    if (!pending) return undefined;
    this.#running = true;
    return pending.finally(() => {
      this.#running = false;
      if (this.#disposed) this.#table.free();
    });
  }

  runSync(): void {
    this.#checkReady();
    const parallel = this.#takeParallelRun();
    if (parallel) parallel.finishSync();
    else for (let item = 0; item < this.#info.items; item++) this.#runItem(item);
  }

  /** Idempotent. A run in progress continues, and frees the job when it settles. */
  dispose(): void {
    this.#disposed = true;
    if (!this.#running) this.#table.free();
  }

  /** The run that has been started, or else a new one if the job needs the pool and can have it now. */
  #takeParallelRun(): ParallelRun | undefined {
    const started = this.#started;
    this.#started = undefined;
    return started ?? (this.#info.parallelism > 1 ? tryStartOnPool(this.#info, this.#linker) : undefined);
  }

  #dispatch(signal: AbortSignal | undefined): Promise<void> | undefined {
    if (this.#started) return this.#takeParallelRun()?.finish(signal);
    throwIfAborted(signal);
    return this.#info.parallelism > 1 ? runOnPool(this.#info, this.#linker, signal) : this.#runSerially(0, signal);
  }

  #runSerially(from: number, signal: AbortSignal | undefined): Promise<void> | undefined {
    for (let item = from; item < this.#info.items; item++) {
      if (item <= this.#info.commit) throwIfAborted(signal);
      this.#runItem(item);
      const pause = yieldIfDue();
      if (pause) return pause.then(() => this.#runSerially(item + 1, signal));
    }
    return undefined;
  }

  #runItem(item: number): void {
    this.#linker.refreshView(wasmByteLength());
    runItem(this.#linker.cells, this.#info.table + item * ITEM.cells, this.#invoke, currentScratch().address);
  }

  #checkIdle(): void {
    if (this.#disposed) throw new GgmlError("DISPOSED", "a job was used after it was disposed of");
    if (this.#running) throw new GgmlError("USAGE", "a job was used while it was running: await that run first");
  }

  #checkReady(): void {
    this.#checkIdle();
    if (!this.#table.isBound) throw new GgmlError("USAGE", "a job was run before its regions were bound");
  }
}
