// The gradient of a convolution's weights.
import type { Target } from "../language/emitter.js";
import { type Range, splitRange, taskCount } from "../split.js";
import { offsetBy, type Pointer, type Task, type Work } from "../task.js";
import { cutPlaces, planesPerChannel } from "./planes.js";
import { type Box, type Geometry, type Images, PRODUCT_COST, placeCount, rangesUpTo, tapCount } from "./problem.js";
import { Stage } from "./stage.js";
import { gradientCalls, gradientTile } from "./tiles.js";

export interface WeightGradient extends Geometry {
  readonly x: Images;
  /** The gradient of the convolution's result. */
  readonly y: Images;
  /** Dense, with a whole gradient for each part of the places. */
  readonly out: Pointer;
}

/** A tile's rows stay in the first cache, and the planes and all of the rows in the second. */
const BOX_PLACES = 1024;
const PLANE_BYTES = 160 * 1024;
const BLOCK_OUTPUTS = 48;
/** Summing a tile across its lanes costs as much as this many vectors of places. */
const FOLD_VECTORS = 6;
/** Small weights are summed in parts, so that there is work for many threads. */
const MOST_PARTS = 16;
const MOST_PARTIAL_SUMS = 2 ** 20;

/** The boxes of each part. They depend on the problem alone, so that the thread count never changes the result. */
export function gradientParts({ lanes }: Target, geometry: Geometry): Box[][] {
  const { axes, groups, outputs, channels } = geometry;
  const boxes = cutPlaces(axes, BOX_PLACES, lanes, FOLD_VECTORS * lanes);
  const affordable = Math.ceil(MOST_PARTIAL_SUMS / (groups * outputs * channels * tapCount(geometry)));
  const parts = splitRange(boxes.length, Math.min(MOST_PARTS, affordable));
  return parts.map(({ start, length }) => boxes.slice(start, start + length));
}

export function weightGradient(target: Target, problem: WeightGradient, threads: number): Work {
  const { groups, outputs, channels } = problem;
  const [taps, places, tile] = [tapCount(problem), placeCount(problem), gradientTile(target)];
  const parts = gradientParts(target, problem);
  const pairCost = (taps * places * PRODUCT_COST) / target.lanes;
  const pieces = taskCount(groups * outputs * channels * pairCost, threads);

  const outputBlocks = rangesUpTo(outputs, BLOCK_OUTPUTS, tile.rows);
  const cached = PLANE_BYTES / (4 * Math.min(places, BOX_PLACES) * planesPerChannel(problem.axes));
  const channelBlocks = rangesUpTo(
    channels,
    Math.min(cached, (channels * parts.length * groups * outputBlocks.length) / pieces),
  );
  const rowStep = 4 * channels * taps;

  const tasks: Task[] = [];
  let scratchBytes = 0;
  const addTask = (part: number, rows: Range, inputs: Range, column: number): void => {
    const stage = new Stage(target.lanes, problem);
    const place = offsetBy(problem.out, (part * groups * outputs + rows.start) * rowStep + 4 * column);
    for (const [index, box] of parts[part].entries()) {
      const layout = stage.begin(box, inputs.length, rows.length, true);
      stage.load(layout, problem.x, inputs);
      stage.loadRows(layout, problem.y, rows);
      const block = { outputs: rows.length, taps: inputs.length * taps, out: { place, rowStep }, resumes: index > 0 };
      stage.calls.push(...gradientCalls(target, tile, layout, block));
    }
    scratchBytes = Math.max(scratchBytes, stage.scratchBytes);
    tasks.push({ calls: stage.calls, cost: (rows.length * inputs.length * pairCost) / parts.length });
  };
  for (const part of parts.keys()) {
    for (let group = 0; group < groups; group++) {
      for (const rows of outputBlocks) {
        for (const { start, length } of channelBlocks) {
          addTask(
            part,
            { ...rows, start: group * outputs + rows.start },
            { start: group * channels + start, length },
            start * taps,
          );
        }
      }
    }
  }
  return { tasks, scratchBytes };
}
