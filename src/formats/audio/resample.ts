// Band-limited resampling: each new sample is the old ones around it, weighted by a sinc under a Kaiser window.
// It depends only on its place, so ranges can be read in any order and still fit together.
import { throwIfAborted } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import type { Track } from "./track.js";

// These pass all below 0.9 of the lower rate's Nyquist frequency, and weaken all above it by 90 dB.
const CUTOFF = 0.95;
const KAISER_BETA = 9.2;
/** How far the window reaches each way, in samples at the lower rate. */
const REACH = 60;

/** Rates with a small common divisor need more phases than this has room for, and get the nearest. */
const MOST_WEIGHTS = 2 ** 21;
/** Old samples that are read at once. */
const BLOCK = 2 ** 19;
/** Multiplications between turns of the event loop. */
const BURST = 2 ** 20;

interface Filter {
  readonly from: number;
  readonly to: number;
  /** Even. The first half weigh the old samples up to a new one's place, and the rest those after it. */
  readonly taps: number;
  /** Into how many steps the time between two old samples is cut. */
  readonly phases: number;
  /** `[phases + 1, taps]` */
  readonly weights: Float32Array;
}

const gcd = (a: number, b: number): number => (b === 0 ? a : gcd(b, a % b));

const sinc = (x: number): number => (x === 0 ? 1 : Math.sin(Math.PI * x) / (Math.PI * x));

/** The modified Bessel function of order 0. */
function bessel(x: number): number {
  let sum = 1;
  for (let k = 1, term = 1; term > 1e-10 * sum; k++) {
    term *= (x * x) / (4 * k * k);
    sum += term;
  }
  return sum;
}

async function designFilter(from: number, to: number): Promise<Filter> {
  const scale = Math.min(1, to / from);
  const half = Math.ceil(REACH / scale);
  const taps = 2 * half;
  const phases = Math.min(to / gcd(from, to), Math.floor(MOST_WEIGHTS / taps));
  const weights = new Float32Array((phases + 1) * taps);
  for (let phase = 0; phase <= phases; phase++) {
    const row = new Float64Array(taps).map((_, tap) => {
      const distance = tap - (half - 1) - phase / phases;
      return sinc(CUTOFF * scale * distance) * bessel(KAISER_BETA * Math.sqrt(1 - (distance / half) ** 2));
    });
    const sum = row.reduce((total, weight) => total + weight);
    for (let tap = 0; tap < taps; tap++) weights[phase * taps + tap] = row[tap] / sum;
    await yieldIfDue();
  }
  return { from, to, taps, phases, weights };
}

/** `time` is the first new sample's place, counted from `old[taps / 2 - 1]` in `to`ths of an old sample. */
function convolve(target: Float32Array, old: Float32Array, time: number, filter: Filter): void {
  const { from, to, taps, phases, weights } = filter;
  for (let i = 0; i < target.length; i++) {
    const place = time + i * from;
    const first = Math.floor(place / to) | 0;
    const row = (Math.round(((place - first * to) * phases) / to) * taps) | 0;
    let [even, odd] = [0, 0];
    for (let tap = 0; tap < taps; tap += 2) {
      even += old[first + tap] * weights[row + tap];
      odd += old[first + tap + 1] * weights[row + tap + 1];
    }
    target[i] = even + odd;
  }
}

/** The same sound at another rate. There is silence before its start and after its end. */
export function resampled(track: Track, to: number, signal: AbortSignal | undefined): Track {
  const from = track.sampleRate;
  if (from === to) return track;
  let designing: Promise<Filter> | undefined;

  async function fillBlock(target: Float32Array, start: number, filter: Filter): Promise<void> {
    const first = Math.floor((start * from) / to) - (filter.taps / 2 - 1);
    const time = (start * from) % to;
    const old = new Float32Array(Math.floor((time + (target.length - 1) * from) / to) + filter.taps);
    await track.fill(old.subarray(Math.max(0, -first), track.length - first), Math.max(0, first));
    const burst = Math.ceil(BURST / filter.taps);
    for (let done = 0; done < target.length; done += burst) {
      throwIfAborted(signal);
      convolve(target.subarray(done, done + burst), old, time + done * from, filter);
      await yieldIfDue();
    }
  }

  return {
    sampleRate: to,
    length: Math.ceil((track.length * to) / from),
    async fill(target: Float32Array, start: number): Promise<void> {
      designing ??= designFilter(from, to);
      const filter = await designing;
      const block = Math.ceil((BLOCK * to) / from);
      for (let done = 0; done < target.length; done += block) {
        await fillBlock(target.subarray(done, done + block), start + done, filter);
      }
    },
    close: (): Promise<void> => track.close(),
  };
}
