// PyTorch's cases are too small to be shared among threads. This network is not, and has the reference as its oracle.
import {
  arange,
  attention,
  conv1d,
  crossEntropy,
  type Device,
  grad,
  type HostTensor,
  layerNorm,
  openDevice,
  rmsNorm,
  rope,
  type Tensor,
  tensor,
} from "ggml-ts";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";

const [BATCH, TOKENS, HEADS, WIDTH, VOCABULARY] = [3, 67, 4, 72, 101];

function lossAndGradients(device: Device): Promise<HostTensor[]> {
  let state = 1;
  const random = (): number => {
    state = (state * 48_271) % (2 ** 31 - 1);
    return state / 2 ** 31;
  };
  const parameters: Tensor[] = [];
  const parameter = (...shape: number[]): Tensor => {
    const data = new Float32Array(shape.reduce((a, b) => a * b)).map(() => (random() - 0.5) / 2);
    parameters.push(device.variable({ data, shape }));
    return parameters[parameters.length - 1];
  };
  const ids = (): Tensor =>
    tensor(new Int32Array(BATCH * TOKENS).map(() => random() * VOCABULARY)).reshape([BATCH, TOKENS]);

  const table = parameter(VOCABULARY, WIDTH);
  const x = rmsNorm(table.getRows(ids()), { weight: parameter(WIDTH) });
  const project = (heads: number): Tensor =>
    x
      .linear(parameter((heads * WIDTH) / HEADS, WIDTH))
      .reshape([BATCH, TOKENS, heads, -1])
      .transpose(1, 2);
  const [q, k] = [HEADS, 2].map((heads) => rope(project(heads), arange(TOKENS)));
  const mixed = attention(q, k, project(2), { causal: true }).transpose(1, 2).flatten(2).add(x);
  const local = conv1d(mixed.transpose(), parameter(WIDTH, WIDTH / 4, 3), {
    padding: 1,
    groups: 4,
    bias: parameter(WIDTH),
  });
  const features = layerNorm(local.transpose().gelu(), { weight: parameter(WIDTH), bias: parameter(WIDTH) });
  const loss = crossEntropy(features.linear(table), ids());
  return device.evaluate([loss, ...grad(loss, parameters)]);
}

const reference = await openDevice({ backend: "reference" });
const expected = await lossAndGradients(reference).finally(() => reference.dispose());

await describeEachDevice(
  (device) => {
    test("a transformer block's loss and gradients agree with the reference", async () => {
      for (const [i, { data }] of (await lossAndGradients(device)).entries()) {
        const wanted = Array.from(expected[i].data);
        const error = Math.max(...wanted.map((value, j) => Math.abs(data[j] - value)));
        expect(error / Math.max(...wanted.map(Math.abs)), `result ${i}`).toBeLessThan(1e-5);
      }
    });
  },
  ({ backend }) => backend !== "reference",
);
