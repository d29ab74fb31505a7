/**
 * The entry point of the CPU's matmul, C[M, N] = A[M, K] B[N, K]^T, where B is usually the weight. M, N and K are
 * `rows`, `columns` and `depth`. The structure is that of BLIS, from the outside in:
 *
 * 1. strategy.ts chooses a microkernel, its register tile and the cache block sizes.
 * 2. This file partitions C among tasks. K is never split among them.
 * 3. blocking.ts cuts a task's part of B into cache blocks, has pack.ts pack each, and loops over its tiles.
 * 4. A microkernel (float-kernels.ts, quantized-kernels.ts) accumulates a tile, and microkernel.ts stores it.
 * 5. Any epilogue runs on each strip of a block's rows, as soon as the last block along K has finished it.
 *
 * With a quantised B, an earlier step has quantised A to int8 (activations.ts).
 */

import { roundUp } from "../../base/math.js";
import { bytesFor, elementCount } from "../../dtypes/layout.js";
import { CACHE_LINE, type Target } from "../language/emitter.js";
import { times } from "../loops.js";
import { type Epilogue, MAP_SCRATCH_BYTES, type ScratchBlock } from "../map/plan.js";
import { precisionOf } from "../precision.js";
import type { Call, Pointer, Range, Work } from "../task.js";
import { boxSize, NOT_STORED, offsetBy, splitBox, splitRange, taperTasks, taskCount } from "../task.js";
import { type CacheBlock, cacheBlocks, chunks, groupWidth, splitColumns } from "./blocking.js";
import { chooseStrategy, estimateCost, type Gemm, type MatmulProblem } from "./strategy.js";

/** The part of C that one task computes. */
interface Partition {
  readonly batch: readonly Range[];
  readonly rows: Range;
  /** A range of the first group of columns. The task computes the same range of each group. */
  readonly columns: Range;
}

/** A part of C that is ready for the epilogue. */
interface FinishedStrip extends Partition {
  /** Where it is if C is not stored, and the bytes from one batch item to the next there. */
  readonly scratch: ScratchBlock | undefined;
  readonly itemStep: number;
}

interface PartitionCalls {
  /** A strip stands for the epilogue's calls on it. */
  readonly calls: readonly (Call | FinishedStrip)[];
  readonly scratchBytes: number;
}

/** Each partition rereads its rows of A and its columns of B, which pays only from about this size. */
const MIN_PARTITION = { rows: 48, columns: 64 };
/** With this many tiles along M, fetching each block of B, or packing it, is a small part of a partition's time. */
const TALL_TILES = { inPlace: 24, packing: 128 };
/** In nanoseconds. Waiting for a shorter task costs less than reading its rows of A twice. */
const MIN_HALVED_COST = 25_000;
/** How much of C is finished between calls of the epilogue. It must stay in L2, beside the block of B. */
const STRIP_BYTES = 64 * 1024;

export function matmul(target: Target, given: MatmulProblem, threads: number): Work {
  const problem = mergeBatchAxes(given);
  const gemm = { target, problem, strategy: chooseStrategy(target, problem) };
  const partitions = partitionResult(gemm, threads);
  const planned = canShareCalls(problem)
    ? sharedCalls(gemm, partitions)
    : partitions.map((each) => callsFor(gemm, each, isFollowed(problem, each.columns)));
  return {
    tasks: planned.map(({ calls }, i) => ({
      calls: calls.flatMap((each) => ("kernel" in each ? each : epilogueCalls(problem, each))),
      cost: partitionCost(gemm, partitions[i]),
    })),
    scratchBytes: planned.reduce(
      (max, { scratchBytes }) => Math.max(max, scratchBytes),
      problem.epilogue ? MAP_SCRATCH_BYTES : 0,
    ),
  };
}

/** Leaves as few batch axes as possible, but at least one. Batch items that share B are folded into M. */
function mergeBatchAxes(problem: MatmulProblem): MatmulProblem {
  const { batch, a, b } = problem;
  const rank = batch.length;
  const rows = { extent: problem.rows, a: a.strides[rank], b: 0 };
  const axes = [rows];
  for (let axis = rank - 1; axis >= 0; axis--) {
    if (batch[axis] === 1) continue;
    const outer = { extent: batch[axis], a: a.strides[axis], b: b.strides[axis] };
    const [inner] = axes;
    if (inner.extent === 1) inner.a = outer.a;
    if (outer.a === inner.a * inner.extent && outer.b === inner.b * inner.extent) inner.extent *= outer.extent;
    else axes.unshift(outer);
  }
  const merged = axes.length > 1 ? axes.slice(0, -1) : [{ extent: 1, a: 0, b: 0 }];
  return {
    ...problem,
    batch: merged.map((axis) => axis.extent),
    rows: rows.extent,
    a: { ...a, strides: [...merged.map((axis) => axis.a), rows.a, a.strides[rank + 1]] },
    b: { ...b, strides: [...merged.map((axis) => axis.b), ...b.strides.slice(rank)] },
  };
}

/**
 * Splits the batch first, since its items share nothing. Then M, while the partitions stay tall, since whole rows of C
 * are the fastest to write. Then N, so that no weight is read or packed again; and last, M further.
 */
function partitionResult(gemm: Gemm, threads: number): Partition[] {
  const { batch, rows } = gemm.problem;
  const columns = groupWidth(gemm.problem);
  const { tile, columnAlignment } = gemm.strategy;
  const tasks = taskCount(elementCount(batch) * itemCost(gemm, rows, columns), threads);
  const boxes = splitBox(batch, tasks);
  const perBox = Math.ceil(tasks / boxes.length);
  const perTallPart = Math.ceil(perBox / Math.max(1, Math.floor(rows / tallRows(gemm))));
  const alongN = Math.max(columns / MIN_PARTITION.columns, perBox / Math.max(1, Math.floor(rows / MIN_PARTITION.rows)));
  const columnRanges = splitRange(columns, Math.min(perTallPart, Math.ceil(alongN)), columnAlignment);
  const rowRanges = splitRange(rows, Math.ceil(perBox / columnRanges.length), tile.rows);
  const partitions: Partition[] = boxes.flatMap((box) =>
    rowRanges.flatMap((rows) => columnRanges.map((columns) => ({ batch: box, rows, columns }))),
  );
  return taperTasks(partitions, threads, (partition) => halve(gemm, partition));
}

function tallRows({ strategy: { tile, packAs, expands } }: Gemm): number {
  return tile.rows * (packAs || expands ? TALL_TILES.packing : TALL_TILES.inPlace);
}

/** A GEMV is left whole, since its weights are read once and come faster in long streams. */
function halve(gemm: Gemm, partition: Partition): Partition[] {
  const isGemv = partition.rows.length <= gemm.strategy.tile.rows;
  if (isGemv || partitionCost(gemm, partition) < MIN_HALVED_COST) return [partition];
  const { start, length } = partition.rows;
  if (length >= tallRows(gemm)) {
    const halves = splitRange(length, 2, gemm.strategy.tile.rows);
    return halves.map((half) => ({ ...partition, rows: { start: start + half.start, length: half.length } }));
  }
  return splitColumns(gemm, partition.columns, 2).map((columns) => ({ ...partition, columns }));
}

function partitionCost(gemm: Gemm, { batch, rows, columns }: Partition): number {
  return boxSize(batch) * itemCost(gemm, rows.length, columns.length);
}

/** For this much of each group of columns, in one batch item. */
function itemCost(gemm: Gemm, rows: number, columns: number): number {
  const { problem } = gemm;
  const groups = problem.columns / groupWidth(problem);
  return groups * estimateCost(gemm, rows, columns) + rows * columns * (problem.epilogue?.elementCost ?? 0);
}

/** Packs and then multiplies each cache block in turn. The blocks reuse the same scratch memory. */
function callsFor(gemm: Gemm, { batch, rows, columns }: Partition, followed: boolean): PartitionCalls {
  const { problem } = gemm;
  const blocks = cacheBlocks(gemm, batch, columns);
  const largest = (size: (block: CacheBlock) => number): number =>
    blocks.reduce((max, block) => Math.max(max, size(block)), 0);
  const packedBytes = largest(({ scratchBytes }) => scratchBytes);
  const following = followed ? afterGroup(blocks, problem) : undefined;
  let result: ScratchBlock | undefined;
  if (problem.out.region === NOT_STORED) {
    // An odd number of cache lines spreads a tile's rows over the cache's sets.
    const rowStep = CACHE_LINE * (Math.ceil((4 * largest(({ columns }) => columns.length)) / CACHE_LINE) | 1);
    const groupStep = largest(({ batch }) => boxSize(batch)) * rows.length * rowStep;
    result = { start: roundUp(Math.max(packedBytes, MAP_SCRATCH_BYTES), CACHE_LINE), rowStep, groupStep };
  }
  return {
    calls: blocks.flatMap((block, i) => [
      ...block.packCalls,
      ...multiplyAndFinish(gemm, block, blocks[i + 1]?.stored ?? following, rows, result),
    ]),
    scratchBytes: result ? result.start + (problem.columns / groupWidth(problem)) * result.groupStep : packedBytes,
  };
}

function isFollowed(problem: MatmulProblem, { start, length }: Range): boolean {
  return start + length < groupWidth(problem);
}

/** The weights that follow a partition's in the first group of columns, which are usually the thread's next. */
function afterGroup(blocks: readonly CacheBlock[], problem: MatmulProblem): CacheBlock["stored"] {
  const { stored } = blocks[blocks.length - problem.columns / groupWidth(problem)];
  return stored && { ...stored, pointer: offsetBy(stored.pointer, stored.bytes) };
}

/**
 * The last block along K, in the last group of columns, alternates with the epilogue.
 * @param next What to prefetch meanwhile.
 * @param result Holds `[groups, batch items, rows, columns]` of C for this block and its like, if C is not stored.
 */
function multiplyAndFinish(
  { problem, strategy: { tile } }: Gemm,
  block: CacheBlock,
  next: CacheBlock["stored"],
  rows: Range,
  result: ScratchBlock | undefined,
): PartitionCalls["calls"] {
  const { batch, columns } = block;
  const width = groupWidth(problem);
  const group = Math.floor(columns.start / width);
  const inScratch = (strip: Range): ScratchBlock | undefined =>
    result && { ...result, start: result.start + (strip.start - rows.start) * result.rowStep };
  const itemStep = rows.length * (result?.rowStep ?? 0);
  const multiply = (strip: Range): Call[] => {
    const out = inScratch(strip);
    const rowBytes = Math.ceil((next?.bytes ?? 0) / rows.length);
    return block.multiply(
      strip,
      out && { pointer: out.start + group * out.groupStep, batchStep: itemStep, rowStep: out.rowStep },
      next && { pointer: offsetBy(next.pointer, (strip.start - rows.start) * rowBytes), rowBytes },
    );
  };
  if (!problem.epilogue || !block.isLast || group < problem.columns / width - 1) return multiply(rows);
  const tiles = Math.ceil(STRIP_BYTES / (4 * boxSize(batch) * tile.rows * columns.length));
  const inFirstGroup = { start: columns.start - group * width, length: columns.length };
  return chunks(rows, tiles * tile.rows).flatMap((strip) => [
    ...multiply(strip),
    { batch, rows: strip, columns: inFirstGroup, scratch: inScratch(strip), itemStep },
  ]);
}

/** A block has several items of only the last batch axis. Their rows are one range if they are whole. */
function epilogueCalls(problem: MatmulProblem, { batch, rows, columns, scratch, itemStep }: FinishedStrip): Call[] {
  const first = batch.reduce((item, { start }, axis) => item * problem.batch[axis] + start, 0);
  const [calls, items] = rows.length === problem.rows ? [1, boxSize(batch)] : [boxSize(batch), 1];
  return times(calls, (i) =>
    (problem.epilogue as Epilogue).callFor(
      [{ start: (first + i) * problem.rows + rows.start, length: items * rows.length }, columns],
      scratch && { ...scratch, start: scratch.start + i * itemStep },
    ),
  );
}

/** Whether moving a partition along N changes nothing but its base pointers into B and C. */
function canShareCalls({ batch, b }: MatmulProblem): boolean {
  return !b.transposeB && batch.every((extent) => extent === 1);
}

/**
 * `callsFor` each partition, with less planning: most partitions differ only in their first column. The calls for each
 * shape are planned once, at column 0 of regions 0 to 2, and `Call.bases` relocates them.
 */
function sharedCalls(gemm: Gemm, partitions: readonly Partition[]): PartitionCalls[] {
  const { a, b, out } = gemm.problem;
  const [A, B, C] = times(3, (region): Pointer => ({ region, offset: 0 }));
  const relocatable = {
    ...gemm,
    problem: {
      ...gemm.problem,
      a: { ...a, pointer: A },
      b: { ...b, pointer: B },
      out: out.region === NOT_STORED ? out : C,
    },
  };
  const byShape = new Map<string, PartitionCalls>();
  return partitions.map(({ batch, rows, columns: { start, length } }) => {
    const followed = isFollowed(gemm.problem, { start, length });
    const shape = `${rows.start} ${rows.length} ${length} ${followed}`;
    const template =
      byShape.get(shape) ?? callsFor(relocatable, { batch, rows, columns: { start: 0, length } }, followed);
    byShape.set(shape, template);
    const weights = offsetBy(b.pointer, bytesFor(b.dtype, start * b.strides[b.strides.length - 2]));
    const bases = [a.pointer, weights, offsetBy(out, precisionOf(gemm.target, b.dtype).bytes * start)];
    const relocate = (each: Call | FinishedStrip): Call | FinishedStrip =>
      "kernel" in each
        ? { kernel: each.kernel, args: each.args, bases }
        : { ...each, columns: { start: start + each.columns.start, length: each.columns.length } };
    return { ...template, calls: template.calls.map(relocate) };
  });
}
