// Turns a job's stages into a table in the heap, which every thread can read.
//
// `schedule` flattens the stages' tasks into one sequence of work items. A barrier becomes the number of items that
// must be done before a later one may start. `JobTable` then writes the items' headers, followed by their calls and
// arguments, in the layout that dispatcher.ts reads. Pointer arguments are relocated when the job is bound.
import { GgmlError } from "../../../base/errors.js";
import {
  type Argument,
  type Call,
  type Kernel,
  type Pointer,
  resolvePointer,
  type Work,
} from "../../../kernels/task.js";
import { allocate, type Block, wasmAddressOf } from "../../heap.js";
import type { KernelCache } from "../engine.js";
import { CELL } from "../engines/linker.js";
import { CALL, ITEM } from "./dispatcher.js";

/** The work of one step. */
export interface Stage {
  readonly work: Work;
  /** Whether it waits for all earlier stages. Otherwise it may overlap the stages since the last barrier. */
  readonly barrier: boolean;
}

interface StagedTask {
  readonly stage: number;
  readonly calls: readonly Call[];
  readonly bases: readonly Pointer[] | undefined;
}

/** What a thread claims: one task, or several small consecutive ones. */
interface WorkItem {
  /** How many items must be done before this one starts. */
  readonly waitFor: number;
  readonly tasks: StagedTask[];
  cost: number;
  /** On the first item after a barrier: how many threads to wake for the items up to the next. Otherwise 0. */
  parallelism: number;
}

interface Schedule {
  readonly items: readonly WorkItem[];
  /** The job can be aborted until this item is claimed. Equals the item count if there is no commit phase. */
  readonly commit: number;
  /** The most threads that any item asks for; 1 if the caller should run the job alone. */
  readonly parallelism: number;
}

// Costs are in nanoseconds.
const MAX_MERGED_COST = 10_000;
/** A parallel run must save at least the cost of publishing the job and waking a worker. */
const MIN_PARALLEL_SAVING = 10_000;
/** Oversubscribing the cores gains nothing, so each further thread needs this much work to hide its overhead. */
const COST_PER_OVERSUBSCRIBED_THREAD = 200_000;

/** Running the items in order on one thread is always correct. */
export function schedule(stages: readonly Stage[], threads: number, cores: number, commitFrom = -1): Schedule {
  const { items, commit } = workItemsOf(stages, commitFrom);
  let maxParallelism = 1;
  let saving = 0;
  for (let start = 0, end = 0; start < items.length; start = end) {
    let total = 0;
    let longest = 0;
    for (; items[end]?.waitFor === items[start].waitFor; end++) {
      total += items[end].cost;
      longest = Math.max(longest, items[end].cost);
    }
    const affordable = Math.max(cores, Math.floor(total / COST_PER_OVERSUBSCRIBED_THREAD));
    const parallelism = Math.min(threads, end - start, affordable);
    if (parallelism > 1) items[start].parallelism = parallelism;
    maxParallelism = Math.max(maxParallelism, parallelism);
    saving += total - Math.max(longest, total / parallelism);
  }
  return { items, commit, parallelism: saving >= MIN_PARALLEL_SAVING ? maxParallelism : 1 };
}

function workItemsOf(stages: readonly Stage[], commitFrom: number): Pick<Schedule, "items" | "commit"> {
  const items: WorkItem[] = [];
  let commit: number | undefined;
  let waitFor = 0;
  let barrier = false;
  /** The last item, if a further stage may be merged into it. */
  let open: WorkItem | undefined;

  for (let stage = 0; stage < stages.length; stage++) {
    const { tasks, bases } = stages[stage].work;
    if (stage === commitFrom) {
      commit = items.length;
      open = undefined;
    }
    barrier ||= stages[stage].barrier || stage === commitFrom;
    if (tasks.length === 0) continue;

    const { calls, cost } = tasks[0];
    const isSingle = tasks.length === 1;
    // The order within an item can replace a barrier only if no other item can overlap it.
    const isOrdered = !barrier || open?.waitFor === items.length - 1;
    if (barrier) waitFor = items.length;
    barrier = false;
    if (open && isSingle && isOrdered && open.cost + cost <= MAX_MERGED_COST) {
      open.tasks.push({ stage, calls, bases });
      open.cost += cost;
      continue;
    }
    for (const task of tasks) {
      items.push({ waitFor, tasks: [{ stage, calls: task.calls, bases }], cost: task.cost, parallelism: 0 });
    }
    open = isSingle ? items.at(-1) : undefined;
  }
  return { items, commit: commit ?? items.length };
}

/** The arguments that point into one region: their cells, and their offsets from its address. */
interface Relocations {
  readonly region: number;
  readonly cells: number[];
  readonly offsets: number[];
  address: number | undefined;
}

const addCall = (cells: number, { args }: Call): number => cells + CALL.cells + args.length;
const addTask = (cells: number, { calls }: StagedTask): number => calls.reduce(addCall, cells);
const addItem = (cells: number, { tasks }: WorkItem): number => tasks.reduce(addTask, cells + ITEM.cells);

/** Holds a reference to each of its kernels until it is freed. */
export class JobTable {
  /** The heap cell at which the table starts. */
  readonly start: number;
  readonly #kernels: KernelCache;
  readonly #entries = new Map<string, number>();
  readonly #relocations = new Map<number, Relocations>();
  readonly #block: Block;
  readonly #cells: Float64Array;
  readonly #words: Int32Array;
  #isBound: boolean;

  constructor(kernels: KernelCache, items: readonly WorkItem[]) {
    const length = items.reduce(addItem, 0);
    this.#kernels = kernels;
    this.#block = allocate(length * CELL);
    const { buffer, byteOffset } = this.#block.bytes(0, 0);
    this.start = wasmAddressOf(this.#block) / CELL;
    this.#cells = new Float64Array(buffer, byteOffset, length);
    this.#words = new Int32Array(buffer, byteOffset, length * 2);
    try {
      this.#write(items);
    } catch (error) {
      this.free();
      throw error;
    }
    this.#isBound = this.#relocations.size === 0;
  }

  get isBound(): boolean {
    return this.#isBound;
  }

  /** Patches the pointers into each region that has moved. */
  bind(addresses: ArrayLike<number>): void {
    this.#isBound = false;
    for (const relocations of this.#relocations.values()) {
      const { region, cells, offsets } = relocations;
      const address = addresses[region];
      if (!Number.isSafeInteger(address)) {
        throw new GgmlError("BACKEND", `region ${region} of a job needs an address, but was given ${address}`);
      }
      if (address === relocations.address) continue;
      relocations.address = address;
      for (let use = 0; use < cells.length; use++) this.#writeInteger(cells[use], address + offsets[use]);
    }
    this.#isBound = true;
  }

  free(): void {
    for (const key of this.#entries.keys()) this.#kernels.release(key);
    this.#entries.clear();
    this.#block.free();
  }

  #write(items: readonly WorkItem[]): void {
    let cell = items.length * ITEM.cells;
    for (let index = 0; index < items.length; index++) {
      const { waitFor, parallelism, tasks } = items[index];
      const header = index * ITEM.cells;
      this.#cells[header + ITEM.waitFor] = waitFor;
      this.#cells[header + ITEM.parallelism] = parallelism;
      this.#cells[header + ITEM.start] = this.start + cell;
      for (const task of tasks) {
        for (let call = 0; call < task.calls.length; call++) cell = this.#writeCall(cell, task, task.calls[call]);
      }
      this.#cells[header + ITEM.end] = this.start + cell;
    }
  }

  #writeCall(start: number, task: StagedTask, { kernel, args, bases }: Call): number {
    const first = start + CALL.cells;
    const words = this.#words;
    for (let index = 0; index < args.length; index++) {
      const given = args[index];
      // The fast path: nearly all arguments are 32-bit integers, and a plan can have a million.
      if (typeof given === "number" && (given | 0) === given) {
        words[2 * (first + index)] = given;
        words[2 * (first + index) + 1] = given >> 31;
      } else {
        const argument = typeof given === "number" ? given : resolvePointer(task.bases, resolvePointer(bases, given));
        this.#writeWideArgument(first + index, argument, kernel);
      }
    }
    this.#cells[start + CALL.entry] = this.#entryOf(kernel);
    this.#cells[start + CALL.stage] = task.stage;
    this.#cells[start + CALL.next] = this.start + first + args.length;
    return first + args.length;
  }

  #writeWideArgument(cell: number, argument: Argument, kernel: Kernel): void {
    const value = typeof argument === "number" ? argument : argument.offset;
    if (!Number.isSafeInteger(value)) {
      throw new GgmlError("BACKEND", `the kernel ${kernel.key} takes integers, but was given ${value}`);
    }
    if (typeof argument === "number") this.#writeInteger(cell, value);
    else this.#addPointer(cell, argument);
  }

  #addPointer(cell: number, { region, offset }: Pointer): void {
    let relocations = this.#relocations.get(region);
    if (relocations === undefined) {
      relocations = { region, cells: [], offsets: [], address: undefined };
      this.#relocations.set(region, relocations);
    }
    relocations.cells.push(cell);
    relocations.offsets.push(offset);
  }

  #writeInteger(cell: number, value: number): void {
    this.#words[cell * 2] = value;
    this.#words[cell * 2 + 1] = Math.floor(value / 2 ** 32);
  }

  #entryOf(kernel: Kernel): number {
    let entry = this.#entries.get(kernel.key);
    if (entry === undefined) {
      entry = this.#kernels.acquire(kernel);
      this.#entries.set(kernel.key, entry);
    }
    return entry;
  }
}
