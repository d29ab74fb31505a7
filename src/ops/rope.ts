import { checkInteger, checkNumber } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { show } from "../base/values.js";
import { broadcastsTo, denseLayout, formatShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { cast, contiguous, withUpcast } from "./cast.js";
import { checkRank } from "./checks.js";
import { add, cos, div, mul, neg, sin } from "./elementwise.js";
import { table } from "./leaves.js";
import { sum } from "./reduce.js";
import { asStridedScatter, slice } from "./strided.js";
import { expand, flip, reshape, sliceLayout, unsqueeze, withGradient } from "./views.js";

interface Rotation {
  /** Pairs are neighbours, rather than one element from each half of the rotated part. */
  readonly interleaved: boolean;
  /** Where the rotated part starts in each row. */
  readonly start: number;
  /** Multiplies the rotated part. */
  readonly magnitude: number;
}

/** Turns each pair of a row by its angle. The angles are `[..., pairs]`, and broadcast against the other axes. */
function rotatePairs(input: Node, angles: Node, { interleaved, start, magnitude }: Rotation): Node {
  const pairs = angles.shape[angles.rank - 1];
  const run = { axis: input.rank - 1, start, length: 2 * pairs, step: 1 };
  const partner = interleaved ? -1 : -2;
  // With the angle negated for the first of each pair, both are x * cos + partner * sin.
  const signs = table("pair signs", "f32", interleaved ? [2] : [2, 1], (index) => 2 * index - 1);
  const shared = unsqueeze(angles, partner);
  const signed = mul(shared, signs);
  const scaled = (part: Node): Node => (magnitude === 1 ? part : mul(part, magnitude));
  // Both of a pair share the trigonometry, and then each has an entry, which keeps the rotation's loads contiguous.
  const cosines = contiguous(expand(scaled(cos(shared)), signed.shape));
  const sines = mul(scaled(sin(shared)), signs);
  const turn = (x: Node, by: Node): Node => add(mul(x, cosines), mul(flip(x, partner), by));

  return withUpcast(input, (x) => {
    const part = slice(x, -1, start, start + run.length);
    const paired = reshape(part, [...x.shape.slice(0, -1), ...(interleaved ? [pairs, 2] : [2, pairs])]);
    const turned = withGradient(turn(paired, sines), [paired, signed], (g, y) => [
      turn(g, neg(sines)),
      mul(g, flip(y, partner)),
    ]);
    const rotated = reshape(turned, part.shape);
    return part === x ? rotated : asStridedScatter(x, rotated, sliceLayout(denseLayout(x.shape), run));
  });
}

export interface RopeSettings extends Omit<RopeFrequencies, "dimensions"> {
  readonly dimensions: number | undefined;
  readonly interleaved: boolean;
  /** Where the rotated part starts in each row. */
  readonly offset: number;
  readonly magnitude: number;
  /** Divides each pair's frequency. */
  readonly frequencyFactors?: Node;
  /** For each pair, which coordinate on the positions' last axis turns it. */
  readonly coordinates?: readonly number[];
}

function checkPositions(x: Node, positions: Node, hasCoordinates: boolean): void {
  if (hasCoordinates) checkRank("positions with coordinates", positions, 1);
  const rows = x.shape.slice(0, -1);
  const given = hasCoordinates ? positions.shape.slice(0, -1) : positions.shape;
  if (given.length <= rows.length && broadcastsTo(given, rows)) return;
  const subject = `positions of shape ${formatShape(positions.shape)}${hasCoordinates ? ", but for the last axis," : ""}`;
  const hint = `if heads come after tokens, use positions.unsqueeze(${hasCoordinates ? -2 : -1})`;
  refuse(
    "SHAPE",
    `${subject} must broadcast to ${formatShape(rows)}, the rows of shape ${formatShape(x.shape)}; ${hint}`,
  );
}

/** `[..., pairs]`: the position that each pair takes from `[..., coordinates]`. */
function chosenPositions(positions: Node, coordinates: readonly number[], pairs: number): Node {
  const count = positions.shape[positions.rank - 1];
  const isCoordinate = (each: number): boolean => Number.isInteger(each) && each >= 0 && each < count;
  if (!Array.isArray(coordinates) || coordinates.length !== pairs || !coordinates.every(isCoordinate)) {
    const wanted = `a whole number below ${count} for each of the ${pairs} pairs`;
    refuse("ARGUMENT", `coordinates must hold ${wanted}, not ${show(coordinates)}`);
  }
  const choices = table(`coordinates ${coordinates}`, "f32", [count, pairs], (index) =>
    Number(coordinates[index % pairs] === Math.floor(index / pairs)),
  );
  return sum(mul(unsqueeze(positions, -1), choices), -2);
}

/** Rotary position embedding. The positions broadcast against all axes of `x` but the last. */
export function rope(x: Node, positions: Node, settings: RopeSettings): Node {
  const { frequencyFactors: factors, coordinates, interleaved } = settings;
  checkRank("the input", x, 1);
  const start = checkInteger("offset", settings.offset, 0);
  const room = Math.max(0, x.shape[x.rank - 1] - start);
  const dimensions = checkInteger("dimensions", settings.dimensions ?? room, 0);
  if (dimensions % 2 !== 0 || start + dimensions > x.shape[x.rank - 1]) {
    const part = start === 0 ? dimensions : `${dimensions} from offset ${start}`;
    refuse("SHAPE", `rotates an even number of elements of each row, not ${part} of shape ${formatShape(x.shape)}`);
  }
  checkPositions(x, positions, coordinates !== undefined);
  const pairs = dimensions / 2;
  if (factors !== undefined && (factors.rank !== 1 || factors.size !== pairs)) {
    refuse("SHAPE", `needs one frequency factor a pair, shape [${pairs}], not ${formatShape(factors.shape)}`);
  }
  const frequencies = frequencyTable({ ...settings, dimensions });
  const places = cast(positions, "f32");
  const angles = mul(
    coordinates === undefined ? unsqueeze(places, -1) : chosenPositions(places, coordinates, pairs),
    factors === undefined ? frequencies : div(frequencies, factors),
  );
  const magnitude = checkNumber("magnitude", settings.magnitude) * yarnAttentionFactor(settings);
  return rotatePairs(x, angles, { interleaved, start, magnitude });
}

// How fast each pair of a rotary embedding turns.

/** YaRN spares the fast pairs from position scaling: wholly those that make `betaFast` turns in the original length. */
export interface Yarn {
  readonly originalLength: number;
  readonly betaFast: number;
  readonly betaSlow: number;
  /** How far the fast pairs are spared, from 0 to 1. */
  readonly strength: number;
}

export interface RopeFrequencies {
  readonly base: number;
  readonly dimensions: number;
  readonly positionScale: number;
  readonly yarn?: Yarn;
  /** Pair `i` takes the frequency of pair `steps[i]` in a rotation of so many dimensions, rather than its own. */
  readonly frequencyMap?: { readonly dimensions: number; readonly indices: readonly number[] };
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
export function yarnAttentionFactor({ yarn, positionScale }: Pick<RopeFrequencies, "yarn" | "positionScale">): number {
  return yarn === undefined ? 1 : 1 - 0.1 * Math.log(positionScale);
}

/** Radians for each position, `[pairs]`. */
export function frequencyTable({ base, dimensions, positionScale, yarn, frequencyMap: ladder }: RopeFrequencies): Node {
  if (checkNumber("base", base) <= 0) refuse("ARGUMENT", `base must be positive, not ${base}`);
  for (const [name, value] of Object.entries({ positionScale, ...yarn })) checkNumber(name, value);
  const span = ladder?.dimensions ?? dimensions;
  const [first, last] = yarn ? yarnRange(span, base, yarn) : [0, 0];
  if (yarn && (positionScale <= 0 || Number.isNaN(first) || Number.isNaN(last))) {
    const given = JSON.stringify({ positionScale, ...yarn });
    refuse("ARGUMENT", `YaRN needs a positive scale, original length and betas, not ${given}`);
  }
  const identity = `rope ${base} ${positionScale} ${yarn?.strength} ${first} ${last} ${span} ${ladder?.indices}`;
  return table(identity, "f32", [dimensions / 2], (pair) => {
    const ramp = Math.min(1, Math.max(0, (pair - first) / Math.max(0.001, last - first)));
    const spared = (yarn?.strength ?? 0) * (1 - ramp);
    return base ** ((-2 * (ladder?.indices[pair] ?? pair)) / span) * (positionScale * (1 - spared) + spared);
  });
}
