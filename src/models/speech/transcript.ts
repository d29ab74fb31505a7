// What every speech model takes and gives: the options of `transcribe`, the timed transcript, and its subtitles.
import { checkChoice, checkFinite, refuseArgument } from "../../base/checks.js";

export interface ListenOptions {
  /** For a CTC model: the longest input that it takes at once, which decides its working memory. The default is 30. */
  readonly windowSeconds?: number | null;
  /** Aborting rejects the call with the code ABORTED. */
  readonly signal?: AbortSignal | null;
  /** Called at the start and after each window, with how much of the recording is done. */
  readonly onProgress?: ((progress: { readonly seconds: number; readonly totalSeconds: number }) => void) | null;
}

/** How Whisper decodes. A value in the model's files replaces the default given here. A CTC model refuses these. */
export interface WhisperOptions {
  /** A code, such as `"de"`, or an English name. By default it is detected, in the first window that has sound. */
  readonly language?: string | null;
  /** `"translate"` writes English, whatever is spoken. The default is `"transcribe"`. */
  readonly task?: "transcribe" | "translate" | null;
  /** Text that each window follows on from, to suggest spellings and style. Only its last 223 tokens count. */
  readonly prompt?: string | null;
  /** Whether each window also follows on from the text so far. The default is false. */
  readonly conditionOnPreviousText?: boolean | null;
  /** Tried in turn, until a window's text passes both thresholds. The default is 0 to 1, in steps of 0.2. */
  readonly temperature?: number | readonly number[] | null;
  /** Text fails if zlib compresses it by more than this, as it does repetition. The default is 2.4. */
  readonly compressionRatioThreshold?: number | null;
  /** Text fails if its tokens' mean log-probability is below this. The default is -1. */
  readonly logProbThreshold?: number | null;
  /**
   * A window is skipped if the probability of no speech is above this, and either its text is below `logProbThreshold`
   * or its peak is below -78 dBFS. So is a window of zeros. The default is 0.6, and 1 skips nothing.
   */
  readonly noSpeechThreshold?: number | null;
  /** Seeds the sampling at temperatures above 0. The default is 0, so results repeat. */
  readonly seed?: number | null;
}

/** @internal */
export const WHISPER_OPTIONS = [
  "language",
  "task",
  "prompt",
  "conditionOnPreviousText",
  "temperature",
  "compressionRatioThreshold",
  "logProbThreshold",
  "noSpeechThreshold",
  "seed",
] as const;

export interface TranscribeOptions extends ListenOptions, WhisperOptions {
  /** Gets the text as it comes. The pieces add up to the result, and can end within a word. */
  readonly onText?: ((piece: string) => void) | null;
}

export interface TimedTranscribeOptions extends TranscribeOptions {
  /** What is timed: the segments, or their words too. */
  readonly timestamps: "segment" | "word";
  /** Gets each segment as it comes. */
  readonly onSegment?: ((segment: TranscriptSegment) => void) | null;
}

/** Text with no space round it, and when it is spoken, in seconds from the recording's start. */
export interface TimedText {
  readonly text: string;
  readonly start: number;
  readonly end: number;
}

/** A phrase or a sentence. */
export interface TranscriptSegment extends TimedText {
  /** With `timestamps: "word"`. Punctuation is part of its word. */
  readonly words?: readonly TimedText[];
  /** For Whisper: how the window that holds this segment was decoded. */
  readonly decoding?: {
    readonly temperature: number;
    readonly meanLogProb: number;
    readonly compressionRatio: number;
    readonly noSpeechProbability: number;
  };
}

export interface Transcript {
  readonly text: string;
  /** The code of the spoken language, as given or detected. Undefined for a CTC model, or if nothing was heard. */
  readonly language: string | undefined;
  /** The recording's length, in seconds. */
  readonly duration: number;
  readonly segments: readonly TranscriptSegment[];
}

/** @internal A time in seconds, without the noise that multiplying by a frame's length leaves. */
export const roundedTime = (seconds: number): number => Math.round(seconds * 1000) / 1000;

export type SubtitleFormat = "srt" | "vtt";

/**
 * A SubRip or WebVTT file, with a cue for each segment or word. No text is read as markup or as another cue.
 * @example writeFileSync("talk.srt", formatSubtitles(transcript.segments, "srt"));
 */
export function formatSubtitles(cues: readonly TimedText[], format: SubtitleFormat): string {
  if (!Array.isArray(cues)) refuseArgument("the cues", "an array, such as a transcript's segments", cues);
  const isVtt = checkChoice("the format", format, ["srt", "vtt"]) === "vtt";
  const blocks = isVtt ? ["WEBVTT"] : [];
  for (const cue of cues) {
    if (typeof cue?.text !== "string") refuseArgument("a cue", "{ text, start, end }", cue);
    const start = Math.round(1000 * checkFinite("a cue's start", cue.start, 0, MAX_SECONDS));
    // WebVTT requires a cue to last.
    const end = Math.max(start + 1, Math.round(1000 * checkFinite("a cue's end", cue.end, cue.start, MAX_SECONDS)));
    const times = [start, end].map((time) => clock(time, isVtt ? "." : ",")).join(" --> ");
    const line: string = cue.text.replace(/[\s\p{Cc}]+/gu, " ").trim();
    if (line === "") continue;
    if (isVtt) blocks.push(`${times}\n${line.replace(/[&<>]/g, (char) => VTT_ESCAPES[char])}`);
    else blocks.push(`${blocks.length + 1}\n${times}\n${line.replace(SRT_MARKUP, `$&${WORD_JOINER}`)}`);
  }
  return blocks.map((block) => `${block}\n\n`).join("");
}

const VTT_ESCAPES: Readonly<Record<string, string>> = { "&": "&amp;", "<": "&lt;", ">": "&gt;" };
/** SubRip has no escapes, so this invisible character breaks up what would be a tag, an entity or a timing line. */
const WORD_JOINER = "\u2060";
const SRT_MARKUP = /[<{]|\\(?=[Nnh])|&(?=#?\w{1,32};)|--(?=>)/g;
/** Far past any recording, and well within what milliseconds can count exactly. */
const MAX_SECONDS = 1e9;

function clock(milliseconds: number, decimalMark: string): string {
  const digits = (value: number, length = 2): string => String(Math.floor(value)).padStart(length, "0");
  const seconds = milliseconds / 1000;
  const parts = [seconds / 3600, (seconds / 60) % 60, seconds % 60].map((part) => digits(part));
  return `${parts.join(":")}${decimalMark}${digits(milliseconds % 1000, 3)}`;
}
