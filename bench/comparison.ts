// A line of the one table: our speed at some work against a peer's.
import { quantile } from "./measure.js";

/** The lower quartile, the median and the upper quartile. */
export type Spread = readonly [number, number, number];

export interface Rival {
  readonly name: string;
  readonly version: string;
  /** Which of its ways was the fastest; empty if it has only one. */
  readonly way: string;
  readonly rate: number;
}

/** With both a ratio and a share, either will do. */
export interface Goal {
  /** The least speed that we aim for, as a multiple of the fastest rival's. */
  readonly ratio?: number;
  /** The least share of the peak. */
  readonly share?: number;
  /** It is one of so many rows whose geometric mean has a goal too. */
  readonly mean?: { readonly name: string; readonly rows: number; readonly ratio: number };
}

export interface Comparison {
  readonly unit: string;
  readonly rate: number;
  /** The fastest first. */
  readonly rivals: readonly Rival[];
  /** Peers that the goal names, but that could not be loaded. */
  readonly missing?: readonly string[];
  /** Our speed over the first rival's, round by round. */
  readonly ratio?: Spread;
  readonly goal?: Goal;
  readonly peak?: { readonly name: string; readonly rate: number; readonly share: number };
}

export interface Line extends Partial<Comparison> {
  readonly work: string;
}

export const HEADINGS = ["ggml-ts", "Of peak", "Ratio", "Goal", "Against"];

export function spreadOf(samples: readonly number[]): Spread {
  return [quantile(samples, 0.25), quantile(samples, 0.5), quantile(samples, 0.75)];
}

/** Undefined without a goal, or if a missing peer might have been the fastest. */
export function isMet({ goal, ratio, peak, missing }: Line): boolean | undefined {
  if (!goal) return undefined;
  if (goal.share !== undefined && peak && peak.share >= goal.share) return true;
  if (goal.ratio === undefined) return peak ? false : undefined;
  return !ratio || missing?.length ? undefined : ratio[1] >= goal.ratio;
}

/** If the last line completes a set, that set's geometric mean, which has no spread. */
function meanAfter(lines: readonly Line[]): Line[] {
  const mean = lines.at(-1)?.goal?.mean;
  const members = lines.filter((line) => line.goal?.mean?.name === mean?.name);
  if (!mean || members.length !== mean.rows) return [];
  const value = members.reduce((product, { ratio }) => product * (ratio?.[1] ?? Number.NaN), 1) ** (1 / mean.rows);
  const missing = [...new Set(members.flatMap((line) => line.missing ?? []))];
  const ratio = Number.isNaN(value) ? undefined : ([value, value, value] as const);
  return [{ work: `${mean.name}, geometric mean`, ratio, goal: { ratio: mean.ratio }, missing }];
}

/** What a row adds to the table. */
export function linesAfter(earlier: readonly Line[], work: string, comparisons: readonly Comparison[]): Line[] {
  const lines: Line[] = [];
  for (const comparison of comparisons) {
    lines.push({ work, ...comparison });
    lines.push(...meanAfter([...earlier, ...lines]));
  }
  return lines;
}

const percent = (share: number): string => `${Math.floor(100 * share)}%`;
const figure = (rate: number): string => rate.toFixed(rate < 100 ? 1 : 0);

/** Rounded down, so that a miss never looks like its goal. */
export function formatRatio(ratio: number): string {
  return (Math.floor(ratio * 100 + 1e-9) / 100).toFixed(2);
}

function goalCell(line: Line): string {
  if (!line.goal) return "";
  const { ratio, share } = line.goal;
  const met = isMet(line);
  const verdict = met === undefined ? "not judged" : met ? "met" : "MISSED";
  const terms = [ratio && `${ratio.toFixed(2).replace(/0$/, "")}x`, share && percent(share)];
  return `${terms.filter(Boolean).join(" or ")}: ${verdict}`;
}

/** Under `HEADINGS`. */
export function cellsOf(line: Line): string[] {
  const { unit, rate, peak, ratio, rivals = [], missing = [] } = line;
  const [low, middle, high] = ratio?.map(formatRatio) ?? [];
  const against = [
    ...rivals.map((rival) => `${rival.name} ${figure(rival.rate)}${rival.way && ` (${rival.way})`}`),
    ...missing.map((name) => `${name} is MISSING`),
  ];
  return [
    rate === undefined ? "" : `${figure(rate)} ${unit}`,
    peak ? `${percent(peak.share)} of ${peak.name}` : "",
    ratio ? `${middle}x${rate === undefined ? "" : ` (${low}-${high})`}` : "",
    goalCell(line),
    against.join(", "),
  ];
}
