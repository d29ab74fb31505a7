// Elementwise primitives on the 32 bits of a value. A shift's distance is part of its op, as it is of the instruction.
import type { DType } from "../dtypes/layout.js";
import { apply, type Node } from "../graph/node.js";
import { flat, mapOp } from "./map.js";

function bitwise(name: string, dtype: DType, scalar: (a: number, b: number) => number): (...inputs: Node[]) => Node {
  const op = mapOp(name, { scalar, gradient: flat });
  return (...inputs) => apply(op, inputs, { dtype });
}

function shift(name: string, scalar: (x: number, distance: number) => number): (x: Node, distance: number) => Node {
  const byDistance = Array.from({ length: 31 }, (_, i) => bitwise(`${name}${i + 1}`, "i32", (x) => scalar(x, i + 1)));
  return (x, distance) => byDistance[distance - 1](x);
}

export const xor = bitwise("xor", "i32", (a, b) => a ^ b);
/** By 1 to 31 bits, filling with zeros. */
export const shiftRight = shift("shiftRight", (x, distance) => x >>> distance);
export const rotateLeft = shift("rotateLeft", (x, distance) => (x << distance) | (x >>> (32 - distance)));

const float = new Float32Array(1);
const word = new Int32Array(float.buffer);

export const bitsOfFloat = bitwise("bitsOfFloat", "i32", (x) => {
  float[0] = x;
  return word[0];
});
export const floatOfBits = bitwise("floatOfBits", "f32", (x) => {
  word[0] = x;
  return float[0];
});
