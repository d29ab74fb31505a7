/**
 * Floored division, as in Python: the remainder has the divisor's sign. No target divides vectors of integers or has an
 * `fmod`, so each quotient is estimated in f64, and corrected with exact arithmetic.
 */
import type { Arithmetic, Arithmetic64, Doubles, Floats, Ints, Longs } from "./language/emitter.js";
import { doubleBits, ROUNDING_BIAS_64 } from "./language/lanes64.js";
import { EXPONENT_BIAS, FRACTION_BITS, highPart, SMALLEST_NORMAL, xorSign } from "./math64.js";

/** A quotient of one bit more than this, times either half of an f64, is exact. */
const STEP_BITS = 24;
const INFINITY = Number.POSITIVE_INFINITY;

/** `fmod` of magnitudes, whose quotient is at most 2^25 unless both are subnormal. */
function shortModulo(k: Arithmetic64, x: Doubles, y: Doubles, quotient = k.f64.div(x, y)): Doubles {
  const { f64 } = k;
  const negated = f64.sub(0, f64.round(quotient, "zero"));
  const high = highPart(k, y, 26);
  const rest = f64.mulAdd(negated, f64.sub(y, high), f64.mulAdd(negated, high, x));
  // The quotient may have been rounded up to an integer. An infinite divisor has made `rest` NaN.
  return f64.select(f64.compare(x, "lt", y), x, f64.add(rest, f64.select(f64.compare(rest, "lt", 0), y, 0)));
}

/** Long division: each step is by the divisor times a power of two, and shortens the quotient by `STEP_BITS`. */
function longModulo(k: Arithmetic64, x: Doubles, y: Doubles, quotient: Doubles, isLong: Longs): Doubles {
  const { f64, i64 } = k;
  const normal = f64.mul(y, f64.select(f64.compare(y, "lt", SMALLEST_NORMAL), 2 ** FRACTION_BITS, 1));
  const significand = f64.fromBits(i64.or(i64.and(i64.bitsOf(normal), 2 ** FRACTION_BITS - 1), doubleBits(1)));
  const exponent = i64.sub(i64.shiftRight(i64.bitsOf(quotient), FRACTION_BITS), EXPONENT_BIAS);
  const bits = i64.select(f64.compare(quotient, "eq", INFINITY), 2 * EXPONENT_BIAS + FRACTION_BITS, exponent);
  // 43 / 1024 is just over 1 / `STEP_BITS`.
  const steps = i64.and(i64.shiftRight(i64.mul(bits, 43), 10), isLong);
  const shortened = k.iterate(steps, x, (rest) => {
    const binade = f64.fromBits(i64.and(i64.bitsOf(rest), doubleBits(INFINITY)));
    return shortModulo(k, rest, f64.max(f64.mul(f64.mul(binade, 2 ** -STEP_BITS), significand), y));
  });
  return shortModulo(k, shortened, y);
}

/** C's `fmod`, which is exact, and whether its truncated quotient lies above the floored one. */
function truncatedRemainder(k: Arithmetic64, a: Doubles, b: Doubles): { rest: Doubles; isRoundedUp: Longs } {
  const { f64, i64 } = k;
  const [x, y] = [f64.abs(a), f64.abs(b)];
  const quotient = f64.div(x, y);
  const isLong = i64.and(f64.compare(quotient, "gt", 2 ** (STEP_BITS + 1)), f64.compare(y, "gt", 0));
  const [magnitude] = k.fixUpIfAny(isLong, [shortModulo(k, x, y, quotient)], () => [
    longModulo(k, x, y, quotient, isLong),
  ]);
  const signsDiffer = i64.compare(i64.xor(i64.bitsOf(a), i64.bitsOf(b)), "lt", 0);
  return {
    rest: xorSign(k, magnitude, i64.bitsOf(a)),
    isRoundedUp: i64.and(f64.compare(magnitude, "gt", 0), signsDiffer),
  };
}

export function remainder(k: Arithmetic64, a: Doubles, b: Doubles): Doubles {
  const { rest, isRoundedUp } = truncatedRemainder(k, a, b);
  return k.f64.select(isRoundedUp, k.f64.add(rest, b), rest);
}

export function floorDivide(k: Arithmetic64, a: Doubles, b: Doubles): Doubles {
  const { f64, i64 } = k;
  const { rest, isRoundedUp } = truncatedRemainder(k, a, b);
  const isByZero = f64.compare(b, "eq", 0);
  const nearlyWhole = f64.div(f64.select(isByZero, a, f64.sub(a, rest)), b);
  const floor = f64.round(nearlyWhole, "down");
  const nearest = f64.add(floor, f64.select(f64.compare(f64.sub(nearlyWhole, floor), "ge", 0.5), 1, 0));
  const quotient = f64.sub(nearest, f64.select(isRoundedUp, 1, 0));
  return xorSign(k, f64.abs(quotient), i64.xor(i64.bitsOf(a), i64.bitsOf(b)));
}

export type DivisionResult = "quotient" | "remainder";

/** A fast path for f32, which needs FMA. It is wrong in the lanes of `isHard`: huge quotients, and infinities. */
export function divideFloats(
  { f32, i32 }: Arithmetic,
  a: Floats,
  b: Floats,
  result: DivisionResult,
): { value: Floats; isHard: Ints } {
  const estimate = f32.round(f32.div(a, b), "down");
  const rest = f32.mulAdd(f32.sub(0, estimate), b, a);
  // Where the quotient was rounded up to an integer, the rest is exact, and has the wrong sign.
  const isZero = f32.compare(rest, "eq", 0);
  const isRoundedUp = i32.select(isZero, 0, i32.shiftRightSigned(i32.xor(i32.bitsOf(rest), i32.bitsOf(b)), 31));
  const isHard = i32.or(f32.compare(f32.abs(estimate), "ge", 2 ** 24), f32.compare(rest, "ne", rest));
  if (result === "quotient") return { value: f32.sub(estimate, f32.select(isRoundedUp, 1, 0)), isHard };
  return { value: f32.select(isZero, f32.mul(a, 0), f32.select(isRoundedUp, f32.add(rest, b), rest)), isHard };
}

/** Between an integer below 2^51 in size and its f64, in fewer steps than for any integer. */
const shortToDouble = ({ f64, i64 }: Arithmetic64, x: Longs): Doubles =>
  f64.sub(f64.fromBits(i64.add(x, doubleBits(ROUNDING_BIAS_64))), ROUNDING_BIAS_64);
const shortToLong = ({ f64, i64 }: Arithmetic64, x: Doubles): Longs =>
  i64.sub(i64.bitsOf(f64.add(x, ROUNDING_BIAS_64)), doubleBits(ROUNDING_BIAS_64));

/** For operands below 2^51 in size, whose quotient is never rounded up to an integer. */
function divideShort(k: Arithmetic64, a: Longs, b: Longs, result: DivisionResult): Longs {
  const { f64 } = k;
  const [x, y] = [shortToDouble(k, a), shortToDouble(k, b)];
  const quotient = f64.round(f64.div(x, y), "down");
  return shortToLong(k, result === "quotient" ? quotient : f64.sub(x, f64.mul(quotient, y)));
}

/** The first estimate has 51 good bits. After the second, the rest is within about half of the divisor. */
function divideInTwoSteps(k: Arithmetic64, a: Longs, b: Longs, result: DivisionResult): Longs {
  const { f64, i64 } = k;
  const reciprocal = f64.div(1, f64.fromLongs(b));
  const first = i64.fromDoubles(f64.mul(f64.fromLongs(a), reciprocal));
  const partial = i64.sub(a, i64.mul(first, b));
  const second = shortToLong(k, f64.mul(f64.fromLongs(partial), reciprocal));
  const rest = i64.sub(partial, i64.mul(second, b));
  const isRoundedUp = i64.select(i64.compare(rest, "eq", 0), 0, i64.compare(i64.xor(rest, b), "lt", 0));
  return result === "quotient" ? i64.add(i64.add(first, second), isRoundedUp) : i64.add(rest, i64.and(b, isRoundedUp));
}

/** The result wraps, and is zero where the divisor is. */
export function divideLongs(k: Arithmetic64, a: Longs, b: Longs, result: DivisionResult): Longs {
  const { i64 } = k;
  const isLong = i64.compare(i64.shiftRight(i64.or(i64.add(a, 2 ** 51), i64.add(b, 2 ** 51)), 52), "gt", 0);
  const [value] = k.fixUpIfAny(isLong, [divideShort(k, a, b, result)], () => [divideInTwoSteps(k, a, b, result)]);
  return i64.select(i64.compare(b, "eq", 0), 0, value);
}
