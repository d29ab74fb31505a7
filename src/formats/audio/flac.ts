// Frames FLAC. A frame does not state its size: it ends where its CRC-16 comes out right and the next header begins.
import { GgmlError } from "../../base/errors.js";
import type { ByteSource } from "../io/byte-source.js";
import { damaged, truncated } from "../messages.js";
import { decoderClass } from "./decoders.js";
import { type BufferedReader, crcTable, decodePackets, type PacketStream, startsWith, viewOf } from "./packets.js";

const [CRC8, CRC16] = [crcTable(8, 0x07), crcTable(16, 0x8005)];
const STREAMINFO_BYTES = 34;
const MAX_HEADER_BYTES = 16;
/** 65,535 samples of 32 bits in 8 channels, stored verbatim, and a margin. */
const MAX_FRAME_BYTES = 2 ** 21 + 2 ** 16;
/** By their codes in a frame's header, where 0 leaves them to STREAMINFO. */
const SAMPLE_RATES = [0, 88200, 176400, 192000, 8000, 16000, 22050, 24000, 32000, 44100, 48000, 96000];
const BIT_DEPTHS = [0, 8, 12, 0, 16, 20, 24, 32];
const SCAN_BYTES = 2 ** 14;

/** The number of samples in the frame whose header is at `at`, or 0 if no valid header is. */
function blockSize(bytes: Uint8Array, at: number): number {
  if (bytes[at] !== 0xff || (bytes[at + 1] & 0xfe) !== 0xf8) return 0;
  const [sizeCode, rateCode] = [bytes[at + 2] >> 4, bytes[at + 2] & 15];
  // The frame's number is coded as UTF-8 is. An unusual size and rate follow it.
  const sizeAt = at + 4 + Math.max(1, Math.clz32(~(bytes[at + 4] << 24)));
  const crcAt = sizeAt + ([6, 7].indexOf(sizeCode) + 1) + (rateCode === 12 ? 1 : rateCode > 12 ? 2 : 0);
  let crc = 0;
  for (let i = at; i < crcAt; i++) crc = CRC8[crc ^ bytes[i]];
  if (crc !== bytes[crcAt] || sizeCode === 0) return 0;
  if (sizeCode === 6) return bytes[sizeAt] + 1;
  if (sizeCode === 7) return 256 * bytes[sizeAt] + bytes[sizeAt + 1] + 1;
  return sizeCode === 1 ? 192 : sizeCode < 6 ? 144 << sizeCode : 1 << sizeCode;
}

/** The size of the frame at the start of `bytes`, or 0 if it does not end there. */
function frameSize(bytes: Uint8Array, endsFile: boolean): number {
  const last = bytes.length - (endsFile ? 0 : MAX_HEADER_BYTES);
  for (let at = 0, crc = 0; at < last; ) {
    crc = ((crc << 8) & 0xffff) ^ CRC16[(crc >> 8) ^ bytes[at++]];
    if (crc !== 0) continue;
    const isBeforeTag = endsFile && ["TAG", "APETAGEX"].some((tag) => startsWith(bytes, tag, at));
    if (at === bytes.length || isBeforeTag || blockSize(bytes, at) > 0) return at;
  }
  return 0;
}

async function* frames(reader: BufferedReader, start: number): AsyncGenerator<Uint8Array, void> {
  const { source } = reader;
  for (let at = start, length = SCAN_BYTES; at < source.size; ) {
    const bytes = await reader.at(at, length);
    if (at > start && blockSize(bytes, 0) === 0) return;
    const endsFile = at + bytes.length === source.size;
    const size = frameSize(bytes, endsFile);
    if (size > 0) {
      yield bytes.subarray(0, size);
      at += size;
    } else if (endsFile || length > MAX_FRAME_BYTES) {
      const reason = `the FLAC frame at byte ${at} fails its checksum; download or copy it again`;
      throw new GgmlError("FORMAT", `${source.label} is truncated or damaged: ${reason}`);
    } else length *= 2;
  }
}

/** @param start The position of "fLaC". */
export async function openFlac(reader: BufferedReader, start: number): Promise<PacketStream> {
  const { source } = reader;
  let at = start + 4;
  // Each metadata block has a flag for the last, a type and a size. STREAMINFO is the first.
  for (let isLast = false; !isLast; ) {
    if (at + 4 > source.size) throw truncated(source, "its metadata", at + 4);
    const header = viewOf(await reader.at(at, 4)).getUint32(0);
    isLast = header >>> 31 === 1;
    at += 4 + (header & 0xffffff);
  }
  if (at > source.size) throw truncated(source, "its metadata", at);
  return flacStream(source, await reader.at(start + 8, STREAMINFO_BYTES), () => frames(reader, at));
}

/** Serves FLAC in Ogg too. */
export async function flacStream(
  source: ByteSource,
  streamInfo: Uint8Array,
  packets: () => AsyncIterable<Uint8Array>,
): Promise<PacketStream> {
  const Decoder = decoderClass("FLAC", source.label);
  if (streamInfo.length < STREAMINFO_BYTES) throw damaged(source, "its STREAMINFO is incomplete");
  const fields = viewOf(streamInfo).getBigUint64(10);
  const [sampleRate, bits, declared] = [fields >> 44n, ((fields >> 36n) & 31n) + 1n, fields % 2n ** 36n].map(Number);
  let length = 0;
  for await (const frame of packets()) {
    // STREAMINFO has no checksum, but frames repeat the usual rates and depths.
    if (
      (SAMPLE_RATES[frame[2] & 15] || sampleRate) !== sampleRate ||
      (BIT_DEPTHS[(frame[3] >> 1) & 7] || bits) !== bits
    ) {
      throw damaged(source, "its frames and its STREAMINFO differ in sample rate or depth");
    }
    length += blockSize(frame, 0);
  }
  // An encoder that writes to a pipe declares 0.
  if (declared !== 0 && declared !== length) {
    const reason = `it has ${length} of its ${declared} samples; download or copy it again`;
    throw new GgmlError("FORMAT", `${source.label} is truncated or damaged: ${reason}`);
  }
  // The package's full scale is the largest positive integer, where ours is one more.
  const gain = 1 - 2 ** (1 - bits);
  return {
    sampleRate,
    skip: 0,
    length,
    decode: () =>
      decodePackets(
        source,
        packets(),
        () => new Decoder(),
        (decoder, frame) => decoder.decodeFrames([frame]),
        gain,
      ),
  };
}
