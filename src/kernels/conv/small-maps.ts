// Convolution on small feature maps, and both of its gradients, as a batch-reduce GEMM. There the direct kernels' lanes
// would run over few positions and many gaps, and a large part of the taps would multiply padding.
//
// Each of the three tensors is a stack of matrices: one for each input position, output position or tap. Each matrix of
// the result is a sum of products of the other two's matrices, over just the taps that meet the input. The lanes run along
// channels, so strides, dilation and padding only change a table of which matrices to multiply.
//
// Loop order: a task takes a block of the result's rows and columns. For each block of K it packs its rows of A, and then
// for each panel of columns packs B and loops over register tiles and the result's matrices, which accumulate in scratch.
import { roundUp } from "../../base/math.js";
import { elementCount } from "../../dtypes/layout.js";
import { at, CACHE_LINE, type Emitter, type Target } from "../language/emitter.js";
import { nestCall, pointerLoop, type TileRun, times } from "../loops.js";
import type { Epilogue } from "../map/plan.js";
import { gemmTile, outerProducts, panelStream, scalarStream, zeroTile } from "../outer-products.js";
import { type Call, offsetBy, type Pointer, type Range, splitRange, taskCount, type Work } from "../task.js";
import {
  type ConvAxis,
  type ConvGeometry,
  type ConvProblem,
  combinations,
  FMA_COST,
  type ImageTensor,
  oddCacheLines,
  rangesUpTo,
  tapCount,
} from "./problem.js";
import { clear } from "./staging.js";
import { transposeCalls } from "./transpose.js";

/** Which tensor is the result: the convolution's output, its input's gradient, or its weights' gradient. */
export type ConvResult = "y" | "x" | "weights";

/** `matrices` matrices whose elements at one index are adjacent. Strides count elements. */
export interface MatrixStack {
  readonly pointer: Pointer;
  readonly matrices: number;
  readonly groupStride: number;
  readonly strides: readonly [number, number];
}

/** Products of `count` consecutive matrices of A and of B, which are one longer product once packed. */
interface ProductRun {
  readonly a: number;
  readonly b: number;
  count: number;
}

/** For each group, C [rows, columns] is a sum of products of A [rows, depth] with the transpose of B [columns, depth]. */
export interface BatchReduceGemm {
  readonly groups: number;
  readonly rows: number;
  readonly columns: number;
  readonly depth: number;
  readonly a: MatrixStack;
  readonly b: MatrixStack;
  readonly c: MatrixStack;
  /** Whether B's matrices are packed, and numbered, in reverse. */
  readonly reversesB: boolean;
  /** For each of C's matrices. */
  readonly runs: readonly (readonly ProductRun[])[];
  /** One for each column of each group. */
  readonly bias: Pointer | undefined;
}

/** Terms accumulated in registers. Blocks of K never depend on the thread count, so neither does the rounding. */
const BLOCK_K = 1152;
/** A block of A and a panel of B share L2. The sums are read only once for each block of K. */
const A_BYTES = 192 * 1024;
const PANEL_BYTES = 128 * 1024;
const SUM_BYTES = 1024 * 1024;
/** Beyond these, the direct kernels waste little, and the table of products grows long. */
const MAX_POSITIONS = 1024;
const MAX_PRODUCTS = 12 * MAX_POSITIONS;
/** Fewer rows leave too few accumulators, and do not repay packing B. */
const MIN_ROWS = 4;
/** K is never split among tasks, so a smaller weight gradient would leave threads idle. */
const MIN_WEIGHT_PAIRS = 1024;
/** Nanoseconds to pack or unpack one element, and to flip one weight for the direct kernel's input gradient. */
export const TRANSPOSE_COST = 0.4;
const FLIP_COST = 2;
/** The direct kernel's time for a multiply-add, over this one's. */
const DIRECT_SLOWDOWN = 1.05;

export const spatialSize = ({ axes }: ConvGeometry, size: "inputSize" | "outputSize"): number =>
  elementCount(axes.slice(1).map((axis) => axis[size]));

export function isSmallMap(geometry: ConvGeometry): boolean {
  const [inputs, outputs] = [spatialSize(geometry, "inputSize"), spatialSize(geometry, "outputSize")];
  return Math.max(inputs, outputs) <= MAX_POSITIONS && outputs * tapCount(geometry) <= MAX_PRODUCTS;
}

/** Whether this method beats the direct kernels. It depends on the shapes alone. */
export function suitsSmallMaps({ lanes }: Target, geometry: ConvGeometry, result: ConvResult): boolean {
  const { groups, inChannels, outChannels } = geometry;
  const [{ outputSize: batch }, ...axes] = geometry.axes;
  const [inputs, outputs] = [spatialSize(geometry, "inputSize"), spatialSize(geometry, "outputSize")];
  const [taps, pairs] = [tapCount(geometry), inChannels * outChannels];
  if (!isSmallMap(geometry)) return false;
  if ((result === "y" ? outChannels : inChannels) < 2 * lanes) return false;
  // The direct kernel's horizontal sums always cost more than packing.
  if (result === "weights") return outChannels >= MIN_ROWS && groups * pairs >= MIN_WEIGHT_PAIRS;
  if (result === "y" && batch < MIN_ROWS) return false;

  const products = elementCount(axes.map((axis) => productsAlong(axis).length));
  // The direct kernel's rows are apart by about half of what the filter overhangs.
  const gapOf = ({ taps, dilation, stride }: ConvAxis): number => Math.ceil(((taps - 1) * dilation) / (2 * stride));
  const span = elementCount(axes.map((axis, i) => axis.outputSize + (i === 0 ? 0 : gapOf(axis))));
  const productCost = (pairs * FMA_COST) / lanes;
  const flipping = result === "x" ? pairs * taps * FLIP_COST : 0;
  const direct = batch * roundUp(span, lanes) * taps * productCost * DIRECT_SLOWDOWN + flipping;
  const packing = batch * (inputs * inChannels + outputs * outChannels) * TRANSPOSE_COST;
  return Math.max(batch, MIN_ROWS) * products * productCost + packing < direct;
}

type Product = Record<ConvResult, number>;

function productsAlong({ inputSize, outputSize, taps, stride, dilation, padding }: ConvAxis): Product[] {
  return times(outputSize * taps, (index) => {
    const [y, weights] = [Math.floor(index / taps), index % taps];
    return { y, weights, x: y * stride + weights * dilation - padding };
  }).filter(({ x }) => x >= 0 && x < inputSize);
}

/** For each tap that meets the input at each output position, their row-major indices and the input position's. */
function productsOf({ axes }: ConvGeometry): Product[] {
  return axes.slice(1).reduce(
    (outer, axis) => {
      const [inner, { inputSize, outputSize, taps }] = [productsAlong(axis), axis];
      return outer.flatMap(({ y, weights, x }) =>
        inner.map((own) => ({
          y: y * outputSize + own.y,
          weights: weights * taps + own.weights,
          x: x * inputSize + own.x,
        })),
      );
    },
    [{ y: 0, weights: 0, x: 0 }],
  );
}

export function asGemm(problem: ConvProblem, result: ConvResult): BatchReduceGemm {
  const { groups, inChannels, outChannels, bias } = problem;
  const [batch, taps] = [problem.axes[0].outputSize, tapCount(problem)];
  const images = (
    { pointer, strides, channelStride }: ImageTensor,
    matrices: number,
    channels: number,
  ): MatrixStack => {
    return { pointer, matrices, groupStride: channels * channelStride, strides: [strides[0], channelStride] };
  };
  const transposed = (stack: MatrixStack): MatrixStack => ({ ...stack, strides: [stack.strides[1], stack.strides[0]] });
  const x = images(problem.x, spatialSize(problem, "inputSize"), inChannels);
  const y = images(problem.y, spatialSize(problem, "outputSize"), outChannels);
  const weights: MatrixStack = {
    pointer: problem.weights,
    matrices: taps,
    groupStride: outChannels * inChannels * taps,
    strides: [inChannels * taps, taps],
  };
  const operands = {
    y: { rows: batch, columns: outChannels, depth: inChannels, a: x, b: weights, c: y },
    x: { rows: batch, columns: inChannels, depth: outChannels, a: y, b: transposed(weights), c: x },
    weights: { rows: outChannels, columns: inChannels, depth: batch, a: transposed(y), b: transposed(x), c: weights },
  }[result];

  // For one input position, later output positions have earlier taps.
  const reversesB = result === "x";
  const runs = times(operands.c.matrices, (): ProductRun[] => []);
  for (const product of productsOf(problem)) {
    const a = result === "y" ? product.x : product.y;
    const b = result === "weights" ? product.x : reversesB ? taps - 1 - product.weights : product.weights;
    const last = runs[product[result]].at(-1);
    if (last && last.a + last.count === a && last.b + last.count === b) last.count++;
    else runs[product[result]].push({ a, b, count: 1 });
  }
  return { ...operands, groups, reversesB, runs, bias };
}

/** The spatial axes of `x` and `y` must be dense. Only `y` as the result may have a bias, and the weights no epilogue. */
export function smallMapConvolution(target: Target, problem: ConvProblem, result: ConvResult, threads: number): Work {
  const gemm = asGemm(problem, result);
  const { groups, rows, columns, depth, a, b, c } = gemm;
  const counts = gemm.runs.map((runs) => runs.reduce((total, { count }) => total + count, 0));
  const products = counts.reduce((total, count) => total + count);
  const elementCost = c.matrices * (TRANSPOSE_COST + (problem.epilogue?.elementCost ?? 0));
  const cellCost = (products * depth * FMA_COST) / target.lanes + elementCost;
  const parts = taskCount(groups * rows * columns * cellCost, threads);

  const tile = gemmTile(target);
  const panel = tile.vectors * target.lanes;
  const fitting = Math.min(PANEL_BYTES / (4 * panel * b.matrices), A_BYTES / (4 * Math.min(rows, panel) * a.matrices));
  const depths = rangesUpTo(depth, Math.min(fitting, BLOCK_K / Math.max(1, ...counts)));
  const blockDepth = Math.max(...depths.map(({ length }) => length));
  let rowParts = Math.ceil(rows / Math.max(tile.rows, A_BYTES / (4 * a.matrices * blockDepth)));
  let columnParts = depths.length > 1 ? Math.ceil((4 * c.matrices * rows * columns) / rowParts / SUM_BYTES) : 1;
  // Each part of the columns packs A again, and each part of the rows B.
  while (groups * rowParts * columnParts < parts) {
    const [hasRows, hasColumns] = [rows >= 2 * rowParts * MIN_ROWS, columns > columnParts * panel];
    if (!hasRows && !hasColumns) break;
    const isACheaper = columnParts * rows * a.matrices <= rowParts * columns * b.matrices;
    if (hasColumns && (isACheaper || !hasRows)) columnParts *= 2;
    else rowParts *= 2;
  }
  const blocks = combinations([
    splitRange(groups, groups),
    splitRange(rows, rowParts),
    splitRange(columns, columnParts, panel),
  ]);

  const table = tableCall(gemm);
  const tableBytes = roundUp(4 * table.args.length, CACHE_LINE);
  const planned = new Map<string, { calls: Call[]; scratchBytes: number }>();
  const tasks = splitRange(blocks.length, blocks.length < 2 * parts ? blocks.length : parts).map(
    ({ start, length }) => {
      const calls = [table];
      let cost = 0;
      for (const block of blocks.slice(start, start + length)) {
        // Most blocks differ only in their base addresses.
        const size = { rows: block[1].length, columns: block[2].length };
        const key = `${size.rows} ${size.columns}`;
        const template = planned.get(key) ?? blockCalls(target, { ...gemm, ...size }, depths, tableBytes);
        planned.set(key, template);
        const bases = originsOf(gemm, block);
        for (const { kernel, args } of template.calls) calls.push({ kernel, args, bases });
        if (problem.epilogue) calls.push(epilogueCall(problem.epilogue, problem, result, block));
        cost += size.rows * size.columns * cellCost;
      }
      return { calls, cost };
    },
  );
  return { tasks, scratchBytes: Math.max(...[...planned.values()].map(({ scratchBytes }) => scratchBytes)) };
}

/** The regions of a block's calls, each of which starts at the block's corner of an operand. */
const [A, B, C, BIAS] = times(4, (region): Pointer => ({ region, offset: 0 }));

function originsOf(
  { a, b, c, bias, columns: perGroup }: BatchReduceGemm,
  [group, rows, columns]: readonly Range[],
): Pointer[] {
  const corner = ({ pointer, groupStride, strides }: MatrixStack, first: number, second = 0): Pointer =>
    offsetBy(pointer, 4 * (group.start * groupStride + first * strides[0] + second * strides[1]));
  const origins = [corner(a, rows.start), corner(b, columns.start), corner(c, rows.start, columns.start)];
  return bias ? [...origins, offsetBy(bias, 4 * (group.start * perGroup + columns.start))] : origins;
}

function epilogueCall(
  epilogue: Epilogue,
  problem: ConvProblem,
  result: ConvResult,
  [group, rows, columns]: readonly Range[],
): Call {
  const [channels, size] =
    result === "y" ? [problem.outChannels, "outputSize" as const] : [problem.inChannels, "inputSize" as const];
  const spatial = problem.axes.slice(1).map((axis) => ({ start: 0, length: axis[size] }));
  return epilogue.callFor([rows, { ...columns, start: group.start * channels + columns.start }, ...spatial]);
}

/** Writes to the start of scratch memory, for each of C's matrices, its number of runs and then their fields. */
export function tableCall(gemm: BatchReduceGemm): Call {
  const words = gemm.runs.flatMap((runs) => [runs.length, ...runs.flatMap(({ a, b, count }) => [a, b, count])]);
  const emit = (k: Emitter): void => {
    const [first, second] = [k.argumentAddress(1), k.argumentAddress(2)];
    const from = [k.word.add(first.base, first.offset), second.offset - first.offset] as const;
    pointerLoop(k, k.argument(0), [from, [k.scratch, 4]], ([word, entry]) =>
      k.word.store(at(entry), k.word.load(at(word))),
    );
  };
  return { kernel: { key: "conv table", emit }, args: [words.length, ...words] };
}

/** Covers the rows with as few tiles as `size` allows, of near-equal heights. */
function nearEqualTiles(rows: number, size: number): TileRun[] {
  const count = Math.ceil(rows / size);
  const [short, taller] = [Math.floor(rows / count), rows % count];
  const runs = [
    { start: 0, count: taller, size: short + 1 },
    { start: taller * (short + 1), count: count - taller, size: short },
  ];
  return runs.filter((run) => run.count > 0);
}

/**
 * The calls for one block, which `gemm` has the size of. Scratch has the table; A as `[tiles, matrices, depth, tile]`; one
 * panel of B as `[matrices, depth, panel]`; and the sums as `[panels, matrices, rows, panel]`.
 */
function blockCalls(
  target: Target,
  gemm: BatchReduceGemm,
  depths: readonly Range[],
  packedA: number,
): { calls: Call[]; scratchBytes: number } {
  const { rows, a, b, c } = gemm;
  const { lanes } = target;
  const tile = gemmTile(target);
  const [panel, tiles] = [tile.vectors * lanes, nearEqualTiles(rows, tile.rows)];
  const blockDepth = Math.max(...depths.map(({ length }) => length));
  const packedB = packedA + roundUp(4 * rows * a.matrices * blockDepth, CACHE_LINE);
  const firstSums = packedB + roundUp(4 * panel * b.matrices * blockDepth, CACHE_LINE);
  const sumStep = oddCacheLines(4 * rows * panel);
  const panels = times(Math.ceil(gemm.columns / panel), (index) => ({
    start: index * panel,
    length: Math.min(panel, gemm.columns - index * panel),
    sums: firstSums + (depths.length > 1 ? index : 0) * c.matrices * sumStep,
  }));

  const calls = depths.flatMap(({ start: first, length: depth }) => {
    const packA = tiles.flatMap(({ start, count, size }) =>
      transposeCalls(lanes, {
        from: offsetBy(A, 4 * (start * a.strides[0] + first * a.strides[1])),
        to: packedA + 4 * start * a.matrices * depth,
        loops: [
          { count, steps: [4 * size * a.strides[0], 4 * size * a.matrices * depth] },
          { count: depth, steps: [4 * a.strides[1], 4 * size] },
        ],
        sources: { count: size, step: 4 * a.strides[0] },
        destinations: { count: a.matrices, step: 4 * size * depth },
      }),
    );
    const matrixBytes = 4 * panel * depth;
    const eachPanel = panels.flatMap(({ start, length, sums }) => [
      // Stale scratch in the spare lanes might hold subnormals, which are very slow to multiply.
      ...(length % lanes === 0 ? [] : [clear(packedB, firstSums - packedB)]),
      ...transposeCalls(lanes, {
        from: offsetBy(B, 4 * (start * b.strides[0] + first * b.strides[1])),
        to: packedB + (gemm.reversesB ? (b.matrices - 1) * matrixBytes : 0),
        loops: [{ count: depth, steps: [4 * b.strides[1], 4 * panel] }],
        sources: { count: length, step: 4 * b.strides[0] },
        destinations: { count: b.matrices, step: gemm.reversesB ? -matrixBytes : matrixBytes },
      }),
      ...tiles.map((run) =>
        multiplyCall(target, run, length, {
          a: packedA + 4 * run.start * a.matrices * depth,
          tileStep: 4 * run.size * a.matrices * depth,
          b: packedB,
          sums: sums + 4 * run.start * panel,
          addend: first > 0 ? "sums" : gemm.bias && offsetBy(BIAS, 4 * start),
          values: { depth, matrices: c.matrices, sumStep },
        }),
      ),
      ...(first + depth < gemm.depth
        ? []
        : transposeCalls(lanes, {
            from: sums,
            to: offsetBy(C, 4 * start * c.strides[1]),
            loops: [{ count: rows, steps: [4 * panel, 4 * c.strides[0]] }],
            sources: { count: c.matrices, step: sumStep },
            destinations: { count: length, step: 4 * c.strides[1] },
          })),
    ]);
    return [...packA, ...eachPanel];
  });
  return { calls, scratchBytes: panels[panels.length - 1].sums + c.matrices * sumStep };
}

/** Byte offsets in scratch. */
interface PackedOperands {
  readonly a: number;
  readonly tileStep: number;
  readonly b: number;
  readonly sums: number;
  /** What is added to the products: the sums so far, or a bias for each column. */
  readonly addend: "sums" | Pointer | undefined;
  readonly values: Readonly<Record<"depth" | "matrices" | "sumStep", number>>;
}

/** Multiplies equal tiles of A by one panel of B, for each of the result's matrices. */
function multiplyCall(target: Target, { count, size }: TileRun, columns: number, operands: PackedOperands): Call {
  const { lanes } = target;
  const { addend, values } = operands;
  const bias = typeof addend === "object" ? addend : undefined;
  const [vectors, panelBytes] = [Math.ceil(columns / lanes), 4 * gemmTile(target).vectors * lanes];
  return nestCall({
    key: `conv small ${size}x${vectors} onto ${bias ? `bias ${columns}` : addend}`,
    pointers: [operands.a, operands.b, operands.sums, bias ?? 0],
    loops: [{ count, steps: [operands.tileStep, 0, size * panelBytes, 0] }],
    values,
    body(k, [tile, panel, firstSums, biases], value) {
      const entry = k.word.of(k.scratch);
      pointerLoop(k, value("matrices"), [[firstSums, () => value("sumStep")]], ([result]) => {
        const sums = zeroTile(k, size, vectors);
        k.repeat(k.word.load(at(entry)), () => {
          const [a, b, depth] = [4, 8, 12].map((field) => k.word.mul(k.word.load(at(entry, field)), value("depth")));
          const left = scalarStream(k, k.word.add(k.word.mul(a, 4 * size), tile), size, 4, 4 * size);
          const right = panelStream(k, k.word.add(k.word.mul(b, panelBytes), panel), vectors, panelBytes);
          outerProducts(k, depth, left, right, sums);
          k.word.advance(entry, 12);
        });
        k.word.advance(entry, 4);
        for (let i = 0; i < vectors; i++) {
          const columnBias =
            bias && k.f32.load("f32", at(biases, 4 * i * lanes), { lanes: Math.min(lanes, columns - i * lanes) });
          for (const [row, rowSums] of sums.entries()) {
            const address = at(result, row * panelBytes + 4 * i * lanes);
            const other = addend === "sums" ? k.f32.load("f32", address) : columnBias;
            k.f32.store("f32", address, other ? k.f32.add(rowSums[i], other) : rowSums[i]);
          }
        }
      });
    },
  });
}
