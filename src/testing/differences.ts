// Estimates of a weighted sum's derivatives, from nothing but a function's values.
import type { HostTensor, HostValues } from "../api/host-tensor.js";

/** The weight of each step's difference from the centre, by how many points there are. */
const STENCILS = {
  2: [
    { steps: -1, share: -1 / 2 },
    { steps: 1, share: 1 / 2 },
  ],
  4: [
    { steps: -2, share: 1 / 12 },
    { steps: -1, share: -8 / 12 },
    { steps: 1, share: 8 / 12 },
    { steps: 2, share: -1 / 12 },
  ],
} as const;

export interface Probe {
  /** The function's result, for what the inputs hold now. */
  evaluate(): Promise<HostTensor>;
  /** Its result for the inputs as they were given. */
  readonly centre: HostTensor;
  readonly weights: Float32Array;
  readonly points: keyof typeof STENCILS;
  readonly step: number;
}

export interface Estimate {
  /** Of the weighted sum. */
  readonly slope: number;
  /** At a kink or a jump, the least and the greatest slope between neighbouring points. */
  readonly bounds: readonly [number, number];
  /** The slope of each element of the result that moved at all. */
  readonly elementSlopes: readonly number[];
}

/** Four chords tell a kink from a bend, along which they change evenly; and a bend must not excuse a wrong gradient. */
function boundsOf(chords: readonly number[], slope: number): [number, number] {
  const [least, greatest] = [Math.min(...chords), Math.max(...chords)];
  const unevenness = chords.slice(2).map((chord, i) => Math.abs(chord - 2 * chords[i + 1] + chords[i]));
  const isBend = unevenness.length > 0 && Math.max(...unevenness) < (greatest - least) / 8;
  return isBend ? [slope, slope] : [least, greatest];
}

/** Nudges one element of an input, and puts it back. */
export async function estimate(probe: Probe, data: Float64Array, position: number): Promise<Estimate> {
  const { centre, weights, points, step } = probe;
  const original = data[position];
  const slopes = new Map<number, number>();
  const curve = [{ steps: 0, rise: 0 }];
  let slope = 0;
  for (const { steps, share } of STENCILS[points]) {
    data[position] = original + steps * step;
    const values = (await probe.evaluate()).data;
    let rise = 0;
    // Subtracting before summing keeps the rounding of unmoved elements out, and lets them be infinite.
    for (let i = 0; i < values.length; i++) {
      if (values[i] === centre.data[i]) continue;
      const change = values[i] - centre.data[i];
      rise += weights[i] * change;
      slopes.set(i, (slopes.get(i) ?? 0) + (share * change) / step);
    }
    slope += (share * rise) / step;
    curve.push({ steps, rise });
  }
  data[position] = original;
  curve.sort((a, b) => a.steps - b.steps);
  const chords = curve.slice(1).map(({ rise }, i) => (rise - curve[i].rise) / step);
  return { slope, bounds: boundsOf(chords, slope), elementSlopes: [...slopes.values()] };
}

/** The same values in f64, in an array that may be nudged. */
export function inF64({ shape, data }: HostTensor): HostValues & { readonly data: Float64Array } {
  return { shape, dtype: "f64", data: Float64Array.from(data) };
}
