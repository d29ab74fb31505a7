// What the recurrences and triangular solves cost, by their plans; and what they refuse.
import { gatedDeltaRule, grad, rwkv7, selectiveScan, solveTriangular, type Tensor, zeros } from "ggml-ts";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";

await describeEachDevice(
  (device) => {
    const filled = (shape: number[], value: number, dtype: "f32" | "f64" = "f32") =>
      device.variable({ shape, dtype, data: new Array<number>(shape.reduce((a, b) => a * b)).fill(value) });

    function deltaRule(tokens: number, size: number, dtype?: "f64") {
      const [queries, keys, values] = [1, 0.25, 3].map((value) => filled([1, tokens, 2, size], value, dtype));
      const [decay, beta] = [filled([1, tokens, 2, 1], 0.5), filled([1, tokens, 2], 0.5)];
      return { queries, keys, values, decay, beta, state: filled([1, 2, size, size], 2) };
    }

    const planOf = (build: () => Tensor[]) => device.compile(build).explain();

    test.each([undefined, "f64"] as const)("a plan does not grow with the tokens, in dtype %s", async (dtype) => {
      const [short, long] = await Promise.all(
        [8, 512].map((tokens) => {
          const inputs = deltaRule(tokens, 4, dtype);
          return planOf(() => grad(gatedDeltaRule(inputs).output.square().sum(), Object.values(inputs)));
        }),
      );
      expect(long.steps.length).toBeLessThanOrEqual(short.steps.length + 2);
      expect(long.steps.map(({ backend }) => backend)).not.toContain("reference");
    });

    test("a gradient stores no state for each token", async () => {
      const [tokens, size] = [64, 128];
      const inputs = deltaRule(tokens, size);
      const { arenaBytes } = await planOf(() => grad(gatedDeltaRule(inputs).output.sum(), Object.values(inputs)));
      expect(arenaBytes).toBeLessThan((tokens * inputs.state.size * 4) / 8);
    });

    test("Mamba stores no decay for each token and element", async () => {
      const [tokens, heads, size] = [64, 128, 16];
      const [b, c] = [1, 2].map((value) => filled([1, tokens, 1, size], value));
      const inputs = { x: filled([1, tokens, heads, 1], 1), dt: filled([1, tokens, heads], 1), b, c };
      const a = filled([heads, size], -1);
      const { arenaBytes } = await planOf(() => [selectiveScan({ ...inputs, a }).output]);
      expect(arenaBytes).toBeLessThan((tokens * heads * size * 4) / 4);
    });

    test("one token updates a variable's state in place", async () => {
      const inputs = deltaRule(1, 32);
      const decode = device.compile(() => {
        const { output, state } = gatedDeltaRule(inputs);
        inputs.state.assign(state);
        return output;
      });
      expect((await decode.explain()).arenaBytes).toBeLessThan(inputs.state.size);
      // Every element is s, and becomes s / 2 + (3 - 32 * s / 8) / 8, which is 3 / 8 whatever s was.
      expect((await decode.run()).data).toEqual(new Float32Array(64).fill(12));
      expect((await inputs.state.read()).data).toEqual(new Float32Array(2 * 32 * 32).fill(0.375));
    });

    test("a triangular solve plans a few steps for each block of rows", async () => {
      const [a, b] = [filled([600, 600], 1), filled([600, 3], 1)];
      const { steps } = await planOf(() => [solveTriangular(a, b, { upper: false })]);
      expect(steps.length).toBeLessThan(20);
    });
  },
  ({ backend, threads }) => backend !== "reference" && threads === 1,
);

test("operands that do not fit are refused by name", () => {
  const [keys, values] = [zeros([1, 3, 2, 4]), zeros([1, 3, 4, 5])];
  const common = { queries: keys, keys, values, decay: zeros([1]) };
  const beta = zeros([1, 3, 4]);
  expect(() => gatedDeltaRule({ ...common, beta: zeros([1, 2, 4]) })).toThrow("beta must broadcast to");
  expect(() => gatedDeltaRule({ ...common, beta, queries: zeros([1, 3, 3, 4]) })).toThrow("the queries must broadcast");
  expect(() => gatedDeltaRule({ ...common, beta, state: zeros([1, 4, 4, 5]) })).toThrow("the state must broadcast");
  expect(() => rwkv7({ ...common, a: zeros([4]), b: zeros([5]) })).toThrow("b must broadcast to");
  expect(() => selectiveScan({ x: values, dt: beta, a: zeros([4, 3]), b: keys, c: keys })).toThrow("a must broadcast");
});
