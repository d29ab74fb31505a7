/**
 * What the sorting kernels sort. Each element becomes an item: a key whose order as signed integers is the order
 * wanted, and then the element's index. So one set of kernels serves every dtype, in both directions.
 *
 * A few items are sorted by rank, with no branch on the data, and many by an LSD radix sort. Both are stable.
 */
import { bytesFor, type PlainDType } from "../../dtypes/layout.js";
import {
  type Address,
  at,
  CACHE_LINE,
  type Emitter,
  type Ints,
  type Target,
  type Word,
  type WordLike,
} from "../language/emitter.js";
import { ceilDiv, pointerLoop, times, unrolledLoop } from "../loops.js";

export interface SortOrder {
  readonly dtype: PlainDType;
  readonly descending: boolean;
}

/** A key in each lane: one word, or for a 64-bit dtype two, the low one first. */
export type Keys = readonly Ints[];

/** A digit of the radix sort is one byte of a key. */
export const BUCKETS = 256;
export const COUNTERS_BYTES = 4 * BUCKETS;

/** How many items a scalar loop takes at once. Their addresses must fit the word registers. */
const BATCH = 4;
const MAX_WORD = 2 ** 31 - 1;
const SIGN_BIT = -(2 ** 31);
/** The top word of infinity. */
const INFINITY_BITS: Partial<Record<PlainDType, number>> = {
  f16: 0x7c00,
  bf16: 0x7f80,
  f32: 0x7f800000,
  f64: 0x7ff00000,
};

export const digitCount = (dtype: PlainDType): number => bytesFor(dtype, 1);
export const keyWords = (dtype: PlainDType): number => Math.ceil(digitCount(dtype) / 4);
export const itemBytes = (dtype: PlainDType): number => 4 * (keyWords(dtype) + 1);

/** Up to this many items, comparing all pairs in vectors is faster than the radix sort's passes over its counters. */
export const maxRankSort = ({ lanes }: Target): number => 24 * lanes;

/** Emits the operations on the items of one order. */
export class Items {
  readonly k: Emitter;
  readonly bytes: number;
  readonly digits: number;
  readonly #order: SortOrder;
  readonly #words: number;

  constructor(k: Emitter, order: SortOrder) {
    this.k = k;
    this.bytes = itemBytes(order.dtype);
    this.digits = digitCount(order.dtype);
    this.#order = order;
    this.#words = keyWords(order.dtype);
  }

  /** The keys of contiguous elements. Those of a narrow dtype stay within its signed range. */
  keysOf({ base, offset }: Address, lanes = this.k.target.lanes): Keys {
    const { i32 } = this.k;
    const { dtype, descending } = this.#order;
    const element = dtype === "bool" ? "u8" : this.digits === 1 ? "i8" : this.digits === 2 ? "i16" : "i32";
    const access = { lanes, stride: this.digits };
    let words = times(this.#words, (word) => i32.load(element, at(base, offset + 4 * word), access));
    const infinity = INFINITY_BITS[dtype];
    if (infinity !== undefined) words = this.#orderFloats(words, infinity);
    if (dtype === "bool") words = [i32.min(words[0], 1)];
    return words.map((word, i) => {
      // A low word is unsigned, until its top bit is flipped.
      const flipped = (i < this.#words - 1 ? SIGN_BIT : 0) ^ (descending ? -1 : 0);
      return flipped === 0 ? word : i32.xor(word, flipped);
    });
  }

  /** Sign and magnitude become two's complement, so that -0 equals 0. Every NaN becomes the largest integer. */
  #orderFloats(words: readonly Ints[], infinity: number): Ints[] {
    const { i32 } = this.k;
    const largest = 2 ** (8 * Math.min(4, this.digits) - 1) - 1;
    const top = words[words.length - 1];
    const [sign, magnitude] = [i32.shiftRightSigned(top, 31), i32.and(top, largest)];
    const negated = (word: Ints, carry: Ints): Ints => i32.sub(i32.xor(word, sign), carry);
    if (words.length === 1) {
      return [i32.select(i32.compare(magnitude, "gt", infinity), largest, negated(magnitude, sign))];
    }
    const isLowZero = i32.compare(words[0], "eq", 0);
    const isNan = i32.compare(magnitude, "gt", i32.sub(infinity - 1, isLowZero));
    const high = i32.select(isNan, largest, negated(magnitude, i32.and(sign, isLowZero)));
    return [i32.or(negated(words[0], sign), isNan), high];
  }

  /** A mask of the lanes in which `a` sorts before `b`, or equals it and `onTie` is set. */
  precedes(a: Keys, b: Keys, onTie?: Ints): Ints {
    const { i32 } = this.k;
    let mask = onTie;
    for (const [i, word] of a.entries()) {
      const isLess = i32.compare(word, "lt", b[i]);
      mask = mask ? i32.or(isLess, i32.and(i32.compare(word, "eq", b[i]), mask)) : isLess;
    }
    return mask as Ints;
  }

  min(a: Keys, b: Keys): Keys {
    const { i32 } = this.k;
    if (a.length === 1) return [i32.min(a[0], b[0])];
    const isLess = this.precedes(a, b);
    return a.map((word, i) => i32.select(isLess, word, b[i]));
  }

  /** Keys that no other follows. */
  largest(): Keys {
    return times(this.#words, () => this.k.i32.of(MAX_WORD));
  }

  /** The keys of a vector's worth of items. */
  load(first: Word): Keys {
    return times(this.#words, (word) => this.k.i32.load("i32", at(first, 4 * word), { stride: this.bytes }));
  }

  broadcast({ base, offset }: Address): Keys {
    return times(this.#words, (word) => this.k.i32.broadcast("i32", at(base, offset + 4 * word)));
  }

  /** Stores keys, and then their indices if those are given too. */
  store(first: Word, words: readonly Ints[], lanes?: number): void {
    for (const [i, word] of words.entries()) {
      this.k.i32.store("i32", at(first, 4 * i), word, { stride: this.bytes, lanes });
    }
  }

  indexAt(item: Word): Word {
    return this.k.word.load(at(item, this.bytes - 4));
  }

  itemAt(first: Word, index: Word): Word {
    return this.k.word.add(first, this.k.word.mul(index, this.bytes));
  }

  move(from: Address, to: Word): void {
    const { word } = this.k;
    for (let i = 0; i < this.bytes; i += 4) word.store(at(to, i), word.load(at(from.base, from.offset + i)));
  }

  /**
   * Makes items of `vectors` whole vectors of elements and `tail` more, whose indices start at `first`. With `unsigned`,
   * no digit of their keys is signed, so they serve only a radix sort.
   */
  fill(to: Word, elements: Word, first: Word, vectors: Word, tail: number, unsigned = false): void {
    const { k } = this;
    const topBit = 2 ** (8 * Math.min(4, this.digits) - 1);
    const keysOf = (from: Word, lanes?: number): Keys =>
      this.keysOf(at(from), lanes).map((word) => (unsigned ? k.i32.xor(word, topBit) : word));
    const { lanes } = k.target;
    const indices = k.i32.add(k.i32.fromWord(first), k.i32.ofLanes(times(lanes, (lane) => lane)));
    const cursors = [
      [elements, lanes * this.digits],
      [to, lanes * this.bytes],
    ] as const;
    const [from, rest] = pointerLoop(k, vectors, cursors, ([from, item]) => {
      this.store(item, [...keysOf(from), indices]);
      k.set(indices, k.i32.add(indices, lanes));
    });
    if (tail > 0) this.store(rest, [...keysOf(from, tail), indices], tail);
  }

  /** Whether a digit is the top of a word, and so is signed. */
  isSigned(digit: number): boolean {
    return digit % 4 === 3 || digit === this.digits - 1;
  }
}

/** The counter for the digit at this address. */
function counterOf({ word }: Emitter, digit: Address, counters: Address): Address {
  return at(word.add(counters.base, word.mul(word.loadByte(digit), 4)), counters.offset);
}

/**
 * Visits `count` items, a few at a time. A load may have to wait for the addresses of all earlier stores, so `visit`
 * should work out the addresses for all of its items before it stores to any.
 */
function forEachBatch(
  { k, bytes }: Items,
  from: Word,
  count: Word,
  size: number,
  visit: (batch: Address[]) => void,
): void {
  const cursor = k.word.of(from);
  unrolledLoop(k, count, size, (steps) => {
    visit(times(steps, (i) => at(cursor, i * bytes)));
    k.word.advance(cursor, steps * bytes);
  });
}

/** Adds one to a counter, and returns its old value. */
function increment({ word }: Emitter, counter: Address): Word {
  const old = word.load(counter);
  word.store(counter, word.add(old, 1));
  return old;
}

/** Counts the values of adjacent digits, in `BUCKETS` counters for each. `from` points at the first item's first. */
export function countDigits(items: Items, from: Word, count: Word, digits: number, counters: Word): void {
  const { k } = items;
  const vectorBytes = 4 * k.target.lanes;
  const zero = k.i32.of(0);
  pointerLoop(k, (digits * COUNTERS_BYTES) / vectorBytes, [[counters, vectorBytes]], ([counter]) =>
    k.i32.store("i32", at(counter), zero),
  );
  forEachBatch(items, from, count, Math.ceil(BATCH / digits), (batch) => {
    const addresses = batch.flatMap(({ base, offset }) =>
      times(digits, (digit) => counterOf(k, at(base, offset + digit), at(counters, digit * COUNTERS_BYTES))),
    );
    for (const counter of addresses) increment(k, counter);
  });
}

interface RadixPass {
  readonly from: Word;
  readonly to: Word;
  readonly count: Word;
  readonly digit: WordLike;
  /** Each counter holds the position in `to` of its bucket's next item. */
  readonly counters: Word;
  /** Whether `to` is too large for the caches. The hardware cannot prefetch as many streams as there are buckets. */
  readonly prefetches?: boolean;
}

export function scatterByDigit(items: Items, { from, to, count, digit, counters, prefetches }: RadixPass): void {
  const { k } = items;
  forEachBatch(items, from, count, BATCH, (batch) => {
    const first = typeof digit === "number" ? at(batch[0].base, digit) : at(k.word.add(batch[0].base, digit));
    const destinations = batch
      .map(({ offset }) => counterOf(k, at(first.base, first.offset + offset), at(counters)))
      .map((counter) => items.itemAt(to, increment(k, counter)));
    for (const [i, destination] of destinations.entries()) {
      if (prefetches) k.prefetchForWrite(at(destination, CACHE_LINE));
      items.move(batch[i], destination);
    }
  });
}

/** Two lists with room for whole vectors of items, and working memory of `COUNTERS_BYTES` for each digit. */
export interface SortBuffers {
  /** Holds the items. A sort leaves them in either list, and swaps the two registers so that this is the one. */
  readonly list: Word;
  readonly spare: Word;
  readonly counters: Word;
}

function swapLists(k: Emitter, { list, spare }: SortBuffers): void {
  const old = k.word.of(list);
  k.set(list, spare);
  k.set(spare, old);
}

/** `count` is above zero. */
export function radixSort(items: Items, buffers: SortBuffers, count: Word): void {
  const { k } = items;
  countDigits(items, buffers.list, count, items.digits, buffers.counters);
  for (let digit = 0; digit < items.digits; digit++) {
    const counters = k.word.add(buffers.counters, digit * COUNTERS_BYTES);
    // A digit that all keys share needs no pass, as with small integers.
    k.when([k.word.load(counterOf(k, at(buffers.list, digit), at(counters))), "lt", count], () => {
      const start = k.word.of(0);
      for (const half of items.isSigned(digit) ? [1, 0] : [0, 1]) {
        pointerLoop(k, BUCKETS / 8, [[k.word.add(counters, (half * COUNTERS_BYTES) / 2), 16]], ([four]) => {
          for (let offset = 0; offset < 16; offset += 4) {
            const size = k.word.load(at(four, offset));
            k.word.store(at(four, offset), start);
            k.word.advance(start, size);
          }
        });
      }
      scatterByDigit(items, { from: buffers.list, to: buffers.spare, count, digit, counters });
      swapLists(k, buffers);
    });
  }
}

/** An item's rank, which is its sorted position, is the number of items that precede it. Each lane counts for one. */
export function rankSort(items: Items, buffers: SortBuffers, count: Word): void {
  const { k } = items;
  const { i32, word } = k;
  const { lanes } = k.target;
  const { list, spare, counters } = buffers;
  const step = lanes * items.bytes;
  const vectors = ceilDiv(k, count, lanes);
  // Padding comes last even if it ties, since the sort is stable.
  k.when([word.mul(vectors, lanes), "gt", count], () => items.store(items.itemAt(list, count), items.largest()));

  const inductions = [
    [list, step],
    [word.of(0), 1],
  ] as const;
  pointerLoop(k, vectors, inductions, ([own, before]) => {
    const keys = items.load(own);
    // Earlier items win ties, so all of them are counted, less those that are strictly larger. A set mask is -1.
    const rank = i32.fromWord(word.mul(before, lanes));
    const tally = (others: Word, add: (other: Keys, lane: number) => Ints): void => {
      for (let lane = 0; lane < lanes; lane++) k.set(rank, add(items.broadcast(at(others, lane * items.bytes)), lane));
    };
    const lanesAfter = (lane: number): Ints => i32.ofLanes(times(lanes, (each) => (each > lane ? -1 : 0)));
    pointerLoop(k, before, [[list, step]], ([earlier]) =>
      tally(earlier, (other) => i32.add(rank, items.precedes(keys, other))),
    );
    tally(own, (other, lane) => i32.sub(rank, items.precedes(other, keys, lanesAfter(lane))));
    pointerLoop(k, word.sub(word.sub(vectors, before), 1), [[word.add(own, step), step]], ([later]) =>
      tally(later, (other) => i32.sub(rank, items.precedes(other, keys))),
    );
    i32.store("i32", at(counters), i32.mul(rank, items.bytes));
    for (let first = 0; first < lanes; first += BATCH) {
      const destinations = times(BATCH, (i) => word.add(spare, word.load(at(counters, 4 * (first + i)))));
      for (const [i, destination] of destinations.entries())
        items.move(at(own, (first + i) * items.bytes), destination);
    }
  });
  swapLists(k, buffers);
}
