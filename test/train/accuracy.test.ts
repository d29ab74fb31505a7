// Training on offsets, constant channels, long sums and extreme gradients. Expected values are exact, and each bound
// is about what PyTorch's f32 loses on such input.
import { batchNorm, crossEntropy, full, grad, type Tensor, tensor } from "ggml-ts";
import { adamW, dataset, evaluate, fit, gradientNorm, meanSquaredError, sgd } from "ggml-ts/train";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";

/** The spacing of f32 values near 1. */
const ULP = 2 ** -23;

const ramp = (length: number, offset: number, spread: number): Float32Array =>
  Float32Array.from({ length }, (_, i) => offset + spread * (((i * 7919) % 1013) / 1013 - 0.5));

/** In f64, whose rounding is far below what is measured here. */
function momentsOf(values: Float32Array): { mean: number; variance: number } {
  const mean = values[0] + values.reduce((sum, value) => sum + (value - values[0]), 0) / values.length;
  return { mean, variance: values.reduce((sum, value) => sum + (value - mean) ** 2, 0) / values.length };
}

await describeEachDevice((device) => {
  const relativeError = async (result: Tensor, exact: number): Promise<number> =>
    Math.abs((await device.evaluate(result)).item() / exact - 1);

  test.each([
    [2345.678, 0],
    [10.1, 0],
    [1e6, 4],
    [0, 1],
  ])("a batch norm of channels at %d with a spread of %d, and its running statistics", async (offset, spread) => {
    const [shape, axes] = [
      [32, 2, 24, 24],
      [0, 2, 3],
    ];
    const channelOf = (index: number): number => Math.floor(index / (24 * 24)) % 2;
    const data = ramp(32 * 2 * 24 * 24, offset, spread);
    const weight = device.variable(Float32Array.of(1, 1));
    const state = { mean: device.variable({ shape: [2] }), variance: device.variable({ shape: [2] }) };
    const loss = ({ x }: { x: Tensor }) => {
      const [mean, variance] = [x.mean(axes), x.var(axes, { correction: 0 })];
      state.mean.assign(state.mean.add(mean).div(2));
      state.variance.assign(state.variance.add(variance).div(2));
      return batchNorm(x, mean, variance, { weight }).square().mean();
    };
    await fit({ parameters: weight, state, loss }, dataset({ x: { data, shape } }), {
      optimizer: sgd(weight),
      epochs: 2,
    });

    // Two steps from zero leave three quarters of each statistic.
    const [mean, variance] = [state.mean.div(0.75), state.variance.div(0.75)];
    const result = await device.evaluate({ mean, variance, y: batchNorm(tensor({ data, shape }), mean, variance) });
    const meanSlack = 2 * ULP * (offset || spread);
    for (const channel of [0, 1]) {
      const ofChannel = (_: number, i: number): boolean => channelOf(i) === channel;
      const [x, y] = [data.filter(ofChannel), Float32Array.from(result.y.data).filter(ofChannel)];
      const exact = momentsOf(x);
      expect(Math.abs(result.mean.data[channel] - exact.mean)).toBeLessThanOrEqual(meanSlack);
      expect(Math.abs(result.variance.data[channel] - exact.variance)).toBeLessThanOrEqual(3 * ULP * exact.variance);
      const deviation = Math.sqrt(exact.variance + 1e-5);
      const error = x.reduce((most, value, i) => Math.max(most, Math.abs(y[i] - (value - exact.mean) / deviation)), 0);
      expect(error).toBeLessThan(meanSlack / deviation);
    }
  });

  test("a mean squared error over a million values at an offset", async () => {
    const [prediction, target] = [ramp(2 ** 20, 1000.1, 0.01), new Float32Array(2 ** 20).fill(1000)];
    const exact = prediction.reduce((sum, value) => sum + (value - 1000) ** 2, 0) / 2 ** 20;
    expect(await relativeError(meanSquaredError(tensor(prediction), tensor(target)), exact)).toBeLessThan(2 * ULP);
  });

  test.each([0, 1e7, -3e38])("cross entropy and its gradient over 50,257 equal logits of %d", async (offset) => {
    const classes = 50_257;
    const logits = tensor({ data: new Float32Array(2 * classes).fill(offset), shape: [2, classes] });
    const loss = crossEntropy(logits, tensor(Int32Array.of(1, 2)));
    expect(await relativeError(loss, Math.log(classes))).toBeLessThan(2 * ULP);
    // A probability is the exponential of a logarithm near 11, and so has 11 times its error.
    expect(await relativeError(grad(loss, logits).max(), 0.5 / classes)).toBeLessThan(11 * ULP);
  });

  test.each([
    [1, 2 ** 20],
    [300, 100],
  ])("the norm of %i gradients of %i equal values", async (count, length) => {
    const gradients = Array.from({ length: count }, () => device.variable(new Float32Array(length).fill(0.3)));
    const exact = Math.fround(0.3) * Math.sqrt(count * length);
    expect(await relativeError(gradientNorm(gradients), exact)).toBeLessThan(2 * ULP);
  });

  test("AdamW steps by its rate on a gradient whose square is too large for f32", async () => {
    const weight = device.variable(1);
    const optimizer = adamW(weight, { learningRate: 0.25, weightDecay: 0 });
    await device.compile(() => optimizer.step(full([], 1e20))).run();
    expect((await weight.read()).item()).toBeCloseTo(0.75, 6);
  });

  test("a metric at an offset keeps its mean and its standard error", async () => {
    const x = ramp(20_000, 1e6, 4);
    const model = { parameters: device.variable(0), loss: (batch: { x: Tensor }) => batch.x };
    const { loss } = await evaluate(model, dataset({ x }), { batchSize: 3000 });
    const { mean, variance } = momentsOf(x);
    expect(loss).toEqual({
      mean: expect.closeTo(mean, 6),
      standardError: expect.closeTo(Math.sqrt(variance / (x.length - 1)), 9),
    });
  });
});
