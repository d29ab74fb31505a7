// A counter-based random number generator: each value is a pure function of a 64-bit key and the element's index. Only
// integer and correctly rounded f32 operations are used, so every backend gives the same bits.
import { type DType, elementCount } from "../dtypes/layout.js";
import type { Shape } from "../graph/layout.js";
import { apply, type Node } from "../graph/node.js";
import { cast } from "./cast.js";
import { add, div, eq, lt, mapOp, mul, sqrt, square, sub, where, zeroGradient } from "./elementwise.js";
import { constant, iota } from "./leaves.js";
import { select, slice } from "./strided.js";
import { expand, flatten, reshape, unsqueeze } from "./views.js";

export function uniform(key: Node, shape: Shape): Node {
  return draw(key, shape, ([word]) => unitFloat(word));
}

/** The Box-Muller transform. The angle is within pi / 2 of zero, which gives the sine its full-circle distribution. */
export function normal(key: Node, shape: Shape): Node {
  return draw(key, shape, ([first, second]) => {
    const angle = mul(cast(second, "f32"), Math.PI / 2 ** 32);
    return mul(sqrt(squaredRadius(first)), oddPolynomial(angle, SINE_SERIES));
  });
}

/** True where `uniform` is below the probability. */
export function bernoulli(key: Node, shape: Shape, probability: Node | number): Node {
  if (typeof probability !== "number") return lt(uniform(key, shape), probability);
  return draw(key, shape, ([word]) => lt(unitFloat(word), probability));
}

/** Increments the key, a 64-bit number whose low word comes first. */
export function nextKey(key: Node): Node {
  const carries = eq(expand(select(key, 0, 0), key.shape), -1);
  return add(key, where(carries, 1, sub(1, iota(2))));
}

type Words = readonly [Node, Node];

// Threefry-2x32 (Salmon and others, 2011), with the rounds that its authors found enough for TestU01's BigCrush.
const ROUNDS = 13;
const ROTATIONS = [13, 15, 26, 6, 17, 29, 16, 24];
const KEY_PARITY = 0x1bd11bda;

export function threefry(key: Words, counter: Words): Words {
  const keys = [...key, xor(xor(...key), constant(KEY_PARITY, "i32"))];
  let [a, b] = [add(counter[0], keys[0]), add(counter[1], keys[1])];
  for (let round = 1; round <= ROUNDS; round++) {
    a = add(a, b);
    b = xor(rotateLeft(b, ROTATIONS[(round - 1) % ROTATIONS.length]), a);
    if (round % 4 !== 0) continue;
    const injection = round / 4;
    a = add(a, keys[injection % 3]);
    b = add(add(b, keys[(injection + 1) % 3]), injection);
  }
  return [a, b];
}

/** An element's counter is its row and column in a grid this wide, so two short tables replace one long one. */
const GRID_WIDTH = 1024;

function draw(key: Node, shape: Shape, fromWords: (words: Words) => Node): Node {
  const count = elementCount(shape);
  const grid = [Math.ceil(count / GRID_WIDTH), Math.min(count, GRID_WIDTH)];
  // With every operand as large as the grid, all the arithmetic fuses into one kernel.
  const broadcast = (x: Node): Node => expand(x, grid);
  const words = threefry(
    [broadcast(select(key, 0, 0)), broadcast(select(key, 0, 1))],
    [broadcast(iota(grid[1])), broadcast(unsqueeze(iota(grid[0]), 1))],
  );
  return reshape(slice(flatten(fromWords(words)), 0, 0, count), shape);
}

/** A multiple of 2^-24 in [0, 1). */
const unitFloat = (word: Node): Node => mul(cast(shiftRight(word, 8), "f32"), 2 ** -24);

/** `x * (c[0] + c[1] x^2 + c[2] x^4 + ...)` */
function oddPolynomial(x: Node, coefficients: readonly number[]): Node {
  const squared = square(x);
  const [highest, ...others] = coefficients.toReversed();
  let sum = constant(highest);
  for (const coefficient of others) sum = add(mul(sum, squared), coefficient);
  return mul(x, sum);
}

const SINE_SERIES = [1, -1 / 6, 1 / 120, -1 / 5040, 1 / 362880, -1 / 39916800];
/** -2 ln(m) = -4 atanh((m - 1) / (m + 1)) */
const LOG_SERIES = [-4, -4 / 3, -4 / 5, -4 / 7];
const MANTISSA_BITS = 23;
const SQRT1_2_BITS = 0x3f3504f3;

/** -2 ln(u), for a uniform u in (0, 1] with enough resolution near 0 to reach 6.6 standard deviations. */
function squaredRadius(word: Node): Node {
  // Splits u * 2^32 into m * 2^exponent, with m within a factor of sqrt(2) of 1.
  const bits = bitsOfFloat(mul(add(cast(shiftRight(word, 1), "f32"), 0.5), 2));
  const exponent = shiftRight(sub(bits, SQRT1_2_BITS), MANTISSA_BITS);
  const m = floatOfBits(sub(bits, mul(exponent, 2 ** MANTISSA_BITS)));
  const fromExponent = mul(cast(sub(32, exponent), "f32"), 2 * Math.LN2);
  return add(fromExponent, oddPolynomial(div(sub(m, 1), add(m, 1)), LOG_SERIES));
}

/** An elementwise primitive on the 32 bits of a value. */
function bitwise(name: string, dtype: DType, scalar: (a: number, b: number) => number): (...inputs: Node[]) => Node {
  const op = mapOp(name, { scalar, gradient: zeroGradient });
  return (...inputs) => apply(op, inputs, { dtype });
}

/** The distance is an immediate in the instruction, so each distance is an op of its own. */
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
