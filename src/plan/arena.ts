import { FreeRanges, roundUp } from "../base/free-ranges.js";
import type { Buffer } from "./buffers.js";

/** A cache line, so that threads writing neighbouring buffers do not share one. */
const ALIGNMENT = 64;

export interface Arena {
  readonly byteLength: number;
  /** The most bytes that are live at once, which no placement can beat. */
  readonly peakBytes: number;
  readonly offsets: ReadonlyMap<Buffer, number>;
}

interface Event {
  readonly time: number;
  readonly buffer: Buffer;
  readonly begins: boolean;
}

const footprint = (buffer: Buffer): number => roundUp(buffer.byteLength, ALIGNMENT);

/** Best fit, as the buffers come and go. */
function place(events: readonly Event[]): Arena {
  const free = new FreeRanges();
  const offsets = new Map<Buffer, number>();
  let byteLength = 0;
  let liveBytes = 0;
  let peakBytes = 0;
  for (const { buffer, begins } of events) {
    const length = footprint(buffer);
    liveBytes += begins ? length : -length;
    peakBytes = Math.max(peakBytes, liveBytes);
    if (!begins) {
      free.give(offsets.get(buffer) as number, length);
      continue;
    }
    let offset = free.take(length, ALIGNMENT);
    if (offset === undefined) {
      const missing = free.freeFrom(byteLength) + length - byteLength;
      free.give(byteLength, missing);
      byteLength += missing;
      offset = free.take(length, ALIGNMENT) as number;
    }
    offsets.set(buffer, offset);
  }
  return { byteLength, peakBytes, offsets };
}

/** Beginnings come before the ends of the same step, and among them the largest first. */
function timeline(buffers: readonly Buffer[], first: (buffer: Buffer) => number, last: typeof first): Event[] {
  const events = (time: typeof first, begins: boolean): Event[] =>
    buffers.map((buffer) => ({ time: time(buffer), buffer, begins }));
  return events(first, true)
    .concat(events(last, false))
    .sort(
      (a, b) => a.time - b.time || Number(b.begins) - Number(a.begins) || b.buffer.byteLength - a.buffer.byteLength,
    );
}

/**
 * Gives each buffer an offset, so that none that are live together overlap. Best fit does well when large buffers
 * come first, and a network's largest often come last: so it is tried in both directions of time.
 */
export function layOutArena(all: readonly Buffer[], reuse: boolean): Arena {
  const buffers = all.filter((buffer) => buffer.byteLength > 0);
  const endOf = ({ end }: Buffer): number => (reuse ? Math.min(end, Number.MAX_SAFE_INTEGER) : Number.MAX_SAFE_INTEGER);
  const forward = place(timeline(buffers, (buffer) => buffer.start, endOf));
  if (forward.byteLength === forward.peakBytes) return forward;
  const backward = place(
    timeline(
      buffers,
      (buffer) => -endOf(buffer),
      (buffer) => -buffer.start,
    ),
  );
  return backward.byteLength < forward.byteLength ? backward : forward;
}
