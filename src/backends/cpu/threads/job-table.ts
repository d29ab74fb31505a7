// Turns a job's stages into a table in the heap, which every thread can read.
//
// `schedule` flattens the stages' tasks into one sequence of work items. A barrier becomes the number of items that
// must be done before a later one may start. `JobTable` then writes the items' headers, followed by their calls and
// arguments, in the layout that dispatcher.ts reads. Stages that share their tasks are written once and then copied.
// Pointer arguments are relocated when the job is bound.
import { GgmlError } from "../../../base/errors.js";
import { type Call, type Kernel, type Pointer, resolvePointer, type Task, type Work } from "../../../kernels/task.js";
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

/** What a thread claims: one task, or several small consecutive ones. It ends where the next item starts. */
interface WorkItem {
  /** How many items must be done before this one starts. */
  readonly waitFor: number;
  /** Its first task, as indices into the stages and that stage's tasks. */
  readonly stage: number;
  readonly task: number;
  cost: number;
  /** The index of its header, and how many items lie between the barriers round it. */
  position: number;
  peers: number;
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
  const threadOf = ({ stage, task }: WorkItem): number =>
    Math.floor((task * threads) / stages[stage].work.tasks.length);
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
    // The headers of each thread's share are consecutive, also where several stages overlap.
    const peers = items.slice(start, end);
    if (items[start].stage !== items[end - 1].stage) peers.sort((a, b) => threadOf(a) - threadOf(b));
    for (let i = 0; i < peers.length; i++) {
      peers[i].position = start + i;
      peers[i].peers = peers.length;
    }
    if (parallelism > 1) peers[0].parallelism = parallelism;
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
    const { tasks } = stages[stage].work;
    if (stage === commitFrom) {
      commit = items.length;
      open = undefined;
    }
    barrier ||= stages[stage].barrier || stage === commitFrom;
    if (tasks.length === 0) continue;

    const { cost } = tasks[0];
    const isSingle = tasks.length === 1;
    // The order within an item can replace a barrier only if no other item can overlap it.
    const isOrdered = !barrier || open?.waitFor === items.length - 1;
    if (barrier) waitFor = items.length;
    barrier = false;
    if (open && isSingle && isOrdered && open.cost + cost <= MAX_MERGED_COST) {
      open.cost += cost;
      continue;
    }
    for (let task = 0; task < tasks.length; task++) {
      items.push({ waitFor, stage, task, cost: tasks[task].cost, position: 0, peers: 0, parallelism: 0 });
    }
    open = isSingle ? items.at(-1) : undefined;
  }
  return { items, commit: commit ?? items.length };
}

/** Where the parts of a list of tasks lie, in cells from its start. */
interface TasksLayout {
  /** The first stage with these tasks starts at this cell of the table. */
  readonly original: number;
  readonly taskStarts: number[];
  readonly callStarts: number[];
  readonly pointerCells: number[];
  /** For each of those cells, in the regions that the tasks name. */
  readonly pointers: Pointer[];
}

interface WrittenStage {
  readonly start: number;
  readonly layout: TasksLayout;
  /** The start of each region that the tasks name, and the address that it was last bound to. */
  readonly bases: readonly Pointer[];
  readonly addresses: number[];
}

const addCall = (cells: number, { args }: Call): number => cells + CALL.cells + args.length;
const addTask = (cells: number, { calls }: Task): number => calls.reduce(addCall, cells);

/** Holds a reference to each of its kernels until it is freed. */
export class JobTable {
  /** The heap cell at which the table starts. */
  readonly start: number;
  readonly #kernels: KernelCache;
  readonly #entries = new Map<string, number>();
  readonly #stages: WrittenStage[] = [];
  readonly #block: Block;
  readonly #cells: Float64Array;
  readonly #words: Int32Array;
  #isBound: boolean;

  constructor(kernels: KernelCache, stages: readonly Stage[], items: readonly WorkItem[]) {
    const lengths = new Map<readonly Task[], number>();
    const starts = [items.length * ITEM.cells];
    for (let stage = 0; stage < stages.length; stage++) {
      const { tasks } = stages[stage].work;
      if (!lengths.has(tasks)) lengths.set(tasks, tasks.reduce(addTask, 0));
      starts.push(starts[stage] + (lengths.get(tasks) as number));
    }
    const length = starts[stages.length];
    this.#kernels = kernels;
    this.#block = allocate(length * CELL);
    const { buffer, byteOffset } = this.#block.bytes(0, 0);
    this.start = wasmAddressOf(this.#block) / CELL;
    this.#cells = new Float64Array(buffer, byteOffset, length);
    this.#words = new Int32Array(buffer, byteOffset, length * 2);
    try {
      this.#writeStages(stages, starts);
    } catch (error) {
      this.free();
      throw error;
    }
    this.#writeItems(items);
    this.#isBound = this.#stages.every(({ layout }) => layout.pointers.length === 0);
  }

  get isBound(): boolean {
    return this.#isBound;
  }

  /** Patches the pointers of each stage that has a region which has moved. */
  bind(regions: ArrayLike<number>): void {
    this.#isBound = false;
    for (let stage = 0; stage < this.#stages.length; stage++) {
      const written = this.#stages[stage];
      const { bases, addresses } = written;
      let hasMoved = false;
      for (let base = 0; base < bases.length; base++) {
        const address = regions[bases[base].region] + bases[base].offset;
        hasMoved ||= address !== addresses[base];
        addresses[base] = address;
      }
      if (hasMoved) this.#relocate(written);
    }
    this.#isBound = true;
  }

  free(): void {
    for (const key of this.#entries.keys()) this.#kernels.release(key);
    this.#entries.clear();
    this.#block.free();
  }

  #relocate({ start, layout: { pointerCells, pointers }, bases, addresses }: WrittenStage): void {
    for (let i = 0; i < pointers.length; i++) {
      const { region, offset } = pointers[i];
      const address = addresses[region] + offset;
      if (Number.isNaN(address)) {
        throw new GgmlError("BACKEND", `region ${bases[region].region} of a job needs an address, and is undefined`);
      }
      this.#writeInteger(start + pointerCells[i], address);
    }
  }

  #writeStages(stages: readonly Stage[], starts: readonly number[]): void {
    const layouts = new Map<readonly Task[], TasksLayout>();
    for (let stage = 0; stage < stages.length; stage++) {
      const { tasks, bases } = stages[stage].work;
      const start = starts[stage];
      let layout = layouts.get(tasks);
      if (layout) this.#cells.copyWithin(start, layout.original, layout.original + starts[stage + 1] - start);
      layout ??= this.#writeTasks(tasks, start);
      layouts.set(tasks, layout);
      const { callStarts } = layout;
      for (let call = 0; call < callStarts.length; call++) this.#cells[start + callStarts[call] + CALL.stage] = stage;
      this.#stages.push({ start, layout, bases: bases ?? identityBases(layout.pointers), addresses: [] });
    }
  }

  #writeItems(items: readonly WorkItem[]): void {
    const cells = this.#cells;
    let end = this.start + cells.length;
    for (let index = items.length - 1; index >= 0; index--) {
      const { waitFor, position, peers, parallelism, stage, task } = items[index];
      const { start, layout } = this.#stages[stage];
      const header = position * ITEM.cells;
      cells[header + ITEM.waitFor] = waitFor;
      cells[header + ITEM.peers] = peers;
      cells[header + ITEM.parallelism] = parallelism;
      cells[header + ITEM.end] = end;
      end = this.start + start + layout.taskStarts[task];
      cells[header + ITEM.start] = end;
    }
  }

  #writeTasks(tasks: readonly Task[], start: number): TasksLayout {
    const layout: TasksLayout = { original: start, taskStarts: [], callStarts: [], pointerCells: [], pointers: [] };
    let cell = start;
    for (let task = 0; task < tasks.length; task++) {
      const { calls } = tasks[task];
      layout.taskStarts.push(cell - start);
      for (let call = 0; call < calls.length; call++) cell = this.#writeCall(cell, calls[call], layout);
    }
    return layout;
  }

  #writeCall(start: number, { kernel, args, bases }: Call, layout: TasksLayout): number {
    const first = start + CALL.cells;
    for (let index = 0; index < args.length; index++) {
      const argument = args[index];
      const value = typeof argument === "number" ? argument : argument.offset;
      if (!(Number.isInteger(value) && Math.abs(value) <= 2 ** 63)) {
        throw new GgmlError("BACKEND", `the kernel ${kernel.key} takes integers, but was given ${value}`);
      }
      if (typeof argument === "number") this.#writeInteger(first + index, value);
      else {
        layout.pointerCells.push(first + index - layout.original);
        layout.pointers.push(resolvePointer(bases, argument));
      }
    }
    layout.callStarts.push(start - layout.original);
    this.#cells[start + CALL.entry] = this.#entryOf(kernel);
    this.#cells[start + CALL.length] = CALL.cells + args.length;
    return first + args.length;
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

/** For tasks that name the job's own regions. */
function identityBases(pointers: readonly Pointer[]): Pointer[] {
  const length = pointers.reduce((count, { region }) => Math.max(count, region + 1), 0);
  return Array.from({ length }, (_, region) => ({ region, offset: 0 }));
}
