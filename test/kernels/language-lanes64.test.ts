import { describe, expect, it } from "vitest";
import { at, type Doubles, type Emitter, type Longs, type Vector64 } from "../../src/kernels/language/emitter.js";
import { everyFloatTarget } from "../support/kernels.js";
import { mapLanes64, runKernel } from "../support/lanes.js";

const DOUBLES = [0, -0, 1, -1, 0.5, 1.5, 2.5, -2.5, -0.3, 7.1, 1e-310, 1e308, 2 ** 52 + 1, Infinity, -Infinity, NaN];
const LONGS = [0n, 1n, -1n, -77n, 2n ** 31n, 2n ** 32n - 1n, -(2n ** 32n), 2n ** 53n + 1n, 2n ** 62n + 513n];
LONGS.push(0x1234_5678_9abc_def1n, -0x0fed_cba9_8765_4321n, 2n ** 63n - 1n, -(2n ** 63n));

const HOLDS = {
  eq: (a, b) => a === b,
  ne: (a, b) => a !== b,
  lt: (a, b) => a < b,
  le: (a, b) => a <= b,
  gt: (a, b) => a > b,
  ge: (a, b) => a >= b,
} satisfies Record<string, (a: number | bigint, b: number | bigint) => boolean>;
const COMPARISONS = Object.keys(HOLDS) as (keyof typeof HOLDS)[];

const roundToEven = (x: number): number => (Math.abs(x % 1) === 0.5 ? 2 * Math.round(x / 2) : Math.round(x));

type Scalar = number | bigint;
const stored = (values: Scalar[]): Float64Array | BigInt64Array =>
  typeof values[0] === "number" ? Float64Array.from(values as number[]) : BigInt64Array.from(values as bigint[]);

describe.each(everyFloatTarget)("64-bit lanes on $name $target.name", (engine) => {
  const { lanes, hasFusedMulAdd } = engine.target;

  function check<V>(inputs: Scalar[][], emit: (k: Emitter, ...vectors: V[]) => Vector64, expected: Scalar[]): void {
    const bits = mapLanes64(engine, inputs.map(stored), (k, ...vectors) => emit(k, ...(vectors as V[])));
    const actual = typeof expected[0] === "number" ? new Float64Array(bits) : new BigInt64Array(bits);
    expect([...actual]).toEqual([...stored(expected)]);
  }

  /** Tries two registers, and a constant on either side. */
  function checkBinary<V, S extends Scalar>(
    values: S[],
    emit: (k: Emitter, a: V | S, b: V | S) => Vector64,
    model: (a: S, b: S) => Scalar,
  ): void {
    const [xs, ys, c] = [values.flatMap((x) => values.map(() => x)), values.flatMap(() => values), values[9]];
    check<V>(
      [xs, ys],
      emit,
      xs.map((x, i) => model(x, ys[i])),
    );
    check<V>(
      [values],
      (k, x) => emit(k, x, c),
      values.map((x) => model(x, c)),
    );
    check<V>(
      [values],
      (k, y) => emit(k, c, y),
      values.map((y) => model(c, y)),
    );
  }

  it.each([
    ["add", (a: number, b: number) => a + b],
    ["sub", (a: number, b: number) => a - b],
    ["mul", (a: number, b: number) => a * b],
    ["div", (a: number, b: number) => a / b],
  ] as const)("f64.%s", (name, model) => checkBinary<Doubles, number>(DOUBLES, (k, a, b) => k.f64[name](a, b), model));

  it.each(["min", "max"] as const)("f64.%s, which keeps a NaN in its second operand", (name) => {
    const specified = DOUBLES.filter((value) => !Number.isNaN(value) && !Object.is(value, -0));
    checkBinary<Doubles, number>(specified, (k, a, b) => k.f64[name](a, b), Math[name]);
    check<Doubles>([[NaN]], (k, x) => k.f64[name](3, x), [NaN]);
  });

  it.each<[string, (k: Emitter, x: Doubles) => Doubles, (x: number) => number]>([
    ["abs", (k, x) => k.f64.abs(x), Math.abs],
    ["sqrt", (k, x) => k.f64.sqrt(x), Math.sqrt],
    ["round to even", (k, x) => k.f64.round(x, "even"), roundToEven],
    ["round down", (k, x) => k.f64.round(x, "down"), Math.floor],
    ["round up", (k, x) => k.f64.round(x, "up"), Math.ceil],
    ["round to zero", (k, x) => k.f64.round(x, "zero"), Math.trunc],
    ["select", (k, x) => k.f64.select(k.f64.compare(x, "lt", 1), x, 0.1), (x) => (x < 1 ? x : 0.1)],
  ])("f64 %s", (_, emit, model) => check([DOUBLES], emit, DOUBLES.map(model)));

  it("f64.mulAdd is fused where the target says so, and takes constants anywhere", () => {
    const x = 1 + 2 ** -30;
    const expected = [2 ** -29 + (hasFusedMulAdd ? 2 ** -60 : 0)];
    check<Doubles>([[x], [x], [-1]], (k, a, b, c) => k.f64.mulAdd(a, b, c), expected);
    check<Doubles>([[x]], (k, a) => k.f64.mulAdd(a, x, -1), expected);
    check<Doubles>([[x], [x]], (k, a, b) => k.f64.mulAdd(a, b, -1), expected);
    check<Doubles>([[-1]], (k, c) => k.f64.mulAdd(x, x, c), expected);
  });

  it.each(COMPARISONS)("compare %s", (name) => {
    const model = (a: Scalar, b: Scalar): bigint => -BigInt(HOLDS[name](a, b));
    checkBinary<Doubles, number>(DOUBLES, (k, a, b) => k.f64.compare(a, name, b), model);
    checkBinary<Longs, bigint>(LONGS, (k, a, b) => k.i64.compare(a, name, b), model);
  });

  it.each<["add" | "sub" | "mul" | "min" | "max" | "and" | "or" | "xor", (a: bigint, b: bigint) => bigint]>([
    ["add", (a, b) => a + b],
    ["sub", (a, b) => a - b],
    ["mul", (a, b) => a * b],
    ["min", (a, b) => (a - b < 0n ? a : b)],
    ["max", (a, b) => (a - b > 0n ? a : b)],
    ["and", (a, b) => a & b],
    ["or", (a, b) => a | b],
    ["xor", (a, b) => a ^ b],
  ])("i64.%s", (name, model) => checkBinary<Longs, bigint>(LONGS, (k, a, b) => k.i64[name](a, b), model));

  it.each<[string, (k: Emitter, x: Longs) => Vector64, (x: bigint) => Scalar]>([
    ["abs", (k, x) => k.i64.abs(x), (x) => (x < 0n ? -x : x)],
    ["shiftLeft", (k, x) => k.i64.shiftLeft(x, 37), (x) => x << 37n],
    ["shiftRight", (k, x) => k.i64.shiftRight(x, 37), (x) => BigInt.asUintN(64, x) >> 37n],
    ["to f64", (k, x) => k.f64.fromLongs(x), Number],
  ])("i64 %s", (_, emit, model) => check([LONGS], emit, LONGS.map(model)));

  it("rounds f64 to i64", () => {
    const values = [...LONGS.map(Number), 0.5, -1.5, 2.5, -0.3, 2 ** 31 + 0.5, 2 ** 32 - 0.5, -(2 ** 51) - 1.5, 3e22];
    check<Doubles>(
      [values],
      (k, x) => k.i64.fromDoubles(x),
      values.map((x) => BigInt(roundToEven(x))),
    );
  });

  it("converts between halves of 32-bit lanes and 64-bit lanes", () => {
    const ints = Int32Array.from({ length: lanes }, (_, i) => (i + 1) * 0x7654321 * (-1) ** i);
    const floats = Float32Array.from(ints, (x) => x / 7);
    const [longs, doubles] = [new BigInt64Array(lanes), new Float64Array(2 * lanes)];
    const [expectedInts, expectedFloats] = [ints.map((x) => x * 256), floats.map((x) => x / 3)];
    const expected = [...floats, ...ints];
    runKernel(
      engine,
      [ints, floats, longs, doubles],
      ({ f32, i32, f64, i64 }, intsAt, floatsAt, longsAt, doublesAt) => {
        const [n, x] = [i32.load("i32", at(intsAt)), f32.load("f32", at(floatsAt))];
        const halves = [0, 1].map((half) => i64.fromInts(n, half));
        const wide = [...[0, 1].map((half) => f64.fromFloats(x, half)), ...[0, 1].map((half) => f64.fromInts(n, half))];
        for (const [i, half] of halves.entries()) i64.store("i64", at(longsAt, 4 * lanes * i), half);
        for (const [i, half] of wide.entries()) f64.store("f64", at(doublesAt, 4 * lanes * i), half);
        i32.store("i32", at(intsAt), i64.toInts(i64.shiftLeft(halves[0], 8), i64.shiftLeft(halves[1], 8)));
        f32.store("f32", at(floatsAt), f64.toFloats(f64.div(wide[0], 3), f64.div(wide[1], 3)));
      },
    );
    expect([...doubles]).toEqual(expected);
    expect([...longs]).toEqual(expected.slice(lanes).map(BigInt));
    expect([ints, floats]).toEqual([expectedInts, expectedFloats]);
  });

  it("swaps and broadcasts lanes", () => {
    const values = DOUBLES.slice(2, 2 + lanes / 2);
    for (let distance = 1; distance < values.length; distance *= 2) {
      check<Doubles>(
        [values],
        (k, x) => k.f64.swapLanes(x, distance),
        values.map((_, i) => values[i ^ distance]),
      );
    }
    const memory = Float64Array.from(values);
    runKernel(engine, [memory], ({ f64 }, start) => f64.store("f64", at(start), f64.broadcast("f64", at(start, 8))));
    expect([...memory]).toEqual(values.map(() => values[1]));
  });

  it.each([1, 2, 3])("touches only its own elements at a stride of %i", (stride) => {
    for (let count = 1; count <= lanes / 2; count++) {
      const source = Float64Array.from({ length: (count - 1) * stride + 1 }, (_, i) => i + 0.1);
      const [loaded, copied] = [new Float64Array(lanes / 2).fill(9), new Float64Array(source.length)];
      const body: Parameters<typeof runKernel>[2] = ({ f64 }, from, whole, to, step) => {
        const vector = f64.load("f64", at(from), { lanes: count, stride: 8 * stride });
        f64.store("f64", at(whole), vector);
        f64.store("f64", at(to), vector, { lanes: count, stride: step });
      };
      runKernel(engine, [source, loaded, copied], body, [8 * stride]);
      expect(loaded).toEqual(loaded.map((_, i) => source[i * stride] ?? 0));
      expect(copied).toEqual(source.map((value, i) => (i % stride === 0 ? value : 0)));
    }
  });
});
