import { arange, attention, type DType, type Tensor } from "ggml-ts";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";

const KEYS = 80;

const noise = (shape: number[], speed: number): Tensor =>
  arange(shape.reduce((a, b) => a * b))
    .mul(speed)
    .sin()
    .reshape(shape);

const CASES: [dtype: DType, size: number, queries: number][] = [
  ["q8_0", 64, 1],
  ["q4_0", 96, 7],
  ["q5_1", 288, 1],
  ["iq4_nl", 64, 7],
  ["q4_k", 256, 1],
];

await describeEachDevice((device) => {
  test.each(CASES)("attention reads a %s cache of size %i for %i queries", async (dtype, size, queries) => {
    const cache = device.variable(await device.evaluate(noise([2, KEYS, 2, size], 0.37).to(dtype)));
    const attend = (stored: Tensor): Tensor => {
      const [k, v] = [0, 1].map((part) => stored.select(0, part).transpose(0, 1));
      return attention(noise([4, queries, size], 1.3), k, v, { causal: true, length: 69 });
    };
    const [direct, decoded] = await device.evaluate([attend(cache), attend(cache.to("f32"))]);
    const errors = Array.from(direct.data, (value, i) => Math.abs(Number(value) - Number(decoded.data[i])));
    expect(Math.max(...errors)).toBeLessThan(1e-6);
  });
});
