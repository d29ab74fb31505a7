/**
 * Elementary functions on vectors, accurate to a few ulp with or without FMA. The polynomials are minimax fits, lowest
 * power first. Clamps take their input as the second operand, which propagates a NaN.
 */
import type { Arithmetic, Emitter, Floats, FloatsLike, Ints, Vector } from "./language/emitter.js";
import { floatBits } from "./task.js";

const SIGN = 0x80000000;
const FRACTION_BITS = 23;
const INFINITY_BITS = floatBits(Number.POSITIVE_INFINITY);

/** Adding this to a small number rounds it to an integer, which is then the low bits of the sum. */
const ROUNDING_BIAS = 1.5 * 2 ** FRACTION_BITS;

/** Constants split for Cody-Waite reduction: the leading parts are so short that small multiples of them are exact. */
const LN2 = [45426 / 2 ** 16, Math.LN2 - 45426 / 2 ** 16];
const HALF_PI = [201 / 2 ** 7, 2029 / 2 ** 22, Math.PI / 2 - 201 / 2 ** 7 - 2029 / 2 ** 22];
const LARGE_ANGLE = 4096;

/** 2/π, times 2^192. */
const TWO_OVER_PI = 0xa2f9836e4e441529fc2757d1f534ddc0db6295993c439041n;
/** For each exponent field, one ulp of an angle in 2^-32 turns: the whole part modulo 2^32, and the fraction's bits. */
const TURNS_PER_ULP = [
  (fixed: bigint): number => Number(BigInt.asIntN(32, fixed >> 32n)),
  (fixed: bigint): number => floatBits(Number(BigInt.asUintN(32, fixed)) / 2 ** 32),
].map((part) => Int32Array.from({ length: 256 }, (_, exponent) => part(TWO_OVER_PI >> BigInt(280 - exponent))));

/** (e^r - 1) / r, for |r| up to ln 2. */
const EXP = [1, 0.50000036, 0.16666618, 0.041661233, 0.008335938, 0.0014104682, 0.00019629048];
/** (e^r - 1 - r) / r², for |r| up to half of ln 2. */
const EXPM1 = [0.49999997, 0.16666546, 0.041667435, 0.00836626, 0.0013870661];
/** (ln(1 + f) - f) / f², for 1 + f from √½ to √2. */
const LOG = [-0.4999999, 0.33333948, -0.25001785, 0.19962159, -0.16570087, 0.14916879, -0.14309208, 0.08738964];
/** 2 (atanh s - s) / s³ in s², for s = f / (2 + f). */
const ATANH = [0.6666666, 0.40000972, 0.28498793, 0.24278855];
/** (atan t - t) / t³ in t², for t up to 1. */
const ATAN = [-0.33333153, 0.19993773, -0.14211056, 0.10666004, -0.075522125, 0.043211833, -0.01636791, 0.0029206877];
/** (sin r - r) / r³ and cos r in r², for |r| up to 0.786, just over an eighth of a turn. */
const SIN = [-0.16666655, 0.00833219, -0.00019518405];
const COS = [1, -0.5, 0.041666646, -0.0013887301, 2.443067e-5];
/** erf(x) / x - 1 in x², for |x| up to 1. */
const ERF = [0.12837912, -0.3761232, 0.112801135, -0.026709218, 0.0049149147, -0.0005619948];
/** ln erfc(1 + t), for t from 0 to 3. */
const LOG_ERFC = [-1.8496056, -2.63896, -0.8432181, -0.04104714, 0.009046299, -0.0011569563];

export function swapLanes<V extends Vector>(k: Emitter, vector: V, distance: number): V {
  return (vector.kind === "floats" ? k.f32.swapLanes(vector, distance) : k.i32.swapLanes(vector, distance)) as V;
}

/** A horizontal reduction, which leaves the result in every lane. `combine` must be commutative. */
export function reduceLanes<V extends Vector>(k: Emitter, vector: V, combine: (a: V, b: V) => V): V {
  let folded = vector;
  for (let distance = k.target.lanes / 2; distance >= 1; distance /= 2) {
    folded = combine(folded, swapLanes(k, folded, distance));
  }
  return folded;
}

/** A step of Kahan summation. The caller adds `error` to the next term. It is 0 once the total is not finite. */
export function kahanAdd({ f32, i32 }: Arithmetic, sum: Floats, term: Floats): { total: Floats; error: Floats } {
  const total = f32.add(sum, term);
  const error = f32.add(f32.sub(sum, total), term);
  return { total, error: f32.select(i32.compare(i32.bitsOf(f32.abs(error)), "lt", INFINITY_BITS), error, 0) };
}

function polynomial({ f32 }: Arithmetic, x: Floats, coefficients: readonly number[]): Floats {
  const terms: readonly FloatsLike[] = coefficients;
  return terms.reduceRight((sum, coefficient) => f32.mulAdd(x, sum, coefficient)) as Floats;
}

function clamp({ f32 }: Arithmetic, x: Floats, limit: number): Floats {
  return f32.min(limit, f32.max(-limit, x));
}

/** Negates `value` where `signs` has its top bit set. */
function xorSign({ f32, i32 }: Arithmetic, value: Floats, signs: Ints): Floats {
  return f32.fromBits(i32.xor(i32.bitsOf(value), i32.and(signs, SIGN)));
}

function subtractMultiple({ f32 }: Arithmetic, x: Floats, n: Floats, parts: readonly number[]): Floats {
  return parts.reduce((rest, part) => f32.mulAdd(n, -part, rest), x);
}

/** Range reduction to `x = n * octaves * ln 2 + rest`. `scale` is 2^(n + shift), which is zero for a power of -127. */
function reduceExponent(k: Arithmetic, x: Floats, octaves: number, shift = 0): { scale: Floats; rest: Floats } {
  const { f32, i32 } = k;
  const bias = ROUNDING_BIAS + 127 + shift;
  const biased = f32.mulAdd(x, Math.LOG2E / octaves, bias);
  const step = LN2.map((part) => part * octaves);
  const rest = subtractMultiple(k, x, f32.sub(biased, bias), step);
  return { scale: f32.fromBits(i32.shiftLeft(i32.bitsOf(biased), FRACTION_BITS)), rest };
}

/** e^(x + tail). Scaling twice by the root of a power of four overflows and underflows just as the result should. */
function expOfSum(k: Arithmetic, x: Floats, tail?: Floats): Floats {
  const { f32 } = k;
  const { scale, rest } = reduceExponent(k, clamp(k, x, 127 * 2 * Math.LN2), 2);
  const r = tail ? f32.add(rest, tail) : rest;
  return f32.mul(f32.mul(polynomial(k, r, [1, ...EXP]), scale), scale);
}

export function exp(k: Arithmetic, x: Floats): Floats {
  return expOfSum(k, x);
}

/** 1 + e^-x. Since underflow is lost in the sum, one scaling is enough, and a shorter polynomial. */
export function sigmoidDivisor(k: Arithmetic, x: Floats): Floats {
  const { f32 } = k;
  const { scale, rest } = reduceExponent(k, f32.min(20, f32.max(-89, x)), -1, -1);
  const doubled = [1, 1, ...EXPM1].map((coefficient, power) => 2 * coefficient * (-1) ** power);
  return f32.mulAdd(polynomial(k, rest, doubled), scale, 1);
}

/** (e^x - 1) / 2, which has no intermediate overflow. */
function halfExpm1(k: Arithmetic, x: Floats): Floats {
  const { f32 } = k;
  const { scale, rest } = reduceExponent(k, x, 1, -1);
  const excess = f32.mulAdd(f32.mul(polynomial(k, rest, EXPM1), rest), rest, rest);
  return f32.mulAdd(excess, scale, f32.sub(scale, 0.5));
}

export function expm1(k: Arithmetic, x: Floats): Floats {
  const { f32 } = k;
  const half = halfExpm1(k, f32.min(89, f32.max(-20, x)));
  return f32.select(f32.compare(f32.abs(x), "lt", 2 ** -24), x, f32.add(half, half));
}

export function tanh(k: Arithmetic, x: Floats): Floats {
  const { f32, i32 } = k;
  const half = halfExpm1(k, f32.max(-20, f32.mul(f32.abs(x), -2)));
  return xorSign(k, f32.div(f32.abs(half), f32.add(half, 1)), i32.bitsOf(x));
}

export function erf(k: Arithmetic, x: Floats): Floats {
  const { f32, i32 } = k;
  const magnitude = f32.min(4, f32.abs(x));
  // The exponent is bounded, so it needs neither the clamp nor the second scaling of `exp`.
  const { scale, rest } = reduceExponent(k, polynomial(k, f32.sub(magnitude, 1), LOG_ERFC), 1);
  const negated = [1, 1, ...EXPM1].map((coefficient) => -coefficient);
  const far = f32.mulAdd(polynomial(k, rest, negated), scale, 1);
  const near = f32.mulAdd(polynomial(k, f32.mul(magnitude, magnitude), ERF), magnitude, magnitude);
  return xorSign(k, f32.select(f32.compare(magnitude, "lt", 1), near, far), i32.bitsOf(x));
}

/** Writes a positive finite `x` as `2^exponent * (1 + f)`, with `1 + f` from √½ to √2. */
function decompose({ f32, i32 }: Arithmetic, x: Floats): { exponent: Floats; f: Floats } {
  const subnormal = f32.compare(x, "lt", 2 ** -126);
  // A subnormal's bits, read as an integer, are 2^149 times its value.
  const bits = i32.bitsOf(f32.select(subnormal, f32.fromInts(i32.bitsOf(x)), x));
  const power = i32.shiftRightSigned(i32.sub(bits, floatBits(Math.SQRT1_2)), FRACTION_BITS);
  const f = f32.sub(f32.fromBits(i32.sub(bits, i32.shiftLeft(power, FRACTION_BITS))), 1);
  return { exponent: f32.fromInts(i32.sub(power, i32.and(subnormal, 149))), f };
}

/** `ordinary` where `x` is positive and finite, and the logarithm of `x` elsewhere. */
function withLogLimits({ f32 }: Arithmetic, x: Floats, ordinary: Floats): Floats {
  const positive = f32.select(f32.compare(x, "lt", Number.POSITIVE_INFINITY), ordinary, x);
  const other = f32.select(f32.compare(x, "eq", 0), Number.NEGATIVE_INFINITY, Number.NaN);
  return f32.select(f32.compare(x, "gt", 0), positive, other);
}

/** ln x + tail. */
function logPlus(k: Arithmetic, x: Floats, tail?: Floats): Floats {
  const { f32 } = k;
  const { exponent, f } = decompose(k, x);
  const small = tail ? f32.mulAdd(exponent, LN2[1], tail) : f32.mul(exponent, LN2[1]);
  const fraction = f32.add(f32.mulAdd(f32.mul(polynomial(k, f, LOG), f), f, small), f);
  return withLogLimits(k, x, f32.mulAdd(exponent, LN2[0], fraction));
}

export function log(k: Arithmetic, x: Floats): Floats {
  return logPlus(k, x);
}

export function log1p(k: Arithmetic, x: Floats): Floats {
  const { f32 } = k;
  const sum = f32.add(x, 1);
  const roundingError = f32.sub(x, f32.sub(sum, 1));
  const result = logPlus(k, sum, f32.div(roundingError, sum));
  return f32.select(f32.compare(x, "eq", 0), x, result);
}

/** A constant as a leading part of 12 bits, whose multiples by an exponent are exact, and the rest. */
function splitConstant(value: number): [high: number, low: number] {
  const high = Math.round(value * 2 ** 12) / 2 ** 12;
  return [high, value - high];
}

/** The logarithm to another base. The small terms are added first, so that a power of the base comes out exact. */
function logToBase(k: Arithmetic, x: Floats, logOf2: number, logOfE: number): Floats {
  const { f32 } = k;
  const { exponent, f } = decompose(k, x);
  const [[twoHigh, twoLow], [eHigh, eLow]] = [logOf2, logOfE].map(splitConstant);
  const slope = f32.mulAdd(f32.mul(polynomial(k, f, LOG), f), logOfE, eLow);
  const small = f32.mulAdd(slope, f, f32.mul(exponent, twoLow));
  return withLogLimits(k, x, f32.mulAdd(exponent, twoHigh, f32.mulAdd(f, eHigh, small)));
}

export function log2(k: Arithmetic, x: Floats): Floats {
  return logToBase(k, x, 1, Math.LOG2E);
}

export function log10(k: Arithmetic, x: Floats): Floats {
  return logToBase(k, x, Math.LN2 * Math.LOG10E, Math.LOG10E);
}

/** The angle of the point (x, y), with the special cases of C's `atan2`. It is reduced to the first octant. */
export function atan2(k: Arithmetic, y: Floats, x: Floats): Floats {
  const { f32, i32 } = k;
  const [rise, run] = [f32.abs(y), f32.abs(x)];
  const isSteep = f32.compare(rise, "gt", run);
  const ratio = f32.div(f32.select(isSteep, run, rise), f32.select(isSteep, rise, run));
  // Two zeros, or two infinities, have no ratio.
  const t = f32.select(f32.compare(rise, "eq", run), f32.select(f32.compare(run, "eq", 0), 0, 1), ratio);
  const square = f32.mul(t, t);
  const octant = f32.mulAdd(f32.mul(polynomial(k, square, ATAN), square), t, t);
  const quadrant = f32.select(isSteep, f32.sub(Math.PI / 2, octant), octant);
  const half = f32.select(i32.shiftRightSigned(i32.bitsOf(x), 31), f32.sub(Math.PI, quadrant), quadrant);
  return xorSign(k, half, i32.bitsOf(y));
}

/** An angle as quarter turns, of which the low two bits count, and a remainder of up to an eighth of a turn. */
interface ReducedAngle {
  readonly quarters: Ints;
  readonly rest: Floats;
}

/** Cody-Waite range reduction, whose products are exact below `LARGE_ANGLE`. */
function codyWaite(k: Arithmetic, angle: Floats): ReducedAngle {
  const biased = k.f32.mulAdd(angle, 2 / Math.PI, ROUNDING_BIAS);
  return {
    quarters: k.i32.bitsOf(biased),
    rest: subtractMultiple(k, angle, k.f32.sub(biased, ROUNDING_BIAS), HALF_PI),
  };
}

/** Payne-Hanek range reduction, in fixed point with 2^32 to a turn, so that whole turns overflow and vanish. */
function payneHanek({ f32, i32 }: Arithmetic, angle: Floats): ReducedAngle {
  const exponent = i32.shiftRight(i32.bitsOf(angle), FRACTION_BITS);
  const significand = i32.or(i32.and(i32.bitsOf(angle), 2 ** FRACTION_BITS - 1), 2 ** FRACTION_BITS);
  const [whole, fraction] = TURNS_PER_ULP.map((table) => i32.gather(table, exponent));
  const carry = i32.fromFloats(f32.mul(f32.fromInts(significand), f32.fromBits(fraction)));
  const turns = i32.add(i32.mul(significand, whole), carry);
  // The rest has more bits than a float, so it is converted in two parts.
  const rest = i32.shiftLeft(turns, 2);
  const [high, low] = [0xffff0000, 0xffff].map((mask) => f32.fromInts(i32.and(rest, mask)));
  const small = f32.mulAdd(high, (Math.PI / 2 - HALF_PI[0]) / 2 ** 32, f32.mul(low, Math.PI / 2 ** 33));
  return { quarters: i32.shiftRight(i32.add(turns, 2 ** 29), 30), rest: f32.mulAdd(high, HALF_PI[0] / 2 ** 32, small) };
}

/** sin(|x| + quarterTurns * π/2). */
function sineOfMagnitude(k: Arithmetic, x: Floats, quarterTurns: number): Floats {
  const { f32, i32 } = k;
  const angle = f32.abs(x);
  const small = codyWaite(k, angle);
  const isLarge = i32.and(f32.compare(angle, "ge", LARGE_ANGLE), f32.compare(angle, "lt", Number.POSITIVE_INFINITY));
  const withLarge = (): [Floats, Ints] => {
    const large = payneHanek(k, angle);
    return [f32.select(isLarge, large.rest, small.rest), i32.select(isLarge, large.quarters, small.quarters)];
  };
  const [r, quarters] = k.fixUpIfAny?.(isLarge, [small.rest, small.quarters], withLarge) ?? withLarge();
  const quadrant = i32.add(quarters, quarterTurns);

  const square = f32.mul(r, r);
  const sine = f32.mulAdd(f32.mul(polynomial(k, square, SIN), square), r, r);
  const cosine = polynomial(k, square, COS);
  const isOdd = i32.shiftRightSigned(i32.shiftLeft(quadrant, 31), 31);
  return xorSign(k, f32.select(isOdd, cosine, sine), i32.shiftLeft(quadrant, 30));
}

export function sin(k: Arithmetic, x: Floats): Floats {
  return xorSign(k, sineOfMagnitude(k, x, 0), k.i32.bitsOf(x));
}

export function cos(k: Arithmetic, x: Floats): Floats {
  return sineOfMagnitude(k, x, 1);
}

/** The leading 12 bits. The product of two such numbers is exact. */
function highPart({ f32, i32 }: Arithmetic, x: Floats): Floats {
  return f32.fromBits(i32.and(i32.bitsOf(x), 0xfffff000));
}

/** The logarithm to about 30 bits, as a high and a low part, since `pow` magnifies its error up to a hundred times. */
function preciseLog(k: Arithmetic, x: Floats): [high: Floats, low: Floats] {
  const { f32 } = k;
  const { exponent, f } = decompose(k, x);
  // ln(1 + f) = t + t³/12 + ..., where t = 2s = f / (1 + f/2).
  const divisor = f32.mulAdd(f, 0.5, 1);
  const tHigh = highPart(k, f32.div(f, divisor));
  const fHigh = highPart(k, f);
  const factor = f32.mul(tHigh, -0.5);
  const remainder = f32.mulAdd(factor, f32.sub(f, fHigh), f32.mulAdd(factor, fHigh, f32.sub(f, tHigh)));
  const tLow = f32.div(remainder, divisor);
  const s = f32.mul(f32.add(tHigh, tLow), 0.5);
  const square = f32.mul(s, s);
  const small = f32.mulAdd(f32.mul(polynomial(k, square, ATANH), square), s, f32.mulAdd(exponent, LN2[1], tLow));
  const large = f32.mul(exponent, LN2[0]);
  const high = highPart(k, f32.add(f32.add(large, tHigh), small));
  return [high, f32.add(f32.add(f32.sub(large, high), tHigh), small)];
}

/** `x` to the power `y`, with the special cases of C's `pow`. */
export function pow(k: Arithmetic, x: Floats, y: Floats): Floats {
  const { f32, i32 } = k;
  const magnitude = f32.abs(x);
  const [logHigh, logLow] = preciseLog(k, magnitude);
  // Every power beyond this is an even integer, and takes any base but 1 to zero or infinity.
  const power = clamp(k, y, 2 ** 32);
  const powerHigh = highPart(k, power);
  const high = f32.mul(powerHigh, logHigh);
  const low = f32.mulAdd(power, logLow, f32.mul(f32.sub(power, powerHigh), logHigh));
  const sum = f32.add(high, low);
  const tail = clamp(k, f32.add(f32.sub(high, sum), low), 2 ** -10);
  const limit = withLogLimits(k, magnitude, f32.of(0));
  const unsigned = expOfSum(k, f32.mulAdd(limit, power, sum), tail);

  const hasFraction = (value: Floats): Ints => f32.compare(f32.round(value, "zero"), "ne", value);
  const isFractional = hasFraction(power);
  const isOdd = i32.select(isFractional, 0, hasFraction(f32.mul(power, 0.5)));
  const signed = xorSign(k, unsigned, i32.and(isOdd, i32.bitsOf(x)));
  const isNegative = i32.and(f32.compare(x, "lt", 0), f32.compare(x, "gt", Number.NEGATIVE_INFINITY));
  const real = f32.select(i32.and(isNegative, isFractional), Number.NaN, signed);
  return f32.select(i32.or(f32.compare(y, "eq", 0), f32.compare(x, "eq", 1)), 1, real);
}
