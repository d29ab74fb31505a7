// Speech recognition with a CTC model. Attention and the norms need a whole input at once, so a long recording runs in
// overlapping windows, whose logits are stitched together within each overlap and then decoded (ctc.ts).
import { checkFinite } from "../../base/checks.js";
import { systemMemory } from "../../base/host/system.js";
import type { Recording } from "../../formats/audio/open.js";
import type { Config } from "../../formats/transformers/config.js";
import { GgmlError, type Program, type Tensor, zeros } from "../../index.js";
import type { SpeechNetwork } from "../architecture.js";
import type { LoadedNetwork } from "../load.js";
import { type Alphabet, bestLetters, CtcDecoder, CtcSegmenter, seamBetween } from "./ctc.js";
import type { RecognitionRequest, Recognizer } from "./recognizer.js";
import { WHISPER_OPTIONS } from "./transcript.js";

const DEFAULT_WINDOW_SECONDS = 30;

export interface CtcFiles {
  readonly sampleRate: number;
  /** Whether the samples are shifted and scaled to a mean of 0 and a variance of 1. */
  readonly normalizes: boolean;
  readonly alphabet: Alphabet;
}

/** The settings for padding are ignored, since a recording is never padded. */
export function readPreprocessing(config: Config): Omit<CtcFiles, "alphabet"> {
  config.choice("feature_size", [1], 1);
  return { sampleRate: config.count("sampling_rate", 16_000), normalizes: config.flag("do_normalize", true) };
}

export class CtcRecognizer implements Recognizer {
  readonly sampleRate: number;
  readonly frameSeconds: number;
  readonly letters: readonly string[];
  readonly languages: readonly string[] = Object.freeze([]);
  readonly forward: Program<{ samples: Tensor }, Tensor>;
  readonly #architecture: string;
  readonly #network: SpeechNetwork;
  readonly #alphabet: Alphabet;
  readonly #normalizes: boolean;
  #isDisposed = false;

  constructor({ device, architecture, network }: LoadedNetwork<SpeechNetwork>, files: CtcFiles) {
    const { sampleRate, normalizes, alphabet } = files;
    this.sampleRate = sampleRate;
    this.frameSeconds = network.frameStep / sampleRate;
    const length = network.logits(zeros([network.frameLength + sampleRate])).shape[1];
    this.letters = Object.freeze(Array.from({ length }, (_, id) => alphabet.letters.get(id) ?? alphabet.unknown));
    this.forward = device.compile(({ samples }: { samples: Tensor }) => network.logits(samples));
    this.#architecture = architecture;
    this.#network = network;
    this.#alphabet = alphabet;
    this.#normalizes = normalizes;
  }

  prepare(request: RecognitionRequest): ReturnType<Recognizer["prepare"]> {
    const refused = WHISPER_OPTIONS.find((name) => request[name] !== undefined);
    if (refused) {
      const reason = `${this.#architecture} is a CTC model, which only takes each frame's best letter`;
      throw new GgmlError("UNSUPPORTED", `the option ${refused} is for Whisper; ${reason}`);
    }
    const run = this.prepareLogits(request);
    return async (recording, { text, segment, progress }) => {
      const { timestamps } = request;
      const decoder = new CtcDecoder(this.#alphabet);
      const segmenter =
        timestamps && new CtcSegmenter(this.#alphabet, this.frameSeconds, timestamps === "word", segment);
      await run(recording, progress, (logits) => {
        const frames = bestLetters(logits, this.letters);
        text(decoder.push(frames));
        segmenter?.push(frames);
      });
      text(decoder.end());
      segmenter?.end();
      return undefined;
    };
  }

  /** As `prepare`, for a function that passes the logits of every frame to `onLogits` once, in order. */
  prepareLogits({
    windowSeconds = DEFAULT_WINDOW_SECONDS,
    signal,
  }: RecognitionRequest): (
    recording: Recording,
    onProgress: (fraction: number) => void,
    onLogits: (logits: Float32Array) => void,
  ) => Promise<void> {
    const { sampleRate, letters } = this;
    const [network, alphabet] = [this.#network, this.#alphabet];
    checkFinite("windowSeconds", windowSeconds, 1);
    const framesIn = (samples: number): number =>
      Math.max(0, Math.floor((samples - network.frameLength) / network.frameStep) + 1);

    return async (recording, onProgress, onLogits) => {
      const frames = framesIn(recording.length);
      let earlier = { start: 0, logits: new Float32Array() as Float32Array };
      for (const { start, end, handover } of windowsOver(frames, framesIn(windowSeconds * sampleRate) || 1)) {
        // Samples after the last frame count in the norms, so a recording that fits one window keeps them.
        const last = end - start === frames ? recording.length : (end - 1) * network.frameStep + network.frameLength;
        if (start === 0 && windowSeconds > DEFAULT_WINDOW_SECONDS) await this.#checkMemory(last);
        const logits = await this.#windowLogits(recording, start * network.frameStep, last, signal);
        if (logits.length !== (end - start) * letters.length) {
          const problem = `gave ${logits.length / letters.length} frames, but its frameLength and frameStep mean ${end - start}`;
          throw new GgmlError("SHAPE", `the ${this.#architecture} network ${problem}`);
        }
        const between = (from: number, to: number): Float32Array =>
          logits.subarray((from - start) * letters.length, (to - start) * letters.length);

        const settled = between(earlier.start, handover.start);
        const candidates = [earlier.logits, settled.subarray(0, earlier.logits.length)];
        const seam = seamBetween(bestLetters(candidates[0], letters), bestLetters(candidates[1], letters), alphabet);
        settled.set(earlier.logits.subarray(0, seam * letters.length));
        earlier = { start: handover.start, logits: between(handover.start, handover.end) };
        onLogits(settled);
        onProgress(handover.start / frames);
      }
    };
  }

  dispose(): Promise<void> {
    this.#isDisposed = true;
    return this.forward.dispose();
  }

  /** Reading and resampling a window of hours would take minutes, only for its run to be refused. */
  async #checkMemory(length: number): Promise<void> {
    const { total } = systemMemory();
    const fits =
      4 * length <= Math.min(total, 2 ** 32) &&
      (await this.forward.explain({ samples: new Float32Array(length) })).arenaBytes <= total;
    if (fits) return;
    const problem = `a window of ${Math.round(length / this.sampleRate)} s needs more than the ${total} bytes of memory`;
    throw new GgmlError("OUT_OF_MEMORY", `${problem}; lower windowSeconds`);
  }

  async #windowLogits(recording: Recording, start: number, end: number, signal?: AbortSignal): Promise<Float32Array> {
    const samples = await recording.read(start, end);
    if (this.#normalizes) normalize(samples);
    if (this.#isDisposed) throw new GgmlError("DISPOSED", "the model has been disposed of");
    return (await this.forward.run({ samples }, { signal })).data as Float32Array;
  }
}

/** In double precision, since a float file's samples can be too large to square in f32. */
function normalize(samples: Float32Array): void {
  let [sum, squares] = [0, 0];
  for (let i = 0; i < samples.length; i++) sum += samples[i];
  const mean = sum / samples.length;
  for (let i = 0; i < samples.length; i++) squares += (samples[i] - mean) ** 2;
  const scale = 1 / Math.sqrt(squares / samples.length + 1e-7);
  for (let i = 0; i < samples.length; i++) samples[i] = (samples[i] - mean) * scale;
}

/** In frames from the recording's start. */
interface FrameWindow {
  readonly start: number;
  readonly end: number;
  /** The frames within which the next window takes over. For the last window this is empty, at its end. */
  readonly handover: { readonly start: number; readonly end: number };
}

/** Windows overlap by at least `maxFrames` divided by this, and their length is rounded up to a multiple of that. */
const OVERLAP_DIVISOR = 6;

/**
 * The fewest windows of at most `maxFrames` that cover a recording. They are equally long and evenly spread,
 * so that one plan serves them all, none is padded, and none is short of context.
 */
export function* windowsOver(frames: number, maxFrames: number): Generator<FrameWindow> {
  const overlap = Math.floor(maxFrames / OVERLAP_DIVISOR);
  const count = frames <= maxFrames ? Math.min(frames, 1) : Math.ceil((frames - overlap) / (maxFrames - overlap));
  const grain = Math.ceil(maxFrames / OVERLAP_DIVISOR);
  const length = Math.min(frames, maxFrames, grain * Math.ceil((overlap + (frames - overlap) / count) / grain));
  const startOf = (index: number): number => Math.round((index * (frames - length)) / Math.max(1, count - 1));
  for (let index = 0; index < count; index++) {
    const [start, end] = [startOf(index), startOf(index) + length];
    const isLast = index === count - 1;
    // Frames near a window's edge lack context, so only the middle of an overlap is used.
    const middle = isLast ? end : Math.floor((startOf(index + 1) + end) / 2);
    const radius = isLast ? 0 : Math.floor(overlap / 4);
    yield { start, end, handover: { start: middle - radius, end: middle + radius } };
  }
}
