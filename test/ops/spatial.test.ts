import * as g from "ggml-ts";
import { describe, expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";

const f32 = (...shape: number[]): g.Tensor => g.zeros(shape);

await describeEachDevice((device) => {
  test("a training step of a CNN, depthwise layer included, stays on the device's own kernels", async () => {
    const [images, ...weights] = [
      [4, 1, 12, 12],
      [8, 1, 3, 3],
      [8, 1, 3, 3],
      [16, 8, 3, 3],
    ].map((shape) => device.variable({ shape, data: new Float32Array(shape.reduce((a, b) => a * b)) }));
    const step = device.compile(() => {
      const first = g.maxPool2d(g.conv2d(images, weights[0], { padding: 1 }).relu(), 2);
      const second = g.interpolate(g.conv2d(first, weights[1], { groups: 8 }), { size: 7, mode: "bilinear" });
      return g.grad(g.adaptiveAvgPool2d(g.avgPool2d(g.conv2d(second, weights[2]), 2), 1).sum(), weights);
    });
    const { steps } = await step.explain();
    expect([...new Set(steps.map(({ backend }) => backend))]).toEqual([device.info.backend]);
  });

  test("a convolution is written straight to a variable, unless it reads that variable", async () => {
    const [x, y] = [0, 1].map(() => device.variable({ shape: [1, 2, 3], data: Float32Array.of(1, 2, 3, 4, 5, 6) }));
    const weight = device.variable({ shape: [2, 2, 1], data: Float32Array.of(0, 1, 10, 0) });
    const direct = device.compile(() => void y.assign(g.conv1d(x, weight)));
    expect((await direct.explain()).steps).toHaveLength(1);
    await direct.run();
    await device.compile(() => void x.assign(g.conv1d(x, weight))).run();
    for (const result of [x, y]) expect([...(await result.read()).data]).toEqual([4, 5, 6, 10, 20, 30]);
  });
});

describe("refuses while building", () => {
  const image = f32(2, 4, 5, 6);
  test.each<[string, () => unknown]>([
    ["conv2d: input [2, 4, 5, 6] and weight [8, 3, 3, 3] do not fit", () => g.conv2d(image, f32(8, 3, 3, 3))],
    ["padding must be a whole number of at least 0", () => g.conv2d(image, f32(8, 4, 3, 3), { padding: [1, [0, -1]] })],
    ["[before, after], not [1]", () => g.conv2d(image, f32(8, 4, 3, 3), { padding: [1, [1]] as never })],
    ["one of same, valid", () => g.conv2d(image, f32(8, 4, 3, 3), { padding: "full" as never })],
    ["the weight must be [4 channels, outputs / groups", () => g.convTranspose2d(image, f32(8, 4, 3, 3))],
    ["outputPadding [1, 1] must be smaller", () => g.convTranspose2d(image, f32(4, 1, 3, 3), { outputPadding: 1 })],
    ["nothing is left", () => g.convTranspose2d(image, f32(4, 1, 1, 1), { padding: 3 })],
    ["maxPool2d: a kernel of 6 x 6 does not fit into 5 x 6", () => g.maxPool2d(image, 6)],
    ["at most half of the kernel [2, 2]", () => g.avgPool2d(image, 2, { padding: 2 })],
    ["avgPool1d: the input needs 2 or 3 axes", () => g.avgPool1d(image, 2)],
    ["needs either size or scaleFactor", () => g.interpolate(image, {})],
    ['mode "linear" needs an input of 3 axes', () => g.interpolate(image, { size: 2, mode: "linear" })],
    ['not to "nearest"', () => g.interpolate(image, { size: 2, alignCorners: true })],
    ["scaleFactor gives must be a whole number of at least 1", () => g.interpolate(image, { scaleFactor: 0.1 })],
    ["needs columns [batch, channels * 4, 4], not [2, 8, 5]", () => g.fold(f32(2, 8, 5), 3, 2)],
  ])("%s", (message, build) => expect(build).toThrow(message));
});
