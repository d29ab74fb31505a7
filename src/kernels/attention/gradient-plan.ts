// Splits attention's backward pass into tasks. gradient-kernel.ts has the algorithm.
//
// All of a group's queries add to the same dK and dV, so a group's blocks of queries are taken in a fixed order, over
// successive stages that keep each task short. With too few groups for the threads, each is also divided into parts
// (split-K), whose partial dK and dV the caller sums. Neither depends on the thread count.
import { roundUp } from "../../base/math.js";
import type { Target } from "../language/emitter.js";
import { times } from "../loops.js";
import { gemmTile } from "../outer-products.js";
import {
  type Argument,
  type Call,
  floatBits,
  MAX_TASK_COST,
  offsetBy,
  type Range,
  type Strided,
  splitRange,
  taskCount,
  type Work,
} from "../task.js";
import {
  attentionGradientKernel,
  GRADIENT_PARAMETERS,
  type GradientParameter,
  gradientScratchBytes,
  MAX_BLOCK_QUERIES,
} from "./gradient-kernel.js";
import { type AttentionProblem, type AttentionShape, keysInReach, pointerTo, rangeArguments, stepOf } from "./plan.js";

/**
 * Q, K and V are f32, no size is zero, and the lengths are in range. `out` starts as zeros, and has these dense arrays
 * in turn: dQ; dK and dV for each part; and, with sinks, each query's term of their gradient, `[batch, heads, queries]`.
 */
interface AttentionGradientProblem extends AttentionProblem {
  /** f32 `[batch, heads, queries, valueDim]`: the gradient of the output. */
  readonly dOut: Strided;
  readonly stage: number;
}

/** Nanoseconds for each vector of multiply-adds, each vector of scores, and each block of queries. */
const COST = { vector: 0.18, softmax: 5, block: 300 };
/** A causal block also computes the hidden half of its square on the diagonal, which only a long sequence repays. */
const SHORT_CAUSAL = { queries: 512, blockQueries: 32 };
/** Split-K aims for this many tasks in a stage, while each part has enough queries to repay its partial sums. */
const SPLIT_K = { tasks: 8, queries: 256 };
/** Each stage is a step of the plan. */
const MAX_STAGES = 64;

function panelVectorsOf(target: Target, { queries }: AttentionShape): number {
  return Math.min(gemmTile(target).vectors, 2 ** Math.ceil(Math.log2(Math.ceil(queries / target.lanes))));
}

function blockQueriesOf(target: Target, shape: AttentionShape): number {
  const isShort = shape.causal && shape.queries <= SHORT_CAUSAL.queries;
  return isShort ? roundUp(SHORT_CAUSAL.blockQueries, panelVectorsOf(target, shape) * target.lanes) : MAX_BLOCK_QUERIES;
}

/** The cost of each of a head's blocks of queries, if all keys are valid. */
function blockCosts(target: Target, shape: AttentionShape): number[] {
  const { queries, keys, headDim, valueDim, causal } = shape;
  const size = blockQueriesOf(target, shape);
  return times(Math.ceil(queries / size), (block) => {
    const end = Math.min(queries, (block + 1) * size);
    const visible = Math.min(keysInReach(shape, size), causal ? Math.max(0, keys - queries + end) : keys);
    const vectors = Math.ceil((end - block * size) / target.lanes) * visible;
    return COST.block + vectors * ((3 * headDim + 2 * valueDim) * COST.vector + COST.softmax);
  });
}

const total = (costs: readonly number[]): number => costs.reduce((a, b) => a + b, 0);

export function gradientSchedule(target: Target, shape: AttentionShape): { parts: number; stages: number } {
  const { batch, heads, kvHeads, queries } = shape;
  const [groupSize, costs] = [heads / kvHeads, blockCosts(target, shape)];
  const affordable = Math.max(1, Math.floor((groupSize * queries) / SPLIT_K.queries));
  const parts = Math.min(Math.ceil(SPLIT_K.tasks / (batch * kvHeads)), affordable);
  const wanted = Math.ceil((groupSize * total(costs)) / parts / MAX_TASK_COST);
  return { parts, stages: Math.min(wanted, MAX_STAGES, Math.ceil((groupSize * costs.length) / parts)) };
}

/** Consecutive blocks of the queries of one of a group's heads. */
interface BlockRun {
  readonly head: number;
  readonly blocks: Range;
}

/** Cuts a group's blocks, head after head, into `count` shares of near-equal cost, and returns one of them. */
function shareOf(costs: readonly number[], groupSize: number, count: number, index: number): BlockRun[] {
  const perShare = (groupSize * total(costs)) / count;
  let before = 0;
  return times(groupSize, (head): BlockRun => {
    const shares = costs.map((cost) => {
      before += cost;
      return Math.floor((before - cost / 2) / perShare);
    });
    return { head, blocks: { start: shares.indexOf(index), length: shares.filter((share) => share === index).length } };
  }).filter(({ blocks }) => blocks.length > 0);
}

/** One stage of the `gradientSchedule`. */
export function attentionGradient(target: Target, problem: AttentionGradientProblem, threads: number): Work {
  const { batch, heads, kvHeads, stage } = problem;
  const config = {
    headDim: problem.headDim,
    valueDim: problem.valueDim,
    maskType: problem.mask?.dtype,
    hasMaskScales: problem.maskScales !== undefined,
    hasSoftcap: problem.softcap !== 0,
    hasSinks: problem.sinks !== undefined,
    hasWindow: Boolean(problem.window),
    panelVectors: panelVectorsOf(target, problem),
  };
  const kernel = attentionGradientKernel(config);
  const [{ parts, stages }, costs] = [gradientSchedule(target, problem), blockCosts(target, problem)];
  const shares = times(parts, (part) => shareOf(costs, heads / kvHeads, parts * stages, stage * parts + part));
  const shareCosts = shares.map((runs) =>
    total(runs.flatMap(({ blocks }) => costs.slice(blocks.start, blocks.start + blocks.length))),
  );
  const blockQueries = blockQueriesOf(target, problem);

  const callsOf = (index: number): Call[] => {
    const [part, group] = [index % parts, Math.floor(index / parts)];
    return shares[part].map((run) => {
      const values = argumentsOf(problem, { parts, part, group, blockQueries }, run);
      return { kernel, args: GRADIENT_PARAMETERS.map((name) => values[name]) };
    });
  };
  const ranges = splitRange(batch * kvHeads * parts, taskCount(batch * kvHeads * total(shareCosts), threads));
  const tasks = ranges.map(({ start, length }) => ({
    calls: times(length, (i) => callsOf(start + i)).flat(),
    cost: total(times(length, (i) => shareCosts[(start + i) % parts])),
  }));
  return {
    tasks: tasks.filter(({ calls }) => calls.length > 0),
    scratchBytes: gradientScratchBytes(target, config, keysInReach(problem, blockQueries)),
  };
}

/** `group` counts over all batch items. */
function argumentsOf(
  problem: AttentionGradientProblem,
  { parts, part, group, blockQueries }: Record<"parts" | "part" | "group" | "blockQueries", number>,
  { head: inGroup, blocks }: BlockRun,
): Record<GradientParameter, Argument> {
  const { batch, heads, kvHeads, queries, keys, headDim, valueDim, softcap } = problem;
  const { q, k, v, dOut, mask, maskScales, sinks } = problem;
  const [item, kvHead] = [Math.floor(group / kvHeads), group % kvHeads];
  const head = kvHead * (heads / kvHeads) + inGroup;
  const [firstRow, allKeys] = [(item * heads + head) * queries, batch * kvHeads * keys];
  const partAt = (index: number): number => batch * heads * queries * headDim + index * allKeys * (headDim + valueDim);
  const result = (element: number): Argument => offsetBy(problem.out, 4 * element);
  return {
    firstQuery: blocks.start * blockQueries,
    endQuery: queries,
    blocks: blocks.length,
    blockQueries,
    length: pointerTo(problem.lengths, item),
    ...rangeArguments(problem),
    scale: floatBits(problem.scale / (softcap || 1)),
    softcap: floatBits(softcap),
    maskScale: maskScales ? pointerTo(maskScales, head) : 0,
    sink: sinks ? pointerTo(sinks, head) : 0,
    mask: mask ? pointerTo(mask, item, head) : 0,
    maskStep: stepOf(mask, 2),
    q: pointerTo(q, item, head),
    qStep: stepOf(q, 2),
    k: pointerTo(k, item, kvHead),
    kStep: stepOf(k, 2),
    v: pointerTo(v, item, kvHead),
    vStep: stepOf(v, 2),
    dOut: pointerTo(dOut, item, head),
    dOutStep: stepOf(dOut, 2),
    dQ: result(firstRow * headDim),
    dK: result(partAt(part) + group * keys * headDim),
    dV: result(partAt(part) + allKeys * headDim + group * keys * valueDim),
    dSinks: sinks ? result(partAt(parts) + firstRow) : 0,
  };
}
