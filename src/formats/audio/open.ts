// Opens an audio file or an array of samples as a mono `Recording`, resampled on request.
import { checkInteger, checkOptions } from "../../base/checks.js";
import { GgmlError, throwIfAborted } from "../../base/errors.js";
import { closingOnFailure, type TransferOptions } from "../io/byte-source.js";
import { drainIfPipe, type FileSource, locateFile, wasPipe } from "../locate.js";
import { describe } from "../messages.js";
import { resampled } from "./resample.js";
import { checkSamplesFinite, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, type Track } from "./track.js";
import { openWav } from "./wav.js";

export { registerAudioDecoder } from "./decoders.js";

/** Mono audio, read by range. */
export interface Recording {
  /** In Hz. */
  readonly sampleRate: number;
  /** The number of samples. */
  readonly length: number;
  /** Returns a new array of the samples in `[start, end)`, by default all, with full scale at -1 and 1. */
  read(start?: number, end?: number): Promise<Float32Array>;
  close(): Promise<void>;
}

/** Mono samples. Floats have full scale at -1 and 1. The array is not copied, so do not change it while in use. */
export interface Samples {
  readonly samples: Float32Array | Int16Array;
  readonly sampleRate: number;
}

/** A WAV, MP3, FLAC or Ogg file, in any form that `openGguf` takes, or samples with their rate. */
export type AudioSource = FileSource | Samples;

export interface RecordingOptions extends TransferOptions {
  /** Resamples to this rate, in Hz. The default is the recording's own. */
  readonly sampleRate?: number;
}

/**
 * Opens a recording and downmixes it to mono by averaging its channels. Only the ranges that are read come into memory.
 * The signal also applies to every later read.
 * @example const recording = await openRecording("talk.wav", { sampleRate: 16000 });
 */
export async function openRecording(source: AudioSource, options: RecordingOptions = {}): Promise<Recording> {
  const { sampleRate, signal, onProgress } = checkOptions(options, ["sampleRate", "signal", "onProgress"]);
  throwIfAborted(signal);
  if (sampleRate !== undefined) checkInteger("sampleRate", sampleRate, MIN_SAMPLE_RATE, MAX_SAMPLE_RATE);
  const track = isFile(source) ? await openFile(source, { signal, onProgress }) : trackOfSamples(source);
  return recordingOf(resampled(track, sampleRate ?? track.sampleRate, signal), signal);
}

function openFile(file: FileSource, options: TransferOptions): Promise<Track> {
  const { signal } = options;
  return closingOnFailure(async (keep) => {
    const contents = await drainIfPipe(file, signal);
    const source = keep(await locateFile(contents, options).open());
    const track =
      (await openWav(source, wasPipe(contents), signal)) ??
      (await (await import("./compressed.js")).openCompressed(source, signal));
    // Closing the source cancels a pending HTTP read. If closing fails, the error surfaces when the track is closed.
    const interrupt = (): void => void source.close().catch(() => {});
    signal?.addEventListener("abort", interrupt);
    const close = (): Promise<void> => {
      signal?.removeEventListener("abort", interrupt);
      return track.close();
    };
    return { ...track, close };
  });
}

/** Unlike `instanceof`, this also identifies arrays from another realm. */
const typeTagOf = (value: unknown): string => Object.prototype.toString.call(value).slice(8, -1);

function isFile(source: AudioSource): source is FileSource {
  if (typeof source === "string" || source instanceof URL || source instanceof Blob) return true;
  return /^(Uint8Array|(Shared)?ArrayBuffer)$/.test(typeTagOf(source));
}

function trackOfSamples(source: Samples): Track {
  if (source?.samples === undefined) {
    const expected = "an audio file (a path, a URL, a Blob or bytes) or { samples, sampleRate }";
    throw new GgmlError("ARGUMENT", `expected ${expected}, but got ${describe(source)}`);
  }
  const { samples, sampleRate } = source;
  if (!/^(Float32|Int16)Array$/.test(typeTagOf(samples))) {
    throw new GgmlError("ARGUMENT", `samples must be a Float32Array or an Int16Array, not ${describe(samples)}`);
  }
  checkInteger("sampleRate", sampleRate, MIN_SAMPLE_RATE, MAX_SAMPLE_RATE);
  const scale = typeTagOf(samples) === "Int16Array" ? 2 ** -15 : 1;
  return {
    sampleRate,
    length: samples.length,
    async fill(target: Float32Array, start: number): Promise<void> {
      for (let i = 0; i < target.length; i++) target[i] = samples[start + i] * scale;
      checkSamplesFinite("the recording", target, start, sampleRate);
    },
    async close(): Promise<void> {},
  };
}

function recordingOf(track: Track, signal: AbortSignal | undefined): Recording {
  const { sampleRate, length } = track;
  let isClosed = false;
  return {
    sampleRate,
    length,
    async read(start: number = 0, end: number = length): Promise<Float32Array> {
      if (isClosed) throw new GgmlError("DISPOSED", "the recording has been closed");
      throwIfAborted(signal);
      if (!(Number.isInteger(start) && Number.isInteger(end) && start >= 0 && start <= end && end <= length)) {
        throw new GgmlError("INDEX", `cannot read samples ${describe(start)} to ${describe(end)} of ${length}`);
      }
      const samples = allocate(end - start);
      await track.fill(samples, start);
      return samples;
    },
    close(): Promise<void> {
      isClosed = true;
      return track.close();
    },
  };
}

function allocate(length: number): Float32Array {
  try {
    return new Float32Array(length);
  } catch (cause) {
    throw new GgmlError("OUT_OF_MEMORY", `cannot hold ${length} samples at once; read a range at a time`, { cause });
  }
}
