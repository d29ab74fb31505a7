import { openDevice, type Tensor } from "ggml-ts";
import { expect, test } from "vitest";
import { cpuBackends, values } from "../api/support.js";

const counting = (from: number) => ({ data: new Float32Array(256).map((_, i) => (from + i) % 7), shape: [16, 16] });

test.each(cpuBackends)("on %s, steps that are nearly alike do not take each other's calls", async (name) => {
  const compute = async (backend: typeof name | "reference") => {
    const device = await openDevice({ backend });
    const [a, b, c] = [0, 1, 2].map((from) => device.variable(counting(from)));
    const [packed, plain] = [3, 4].map((from) => device.variable(counting(from), { frozen: true }));
    const results: Tensor[] = [
      ...[a.sub(b), b.sub(c), c.sub(c), a.sub(b.transpose(0, 1))],
      ...[a.mul(2), b.mul(3), c.mul(2).sum(0), b.mul(2).sum(1)],
      ...[a.slice(0, 0, 8).neg(), b.slice(0, 8, 16).neg(), c.slice(0, 4, 12).neg(), c.slice(0, 2, 10).neg()],
      ...[a.select(0, 1).sub(a.select(0, 3)), a.select(0, 2).sub(a.select(0, 4)), a.select(0, 5).sub(a.select(0, 6))],
      ...[1, 2, 3].map((row) => c.neg().sliceScatter(a.slice(0, 2 * row, 2 * row + 1), 0, row, row + 1)),
      ...[4, 8].map((row) => a.slice(0, row, row + 4).linear(b.slice(0, 12 - row, 16 - row))),
      // The sum keeps this weight from being packed.
      ...[a.linear(packed), a.linear(plain), plain.sum(), a.linear(b), b.linear(b)],
    ];
    const outputs = await device.evaluate(results);
    await device.dispose();
    return outputs.map(values);
  };
  expect(await compute(name)).toEqual(await compute("reference"));
});
