// Direct convolution, of any rank, stride, padding, dilation and groups, as an implicit GEMM: M is the output channels,
// N the output positions, and K the input channels times the taps.
//
// Layout: the input is staged in scratch as padded planes (staging.ts), and the lanes run along the positions. The
// weights are not packed: each is broadcast from where it is stored. Outputs accumulate in scratch rows, or in the
// output itself where runs of positions without gaps are long enough.
//
// Loop order: a task takes blocks of the output. For each block of input channels it stages the planes, then loops over
// blocks of K, groups and register tiles. The microkernel loops over the taps through the tap table.
import { roundUp } from "../../base/math.js";
import { at, type Emitter, type Floats, type Target, type Word } from "../language/emitter.js";
import { evenTiles, nestCall, offsetRef, stridedPointers, tilesAndTail, times } from "../loops.js";
import {
  boxSize,
  type Call,
  MEMORY_COST,
  offsetBy,
  type Pointer,
  type Range,
  splitRange,
  taskCount,
  type Work,
} from "../task.js";
import {
  acrossGroups,
  type Box,
  type ChannelBlock,
  type ConvGeometry,
  type ConvProblem,
  elementAt,
  FMA_COST,
  lengthsOf,
  PLANE_OVERHEAD,
  positionCount,
  rangesUpTo,
  tapCount,
} from "./problem.js";
import {
  imageRef,
  planesPerChannel,
  type RowMatrix,
  rowsRef,
  Stager,
  type StagingLayout,
  splitPositions,
  startsOf,
  type Tile,
} from "./staging.js";

/** Taps accumulated in registers. It is a constant, so that the thread count never changes the rounding. */
const BLOCK_K = 288;
/** The planes are re-read for each tile of output channels, and the sums for each block of K, so both must fit L2. */
const PLANE_BYTES = 128 * 1024;
const SUM_BYTES = 192 * 1024;
/** Each block reads its weights and input again, which pays only if it is at least about this large. */
const MIN_BLOCK = { positions: 224, outChannels: 16 };
const MAX_TASK_OUT_CHANNELS = 512;
/** Keeps one tile's column of the planes in L1. */
const BLOCK_CHANNELS = 128;
const FEW_POSITIONS = 256;
const MAX_TILE_WIDTH = 6;
/** A row that ends in a partial vector must be this many tiles long, to be computed on its own. */
const MIN_TILES_BEFORE_PARTIAL = 3;
const UNROLL = 8;
/** With fewer taps the GEMM is store-bound, so it loops along the output rows and prefetches `STORES_AHEAD` bytes. */
const SHALLOW_K = 64;
const STORES_AHEAD = 1024;
const CACHED_WEIGHT_BYTES = 160 * 1024;

/** A block of the output, which reads all of its groups' input channels. */
interface OutputBlock extends Omit<ChannelBlock, "inChannels"> {
  readonly box: Box;
}

export function convolution(target: Target, problem: ConvProblem, threads: number): Work {
  const { epilogue } = problem;
  const arithmetic = (problem.inChannels * tapCount(problem) * FMA_COST) / target.lanes;
  const elementCost = arithmetic + 4 * MEMORY_COST + (epilogue?.elementCost ?? 0);
  const parts = taskCount(positionCount(problem) * problem.groups * problem.outChannels * elementCost, threads);
  const blocks = splitOutput(target, problem, parts, threads);

  const addBlock = blockPlanner(target, problem);
  let scratchBytes = 0;
  const tasks = splitRange(blocks.length, blocks.length < 2 * parts ? blocks.length : parts).map((run) => {
    const stager = new Stager(target.lanes, problem);
    let cost = 0;
    for (const block of blocks.slice(run.start, run.start + run.length)) {
      addBlock(block, stager);
      const channels = acrossGroups(block.groups, block.outChannels, problem.outChannels);
      if (epilogue) stager.calls.push(epilogue.callFor(block.box.toSpliced(1, 0, channels)));
      cost += boxSize([...block.box, block.groups, block.outChannels]) * elementCost;
    }
    scratchBytes = Math.max(scratchBytes, stager.scratchBytes);
    return { calls: stager.calls, cost };
  });
  return { tasks, scratchBytes };
}

function channelBlocks(problem: ConvGeometry): Range[] {
  return rangesUpTo(problem.inChannels, Math.min(BLOCK_CHANNELS, BLOCK_K / tapCount(problem)));
}

/** Splits groups and positions first, so that no input is staged twice, and then output channels. */
function splitOutput(target: Target, problem: ConvProblem, parts: number, threads: number): OutputBlock[] {
  const { axes, outChannels } = problem;
  const tile = forwardTile(target, outChannels);
  const inBlocks = channelBlocks(problem);
  const revisitsSums = inBlocks.length > 1 || axes.length > 2;
  const cached = Math.min(
    PLANE_BYTES / (4 * inBlocks[0].length * planesPerChannel(axes)),
    revisitsSums ? SUM_BYTES / (4 * outChannels) : Infinity,
  );
  const maxBox = Math.min(cached, Math.ceil((positionCount(problem) * problem.groups) / parts));
  const boxes = splitPositions(axes, Math.max(MIN_BLOCK.positions, maxBox), tile.width * target.lanes, target.lanes);
  const maxGroups = Math.min(
    cached / (positionCount(problem) / boxes.length + PLANE_OVERHEAD),
    Math.ceil((problem.groups * boxes.length) / parts),
    MAX_TASK_OUT_CHANNELS / outChannels,
  );
  const groupRanges = rangesUpTo(problem.groups, inBlocks.length === 1 ? maxGroups : 1);

  const count = boxes.length * groupRanges.length;
  let splits = Math.ceil(parts / count);
  while (count < 2 * parts && parts >= threads && (count * splits) % threads !== 0) splits++;
  splits = Math.min(splits, Math.floor(outChannels / MIN_BLOCK.outChannels));
  splits = Math.max(splits, Math.ceil(outChannels / MAX_TASK_OUT_CHANNELS));
  const ranges = splitRange(outChannels, groupRanges.length < problem.groups ? 1 : splits, tile.rows);
  return boxes.flatMap((box) =>
    groupRanges.flatMap((groups) => ranges.map((each) => ({ box, groups, outChannels: each }))),
  );
}

/** Most blocks differ only in their base addresses, so the calls for each distinct shape are built once. */
function blockPlanner(target: Target, problem: ConvProblem): (block: OutputBlock, stager: Stager) => void {
  const { x, y, weights, bias, axes } = problem;
  const inBlocks = channelBlocks(problem);
  const longest = inBlocks.reduce((a, b) => (b.length > a.length ? b : a));
  const originsOf = ({ box, groups, outChannels }: OutputBlock): Pointer[] => {
    const first = acrossGroups(groups, outChannels, problem.outChannels).start;
    const corner = box.map(({ start }, axis) => start * axes[axis].stride);
    return [
      elementAt(x, groups.start * problem.inChannels, corner),
      elementAt(y, first, startsOf(box)),
      offsetBy(weights, 4 * first * problem.inChannels * tapCount(problem)),
      offsetBy(bias ?? weights, 4 * first),
    ];
  };
  /** The problem with one region for each operand, starting at a block's origin. */
  const relativeTo = (origins: readonly Pointer[]): ConvProblem => {
    const from = (p: Pointer, region: number): Pointer => ({ region, offset: p.offset - origins[region].offset });
    const images = { x: { ...x, pointer: from(x.pointer, 0) }, y: { ...y, pointer: from(y.pointer, 1) } };
    return { ...problem, ...images, weights: from(weights, 2), bias: bias && from(bias, 3) };
  };

  const callsByKey = new Map<string, readonly Call[]>();
  return (block, stager) => {
    const layout = stager.begin(block.box, { ...block, inChannels: longest }, false);
    const bases = originsOf(block);
    const key = `${block.groups.length} ${block.outChannels.length} ${layout.pattern}`;
    const calls = callsByKey.get(key) ?? blockCalls(target, relativeTo(bases), block, layout);
    callsByKey.set(key, calls);
    for (const { kernel, args } of calls) stager.calls.push({ kernel, args, bases });
  };
}

function blockCalls(target: Target, problem: ConvProblem, block: OutputBlock, layout: StagingLayout): Call[] {
  const tile = forwardTile(target, problem.outChannels);
  const { x, y, weights, bias } = problem;
  const taps = tapCount(problem);
  const outChannels = acrossGroups(block.groups, block.outChannels, problem.outChannels);
  const stager = new Stager(target.lanes, problem);
  const direct = directRuns(target, problem, layout);
  const runs = direct ?? { count: 1, length: roundUp(layout.planes.span, target.lanes), inputStep: 0, outStep: 0 };
  const sums = direct ? imageRef(layout, y, outChannels) : rowsRef(layout);
  const rowStep = 4 * problem.inChannels * taps;

  for (const inChannels of channelBlocks(problem)) {
    stager.load(layout, x, { ...block, inChannels });
    for (const entries of rangesUpTo(inChannels.length * taps, BLOCK_K)) {
      const done = inChannels.start * taps + entries.start;
      const calls = gemmCalls(target, tile, layout, {
        groups: block.groups.length,
        outChannels: block.outChannels.length,
        runs,
        taps: entries,
        weights: { pointer: offsetBy(weights, outChannels.start * rowStep + 4 * done), rowStep },
        out: { pointer: sums.pointer, rowStep: 4 * sums.strides[0] },
        addend: done > 0 ? "out" : bias && offsetBy(bias, 4 * outChannels.start),
        prefetches: positionCount(problem) <= FEW_POSITIONS,
      });
      stager.calls.push(...calls);
    }
  }
  if (!direct) stager.storeRows(layout, y, outChannels);
  return stager.calls;
}

/** Equal runs of adjacent positions. Steps are in bytes. */
interface PositionRuns {
  readonly count: number;
  readonly length: number;
  readonly inputStep: number;
  readonly outStep: number;
}

/**
 * The runs in which the sums can go straight to the output: the whole box, if it has no gaps between its positions, or
 * else its rows, if they fill the tiles well and each sum is stored only once.
 */
function directRuns(target: Target, problem: ConvProblem, { box, planes }: StagingLayout): PositionRuns | undefined {
  const { y, inChannels, outChannels } = problem;
  const { strides, span } = planes;
  if (span === boxSize(box) && box.every(({ length }, axis) => length === 1 || strides[axis] === y.strides[axis]))
    return { count: 1, length: span, inputStep: 0, outStep: 0 };
  const axis = box.length - 2;
  const [count, length] = lengthsOf(box).slice(axis);
  const tiles = length / (forwardTile(target, outChannels).width * target.lanes);
  const fillsTiles = tiles >= (length % target.lanes === 0 ? 1 : MIN_TILES_BEFORE_PARTIAL);
  const isStoredOnce = inChannels <= BLOCK_CHANNELS && inChannels * tapCount(problem) <= BLOCK_K;
  if (!fillsTiles || !isStoredOnce || count * length !== boxSize(box)) return undefined;
  return { count, length, inputStep: 4 * strides[axis], outStep: 4 * y.strides[axis] };
}

function forwardTile({ vectorRegisters, hoistsLoads, tuning }: Target, outChannels: number): Tile {
  const rows = Math.min(outChannels, tuning.convolutionRows);
  const fitting = Math.floor((vectorRegisters - (hoistsLoads ? rows : 1)) / (rows + 1));
  return { rows, width: Math.min(MAX_TILE_WIDTH, fitting) };
}

interface GemmBlock {
  readonly groups: number;
  /** Per group. */
  readonly outChannels: number;
  readonly runs: PositionRuns;
  /** A range of the tap table. */
  readonly taps: Range;
  readonly weights: RowMatrix;
  readonly out: RowMatrix;
  /** What is added to the sums: the output so far, or a bias for each row. */
  readonly addend: "out" | Pointer | undefined;
  /** Whether to prefetch the weights, which pays when each is used few times. */
  readonly prefetches: boolean;
}

/** Covers a block with register tiles, with one call for each size of tile. */
function gemmCalls({ lanes, tuning }: Target, tile: Tile, layout: StagingLayout, block: GemmBlock): Call[] {
  const { weights, out, addend, taps, outChannels, runs, prefetches } = block;
  const bias = typeof addend === "object" ? addend : undefined;
  const values = {
    table: 4 * taps.start,
    trips: Math.floor(taps.length / UNROLL),
    rest: taps.length % UNROLL,
    taps: taps.length,
    weightStep: weights.rowStep,
    outStep: out.rowStep,
  };
  const steps = (rows: number, columns: number, groups = 0): number[] => [
    rows * weights.rowStep,
    4 * columns + groups * layout.groupStep,
    rows * out.rowStep + 4 * columns,
    ...(bias ? [4 * rows] : []),
  ];
  const origins = [weights.pointer, layout.inputs, out.pointer, ...(bias ? [bias] : [])];
  const isShallow = taps.length < SHALLOW_K;
  // With columns outermost, a column of the planes stays in L1 while the weights stream from L2.
  const columnsOuter = !isShallow && 4 * outChannels * taps.length <= CACHED_WEIGHT_BYTES;
  const prefetchesStores = (isShallow || tuning.aggressivePrefetch) && typeof out.pointer !== "number";
  const variant = `onto ${bias ? "bias" : addend}${prefetchesStores ? " streaming" : ""}`;
  return tilesAndTail(outChannels, tile.rows).flatMap((rows) =>
    evenTiles(runs.length, tile.width * lanes, lanes).map((columns) => {
      const down = { count: rows.count, steps: steps(rows.size, 0) };
      const along = { count: columns.count, steps: steps(0, columns.size) };
      const overRuns = { count: runs.count, steps: [0, runs.inputStep, runs.outStep, ...(bias ? [0] : [])] };
      const tileLoops = columnsOuter ? [overRuns, along, down] : [down, overRuns, along];
      // Partial tiles vary with every input length and do little of the work, so their code is not unrolled.
      const loop = columns.size % lanes !== 0 ? "short" : prefetches ? "prefetching" : "unrolled";
      return nestCall({
        key: `conv ${rows.size}x${columns.size} ${variant} ${loop}`,
        pointers: steps(rows.start, columns.start).map((step, i) => offsetRef(origins[i], step)),
        loops: [{ count: block.groups, steps: steps(outChannels, 0, 1) }, ...tileLoops],
        values,
        body(k, [weight, input, result, biases], value) {
          const actualTile = { rows: rows.size, width: Math.ceil(columns.size / lanes) };
          const sums = microkernel(k, actualTile, [weight, input], value, loop);
          const [cursor, outStep] = [k.word.of(result), value("outStep")];
          for (const [row, vectors] of sums.entries()) {
            if (prefetchesStores) k.prefetchForWrite(at(cursor, STORES_AHEAD), 4 * columns.size);
            const rowBias = bias && k.f32.broadcast("f32", at(biases, 4 * row));
            for (const [vector, sum] of vectors.entries()) {
              const address = at(cursor, 4 * vector * lanes);
              const access = { lanes: Math.min(lanes, columns.size - vector * lanes) };
              const other = addend === "out" ? k.f32.load("f32", address, access) : rowBias;
              k.f32.store("f32", address, other ? k.f32.add(sum, other) : sum, access);
            }
            k.word.advance(cursor, outStep);
          }
        },
      });
    }),
  );
}

/** A sum of outer products: for each tap, broadcast weights times vectors of positions. */
function microkernel(
  k: Emitter,
  tile: Tile,
  [weight, input]: readonly Word[],
  value: (name: "table" | "trips" | "rest" | "taps" | "weightStep") => Word,
  loop: "short" | "unrolled" | "prefetching",
): Floats[][] {
  const rows = stridedPointers(k, weight, value("weightStep"), tile.rows);
  const nextTile = loop === "prefetching" && k.word.mul(value("weightStep"), tile.rows);
  const entry = k.word.add(k.scratch, value("table"));
  const sums = rows.map(() => times(tile.width, () => k.f32.of(0)));
  const addTaps = (count: number): void => {
    for (let tap = 0; tap < count; tap++) {
      if (tap > 0) k.schedulingBarrier(sums.flat());
      const start = k.word.add(k.word.load(at(entry, 4 * tap)), input);
      const inputs = times(tile.width, (vector) => k.f32.load("f32", at(start, 4 * vector * k.target.lanes)));
      for (const [row, rowSums] of sums.entries()) {
        const factor = k.f32.broadcast("f32", at(rows[row], 4 * tap));
        for (const [vector, sum] of rowSums.entries()) k.set(sum, k.f32.mulAdd(factor, inputs[vector], sum));
      }
    }
    for (const cursor of [entry, ...rows]) k.word.advance(cursor, 4 * count);
  };
  const addUnrolled = (): void => {
    if (nextTile) for (const row of rows) k.prefetch(at(k.word.add(row, nextTile)));
    addTaps(UNROLL);
  };
  if (loop !== "short") k.repeat(value("trips"), addUnrolled, { hot: true });
  k.repeat(value(loop === "short" ? "taps" : "rest"), () => addTaps(1));
  return sums;
}
