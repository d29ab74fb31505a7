import { inspect } from "node:util";
import { arange, compare, concat, grad, openDevice, type Tensor, tensor, where } from "ggml-ts";
import { afterAll, describe, expect, test } from "vitest";

const plain = await openDevice();
afterAll(() => plain.dispose());

describe("printing", () => {
  test("a result shows its dtype, shape and aligned values", async () => {
    const matrix = await plain.evaluate(
      tensor([
        [1, -2.5],
        [1 / 3, Number.NaN],
      ]),
    );
    expect(inspect(matrix)).toBe("f32 [2, 2]\n[[      1,    -2.5],\n [0.33333,     NaN]]");
    expect(inspect(await plain.evaluate(tensor(1e-7)))).toBe("f32 [] 1.0000e-7");
    expect(inspect(await plain.evaluate(arange(2).gt(0)))).toBe("bool [2] [false,  true]");
  });

  test("a large result shows only its edges", async () => {
    expect(inspect(await plain.evaluate(arange(1000)))).toBe("i32 [1000] [  0,   1,   2, ..., 997, 998, 999]");
    expect(inspect(await plain.evaluate(arange(10_000).reshape([100, 100]))).split("\n")).toHaveLength(8);
  });

  test("a tensor shows what it is", () => {
    expect(inspect({ x: arange(6).reshape([2, 3]).named("x") })).toBe('{ x: Tensor("x", i32 [2, 3]) }');
  });
});

describe("compare", () => {
  const matrix = (...data: number[]) => ({ data, shape: [2, 2] });

  test("finds the worst element", () => {
    const result = compare(matrix(1, 2.5, 4, 1000.05), matrix(1, 2, 3, 1000));
    expect(result).toMatchObject({
      close: false,
      mismatches: 2,
      largestError: 1,
      worst: { index: [1, 0], actual: 4, expected: 3 },
    });
    expect(result.nmse).toBeCloseTo(1.2525 / 1_000_014, 9);
    expect(result.summary).toContain("2 of 4 differ; at [1, 0], 4 should be 3");
    expect(compare(matrix(1, 2.5, 4, 5), Float32Array.of(1, 2, 3, 4), { absolute: 1 }).close).toBe(true);
  });

  test("a NaN or an infinity is close only to itself", () => {
    const special = [Number.NaN, Number.POSITIVE_INFINITY, Number.NEGATIVE_INFINITY, 1];
    expect(compare(matrix(...special), matrix(...special))).toMatchObject({ close: true, nmse: 0 });
    expect(compare(matrix(...special), matrix(...special.toReversed())).mismatches).toBe(4);
  });

  test("refuses another shape", () => {
    expect(() => compare(matrix(1, 2, 3, 4), { data: [1, 2, 3, 4], shape: [4] })).toThrow(/\[2, 2\].*\[4\]/);
  });
});

describe.each(["reference", "wasm", "auto"] as const)("the NaN check on %s", async (backend) => {
  const device = await openDevice({ backend, debug: { nanCheck: true } });
  afterAll(() => device.dispose());
  const run = (body: (x: Tensor) => unknown, ...x: number[]) => device.compile(body).run(Float32Array.from(x));

  test("names the op that made it, not those that pass it on", async () => {
    const body = (x: Tensor) =>
      concat([x.exp(), x.sub(2).log().mul(3)])
        .softmax()
        .sum();
    await expect(run(body, 1, 3)).rejects.toMatchObject({
      code: "NOT_FINITE",
      message: expect.stringMatching(/^log is the first op/),
    });
    await expect(run(body, 4, 3)).resolves.toMatchObject({ shape: [] });
  });

  test("names a gradient", async () => {
    await expect(run((x) => grad(x.sqrt().mul(0).sum(), x), 0)).rejects.toThrow(/^gradient of sqrt is the first op/);
  });

  test("lets a NaN that is masked pass", async () => {
    await expect(run((x) => where(x.gt(0), x.sqrt(), 0), 4, -1)).resolves.toMatchObject({
      data: Float32Array.of(2, 0),
    });
  });

  test("blames an input or a variable that holds one", async () => {
    await expect(run((x) => x.exp(), Number.NaN)).rejects.toThrow(
      "an input, f32 [1], holds a NaN before the run, which exp passes on",
    );
    const weight = device.variable(Number.NaN, { name: "weight" });
    await expect(run((x) => x.mul(weight), 1)).rejects.toThrow(/"weight".*holds a NaN/);
  });

  test("stores nothing from a rejected run, and writes once in a good one", async () => {
    const total = device.variable(1);
    const add = (x: Tensor) => total.assign(total.add(x.sqrt().sum()));
    await expect(run(add, -4)).rejects.toThrow(/^sqrt is the first op/);
    await run(add, 4);
    expect((await total.read()).item()).toBe(3);
  });
});
