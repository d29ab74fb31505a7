import { rmSync } from "node:fs";
import { join } from "node:path";
import { openDevice } from "ggml-ts";
import { convertToGguf, openModelFolder } from "ggml-ts/gguf";
import { loadSpeechModel, type TimedText } from "ggml-ts/models";
import { afterAll, describe, expect, test } from "vitest";
import { CtcDecoder, CtcSegmenter, readAlphabet } from "../../src/models/speech/ctc.js";
import { describeEachDevice } from "../support/each-device.js";
import { backendsFor, expectedOf, speechFixture } from "./speech-support.js";
import { edited, failure, fixture, largestDifference, temporaryFolder } from "./support.js";

const LAYOUTS = ["base", "large"];

await describeEachDevice((device) => {
  describe.each(LAYOUTS)("wav2vec2's %s layout", async (name) => {
    const expected = await expectedOf(name);

    test("gives transformers' logits and text", async () => {
      const model = await loadSpeechModel(device, speechFixture(`models/${name}`), { type: "f32" });
      const { sampleRate, letters } = model;
      for (const [samples, logits] of [
        [expected.samples, expected.logits],
        [expected.samples.subarray(0, 400), expected.shortest],
        [new Float32Array(1000), expected.silence],
      ]) {
        const { data, shape } = await model.logits({ samples, sampleRate });
        expect(largestDifference(data, logits)).toBeLessThan(1e-4);
        expect(shape).toEqual([logits.length / letters.length, letters.length]);
      }
      expect(await model.transcribe({ samples: expected.samples, sampleRate })).toBe(expected.text);
      if (device.info.backend !== "reference") {
        expect(await backendsFor(model, expected.samples.length)).toEqual([device.info.backend]);
      }
    });
  });
});

const device = await openDevice({ threads: 1 });
afterAll(() => device.dispose());
const BASE = speechFixture("models/base");
const base = await expectedOf("base");
const clip = { samples: base.samples, sampleRate: 16000 };
const editedBase = (edits: Parameters<typeof edited>[1]): string => edited("../speech/models/base", edits);

test.each(LAYOUTS)("%s's frames are decoded as transformers does, wherever they are cut", async (name) => {
  const folder = speechFixture(`models/${name}`);
  const { letters } = await loadSpeechModel(device, folder);
  const alphabet = await readAlphabet(await openModelFolder(folder));
  for (const { ids, text } of (await expectedOf(name)).decodings) {
    const frames: string[] = ids.map((id: number) => letters[id]);
    for (const pieces of [[frames], frames.map((frame) => [frame])]) {
      const decoder = new CtcDecoder(alphabet);
      expect(pieces.map((piece) => decoder.push(piece)).join("") + decoder.end()).toBe(text);
    }
  }
});

test.each(LAYOUTS)("%s's words have transformers' offsets", async (name) => {
  const folder = speechFixture(`models/${name}`);
  const { letters } = await loadSpeechModel(device, folder);
  const alphabet = await readAlphabet(await openModelFolder(folder));
  for (const { ids, words } of (await expectedOf(name)).decodings) {
    const actual: TimedText[] = [];
    const segmenter = new CtcSegmenter(alphabet, 0.02, true, (segment) => actual.push(...(segment.words ?? [])));
    for (const id of ids) segmenter.push([letters[id]]);
    segmenter.end();
    expect(actual.map(({ text, start, end }) => [text, Math.round(start / 0.02), Math.round(end / 0.02)])).toEqual(
      words.map(([text, ...offsets]: [string, number]) => [
        alphabet.lowersCase ? text.toLowerCase() : text,
        ...offsets,
      ]),
    );
  }
});

test("a segment ends at a pause, or before it would last over 7 s", async () => {
  const segments: TimedText[] = [];
  const alphabet = { ...(await readAlphabet(await openModelFolder(BASE))), blank: "_" };
  const segmenter = new CtcSegmenter(alphabet, 0.25, false, (segment) => segments.push(segment));
  segmenter.push([..."A|TT_T|_N____O|", ..."E|".repeat(14)]);
  segmenter.end();
  expect(segments).toEqual([
    { text: "A TT", start: 0, end: 1.5 },
    { text: "N", start: 2, end: 2.25 },
    { text: `O${" E".repeat(13)}`, start: 3.25, end: 10 },
    { text: "E", start: 10.25, end: 10.5 },
  ]);
});

test("the timed transcript has the same text, and Whisper's options are refused", async () => {
  const model = await loadSpeechModel(device, BASE, { type: "f32" });
  const { text, language, segments } = await model.transcribe(clip, { timestamps: "word" });
  expect([text, language, segments.map((each) => each.text).join(" ")]).toEqual([base.text, undefined, base.text]);
  await expect(model.transcribe(clip, { language: "en" })).rejects.toEqual(
    failure("UNSUPPORTED", /language is for Whisper/),
  );
  await expect(model.detectLanguage(clip)).rejects.toEqual(failure("UNSUPPORTED", /is for Whisper/));
});

test.each(LAYOUTS)("%s gives transformers' logits and text from the GGUF file that convert writes", async (name) => {
  const [path, { samples, logits, text }] = [join(temporaryFolder(), "model.gguf"), await expectedOf(name)];
  await convertToGguf(speechFixture(`models/${name}`), path, {
    type: "f32",
    onWarning: (message) => expect.fail(message),
  });
  const model = await loadSpeechModel(device, path);
  const audio = { samples, sampleRate: model.sampleRate };
  expect(largestDifference((await model.logits(audio)).data, logits)).toBeLessThan(1e-4);
  expect(await model.transcribe(audio)).toBe(text);
});

test("special tokens can be objects, or in a file of their own, and a vocabulary can be one of several", async () => {
  const folder = editedBase({
    "tokenizer_config.json": () => JSON.stringify({ word_delimiter_token: { content: "_" }, target_lang: "eng" }),
    "special_tokens_map.json": { pad_token: "-" },
    "vocab.json": () => JSON.stringify({ deu: { ä: 0 }, eng: { "-": 0, _: 1 } }),
    "added_tokens.json": { "<s>": 2 },
  });
  const alphabet = await readAlphabet(await openModelFolder(folder));
  expect(alphabet).toMatchObject({ blank: "-", delimiter: "_" });
  expect(Object.fromEntries(alphabet.letters)).toEqual({ 0: "-", 1: "_", 2: "<s>" });
});

test("a recording too short for one frame has no text", async () => {
  const model = await loadSpeechModel(device, BASE);
  expect(model).toMatchObject({ architecture: "wav2vec2", sampleRate: 16000, frameSeconds: 0.02 });
  for (const audio of [speechFixture("sounds/python-empty.wav"), { ...clip, samples: new Int16Array(399) }]) {
    expect(await model.transcribe(audio)).toBe("");
    expect((await model.logits(audio)).shape).toEqual([0, 12]);
  }
});

test("loudness does not matter, and the caller's samples are left alone", async () => {
  const model = await loadSpeechModel(device, BASE, { type: "f32" });
  const samples = Float32Array.from(base.samples as Int16Array, (sample) => sample * 1e30);
  const before = samples.slice();
  expect(largestDifference((await model.logits({ ...clip, samples })).data, base.logits)).toBeLessThan(1e-4);
  expect(samples).toEqual(before);
});

test("disposal frees the weights, and ends a call that is under way", async () => {
  const { variableBytes } = device.stats;
  const model = await loadSpeechModel(device, BASE);
  const disposed = failure("DISPOSED", /the model has been disposed of/);
  const onProgress = ({ seconds }: { seconds: number }) => seconds > 0 && model.dispose();
  const long = { ...clip, samples: new Int16Array(40_000) };
  await expect(model.transcribe(long, { windowSeconds: 1, onProgress })).rejects.toEqual(disposed);
  await model.dispose();
  expect(device.stats.variableBytes).toBe(variableBytes);
  await expect(model.logits(clip)).rejects.toEqual(disposed);
});

test.each([
  [{ window: 5 }, /no option "window"/],
  [{ windowSeconds: 0 }, /windowSeconds must be a finite number of at least 1/],
  [{ onText: "print" }, /onText must be a function/],
  [{ onProgress: "print" }, /onProgress must be a function/],
])("the options %j are refused", async (options, message) => {
  const model = await loadSpeechModel(device, BASE);
  await expect(model.transcribe(clip, options as never)).rejects.toEqual(failure("ARGUMENT", message));
});

test.each([
  ["vocab.json", { E: "five" }, "FORMAT", /vocab.json must give each letter an id, but has "five" for "E"/],
  ["vocab.json", () => "[]", "FORMAT", /vocab.json must be a JSON object/],
  ["tokenizer_config.json", { pad_token: "-" }, "FORMAT", /lacks the padding token "-"/],
  ["preprocessor_config.json", { feature_size: 80 }, "UNSUPPORTED", /80 for "feature_size"/],
  ["config.json", { model_type: "hubert" }, "UNSUPPORTED", /"hubert" is not known.*"wav2vec2", "whisper"/],
  ["config.json", { add_adapter: true }, "UNSUPPORTED", /"add_adapter"/],
  ["config.json", { vocab_size: 32 }, "SHAPE", /lm_head.weight/],
])("%s with %j is refused", async (file, edit, code, message) => {
  await expect(loadSpeechModel(device, editedBase({ [file]: edit }))).rejects.toEqual(failure(code, message));
});

test.each(["vocab.json", "preprocessor_config.json"])("a missing %s is named", async (file) => {
  const folder = editedBase({});
  rmSync(join(folder, file));
  await expect(loadSpeechModel(device, folder)).rejects.toEqual(failure("NOT_FOUND", new RegExp(file)));
});

test("a language model is sent to its own loader", async () => {
  await expect(loadSpeechModel(device, fixture("gpt2"))).rejects.toEqual(failure("UNSUPPORTED", /loadModel/));
});
