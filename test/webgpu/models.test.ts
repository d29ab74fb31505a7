import { grad, openDevice } from "ggml-ts";
import { finetune, loadModel } from "ggml-ts/models";
import { adamW } from "ggml-ts/train";
import { afterAll, expect, test, vi } from "vitest";
import { CpuBackend } from "../../src/backends/cpu/backend.js";
import { referenceBackend } from "../../src/backends/reference.js";
import { classifier, RECIPES } from "../../src/cli/image-classifier.js";
import { expectTransformersLogits, family, familyFolder } from "../models/families.js";
import { LAYERS, loadToy, randomWalk, toyNetwork } from "../models/state-support.js";
import {
  backendsUsed,
  collect,
  expectedIn,
  failure,
  fixture,
  largestDifference,
  logitsFor,
} from "../models/support.js";

const [device, cpu] = [await openDevice({ backend: "webgpu" }), await openDevice()];
afterAll(() => Promise.all([device.dispose(), cpu.dispose()]));

test.each([
  ["llama-3", undefined],
  ["qwen3", 1],
  ["gpt2", undefined],
])("%s gives transformers' logits and tokens, with gpuLayers %s", async (name, gpuLayers) => {
  const [model, expected] = [
    await loadModel(device, fixture(name), { type: "f32", gpuLayers }),
    await expectedIn(fixture(name)),
  ];
  expect(largestDifference(await logitsFor(model, expected), expected.logits)).toBeLessThan(1e-4);
  expect((await collect(model.generate(expected.prompt, { temperature: 0, maxTokens: 16 }))).tokens).toEqual(
    expected.greedy,
  );
  expect(await backendsUsed(model, [1, 32])).toEqual(gpuLayers ? [cpu.info.backend, "webgpu"] : ["webgpu"]);
});

test.each(["llama-tied", "qwen2", "qwen3", "gpt2"])("no op of %s in q4_0 leaves the GPU", async (name) => {
  expect(await backendsUsed(await loadModel(device, fixture(name), { type: "q4_0" }), [1, 8, 128])).toEqual(["webgpu"]);
});

test.each(["gemma4-per-layer", "granite4", "lfm2", "ministral3", "phi4-mini", "qwen35-moe"])(
  "%s gives transformers' logits",
  async (name) => {
    await using model = await loadModel(device, familyFolder(name), { type: "f32" });
    await expectTransformersLogits(model, family(name));
  },
);

test("every kind of state is right with some layers on the CPU, and a cache that both sides share", async () => {
  const { delta, narrow, convolution, mamba } = LAYERS;
  const network = toyNetwork([convolution, narrow, delta, { sharesWith: 1 }, mamba]);
  await using model = await loadToy(device, network, { gpuLayers: 3 });
  await randomWalk(model, cpu, { seed: 2, steps: 8, longest: 90 });
  expect((await backendsUsed(model, [1])).sort()).toEqual([cpu.info.backend, "webgpu"].sort());
});

test("experts run on the CPU, and the rest of their model on the GPU", async () => {
  await using model = await loadModel(device, familyFolder("gpt-oss-mxfp4"), { type: "f32" });
  await expectTransformersLogits(model, family("gpt-oss-mxfp4"), { length: 45, isBrief: true });
  expect((await backendsUsed(model, [1])).sort()).toEqual([cpu.info.backend, "webgpu"].sort());
});

test("a CPU device refuses gpuLayers", () =>
  expect(loadModel(cpu, fixture("gpt2"), { gpuLayers: 1 })).rejects.toEqual(failure("ARGUMENT", /needs the webgpu/)));

/** Runs work, and fails if it plans any step for a CPU backend. */
async function whollyOnGpu<T>(work: () => Promise<T>): Promise<T> {
  const spies = [vi.spyOn(CpuBackend.prototype, "compile"), vi.spyOn(referenceBackend, "compile")];
  try {
    const result = await work();
    for (const spy of spies) expect(spy).not.toHaveBeenCalled();
    return result;
  } finally {
    vi.restoreAllMocks();
  }
}

test.each(["mlp", "cnn"] as const)("the %s trains wholly on the GPU, with the CPU's losses", async (name) => {
  const batch = {
    images: { data: Int32Array.from({ length: 8 * 144 }, (_, i) => (i * i) % 256), shape: [8, 12, 12] },
    labels: Int32Array.of(0, 1, 2, 0, 1, 2, 0, 1),
  };
  const losses = async (on: typeof device) => {
    const model = classifier(on, RECIPES[name], { height: 12, width: 12, classes: 3 }, 1);
    const optimizer = adamW(model.parameters);
    const step = on.compile((batch) => {
      const loss = model.loss(batch, { training: true }).loss.mean();
      optimizer.step(grad(loss, model.parameters));
      return loss;
    });
    return [await step.run(batch), await step.run(batch), await step.run(batch)].map((loss) => loss.item());
  };
  expect(largestDifference(await whollyOnGpu(() => losses(device)), await losses(cpu))).toBeLessThan(1e-4);
});

test("LoRA trains wholly on the GPU, with the CPU's losses", async () => {
  const losses = async (on: typeof device) => {
    const model = await loadModel(on, fixture("llama-tied"));
    const options = { steps: 3, contextLength: 16, learningRate: 0.01, targets: ["attn_q", "ffn_down"] };
    return (await finetune(model, { text: "the cat sat on the mat ".repeat(20) }, options)).validations.map(
      ({ loss }) => loss,
    );
  };
  expect(largestDifference(await whollyOnGpu(() => losses(device)), await losses(cpu))).toBeLessThan(1e-4);
});
