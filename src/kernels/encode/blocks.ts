// Quantising kernels work on one block in each SIMD lane, so that a block's absmax or sum needs no horizontal
// reduction. A vector's worth of adjacent blocks is transposed into scratch memory, where slot i holds value i of every
// block. An encoder reads the slots, and its packed words are transposed back on the way out.
import type { BitLayout } from "../../dtypes/blocks/methods.js";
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
import { times } from "../loops.js";
import { floatBits } from "../task.js";

export interface BlockEncoder {
  /** Approximate nanoseconds a value, for sizing tasks. */
  readonly cost: number;
  /** The scratch slots that the encoder needs after the values. */
  readonly extraSlots: number;
  emit(k: Emitter, blocks: LaneBlocks): void;
}

/** The smallest magnitude that overflows f16. */
export const F16_OVERFLOW = 65520;
/** Reads are interleaved across blocks, which defeats the hardware prefetcher. */
const PREFETCH_BYTES = 4096;
/** A loop over up to this many values is unrolled, and a longer one is unrolled by `UNROLL`. */
const MAX_UNROLLED = 32;
const UNROLL = 8;

/** The bits of |value|. As integers they keep their order, and a NaN is the largest. */
export function magnitudeBits({ i32 }: Emitter, value: Floats): Ints {
  return i32.and(i32.bitsOf(value), 0x7fffffff);
}

/** `value`, or 0 where that is not finite. */
export function finiteOrZero({ f32 }: Emitter, value: Floats): Floats {
  return f32.select(f32.compare(f32.abs(value), "lt", Number.POSITIVE_INFINITY), value, 0);
}

/** 1 / scale, or 0 where that overflows, so that a block of zeros or subnormals encodes as zeros. */
export function reciprocal(k: Emitter, scale: Floats): Floats {
  return finiteOrZero(k, k.f32.div(1, scale));
}

/** Packs four values of 0 to 255 into each lane, little-endian. */
export function packBytes({ i32 }: Emitter, byteAt: (index: number) => Ints): Ints {
  return [1, 2, 3].reduce((word, index) => i32.or(word, i32.shiftLeft(byteAt(index), 8 * index)), byteAt(0));
}

/** The bits that a packed word takes from one quad, all shifted left by the same amount. */
interface BitMove {
  readonly quad: number;
  readonly shift: number;
  mask: number;
}

/** The bytes that a layout writes, as words from byte `offset`: each is `flips` XOR the result of its moves. */
interface BitMap {
  readonly offset: number;
  readonly byteLength: number;
  readonly words: readonly { readonly flips: number; readonly moves: readonly BitMove[] }[];
}

/**
 * Finds where a layout puts each bit of its quants, by packing test patterns: pattern j sets the bits whose number has
 * bit j set. So a format describes its layout only once. This holds for any layout that moves and flips bits.
 */
function bitMapOf(layout: Pick<BitLayout, "pack">, count: number, bits: number, blockBytes: number): BitMap {
  const packed = (isSet: (number: number) => boolean): Uint8Array => {
    const quants = new Uint8Array(count);
    for (let i = 0; i < count; i++)
      for (let bit = 0; bit < bits; bit++) quants[i] |= Number(isSet(8 * i + bit + 1)) << bit;
    const bytes = new Uint8Array(blockBytes);
    layout.pack(quants, bytes, 0);
    return bytes;
  };
  const zeros = packed(() => false);
  const isUsed = [...packed(() => true)].map((byte, i) => byte !== zeros[i]);
  const patterns = times(Math.log2(8 * count) + 1, (j) => packed((number) => ((number >> j) & 1) === 1));
  const offset = isUsed.indexOf(true);
  const byteLength = isUsed.lastIndexOf(true) + 1 - offset;

  const words = times(Math.ceil(byteLength / 4), (word) => {
    const moves: BitMove[] = [];
    let flips = 0;
    for (let to = 0; to < Math.min(32, 8 * (byteLength - 4 * word)); to++) {
      const bitIn = (bytes: Uint8Array): number => (bytes[offset + 4 * word + (to >> 3)] >> (to & 7)) & 1;
      const from = patterns.reduce((number, bytes, j) => number | ((bitIn(bytes) ^ bitIn(zeros)) << j), 0) - 1;
      flips |= bitIn(zeros) << to;
      if (from < 0) continue;
      const [quad, shift] = [from >> 5, to - (from & 31)];
      const known = moves.find((move) => move.quad === quad && move.shift === shift);
      if (known) known.mask |= 1 << to;
      else moves.push({ quad, shift, mask: 1 << to });
    }
    return { flips, moves };
  });
  return { offset, byteLength, words };
}

/** Up to one block a lane: their transposed values in scratch memory, and their output at `out`. */
export class LaneBlocks {
  /** How many values a block has, and so the first slot after them. */
  readonly length: number;
  readonly #k: Emitter;
  readonly #blockBytes: number;
  readonly #count: number;
  readonly #out: Word;
  readonly #failed: Ints;

  /** @param failed A mask that accumulates the lanes which could not be encoded. */
  constructor(k: Emitter, dtype: QuantizedDType, count: number, out: Word, failed: Ints) {
    this.length = LAYOUTS[dtype].blockLength;
    this.#k = k;
    this.#blockBytes = LAYOUTS[dtype].blockBytes;
    this.#count = count;
    this.#out = out;
    this.#failed = failed;
  }

  /** The address of a slot, counted from the start of the scratch memory or from `base`. */
  slot(index: number, base: Word = this.#k.scratch): Address {
    return at(base, index * this.#k.target.lanes * 4);
  }

  /** A new register that points at a slot. */
  pointer(index: number, base: Word = this.#k.scratch): Word {
    return this.#k.word.add(base, this.slot(index).offset);
  }

  value(index: number, base?: Word): Floats {
    return this.#k.f32.load("f32", this.slot(index, base));
  }

  integer(index: number, base?: Word): Ints {
    return this.#k.i32.load("i32", this.slot(index, base));
  }

  /** Advances a scratch pointer by this many slots. */
  skip(base: Word, slots: number): void {
    this.#k.word.advance(base, this.slot(slots).offset);
  }

  /** Emits `visit` on `count` values in order. What it accumulates must be in registers that it `set`s. */
  forEachValue(count: number, base: Word | undefined, visit: (value: Floats) => void): void {
    if (count <= MAX_UNROLLED) {
      for (let i = 0; i < count; i++) visit(this.value(i, base));
      return;
    }
    const cursor = this.pointer(0, base);
    this.#k.repeat(count / UNROLL, () => {
      this.forEachValue(UNROLL, cursor, visit);
      this.skip(cursor, UNROLL);
    });
  }

  /** NaN if any value is. */
  absMax(first: number, count: number, base?: Word): Floats {
    const k = this.#k;
    const max = k.i32.of(0);
    this.forEachValue(count, this.pointer(first, base), (x) => k.set(max, k.i32.max(max, magnitudeBits(k, x))));
    return k.f32.fromBits(max);
  }

  /** The first value of largest magnitude, or a NaN. */
  peak(count: number, base?: Word): Floats {
    const k = this.#k;
    const [peak, max] = [this.value(0, base), k.i32.of(0)];
    this.forEachValue(count, base, (x) => {
      const magnitude = magnitudeBits(k, x);
      k.set(peak, k.f32.select(k.i32.compare(magnitude, "gt", max), x, peak));
      k.set(max, k.i32.max(max, magnitude));
    });
    return peak;
  }

  /** Rounds `count` values to quants of 0 to 255, and stores each four as a quad, in the slots from `quads`. */
  quantize(count: number, values: Word | undefined, quads: Word, quantOf: (value: Floats) => Ints): void {
    const k = this.#k;
    const [from, to] = [this.pointer(0, values), this.pointer(0, quads)];
    k.repeat(count / 4, () => {
      const quad = packBytes(k, (byte) => quantOf(this.value(byte, from)));
      k.i32.store("i32", at(to), quad);
      this.skip(from, 4);
      this.skip(to, 1);
    });
  }

  /** Transposes the blocks at `source` into the slots. Lanes without a block repeat the last one. */
  load(element: FloatElement, source: Word): void {
    const { f32, word, target, prefetch } = this.#k;
    const [from, to] = [word.of(source), word.of(this.#k.scratch)];
    const ahead = word.add(source, Math.max(PREFETCH_BYTES, bytesFor(element, target.lanes * this.length)));
    this.#k.repeat(this.length / target.lanes, () => {
      const rows = times(target.lanes, (lane) =>
        f32.load(element, at(from, bytesFor(element, Math.min(lane, this.#count - 1) * this.length))),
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

  /** For an encoder whose scale a NaN need not reach. */
  requireFinite(): void {
    this.requireBelow(this.absMax(0, this.length), Number.POSITIVE_INFINITY);
  }

  /** Stores an f16 at this offset of each block. A lane fails if it overflows. */
  storeScale(offset: number, scale: Floats): void {
    this.requireBelow(scale, F16_OVERFLOW);
    this.#k.f32.store("f16", at(this.#out, offset), scale, { lanes: this.#count, stride: this.#blockBytes });
  }

  storeField(element: "u8" | "u16" | "i32", offset: number, value: Ints): void {
    this.#k.i32.store(element, at(this.#out, offset), value, { lanes: this.#count, stride: this.#blockBytes });
  }

  /** Writes `count` words of 32 bits, from this offset of each block. */
  storeWords(offset: number, count: number, wordAt: (index: number) => Ints): void {
    const { f32, target } = this.#k;
    for (let first = 0; first < count; first += target.lanes) {
      const lanes = Math.min(target.lanes, count - first);
      if (lanes === 1) {
        this.storeField("i32", offset + 4 * first, wordAt(first));
        return;
      }
      const words = times(lanes, (index) => f32.fromBits(wordAt(first + index)));
      const rows = f32.transpose(times(target.lanes, (index) => words[index % lanes]));
      for (const [block, row] of rows.slice(0, this.#count).entries()) {
        f32.store("f32", at(this.#out, block * this.#blockBytes + offset + 4 * first), row, { lanes });
      }
    }
  }

  /** Writes `count` integers of up to `max` in a layout whose bytes are adjacent. `quadAt` gives them four at a time. */
  storePacked(layout: Pick<BitLayout, "pack">, count: number, max: number, quadAt: (index: number) => Ints): void {
    const { i32 } = this.#k;
    const { offset, byteLength, words } = bitMapOf(layout, count, 32 - Math.clz32(max), this.#blockBytes);
    const moved = ({ quad, shift, mask }: BitMove): Ints => {
      const bits = quadAt(quad);
      return i32.and(shift > 0 ? i32.shiftLeft(bits, shift) : shift < 0 ? i32.shiftRight(bits, -shift) : bits, mask);
    };
    const wordAt = (index: number): Ints => {
      const [{ flips }, [first, ...rest]] = [words[index], words[index].moves];
      const word = rest.reduce((bits, move) => i32.or(bits, moved(move)), moved(first));
      return flips === 0 ? word : i32.xor(word, flips);
    };
    const whole = Math.floor(byteLength / 4);
    this.storeWords(offset, whole, wordAt);
    for (let byte = 4 * whole; byte < byteLength; byte++) {
      this.storeField("u8", offset + byte, i32.shiftRight(wordAt(whole), 8 * (byte % 4)));
    }
  }
}
