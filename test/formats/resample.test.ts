import { openRecording } from "ggml-ts/models";
import { expect, test } from "vitest";
import { expectError } from "./support.js";

const sine = (hertz: number, rate: number, length: number): Float32Array =>
  new Float32Array(length).map((_, i) => Math.sin((2 * Math.PI * hertz * i) / rate + 1));

/** The largest difference from the exact wave, away from the ends, where the silence beyond them is heard. */
async function errorFor(hertz: number, from: number, to: number, gain: number): Promise<number> {
  const samples = sine(hertz, from, Math.floor(from / 10));
  const actual = await (await openRecording({ samples, sampleRate: from }, { sampleRate: to })).read();
  const exact = sine(hertz, to, actual.length);
  const errors = actual.map((value, i) => Math.abs(value - gain * exact[i]));
  return Math.max(...errors.subarray(to / 100, -to / 100));
}

test.each([
  ...[8000, 11025, 22050, 24000, 32000, 44100, 48000, 88200, 96000, 176400, 192000].map((from) => [from, 16000]),
  [16000, 44100],
  [44100, 8000],
])("from %d to %d Hz, tones within the band stay and those above it go", async (from, to) => {
  const nyquist = Math.min(from, to) / 2;
  for (const share of [0, 0.11, 0.57, 0.9]) expect(await errorFor(share * nyquist, from, to, 1)).toBeLessThan(1e-4);
  for (const hertz of from > to ? [nyquist, 1.013 * nyquist, 0.49 * from] : []) {
    expect(await errorFor(hertz, from, to, 0)).toBeLessThan(10 ** (-90 / 20));
  }
});

test("rates without a common divisor are as good", async () => {
  expect(await errorFor(7000, 44101, 16000, 1)).toBeLessThan(1e-4);
});

test("ranges fit together exactly, and a long recording does not drift", async () => {
  const given = { samples: sine(1234, 44100, 600_000), sampleRate: 44100 };
  const recording = await openRecording(given, { sampleRate: 8000 });
  const whole = await recording.read();
  const exact = sine(1234, 8000, Math.ceil((600_000 * 8000) / 44100));
  expect(whole.length).toBe(exact.length);
  expect(whole.subarray(100, -100).findIndex((value, i) => !(Math.abs(value - exact[i + 100]) < 1e-4))).toBe(-1);
  for (const start of [0, 7, 95_001, whole.length - 300]) {
    expect(await recording.read(start, start + 300)).toEqual(whole.slice(start, start + 300));
  }
});

test.each([
  [0, 48000, 0],
  [1, 48000, 1],
  [1, 8000, 2],
])("%d samples at %d Hz become %d", async (length, sampleRate, expected) => {
  const recording = await openRecording({ samples: new Int16Array(length), sampleRate }, { sampleRate: 16000 });
  expect(await recording.read()).toEqual(new Float32Array(expected));
});

test("a timer can abort a long read", async () => {
  const given = { samples: new Int16Array(2 ** 24), sampleRate: 8000 };
  const recording = await openRecording(given, { sampleRate: 16000, signal: AbortSignal.timeout(20) });
  await expectError(recording.read(), "ABORTED", /aborted/);
});
