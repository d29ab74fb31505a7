import { GgmlError } from "../../base/errors.js";

/** Sound in one channel, read by range. */
export interface Recording {
  /** Samples a second. */
  readonly sampleRate: number;
  /** How many samples it has. */
  readonly length: number;
  /** The samples from `start` up to `end`, by default all, with full scale at -1 and 1. The array is yours to keep. */
  read(start?: number, end?: number): Promise<Float32Array>;
  close(): Promise<void>;
}

/** The same within this folder, where every range is valid. */
export interface Track extends Pick<Recording, "sampleRate" | "length" | "close"> {
  fill(target: Float32Array, start: number): Promise<void>;
}

/** Wider than any recorder's range, yet narrow enough that a damaged rate cannot make resampling endless. */
const [LEAST_RATE, MOST_RATE] = [1000, 768_000];

export const RATE_RULE = `a whole number from ${LEAST_RATE} to ${MOST_RATE}`;

export function isRate(rate: number): boolean {
  return Number.isInteger(rate) && rate >= LEAST_RATE && rate <= MOST_RATE;
}

/** One such sample would spread to every result of a network. */
export function checkFinite(label: string, samples: Float32Array, start: number, sampleRate: number): void {
  for (let i = 0; i < samples.length; i++) {
    if (Number.isFinite(samples[i])) continue;
    const place = `sample ${start + i}, at ${((start + i) / sampleRate).toFixed(3)} s`;
    throw new GgmlError("NOT_FINITE", `${label} has ${samples[i]} for ${place}; set such samples to 0 first`);
  }
}
