// What `SpeechModel` asks of each kind of speech model.
import type { Checked } from "../../base/checks.js";
import type { Recording } from "../../formats/audio/open.js";
import type { TimedTranscribeOptions, TranscriptSegment, WhisperOptions } from "./transcript.js";

export interface RecognitionRequest extends Checked<WhisperOptions> {
  readonly windowSeconds?: number;
  readonly timestamps?: TimedTranscribeOptions["timestamps"];
  readonly signal?: AbortSignal;
}

/** Gets the results as they come. */
export interface Listener {
  text(piece: string): void;
  /** Called only if timestamps are wanted. */
  segment(segment: TranscriptSegment): void;
  /** How much of the recording is done, from 0 to 1. */
  progress(fraction: number): void;
}

export interface Recognizer {
  readonly sampleRate: number;
  readonly frameSeconds: number;
  readonly letters: readonly string[];
  readonly languages: readonly string[];
  /** Checks the request, before any audio is opened. The function that it returns resolves to the spoken language. */
  prepare(request: RecognitionRequest): (recording: Recording, listener: Listener) => Promise<string | undefined>;
  dispose(): Promise<void>;
}
