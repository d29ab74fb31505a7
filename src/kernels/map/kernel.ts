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

import { isFloat } from "../../dtypes/layout.js";
import {
  type Address,
  type Doubles,
  type Emitter,
  type Floats,
  type Ints,
  isFloatElement,
  type Word,
} from "../language/emitter.js";
import { times } from "../loops.js";
import { kahanAdd } from "../math.js";
import { kahanAdd as kahanAdd64 } from "../math64.js";
import type { Reals } from "../precision.js";
import { type Cursor, emitInnerLoop, fork, type InnerLoop, loadAt, storeAt, type VectorSlot } from "./cursors.js";
import { roundToType } from "./elementwise.js";
import {
  combineAny,
  filled,
  identityFor,
  is32Bit,
  loadAny,
  opOf,
  opsOf,
  reduceAllLanes,
  selectAny,
} from "./elementwise64.js";
import { type AnyVector, bundleOf, type Interleaved, interleaved, memberOf } from "./interleave.js";
import type { LaneType, MapProblem, MapStore, PassSchedule, ReduceKind, ReducePass } from "./problem.js";
import { isLaneType } from "./problem.js";

/** The loop structure, and where the kernel finds its run-time arguments. */
export interface MapArguments {
  readonly schedule: PassSchedule;
  readonly innerLoop: InnerLoop;
  /** Whether unrolled vectors are interleaved, which hides latency but takes more registers. */
  readonly interleaves: boolean;
  /** Whether a lane adds so many values that float sums need Kahan compensation. */
  readonly isLong: boolean;
  /** The reduced axes apart from the last, outermost first. */
  readonly reducedLoops: readonly { count(): Word; step(operand: number): Word }[];
  /** Set if rows are short, and the next is to be prefetched: the bytes to an operand's next row. */
  readonly rowStep: ((operand: number) => Word) | undefined;
  constant(term: number): Address;
}

type Cursors = ReadonlyMap<number, Cursor>;
/** The terms that have been computed, by index. */
type TermValues = Map<number, AnyVector>;
/** Where terms are evaluated: at these slots, which are interleaved as one bundle, from these cursors. */
type TermScope = { readonly known: TermValues; readonly cursors: Cursors; readonly slots: readonly VectorSlot[] };
/** Adds one vector's contribution to an accumulator, or starts one with it. */
type Accumulate = (total: AnyVector | undefined) => AnyVector;
/** Receives a slot's contribution to the reduction at this position in the pass. */
type Collect = (position: number, slot: VectorSlot, accumulate: Accumulate) => void;

const ONE_SLOT: readonly VectorSlot[] = [{ index: 0, lanes: 1 }];
/** How many registers an elementwise loop may spend on broadcast loads hoisted out of it. */
const MAX_HOISTED = 4;
/** How many values an accumulator of a long sum takes before it is flushed to the Kahan total. */
export const SUM_BLOCK = 16;

export function emitMap(emitter: Emitter, problem: MapProblem, args: MapArguments, start: Cursors): void {
  const { schedule } = args;
  const { terms, operands } = problem;
  const k = interleaved(emitter);
  const toBundles = (slots: VectorSlot[]): VectorSlot[][] => (args.interleaves ? [slots] : slots.map((slot) => [slot]));

  const load = (operand: number, { cursors, slots }: TermScope): AnyVector =>
    bundleOf(slots.map((slot) => loadAt(k, cursors.get(operand) as Cursor, slot)));

  const compute = (index: number, scope: TermScope): AnyVector => {
    const { known } = scope;
    const term = terms[index];
    // A constant is reloaded at each use, which is cheaper than holding a register.
    if (term.kind === "constant") {
      const element = !isLaneType(term.dtype) ? term.dtype : isFloatElement(term.dtype) ? "f32" : "i32";
      return loadAny(k, element, args.constant(index), undefined);
    }
    let value = known.get(index);
    if (value !== undefined) return value;
    if (term.kind === "load") {
      value = load(term.operand, scope);
      if (operands[term.operand].swapsPairs) value = opsOf(k, value).swapLanes(value, 1);
    } else {
      const inputs = term.inputs.map((input) => inputValue(input, scope));
      const types = term.inputs.map((input) => terms[input].dtype);
      value = opOf(term, terms).emit(k, inputs, types, term.dtype);
    }
    known.set(index, value);
    return value;
  };

  const inputValue = (index: number, scope: TermScope): AnyVector => {
    const value = compute(index, scope);
    const { kind, dtype } = terms[index];
    return kind === "elementwise" && is32Bit(value) ? roundToType(k, value, dtype as LaneType) : value;
  };

  /** Every load comes before the first store, since an output may alias an input. */
  const store = (stores: readonly MapStore[], scope: TermScope): void => {
    const values = stores.map(({ term }) => compute(term, scope));
    for (const [i, { operand }] of stores.entries()) {
      const cursor = scope.cursors.get(operand) as Cursor;
      for (const [j, slot] of scope.slots.entries()) storeAt(k, cursor, slot, memberOf(values[i], j));
    }
  };

  const kindOf = (index: number): ReduceKind => (terms[index] as { name: ReduceKind }).name;
  const identity = (reduction: number): number | bigint => identityFor(kindOf(reduction), terms[reduction].dtype);
  const reduceWith = (reduction: number, a: AnyVector, b: AnyVector): AnyVector =>
    combineAny(k, kindOf(reduction), a, b);
  const newTotals = (pass: ReducePass): AnyVector[] =>
    pass.reductions.map((reduction) => filled(k, terms[reduction].dtype, identity(reduction)));
  const isFloatSum = (reduction: number): boolean => kindOf(reduction) === "sum" && isFloat(terms[reduction].dtype);
  /** The accumulators that need Kahan compensation. */
  const longSums = ({ reductions }: ReducePass, totals: readonly AnyVector[][]): Reals[] =>
    reductions.flatMap((term, i) => (args.isLong && isFloatSum(term) ? totals.map((each) => each[i] as Reals) : []));

  /** Computes what each slot contributes to a reduction. Lanes outside `live` contribute the identity. */
  const contributions = (reduction: number, scope: TermScope, live?: Ints): Accumulate[] => {
    const [input] = terms[reduction].inputs;
    const term = terms[input];
    const isMul = term.kind === "elementwise" && term.name === "mul" && term.dtype === "f32";
    if (isMul && kindOf(reduction) === "sum" && !live && !scope.known.has(input)) {
      const factors = term.inputs.map((factor) => inputValue(factor, scope) as Floats);
      return scope.slots.map((_, j) => {
        const [a, b] = factors.map((factor) => memberOf(factor, j));
        return (total) => (total ? k.f32.mulAdd(a, b, total as Floats) : k.f32.mul(a, b));
      });
    }
    const value = inputValue(input, scope);
    const counted = live ? selectAny(k, live, value, identity(reduction)) : value;
    const members = scope.slots.map((_, j) => memberOf(counted, j));
    return members.map((member) => (total) => (total ? reduceWith(reduction, total, member) : member));
  };

  /** The body of a pass's loop. */
  const visit = (pass: ReducePass, outer: TermScope, collect: Collect, live?: Ints): void => {
    const scope = { ...outer, known: new Map(outer.known) };
    if (pass.reload) scope.known.set(pass.reload.term, load(pass.reload.operand, scope));
    for (const [i, reduction] of pass.reductions.entries()) {
      for (const [j, accumulate] of contributions(reduction, scope, live).entries())
        collect(i, scope.slots[j], accumulate);
    }
    store(pass.stores, scope);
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

  /** Reduces one iteration's values, so that each accumulator's dependency chain grows by only one step. */
  const reduceIteration = (pass: ReducePass, known: TermValues, cursors: Cursors, slots: VectorSlot[]): AnyVector[] => {
    const { lanes } = k.target;
    const needsMask = slots[0].lanes < lanes && pass.reductions.length > 0;
    const live = needsMask ? k.i32.ofLanes(times(lanes, (lane) => (lane < slots[0].lanes ? -1 : 0))) : undefined;
    const iteration: AnyVector[] = [];
    const collect: Collect = (i, _slot, accumulate) => {
      iteration[i] = accumulate(iteration[i]);
    };
    for (const bundle of toBundles(slots)) visit(pass, { known, cursors, slots: bundle }, collect, live);
    return iteration;
  };

  /** The last axis is reduced: each accumulator ends in a horizontal reduction, which fills every lane. */
  const horizontalReduce = (): void => {
    const invariant: TermValues = new Map();
    const scope = { known: invariant, cursors: start, slots: ONE_SLOT };
    for (const pass of schedule.passes) {
      for (const term of pass.invariant) compute(term, scope);
      const totals = newTotals(pass);
      const sums = blockedSums(k, longSums(pass, [totals]));
      overReducedAxes(pass, start, (cursors) => {
        const iteration = (slots: VectorSlot[]): void => {
          for (const [i, value] of reduceIteration(pass, invariant, cursors, slots).entries())
            k.set(totals[i], reduceWith(pass.reductions[i], totals[i], value));
          sums.count();
        };
        emitInnerLoop(k, args.innerLoop, cursors.values(), iteration, prefetchedIn(pass));
      });
      sums.finish();
      for (const [i, reduction] of pass.reductions.entries()) {
        invariant.set(reduction, reduceAllLanes(k, kindOf(reduction), totals[i]));
      }
    }
    store(schedule.finalStores, scope);
  };

  const nextRows = (rowStep: (operand: number) => Word): Cursor[] =>
    [...start]
      .filter(([, { pattern }]) => pattern === "contiguous")
      .map(([operand, row]) => ({ ...row, address: k.word.add(row.address, rowStep(operand)) }));

  /** The last axis is kept: each lane has its own result. */
  const verticalReduce = (): void => {
    const strip = forked(start, start.keys());
    const hoisted: TermValues = new Map();
    for (const [index, term] of terms.entries()) {
      const hasRoom = !args.interleaves && schedule.passes.length === 0 && hoisted.size < MAX_HOISTED;
      const isBroadcast = term.kind === "load" && strip.get(term.operand)?.pattern === "broadcast";
      if (hasRoom && isBroadcast) compute(index, { known: hoisted, cursors: strip, slots: ONE_SLOT });
    }
    const iteration = (slots: VectorSlot[]): void => {
      const scopes = toBundles(slots).map((bundle) => ({ known: new Map(hoisted), cursors: strip, slots: bundle }));
      for (const pass of schedule.passes) {
        for (const scope of scopes) for (const term of pass.invariant) compute(term, scope);
        const totals = slots.map(() => newTotals(pass));
        const sums = blockedSums(k, longSums(pass, totals));
        const collect: Collect = (i, { index }, accumulate) => k.set(totals[index][i], accumulate(totals[index][i]));
        overReducedAxes(pass, strip, (cursors) => {
          for (const scope of scopes) visit(pass, { ...scope, cursors }, collect);
          sums.count();
        });
        sums.finish();
        for (const { known, slots: bundle } of scopes) {
          for (const [j, reduction] of pass.reductions.entries())
            known.set(reduction, bundleOf(bundle.map(({ index }) => totals[index][j])));
        }
      }
      for (const scope of scopes) store(schedule.finalStores, scope);
    };
    emitInnerLoop(k, args.innerLoop, strip.values(), iteration, args.rowStep && nextRows(args.rowStep));
  };

  if (problem.reduced.at(-1)) horizontalReduce();
  else verticalReduce();
}

/**
 * Keeps the rounding error of long sums from growing with their length. `count`, called after each iteration, flushes
 * the accumulators to Kahan totals every `SUM_BLOCK`. `finish` leaves each complete sum in its accumulator.
 */
function blockedSums(k: Interleaved, sums: readonly Reals[]): { count(): void; finish(): void } {
  if (sums.length === 0) return { count: () => {}, finish: () => {} };
  const remaining = k.word.of(SUM_BLOCK);
  const carried = sums.map(({ kind }) => filled(k, kind === "floats" ? "f32" : "f64", 0));
  return {
    count() {
      k.word.advance(remaining, -1);
      k.when([remaining, "eq", 0], () => {
        k.set(remaining, SUM_BLOCK);
        for (const [i, sum] of sums.entries()) {
          const { total, error } =
            sum.kind === "floats" ? kahanAdd(k, carried[i] as Floats, sum) : kahanAdd64(k, carried[i] as Doubles, sum);
          k.set<Reals>(sum, error);
          k.set(carried[i], total);
        }
      });
    },
    finish() {
      for (const [i, sum] of sums.entries()) k.set<AnyVector>(sum, opsOf(k, sum).add(carried[i], sum));
    },
  };
}
