import { type DType, LAYOUTS } from "../../dtypes/layout.js";
import type { Target } from "../language/emitter.js";
import { times } from "../loops.js";
import {
  type Argument,
  type Call,
  floatBits,
  offsetBy,
  type Pointer,
  type Range,
  type Strided,
  splitRange,
  taskCount,
  type Work,
} from "../task.js";
import { PARAMETERS, type Parameter } from "./context.js";
import { chooseDesign, isStaged, layOut, rowsPerGroup, stagedTileRows } from "./design.js";
import { attentionKernel } from "./kernel.js";
import type { AttentionProblem, Operand } from "./problem.js";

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
