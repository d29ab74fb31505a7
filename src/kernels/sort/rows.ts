/**
 * Argsort and top-k of rows that fit in scratch memory, one row at a time.
 *
 * Top-k sorts only a few candidates. A first pass takes the minimum key of each of about 2k interleaved groups. The k-th
 * smallest of those is a threshold that at least k elements reach, and on random data about 1.4k do. A second pass
 * collects them. Both passes are vectorised, and sorted or constant rows cost no more than random ones.
 */
import { roundUp } from "../../base/math.js";
import { bytesFor, elementCount } from "../../dtypes/layout.js";
import { at, type Ints, type Target, type Word } from "../language/emitter.js";
import { nestCall, pointerLoop, times, treeReduce } from "../loops.js";
import { reduceLanes } from "../math.js";
import { boxSize, offsetBy, type Strided, splitBox, taskCount, type Work } from "../task.js";
import {
  COUNTERS_BYTES,
  digitCount,
  Items,
  itemBytes,
  type Keys,
  maxRankSort,
  radixSort,
  rankSort,
  type SortBuffers,
  type SortOrder,
} from "./items.js";

/** Rows are contiguous, and the strides are those of the batch axes. */
interface SortProblem extends SortOrder {
  readonly batch: readonly number[];
  readonly length: number;
  /** How many indices are wanted of each row: at least one. */
  readonly count: number;
  /** Is added to each index. */
  readonly firstIndex: number;
  readonly x: Strided;
  readonly out: Strided;
}

/** Bounds a task's time and its scratch memory. */
export const MAX_ROW_LENGTH = 2 ** 17;
/** Finding the threshold and sorting the candidates cost about as much as sorting this many items for each result. */
const SELECTION_RATIO = 6;
/** In a long row, each group takes this many vectors in a run, which hides the latency of updating its minimum. */
const LONG_RUN = 8;
/** How many vectors share one branch on whether they hold a candidate. */
const FILTER_VECTORS = 4;
/** In nanoseconds: for an element that is only scanned, and for an item that is sorted. */
const COST = { scan: 0.3, sort: 6 };

/** Whether it pays to select candidates, rather than sort the whole row. */
export function selects({ lanes }: Target, length: number, count: number): boolean {
  return length >= SELECTION_RATIO * Math.max(count, lanes);
}

export function sortRows(target: Target, problem: SortProblem, threads: number): Work {
  const { lanes } = target;
  const { dtype, descending, batch, length, count, x, out } = problem;
  const isSelection = selects(target, length, count);
  const groups = roundUp(2 * count, lanes);
  const run = length >= 4 * LONG_RUN * groups ? LONG_RUN : 1;
  const tail = length % lanes;
  const [isShort, hasFewGroups] = [length, groups].map((items) => items <= maxRankSort(target));
  const listBytes = (roundUp(length, lanes) + lanes) * itemBytes(dtype);
  const workingBytes = digitCount(dtype) * COUNTERS_BYTES;
  const rowCost = isSelection ? length * COST.scan + 2 * groups * COST.sort : length * COST.sort;
  const steps = batch.map((_, axis) => [bytesFor(dtype, x.strides[axis]), 4 * out.strides[axis]]);
  const method = isSelection ? `select run=${run} few=${hasFewGroups}` : "all";

  const tasks = splitBox(batch, taskCount(elementCount(batch) * rowCost, threads)).map((box) => {
    const startOf = (i: number): number => box.reduce((sum, { start }, axis) => sum + start * steps[axis][i], 0);
    const call = nestCall({
      key: `sort ${dtype} descending=${descending} ${method} short=${isShort} tail=${tail}`,
      pointers: [x, out].map(({ pointer }, i) => offsetBy(pointer, startOf(i))),
      loops: box.map((range, axis) => ({ count: range.length, steps: steps[axis] })),
      values: {
        length,
        count,
        groups,
        listBytes,
        firstIndex: problem.firstIndex,
        vectors: Math.floor(length / lanes),
        sweeps: Math.floor(length / (groups * run)),
      },
      body(k, [row, results], value) {
        const items = new Items(k, { dtype, descending });
        const list = k.word.add(k.scratch, workingBytes);
        const buffers = { list, spare: k.word.add(list, value("listBytes")), counters: k.scratch };
        if (isSelection) {
          storeGroupMinima(items, buffers, row, { groups: value("groups"), sweeps: value("sweeps"), run });
          (hasFewGroups ? rankSort : radixSort)(items, buffers, value("groups"));
          const threshold = items.broadcast(at(items.itemAt(list, value("count")), -items.bytes));
          const found = collectCandidates(items, buffers, row, value("vectors"), tail, threshold, value("count"));
          const byRank = (): void => rankSort(items, buffers, found);
          if (isShort) byRank();
          else k.when([found, "le", maxRankSort(k.target)], byRank, () => radixSort(items, buffers, found));
        } else {
          items.fill(list, row, k.word.of(0), value("vectors"), tail);
          (isShort ? rankSort : radixSort)(items, buffers, value("length"));
        }
        const cursors = [
          [list, items.bytes],
          [results, 4],
        ] as const;
        const firstIndex = value("firstIndex");
        pointerLoop(k, value("count"), cursors, ([item, result]) =>
          k.word.store(at(result), k.word.add(items.indexAt(item), firstIndex)),
        );
      },
    });
    return { calls: [call], cost: boxSize(box) * rowCost };
  });
  return { tasks, scratchBytes: workingBytes + 2 * listBytes };
}

/** A sweep gives each vector of groups the next `run` vectors of the row. */
interface Grouping {
  readonly groups: Word;
  readonly sweeps: Word;
  readonly run: number;
}

/** Makes an item of each group's minimum. The end of the row may be in no group, which only loosens the threshold. */
function storeGroupMinima(items: Items, { list, spare }: SortBuffers, row: Word, grouping: Grouping): void {
  const { k } = items;
  const { lanes } = k.target;
  const vectors = k.word.shiftRight(grouping.groups, Math.log2(lanes));
  const step = lanes * items.bytes;
  const largest = items.largest();
  // Meanwhile the minima are whole vectors, in the spare list.
  const load = (minima: Word): Keys => largest.map((_, i) => k.i32.load("i32", at(minima, 4 * lanes * i)));
  const store = (minima: Word, keys: Keys): void => {
    for (const [i, word] of keys.entries()) k.i32.store("i32", at(minima, 4 * lanes * i), word);
  };
  pointerLoop(k, vectors, [[spare, step]], ([minima]) => store(minima, largest));
  const from = k.word.of(row);
  k.repeat(grouping.sweeps, () =>
    pointerLoop(k, vectors, [[spare, step]], ([minima]) => {
      let least = load(minima);
      for (let i = 0; i < grouping.run; i++) least = items.min(least, items.keysOf(at(from, i * lanes * items.digits)));
      store(minima, least);
      k.word.advance(from, grouping.run * lanes * items.digits);
    }),
  );
  const cursors = [
    [spare, step],
    [list, step],
  ] as const;
  pointerLoop(k, vectors, cursors, ([minima, item]) => items.store(item, load(minima)));
}

/** Lists the elements that reach the threshold, in order, and returns their number: at least `count`. */
function collectCandidates(
  items: Items,
  { list, counters: staged }: SortBuffers,
  row: Word,
  vectors: Word,
  tail: number,
  threshold: Keys,
  count: Word,
): Word {
  const { k } = items;
  const { i32, word } = k;
  const { lanes } = k.target;
  const [from, index, found] = [word.of(row), word.of(0), word.of(0)];
  const takesTies = i32.of(-1);
  const vectorBytes = lanes * items.digits;
  const isAnySet = (mask: Ints, then: () => void): void => {
    i32.store("i32", at(staged), reduceLanes(k, mask, i32.or));
    k.when([word.load(at(staged)), "ne", 0], then);
  };
  const maskOf = (keys: Keys): Ints => items.precedes(keys, threshold, takesTies);

  /** Stores every element as the next item, but moves past only the candidates, so that nothing branches. */
  const append = (live: number): void => {
    const keys = items.keysOf(at(from), live);
    for (const [i, vector] of [...keys, maskOf(keys)].entries()) i32.store("i32", at(staged, 4 * lanes * i), vector);
    for (let lane = 0; lane < live; lane++) {
      const item = items.itemAt(list, found);
      for (const i of keys.keys()) word.store(at(item, 4 * i), word.load(at(staged, 4 * (lanes * i + lane))));
      word.store(at(item, items.bytes - 4), word.add(index, lane));
      k.set(found, word.sub(found, word.load(at(staged, 4 * (lanes * keys.length + lane)))));
    }
    word.advance(from, vectorBytes);
    word.advance(index, lanes);
  };

  const blocks = word.shiftRight(vectors, Math.log2(FILTER_VECTORS));
  k.repeat(blocks, () => {
    const keys = times(FILTER_VECTORS, (i) => items.keysOf(at(from, i * vectorBytes)));
    const [next, nextIndex] = [word.add(from, FILTER_VECTORS * vectorBytes), word.add(index, FILTER_VECTORS * lanes)];
    isAnySet(maskOf(treeReduce(keys, (a, b) => items.min(a, b))), () => {
      k.repeat(FILTER_VECTORS, () => append(lanes));
      // A later element that only equals the threshold loses to all of these.
      k.when([found, "ge", count], () => k.set(takesTies, 0));
    });
    k.set(from, next);
    k.set(index, nextIndex);
  });
  k.repeat(word.sub(vectors, word.mul(blocks, FILTER_VECTORS)), () => append(lanes));
  if (tail > 0) append(tail);
  return found;
}
