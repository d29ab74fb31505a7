import { describe, expect, it } from "vitest";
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
  reduceLanes,
  sigmoidDivisor,
  sin,
  tanh,
} from "../../src/kernels/math.js";
import { everyTarget } from "../support/kernels.js";
import { mapLanes, randomSource } from "../support/lanes.js";

const FUNCTIONS = { atan2, cos, erf, exp, expm1, log, log1p, log2, log10, pow, sigmoidDivisor, sin, tanh };

/** The series of positive terms 2/√π e^(-x²) Σ 2ⁿ x^(2n+1) / (2n+1)!!, which f64 sums without cancellation. */
function exactErf(x: number): number {
  if (!(Math.abs(x) < 6)) return Math.sign(x);
  let sum = x;
  for (let n = 1, term = x; Math.abs(term) > 1e-17 * Math.abs(sum); n++) {
    term *= (2 * x * x) / (2 * n + 1);
    sum += term;
  }
  return (2 / Math.sqrt(Math.PI)) * Math.exp(-x * x) * sum;
}

/** JavaScript gives NaN for these, and C gives 1. */
const exactPow = (x: number, y: number): number => (x === 1 || (x === -1 && Math.abs(y) === Infinity) ? 1 : x ** y);

/** In units of f32's last place. A NaN, an infinity or a zero must be matched exactly. */
function ulps(actual: number, exact: number): number {
  if (Object.is(actual, Math.fround(exact))) return 0;
  if (!Number.isFinite(exact) || exact === 0 || Number.isNaN(actual)) return Infinity;
  const limited = Math.max(-(2 ** 128), Math.min(2 ** 128, actual));
  return Math.abs(limited - exact) / 2 ** (Math.max(-126, Math.floor(Math.log2(Math.abs(exact)))) - 23);
}

function expectWithin(limit: number, count: number, error: (i: number) => number, input: (i: number) => unknown): void {
  let [worst, where] = [0, 0];
  for (let i = 0; i < count; i++) {
    const size = error(i);
    if (!(size <= worst)) [worst, where] = [Number.isNaN(size) ? Infinity : size, i];
  }
  expect(worst, `the error at ${input(where)}`).toBeLessThanOrEqual(limit);
}

const random = randomSource(3);
const between = (least: number, most: number): number[] =>
  Array.from({ length: 30_000 }, () => least + random() * (most - least));
const anyFloats = (): number[] => [...new Float32Array(Uint32Array.from(between(0, 2 ** 32)).buffer)];
const bothSigns = (values: number[]): number[] => values.flatMap((value) => [value, -value]);

const EDGES = bothSigns([
  0,
  2 ** -149,
  1e-40,
  2 ** -126,
  0.5,
  1 - 2 ** -24,
  1,
  1 + 2 ** -23,
  2,
  3,
  2.5,
  88.72283,
  88.72284,
]);
const SPECIAL = [...EDGES, ...bothSigns([103.9, 104, 2 ** 24 - 1, 2 ** 24, 1e12, 3.4028234e38, Infinity]), NaN];
const INPUTS = Float32Array.from([
  ...SPECIAL,
  ...anyFloats(),
  ...between(-110, 110),
  ...between(-4.5, 4.5),
  ...between(-1, 1),
]);

describe.each(everyTarget)("on $name $target.name", (engine) => {
  const apply = (name: keyof typeof FUNCTIONS, ...inputs: Float32Array[]): Float32Array =>
    new Float32Array(mapLanes(engine, inputs, FUNCTIONS[name]));

  it.each([
    ["exp", 2, Math.exp],
    ["expm1", 2, Math.expm1],
    ["sigmoidDivisor", 2, (x: number) => 1 + Math.exp(-x)],
    ["log", 2, Math.log],
    ["log1p", 2, Math.log1p],
    ["log2", 2, Math.log2],
    ["log10", 2, Math.log10],
    ["tanh", 3, Math.tanh],
    ["erf", 2, exactErf],
  ] as const)("%s is within %i ulp", (name, limit, exact) => {
    const results = apply(name, INPUTS);
    const error = (i: number): number => ulps(results[i], exact(INPUTS[i]));
    expectWithin(limit, INPUTS.length, error, (i) => INPUTS[i]);
  });

  it("gives exact results where callers rely on them", () => {
    expect([...apply("exp", Float32Array.of(-Infinity, -200, 0, Infinity))]).toEqual([0, 0, 1, Infinity]);
    expect([...apply("tanh", Float32Array.of(-Infinity, 12))]).toEqual([-1, 1]);
    expect([...apply("erf", Float32Array.of(-Infinity, 5))]).toEqual([-1, 1]);
    expect([...apply("expm1", Float32Array.of(-Infinity))]).toEqual([-1]);
    expect([...apply("cos", Float32Array.of(0))]).toEqual([1]);
  });

  it.each([
    ["log2", 2, -149, 127],
    ["log10", 10, -37, 38],
  ] as const)("%s is exact at each power of its base", (name, base, least, most) => {
    const powers = Array.from({ length: most - least + 1 }, (_, i) => least + i);
    const inputs = Float32Array.from(powers, (power) => base ** power);
    expect([...apply(name, inputs)]).toEqual(powers);
  });

  it("atan2 is within 3 ulp, and has C's special cases", () => {
    const pairsOf = (values: number[]): number[][] => values.map((y, i) => [y, values[values.length - 1 - i]]);
    const cases = [
      ...SPECIAL.flatMap((y) => SPECIAL.map((x) => [y, x])),
      ...[anyFloats(), between(-2, 2)].flatMap(pairsOf),
    ];
    const [ys, xs] = [0, 1].map((side) => Float32Array.from(cases, (pair) => pair[side]));
    const results = apply("atan2", ys, xs);
    const error = (i: number): number => ulps(results[i], Math.atan2(ys[i], xs[i]));
    expectWithin(3, cases.length, error, (i) => [ys[i], xs[i]]);
  });

  describe.each(["sin", "cos"] as const)("%s", (name) => {
    it("is within 1e-7 at every finite angle", () => {
      const spread = [...between(-1e6, 1e6), ...between(-5000, 5000), ...between(-7, 7), ...anyFloats()];
      const angles = Float32Array.from([1.7e9, 4096, ...SPECIAL, ...spread]).filter(Number.isFinite);
      const results = apply(name, angles);
      const error = (i: number): number => Math.abs(results[i] - Math[name](angles[i]));
      expectWithin(1e-7, angles.length, error, (i) => angles[i]);
    });

    it("is within 2 ulp over a turn each way, and bounded for every finite angle", () => {
      const results = apply(name, INPUTS);
      const error = (i: number): number => {
        if (Math.abs(INPUTS[i]) < 7 || !Number.isFinite(INPUTS[i])) return ulps(results[i], Math[name](INPUTS[i]));
        return Math.abs(results[i]) <= 1 ? 0 : Infinity;
      };
      expectWithin(2, INPUTS.length, error, (i) => INPUTS[i]);
    });
  });

  it("pow is within 6 ulp, and has C's special cases", () => {
    const acrossRange = (bases: number[]): number[][] => bases.map((x) => [x, (random() * 200 - 108) / Math.log(x)]);
    const cases = [
      ...SPECIAL.flatMap((x) => SPECIAL.map((y) => [x, y])),
      ...acrossRange(anyFloats().map(Math.abs)),
      ...acrossRange(between(0.5, 2)),
      ...between(-9, 9).map((x) => [x, Math.round(random() * 160 - 80) / 2]),
    ];
    const [xs, ys] = [0, 1].map((side) => Float32Array.from(cases, (pair) => pair[side]));
    const results = apply("pow", xs, ys);
    const error = (i: number): number => ulps(results[i], exactPow(xs[i], ys[i]));
    expectWithin(6, cases.length, error, (i) => [xs[i], ys[i]]);
  });

  it("reduceLanes leaves the result in every lane", () => {
    const { lanes } = engine.target;
    const bits = Array.from({ length: lanes }, (_, lane) => 2 ** lane);
    const sums = mapLanes(engine, [Float32Array.from(bits)], (k, x) => reduceLanes(k, x, k.f32.add));
    const unions = mapLanes(engine, [Int32Array.from(bits)], (k, x) => reduceLanes(k, k.i32.bitsOf(x), k.i32.xor));
    expect([...new Float32Array(sums), ...new Int32Array(unions)]).toEqual(Array(2 * lanes).fill(2 ** lanes - 1));
  });
});
