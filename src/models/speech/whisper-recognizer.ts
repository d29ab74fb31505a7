// Speech recognition with Whisper, by its sequential long-form algorithm: decode a window, keep the segments that its
// timestamps close, and start the next window where the last of those ended. Only one window is ever in memory.
import { checkChoice, checkFinite, checkFlag, checkInteger, checkNumber, refuseArgument } from "../../base/checks.js";
import { pause } from "../../base/pause.js";
import { show } from "../../base/values.js";
import type { Recording } from "../../formats/audio/open.js";
import { GgmlError } from "../../index.js";
import type { LoadedNetwork } from "../load.js";
import { Alignment, wordsOf } from "./alignment.js";
import { type AudioWindow, LOG_FLOOR, readWindow } from "./mel.js";
import type { SpeechSeq2SeqNetwork } from "./network.js";
import type { Listener, RecognitionRequest, Recognizer } from "./recognizer.js";
import { Seq2Seq } from "./seq2seq.js";
import { roundedTime, type TranscriptSegment } from "./transcript.js";
import {
  type DecodedWindow,
  type DecodeRequest,
  decodeWindow,
  logSumExp,
  type WhisperParts,
} from "./whisper-decoding.js";
import { languageCode, TASKS, type Task, type WhisperFiles, whisperSettings } from "./whisper-settings.js";

const TEMPERATURES = [0, 0.2, 0.4, 0.6, 0.8, 1];
/** Text that needed a higher temperature is too poor for the next window to follow on from. */
const MAX_CONTEXT_TEMPERATURE = 0.5;
/** Four steps of 16-bit sound, or -78 dBFS. Dither lies below this, and speech that Whisper can make out lies above. */
const QUIET_PEAK = 2 ** -13;

/** A request, checked and with its defaults. */
interface Job extends Omit<DecodeRequest, "context" | "instructions" | "usesTimestamps" | "isQuiet"> {
  readonly language: string | undefined;
  readonly task: Task;
  readonly prompt: readonly number[];
  readonly conditionOnPreviousText: boolean;
  readonly timestamps: RecognitionRequest["timestamps"];
}

/** A segment of a window: a range of its tokens, and its times in audio positions. */
interface Span {
  readonly from: number;
  readonly to: number;
  readonly start: number;
  readonly end: number;
}

export class WhisperRecognizer implements Recognizer {
  readonly sampleRate: number;
  /** The time from one audio position to the next, which is also that between timestamps. */
  readonly frameSeconds: number;
  readonly letters: readonly string[] = Object.freeze([]);
  readonly languages: readonly string[];
  readonly parts: WhisperParts;
  readonly network: SpeechSeq2SeqNetwork;
  readonly #windowFrames: number;
  readonly #framesPerPosition: number;

  constructor(loaded: LoadedNetwork<SpeechSeq2SeqNetwork>, files: WhisperFiles) {
    const { network } = loaded;
    const settings = whisperSettings(files, network);
    const { mel, tokens, alignmentHeads } = settings;
    this.network = network;
    this.#windowFrames = network.featureShape[1];
    this.#framesPerPosition = this.#windowFrames / network.cache.audioPositions;
    this.sampleRate = mel.sampleRate;
    this.frameSeconds = (this.#framesPerPosition * mel.hopLength) / mel.sampleRate;
    this.languages = Object.freeze(tokens.languages.size > 0 ? [...tokens.languages.keys()].sort() : ["en"]);
    const seq2seq = new Seq2Seq(loaded, mel, alignmentHeads);
    this.parts = { seq2seq, settings, tokenizer: files.tokenizer, contextLength: network.contextLength };
  }

  prepare(request: RecognitionRequest): ReturnType<Recognizer["prepare"]> {
    const { settings, tokenizer } = this.parts;
    const { task = settings.task, prompt = "", temperature = TEMPERATURES, timestamps, signal } = request;
    if (request.windowSeconds !== undefined) {
      const seconds = this.frameSeconds * this.network.cache.audioPositions;
      throw new GgmlError("UNSUPPORTED", `windowSeconds is for CTC models; this one always hears ${seconds} s`);
    }
    if (checkChoice("task", task, TASKS) === "translate" && settings.tokens.tasks.size === 0) {
      throw new GgmlError("UNSUPPORTED", "this model is English-only, and cannot translate; use a multilingual one");
    }
    if (settings.rules.unsupported && request.temperature === undefined) {
      const problem = `${settings.rules.unsupported}, a way of decoding that is not supported`;
      throw new GgmlError("UNSUPPORTED", `${problem}; give a temperature, to decode without it`);
    }
    if (timestamps === "word") this.#checkAlignmentHeads();
    if (typeof prompt !== "string") refuseArgument("prompt", "a string", prompt);
    const temperatures = [temperature].flat().map((each) => checkFinite("temperature", each, 0));
    if (temperatures.length === 0) refuseArgument("temperature", "a number, or a list of one or more", temperature);
    const { compressionRatioThreshold: ratio, conditionOnPreviousText = settings.conditionOnPreviousText } = request;
    // No more of a huge prompt is encoded than could count.
    const tail = prompt.trim().slice(-MAX_TOKEN_LENGTH * this.#maxContext);
    const job: Job = {
      language: request.language === undefined ? settings.language : this.#checkLanguage(request.language),
      task,
      prompt: tail === "" ? [] : tokenizer.encode(` ${tail}`, { addSpecial: false, parseSpecial: false }),
      conditionOnPreviousText: checkFlag("conditionOnPreviousText", conditionOnPreviousText),
      temperatures,
      compressionRatioThreshold: ratio === undefined ? ratio : checkNumber("compressionRatioThreshold", ratio),
      logProbThreshold: checkNumber("logProbThreshold", request.logProbThreshold ?? settings.logProbThreshold),
      noSpeechThreshold: checkFinite(
        "noSpeechThreshold",
        request.noSpeechThreshold ?? settings.noSpeechThreshold,
        0,
        1,
      ),
      seed: checkInteger("seed", request.seed ?? 0, 0),
      timestamps,
      signal,
    };
    return (recording, listener) => this.#transcribe(recording, job, listener);
  }

  /** The probability of each language in the first window, likeliest first. */
  async detectLanguage(recording: Recording, signal: AbortSignal | undefined): Promise<[string, number][]> {
    const { seq2seq, settings } = this.parts;
    if (settings.tokens.languages.size === 0) return [["en", 1]];
    const window = await this.#read(recording, 0);
    return seq2seq.takeTurn(signal, async () => {
      await seq2seq.encode(window, LOG_FLOOR, signal);
      return this.#rankLanguages(signal);
    });
  }

  dispose(): Promise<void> {
    return this.parts.seq2seq.dispose();
  }

  /** Half of the decoder's tokens are kept for its output. */
  get #maxContext(): number {
    return Math.max(1, (this.network.contextLength >> 1) - 1);
  }

  #checkLanguage(language: string): string {
    const code = typeof language === "string" ? languageCode(language) : "";
    if (this.languages.includes(code)) return code;
    refuseArgument(
      "language",
      `one that this model knows (${this.languages.join(", ")}), or its English name`,
      language,
    );
  }

  /** A distilled model may still list its teacher's heads, which matters only for words. */
  #checkAlignmentHeads(): void {
    const { layers, heads } = this.network.cache;
    const missing = this.parts.settings.alignmentHeads.find(([layer, head]) => layer >= layers || head >= heads);
    if (missing === undefined) return;
    const problem = `"alignment_heads" has ${show(missing)}, but the decoder has ${layers} layers of ${heads} heads`;
    throw new GgmlError("FORMAT", `${problem}; mend or remove that key in generation_config.json to time words`);
  }

  #read(recording: Recording, frame: number): Promise<AudioWindow> {
    return readWindow(recording, this.parts.settings.mel, frame, this.#windowFrames);
  }

  async #rankLanguages(signal: AbortSignal | undefined): Promise<[string, number][]> {
    const { start, languages } = this.parts.settings.tokens;
    const all = await this.parts.seq2seq.feed([start], 0, signal);
    const logits = Float32Array.from(languages.values(), (id) => all[id]);
    const logTotal = logSumExp(logits);
    return [...languages.keys()]
      .map((code, i): [string, number] => [code, Math.exp(logits[i] - logTotal)])
      .sort((a, b) => b[1] - a[1]);
  }

  async #transcribe(recording: Recording, job: Job, listener: Listener): Promise<string | undefined> {
    const { seq2seq, settings } = this.parts;
    const { tokens: control, mel } = settings;
    const { signal } = job;
    const isLong = Math.floor(recording.length / mel.hopLength) > this.#windowFrames;
    const frames = isLong
      ? Math.floor(recording.length / mel.hopLength)
      : Math.min(this.#windowFrames, Math.ceil(recording.length / mel.hopLength));
    const usesTimestamps = isLong || settings.usesTimestamps || job.timestamps !== undefined;

    // The features are cut off below the whole recording's peak, so a first pass finds that.
    let peak = LOG_FLOOR;
    for (let frame = 0; isLong && frame < frames; frame += this.#windowFrames) {
      peak = await seq2seq.peakOf(await this.#read(recording, frame), peak, signal);
    }

    const writer = new TrimmedText(listener);
    let { language, prompt: context } = job;
    for (let seek = 0; seek < frames; listener.progress(Math.min(1, seek / frames))) {
      await pause(signal);
      const window = await this.#read(recording, seek);
      const positions = Math.max(1, Math.floor(Math.min(window.frames, frames - seek) / this.#framesPerPosition));
      const isSilent = job.noSpeechThreshold < 1 && window.samples.every((sample) => sample === 0);
      const isQuiet = window.samples.every((sample) => Math.abs(sample) < QUIET_PEAK);
      const hear = async (): Promise<(DecodedWindow & { path?: Int32Array }) | undefined> => {
        peak = await seq2seq.encode(window, peak, signal);
        const spoken = language ?? (await this.#rankLanguages(signal))[0][0];
        const instructions = [control.languages.get(spoken) ?? [], control.tasks.get(job.task) ?? []].flat();
        const request = { ...job, context: context.slice(-this.#maxContext), instructions, usesTimestamps, isQuiet };
        const decoded = await decodeWindow(this.parts, request);
        if (!decoded) return undefined;
        language = spoken;
        return job.timestamps === "word"
          ? { ...decoded, path: await this.#align(decoded, positions, signal) }
          : decoded;
      };
      const heard = isSilent ? undefined : await seq2seq.takeTurn(signal, hear);
      if (!heard) {
        seek += window.frames;
        continue;
      }

      const { spans, resumeAt } = splitSegments(heard.tokens, control.firstTimestamp, positions);
      const timeOf = (position: number): number => {
        const seconds = (seek / this.#framesPerPosition + position) * this.frameSeconds;
        return roundedTime(Math.min(seconds, recording.length / this.sampleRate));
      };
      for (const span of spans) {
        const written = job.task === "translate" ? "en" : (language as string);
        const segment = this.#segmentOf(heard, span, timeOf, written);
        writer.push(segment.text);
        if (job.timestamps && segment.text.trim() !== "") listener.segment({ ...segment, text: segment.text.trim() });
      }
      if (job.conditionOnPreviousText && heard.decoding.temperature < MAX_CONTEXT_TEMPERATURE) {
        context = [...context, ...heard.tokens.slice(0, spans[spans.length - 1].to)].slice(-this.#maxContext);
      } else context = job.prompt;
      // Without the timestamp rules, a stray pair of timestamps could be at 0.
      seek += resumeAt ? resumeAt * this.#framesPerPosition : window.frames;
    }
    return language;
  }

  /** The audio position at which each token ends, which is where the next begins. */
  async #align(decoded: DecodedWindow, positions: number, signal: AbortSignal | undefined): Promise<Int32Array> {
    const { seq2seq, settings } = this.parts;
    // The weights at a token are those that predict the next, and the last of an unfinished text predicted nothing.
    const tokens = decoded.hasEnded ? decoded.tokens : decoded.tokens.slice(0, -1);
    if (tokens.length === 0) return Int32Array.of(0);
    const alignment = new Alignment(tokens.length, positions, settings.medianFilterWidth);
    for await (const weights of seq2seq.alignmentWeights(tokens, decoded.past, signal)) {
      alignment.add(weights);
      await pause(signal);
    }
    return alignment.path();
  }

  /** Its text keeps the spaces round it. */
  #segmentOf(
    { tokens, decoding, path }: DecodedWindow & { path?: Int32Array },
    { from, to, start, end }: Span,
    timeOf: (position: number) => number,
    language: string,
  ): TranscriptSegment {
    const { tokenizer, settings } = this.parts;
    const indices = [...tokens.keys()].slice(from, to).filter((i) => tokens[i] < settings.tokens.end);
    const text = tokenizer.decode(indices.map((i) => tokens[i]));
    const segment = { text, start: timeOf(start), end: timeOf(Math.max(start, end)) };
    if (!path) return { ...segment, decoding };
    const endOf = (i: number): number => timeOf(path[Math.min(i, path.length - 1)] ?? 0);
    const timed = indices.map((i) => ({ id: tokens[i], start: endOf(i - 1), end: endOf(i) }));
    return { ...segment, words: wordsOf(timed, tokenizer, language), decoding };
  }
}

/** In characters: above any token of Whisper's vocabularies. */
const MAX_TOKEN_LENGTH = 128;

/**
 * Cuts a window's tokens wherever one timestamp follows another. Text that ends with a single timestamp is complete.
 * Otherwise the window's end cut off whatever follows the last pair, and the next window starts at `resumeAt`.
 */
function splitSegments(
  tokens: readonly number[],
  firstTimestamp: number,
  positions: number,
): { spans: Span[]; resumeAt?: number } {
  const isTimestamp = (i: number): boolean => tokens[i] >= firstTimestamp;
  const positionAt = (i: number): number => (isTimestamp(i) ? tokens[i] - firstTimestamp : 0);
  const cuts = [...tokens.keys()].filter((i) => isTimestamp(i - 1) && isTimestamp(i));
  if (cuts.length === 0) {
    const last = tokens.findLastIndex((_, i) => isTimestamp(i));
    return {
      spans: [{ from: 0, to: tokens.length, start: positionAt(0), end: last > 0 ? positionAt(last) : positions }],
    };
  }
  const isComplete = isTimestamp(tokens.length - 1) && !isTimestamp(tokens.length - 2);
  const spans = (isComplete ? [...cuts, tokens.length] : cuts).map((to, i) => {
    const from = cuts[i - 1] ?? 0;
    return { from, to, start: positionAt(from), end: positionAt(to - 1) };
  });
  return isComplete ? { spans } : { spans, resumeAt: spans[spans.length - 1].end };
}

/** Passes text on as it comes, but for the space at the start and the end of the whole. */
class TrimmedText {
  readonly #listener: Listener;
  /** The space that the text so far ends with, or undefined before any text. */
  #pending: string | undefined;

  constructor(listener: Listener) {
    this.#listener = listener;
  }

  push(piece: string): void {
    const text = this.#pending === undefined ? piece.trimStart() : this.#pending + piece;
    if (text === "") return;
    const settled = text.trimEnd();
    this.#pending = text.slice(settled.length);
    this.#listener.text(settled);
  }
}
