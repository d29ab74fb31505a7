import type { Address, Emitter, Word } from "./language/emitter.js";
import { type Argument, type Call, offsetBy, type Pointer } from "./task.js";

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

export function nestCall<Name extends string>({ key, places, loops, values, body }: Nest<Name>): Call {
  const names = Object.keys(values) as Name[];
  const inScratch = places.map((place) => typeof place === "number");
  const firstLoop = places.length + names.length;

  const args: Argument[] = [...places];
  for (const name of names) args.push(values[name]);
  for (const [level, { count, steps }] of loops.entries()) {
    const inner = loops.at(level + 1);
    args.push(count);
    // Each step also undoes the loop within, so that one register for each place serves every level.
    for (const [place, step] of steps.entries()) args.push(step - (inner ? inner.count * inner.steps[place] : 0));
  }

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

  return {
    kernel: { key: `${key} loops=${loops.length} scratch=${inScratch.map(Number).join("")}`, emit },
    args,
  };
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
  const runs = [
    { start: 0, count, size },
    { start: count * size, count: 1, size: extent % size },
  ];
  return runs.filter((run) => run.count > 0 && run.size > 0);
}

export function times<T>(count: number, make: (index: number) => T): T[] {
  return Array.from({ length: count }, (_, index) => make(index));
}

/** New registers for `count` addresses, `step` bytes apart. */
export function spaced(k: Emitter, first: Word, step: Word, count: number): Word[] {
  const words = [k.word.of(first)];
  while (words.length < count) words.push(k.word.add(words[words.length - 1], step));
  return words;
}
