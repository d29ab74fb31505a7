import { readFileSync } from "node:fs";
import { type Device, openDevice, type Tensor } from "ggml-ts";
import { openGguf, writeGguf } from "ggml-ts/gguf";
import { type Dataset, dataset, fit, loadCheckpoint, sgd, splitDataset } from "ggml-ts/train";
import { afterAll, expect, test } from "vitest";
import { failure, numbers, scalar, scratchFile, squareModel } from "./fit-support.js";

const [device, reference] = [await openDevice(), await openDevice({ backend: "reference" })];
afterAll(() => Promise.all([device.dispose(), reference.dispose()]));

type Data = Dataset<{ x: Tensor }>;

async function train(path: string, data: Data, epochs = 1, model = squareModel(device)): Promise<number> {
  const optimizer = sgd(model.parameters, { learningRate: 0.01 });
  return (await fit(model, data, { optimizer, epochs, batchSize: 500, checkpoint: { path } })).length;
}

const many = (changed?: number): Data =>
  dataset({ x: Float32Array.from({ length: 5000 }, (_, i) => (i === changed ? 2 : i / 5000)) });
const custom = (value: (index: number) => number): Data => ({
  size: 6,
  batch: (indices) => ({ x: Float32Array.from(indices, value) }),
});

test.each<[string, () => Data, () => Data]>([
  ["another size", () => numbers(1, 2, 3), () => numbers(1, 2)],
  ["other values", () => numbers(1, 2, 3), () => numbers(1, 2, 4)],
  ["one other item in thousands", many, () => many(4321)],
  ["another split", () => splitDataset(many(), 0.5).training, () => splitDataset(many(), 0.5, { seed: 1 }).training],
  ["another source", () => custom((i) => i), () => custom((i) => -i)],
])("data with %s is refused, and the same data resumes", async (_, same, other) => {
  const path = scratchFile();
  await train(path, same());
  const bytes = readFileSync(path);
  for (const epochs of [1, 2]) {
    const model = squareModel(device);
    await expect(train(path, other(), epochs, model)).rejects.toEqual(failure("ARGUMENT", "made with other data"));
    expect(await scalar(model.parameters.w)).toBe(1);
  }
  expect(readFileSync(path).equals(bytes)).toBe(true);
  expect(await train(path, same(), 2, squareModel(reference))).toBe(2);
  await expect(train(path, other(), 2)).rejects.toEqual(failure("ARGUMENT", "made with other data"));
  expect(await loadCheckpoint(path, squareModel(device))).toMatchObject({ epoch: 2 });
});

test("a run that failed at its first step takes the mended data", async () => {
  const path = scratchFile();
  await expect(train(path, numbers(1, Number.NaN, 3))).rejects.toMatchObject({ code: "NOT_FINITE" });
  expect(await train(path, numbers(1, 3))).toBe(1);
  await expect(train(path, numbers(1, 4), 2)).rejects.toEqual(failure("ARGUMENT", "made with other data"));
});

test("the same items resume from another kind of data set", async () => {
  const path = scratchFile();
  await train(path, numbers(0, 1, 2, 3, 4, 5));
  expect(
    await train(
      path,
      custom((i) => i),
      2,
    ),
  ).toBe(2);
});

test("data that is augmented, at random or by epoch, resumes", async () => {
  let [draws, epoch] = [0, 0];
  const [random, byEpoch] = [scratchFile(), scratchFile()];
  await train(
    random,
    custom(() => Math.sin(draws++)),
  );
  expect(draws).toBe(6);
  expect(
    await train(
      random,
      custom(() => Math.sin(draws++)),
      2,
    ),
  ).toBe(2);

  const data = custom((i) => i + epoch);
  await train(byEpoch, data);
  epoch++;
  expect(await train(byEpoch, data, 2)).toBe(2);
});

test("a small data set that is augmented by epoch resumes in a new process, as if never stopped", async () => {
  const run = async (path: string, epochs: number): Promise<number> => {
    let epoch = 0;
    const model = squareModel(device);
    const follow = (at: { epoch: number }): void => {
      epoch = at.epoch;
    };
    await fit(
      model,
      custom((i) => i + epoch),
      {
        optimizer: sgd(model.parameters, { learningRate: 0.001 }),
        epochs,
        onEpoch: follow,
        checkpoint: { path, onResume: follow },
      },
    );
    return scalar(model.parameters.w);
  };
  const path = scratchFile();
  await run(path, 3);
  expect(await run(path, 5)).toBe(await run(scratchFile(), 5));
});

test("other frozen weights are refused, and those that differ by rounding are not", async () => {
  const over = (on: Device, values: number[]) => {
    const { parameters, loss } = squareModel(on);
    const backbone = on.variable(Float32Array.from(values), { frozen: true });
    return { parameters, loss: ({ x }: { x: Tensor }) => loss({ x: x.mul(backbone) }) };
  };
  const [path, data] = [scratchFile(), numbers(1, 2, 3)];
  await train(path, data, 1, over(device, [0.1, 0.2, 0.3]));
  for (const model of [over(device, [0.1, 0.2, 0.301]), over(device, [0.2, 0.1, 0.3]), squareModel(device)]) {
    await expect(train(path, data, 1, model)).rejects.toEqual(failure("ARGUMENT", "made with another model"));
  }
  expect(await train(path, data, 2, over(reference, [0.1, 0.2, 0.30000004]))).toBe(2);
});

test("a damaged fingerprint is named", async () => {
  const [path, damaged] = [scratchFile(), scratchFile()];
  await train(path, numbers(1));
  await using file = await openGguf(path);
  await writeGguf(damaged, { metadata: file.metadata.with({ "train.fingerprint": '{"batches":[1]}' }), tensors: file });
  await expect(train(damaged, numbers(1))).rejects.toEqual(failure("FORMAT", "damaged: train.fingerprint"));
});
