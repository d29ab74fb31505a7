import {
  checkGradients,
  customGradient,
  customOp,
  type GradientCheckOptions,
  type GradientReport,
  type HostValues,
  maxPool1d,
  openDevice,
  type Tensor,
  where,
} from "ggml-ts";
import { afterAll, describe, expect, test } from "vitest";

const device = await openDevice();
afterAll(() => device.dispose());

const MATRIX: HostValues = { data: [0.3, -1.2, 0.7, 1.9, -0.4, 1.1, -0.8, 0.2, 1.5], shape: [3, 3] };

type Unary = (x: Tensor) => Tensor;

const check = (forward: Unary, x: HostValues = MATRIX, options?: GradientCheckOptions): Promise<GradientReport> =>
  checkGradients(device, forward, [x], options);
const vector = (...data: number[]): HostValues => ({ data, shape: [data.length] });
const ruled = (forward: Unary, rule: (g: Tensor, x: Tensor) => Tensor): Unary =>
  customGradient(forward, (g, [x]) => [rule(g, x)]);
const sine: Unary = (x) => x.sin();

describe.each([2, 4] as const)("with %i points", (points) => {
  test.each(["f64", "f32", "f16", "bf16"] as const)(
    "a right rule passes in %s, and a wrong one fails",
    async (dtype) => {
      const x = { ...MATRIX, dtype };
      expect(await check(sine, x, { points })).toMatchObject({ passed: true, checked: 9, skipped: 0, mismatches: [] });
      const wrong = ruled(sine, (g, x) => g.mul(x.sin()));
      expect(await check(wrong, x, { points })).toMatchObject({ passed: false, checked: 9, skipped: 0 });
    },
  );

  test("a misplaced element fails, where a plain sum would pass it", async () => {
    const untransposed = ruled(
      (x) => x.transpose(),
      (g) => g,
    );
    const { mismatches, summary } = await check(untransposed, MATRIX, { points });
    expect(mismatches.map(({ index }) => index.join(""))).toEqual(["01", "02", "10", "12", "20", "21"]);
    expect(summary).toMatch(/^6 of 9 gradients are wrong: input 0 at \[0, ?1\] has /);
  });

  test.each<[string, Unary, number[], number[], number]>([
    ["abs", (x) => x.abs(), [-1, 1], [-2, 0, 3], 1],
    ["sign", (x) => x.sign(), [0], [-2, 0, 3], 1],
    ["step", (x) => x.gt(0).to("f32"), [0], [-2, 0, 3], 1],
    ["relu", (x) => x.relu(), [0, 1], [-2, 0, 3], 1],
    ["max pooling", (x) => maxPool1d(x.reshape([1, 1, 4]), 2), [0, 1], [1, 1, 2, 3], 2],
  ])("%s is checked, but for the elements at a kink", async (_, forward, derivatives, data, skipped) => {
    const options = { points, derivatives };
    const checked = data.length - skipped;
    expect(await check(forward, vector(...data), options)).toMatchObject({ passed: true, checked, skipped });
    expect((await check(forward, vector(...data))).passed).toBe(true);

    const wrong = await check(
      ruled(forward, (_, x) => x.mul(0).add(7)),
      vector(...data),
      options,
    );
    expect(wrong.mismatches).toHaveLength(checked);

    expect(await check(forward, vector(...data.map(() => 0)), options)).toMatchObject({
      passed: false,
      checked: 0,
      summary: expect.stringContaining("every element of input 0 was skipped"),
    });
  });
});

test("four points are exact for a cubic, and two are off by the step's square", async () => {
  const cube: Unary = (x) => x.pow(3);
  expect((await check(cube, MATRIX, { step: 0.125, points: 4 })).checked).toBe(9);
  const wrong = ruled(cube, (g) => g.mul(-1000));
  const [two, four] = await Promise.all(
    ([2, 4] as const).map((points) => check(wrong, vector(1), { step: 0.5, points })),
  );
  expect(two.mismatches[0].estimate / four.mismatches[0].estimate).toBeCloseTo(3.25 / 3, 10);
});

test("the limits decide", async () => {
  const off = ruled(sine, (g, x) => g.mul(x.cos()).mul(1.01));
  expect((await check(off)).passed).toBe(false);
  expect((await check(off, MATRIX, { absolute: 0, relative: 0.011 })).passed).toBe(true);
  expect((await check(off, MATRIX, { absolute: 0.016, relative: 0 })).passed).toBe(true);
});

test("an op that computes in f32 is checked with a longer step, whose bend excuses nothing", async () => {
  const exponential = (factor: number): Unary =>
    customOp({
      name: "exponential",
      result: (x) => ({ shape: x.shape }),
      compute: (output, x) => output.data.set(Array.from(x.data, Math.exp)),
      gradient: (g, _, y) => [g.mul(y).mul(factor)],
    });
  expect(await check(exponential(1))).toMatchObject({ passed: true, checked: 9 });
  expect((await check(exponential(1.005))).mismatches).toHaveLength(9);
});

test("a NaN fails, in the result, in an estimate, or in an element that was not sampled", async () => {
  expect((await check((x) => x.sqrt(), vector(1, -1))).summary).toContain("the result has a NaN");
  const edge = await check((x) => x.pow(1.5), vector(1, 0), { derivatives: [1.5] });
  expect(edge).toMatchObject({ passed: false, mismatches: [{ index: [1], estimate: Number.NaN }] });
  const poisoned = ruled(sine, (g, x) => where(x.gt(1.8), Number.NaN, g.mul(x.cos())));
  expect(await check(poisoned, MATRIX, { samples: 1 })).toMatchObject({
    passed: false,
    summary: expect.stringContaining("the gradient of input 0 has a NaN"),
  });
});

test("masked elements may be infinite", async () => {
  expect((await check((x) => where(x.gt(0), x, Number.NEGATIVE_INFINITY))).passed).toBe(true);
});

test("samples find the few elements that have a gradient", async () => {
  const doubled = ruled(
    (x) => x.slice(0, 0, 1),
    (g) => g.mul(2).pad([0, 999]),
  );
  const report = await check(doubled, { data: new Float32Array(1000), shape: [1000] }, { samples: 4 });
  expect(report).toMatchObject({ checked: 4, mismatches: [{ index: [0] }] });
});

test("takes variables, and leaves integers and quantised weights alone", async () => {
  const data = Float32Array.from({ length: 96 }, (_, i) => Math.sin(i));
  await using x = device.variable({ data, shape: [3, 32] });
  const weight = { data, shape: [3, 32], dtype: "q8_0" } as const;
  const report = await checkGradients(device, (w, x, ids) => x.getRows(ids).linear(w), [
    weight,
    x,
    Int32Array.of(2, 2),
  ]);
  expect(report).toMatchObject({ passed: true, checked: 96 });
  expect((await x.read()).data).toEqual(data);
  await expect(check((y) => y.matmul(x))).rejects.toThrow("get every variable as an input");
});

test.each<[object, string]>([
  [{ points: 3 }, "points must be 2 or 4"],
  [{ step: 0 }, "step must be above 0"],
  [{ absolute: -1 }, "must not be negative"],
  [{ samples: 0 }, "samples"],
  [{ derivatives: 1 }, "an array of finite numbers"],
  [{ eps: 1 }, 'no option "eps"'],
])("refuses %j", async (options, message) => {
  await expect(check(sine, MATRIX, options)).rejects.toThrow(message);
});

test("refuses to check nothing", async () => {
  await expect(checkGradients(device, sine, [Int32Array.of(1)])).rejects.toThrow("no input has a floating-point");
  await expect(check(() => 1 as never)).rejects.toThrow("the function's result must be a Tensor");
});
