// How fast each pair of a rotary embedding turns.
import { checkNumber } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import type { Node } from "../graph/node.js";
import { table } from "./leaves.js";

/** YaRN spares the fast pairs from position scaling: wholly those that make `betaFast` turns in the original length. */
export interface Yarn {
  readonly originalLength: number;
  readonly betaFast: number;
  readonly betaSlow: number;
  /** How far the fast pairs are spared, from 0 to 1. */
  readonly strength: number;
}

export interface Spectrum {
  readonly base: number;
  readonly dimensions: number;
  readonly positionScale: number;
  readonly yarn?: Yarn;
  /** Pair `i` takes the frequency of pair `steps[i]` in a rotation of so many dimensions, rather than its own. */
  readonly ladder?: { readonly dimensions: number; readonly steps: readonly number[] };
}

/** The last pair that YaRN spares wholly, and the first that it does not spare at all. */
export function yarnRange(dimensions: number, base: number, yarn: Omit<Yarn, "strength">): [number, number] {
  const pairMaking = (turns: number): number =>
    ((dimensions / 2) * Math.log(yarn.originalLength / (2 * Math.PI * turns))) / Math.log(base);
  return [
    Math.max(0, Math.floor(pairMaking(yarn.betaFast))),
    Math.min(dimensions - 1, Math.ceil(pairMaking(yarn.betaSlow))),
  ];
}

/** YaRN also lengthens the rotated part, to keep attention as sharp over the longer context. */
export function magnitudeOf({ yarn, positionScale }: Pick<Spectrum, "yarn" | "positionScale">): number {
  return yarn === undefined ? 1 : 1 - 0.1 * Math.log(positionScale);
}

/** Radians for each position, `[pairs]`. */
export function frequencyTable({ base, dimensions, positionScale, yarn, ladder }: Spectrum): Node {
  if (checkNumber("base", base) <= 0) refuse("ARGUMENT", `base must be positive, not ${base}`);
  for (const [name, value] of Object.entries({ positionScale, ...yarn })) checkNumber(name, value);
  const span = ladder?.dimensions ?? dimensions;
  const [first, last] = yarn ? yarnRange(span, base, yarn) : [0, 0];
  if (yarn && (positionScale <= 0 || Number.isNaN(first) || Number.isNaN(last))) {
    const given = JSON.stringify({ positionScale, ...yarn });
    refuse("ARGUMENT", `YaRN needs a positive scale, original length and betas, not ${given}`);
  }
  const identity = `rope ${base} ${positionScale} ${yarn?.strength} ${first} ${last} ${span} ${ladder?.steps}`;
  return table(identity, "f32", [dimensions / 2], (pair) => {
    const ramp = Math.min(1, Math.max(0, (pair - first) / Math.max(0.001, last - first)));
    const spared = (yarn?.strength ?? 0) * (1 - ramp);
    return base ** ((-2 * (ladder?.steps[pair] ?? pair)) / span) * (positionScale * (1 - spared) + spared);
  });
}
