// Loops for kernel authors. A loop nest is a kernel call whose outer loops are run-time arguments, so that one kernel
// serves every shape. The other helpers emit the usual inner loops: over pointers, over vectors, and unrolled.
import { roundUp } from "../base/math.js";
import type { Address, Emitter, LoopOptions, Word, WordLike } from "./language/emitter.js";
import { type Argument, type Call, type Kernel, offsetBy, type Pointer } from "./task.js";

/** A pointer, or a byte offset into the thread's scratch memory. */
export type MemoryRef = Pointer | number;

export function offsetRef(ref: MemoryRef, bytes: number): MemoryRef {
  return typeof ref === "number" ? ref + bytes : offsetBy(ref, bytes);
}

interface NestLoop {
  readonly count: number;
  /** The bytes by which an iteration advances each pointer. */
  readonly steps: readonly number[];
}

/** Nested loops that advance pointers. The code depends only on the key, and on how many loops and pointers there are. */
export interface LoopNest<Name extends string> {
  readonly key: string;
  readonly pointers: readonly MemoryRef[];
  /** Outermost first. */
  readonly loops: readonly NestLoop[];
  readonly values: Readonly<Record<Name, number>>;
  /** Must not modify the cursors. `value` loads one of `values`, and `address` gives where it is stored. */
  body(k: Emitter, cursors: readonly Word[], value: (name: Name) => Word, address: (name: Name) => Address): void;
}

/** A kernel, and the first nest that needed it. */
interface CachedKernel {
  readonly nest: Pick<LoopNest<string>, "pointers" | "loops">;
  readonly kernel: Kernel;
}

/** Keyed by `LoopNest.key`. Set only inside `withSharedKernels`. */
let shared: Map<string, CachedKernel[]> | undefined;

/**
 * Makes the calls built in `plan`, which must all be for one target, share their `Kernel` objects. A plan has thousands
 * of calls, and a closure for each would keep alive everything that went into the call.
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
  const { pointers, loops, values } = nest;
  const args = (pointers as readonly Argument[]).concat(Object.values<number>(values));
  for (let i = 0; i < pointers.length; i++) args.push(typeof pointers[i] === "number" ? 1 : 0);
  for (let level = 0; level < loops.length; level++) {
    const { count, steps } = loops[level];
    const inner = loops.at(level + 1);
    args.push(count);
    // Each step also rewinds the inner loop, so that one register per pointer serves every level.
    for (let i = 0; i < steps.length; i++) args.push(steps[i] - (inner ? inner.count * inner.steps[i] : 0));
  }
  return { kernel: shared ? sharedKernel(nest, shared) : nestKernel(nest), args };
}

function sharedKernel<Name extends string>(nest: LoopNest<Name>, byKey: Map<string, CachedKernel[]>): Kernel {
  const { key, pointers, loops } = nest;
  const variants = byKey.get(key) ?? [];
  const known = variants.find(
    ({ nest: other }) => other.loops.length === loops.length && other.pointers.length === pointers.length,
  );
  if (known) return known.kernel;
  const kernel = nestKernel(nest);
  byKey.set(key, [...variants, { nest, kernel }]);
  return kernel;
}

function nestKernel<Name extends string>({ key, pointers, loops, values, body }: LoopNest<Name>): Kernel {
  const names = Object.keys(values) as Name[];
  // After the values comes a flag for each pointer, which is 1 if it is an offset into scratch memory.
  const firstFlag = pointers.length + names.length;
  const firstLoop = firstFlag + pointers.length;

  const emit = (k: Emitter): void => {
    const cursors = pointers.map((_, i) => k.word.add(k.word.mul(k.argument(firstFlag + i), k.scratch), k.argument(i)));
    const emitLevel = (level: number): void => {
      if (level === loops.length) {
        const indexOf = (name: Name): number => pointers.length + names.indexOf(name);
        const value = (name: Name): Word => k.argument(indexOf(name));
        body(k, cursors, value, (name) => k.argumentAddress(indexOf(name)));
        return;
      }
      const first = firstLoop + level * (1 + pointers.length);
      k.repeat(k.argument(first), () => {
        emitLevel(level + 1);
        for (const [i, cursor] of cursors.entries()) k.word.advance(cursor, k.argument(first + 1 + i));
      });
    };
    emitLevel(0);
  };

  return { key: `${key} loops=${loops.length} pointers=${pointers.length}`, emit };
}

/** `count` tiles of one size, from `start`. */
export interface TileRun {
  readonly start: number;
  readonly count: number;
  readonly size: number;
}

/** Covers an extent with whole tiles of this size, and then one smaller tile if need be. */
export function tilesAndTail(extent: number, size: number): TileRun[] {
  const count = Math.floor(extent / size);
  const rest = extent % size;
  const runs = count > 0 && size > 0 ? [{ start: 0, count, size }] : [];
  if (rest > 0) runs.push({ start: count * size, count: 1, size: rest });
  return runs;
}

/** `tilesAndTail`, but a tail of one vector has too few accumulators to hide latency, so the last two are evened out. */
export function evenTiles(extent: number, size: number, lanes: number): TileRun[] {
  const rest = extent % size;
  if (extent < size || rest === 0 || rest > lanes || size <= 2 * lanes) return tilesAndTail(extent, size);
  const start = extent - rest - size;
  const half = roundUp((size + rest) / 2, lanes);
  const last = tilesAndTail(size + rest, half).map((run) => ({ ...run, start: start + run.start }));
  return [...tilesAndTail(start, size), ...last];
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

/** An induction variable: its start and its step. A step given as a function is reloaded, and holds no register. */
export type Induction = readonly [start: Word, step: WordLike | (() => Word)];

export const induction = (...variable: Induction): Induction => variable;

/** Loops with a cursor for each induction variable, which the body must not modify. Returns the final cursors. */
export function pointerLoop(
  k: Emitter,
  count: WordLike,
  inductions: readonly Induction[],
  body: (cursors: Word[]) => void,
  options?: LoopOptions,
): Word[] {
  const cursors = inductions.map(([start]) => k.word.of(start));
  const iteration = (): void => {
    body(cursors);
    for (const [i, [, step]] of inductions.entries()) {
      k.word.advance(cursors[i], typeof step === "function" ? step() : step);
    }
  };
  k.repeat(count, iteration, options);
  return cursors;
}

/** Loops over `size` elements, `unroll` vectors at a time, and then a tail. The body gets each vector's live lanes. */
export function vectorLoop(
  k: Emitter,
  size: number,
  unroll: number,
  inductions: readonly Induction[],
  body: (cursors: Word[], vectors: { lanes: number }[]) => void,
): void {
  const { lanes } = k.target;
  let cursors = inductions.map(([start]) => start);
  for (const run of tilesAndTail(size, unroll * lanes)) {
    const vectors = times(Math.ceil(run.size / lanes), (i) => ({ lanes: Math.min(lanes, run.size - i * lanes) }));
    const isLast = run.start + run.size === size;
    if (isLast) body(cursors, vectors);
    else cursors = pointerLoop(k, run.count, inductions, (each) => body(each, vectors));
  }
}

/** Emits `steps(unroll)` for the main loop, and `steps(1)` for the remainder. `unroll` is a power of two. */
export function unrolledLoop(k: Emitter, count: WordLike, unroll: number, steps: (count: number) => void): void {
  if (typeof count === "number") {
    k.repeat(Math.floor(count / unroll), () => steps(unroll));
    k.repeat(count % unroll, () => steps(1));
    return;
  }
  const trips = k.word.shiftRight(count, Math.log2(unroll));
  k.repeat(trips, () => steps(unroll));
  k.repeat(k.word.sub(count, k.word.mul(trips, unroll)), () => steps(1));
}

/** `size` is a power of two. */
export function ceilDiv(k: Emitter, count: Word, size: number): Word {
  return k.word.shiftRight(k.word.add(count, size - 1), Math.log2(size));
}

/** Combines pairwise, which gives the shortest dependency chain. */
export function treeReduce<T>(items: readonly T[], combine: (a: T, b: T) => T): T {
  if (items.length === 1) return items[0];
  const half = Math.ceil(items.length / 2);
  return combine(treeReduce(items.slice(0, half), combine), treeReduce(items.slice(half), combine));
}
