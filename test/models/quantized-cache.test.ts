import { type Device, openDevice, type Tensor } from "ggml-ts";
import { loadModel } from "ggml-ts/models";
import { describe, expect, onTestFinished, test } from "vitest";
import { engines } from "../support/kernels.js";
import { edited, expectedIn, explainChunk, failure, fixture, largestDifference } from "./support.js";

async function deviceFor(backend: "native" | "wasm" | "reference"): Promise<Device> {
  const device = await openDevice({ backend, threads: 2 });
  onTestFinished(() => device.dispose());
  return device;
}

/** The bytes of a table of 3 heads by 9 rows, once values of `[rows, heads, width]` have been written to it. */
async function written(device: Device, rows: number[], data: Float32Array): Promise<Uint8Array> {
  const width = data.length / (3 * rows.length);
  const table = device.variable({ shape: [3, 9, width], dtype: "q8_0" });
  const write = device.compile(({ indices, values }: Record<string, Tensor>) =>
    table.setRows(indices, values.transpose(0, 1)),
  );
  await write.run({ indices: Int32Array.from(rows), values: { data, shape: [rows.length, 3, width] } });
  const bytes = new Uint8Array((3 * 9 * width * 34) / 32);
  await table.readBytes(bytes);
  return bytes;
}

describe.each(engines.map(({ name }) => name))("on %s", (backend) => {
  test.each([32, 64, 288, 4096])("setRows encodes rows of %i as the reference backend does", async (width) => {
    const rows = [8, 0, 3, 8, 5];
    const data = Float32Array.from(
      { length: rows.length * 3 * width },
      (_, i) => Math.sin(i) * (Math.floor(i / 32) % 5),
    );
    const expected = await written(await deviceFor("reference"), rows, data);
    expect(Buffer.compare(await written(await deviceFor(backend), rows, data), expected)).toBe(0);
  });

  test.each([
    [9, 1, "INDEX", /index 9 is out of range/],
    [-1, 1, "INDEX", /index -1 is out of range/],
    [2, Number.NaN, "ARGUMENT", /cannot quantise to q8_0: a value for row 2/],
    [2, 1e10, "ARGUMENT", /cannot quantise to q8_0/],
  ])("setRows refuses row %i with the value %f", async (row, value, code, message) => {
    const data = new Float32Array(3 * 64).fill(value, -1);
    await expect(written(await deviceFor(backend), [row], data)).rejects.toEqual(failure(code, message));
  });

  test("a q8_0 cache is smaller, stays near f32, and needs no reference op", async () => {
    const device = await deviceFor(backend);
    const model = await loadModel(device, edited("gpt2", { "config.json": { n_head: 1 } }), { type: "f32" });
    const { tokens } = await expectedIn(fixture("gpt2"));
    const before = device.stats.variableBytes;
    const session = model.createSession({ cacheType: "q8_0" });
    const quantized = device.stats.variableBytes - before;
    const exact = await model.createSession().feed(tokens, { logits: "all" });
    expect(quantized / (device.stats.variableBytes - before - quantized)).toBeCloseTo(34 / 128);

    const difference = largestDifference(await session.feed(tokens, { logits: "all" }), exact);
    expect(difference).toBeGreaterThan(0);
    // q8_0 rounds to 1/254 of a block's peak, in each of the keys and values of every layer.
    expect(difference).toBeLessThan(0.03 * exact.reduce((most, logit) => Math.max(most, Math.abs(logit)), 0));
    const { plans } = device.stats;
    await session.feed([1], { logits: "all" });
    expect(device.stats.plans).toBe(plans);
    for (const size of [1, 32]) {
      const { steps } = await explainChunk(model, session, size);
      expect(new Set(steps.map((step) => step.backend))).toEqual(new Set([backend]));
    }
  });
});

test("a head size that is no multiple of 32 is refused", async () => {
  const model = await loadModel(await deviceFor("wasm"), fixture("llama-tied"));
  const refusal = failure("UNSUPPORTED", /multiple of 32, and this model's is \d+; use f16/);
  expect(() => model.createSession({ cacheType: "q8_0" })).toThrow(refusal);
});
