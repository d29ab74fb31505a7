// Scalar conversions for f16 and bf16. Node 20 has no Float16Array.

const scratch = new ArrayBuffer(8);
const asF64 = new Float64Array(scratch);
const asF32 = new Float32Array(scratch);
const asWords = new Int32Array(scratch);

const F64_BIAS = 1023;
/** How many of a double's fraction bits lie in its high word. */
const HIGH_FRACTION_BITS = 20;
const HIGH_INFINITY = 0x7ff00000;

/** Rounds to nearest even directly from the double's bits, since going through f32 would round twice. */
function narrow(value: number, fractionBits: number, bias: number): number {
  asF64[0] = value;
  const sign = (asWords[1] >>> 16) & 0x8000;
  // The low word matters only in breaking ties, so it shrinks to one sticky bit.
  const magnitude = (asWords[1] & 0x7fffffff) | ((asWords[0] | -asWords[0]) >>> 31);
  const exponent = (magnitude >> HIGH_FRACTION_BITS) - F64_BIAS + bias;
  if (exponent > 2 * bias) {
    const infinity = (2 * bias + 1) << fractionBits;
    return magnitude > HIGH_INFINITY ? infinity | (1 << (fractionBits - 1)) : sign | infinity;
  }
  if (exponent < -fractionBits) return sign;

  const subnormalShift = exponent > 0 ? 0 : 1 - exponent;
  const shift = HIGH_FRACTION_BITS - fractionBits + subnormalShift;
  // A subnormal's exponent field becomes 1 here, which is its leading bit. A carry rightly raises the exponent.
  const wide = ((exponent + subnormalShift) << HIGH_FRACTION_BITS) | (magnitude & 0xfffff);
  return sign | ((wide + (1 << (shift - 1)) - 1 + ((wide >> shift) & 1)) >> shift);
}

export function toF16Bits(value: number): number {
  return narrow(value, 10, 15);
}

export function toBf16Bits(value: number): number {
  return narrow(value, 7, 127);
}

/** The signed ULP of an f16, indexed by its sign and exponent bits. */
const F16_ULPS = Float64Array.from({ length: 64 }, (_, top) => (top < 32 ? 1 : -1) * 2 ** (Math.max(top % 32, 1) - 25));

export function isFiniteF16(bits: number): boolean {
  return (bits & 0x7c00) !== 0x7c00;
}

export function fromF16Bits(bits: number): number {
  const fraction = bits & 0x3ff;
  const ulp = F16_ULPS[bits >> 10];
  if (!isFiniteF16(bits)) return fraction === 0 ? ulp * Number.POSITIVE_INFINITY : Number.NaN;
  return ((bits & 0x7c00) === 0 ? fraction : fraction | 0x400) * ulp;
}

export function fromBf16Bits(bits: number): number {
  asWords[0] = bits << 16;
  return asF32[0];
}
