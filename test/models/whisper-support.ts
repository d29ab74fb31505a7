import { readFileSync } from "node:fs";
import type { Samples, SpeechModel, TimedTranscribeOptions } from "ggml-ts/models";
import { expect } from "vitest";
import { readWindow } from "../../src/models/speech/mel.js";
import type { WhisperRecognizer } from "../../src/models/speech/whisper-recognizer.js";
import { speechFixture } from "./speech-support.js";

/** What test/oracles/whisper.py got from transformers. */
export interface WhisperCase {
  options: Partial<TimedTranscribeOptions>;
  length: number;
  text: string;
  language?: string;
  segments?: { text: string; start: number; end: number; words?: [string, number, number][] }[];
}

export const whisperJson = (name: string) => JSON.parse(readFileSync(speechFixture(`whisper/${name}`), "utf8"));
export const recognizerOf = (model: SpeechModel) => model.recognizer as WhisperRecognizer;

/** By default, transformers makes one greedy attempt at each window, and skips none. */
export const UNGUARDED = { temperature: 0, noSpeechThreshold: 1 };

/** Times must be equal, but that ours stop at the recording's end. */
export async function expectCase(model: SpeechModel, audio: Samples, expected: WhisperCase): Promise<void> {
  const { options, text, language, segments } = expected;
  const { timestamps } = options;
  const clip = { ...audio, samples: audio.samples.subarray(0, expected.length) };
  if (!timestamps) return expect(await model.transcribe(clip, { ...UNGUARDED, ...options })).toBe(text);
  const duration = expected.length / audio.sampleRate;
  const timed = (text: string, ...times: number[]) => {
    const [start, end] = times.map((time) => Number(Math.min(time, duration).toFixed(3)));
    return { text, start, end };
  };
  expect(await model.transcribe(clip, { ...UNGUARDED, ...options, timestamps })).toEqual({
    text,
    language,
    duration,
    segments: segments?.map(({ text, start, end, words }) => ({
      ...timed(text, start, end),
      words: words?.map((word) => timed(...word)),
      decoding: expect.anything(),
    })),
  });
}

export function windowOf(model: SpeechModel, samples: Int16Array, firstFrame = 0) {
  const { parts, network } = recognizerOf(model);
  const read = async (start?: number, end?: number) =>
    Float32Array.from(samples.subarray(start, end), (x) => x / 2 ** 15);
  const recording = { sampleRate: 16000, length: samples.length, read, close: async () => {} };
  return readWindow(recording, parts.settings.mel, firstFrame, network.featureShape[1]);
}

/** The backends that take part in encoding, in prefill and in decode. */
export async function whisperBackends(model: SpeechModel): Promise<string[]> {
  const { measure, encoder, decoder } = recognizerOf(model).parts.seq2seq;
  const { samples } = await windowOf(model, new Int16Array(1));
  const [window, zero] = [{ samples, frames: Int32Array.of(1), peak: 0 }, Int32Array.of(0)];
  const plans = [measure, encoder].map((program) => program.explain(window));
  for (const size of [1, 4, 64]) plans.push(decoder.explain({ tokens: new Int32Array(size), past: zero, row: zero }));
  const steps = (await Promise.all(plans)).flatMap((plan) => plan.steps);
  return [...new Set(steps.map(({ backend, ops }) => (backend === "reference" ? `reference: ${ops}` : backend)))];
}
