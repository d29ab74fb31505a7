/** Encoders work on one block in each lane, so that what a block needs (a peak, a sum) takes no step across lanes. */
import { bytesFor, LAYOUTS, type QuantizedDType } from "../../dtypes/layout.js";
import {
  type Address,
  at,
  CACHE_LINE,
  type Emitter,
  type FloatElement,
  type Floats,
  type Ints,
  type Word,
} from "../language/emitter.js";
import { floatBits } from "../task.js";

export interface BlockEncoder {
  /** Nanoseconds a value, roughly. */
  readonly cost: number;
  /** How many vectors it keeps in scratch memory, after the values. */
  readonly spareVectors: number;
  emit(k: Emitter, blocks: LaneBlocks): void;
}

/** The least magnitude that rounds to an infinite f16. */
const F16_OVERFLOW = 65520;
/** Blocks are read side by side, in an order that the processor does not foresee. */
const BYTES_AHEAD = 4096;

/** As integers, magnitudes keep their order, and a NaN is the greatest of all. */
export function magnitudeBits({ i32 }: Emitter, value: Floats): Ints {
  return i32.and(i32.bitsOf(value), 0x7fffffff);
}

/** 1 / scale, or 0 where that overflows, so that a block of zeros or subnormals encodes as zeros. */
export function reciprocal({ f32 }: Emitter, scale: Floats): Floats {
  const inverse = f32.div(1, scale);
  return f32.select(f32.compare(f32.abs(inverse), "lt", Number.POSITIVE_INFINITY), inverse, 0);
}

/** Puts four values of 0 to 255 in each lane, the first lowest. */
export function packBytes({ i32 }: Emitter, byteAt: (index: number) => Ints): Ints {
  return [1, 2, 3].reduce((word, index) => i32.or(word, i32.shiftLeft(byteAt(index), 8 * index)), byteAt(0));
}

/** Emits the body for each of the first lanes that could not be encoded. */
export function forEachFault(k: Emitter, faults: Ints, lanes: number, body: (fault: Word) => void): void {
  k.i32.store("i32", at(k.scratch), faults);
  for (let lane = 0; lane < lanes; lane++) {
    const fault = k.word.load(at(k.scratch, 4 * lane));
    k.when([fault, "ne", 0], () => body(fault));
  }
}

/** Up to a vector's worth of adjacent blocks, on their way to `out`. Their values lie in scratch memory, transposed. */
export class LaneBlocks {
  readonly #k: Emitter;
  readonly #dtype: QuantizedDType;
  readonly #count: number;
  readonly #out: Word;
  readonly #faults: Ints;

  /** @param faults A register that gathers the lanes which could not be encoded. */
  constructor(k: Emitter, dtype: QuantizedDType, count: number, out: Word, faults: Ints) {
    this.#k = k;
    this.#dtype = dtype;
    this.#count = count;
    this.#out = out;
    this.#faults = faults;
  }

  /** Where the vector with this index lies, counted from the start of the scratch memory or from `base`. */
  slot(index: number, base: Word = this.#k.scratch): Address {
    return at(base, index * this.#k.target.lanes * 4);
  }

  value(index: number, base?: Word): Floats {
    return this.#k.f32.load("f32", this.slot(index, base));
  }

  /** Moves a pointer into the scratch memory on by this many vectors. */
  skip(base: Word, vectors: number): void {
    this.#k.word.advance(base, this.slot(vectors).offset);
  }

  /** Fills the scratch memory. Lanes without a block repeat the last one. */
  load(element: FloatElement, source: Word): void {
    const { f32, word, target, prefetch } = this.#k;
    const { blockLength } = LAYOUTS[this.#dtype];
    const [from, to] = [word.of(source), word.of(this.#k.scratch)];
    const ahead = word.add(source, BYTES_AHEAD);
    this.#k.repeat(blockLength / target.lanes, () => {
      const rows = Array.from({ length: target.lanes }, (_, lane) =>
        f32.load(element, at(from, bytesFor(element, Math.min(lane, this.#count - 1) * blockLength))),
      );
      for (let line = 0; line < rows.length * bytesFor(element, target.lanes); line += CACHE_LINE)
        prefetch(at(ahead, line));
      word.advance(ahead, rows.length * bytesFor(element, target.lanes));
      for (const [index, column] of f32.transpose(rows).entries()) f32.store("f32", this.slot(index, to), column);
      word.advance(from, bytesFor(element, target.lanes));
      this.skip(to, target.lanes);
    });
  }

  /** Fails the kernel, when it ends, if any lane's magnitude is NaN or reaches the limit. */
  requireBelow(value: Floats, limit: number): void {
    const { i32 } = this.#k;
    const isBeyond = i32.compare(magnitudeBits(this.#k, value), "gt", floatBits(limit) - 1);
    this.#k.set(this.#faults, i32.or(this.#faults, isBeyond));
  }

  /** Writes an f16 at this offset of each block, and requires that it fits. */
  storeScale(offset: number, scale: Floats): void {
    this.requireBelow(scale, F16_OVERFLOW);
    const access = { lanes: this.#count, stride: LAYOUTS[this.#dtype].blockBytes };
    this.#k.f32.store("f16", at(this.#out, offset), scale, access);
  }

  /** Writes `count` words of 32 bits, from this offset of each block. */
  storeWords(offset: number, count: number, wordAt: (index: number) => Ints): void {
    const { f32, target } = this.#k;
    const { blockBytes } = LAYOUTS[this.#dtype];
    for (let first = 0; first < count; first += target.lanes) {
      const lanes = Math.min(target.lanes, count - first);
      const words = Array.from({ length: lanes }, (_, index) => f32.fromBits(wordAt(first + index)));
      const rows = f32.transpose(Array.from({ length: target.lanes }, (_, index) => words[index % lanes]));
      for (const [block, row] of rows.slice(0, this.#count).entries()) {
        f32.store("f32", at(this.#out, block * blockBytes + offset + 4 * first), row, { lanes });
      }
    }
  }
}

/** Blocks of 32 values with one scale. Each step rounds as the plain encoders do, so the bytes are the same. */

export const q8_0: BlockEncoder = {
  cost: 0.4,
  spareVectors: 0,
  emit(k, blocks) {
    const { f32, i32 } = k;
    let peak = magnitudeBits(k, blocks.value(0));
    for (let i = 1; i < 32; i++) peak = i32.max(peak, magnitudeBits(k, blocks.value(i)));
    const scale = f32.div(f32.fromBits(peak), 127);
    blocks.storeScale(0, scale);
    const inverse = reciprocal(k, scale);
    const code = (i: number): Ints => {
      const scaled = f32.mul(blocks.value(i), inverse);
      // With the sign of the value, the float just below a half carries halves away from zero, and nothing less.
      const nudge = f32.fromBits(i32.or(i32.and(i32.bitsOf(scaled), 0x80000000), 0x3effffff));
      return i32.and(i32.fromFloats(f32.round(f32.add(scaled, nudge), "zero")), 255);
    };
    blocks.storeWords(2, 8, (word) => packBytes(k, (byte) => code(4 * word + byte)));
  },
};

export const q4_0: BlockEncoder = {
  cost: 0.4,
  spareVectors: 0,
  emit(k, blocks) {
    const { f32, i32 } = k;
    let peak = blocks.value(0);
    let greatest = magnitudeBits(k, peak);
    for (let i = 1; i < 32; i++) {
      const value = blocks.value(i);
      const magnitude = magnitudeBits(k, value);
      peak = f32.select(i32.compare(magnitude, "gt", greatest), value, peak);
      greatest = i32.max(greatest, magnitude);
    }
    const scale = f32.mul(peak, -1 / 8);
    blocks.storeScale(0, scale);
    const inverse = reciprocal(k, scale);
    const code = (i: number): Ints =>
      i32.min(i32.fromFloats(f32.round(f32.add(f32.mul(blocks.value(i), inverse), 8.5), "zero")), 15);
    const pair = (i: number): Ints => i32.or(code(i), i32.shiftLeft(code(i + 16), 4));
    blocks.storeWords(2, 4, (word) => packBytes(k, (byte) => pair(4 * word + byte)));
  },
};
