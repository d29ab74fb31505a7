import type { Emitter, LoopOptions, Word, WordLike } from "./language/emitter.js";
import { times, wholeAndRest } from "./nest.js";

/** An address, and the bytes by which each round of a loop moves it. A step that is a function holds no register. */
export type Walk = readonly [start: Word, step: WordLike | (() => Word)];

/** Repeats the body with a cursor for each walk, which it must leave as it is. */
export function walk(
  k: Emitter,
  count: WordLike,
  walks: readonly Walk[],
  body: (cursors: Word[]) => void,
  options?: LoopOptions,
): Word[] {
  const cursors = walks.map(([start]) => k.word.of(start));
  const round = (): void => {
    body(cursors);
    for (const [i, [, step]] of walks.entries()) k.word.advance(cursors[i], typeof step === "function" ? step() : step);
  };
  k.repeat(count, round, options);
  return cursors;
}

/** Covers `size` elements in pieces, of which the last may be short. The body is told each vector's live lanes. */
export function sweep(
  k: Emitter,
  size: number,
  pieceVectors: number,
  walks: readonly Walk[],
  body: (cursors: Word[], vectors: { lanes: number }[]) => void,
): void {
  const { lanes } = k.target;
  let cursors = walks.map(([start]) => start);
  for (const run of wholeAndRest(size, pieceVectors * lanes)) {
    const vectors = times(Math.ceil(run.size / lanes), (i) => ({ lanes: Math.min(lanes, run.size - i * lanes) }));
    const isLast = run.start + run.size === size;
    if (isLast) body(cursors, vectors);
    else cursors = walk(k, run.count, walks, (each) => body(each, vectors));
  }
}

/** Emits `steps(group)` for each whole group in `count`, and `steps(1)` for the rest. `group` is a power of two. */
export function inGroups(k: Emitter, count: WordLike, group: number, steps: (count: number) => void): void {
  if (typeof count === "number") {
    k.repeat(Math.floor(count / group), () => steps(group));
    k.repeat(count % group, () => steps(1));
    return;
  }
  const groups = k.word.shiftRight(count, Math.log2(group));
  k.repeat(groups, () => steps(group));
  k.repeat(k.word.sub(count, k.word.mul(groups, group)), () => steps(1));
}

/** How many pieces cover `count`. `size` is a power of two. */
export function piecesIn(k: Emitter, count: Word, size: number): Word {
  return k.word.shiftRight(k.word.add(count, size - 1), Math.log2(size));
}

/** Combines pairwise, which makes the shortest chain. */
export function tree<T>(items: readonly T[], combine: (a: T, b: T) => T): T {
  if (items.length === 1) return items[0];
  const half = Math.ceil(items.length / 2);
  return combine(tree(items.slice(0, half), combine), tree(items.slice(half), combine));
}
