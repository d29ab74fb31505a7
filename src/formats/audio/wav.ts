// Decodes WAV files (RIFF, RF64 and BW64) with PCM, IEEE float or G.711 samples.
//
// A file is "RIFF", a size, "WAVE", and then chunks, each a FourCC, a size, and a payload padded to an even length.
// Writers often get the sizes wrong, above all when they stream, so the data chunk's is checked against the file's.
import { GgmlError, throwIfAborted } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import type { ByteSource } from "../io/byte-source.js";
import { damaged, truncated } from "../messages.js";
import {
  CONVERT_HINT,
  checkSamplesFinite,
  id3TagBytes,
  MAX_SAMPLE_RATE,
  MIN_SAMPLE_RATE,
  type Track,
} from "./track.js";

interface WavFormat {
  readonly sampleRate: number;
  readonly channels: number;
  readonly sampleBytes: number;
  readonly decode: SampleDecoder;
}

interface WavHeader extends WavFormat {
  readonly dataStart: number;
  readonly dataBytes: number;
}

interface RiffChunk {
  readonly name: string;
  readonly start: number;
  readonly size: number;
}

/** Decodes the sample at a byte offset, with full scale at -1 and 1. */
type SampleDecoder = (view: DataView, at: number) => number;

/** Larger than the largest frame, and small enough to decode in a few milliseconds. */
const BLOCK_BYTES = 2 ** 20;

const RIFF_HEADER_BYTES = 12;
const CHUNK_HEADER_BYTES = 8;
const [MIN_FMT_BYTES, EXTENSIBLE_FMT_BYTES] = [16, 40];
/** Each chunk can cost a request to a server. */
const MAX_CHUNKS = 1000;
/** A streaming writer cannot seek back to fill in a size, so it leaves a placeholder: 0, or just under 2 or 4 GiB. */
const MIN_PLACEHOLDER = 0x7fff_0000;
const PLACEHOLDER_RANGE = 2 ** 31 - MIN_PLACEHOLDER;
/** SoX takes ffmpeg's placeholder for a real size, and scales it to the new rate, channel count and bit depth. */
const MIN_PIPED_PLACEHOLDER = 2 ** 26;
/** Some sizes are slightly too large, because they include the header or were estimated from an MP3 file. */
const [TOLERANCE_SECONDS, TOLERANCE_FRACTION] = [0.1, 0.1];

const latin1 = (bytes: Uint8Array): string => String.fromCharCode(...bytes);

/** Format tags. WAVE_FORMAT_EXTENSIBLE has the real tag at the start of its sub-format GUID. */
const [PCM, FLOAT, A_LAW, MU_LAW, EXTENSIBLE] = [1, 3, 6, 7, 0xfffe];

/** By format tag, then by bytes per sample. A sample of fewer bits, such as 12 or 20, occupies the high bits. */
const DECODERS: Readonly<Record<number, Readonly<Record<number, SampleDecoder | undefined>> | undefined>> = {
  [PCM]: {
    1: (view: DataView, at: number): number => (view.getUint8(at) - 128) / 2 ** 7,
    2: (view: DataView, at: number): number => view.getInt16(at, true) / 2 ** 15,
    3: (view: DataView, at: number): number => ((view.getInt16(at + 1, true) << 8) | view.getUint8(at)) / 2 ** 23,
    4: (view: DataView, at: number): number => view.getInt32(at, true) / 2 ** 31,
  },
  [FLOAT]: {
    4: (view: DataView, at: number): number => view.getFloat32(at, true),
    8: (view: DataView, at: number): number => view.getFloat64(at, true),
  },
  [A_LAW]: { 1: aLaw },
  [MU_LAW]: { 1: muLaw },
};

/** Opens a WAV file as the mean of its channels, dropping an incomplete last frame. Undefined for any other format. */
export async function openWav(
  source: ByteSource,
  isPiped: boolean,
  signal: AbortSignal | undefined,
): Promise<Track | undefined> {
  // Some taggers put an ID3 tag before the RIFF header.
  const start = id3TagBytes(await bytesAt(source, 0, RIFF_HEADER_BYTES));
  if (!/^(RIFF|RF64|BW64).{4}WAVE/s.test(latin1(await bytesAt(source, start, RIFF_HEADER_BYTES)))) return undefined;
  return trackOf(source, await readWavHeader(source, start + RIFF_HEADER_BYTES, isPiped), signal);
}

function trackOf(source: ByteSource, header: WavHeader, signal: AbortSignal | undefined): Track {
  const { sampleRate, dataStart, dataBytes } = header;
  const frameBytes = header.channels * header.sampleBytes;
  const blockFrames = Math.floor(BLOCK_BYTES / frameBytes);
  return {
    sampleRate,
    length: Math.floor(dataBytes / frameBytes),
    async fill(target: Float32Array, start: number): Promise<void> {
      const bytes = new Uint8Array(Math.min(target.length, blockFrames) * frameBytes);
      for (let done = 0; done < target.length; done += blockFrames) {
        throwIfAborted(signal);
        const block = target.subarray(done, done + blockFrames);
        await source.read(bytes.subarray(0, block.length * frameBytes), dataStart + (start + done) * frameBytes);
        downmix(block, new DataView(bytes.buffer), header);
        checkSamplesFinite(source.label, block, start + done, sampleRate);
        await yieldIfDue();
      }
    },
    close: (): Promise<void> => source.close(),
  };
}

function downmix(target: Float32Array, frames: DataView, { channels, sampleBytes, decode }: WavHeader): void {
  for (let frame = 0, at = 0; frame < target.length; frame++) {
    let sum = 0;
    for (let channel = 0; channel < channels; channel++, at += sampleBytes) sum += decode(frames, at);
    target[frame] = sum / channels;
  }
}

async function readWavHeader(source: ByteSource, firstChunk: number, isPiped: boolean): Promise<WavHeader> {
  let position = firstChunk;
  let format: WavFormat | undefined;
  let data: RiffChunk | undefined;
  let ds64Size: number | undefined;
  let statedSize = 0;
  for (let count = 0; format === undefined || data === undefined; count++) {
    const missing = `"${format ? "data" : "fmt "}" chunk`;
    const headerEnd = position + CHUNK_HEADER_BYTES;
    if (headerEnd > source.size) throw truncated(source, `its ${missing}`, headerEnd);
    let chunk = count < MAX_CHUNKS ? await chunkAt(source, position) : undefined;
    if (chunk === undefined) throw damaged(source, `no ${missing} comes before byte ${position}`);
    if (chunk.name === "fmt ") format = await readFormat(source, chunk);
    // RF64 keeps the data's size here, in 64 bits.
    if (chunk.name === "ds64") ds64Size = Number((await readPayload(source, chunk, 16)).getBigUint64(8, true));
    if (chunk.name === "data") {
      statedSize = ds64Size ?? chunk.size;
      chunk = data = await withActualSize(source, { ...chunk, size: statedSize });
    }
    position = await positionAfter(source, chunk);
  }
  checkNotTruncated(source, { ...data, size: statedSize }, format, isPiped);
  return { ...format, dataStart: data.start, dataBytes: data.size };
}

async function chunkAt(source: ByteSource, position: number): Promise<RiffChunk | undefined> {
  const bytes = await bytesAt(source, position, CHUNK_HEADER_BYTES);
  const name = latin1(bytes.subarray(0, 4));
  if (bytes.length < CHUNK_HEADER_BYTES || !/^[ -~]{4}$/.test(name)) return undefined;
  return { name, start: position + CHUNK_HEADER_BYTES, size: new DataView(bytes.buffer).getUint32(4, true) };
}

async function positionAfter(source: ByteSource, { start, size }: RiffChunk): Promise<number> {
  const end = start + size;
  if (size % 2 === 0) return end;
  // Some writers forget the padding.
  return /^(fmt |fact|LIST|data)$/.test(latin1(await bytesAt(source, end, 4))) ? end : end + 1;
}

async function readPayload(source: ByteSource, { name, start, size }: RiffChunk, length: number): Promise<DataView> {
  if (size < length) throw damaged(source, `its "${name}" chunk has ${size} bytes, but needs ${length}`);
  if (start + length > source.size) throw truncated(source, "its header", start + length);
  return new DataView((await bytesAt(source, start, length)).buffer);
}

async function readFormat(source: ByteSource, chunk: RiffChunk): Promise<WavFormat> {
  const view = await readPayload(source, chunk, MIN_FMT_BYTES);
  const [outerTag, channels, frameBytes, bits] = [0, 2, 12, 14].map((at) => view.getUint16(at, true));
  const sampleRate = view.getUint32(4, true);
  const tag =
    outerTag === EXTENSIBLE ? (await readPayload(source, chunk, EXTENSIBLE_FMT_BYTES)).getUint16(24, true) : outerTag;
  if (channels === 0) throw damaged(source, "it has no channels");
  // The block alignment reveals samples in wider containers, but some writers give too small a value.
  const sampleBytes = Math.max(Math.ceil(bits / 8), Math.floor(frameBytes / channels));
  const decode = DECODERS[tag]?.[sampleBytes];
  if (decode === undefined) {
    // A compressed format's frame is a whole packet, which says nothing of its samples.
    const depth = tag in DECODERS ? ` and ${8 * sampleBytes}-bit samples` : "";
    const found = `${source.label} is a WAV file with the format tag ${tag}${depth}`;
    const supported = "8- to 32-bit PCM, 32- or 64-bit floats, A-law and mu-law";
    throw new GgmlError("UNSUPPORTED", `${found}, but only ${supported} can be read; ${CONVERT_HINT}`);
  }
  if (sampleRate < MIN_SAMPLE_RATE || sampleRate > MAX_SAMPLE_RATE) {
    throw damaged(source, `its sample rate must be from ${MIN_SAMPLE_RATE} to ${MAX_SAMPLE_RATE}, not ${sampleRate}`);
  }
  return { sampleRate, channels, sampleBytes, decode };
}

/** A size that may be a placeholder, or may have overflowed, is trusted only if a valid chunk starts where it ends. */
async function withActualSize(source: ByteSource, data: RiffChunk): Promise<RiffChunk> {
  const rest = { ...data, size: source.size - data.start };
  if (data.size >= rest.size) return rest;
  if (data.size > 0 && data.size < MIN_PLACEHOLDER && rest.size < 2 ** 32) return data;
  const next = await chunkAt(source, await positionAfter(source, data));
  return next && next.start + next.size <= source.size ? data : rest;
}

function checkNotTruncated(source: ByteSource, { start, size }: RiffChunk, format: WavFormat, isPiped: boolean): void {
  const bytesPerSecond = format.sampleRate * format.channels * format.sampleBytes;
  const tolerance = Math.min(TOLERANCE_SECONDS * bytesPerSecond, TOLERANCE_FRACTION * size);
  if (start + size - source.size <= tolerance || isPlaceholder(size, isPiped)) return;
  throw truncated(source, `its sound of ${(size / bytesPerSecond).toFixed(1)} s`, start + size);
}

function isPlaceholder(size: number, isPiped: boolean): boolean {
  if (isPiped && size >= MIN_PIPED_PLACEHOLDER) return true;
  return [2 ** 31, 2 ** 32, 2 ** 63, 2 ** 64].some((limit) => Math.abs(size - limit) <= PLACEHOLDER_RANGE);
}

/** Returns fewer bytes, or none, if the file ends first. */
async function bytesAt(source: ByteSource, position: number, length: number): Promise<Uint8Array> {
  const bytes = new Uint8Array(Math.max(0, Math.min(length, source.size - position)));
  if (bytes.length > 0) await source.read(bytes, position);
  return bytes;
}

/** G.711 codes are 8-bit floats: a sign, three exponent bits and four mantissa bits, with some bits inverted. */
function aLaw(view: DataView, at: number): number {
  const code = view.getUint8(at) ^ 0x55;
  const exponent = (code >> 4) & 7;
  const mantissa = 2 * (code & 15) + 1;
  const size = exponent === 0 ? mantissa : (32 + mantissa) << (exponent - 1);
  return (code & 128 ? size : -size) / 2 ** 12;
}

function muLaw(view: DataView, at: number): number {
  const code = view.getUint8(at) ^ 0xff;
  const size = ((2 * (code & 15) + 33) << ((code >> 4) & 7)) - 33;
  return (code & 128 ? -size : size) / 2 ** 13;
}
