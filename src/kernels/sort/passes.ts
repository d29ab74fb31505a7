/**
 * The steps of a parallel LSD radix sort, for rows that are too long for one task. A row is cut into chunks. For each
 * digit, every chunk counts its items by bucket; a prefix sum over buckets and then chunks says where each chunk's share
 * of a bucket starts; and every chunk scatters its items there. All operands are dense.
 *
 * Small integers have fewer digits than their dtype. The plan is fixed, so its first passes then do nothing, and the
 * first that runs reads the original items.
 */
import { bytesFor } from "../../dtypes/layout.js";
import { type Address, at, type Emitter, type Target, type Word } from "../language/emitter.js";
import { induction, pointerLoop, times } from "../loops.js";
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
      new Items(k, problem).fill(to, from, first, vectors, tail, true);
    };
    const pointers = [offsetBy(out, element * itemBytes(dtype)), offsetBy(x, bytesFor(dtype, element))];
    const key = `sort items ${dtype} descending=${descending} tail=${tail}`;
    return [{ key, emit }, ...pointers, start, Math.floor(length / lanes)];
  });
}

/** One pass of a plan that has one for each digit of the dtype. */
export interface RadixStep extends LongRows {
  readonly pass: number;
  /** An i32: how many passes are skipped. */
  readonly skipped: Pointer;
  readonly original: Pointer;
  /** The result of the pass before. */
  readonly previous: Pointer;
  /** `[rows, BUCKETS, chunks]`: written by `countWork`, and read by `scatterWork` as exclusive prefix sums. */
  readonly counters: Pointer;
}

interface ChunkPass {
  readonly items: Items;
  readonly from: Word;
  readonly count: Word;
  readonly digit: Word;
  /** Visits each of the chunk's counters: in scratch memory, and in the table of all chunks. */
  forEachCounter(visit: (own: Address, shared: Address) => void): void;
}

/** `emit` may read one argument of its own, the first. */
function passWork(
  step: RadixStep,
  name: string,
  own: (chunk: Chunk) => Argument,
  emit: (k: Emitter, pass: ChunkPass) => void,
): Work {
  const kernel: Kernel = {
    key: `${name} of ${step.dtype}`,
    emit(k) {
      const [pass, skipped, original, from, count, table, tableStep] = times(7, (i) => k.argument(i + 1));
      const digit = k.word.sub(pass, k.word.load(at(skipped)));
      const counters = [induction(k.scratch, 4), induction(table, tableStep)];
      const forEachCounter: ChunkPass["forEachCounter"] = (visit) =>
        void pointerLoop(k, BUCKETS, counters, ([own, shared]) => visit(at(own), at(shared)));
      k.when([digit, "eq", 0], () => k.set(from, original));
      k.when([digit, "ge", 0], () => emit(k, { items: new Items(k, step), from, count, digit, forEachCounter }));
    },
  };
  return forEachChunk(step, (chunk) => {
    const lists = [step.original, step.previous].map((items) => offsetBy(items, chunk.element * itemBytes(step.dtype)));
    const table = [offsetBy(step.counters, 4 * chunk.counter), 4 * chunkCount(step.length)];
    return [kernel, own(chunk), step.pass, step.skipped, ...lists, chunk.length, ...table];
  });
}

export function countWork(step: RadixStep): Work {
  return passWork(
    step,
    "count digits",
    () => 0,
    (k, { items, from, count, digit, forEachCounter }) => {
      countDigits(items, k.word.add(from, digit), count, 1, k.scratch);
      forEachCounter((own, shared) => k.word.store(shared, k.word.load(own)));
    },
  );
}

export function scatterWork(step: RadixStep, out: Pointer): Work {
  const rowOf = ({ row }: Chunk): Pointer => offsetBy(out, row * step.length * itemBytes(step.dtype));
  return passWork(step, "scatter by digit", rowOf, (k, { items, forEachCounter, ...pass }) => {
    forEachCounter((own, shared) => k.word.store(own, k.word.load(shared)));
    scatterByDigit(items, { ...pass, to: k.argument(0), counters: k.scratch, prefetches: true });
  });
}
