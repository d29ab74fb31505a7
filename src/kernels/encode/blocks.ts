// Quantising kernels work on one block in each SIMD lane, so that a block's absmax or sum needs no horizontal
// reduction. A vector's worth of adjacent blocks is transposed into scratch memory, where slot i holds value i of every
// block. An encoder reads the slots, and its packed words are transposed back on the way out. The q8_0 and q4_0
// encoders here round as the scalar ones in dtypes/blocks/linear.ts do, and give the same bytes.
import { bytesFor, LAYOUTS, type QuantizedDType } from "../../dtypes/layout.js";
import {
  type Address,
  at,
  type Emitter,
  type FloatElement,
  type Floats,
  type Ints,
  type Word,
} from "../language/emitter.js";
import { floatBits } from "../task.js";

export interface BlockEncoder {
  /** Approximate nanoseconds a value, for sizing tasks. */
  readonly cost: number;
  /** The scratch slots that the encoder needs after the values. */
  readonly extraSlots: number;
  emit(k: Emitter, blocks: LaneBlocks): void;
}

/** The smallest magnitude that overflows f16. */
const F16_OVERFLOW = 65520;
/** Reads are interleaved across blocks, which defeats the hardware prefetcher. */
const PREFETCH_BYTES = 4096;

/** The bits of |value|. As integers they keep their order, and a NaN is the largest. */
function magnitudeBits({ i32 }: Emitter, value: Floats): Ints {
  return i32.and(i32.bitsOf(value), 0x7fffffff);
}

/** 1 / scale, or 0 where that overflows, so that a block of zeros or subnormals encodes as zeros. */
export function reciprocal({ f32 }: Emitter, scale: Floats): Floats {
  const inverse = f32.div(1, scale);
  return f32.select(f32.compare(f32.abs(inverse), "lt", Number.POSITIVE_INFINITY), inverse, 0);
}

/** Packs four values of 0 to 255 into each lane, little-endian. */
export function packBytes({ i32 }: Emitter, byteAt: (index: number) => Ints): Ints {
  return [1, 2, 3].reduce((word, index) => i32.or(word, i32.shiftLeft(byteAt(index), 8 * index)), byteAt(0));
}

/** Emits `body` for each of the first `lanes` lanes, to run if that lane could not be encoded. */
export function forEachFailedLane(k: Emitter, failed: Ints, lanes: number, body: (mask: Word) => void): void {
  k.i32.store("i32", at(k.scratch), failed);
  for (let lane = 0; lane < lanes; lane++) {
    const mask = k.word.load(at(k.scratch, 4 * lane));
    k.when([mask, "ne", 0], () => body(mask));
  }
}

/** Up to one block a lane: their transposed values in scratch memory, and their output at `out`. */
export class LaneBlocks {
  readonly #k: Emitter;
  readonly #dtype: QuantizedDType;
  readonly #count: number;
  readonly #out: Word;
  readonly #failed: Ints;

  /** @param failed A mask that accumulates the lanes which could not be encoded. */
  constructor(k: Emitter, dtype: QuantizedDType, count: number, out: Word, failed: Ints) {
    this.#k = k;
    this.#dtype = dtype;
    this.#count = count;
    this.#out = out;
    this.#failed = failed;
  }

  /** The address of a slot, counted from the start of the scratch memory or from `base`. */
  slot(index: number, base: Word = this.#k.scratch): Address {
    return at(base, index * this.#k.target.lanes * 4);
  }

  value(index: number, base?: Word): Floats {
    return this.#k.f32.load("f32", this.slot(index, base));
  }

  absMax(first: number, count: number): Floats {
    const k = this.#k;
    let max = magnitudeBits(k, this.value(first));
    for (let i = 1; i < count; i++) max = k.i32.max(max, magnitudeBits(k, this.value(first + i)));
    return k.f32.fromBits(max);
  }

  /** Advances a scratch pointer by this many slots. */
  skip(base: Word, slots: number): void {
    this.#k.word.advance(base, this.slot(slots).offset);
  }

  /** Transposes the blocks at `source` into the slots. Lanes without a block repeat the last one. */
  load(element: FloatElement, source: Word): void {
    const { f32, word, target, prefetch } = this.#k;
    const { blockLength } = LAYOUTS[this.#dtype];
    const [from, to] = [word.of(source), word.of(this.#k.scratch)];
    const ahead = word.add(source, PREFETCH_BYTES);
    this.#k.repeat(blockLength / target.lanes, () => {
      const rows = Array.from({ length: target.lanes }, (_, lane) =>
        f32.load(element, at(from, bytesFor(element, Math.min(lane, this.#count - 1) * blockLength))),
      );
      prefetch(at(ahead), rows.length * bytesFor(element, target.lanes));
      word.advance(ahead, rows.length * bytesFor(element, target.lanes));
      for (const [index, column] of f32.transpose(rows).entries()) f32.store("f32", this.slot(index, to), column);
      word.advance(from, bytesFor(element, target.lanes));
      this.skip(to, target.lanes);
    });
  }

  /** Marks as failed each lane whose magnitude is NaN or reaches the limit. */
  requireBelow(value: Floats, limit: number): void {
    const { i32 } = this.#k;
    const isBeyond = i32.compare(magnitudeBits(this.#k, value), "gt", floatBits(limit) - 1);
    this.#k.set(this.#failed, i32.or(this.#failed, isBeyond));
  }

  /** Stores an f16 at this offset of each block. A lane fails if it overflows. */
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

export const q8_0: BlockEncoder = {
  cost: 0.4,
  extraSlots: 0,
  emit(k, blocks) {
    const { f32, i32 } = k;
    const scale = f32.div(blocks.absMax(0, 32), 127);
    blocks.storeScale(0, scale);
    const inverse = reciprocal(k, scale);
    const quant = (i: number): Ints => {
      const scaled = f32.mul(blocks.value(i), inverse);
      // Adding the float just below 0.5, with the value's sign, and truncating rounds halves away from zero.
      const half = f32.fromBits(i32.or(i32.and(i32.bitsOf(scaled), 0x80000000), 0x3effffff));
      return i32.and(i32.fromFloats(f32.round(f32.add(scaled, half), "zero")), 255);
    };
    blocks.storeWords(2, 8, (word) => packBytes(k, (byte) => quant(4 * word + byte)));
  },
};

export const q4_0: BlockEncoder = {
  cost: 0.4,
  extraSlots: 0,
  emit(k, blocks) {
    const { f32, i32 } = k;
    let peak = blocks.value(0);
    let maxBits = magnitudeBits(k, peak);
    for (let i = 1; i < 32; i++) {
      const value = blocks.value(i);
      const magnitude = magnitudeBits(k, value);
      peak = f32.select(i32.compare(magnitude, "gt", maxBits), value, peak);
      maxBits = i32.max(maxBits, magnitude);
    }
    const scale = f32.mul(peak, -1 / 8);
    blocks.storeScale(0, scale);
    const inverse = reciprocal(k, scale);
    const quant = (i: number): Ints =>
      i32.min(i32.fromFloats(f32.round(f32.add(f32.mul(blocks.value(i), inverse), 8.5), "zero")), 15);
    const pair = (i: number): Ints => i32.or(quant(i), i32.shiftLeft(quant(i + 16), 4));
    blocks.storeWords(2, 4, (word) => packBytes(k, (byte) => pair(4 * word + byte)));
  },
};
