// The running statistics in `fit`. test/train/pytorch-layers.test.ts checks the layer's arithmetic.
import { openDevice, type Tensor, tensor } from "ggml-ts";
import { adamW, dataset, evaluate, fit, layers, loadCheckpoint, stateDict } from "ggml-ts/train";
import { afterAll, expect, test } from "vitest";
import { failure, scratchFile } from "./fit-support.js";

const device = await openDevice();
afterAll(() => device.dispose());

/** Its loss is the mean of the normalised input, which is the bias while training. */
function normModel() {
  const norm = layers(device).batchNorm(1, { momentum: 0.5, eps: 0 });
  const loss = ({ x }: { x: Tensor }, mode: { training: boolean }) => norm.forward(x.unsqueeze(1), mode).mean();
  const values = async () =>
    (await Promise.all([...stateDict(norm)].map(([, each]) => each.read()))).map((x) => x.item());
  return { ...norm, loss, values, statistics: async () => (await values()).slice(2) };
}

const numbers = (...x: number[]) => dataset({ x: Float32Array.from(x) });
// In pairs, the means are 2, 8, 4 and 0, and the unbiased variances 2, 8, 32 and 2.
const VALUES = [1, 3, 6, 10, 0, 8, -1, 1];
const AFTER_ALL = [2.125, 10.1875, 4];

test.each([2, 4])(
  "each pair of a batch of %i updates them once, and neither decay nor validation does",
  async (batchSize) => {
    const model = normModel();
    const optimizer = adamW(model.parameters, { learningRate: 0.1, weightDecay: 1 });
    await fit(model, numbers(...VALUES), {
      optimizer,
      batchSize,
      microBatchSize: 2,
      shuffle: false,
      validation: numbers(5),
    });
    const [weight, bias, ...statistics] = await model.values();
    expect(statistics).toEqual(AFTER_ALL);
    const { loss } = await evaluate(model, numbers(5));
    expect(loss.mean).toBeCloseTo((weight * (5 - AFTER_ALL[0])) / Math.sqrt(AFTER_ALL[1]) + bias, 6);
  },
);

test.each([2, 4])("a skipped step leaves them and their count alone, %i items at once", async (microBatchSize) => {
  const model = normModel();
  const options = { optimizer: adamW(model.parameters), batchSize: 4, microBatchSize, shuffle: false };
  await fit(model, numbers(1, 3, Number.NaN, 0), { ...options, nonFinite: "skip" });
  expect(await model.statistics()).toEqual([0, 1, 0]);
});

test("a skipped step rolls back counts of a random state's shape, and no step rounds unwritten state", async () => {
  const counts = device.variable(Int32Array.of(0, 0));
  // Its scale is not the one that quantising its values would choose.
  const block = Uint8Array.of(0, 0x3c, ...Array.from({ length: 32 }, (_, i) => i));
  const table = device.variable({ bytes: block, dtype: "q8_0", shape: [32] });
  const weight = device.variable(1);
  const loss = ({ x }: { x: Tensor }) => {
    counts.assign(counts.add(1));
    return x.mul(weight).mean();
  };
  const options = { optimizer: adamW(weight), batchSize: 1, nonFinite: "skip" } as const;
  await fit({ parameters: weight, state: { counts, table }, loss }, numbers(1, Number.NaN, 2), options);
  expect([...(await counts.read()).data]).toEqual([2, 2]);
  expect([...(await table.read()).data]).toEqual([...block.subarray(2)]);
});

test("a run that fails leaves them alone", async () => {
  const model = normModel();
  const program = device.compile(({ x, id }) => [model.loss({ x }, { training: true }), tensor([[1]]).getRows(id)]);
  await expect(program.run({ x: Float32Array.of(1, 3), id: Int32Array.of(1) })).rejects.toEqual(failure("INDEX", "1"));
  expect(await model.statistics()).toEqual([0, 1, 0]);
});

test("they survive an abort between micro-batches, resuming and loading", async () => {
  const [checkpoint, data, controller] = [{ path: scratchFile() }, numbers(...VALUES), new AbortController()];
  const train = async (abortAt?: number) => {
    const model = normModel();
    let isTraining = false;
    const batch = (indices: Uint32Array) => {
      if (isTraining && indices[0] === abortAt) controller.abort();
      return data.batch(indices);
    };
    const options = { batchSize: 4, microBatchSize: 2, shuffle: false, checkpoint, onStep: () => (isTraining = true) };
    const signal = abortAt === undefined ? undefined : controller.signal;
    await fit(model, { size: data.size, batch }, { ...options, optimizer: adamW(model.parameters), signal });
    return model;
  };
  await expect(train(6)).rejects.toEqual(failure("ABORTED", "aborted"));
  const [resumed, loaded] = [await train(), normModel()];
  expect(await resumed.statistics()).toEqual(AFTER_ALL);
  await loadCheckpoint(checkpoint.path, loaded);
  expect(await loaded.values()).toEqual(await resumed.values());
});

test("a mean that dwarfs the spread costs no accuracy", async () => {
  const norm = layers(device).batchNorm(1, { trackRunningStats: false, eps: 0 });
  const { data } = await device.evaluate(norm.forward(tensor([0, 1, 1].map((x) => [x + 2 ** 23]))));
  expect([...data]).toEqual([-2, 1, 1].map((x) => expect.closeTo(x / Math.SQRT2, 6)));
});
