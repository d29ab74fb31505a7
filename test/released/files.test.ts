// What each release stored must open for good. A failure here calls for a migration, never for new files.
import { copyFileSync, readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { openDevice } from "ggml-ts";
import { openGguf } from "ggml-ts/gguf";
import { loadModel } from "ggml-ts/models";
import { saveCheckpoint } from "ggml-ts/train";
import { afterAll, describe, expect, test, vi } from "vitest";
import { collect, expectedIn, fixture, largestDifference, logitsFor, temporaryFolder } from "../models/support.js";

const here = fileURLToPath(new URL(".", import.meta.url));
const releases = readdirSync(here).filter((name) => /^\d/.test(name));
const fromTransformers = await expectedIn(fixture("llama-tied"));
const device = await openDevice();
afterAll(() => device.dispose());

function resuming(stored: string) {
  const path = join(temporaryFolder(), "checkpoint");
  copyFileSync(stored, path);
  return { path, onResume: vi.fn() };
}

describe.each(releases)("from %s", async (release) => {
  const file = (name: string): string => join(here, release, name);
  const { examples, trainClassifier, tune } = await import(file("program.mjs"));
  const uninterrupted = JSON.parse(readFileSync(file("uninterrupted.json"), "utf8"));

  test("a model has transformers' logits and tokens", async () => {
    const model = await loadModel(device, file("model.gguf"), { type: "f32" });
    expect(largestDifference(await logitsFor(model, fromTransformers), fromTransformers.logits)).toBeLessThan(1e-4);
    for (const { text, ids } of fromTransformers.texts) expect(model.tokenizer.encode(text)).toEqual(ids);
  });

  test.each(["model.gguf", "model-q8_0.gguf"])(
    "an adapter on %s gives the answers that it was taught",
    async (name) => {
      const model = await loadModel(device, file(name), { lora: file("adapter.gguf") });
      for (const { prompt, completion } of examples) {
        expect((await collect(model.generate(prompt, { temperature: 0, maxTokens: 12 }))).text).toBe(completion);
      }
    },
  );

  test("a checkpoint from the middle of an epoch ends as the uninterrupted run did", async () => {
    const checkpoint = resuming(file("fit.checkpoint"));
    const { losses, parameters } = await trainClassifier(device, { checkpoint });
    expect(checkpoint.onResume.mock.calls).toEqual([[{ step: 7, epoch: 1, batch: 2, user: { note: "naïve 数" } }]]);
    expect(largestDifference(losses, uninterrupted.classifier.losses)).toBeLessThan(1e-5);
    expect(largestDifference(parameters, uninterrupted.classifier.parameters)).toBeLessThan(1e-5);
  });

  test("a fine-tuning checkpoint ends as the uninterrupted run did", async () => {
    const checkpoint = resuming(file("finetune.checkpoint"));
    const { validations } = await tune(await loadModel(device, file("model.gguf"), { type: "f32" }), { checkpoint });
    expect(checkpoint.onResume.mock.calls).toEqual([[{ step: 75 }]]);
    const [first, second, last] = uninterrupted.validations;
    expect(validations).toEqual([first, second, { step: 80, loss: expect.closeTo(last.loss, 4) }]);
  });
});

describe.each(releases.filter((name) => name !== "0.1.0"))("a fingerprint from %s", async (release) => {
  const file = (name: string): string => join(here, release, name);
  const { trainClassifier, tune } = await import(file("program.mjs"));
  const refusal = (what: string) => ({ code: "ARGUMENT", message: expect.stringContaining(what) });

  test.each([
    [{ lastLabel: 2 }, "other data"],
    [{ lastScale: 2.01 }, "another model"],
    [{ lastShift: 0.5 }, "another model"],
  ])("refuses the classifier with %j", async (change, what) => {
    const checkpoint = resuming(file("fit.checkpoint"));
    await expect(trainClassifier(device, { checkpoint }, change)).rejects.toMatchObject(refusal(what));
  });

  test("refuses to fine-tune the quantised model", async () => {
    const model = await loadModel(device, file("model-q8_0.gguf"), { type: "f32" });
    const checkpoint = resuming(file("finetune.checkpoint"));
    await expect(tune(model, { checkpoint })).rejects.toMatchObject(refusal("another model"));
  });
});

test("each version of the checkpoint format has a folder", async () => {
  const versionOf = async (path: string): Promise<unknown> => {
    await using file = await openGguf(path);
    return file.metadata.get("train.version");
  };
  const path = join(temporaryFolder(), "now.checkpoint");
  await saveCheckpoint(path, { parameters: device.variable(0) });
  const stored = await Promise.all(releases.map((release) => versionOf(join(here, release, "fit.checkpoint"))));
  expect(new Set(stored)).toEqual(new Set(Array.from({ length: Number(await versionOf(path)) }, (_, i) => i + 1)));
});
