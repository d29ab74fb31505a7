import { GgmlError } from "../../../base/errors.js";
import type { Call, Pointer, Work } from "../../../kernels/task.js";
import { type Argument, type Kernel, resolvePointer } from "../../../kernels/task.js";
import { allocate, type Block, wasmAddressOf } from "../../heap.js";
import type { KernelCache } from "../engine.js";
import { CELL } from "../engines/linker.js";
import { CALL, TICKET } from "./dispatcher.js";

export interface Stage {
  readonly work: Work;
  /** Starts only when all earlier stages are done. Otherwise it may overlap the stages since the last barrier. */
  readonly barrier: boolean;
}

/** A task, with its work's places. */
export interface StagedTask {
  readonly stage: number;
  readonly calls: readonly Call[];
  readonly places: readonly Pointer[] | undefined;
}

/** What a thread claims: one task, or a few small ones in a row. */
export interface Ticket {
  /** How many tickets must be done before this one starts. */
  readonly waitFor: number;
  readonly tasks: StagedTask[];
  cost: number;
  /** On the first ticket after a barrier: how many threads are worth having awake until the next. Otherwise 0. */
  crew: number;
}

export interface Schedule {
  readonly tickets: readonly Ticket[];
  /** The job can be aborted until this ticket is claimed. It is the ticket count where nothing commits. */
  readonly commit: number;
  /** The largest crew; 1 for a job that the caller should do alone. */
  readonly crew: number;
}

// Costs are in nanoseconds.
const LARGEST_MERGE = 10_000;
/** Sharing a job must save more than publishing it and waking a helper cost. */
const SMALLEST_SAVING = 10_000;
/** Waking more threads than there are cores only costs, so each needs this much work to hide that. */
const WORK_PER_SURPLUS_THREAD = 200_000;

function issueTickets(stages: readonly Stage[], commitFrom: number): Pick<Schedule, "tickets" | "commit"> {
  const tickets: Ticket[] = [];
  let commit: number | undefined;
  let waitFor = 0;
  let barrier = false;
  /** The last ticket, if a further stage may join it. */
  let open: Ticket | undefined;

  for (let stage = 0; stage < stages.length; stage++) {
    const { tasks, bases: places } = stages[stage].work;
    if (stage === commitFrom) {
      commit = tickets.length;
      open = undefined;
    }
    barrier ||= stages[stage].barrier || stage === commitFrom;
    if (tasks.length === 0) continue;

    const { calls, cost } = tasks[0];
    const isSingle = tasks.length === 1;
    // Order within a ticket stands in for a barrier only if no other ticket can overlap it.
    const isOrdered = !barrier || open?.waitFor === tickets.length - 1;
    if (barrier) waitFor = tickets.length;
    barrier = false;
    if (open && isSingle && isOrdered && open.cost + cost <= LARGEST_MERGE) {
      open.tasks.push({ stage, calls, places });
      open.cost += cost;
      continue;
    }
    for (const task of tasks) {
      tickets.push({ waitFor, tasks: [{ stage, calls: task.calls, places }], cost: task.cost, crew: 0 });
    }
    open = isSingle ? tickets.at(-1) : undefined;
  }
  return { tickets, commit: commit ?? tickets.length };
}

/** Lays stages out as one sequence of tickets. Running those in order on one thread is always right. */
export function schedule(stages: readonly Stage[], threads: number, cores: number, commitFrom = -1): Schedule {
  const { tickets, commit } = issueTickets(stages, commitFrom);
  let largestCrew = 1;
  let saving = 0;
  for (let start = 0, end = 0; start < tickets.length; start = end) {
    let total = 0;
    let longest = 0;
    for (; tickets[end]?.waitFor === tickets[start].waitFor; end++) {
      total += tickets[end].cost;
      longest = Math.max(longest, tickets[end].cost);
    }
    const crew = Math.min(threads, end - start, Math.max(cores, Math.floor(total / WORK_PER_SURPLUS_THREAD)));
    if (crew > 1) tickets[start].crew = crew;
    largestCrew = Math.max(largestCrew, crew);
    saving += total - Math.max(longest, total / crew);
  }
  return { tickets, commit, crew: saving >= SMALLEST_SAVING ? largestCrew : 1 };
}

/** A region, and the arguments that point into it. */
interface Binding {
  readonly region: number;
  readonly cells: number[];
  readonly offsets: number[];
  address: number | undefined;
}

const addCall = (cells: number, { args }: Call): number => cells + CALL.cells + args.length;
const addTask = (cells: number, { calls }: StagedTask): number => calls.reduce(addCall, cells);
const addTicket = (cells: number, { tasks }: Ticket): number => tasks.reduce(addTask, cells + TICKET.cells);

/** A job's tickets, calls and arguments, written into the heap where every thread can read them. */
export class Table {
  /** The cell of the heap at which it starts. */
  readonly origin: number;
  readonly #kernels: KernelCache;
  readonly #entries = new Map<string, number>();
  readonly #bindings = new Map<number, Binding>();
  readonly #block: Block;
  readonly #cells: Float64Array;
  readonly #halves: Int32Array;
  #isBound: boolean;

  constructor(kernels: KernelCache, tickets: readonly Ticket[]) {
    const length = tickets.reduce(addTicket, 0);
    this.#kernels = kernels;
    this.#block = allocate(length * CELL);
    const { buffer, byteOffset } = this.#block.bytes(0, 0);
    this.origin = wasmAddressOf(this.#block) / CELL;
    this.#cells = new Float64Array(buffer, byteOffset, length);
    this.#halves = new Int32Array(buffer, byteOffset, length * 2);
    try {
      this.#write(tickets);
    } catch (error) {
      this.free();
      throw error;
    }
    this.#isBound = this.#bindings.size === 0;
  }

  get isBound(): boolean {
    return this.#isBound;
  }

  bind(addresses: ArrayLike<number>): void {
    this.#isBound = false;
    for (const binding of this.#bindings.values()) {
      const { region, cells, offsets } = binding;
      const address = addresses[region];
      if (!Number.isSafeInteger(address)) {
        throw new GgmlError("BACKEND", `region ${region} of a job needs an address, but was given ${address}`);
      }
      if (address === binding.address) continue;
      binding.address = address;
      for (let use = 0; use < cells.length; use++) this.#writeInteger(cells[use], address + offsets[use]);
    }
    this.#isBound = true;
  }

  free(): void {
    for (const key of this.#entries.keys()) this.#kernels.release(key);
    this.#entries.clear();
    this.#block.free();
  }

  #write(tickets: readonly Ticket[]): void {
    let cell = tickets.length * TICKET.cells;
    for (let index = 0; index < tickets.length; index++) {
      const { waitFor, crew, tasks } = tickets[index];
      const header = index * TICKET.cells;
      this.#cells[header + TICKET.waitFor] = waitFor;
      this.#cells[header + TICKET.crew] = crew;
      this.#cells[header + TICKET.start] = this.origin + cell;
      for (const task of tasks) {
        for (let call = 0; call < task.calls.length; call++) cell = this.#writeCall(cell, task, task.calls[call]);
      }
      this.#cells[header + TICKET.end] = this.origin + cell;
    }
  }

  #writeCall(start: number, task: StagedTask, { kernel, args, bases: places }: Call): number {
    const first = start + CALL.cells;
    const halves = this.#halves;
    for (let index = 0; index < args.length; index++) {
      const given = args[index];
      // Nearly all arguments are small numbers, and a plan can have a million.
      if (typeof given === "number" && (given | 0) === given) {
        halves[2 * (first + index)] = given;
        halves[2 * (first + index) + 1] = given >> 31;
      } else {
        const argument = typeof given === "number" ? given : resolvePointer(task.places, resolvePointer(places, given));
        this.#writeOther(first + index, argument, kernel);
      }
    }
    this.#cells[start + CALL.entry] = this.#entryOf(kernel);
    this.#cells[start + CALL.stage] = task.stage;
    this.#cells[start + CALL.next] = this.origin + first + args.length;
    return first + args.length;
  }

  #writeOther(cell: number, argument: Argument, kernel: Kernel): void {
    const value = typeof argument === "number" ? argument : argument.offset;
    if (!Number.isSafeInteger(value)) {
      throw new GgmlError("BACKEND", `the kernel ${kernel.key} takes integers, but was given ${value}`);
    }
    if (typeof argument === "number") this.#writeInteger(cell, value);
    else this.#addPointer(cell, argument);
  }

  #addPointer(cell: number, { region, offset }: Pointer): void {
    let binding = this.#bindings.get(region);
    if (binding === undefined) {
      binding = { region, cells: [], offsets: [], address: undefined };
      this.#bindings.set(region, binding);
    }
    binding.cells.push(cell);
    binding.offsets.push(offset);
  }

  #writeInteger(cell: number, value: number): void {
    this.#halves[cell * 2] = value;
    this.#halves[cell * 2 + 1] = Math.floor(value / 2 ** 32);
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
