// whisper-tiny, whisper-tiny.en and whisper-base (590 MB) come from the Hugging Face cache, or are downloaded into it.
import { execFile } from "node:child_process";
import { appendFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { openDevice } from "ggml-ts";
import { convertToGguf, quantizeGguf } from "ggml-ts/gguf";
import { loadSpeechModel, openRecording, type SpeechModel } from "ggml-ts/models";
import { afterAll, describe, expect, onTestFinished, test } from "vitest";
import { command } from "../cli/support.js";
import { speechFixture, wavHeader } from "../models/speech-support.js";
import { temporaryFolder } from "../models/support.js";
import { expectCase, whisperBackends, whisperJson } from "../models/whisper-support.js";
import { needsModel } from "../support/skips.js";
import { required } from "../support/tools.js";

const CLIPS = required("/usr/share/pocketsphinx/test/data/librivox");
const TINY = "hf:openai/whisper-tiny";
const expected = whisperJson("real.json");
const names = Object.keys(expected.tiny.clips);
const [shortest, shortestText] = [join(CLIPS, names[1]), expected.tiny.clips[names[1]]];
const wordsIn = (text: string) => text.toLowerCase().match(/\w+/g);

async function samplesOf(path: string): Promise<Float32Array> {
  const recording = await openRecording(path);
  return recording.read().finally(() => recording.close());
}

const german = { samples: await samplesOf(speechFixture("whisper/german.wav")), sampleRate: 16000 };
const clips = await Promise.all(names.map((name) => samplesOf(join(CLIPS, name))));
const spaced = [...clips, ...clips.toReversed()].flatMap((clip) => [...clip, ...new Float32Array(16000)]);
const long = { samples: Float32Array.from(spaced), sampleRate: 16000 };

const device = await openDevice();
afterAll(() => device.dispose());
const loading = new Map<string, Promise<SpeechModel>>();
function loaded(size: string): Promise<SpeechModel> {
  if (!loading.has(size)) loading.set(size, loadSpeechModel(device, `hf:openai/whisper-${size}`));
  return loading.get(size) as Promise<SpeechModel>;
}

test.for(["tiny", "base", "tiny.en"])("whisper-%s gives transformers' transcripts", async (size, context) => {
  if (size === "tiny.en") await needsModel(context, `hf:openai/whisper-${size}`);
  const model = await loaded(size);
  const texts = await Promise.all(names.map(async (name) => [name, await model.transcribe(join(CLIPS, name))]));
  expect(Object.fromEntries(texts)).toEqual(expected[size].clips);
  expect(await whisperBackends(model)).toEqual([device.info.backend]);
});

describe.each(["tiny", "base"])("whisper-%s", (size) => {
  test("gives transformers' segments and words for a minute of speech", async () => {
    for (const each of expected[size].long) await expectCase(await loaded(size), long, each);
  });

  test("detects, transcribes and translates German as transformers does", async () => {
    const model = await loaded(size);
    const likeliest: { language: string; probability: number }[] = expected[size].languages;
    expect((await model.detectLanguage(german)).slice(0, 3)).toEqual(
      likeliest.map(({ language, probability }) => ({ language, probability: expect.closeTo(probability, 4) })),
    );
    for (const each of expected[size].german) await expectCase(model, german, each);
  });
});

test("the guards keep text from being invented for noise", async () => {
  const samples = Float32Array.from({ length: 160_000 }, (_, i) => 0.01 * Math.sin(i * i));
  const noise = { samples, sampleRate: 16000 };
  const model = await loaded("tiny");
  expect(await model.transcribe(noise, { temperature: 0, noSpeechThreshold: 1 })).not.toBe("");
  expect(await model.transcribe(noise)).toBe("");
});

test("a quantised GGUF file hears the same words, and the command makes subtitles of them", async () => {
  const [whole, quantised] = ["f16.gguf", "q8_0.gguf"].map((name) => join(temporaryFolder(), name));
  await convertToGguf(TINY, whole);
  await quantizeGguf(whole, quantised, "q8_0");
  const { status, stdout, stderr } = await command(["transcribe", quantised, shortest, "--format", "srt"]);
  expect([status, stderr]).toEqual([0, ""]);
  const text = /^1\n00:00:00,000 --> 00:00:02,\d{3}\n(.*)\n\n$/.exec(stdout)?.[1] ?? stdout;
  expect(wordsIn(text)).toEqual(wordsIn(shortestText));
});

test("it transcribes in f16 on wasm, wholly there", async () => {
  const wasm = await openDevice({ backend: "wasm" });
  onTestFinished(() => wasm.dispose());
  const model = await loadSpeechModel(wasm, TINY, { type: "f16" });
  expect(await model.transcribe(shortest)).toBe(shortestText);
  expect(await whisperBackends(model)).toEqual(["wasm"]);
});

test("ten minutes of sound take no more memory than the first", async () => {
  const [file, minutes] = [join(temporaryFolder(), "long.wav"), 10];
  const minute = new Int16Array(60 * 16000).map(() => 20_000 * (Math.random() - 0.5));
  writeFileSync(file, wavHeader(16000, minutes * minute.length));
  for (let i = 0; i < minutes; i++) appendFileSync(file, minute);
  const program = `
    import { openDevice } from "ggml-ts";
    import { loadSpeechModel } from "ggml-ts/models";
    const model = await loadSpeechModel(await openDevice({ threads: 1 }), process.argv[1]);
    let windows = 0;
    const onProgress = () => ++windows % 50 === 0 && (gc(), console.log(process.memoryUsage.rss()));
    await model.transcribe(process.argv[2], { temperature: 0, onProgress });`;
  const flags = ["--expose-gc", "--input-type=module", "-e", program];
  const { stdout } = await promisify(execFile)(process.execPath, [...flags, speechFixture("whisper/english"), file]);
  const sizes = stdout.trim().split("\n").map(Number);
  expect(sizes.length).toBeGreaterThan(10);
  // Its samples as floats have 38 MB, and its features 31 MB.
  expect(Math.max(...sizes) - Math.max(...sizes.slice(0, 3))).toBeLessThan(20e6);
});
