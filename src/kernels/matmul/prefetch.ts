import { at, CACHE_LINE, type Emitter, type Word, type WordLike } from "../language/emitter.js";
import type { Operands } from "./tiles.js";

/** Shared among the panels. */
const BYTES_AHEAD = 4096;

/** How far ahead a microkernel prefetches B from L2, and each row of A, where its target `prefetchesMore`. */
export const L1_AHEAD = { b: 384, a: 128 };

/**
 * Gives the code for each of a loop's iterations that prefetches the panels which it walks. Near their end it moves on
 * to the next tile's panels: short rows would otherwise spend much of their time waiting for their first bytes.
 * A long iteration should emit it in parts, in order: a burst of prefetches fills the queue of misses, and stalls it.
 */
export function readAhead(
  k: Emitter,
  panels: readonly Word[],
  operands: Operands,
  iterations: WordLike,
  bytesEach: number,
): (part?: number, parts?: number) => void {
  const total = k.word.of(iterations);
  const lead = k.word.min(total, Math.ceil(BYTES_AHEAD / panels.length / bytesEach));
  const cursors = panels.map((panel) => k.word.add(panel, k.word.mul(lead, bytesEach)));
  const toNextTile = k.word.sub(operands.value("tileStep"), k.word.mul(total, bytesEach));
  const untilEnd = k.word.sub(total, lead);
  const lines = Math.ceil(bytesEach / CACHE_LINE);
  return (part = 0, parts = 1) => {
    if (part === 0) {
      k.when([untilEnd, "eq", 0], () => {
        for (const cursor of cursors) k.word.advance(cursor, toNextTile);
      });
      k.word.advance(untilEnd, -1);
    }
    const [from, to] = [part, part + 1].map((each) => Math.ceil((each * lines * cursors.length) / parts));
    for (let i = from; i < to; i++)
      k.prefetch(at(cursors[i % cursors.length], Math.floor(i / cursors.length) * CACHE_LINE));
    if (part === parts - 1) for (const cursor of cursors) k.word.advance(cursor, bytesEach);
  };
}
