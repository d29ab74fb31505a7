// The mono sample stream that the decoders, the resampler and `openRecording` pass to each other, and what the
// decoders share.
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

export const CONVERT_HINT = "convert it with `ffmpeg -i FILE out.wav`";

/** The size of the ID3v2 tag that `head` starts, or 0. Four bytes of 7 bits give it, less its header and any footer. */
export function id3TagBytes(head: Uint8Array): number {
  if (head.length < 10 || String.fromCharCode(...head.subarray(0, 3)) !== "ID3") return 0;
  return (head[5] & 0x10 ? 20 : 10) + head.subarray(6, 10).reduce((size, byte) => 128 * size + byte, 0);
}

/** A single NaN or infinite sample would spread to every output of a network. */
export function checkSamplesFinite(label: string, samples: Float32Array, start: number, sampleRate: number): void {
  for (let i = 0; i < samples.length; i++) {
    if (Number.isFinite(samples[i])) continue;
    const position = `sample ${start + i}, at ${((start + i) / sampleRate).toFixed(3)} s`;
    throw new GgmlError("NOT_FINITE", `${label} has ${samples[i]} for ${position}; set such samples to 0 first`);
  }
}
