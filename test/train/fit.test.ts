import { existsSync, readFileSync } from "node:fs";
import { openDevice, type Tensor, zeros } from "ggml-ts";
import {
  accuracy,
  adamW,
  cosineDecay,
  type EpochReport,
  evaluate,
  fit,
  layers,
  loadCheckpoint,
  meanSquaredError,
  type StepReport,
  sgd,
} from "ggml-ts/train";
import { afterAll, expect, onTestFinished, test, vi } from "vitest";
import { describeEachDevice } from "../support/each-device.js";
import { failure, numbers, scalar, scratchFile, squareModel } from "./fit-support.js";

const device = await openDevice({ threads: 1 });
afterAll(() => device.dispose());

const timeless = (history: EpochReport[]) => history.map((epoch) => ({ ...epoch, seconds: 0 }));

await describeEachDevice((device) => {
  test.each([1, 2])("a loss that is not finite stops fit and spoils nothing, %i at once", async (microBatchSize) => {
    const { parameters, loss } = squareModel(device);
    const total = device.variable(0);
    const counting = ({ x }: { x: Tensor }) => {
      total.assign(total.add(x.sum()));
      return loss({ x });
    };
    const model = { parameters, state: total, loss: counting };
    const optimizer = sgd(parameters, { learningRate: 0.1 });
    const checkpoint = { path: scratchFile(), everySteps: 1 };
    const options = { optimizer, batchSize: 2, microBatchSize, shuffle: false, checkpoint };
    const data = numbers(1, 2, Number.NaN, 0, 1, 2);
    await expect(fit(model, data, options)).rejects.toEqual(failure("NOT_FINITE", "step 2 (epoch 1): the loss is NaN"));
    expect([await scalar(parameters.w), await scalar(total)]).toEqual([0.5, 3]);
    expect(await loadCheckpoint(checkpoint.path, model)).toMatchObject({ step: 1, epoch: 0, batch: 1 });

    const [epoch] = await fit(model, data, { ...options, nonFinite: "skip" });
    expect([await scalar(parameters.w), await scalar(total)]).toEqual([0.25, 6]);
    expect(epoch).toMatchObject({
      skippedSteps: 1,
      training: { loss: { mean: expect.closeTo((2.5 + 0.625) / 2, 9) } },
    });
  });
});

test.each([
  ["the gradient's norm is", (w: Tensor, x: Tensor) => w.mul(x).sqrt()],
  ["the loss is -Infinity", (w: Tensor, x: Tensor) => w.add(x.log())],
])("either fault alone stops fit, even in an early part: %s", async (text, lossOf) => {
  const { parameters } = squareModel(device);
  const model = { parameters, loss: ({ x }: { x: Tensor }) => lossOf(parameters.w, x) };
  const run = fit(model, numbers(0, 1), {
    optimizer: sgd(parameters),
    batchSize: 2,
    microBatchSize: 1,
    shuffle: false,
  });
  await expect(run).rejects.toEqual(failure("NOT_FINITE", text));
  expect(await scalar(parameters.w)).toBe(1);
});

test.each([
  ["is skipped", Number.NaN, 4],
  ["fails", -1, 0],
])("a step that %s in its last part undoes the statistics of the others", async (_, bad, expected) => {
  const { parameters, loss } = squareModel(device);
  const total = device.variable(0);
  const counting = ({ x }: { x: Tensor }) => {
    total.assign(total.add(x.sum()));
    return loss({ x });
  };
  const values = [1, 2, bad, 4];
  const batch = ([index]: Uint32Array) =>
    values[index] < 0 ? Promise.reject(new Error("unreadable")) : { x: Float32Array.of(values[index]) };
  const options = { batchSize: 3, microBatchSize: 1, shuffle: false, nonFinite: "skip" } as const;
  await fit(
    { parameters, state: total, loss: counting },
    { size: 4, batch },
    { optimizer: sgd(parameters), ...options },
  ).catch((error) => expect(error.message).toBe("unreadable"));
  expect(await scalar(total)).toBe(expected);
});

test("a validation loss that is not finite stops fit before the epoch is saved", async () => {
  const model = squareModel(device);
  const checkpoint = { path: scratchFile() };
  const options = { optimizer: sgd(model.parameters), validation: numbers(1, Number.POSITIVE_INFINITY, 1), checkpoint };
  await expect(fit(model, numbers(1), options)).rejects.toEqual(
    failure("NOT_FINITE", "the validation loss is Infinity"),
  );
  expect((await loadCheckpoint(checkpoint.path, model)).step).toBe(0);
  const history = await fit(model, numbers(1), { ...options, nonFinite: "skip" });
  expect(history[0].validation?.loss.mean).toBe(Number.POSITIVE_INFINITY);
  expect(await fit(model, numbers(1), options)).toEqual(history);
});

test("a loss that uses none of the parameters is refused", async () => {
  const { parameters } = squareModel(device);
  const run = fit({ parameters, loss: squareModel(device).loss }, numbers(1, 2), { optimizer: sgd(parameters) });
  await expect(run).rejects.toEqual(failure("USAGE", "uses none of the optimiser's parameters"));
});

test.each(["stop", "abort"])("a run that ends by %s resumes to the same weights and history", async (how) => {
  const data = numbers(1, 2, 3, 0.5, 1.5);
  const train = async (more: object) => {
    const model = squareModel(device);
    const settings = { epochs: 3, batchSize: 2, microBatchSize: 1, schedule: cosineDecay(0.1), validation: numbers(2) };
    const history = await fit(model, data, { optimizer: adamW(model.parameters), ...settings, ...more });
    return { history: timeless(history), w: await scalar(model.parameters.w) };
  };
  const controller = new AbortController();
  const checkpoint = { path: scratchFile(), user: () => ({ best: 0.5 }), onResume: vi.fn() };
  const onStep = ({ step }: StepReport) => step === 5 && (how === "stop" ? "stop" : controller.abort());
  const first = train({ checkpoint, onStep, signal: controller.signal });
  if (how === "stop") expect((await first).history).toHaveLength(1);
  else await expect(first).rejects.toEqual(failure("ABORTED", "aborted"));

  const before = readFileSync(checkpoint.path);
  await expect(train({ checkpoint, seed: 1 })).rejects.toEqual(failure("ARGUMENT", "seed was 0, and is now 1"));
  expect(readFileSync(checkpoint.path)).toEqual(before);
  expect(await train({ checkpoint })).toEqual(await train({}));
  expect(checkpoint.onResume.mock.calls).toEqual([[{ step: 5, epoch: 1, batch: 2, user: { best: 0.5 } }]]);
});

test.each([1, 2, 3])(
  "an abort at micro-batch %i of a step ends it there, and undoes its changes of state",
  async (part) => {
    const train = async (more: object, onBatch = (): void => {}) => {
      const nn = layers(device, { seed: 1 });
      const { parameters, state, forward } = nn.sequential([nn.linear(1, 8), nn.dropout()]);
      const running = device.variable(0);
      const loss = ({ x }: { x: Tensor }, mode: { training: boolean }) => {
        running.assign(running.mul(0.9).add(x.mean()));
        return forward(x.unsqueeze(1), mode).square().mean();
      };
      const batch = (indices: Uint32Array) => {
        onBatch();
        return { x: Float32Array.from(indices) };
      };
      const options = { optimizer: adamW(parameters), batchSize: 4, microBatchSize: 1, ...more };
      const { variableBytes } = device.stats;
      const history = await fit({ parameters, state: [state, running], loss }, { size: 8, batch }, options).finally(
        () => expect(device.stats.variableBytes).toBe(variableBytes),
      );
      return [timeless(history), await scalar(running), (await parameters[0].weight.read()).data];
    };
    const controller = new AbortController();
    const checkpoint = { path: scratchFile(), onResume: vi.fn() };
    let parts = 0;
    const aborted = train({ checkpoint, signal: controller.signal }, () => ++parts === 5 + part && controller.abort());
    await expect(aborted).rejects.toEqual(failure("ABORTED", "aborted"));
    expect(parts).toBe(5 + part);
    expect(await train({ checkpoint })).toEqual(await train({}));
    expect(checkpoint.onResume.mock.calls).toMatchObject([[{ step: 1 }]]);
  },
);

test("a huge data set is not listed beforehand, its shuffle can be aborted, and a larger one is refused", async () => {
  const model = squareModel(device);
  const optimizer = sgd(model.parameters);
  const batch = vi.fn((indices: Uint32Array) => ({ x: Float32Array.from(indices) }));
  await fit(model, { size: 2 ** 32, batch }, { optimizer, batchSize: 2, shuffle: false, onStep: () => "stop" });
  expect(batch.mock.calls).toEqual([[Uint32Array.of(0, 1)]]);
  for (const run of [
    (signal: AbortSignal) =>
      fit(model, { size: 5e7, batch }, { optimizer, signal }).finally(() => expect(batch).toHaveBeenCalledOnce()),
    (signal: AbortSignal) => evaluate(model, { size: 2 ** 32, batch }, { signal }),
  ]) {
    await expect(run(AbortSignal.timeout(0))).rejects.toEqual(failure("ABORTED", "aborted"));
  }
  const endless = { size: Number.MAX_SAFE_INTEGER, batch };
  await expect(fit(model, endless, { optimizer })).rejects.toEqual(failure("ARGUMENT", "32 bits"));
  await expect(evaluate(model, endless)).rejects.toEqual(failure("ARGUMENT", "32 bits"));
});

test("fit takes a data set of one's own, passes the mode, stops early, and frees what it made", async () => {
  const { parameters } = squareModel(device);
  const data = { size: 3, batch: async (indices: Uint32Array) => ({ x: Float32Array.from(indices) }) };
  const loss = ({ x }: { x: Tensor }, { training }: { training: boolean }) => ({
    loss: x.mul(parameters.w),
    mode: x.mul(0).add(Number(training)),
  });
  const optimizer = sgd(parameters);
  const { variableBytes } = device.stats;
  const onEpoch = async ({ epoch }: EpochReport) => epoch === 2 && "stop";
  const history = await fit({ parameters, loss }, data, {
    optimizer,
    epochs: 9,
    microBatchSize: 2,
    validation: data,
    onEpoch,
  });
  expect(history.map(({ epoch, training, validation }) => [epoch, training.mode.mean, validation?.mode.mean])).toEqual([
    [1, 1, 0],
    [2, 1, 0],
  ]);
  expect(device.stats.variableBytes).toBe(variableBytes);
});

test("a loss of one number gets its standard error from the batches", async () => {
  // The batches' losses are 1 and 9, whose mean has a standard error of 4.
  const model = squareModel(device);
  expect((await evaluate(model, numbers(1, 1, 3, 3), { batchSize: 2 })).loss).toEqual({ mean: 5, standardError: 4 });
  expect((await evaluate(model, numbers(1, 3))).loss).toEqual({ mean: 5, standardError: Number.NaN });
});

test.each([
  [true, true, true],
  [true, false, false],
  [false, true, false],
])("terminal %s and progress %s: the bar is drawn %s", async (isTTY, progress, isDrawn) => {
  const was = process.stderr.isTTY;
  process.stderr.isTTY = isTTY;
  const write = vi.spyOn(process.stderr, "write").mockReturnValue(true);
  onTestFinished(() => {
    process.stderr.isTTY = was;
    write.mockRestore();
  });
  const model = squareModel(device);
  await fit(model, numbers(2), { optimizer: sgd(model.parameters), progress });
  const drawn = [`\r\x1b[K[${"#".repeat(24)}] 100% epoch 1/1  loss 4.000`, "\r\x1b[K"];
  expect(write.mock.calls.map(([text]) => text)).toEqual(isDrawn ? drawn : []);
});

test("mistakes are named before any step", async () => {
  const model = squareModel(device);
  const { w } = model.parameters;
  const path = `${scratchFile("absent")}/run.gguf`;
  const mistakes: [string, string, object, object?][] = [
    ["ARGUMENT", 'no option "epoch"', { epoch: 3 }],
    ["ARGUMENT", "adamW() or sgd()", { optimizer: undefined }],
    ["ARGUMENT", "not among the model's", { optimizer: sgd(device.variable(1)) }],
    ["ARGUMENT", "schedule must be a function", { schedule: 0.1 }],
    ["ARGUMENT", "the schedule's rate", { schedule: () => Number.NaN }],
    ["ARGUMENT", "one of stop, skip", { nonFinite: "ignore" }],
    ["NOT_FOUND", "cannot write", { checkpoint: { path } }],
    ["ARGUMENT", "must return a Tensor", {}, { loss: () => ({ cost: w }) }],
    ["SHAPE", "first axis of 2", {}, { loss: () => w.expand([3]) }],
  ];
  for (const [code, text, options, changes] of mistakes) {
    const run = fit({ ...model, ...changes }, numbers(1, 2), { optimizer: sgd(w), ...options });
    await expect(run).rejects.toEqual(failure(code, text));
  }
  expect([await scalar(w), existsSync(path)]).toEqual([1, false]);
  expect(() => sgd(w, { nesterov: true })).toThrow(failure("ARGUMENT", "needs a momentum"));
  expect(() => sgd(w, { groups: [{ parameters: w }, { parameters: w }] })).toThrow(
    failure("ARGUMENT", "earlier group"),
  );
  expect(() => sgd(w, { groups: [{ parameters: device.variable(1) }] })).toThrow(failure("ARGUMENT", "not one of"));
  expect(() => meanSquaredError(zeros([2, 1]), zeros([2]))).toThrow(failure("SHAPE", "reshape one"));
  expect(() => accuracy(zeros([2, 3]), zeros([2]))).toThrow(failure("SHAPE", "[2, 3]"));
});
