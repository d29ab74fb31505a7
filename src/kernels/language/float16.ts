/**
 * Software conversions for f16 and bf16, shared by the CPU targets and WGSL. A bit pattern is a sign-extended 16-bit
 * value in each lane.
 */
import type { Arithmetic, Floats, Ints } from "./emitter.js";

export interface NarrowFloat {
  decode(k: Arithmetic, bits: Ints): Floats;
  /** Rounds to even. */
  encode(k: Arithmetic, value: Floats): Ints;
}

const SIGN = 0x80000000;
const EXPONENT = 0x7f800000;
const SMALLEST_NORMAL_F16 = 2 ** -14;

export const bf16: NarrowFloat = {
  decode: ({ f32, i32 }, bits) => f32.fromBits(i32.shiftLeft(bits, 16)),
  encode({ f32, i32 }, value) {
    const bits = i32.bitsOf(value);
    const odd = i32.and(i32.shiftRight(bits, 16), 1);
    const rounded = i32.add(i32.add(odd, 0x7fff), bits);
    // Rounding could carry a NaN over to an infinity or a zero.
    return i32.shiftRightSigned(i32.select(f32.compare(value, "ne", value), 0x7fc00000, rounded), 16);
  },
};

/** No step produces a subnormal f32, which would cost a hundred cycles, unless the input is one. */
export const f16: NarrowFloat = {
  decode({ f32, i32 }, bits) {
    // With the exponent's top bits set, f16's infinities and NaNs are f32's, and the rest are 2^112 too large.
    const normal = f32.mul(f32.fromBits(i32.or(i32.shiftLeft(bits, 13), 0xf0000000)), -(2 ** -112));
    // This removes the implicit one that a subnormal lacks, and is less than `normal` only for subnormals.
    const subnormal = f32.add(f32.sub(normal, SMALLEST_NORMAL_F16), normal);
    const magnitude = i32.bitsOf(f32.min(subnormal, normal));
    return f32.fromBits(i32.or(magnitude, i32.and(bits, SIGN)));
  },
  encode({ f32, i32 }, value) {
    const magnitude = f32.min(f32.abs(value), 2 ** 16);
    const binade = i32.and(i32.bitsOf(f32.max(magnitude, SMALLEST_NORMAL_F16)), EXPONENT);
    // `rounder` has f16's ulp in this binade, so adding it rounds, and leaves the significand in the low bits.
    const rounder = i32.add(binade, 13 << 23);
    const significand = i32.sub(i32.bitsOf(f32.add(magnitude, f32.fromBits(rounder))), rounder);
    const finite = i32.add(significand, i32.sub(i32.shiftRight(binade, 13), (127 - 14) << 10));
    const unsigned = i32.select(f32.compare(value, "ne", value), 0x7e00, finite);
    return i32.or(unsigned, i32.shiftRightSigned(i32.and(i32.bitsOf(value), SIGN), 16));
  },
};
