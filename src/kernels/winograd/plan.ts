// Winograd convolution for frozen f32 weights with three taps on each axis: up to F(4x4, 3x3), which needs a quarter of
// the multiplications. This file decides when it applies, and splits it into tasks.
//
// Algorithm: Y = A^T [(G g G^T) * (B^T d B)] A for each tile (transform.ts). Summed over the input channels, the
// elementwise product becomes one GEMM for each point of the transform: tiles by input channels by output channels.
//
// Layout: the lanes run along the channels (layout.ts). The weights are packed as a matrix with a row for each output
// channel. They are transformed block by block as they are used, so the larger transformed form is never stored.
//
// Loop order: a task transforms the input of one box of tiles. For each group of output channels, it loops over blocks
// of input channels, transforming the weights and running the GEMMs, and then applies the output transform
// (kernels.ts). Last, it recomputes the positions that may have lost accuracy (fallback.ts).
import {
  type Box,
  boxesUpTo,
  type ConvAxis,
  type ConvGeometry,
  type ConvProblem,
  FMA_COST,
  positionCount,
} from "../conv/problem.js";
import type { Target } from "../language/emitter.js";
import { boxSize, type Call, dealTasks, type Range, splitRange, taskCount, type Work } from "../task.js";
import { fallbackCall } from "./fallback.js";
import { inputCalls, outputCall } from "./kernels.js";
import {
  CHANNEL_GRAIN,
  is1d,
  maxHeight,
  outputRanges,
  scratchLayout,
  type WinogradConfig,
  winogradConfig,
} from "./layout.js";

const TAPS = 3;
/** With fewer input or output channels, the transforms cost as much as they save. */
const MIN_CHANNELS = 32;
/** With more, a single tile's transformed input would crowd the caches. */
const MAX_CHANNELS = 4096;
/** Each box transforms all of the weights, which takes about as long as multiplying `WEIGHT_TILES` tiles. */
const BOX_TILES = { min: 16, max: 64 };
const WEIGHT_TILES = 4;
/** A box's transformed input is re-read for each group of output channels. Both limits also bound a task's time. */
const INPUT_BYTES = 1280 * 1024;
const MAX_TASK_OUT_CHANNELS = 512;
/** Past this many tasks per thread, an uneven last round costs less than transforming every box twice. */
const EVEN_ROUNDS = 4;

/** Whether some convolution could use a weight of this shape, which is `[outChannels, inChannels, ...taps]`. */
export function isWinogradWeight([outChannels, inChannels, ...taps]: readonly number[]): boolean {
  const suits = (count: number): boolean =>
    count >= MIN_CHANNELS && count <= MAX_CHANNELS && count % CHANNEL_GRAIN === 0;
  return (
    [1, 2].includes(taps.length) && taps.every((count) => count === TAPS) && suits(outChannels) && suits(inChannels)
  );
}

/** Whether a convolution with such a weight can use Winograd. No position may read only padding. */
export function suitsWinograd({ axes, groups }: ConvGeometry): boolean {
  const suits = ({ inputSize, outputSize, stride, dilation, padding }: ConvAxis): boolean =>
    stride <= 2 && dilation === 1 && padding < TAPS && (outputSize - 1) * stride - padding < inputSize;
  return groups === 1 && axes.every(suits);
}

export function winograd(target: Target, problem: ConvProblem, threads: number): Work {
  const config = winogradConfig(target, problem);
  const { boxes, splits } = splitOutput(config, threads);
  let scratchBytes = 0;
  const tasks = boxes.flatMap((box) => {
    const layout = scratchLayout(config, box);
    const inputs = inputCalls(config, layout);
    scratchBytes = Math.max(scratchBytes, layout.end);
    return splitRange(config.outChannels, splits, config.width * target.lanes).map((outChannels) => ({
      calls: [
        ...inputs,
        outputCall(config, layout, outChannels),
        fallbackCall(config, layout, outChannels),
        ...epilogueCalls(config, box, outChannels),
      ],
      cost: costOf(config, boxSize(box), outChannels.length),
    }));
  });
  // Longest first, so that the threads finish together.
  return {
    tasks: dealTasks(
      tasks.sort((a, b) => b.cost - a.cost),
      threads,
    ),
    scratchBytes,
  };
}

/** The epilogue comes after the fallback, which may replace any output. */
function epilogueCalls(config: WinogradConfig, tiles: Box, outChannels: Range): Call[] {
  const positions = outputRanges(config, tiles).slice(is1d(config) ? 1 : 0);
  return config.epilogue ? [config.epilogue.callFor([tiles[0], outChannels, ...positions])] : [];
}

/** Boxes of tiles, and the number of ranges of output channels for each: no more than the threads need. */
function splitOutput(config: WinogradConfig, threads: number): { boxes: Box[]; splits: number } {
  const { axes, transforms, points, inChannels, outChannels } = config;
  const tileSize = (axis: number): number => transforms[axis - 1]?.outputTile ?? 1;
  const tiled = axes.map((axis, i) => ({ ...axis, outputSize: Math.ceil(axis.outputSize / tileSize(i)) }));
  const tiles = positionCount({ ...config, axes: tiled });
  const wanted = Math.max(BOX_TILES.min, (2 * tiles) / threads);
  const max = Math.min(wanted, BOX_TILES.max, INPUT_BYTES / (4 * points * inChannels));
  const boxes = boxesUpTo(tiled, max, is1d(config) ? maxHeight(config) : 1);
  const parts = taskCount(costOf(config, tiles, outChannels), threads);
  let splits = Math.ceil(outChannels / MAX_TASK_OUT_CHANNELS);
  while (boxes.length * splits < Math.min(parts, EVEN_ROUNDS * threads) && (boxes.length * splits) % threads !== 0)
    splits++;
  return { boxes, splits };
}

function costOf({ target, points, inChannels }: WinogradConfig, tiles: number, outChannels: number): number {
  return ((tiles + WEIGHT_TILES) * points * inChannels * outChannels * FMA_COST) / target.lanes;
}
