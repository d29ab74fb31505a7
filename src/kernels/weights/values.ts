import type { Arithmetic, Floats, Ints } from "../language/emitter.js";
import type { Blocks, Factors, Format } from "./format.js";

/** Gives the code for the weight at each position of a sub-block. */
export function subBlockWeights(
  k: Arithmetic,
  format: Format,
  blocks: Blocks,
  index: number,
  groupScale: Floats,
  groupMinimum: Floats | undefined,
): (position: number) => Floats {
  const { f32, i32 } = k;
  const signedByte = (word: Ints, byte: number): Ints => i32.shiftRightSigned(i32.shiftLeft(word, 24 - 8 * byte), 24);
  const scaled = (value: Floats, factors: Factors | undefined): Floats =>
    factors ? f32.mul(value, f32.fromInts(signedByte(factors(k, blocks, Math.floor(index / 4)), index % 4))) : value;
  const scale = scaled(groupScale, format.subBlocks?.scales);
  const minimum = groupMinimum && scaled(groupMinimum, format.subBlocks?.minimums);
  const quads: Ints[] = [];
  for (const { position, codes } of format.quads(k, blocks, index)) quads[position / 4] = codes;
  return (position) => {
    const code = signedByte(quads[Math.floor(position / 4)], position % 4);
    const value = f32.fromInts(format.offset === 0 ? code : i32.sub(code, format.offset));
    return minimum ? f32.mulAdd(value, scale, minimum) : f32.mul(value, scale);
  };
}
