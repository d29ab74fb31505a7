import { grad, type Tensor, tensor } from "ggml-ts";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";

function integers(shape: readonly number[], seed: number): Tensor {
  const data = Float32Array.from({ length: shape.reduce((a, b) => a * b) }, (_, i) => ((i * i + seed * i) % 7) - 3);
  return tensor({ data, shape });
}

await describeEachDevice(
  (device) => {
    test.each([
      { a: [9, 8], b: [5, 8, 2] },
      { a: [3, 9, 8], b: [4, 1, 8, 1] },
      { a: [4, 3, 1, 2, 8], b: [3, 2, 8, 9] },
      { a: [2, 1, 3, 1, 9, 8], b: [5, 3, 1, 8, 2] },
      { a: [4, 3, 1, 8], b: [3, 8, 9] },
    ])("a matmul of $a and $b, and its gradients, are sums of products", async (shapes) => {
      const [a, b] = [integers(shapes.a, 1), integers(shapes.b, 2)];
      const [actual, expected] = await device.evaluate(
        [a.matmul(b), a.unsqueeze(-1).mul(b.unsqueeze(-3)).sum(-2)].map((y) => [
          y,
          ...grad(y.mul(integers(y.shape, 3)).sum(), [a, b]),
        ]),
      );
      const plain = (results: typeof actual): unknown =>
        results.map(({ shape, data }) => [shape, [...data].map((x) => x + 0)]);
      expect(plain(actual)).toEqual(plain(expected));
    });

    test.each([
      { a: [256, 256], b: [100, 256, 2] },
      { a: [100, 4, 2, 128], b: [4, 128, 128] },
    ])("a matmul of $a and $b keeps no gradient for each item of the batch", async (shapes) => {
      const [a, b] = [shapes.a, shapes.b].map((shape) => device.variable({ shape }));
      const { arenaBytes } = await device.compile(() => grad(a.matmul(b).square().sum(), [a, b])).explain();
      expect(arenaBytes).toBeLessThan(4 * 4 * (a.size + b.size));
    });
  },
  ({ threads }) => threads === 1,
);
