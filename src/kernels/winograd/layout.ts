import { roundUp } from "../../base/math.js";
import { elementCount } from "../../dtypes/layout.js";
import type { Convolution } from "../conv/problem.js";
import { type Axis, type Box, type Images, lengthsOf } from "../conv/problem.js";
import { CACHE_LINE, type Target } from "../language/emitter.js";
import type { Range } from "../task.js";
import { type Scheme, schemeFor } from "./transform.js";

/** A convolution over a batch, rows and columns, with all that decides its rounding. */
export interface Design extends Convolution {
  readonly target: Target;
  /** Down and across. */
  readonly schemes: readonly Scheme[];
  readonly points: number;
  /** How many channels are summed in registers. */
  readonly depth: number;
  /** How many vectors of outputs are computed together. */
  readonly width: number;
}

/** Channels and outputs come in multiples of this, so that no target has a partial vector or tile of them. */
export const CHANNEL_GRAIN = 16;
/** Bytes for each output channel in a block of the weights' points, which should not leave the second cache. */
const WEIGHT_BYTES = 5 * 1024;

const ONE_ROW: Axis = { extent: 1, places: 1, taps: 1, stride: 1, dilation: 1, before: 0 };

const weightPoints = ([down, across]: readonly Scheme[]): number => down.taps.length * across.taps.length;

export function designFor(target: Target, problem: Convolution): Design {
  const isFlat = problem.axes.length === 2;
  const withRows = (images: Images): Images =>
    isFlat ? { ...images, strides: images.strides.toSpliced(1, 0, 0) } : images;
  const axes = isFlat ? problem.axes.toSpliced(1, 0, ONE_ROW) : problem.axes;
  const schemes = axes.slice(1).map(schemeFor);
  const points = schemes[0].points * schemes[1].points;
  const { winogradOutputs } = target.tuning;
  const width = (problem.outputs % winogradOutputs === 0 ? winogradOutputs : CHANNEL_GRAIN) / target.lanes;
  const deepest = WEIGHT_BYTES / (4 * weightPoints(schemes));
  let depth = CHANNEL_GRAIN * Math.floor(deepest / CHANNEL_GRAIN);
  while (problem.channels % depth !== 0) depth -= CHANNEL_GRAIN;
  return { ...problem, axes, x: withRows(problem.x), y: withRows(problem.y), target, schemes, points, depth, width };
}

/** Where things lie in scratch memory for a box of tiles, in bytes. A slab comes first. */
export interface Layout {
  readonly box: Box;
  /** How many tiles are multiplied together, and how many such groups cover the box. */
  readonly height: number;
  readonly groups: number;
  /** The input's points: `[channels / lanes, points, tiles, lanes]`. */
  readonly inputs: number;
  readonly inputStep: number;
  /** The weights' points: `[points, depth, width, lanes]`. */
  readonly weights: number;
  readonly weightStep: number;
  /** Their products: `[points, tiles, width, lanes]`. */
  readonly sums: number;
  readonly sumStep: number;
  /** The largest magnitude among the channels of each of a slab's elements, as bits: `[items, rows, columns]`. */
  readonly peaks: number;
  readonly peakStep: number;
  readonly end: number;
}

/** The input elements under some tiles of an axis, of which the padding has those outside it. */
export function inputUnder({ stride, before }: Axis, { places, reach }: Scheme, tiles: Range): Range {
  return { start: tiles.start * places * stride - before, length: (tiles.length - 1) * places * stride + reach };
}

/** The places of a box of tiles, down and across. The last tiles may be partial. */
export function placesOf({ axes, schemes }: Design, box: Box): Range[] {
  return schemes.map(({ places }, i) => {
    const start = box[i + 1].start * places;
    return { start, length: Math.min(box[i + 1].length * places, axes[i + 1].places - start) };
  });
}

/** Fewer tiles would leave too few sums to hide their latency. */
const SHORTEST = 4;

export function tallest({ target, width }: Design): number {
  const spare = target.vectorRegisters - width;
  return Math.floor(target.hoistsLoads ? spare / (width + 1) : (spare - 1) / width);
}

export const isSignal = ({ axes }: Design): boolean => axes[1] === ONE_ROW;

/** The last group is filled up with zeros. Signals come in all lengths, and a new one should need no new kernel. */
function heightFor(design: Design, tiles: number): number {
  if (isSignal(design)) return tallest(design);
  let best = Math.min(tiles, tallest(design));
  for (let height = best - 1; height >= SHORTEST; height--)
    if (roundUp(tiles, height) < roundUp(tiles, best)) best = height;
  return best;
}

/** An odd number of cache lines spreads the points over all of the cache's sets. */
const oddLines = (bytes: number): number => roundUp(bytes + CACHE_LINE, 2 * CACHE_LINE) - CACHE_LINE;

export function layOut(design: Design, box: Box): Layout {
  const { target, axes, schemes, points, channels, depth, width } = design;
  const vectorBytes = 4 * target.lanes;
  const tiles = elementCount(lengthsOf(box));
  const height = heightFor(design, tiles);
  const groups = Math.ceil(tiles / height);
  const slab = schemes.map((scheme, i) => inputUnder(axes[i + 1], scheme, box[i + 1]).length);
  const [inputStep, weightStep, sumStep] = [groups * height, depth * width, groups * height * width].map((vectors) =>
    oddLines(vectors * vectorBytes),
  );
  const inputs = roundUp(elementCount(slab) * vectorBytes, CACHE_LINE);
  const weights = inputs + (channels / target.lanes) * points * inputStep;
  const sums = weights + weightPoints(schemes) * weightStep;
  const [peaks, peakStep] = [sums + points * sumStep, 4 * elementCount(slab)];
  // Peaks move in whole vectors, of which the last may overhang.
  const end = peaks + roundUp(box[0].length * peakStep + vectorBytes, CACHE_LINE);
  return { box, height, groups, inputs, inputStep, weights, weightStep, sums, sumStep, peaks, peakStep, end };
}
