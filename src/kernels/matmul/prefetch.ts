import { at, type Emitter, type Word, type WordLike } from "../language/emitter.js";
import type { Operands } from "./tiles.js";

const CACHE_LINE = 64;
/** Shared among the panels. */
const BYTES_AHEAD = 4096;

/**
 * Gives the code for each of a loop's iterations that prefetches the panels which it walks. Near their end it moves on
 * to the next tile's panels: short rows would otherwise spend much of their time waiting for their first bytes.
 */
export function readAhead(
  k: Emitter,
  panels: readonly Word[],
  operands: Operands,
  iterations: WordLike,
  bytesEach: number,
): () => void {
  const total = k.word.of(iterations);
  const lead = k.word.min(total, Math.ceil(BYTES_AHEAD / panels.length / bytesEach));
  const cursors = panels.map((panel) => k.word.add(panel, k.word.mul(lead, bytesEach)));
  const toNextTile = k.word.sub(operands.value("tileStep"), k.word.mul(total, bytesEach));
  const untilEnd = k.word.sub(total, lead);
  return () => {
    k.when([untilEnd, "eq", 0], () => {
      for (const cursor of cursors) k.word.advance(cursor, toNextTile);
    });
    k.word.advance(untilEnd, -1);
    for (const cursor of cursors) {
      for (let line = 0; line < bytesEach; line += CACHE_LINE) k.prefetch(at(cursor, line));
      k.word.advance(cursor, bytesEach);
    }
  };
}
