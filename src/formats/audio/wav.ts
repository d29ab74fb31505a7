import { GgmlError, throwIfAborted } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import { type ByteSource, closingOnFailure, type TransferOptions } from "../io/byte-source.js";
import { drainIfPipe, type FileSource, locateFile, wasPipe } from "../locate.js";
import { damaged, SNIFF_BYTES, truncated, wrongFormat } from "../messages.js";
import { checkFinite, isRate, RATE_RULE, type Track } from "./track.js";

/** More than the longest frame, and few enough to decode within a few milliseconds. */
const PIECE_BYTES = 2 ** 20;

/** The mean of a WAV file's channels. A last frame that is cut short is left out. */
export function openWav(file: FileSource, options: TransferOptions): Promise<Track> {
  return closingOnFailure(async (keep) => {
    const contents = await drainIfPipe(file, options.signal);
    const source = keep(await locateFile(contents, options).open());
    const header = await readWavHeader(source, wasPipe(contents));
    return trackOf(source, header, options.signal);
  });
}

function trackOf(source: ByteSource, header: WavHeader, signal: AbortSignal | undefined): Track {
  const { sampleRate, dataStart, dataBytes } = header;
  const frameBytes = header.channels * header.sampleBytes;
  const pieceFrames = Math.floor(PIECE_BYTES / frameBytes);
  // Closing ends a read that waits for a server. A fault in it is reported when the owner closes the track.
  const interrupt = (): void => void source.close().catch(() => {});
  signal?.addEventListener("abort", interrupt);
  return {
    sampleRate,
    length: Math.floor(dataBytes / frameBytes),
    async fill(target: Float32Array, start: number): Promise<void> {
      const bytes = new Uint8Array(Math.min(target.length, pieceFrames) * frameBytes);
      for (let done = 0; done < target.length; done += pieceFrames) {
        throwIfAborted(signal);
        const piece = target.subarray(done, done + pieceFrames);
        await source.read(bytes.subarray(0, piece.length * frameBytes), dataStart + (start + done) * frameBytes);
        mix(piece, new DataView(bytes.buffer), header);
        checkFinite(source.label, piece, start + done, sampleRate);
        await yieldIfDue();
      }
    },
    close(): Promise<void> {
      signal?.removeEventListener("abort", interrupt);
      return source.close();
    },
  };
}

function mix(target: Float32Array, frames: DataView, { channels, sampleBytes, decode }: WavHeader): void {
  for (let frame = 0, at = 0; frame < target.length; frame++) {
    let sum = 0;
    for (let channel = 0; channel < channels; channel++, at += sampleBytes) sum += decode(frames, at);
    target[frame] = sum / channels;
  }
}

// WAV is "RIFF", a size, "WAVE", and then chunks: a four-letter name, a size, and contents padded to an even length.

interface Format {
  readonly sampleRate: number;
  readonly channels: number;
  readonly sampleBytes: number;
  readonly decode: Decoder;
}

export interface WavHeader extends Format {
  readonly dataStart: number;
  readonly dataBytes: number;
}

interface Chunk {
  readonly name: string;
  readonly start: number;
  readonly size: number;
}

const CHUNK_HEADER = 8;
const ID3_HEADER = 10;
const EXTENSIBLE = 0xfffe;
const [SHORTEST_FORMAT, EXTENSIBLE_FORMAT] = [16, 40];
/** Each chunk can cost a request to a server. */
const MOST_CHUNKS = 1000;
/** A writer that cannot go back to fill in a size leaves 0, or a number just under 2 or 4 GiB. */
const LEAST_PLACEHOLDER = 0x7fff_0000;
const PLACEHOLDER_RANGE = 2 ** 31 - LEAST_PLACEHOLDER;
/** SoX takes ffmpeg's placeholder for a size, and passes it on scaled to the new rate, channels and depth. */
const LEAST_PIPED_PLACEHOLDER = 2 ** 26;
/** Some sizes are a little too large: they count the header, or were estimated from an MP3 file. */
const [LEEWAY_SECONDS, LEEWAY_SHARE] = [0.1, 0.1];

const latin1 = (bytes: Uint8Array): string => String.fromCharCode(...bytes);

/** Fewer bytes, or none, where the file ends first. */
async function bytesAt(source: ByteSource, position: number, length: number): Promise<Uint8Array> {
  const bytes = new Uint8Array(Math.max(0, Math.min(length, source.size - position)));
  if (bytes.length > 0) await source.read(bytes, position);
  return bytes;
}

async function firstChunkPosition(source: ByteSource): Promise<number> {
  const tag = await bytesAt(source, 0, ID3_HEADER);
  const hasId3 = latin1(tag).startsWith("ID3");
  const start = hasId3 ? ID3_HEADER + tag.subarray(6).reduce((size, byte) => 128 * size + byte, 0) : 0;
  const head = await bytesAt(source, start, SNIFF_BYTES);
  if (/^(RIFF|RF64|BW64).{4}WAVE/s.test(latin1(head))) return start + 12;
  throw notWav(source.label, head, hasId3);
}

async function chunkAt(source: ByteSource, position: number): Promise<Chunk | undefined> {
  const bytes = await bytesAt(source, position, CHUNK_HEADER);
  const name = latin1(bytes.subarray(0, 4));
  if (bytes.length < CHUNK_HEADER || !/^[ -~]{4}$/.test(name)) return undefined;
  return { name, start: position + CHUNK_HEADER, size: new DataView(bytes.buffer).getUint32(4, true) };
}

async function positionAfter(source: ByteSource, { start, size }: Chunk): Promise<number> {
  const end = start + size;
  if (size % 2 === 0) return end;
  // Some writers forget the padding.
  return /^(fmt |fact|LIST|data)$/.test(latin1(await bytesAt(source, end, 4))) ? end : end + 1;
}

async function contentsOf(source: ByteSource, { name, start, size }: Chunk, length: number): Promise<DataView> {
  if (size < length) throw damaged(source, `its "${name}" chunk has ${size} bytes, but needs ${length}`);
  if (start + length > source.size) throw truncated(source, "its header", start + length);
  return new DataView((await bytesAt(source, start, length)).buffer);
}

async function readFormat(source: ByteSource, chunk: Chunk): Promise<Format> {
  const view = await contentsOf(source, chunk, SHORTEST_FORMAT);
  const [outerTag, channels, frameBytes, bits] = [0, 2, 12, 14].map((at) => view.getUint16(at, true));
  const sampleRate = view.getUint32(4, true);
  const tag =
    outerTag === EXTENSIBLE ? (await contentsOf(source, chunk, EXTENSIBLE_FORMAT)).getUint16(24, true) : outerTag;
  if (channels === 0) throw damaged(source, "it has no channels");
  // A frame's size tells of samples in wider containers, but some writers give too small a size.
  const sampleBytes = Math.max(Math.ceil(bits / 8), Math.floor(frameBytes / channels));
  const decode = DECODERS[tag]?.[sampleBytes];
  if (decode === undefined) throw unknownCodec(source.label, tag, 8 * sampleBytes);
  if (!isRate(sampleRate)) throw damaged(source, `its sample rate must be ${RATE_RULE}, not ${sampleRate}`);
  return { sampleRate, channels, sampleBytes, decode };
}

/** A size that may be a placeholder, or have overflowed, is believed only if another chunk follows where it ends. */
async function withTrueSize(source: ByteSource, data: Chunk): Promise<Chunk> {
  const rest = { ...data, size: source.size - data.start };
  if (data.size >= rest.size) return rest;
  if (data.size > 0 && data.size < LEAST_PLACEHOLDER && rest.size < 2 ** 32) return data;
  const next = await chunkAt(source, await positionAfter(source, data));
  return next && next.start + next.size <= source.size ? data : rest;
}

function isPlaceholder(size: number, isPiped: boolean): boolean {
  if (isPiped && size >= LEAST_PIPED_PLACEHOLDER) return true;
  return [2 ** 31, 2 ** 32, 2 ** 63, 2 ** 64].some((limit) => Math.abs(size - limit) <= PLACEHOLDER_RANGE);
}

function checkWhole(source: ByteSource, { start, size }: Chunk, format: Format, isPiped: boolean): void {
  const bytesPerSecond = format.sampleRate * format.channels * format.sampleBytes;
  const leeway = Math.min(LEEWAY_SECONDS * bytesPerSecond, LEEWAY_SHARE * size);
  if (start + size - source.size <= leeway || isPlaceholder(size, isPiped)) return;
  throw truncated(source, `its sound of ${(size / bytesPerSecond).toFixed(1)} s`, start + size);
}

export async function readWavHeader(source: ByteSource, isPiped: boolean): Promise<WavHeader> {
  let position = await firstChunkPosition(source);
  let format: Format | undefined;
  let data: Chunk | undefined;
  let longSize: number | undefined;
  let statedSize = 0;
  for (let count = 0; format === undefined || data === undefined; count++) {
    const missing = `"${format ? "data" : "fmt "}" chunk`;
    if (position + CHUNK_HEADER > source.size) throw truncated(source, `its ${missing}`, position + CHUNK_HEADER);
    let chunk = count < MOST_CHUNKS ? await chunkAt(source, position) : undefined;
    if (chunk === undefined) throw damaged(source, `no ${missing} comes before byte ${position}`);
    if (chunk.name === "fmt ") format = await readFormat(source, chunk);
    // RF64 keeps the data's size here, in 64 bits.
    if (chunk.name === "ds64") longSize = Number((await contentsOf(source, chunk, 16)).getBigUint64(8, true));
    if (chunk.name === "data") {
      statedSize = longSize ?? chunk.size;
      chunk = data = await withTrueSize(source, { ...chunk, size: statedSize });
    }
    position = await positionAfter(source, chunk);
  }
  checkWhole(source, { ...data, size: statedSize }, format, isPiped);
  return { ...format, dataStart: data.start, dataBytes: data.size };
}

// The ways in which a WAV file stores one sample.

/** Gives the sample at a byte offset, with full scale at -1 and 1. */
export type Decoder = (view: DataView, at: number) => number;

const [PCM, FLOAT, A_LAW, MU_LAW] = [1, 3, 6, 7];

/** G.711's codes are tiny floats: a sign, three bits of exponent and four of fraction, with some bits inverted. */
function aLaw(view: DataView, at: number): number {
  const code = view.getUint8(at) ^ 0x55;
  const exponent = (code >> 4) & 7;
  const fraction = 2 * (code & 15) + 1;
  const size = exponent === 0 ? fraction : (32 + fraction) << (exponent - 1);
  return (code & 128 ? size : -size) / 2 ** 12;
}

function muLaw(view: DataView, at: number): number {
  const code = view.getUint8(at) ^ 0xff;
  const size = ((2 * (code & 15) + 33) << ((code >> 4) & 7)) - 33;
  return (code & 128 ? -size : size) / 2 ** 13;
}

/** By format tag, and then by the bytes in a sample. One with fewer bits, such as 12 or 20, fills the highest. */
export const DECODERS: Readonly<Record<number, Readonly<Record<number, Decoder | undefined>> | undefined>> = {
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

// Says what a sound file is when it is not a WAV file that can be read.

const CONVERT = "convert it with `ffmpeg -i FILE out.wav`";

/** By their first bytes as Latin-1. */
const CONTAINERS: readonly (readonly [RegExp, string])[] = [
  [/^\xff[\xe2\xe3\xf2\xf3\xfa\xfb]/, "an MP3 file"],
  [/^\xff[\xf0\xf1\xf8\xf9]/, "an AAC file"],
  [/^\xff[\xf4\xf5\xfc\xfd]/, "an MP2 file"],
  [/^fLaC/, "a FLAC file"],
  [/^OggS.*OpusHead/s, "an Ogg Opus file"],
  [/^OggS/, "an Ogg file"],
  [/^.{4}ftyp/s, "an M4A or MP4 file"],
  [/^FORM.{4}AIF[FC]/s, "an AIFF file"],
  [/^\cZE\xdf\xa3.*webm/s, "a WebM file"],
  [/^\cZE\xdf\xa3/, "a Matroska file"],
  [/^RIFF.{4}AVI /s, "an AVI file"],
  [/^RIFX/, "a big-endian RIFX file"],
  [/^riff\.\x91/, "a Wave64 file"],
  [/^0&\xb2u/, "a WMA file"],
  [/^caff/, "a Core Audio (CAF) file"],
  [/^\.snd/, "a Sun AU file"],
  [/^#!AMR/, "an AMR file"],
  [/^NIST_1A/, "a NIST SPHERE file"],
];

/** By a WAV file's format tag. */
const CODECS: Readonly<Record<number, string | undefined>> = {
  2: "Microsoft ADPCM",
  17: "IMA ADPCM",
  49: "GSM 6.10",
  80: "MP2",
  85: "MP3",
  255: "AAC",
  8192: "AC-3",
};

/** `head` is what follows the file's ID3 tag, if it has one. */
export function notWav(label: string, head: Uint8Array, hasId3: boolean): GgmlError {
  const text = String.fromCharCode(...head);
  const what = CONTAINERS.find(([pattern]) => pattern.test(text))?.[1] ?? (hasId3 ? "an MP3 file" : undefined);
  if (what === undefined) return wrongFormat(label, "a WAV file", head);
  return new GgmlError("FORMAT", `${label} is not a WAV file: it is ${what}; ${CONVERT}`);
}

export function unknownCodec(label: string, tag: number, bits: number): GgmlError {
  const what = CODECS[tag] ? `${CODECS[tag]} audio` : `${bits}-bit audio with the format tag ${tag}`;
  return new GgmlError("UNSUPPORTED", `${label} is a WAV file that holds ${what}, which cannot be read; ${CONVERT}`);
}
