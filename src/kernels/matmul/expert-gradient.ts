/**
 * The weight gradient of a mixture of experts: for each expert, C[N, K] = G[R, N]^T X[R, K] over its own R sorted rows.
 * It is a GEMM whose depth is data, so the loops that blocking.ts plans are generated code here. For each cache block of
 * rows, X is copied to panels, and then each tile's columns of G are transposed to rows for the ordinary microkernel.
 *
 * A task takes one part of C from as many experts as it can, so that its time hardly depends on the routing.
 */
import { roundUp } from "../../base/math.js";
import { at, CACHE_LINE, type Emitter, type Target, type Word } from "../language/emitter.js";
import { ceilDiv, induction, nestCall, pointerLoop, times } from "../loops.js";
import { type Precision, precisionOf, realOps } from "../precision.js";
import { MEMORY_COST, offsetBy, type Pointer, splitRange, taskCount, type Work } from "../task.js";
import { outerProductKernel, preferSquareTiles } from "./float-kernels.js";
import { chooseTile, type Microkernel, prefetchTile, storeTile, type Tile } from "./microkernel.js";

/** All operands are dense, and no extent is zero. */
interface ExpertGradientProblem {
  readonly dtype: Precision["dtype"];
  readonly rows: number;
  readonly experts: number;
  readonly outputs: number;
  readonly inputs: number;
  /** Sorted rows: `[rows, outputs]` and `[rows, inputs]`. */
  readonly g: Pointer;
  readonly x: Pointer;
  /** The table of starts from `route`. */
  readonly starts: Pointer;
  /** `[experts, outputs, inputs]` */
  readonly out: Pointer;
}

/** The rows in a cache block. The last may be longer, so that a few rows do not cost another pass over C. */
const BLOCK_DEPTH = 256;
const MAX_DEPTH = 320;
const MAX_BLOCK_COLUMNS = 1024;
/** Each part of C packs X again, which pays only from about this many outputs. */
const MIN_TASK_OUTPUTS = 256;
/** The bytes between a tile's transposed rows of G. An odd number of cache lines spreads them over the cache's sets. */
const rowStepOfA = ({ bytes }: Precision): number => bytes * MAX_DEPTH + CACHE_LINE;

export function expertGradient(target: Target, problem: ExpertGradientProblem, threads: number): Work {
  const precision = precisionOf(target, problem.dtype);
  const { dtype, bytes, lanes } = precision;
  const { rows, experts, outputs, inputs } = problem;
  const microkernel = preferSquareTiles(lanes, outerProductKernel(target, dtype, "cached panels"));
  const tile = chooseTile(target, microkernel, Math.min(outputs, lanes));
  const typicalDepth = Math.min(BLOCK_DEPTH, Math.ceil(rows / experts));
  const blockColumns = Math.min(MAX_BLOCK_COLUMNS, target.tuning.l2BlockBytes / bytes / typicalDepth);
  const elementCost = ((rows / experts) * microkernel.cost) / lanes + bytes * MEMORY_COST;
  const wanted = taskCount(experts * outputs * inputs * elementCost, threads);

  const columnRanges = splitRange(inputs, Math.ceil(inputs / blockColumns), tile.columns);
  const perRange = Math.ceil(wanted / columnRanges.length);
  const alongOutputs = Math.min(
    perRange,
    Math.max(Math.floor(outputs / MIN_TASK_OUTPUTS), Math.ceil(perRange / experts)),
  );
  const outputRanges = splitRange(outputs, alongOutputs, tile.rows);
  const expertRanges = splitRange(experts, Math.ceil(perRange / outputRanges.length));

  const parts = expertRanges.flatMap((e) =>
    outputRanges.flatMap((n) => columnRanges.map((columns) => [e, n, columns])),
  );
  const tasks = parts.map(([e, n, columns]) => {
    const tails = { rows: n.length % tile.rows, columns: columns.length % tile.columns };
    const call = nestCall({
      key: `expert gradient ${dtype} ${tile.rows}x${tile.columns} tails=${tails.rows}x${tails.columns}`,
      pointers: [
        offsetBy(problem.starts, 4 * e.start),
        offsetBy(problem.g, bytes * n.start),
        offsetBy(problem.x, bytes * columns.start),
        offsetBy(problem.out, bytes * ((e.start * outputs + n.start) * inputs + columns.start)),
      ],
      loops: [{ count: e.length, steps: [4, 0, 0, bytes * outputs * inputs] }],
      values: {
        gStep: bytes * outputs,
        xStep: bytes * inputs,
        vectors: Math.floor(columns.length / lanes),
        rowTiles: Math.floor(n.length / tile.rows),
        columnTiles: Math.floor(columns.length / tile.columns),
      },
      body: (k, [start, g, x, out], value) =>
        emitExpert({ k, precision, microkernel, tile, tails, value }, start, g, x, out),
    });
    return { calls: [call], cost: e.length * n.length * columns.length * elementCost };
  });
  const widest = columnRanges.reduce((max, { length }) => Math.max(max, length), 0);
  const panelBytes = bytes * roundUp(widest, lanes) * (Math.min(rows, MAX_DEPTH) + 1);
  return { tasks, scratchBytes: tile.rows * rowStepOfA(precision) + panelBytes };
}

interface GradientKernel {
  readonly k: Emitter;
  readonly precision: Precision;
  readonly microkernel: Microkernel;
  readonly tile: Tile;
  /** The rows and columns of C that follow the whole tiles. */
  readonly tails: Tile;
  value(name: "gStep" | "xStep" | "vectors" | "rowTiles" | "columnTiles"): Word;
}

/** Some consecutive rows of G and X. */
interface RowBlock {
  readonly depth: Word;
  readonly panels: Word;
  readonly panelStep: Word;
  /** Whether C holds the sums over earlier blocks. */
  readonly accumulates: Word;
}

/** An expert without rows takes one empty block, which stores its zeros. */
function emitExpert(kernel: GradientKernel, start: Word, g: Word, x: Word, out: Word): void {
  const { k, precision, tile, tails, value } = kernel;
  const { word } = k;
  const first = word.load(at(start));
  const left = word.sub(word.load(at(start, 4)), first);
  const accumulates = word.of(0);
  k.repeat(word.max(ceilDiv(k, word.sub(left, MAX_DEPTH - BLOCK_DEPTH), BLOCK_DEPTH), 1), () => {
    const depth = word.of(left);
    k.when([left, "gt", MAX_DEPTH], () => k.set(depth, BLOCK_DEPTH));
    const panels = word.add(k.scratch, tile.rows * rowStepOfA(precision));
    const block = {
      depth,
      panels,
      panelStep: word.mul(word.add(depth, 1), precision.bytes * precision.lanes),
      accumulates,
    };
    packInputs(kernel, block, word.add(x, word.mul(first, value("xStep"))));
    const strips = [
      induction(word.add(g, word.mul(first, value("gStep"))), precision.bytes * tile.rows),
      induction(out, () => word.mul(value("xStep"), tile.rows)),
    ];
    const rest = pointerLoop(k, value("rowTiles"), strips, ([g, c]) => multiplyStrip(kernel, block, tile.rows, g, c));
    if (tails.rows > 0) multiplyStrip(kernel, block, tails.rows, rest[0], rest[1]);
    word.advance(first, depth);
    k.set(left, word.sub(left, depth));
    k.set(accumulates, 1);
  });
}

function packInputs({ k, precision, tails, value }: GradientKernel, block: RowBlock, x: Word): void {
  const { dtype, bytes, lanes } = precision;
  const ops = realOps(k, dtype);
  const copy = ([from, to]: readonly Word[], count: number): void =>
    ops.store(dtype, at(to), ops.load(dtype, at(from), { lanes: count }));
  pointerLoop(k, block.depth, [induction(x, value("xStep")), induction(block.panels, bytes * lanes)], ([row, slot]) => {
    const along = [induction(row, bytes * lanes), induction(slot, block.panelStep)];
    const rest = pointerLoop(k, value("vectors"), along, (cursors) => copy(cursors, lanes));
    if (tails.columns % lanes > 0) copy(rest, tails.columns % lanes);
  });
}

/** Computes `height` rows of C, from as many columns of G. */
function multiplyStrip(kernel: GradientKernel, block: RowBlock, height: number, g: Word, out: Word): void {
  const { k, precision, microkernel, tile, tails, value } = kernel;
  const { dtype, bytes, lanes } = precision;
  const [{ word }, ops] = [k, realOps(k, dtype)];
  const gStep = value("gStep");
  // Past the block's end, its last row is read again.
  const [offset, lastOffset] = [word.of(0), word.mul(word.sub(block.depth, 1), gStep)];
  pointerLoop(k, ceilDiv(k, block.depth, lanes), [[k.scratch, bytes * lanes]], ([to]) => {
    const square = times(lanes, () => {
      const row = word.add(g, word.min(offset, lastOffset));
      word.advance(offset, gStep);
      k.prefetch(at(row, CACHE_LINE));
      return ops.load(dtype, at(row), { lanes: height });
    });
    for (const [i, column] of ops.transpose(square).slice(0, height).entries()) {
      ops.store(dtype, at(to, i * rowStepOfA(precision)), column);
    }
  });

  const steps = (name: string): Word =>
    name === "rowStep" ? word.of(rowStepOfA(precision)) : name === "depth" ? block.depth : block.panelStep;
  const multiply = ([b, c]: readonly Word[], columns: number): void => {
    const part = { rows: height, columns };
    prefetchTile(k, part, precision, c, value("xStep"));
    storeTile(
      k,
      part,
      microkernel.emit(k, part, { a: k.scratch, b, value: steps }),
      c,
      value("xStep"),
      block.accumulates,
    );
  };
  const tiles = [
    induction(block.panels, () => word.mul(block.panelStep, tile.columns / lanes)),
    induction(out, bytes * tile.columns),
  ];
  const rest = pointerLoop(k, value("columnTiles"), tiles, (cursors) => multiply(cursors, tile.columns));
  if (tails.columns > 0) multiply(rest, tails.columns);
}
