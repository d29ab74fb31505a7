import { setTimeout as sleep } from "node:timers/promises";

/** Work that is ready to be run again and again. */
export interface Runnable {
  run(): unknown;
  /** For work in another process, which times itself as `repeat` would, so that no message is counted. */
  repeat?(milliseconds: number): Promise<number>;
  /** Called after each turn, for threads that would otherwise spin into the next one. */
  rest?(): unknown;
}

/** One side of a comparison. */
export interface Contender extends Runnable {
  readonly label: string;
  /** What the last run computed. */
  results(): Promise<ArrayLike<number>[]>;
  dispose(): void | Promise<void>;
}

const PAUSE_MS = 10;
const MOST_PAUSES = 50;
const WARM_MS = 20;
const TIMED_MS = 60;
/** A run this long gains nothing from a warm-up, so it is a whole turn. */
const LONG_RUN_SECONDS = 0.2;
/** A way that takes this many times as long as another gets no second try. */
const HOPELESS = 3;

/** Waits until this process's threads have stopped spinning. */
export async function quiesce(): Promise<void> {
  for (let pauses = 0; pauses < MOST_PAUSES; pauses++) {
    const before = process.cpuUsage();
    await sleep(PAUSE_MS);
    const { user, system } = process.cpuUsage(before);
    if ((user + system) / 1000 < PAUSE_MS / 4) return;
  }
}

/** Runs it at least once, and gives the mean seconds per run. */
async function repeat(contender: Runnable, milliseconds: number): Promise<number> {
  if (contender.repeat) return contender.repeat(milliseconds);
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
      await quiesce();
      const first = await repeat(contenders[i], WARM_MS);
      seconds[i].push(first > LONG_RUN_SECONDS ? first : await repeat(contenders[i], TIMED_MS));
      await contenders[i].rest?.();
    }
  }
  return seconds;
}

/** Of several ways to do one job. */
export async function fastest<Way extends Runnable>(ways: readonly Way[]): Promise<Way> {
  if (ways.length === 1) return ways[0];
  const first = (await interleave(ways, 1)).flat();
  const finalists = ways.filter((_, i) => first[i] < HOPELESS * Math.min(...first));
  if (finalists.length === 1) return finalists[0];
  const later = await interleave(finalists, 2);
  const best = finalists.map((way, i) => Math.min(first[ways.indexOf(way)], ...later[i]));
  return finalists[best.indexOf(Math.min(...best))];
}

/** How far one result may lie from another, as a share of its RMS: at any value, or in the RMS of the differences. */
export type Tolerance = { readonly worst: number } | { readonly rms: number };

/** Runs each once, and throws unless all agree with the first. A number is the worst error allowed in any result. */
export async function checkAgreement(
  contenders: readonly Contender[],
  tolerances: number | readonly Tolerance[],
): Promise<void> {
  for (const contender of contenders) {
    await contender.run();
    await contender.rest?.();
  }
  await checkResults(contenders, tolerances);
}

/** The same check, of the runs that they have last made. */
export async function checkResults(
  [first, ...others]: readonly Pick<Contender, "label" | "results">[],
  tolerances: number | readonly Tolerance[],
): Promise<void> {
  const expected = await first.results();
  for (const other of others) {
    const actual = await other.results();
    for (const [i, values] of expected.entries()) {
      const tolerance = typeof tolerances === "number" ? { worst: tolerances } : tolerances[i];
      const { worst, rms } = errors(values, actual[i] ?? []);
      const [error, limit] = "worst" in tolerance ? [worst, tolerance.worst] : [rms, tolerance.rms];
      if (error <= limit) continue;
      throw new Error(
        `${first.label} and ${other.label} differ in result ${i} by ${error} of the RMS, where ${limit} is allowed`,
      );
    }
  }
}

/** NaN, which passes no check, if a value is missing or NaN, or if both sides are all zeros. */
function errors(expected: ArrayLike<number>, actual: ArrayLike<number>): { worst: number; rms: number } {
  let [worst, errorSquares, squares] = [0, 0, 0];
  for (let i = 0; i < Math.max(expected.length, actual.length); i++) {
    const error = Math.abs(expected[i] - actual[i]);
    worst = Math.max(worst, error);
    errorSquares += error * error;
    squares += expected[i] * expected[i];
  }
  return { worst: worst / Math.sqrt(squares / expected.length), rms: Math.sqrt(errorSquares / squares) };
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
