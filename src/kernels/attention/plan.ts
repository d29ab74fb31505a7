// Splits flash attention into tasks. kernel.ts has the algorithm.
//
// A row is one query of one head. A group is the query heads that share one KV head, as in grouped-query attention.
// Each kernel call takes a range of one group's rows against all of that group's keys.
import { type DType, LAYOUTS } from "../../dtypes/layout.js";
import type { FloatElement, Target } from "../language/emitter.js";
import { times } from "../loops.js";
import { tileFits } from "../outer-products.js";
import {
  type Argument,
  type Call,
  dealTasks,
  floatBits,
  type Operand,
  offsetBy,
  type Pointer,
  type Range,
  type Strided,
  splitRange,
  taskCount,
  type Work,
} from "../task.js";
import { attentionKernel } from "./kernel.js";
import {
  type KernelConfig,
  KV_BLOCK,
  PANEL_VECTORS,
  PARAMETERS,
  type Parameter,
  type RangeParameter,
  scratchLayout,
} from "./layout.js";

export interface AttentionShape {
  readonly batch: number;
  readonly heads: number;
  /** Each KV head serves `heads / kvHeads` consecutive query heads. */
  readonly kvHeads: number;
  readonly queries: number;
  /** The KV cache's capacity. Keys and values past a batch item's length are never read. */
  readonly keys: number;
  readonly headDim: number;
  readonly valueDim: number;
  /** The queries are the last live positions, and each attends to the keys up to its own position. */
  readonly causal: boolean;
  /** A query attends only to keys less than this far away. Without `causal`, query `i` is at key `i`. 0 is no window. */
  readonly window?: number;
}

/**
 * Strides may be negative or zero, but the last is 1. Of the sizes, only `keys` may be zero. A row that sees no key, or
 * only scores of -Infinity, gives zeros.
 */
export interface AttentionProblem extends AttentionShape {
  /**
   * Position `p` is in row `p % keys`, and a length may reach `2 * keys`. It needs a causal window, no mask, and whole
   * blocks of `KV_BLOCK` keys.
   */
  readonly ring?: boolean;
  readonly scale: number;
  /** Unless this is 0, a score is `softcap * tanh(scale * q.k / softcap)` before the mask is added. */
  readonly softcap: number;
  /** f32 `[batch, heads, queries, headDim]`. */
  readonly q: Operand<FloatElement>;
  /** `[batch, kvHeads, keys, headDim]`. Keys and values may also be of any quantised type, in whole blocks. */
  readonly k: Operand;
  /** `[batch, kvHeads, keys, valueDim]`. */
  readonly v: Operand;
  /** i32 `[batch]`. A length outside `0..keys` fails the run, with that length as the detail. */
  readonly lengths: Strided;
  /** `[batch, heads, queries, keys]`, added to the scores. */
  readonly mask?: Operand<FloatElement>;
  /** f32 `[heads]`: a multiplier for each head's mask, such as ALiBi's slopes. */
  readonly maskScales?: Strided;
  /** f32 `[heads]`: attention sinks, each an extra logit in the softmax with no value vector. */
  readonly sinks?: Strided;
  /** Dense f32 `[batch, queries, heads, valueDim]`. */
  readonly out: Pointer;
}

const MAX_DIRECT_ROWS = 8;
const MAX_DIRECT_TILE_ROWS = 4;
/** Rows per packed KV block: enough to amortise the packing, and few enough to stay in L2. */
const PACKED_ROWS = { min: 128, max: 256 };
/** Nanoseconds for each vector of multiply-adds, each byte of keys and values, and each call. */
const COST = { vector: 0.25, byte: 0.06, call: 200 };
const SEPARATE_BLOCK_COST = 100_000;

/** The rows of one kernel call. The keys are never split, so that the work follows the live length. */
interface RowBlock {
  readonly item: number;
  readonly group: number;
  readonly rows: Range;
}

export function attention(target: Target, problem: AttentionProblem, threads: number): Work {
  const { batch, kvHeads } = problem;
  const totalCost = batch * kvHeads * costOf(target, problem, rowsPerGroup(problem));
  const parts = taskCount(totalCost, threads);
  // Later queries see more keys. Starting with them leaves short tasks for the end.
  const ranges = splitRows(target, problem, parts, threads).reverse();
  const blocks = times(batch * kvHeads, (index) =>
    ranges.map((rows): RowBlock => ({ item: Math.floor(index / kvHeads), group: index % kvHeads, rows })),
  ).flat();

  let scratchBytes = 0;
  // Causal blocks differ in length, so long ones are left apart for the threads to balance.
  const count = threads > 1 ? Math.max(parts, Math.floor(totalCost / SEPARATE_BLOCK_COST)) : parts;
  const tasks = splitRange(blocks.length, count).map(({ start, length }) => {
    let cost = 0;
    const calls = blocks.slice(start, start + length).map((block): Call => {
      const config = chooseConfig(target, problem, block.rows.length);
      const layout = scratchLayout(target, config);
      const tiles = Math.ceil(block.rows.length / config.tileRows);
      const values = argumentsOf(problem, block, tiles);
      scratchBytes = Math.max(scratchBytes, layout.scratch.bytes + tiles * config.tileRows * layout.row.bytes);
      cost += costOf(target, problem, block.rows.length);
      return { kernel: attentionKernel(config), args: PARAMETERS.map((name) => values[name]) };
    });
    return { calls, cost };
  });
  return { tasks: problem.causal && ranges.length > 1 ? dealTasks(tasks, threads) : tasks, scratchBytes };
}

const rowsPerGroup = ({ heads, kvHeads, queries }: AttentionProblem): number => (heads / kvHeads) * queries;
const packsKv = (problem: AttentionProblem): boolean => rowsPerGroup(problem) > MAX_DIRECT_ROWS;

function packedTileRows(target: Target): number {
  let rows = 1;
  while (tileFits(target, rows + 1, PANEL_VECTORS)) rows++;
  return rows;
}

/** The kernel for a call with this many rows. */
function chooseConfig(target: Target, problem: AttentionProblem, rows: number): KernelConfig {
  const packed = packsKv(problem);
  return {
    headDim: problem.headDim,
    valueDim: problem.valueDim,
    keyType: problem.k.dtype,
    valueType: problem.v.dtype,
    maskType: problem.mask?.dtype,
    hasMaskScales: problem.maskScales !== undefined,
    hasSoftcap: problem.softcap !== 0,
    hasSinks: problem.sinks !== undefined,
    hasWindow: Boolean(problem.window),
    packed,
    tileRows: packed ? packedTileRows(target) : Math.ceil(rows / Math.ceil(rows / MAX_DIRECT_TILE_ROWS)),
  };
}

/** The arguments that give each query its range of keys. See `RANGE_PARAMETERS`. */
export function rangeArguments({ queries, causal, window = 0 }: AttentionShape): Record<RangeParameter, number> {
  if (causal) return { lengthFactor: 1, firstLimit: 1 - queries, limitStep: 1, span: window };
  if (window === 0) return { lengthFactor: 1, firstLimit: 0, limitStep: 0, span: 0 };
  return { lengthFactor: 0, firstLimit: window, limitStep: 1, span: 2 * window - 1 };
}

/** The most keys that this many consecutive queries see. */
export function keysInReach(shape: AttentionShape, queries: number): number {
  return shape.window ? Math.min(shape.keys, rangeArguments(shape).span + queries - 1) : shape.keys;
}

function costOf(target: Target, problem: AttentionProblem, rows: number): number {
  const { headDim, valueDim, k, v } = problem;
  const keys = keysInReach(problem, KV_BLOCK);
  const arithmetic = rows * Math.ceil((headDim + valueDim) / target.lanes) * COST.vector;
  const traffic = (bytesIn(k.dtype, headDim) + bytesIn(v.dtype, valueDim)) * COST.byte;
  return COST.call + keys * (arithmetic + traffic);
}

/** Each call reads its group's K and V again, so rows are split finely only for threads that would be idle. */
function splitRows(target: Target, problem: AttentionProblem, parts: number, threads: number): Range[] {
  const rows = rowsPerGroup(problem);
  const groups = problem.batch * problem.kvHeads;
  const busyThreads = Math.min(parts, threads);
  if (!packsKv(problem)) return splitRange(rows, Math.max(1, Math.floor(busyThreads / groups)));
  const worthwhile = Math.min(Math.ceil(parts / groups), Math.floor(rows / PACKED_ROWS.min));
  const count = Math.max(worthwhile, Math.ceil(rows / PACKED_ROWS.max), Math.ceil(busyThreads / groups));
  return splitRange(rows, count, packedTileRows(target));
}

function argumentsOf(problem: AttentionProblem, block: RowBlock, tiles: number): Record<Parameter, Argument> {
  const { heads, queries, valueDim, keys, softcap, q, k, v, mask, maskScales, sinks } = problem;
  const { item, group, rows } = block;
  const groupSize = heads / problem.kvHeads;
  const head = group * groupSize;
  const out = { pointer: problem.out, strides: [queries * heads * valueDim, valueDim, heads * valueDim] };
  return {
    rows: rows.length,
    tiles,
    firstQuery: Math.floor(rows.start / groupSize),
    firstHead: rows.start % groupSize,
    groupSize,
    length: pointerTo(problem.lengths, item),
    maxLength: problem.ring ? 2 * keys : keys,
    capacity: keys,
    ...rangeArguments(problem),
    scale: floatBits(problem.scale / (softcap || 1)),
    softcap: floatBits(softcap),
    k: pointerTo(k, item, group),
    kStep: stepOf(k, 2),
    v: pointerTo(v, item, group),
    vStep: stepOf(v, 2),
    maskScales: maskScales ? pointerTo(maskScales, head) : 0,
    maskScalesStep: stepOf(maskScales, 0),
    sinks: sinks ? pointerTo(sinks, head) : 0,
    sinksStep: stepOf(sinks, 0),
    q: pointerTo(q, item, head),
    qHeadStep: stepOf(q, 1),
    qQueryStep: stepOf(q, 2),
    mask: mask ? pointerTo(mask, item, head) : 0,
    maskHeadStep: stepOf(mask, 1),
    maskQueryStep: stepOf(mask, 2),
    out: pointerTo(out, item, head),
    outHeadStep: stepOf(out, 1),
    outQueryStep: stepOf(out, 2),
  };
}

/** Rounds down to whole quantised blocks. Only an axis of size 1, never stepped along, can have a partial stride. */
function bytesIn(type: DType, elements: number): number {
  const { blockLength, blockBytes } = LAYOUTS[type];
  return Math.trunc(elements / blockLength) * blockBytes;
}

/** In bytes. An operand without a `dtype` has elements of 32 bits. */
export function stepOf(operand: (Strided & Partial<Operand>) | undefined, axis: number): number {
  return operand ? bytesIn(operand.dtype ?? "f32", operand.strides[axis]) : 0;
}

export function pointerTo(operand: Strided, ...indices: number[]): Pointer {
  const bytes = indices.reduce((sum, index, axis) => sum + index * stepOf(operand, axis), 0);
  return offsetBy(operand.pointer, bytes);
}
