// The lookup tables of the IQ and FP4 types, which the codecs and the kernels share.
import * as data from "./codebook-data.js";

/** The value of each 4-bit quant of iq4_nl and iq4_xs, in ascending order. */
export const IQ4_LEVELS = Int8Array.from(data.IQ4);

/** The E2M1 values of mxfp4 and nvfp4, doubled to make them integers. Bit 3 is the sign. */
export const FP4_LEVELS = Int8Array.from(data.FP4);

/** Returns a vector codebook, which is unpacked on first use. Entries are consecutive, with one byte a weight. */
export type Grid = () => Int8Array;

function lazyGrid({ levels, codes }: { levels: number[]; codes: string }): Grid {
  let grid: Int8Array | undefined;
  return (): Int8Array => {
    grid ??= unpack(levels, atob(codes));
    return grid;
  };
}

function unpack(levels: number[], packed: string): Int8Array {
  const bits = Math.ceil(Math.log2(levels.length));
  return Int8Array.from({ length: (8 * packed.length) / bits }, (_, i) => {
    const at = Math.floor((i * bits) / 8);
    const pair = packed.charCodeAt(at) | (packed.charCodeAt(at + 1) << 8);
    return levels[(pair >> ((i * bits) % 8)) & ((1 << bits) - 1)];
  });
}

/** 2048 entries of 8 weights, each -1, 0 or 1. iq1_m uses it too. */
export const iq1sGrid = lazyGrid(data.IQ1_S);
/** 256 entries of 8 magnitudes. */
export const iq2xxsGrid = lazyGrid(data.IQ2_XXS);
/** 512 entries of 8 magnitudes. */
export const iq2xsGrid = lazyGrid(data.IQ2_XS);
/** 1024 entries of 8 magnitudes. */
export const iq2sGrid = lazyGrid(data.IQ2_S);
/** 256 entries of 4 magnitudes. */
export const iq3xxsGrid = lazyGrid(data.IQ3_XXS);
/** 512 entries of 4 magnitudes. */
export const iq3sGrid = lazyGrid(data.IQ3_S);

/** Some types store 7 of 8 sign bits. The eighth is a parity bit, which makes the number of negative weights even. */
export function withParity(signs: number): number {
  const nibble = (signs ^ (signs >> 4)) & 15;
  return signs | (((0x6996 >> nibble) & 1) << 7);
}
