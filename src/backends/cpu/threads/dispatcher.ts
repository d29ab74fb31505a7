import { GgmlError, messageOf } from "../../../base/errors.js";
import { now } from "../../../base/host/event-loop.js";
import type { Invoke, Linker } from "../engines/linker.js";
import { CELL, KernelError } from "../engines/linker.js";
import { asleepWord, busyMark, busyWord, DONE, NEXT, type Notice, postFailure } from "./control-block.js";

const POLLS_PER_CLOCK_READING = 64;

/**
 * One thread's part in one job; the caller and the workers run the same code. A ticket is claimed only once it can
 * start, so a thread that sleeps or loses its core between tickets holds nobody up.
 *
 * A worker's dispatcher may outlive its job, and then reads a table that has been freed. That is harmless: every ticket
 * of a job that has ended is claimed, so what it read is never acted on.
 */
export class Dispatcher {
  readonly #board: Int32Array;
  readonly #thread: number;
  readonly #mark: number;
  readonly #notice: Notice;
  /** The number after the job's last ticket. */
  readonly #end: number;
  readonly #cells: Float64Array;
  readonly #invoke: Invoke;
  readonly #scratch: number;
  #polls = 0;
  #spinUntil = 0;

  constructor(board: Int32Array, thread: number, linker: Linker, notice: Notice, version: number) {
    linker.cover(notice.heapBytes);
    this.#board = board;
    this.#thread = thread;
    this.#mark = busyMark(version);
    this.#notice = notice;
    this.#end = (notice.first + notice.tickets) | 0;
    this.#cells = linker.cells;
    this.#invoke = linker.invoker(notice.trampoline);
    this.#scratch = notice.scratch + thread * notice.scratchStride;
  }

  /** Runs the next ticket, if it can start. False if there is nothing to do yet. */
  step(): boolean {
    const board = this.#board;
    const ticket = Atomics.load(board, NEXT);
    const cell = this.#cellIfReady(ticket);
    if (cell < 0) return false;
    this.#polls = 0;
    board[busyWord(this.#thread)] = this.#mark;
    if (Atomics.compareExchange(board, NEXT, ticket, ticket + 1) === ticket) {
      this.#wakeBelow(this.#cells[cell + TICKET.crew]);
      try {
        makeCalls(this.#cells, cell, this.#invoke, this.#scratch);
      } catch (error) {
        postFailure(board, error);
        this.close();
      }
      this.#credit(1);
    }
    Atomics.store(board, busyWord(this.#thread), 0);
    return true;
  }

  /** To be asked after each idle step. Once it has said no, the thread should sleep, and its patience starts anew. */
  keepsSpinning(): boolean {
    if (++this.#polls % POLLS_PER_CLOCK_READING !== 0) return true;
    if (this.#polls === POLLS_PER_CLOCK_READING) this.#spinUntil = now() + this.#notice.spinMicroseconds / 1000;
    if (now() < this.#spinUntil) return true;
    this.#polls = 0;
    return false;
  }

  hasWork(): boolean {
    return this.#cellIfReady(Atomics.load(this.#board, NEXT)) >= 0;
  }

  isDone(): boolean {
    return Atomics.load(this.#board, DONE) === this.#end;
  }

  /** Counts the unclaimed tickets as done, unless ticket `commit` has been claimed. Says whether it did. */
  close(commit = this.#notice.tickets): boolean {
    for (;;) {
      const ticket = Atomics.load(this.#board, NEXT);
      const claimed = this.#indexOf(ticket);
      if (claimed > commit) return false;
      if (Atomics.compareExchange(this.#board, NEXT, ticket, this.#end) !== ticket) continue;
      this.#credit(this.#notice.tickets - claimed);
      return true;
    }
  }

  /** Ends a closed job whose remaining tickets died with their threads. */
  writeOff(): void {
    Atomics.store(this.#board, DONE, this.#end);
  }

  #indexOf(ticket: number): number {
    return (ticket - this.#notice.first) >>> 0;
  }

  /** The ticket's cell in the table, or -1 if it cannot start. */
  #cellIfReady(ticket: number): number {
    const index = this.#indexOf(ticket);
    if (index >= this.#notice.tickets) return -1;
    const cell = this.#notice.table + index * TICKET.cells;
    return this.#indexOf(Atomics.load(this.#board, DONE)) >= this.#cells[cell + TICKET.waitFor] ? cell : -1;
  }

  #credit(tickets: number): void {
    if (((Atomics.add(this.#board, DONE, tickets) + tickets) | 0) === this.#end) this.#wakeBelow(1);
  }

  #wakeBelow(crew: number): void {
    const board = this.#board;
    for (let thread = 0; thread < crew; thread++) {
      const word = asleepWord(thread);
      // A plain read is much cheaper, and a miss could only cost time: workers are optional, and the caller's sleep is short.
      if (board[word] !== 0 && Atomics.exchange(board, word, 0) !== 0) Atomics.notify(board, word);
    }
  }
}

/** The layout of a job's table in the heap, and how a thread makes the calls that it lists. */

/** The table starts with one of these for each ticket. Its calls lie in the heap's cells from `start` to `end`. */
export const TICKET = { waitFor: 0, crew: 1, start: 2, end: 3, cells: 4 } as const;
/** A call's arguments follow these cells. `next` is the cell after them. */
export const CALL = { entry: 0, stage: 1, next: 2, cells: 3 } as const;

/** Makes the calls of the ticket at this cell. Throws a `KernelFault`, or a `GgmlError` for a trap. */
export function makeCalls(cells: Float64Array, ticket: number, invoke: Invoke, scratch: number): void {
  const end = cells[ticket + TICKET.end];
  let call = cells[ticket + TICKET.start];
  try {
    while (call < end && invoke(cells[call + CALL.entry], (call + CALL.cells) * CELL, scratch) === 0) {
      call = cells[call + CALL.next];
    }
  } catch (cause) {
    const message = `a kernel of stage ${cells[call + CALL.stage]} crashed: ${messageOf(cause)}`;
    throw new GgmlError("BACKEND", message, { cause });
  }
  if (call < end) throw new KernelError(cells[call + CALL.stage], new Int32Array(cells.buffer, scratch, 1)[0]);
}
