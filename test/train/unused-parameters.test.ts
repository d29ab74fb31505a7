import { readFileSync } from "node:fs";
import { type Device, grad, openDevice, stopGradient, type Tensor } from "ggml-ts";
import { openGguf, writeGguf } from "ggml-ts/gguf";
import { adamW, clipGradients, fit, gradientAccumulator, loadCheckpoint, saveCheckpoint, sgd } from "ggml-ts/train";
import { afterAll, expect, test } from "vitest";
import { describeEachDevice } from "../support/each-device.js";
import { failure, scalar, scratchFile } from "./fit-support.js";

const OPTIMIZERS = {
  adamW: (parameters: unknown) => adamW(parameters, { learningRate: 0.1, weightDecay: 0.5 }),
  sgd: (parameters: unknown) => sgd(parameters, { learningRate: 0.05, momentum: 0.9, weightDecay: 0.5 }),
};
type Kind = keyof typeof OPTIMIZERS;
const KINDS = Object.keys(OPTIMIZERS) as Kind[];

/** From test/oracles/unused_parameters.py. A step has a letter for each micro-batch: the head that its loss uses. */
const pytorch: { steps: string[]; start: Record<string, number[]>; runs: Record<Kind, number[][]> } = JSON.parse(
  readFileSync(new URL("../fixtures/unused-parameters.json", import.meta.url), "utf8"),
);

function twoHeads(device: Device, kind: Kind) {
  const parameters = Object.fromEntries(
    Object.entries(pytorch.start).map(([name, values]) => [name, device.variable(Float32Array.from(values))]),
  );
  return {
    parameters,
    optimizer: OPTIMIZERS[kind](parameters),
    lossOf: (head: string) => parameters.trunk.mul(parameters[head]).sub(1).square().sum(),
    async expectStep(step: number): Promise<void> {
      const values = await Promise.all(Object.values(parameters).map(async (each) => [...(await each.read()).data]));
      expect(values.flat(), `step ${step}`).toEqual(pytorch.runs[kind][step].map((x) => expect.closeTo(x, 5)));
    },
  };
}

await describeEachDevice((device) => {
  test.each(KINDS)("%s skips what the loss of each program does not use", async (kind) => {
    const { parameters, optimizer, lossOf, expectStep } = twoHeads(device, kind);
    for (const [i, heads] of pytorch.steps.entries()) {
      const loss = [...heads].map(lossOf).reduce((sum, each) => sum.add(each));
      await device.compile(() => optimizer.step(clipGradients(grad(loss.div(heads.length), parameters), 4))).run();
      await expectStep(i);
    }
  });

  test.each(KINDS)("%s skips what none of the accumulated losses used", async (kind) => {
    const { parameters, optimizer, lossOf, expectStep } = twoHeads(device, kind);
    const sums = gradientAccumulator(parameters);
    const [a, b] = ["a", "b"].map((head) => device.compile(({ by }) => sums.add(grad(lossOf(head), parameters), by)));
    const step = device.compile(() => optimizer.step(clipGradients(sums.take(), 4)));
    for (const [i, heads] of pytorch.steps.entries()) {
      for (const head of heads) await (head === "a" ? a : b).run({ by: 1 / heads.length });
      await step.run();
      await expectStep(i);
    }
  });

  test.each(KINDS)("fit with %s does so over micro-batches, resuming after every step", async (kind) => {
    const heads = pytorch.steps.flatMap((step) => [...step.padEnd(2, step)]);
    const data = { size: heads.length, batch: ([i]: Uint32Array) => ({ [heads[i]]: 0 }) };
    const options = { batchSize: 2, microBatchSize: 1, shuffle: false, maxGradientNorm: 4, onStep: () => "stop" };
    const checkpoint = { path: scratchFile() };
    for (const i of pytorch.steps.keys()) {
      const { parameters, optimizer, lossOf, expectStep } = twoHeads(device, kind);
      const loss = (batch: Record<string, Tensor>) => lossOf(Object.keys(batch)[0]);
      await fit({ parameters, loss }, data, { ...options, optimizer, checkpoint });
      await expectStep(i);
    }
  });
});

const device = await openDevice();
afterAll(() => device.dispose());

test("a gradient that is merely zero decays its parameter, and one behind stopGradient does not", async () => {
  const parameters = [device.variable(2), device.variable(2)];
  const optimizer = sgd(parameters, { learningRate: 0.5, weightDecay: 0.5 });
  const gradients = grad(parameters[0].mul(0).add(stopGradient(parameters[1])), parameters);
  expect((await device.evaluate(gradients)).map((each) => each.item())).toEqual([0, 0]);
  await device.compile(() => optimizer.step(gradients)).run();
  expect(await Promise.all(parameters.map(scalar))).toEqual([1.5, 2]);
});

test.each(["a refused step", "zeroing the state", "loading an earlier checkpoint"])(
  "%s leaves no count of skipped steps",
  async (way) => {
    const { parameters, optimizer, lossOf, expectStep } = twoHeads(device, "adamW");
    const path = scratchFile();
    await saveCheckpoint(path, { parameters, optimizer });
    const step = (head: string, go: boolean) =>
      device
        .compile(({ go }) => optimizer.step(clipGradients(grad(lossOf(head), parameters), 4), { when: go.gt(0) }))
        .run({ go: Number(go) });
    await step("b", way !== "a refused step");
    if (way === "loading an earlier checkpoint") await loadCheckpoint(path, { parameters, optimizer });
    if (way === "zeroing the state") {
      await loadCheckpoint(path, { parameters });
      await device.compile(() => [...optimizer.state].map(([, variable]) => variable.assign(0))).run();
    }
    for (const i of [0, 1, 2]) {
      await step(pytorch.steps[i], true);
      await expectStep(i);
    }
  },
);

test.each(["[1]", '{"a":-1}', '{"a":"1"}'])("a checkpoint whose skipped steps are %s is damaged", async (json) => {
  const [path, damaged, model] = [scratchFile(), scratchFile(), twoHeads(device, "adamW")];
  await saveCheckpoint(path, model);
  await using file = await openGguf(path);
  const metadata = { ...Object.fromEntries(file.metadata), "train.optimizer.skipped": json };
  await writeGguf(damaged, { metadata, tensors: file });
  await expect(loadCheckpoint(damaged, model)).rejects.toEqual(failure("FORMAT", "train.optimizer.skipped"));
});
