// The CPU kernel for any fused group of elementwise ops and reductions.
//
// Layout: operands are used in place, with any strides, and intermediates stay in registers. The lanes run along the
// last axis, which the caller has chosen.
//
// Loop order: plan.ts loops over the outer axes that are kept. Inside them:
// - If the last axis is reduced, each pass loops over the other reduced axes, then along the last, and ends with a
//   horizontal reduction.
// - Otherwise the loop along the last axis is outermost, each lane has its own result, and each pass loops over the
//   reduced axes within it. With no reductions, this is a plain elementwise loop.
import type { Address, Emitter, Floats, Ints, Vector, Word } from "../language/emitter.js";
import { kahanAdd, reduceLanes, swapLanes } from "../math.js";
import { type Cursor, emitInnerLoop, fork, type InnerLoop, loadAt, type Slot, storeAt } from "./cursors.js";
import { combine, ELEMENTWISE_OPS, identityOf, opsFor, roundToType } from "./elementwise.js";
import { bundleOf, interleaved, memberOf } from "./interleave.js";
import {
  isFloatLane,
  type MapProblem,
  type MapStore,
  type PassSchedule,
  type ReduceKind,
  type ReducePass,
} from "./problem.js";

/** The loop structure, and where the kernel finds its run-time arguments. */
export interface MapArguments {
  readonly innerLoop: InnerLoop;
  /** Whether unrolled vectors are interleaved, which hides latency but takes more registers. */
  readonly interleaves: boolean;
  /** Whether a lane adds so many values that float sums need Kahan compensation. */
  readonly isLong: boolean;
  /** The reduced axes apart from the last, outermost first. */
  readonly reducedLoops: readonly { count(): Word; step(operand: number): Word }[];
  /** Set if rows are short and take several passes: the bytes to an operand's next row. */
  readonly rowStep: ((operand: number) => Word) | undefined;
  constant(term: number): Address;
}

/** The vectors of one bundle, which are unrolled and interleaved. */
type Slots = readonly Slot[];
type Cursors = ReadonlyMap<number, Cursor>;
/** The terms that have been computed, by index. */
type Registers = Map<number, Vector>;
/** Adds one vector's contribution to an accumulator, or starts one with it. */
type Accumulate = (total: Vector | undefined) => Vector;

const ONE_SLOT: Slots = [{ index: 0, lanes: 1 }];
/** How many registers an elementwise loop may spend on broadcast loads hoisted out of it. */
const MAX_HOISTED = 4;

/** How many values an accumulator of a long sum takes before it is flushed to the Kahan total. */
export const SUM_BLOCK = 16;

export function emitMap(
  k: Emitter,
  problem: MapProblem,
  schedule: PassSchedule,
  args: MapArguments,
  start: Cursors,
): void {
  const { terms, operands } = problem;
  const wide = interleaved(k);
  const toBundles = (slots: Slot[]): Slot[][] => (args.interleaves ? [slots] : slots.map((slot) => [slot]));

  const compute = (index: number, known: Registers, cursors: Cursors, slots: Slots): Vector => {
    const term = terms[index];
    // A constant is reloaded at each use, which is cheaper than holding a register.
    if (term.kind === "constant") {
      return isFloatLane(term.type)
        ? k.f32.broadcast("f32", args.constant(index))
        : k.i32.broadcast("i32", args.constant(index));
    }
    let value = known.get(index);
    if (value !== undefined) return value;
    if (term.kind === "load") {
      value = bundleOf(slots.map((slot) => loadAt(k, cursors.get(term.operand) as Cursor, slot)));
      if (operands[term.operand].swapsPairs) value = swapLanes(wide, value, 1);
    } else {
      const inputs = term.inputs.map((input) => inputValue(input, known, cursors, slots));
      const types = term.inputs.map((input) => terms[input].type);
      value = ELEMENTWISE_OPS[term.name].emit(wide, inputs, types, term.type);
    }
    known.set(index, value);
    return value;
  };

  const inputValue = (index: number, known: Registers, cursors: Cursors, slots: Slots): Vector => {
    const value = compute(index, known, cursors, slots);
    return terms[index].kind === "elementwise" ? roundToType(wide, value, terms[index].type) : value;
  };

  /** Every load comes before the first store, since an output may alias an input. */
  const store = (stores: readonly MapStore[], known: Registers, cursors: Cursors, slots: Slots): void => {
    const values = stores.map(({ term }) => compute(term, known, cursors, slots));
    for (const [i, { operand }] of stores.entries()) {
      for (const [j, slot] of slots.entries()) storeAt(k, cursors.get(operand) as Cursor, slot, memberOf(values[i], j));
    }
  };

  const kindOf = (index: number): ReduceKind => (terms[index] as { name: ReduceKind }).name;
  const identity = (reduction: number): number => identityOf(kindOf(reduction), isFloatLane(terms[reduction].type));
  const reduceWith = (reduction: number, a: Vector, b: Vector): Vector => combine(k, kindOf(reduction), a, b);
  const newTotals = (pass: ReducePass): Vector[] =>
    pass.reductions.map((reduction) => (isFloatLane(terms[reduction].type) ? k.f32 : k.i32).of(identity(reduction)));
  /** The positions of the long sums among a pass's reductions. */
  const longSums = ({ reductions }: ReducePass): number[] =>
    [...reductions.keys()].filter(
      (i) => args.isLong && kindOf(reductions[i]) === "sum" && isFloatLane(terms[reductions[i]].type),
    );

  /** Computes what each slot contributes to a reduction. Lanes outside `live` contribute the identity. */
  const contributions = (
    reduction: number,
    known: Registers,
    cursors: Cursors,
    slots: Slots,
    live?: Ints,
  ): Accumulate[] => {
    const [input] = terms[reduction].inputs;
    const term = terms[input];
    const isDot =
      kindOf(reduction) === "sum" && term.kind === "elementwise" && term.name === "mul" && term.type === "f32";
    if (isDot && !live && !known.has(input)) {
      const factors = term.inputs.map((factor) => inputValue(factor, known, cursors, slots) as Floats);
      return slots.map((_, j) => {
        const [a, b] = factors.map((factor) => memberOf(factor, j));
        return (total) => (total ? k.f32.mulAdd(a, b, total as Floats) : k.f32.mul(a, b));
      });
    }
    const value = inputValue(input, known, cursors, slots);
    const counted = live ? opsFor(wide, value).select(live, value, identity(reduction)) : value;
    return slots.map(
      (_, j) => (total) => (total ? reduceWith(reduction, total, memberOf(counted, j)) : memberOf(counted, j)),
    );
  };

  /** One pass's body for some slots. `take` gets each slot's contribution to each of the pass's reductions. */
  const visit = (
    pass: ReducePass,
    invariant: Registers,
    cursors: Cursors,
    slots: Slots,
    take: (position: number, slot: Slot, accumulate: Accumulate) => void,
    live?: Ints,
  ): void => {
    const known = new Map(invariant);
    for (const [i, reduction] of pass.reductions.entries()) {
      for (const [j, accumulate] of contributions(reduction, known, cursors, slots, live).entries())
        take(i, slots[j], accumulate);
    }
    store(pass.stores, known, cursors, slots);
  };

  const forked = (cursors: Cursors, wanted: Iterable<number>): Cursors =>
    new Map([...wanted].map((operand) => [operand, fork(k, cursors.get(operand) as Cursor)]));

  /** The body gets copies of the cursors, which it may advance. */
  const overReducedAxes = (pass: ReducePass, outer: Cursors, body: (cursors: Cursors) => void, level = 0): void => {
    const cursors = forked(outer, pass.operands);
    const loop = args.reducedLoops.at(level);
    if (loop === undefined) {
      body(cursors);
      return;
    }
    k.repeat(loop.count(), () => {
      overReducedAxes(pass, cursors, body, level + 1);
      for (const [operand, { address }] of cursors) k.word.advance(address, loop.step(operand));
    });
  };

  /**
   * A pass over a cached row leaves memory idle. So the first pass prefetches the operands that only later passes
   * touch, and the second prefetches the first's next row.
   */
  const prefetchedIn = (pass: ReducePass): Cursor[] | undefined => {
    const { rowStep } = args;
    if (!rowStep) return undefined;
    const [first, second] = schedule.passes;
    return [...start]
      .filter(([, { pattern, isCached }]) => pattern === "contiguous" && !isCached)
      .filter(([operand]) => pass === (first.operands.includes(operand) ? second : first))
      .map(([operand, row]) => {
        const cursor = fork(k, row);
        if (pass === second) k.word.advance(cursor.address, rowStep(operand));
        return cursor;
      });
  };

  /** An iteration's values are combined first, so each accumulator's dependency chain grows by only one step. */
  const reduceIteration = (
    pass: ReducePass,
    invariant: Registers,
    cursors: Cursors,
    slots: Slot[],
    totals: readonly Vector[],
  ): void => {
    const { lanes } = k.target;
    const needsMask = slots[0].lanes < lanes && pass.reductions.length > 0;
    const live = needsMask
      ? k.i32.ofLanes(Array.from({ length: lanes }, (_, lane) => (lane < slots[0].lanes ? -1 : 0)))
      : undefined;
    const iteration: Vector[] = [];
    const take = (i: number, _site: Slot, accumulate: Accumulate): void => {
      iteration[i] = accumulate(iteration[i]);
    };
    for (const bundle of toBundles(slots)) visit(pass, invariant, cursors, bundle, take, live);
    for (const [i, reduction] of pass.reductions.entries())
      k.set(totals[i], reduceWith(reduction, totals[i], iteration[i]));
  };

  /** The last axis is reduced: each accumulator ends in a horizontal reduction, which fills every lane. */
  const horizontalReduce = (): void => {
    const invariant: Registers = new Map();
    for (const pass of schedule.passes) {
      for (const term of pass.invariant) compute(term, invariant, start, ONE_SLOT);
      const totals = newTotals(pass);
      const floatSums = longSums(pass).map((i) => totals[i] as Floats);
      const sums = blockedSums(k, floatSums);
      overReducedAxes(pass, start, (cursors) => {
        const iteration = (slots: Slot[]): void => {
          reduceIteration(pass, invariant, cursors, slots, totals);
          sums.count();
        };
        emitInnerLoop(k, args.innerLoop, cursors.values(), iteration, prefetchedIn(pass));
      });
      sums.finish();
      for (const [i, reduction] of pass.reductions.entries()) {
        const both = (a: Vector, b: Vector): Vector => reduceWith(reduction, a, b);
        invariant.set(reduction, reduceLanes(k, totals[i], both));
      }
    }
    store(schedule.finalStores, invariant, start, ONE_SLOT);
  };

  /** The last axis is kept: each lane has its own result. */
  const verticalReduce = (): void => {
    const strip = forked(start, start.keys());
    const hoisted: Registers = new Map();
    for (const [index, term] of terms.entries()) {
      const hasRoom = !args.interleaves && schedule.passes.length === 0 && hoisted.size < MAX_HOISTED;
      const isBroadcast = term.kind === "load" && strip.get(term.operand)?.pattern === "broadcast";
      if (hasRoom && isBroadcast) compute(index, hoisted, strip, ONE_SLOT);
    }
    emitInnerLoop(k, args.innerLoop, strip.values(), (slots) => {
      const bundles = toBundles(slots);
      const invariant = bundles.map((): Registers => new Map(hoisted));
      for (const pass of schedule.passes) {
        for (const [i, bundle] of bundles.entries())
          for (const term of pass.invariant) compute(term, invariant[i], strip, bundle);
        const totals = slots.map(() => newTotals(pass));
        const floatSums = longSums(pass).flatMap((i) => totals.map((each) => each[i] as Floats));
        const sums = blockedSums(k, floatSums);
        const take = (i: number, { index }: Slot, accumulate: Accumulate): void =>
          k.set(totals[index][i], accumulate(totals[index][i]));
        overReducedAxes(pass, strip, (cursors) => {
          for (const [i, bundle] of bundles.entries()) visit(pass, invariant[i], cursors, bundle, take);
          sums.count();
        });
        sums.finish();
        for (const [i, bundle] of bundles.entries()) {
          for (const [j, reduction] of pass.reductions.entries())
            invariant[i].set(reduction, bundleOf(bundle.map(({ index }) => totals[index][j])));
        }
      }
      for (const [i, bundle] of bundles.entries()) store(schedule.finalStores, invariant[i], strip, bundle);
    });
  };

  if (problem.reduced.at(-1)) horizontalReduce();
  else verticalReduce();
}

/** Long sums, whose rounding error would otherwise grow with their length. */
interface BlockedSums {
  /** Call after each iteration. */
  count(): void;
  /** Leaves each complete sum in its accumulator. */
  finish(): void;
}

/** Flushes each accumulator to a Kahan total every `SUM_BLOCK` iterations. */
function blockedSums(k: Emitter, sums: readonly Floats[]): BlockedSums {
  const { f32 } = k;
  if (sums.length === 0) return { count: () => {}, finish: () => {} };
  const remaining = k.word.of(SUM_BLOCK);
  const carried = sums.map(() => f32.of(0));
  return {
    count() {
      k.word.advance(remaining, -1);
      k.when([remaining, "eq", 0], () => {
        k.set(remaining, SUM_BLOCK);
        for (const [i, sum] of sums.entries()) {
          const { total, error } = kahanAdd(k, carried[i], sum);
          k.set(sum, error);
          k.set(carried[i], total);
        }
      });
    },
    finish() {
      for (const [i, sum] of sums.entries()) k.set(sum, f32.add(carried[i], sum));
    },
  };
}
