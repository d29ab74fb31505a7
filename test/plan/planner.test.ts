import { grad, layerNorm, openDevice, type Tensor, type Variable } from "ggml-ts";
import { adamW } from "ggml-ts/train";
import { afterAll, expect, test } from "vitest";
import { heapUsage } from "../../src/backends/heap.js";

const device = await openDevice();
afterAll(() => device.dispose());

const matrix = (rows: number, columns: number) => ({ data: new Float32Array(rows * columns), shape: [rows, columns] });
const explain = (body: (x: Tensor) => unknown, rows = 64, columns = 256) =>
  device.compile(body).explain(matrix(rows, columns));
const BYTES = 64 * 256 * 4;

test("a norm, a softmax and the ops round them are one kernel, which works over its input", async () => {
  const plan = await explain((x) => layerNorm(x.mul(2).gelu()).softmax());
  expect(plan.steps).toHaveLength(1);
  expect(plan.arenaBytes).toBe(BYTES);
});

test("a softmax over its input's memory does not lose an input that its last pass needs", async () => {
  const x = { data: Float32Array.from({ length: 3 * 45 }, (_, i) => Math.sin(i)), shape: [3, 45] };
  await using reference = await openDevice({ backend: "reference" });
  for (const body of [(x: Tensor) => x.softmax(), (x: Tensor) => x.softmax().mul(x), (x: Tensor) => x.softmax(0)]) {
    const [actual, expected] = await Promise.all([device, reference].map((each) => each.compile(body).run(x)));
    expect([...actual.data]).toEqual(Array.from(expected.data as Float32Array, (value) => expect.closeTo(value, 6)));
  }
});

test("a chain of matmuls needs two buffers, however long it is", async () => {
  const weight = device.variable(matrix(256, 256));
  const plan = await explain((x) => Array.from({ length: 20 }).reduce((y: Tensor) => y.linear(weight).relu(), x));
  expect(plan.arenaBytes).toBe(2 * BYTES);
});

test("views take no step and no memory, and a value that is built twice is computed once", async () => {
  const plan = await explain((x) => [x.exp().reshape([4, -1]).slice(0, 1), x.exp().unsqueeze(0)]);
  expect(plan.steps).toHaveLength(1);
  expect(plan.arenaBytes).toBe(BYTES);
});

test("rows of a variable are written in place", async () => {
  const cache = device.variable({ shape: [4096, 256] });
  const program = device.compile(({ cache, at, rows }: { cache: Variable; at: Tensor; rows: Tensor }) => {
    cache.setRows(at, rows);
    return cache.getRows(at);
  });
  const plan = await program.explain({ cache, at: Int32Array.of(7), rows: matrix(1, 256) });
  expect(plan.steps.map((step) => step.ops)).toEqual([["setRows"], ["getRows"]]);
  expect(plan.arenaBytes).toBeLessThan(4096);
});

test("AdamW updates a weight and both its moments in one last kernel, with no memory of its own", async () => {
  const weight = device.variable(matrix(256, 256));
  const optimizer = adamW({ weight });
  const plan = await explain((x) => optimizer.step(grad(x.linear(weight).square().sum(), { weight })));
  expect(plan.steps.filter((step) => String(step.shape) === "256,256")).toHaveLength(2);
  expect(plan.arenaBytes).toBeLessThan(256 * 256 * 4 + 3 * BYTES);
});

test("the gradients of a tensor's slices are gathered in one buffer", async () => {
  const lossOf = (x: Tensor): Tensor =>
    x
      .split(16, 1)
      .map((part) => part.square().sum())
      .reduce((a, b) => a.add(b));
  const plan = await explain((x) => grad(lossOf(x), [x]));
  expect(plan.arenaBytes).toBeLessThan(2.1 * BYTES);
  expect(plan.steps.filter((step) => String(step.shape) === "64,256").length).toBeLessThanOrEqual(16 + 1);
});

test("a warm run takes nothing from the heap", async () => {
  const weight = device.variable(matrix(256, 256), { frozen: true });
  const program = device.compile((x: Tensor) => x.linear(weight).softmax());
  await program.run(matrix(64, 256));
  const [usage, stats] = [heapUsage(), device.stats];
  for (let run = 0; run < 20; run++) await program.run(matrix(64, 256));
  expect([heapUsage(), device.stats]).toEqual([usage, stats]);
});
