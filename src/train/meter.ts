import type { HostTensor } from "../index.js";

/** A mean over items. */
export interface Estimate {
  readonly mean: number;
  /** How far chance may have moved the mean. It is NaN when there was only one value to go by. */
  readonly standardError: number;
}

/** The loss for each item, and each further metric under its name. */
export type Metrics = { readonly loss: Estimate } & Readonly<Record<string, Estimate>>;

/** @internal Welford's running sums, for samples that are each the mean of some items. */
export interface Tally {
  samples: number;
  items: number;
  mean: number;
  /** Of the samples' deviations from the mean, each times its number of items. */
  squares: number;
}

/** @internal By metric. It is plain data, so that a checkpoint can hold an unfinished epoch's. */
export type Meter = Record<string, Tally>;

/** @internal Each metric has a value for each item, or one for them all. */
export function record(meter: Meter, metrics: Record<string, HostTensor>, items: number): void {
  for (const [name, { data }] of Object.entries(metrics)) {
    if (!Object.hasOwn(meter, name)) meter[name] = { samples: 0, items: 0, mean: 0, squares: 0 };
    const tally = meter[name];
    const weight = items / data.length;
    for (const value of data) {
      const deviation = value - tally.mean;
      tally.samples++;
      tally.items += weight;
      // An infinite mean stays so, where its deviations would make it NaN.
      tally.mean += Number.isFinite(deviation) ? (deviation * weight) / tally.items : value;
      tally.squares += weight * deviation * (value - tally.mean);
    }
  }
}

/** @internal */
export function summarize(meter: Meter): Metrics {
  const estimates = Object.entries(meter).map(([name, { samples, items, mean, squares }]) => [
    name,
    { mean, standardError: samples > 1 ? Math.sqrt(squares / (samples - 1) / items) : Number.NaN },
  ]);
  return { loss: { mean: Number.NaN, standardError: Number.NaN }, ...Object.fromEntries(estimates) };
}
