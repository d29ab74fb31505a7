import { customOp, grad, stopGradient, type Tensor, tensor } from "ggml-ts";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";

const outer = customOp<[Tensor, Tensor]>({
  name: "outer",
  result(a, b) {
    if (a.rank !== 1 || b.rank !== 1) throw new RangeError("outer takes vectors");
    return { shape: [a.size, b.size] };
  },
  compute(output, a, b) {
    for (const [i, x] of a.data.entries())
      for (const [j, y] of b.data.entries()) output.data[i * b.data.length + j] = x * y;
  },
  gradient: (g, [a, b]) => [g.matmul(b), a.matmul(g)],
});

const like = (x: Tensor) => ({ shape: x.shape });
const scaledBy = (factor: number) =>
  customOp({
    name: "scaled",
    result: like,
    compute: (output, x) => output.data.set(Array.from(x.data, (value) => value * factor)),
  });

await describeEachDevice((device) => {
  test("runs between kernels, on views, with its gradient", async () => {
    const [a, b] = [tensor([1, 2]), tensor([5, 4, 3])];
    const product = outer(a.add(0), b.flip(0));
    const loss = product
      .mul(
        tensor([
          [1, 0, 0],
          [0, 10, 100],
        ]),
      )
      .sum();
    const results = await device.evaluate([product, ...grad(loss, [a, b])]);
    expect(results.map(({ data }) => [...data])).toEqual([
      [3, 4, 5, 6, 8, 10],
      [3, 540],
      [200, 20, 1],
    ]);
  });

  test("explain shows the split", async () => {
    const { steps } = await device.compile((x: Tensor) => outer(x.exp(), x).relu()).explain(Float32Array.of(1, 2));
    expect(steps.filter((step) => step.ops.includes("outer")).map((step) => step.backend)).toEqual(["reference"]);
    expect([steps[0].backend, steps.at(-1)?.backend]).toEqual([device.info.backend, device.info.backend]);
  });

  test("two ops of one name never share a plan", async () => {
    for (const factor of [2, 3]) expect((await device.evaluate(scaledBy(factor)(tensor(1)))).item()).toBe(factor);
  });

  test("a throwing or async function rejects the run, and the device still works", async () => {
    const throwing = customOp({ name: "throwing", result: like, compute: () => JSON.parse("{") });
    const waiting = customOp({ name: "waiting", result: like, compute: async () => {} });
    await expect(device.evaluate(throwing(tensor(1)))).rejects.toMatchObject({
      message: expect.stringMatching(/^throwing: /),
      cause: expect.any(SyntaxError),
    });
    await expect(device.evaluate(waiting(tensor(1)))).rejects.toThrow(/^waiting: .*synchronous/);
    expect((await device.evaluate(tensor(1).add(1))).item()).toBe(2);
  });
});

test("its shape rule throws while building", () => {
  expect(() => outer(tensor([[1]]), tensor([1]))).toThrow("outer takes vectors");
});

test("grad names an op that has no gradient, unless none is needed", () => {
  const x = tensor([1, 2]);
  expect(() => grad(scaledBy(2)(x).sum(), x)).toThrow(
    expect.objectContaining({ code: "GRADIENT", message: expect.stringContaining('"scaled"') }),
  );
  expect(grad(scaledBy(2)(stopGradient(x)).mul(x).sum(), x).shape).toEqual([2]);
});
