import { roundUp } from "../../base/math.js";
import { elementCount } from "../../dtypes/layout.js";
import type { Target } from "../language/emitter.js";
import {
  type Call,
  MEMORY_COST,
  offsetBy,
  type Pointer,
  type Range,
  splitRange,
  taskCount,
  type Work,
} from "../task.js";
import { cutPlaces, planesPerChannel } from "./planes.js";
import {
  acrossGroups,
  type Box,
  elementAt,
  type Geometry,
  type Images,
  lengthsOf,
  PRODUCT_COST,
  placeCount,
  rangesUpTo,
  type Share,
  SLACK,
  tapCount,
} from "./problem.js";
import { inImages, inRows, type Layout, Stage, startsOf } from "./stage.js";
import { forwardCalls, forwardTile, type Tile } from "./tiles.js";

/** The weights are dense, and so is the result. */
export interface Convolution extends Geometry {
  readonly x: Images;
  readonly weights: Pointer;
  readonly bias: Pointer | undefined;
  readonly y: Images;
}

/** A box of the result, which takes all of its groups' input channels. */
interface Part extends Omit<Share, "channels"> {
  readonly box: Box;
}

/** How many taps are summed in registers. It depends on nothing, so that the thread count never changes the result. */
const BLOCK_DEPTH = 288;
/** The planes are read once for each few outputs, and the sums once for each block: both stay in the second cache. */
const PLANE_BYTES = 128 * 1024;
const SUM_BYTES = 192 * 1024;
/** Each part reads its weights and its input anew, which pays only if it is about this large. */
const WORTHWHILE = { places: 224, outputs: 16 };
const MOST_OUTPUTS = 512;
/** A column of a block's planes stays in the first cache. */
const BLOCK_CHANNELS = 128;
const FEW_PLACES = 256;

function channelBlocks(problem: Geometry): Range[] {
  return rangesUpTo(problem.channels, Math.min(BLOCK_CHANNELS, BLOCK_DEPTH / tapCount(problem)));
}

export function convolution(target: Target, problem: Convolution, threads: number): Work {
  const tile = forwardTile(target, problem.outputs);
  const arithmetic = (problem.channels * tapCount(problem) * PRODUCT_COST) / target.lanes;
  const elementCost = arithmetic + 4 * MEMORY_COST;
  const pieces = taskCount(placeCount(problem) * problem.groups * problem.outputs * elementCost, threads);
  const parts = splitResult(target, problem, tile, pieces, threads);

  const addPart = partAdder(target, problem, tile);
  let scratchBytes = 0;
  const tasks = splitRange(parts.length, parts.length < 2 * pieces ? parts.length : pieces).map((run) => {
    const stage = new Stage(target.lanes, problem);
    let cost = 0;
    for (const part of parts.slice(run.start, run.start + run.length)) {
      addPart(part, stage);
      cost += elementCount(lengthsOf([...part.box, part.groups, part.outputs])) * elementCost;
    }
    scratchBytes = Math.max(scratchBytes, stage.scratchBytes);
    return { calls: stage.calls, cost };
  });
  return { tasks, scratchBytes };
}

/** Groups and places first, so that no input is staged twice; then outputs. */
function splitResult(target: Target, problem: Convolution, tile: Tile, pieces: number, threads: number): Part[] {
  const { axes, outputs } = problem;
  const blocks = channelBlocks(problem);
  const revisitsSums = blocks.length > 1 || axes.length > 2;
  const cached = Math.min(
    PLANE_BYTES / (4 * blocks[0].length * planesPerChannel(axes)),
    revisitsSums ? SUM_BYTES / (4 * outputs) : Infinity,
  );
  const most = Math.min(cached, Math.ceil((placeCount(problem) * problem.groups) / pieces));
  const boxes = cutPlaces(axes, Math.max(WORTHWHILE.places, most), tile.width * target.lanes, target.lanes);
  const together = Math.min(
    cached / (placeCount(problem) / boxes.length + SLACK),
    Math.ceil((problem.groups * boxes.length) / pieces),
    MOST_OUTPUTS / outputs,
  );
  const groupRanges = rangesUpTo(problem.groups, blocks.length === 1 ? together : 1);

  const count = boxes.length * groupRanges.length;
  let cuts = Math.ceil(pieces / count);
  while (count < 2 * pieces && pieces >= threads && (count * cuts) % threads !== 0) cuts++;
  cuts = Math.max(Math.min(cuts, Math.floor(outputs / WORTHWHILE.outputs)), Math.ceil(outputs / MOST_OUTPUTS));
  const ranges = splitRange(outputs, groupRanges.length < problem.groups ? 1 : cuts, tile.rows);
  return boxes.flatMap((box) =>
    groupRanges.flatMap((groups) => ranges.map((each) => ({ box, groups, outputs: each }))),
  );
}

/** Most parts differ only in where their operands start, so the calls of each kind are made once. */
function partAdder(target: Target, problem: Convolution, tile: Tile): (part: Part, stage: Stage) => void {
  const { x, y, weights, bias, axes } = problem;
  const blocks = channelBlocks(problem);
  const longest = blocks.reduce((a, b) => (b.length > a.length ? b : a));
  const originsOf = ({ box, groups, outputs }: Part): Pointer[] => {
    const first = acrossGroups(groups, outputs, problem.outputs).start;
    const corner = box.map(({ start }, axis) => start * axes[axis].stride);
    return [
      elementAt(x, groups.start * problem.channels, corner),
      elementAt(y, first, startsOf(box)),
      offsetBy(weights, 4 * first * problem.channels * tapCount(problem)),
      offsetBy(bias ?? weights, 4 * first),
    ];
  };
  /** The problem with a region for each operand, which starts at this part's origin. */
  const seenFrom = (origins: readonly Pointer[]): Convolution => {
    const from = ({ offset }: Pointer, region: number): Pointer => ({
      region,
      offset: offset - origins[region].offset,
    });
    const images = { x: { ...x, pointer: from(x.pointer, 0) }, y: { ...y, pointer: from(y.pointer, 1) } };
    return { ...problem, ...images, weights: from(weights, 2), bias: bias && from(bias, 3) };
  };

  const kinds = new Map<string, readonly Call[]>();
  return (part, stage) => {
    const layout = stage.begin(part.box, { groups: part.groups, channels: longest, outputs: part.outputs }, false);
    const places = originsOf(part);
    const kind = `${part.groups.length} ${part.outputs.length} ${layout.pattern}`;
    const calls = kinds.get(kind) ?? partCalls(target, seenFrom(places), tile, part, layout);
    kinds.set(kind, calls);
    for (const { kernel, args } of calls) stage.calls.push({ kernel, args, bases: places });
  };
}

function partCalls(target: Target, problem: Convolution, tile: Tile, part: Part, layout: Layout): Call[] {
  const { x, y, weights, bias } = problem;
  const taps = tapCount(problem);
  const outputs = acrossGroups(part.groups, part.outputs, problem.outputs);
  const stage = new Stage(target.lanes, problem);
  const { strides, span } = layout.planes;
  // Without gaps between the places, the sums can go straight to the result.
  const isDirect =
    span === elementCount(lengthsOf(part.box)) &&
    part.box.every(({ length }, axis) => length === 1 || strides[axis] === y.strides[axis]);
  const sums = isDirect ? inImages(layout, y, outputs) : inRows(layout);
  const rowStep = 4 * problem.channels * taps;

  for (const channels of channelBlocks(problem)) {
    stage.load(layout, x, { ...part, channels });
    for (const entries of rangesUpTo(channels.length * taps, BLOCK_DEPTH)) {
      const done = channels.start * taps + entries.start;
      const calls = forwardCalls(target, tile, layout, {
        groups: part.groups.length,
        outputs: part.outputs.length,
        places: isDirect ? span : roundUp(span, target.lanes),
        taps: entries,
        weights: { place: offsetBy(weights, outputs.start * rowStep + 4 * done), rowStep },
        out: { place: sums.place, rowStep: 4 * sums.strides[0] },
        addend: done > 0 ? "out" : bias && offsetBy(bias, 4 * outputs.start),
        prefetches: placeCount(problem) <= FEW_PLACES,
      });
      stage.calls.push(...calls);
    }
  }
  if (!isDirect) stage.storeRows(layout, y, outputs);
  return stage.calls;
}
