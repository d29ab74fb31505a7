import { GgmlError } from "../../../base/errors.js";
import type { Argument, Call, Kernel } from "../../../kernels/task.js";
import { allocate, type Block, wasmAddressOf } from "../../memory/heap.js";
import { CELL } from "../engines/invoke.js";
import type { KernelCache } from "../engines/kernel-cache.js";
import { CALL, TICKET } from "./calls.js";
import type { Ticket } from "./tickets.js";

/** A region, and the arguments that point into it. */
interface Binding {
  readonly region: number;
  readonly cells: number[];
  readonly offsets: number[];
  address: number | undefined;
}

function cellsOf(ticket: Ticket): number {
  let cells = TICKET.cells;
  for (const { calls } of ticket.tasks) {
    for (const { args } of calls) cells += CALL.cells + args.length;
  }
  return cells;
}

/** A job's tickets, calls and arguments, written into the heap where every thread can read them. */
export class Table {
  /** The cell of the heap at which it starts. */
  readonly origin: number;
  readonly #kernels: KernelCache;
  readonly #entries = new Map<string, number>();
  readonly #bindings: Binding[];
  readonly #block: Block;
  readonly #cells: Float64Array;
  readonly #halves: Int32Array;
  #isBound: boolean;

  constructor(kernels: KernelCache, tickets: readonly Ticket[]) {
    const length = tickets.reduce((sum, ticket) => sum + cellsOf(ticket), 0);
    this.#kernels = kernels;
    this.#block = allocate(length * CELL);
    const { buffer, byteOffset } = this.#block.bytes(0, 0);
    this.origin = wasmAddressOf(this.#block) / CELL;
    this.#cells = new Float64Array(buffer, byteOffset, length);
    this.#halves = new Int32Array(buffer, byteOffset, length * 2);
    try {
      this.#bindings = this.#write(tickets);
    } catch (error) {
      this.free();
      throw error;
    }
    this.#isBound = this.#bindings.length === 0;
  }

  get isBound(): boolean {
    return this.#isBound;
  }

  bind(addresses: ArrayLike<number>): void {
    this.#isBound = false;
    for (const binding of this.#bindings) {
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

  #write(tickets: readonly Ticket[]): Binding[] {
    const bindings = new Map<number, Binding>();
    let cell = tickets.length * TICKET.cells;
    for (const [index, { waitFor, crew, tasks }] of tickets.entries()) {
      const header = index * TICKET.cells;
      this.#cells[header + TICKET.waitFor] = waitFor;
      this.#cells[header + TICKET.crew] = crew;
      this.#cells[header + TICKET.start] = this.origin + cell;
      for (const { stage, calls } of tasks) {
        for (const call of calls) cell = this.#writeCall(cell, stage, call, bindings);
      }
      this.#cells[header + TICKET.end] = this.origin + cell;
    }
    return [...bindings.values()];
  }

  #writeCall(start: number, stage: number, { kernel, args }: Call, bindings: Map<number, Binding>): number {
    let cell = start + CALL.cells;
    for (const argument of args) this.#writeArgument(cell++, argument, kernel, bindings);
    this.#cells[start + CALL.entry] = this.#entryOf(kernel);
    this.#cells[start + CALL.stage] = stage;
    this.#cells[start + CALL.next] = this.origin + cell;
    return cell;
  }

  #writeArgument(cell: number, argument: Argument, kernel: Kernel, bindings: Map<number, Binding>): void {
    const value = typeof argument === "number" ? argument : argument.offset;
    if (!Number.isSafeInteger(value)) {
      throw new GgmlError("BACKEND", `the kernel ${kernel.key} takes integers, but was given ${value}`);
    }
    this.#writeInteger(cell, value);
    if (typeof argument === "number") return;
    const { region } = argument;
    const binding = bindings.get(region) ?? { region, cells: [], offsets: [], address: undefined };
    bindings.set(region, binding);
    binding.cells.push(cell);
    binding.offsets.push(value);
  }

  #writeInteger(cell: number, value: number): void {
    this.#halves[cell * 2] = value;
    this.#halves[cell * 2 + 1] = Math.floor(value / 2 ** 32);
  }

  #entryOf(kernel: Kernel): number {
    const entry = this.#entries.get(kernel.key) ?? this.#kernels.acquire(kernel);
    this.#entries.set(kernel.key, entry);
    return entry;
  }
}
