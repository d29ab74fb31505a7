// Gradients against finite differences, and what they mean where calculus does not say.
import * as api from "ggml-ts";
import { checkGradients, concat, grad, openDevice, type Tensor, tensor } from "ggml-ts";
import { afterAll, describe, expect, test } from "vitest";
import { dataFor, describeCase, type OpCase } from "../../src/testing/case.js";
import { selectCases } from "../../src/testing/cases/all.js";
import { uniform, weightedLoss } from "../../src/testing/check-gradients.js";
import { MODES } from "../../src/testing/modes.js";
import { describeEachDevice } from "../support/each-device.js";
import { CREATING, opsApartFrom, RANDOM } from "../support/public-ops.js";
import { FAMILIES, recordedFor } from "./pytorch-fixture.js";

const best = await openDevice();
const reference = await openDevice({ backend: "reference" });
afterAll(() => Promise.all([best.dispose(), reference.dispose()]));

const CASES = selectCases(undefined, "grad");
const OPS = [...new Set(CASES.map(({ op }) => op))];

const VALUES = Float32Array.from({ length: 12 }, (_, i) => Math.sin(i));

/** The ops that take a function or a state, and so have no case. */
const OTHERS: Record<string, () => Promise<void>> = {
  async checkpoint() {
    const block = api.checkpoint((x: Tensor, w: Tensor) => x.mul(w).softmax().mul(x));
    expect(await checkGradients(best, block, [VALUES, VALUES.toReversed()])).toMatchObject({
      passed: true,
      checked: 24,
    });
  },
  async dropout() {
    const program = best.compile(({ x, state }: { x: Tensor; state: api.Variable }) => {
      const loss = weightedLoss(api.dropout(x, 0.5, state), 0);
      return { loss, gradient: grad(loss, x) };
    });
    // The same seed drops the same elements, and the rest is linear.
    const run = (x: Float32Array) => program.run({ x, state: api.randomState(best, 1) });
    const { loss, gradient } = await run(VALUES);
    expect(new Set(gradient.data.map((each) => Number(each === 0))).size).toBe(2);
    for (const [i, value] of VALUES.entries()) {
      const rise = (await run(VALUES.with(i, value + 1))).loss.item() - loss.item();
      expect(gradient.data[i]).toBeCloseTo(rise, 4);
    }
  },
};

test.each(Object.entries(OTHERS))("the gradient of %s agrees with differences", (_, check) => check());

const TAKE_NO_FLOATS = [...CREATING, ...RANDOM.filter((name) => !(name in OTHERS)), "oneHot"];
const GIVE_BOOL = ["eq", "ne", "lt", "le", "gt", "ge", "logicalNot", "logicalAnd", "logicalOr", "logicalXor"];

test("every differentiable op has its gradient checked, against PyTorch or by differences", () => {
  const recorded = FAMILIES.flatMap(recordedFor).filter(({ gradients }) => gradients.some(Boolean));
  const checked = [...OPS, ...Object.keys(OTHERS), ...recorded.map(({ name }) => name.split(" ")[0])];
  expect(opsApartFrom(TAKE_NO_FLOATS, GIVE_BOOL, checked)).toEqual([]);
});

test.each(OPS)("the gradient of %s agrees with differences, in f32 and f16", async (op) => {
  const cases = CASES.filter((opCase) => opCase.op === op);
  expect(cases.flatMap(({ inputs }) => inputs.map(({ dtype }) => dtype))).toContain("f16");
  for (const opCase of cases) {
    const { text } = await MODES.grad(opCase, { device: best, reference, seed: 0 });
    expect(text, describeCase(opCase)).toBe("OK");
  }
});

test("a case with a wrong rule fails", async () => {
  const [sin] = selectCases(["sin"], "grad");
  const build = api.customGradient(sin.build, (g) => [g]);
  const { text } = await MODES.grad({ ...sin, build }, { device: best, reference, seed: 0 });
  expect(text).toMatch(/^FAIL: \d+ of 12 gradients are wrong/);
});

describe("second derivatives agree with differences of the first", () => {
  const isPlain = ({ inputs, unrounded: ideal }: OpCase): boolean =>
    ideal === undefined &&
    inputs.every(({ dtype = "f32", view }) => !view && (dtype === "f32" || dtype === "i32" || dtype === "bool"));

  test.each(CASES.filter(isPlain).map((opCase) => [describeCase(opCase), opCase] as const))("%s", async (_, opCase) => {
    const random = uniform(1);
    const data = opCase.inputs.map((input) => dataFor(input, random));
    // The tanh makes the incoming gradient depend on the inputs, so that a linear op's rule is differentiated too.
    const gradients = (...inputs: Tensor[]): Tensor => {
      const floats = inputs.filter(({ dtype }) => dtype === "f32" || dtype === "f64");
      const loss = weightedLoss(opCase.build(...inputs).tanh(), 2);
      return concat(grad(loss, floats).map((each) => each.flatten()));
    };
    const { passed, summary } = await checkGradients(best, gradients, data, { points: 2, samples: 4 });
    expect(passed, summary).toBe(true);
  });
});

await describeEachDevice((device) => {
  const listOf = async (x: Tensor): Promise<number[]> =>
    Array.from((await device.evaluate(x)).data, (each) => each + 0);
  const weights = tensor([1, 2, 3]);

  test.each(["i8", "i32", "i64", "bool"] as const)(
    "a cast to %s is constant in pieces, so gives zero",
    async (dtype) => {
      const x = tensor([0.5, 1.5, -2.5]);
      expect(await listOf(grad(x.to(dtype).add(x).mul(weights).sum(), x))).toEqual([1, 2, 3]);
    },
  );

  test.each(["f16", "bf16", "q8_0", "q4_0"] as const)("a cast to %s passes the gradient unrounded", async (dtype) => {
    const data = Float32Array.from({ length: 32 }, (_, i) => Math.sin(i + 1));
    const [x, factors] = [tensor({ data, shape: [32] }), tensor({ data, shape: [32] })];
    expect(await listOf(grad(x.to(dtype).mul(factors).sum(), x))).toEqual([...data]);
  });

  test("a view as the parameter counts the uses of that view, and its base counts them all", async () => {
    const base = tensor([1, 2, 3, 4, 5, 6]);
    const view = base.slice(0, 1, undefined, 2);
    const loss = view.mul(weights).sum().add(base.sum().mul(10));
    expect(await listOf(grad(loss, view))).toEqual([1, 2, 3]);
    expect(await listOf(grad(loss, base))).toEqual([10, 11, 10, 12, 10, 13]);
    expect(await listOf(grad(loss, base.slice(0, 1, undefined, 2)))).toEqual([0, 0, 0]);
  });

  test("a first power as the parameter does not count the other uses of its base", async () => {
    const base = tensor([1, 2, 3]);
    const power = base.pow(1);
    expect(await listOf(grad(power.sum().add(base.sum()), power))).toEqual([1, 1, 1]);
  });

  test("a gradient flows through setRows to the rows that stay written, but not through assign", async () => {
    await using cache = device.variable({ shape: [3, 1] });
    const program = device.compile(({ rows, ids }) => {
      cache.setRows(ids, rows);
      const written = grad(cache.mul(weights.unsqueeze(1)).sum(), { rows, cache });
      cache.assign(rows);
      return { ...written, assigned: grad(cache.sum(), rows) };
    });
    const results = await program.run({ rows: { data: [7, 8, 9], shape: [3, 1] }, ids: Int32Array.of(2, 1, 2) });
    expect(Array.from(results.rows.data)).toEqual([0, 2, 3]);
    expect(Array.from(results.cache.data)).toEqual([1, 2, 3]);
    expect(Array.from(results.assigned.data)).toEqual([0, 0, 0]);
  });
});
