import { setTimeout as sleep } from "node:timers/promises";

/** Work that is ready to be run again and again. */
export interface Runnable {
  run(): unknown;
  /** Called after each turn, for threads that would otherwise spin into the next one. */
  rest?(): void;
}

/** One side of a comparison. */
export interface Contender extends Runnable {
  readonly label: string;
  /** What the last run computed. */
  results(): Promise<ArrayLike<number>[]>;
  dispose(): void | Promise<void>;
}

const PAUSE_MS = 25;
const WARM_MS = 40;
const TIMED_MS = 100;

/** Runs it at least once, and gives the mean seconds per run. */
async function repeat(contender: Runnable, milliseconds: number): Promise<number> {
  const start = performance.now();
  for (let runs = 1; ; runs++) {
    await contender.run();
    const elapsed = performance.now() - start;
    if (elapsed >= milliseconds) return elapsed / runs / 1000;
  }
}

/** Seconds per run, by contender and round. Turns alternate, so that a machine's drift falls on all alike. */
export async function interleave(contenders: readonly Runnable[], rounds: number): Promise<number[][]> {
  const seconds = contenders.map((): number[] => []);
  for (let round = 0; round < rounds; round++) {
    for (let turn = 0; turn < contenders.length; turn++) {
      const i = (round + turn) % contenders.length;
      await sleep(PAUSE_MS);
      await repeat(contenders[i], WARM_MS);
      seconds[i].push(await repeat(contenders[i], TIMED_MS));
      contenders[i].rest?.();
    }
  }
  return seconds;
}

/** Keeps the fastest of several ways to do one job, and disposes of the rest. */
export async function keepFastest(candidates: readonly Contender[]): Promise<Contender> {
  if (candidates.length === 1) return candidates[0];
  const best = (await interleave(candidates, 4)).map((seconds) => Math.min(...seconds));
  const winner = candidates[best.indexOf(Math.min(...best))];
  for (const candidate of candidates) if (candidate !== winner) await candidate.dispose();
  return winner;
}

/** Throws unless every value is within `tolerance` of the first contender's, as a share of its result's RMS. */
export async function checkAgreement(contenders: readonly Contender[], tolerance: number): Promise<void> {
  for (const contender of contenders) {
    await contender.run();
    contender.rest?.();
  }
  const [first, ...others] = contenders;
  const expected = await first.results();
  for (const other of others) {
    const actual = await other.results();
    const error = Math.max(...expected.map((values, i) => worstError(values, actual[i] ?? [])));
    if (!(error <= tolerance)) {
      throw new Error(`${first.label} and ${other.label} differ by ${error} of the RMS, where ${tolerance} is allowed`);
    }
  }
}

/** NaN, which passes no check, if a value is missing or NaN, or if both sides are all zeros. */
function worstError(expected: ArrayLike<number>, actual: ArrayLike<number>): number {
  let worst = 0;
  let squares = 0;
  for (let i = 0; i < Math.max(expected.length, actual.length); i++) {
    worst = Math.max(worst, Math.abs(expected[i] - actual[i]));
    squares += expected[i] ** 2;
  }
  return worst / Math.sqrt(squares / expected.length);
}

export function quantile(samples: readonly number[], share: number): number {
  const sorted = samples.toSorted((a, b) => a - b);
  const position = share * (sorted.length - 1);
  const [below, above] = [sorted[Math.floor(position)], sorted[Math.ceil(position)]];
  return below + (above - below) * (position % 1);
}

export function median(samples: readonly number[]): number {
  return quantile(samples, 0.5);
}

/** Round by round. */
export function ratios(numerators: readonly number[], denominators: readonly number[]): number[] {
  return numerators.map((value, round) => value / denominators[round]);
}
