// Rotary position embedding (RoPE), with YaRN and multi-axis positions (M-RoPE). The frequencies are a table computed
// on the host. The rotation is `x * cos + flip(x) * sin`, where a flipped view swaps the two elements of each pair.
import { checkInteger, checkNumber } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { show } from "../base/values.js";
import { broadcastsTo, denseLayout, formatShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { cast, withUpcast } from "./cast.js";
import { checkRank } from "./checks.js";
import { add, cos, div, mul, neg, sin } from "./elementwise.js";
import { table } from "./leaves.js";
import { sum } from "./reduce.js";
import { asStridedScatter, slice } from "./strided.js";
import { flip, reshape, sliceLayout, unsqueeze, withGradient } from "./views.js";

export interface RopeSettings extends Omit<RopeFrequencies, "dimensions"> {
  readonly dimensions: number | undefined;
  readonly interleaved: boolean;
  /** Where the rotated part starts in each row. */
  readonly offset: number;
  readonly magnitude: number;
  /** Divides each pair's frequency. */
  readonly frequencyFactors?: Node;
  /** M-RoPE: for each pair, the coordinate on the positions' last axis that rotates it. */
  readonly coordinates?: readonly number[];
}

export interface RopeFrequencies {
  readonly base: number;
  readonly dimensions: number;
  readonly positionScale: number;
  readonly yarn?: Yarn;
  /** Pair `i` takes the frequency that pair `indices[i]` has in a RoPE of these `dimensions`, and not its own. */
  readonly frequencyMap?: { readonly dimensions: number; readonly indices: readonly number[] };
}

/**
 * YaRN (Peng and others, 2023) interpolates only the low frequencies. A pair that makes at least `betaFast` rotations
 * in the original length is extrapolated, one that makes at most `betaSlow` is interpolated, and a ramp joins the two.
 */
export interface Yarn {
  readonly originalLength: number;
  readonly betaFast: number;
  readonly betaSlow: number;
  /** The weight of extrapolation for the high frequencies, from 0 to 1. */
  readonly strength: number;
  /** `false` leaves the ends of the ramp between pairs. */
  readonly truncate?: boolean;
}

/** The positions broadcast against all axes of `x` but the last. */
export function rope(x: Node, positions: Node, settings: RopeSettings): Node {
  const { frequencyFactors: factors, coordinates, interleaved } = settings;
  checkRank("the input", x, 1);
  const start = checkInteger("offset", settings.offset, 0);
  const available = Math.max(0, x.shape[x.rank - 1] - start);
  const dimensions = checkInteger("dimensions", settings.dimensions ?? available, 0);
  if (dimensions % 2 !== 0 || start + dimensions > x.shape[x.rank - 1]) {
    const part = start === 0 ? dimensions : `${dimensions} from offset ${start}`;
    refuse("SHAPE", `rotates an even number of elements of each row, not ${part} of shape ${formatShape(x.shape)}`);
  }
  checkPositions(x, positions, coordinates !== undefined);
  const pairs = dimensions / 2;
  if (factors !== undefined && (factors.rank !== 1 || factors.size !== pairs)) {
    refuse("SHAPE", `needs one frequency factor a pair, shape [${pairs}], not ${formatShape(factors.shape)}`);
  }
  const partner = interleaved ? -1 : -2;
  const frequencies = frequencyTable({ ...settings, dimensions }, interleaved);
  const floatPositions = cast(positions, "f32");
  const pairPositions =
    coordinates === undefined ? unsqueeze(floatPositions, -1) : selectPositions(floatPositions, coordinates, pairs);
  const angles = mul(
    unsqueeze(pairPositions, partner),
    factors === undefined ? frequencies : div(frequencies, unsqueeze(factors, partner)),
  );
  const magnitude = checkNumber("magnitude", settings.magnitude) * yarnAttentionFactor(settings);
  return rotatePairs(x, angles, { interleaved, start, magnitude });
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

/** Selects each pair's position from `[..., coordinates]`, by a one-hot matrix. The result is `[..., pairs]`. */
function selectPositions(positions: Node, coordinates: readonly number[], pairs: number): Node {
  const count = positions.shape[positions.rank - 1];
  const isCoordinate = (each: number): boolean => Number.isInteger(each) && each >= 0 && each < count;
  if (!Array.isArray(coordinates) || coordinates.length !== pairs || !coordinates.every(isCoordinate)) {
    const wanted = `a whole number below ${count} for each of the ${pairs} pairs`;
    refuse("ARGUMENT", `coordinates must hold ${wanted}, not ${show(coordinates)}`);
  }
  const oneHot = table(`coordinates ${coordinates}`, "f32", [count, pairs], (index) =>
    Number(coordinates[index % pairs] === Math.floor(index / pairs)),
  );
  return sum(mul(unsqueeze(positions, -1), oneHot), -2);
}

interface Rotation {
  /** Pairs are adjacent (GPT-J style), rather than one element from each half of the rotated part (NeoX style). */
  readonly interleaved: boolean;
  /** Where the rotated part starts in each row. */
  readonly start: number;
  /** Multiplies the rotated part. */
  readonly magnitude: number;
}

/**
 * Rotates each pair of a row. The angles are `[..., pairs, 2]` if interleaved, and otherwise `[..., 2, pairs]`. With the
 * angle negated for the first of each pair, both results are `x * cos + partner * sin`.
 */
function rotatePairs(input: Node, angles: Node, { interleaved, start, magnitude }: Rotation): Node {
  const pairs = angles.shape[angles.rank - (interleaved ? 2 : 1)];
  const range = { axis: input.rank - 1, start, length: 2 * pairs, step: 1 };
  const partner = interleaved ? -1 : -2;
  const [cosines, sines] = [cos(angles), sin(angles)].map((part) => (magnitude === 1 ? part : mul(part, magnitude)));
  const rotate = (x: Node, by: Node): Node => add(mul(x, cosines), mul(flip(x, partner), by));

  return withUpcast(input, (x) => {
    const part = slice(x, -1, start, start + range.length);
    const paired = reshape(part, [...x.shape.slice(0, -1), ...(interleaved ? [pairs, 2] : [2, pairs])]);
    const rotatedPairs = withGradient(rotate(paired, sines), [paired, angles], (g, y) => [
      rotate(g, neg(sines)),
      mul(g, flip(y, partner)),
    ]);
    const rotated = reshape(rotatedPairs, part.shape);
    return part === x ? rotated : asStridedScatter(x, rotated, sliceLayout(denseLayout(x.shape), range));
  });
}

/** The inverse frequencies, in radians for each position, laid out and negated as `rotatePairs` takes its angles. */
function frequencyTable(settings: RopeFrequencies, interleaved: boolean): Node {
  const { base, dimensions, positionScale, yarn, frequencyMap } = settings;
  if (checkNumber("base", base) <= 0) refuse("ARGUMENT", `base must be positive, not ${base}`);
  const { truncate: _, ...numbers } = { positionScale, ...yarn };
  for (const [name, value] of Object.entries(numbers)) checkNumber(name, value);
  const span = frequencyMap?.dimensions ?? dimensions;
  const [first, last] = yarn ? yarnRange(span, base, yarn) : [0, 0];
  if (yarn && (positionScale <= 0 || Number.isNaN(first) || Number.isNaN(last))) {
    const given = JSON.stringify(numbers);
    refuse("ARGUMENT", `YaRN needs a positive scale, original length and betas, not ${given}`);
  }
  const identity = `rope ${base} ${positionScale} ${yarn?.strength} ${first} ${last} ${span} ${frequencyMap?.indices}`;
  const pairs = dimensions / 2;
  return table(`${identity} ${interleaved}`, "f32", interleaved ? [pairs, 2] : [2, pairs], (index) => {
    const [pair, sign] = interleaved ? [index >> 1, 2 * (index & 1) - 1] : [index % pairs, index < pairs ? -1 : 1];
    const ramp = Math.min(1, Math.max(0, (pair - first) / Math.max(0.001, last - first)));
    const extrapolated = (yarn?.strength ?? 0) * (1 - ramp);
    return (
      sign *
      base ** ((-2 * (frequencyMap?.indices[pair] ?? pair)) / span) *
      (positionScale * (1 - extrapolated) + extrapolated)
    );
  });
}

/** YaRN's correction range: the last pair that is wholly extrapolated, and the first that is wholly interpolated. */
export function yarnRange(dimensions: number, base: number, yarn: Omit<Yarn, "strength">): [number, number] {
  const pairFor = (rotations: number): number =>
    ((dimensions / 2) * Math.log(yarn.originalLength / (2 * Math.PI * rotations))) / Math.log(base);
  const [first, last] = [pairFor(yarn.betaFast), pairFor(yarn.betaSlow)];
  const [low, high] = yarn.truncate === false ? [first, last] : [Math.floor(first), Math.ceil(last)];
  return [Math.max(0, low), Math.min(dimensions - 1, high)];
}

/** YaRN also scales the rotated part, to keep attention as sharp over the longer context. */
function yarnAttentionFactor({ yarn, positionScale }: Pick<RopeFrequencies, "yarn" | "positionScale">): number {
  return yarn === undefined ? 1 : 1 - 0.1 * Math.log(positionScale);
}
