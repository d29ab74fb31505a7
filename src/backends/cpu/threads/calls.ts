/** The layout of a job's table in the heap, and how a thread makes the calls that it lists. */
import { GgmlError, messageOf } from "../../../base/errors.js";
import { CELL, type Invoke } from "../engines/invoke.js";

/** The table starts with one of these for each ticket. Its calls lie in the heap's cells from `start` to `end`. */
export const TICKET = { waitFor: 0, crew: 1, start: 2, end: 3, cells: 4 } as const;
/** A call's arguments follow these cells. `next` is the cell after them. */
export const CALL = { entry: 0, stage: 1, next: 2, cells: 3 } as const;

/** A kernel called `fail`. Only the job's owner knows what that means. */
export class KernelFault extends Error {
  readonly stage: number;
  readonly detail: number;

  constructor(stage: number, detail: number) {
    super(`a kernel of stage ${stage} failed with ${detail}`);
    this.stage = stage;
    this.detail = detail;
  }
}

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
  if (call < end) throw new KernelFault(cells[call + CALL.stage], new Int32Array(cells.buffer, scratch, 1)[0]);
}
