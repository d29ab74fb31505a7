import { describe, expect, test } from "vitest";
import { fromBf16Bits, fromF16Bits, toBf16Bits, toF16Bits } from "../../src/dtypes/half.js";

describe.each([
  { name: "f16", from: fromF16Bits, to: toF16Bits, fractionBits: 10, bias: 15 },
  { name: "bf16", from: fromBf16Bits, to: toBf16Bits, fractionBits: 7, bias: 127 },
])("$name", ({ from, to, fractionBits, bias }) => {
  const infinity = (2 * bias + 1) << fractionBits;
  const finite = Array.from({ length: infinity }, (_, bits) => bits);

  /** IEEE 754's definition. Infinity's bits give the power of two that decides where rounding overflows. */
  function exact(bits: number): number {
    const exponent = bits >> fractionBits;
    const fraction = (bits % 2 ** fractionBits) / 2 ** fractionBits;
    return exponent === 0 ? fraction * 2 ** (1 - bias) : (1 + fraction) * 2 ** (exponent - bias);
  }

  test("every finite value converts exactly, both ways and with both signs", () => {
    const isRight = (bits: number, value: number) => Object.is(from(bits), value) && to(value) === bits;
    expect(finite.filter((bits) => !isRight(bits, exact(bits)) || !isRight(bits | 0x8000, -exact(bits)))).toEqual([]);
  });

  test("every tie goes to even, and a double's last bits break it", () => {
    const wrong = finite.filter((bits) => {
      const tie = (exact(bits) + exact(bits + 1)) / 2;
      const [below, above] = [tie * (1 - 2 ** -52), tie * (1 + 2 ** -52)];
      return to(tie) !== bits + (bits % 2) || to(below) !== bits || to(above) !== bits + 1;
    });
    expect(wrong).toEqual([]);
  });

  test("infinities, NaN and the far ends of a double", () => {
    const roundTrip = [Infinity, -Infinity, NaN, 1e300, -1e300, 5e-324, -1e-300].map((value) => from(to(value)));
    expect(roundTrip).toEqual([Infinity, -Infinity, NaN, Infinity, -Infinity, 0, -0]);
  });
});
