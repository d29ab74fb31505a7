import type { DType } from "../../dtypes/layout.js";
import { LAYOUTS } from "../../dtypes/layout.js";
import type { FloatElement, Target } from "../language/emitter.js";
import { times } from "../loops.js";
import type { Pointer, Strided } from "../task.js";
import {
  type Argument,
  type Call,
  floatBits,
  offsetBy,
  type Range,
  splitRange,
  taskCount,
  type Work,
} from "../task.js";
import { attentionKernel } from "./kernel.js";
import { type Design, layOut, PANEL_VECTORS, PARAMETERS, type Parameter, tileFits } from "./layout.js";

/** Strides may be negative or zero, but the last is 1. */
export interface Operand<Type extends DType = FloatElement> extends Strided {
  readonly dtype: Type;
}

/** Only `keys` may be zero. A row that sees no key, or only scores of -Infinity, gives zeros. */
export interface AttentionProblem {
  readonly batch: number;
  readonly heads: number;
  /** Consecutive heads share their keys and values, in this many groups. */
  readonly groups: number;
  readonly queries: number;
  /** The capacity. Keys and values past an item's length are never read. */
  readonly keys: number;
  readonly depth: number;
  readonly width: number;
  readonly scale: number;
  /** The queries are the last of the live positions, and each sees the keys up to its own. */
  readonly causal: boolean;
  /** Unless this is 0, a score is `softcap * tanh(scale * q.k / softcap)` before the mask is added. */
  readonly softcap: number;
  /** f32 `[batch, heads, queries, depth]`. */
  readonly q: Operand;
  /** `[batch, groups, keys, depth]`. Keys and values may also be of any quantised type, in whole blocks. */
  readonly k: Operand<DType>;
  /** `[batch, groups, keys, width]`. */
  readonly v: Operand<DType>;
  /** i32 `[batch]`. A length outside `0..keys` fails the run, with that length as the detail. */
  readonly lengths: Strided;
  /** `[batch, heads, queries, keys]`, added to the scores. */
  readonly mask?: Operand;
  /** f32 `[heads]`: what multiplies each head's mask. */
  readonly maskScales?: Strided;
  /** f32 `[heads]`: one more logit in each row's softmax, which has no value. */
  readonly sinks?: Strided;
  /** Dense f32 `[batch, queries, heads, width]`. */
  readonly out: Pointer;
}

const MOST_DIRECT_ROWS = 8;
const TALLEST_DIRECT_TILE = 4;

/** How many rows share a staged block: enough to hide the staging, and few enough to stay in the second cache. */
const STAGED_ROWS = { least: 128, most: 256 };
/** Nanoseconds for each vector of multiply-adds, each byte of keys and values, and each call. */
const COST = { vector: 0.25, byte: 0.06, call: 200 };

/** Some rows of one group, which one call takes. Work is never split along the keys, so it follows the live length. */
interface Share {
  readonly item: number;
  readonly group: number;
  readonly rows: Range;
}

export function attention(target: Target, problem: AttentionProblem, threads: number): Work {
  const { batch, groups } = problem;
  const pieces = taskCount(batch * groups * costOf(target, problem, rowsPerGroup(problem)), threads);
  // Later queries see more keys. Starting with them leaves short tasks for the end.
  const ranges = splitRows(target, problem, pieces, threads).reverse();
  const shares = times(batch * groups, (index) =>
    ranges.map((rows): Share => ({ item: Math.floor(index / groups), group: index % groups, rows })),
  ).flat();

  let scratchBytes = 0;
  const tasks = splitRange(shares.length, pieces).map(({ start, length }) => {
    let cost = 0;
    const calls = shares.slice(start, start + length).map((share): Call => {
      const design = chooseDesign(target, problem, share.rows.length);
      const layout = layOut(target, design);
      const tiles = Math.ceil(share.rows.length / design.tileRows);
      const values = argumentsOf(problem, share, tiles);
      scratchBytes = Math.max(scratchBytes, layout.scratch.bytes + tiles * design.tileRows * layout.row.bytes);
      cost += costOf(target, problem, share.rows.length);
      return { kernel: attentionKernel(design), args: PARAMETERS.map((name) => values[name]) };
    });
    return { calls, cost };
  });
  return { tasks, scratchBytes };
}

function rowsPerGroup({ heads, groups, queries }: AttentionProblem): number {
  return (heads / groups) * queries;
}

function isStaged(problem: AttentionProblem): boolean {
  return rowsPerGroup(problem) > MOST_DIRECT_ROWS;
}

function stagedTileRows(target: Target): number {
  let rows = 1;
  while (tileFits(target, rows + 1, PANEL_VECTORS)) rows++;
  return rows;
}

/** The kernel for a call that takes so many of a group's rows. */
function chooseDesign(target: Target, problem: AttentionProblem, rows: number): Design {
  const staged = isStaged(problem);
  return {
    depth: problem.depth,
    width: problem.width,
    keyType: problem.k.dtype,
    valueType: problem.v.dtype,
    maskType: problem.mask?.dtype,
    hasMaskScales: problem.maskScales !== undefined,
    hasSoftcap: problem.softcap !== 0,
    hasSinks: problem.sinks !== undefined,
    staged,
    tileRows: staged ? stagedTileRows(target) : Math.ceil(rows / Math.ceil(rows / TALLEST_DIRECT_TILE)),
  };
}

function costOf(target: Target, { keys, depth, width, k, v }: AttentionProblem, rows: number): number {
  const arithmetic = rows * Math.ceil((depth + width) / target.lanes) * COST.vector;
  const traffic = (bytesIn(k.dtype, depth) + bytesIn(v.dtype, width)) * COST.byte;
  return COST.call + keys * (arithmetic + traffic);
}

/** Each share reads its group's keys and values anew, so small ones are made only for threads that would be idle. */
function splitRows(target: Target, problem: AttentionProblem, pieces: number, threads: number): Range[] {
  const rows = rowsPerGroup(problem);
  const groups = problem.batch * problem.groups;
  const busy = Math.min(pieces, threads);
  if (!isStaged(problem)) return splitRange(rows, Math.max(1, Math.floor(busy / groups)));
  const worthwhile = Math.min(Math.ceil(pieces / groups), Math.floor(rows / STAGED_ROWS.least));
  const count = Math.max(worthwhile, Math.ceil(rows / STAGED_ROWS.most), Math.ceil(busy / groups));
  return splitRange(rows, count, stagedTileRows(target));
}

function argumentsOf(problem: AttentionProblem, share: Share, tiles: number): Record<Parameter, Argument> {
  const { heads, queries, width, causal, softcap, q, k, v, mask, maskScales, sinks } = problem;
  const { item, group, rows } = share;
  const groupHeads = heads / problem.groups;
  const head = group * groupHeads;
  const out = { pointer: problem.out, strides: [queries * heads * width, width, heads * width] };
  return {
    rows: rows.length,
    tiles,
    firstQuery: Math.floor(rows.start / groupHeads),
    firstHead: rows.start % groupHeads,
    groupHeads,
    length: pointerTo(problem.lengths, item),
    capacity: problem.keys,
    firstLimit: causal ? 1 - queries : 0,
    limitStep: causal ? 1 : 0,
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

/** Only the stride of an axis of size 1, which is never stepped along, can be part of a block. */
function bytesIn(type: DType, elements: number): number {
  const { blockLength, blockBytes } = LAYOUTS[type];
  return Math.trunc(elements / blockLength) * blockBytes;
}

/** In bytes. An operand without a `dtype` has elements of 32 bits. */
function stepOf(operand: (Strided & Partial<Operand<DType>>) | undefined, axis: number): number {
  return operand ? bytesIn(operand.dtype ?? "f32", operand.strides[axis]) : 0;
}

function pointerTo(operand: Strided, ...indices: number[]): Pointer {
  const bytes = indices.reduce((sum, index, axis) => sum + index * stepOf(operand, axis), 0);
  return offsetBy(operand.pointer, bytes);
}
