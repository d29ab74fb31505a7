// Reads Vorbis, Opus or FLAC from an Ogg file: a series of checksummed pages, each with the packets of one stream.
// A page's granule position counts the samples up to the end of its last packet.
import { GgmlError } from "../../base/errors.js";
import type { ByteSource } from "../io/byte-source.js";
import { damaged, truncated } from "../messages.js";
import { decoderClass } from "./decoders.js";
import { flacStream } from "./flac.js";
import { type BufferedReader, crcTable, decodePackets, type PacketStream, startsWith, viewOf } from "./packets.js";
import { CONVERT_HINT } from "./track.js";

interface Packet {
  readonly bytes: Uint8Array;
  /** Set for the last packet that ends in its page. */
  readonly granule: number | undefined;
}

interface Page {
  readonly serial: number;
  readonly sequence: number;
  readonly flags: number;
  readonly granule: number;
  /** The sizes of the body's segments. One under 255 ends a packet. */
  readonly lacing: Uint8Array;
  readonly body: Uint8Array;
}

const CRC32 = crcTable(32, 0x04c11db7);
const HEADER_BYTES = 27;
const [BEGINS_STREAM, ENDS_STREAM] = [2, 4];
/** The start of each codec's first packet. */
const [VORBIS, OPUS, FLAC] = ["\x01vorbis", "OpusHead", "\x7fFLAC"];
/** Only comments with cover art are larger, and they are not read. */
const MAX_PACKET_BYTES = 2 ** 22;
const OPUS_SAMPLE_RATE = 48000;

async function* pages(reader: BufferedReader, start: number): AsyncGenerator<Page, void> {
  const { source } = reader;
  for (let at = start; ; ) {
    // A recorder that is stopped leaves whole pages, and never marks one as the last.
    if (at === source.size) {
      const reason = `no Ogg page ends its stream; if it is a recording that was stopped, ${CONVERT_HINT}`;
      throw new GgmlError("FORMAT", `${source.label} may be truncated: ${reason}`);
    }
    const take = (length: number): Promise<Uint8Array> => {
      if (at + length > source.size) throw truncated(source, "its next Ogg page", at + length);
      return reader.at(at, length);
    };
    const bodyStart = HEADER_BYTES + (await take(HEADER_BYTES))[26];
    const lacing = (await take(bodyStart)).subarray(HEADER_BYTES);
    const page = await take(lacing.reduce((sum, size) => sum + size, bodyStart));
    const view = viewOf(page);
    if (!startsWith(page, "OggS") || checksum(page) !== view.getInt32(22, true)) {
      throw damaged(source, `the Ogg page at byte ${at} fails its checksum; download or copy it again`);
    }
    const [serial, sequence] = [view.getUint32(14, true), view.getUint32(18, true)];
    const granule = Number(view.getBigInt64(6, true));
    at += page.length;
    if (
      page[5] & ENDS_STREAM &&
      startsWith(await reader.at(at, 4), "OggS") &&
      (await reader.at(at, 6))[5] & BEGINS_STREAM
    ) {
      throw new GgmlError("UNSUPPORTED", `${source.label} has several Ogg streams in a chain; ${CONVERT_HINT}`);
    }
    yield { serial, sequence, flags: page[5], granule, lacing, body: page.subarray(bodyStart) };
  }
}

/** The checksum's own four bytes count as zeros. */
function checksum(page: Uint8Array): number {
  let crc = 0;
  for (let i = 0; i < page.length; i++) crc = (crc << 8) ^ CRC32[(crc >>> 24) ^ (i >= 22 && i < 26 ? 0 : page[i])];
  return crc;
}

/** The packets of the first audio stream, from the one at index `from`. Others, such as video, are passed over. */
async function* packets(reader: BufferedReader, start: number, from: number): AsyncGenerator<Packet, void> {
  const { source } = reader;
  let previous: Page | undefined;
  let [parts, size, index]: [Uint8Array[], number, number] = [[], 0, 0];
  for await (const page of pages(reader, start)) {
    if (previous === undefined && !(page.flags & BEGINS_STREAM)) {
      throw new GgmlError(
        "UNSUPPORTED",
        `${source.label} is an Ogg file without Vorbis, Opus or FLAC; ${CONVERT_HINT}`,
      );
    }
    const isAudio = previous
      ? page.serial === previous.serial
      : [VORBIS, OPUS, FLAC].some((id) => startsWith(page.body, id));
    if (!isAudio) continue;
    // A recording of a broadcast has the headers, and then starts in the middle.
    if (previous && previous.granule > 0 && page.sequence !== previous.sequence + 1) {
      throw damaged(source, `it lacks Ogg page ${previous.sequence + 1}; download or copy it again`);
    }
    previous = page;
    const last = page.lacing.findLastIndex((segment) => segment < 255);
    for (let i = 0, at = 0; i < page.lacing.length; at += page.lacing[i++]) {
      if (size < MAX_PACKET_BYTES) parts.push(page.body.subarray(at, at + page.lacing[i]));
      size += page.lacing[i];
      if (page.lacing[i] === 255) continue;
      if (index++ >= from) yield { bytes: joined(parts), granule: i === last ? page.granule : undefined };
      [parts, size] = [[], 0];
    }
    if (page.flags & ENDS_STREAM) return;
  }
}

function joined(parts: readonly Uint8Array[]): Uint8Array {
  const bytes = new Uint8Array(parts.reduce((sum, part) => sum + part.length, 0));
  for (const [i, part] of parts.entries()) bytes.set(part, 255 * i);
  return bytes;
}

type PacketsFrom = (index: number) => AsyncGenerator<Packet, void>;

/** How a codec with granule positions decodes, once its header packets have been read. */
interface OggCodec extends Omit<PacketStream, "length"> {
  readonly headers: number;
}

export async function openOgg(reader: BufferedReader, start: number): Promise<PacketStream> {
  const { source } = reader;
  const packetsFrom: PacketsFrom = (index) => packets(reader, start, index);
  const packetAt = async (index: number): Promise<Uint8Array> =>
    (await packetsFrom(index).next()).value?.bytes ?? new Uint8Array();
  const head = await packetAt(0);
  if (startsWith(head, FLAC)) {
    return flacStream(source, head.subarray(17), async function* () {
      // No metadata block starts with the first byte of a frame.
      for await (const { bytes } of packetsFrom(1)) if (bytes[0] === 0xff) yield bytes;
    });
  }
  const codec = startsWith(head, OPUS)
    ? opus(source, head, packetsFrom)
    : vorbis(source, head, await packetAt(2), packetsFrom);

  // The first page's position may exceed its samples, if the file was cut from a longer one, or fall short of them, to
  // say how many to drop. The last page's says where the sound ends.
  const blocks = codec.decode();
  let [decoded, end, granules, origin] = [0, 0, 0, 0];
  for await (const { granule } of packetsFrom(codec.headers)) {
    if (granules === 0) decoded += (await blocks.next()).value?.length ?? 0;
    if (granule === undefined) continue;
    if (granules++ === 0) origin = granule - decoded;
    end = granule;
  }
  if (granules === 1) origin = Math.max(0, origin);
  const skip = codec.skip + Math.max(0, -origin);
  const length = Math.max(0, end - origin - skip);
  // No packet holds over 120 ms of Opus or 8,192 samples of Vorbis, and none is smaller than its lacing byte.
  if (length > 8192 * source.size) throw damaged(source, `it declares ${length} samples`);
  return { ...codec, skip, length };
}

function opus(source: ByteSource, head: Uint8Array, packetsFrom: PacketsFrom): OggCodec {
  const Decoder = decoderClass("Opus", source.label);
  const [channels, isMapped] = [head[9], head[18] !== 0];
  if (!channels || head.length < (isMapped ? 21 + channels : 19))
    throw damaged(source, "its Opus header is incomplete");
  const mapping = {
    streamCount: head[19],
    coupledStreamCount: head[20],
    channelMappingTable: [...head.subarray(21, 21 + channels)],
  };
  const create = () => new Decoder({ channels, ...(isMapped && mapping) });
  // The output gain is in 256ths of a decibel.
  const gain = 10 ** (viewOf(head).getInt16(16, true) / (20 * 256));
  return {
    sampleRate: OPUS_SAMPLE_RATE,
    skip: viewOf(head).getUint16(10, true),
    headers: 2,
    decode: () =>
      decodePackets(source, packetsFrom(2), create, (decoder, { bytes }) => decoder.decodeFrames([bytes]), gain),
  };
}

function vorbis(source: ByteSource, head: Uint8Array, setup: Uint8Array, packetsFrom: PacketsFrom): OggCodec {
  const Decoder = decoderClass("Vorbis", source.label);
  if (head.length < 30 || !startsWith(setup, "\x05vorbis")) throw damaged(source, "its Vorbis headers are incomplete");
  // The package takes parsed pages, and reads the two headers from the first that has a packet of sound.
  const pageOf = (data: Uint8Array): object => ({
    data: head,
    codecFrames: [{ data, header: { vorbisSetup: setup } }],
  });
  return {
    sampleRate: viewOf(head).getUint32(12, true),
    skip: 0,
    headers: 3,
    decode: () =>
      decodePackets(
        source,
        packetsFrom(3),
        () => new Decoder(),
        (decoder, { bytes }) => decoder.decodeOggPages(bytes.length > 0 ? [pageOf(bytes)] : []),
      ),
  };
}
