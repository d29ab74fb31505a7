import { throwIfAborted } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import { type ByteSource, closingOnFailure, type TransferOptions } from "../io/byte-source.js";
import { drainIfPipe, type FileSource, locateFile, wasPipe } from "../locate.js";
import { checkFinite, type Track } from "./recording.js";
import { readWavHeader, type WavHeader } from "./wav-header.js";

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
