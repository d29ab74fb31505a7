// The gradient of a convolution's weights.
import type { Target } from "../language/emitter.js";
import { offsetBy, type Pointer, splitRange, taskCount, type Work } from "../task.js";
import { gradientCalls, gradientTile } from "./gradient-tiles.js";
import { cutPlaces, planesPerChannel } from "./planes.js";
import {
  acrossGroups,
  type Box,
  combinations,
  type Geometry,
  type Images,
  PRODUCT_COST,
  placeCount,
  rangesUpTo,
  type Share,
  SLACK,
  tapCount,
} from "./problem.js";
import { Stage } from "./stage.js";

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

/** Shares of the weights whose planes and rows stay in cache: at least this many, where the shapes allow. */
function splitWeights(problem: Geometry, boxPlaces: number, pieces: number, tileRows: number): Share[] {
  const { axes, groups, channels, outputs } = problem;
  const outputRanges = rangesUpTo(outputs, BLOCK_OUTPUTS, tileRows);
  const cached = PLANE_BYTES / (4 * (boxPlaces + SLACK) * planesPerChannel(axes));
  const most = Math.min(cached, (groups * channels * outputRanges.length) / pieces);
  const groupRanges = rangesUpTo(groups, outputRanges.length === 1 ? most / Math.max(channels, outputs) : 1);
  const choices = combinations([groupRanges, outputRanges, rangesUpTo(channels, most)]);
  return choices.map(([groups, outputs, channels]) => ({ groups, outputs, channels }));
}

export function weightGradient(target: Target, problem: WeightGradient, threads: number): Work {
  const { groups, outputs, channels } = problem;
  const [taps, places, tile] = [tapCount(problem), placeCount(problem), gradientTile(target)];
  const parts = gradientParts(target, problem);
  const pairCost = (taps * places * PRODUCT_COST) / target.lanes;
  const pieces = taskCount(groups * outputs * channels * pairCost, threads);
  const shares = splitWeights(problem, places / parts.flat().length, pieces / parts.length, tile.rows);
  const rowStep = 4 * channels * taps;

  let scratchBytes = 0;
  const tasks = parts.flatMap((boxes, part) =>
    shares.map((share) => {
      const stage = new Stage(target.lanes, problem);
      const rows = acrossGroups(share.groups, share.outputs, outputs);
      const first = (part * groups * outputs + rows.start) * rowStep + 4 * share.channels.start * taps;
      const block = {
        groups: share.groups.length,
        outputs: share.outputs.length,
        taps: share.channels.length * taps,
        out: { place: offsetBy(problem.out, first), rowStep },
      };
      for (const [index, box] of boxes.entries()) {
        const layout = stage.begin(box, share, true);
        stage.load(layout, problem.x, share);
        stage.loadRows(layout, problem.y, rows);
        stage.calls.push(...gradientCalls(target, tile, layout, { ...block, resumes: index > 0 }));
      }
      scratchBytes = Math.max(scratchBytes, stage.scratchBytes);
      return { calls: stage.calls, cost: (rows.length * share.channels.length * pairCost) / parts.length };
    }),
  );
  return { tasks, scratchBytes };
}
