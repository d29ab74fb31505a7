import { openDevice, stopGradient, type Tensor, tensor } from "ggml-ts";
import { expect, test } from "vitest";
import { keyedGraph } from "../../src/plan/computation.js";
import { values } from "../api/support.js";

const ones = (...shape: number[]) =>
  tensor(new Array(shape.reduce((a, b) => a * b)).fill(1))
    .reshape(shape)
    .exp();
const keyOf = (output: Tensor) => keyedGraph({ outputs: [output.node], writes: [] }).key;

test("graphs have the same key only if they have the same structure", () => {
  const graphs: ((a: Tensor, b: Tensor) => Tensor)[] = [
    (a, b) => a.sub(b),
    (a, b) => b.sub(a),
    (a) => a.sub(a),
    (a, b) => a.sub(b.transpose()),
    (a, b) => a.transpose().sub(b),
    (a, b) => a.sub(b).transpose(),
    (a, b) => a.sub(b.select(0, 0)),
    (a, b) => a.sub(b.select(0, 1)),
    (a) => a.mul(0),
    (a) => a.mul(-0),
    (a) => a.sum(0),
    (a) => a.sum(1),
  ];
  const keys = () => graphs.map((graph) => keyOf(graph(ones(2, 2), ones(2, 2))));
  expect(new Set(keys()).size).toBe(graphs.length);
  expect(keys()).toEqual(keys());
});

test("equal matmuls are computed once, through whatever views they were reached", async () => {
  await using device = await openDevice();
  const program = device.compile(({ x }: { x: Tensor }) => {
    const same = [x, stopGradient(x), x.transpose().transpose(), x.flatten().reshape([2, 2])];
    return [...same, x.transpose()].map((each) => each.matmul(x));
  });
  const inputs = { x: { data: Float32Array.of(1, 2, 3, 4), shape: [2, 2] } };
  const square = [7, 10, 15, 22];
  expect((await program.run(inputs)).map(values)).toEqual([square, square, square, square, [10, 14, 14, 20]]);
  const { steps } = await program.explain(inputs);
  // The matmul of the transpose takes a copy first.
  expect(steps).toHaveLength(3);
});

test("weights of one shape are each packed, and keep their own values", async () => {
  await using device = await openDevice();
  const filled = (from: number) => ({ data: new Float32Array(32 * 8).map((_, i) => from + i), shape: [32, 8] });
  const weights = [0, 1000, 2000].map((from) => device.variable(filled(from), { frozen: true }));
  const thirdColumn = tensor([0, 0, 1, 0, 0, 0, 0, 0]);
  const products = await device.evaluate(weights.map((weight) => thirdColumn.linear(weight)));
  expect(products.map(values)).toEqual(
    [0, 1000, 2000].map((from) => Array.from({ length: 32 }, (_, row) => from + 8 * row + 2)),
  );
});
