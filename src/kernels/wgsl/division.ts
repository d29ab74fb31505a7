// Floored division in WGSL. Its own `%` on floats is inexact, so significands are divided as integers, a bit at a time.
import type { Shader } from "./shader.js";

/** Each gives the bits of the quotient and of the remainder. WGSL defines the overflow of -2^31 / -1 as wrapping. */
const FUNCTIONS = {
  ints: `fn divideInts(aBits: u32, bBits: u32) -> vec2u {
    let a = bitcast<i32>(aBits);
    let b = bitcast<i32>(bBits);
    if (b == 0) { return vec2u(); }
    let rest = a - (a / b) * b;
    let roundedUp = i32(rest != 0 && (rest ^ b) < 0);
    return bitcast<vec2u>(vec2i(a / b - roundedUp, rest + roundedUp * b));
  }`,
  floats: `fn divideFloats(aBits: u32, bBits: u32) -> vec2u {
    const infinity = 0x7f800000u;
    const nan = 0x7fc00000u;
    let x = aBits & 0x7fffffffu;
    let y = bBits & 0x7fffffffu;
    let sign = (aBits ^ bBits) & 0x80000000u;
    if (y == 0u) { return vec2u(select(nan, sign | infinity, x != 0u && x <= infinity), nan); }
    if (x >= infinity || y > infinity) { return vec2u(nan); }

    // The quotient is its leading bits times a power of two. The bits after those matter only for rounding.
    var leading = 0u;
    var dropped = 0u;
    var anyOne = false;
    var allOnes = true;
    var magnitude = x;
    if (x >= y) {
      let exponents = max(vec2u(x, y) >> vec2u(23u), vec2u(1u));
      let significands = vec2u(x, y) - ((exponents - 1u) << vec2u(23u));
      leading = significands.x / significands.y;
      var rest = significands.x % significands.y;
      for (var bit = exponents.y; bit < exponents.x; bit++) {
        let isOne = 2u * rest >= significands.y;
        rest = 2u * rest - select(0u, significands.y, isOne);
        if (leading < 0x40000000u) { leading = 2u * leading + u32(isOne); }
        else { dropped++; anyOne = anyOne || isOne; allOnes = allOnes && isOne; }
      }
      let shift = min(countLeadingZeros(rest) - 8u, exponents.y - 1u);
      magnitude = select(((exponents.y - 1u - shift) << 23u) + (rest << shift), 0u, rest == 0u);
    }
    var remainder = magnitude | (aBits & 0x80000000u);
    if (magnitude != 0u && sign != 0u) {
      remainder = select(bitcast<u32>(bitcast<f32>(remainder) + bitcast<f32>(bBits)), bBits, y == infinity);
      leading += u32(allOnes);
      anyOne = !allOnes;
    }
    let quotient = bitcast<u32>(f32(leading | u32(anyOne))) + (min(dropped, 128u) << 23u);
    return vec2u(sign | min(quotient, infinity), remainder);
  }`,
};

/** The component of each op's result. */
export const DIVISIONS: Readonly<Record<string, string>> = { floorDivide: "x", remainder: "y" };

/** An expression of the operands' own type. */
export function division(
  shader: Shader,
  name: string,
  kind: keyof typeof FUNCTIONS,
  operands: readonly string[],
): string {
  const divide = shader.declare(kind === "ints" ? "divideInts" : "divideFloats", () => FUNCTIONS[kind]);
  const bits = `${divide}(${operands.map((operand) => `bitcast<u32>(${operand})`).join(", ")}).${DIVISIONS[name]}`;
  return kind === "ints" ? bits : `bitcast<f32>(${bits})`;
}
