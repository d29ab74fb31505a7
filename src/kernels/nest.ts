import type { Address, Emitter, Word } from "./language/emitter.js";
import { type Argument, type Call, type Kernel, offsetBy, type Pointer } from "./task.js";

/** A pointer, or so many bytes into the thread's scratch memory. */
export type Place = Pointer | number;

export function moved(place: Place, bytes: number): Place {
  return typeof place === "number" ? place + bytes : offsetBy(place, bytes);
}

export interface Loop {
  readonly count: number;
  /** The bytes by which an iteration moves each place. */
  readonly steps: readonly number[];
}

/** Loops that walk some places round a body. Only the key and the number of loops shape the code. */
export interface Nest<Name extends string> {
  readonly key: string;
  readonly places: readonly Place[];
  /** Outermost first. */
  readonly loops: readonly Loop[];
  readonly values: Readonly<Record<Name, number>>;
  /** Must leave the cursors as they are. */
  body(k: Emitter, cursors: readonly Word[], value: (name: Name) => Word, address: (name: Name) => Address): void;
}

/** A kernel, and the first nest that needed it. */
interface Variant {
  readonly nest: Pick<Nest<string>, "places" | "loops">;
  readonly kernel: Kernel;
}

/** By the nests' keys. */
let shared: Map<string, Variant[]> | undefined;

/**
 * Lets the calls that `plan` makes, which must all be for one target, share their kernels. A plan has thousands of
 * calls, and a kernel for each would keep all that went into that call alive.
 */
export function sharingKernels<T>(plan: () => T): T {
  const outer = shared;
  shared = new Map();
  try {
    return plan();
  } finally {
    shared = outer;
  }
}

export function nestCall<Name extends string>(nest: Nest<Name>): Call {
  const { places, loops, values } = nest;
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

function sharedKernel<Name extends string>(nest: Nest<Name>, byKey: Map<string, Variant[]>): Kernel {
  const { key, places, loops } = nest;
  const variants = byKey.get(key) ?? [];
  const known = variants.find(
    ({ nest: other }) =>
      other.loops.length === loops.length &&
      other.places.length === places.length &&
      other.places.every((place, i) => typeof place === typeof places[i]),
  );
  if (known) return known.kernel;
  const kernel = nestKernel(nest);
  byKey.set(key, [...variants, { nest, kernel }]);
  return kernel;
}

function nestKernel<Name extends string>({ key, places, loops, values, body }: Nest<Name>): Kernel {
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
export interface Run {
  readonly start: number;
  readonly count: number;
  readonly size: number;
}

/** Covers an extent with pieces of this size, and then one smaller piece if need be. */
export function wholeAndRest(extent: number, size: number): Run[] {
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
export function spaced(k: Emitter, first: Word, step: Word, count: number): Word[] {
  const words = [k.word.of(first)];
  while (words.length < count) words.push(k.word.add(words[words.length - 1], step));
  return words;
}
