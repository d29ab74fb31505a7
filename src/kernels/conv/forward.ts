import { roundUp } from "../../base/math.js";
import { elementCount } from "../../dtypes/layout.js";
import type { Target } from "../language/emitter.js";
import { at, CACHE_LINE, type Emitter, type Floats, type Word } from "../language/emitter.js";
import { nestCall, offsetRef, stridedPointers, type TileRun, tilesAndTail, times } from "../loops.js";
import {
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
  type Convolution,
  elementAt,
  type Geometry,
  lengthsOf,
  PRODUCT_COST,
  placeCount,
  rangesUpTo,
  type Share,
  SLACK,
  tapCount,
} from "./problem.js";
import {
  cutPlaces,
  inImages,
  inRows,
  type Layout,
  planesPerChannel,
  type Rows,
  Stage,
  startsOf,
  type Tile,
} from "./staging.js";

/** A box of the result, which takes all of its groups' input channels. */
interface Part extends Omit<Share, "channels"> {
  readonly box: Box;
}

/** How many taps are summed in registers. It depends on nothing, so that the thread count never changes the result. */
const BLOCK_DEPTH = 288;
/** The planes are read once for each few outputs, and the sums once for each block: both stay in the second cache. */
const PLANE_BYTES = 128 * 1024;
const SUM_BYTES = 192 * 1024;
/** Each part reads its weights and its input anew, which pays only if it is about this large. */
const WORTHWHILE = { places: 224, outputs: 16 };
const MOST_OUTPUTS = 512;
/** A column of a block's planes stays in the first cache. */
const BLOCK_CHANNELS = 128;
const FEW_PLACES = 256;

function channelBlocks(problem: Geometry): Range[] {
  return rangesUpTo(problem.channels, Math.min(BLOCK_CHANNELS, BLOCK_DEPTH / tapCount(problem)));
}

export function convolution(target: Target, problem: Convolution, threads: number): Work {
  const tile = forwardTile(target, problem.outputs);
  const arithmetic = (problem.channels * tapCount(problem) * PRODUCT_COST) / target.lanes;
  const elementCost = arithmetic + 4 * MEMORY_COST;
  const pieces = taskCount(placeCount(problem) * problem.groups * problem.outputs * elementCost, threads);
  const parts = splitResult(target, problem, tile, pieces, threads);

  const addPart = partAdder(target, problem, tile);
  let scratchBytes = 0;
  const tasks = splitRange(parts.length, parts.length < 2 * pieces ? parts.length : pieces).map((run) => {
    const stage = new Stage(target.lanes, problem);
    let cost = 0;
    for (const part of parts.slice(run.start, run.start + run.length)) {
      addPart(part, stage);
      cost += elementCount(lengthsOf([...part.box, part.groups, part.outputs])) * elementCost;
    }
    scratchBytes = Math.max(scratchBytes, stage.scratchBytes);
    return { calls: stage.calls, cost };
  });
  return { tasks, scratchBytes };
}

/** Groups and places first, so that no input is staged twice; then outputs. */
function splitResult(target: Target, problem: Convolution, tile: Tile, pieces: number, threads: number): Part[] {
  const { axes, outputs } = problem;
  const blocks = channelBlocks(problem);
  const revisitsSums = blocks.length > 1 || axes.length > 2;
  const cached = Math.min(
    PLANE_BYTES / (4 * blocks[0].length * planesPerChannel(axes)),
    revisitsSums ? SUM_BYTES / (4 * outputs) : Infinity,
  );
  const most = Math.min(cached, Math.ceil((placeCount(problem) * problem.groups) / pieces));
  const boxes = cutPlaces(axes, Math.max(WORTHWHILE.places, most), tile.width * target.lanes, target.lanes);
  const together = Math.min(
    cached / (placeCount(problem) / boxes.length + SLACK),
    Math.ceil((problem.groups * boxes.length) / pieces),
    MOST_OUTPUTS / outputs,
  );
  const groupRanges = rangesUpTo(problem.groups, blocks.length === 1 ? together : 1);

  const count = boxes.length * groupRanges.length;
  let cuts = Math.ceil(pieces / count);
  while (count < 2 * pieces && pieces >= threads && (count * cuts) % threads !== 0) cuts++;
  cuts = Math.max(Math.min(cuts, Math.floor(outputs / WORTHWHILE.outputs)), Math.ceil(outputs / MOST_OUTPUTS));
  const ranges = splitRange(outputs, groupRanges.length < problem.groups ? 1 : cuts, tile.rows);
  return boxes.flatMap((box) =>
    groupRanges.flatMap((groups) => ranges.map((each) => ({ box, groups, outputs: each }))),
  );
}

/** Most parts differ only in where their operands start, so the calls of each kind are made once. */
function partAdder(target: Target, problem: Convolution, tile: Tile): (part: Part, stage: Stage) => void {
  const { x, y, weights, bias, axes } = problem;
  const blocks = channelBlocks(problem);
  const longest = blocks.reduce((a, b) => (b.length > a.length ? b : a));
  const originsOf = ({ box, groups, outputs }: Part): Pointer[] => {
    const first = acrossGroups(groups, outputs, problem.outputs).start;
    const corner = box.map(({ start }, axis) => start * axes[axis].stride);
    return [
      elementAt(x, groups.start * problem.channels, corner),
      elementAt(y, first, startsOf(box)),
      offsetBy(weights, 4 * first * problem.channels * tapCount(problem)),
      offsetBy(bias ?? weights, 4 * first),
    ];
  };
  /** The problem with a region for each operand, which starts at this part's origin. */
  const seenFrom = (origins: readonly Pointer[]): Convolution => {
    const from = ({ offset }: Pointer, region: number): Pointer => ({
      region,
      offset: offset - origins[region].offset,
    });
    const images = { x: { ...x, pointer: from(x.pointer, 0) }, y: { ...y, pointer: from(y.pointer, 1) } };
    return { ...problem, ...images, weights: from(weights, 2), bias: bias && from(bias, 3) };
  };

  const kinds = new Map<string, readonly Call[]>();
  return (part, stage) => {
    const layout = stage.begin(part.box, { groups: part.groups, channels: longest, outputs: part.outputs }, false);
    const places = originsOf(part);
    const kind = `${part.groups.length} ${part.outputs.length} ${layout.pattern}`;
    const calls = kinds.get(kind) ?? partCalls(target, seenFrom(places), tile, part, layout);
    kinds.set(kind, calls);
    for (const { kernel, args } of calls) stage.calls.push({ kernel, args, bases: places });
  };
}

function partCalls(target: Target, problem: Convolution, tile: Tile, part: Part, layout: Layout): Call[] {
  const { x, y, weights, bias } = problem;
  const taps = tapCount(problem);
  const outputs = acrossGroups(part.groups, part.outputs, problem.outputs);
  const stage = new Stage(target.lanes, problem);
  const { strides, span } = layout.planes;
  // Without gaps between the places, the sums can go straight to the result.
  const isDirect =
    span === elementCount(lengthsOf(part.box)) &&
    part.box.every(({ length }, axis) => length === 1 || strides[axis] === y.strides[axis]);
  const sums = isDirect ? inImages(layout, y, outputs) : inRows(layout);
  const rowStep = 4 * problem.channels * taps;

  for (const channels of channelBlocks(problem)) {
    stage.load(layout, x, { ...part, channels });
    for (const entries of rangesUpTo(channels.length * taps, BLOCK_DEPTH)) {
      const done = channels.start * taps + entries.start;
      const calls = forwardCalls(target, tile, layout, {
        groups: part.groups.length,
        outputs: part.outputs.length,
        places: isDirect ? span : roundUp(span, target.lanes),
        taps: entries,
        weights: { place: offsetBy(weights, outputs.start * rowStep + 4 * done), rowStep },
        out: { place: sums.place, rowStep: 4 * sums.strides[0] },
        addend: done > 0 ? "out" : bias && offsetBy(bias, 4 * outputs.start),
        prefetches: placeCount(problem) <= FEW_PLACES,
      });
      stage.calls.push(...calls);
    }
  }
  if (!isDirect) stage.storeRows(layout, y, outputs);
  return stage.calls;
}

// The inner loop of a convolution. Lanes run along the places, and a table says where in the planes each tap starts.

const WIDEST = 6;
const UNROLL = 8;
/** With fewer taps, a product is bound by its stores: it goes along its rows, and asks for them so many bytes ahead. */
const DEEP = 64;
const STORES_AHEAD = 1024;
const CACHED_WEIGHT_BYTES = 160 * 1024;

export function forwardTile({ vectorRegisters, hoistsLoads, tuning }: Target, outputs: number): Tile {
  const rows = Math.min(outputs, tuning.convolutionRows);
  return { rows, width: Math.min(WIDEST, Math.floor((vectorRegisters - (hoistsLoads ? rows : 1)) / (rows + 1))) };
}

export interface ForwardBlock {
  readonly groups: number;
  /** In each group. */
  readonly outputs: number;
  readonly places: number;
  /** Entries of the table. */
  readonly taps: Range;
  readonly weights: Rows;
  readonly out: Rows;
  /** What the sums are added to: the result so far, or a value for each row. */
  readonly addend: "out" | Pointer | undefined;
  /** Whether the weights are used so few times that waiting for them would show. */
  readonly prefetches: boolean;
}

/** A last tile of one vector would have too few sums to hide their latency, so it takes from the one before. */
function columnRuns(places: number, tile: Tile, lanes: number): TileRun[] {
  const [whole, half] = [tile.width * lanes, Math.ceil(tile.width / 2) * lanes];
  const rest = places % whole;
  if (places < whole || rest === 0 || rest > lanes) return tilesAndTail(places, whole);
  const start = places - rest - whole;
  const last = tilesAndTail(places - start, half).map((run) => ({ ...run, start: start + run.start }));
  return [...tilesAndTail(start, whole), ...last];
}

/** Outer products: each weight is broadcast from where it lies, and multiplies vectors of places. */
export function forwardCalls({ lanes, tuning }: Target, tile: Tile, layout: Layout, block: ForwardBlock): Call[] {
  const { weights, out, addend, taps, outputs, prefetches } = block;
  const bias = typeof addend === "object" ? addend : undefined;
  const values = {
    table: 4 * taps.start,
    rounds: Math.floor(taps.length / UNROLL),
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
  const origins = [weights.place, layout.inputs, out.place, ...(bias ? [bias] : [])];
  const isShallow = taps.length < DEEP;
  // A column of the planes then stays in the first cache, while the weights stream past from the second.
  const byColumns = !isShallow && 4 * outputs * taps.length <= CACHED_WEIGHT_BYTES;
  const streams = (isShallow || tuning.aggressivePrefetch) && typeof out.place !== "number";
  const variant = `onto ${bias ? "bias" : addend}${streams ? " streaming" : ""}`;
  return tilesAndTail(outputs, tile.rows).flatMap((rows) =>
    columnRuns(block.places, tile, lanes).map((columns) => {
      const down = { count: rows.count, steps: steps(rows.size, 0) };
      const along = { count: columns.count, steps: steps(0, columns.size) };
      // Each new length brings other partial tiles, and they do little of the work: so their code is kept short.
      const loop = columns.size % lanes !== 0 ? "short" : prefetches ? "prefetching" : "unrolled";
      return nestCall({
        key: `conv ${rows.size}x${columns.size} ${variant} ${loop}`,
        pointers: steps(rows.start, columns.start).map((step, i) => offsetRef(origins[i], step)),
        loops: [{ count: block.groups, steps: steps(outputs, 0, 1) }, ...(byColumns ? [along, down] : [down, along])],
        values,
        body(k, [weight, input, result, biases], value) {
          const part = { rows: rows.size, width: Math.ceil(columns.size / lanes) };
          const sums = sumOverTaps(k, part, [weight, input], value, loop);
          const [cursor, outStep] = [k.word.of(result), value("outStep")];
          for (const [row, vectors] of sums.entries()) {
            for (let line = 0; streams && line < 4 * columns.size; line += CACHE_LINE)
              k.prefetch(at(cursor, STORES_AHEAD + line));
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

function sumOverTaps(
  k: Emitter,
  tile: Tile,
  [weight, input]: readonly Word[],
  value: (name: "table" | "rounds" | "rest" | "taps" | "weightStep") => Word,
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
  const addRound = (): void => {
    if (nextTile) for (const row of rows) k.prefetch(at(k.word.add(row, nextTile)));
    addTaps(UNROLL);
  };
  if (loop !== "short") k.repeat(value("rounds"), addRound, { hot: true });
  k.repeat(value(loop === "short" ? "taps" : "rest"), () => addTaps(1));
  return sums;
}
