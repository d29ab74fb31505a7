/**
 * Cumulative sums along the middle axis of `[outer, length, inner]`. Floats are summed in f64, as PyTorch does, so the
 * error does not grow with the length.
 *
 * With `inner` above one, the lanes are columns, and each row is added to running totals. Otherwise the lanes run along
 * the row: each vector takes its own prefix sum, in log2(lanes) steps, and only its total waits for the vector before.
 * Rows too short for that take a lane each.
 */
import { bytesFor, type PlainDType } from "../dtypes/layout.js";
import type {
  Access,
  Address,
  Doubles,
  Emitter,
  IntElement,
  Ints,
  LaneOps,
  Longs,
  Target,
  Word,
} from "./language/emitter.js";
import { at, CACHE_LINE, isFloatElement } from "./language/emitter.js";
import { type Induction, induction, nestCall, pointerLoop, tilesAndTail, times } from "./loops.js";
import {
  boxSize,
  type Call,
  type Operand,
  offsetBy,
  type Range,
  type Strided,
  splitBox,
  splitRange,
  taskCount,
  type Work,
} from "./task.js";

/** Each operand has three strides. Along `inner`, or along `length` if `inner` is one, it is contiguous. */
export interface CumsumProblem {
  readonly shape: readonly number[];
  readonly reverse: boolean;
  readonly x: Operand<PlainDType>;
  /** Of the same dtype as `x`, but i32 for narrower integers. */
  readonly out: Operand<PlainDType>;
  /** The sum to start from, as `[outer, 1, inner]` of `totalType`. By default zero. */
  readonly initial?: Strided;
}

/** In nanoseconds. */
const COST = { element: 0.4, row: 2 };
/** A shorter row takes one lane instead. */
const MIN_VECTORS_ALONG = 2;
/** The running totals of this many columns stay in L1. */
export const MAX_COLUMNS = 2048;

export function totalType(dtype: PlainDType): "f64" | "i64" | "i32" {
  if (dtype === "f64" || isFloatElement(dtype)) return "f64";
  return dtype === "i64" ? "i64" : "i32";
}

const lanesOf = ({ lanes }: Target, dtype: PlainDType): number => (bytesFor(dtype, 1) === 8 ? lanes / 2 : lanes);

type Total = Doubles | Longs | Ints;
type ElementAccess = Access & { readonly lanes: number };

/** The arithmetic of one dtype's totals. A vector of elements widens to `parts` vectors of `lanes` totals. */
interface Totals {
  readonly parts: number;
  readonly lanes: number;
  zero(): Total;
  add(a: Total, b: Total): Total;
  swapLanes(a: Total, distance: number): Total;
  mask(isSet: (lane: number) => boolean): Ints | Longs;
  /** Zeroes the lanes that are not in the mask. */
  keep(a: Total, mask: Ints | Longs): Total;
  read(address: Address, lanes?: number): Total;
  broadcast(address: Address): Total;
  write(address: Address, value: Total): void;
  /** Leaves out a part that has no live lane. */
  loadElements(address: Address, access: ElementAccess): Total[];
  storeElements(address: Address, parts: readonly Total[], access: ElementAccess): void;
}

function totalsFor(k: Emitter, dtype: PlainDType): Totals {
  const { f32, f64, i32, i64 } = k;
  const type = totalType(dtype);
  const ops = k[type] as LaneOps<Total, typeof type, unknown>;
  const totals: Totals = {
    parts: 1,
    lanes: lanesOf(k.target, type),
    zero: () => ops.of(0),
    add: ops.add,
    swapLanes: ops.swapLanes,
    mask(isSet) {
      const mask = i32.ofLanes(times(k.target.lanes, (lane) => (isSet(lane) ? -1 : 0)));
      return type === "i32" ? mask : i64.fromInts(mask, 0);
    },
    keep(a, mask) {
      if (a.kind === "doubles") return f64.fromBits(i64.and(i64.bitsOf(a), mask as Longs));
      return a.kind === "longs" ? i64.and(a, mask as Longs) : i32.and(a, mask as Ints);
    },
    read: (address, lanes) => ops.load(type, address, { lanes }),
    broadcast: (address) => ops.broadcast(type, address),
    write: (address, value) => ops.store(type, address, value),
    loadElements: (address, access) => [ops.load(type, address, access)],
    storeElements: (address, [value], access) => ops.store(type, address, value, access),
  };
  if (dtype === type) return totals;
  if (dtype === "bool")
    return { ...totals, loadElements: (address, access) => [i32.min(i32.load("u8", address, access), 1)] };
  if (!isFloatElement(dtype))
    return { ...totals, loadElements: (address, access) => [i32.load(dtype as IntElement, address, access)] };
  return {
    ...totals,
    parts: 2,
    loadElements(address, access) {
      const floats = f32.load(dtype, address, access);
      return times(Math.ceil(access.lanes / totals.lanes), (half) => f64.fromFloats(floats, half));
    },
    storeElements: (address, [low, high = low], access) =>
      f32.store(dtype, address, f64.toFloats(low as Doubles, high as Doubles), access),
  };
}

export function cumsumWork(target: Target, problem: CumsumProblem, threads: number): Work {
  const [outer, length, inner] = problem.shape;
  const lanes = lanesOf(target, problem.x.dtype);
  const elementCost = COST.element + COST.row / (inner > 1 ? inner : length);
  const parts = taskCount(outer * length * inner * elementCost, threads);
  const callsFor = (items: Range, columns: Range): Call[] => {
    if (inner > 1) {
      return splitRange(columns.length, Math.ceil(columns.length / MAX_COLUMNS), lanes).map(({ start, length }) => {
        const part = { start: columns.start + start, length };
        return cumsumCall(problem, length <= lanes ? "narrow" : "wide", lanes, items, part);
      });
    }
    if (length >= MIN_VECTORS_ALONG * lanes || problem.initial)
      return [cumsumCall(problem, "along", lanes, items, columns)];
    return tilesAndTail(items.length, lanes).map(({ start, count, size }) =>
      cumsumCall(problem, "strided", lanes, { start: items.start + start, length: count }, { start: 0, length: size }),
    );
  };
  // Narrower tasks would share cache lines.
  const tasks = splitBox([outer, inner], parts, [1, CACHE_LINE]).map(([items, columns]) => ({
    calls: callsFor(items, columns),
    cost: boxSize([items, columns]) * length * elementCost,
  }));
  return { tasks, scratchBytes: inner > 1 ? 8 * (MAX_COLUMNS + lanes) : 0 };
}

/** The lanes run along the axis, across one vector of columns, across more, or across the outer axis. */
type Method = "along" | "narrow" | "wide" | "strided";

/** If strided, each of the `items` is as many outer indices as `columns` is long. */
function cumsumCall(problem: CumsumProblem, method: Method, lanes: number, items: Range, columns: Range): Call {
  const { reverse, x, out, initial } = problem;
  const [, length] = problem.shape;
  const operands = [x, out, ...(initial ? [{ ...initial, dtype: totalType(x.dtype) }] : [])];
  const steps = times(3, (axis) => operands.map(({ dtype, strides }) => bytesFor(dtype, strides[axis])));
  const extent = method === "along" ? length : columns.length;
  const layout = { method, lanes, tail: extent % lanes, reverse, from: x.dtype, to: out.dtype };
  const starts = [items.start, reverse && method !== "along" ? length - 1 : 0, columns.start];
  const startOf = (i: number): number => starts.reduce((sum, start, axis) => sum + start * steps[axis][i], 0);
  const [xStep, outStep] = steps[1].map((step) => (reverse ? -step : step));
  const [xLaneStep, outLaneStep] = steps[0];
  return nestCall({
    key: `cumsum ${x.dtype} ${method} tail=${layout.tail} reverse=${reverse && method === "along"}`,
    pointers: operands.map(({ pointer }, i) => offsetBy(pointer, startOf(i))),
    loops: [{ count: items.length, steps: steps[0].map((step) => step * (method === "strided" ? extent : 1)) }],
    values: { length, vectors: Math.floor(extent / lanes), xStep, outStep, xLaneStep, outLaneStep },
    body(k, [from, to, start], value) {
      const pointers = { from, to, initial: start as Word | undefined };
      if (method === "along") sumAlongLanes(k, layout, pointers, value("vectors"));
      else sumRows(k, layout, pointers, value);
    },
  });
}

/** What a kernel's code depends on. A run is whole vectors of `lanes` elements, and then `tail` more. */
interface RunLayout {
  readonly method: Method;
  readonly from: PlainDType;
  readonly to: PlainDType;
  readonly lanes: number;
  readonly tail: number;
  readonly reverse: boolean;
}

interface Pointers {
  readonly from: Word;
  readonly to: Word;
  readonly initial: Word | undefined;
}

function sumAlongLanes(k: Emitter, layout: RunLayout, pointers: Pointers, vectors: Word): void {
  const { lanes, tail, reverse } = layout;
  const totals = totalsFor(k, layout.from);
  const carry = pointers.initial ? totals.broadcast(at(pointers.initial)) : totals.zero();
  const distances = times(Math.log2(totals.lanes), (power) => 2 ** power);
  // At each distance, the later half of a run of lanes adds the total of the earlier half.
  const masks = distances.map((distance) => totals.mask((lane) => (lane & distance) > 0 !== reverse));

  const addVector = ([from, to]: readonly Word[], count: number): void => {
    const parts = totals.loadElements(at(from), { lanes: count });
    for (const part of reverse ? [...parts.keys()].reverse() : parts.keys()) {
      let [prefix, total] = [parts[part], parts[part]];
      for (const [i, distance] of distances.entries()) {
        const other = totals.swapLanes(total, distance);
        [prefix, total] = [totals.add(prefix, totals.keep(other, masks[i])), totals.add(total, other)];
      }
      parts[part] = totals.add(prefix, carry);
      k.set(carry, totals.add(carry, total));
    }
    totals.storeElements(at(to), parts, { lanes: count });
  };

  const starts = [pointers.from, pointers.to];
  const steps = [layout.from, layout.to].map((dtype) => bytesFor(dtype, lanes));
  const ends = starts.map((start, i) => k.word.add(start, k.word.mul(vectors, steps[i])));
  const inductions = steps.map((step, i) =>
    reverse ? induction(k.word.sub(ends[i], step), -step) : induction(starts[i], step),
  );
  if (reverse && tail > 0) addVector(ends, tail);
  pointerLoop(k, vectors, inductions, (cursors) => addVector(cursors, lanes));
  if (!reverse && tail > 0) addVector(ends, tail);
}

/** The running totals are in scratch memory, or in registers if a row is at most one vector. */
function sumRows(
  k: Emitter,
  layout: RunLayout,
  { from, to, initial }: Pointers,
  value: (name: "length" | "vectors" | "xStep" | "outStep" | "xLaneStep" | "outLaneStep") => Word,
): void {
  const { lanes, tail } = layout;
  const totals = totalsFor(k, layout.from);
  const partBytes = 4 * k.target.lanes;
  const initialTotals = (base: Word | undefined, count: number): Total[] =>
    times(totals.parts, (part) => {
      const live = Math.min(totals.lanes, count - part * totals.lanes);
      return base && live > 0 ? totals.read(at(base, part * partBytes), live) : totals.zero();
    });
  const [xStride, outStride] = layout.method === "strided" ? [value("xLaneStep"), value("outLaneStep")] : [];
  const addVector = (x: Word, out: Word, count: number, total: (part: number) => Total): Total[] => {
    const sums = totals
      .loadElements(at(x), { lanes: count, stride: xStride })
      .map((part, i) => totals.add(part, total(i)));
    totals.storeElements(at(out), sums, { lanes: count, stride: outStride });
    return sums;
  };
  const forEachRow = (visit: (row: Word[]) => void): void => {
    pointerLoop(k, value("length"), [induction(from, value("xStep")), induction(to, value("outStep"))], visit);
  };

  if (layout.method !== "wide") {
    const running = initialTotals(initial, tail || lanes);
    forEachRow(([x, out]) => {
      for (const [i, sum] of addVector(x, out, tail || lanes, (part) => running[part]).entries())
        k.set(running[i], sum);
    });
    return;
  }
  const inScratch = induction(k.scratch, totals.parts * partBytes);
  const forEachVector = (others: readonly Induction[], visit: (cursors: Word[], count: number) => Total[]): void => {
    const update = ([running, ...cursors]: Word[], count: number): void => {
      for (const [i, sum] of visit([running, ...cursors], count).entries())
        totals.write(at(running, i * partBytes), sum);
    };
    const ends = pointerLoop(k, value("vectors"), [inScratch, ...others], (cursors) => update(cursors, lanes));
    if (tail > 0) update(ends, tail);
  };
  forEachVector(initial ? [[initial, totals.parts * partBytes]] : [], ([, start], count) =>
    initialTotals(start, count),
  );
  forEachRow(([x, out]) => {
    const row = [induction(x, bytesFor(layout.from, lanes)), induction(out, bytesFor(layout.to, lanes))];
    forEachVector(row, ([running, x, out], count) =>
      addVector(x, out, count, (part) => totals.read(at(running, part * partBytes))),
    );
  });
}
