// GGUF files with names or keys of our own, as `convert` wrote them from the fixtures of the same names. They must give
// transformers' results for good: a failure here calls for a migration, never for new files.
import { readFileSync } from "node:fs";
import { fileURLToPath } from "node:url";
import { openDevice } from "ggml-ts";
import { openSafetensors } from "ggml-ts/gguf";
import { loadModel, loadSpeechModel } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { encoderCase, expectRecorded } from "../models/encoders.js";
import { expectTransformersLogits, family } from "../models/families.js";
import { expectedOf, speechFixture } from "../models/speech-support.js";
import { largestDifference } from "../models/support.js";
import { expectCase, whisperJson } from "../models/whisper-support.js";

const stored = (name: string): string => fileURLToPath(new URL(`layouts/${name}.gguf`, import.meta.url));
const device = await openDevice({ threads: 1 });
afterAll(() => device.dispose());

test.each(["bert-embedder", "bert-reranker", "distilbert-tagger", "mpnet-classifier"])("%s", (name) =>
  expectRecorded(device, stored(name), encoderCase(name)),
);

test("a Mistral whose layers differ in their windows", async () => {
  await using model = await loadModel(device, stored("ministral"));
  await expectTransformersLogits(model, family("ministral"), { isBrief: true });
});

test("Whisper", async () => {
  await using model = await loadSpeechModel(device, stored("whisper"));
  const sound = await openSafetensors(readFileSync(speechFixture("whisper/sound.safetensors")));
  const audio = { samples: (await sound.read("samples")).data as Int16Array, sampleRate: 16_000 };
  await expectCase(model, audio, whisperJson("multilingual/expected.json").cases[5]);
});

test("wav2vec2", async () => {
  await using model = await loadSpeechModel(device, stored("wav2vec2"));
  const { samples, logits, text } = await expectedOf("base");
  const audio = { samples, sampleRate: model.sampleRate };
  expect(largestDifference((await model.logits(audio)).data, logits)).toBeLessThan(1e-4);
  expect(await model.transcribe(audio)).toBe(text);
});
