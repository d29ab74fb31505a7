// LoRA on every family. The forward pass is checked against transformers elsewhere, so its finite differences serve as the
// oracle for the gradient.
import { join } from "node:path";
import { grad, openDevice } from "ggml-ts";
import { convertToGguf, mergeAdapter, writeGguf } from "ggml-ts/gguf";
import { finetune, loadModel } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { type Batch, batchOf, lossOf } from "../../src/models/lora/training.js";
import { FAMILIES, family, familyFolder, promptOf } from "../models/families.js";
import { largestDifference, temporaryFolder } from "../models/support.js";

const device = await openDevice({ threads: 1 });
afterAll(() => device.dispose());

/** At full strength, so hasty an adapter magnifies rounding until the backends differ by 1e-4. */
const loraScale = 0.25;

async function logitsOf(source: string, tokens: number[], lora?: string): Promise<Float32Array> {
  await using model = await loadModel(device, source, { type: "f32", ...(lora && { lora, loraScale }) });
  return await model.createSession({ cacheType: "f32" }).feed(tokens, { logits: "all" });
}

test.each(FAMILIES)("%s has the loss of its logits, and the gradient of its loss", async (name) => {
  const [folder, tokens] = [familyFolder(name), promptOf(family(name)).slice(0, 30)];
  await using model = await loadModel(device, folder, { type: "f32" });
  const wave = (shape: number[], phase: number) => ({
    data: Float32Array.from(
      { length: shape[0] * shape[1] },
      (_, i) => Math.sin(phase + 7 * i * i) / Math.sqrt(shape[1]),
    ),
    shape,
  });
  const layers = [...model.loaded.linearLayers.shapes].filter(([, shape]) => shape.length === 2);
  const factors = layers.map(([, [outputs, inputs]], i) => ({
    a: device.variable(wave([2, inputs], i)),
    b: device.variable(wave([outputs, 2], -i)),
  }));
  const step = device.compile(({ size, ...batch }: Batch & { size: Batch["weights"] }) => {
    const adapter = new Map(factors.map(({ a, b }, i) => [layers[i][0], { a, b: b.mul(size), scale: 1 }]));
    const loss = lossOf(model, adapter, batch);
    return { loss, slope: grad(loss, size) };
  });
  const batch = batchOf({ tokens, lossMask: tokens.map((_, i) => i > 0) }, 1 / 29, 64);
  const at = (size: number) => step.run({ ...batch, size: Float32Array.of(size) });

  const { loss, slope } = await at(0);
  const [logits, size] = [await logitsOf(folder, tokens), model.vocabularySize];
  const losses = tokens.slice(1).map((target, i) => {
    const row = logits.subarray(i * size, (i + 1) * size);
    return Math.log(row.reduce((sum, x) => sum + Math.exp(x), 0)) - row[target];
  });
  expect(loss.item()).toBeCloseTo(losses.reduce((a, b) => a + b) / 29, 4);

  // A step can change a router's choice, which no slope shows, so the closest of a few one-sided differences counts.
  const errors = [];
  for (const h of [2e-3, -2e-3, 5e-4, -5e-4]) {
    const [near, far] = [(await at(h)).loss.item(), (await at(2 * h)).loss.item()];
    errors.push(Math.abs((4 * near - far - 3 * loss.item()) / (2 * h) - slope.item()));
  }
  expect(Math.min(...errors)).toBeLessThan(1e-3 + 0.005 * Math.abs(slope.item()));
  await Promise.all([step, ...factors.flatMap(Object.values)].map((each) => each.dispose()));
});

test.each(FAMILIES)("%s learns in q8_0, and its adapter fits its folder, its GGUF file and a merge", async (name) => {
  const [folder, tokens] = [familyFolder(name), promptOf(family(name)).slice(0, 30)];
  const [lora, base, merged] = ["lora", "base", "merged"].map((file) => join(temporaryFolder(), `${file}.gguf`));
  await using model = await loadModel(device, folder, { type: "q8_0" });
  const options = { steps: 8, learningRate: 0.01, contextLength: 32 };
  const { adapter, validations } = await finetune(model, { text: "the cat sat on the mat ".repeat(100) }, options);
  expect(validations[1].loss).toBeLessThan(0.95 * validations[0].loss);
  await writeGguf(lora, adapter);
  if (family(name).refused) return;

  await convertToGguf(folder, base, { type: "f32" });
  await mergeAdapter(base, lora, merged, { loraScale });
  // MXFP4 and the like are widened on loading, so all three compute in f32.
  const adapted = await logitsOf(folder, tokens, lora);
  expect(largestDifference(await logitsOf(folder, tokens), adapted)).toBeGreaterThan(0.01);
  expect(largestDifference(await logitsOf(base, tokens, lora), adapted)).toBeLessThan(1e-4);
  expect(largestDifference(await logitsOf(merged, tokens), adapted)).toBeLessThan(1e-4);
});
