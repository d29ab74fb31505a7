import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { expectedOf, speechFixture, wavHeader } from "../models/speech-support.js";
import { temporaryFolder } from "../models/support.js";
import { command } from "./support.js";

const MODEL = speechFixture("models/base");

test("transcribe prints the text and nothing else", async () => {
  const { samples, text } = await expectedOf("base");
  const file = join(temporaryFolder(), "clip.wav");
  writeFileSync(file, Buffer.concat([wavHeader(16000, samples.length), new Uint8Array(samples.buffer)]));
  expect(await command(["transcribe", MODEL, file, "-t", "1"])).toEqual({ status: 0, stdout: `${text}\n`, stderr: "" });
});

test("an empty recording gives an empty line", async () => {
  const result = await command(["transcribe", MODEL, speechFixture("sounds/python-empty.wav")]);
  expect(result).toEqual({ status: 0, stdout: "\n", stderr: "" });
});

test("an MP3 is refused before the model is looked for", async () => {
  const { status, stdout, stderr } = await command(["transcribe", "no-such-model", speechFixture("sounds/id3.mp3")]);
  expect([status, stdout]).toEqual([1, ""]);
  expect(stderr).toMatch(/^ggml-ts: .*id3\.mp3 is not a WAV file: it has no RIFF WAVE header; convert it with .*\n$/);
});
