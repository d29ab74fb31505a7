// Speech recognition with a CTC model. Attention and the norms need a whole input at once, so a long recording runs in
// overlapping windows, whose logits are stitched together within each overlap and then decoded (ctc.ts).
import { type Checked, checkCallback, checkFinite, checkOptions } from "../../base/checks.js";
import { systemMemory } from "../../base/host/system.js";
import { type AudioSource, openRecording, type Recording } from "../../formats/audio/open.js";
import { Config } from "../../formats/transformers/config.js";
import { type Device, GgmlError, type Program, type Tensor, zeros } from "../../index.js";
import type { FileSource, ModelFolder } from "../../tensor-files.js";
import type { SpeechNetwork } from "../architecture.js";
import { LOAD_OPTIONS, type LoadedNetwork, type LoadNetworkOptions, loadNetwork } from "../load.js";
import { type Alphabet, bestLetters, CtcDecoder, readAlphabet, seamBetween } from "./ctc.js";

const DEFAULT_WINDOW_SECONDS = 30;
const LISTEN_OPTIONS = ["windowSeconds", "signal", "onProgress"] as const;

export interface ListenOptions {
  /** The longest input that the network takes at once, which decides its working memory. The default is 30. */
  readonly windowSeconds?: number | null;
  /** Aborting rejects the call with the code ABORTED. */
  readonly signal?: AbortSignal | null;
  /** Called at the start and after each window, with how much of the recording is done. */
  readonly onProgress?: ((progress: { readonly seconds: number; readonly totalSeconds: number }) => void) | null;
}

export interface TranscribeOptions extends ListenOptions {
  /** Gets the text as it comes. The pieces add up to the result, and can end within a word. */
  readonly onText?: ((piece: string) => void) | null;
}

export interface FrameLogits {
  readonly data: Float32Array;
  readonly shape: readonly [frames: number, letters: number];
}

interface Preprocessing {
  readonly sampleRate: number;
  /** Whether the samples are shifted and scaled to a mean of 0 and a variance of 1. */
  readonly normalizes: boolean;
}

interface LoadedSpeechModel extends LoadedNetwork<SpeechNetwork>, Preprocessing {
  readonly alphabet: Alphabet;
}

/**
 * Loads a CTC speech recogniser, such as wav2vec2, from a Hugging Face folder or `hf:owner/name`.
 * @example const model = await loadSpeechModel(await openDevice(), "hf:facebook/wav2vec2-base-960h");
 */
export async function loadSpeechModel(
  device: Device,
  source: FileSource,
  options: LoadNetworkOptions = {},
): Promise<SpeechModel> {
  options = checkOptions(options, LOAD_OPTIONS);
  return loadNetwork(
    device,
    source,
    "speech",
    options,
    async ({ folder }) => {
      if (folder === undefined) {
        throw new GgmlError("UNSUPPORTED", "speech models have no GGUF layout; load the model's Hugging Face folder");
      }
      // A folder's n-gram language model is ignored: it serves beam search, and decoding here is greedy.
      return { ...(await readPreprocessing(folder)), alphabet: await readAlphabet(folder) };
    },
    (loaded) => new SpeechModel(loaded),
  );
}

const PROCESSOR = "processor_config.json";
const PREPROCESSOR = "preprocessor_config.json";

async function readPreprocessing(folder: ModelFolder): Promise<Preprocessing> {
  const read = async (name: string): Promise<Config> => new Config(name, await folder.json(name));
  // Since version 5, transformers saves these settings inside the processor's.
  const processor = (await folder.has(PROCESSOR)) ? await read(PROCESSOR) : undefined;
  const config = processor?.has("feature_extractor")
    ? processor.section("feature_extractor")
    : await read(PREPROCESSOR);
  config.choice("feature_extractor_type", ["Wav2Vec2FeatureExtractor"], "Wav2Vec2FeatureExtractor");
  // The settings for padding are ignored, since a recording is never padded.
  config.choice("feature_size", [1], 1);
  return { sampleRate: config.count("sampling_rate", 16_000), normalizes: config.flag("do_normalize", true) };
}

/** A speech recogniser's weights on a device, with its letters. Any number of calls can share it. */
export class SpeechModel {
  /** Such as `"wav2vec2"`. */
  readonly architecture: string;
  /** The rate that recordings are resampled to. */
  readonly sampleRate: number;
  /** The time from one frame of logits to the next. */
  readonly frameSeconds: number;
  /** What each of a frame's logits stands for. */
  readonly letters: readonly string[];
  /** @internal */
  readonly forward: Program<{ samples: Tensor }, Tensor>;
  readonly #loaded: LoadedSpeechModel;
  #disposal: Promise<unknown> | undefined;

  /** @internal */
  constructor(loaded: LoadedSpeechModel) {
    const { network, alphabet } = loaded;
    this.architecture = loaded.architecture;
    this.sampleRate = loaded.sampleRate;
    this.frameSeconds = network.frameStep / loaded.sampleRate;
    const length = network.logits(zeros([network.frameLength + loaded.sampleRate])).shape[1];
    this.letters = Object.freeze(Array.from({ length }, (_, id) => alphabet.letters.get(id) ?? alphabet.unknown));
    this.forward = loaded.device.compile(({ samples }: { samples: Tensor }) => network.logits(samples));
    this.#loaded = loaded;
  }

  /**
   * The text of a recording of any length.
   * @example console.log(await model.transcribe("talk.wav"));
   */
  async transcribe(audio: AudioSource, options: TranscribeOptions = {}): Promise<string> {
    const { onText, ...rest } = checkOptions(options, [...LISTEN_OPTIONS, "onText"]);
    checkCallback("onText", onText);
    const decoder = new CtcDecoder(this.#loaded.alphabet);
    let text = "";
    const append = (piece: string): void => {
      text += piece;
      if (piece !== "") onText?.(piece);
    };
    await this.#runWindows(audio, rest, (logits) => append(decoder.push(bestLetters(logits, this.letters))));
    append(decoder.end());
    return text;
  }

  /** Each letter's score in each frame, from which `transcribe` takes the best. */
  async logits(audio: AudioSource, options: ListenOptions = {}): Promise<FrameLogits> {
    const blocks: Float32Array[] = [];
    await this.#runWindows(audio, checkOptions(options, LISTEN_OPTIONS), (logits) => blocks.push(logits));
    const data = new Float32Array(blocks.reduce((total, block) => total + block.length, 0));
    let filled = 0;
    for (const block of blocks) {
      data.set(block, filled);
      filled += block.length;
    }
    return { data, shape: [data.length / this.letters.length, this.letters.length] };
  }

  /** Frees the weights. A call that is under way is rejected at its next window. */
  async dispose(): Promise<void> {
    this.#disposal ??= Promise.all([this.forward, ...this.#loaded.weights].map((owned) => owned.dispose()));
    await this.#disposal;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  #checkOpen(): void {
    if (this.#disposal) throw new GgmlError("DISPOSED", "the model has been disposed of");
  }

  /** Passes the logits of every frame to `onLogits` once, in order. */
  async #runWindows(
    audio: AudioSource,
    options: Checked<ListenOptions>,
    onLogits: (logits: Float32Array) => void,
  ): Promise<void> {
    const { windowSeconds = DEFAULT_WINDOW_SECONDS, signal, onProgress } = options;
    const { sampleRate, letters } = this;
    const { network, alphabet } = this.#loaded;
    this.#checkOpen();
    checkFinite("windowSeconds", windowSeconds, 1);
    const framesIn = (samples: number): number =>
      Math.max(0, Math.floor((samples - network.frameLength) / network.frameStep) + 1);

    const recording = await openRecording(audio, { sampleRate, signal });
    try {
      const [frames, totalSeconds] = [framesIn(recording.length), recording.length / sampleRate];
      onProgress?.({ seconds: 0, totalSeconds });
      let earlier = { start: 0, logits: new Float32Array() as Float32Array };
      for (const { start, end, handover } of windowsOver(frames, framesIn(windowSeconds * sampleRate) || 1)) {
        // Samples after the last frame count in the norms, so a recording that fits one window keeps them.
        const last = end - start === frames ? recording.length : (end - 1) * network.frameStep + network.frameLength;
        if (start === 0 && windowSeconds > DEFAULT_WINDOW_SECONDS) await this.#checkMemory(last);
        const logits = await this.#windowLogits(recording, start * network.frameStep, last, signal);
        if (logits.length !== (end - start) * letters.length) {
          const problem = `gave ${logits.length / letters.length} frames, but its frameLength and frameStep mean ${end - start}`;
          throw new GgmlError("SHAPE", `the ${this.architecture} network ${problem}`);
        }
        const between = (from: number, to: number): Float32Array =>
          logits.subarray((from - start) * letters.length, (to - start) * letters.length);

        const settled = between(earlier.start, handover.start);
        const candidates = [earlier.logits, settled.subarray(0, earlier.logits.length)];
        const seam = seamBetween(bestLetters(candidates[0], letters), bestLetters(candidates[1], letters), alphabet);
        settled.set(earlier.logits.subarray(0, seam * letters.length));
        earlier = { start: handover.start, logits: between(handover.start, handover.end) };
        onLogits(settled);
        onProgress?.({ seconds: totalSeconds * (handover.start / frames), totalSeconds });
      }
    } finally {
      await recording.close();
    }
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
    if (this.#loaded.normalizes) normalize(samples);
    this.#checkOpen();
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
 * @internal The fewest windows of at most `maxFrames` that cover a recording. They are equally long and evenly spread,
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
