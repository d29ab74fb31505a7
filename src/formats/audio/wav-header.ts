// WAV is "RIFF", a size, "WAVE", and then chunks: a four-letter name, a size, and contents padded to an even length.
import type { ByteSource } from "../io/byte-source.js";
import { damaged, SNIFF_BYTES, truncated } from "../messages.js";
import { DECODERS, type Decoder } from "./encodings.js";
import { notWav, unknownCodec } from "./other-formats.js";
import { isRate, RATE_RULE } from "./recording.js";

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
