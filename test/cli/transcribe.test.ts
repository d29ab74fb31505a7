import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { openSafetensors } from "ggml-ts/gguf";
import { formatSubtitles, type Transcript } from "ggml-ts/models";
import { describe, expect, test } from "vitest";
import { expectedOf, speechFixture, wavHeader } from "../models/speech-support.js";
import { temporaryFolder } from "../models/support.js";
import { type WhisperCase, whisperJson } from "../models/whisper-support.js";
import { command } from "./support.js";

const MODEL = speechFixture("models/base");

test("transcribe prints the text and nothing else", async () => {
  const { samples, text } = await expectedOf("base");
  const file = join(temporaryFolder(), "clip.wav");
  writeFileSync(file, Buffer.concat([wavHeader(16000, samples.length), new Uint8Array(samples.buffer)]));
  expect(await command(["transcribe", MODEL, file, "-t", "1"])).toEqual({ status: 0, stdout: `${text}\n`, stderr: "" });
});

describe("with Whisper", async () => {
  const WHISPER = speechFixture("whisper/multilingual");
  const file = await openSafetensors(speechFixture("whisper/sound.safetensors"));
  const samples = (await file.read("samples").finally(() => file.close())).data as Int16Array;
  const cases: WhisperCase[] = whisperJson("multilingual/expected.json").cases;
  function run({ length }: WhisperCase, ...flags: string[]) {
    const path = join(temporaryFolder(), "clip.wav");
    writeFileSync(path, Buffer.concat([wavHeader(16000, length), new Uint8Array(samples.slice(0, length).buffer)]));
    return command(["transcribe", WHISPER, path, "-t", "1", "--type", "f32", "--temp", "0", ...flags]);
  }

  test("it translates from a given language", async () => {
    const result = await run(cases[6], "--language", "German", "--translate", "--log-prob-threshold", "-100");
    expect(result).toEqual({ status: 0, stdout: `${cases[6].text}\n`, stderr: "" });
  });

  test("it prints JSON with timed words, or a subtitle for each of them", async () => {
    const flags = ["--words", "-p", "x y", "--condition-on-previous-text"];
    const transcript: Transcript = JSON.parse((await run(cases[5], ...flags, "--json")).stdout);
    expect(transcript).toMatchObject({ text: cases[5].text, language: cases[5].language });
    const words = transcript.segments.flatMap((segment) => segment.words ?? []);
    expect(words.length).toBeGreaterThan(transcript.segments.length);
    expect((await run(cases[5], ...flags, "--format", "vtt")).stdout).toBe(formatSubtitles(words, "vtt"));
  });

  test("plain text has no place for timed words", async () => {
    expect(await run(cases[0], "--words")).toMatchObject({ status: 1, stderr: expect.stringMatching(/--format srt/) });
  });
});

test("an empty recording gives an empty line", async () => {
  const result = await command(["transcribe", MODEL, speechFixture("sounds/python-empty.wav")]);
  expect(result).toEqual({ status: 0, stdout: "\n", stderr: "" });
});

test("an M4A file is refused before the model is looked for", async () => {
  const { status, stdout, stderr } = await command(["transcribe", "no-such-model", speechFixture("sounds/sound.m4a")]);
  expect([status, stdout]).toEqual([1, ""]);
  expect(stderr).toMatch(/^ggml-ts: .*sound\.m4a is not a WAV, MP3, FLAC or Ogg file: .*; convert it with .*\n$/);
});
