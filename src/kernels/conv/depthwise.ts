// Depthwise convolution on small feature maps, and its input gradient. It takes the table of products of small-maps.ts,
// but the lanes run along the groups, so each product is elementwise.
//
// Loop order: a task takes blocks of channels and batch items. It transposes a block's weights and maps into scratch,
// loops over the items and the result's positions, and transposes the sums back.
import { roundUp } from "../../base/math.js";
import { at, CACHE_LINE, type Target } from "../language/emitter.js";
import { induction, nestCall, pointerLoop, times } from "../loops.js";
import { type Call, offsetBy, type Pointer, type Range, splitRange, taskCount, type Work } from "../task.js";
import {
  type ConvGeometry,
  type ConvProblem,
  combinations,
  FMA_COST,
  positionCount,
  rangesUpTo,
  tapCount,
} from "./problem.js";
import {
  asGemm,
  type BatchReduceGemm,
  isSmallMap,
  type MatrixStack,
  spatialSize,
  TRANSPOSE_COST,
  tableCall,
} from "./small-maps.js";
import { clear } from "./staging.js";
import { transposeCalls } from "./transpose.js";

/** Enough independent sums to hide the latency of a multiply-add. */
const TILE_VECTORS = 4;
/** A block's maps and sums stay in L1, unless one item's are larger. */
const BLOCK_BYTES = 24 * 1024;

/** Fewer, in all items, do not repay packing the weights. */
const MIN_POSITIONS = 16;

/** The direct kernel is faster where its lanes fill up along rows: unless they are short, or a stride breaks them up. */
export function suitsDepthwise({ lanes }: Target, geometry: ConvGeometry, result: "x" | "y"): boolean {
  const { axes, groups, inChannels, outChannels } = geometry;
  if (inChannels > 1 || outChannels > 1 || groups < 2 * lanes || !isSmallMap(geometry)) return false;
  if (positionCount(geometry) < MIN_POSITIONS) return false;
  const { stride, outputSize } = axes[axes.length - 1];
  return (stride > 1 && (result === "x" || outputSize < 2 * lanes)) || outputSize < lanes;
}

/** The spatial axes of `x` and `y` must be dense. */
export function depthwiseConvolution(target: Target, problem: ConvProblem, result: "x" | "y", threads: number): Work {
  const gemm = asGemm(problem, result);
  const { groups, rows: batch, a, b, c } = gemm;
  const width = TILE_VECTORS * target.lanes;
  const arithmetic = (spatialSize(problem, "outputSize") * tapCount(problem) * FMA_COST) / target.lanes;
  const mapCost =
    arithmetic + (a.matrices + c.matrices) * TRANSPOSE_COST + c.matrices * (problem.epilogue?.elementCost ?? 0);
  const itemRanges = rangesUpTo(batch, BLOCK_BYTES / (4 * width * (a.matrices + c.matrices)));
  const blocks = combinations([splitRange(groups, Math.ceil(groups / width), width), itemRanges]);
  const spatial = problem.axes
    .slice(1)
    .map((axis) => ({ start: 0, length: result === "y" ? axis.outputSize : axis.inputSize }));

  const table = tableCall(gemm);
  const first = roundUp(4 * table.args.length, CACHE_LINE);
  const planned = new Map<string, Call[]>();
  const tasks = splitRange(blocks.length, taskCount(groups * batch * mapCost, threads)).map(({ start, length }) => {
    const calls = [table];
    let cost = 0;
    for (const [index, [channels, items]] of blocks.slice(start, start + length).entries()) {
      const packsWeights = index === 0 || items.start === 0;
      const key = `${channels.length} ${items.length} ${packsWeights}`;
      const template = planned.get(key) ?? blockCalls(target, gemm, { channels, items, first, packsWeights });
      planned.set(key, template);
      const corner = ({ pointer, groupStride, strides }: MatrixStack, item: number): Pointer =>
        offsetBy(pointer, 4 * (channels.start * groupStride + item * strides[0]));
      const bases = [corner(a, items.start), corner(b, 0), corner(c, items.start)];
      if (gemm.bias) bases.push(offsetBy(gemm.bias, 4 * channels.start));
      for (const { kernel, args } of template) calls.push({ kernel, args, bases });
      if (problem.epilogue) calls.push(problem.epilogue.callFor([items, channels, ...spatial]));
      cost += channels.length * items.length * mapCost;
    }
    return { calls, cost };
  });
  const mostItems = itemRanges.reduce((most, { length }) => Math.max(most, length), 0);
  return { tasks, scratchBytes: first + 4 * width * (b.matrices + mostItems * (a.matrices + c.matrices)) };
}

interface DepthwiseBlock {
  readonly channels: Range;
  readonly items: Range;
  /** Where the weights start in scratch. The maps follow, and then the sums, each as `[items, positions, channels]`. */
  readonly first: number;
  readonly packsWeights: boolean;
}

/** The regions are the block's maps, weights, results and biases. */
function blockCalls(
  { lanes }: Target,
  gemm: BatchReduceGemm,
  { channels, items, first, packsWeights }: DepthwiseBlock,
): Call[] {
  const { a, b, c, reversesB, bias } = gemm;
  const [maps, weights, results, biases] = times(4, (region): Pointer => ({ region, offset: 0 }));
  const [vectors, line] = [Math.ceil(channels.length / lanes), 4 * TILE_VECTORS * lanes];
  const packed = first + b.matrices * line;
  const sums = packed + items.length * a.matrices * line;
  const overChannels = ({ groupStride }: MatrixStack) => ({ count: channels.length, step: 4 * groupStride });
  const packWeights = transposeCalls(lanes, {
    from: weights,
    to: reversesB ? packed - line : first,
    loops: [],
    sources: overChannels(b),
    destinations: { count: b.matrices, step: reversesB ? -line : line },
  });
  const multiply = nestCall({
    key: `conv depthwise ${vectors}${bias ? ` onto bias ${channels.length}` : ""}`,
    pointers: [packed, first, sums, bias ? biases : 0],
    loops: [{ count: items.length, steps: [a.matrices * line, 0, c.matrices * line, 0] }],
    values: { positions: c.matrices },
    body(k, [map, taps, firstSums, firstBias], value) {
      const { f32, word } = k;
      const entry = word.of(k.scratch);
      const initial = times(vectors, (i) =>
        bias
          ? f32.load("f32", at(firstBias, 4 * i * lanes), { lanes: Math.min(lanes, channels.length - i * lanes) })
          : 0,
      );
      pointerLoop(k, value("positions"), [[firstSums, line]], ([result]) => {
        const totals = initial.map((each) => f32.of(each));
        k.repeat(word.load(at(entry)), () => {
          const starts = [map, taps].map((base, i) =>
            induction(word.add(word.mul(word.load(at(entry, 4 + 4 * i)), line), base), line),
          );
          pointerLoop(k, word.load(at(entry, 12)), starts, (factors) => {
            for (const [i, total] of totals.entries()) {
              const [input, weight] = factors.map((factor) => f32.load("f32", at(factor, 4 * i * lanes)));
              k.set(total, f32.mulAdd(input, weight, total));
            }
          });
          word.advance(entry, 12);
        });
        word.advance(entry, 4);
        for (const [i, total] of totals.entries()) f32.store("f32", at(result, 4 * i * lanes), total);
      });
    },
  });
  return [
    // Stale scratch in the spare lanes might hold subnormals, which are very slow to multiply.
    ...(packsWeights && channels.length % lanes !== 0 ? [clear(first, sums - first)] : []),
    ...(packsWeights ? packWeights : []),
    ...transposeCalls(lanes, {
      from: maps,
      to: packed,
      loops: [{ count: items.length, steps: [4 * a.strides[0], a.matrices * line] }],
      sources: overChannels(a),
      destinations: { count: a.matrices, step: line },
    }),
    multiply,
    ...transposeCalls(lanes, {
      from: sums,
      to: results,
      loops: [{ count: items.length, steps: [c.matrices * line, 4 * c.strides[0]] }],
      sources: { count: c.matrices, step: line },
      destinations: overChannels(c),
    }),
  ];
}
