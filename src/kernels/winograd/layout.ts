// The blocking of a Winograd convolution, and its layout in scratch memory.
import { roundUp } from "../../base/math.js";
import { type Box, type ConvAxis, type ConvProblem, type ImageTensor, oddCacheLines } from "../conv/problem.js";
import { CACHE_LINE, type Target } from "../language/emitter.js";
import { boxSize, type Range } from "../task.js";
import { type AxisTransform, axisTransform } from "./transform.js";

/** A problem with exactly three axes (batch, rows, columns), and every choice that affects its rounding. */
export interface WinogradConfig extends ConvProblem {
  readonly target: Target;
  /** For the rows, then the columns. */
  readonly transforms: readonly AxisTransform[];
  /** Names the transforms, for the kernels' keys. */
  readonly key: string;
  readonly points: number;
  /** The GEMMs' block of K: input channels accumulated in registers. */
  readonly blockChannels: number;
  /** The microkernel's width, in vectors of output channels. */
  readonly width: number;
}

/** Channel counts must be multiples of this, so that no target has a partial vector or register tile. */
export const CHANNEL_GRAIN = 16;
/** Bytes per output channel in a block of transformed weights, which should stay in L2. */
const WEIGHT_BYTES = 5 * 1024;
/** Fewer tiles would leave too few accumulators to hide their latency. */
const MIN_HEIGHT = 4;

const ONE_ROW: ConvAxis = { inputSize: 1, outputSize: 1, taps: 1, stride: 1, dilation: 1, padding: 0 };

const weightPoints = ([down, across]: readonly AxisTransform[]): number => down.filter.length * across.filter.length;

export function winogradConfig(target: Target, problem: ConvProblem): WinogradConfig {
  const needsRows = problem.axes.length === 2;
  const withRows = (images: ImageTensor): ImageTensor =>
    needsRows ? { ...images, strides: images.strides.toSpliced(1, 0, 0) } : images;
  const axes = needsRows ? problem.axes.toSpliced(1, 0, ONE_ROW) : problem.axes;
  const transforms = axes.slice(1).map(axisTransform);
  const key = transforms.map((each) => each.key).join();
  const points = transforms[0].points * transforms[1].points;
  const { winogradOutputs } = target.tuning;
  const width = (problem.outChannels % winogradOutputs === 0 ? winogradOutputs : CHANNEL_GRAIN) / target.lanes;
  const maxChannels = WEIGHT_BYTES / (4 * weightPoints(transforms));
  let blockChannels = CHANNEL_GRAIN * Math.floor(maxChannels / CHANNEL_GRAIN);
  while (problem.inChannels % blockChannels !== 0) blockChannels -= CHANNEL_GRAIN;
  const [x, y] = [problem.x, problem.y].map(withRows);
  return { ...problem, axes, x, y, target, transforms, key, points, blockChannels, width };
}

/** Byte offsets in scratch memory for a box of tiles. The patch (see kernels.ts) is at offset 0. */
export interface WinogradLayout {
  readonly box: Box;
  /** The microkernel's height in tiles, and how many groups of that many tiles cover the box. */
  readonly height: number;
  readonly groups: number;
  /** The transformed input: `[inChannels / lanes, points, tiles, lanes]`. */
  readonly inputs: number;
  readonly inputStep: number;
  /** The transformed weights: `[points, blockChannels, width, lanes]`. */
  readonly weights: number;
  readonly weightStep: number;
  /** The GEMMs' results: `[points, tiles, width, lanes]`. */
  readonly sums: number;
  readonly sumStep: number;
  /** For each input element, the bits of its largest magnitude over the channels: `[items, rows, columns]`. */
  readonly absMax: number;
  readonly absMaxStep: number;
  readonly end: number;
}

/** The input rows and columns that a box of tiles reads, including any padding. */
export function inputRanges({ axes, transforms }: WinogradConfig, box: Box): Range[] {
  return transforms.map(({ outputTile, inputTile }, i) => {
    const [{ stride, padding }, { start, length }] = [axes[i + 1], box[i + 1]];
    return { start: start * outputTile * stride - padding, length: (length - 1) * outputTile * stride + inputTile };
  });
}

/** The output rows and columns of a box of tiles. The last tiles may be partial. */
export function outputRanges({ axes, transforms }: WinogradConfig, box: Box): Range[] {
  return transforms.map(({ outputTile }, i) => {
    const start = box[i + 1].start * outputTile;
    return { start, length: Math.min(box[i + 1].length * outputTile, axes[i + 1].outputSize - start) };
  });
}

export function maxHeight({ target, width }: WinogradConfig): number {
  const spare = target.vectorRegisters - width;
  return Math.floor(target.hoistsLoads ? spare / (width + 1) : (spare - 1) / width);
}

export const is1d = ({ axes }: WinogradConfig): boolean => axes[1] === ONE_ROW;

/** Minimises the last group's padding. 1-D inputs vary in length, so they all share one height, and one kernel. */
function heightFor(config: WinogradConfig, tiles: number): number {
  if (is1d(config)) return maxHeight(config);
  let best = Math.min(tiles, maxHeight(config));
  for (let height = best - 1; height >= MIN_HEIGHT; height--)
    if (roundUp(tiles, height) < roundUp(tiles, best)) best = height;
  return best;
}

export function scratchLayout(config: WinogradConfig, box: Box): WinogradLayout {
  const { target, transforms, points, inChannels, blockChannels, width } = config;
  const vectorBytes = 4 * target.lanes;
  const tiles = boxSize(box);
  const height = heightFor(config, tiles);
  const groups = Math.ceil(tiles / height);
  const patchSize = boxSize(inputRanges(config, box));
  const [inputStep, weightStep, sumStep] = [groups * height, blockChannels * width, groups * height * width].map(
    (vectors) => oddCacheLines(vectors * vectorBytes),
  );
  const inputs = roundUp(patchSize * vectorBytes, CACHE_LINE);
  const weights = inputs + (inChannels / target.lanes) * points * inputStep;
  const sums = weights + weightPoints(transforms) * weightStep;
  const [absMax, absMaxStep] = [sums + points * sumStep, 4 * patchSize];
  // `absMax` is accessed in whole vectors, and the last may overhang.
  const end = absMax + roundUp(box[0].length * absMaxStep + vectorBytes, CACHE_LINE);
  return { box, height, groups, inputs, inputStep, weights, weightStep, sums, sumStep, absMax, absMaxStep, end };
}
