import {
  arange,
  attention,
  concat,
  crossEntropy,
  customOp,
  expertLinear,
  ones,
  openDevice,
  rmsNorm,
  rope,
  type Tensor,
  type Variable,
  zeros,
} from "ggml-ts";
import { afterAll, describe, expect, test } from "vitest";
import { deviceOn, GuardedBackend } from "../support/guarded-backend.js";
import { engines } from "../support/kernels.js";

const BOUND = 67;
const WIDTH = 64;
const SIZES = [1, 2, 13, BOUND, 1];

type Body = (inputs: { x: Tensor; ids: Tensor }) => Tensor;

const wave = (length: number) => Float32Array.from({ length }, (_, i) => Math.sin(i * 1.7));
/** Rows from `live` on hold NaNs and bad indices, which must not be read. */
function inputsOf(rows: number, live = rows) {
  const data = wave(rows * WIDTH).fill(Number.NaN, live * WIDTH);
  return { x: { data, shape: [rows, WIDTH] }, ids: Int32Array.from({ length: rows }, (_, i) => (i < live ? i : -9)) };
}

const weight = (rows: number): Tensor =>
  arange(rows * WIDTH, { dtype: "f32" })
    .cos()
    .reshape([rows, WIDTH]);
const heads = (x: Tensor): Tensor => x.reshape([-1, 4, 16]);

const RESIZABLE: Record<string, Body> = {
  "a norm and a gated MLP": ({ x }) => {
    const [gate, up] = rmsNorm(x).linear(weight(128)).split(64, 1);
    return x.add(gate.silu().mul(up).linear(weight(64)));
  },
  "rows merged with heads": ({ x }) => x.reshape([-1, 16]).softmax(-1),
  "RoPE and a concatenation": ({ x, ids }) =>
    concat([rope(heads(x), ids.unsqueeze(-1), { dimensions: 8 }), heads(x).neg()], 1),
  "a gather of one row": ({ x }) => x.exp().getRows(zeros([1], { dtype: "i32" })),
  "a lookup, and a loss for each row": ({ x, ids }) =>
    crossEntropy(weight(80).getRows(ids).add(x).linear(weight(96)), ids, { reduction: "none" }),
  "attention over static keys": ({ x }) => {
    const keys = weight(10).reshape([2, 20, 16]);
    return attention(heads(x).transpose(0, 1), keys, keys).transpose(0, 1).flatten(1);
  },
  "a mixture of experts": ({ x }) => {
    const { values, indices } = x.slice(1, 0, 6).topk(2);
    const experts = weight(6 * WIDTH).reshape([6, WIDTH, WIDTH]);
    const hidden = expertLinear(x.unsqueeze(1), experts, indices).tanh();
    return expertLinear(hidden, experts, indices).mul(values.unsqueeze(-1)).sum(1);
  },
  "a broadcast along the axis": ({ x }) => ones(x.shape).add(weight(1)),
};

const NOT_RESIZABLE: Record<string, Body> = {
  "a mean over the rows": ({ x }) => x.sub(x.mean(0)),
  "a matmul over the rows": ({ x }) => x.transpose().matmul(x),
  "two dynamic axes": ({ x }) => x.matmul(x.transpose()),
  "an axis that is not outermost": ({ x }) => heads(x).transpose(0, 1).exp(),
  "a transposed result": ({ x }) => x.exp().transpose(),
  "the last row": ({ x }) => x.exp().select(0, -1).add(1),
  "a shift": ({ x }) => concat([x.slice(0, 1), x.slice(0, 0, 1)], 0),
  "a reversal": ({ x }) => x.flip(0).add(x),
  "a concatenation along the axis": ({ x }) => concat([x, x], 0),
  "a reshape across rows": ({ x }) => x.reshape([WIDTH, -1]).sum(0),
  "a literal of the axis's length": ({ x }) => x.mul(arange(x.shape[0]).unsqueeze(1)),
  "the axis's length as a number": ({ x }) => x.div(x.shape[0]),
  "a huge arena": ({ x }) =>
    x
      .sum(1, { keepDims: true })
      .add(zeros([2 ** 19]))
      .exp()
      .getRows(zeros([1], { dtype: "i32" })),
  "a step on the reference backend": ({ x }) =>
    customOp({ name: "same", result: ({ shape }) => ({ shape }), compute: (y, { data }) => y.data.set(data) })(x),
  "a function that refuses the bound": ({ x }) => x.add(weight(20).slice(0, 0, x.shape[0])),
};

const reference = await openDevice({ backend: "reference" });
afterAll(() => reference.dispose());

describe.each(engines)("a plan with a dynamic axis, on $name", (engine) => {
  const device = deviceOn(new GuardedBackend(engine, 2));
  afterAll(() => device.dispose());

  test.each(Object.entries(RESIZABLE))("runs %s at every size", async (_name, body) => {
    const [program, oracle] = [device.compile(body), reference.compile(body)];
    const { plans } = device.stats;
    for (const size of SIZES) {
      const actual = await program.runResized(inputsOf(BOUND, size), { bound: BOUND, size });
      const expected = await oracle.run(inputsOf(size));
      expect(actual?.shape).toEqual(expected.shape);
      const errors = Array.from(expected.data as Float32Array, (each, i) => Math.abs(each - Number(actual?.data[i])));
      expect(Math.max(...errors)).toBeLessThan(1e-4 * Math.max(...(expected.data as Float32Array).map(Math.abs)));
    }
    expect(device.stats.plans).toBe(plans + 1);
  });

  test.each(Object.entries(NOT_RESIZABLE))("is refused for %s", async (_name, body) => {
    const program = device.compile(body);
    expect(await program.runResized(inputsOf(BOUND), { bound: BOUND, size: 5 })).toBeUndefined();
    await expect(program.run(inputsOf(5))).resolves.toBeDefined();
  });

  test("writes only the live rows of a variable, and nothing if it is refused", async () => {
    const cache = device.variable({ shape: [80, WIDTH] });
    const writing = (result: Body) =>
      device.compile((inputs: Parameters<Body>[0]) => {
        cache.setRows(inputs.ids, inputs.x);
        return result(inputs);
      });
    await writing(({ x }) => x.mean(0)).runResized(inputsOf(BOUND), { bound: BOUND, size: 9 });
    await writing(({ x }) => x.exp()).runResized(inputsOf(BOUND), { bound: BOUND, size: 3 });
    expect((await cache.read()).data).toEqual(wave(80 * WIDTH).fill(0, 3 * WIDTH));
  });

  test("is prepared without running, for variables that do not exist yet", async () => {
    const program = device.compile(({ x, ids, cache }: { x: Tensor; ids: Tensor; cache: Variable }) => {
      cache.setRows(ids, x.erf());
      return x.tanh();
    });
    const dynamic = { bound: BOUND, size: 3 };
    const placeholder = device.placeholder({ dtype: "f32", shape: [70, WIDTH], frozen: false });
    await program.prepareResized({ ...inputsOf(BOUND), cache: placeholder }, dynamic);
    const { plans, kernels } = device.stats;
    const result = await program.runResized(
      { ...inputsOf(BOUND), cache: device.variable({ shape: [70, WIDTH] }) },
      dynamic,
    );
    expect(result?.shape).toEqual([3, WIDTH]);
    expect(device.stats).toMatchObject({ plans, kernels });
  });

  test("checks an index against the live rows", async () => {
    const program = device.compile(({ x, row }: Record<string, Tensor>) => x.exp().getRows(row));
    const run = program.runResized({ x: inputsOf(BOUND).x, row: Int32Array.of(4) }, { bound: BOUND, size: 4 });
    await expect(run).rejects.toThrow(/index 4 is out of range for an axis of size 4/);
  });
});
