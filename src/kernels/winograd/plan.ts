// Convolutions with three taps on each axis, in as little as a quarter of the products. The weights are packed as a
// matrix with a row for each output, and are transformed as they are used, so that they are held only once.
import { elementCount } from "../../dtypes/layout.js";
import type { Convolution } from "../conv/problem.js";
import { type Axis, type Box, boxesUpTo, type Geometry, lengthsOf, PRODUCT_COST, placeCount } from "../conv/problem.js";
import type { Target } from "../language/emitter.js";
import type { Work } from "../task.js";
import { splitRange, taskCount } from "../task.js";
import { fallbackCall } from "./fallback.js";
import { inputCalls, productCall } from "./kernels.js";
import { CHANNEL_GRAIN, type Design, designFor, isSignal, layOut, tallest } from "./layout.js";

const TAPS = 3;
/** With fewer channels or outputs, the transforms cost what the products save. */
const FEWEST_CHANNELS = 32;
/** With more, the points of a single tile would crowd the caches. */
const MOST_CHANNELS = 4096;
/** Each box transforms all of the weights, which takes about as long as multiplying `WEIGHT_TILES` tiles. */
const BOX_TILES = { least: 16, most: 64 };
const WEIGHT_TILES = 4;
/** A box's points are read once for each few outputs. With the outputs, this also bounds the time of a task. */
const INPUT_BYTES = 1280 * 1024;
const MOST_OUTPUTS = 512;
/** With more tasks than this for each thread, an odd one costs less than transforming every box twice. */
const EVEN_ROUNDS = 4;

/** Whether some convolution could use a weight of this shape, which is `[outputs, channels, ...taps]`. */
export function isWinogradWeight([outputs, channels, ...taps]: readonly number[]): boolean {
  const suits = (count: number): boolean =>
    count >= FEWEST_CHANNELS && count <= MOST_CHANNELS && count % CHANNEL_GRAIN === 0;
  return [1, 2].includes(taps.length) && taps.every((count) => count === TAPS) && suits(outputs) && suits(channels);
}

/** Whether a convolution with such a weight can. Every place must lie over some of the input. */
export function suitsWinograd({ axes, groups }: Geometry): boolean {
  const suits = ({ extent, places, stride, dilation, before }: Axis): boolean =>
    stride <= 2 && dilation === 1 && before < TAPS && (places - 1) * stride - before < extent;
  return groups === 1 && axes.every(suits);
}

/** Boxes of tiles, and how many ranges of outputs each is cut into: no more than the threads need. */
function splitResult(design: Design, threads: number): { boxes: Box[]; cuts: number } {
  const { axes, schemes, points, channels, outputs } = design;
  const tiled = axes.map((axis, i) => ({ ...axis, places: Math.ceil(axis.places / (schemes[i - 1]?.places ?? 1)) }));
  const tiles = placeCount({ ...design, axes: tiled });
  const wanted = Math.max(BOX_TILES.least, (2 * tiles) / threads);
  const most = Math.min(wanted, BOX_TILES.most, INPUT_BYTES / (4 * points * channels));
  const boxes = boxesUpTo(tiled, most, isSignal(design) ? tallest(design) : 1);
  const pieces = taskCount(costOf(design, tiles, outputs), threads);
  let cuts = Math.ceil(outputs / MOST_OUTPUTS);
  while (boxes.length * cuts < Math.min(pieces, EVEN_ROUNDS * threads) && (boxes.length * cuts) % threads !== 0) cuts++;
  return { boxes, cuts };
}

function costOf({ target, points, channels }: Design, tiles: number, outputs: number): number {
  return ((tiles + WEIGHT_TILES) * points * channels * outputs * PRODUCT_COST) / target.lanes;
}

export function winograd(target: Target, problem: Convolution, threads: number): Work {
  const design = designFor(target, problem);
  const { boxes, cuts } = splitResult(design, threads);
  let scratchBytes = 0;
  const tasks = boxes.flatMap((box) => {
    const layout = layOut(design, box);
    const inputs = inputCalls(design, layout);
    scratchBytes = Math.max(scratchBytes, layout.end);
    return splitRange(design.outputs, cuts, design.width * target.lanes).map((outputs) => ({
      calls: [...inputs, productCall(design, layout, outputs), fallbackCall(design, layout, outputs)],
      cost: costOf(design, elementCount(lengthsOf(box)), outputs.length),
    }));
  });
  // With the short ones last, threads finish together.
  return { tasks: tasks.sort((a, b) => b.cost - a.cost), scratchBytes };
}
