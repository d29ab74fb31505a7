// `loadSpeechModel` and its model. The feature extractor that the files name decides the kind of recogniser: CTC, as
// for wav2vec2, or Whisper's encoder-decoder.
import { type Checked, checkCallback, checkChoice, checkOptions } from "../../base/checks.js";
import { type AudioSource, openRecording, type Recording } from "../../formats/audio/open.js";
import { type Device, GgmlError, type Weights } from "../../index.js";
import type { FileSource } from "../../tensor-files.js";
import type { SpeechNetwork } from "../architecture.js";
import type { ModelFiles } from "../files.js";
import { LOAD_OPTIONS, type LoadedNetwork, type LoadNetworkOptions, loadNetwork } from "../load.js";
import { readAlphabet } from "./ctc.js";
import { CtcRecognizer, readPreprocessing } from "./ctc-recognizer.js";
import { GENERATION_CONFIG, jsonFilesOf, MODEL_CONFIG, readConfig, readPreprocessor } from "./files.js";
import type { SpeechSeq2SeqNetwork } from "./network.js";
import type { Recognizer } from "./recognizer.js";
import {
  type ListenOptions,
  type TimedTranscribeOptions,
  type TranscribeOptions,
  type Transcript,
  type TranscriptSegment,
  WHISPER_OPTIONS,
} from "./transcript.js";
import type { WhisperRecognizer } from "./whisper-recognizer.js";

const LISTEN_OPTIONS = ["windowSeconds", "signal", "onProgress"] as const;
const TRANSCRIBE_OPTIONS = [...LISTEN_OPTIONS, "onText", "timestamps", "onSegment", ...WHISPER_OPTIONS] as const;

export interface FrameLogits {
  readonly data: Float32Array;
  readonly shape: readonly [frames: number, letters: number];
}

type LoadedSpeechNetwork = LoadedNetwork<SpeechNetwork | SpeechSeq2SeqNetwork>;
type AnyRecognizer = CtcRecognizer | WhisperRecognizer;

/**
 * Loads a speech recogniser, such as Whisper or wav2vec2, from a GGUF file, a Hugging Face folder or `hf:owner/name`.
 * @example const model = await loadSpeechModel(await openDevice(), "hf:openai/whisper-base");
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
    async (files) => ({ recognizerFor: await readRecognizer(files) }),
    (loaded) => new SpeechModel(loaded, loaded.recognizerFor(loaded)),
  );
}

const EXTRACTORS = ["Wav2Vec2FeatureExtractor", "WhisperFeatureExtractor"] as const;

/** Reads the small files, which may be before the network is known. */
async function readRecognizer(files: ModelFiles): Promise<(loaded: LoadedSpeechNetwork) => AnyRecognizer> {
  const json = jsonFilesOf(files);
  const preprocessor = await readPreprocessor(json);
  const usual = EXTRACTORS[files.architecture === "whisper" ? 1 : 0];
  const extractor = preprocessor.choice("feature_extractor_type", EXTRACTORS, usual);
  const mismatch = (): GgmlError =>
    new GgmlError("FORMAT", `${preprocessor.label} names ${extractor}, which is not for ${files.architecture}`);

  if (extractor === "Wav2Vec2FeatureExtractor") {
    // A folder's n-gram language model is ignored: it serves beam search, and decoding here is greedy.
    const ctc = { ...readPreprocessing(preprocessor), alphabet: await readAlphabet(json) };
    return ({ network, ...rest }) => {
      if ("encode" in network) throw mismatch();
      return new CtcRecognizer({ ...rest, network }, ctc);
    };
  }
  const { WhisperRecognizer } = await import("./whisper-recognizer.js");
  const model = await readConfig(json, MODEL_CONFIG);
  const generation = (await json.has(GENERATION_CONFIG)) ? await readConfig(json, GENERATION_CONFIG) : model;
  const tokenizer = await files.tokenizer();
  return ({ network, ...rest }) => {
    if (!("encode" in network)) throw mismatch();
    return new WhisperRecognizer({ ...rest, network }, { preprocessor, generation, model, tokenizer });
  };
}

/** A speech recogniser on a device. Any number of calls can share it, and they take turns by window. */
export class SpeechModel {
  /** Such as `"whisper"` or `"wav2vec2"`. */
  readonly architecture: string;
  /** The rate that recordings are resampled to. */
  readonly sampleRate: number;
  /** The resolution of timestamps, and the time from one frame of `logits` to the next. */
  readonly frameSeconds: number;
  /** What each of a frame's logits stands for. Empty for Whisper. */
  readonly letters: readonly string[];
  /** The codes of the languages that Whisper can be told, or can detect. Empty for a CTC model. */
  readonly languages: readonly string[];
  /** @internal */
  readonly recognizer: AnyRecognizer;
  readonly #weights: readonly Weights[];
  #disposal: Promise<unknown> | undefined;

  /** @internal */
  constructor({ architecture, weights }: LoadedSpeechNetwork, recognizer: AnyRecognizer) {
    this.architecture = architecture;
    this.sampleRate = recognizer.sampleRate;
    this.frameSeconds = recognizer.frameSeconds;
    this.letters = recognizer.letters;
    this.languages = recognizer.languages;
    this.recognizer = recognizer;
    this.#weights = weights;
  }

  /**
   * With `timestamps`: the text of a recording of any length, with its language and its timed segments.
   * @example const { segments } = await model.transcribe("talk.wav", { timestamps: "word" });
   */
  transcribe(audio: AudioSource, options: TimedTranscribeOptions): Promise<Transcript>;
  /**
   * The text of a recording of any length.
   * @example console.log(await model.transcribe("talk.wav"));
   */
  transcribe(audio: AudioSource, options?: TranscribeOptions): Promise<string>;
  async transcribe(audio: AudioSource, options: Partial<TimedTranscribeOptions> = {}): Promise<string | Transcript> {
    const { onText, onSegment, onProgress, ...request } = checkOptions(options, TRANSCRIBE_OPTIONS);
    const { timestamps, signal } = request;
    checkCallback("onText", onText);
    if (timestamps !== undefined) checkChoice("timestamps", timestamps, ["segment", "word"]);
    if (checkCallback("onSegment", onSegment) && timestamps === undefined) {
      throw new GgmlError("ARGUMENT", 'onSegment needs the option timestamps, as "segment" or "word"');
    }
    const recognize = (this.recognizer as Recognizer).prepare(request);
    return this.#listen(audio, { signal, onProgress }, async (recording, progress) => {
      let text = "";
      const segments: TranscriptSegment[] = [];
      const language = await recognize(recording, {
        progress,
        text(piece): void {
          text += piece;
          if (piece !== "") onText?.(piece);
        },
        segment(segment): void {
          segments.push(segment);
          onSegment?.(segment);
        },
      });
      return timestamps ? { text, language, duration: recording.length / this.sampleRate, segments } : text;
    });
  }

  /**
   * For Whisper: each language's probability in the recording's first 30 seconds, likeliest first.
   * @example const [{ language }] = await model.detectLanguage("talk.wav");
   */
  async detectLanguage(
    audio: AudioSource,
    options: { readonly signal?: AbortSignal | null } = {},
  ): Promise<{ readonly language: string; readonly probability: number }[]> {
    const { signal } = checkOptions(options, ["signal"]);
    const { recognizer } = this;
    if (recognizer instanceof CtcRecognizer) {
      throw new GgmlError("UNSUPPORTED", `detectLanguage is for Whisper, and this model is ${this.architecture}`);
    }
    const ranked = await this.#listen(audio, { signal }, (recording) => recognizer.detectLanguage(recording, signal));
    return ranked.map(([language, probability]) => ({ language, probability }));
  }

  /** For a CTC model: each letter's score in each frame, from which `transcribe` takes the best. */
  async logits(audio: AudioSource, options: ListenOptions = {}): Promise<FrameLogits> {
    const checked = checkOptions(options, LISTEN_OPTIONS);
    if (!(this.recognizer instanceof CtcRecognizer)) {
      const reason = `${this.architecture} scores no frames; for timings, give transcribe the option timestamps`;
      throw new GgmlError("UNSUPPORTED", `logits is for CTC models, and ${reason}`);
    }
    const run = this.recognizer.prepareLogits(checked);
    const blocks: Float32Array[] = [];
    await this.#listen(audio, checked, (recording, progress) =>
      run(recording, progress, (block) => blocks.push(block)),
    );
    const data = new Float32Array(blocks.reduce((total, block) => total + block.length, 0));
    let filled = 0;
    for (const block of blocks) {
      data.set(block, filled);
      filled += block.length;
    }
    return { data, shape: [data.length / this.letters.length, this.letters.length] };
  }

  /** Frees the weights and the caches. A call that is under way is rejected. */
  async dispose(): Promise<void> {
    this.#disposal ??= Promise.all([this.recognizer, ...this.#weights].map((owned) => owned.dispose()));
    await this.#disposal;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  /** Keeps the recording open for `use`, which reports the fraction that it has done. */
  async #listen<T>(
    audio: AudioSource,
    { signal, onProgress }: Checked<ListenOptions>,
    use: (recording: Recording, progress: (fraction: number) => void) => Promise<T>,
  ): Promise<T> {
    if (this.#disposal) throw new GgmlError("DISPOSED", "the model has been disposed of");
    const recording = await openRecording(audio, { sampleRate: this.sampleRate, signal });
    try {
      const totalSeconds = recording.length / this.sampleRate;
      const progress = (fraction: number): void => onProgress?.({ seconds: totalSeconds * fraction, totalSeconds });
      progress(0);
      return await use(recording, progress);
    } finally {
      await recording.close();
    }
  }
}
