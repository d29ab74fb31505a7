import { GgmlError, throwIfAborted } from "../../../base/errors.js";
import { canBlock, yieldIfDue } from "../../../base/host/event-loop.js";
import { defaultThreadCount, singleThreadReason } from "../../../base/host/system.js";
import type { Executable } from "../../backend.js";
import type { Block } from "../../heap.js";
import { wasmByteLength, wasmMemory } from "../../heap.js";
import type { Engine } from "../engine.js";
import { type Invoke, KernelError, Linker } from "../engines/linker.js";
import { MAX_THREADS } from "./control-block.js";
import { makeCalls, TICKET } from "./dispatcher.js";
import { type Stage, schedule, Table } from "./job-table.js";
import { boardLock, currentScratch, type Plan, reserveScratch, SharedRun } from "./thread-pool.js";

export interface JobOptions {
  /** The most that may take part, counting the caller. */
  readonly threads: number;
  /** From this stage on, the job runs whole or not at all, unless one of those stages itself fails. */
  readonly commitFrom?: number;
}

let callerLinker: Linker | undefined;

/**
 * Stages of kernel calls, ready to run many times. A run throws, at once or through its promise, a `KernelFault` or a
 * `GgmlError` (ABORTED or BACKEND). By then, as after success, no thread is touching the job's memory.
 */
export class Job {
  readonly #table: Table;
  readonly #plan: Plan;
  readonly #linker: Linker;
  readonly #invoke: Invoke;
  #running = false;
  #disposed = false;

  constructor(engine: Engine, stages: readonly Stage[], options: JobOptions) {
    const allowed = singleThreadReason() ? 1 : Math.min(options.threads, MAX_THREADS);
    const { tickets, commit, crew } = schedule(stages, allowed, defaultThreadCount(), options.commitFrom);
    const threads = crew > 1 ? allowed : 1;
    const scratchBytes = stages.reduce((most, { work }) => Math.max(most, work.scratchBytes), 0);
    const { trampoline } = engine;
    reserveScratch(scratchBytes, threads);
    callerLinker ??= new Linker(wasmMemory());
    this.#linker = callerLinker;
    this.#invoke = callerLinker.invoker(trampoline);
    this.#table = new Table(engine.kernels, tickets);
    this.#plan = { table: this.#table.origin, tickets: tickets.length, commit, threads, crew, trampoline };
  }

  /** Points the arguments at these regions. Only those that have moved cost anything. */
  bind(regionAddresses: ArrayLike<number>): void {
    this.#checkIdle();
    this.#table.bind(regionAddresses);
  }

  /** Gives undefined if it has finished already. */
  run(signal?: AbortSignal): Promise<void> | undefined {
    this.#checkReady();
    throwIfAborted(signal);
    const pending = this.#plan.crew > 1 ? this.#runShared(signal) : this.#runAlone(0, signal);
    if (!pending) return undefined;
    this.#running = true;
    return pending.finally(() => {
      this.#running = false;
      if (this.#disposed) this.#table.free();
    });
  }

  runSync(): void {
    this.#checkReady();
    // If another job has the workers, it cannot finish while this thread is blocked.
    const hasWorkers = this.#plan.crew > 1 && canBlock() && boardLock.tryAcquire();
    if (hasWorkers) new SharedRun(this.#plan, this.#linker).finishSync();
    else for (let ticket = 0; ticket < this.#plan.tickets; ticket++) this.#runTicket(ticket);
  }

  /** Idempotent. A run in progress goes on, and frees the job when it settles. */
  dispose(): void {
    this.#disposed = true;
    if (!this.#running) this.#table.free();
  }

  #runShared(signal: AbortSignal | undefined): Promise<void> | undefined {
    if (boardLock.tryAcquire()) return new SharedRun(this.#plan, this.#linker).finish(signal);
    return boardLock.queue(signal).then(() => new SharedRun(this.#plan, this.#linker).finish(signal));
  }

  #runAlone(from: number, signal: AbortSignal | undefined): Promise<void> | undefined {
    for (let ticket = from; ticket < this.#plan.tickets; ticket++) {
      if (ticket <= this.#plan.commit) throwIfAborted(signal);
      this.#runTicket(ticket);
      const pause = yieldIfDue();
      if (pause) return pause.then(() => this.#runAlone(ticket + 1, signal));
    }
    return undefined;
  }

  #runTicket(ticket: number): void {
    this.#linker.cover(wasmByteLength());
    makeCalls(this.#linker.cells, this.#plan.table + ticket * TICKET.cells, this.#invoke, currentScratch().address);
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

/** A job that is bound to blocks, and whose kernels' faults become errors that a user can read. */
export class CpuExecutable implements Executable {
  readonly #engine: Engine;
  readonly #job: Job;
  readonly #explain: ((fault: KernelError) => Error) | undefined;
  readonly #bound: (Block | undefined)[] = [];
  readonly #addresses: number[] = [];

  constructor(engine: Engine, stages: readonly Stage[], options: JobOptions, explain?: (fault: KernelError) => Error) {
    this.#engine = engine;
    this.#job = new Job(engine, stages, options);
    this.#explain = explain;
  }

  bind(regions: readonly (Block | undefined)[]): void {
    if (this.#bound.length > 0 && regions.every((block, region) => block === this.#bound[region])) return;
    for (const [region, block] of regions.entries())
      this.#addresses[region] = block ? this.#engine.addressOf(block) : 0;
    this.#job.bind(this.#addresses);
    Object.assign(this.#bound, regions);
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
    throw error instanceof KernelError && this.#explain ? this.#explain(error) : error;
  }
}
