// wav2vec2-base-960h (380 MB) comes from the Hugging Face cache, or is downloaded into it.
import { execFile } from "node:child_process";
import { appendFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { openDevice } from "ggml-ts";
import { loadSpeechModel, openRecording } from "ggml-ts/models";
import { afterAll, describe, expect, onTestFinished, test } from "vitest";
import { command } from "../cli/support.js";
import { backendsFor, expectedOf, speechFixture, wavHeader } from "../models/speech-support.js";
import { temporaryFolder } from "../models/support.js";
import { required } from "../support/tools.js";

const MODEL = "hf:facebook/wav2vec2-base-960h";
const CLIPS = "/usr/share/pocketsphinx/test/data/librivox";
const run = promisify(execFile);
const expected = await expectedOf("real");
const clips = Object.entries<string>(expected.texts).map(([name, text]) => ({ name, path: join(CLIPS, name), text }));
const shortest = clips[1];

describe("the real model", async () => {
  const device = await openDevice();
  afterAll(() => device.dispose());
  let loading: ReturnType<typeof loadSpeechModel> | undefined;
  const loaded = () => (loading ??= loadSpeechModel(device, MODEL));
  required(CLIPS);

  // The logits reach 40, and transformers' own f32 is up to 3e-3 from its f64, so no f32 result can hold every logit
  // to 1e-3. That bounds the root mean square, and transformers' rounding bounds both that and the worst logit.
  test.each(clips)("gives transformers' logits for $name, as nearly as f32 can", async ({ name, path }) => {
    const model = await loaded();
    const { data, shape } = await model.logits(path);
    const kept = data.filter((_, i) => Math.floor(i / shape[1]) % expected.stride === 0);
    expect(kept.length).toBe(expected[name].length);
    const errors = kept.map((value, i) => Math.abs(value - expected[name][i]));
    expect(Math.hypot(...errors) / Math.sqrt(errors.length)).toBeLessThan(Math.min(1e-3, 2 * expected.rounding.rms));
    expect(Math.max(...errors)).toBeLessThan(2 * expected.rounding.largest);
  });

  test.each(clips)("gives transformers' transcript of $name", async ({ path, text }) => {
    expect(await (await loaded()).transcribe(path)).toBe(text);
  });

  test.for(clips)("hears the same words in $name at 44.1 kHz in stereo", async ({ path, text }) => {
    const converted = join(temporaryFolder(), "stereo.wav");
    await run("sox", ["-R", path, "-r", "44100", "-c", "2", converted]);
    expect(await (await loaded()).transcribe(converted)).toBe(text);
  });

  test("hears the same words in a recording that takes several windows", async () => {
    const chosen = clips.slice(1, 4);
    const parts = await Promise.all(
      chosen.map(async ({ path }) => {
        const recording = await openRecording(path);
        return [...(await recording.read().finally(() => recording.close()))];
      }),
    );
    const audio = { samples: Float32Array.from(parts.flat()), sampleRate: 16000 };
    const text = await (await loaded()).transcribe(audio, { windowSeconds: 6 });
    expect(text).toBe(chosen.map(({ text }) => text).join(" "));
  });

  test("runs no op on the reference backend", async () => {
    expect(await backendsFor(await loaded(), 50_000)).toEqual([device.info.backend]);
  });

  test("transcribes in f16 on wasm, wholly there", async () => {
    const wasm = await openDevice({ backend: "wasm" });
    onTestFinished(() => wasm.dispose());
    const model = await loadSpeechModel(wasm, MODEL, { type: "f16" });
    expect(await model.transcribe(shortest.path)).toBe(shortest.text);
    expect(await backendsFor(model, 50_000)).toEqual(["wasm"]);
  });

  test("transcribes in q8_0, through the command", async () => {
    const result = await command(["transcribe", MODEL, shortest.path, "--type", "q8_0"]);
    expect(result).toEqual({ status: 0, stdout: `${shortest.text}\n`, stderr: "" });
  });
});

test("half an hour of sound takes no more memory than its first minutes", async () => {
  const [file, minutes] = [join(temporaryFolder(), "long.wav"), 30];
  const minute = new Int16Array(60 * 16000).map(() => 20_000 * (Math.random() - 0.5));
  writeFileSync(file, wavHeader(16000, minutes * minute.length));
  for (let i = 0; i < minutes; i++) appendFileSync(file, minute);
  const program = `
    import { openDevice } from "ggml-ts";
    import { loadSpeechModel } from "ggml-ts/models";
    const model = await loadSpeechModel(await openDevice({ threads: 1 }), process.argv[1]);
    const onProgress = () => (gc(), console.log(process.memoryUsage.rss()));
    await model.transcribe(process.argv[2], { windowSeconds: 10, onProgress });`;
  const flags = ["--expose-gc", "--input-type=module", "-e", program];
  const { stdout } = await run(process.execPath, [...flags, speechFixture("models/base"), file]);
  const sizes = stdout.trim().split("\n").map(Number);
  expect(sizes.length).toBeGreaterThan(180);
  // The file has 58 MB, and its samples as floats twice that.
  expect(Math.max(...sizes) - Math.max(...sizes.slice(0, 25))).toBeLessThan(20e6);
});
