import { conv1d, type HostValues } from "ggml-ts";
import { openGguf } from "ggml-ts/gguf";
import { expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";
import { sharedPath } from "../support/tools.js";

const PATH = sharedPath("gguf/conv1d.gguf");
const [CHANNELS, KERNEL, STRIDE, SAMPLES, FRAMES] = [512, 10, 5, 297_328, 59_464];
const samples = new Float32Array(SAMPLES).map((_, i) => Math.sin(i * 0.37) * Math.cos(i * 0.0011));

await describeEachDevice((device) => {
  async function layer() {
    const file = await openGguf(PATH);
    const weights = await device.load(file).finally(() => file.close());
    const program = device.compile(({ audio }) => conv1d(audio, weights.get("weight"), { stride: STRIDE }));
    return { read: (name: string) => weights.get(name).read(), run: (audio: HostValues) => program.run({ audio }) };
  }

  test("gives PyTorch's result within 1e-5", async () => {
    const { read, run } = await layer();
    const [actual, expected] = [await run(await read("input")), await read("expected")];
    expect(actual.shape).toEqual(expected.shape);
    const errors = Array.from(expected.data, (value, i) => Math.abs(actual.data[i] - value));
    expect(errors.reduce((a, b) => Math.max(a, b))).toBeLessThan(1e-5);
  });

  test("agrees with direct sums at full size", async () => {
    const { read, run } = await layer();
    const weight = (await read("weight")).data;
    const { shape, data } = await run({ data: samples, shape: [1, 1, SAMPLES] });
    expect(shape).toEqual([1, CHANNELS, FRAMES]);
    const errorAt = (channel: number, frame: number): number => {
      let sum = 0;
      for (let k = 0; k < KERNEL; k++) sum += weight[channel * KERNEL + k] * samples[frame * STRIDE + k];
      return Math.abs(data[channel * FRAMES + frame] - sum);
    };
    // Every frame in some channel, and both ends of every channel.
    let worst = 0;
    for (let frame = 0; frame < FRAMES; frame++) worst = Math.max(worst, errorAt((frame * 37) % CHANNELS, frame));
    for (let i = 0; i < CHANNELS; i++) worst = Math.max(worst, errorAt(i, 0), errorAt(i, FRAMES - 1));
    expect(worst).toBeLessThan(1e-5);
  });

  test("refuses reversed axes while building, and says so", async () => {
    const { run } = await layer();
    const plans = device.stats.plans;
    await expect(run({ data: samples, shape: [SAMPLES, 1, 1] })).rejects.toMatchObject({
      code: "SHAPE",
      message: expect.stringMatching(/^conv1d: .*\[297328, 1, 1\].*\[512, 1, 10\].*reversed.*\[1, 1, 297328\]/),
    });
    expect(device.stats.plans).toBe(plans);
  });
});
