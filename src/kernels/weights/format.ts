/**
 * `QuantFormat`, the one description of a quantised type from which all of its kernels are generated: matmul, packing
 * and dequantisation, on the CPU and in WGSL. Each lane works on a different block.
 */
import type { Arithmetic, Floats, Ints } from "../language/emitter.js";

/** A run of equal units in a block. Packing interleaves each unit across the rows of a panel. */
export interface BlockField {
  readonly unit: 1 | 2 | 4;
  readonly count: number;
}

export const BYTE: BlockField = { unit: 1, count: 1 };
export const F16: BlockField = { unit: 2, count: 1 };
export const words = (count: number): BlockField => ({ unit: 4, count });

/** Reads one block in each lane. Offsets are those of the plain block, and must start a unit of that size. */
export interface BlockReader {
  word(offset: number): Ints;
  unsigned(element: "u8" | "u16", offset: number): Ints;
  f16(offset: number): Floats;
}

/** Four consecutive quants in each lane, one to a byte: the operand of an int8 dot product. */
export interface Quad {
  /** The index of the first in its sub-block. */
  readonly position: number;
  readonly quants: Ints;
}

/** Gives the integer scales or mins of sub-blocks `4 * word` to `4 * word + 3`, as four signed bytes. */
export type SubBlockScales = (k: Arithmetic, blocks: BlockReader, word: number) => Ints;

/**
 * A weight is `scale * (quant - zeroPoint)` or `scale * quant + min`. A block is one or more groups, each with a float
 * scale. Members emit their code lazily, which keeps few values live.
 */
export interface QuantFormat {
  /** The whole block, in order. */
  readonly fields: readonly BlockField[];
  /** How many weights share a float scale. Activations are quantised in groups of the same length. */
  readonly groupLength: number;
  /** The smallest and largest quant. As stored, both fit a signed byte. */
  readonly range: readonly [number, number];
  readonly zeroPoint: number;
  /** ggml's `d`. In the K-quants, `min` is its `-dmin`. */
  scale(k: Arithmetic, blocks: BlockReader, group: number): Floats;
  min?(k: Arithmetic, blocks: BlockReader): Floats;
  /** For a super-block, which is one group: the integers by which each sub-block multiplies `scale` and `min`. */
  readonly subBlocks?: { readonly length: number; readonly scales: SubBlockScales; readonly mins?: SubBlockScales };
  /** The quants of a sub-block, or of a group that has none, in whatever order is cheapest. */
  quads(k: Arithmetic, blocks: BlockReader, index: number): Iterable<Quad>;
  /** For bits that are slow to unpack as stored: the swaps that packing makes, in order, and how to read the result. */
  readonly packed?: { readonly swaps: readonly BitSwap[]; readonly quads: QuantFormat["quads"] };
}

/** A delta swap of the masked bits of the word at offset `lower` with those `distance` bits higher at `upper`. */
export interface BitSwap {
  readonly upper: number;
  readonly lower: number;
  readonly distance: number;
  readonly mask: number;
}

export function subBlockLength(format: QuantFormat): number {
  return format.subBlocks?.length ?? format.groupLength;
}

/** Per group. */
export function subBlockCount(format: QuantFormat): number {
  return format.groupLength / subBlockLength(format);
}

/** The same weights with unsigned quants, for `vpdpbusd`: both the quants and the zero point gain 128. */
export function withUnsignedQuants(format: QuantFormat): QuantFormat {
  const [min, max] = format.range;
  if (min >= 0) return format;
  return {
    ...format,
    range: [min + 128, max + 128],
    zeroPoint: format.zeroPoint + 128,
    *quads(k, blocks, index) {
      for (const { position, quants } of format.quads(k, blocks, index)) {
        yield { position, quants: k.i32.xor(quants, 0x80808080) };
      }
    },
  };
}

/** The same weights with the zero point subtracted from each quant, for a signed dot product. */
export function withCentredQuants(format: QuantFormat): QuantFormat {
  const { range, zeroPoint } = format;
  if (zeroPoint === 0) return format;
  return {
    ...format,
    range: [range[0] - zeroPoint, range[1] - zeroPoint],
    zeroPoint: 0,
    *quads(k, blocks, index) {
      for (const { position, quants } of format.quads(k, blocks, index)) {
        // With 128 added, no byte borrows from the next.
        yield { position, quants: k.i32.xor(k.i32.add(quants, (128 - zeroPoint) * 0x01010101), 0x80808080) };
      }
    },
  };
}

/** A scale or a min that is stored as f16. */
export function f16At(offset: number, multiplier = 1): (k: Arithmetic, blocks: BlockReader) => Floats {
  return (k, blocks) => (multiplier === 1 ? blocks.f16(offset) : k.f32.mul(blocks.f16(offset), multiplier));
}

/** Returns a function that emits the f32 weight at each position of a sub-block. */
export function dequantizeSubBlock(
  k: Arithmetic,
  format: QuantFormat,
  blocks: BlockReader,
  index: number,
  groupScale: Floats,
  groupMin: Floats | undefined,
): (position: number) => Floats {
  const { f32, i32 } = k;
  const signedByte = (word: Ints, byte: number): Ints => i32.shiftRightSigned(i32.shiftLeft(word, 24 - 8 * byte), 24);
  const scaled = (value: Floats, scales: SubBlockScales | undefined): Floats =>
    scales ? f32.mul(value, f32.fromInts(signedByte(scales(k, blocks, Math.floor(index / 4)), index % 4))) : value;
  const scale = scaled(groupScale, format.subBlocks?.scales);
  const min = groupMin && scaled(groupMin, format.subBlocks?.mins);
  const quads: Ints[] = [];
  for (const { position, quants } of format.quads(k, blocks, index)) quads[position / 4] = quants;
  return (position) => {
    const quant = signedByte(quads[Math.floor(position / 4)], position % 4);
    const value = f32.fromInts(format.zeroPoint === 0 ? quant : i32.sub(quant, format.zeroPoint));
    return min ? f32.mulAdd(value, scale, min) : f32.mul(value, scale);
  };
}
