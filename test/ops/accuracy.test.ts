// Inputs on which f32 loses most: large offsets, constant rows, long sums and outliers. Expected values are exact.
import { adaptiveAvgPool1d, conv2d, grad, groupNorm, interpolate, layerNorm, type Tensor, tensor } from "ggml-ts";
import { describe, expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";

const filled = (shape: number[], at: (index: number) => number) => ({
  data: Float32Array.from({ length: shape.reduce((a, b) => a * b) }, (_, index) => at(index)),
  shape,
});

await describeEachDevice((device) => {
  async function largestError(result: Tensor, expected: (index: number) => number): Promise<number> {
    const { data } = await device.evaluate(result.to("f32"));
    return data.reduce((most, value, index) => Math.max(most, Math.abs(value - expected(index))), 0);
  }

  test("an inner product of long vectors is exact where its partial sums are", async () => {
    const length = 6 * 2 ** 14 + 6;
    const [a, b] = [(i: number) => i % 3, (i: number) => 1 + (i % 2)].map((at) => tensor(filled([length], at)));
    // Six elements give 0 + 2 + 2 + 0 + 1 + 4.
    expect(await largestError(a.matmul(b), () => 1.5 * length)).toBe(0);
    expect(await largestError(a.flip(0).mul(b.flip(0)).sum(), () => 1.5 * length)).toBe(0);
  });

  test("a long sum of an outer product is exact where its partial sums are", async () => {
    const length = 6 * 400 + 6;
    const a = tensor(filled([2, length, 1], (i) => (i % 3) * (i < length ? 1 : 2)));
    const b = tensor(filled([length, 3], (i) => (1 + (Math.floor(i / 3) % 2)) * (i % 3)));
    const expected = (i: number): number => 1.5 * length * (i < 3 ? 1 : 2) * (i % 3);
    expect(await largestError(a.mul(b).sum(1), expected)).toBe(0);
  });

  test("adding to bools is a logical or, whatever the values", async () => {
    const [flags, indices] = [tensor([0, 0], { dtype: "bool" }), tensor(Int32Array.of(1, 1))];
    for (const values of [0.5, tensor([1, -1])])
      expect(await largestError(flags.scatterAdd(0, indices, values), (i) => i)).toBe(0);
  });

  describe("centring", () => {
    test.each([
      [768, 2345.678, 1e-5],
      [4096, 10.1, 1e-12],
      [7, -0.3, 1e-12],
      [100_003, 1.7e9, 1e-5],
      [333, 3e30, 1e-5],
    ])("%i copies of %d have no spread", async (length, value, eps) => {
      const x = tensor(filled([2, 1, length], () => value));
      const results = [layerNorm(x, { eps }), groupNorm(x, 1, { eps }), x.var(-1), x.transpose().contiguous().var(1)];
      for (const result of results) expect(await largestError(result, () => 0)).toBe(0);
    });

    // 0, 1, 2, 3 have a mean of 1.5, which at 2^23 is no float, and a variance of 1.25.
    test.each([0, 1e6, -(2 ** 23) - 4])("an offset of %d changes no result and no gradient", async (offset) => {
      const length = 4096;
      const x = tensor(filled([length], (i) => offset + (i % 4)));
      const standard = (i: number): number => ((i % 4) - 1.5) / Math.sqrt(1.25);
      expect(await largestError(x.var(), () => (1.25 * length) / (length - 1))).toBeLessThan(5e-7);
      expect(await largestError(layerNorm(x, { eps: 0 }), standard)).toBeLessThan(5e-7);
      const slope = (i: number): number => 2 * ((i % 4) - 1.5);
      expect(await largestError(grad(x.var().mul(length - 1), x), slope)).toBeLessThan(1e-6);

      // These weights have a mean of 1000, and are otherwise orthogonal to the result.
      const sign = (i: number): number => [1, -1, -1, 1][i % 4];
      const loss = layerNorm(x, { eps: 0 }).mul(tensor(filled([length], (i) => 1000 + sign(i))));
      expect(await largestError(grad(loss.sum(), x), (i) => sign(i) / Math.sqrt(1.25))).toBeLessThan(5e-7);
    });

    test("a large group's statistics combine those of its channels, at any offset", async () => {
      // The channels' means are 6 apart, which adds 9 to the variance.
      const length = 32_772;
      const centredAt = (i: number): number => (i % 4) - 1.5 + (i < length ? -3 : 3);
      const x = tensor(filled([1, 2, length], (i) => 1e6 + 0.5 + centredAt(i)));
      const y = groupNorm(x, 1, { eps: 0 });
      expect(await largestError(y, (i) => centredAt(i) / Math.sqrt(10.25))).toBeLessThan(5e-7);
      // Neither a shift nor a scale of the input changes the result, so only the last term has a gradient.
      const sign = (i: number): number => [1, -1, -1, 1][i % 4];
      const loss = y.mul(tensor(filled([1, 2, length], (i) => 1 + centredAt(i) + sign(i)))).sum();
      expect(await largestError(grad(loss, x), (i) => sign(i) / Math.sqrt(10.25))).toBeLessThan(1e-6);
    });

    test("the gradient of logsumexp is a softmax at any offset", async () => {
      const x = tensor(filled([3], () => 1e7));
      expect(await largestError(grad(x.logsumexp(), x), () => 1 / 3)).toBeLessThan(2e-7);
    });
  });

  test.each([1, 12])("%i rows times a deep frozen weight are as accurate as with a shallow one", async (rows) => {
    const depth = 16_384;
    const weight = device.variable(
      filled([16, depth], () => 0.1),
      { frozen: true },
    );
    const exact = depth * Math.fround(0.1);
    expect(await largestError(tensor(filled([rows, depth], () => 1)).linear(weight), () => exact)).toBeLessThan(
      5e-6 * exact,
    );
  });

  test("sin and cos are right at large angles", async () => {
    const angles = Float32Array.of(1.7e9, -1e12, 4096, 8_388_609, 3.4e38);
    expect(await largestError(tensor(angles).sin(), (i) => Math.sin(angles[i]))).toBeLessThan(1e-7);
    expect(await largestError(tensor(angles).cos(), (i) => Math.cos(angles[i]))).toBeLessThan(1e-7);
  });

  test.each([1e6, -3.4e38, NaN])("a pixel of %d stays within its windows in a frozen convolution", async (outlier) => {
    const [channels, side, spot] = [64, 12, 5];
    const weight = device.variable(
      filled([channels, channels, 3, 3], (i) => Math.cos(i * i)),
      { frozen: true },
    );
    const convolved = async (pixel: number) => {
      const image = filled([1, channels, side, side], (i) => (i === spot * side + spot ? pixel : 1 + Math.sin(i) / 8));
      return (await device.evaluate(conv2d(tensor(image), weight, { padding: 1 }))).data;
    };
    const [clean, spoilt] = [await convolved(1), await convolved(outlier)];
    const isNear = (index: number): boolean => Math.abs((index % side) - spot) <= 1;
    const changed = [...clean.keys()].filter((i) => !(Math.abs(spoilt[i] - clean[i]) < 1e-3));
    expect(changed).toEqual([...clean.keys()].filter((i) => isNear(i) && isNear(Math.floor(i / side))));
  });

  test("an infinity stays one where windows differ in length", async () => {
    const x = tensor([[[Infinity, 1, 2, 3, 4]]]);
    expect([...(await device.evaluate(adaptiveAvgPool1d(x, 3))).data].map(Math.round)).toEqual([Infinity, 2, 4]);
    const doubled = interpolate(x, { size: [9], mode: "linear", alignCorners: true });
    expect([...(await device.evaluate(doubled)).data]).toEqual([Infinity, Infinity, 1, 1.5, 2, 2.5, 3, 3.5, 4]);
  });
});
