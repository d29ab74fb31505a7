import type { Arithmetic, Floats, Ints } from "../language/emitter.js";

/** A run of equal units in a block. Packing interleaves each unit across the rows of a panel. */
export interface BlockField {
  readonly unit: 1 | 2 | 4;
  readonly count: number;
}

export const BYTE: BlockField = { unit: 1, count: 1 };
export const F16: BlockField = { unit: 2, count: 1 };
export const words = (count: number): BlockField => ({ unit: 4, count });

/** One block in each lane. Offsets are those of the plain block, and name the start of a unit of that size. */
export interface BlockReader {
  word(offset: number): Ints;
  unsigned(element: "u8" | "u16", offset: number): Ints;
  f16(offset: number): Floats;
}

/** Four consecutive weights in each lane, one to a byte. */
export interface Quad {
  /** Where the first of them lies in the sub-block. */
  readonly position: number;
  readonly quants: Ints;
}

/** A signed byte for each of four sub-blocks, from number `4 * four` on. */
export type SubBlockScales = (k: Arithmetic, blocks: BlockReader, four: number) => Ints;

/**
 * All that kernels know of a quantised type. A block is one or more groups, and a weight is either
 * `scale * (code - offset)` or `scale * code + minimum`. Code is emitted as each part is asked for, so that little waits
 * in registers.
 */
export interface QuantFormat {
  /** The whole block, in order. */
  readonly fields: readonly BlockField[];
  /** How many weights share a scale. Activations are quantised in groups of the same length. */
  readonly groupLength: number;
  /** The least and greatest code. As stored, they are within the range of a signed byte. */
  readonly range: readonly [number, number];
  readonly zeroPoint: number;
  scale(k: Arithmetic, blocks: BlockReader, group: number): Floats;
  min?(k: Arithmetic, blocks: BlockReader): Floats;
  /** Parts of a block that is one group, each with integers that multiply the scale and the minimum. */
  readonly subBlocks?: { readonly length: number; readonly scales: SubBlockScales; readonly mins?: SubBlockScales };
  /** The codes of a sub-block, or of a group that has none, in whatever order is cheapest. */
  quads(k: Arithmetic, blocks: BlockReader, index: number): Iterable<Quad>;
  /** Where the stored bits are slow to read: what packing does to them, in order, and how to read them then. */
  readonly packed?: { readonly swaps: readonly BitSwap[]; readonly quads: QuantFormat["quads"] };
}

/** Exchanges the masked bits of the word at offset `lower` with those `distance` places higher in the word at `upper`. */
export interface BitSwap {
  readonly upper: number;
  readonly lower: number;
  readonly distance: number;
  readonly mask: number;
}

export function subBlockLength(format: QuantFormat): number {
  return format.subBlocks?.length ?? format.groupLength;
}

/** In one group. */
export function subBlockCount(format: QuantFormat): number {
  return format.groupLength / subBlockLength(format);
}

/** The same weights with no negative code: flipping a byte's sign bit adds 128, which the offset takes off again. */
export function withUnsignedCodes(format: QuantFormat): QuantFormat {
  const [least, greatest] = format.range;
  if (least >= 0) return format;
  return {
    ...format,
    range: [least + 128, greatest + 128],
    zeroPoint: format.zeroPoint + 128,
    *quads(k, blocks, index) {
      for (const { position, quants: codes } of format.quads(k, blocks, index)) {
        yield { position, quants: k.i32.xor(codes, 0x80808080) };
      }
    },
  };
}

/** A scale or a minimum that is stored as f16. */
export function f16At(offset: number, multiplier = 1): (k: Arithmetic, blocks: BlockReader) => Floats {
  return (k, blocks) => (multiplier === 1 ? blocks.f16(offset) : k.f32.mul(blocks.f16(offset), multiplier));
}

/** Gives the code for the weight at each position of a sub-block. */
export function dequantizeSubBlock(
  k: Arithmetic,
  format: QuantFormat,
  blocks: BlockReader,
  index: number,
  groupScale: Floats,
  groupMinimum: Floats | undefined,
): (position: number) => Floats {
  const { f32, i32 } = k;
  const signedByte = (word: Ints, byte: number): Ints => i32.shiftRightSigned(i32.shiftLeft(word, 24 - 8 * byte), 24);
  const scaled = (value: Floats, factors: SubBlockScales | undefined): Floats =>
    factors ? f32.mul(value, f32.fromInts(signedByte(factors(k, blocks, Math.floor(index / 4)), index % 4))) : value;
  const scale = scaled(groupScale, format.subBlocks?.scales);
  const minimum = groupMinimum && scaled(groupMinimum, format.subBlocks?.mins);
  const quads: Ints[] = [];
  for (const { position, quants: codes } of format.quads(k, blocks, index)) quads[position / 4] = codes;
  return (position) => {
    const code = signedByte(quads[Math.floor(position / 4)], position % 4);
    const value = f32.fromInts(format.zeroPoint === 0 ? code : i32.sub(code, format.zeroPoint));
    return minimum ? f32.mulAdd(value, scale, minimum) : f32.mul(value, scale);
  };
}
