// Turns a stream of compressed packets into a `Track`. A decoder's output depends on all that came before, so it runs
// from the start and only forwards: any range then gives the same samples, in whatever order ranges are read.
import { GgmlError, messageOf, throwIfAborted } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import type { ByteSource } from "../io/byte-source.js";
import { damaged, printable } from "../messages.js";
import type { DecodedAudio, PackageDecoder } from "./decoders.js";
import { checkSamplesFinite, id3TagBytes, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, type Track } from "./track.js";

export interface PacketStream {
  readonly sampleRate: number;
  /** How many decoded samples come before the sound: the encoder's delay. */
  readonly skip: number;
  readonly length: number;
  /** Decodes from the start, in blocks of mono samples. */
  decode(): AsyncGenerator<Float32Array, void>;
}

const BUFFER_BYTES = 2 ** 18;
/** Samples kept for reads that step back, as overlapping windows do: 87 s at 48 kHz. */
const HISTORY_SAMPLES = 2 ** 22;

/** Serves small reads that move forwards, without a system call or a request for each. */
export class BufferedReader {
  readonly source: ByteSource;
  readonly #signal: AbortSignal | undefined;
  #buffer = new Uint8Array();
  #start = 0;

  constructor(source: ByteSource, signal: AbortSignal | undefined) {
    this.source = source;
    this.#signal = signal;
  }

  /** Gives fewer bytes, or none, if the file ends first. They stay valid after later reads. */
  async at(position: number, length: number): Promise<Uint8Array> {
    const end = Math.min(position + length, this.source.size);
    if (end <= position) return new Uint8Array();
    if (position < this.#start || end > this.#start + this.#buffer.length) {
      await yieldIfDue();
      throwIfAborted(this.#signal);
      const buffer = new Uint8Array(Math.min(Math.max(2 * length, BUFFER_BYTES), this.source.size - position));
      await this.source.read(buffer, position);
      [this.#buffer, this.#start] = [buffer, position];
    }
    return this.#buffer.subarray(position - this.#start, end - this.#start);
  }

  /** The position after any ID3v2 tags. */
  async skipId3(position: number): Promise<number> {
    for (let at = position; ; ) {
      const size = id3TagBytes(await this.at(at, 10));
      if (size === 0) return at;
      at += size;
    }
  }
}

export function startsWith(bytes: Uint8Array, text: string, at = 0): boolean {
  for (let i = 0; i < text.length; i++) if (bytes[at + i] !== text.charCodeAt(i)) return false;
  return true;
}

export const viewOf = (bytes: Uint8Array): DataView => new DataView(bytes.buffer, bytes.byteOffset, bytes.length);

/** For a CRC that takes each byte's high bit first. */
export function crcTable(bits: number, polynomial: number): Int32Array {
  return Int32Array.from({ length: 256 }, (_, byte) => {
    let crc = byte << (bits - 8);
    for (let i = 0; i < 8; i++) crc = (crc << 1) ^ ((crc >>> (bits - 1)) & 1 ? polynomial : 0);
    return crc & (2 ** bits - 1);
  });
}

/** Runs packets through a new decoder, and gives the mean of the channels, times `gain`. */
export async function* decodePackets<Packet>(
  source: ByteSource,
  packets: AsyncIterable<Packet>,
  create: () => PackageDecoder,
  decode: (decoder: PackageDecoder, packet: Packet) => DecodedAudio | Promise<DecodedAudio>,
  gain = 1,
): AsyncGenerator<Float32Array, void> {
  try {
    const decoder = create();
    await decoder.ready;
    // The decoder is not freed: its WebAssembly instance is its own, and goes with it.
    for await (const packet of packets) {
      const { channelData, samplesDecoded, errors } = await decode(decoder, packet);
      if (errors.length > 0) throw new Error(errors[0].message);
      const block = new Float32Array(samplesDecoded);
      for (let i = 0; i < block.length; i++) {
        let sum = 0;
        for (const channel of channelData) sum += channel[i];
        block[i] = (sum * gain) / channelData.length;
      }
      yield block;
    }
  } catch (error) {
    throw error instanceof GgmlError ? error : damaged(source, `it cannot be decoded (${printable(messageOf(error))})`);
  }
}

export function trackOfPackets(source: ByteSource, stream: PacketStream, signal: AbortSignal | undefined): Track {
  const { sampleRate, skip, length } = stream;
  if (sampleRate < MIN_SAMPLE_RATE || sampleRate > MAX_SAMPLE_RATE) {
    throw damaged(source, `its sample rate must be from ${MIN_SAMPLE_RATE} to ${MAX_SAMPLE_RATE}, not ${sampleRate}`);
  }
  let blocks: AsyncGenerator<Float32Array, void> | undefined;
  /** The latest blocks, which hold the samples from `first` up to `next`. */
  let [history, first, next]: [Float32Array[], number, number] = [[], 0, 0];

  async function fill(target: Float32Array, start: number): Promise<void> {
    if (blocks === undefined || start < first) [blocks, history, first, next] = [stream.decode(), [], -skip, -skip];
    const copy = (block: Float32Array, position: number): void => {
      const part = block.subarray(Math.max(0, start - position), Math.max(0, start + target.length - position));
      if (part.length > 0) target.set(part, Math.max(0, position - start));
    };
    let position = first;
    for (const block of history) {
      copy(block, position);
      position += block.length;
    }
    while (next < start + target.length) {
      throwIfAborted(signal);
      const { value: block } = await blocks.next();
      if (!block) throw damaged(source, `its sound ends after ${next} samples, of the ${length} that it declares`);
      copy(block, next);
      next += block.length;
      if (block.length > 0) history.push(block);
      while (next - first > HISTORY_SAMPLES) first += (history.shift() as Float32Array).length;
      await yieldIfDue();
    }
    checkSamplesFinite(source.label, target, start, sampleRate);
  }

  // Reads share the decoder, so they take turns. One that fails leaves it spent.
  let lastRead: Promise<void> = Promise.resolve();
  return {
    sampleRate,
    length,
    fill(target: Float32Array, start: number): Promise<void> {
      const read = lastRead.then(() => (target.length > 0 ? fill(target, start) : undefined));
      lastRead = read.catch(() => {
        blocks = undefined;
      });
      return read;
    },
    close(): Promise<void> {
      void lastRead.then(() => ([blocks, history] = [undefined, []]));
      return source.close();
    },
  };
}
