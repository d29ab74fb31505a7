// MP3, FLAC and Ogg, against ffmpeg: test/oracles/compressed_audio.py.
import { readFileSync } from "node:fs";
import { openRecording, registerAudioDecoder } from "ggml-ts/models";
import { describe, expect, test } from "vitest";
import { expectError } from "./support.js";

const bytesOf = (name: string): Buffer =>
  readFileSync(new URL(`../fixtures/speech/compressed/${name}`, import.meta.url));
const {
  stride,
  files,
}: { stride: number; files: Record<string, { sampleRate: number; length: number; samples: number[] }> } = JSON.parse(
  String(bytesOf("expected.json")),
);
const samplesOf = async (bytes: Uint8Array): Promise<Float32Array> => (await openRecording(bytes)).read();

describe.each(Object.entries(files))("%s", (name, { samples, ...expected }) => {
  const bytes = bytesOf(name);

  test("has ffmpeg's samples, whole and in ranges that are read at once", async () => {
    const recording = await openRecording(bytes);
    expect(recording).toMatchObject(expected);
    const ranges = [
      [2000, 3000],
      [0, 1],
      [7, 7],
      [1500, expected.length],
    ];
    const parts = await Promise.all(ranges.map(([start, end]) => recording.read(start, end)));
    const whole = await samplesOf(bytes);
    expect(parts).toEqual(ranges.map(([start, end]) => whole.slice(start, end)));
    const error = Math.max(...samples.map((sample, i) => Math.abs(sample - whole[i * stride])));
    // FLAC is exact but for the rounding of floats. The others allow decoders to differ, here by a step of 16 bits.
    expect(error).toBeLessThan(name.includes("flac") ? 1e-7 : 2 ** -15);
  });

  test("is refused when it is cut short", async () => {
    for (const share of [0.5, 0.77, 0.93]) {
      await expectError(samplesOf(bytes.subarray(0, share * bytes.length + 1)), "FORMAT", /truncated/);
    }
  });

  test("is refused when it has a hole", async () => {
    const holed = Buffer.from(bytes).fill(0, Math.floor(0.6 * bytes.length), Math.floor(0.85 * bytes.length));
    await expectError(samplesOf(holed), "FORMAT", /damaged/);
  });

  test("reads the same between ID3 tags", async () => {
    const [before, after] = [
      Buffer.from(`ID3\x03\0\0\0\0\x01\0${"\xff".repeat(128)}`, "latin1"),
      Buffer.from("TAG".padEnd(128)),
    ];
    expect(await samplesOf(Buffer.concat([before, bytes, after]))).toEqual(await samplesOf(bytes));
  });
});

test("an Ogg file of whole pages that lacks its last is refused, with a way to read it", async () => {
  const bytes = bytesOf("vorbis.ogg");
  await expectError(samplesOf(bytes.subarray(0, bytes.lastIndexOf("OggS"))), "FORMAT", /truncated.*stopped.*ffmpeg/);
});

test("a read far back in a long recording gives the samples that it gave at first", async () => {
  // Over 2^22 samples, which is more than is kept.
  const recording = await openRecording(Buffer.concat(Array(950).fill(bytesOf("untagged.mp3"))));
  expect(recording.length).toBe(950 * files["untagged.mp3"].length);
  const first = await recording.read(1000, 9000);
  await recording.read(recording.length - 1);
  expect(await recording.read(1000, 9000)).toEqual(first);
});

test("joined files of two rates, and chained Ogg streams, are refused", async () => {
  const joined = (...names: string[]) => openRecording(Buffer.concat(names.map(bytesOf)));
  await expectError(joined("constant.mp3", "untagged.mp3"), "UNSUPPORTED", /changes its sample rate.*ffmpeg/);
  await expectError(joined("vorbis.ogg", "vorbis.ogg"), "UNSUPPORTED", /chain.*ffmpeg/);
});

test("a FLAC file whose header has another rate than its frames is refused", async () => {
  const bytes = bytesOf("stereo.flac");
  bytes[18] ^= 2;
  await expectError(openRecording(bytes), "FORMAT", /differ in sample rate/);
});

test("only a decoder's module can be registered", () => {
  expect(() => registerAudioDecoder({})).toThrow(/expected the module of mpg123-decoder/);
});
