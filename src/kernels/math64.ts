/**
 * The functions of math.ts for f64, accurate to a few ulp with or without FMA. The polynomials are least-squares fits on
 * Chebyshev nodes, lowest power first. Clamps take their input as the second operand, which propagates a NaN.
 */
import type { Arithmetic64, Doubles, DoublesLike, Longs } from "./language/emitter.js";
import { doubleBits, ROUNDING_BIAS_64 as ROUNDING_BIAS } from "./language/lanes64.js";

export const SIGN = -(2n ** 63n);
export const FRACTION_BITS = 52;
export const EXPONENT_BIAS = 1023;
export const SMALLEST_NORMAL = 2 ** -1022;
const INFINITY = Number.POSITIVE_INFINITY;

/** Constants split for Cody-Waite reduction: the leading parts are so short that small multiples of them are exact. */
const LN2 = [0.6931471803691238, 1.9082149292705877e-10];
const HALF_PI = [1.5707963267341256, 6.077100506303966e-11, 2.0222662487111665e-21, 8.4784276603689e-32];
const LARGE_ANGLE = 2 ** 20;
const LOG10_2 = [0.301029995663157, 8.241712586023572e-13];
const LOG10_E = [0.4342944622039795, 1.9699272335463627e-8];

const DIGIT_BITS = 24;
const DIGIT = 2 ** DIGIT_BITS;
/** The digits of 2/π in base 2^24, after three zeros. */
const TWO_OVER_PI = Int32Array.from(
  [
    "0 0 0 a2f983 6e4e44 1529fc 2757d1 f534dd c0db62 95993c 439041 fe5163 abdebb c561b7 246e3a 424dd2 e00649 2eea09",
    "d1921c fe1deb 1cb129 a73ee8 8235f5 2ebb44 84e99c 7026b4 5f7e41 3991d6 398353 39f49c 845f8b bdf928 3b1ff8 97ffde",
    "05980f ef2f11 8b5a0a 6d1f6d 367ecf 27cb09 b74f46 3f669e 5fea2d 7527ba c7ebe5 f17b3d 0739f7 8a5292 ea6bfb 5fb11f",
    "8d5d08 560330",
  ]
    .join(" ")
    .split(" "),
  (digit) => Number.parseInt(digit, 16),
);
/** No f64 lies within 2^-62 of a multiple of π/2, so this many digits after the point leave a full significand. */
const REDUCED_DIGITS = 6;

/** (e^r - 1 - r) / r², for |r| up to half of ln 2. */
const EXPM1 = [
  0.5, 0.16666666666666677, 0.04166666666666668, 0.008333333333321452, 0.0013888888888877453, 0.00019841269886524204,
  2.4801587340582486e-5, 2.7557243848841564e-6, 2.7557259251439443e-7, 2.510915176896406e-8, 2.091948207520215e-9,
];
/** 2 (atanh s - s) / s³ in s², for s = f / (2 + f) and 1 + f from √½ to √2. */
const ATANH = [
  0.6666666666666736, 0.39999999999405383, 0.2857142874409988, 0.2222219842096405, 0.18183571383916888,
  0.15313886090295198, 0.14797471593396233,
];
/** (2 atanh s - t - t³/12) / t⁵ in t², for t = 2s. */
const ATANH_TAIL = [
  0.012500000000000743, 0.002232142857035172, 0.00043402778374242824, 8.877824104952275e-5, 1.8782693346029594e-5,
  4.045496375175383e-6, 1.0071508952835268e-6,
];
/** (atan t - t) / t³ in t², for t up to 1. */
const ATAN = [
  -0.3333333333333305, 0.19999999999948692, -0.14285714282430603, 0.11111111003070195, -0.0909090693678928,
  0.07692279100141299, -0.06666398235341969, 0.058804942151619084, -0.052533727404148904, 0.047218377835664356,
  -0.042179326042472626, 0.03661692747729366, -0.029864802953788634, 0.021937452830495575, -0.013856385857044714,
  0.007165514669847387, -0.0028690958592097996, 0.0008257741139984883, -0.00015096691227748673, 1.3106194819062978e-5,
];
/** (sin r - r) / r³ and (cos r - 1) / r² in r², for |r| up to 0.786, just over an eighth of a turn. */
const SIN = [
  -0.1666666666666663, 0.008333333333321952, -0.0001984126982949369, 2.7557313595130822e-6, -2.505074427098086e-8,
  1.5896048324865188e-10,
];
const COS = [
  -0.5, 0.041666666666666595, -0.001388888888887344, 2.4801587289096124e-5, -2.755731424949598e-7, 2.087571019323282e-9,
  -1.1359007114925103e-11,
];
/** erf(x) / x - 1 in x², for |x| up to 1. */
const ERF = [
  0.12837916709551256, -0.3761263890318347, 0.11283791670943219, -0.026866170643026575, 0.005223977605729017,
  -0.0008548325919650351, 0.00012055293465187195, -1.492471250893426e-5, 1.6447154860430853e-6, -1.6206608295934612e-7,
  1.3712628546197462e-8, -7.783071541978582e-10,
];
/** ln erfc(1 + t), for t from 0 to 5. */
const LOG_ERFC = [
  -1.8496055099332485, -2.638967514234718, -0.843107256362548, -0.04156109795981284, 0.010033824484099518,
  -0.0019778968447570215, 0.0002372987676733344, 2.6344758748265918e-5, -2.7292266063943445e-5, 9.800568997816026e-6,
  -2.262260164139035e-6, 3.010272963985526e-7, 6.219690654379223e-9, -1.3351308639876022e-8, 3.1044015414504173e-9,
  -3.517679794943925e-10, 1.684818878249855e-11,
];

export function kahanAdd({ f64 }: Arithmetic64, sum: Doubles, term: Doubles): { total: Doubles; error: Doubles } {
  const total = f64.add(sum, term);
  const error = f64.add(f64.sub(sum, total), term);
  return { total, error: f64.select(f64.compare(f64.abs(error), "lt", INFINITY), error, 0) };
}

function polynomial({ f64 }: Arithmetic64, x: Doubles, coefficients: readonly number[]): Doubles {
  const terms: readonly DoublesLike[] = coefficients;
  return terms.reduceRight((sum, coefficient) => f64.mulAdd(x, sum, coefficient)) as Doubles;
}

function clamp({ f64 }: Arithmetic64, x: Doubles, limit: number): Doubles {
  return f64.min(limit, f64.max(-limit, x));
}

/** Negates `value` where `signs` has its top bit set. */
export function xorSign({ f64, i64 }: Arithmetic64, value: Doubles, signs: Longs): Doubles {
  return f64.fromBits(i64.xor(i64.bitsOf(value), i64.and(signs, SIGN)));
}

/** Keeps this many leading bits, so that a product with another short number is exact. */
export function highPart({ f64, i64 }: Arithmetic64, x: Doubles, bits: number): Doubles {
  return f64.fromBits(i64.and(i64.bitsOf(x), -(2 ** (FRACTION_BITS + 1 - bits))));
}

/** Converts an integer from 0 up to 2^52. */
function fromUnsigned({ f64, i64 }: Arithmetic64, n: Longs): Doubles {
  return f64.sub(f64.fromBits(i64.or(n, doubleBits(2 ** FRACTION_BITS))), 2 ** FRACTION_BITS);
}

/** The power of two whose exponent field is the low bits of `biased`. */
function powerOfTwo({ f64, i64 }: Arithmetic64, biased: Longs): Doubles {
  return f64.fromBits(i64.shiftLeft(biased, FRACTION_BITS));
}

function subtractMultiple({ f64 }: Arithmetic64, x: Doubles, n: Doubles, parts: readonly number[]): Doubles {
  return parts.reduce((rest, part) => f64.mulAdd(n, -part, rest), x);
}

/** Writes e^(x + tail) as `2^n * (1 + excess)`. The low bits of `power` are `n + bias`. */
function reduceExponent(k: Arithmetic64, x: Doubles, bias: number, tail?: Doubles): { power: Longs; excess: Doubles } {
  const { f64, i64 } = k;
  const biased = f64.mulAdd(x, Math.LOG2E, ROUNDING_BIAS + bias);
  const rest = subtractMultiple(k, x, f64.sub(biased, ROUNDING_BIAS + bias), LN2);
  const r = tail ? f64.add(rest, tail) : rest;
  return { power: i64.bitsOf(biased), excess: f64.mulAdd(f64.mul(polynomial(k, r, EXPM1), r), r, r) };
}

/** e^(x + tail). Scaling twice, by half of the power each time, overflows and underflows just as the result should. */
function expOfSum(k: Arithmetic64, x: Doubles, tail?: Doubles): Doubles {
  const { f64, i64 } = k;
  // Down here the second scale is zero, which saves the slow step through a subnormal.
  const bounded = f64.min(710, f64.max(-2 * EXPONENT_BIAS * Math.LN2, x));
  const { power, excess } = reduceExponent(k, bounded, 2 * EXPONENT_BIAS, tail);
  const half = i64.shiftRight(power, 1);
  const scale = powerOfTwo(k, half);
  return f64.mul(f64.mulAdd(excess, scale, scale), powerOfTwo(k, i64.sub(power, half)));
}

export function exp(k: Arithmetic64, x: Doubles): Doubles {
  return expOfSum(k, x);
}

/** 1 + e^-x. */
export function sigmoidDivisor(k: Arithmetic64, x: Doubles): Doubles {
  return k.f64.add(exp(k, k.f64.max(-40, k.f64.sub(0, x))), 1);
}

/** (e^x - 1) / 2, which has no intermediate overflow. */
function halfExpm1(k: Arithmetic64, x: Doubles): Doubles {
  const { power, excess } = reduceExponent(k, k.f64.max(-40, x), EXPONENT_BIAS - 1);
  const scale = powerOfTwo(k, power);
  return k.f64.mulAdd(excess, scale, k.f64.sub(scale, 0.5));
}

export function expm1(k: Arithmetic64, x: Doubles): Doubles {
  const { f64 } = k;
  const half = halfExpm1(k, f64.min(710, x));
  return f64.select(f64.compare(f64.abs(x), "lt", 2 ** -54), x, f64.add(half, half));
}

export function tanh(k: Arithmetic64, x: Doubles): Doubles {
  const { f64, i64 } = k;
  const half = halfExpm1(k, f64.mul(f64.abs(x), -2));
  return xorSign(k, f64.div(f64.abs(half), f64.add(half, 1)), i64.bitsOf(x));
}

export function erf(k: Arithmetic64, x: Doubles): Doubles {
  const { f64, i64 } = k;
  const magnitude = f64.min(6, f64.abs(x));
  const logErfc = polynomial(k, f64.sub(magnitude, 1), LOG_ERFC);
  const { power, excess } = reduceExponent(k, logErfc, EXPONENT_BIAS);
  const far = f64.mulAdd(f64.sub(-1, excess), powerOfTwo(k, power), 1);
  const near = f64.mulAdd(polynomial(k, f64.mul(magnitude, magnitude), ERF), magnitude, magnitude);
  return xorSign(k, f64.select(f64.compare(magnitude, "lt", 1), near, far), i64.bitsOf(x));
}

/** Writes a positive finite `x` as `2^exponent * (1 + f)`, with `1 + f` from √½ to √2. */
function decompose(k: Arithmetic64, x: Doubles): { exponent: Doubles; f: Doubles } {
  const { f64, i64 } = k;
  const subnormal = f64.compare(x, "lt", SMALLEST_NORMAL);
  // A subnormal's bits, read as an integer, are 2^1074 times its value.
  const bits = i64.bitsOf(f64.select(subnormal, fromUnsigned(k, i64.bitsOf(x)), x));
  const shifted = i64.add(bits, doubleBits(1) - doubleBits(Math.SQRT1_2));
  const significand = i64.add(i64.and(shifted, 2 ** FRACTION_BITS - 1), doubleBits(Math.SQRT1_2));
  const field = fromUnsigned(k, i64.shiftRight(shifted, FRACTION_BITS));
  return {
    exponent: f64.sub(field, f64.select(subnormal, EXPONENT_BIAS + 1074, EXPONENT_BIAS)),
    f: f64.sub(f64.fromBits(significand), 1),
  };
}

/** `ordinary` where `x` is positive and finite, and the logarithm of `x` elsewhere. */
function withLogLimits({ f64 }: Arithmetic64, x: Doubles, ordinary: DoublesLike): Doubles {
  const positive = f64.select(f64.compare(x, "lt", INFINITY), ordinary, x);
  const other = f64.select(f64.compare(x, "eq", 0), -INFINITY, Number.NaN);
  return f64.select(f64.compare(x, "gt", 0), positive, other);
}

/** ln(1 + f) - f, from ln(1 + f) = 2 atanh s and 2s = f - fs. */
function logExcess(k: Arithmetic64, f: Doubles): Doubles {
  const { f64 } = k;
  const s = f64.div(f, f64.add(f, 2));
  const square = f64.mul(s, s);
  return f64.mul(s, f64.sub(f64.mul(polynomial(k, square, ATANH), square), f));
}

/** ln x + tail. */
function logPlus(k: Arithmetic64, x: Doubles, tail: DoublesLike): Doubles {
  const { f64 } = k;
  const { exponent, f } = decompose(k, x);
  const fraction = f64.add(f64.add(logExcess(k, f), f64.mulAdd(exponent, LN2[1], tail)), f);
  return withLogLimits(k, x, f64.mulAdd(exponent, LN2[0], fraction));
}

export function log(k: Arithmetic64, x: Doubles): Doubles {
  return logPlus(k, x, 0);
}

export function log1p(k: Arithmetic64, x: Doubles): Doubles {
  const { f64 } = k;
  const sum = f64.add(x, 1);
  const roundingError = f64.sub(x, f64.sub(sum, 1));
  return f64.select(f64.compare(x, "eq", 0), x, logPlus(k, sum, f64.div(roundingError, sum)));
}

export function log2(k: Arithmetic64, x: Doubles): Doubles {
  const { f64 } = k;
  const { exponent, f } = decompose(k, x);
  return withLogLimits(k, x, f64.mulAdd(f64.add(logExcess(k, f), f), Math.LOG2E, exponent));
}

/** The large terms are added with their rounding error, so that a power of ten comes out exact. */
export function log10(k: Arithmetic64, x: Doubles): Doubles {
  const { f64 } = k;
  const { exponent, f } = decompose(k, x);
  const fHigh = highPart(k, f, 26);
  const [whole, part] = [f64.mul(exponent, LOG10_2[0]), f64.mul(fHigh, LOG10_E[0])];
  const sum = f64.add(whole, part);
  const lows = f64.mulAdd(exponent, LOG10_2[1], f64.mulAdd(fHigh, LOG10_E[1], f64.add(f64.sub(whole, sum), part)));
  const small = f64.mulAdd(f64.add(logExcess(k, f), f64.sub(f, fHigh)), Math.LOG10E, lows);
  return withLogLimits(k, x, f64.add(sum, small));
}

/** The angle of the point (x, y), with the special cases of C's `atan2`. It is reduced to the first octant. */
export function atan2(k: Arithmetic64, y: Doubles, x: Doubles): Doubles {
  const { f64, i64 } = k;
  const [rise, run] = [f64.abs(y), f64.abs(x)];
  const isSteep = f64.compare(rise, "gt", run);
  const ratio = f64.div(f64.select(isSteep, run, rise), f64.select(isSteep, rise, run));
  // Two zeros, or two infinities, have no ratio.
  const t = f64.select(f64.compare(rise, "eq", run), f64.select(f64.compare(run, "eq", 0), 0, 1), ratio);
  const square = f64.mul(t, t);
  const octant = f64.mulAdd(f64.mul(polynomial(k, square, ATAN), square), t, t);
  const quadrant = f64.select(isSteep, f64.sub(Math.PI / 2, octant), octant);
  const half = f64.select(i64.compare(i64.bitsOf(x), "lt", 0), f64.sub(Math.PI, quadrant), quadrant);
  return xorSign(k, half, i64.bitsOf(y));
}

/** An angle as a remainder of up to an eighth of a turn, and quarter turns, of which the low two bits count. */
type ReducedAngle = [rest: Doubles, quarters: Longs];

/** Cody-Waite range reduction, whose products are exact below `LARGE_ANGLE`. */
function codyWaite(k: Arithmetic64, angle: Doubles): ReducedAngle {
  const biased = k.f64.mulAdd(angle, 2 / Math.PI, ROUNDING_BIAS);
  return [subtractMultiple(k, angle, k.f64.sub(biased, ROUNDING_BIAS), HALF_PI), k.i64.bitsOf(biased)];
}

/** Payne-Hanek range reduction: a long multiplication by 2/π in base 2^24, of only the columns round the point. */
function payneHanek(k: Arithmetic64, angle: Doubles): ReducedAngle {
  const { f64, i64 } = k;
  // The angle is four digits times 2^24 to the power `place`, which is -2 or more.
  const field = fromUnsigned(k, i64.shiftRight(i64.bitsOf(angle), FRACTION_BITS));
  const place = f64.round(f64.div(f64.sub(field, EXPONENT_BIAS + FRACTION_BITS), DIGIT_BITS), "down");
  const inverse = powerOfTwo(k, i64.bitsOf(f64.mulAdd(place, -DIGIT_BITS, ROUNDING_BIAS + EXPONENT_BIAS)));
  let upper = f64.mul(angle, inverse);
  const digits = [0, 1, 2, 3].map(() => {
    const whole = upper;
    upper = f64.round(f64.mul(whole, 1 / DIGIT), "zero");
    return f64.mulAdd(upper, -DIGIT, whole);
  });
  const first = i64.and(i64.bitsOf(f64.add(place, ROUNDING_BIAS + 2)), 0xff);
  const window = Array.from({ length: digits.length + REDUCED_DIGITS }, (_, i) =>
    fromUnsigned(k, i64.gather(TWO_OVER_PI, i64.add(first, i))),
  );
  const columnSum = (column: number, carry: Doubles): Doubles =>
    digits.reduce((sum, digit, i) => f64.mulAdd(digit, window[column + i], sum), carry);

  // Carries round to nearest, so that digits have either sign and adding them up cancels nothing.
  let [carry, fraction] = [f64.of(0), f64.of(0)];
  for (let column = REDUCED_DIGITS; column > 0; column--) {
    const sum = f64.mul(columnSum(column, carry), 1 / DIGIT);
    carry = f64.round(sum, "even");
    fraction = f64.mulAdd(fraction, 1 / DIGIT, f64.sub(sum, carry));
  }
  const rest = f64.mulAdd(fraction, HALF_PI[0], f64.mul(fraction, HALF_PI[1]));
  return [rest, i64.bitsOf(f64.add(columnSum(0, carry), ROUNDING_BIAS))];
}

/** sin(|x| + quarterTurns * π/2). */
function sineOfMagnitude(k: Arithmetic64, x: Doubles, quarterTurns: number): Doubles {
  const { f64, i64 } = k;
  const angle = f64.abs(x);
  const small = codyWaite(k, angle);
  const isLarge = i64.and(f64.compare(angle, "ge", LARGE_ANGLE), f64.compare(angle, "lt", INFINITY));
  const [r, quarters] = k.fixUpIfAny(isLarge, small, (): ReducedAngle => {
    const large = payneHanek(k, f64.select(isLarge, angle, LARGE_ANGLE));
    return [f64.select(isLarge, large[0], small[0]), i64.select(isLarge, large[1], small[1])];
  });
  const quadrant = i64.add(quarters, quarterTurns);

  const square = f64.mul(r, r);
  const sine = f64.mulAdd(f64.mul(polynomial(k, square, SIN), square), r, r);
  const cosine = polynomial(k, square, [1, ...COS]);
  const isOdd = i64.sub(0, i64.and(quadrant, 1));
  return xorSign(k, f64.select(isOdd, cosine, sine), i64.shiftLeft(quadrant, 62));
}

export function sin(k: Arithmetic64, x: Doubles): Doubles {
  return xorSign(k, sineOfMagnitude(k, x, 0), k.i64.bitsOf(x));
}

export function cos(k: Arithmetic64, x: Doubles): Doubles {
  return sineOfMagnitude(k, x, 1);
}

/** The logarithm to about 64 bits, as a high part of 26 and a low part, since `pow` magnifies its error 700 times. */
function preciseLog(k: Arithmetic64, x: Doubles): [high: Doubles, low: Doubles] {
  const { f64 } = k;
  const { exponent, f } = decompose(k, x);
  // ln(1 + f) = t + t³/12 + ..., where t = f / (1 + f/2). The cube of `tHigh` is exact.
  const divisor = f64.mulAdd(f, 0.5, 1);
  const t = f64.div(f, divisor);
  const [tHigh, fHigh] = [highPart(k, t, 17), highPart(k, f, 26)];
  const factor = f64.mul(tHigh, -0.5);
  const tLow = f64.div(f64.mulAdd(factor, f64.sub(f, fHigh), f64.mulAdd(factor, fHigh, f64.sub(f, tHigh))), divisor);
  const square = f64.mul(t, t);
  const cube = f64.mul(f64.mul(tHigh, tHigh), tHigh);
  const termHigh = highPart(k, f64.mul(cube, 1 / 12), 26);
  const cubeLow = f64.mulAdd(tLow, f64.mulAdd(tHigh, f64.add(tHigh, t), square), f64.mulAdd(termHigh, -12, cube));
  const lows = f64.mulAdd(cubeLow, 1 / 12, f64.mulAdd(exponent, LN2[1], tLow));
  const small = f64.mulAdd(f64.mul(polynomial(k, square, ATANH_TAIL), square), f64.mul(square, t), lows);
  const large = f64.mul(exponent, LN2[0]);
  const addTerms = (start: Doubles): Doubles => f64.add(f64.add(f64.add(start, tHigh), termHigh), small);
  const high = highPart(k, addTerms(large), 26);
  return [high, addTerms(f64.sub(large, high))];
}

/** `x` to the power `y`, with the special cases of C's `pow`. */
export function pow(k: Arithmetic64, x: Doubles, y: Doubles): Doubles {
  const { f64, i64 } = k;
  const magnitude = f64.abs(x);
  const [logHigh, logLow] = preciseLog(k, magnitude);
  // Every power beyond this is an even integer, and takes any base but 1 to zero or infinity.
  const power = clamp(k, y, 2 ** 64);
  const powerHigh = highPart(k, power, 26);
  const high = f64.mul(powerHigh, logHigh);
  const low = f64.mulAdd(power, logLow, f64.mul(f64.sub(power, powerHigh), logHigh));
  const sum = f64.add(high, low);
  const tail = clamp(k, f64.add(f64.sub(high, sum), low), 2 ** -30);
  const unsigned = expOfSum(k, f64.mulAdd(withLogLimits(k, magnitude, 0), power, sum), tail);

  const hasFraction = (value: Doubles): Longs => f64.compare(f64.round(value, "zero"), "ne", value);
  const isFractional = hasFraction(power);
  const isOdd = i64.select(isFractional, 0, hasFraction(f64.mul(power, 0.5)));
  const signed = xorSign(k, unsigned, i64.and(isOdd, i64.bitsOf(x)));
  const isNegative = i64.and(f64.compare(x, "lt", 0), f64.compare(x, "gt", -INFINITY));
  const real = f64.select(i64.and(isNegative, isFractional), Number.NaN, signed);
  return f64.select(i64.or(f64.compare(y, "eq", 0), f64.compare(x, "eq", 1)), 1, real);
}
