import { execFileSync } from "node:child_process";
import { closeSync, ftruncateSync, openSync, readFileSync, writeSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";
import { GgmlError, openSafetensors } from "ggml-ts/gguf";
import { type AudioSource, openRecording } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { sendFile } from "./mock-hub.js";
import { expectError, scratchFolder, serve, valuesIn } from "./support.js";

const sound = (name: string): string => fileURLToPath(new URL(`../fixtures/speech/sounds/${name}`, import.meta.url));
const rates: Record<string, number> = JSON.parse(readFileSync(sound("rates.json"), "utf8"));
const expected = await openSafetensors(sound("expected.safetensors"));
afterAll(() => expected.close());

/** 16-bit stereo, in the two chunks that every WAV file has. */
const plain = readFileSync(sound("python.wav"));
const [start, format, frames] = [plain.subarray(0, 12), plain.subarray(12, 36), plain.subarray(44)];
const samples = await valuesIn(expected, "python.wav");

function chunk(name: string, contents: Uint8Array | string, size = contents.length): Buffer {
  const header = Buffer.alloc(8, name);
  header.writeUInt32LE(size, 4);
  return Buffer.concat([header, Buffer.from(contents)]);
}

const wav = (...chunks: Uint8Array[]): Buffer => Buffer.concat([start, ...chunks]);
const data = chunk("data", frames);

function patched(file: Buffer, edit: (bytes: Buffer) => void): Buffer {
  const bytes = Buffer.from(file);
  edit(bytes);
  return bytes;
}

async function samplesIn(source: AudioSource): Promise<number[]> {
  const recording = await openRecording(source);
  return [...(await recording.read().finally(() => recording.close()))];
}

test.each(Object.entries(rates))("%s has the samples that libsndfile reads", async (name, sampleRate) => {
  const values = await valuesIn(expected, name);
  expect(await openRecording(readFileSync(sound(name)))).toMatchObject({ sampleRate, length: values.length });
  expect((await samplesIn(sound(name))).map((value) => value + 0)).toEqual(values);
});

test.each([
  ["an odd chunk", wav(format, chunk("note", "odd"), Buffer.of(0), data)],
  ["an odd chunk without its padding", wav(chunk("note", "odd"), format, chunk("LIST", "x"), data)],
  ["a chunk after the data", wav(format, data, chunk("LIST", "INFO"))],
  ["rubbish after the data", wav(format, data, Buffer.alloc(11, 0xff))],
  ["the format after the data", wav(data, format)],
  ["an ID3 tag first", Buffer.concat([Buffer.from("ID3\x04\0\0\0\0\x01\x02"), Buffer.alloc(130), plain])],
  ["sizes of 0", patched(wav(format, chunk("data", frames, 0)), (bytes) => bytes.writeUInt32LE(0, 4))],
  ["a size of 0xFFFFFFFF", wav(format, chunk("data", frames, 0xffffffff))],
  ["arecord's size of 2 GiB", wav(format, chunk("data", frames, 2 ** 31))],
  ["GStreamer's size", wav(format, chunk("data", frames, 0x7fff0000))],
  ["a frame size of 0", patched(plain, (bytes) => bytes.writeUInt16LE(0, 32))],
  ["12 bits in each 16", patched(plain, (bytes) => bytes.writeUInt16LE(12, 34))],
])("a file with %s reads the same", async (_, bytes) => {
  expect(await samplesIn(bytes)).toEqual(samples);
});

test("a last frame that is cut short is left out", async () => {
  expect(await samplesIn(plain.subarray(0, -1))).toEqual(samples.slice(0, -1));
});

test("the chunks after an empty recording are not taken for sound", async () => {
  expect(await samplesIn(wav(format, chunk("data", ""), chunk("LIST", "INFO")))).toEqual([]);
});

test.for([
  ["RF64", 0xffffffff],
  ["RIFF", 0x7ffff000],
  ["RIFF", frames.length],
] as const)("a %s file of over 4 GiB, whose size field has %d, is read to its end", async ([kind, field], { skip }) => {
  if (process.platform === "win32") return skip("files are not sparse by default here");
  const size = 2 ** 32 + frames.length;
  const sizes = patched(Buffer.alloc(28), (bytes) => bytes.writeBigUInt64LE(BigInt(size), 8));
  const header = wav(chunk(kind === "RF64" ? "ds64" : "JUNK", sizes), format, chunk("data", "", field));
  header.write(kind);
  const path = join(scratchFolder(), "long.wav");
  const file = openSync(path, "w");
  writeSync(file, header);
  ftruncateSync(file, header.length + size);
  const end = Buffer.concat([frames, kind === "RF64" ? chunk("LIST", "INFO") : Buffer.of()]);
  writeSync(file, end, 0, end.length, header.length + 2 ** 32);
  closeSync(file);
  const recording = await openRecording(path);
  expect([...(await recording.read(2 ** 30).finally(() => recording.close()))]).toEqual(samples);
});

test("a file can be a URL, a Blob or an ArrayBuffer", async () => {
  for (const source of [pathToFileURL(sound("python.wav")), new Blob([plain]), new Uint8Array(plain).buffer]) {
    expect(await samplesIn(source)).toEqual(samples);
  }
});

const long = wav(format, chunk("data", Buffer.alloc(frames.length * 10_000, frames)));

test("a file that is cut short is refused, unless its size is only a little too large", async () => {
  const rf64 = readFileSync(sound("libsndfile-rf64-pcm_24.wav"));
  const ofThreeGiB = wav(format, chunk("data", frames, 3 * 2 ** 30));
  for (const bytes of [plain.subarray(0, 44), plain.subarray(0, 100), rf64.subarray(0, -60), ofThreeGiB]) {
    await expectError(openRecording(bytes), "FORMAT", /is truncated.*its sound/);
  }
  const message = new RegExp(`has ${long.length - 40_000} bytes, but its sound .* needs at least ${long.length}`);
  await expectError(openRecording(long.subarray(0, -40_000)), "FORMAT", message);
  // As far as SoX's estimate for an MP3 file is off.
  const estimated = patched(long, (bytes) => bytes.writeUInt32LE(long.length - 44 + 822, 40));
  expect(await openRecording(estimated)).toMatchObject({ length: samples.length * 10_000 });
});

test.skipIf(process.platform === "win32")("a pipe may have a scaled placeholder, but not be cut short", async () => {
  const piped = async (bytes: Buffer): Promise<number[]> => {
    const path = join(scratchFolder(), "pipe");
    execFileSync("mkfifo", [path]);
    return (await Promise.all([samplesIn(path), writeFile(path, bytes)]))[0];
  };
  // What SoX writes when it halves the rate and the channels of a stream from ffmpeg.
  expect(await piped(wav(format, chunk("data", frames, 2 ** 30)))).toEqual(samples);
  await expectError(piped(plain.subarray(0, 100)), "FORMAT", /is truncated/);
});

test("a long file is read whole in blocks, or by range from a server", async () => {
  const whole = await (await openRecording(long)).read();
  expect(whole.findIndex((value, i) => value !== samples[i % samples.length])).toBe(-1);
  const ranges: unknown[] = [];
  const origin = await serve((request, response) => {
    ranges.push(request.headers.range);
    sendFile(request, response, long);
  });
  const recording = await openRecording(`${origin}/long.wav`);
  expect([...(await recording.read(recording.length - samples.length))]).toEqual(samples);
  expect(ranges).toEqual(["bytes=0-65535", `bytes=${long.length - frames.length}-${long.length - 1}`]);
});

test("aborting ends a read that waits for a server", async () => {
  const stopping = new AbortController();
  const origin = await serve((request, response) =>
    request.headers.range?.startsWith("bytes=0-") ? sendFile(request, response, long) : stopping.abort(),
  );
  const recording = await openRecording(`${origin}/long.wav`, { signal: stopping.signal });
  await expectError(recording.read(), "ABORTED", /aborted/);
});

test.each([
  "sound.m4a",
  "sound.aac",
  "sound.aiff",
  "sound.webm",
  "sound.w64",
  "sound.wma",
  "sound.caf",
  "sound.au",
  "rifx.wav",
])("%s is refused by its contents, with the command that converts it", async (name) => {
  const message = /not a WAV, MP3, FLAC or Ogg file: it has none of their headers; convert it with .ffmpeg/;
  await expectError(openRecording(readFileSync(sound(name))), "FORMAT", message);
});

test("compressed audio inside a WAV file is refused by its format tag", async () => {
  await expectError(openRecording(sound("mp3.wav")), "UNSUPPORTED", /mp3\.wav is a WAV file .* tag 85, .*PCM.*ffmpeg/);
  await expectError(openRecording(sound("adpcm.wav")), "UNSUPPORTED", /format tag 17, but only /);
});

test.each([
  [/it is empty/, Buffer.of()],
  [/an HTML or XML page/, Buffer.from("<!doctype html>")],
  [/truncated.*its header/, plain.subarray(0, 30)],
  [/truncated.*"data" chunk/, wav(format)],
  [/truncated.*"fmt " chunk/, wav(data)],
  [/no "data" chunk comes before byte 36/, wav(format, Buffer.alloc(100))],
  [/"fmt " chunk has 4 bytes/, wav(chunk("fmt ", "tiny"), data)],
  [/no channels/, patched(plain, (bytes) => bytes.writeUInt16LE(0, 22))],
  [/sample rate must be .* not 0/, patched(plain, (bytes) => bytes.writeUInt32LE(0, 24))],
])("a broken file is refused with %s", async (message, bytes) => {
  await expectError(openRecording(bytes), "FORMAT", message);
});

test("a sample that is not finite is reported with its position", async () => {
  const doubles = readFileSync(sound("libsndfile-wav-double.wav"));
  const ending = (value: number): Buffer => patched(doubles, (bytes) => bytes.writeDoubleLE(value, bytes.length - 8));
  await expectError(samplesIn(ending(Number.NaN)), "NOT_FINITE", /has NaN for sample 32/);
  await expectError(samplesIn(ending(-1e300)), "NOT_FINITE", /has -Infinity for sample 32/);
  const given = { samples: new Float32Array(3000).fill(Number.NaN, 1500), sampleRate: 1000 };
  await expectError(samplesIn(given), "NOT_FINITE", /sample 1500, at 1.500 s/);
});

test("a header with any byte changed, or cut anywhere, gives samples or one of our errors", async () => {
  const file = readFileSync(sound("libsndfile-rf64-pcm_24.wav"));
  for (let at = 0; at < 110; at++) {
    for (const bytes of [
      file.subarray(0, at),
      ...[0, 1, 0xff].map((value) => Buffer.from(file).fill(value, at, at + 1)),
    ]) {
      await samplesIn(bytes).then(
        (values) => expect(values.length).toBeLessThan(bytes.length),
        (error) => expect(error).toBeInstanceOf(GgmlError),
      );
    }
  }
});

test("misuse is explained", async () => {
  const open = (source: unknown, options?: object) => openRecording(source as AudioSource, options);
  await expectError(open(new Float32Array(9)), "ARGUMENT", /\{ samples, sampleRate \}, but got .*Float32Array/);
  await expectError(open(undefined), "ARGUMENT", /but got undefined/);
  await expectError(open({ samples: [0], sampleRate: 8000 }), "ARGUMENT", /must be a Float32Array or an Int16Array/);
  await expectError(open({ samples: new Int16Array(9) }), "ARGUMENT", /sampleRate must be .* not undefined/);
  await expectError(open(plain, { sampleRate: 44.1 }), "ARGUMENT", /not 44.1/);
  await expectError(open(plain, { rate: 8000 }), "ARGUMENT", /no option "rate"/);
  await expectError(open(sound("absent.wav")), "NOT_FOUND", /absent\.wav/);
  const recording = await open(plain);
  await expectError(recording.read(30, 34), "INDEX", /30 to 34 of 33/);
  await recording.close();
  await expectError(recording.read(), "DISPOSED", /closed/);
});
