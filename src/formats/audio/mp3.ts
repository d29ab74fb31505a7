// Frames MPEG audio of layers I to III. The format has no container and no total length: each frame's header gives its
// size, so opening a file walks them all.
import { GgmlError } from "../../base/errors.js";
import { damaged, truncated } from "../messages.js";
import { decoderClass } from "./decoders.js";
import { type BufferedReader, decodePackets, type PacketStream, startsWith, viewOf } from "./packets.js";
import { CONVERT_HINT } from "./track.js";

interface FrameHeader {
  readonly sampleRate: number;
  readonly samples: number;
  readonly bytes: number;
  /** Where a Xing tag would be: after the header and the side information. */
  readonly tagOffset: number;
}

/** In kbit/s, from index 1. For MPEG-1 by layer, and then for MPEG-2 and 2.5: layer I, and the other two. */
const BIT_RATES = [
  [32, 64, 96, 128, 160, 192, 224, 256, 288, 320, 352, 384, 416, 448],
  [32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384],
  [32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320],
  [32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256],
  [8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160],
];
const SAMPLE_RATES = [44100, 48000, 32000];
/** A layer III decoder's own delay, in samples, which the LAME tag leaves out. */
const DECODER_DELAY = 529;
/** ID3v1, APE and Lyrics3 tags follow the last frame. */
const TRAILING_TAGS = ["TAG", "APETAGEX", "LYRICSBEGIN"];
const MAX_PADDING_BYTES = 2 ** 14;
const ID3V1_BYTES = 128;
const APE_HEADER_BYTES = 32;

function parseHeader(bytes: Uint8Array): FrameHeader | undefined {
  if (bytes.length < 4 || bytes[0] !== 0xff || bytes[1] < 0xe0) return undefined;
  const [version, layer] = [(bytes[1] >> 3) & 3, 4 - ((bytes[1] >> 1) & 3)];
  const isMpeg1 = version === 3;
  const bitRate = BIT_RATES[isMpeg1 ? layer - 1 : layer === 1 ? 3 : 4][(bytes[2] >> 4) - 1];
  const sampleRate = SAMPLE_RATES[(bytes[2] >> 2) & 3] / [4, Number.NaN, 2, 1][version];
  if (layer === 4 || !bitRate || !sampleRate) return undefined;
  const samples = layer === 1 ? 384 : layer === 3 && !isMpeg1 ? 576 : 1152;
  const slot = layer === 1 ? 4 : 1;
  const slots = Math.floor((125 * samples * bitRate) / (slot * sampleRate)) + ((bytes[2] >> 1) & 1);
  const isMono = bytes[3] >> 6 === 3;
  return { sampleRate, samples, bytes: slot * slots, tagOffset: 4 + (isMpeg1 ? (isMono ? 17 : 32) : isMono ? 9 : 17) };
}

/** The position after any tags and padding, which also come between the parts of files that were joined. */
async function skipTags(reader: BufferedReader, position: number): Promise<number> {
  for (let at = position; ; ) {
    at = await reader.skipId3(at);
    const bytes = await reader.at(at, 4096);
    if (startsWith(bytes, "TAG") && parseHeader(await reader.at(await reader.skipId3(at + ID3V1_BYTES), 4))) {
      at += ID3V1_BYTES;
    } else if (startsWith(bytes, "APETAGEX") && bytes.length >= APE_HEADER_BYTES && bytes[23] & 0x20) {
      at += APE_HEADER_BYTES + viewOf(bytes).getUint32(12, true);
    } else if (bytes[0] === 0) {
      const zeros = bytes.findIndex((byte) => byte !== 0);
      at += zeros < 0 ? bytes.length : zeros;
    } else return at;
  }
}

/** Other data can look like one header, so the frame must also end where another or the file does. */
export async function isMp3(reader: BufferedReader): Promise<boolean> {
  const start = await skipTags(reader, 0);
  const header = parseHeader(await reader.at(start, 4));
  if (header === undefined) return false;
  const after = await reader.at(start + header.bytes, 4);
  return after.length < 4 || parseHeader(after)?.sampleRate === header.sampleRate;
}

async function* frames(reader: BufferedReader, start: number): AsyncGenerator<Uint8Array, void> {
  const { source } = reader;
  let first: FrameHeader | undefined;
  for (let at = start; at < source.size; ) {
    const header = parseHeader(await reader.at(at, 4));
    if (header === undefined) {
      const after = await skipTags(reader, at);
      const rest = await reader.at(after, 16);
      // Zeros between frames, or very many after them, are a hole where a download failed.
      const isBlank = (await reader.at(at, 1))[0] === 0;
      const isEnd = rest.length === 0 || TRAILING_TAGS.some((tag) => startsWith(rest, tag));
      if (isEnd && !(isBlank && after - at > MAX_PADDING_BYTES)) return;
      if (at + 4 > source.size) throw truncated(source, "its last frame", at + 4);
      if (after === at || isBlank) {
        throw damaged(source, `there is no MP3 frame at byte ${at}; to salvage the rest, ${CONVERT_HINT}`);
      }
      at = after;
      continue;
    }
    first ??= header;
    if (header.sampleRate !== first.sampleRate || header.samples !== first.samples) {
      throw new GgmlError("UNSUPPORTED", `${source.label} changes its sample rate at byte ${at}; ${CONVERT_HINT}`);
    }
    if (at + header.bytes > source.size) throw truncated(source, "its last frame", at + header.bytes);
    yield await reader.at(at, header.bytes);
    at += header.bytes;
  }
}

/** What a first frame without sound declares: the number of frames after it, and the samples to cut from each end. */
function parseTag(frame: Uint8Array, { tagOffset }: FrameHeader): { count: number; cuts: number[] } | undefined {
  const view = viewOf(frame);
  if (startsWith(frame, "VBRI", 36) && frame.length >= 54) return { count: 0, cuts: [0, 0] };
  if (!["Xing", "Info"].some((name) => startsWith(frame, name, tagOffset))) return undefined;
  // Flags say which of the frame count, the byte count, the seek table and the quality are there.
  const flags = frame[tagOffset + 7];
  const lame = [4, 4, 100, 4].reduce((at, size, bit) => at + ((flags >> bit) & 1) * size, tagOffset + 8);
  const count = flags & 1 && frame.length >= tagOffset + 12 ? view.getUint32(tagOffset + 8) : 0;
  const hasDelay = frame.length >= lame + 24 && ["LAME", "Lavf", "Lavc"].some((name) => startsWith(frame, name, lame));
  if (!hasDelay) return { count, cuts: [0, 0] };
  const delays = view.getUint32(lame + 20);
  return { count, cuts: [((delays >> 12) & 0xfff) + DECODER_DELAY, Math.max(0, (delays & 0xfff) - DECODER_DELAY)] };
}

export async function openMp3(reader: BufferedReader): Promise<PacketStream> {
  const { source } = reader;
  const Decoder = decoderClass("MP3", source.label);
  const position = await skipTags(reader, 0);
  const header = parseHeader(await reader.at(position, 4)) as FrameHeader;
  if (position + header.bytes > source.size) throw truncated(source, "its first frame", position + header.bytes);
  const tag = parseTag(await reader.at(position, header.bytes), header);
  const start = position + (tag ? header.bytes : 0);
  let count = 0;
  for await (const _ of frames(reader, start)) count++;
  // Some encoders count the tag's own frame.
  if (tag && count < tag.count - (tag.cuts[0] > 0 ? 0 : 1)) {
    const reason = `it has ${count} of its ${tag.count} frames; download or copy it again`;
    throw new GgmlError("FORMAT", `${source.label} is truncated or damaged: ${reason}`);
  }
  const [skip, padding] = tag?.cuts ?? [0, 0];
  return {
    sampleRate: header.sampleRate,
    skip,
    length: Math.max(0, count * header.samples - skip - (count === tag?.count ? padding : 0)),
    decode: () =>
      decodePackets(
        source,
        frames(reader, start),
        () => new Decoder({ enableGapless: false }),
        (decoder, frame) => decoder.decodeFrames([frame]),
      ),
  };
}
