import type { Address, Emitter, LoopOptions, Word, WordLike } from "./language/emitter.js";
import { type Argument, type Call, type Kernel, offsetBy, type Pointer } from "./task.js";

/** A pointer, or so many bytes into the thread's scratch memory. */
export type MemoryRef = Pointer | number;

export function offsetRef(place: MemoryRef, bytes: number): MemoryRef {
  return typeof place === "number" ? place + bytes : offsetBy(place, bytes);
}

export interface Loop {
  readonly count: number;
  /** The bytes by which an iteration moves each place. */
  readonly steps: readonly number[];
}

/** Loops that walk some places round a body. Only the key and the number of loops shape the code. */
export interface LoopNest<Name extends string> {
  readonly key: string;
  readonly pointers: readonly MemoryRef[];
  /** Outermost first. */
  readonly loops: readonly Loop[];
  readonly values: Readonly<Record<Name, number>>;
  /** Must leave the cursors as they are. */
  body(k: Emitter, cursors: readonly Word[], value: (name: Name) => Word, address: (name: Name) => Address): void;
}

/** A kernel, and the first nest that needed it. */
interface Variant {
  readonly nest: Pick<LoopNest<string>, "pointers" | "loops">;
  readonly kernel: Kernel;
}

/** By the nests' keys. */
let shared: Map<string, Variant[]> | undefined;

/**
 * Lets the calls that `plan` makes, which must all be for one target, share their kernels. A plan has thousands of
 * calls, and a kernel for each would keep all that went into that call alive.
 */
export function withSharedKernels<T>(plan: () => T): T {
  const outer = shared;
  shared = new Map();
  try {
    return plan();
  } finally {
    shared = outer;
  }
}

export function nestCall<Name extends string>(nest: LoopNest<Name>): Call {
  const { pointers: places, loops, values } = nest;
  const args = (places as readonly Argument[]).concat(Object.values<number>(values));
  for (let level = 0; level < loops.length; level++) {
    const { count, steps } = loops[level];
    const inner = loops.at(level + 1);
    args.push(count);
    // Each step also undoes the loop within, so that one register for each place serves every level.
    for (let i = 0; i < steps.length; i++) args.push(steps[i] - (inner ? inner.count * inner.steps[i] : 0));
  }
  return { kernel: shared ? sharedKernel(nest, shared) : nestKernel(nest), args };
}

function sharedKernel<Name extends string>(nest: LoopNest<Name>, byKey: Map<string, Variant[]>): Kernel {
  const { key, pointers: places, loops } = nest;
  const variants = byKey.get(key) ?? [];
  const known = variants.find(
    ({ nest: other }) =>
      other.loops.length === loops.length &&
      other.pointers.length === places.length &&
      other.pointers.every((place, i) => typeof place === typeof places[i]),
  );
  if (known) return known.kernel;
  const kernel = nestKernel(nest);
  byKey.set(key, [...variants, { nest, kernel }]);
  return kernel;
}

function nestKernel<Name extends string>({ key, pointers: places, loops, values, body }: LoopNest<Name>): Kernel {
  const names = Object.keys(values) as Name[];
  const inScratch = places.map((place) => typeof place === "number");
  const firstLoop = places.length + names.length;

  const emit = (k: Emitter): void => {
    const cursors = inScratch.map((scratch, i) => (scratch ? k.word.add(k.scratch, k.argument(i)) : k.argument(i)));
    const emitLevel = (level: number): void => {
      if (level === loops.length) {
        const indexOf = (name: Name): number => places.length + names.indexOf(name);
        body(
          k,
          cursors,
          (name) => k.argument(indexOf(name)),
          (name) => k.argumentAddress(indexOf(name)),
        );
        return;
      }
      const first = firstLoop + level * (1 + places.length);
      k.repeat(k.argument(first), () => {
        emitLevel(level + 1);
        for (const [i, cursor] of cursors.entries()) k.word.advance(cursor, k.argument(first + 1 + i));
      });
    };
    emitLevel(0);
  };

  return { key: `${key} loops=${loops.length} scratch=${inScratch.map(Number).join("")}`, emit };
}

/** `count` pieces of one size, from `start`. */
export interface TileRun {
  readonly start: number;
  readonly count: number;
  readonly size: number;
}

/** Covers an extent with pieces of this size, and then one smaller piece if need be. */
export function tilesAndTail(extent: number, size: number): TileRun[] {
  const count = Math.floor(extent / size);
  const rest = extent % size;
  const runs = count > 0 && size > 0 ? [{ start: 0, count, size }] : [];
  if (rest > 0) runs.push({ start: count * size, count: 1, size: rest });
  return runs;
}

export function times<T>(count: number, make: (index: number) => T): T[] {
  const made: T[] = [];
  for (let index = 0; index + 1 <= count; index++) made.push(make(index));
  return made;
}

/** New registers for `count` addresses, `step` bytes apart. */
export function stridedPointers(k: Emitter, first: Word, step: Word, count: number): Word[] {
  const words = [k.word.of(first)];
  while (words.length < count) words.push(k.word.add(words[words.length - 1], step));
  return words;
}

/** An address, and the bytes by which each round of a loop moves it. A step that is a function holds no register. */
export type Induction = readonly [start: Word, step: WordLike | (() => Word)];

/** Repeats the body with a cursor for each walk, which it must leave as it is. */
export function pointerLoop(
  k: Emitter,
  count: WordLike,
  walks: readonly Induction[],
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
export function vectorLoop(
  k: Emitter,
  size: number,
  pieceVectors: number,
  walks: readonly Induction[],
  body: (cursors: Word[], vectors: { lanes: number }[]) => void,
): void {
  const { lanes } = k.target;
  let cursors = walks.map(([start]) => start);
  for (const run of tilesAndTail(size, pieceVectors * lanes)) {
    const vectors = times(Math.ceil(run.size / lanes), (i) => ({ lanes: Math.min(lanes, run.size - i * lanes) }));
    const isLast = run.start + run.size === size;
    if (isLast) body(cursors, vectors);
    else cursors = pointerLoop(k, run.count, walks, (each) => body(each, vectors));
  }
}

/** Emits `steps(group)` for each whole group in `count`, and `steps(1)` for the rest. `group` is a power of two. */
export function unrolledLoop(k: Emitter, count: WordLike, group: number, steps: (count: number) => void): void {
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
export function ceilDiv(k: Emitter, count: Word, size: number): Word {
  return k.word.shiftRight(k.word.add(count, size - 1), Math.log2(size));
}

/** Combines pairwise, which makes the shortest chain. */
export function treeReduce<T>(items: readonly T[], combine: (a: T, b: T) => T): T {
  if (items.length === 1) return items[0];
  const half = Math.ceil(items.length / 2);
  return combine(treeReduce(items.slice(0, half), combine), treeReduce(items.slice(half), combine));
}
