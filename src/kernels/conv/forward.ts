import { roundUp } from "../../base/free-ranges.js";
import { elementCount } from "../../dtypes/layout.js";
import type { Target } from "../language/emitter.js";
import { times } from "../nest.js";
import { type Range, splitRange, taskCount } from "../split.js";
import { offsetBy, type Pointer, type Work } from "../task.js";
import { cutPlaces, planesPerChannel } from "./planes.js";
import {
  type Box,
  type Geometry,
  type Images,
  lengthsOf,
  MEMORY_COST,
  PRODUCT_COST,
  placeCount,
  rangesUpTo,
  tapCount,
} from "./problem.js";
import { inImages, inRows, Stage } from "./stage.js";
import { forwardCalls, forwardTile, type Tile } from "./tiles.js";

/** The weights are dense, and so is the result. */
export interface Convolution extends Geometry {
  readonly x: Images;
  readonly weights: Pointer;
  readonly bias: Pointer | undefined;
  readonly y: Images;
}

/** A box of the result. Its output channels count from the start of the group. */
interface Share {
  readonly box: Box;
  readonly group: number;
  readonly outputs: Range;
}

/** How many taps are summed in registers. It depends on nothing, so that the thread count never changes the result. */
const BLOCK_DEPTH = 288;
/** The planes are read once for each few outputs, and the sums once for each block: both stay in the second cache. */
const PLANE_BYTES = 128 * 1024;
const SUM_BYTES = 192 * 1024;
/** Each share reads its weights and its input anew, which pays only if it is about this large. */
const WORTHWHILE = { places: 224, outputs: 16 };
const MOST_OUTPUTS = 512;

const channelBlocks = (problem: Geometry): Range[] => rangesUpTo(problem.channels, BLOCK_DEPTH / tapCount(problem));

export function convolution(target: Target, problem: Convolution, threads: number): Work {
  const tile = forwardTile(target, problem.outputs);
  const arithmetic = (problem.channels * tapCount(problem) * PRODUCT_COST) / target.lanes;
  const elementCost = arithmetic + 4 * MEMORY_COST;
  const pieces = taskCount(placeCount(problem) * problem.groups * problem.outputs * elementCost, threads);
  const shares = splitResult(target, problem, tile, pieces, threads);

  let scratchBytes = 0;
  const tasks = splitRange(shares.length, shares.length < 2 * pieces ? shares.length : pieces).map((run) => {
    const stage = new Stage(target.lanes, problem);
    let cost = 0;
    for (const share of shares.slice(run.start, run.start + run.length)) {
      addShare(target, problem, tile, share, stage);
      cost += elementCount(lengthsOf(share.box)) * share.outputs.length * elementCost;
    }
    scratchBytes = Math.max(scratchBytes, stage.scratchBytes);
    return { calls: stage.calls, cost };
  });
  return { tasks, scratchBytes };
}

/** Places first, so that no input is staged twice; then outputs. */
function splitResult(target: Target, problem: Convolution, tile: Tile, pieces: number, threads: number): Share[] {
  const { axes, groups, outputs } = problem;
  const blocks = channelBlocks(problem);
  const revisitsSums = blocks.length > 1 || axes.length > 2;
  const most = Math.min(
    PLANE_BYTES / (4 * blocks[0].length * planesPerChannel(axes)),
    revisitsSums ? SUM_BYTES / (4 * outputs) : Infinity,
    Math.ceil((placeCount(problem) * groups) / pieces),
  );
  const boxes = cutPlaces(axes, Math.max(WORTHWHILE.places, most), tile.width * target.lanes, target.lanes);

  const count = boxes.length * groups;
  let cuts = Math.ceil(pieces / count);
  while (count < 2 * pieces && pieces >= threads && (count * cuts) % threads !== 0) cuts++;
  cuts = Math.max(Math.min(cuts, Math.floor(outputs / WORTHWHILE.outputs)), Math.ceil(outputs / MOST_OUTPUTS));
  const ranges = splitRange(outputs, cuts, tile.rows);
  return times(groups, (group) => boxes.flatMap((box) => ranges.map((each) => ({ box, group, outputs: each })))).flat();
}

function addShare(target: Target, problem: Convolution, tile: Tile, share: Share, stage: Stage): void {
  const { x, y, weights, bias } = problem;
  const taps = tapCount(problem);
  const outputs = { ...share.outputs, start: share.group * problem.outputs + share.outputs.start };
  const blocks = channelBlocks(problem);
  const layout = stage.begin(share.box, Math.ceil(problem.channels / blocks.length), outputs.length, false);
  const { strides, span } = layout.planes;
  // Without gaps between the places, the sums can go straight to the result.
  const isDirect = share.box.every(({ length }, axis) => length === 1 || strides[axis] === y.strides[axis]);
  const sums = isDirect ? inImages(layout, y, outputs) : inRows(layout);
  const rowStep = 4 * problem.channels * taps;

  for (const channels of blocks) {
    stage.load(layout, x, { ...channels, start: share.group * problem.channels + channels.start });
    for (const entries of rangesUpTo(channels.length * taps, BLOCK_DEPTH)) {
      const done = channels.start * taps + entries.start;
      const calls = forwardCalls(target, tile, layout, {
        outputs: outputs.length,
        places: isDirect ? span : roundUp(span, target.lanes),
        taps: entries,
        weights: { place: offsetBy(weights, outputs.start * rowStep + 4 * done), rowStep },
        out: { place: sums.place, rowStep: 4 * sums.strides[0] },
        addend: done > 0 ? "out" : bias && offsetBy(bias, 4 * outputs.start),
      });
      stage.calls.push(...calls);
    }
  }
  if (!isDirect) stage.storeRows(layout, y, outputs);
}
