import { bytesFor, type DType, elementCount, LAYOUTS } from "../../dtypes/layout.js";
import type { Target } from "../language/emitter.js";
import { offsetRef } from "../loops.js";
import {
  type Call,
  MEMORY_COST,
  offsetBy,
  type Pointer,
  type Range,
  splitBox,
  splitRange,
  taperTasks,
  taskCount,
  type Work,
} from "../task.js";
import { tileCalls } from "./microkernel.js";
import { PACK_COST, type Part, packToScratch, type Staged, sourceOf, turnToScratch } from "./pack.js";
import { type MatmulProblem, type Matrix, mergeBatches } from "./problem.js";
import { expandedBytes, expandToScratch } from "./quantized-kernels.js";
import { chooseMethod, type Method } from "./strategy.js";

/** A box of the result. */
interface Share {
  readonly batch: readonly Range[];
  readonly rows: Range;
  readonly columns: Range;
}

/** A part of `b` that stays in cache. */
interface WeightBlock {
  /** Copies it to scratch memory, if the method does that. */
  readonly staging: readonly Call[];
  readonly scratchBytes: number;
  multiply(rows: Range): Call[];
}

/** Each share reads its rows of `a` and its columns of `b` anew, which pays only if it is about this large. */
const WORTHWHILE_SHARE = { rows: 48, columns: 64 };
/** In nanoseconds. Waiting for a shorter share costs less than reading its rows of `a` twice. */
const SMALLEST_HALVED = 25_000;

export function matmul(target: Target, given: MatmulProblem, threads: number): Work {
  const problem = mergeBatches(given);
  const method = chooseMethod(target, problem);
  const cost = (items: number, rows: number, columns: number): number =>
    items * itemCost(target, problem, method, rows, columns);
  const pieces = taskCount(cost(elementCount(problem.batch), problem.rows, problem.columns), threads);
  const shareCost = ({ batch, rows, columns }: Share): number =>
    cost(elementCount(batch.map((range) => range.length)), rows.length, columns.length);
  const halves = (share: Share): Share[] => {
    // Weights that are read only once come faster in long streams.
    const staysWhole = share.rows.length <= method.tile.rows || shareCost(share) < SMALLEST_HALVED;
    return staysWhole ? [share] : partsOf(share.columns, 2, method).map((columns) => ({ ...share, columns }));
  };

  let scratchBytes = 0;
  const callsOf = (seen: MatmulProblem, { batch, rows, columns }: Share): Call[] =>
    blocksOf(target, seen, method, batch, columns).flatMap((block) => {
      scratchBytes = Math.max(scratchBytes, block.scratchBytes);
      return block.staging.concat(block.multiply(rows));
    });

  // Most shares differ only in their first column, so the calls of each kind are made once, from regions that start there.
  const { a, b, out } = problem;
  const start = (region: number): Pointer => ({ region, offset: 0 });
  const relative = { ...problem, a: { ...a, pointer: start(0) }, b: { ...b, pointer: start(1) }, out: start(2) };
  const kinds = new Map<string, Call[]>();
  const tasks = taperTasks(splitResult(problem, method, pieces), threads, halves).map((share) => {
    const cost = shareCost(share);
    if (b.transposeB || problem.batch.some((extent) => extent > 1)) return { calls: callsOf(problem, share), cost };
    const { rows, columns } = share;
    const kind = `${rows.start} ${rows.length} ${columns.length}`;
    const alike = kinds.get(kind) ?? callsOf(relative, { ...share, columns: { start: 0, length: columns.length } });
    kinds.set(kind, alike);
    const weights = offsetBy(b.pointer, bytesFor(b.dtype, columns.start * b.strides[b.strides.length - 2]));
    const bases = [a.pointer, weights, offsetBy(out, 4 * columns.start)];
    return { calls: alike.map(({ kernel, args }) => ({ kernel, args, bases })), cost };
  });
  return { tasks, scratchBytes };
}

export function itemCost(
  target: Target,
  { b, depth }: MatmulProblem,
  method: Method,
  rows: number,
  columns: number,
): number {
  const arithmetic = rows * Math.ceil(columns / target.lanes) * depth * method.product.cost;
  const traffic = (columns * bytesFor(b.dtype, depth) + rows * columns * 4) * MEMORY_COST;
  const packing = method.staging ? columns * bytesFor(method.staging, depth) * PACK_COST : 0;
  return Math.max(arithmetic, traffic) + packing;
}

/** Batch items first, since they share nothing; then columns, so that no weight is packed twice; then rows. */
function splitResult({ batch, rows, columns }: MatmulProblem, method: Method, pieces: number): Share[] {
  const boxes = splitBox(batch, pieces);
  const wanted = Math.ceil(pieces / boxes.length);
  const across = Math.max(columns / WORTHWHILE_SHARE.columns, wanted / Math.ceil(rows / WORTHWHILE_SHARE.rows));
  const columnRanges = splitRange(columns, Math.min(wanted, Math.ceil(across)), method.columnGrain);
  const rowRanges = splitRange(rows, Math.ceil(wanted / columnRanges.length), method.tile.rows);
  return boxes.flatMap((box) =>
    columnRanges.flatMap((columns) => rowRanges.map((rows) => ({ batch: box, rows, columns }))),
  );
}

function partsOf({ start, length }: Range, pieces: number, { columnGrain }: Method): Range[] {
  return splitRange(length, pieces, columnGrain).map((part) => ({ ...part, start: start + part.start }));
}

function chunks({ start, length }: Range, size: number): Range[] {
  const ranges: Range[] = [];
  for (let done = 0; done < length; done += size)
    ranges.push({ start: start + done, length: Math.min(size, length - done) });
  return ranges;
}

/** Cuts a share to fit the cache. Kernels loop over the last batch axis, so that small items go many to a call. */
export function blocksOf(
  target: Target,
  problem: MatmulProblem,
  method: Method,
  items: readonly Range[],
  share: Range,
): WeightBlock[] {
  const { length } = share;
  const columnRanges = partsOf(share, Math.max(1, Math.ceil(length / method.blockColumns)), method);
  const paddedColumns = target.lanes * Math.ceil(length / target.lanes);
  const bytesOf = method.expands ? expandedBytes.bind(undefined, target) : bytesFor;
  const itemBytes = paddedColumns * bytesOf(method.staging ?? problem.b.dtype, method.blockDepth);
  const itemsAtOnce = Math.max(1, Math.floor(target.tuning.l2BlockBytes / 4 / itemBytes));

  let boxes: Range[][] = [[]];
  for (const [axis, range] of items.entries()) {
    const parts = chunks(range, axis === items.length - 1 ? itemsAtOnce : 1);
    boxes = boxes.flatMap((box) => parts.map((part) => [...box, part]));
  }
  const depths = chunks({ start: 0, length: problem.depth }, method.blockDepth);
  return boxes.flatMap((batch) =>
    columnRanges.flatMap((columns) =>
      depths.map((depth) => weightBlock(target, problem, method, { batch, columns }, depth)),
    ),
  );
}

function weightBlock(
  target: Target,
  problem: MatmulProblem,
  method: Method,
  box: Omit<Share, "rows">,
  depth: Range,
): WeightBlock {
  const { a, b, out } = problem;
  const last = problem.batch.length - 1;
  const offset = (strides: readonly number[], row: number): number =>
    box.batch.reduce((sum, { start }, axis) => sum + start * strides[axis], row * strides[last + 1]);
  const outStrides = [...problem.batch, problem.rows].map((_, axis) =>
    elementCount([...problem.batch, problem.rows, problem.columns].slice(axis + 1)),
  );
  const batches = box.batch[last].length;

  const pointer = offsetBy(b.pointer, bytesFor(b.dtype, offset(b.strides, 0)));
  const items = { ...b, pointer, strides: b.strides.slice(last) };
  const staged = stage(target, items, method.staging, { batches, columns: box.columns, depth });
  const stagedBytes = method.staging ? batches * staged.panels.batchStep : 0;
  const extents = { batches, rows: box.columns.length, depth: depth.length };
  const { calls, panels } = method.expands ? expandToScratch(target, b.dtype, staged, extents, stagedBytes) : staged;

  const unit = method.activationBytes;
  const multiply = (rows: Range): Call[] =>
    tileCalls(target, method.product, method.tile, {
      batches,
      rows: rows.length,
      columns: box.columns.length,
      depth: depth.length,
      a: {
        pointer: offsetBy(a.pointer, (offset(a.strides, rows.start) + depth.start) * unit),
        batchStep: a.strides[last] * unit,
        rowStep: a.strides[last + 1] * unit,
      },
      b: panels,
      out: {
        pointer: offsetBy(out, (offset(outStrides, rows.start) + box.columns.start) * 4),
        batchStep: outStrides[last] * 4,
        rowStep: problem.columns * 4,
      },
      resumes: depth.start > 0,
    });
  return {
    staging: calls,
    scratchBytes: method.expands ? (panels.place as number) + batches * panels.batchStep : stagedBytes,
    multiply,
  };
}

/** Puts a part of `b` where tiles can read it, which without `staging` is where it lies. */
function stage(target: Target, b: Matrix, staging: DType | undefined, part: Part): Staged {
  if (b.transposeB) return turnToScratch(target, b, part);
  const { batches, columns, depth } = part;
  const firstRow = offsetBy(b.pointer, bytesFor(b.dtype, columns.start * b.strides[1]));
  const whole = sourceOf(target, b.dtype, firstRow, b.strides, b.packed);
  const source = {
    ...whole,
    place: offsetRef(firstRow, (depth.start / LAYOUTS[b.dtype].blockLength) * whole.depthStep),
  };
  if (!staging) return { calls: [], panels: source };
  return packToScratch(target, source, staging, { batches, rows: columns.length, depth: depth.length });
}
