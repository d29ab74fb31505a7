// Polyphase FIR resampling with a Kaiser-windowed sinc. Each output sample depends only on its position, and the filter
// keeps no state, so ranges can be read in any order and still join exactly.
import { throwIfAborted } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import type { Track } from "./track.js";

interface PolyphaseFilter {
  readonly from: number;
  readonly to: number;
  /** Even. The first half apply to the input samples up to the output's position, and the rest to those after it. */
  readonly taps: number;
  /** The number of fractional delays between two input samples. */
  readonly phases: number;
  /** `[phases + 1, taps]` */
  readonly coefficients: Float32Array;
}

// With these constants the passband ends at 0.9 of the lower rate's Nyquist frequency, and the stopband, which starts
// at that frequency, is 90 dB down.
const CUTOFF = 0.95;
const KAISER_BETA = 9.2;
/** The window's half-width, in samples at the lower rate. */
const HALF_WIDTH = 60;

/** Rates with a small common divisor need more phases than fit in this table, and use the nearest phase. */
const MAX_COEFFICIENTS = 2 ** 21;
const INPUT_BLOCK_SAMPLES = 2 ** 19;
const MULTIPLIES_PER_YIELD = 2 ** 20;

const gcd = (a: number, b: number): number => (b === 0 ? a : gcd(b, a % b));

const sinc = (x: number): number => (x === 0 ? 1 : Math.sin(Math.PI * x) / (Math.PI * x));

/** Resamples `track` to the rate `to`, with zero padding before its start and after its end. */
export function resampled(track: Track, to: number, signal: AbortSignal | undefined): Track {
  const from = track.sampleRate;
  if (from === to) return track;
  let pendingFilter: Promise<PolyphaseFilter> | undefined;

  async function fillBlock(target: Float32Array, start: number, filter: PolyphaseFilter): Promise<void> {
    const first = Math.floor((start * from) / to) - (filter.taps / 2 - 1);
    const time = (start * from) % to;
    const input = new Float32Array(Math.floor((time + (target.length - 1) * from) / to) + filter.taps);
    await track.fill(input.subarray(Math.max(0, -first), track.length - first), Math.max(0, first));
    const samplesPerYield = Math.ceil(MULTIPLIES_PER_YIELD / filter.taps);
    for (let done = 0; done < target.length; done += samplesPerYield) {
      throwIfAborted(signal);
      convolve(target.subarray(done, done + samplesPerYield), input, time + done * from, filter);
      await yieldIfDue();
    }
  }

  return {
    sampleRate: to,
    length: Math.ceil((track.length * to) / from),
    async fill(target: Float32Array, start: number): Promise<void> {
      pendingFilter ??= designFilter(from, to);
      const filter = await pendingFilter;
      const block = Math.ceil((INPUT_BLOCK_SAMPLES * to) / from);
      for (let done = 0; done < target.length; done += block) {
        await fillBlock(target.subarray(done, done + block), start + done, filter);
      }
    },
    close: (): Promise<void> => track.close(),
  };
}

/** `time` is the first output's position, measured from `input[taps / 2 - 1]` in units of 1 / `to` input samples. */
function convolve(target: Float32Array, input: Float32Array, time: number, filter: PolyphaseFilter): void {
  const { from, to, taps, phases, coefficients } = filter;
  for (let i = 0; i < target.length; i++) {
    const position = time + i * from;
    const first = Math.floor(position / to) | 0;
    const row = (Math.round(((position - first * to) * phases) / to) * taps) | 0;
    let [even, odd] = [0, 0];
    for (let tap = 0; tap < taps; tap += 2) {
      even += input[first + tap] * coefficients[row + tap];
      odd += input[first + tap + 1] * coefficients[row + tap + 1];
    }
    target[i] = even + odd;
  }
}

async function designFilter(from: number, to: number): Promise<PolyphaseFilter> {
  const scale = Math.min(1, to / from);
  const half = Math.ceil(HALF_WIDTH / scale);
  const taps = 2 * half;
  const phases = Math.min(to / gcd(from, to), Math.floor(MAX_COEFFICIENTS / taps));
  const coefficients = new Float32Array((phases + 1) * taps);
  for (let phase = 0; phase <= phases; phase++) {
    const row = new Float64Array(taps).map((_, tap) => {
      const distance = tap - (half - 1) - phase / phases;
      return sinc(CUTOFF * scale * distance) * besselI0(KAISER_BETA * Math.sqrt(1 - (distance / half) ** 2));
    });
    const sum = row.reduce((total, coefficient) => total + coefficient);
    for (let tap = 0; tap < taps; tap++) coefficients[phase * taps + tap] = row[tap] / sum;
    await yieldIfDue();
  }
  return { from, to, taps, phases, coefficients };
}

/** The modified Bessel function of the first kind and order 0, by its power series. */
function besselI0(x: number): number {
  let sum = 1;
  for (let k = 1, term = 1; term > 1e-10 * sum; k++) {
    term *= (x * x) / (4 * k * k);
    sum += term;
  }
  return sum;
}
