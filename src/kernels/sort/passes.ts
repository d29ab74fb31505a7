/**
 * The steps of a parallel LSD radix sort, for rows that are too long for one task. A row is cut into chunks. For each
 * digit, every chunk counts its items by bucket; a prefix sum over buckets and then chunks says where each chunk's share
 * of a bucket starts; and every chunk scatters its items there. All operands are dense.
 */
import { bytesFor } from "../../dtypes/layout.js";
import { at, type Emitter, type Target, type Word } from "../language/emitter.js";
import { pointerLoop, times } from "../loops.js";
import { type Argument, type Kernel, offsetBy, type Pointer, type Work } from "../task.js";
import { BUCKETS, COUNTERS_BYTES, countDigits, Items, itemBytes, type SortOrder, scatterByDigit } from "./items.js";

export interface LongRows extends SortOrder {
  readonly rows: number;
  readonly length: number;
}

/** A multiple of every vector's lanes. */
const CHUNK_LENGTH = 2 ** 15;
/** In nanoseconds. */
const ITEM_COST = 2;

export const chunkCount = (length: number): number => Math.ceil(length / CHUNK_LENGTH);

interface Chunk {
  readonly row: number;
  readonly start: number;
  readonly length: number;
  /** The index of its first element among all rows, and of its first counter in `[rows, BUCKETS, chunks]`. */
  readonly element: number;
  readonly counter: number;
}

function forEachChunk({ rows, length }: LongRows, call: (chunk: Chunk) => [Kernel, ...Argument[]]): Work {
  const chunks = chunkCount(length);
  const tasks = times(rows * chunks, (i) => {
    const [row, start] = [Math.floor(i / chunks), (i % chunks) * CHUNK_LENGTH];
    const size = Math.min(CHUNK_LENGTH, length - start);
    const counter = row * BUCKETS * chunks + (i % chunks);
    const [kernel, ...args] = call({ row, start, length: size, element: row * length + start, counter });
    return { calls: [{ kernel, args }], cost: size * ITEM_COST };
  });
  return { tasks, scratchBytes: COUNTERS_BYTES };
}

export function itemsWork({ lanes }: Target, problem: LongRows, x: Pointer, out: Pointer): Work {
  const { dtype, descending } = problem;
  return forEachChunk(problem, ({ start, length, element }) => {
    const tail = length % lanes;
    const emit = (k: Emitter): void => {
      const [to, from, first, vectors] = times(4, k.argument);
      new Items(k, problem).fill(to, from, first, vectors, tail);
    };
    const pointers = [offsetBy(out, element * itemBytes(dtype)), offsetBy(x, bytesFor(dtype, element))];
    const key = `sort items ${dtype} descending=${descending} tail=${tail}`;
    return [{ key, emit }, ...pointers, start, Math.floor(length / lanes)];
  });
}

/** Visits each of a chunk's counters: in scratch memory, and in the table of all chunks. */
function forEachCounter(k: Emitter, table: Word, step: Word, visit: (own: Word, shared: Word) => void): void {
  const cursors = [
    [k.scratch, 4],
    [table, step],
  ] as const;
  pointerLoop(k, BUCKETS, cursors, ([own, shared]) => visit(own, shared));
}

export function countWork(problem: LongRows, digit: number, items: Pointer, counts: Pointer): Work {
  const kernel: Kernel = {
    key: `count digit ${digit} of ${problem.dtype}`,
    emit(k) {
      const [from, length, table, step] = times(4, k.argument);
      countDigits(new Items(k, problem), from, length, [digit], k.scratch);
      forEachCounter(k, table, step, (own, shared) => k.word.store(at(shared), k.word.load(at(own))));
    },
  };
  return forEachChunk(problem, ({ length, element, counter }) => {
    const from = offsetBy(items, element * itemBytes(problem.dtype));
    return [kernel, from, length, offsetBy(counts, 4 * counter), 4 * chunkCount(problem.length)];
  });
}

export function scatterWork(problem: LongRows, digit: number, items: Pointer, starts: Pointer, out: Pointer): Work {
  const kernel: Kernel = {
    key: `scatter by digit ${digit} of ${problem.dtype}`,
    emit(k) {
      const [from, length, table, step, to] = times(5, k.argument);
      forEachCounter(k, table, step, (own, shared) => k.word.store(at(own), k.word.load(at(shared))));
      scatterByDigit(new Items(k, problem), from, length, digit, at(k.scratch), to);
    },
  };
  const bytes = itemBytes(problem.dtype);
  return forEachChunk(problem, ({ row, length, element, counter }) => {
    const [from, to] = [offsetBy(items, element * bytes), offsetBy(out, row * problem.length * bytes)];
    return [kernel, from, length, offsetBy(starts, 4 * counter), 4 * chunkCount(problem.length), to];
  });
}
