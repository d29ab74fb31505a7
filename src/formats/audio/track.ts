// The mono sample stream that the WAV decoder, the resampler and `openRecording` pass to each other.
import { GgmlError } from "../../base/errors.js";

/** A `Recording` without argument checks: callers ask only for ranges that exist. */
export interface Track {
  readonly sampleRate: number;
  readonly length: number;
  fill(target: Float32Array, start: number): Promise<void>;
  close(): Promise<void>;
}

/** Wider than any recorder's range, yet narrow enough that a corrupt rate cannot make resampling run for ever. */
export const [MIN_SAMPLE_RATE, MAX_SAMPLE_RATE] = [1000, 768_000];

/** A single NaN or infinite sample would spread to every output of a network. */
export function checkSamplesFinite(label: string, samples: Float32Array, start: number, sampleRate: number): void {
  for (let i = 0; i < samples.length; i++) {
    if (Number.isFinite(samples[i])) continue;
    const position = `sample ${start + i}, at ${((start + i) / sampleRate).toFixed(3)} s`;
    throw new GgmlError("NOT_FINITE", `${label} has ${samples[i]} for ${position}; set such samples to 0 first`);
  }
}
