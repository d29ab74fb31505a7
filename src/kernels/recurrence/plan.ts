// Splits a linear recurrence into tasks, and each head's rows into blocks. loops.ts has the design.
import { roundUp } from "../../base/math.js";
import { CACHE_LINE, type Target } from "../language/emitter.js";
import { offsetRef, tilesAndTail, times } from "../loops.js";
import {
  boxSize,
  type Call,
  MEMORY_COST,
  offsetBy,
  type Range,
  type Strided,
  splitBox,
  taskCount,
  type Work,
} from "../task.js";
import { backwardCall, CHUNK_TOKENS, REVERSE_STREAMS } from "./backward.js";
import { forwardCall } from "./forward.js";
import {
  extentOf,
  type RecurrenceConfig,
  type RecurrenceForm,
  type Stream,
  type StreamName,
  TILE_ROWS,
} from "./loops.js";

/**
 * f32, as `[batch, tokens, heads, size]` with contiguous rows. One with the state's extent is instead
 * `[batch, heads, valueSize, keySize]`, and dense within a head.
 */
export interface RecurrenceOperand extends Strided {
  /** With fewer than the problem's, each serves a group of adjacent heads. */
  readonly heads: number;
}

/** No extent is zero. */
export interface RecurrenceProblem {
  readonly form: RecurrenceForm;
  readonly batch: number;
  readonly tokens: number;
  readonly heads: number;
  readonly valueSize: number;
  readonly keySize: number;
  readonly hasScalarDecay: boolean;
  readonly operands: Readonly<Partial<Record<StreamName, RecurrenceOperand>>>;
}

/** How much of L1 a block's matrices take. */
const BLOCK_BYTES = 16 * 1024;
/** A state that is used once streams best with short pauses between its passes. */
const STREAMED_BLOCK_BYTES = 4 * 1024;
/** Tasks divide a head at a cache line of its output. */
const ROW_GRAIN = CACHE_LINE / 4;
/** Nanoseconds for one vector of the state and one token. */
const VECTOR_COST: Readonly<Record<RecurrenceForm, number>> = {
  linear: 0.5,
  rwkv6: 0.5,
  delta: 0.7,
  rwkv7: 0.9,
  selective: 3.5,
};
const BACKWARD_COST_RATIO = 4;

/** Takes `previous` and the inputs to `next` and `output`. Either result may be left out, and `next` may be `previous`. */
export function recurrence(target: Target, problem: RecurrenceProblem, threads: number): Work {
  const { batch, tokens, heads, valueSize, keySize, operands } = problem;
  const mode = {
    writesOutput: "output" in operands,
    writesState: tokens > 1 || "next" in operands,
    streamsState: tokens === 1,
  };
  const blockBytes = mode.streamsState ? STREAMED_BLOCK_BYTES : BLOCK_BYTES / (problem.form === "selective" ? 2 : 1);
  const blockRows = rowsIn(problem, blockBytes);
  const stateOffset = roundUp(8 * blockRows, CACHE_LINE);
  const hasScratchState = mode.writesState && !("next" in operands);
  const scratch = { recalled: inScratch(0, 0), written: inScratch(4 * blockRows, 0) };
  const rowCost = costOfRow(target, problem) + 4 * keySize * MEMORY_COST;
  const extents = [batch, heads, valueSize];
  const boxes = splitBox(extents, taskCount(batch * heads * valueSize * rowCost, threads), [1, 1, ROW_GRAIN]);
  const tasks = boxes.map((box) => ({
    calls: blockCalls(problem, box, runsOf(box[2], blockRows), (run, config, streams) => {
      // `next` has one place among the streams wherever it lies, since both share a kernel.
      const { next = inScratch(stateOffset, 0), ...others } = streams;
      const blocks = {
        ...run,
        items: box[0].length,
        streams: { ...others, ...(mode.writesState && { next }), ...scratch },
      };
      return forwardCall(config, mode, blocks, tokens);
    }),
    cost: boxSize(box) * rowCost,
  }));
  return { tasks, scratchBytes: stateOffset + (hasScratchState ? 4 * blockRows * keySize : 0) };
}

/** Takes `state`, the inputs, `dOutput` and `dFinal` to each input's gradient. A head's rows are all in one task. */
export function recurrenceGradient(target: Target, problem: RecurrenceProblem, threads: number): Work {
  const { batch, tokens, heads, valueSize, keySize } = problem;
  const blockRows = Math.min(
    roundUp(valueSize, TILE_ROWS),
    rowsIn(problem, BLOCK_BYTES / (problem.form === "selective" ? 4 : 2)),
  );
  const rowBytes = 4 * blockRows;
  const stateBytes = roundUp(rowBytes * keySize, CACHE_LINE);
  const stack = roundUp((2 * CHUNK_TOKENS + 1) * rowBytes, CACHE_LINE);
  const scratch = {
    recalled: inScratch(0, rowBytes),
    written: inScratch(CHUNK_TOKENS * rowBytes, rowBytes),
    dRecalled: inScratch(2 * CHUNK_TOKENS * rowBytes, 0),
    previous: inScratch(stack, stateBytes),
    next: inScratch(stack + stateBytes, stateBytes),
  };
  // The first block clears the sums over rows, and so has a call of its own.
  const [first, ...others] = runsOf({ start: 0, length: valueSize }, blockRows);
  const rest = { ...first, start: first.tiles * first.tileRows, blocks: first.blocks - 1 };
  const runs = [{ ...first, blocks: 1 }, rest, ...others].filter(({ blocks }) => blocks > 0);

  const headCost = BACKWARD_COST_RATIO * valueSize * costOfRow(target, problem);
  const tasks = splitBox([batch, heads], taskCount(batch * heads * headCost, threads)).map((box) => ({
    calls: blockCalls(problem, box, runs, (run, config, streams) => {
      for (const name of REVERSE_STREAMS) {
        const stream = streams[name];
        if (stream) streams[name] = { ...stream, start: offsetRef(stream.start, tokens * stream.tokenStep) };
      }
      const blocks = { ...run, items: box[0].length, streams: { ...streams, ...scratch } };
      return backwardCall(config, blocks, tokens, run.start === 0);
    }),
    cost: boxSize(box) * headCost,
  }));
  const states = Math.ceil(tokens / CHUNK_TOKENS) + Math.min(tokens, CHUNK_TOKENS);
  return { tasks, scratchBytes: stack + states * stateBytes };
}

function costOfRow({ lanes }: Target, { form, tokens, keySize }: RecurrenceProblem): number {
  return tokens * (Math.ceil(keySize / lanes) + 2) * VECTOR_COST[form];
}

/** The most rows, in whole tiles and at least one, whose state fits these bytes. */
function rowsIn({ keySize }: RecurrenceProblem, bytes: number): number {
  return TILE_ROWS * Math.max(1, Math.floor(bytes / (4 * keySize * TILE_ROWS)));
}

const inScratch = (start: number, tokenStep: number): Stream => ({ start, itemStep: 0, blockStep: 0, tokenStep });

/** Equal blocks of rows, from `start`. */
interface BlockRun {
  readonly start: number;
  readonly blocks: number;
  readonly tiles: number;
  readonly tileRows: number;
}

/** Whole blocks, then a block of the remaining whole tiles, then the remaining rows. */
function runsOf({ start, length }: Range, blockRows: number): BlockRun[] {
  return tilesAndTail(length, blockRows).flatMap((blocks) =>
    tilesAndTail(blocks.size, TILE_ROWS).map((tiles) => ({
      start: start + blocks.start + tiles.start,
      blocks: blocks.count,
      tiles: tiles.count,
      tileRows: tiles.size,
    })),
  );
}

type Streams = Partial<Record<StreamName, Stream>>;

/** A call for each run of each head, with the operands' streams from its first row. */
function blockCalls(
  problem: RecurrenceProblem,
  [items, heads]: readonly Range[],
  runs: readonly BlockRun[],
  callFor: (run: BlockRun, config: RecurrenceConfig, streams: Streams) => Call,
): Call[] {
  const { form, keySize, hasScalarDecay } = problem;
  const operands = Object.entries(problem.operands) as [StreamName, RecurrenceOperand][];
  const streamsOf = (head: number, run: BlockRun): Streams => {
    const streams: Streams = {};
    for (const [name, { pointer, strides, heads: groups }] of operands) {
      const extent = extentOf(name, hasScalarDecay);
      const [tokenStride, headStride] = extent === "element" ? [0, strides[1]] : [strides[1], strides[2]];
      const rowStride = extent === "element" ? keySize : Number(extent === "row");
      const group = Math.floor((head * groups) / problem.heads);
      streams[name] = {
        start: offsetBy(pointer, 4 * (items.start * strides[0] + group * headStride + run.start * rowStride)),
        itemStep: 4 * strides[0],
        blockStep: 4 * run.tiles * run.tileRows * rowStride,
        tokenStep: 4 * tokenStride,
      };
    }
    return streams;
  };
  return times(heads.length, (i) =>
    runs.map((run) =>
      callFor(run, { form, keySize, hasScalarDecay, tileRows: run.tileRows }, streamsOf(heads.start + i, run)),
    ),
  ).flat();
}
