import { describe, expect, it } from "vitest";
import { divideLongs, floorDivide, remainder } from "../../src/kernels/division.js";
import type { Arithmetic64, Doubles, Floats } from "../../src/kernels/language/emitter.js";
import { doubleBits } from "../../src/kernels/language/lanes64.js";
import { type CpuOp, cpuOp } from "../../src/kernels/map/elementwise64.js";
import { interleaved } from "../../src/kernels/map/interleave.js";
import {
  atan2,
  cos,
  erf,
  exp,
  expm1,
  log,
  log1p,
  log2,
  log10,
  pow,
  sigmoidDivisor,
  sin,
  tanh,
} from "../../src/kernels/math64.js";
import { everyFloatTarget } from "../support/kernels.js";
import { mapLanes, mapLanes64, randomSource } from "../support/lanes.js";

const FUNCTIONS = { cos, erf, exp, expm1, log, log1p, log2, log10, sigmoidDivisor, sin, tanh };

const random = randomSource(5);
const COUNT = process.env.GGML_TS_TEST_EMULATOR ? 300 : 3000;
const between = (least: number, most: number): number[] =>
  Array.from({ length: COUNT }, () => least + (random() + random() / 2 ** 32) * (most - least));
const anyBits = (): ArrayBuffer => Uint32Array.from({ length: 2 * COUNT }, () => random() * 2 ** 32).buffer;
const anyDoubles = (): number[] => [...new Float64Array(anyBits())];
const bothSigns = (values: number[]): number[] => values.flatMap((value) => [value, -value]);
const allPairs = <T>(values: T[]): T[][] => values.flatMap((x) => values.map((y) => [x, y]));

const SPECIAL = [
  ...bothSigns([0, 5e-324, 1.5e-323, 1e-310, 2 ** -1022, 0.1, 0.5, 1 - 2 ** -53, 1, 1 + 2 ** -52, 2, 2.5, 3, 709.78]),
  ...bothSigns([709.79, 745.1, 745.2, 1500, 2 ** 20, 2 ** 53 - 1, 2 ** 53, 1e22, Number.MAX_VALUE, Infinity]),
  NaN,
];
/** The angles that come nearest to a multiple of π/2: among all, and among the small. */
const HARD_ANGLES = [6381956970095103 * 2 ** 797, 45.553093477052, Math.PI, 2 ** 18 * Math.PI, 1e6 * Math.PI];
const INPUTS = [...SPECIAL, ...HARD_ANGLES, ...anyDoubles()];
INPUTS.push(...[1, 7, 750, 2e6].flatMap((limit) => between(-limit, limit)));

/** How many doubles apart two results lie. A NaN, an infinity or a zero must be matched exactly. */
function ulps(actual: number, expected: number): number {
  if (Object.is(actual, expected)) return 0;
  if (!Number.isFinite(actual - expected) || actual === expected) return Infinity;
  return Math.abs(Number(doubleBits(actual) - doubleBits(expected)));
}

/** Taylor's series in fixed point, with bits to spare for its cancellation. */
function exactErf(x: number): number {
  const twoOverRootPi = 0x120dd750429b6d11ae3a914fedn;
  if (!(Math.abs(x) < 6)) return Math.sign(x);
  if (Math.abs(x) < 2 ** -40) return x * (Number(twoOverRootPi) / 2 ** 100);
  const fixed = BigInt(x * 2 ** 160);
  const negatedSquare = -((fixed * fixed) >> 160n);
  let sum = 0n;
  for (let n = 0n, term = fixed; term !== 0n; n++) {
    sum += term / (2n * n + 1n);
    term = ((term * negatedSquare) >> 160n) / (n + 1n);
  }
  return Number(sum * twoOverRootPi) / 2 ** 260;
}

/** JavaScript gives NaN for these, and C gives 1. */
const powOfC = (x: number, y: number): number => (x === 1 || (x === -1 && Math.abs(y) === Infinity) ? 1 : x ** y);

/** Python's `divmod`, where `%` is exact, but with IEEE's results for a zero divisor. */
function divmod(a: number, b: number): [quotient: number, remainder: number] {
  if (b === 0) return [a / b, NaN];
  const rest = a % b;
  const quotient = Math.round((a - rest) / b);
  if (rest !== 0 && rest < 0 !== b < 0) return [quotient - 1, rest + b];
  return [quotient === 0 ? 0 * (a / b) : quotient, rest];
}

describe.each(everyFloatTarget)("f64 on $name $target.name", (engine) => {
  function expectWithin(
    limit: number,
    emit: (k: Arithmetic64, x: Doubles, y: Doubles) => Doubles,
    model: (x: number, y: number) => number,
    cases: number[][],
  ): void {
    const inputs = cases[0].map((_, side) => Float64Array.from(cases, (each) => each[side]));
    const results = new Float64Array(mapLanes64(engine, inputs, (k, x, y) => emit(interleaved(k), x, y)));
    const errors = cases.map(([x, y], i) => ulps(results[i], model(x, y)));
    const worst = errors.reduce((at, error, i) => (error > errors[at] ? i : at), 0);
    expect(errors[worst], `the error of ${results[worst]} at ${cases[worst]}`).toBeLessThanOrEqual(limit);
  }

  // JavaScript's functions are themselves within one.
  it.each([
    ["exp", 2, Math.exp],
    ["expm1", 2, Math.expm1],
    ["sigmoidDivisor", 2, (x: number) => 1 + Math.exp(-x)],
    ["log", 2, Math.log],
    ["log1p", 2, Math.log1p],
    ["log2", 2, Math.log2],
    ["log10", 2, Math.log10],
    ["sin", 2, Math.sin],
    ["cos", 2, Math.cos],
    ["tanh", 4, Math.tanh],
    ["erf", 2, exactErf],
  ] as const)("%s is within %i ulp", (name, limit, model) => {
    expectWithin(
      limit,
      FUNCTIONS[name],
      model,
      INPUTS.map((x) => [x]),
    );
  });

  it("pow is within 3 ulp, and has C's special cases", () => {
    const acrossRange = (bases: number[]): number[][] => bases.map((x) => [x, (random() * 1400 - 700) / Math.log(x)]);
    expectWithin(3, pow, powOfC, [
      ...allPairs(SPECIAL),
      ...[anyDoubles().map(Math.abs), between(0.5, 2), between(1 - 1e-9, 1 + 1e-9)].flatMap(acrossRange),
      ...between(-9, 9).map((x) => [x, Math.round(random() * 160 - 80) / 2]),
    ]);
  });

  it("atan2 is within 2 ulp, and has C's special cases", () => {
    const runs = between(-2, 2);
    expectWithin(2, atan2, Math.atan2, [...allPairs(SPECIAL), ...between(-2, 2).map((y, i) => [y, runs[i]])]);
  });

  it("gives whole logarithms for the powers of their bases", () => {
    const powers = (count: number, of: (n: number) => number): number[][] =>
      Array.from({ length: count }, (_, n) => [of(n), n]);
    expectWithin(
      0,
      log2,
      (_, n) => n - 1074,
      powers(2098, (n) => 2 ** (n - 1074)),
    );
    expectWithin(
      0,
      log10,
      (_, n) => n,
      powers(309, (n) => Number(`1e${n}`)),
    );
  });

  it("divides floats exactly, whatever the quotient's size", () => {
    const divisors = anyDoubles();
    const cases = [
      ...allPairs(SPECIAL),
      ...anyDoubles().map((a, i) => [a, divisors[i]]),
      // These are at, or an ulp from, a multiple of the divisor.
      ...divisors.map((b, i) => [b * Math.round(random() * 2 ** Math.floor((60 * i) / COUNT)), b]),
    ];
    expectWithin(0, floorDivide, (a, b) => divmod(a, b)[0], cases);
    expectWithin(0, remainder, (a, b) => divmod(a, b)[1], cases);
  });

  it.each(["floorDivide", "remainder"])("%s of f32s is the exact result, rounded once", (name) => {
    const floats = (): number[] => [...new Float32Array(anyBits())];
    const divisors = floats();
    const cases = [
      ...allPairs([...SPECIAL, 1e-45, 3e38]),
      ...floats().map((a, i) => [a, divisors[i]]),
      ...divisors.map((b, i) => [b * Math.round((random() - 0.5) * 2 ** Math.floor((15 * i) / COUNT)), b]),
    ];
    const [as, bs] = [0, 1].map((side) => Float32Array.from(cases, (each) => each[side]));
    const op = cpuOp(name, ["f32"]) as CpuOp;
    const bits = mapLanes(
      engine,
      [as, bs],
      (k, a, b) => op.emit(interleaved(k), [a, b], ["f32", "f32"], "f32") as Floats,
    );
    expect(new Float32Array(bits)).toEqual(as.map((a, i) => divmod(a, bs[i])[name === "remainder" ? 1 : 0]));
  });

  it("divides i64s exactly", () => {
    const ofAnySize = (): bigint[] =>
      [...new BigInt64Array(anyBits())].map((x) => x >> BigInt(Math.floor(random() * 64)));
    const edges = [
      0n,
      1n,
      2n,
      3n,
      2n ** 32n,
      2n ** 51n - 1n,
      2n ** 51n,
      2n ** 53n + 1n,
      2n ** 62n,
      2n ** 63n - 1n,
    ].flatMap((x) => [x, -x, ~x]);
    const [divisors, factors] = [ofAnySize(), ofAnySize()];
    const cases = [
      ...allPairs(edges),
      ...[...new BigInt64Array(anyBits())].map((a, i) => [a, divisors[i]]),
      ...divisors.map((b, i) => [factors[i] >> 12n, b >> 12n]),
      ...divisors.map((b, i) => [BigInt.asIntN(64, b * factors[i] + BigInt((i % 3) - 1)), b]),
    ];
    const inputs = [0, 1].map((side) => BigInt64Array.from(cases, (each) => each[side]));
    const floored = (a: bigint, b: bigint): bigint => a / b - BigInt(a % b !== 0n && a < 0n !== b < 0n);
    for (const result of ["quotient", "remainder"] as const) {
      const bits = mapLanes64(engine, inputs, (k, a, b) =>
        divideLongs(interleaved(k), k.i64.bitsOf(a), k.i64.bitsOf(b), result),
      );
      const expected = ([a, b]: bigint[]): bigint => (result === "quotient" ? floored(a, b) : a - b * floored(a, b));
      expect(new BigInt64Array(bits)).toEqual(
        BigInt64Array.from(cases, (each) => (each[1] === 0n ? 0n : expected(each))),
      );
    }
  });
});
