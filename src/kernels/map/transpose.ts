// Maps whose operands run along different axes. A transposing copy loops over the batch, then over blocks that it
// transposes in registers, so that loads and stores are both contiguous. Any other such map is cut into tiles, and its
// transposed operands pass through scratch memory by that copy.
import { roundUp } from "../../base/math.js";
import { bytesFor, elementCount } from "../../dtypes/layout.js";
import { at, CACHE_LINE, type Target } from "../language/emitter.js";
import { type MemoryRef, nestCall, offsetRef, stridedPointers, tilesAndTail, times } from "../loops.js";
import { bitMover, precisionOf, realOps } from "../precision.js";
import { boxSize, type Call, type Range, splitBox, splitRange, taskCount, type Work } from "../task.js";
import { accessPattern, pointerAt } from "./cursors.js";
import { MAP_SCRATCH_BYTES, mapCalls } from "./plan.js";
import type { MapOperand, MapProblem } from "./problem.js";

const ELEMENT_COST = 0.5;
/** A partial block this large still beats strided loads. */
const MIN_EXTENT = 8;
/** Below this, a map's operands are in cache, and more kernels would cost more to generate than they save. */
const MIN_STAGED_ELEMENTS = 16_384;
/** Along the lanes, along an axis that a transposed operand runs along, and in all. */
const TILE = { columns: 256, rows: 64, elements: 16_384 };
const MAX_STAGED_BYTES = 1 << 20;

/** The axis along which an operand is contiguous, if it is long enough to transpose; otherwise -1. */
export function contiguousAxis(target: Target, shape: readonly number[], { strides }: MapOperand): number {
  return strides.findLastIndex((stride, axis) => stride === 1 && shape[axis] >= Math.min(target.lanes, MIN_EXTENT));
}

/** One side of a transposing copy: where its box starts, its strides, and the axis along which it is contiguous. */
interface Side {
  readonly start: MemoryRef;
  readonly strides: readonly number[];
  readonly axis: number;
}

function transposeCalls(target: Target, bytes: number, box: readonly Range[], from: Side, to: Side): Call[] {
  const [rowAxis, columnAxis] = [from.axis, to.axis];
  const { dtype, lanes } = precisionOf(target, bytes === 8 ? "f64" : "f32");
  const stepsAlong = (axis: number, count = 1): number[] =>
    [from, to].map(({ strides }) => bytes * count * strides[axis]);
  const batch = [...box.keys()].filter((axis) => axis !== rowAxis && axis !== columnAxis);

  // A block is two vectors tall, so that each cache line of f32 that it reads is used whole.
  return tilesAndTail(box[rowAxis].length, 2 * lanes).flatMap((rows) =>
    tilesAndTail(box[columnAxis].length, lanes).map((columns) => {
      const [down, across] = [stepsAlong(rowAxis, rows.start), stepsAlong(columnAxis, columns.start)];
      return nestCall({
        key: `transpose ${bytes} bytes ${rows.size} x ${columns.size}`,
        pointers: [from, to].map(({ start }, i) => offsetRef(start, down[i] + across[i])),
        loops: [
          ...batch.map((axis) => ({ count: box[axis].length, steps: stepsAlong(axis) })),
          { count: rows.count, steps: stepsAlong(rowAxis, rows.size) },
          { count: columns.count, steps: stepsAlong(columnAxis, columns.size) },
        ],
        values: { fromStep: stepsAlong(columnAxis)[0], toStep: stepsAlong(rowAxis)[1] },
        body(k, [source, destination], value) {
          const [ops, { load, store }] = [realOps(k, dtype), bitMover(k, bytes)];
          const sources = stridedPointers(k, source, value("fromStep"), columns.size);
          const [row, toStep] = [k.word.of(destination), value("toStep")];
          for (let first = 0; first < rows.size; first += lanes) {
            const height = Math.min(lanes, rows.size - first);
            const loaded = sources.map((column) => load(at(column, bytes * first), { lanes: height }));
            for (const vector of ops.transpose(times(lanes, (i) => loaded[i] ?? ops.of(0))).slice(0, height)) {
              store(at(row), vector, { lanes: columns.size });
              k.word.advance(row, toStep);
            }
          }
        },
      });
    }),
  );
}

/** Copies the first operand, which is contiguous along the last axis but one, to the second, which is along the last. */
export function transposeWork(target: Target, { shape, operands }: MapProblem, threads: number): Work {
  const rowAxis = shape.length - 2;
  const grains = shape.map((_, axis) => (axis < rowAxis ? 1 : 2 * target.lanes));
  const tasks = splitBox(shape, taskCount(elementCount(shape) * ELEMENT_COST, threads), grains).map((box) => {
    const [from, to] = operands.map((each, i) => ({ ...each, start: pointerAt(each, box), axis: rowAxis + i }));
    return {
      calls: transposeCalls(target, bytesFor(from.dtype, 1), box, from, to),
      cost: boxSize(box) * ELEMENT_COST,
    };
  });
  return { tasks, scratchBytes: 0 };
}

/** A tile's length on each axis. It holds the reduced axes whole, and then grows from the innermost axis out. */
function tileFor({ lanes }: Target, { shape, reduced }: MapProblem, rowAxes: readonly number[]): number[] {
  const last = shape.length - 1;
  const tile = shape.map((extent, axis) =>
    reduced[axis] ? extent : Math.min(extent, axis === last ? 4 * lanes : rowAxes.includes(axis) ? 2 * lanes : 1),
  );
  const grow = (axis: number, most: number): void => {
    const factor = Math.max(1, Math.floor(Math.min(TILE.elements / elementCount(tile), most / tile[axis])));
    tile[axis] = Math.min(shape[axis], factor * tile[axis]);
  };
  grow(last, TILE.columns);
  for (const axis of rowAxes) grow(axis, TILE.rows);
  for (let axis = last; axis >= 0; axis--) grow(axis, Number.POSITIVE_INFINITY);
  return tile;
}

function tileBoxes(shape: readonly number[], tile: readonly number[]): Range[][] {
  return shape.reduce<Range[][]>(
    (boxes, extent, axis) => {
      const ranges = splitRange(extent, extent, tile[axis]);
      return boxes.flatMap((box) => ranges.map((range) => [...box, range]));
    },
    [[]],
  );
}

/** A map whose strided operands are transposed through scratch memory; undefined if none can be, or it would not pay. */
export function stagedMapWork(target: Target, problem: MapProblem, threads: number): Work | undefined {
  const { shape, operands, stores } = problem;
  const last = shape.length - 1;
  if (shape[last] < MIN_EXTENT || elementCount(shape) < MIN_STAGED_ELEMENTS) return undefined;
  const isStored = (operand: number): boolean => stores.some((store) => store.operand === operand);
  const rowAxes = operands.map((operand, i) => {
    // A reduction's result would fill only a part of its tile.
    const isWhole = !(isStored(i) && operand.strides.includes(0));
    const isStrided = accessPattern(target, operand) === "strided" && !operand.swapsPairs;
    return isStrided && isWhole ? contiguousAxis(target, shape, operand) : -1;
  });
  const staged = [...operands.keys()].filter((i) => rowAxes[i] >= 0);
  if (staged.length === 0) return undefined;

  const tile = tileFor(target, problem, [...new Set(staged.map((i) => rowAxes[i]))]);
  // Rows that lay a power of two apart would compete for a few sets of the cache.
  const padded = tile.with(last, tile[last] + (tile[last] % 128 === 0 ? 16 : 0));
  const strides = padded.map((_, axis) => elementCount(padded.slice(axis + 1)));
  const offsets = new Map<number, number>();
  let scratchBytes = roundUp(MAP_SCRATCH_BYTES, CACHE_LINE);
  for (const i of staged) {
    offsets.set(i, scratchBytes);
    scratchBytes += roundUp(bytesFor(operands[i].dtype, elementCount(padded)), CACHE_LINE);
  }
  if (scratchBytes > MAX_STAGED_BYTES) return undefined;

  const inScratch = operands.map((operand, i) => (offsets.has(i) ? { ...operand, strides } : operand));
  const map = mapCalls(target, { ...problem, operands: inScratch });
  const elementCost = map.elementCost + staged.length * ELEMENT_COST;
  const stage = (i: number, box: Range[]): Call[] => {
    const inPlace = { start: pointerAt(operands[i], box), strides: operands[i].strides, axis: rowAxes[i] };
    const scratch = { start: offsets.get(i) as number, strides, axis: last };
    const [from, to] = isStored(i) ? [scratch, inPlace] : [inPlace, scratch];
    return transposeCalls(target, bytesFor(operands[i].dtype, 1), box, from, to);
  };
  const callsFor = (box: Range[]): Call[] => [
    ...staged.flatMap((i) => (isStored(i) ? [] : stage(i, box))),
    map.callFor(
      box,
      operands.map((operand, i) => offsets.get(i) ?? pointerAt(operand, box)),
    ),
    ...staged.flatMap((i) => (isStored(i) ? stage(i, box) : [])),
  ];

  const boxes = tileBoxes(shape, tile);
  const tasks = splitRange(boxes.length, taskCount(elementCount(shape) * elementCost, threads)).map(
    ({ start, length }) => {
      const own = boxes.slice(start, start + length);
      return { calls: own.flatMap(callsFor), cost: own.reduce((size, box) => size + boxSize(box), 0) * elementCost };
    },
  );
  return { tasks, scratchBytes };
}
