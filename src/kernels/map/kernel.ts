// The body of a map kernel: what happens at one index of its outer loops.
import type { Address, Emitter, Floats, Ints, Vector, Word } from "../language/emitter.js";
import { kahanAdd, reduceLanes, swapLanes } from "../math.js";
import { type Cursor, type Extent, fork, loadAt, type Site, storeAt, walkLanes } from "./cursors.js";
import { bundleOf, interleaved, memberOf } from "./interleave.js";
import { type Fold, isFloatLane, type MapProblem, type Pass, type Schedule, type Store } from "./problem.js";
import { combined, narrowed, neutralOf, opsFor, SCALARS } from "./scalars.js";

/** Where the body finds its run-time numbers. */
export interface MapArguments {
  readonly lanesAxis: Extent;
  /** Whether unrolled vectors are computed abreast, which takes more registers than one after another. */
  readonly isAbreast: boolean;
  /** Whether a lane adds so many values that its float sums need compensation. */
  readonly isLong: boolean;
  /** The reduced axes apart from the last, outermost first. */
  readonly reducedLoops: readonly { count(): Word; step(stream: number): Word }[];
  /** Set if rows are short and walked more than once: the bytes to a stream's next row. */
  readonly rowStep: ((stream: number) => Word) | undefined;
  constant(term: number): Address;
}

/** Those that are computed abreast. */
type Sites = readonly Site[];
type Cursors = ReadonlyMap<number, Cursor>;
/** The terms that are in registers. */
type Known = Map<number, Vector>;
/** Folds one site's value into a total, or starts one with it. */
type Accumulate = (total: Vector | undefined) => Vector;

const ANYWHERE: Sites = [{ index: 0, lanes: 1 }];
/** How many registers an elementwise loop may give to values that are the same all along a row. */
const MOST_HOISTED = 4;

/** How many values a running total of a long sum takes before it is carried over. */
export const SUM_BLOCK = 16;

/** Long sums, whose rounding error would otherwise grow with their length. */
interface BlockedSums {
  /** Call after each round of additions. */
  count(): void;
  /** Leaves each whole sum in its running total. */
  finish(): void;
}

/** Each running total goes block by block into a compensated (Kahan) total. */
function blockedSums(k: Emitter, sums: readonly Floats[]): BlockedSums {
  const { f32 } = k;
  if (sums.length === 0) return { count: () => {}, finish: () => {} };
  const left = k.word.of(SUM_BLOCK);
  const carried = sums.map(() => f32.of(0));
  return {
    count() {
      k.word.advance(left, -1);
      k.when([left, "eq", 0], () => {
        k.set(left, SUM_BLOCK);
        for (const [i, sum] of sums.entries()) {
          const { total, lost } = kahanAdd(k, carried[i], sum);
          k.set(sum, lost);
          k.set(carried[i], total);
        }
      });
    },
    finish() {
      for (const [i, sum] of sums.entries()) k.set(sum, f32.add(carried[i], sum));
    },
  };
}

export function emitMap(k: Emitter, problem: MapProblem, schedule: Schedule, args: MapArguments, start: Cursors): void {
  const { terms, streams } = problem;
  const ranked = interleaved(k);
  const inRanks = (sites: Site[]): Site[][] => (args.isAbreast ? [sites] : sites.map((site) => [site]));

  const compute = (index: number, known: Known, cursors: Cursors, sites: Sites): Vector => {
    const term = terms[index];
    // A constant is loaded at each use, which is cheaper than the register that would keep it.
    if (term.kind === "constant") {
      return isFloatLane(term.type)
        ? k.f32.broadcast("f32", args.constant(index))
        : k.i32.broadcast("i32", args.constant(index));
    }
    let value = known.get(index);
    if (value !== undefined) return value;
    if (term.kind === "load") {
      value = bundleOf(sites.map((site) => loadAt(k, cursors.get(term.stream) as Cursor, site)));
      if (streams[term.stream].swapsPairs) value = swapLanes(ranked, value, 1);
    } else {
      const inputs = term.inputs.map((input) => operand(input, known, cursors, sites));
      value = SCALARS[term.name].emit(
        ranked,
        inputs,
        term.inputs.map((input) => terms[input].type),
        term.type,
      );
    }
    known.set(index, value);
    return value;
  };

  const operand = (index: number, known: Known, cursors: Cursors, sites: Sites): Vector => {
    const value = compute(index, known, cursors, sites);
    return terms[index].kind === "scalar" ? narrowed(ranked, value, terms[index].type) : value;
  };

  /** Every load comes before the first store, since a result may lie over an input. */
  const store = (stores: readonly Store[], known: Known, cursors: Cursors, sites: Sites): void => {
    const values = stores.map(({ term }) => compute(term, known, cursors, sites));
    for (const [i, { stream }] of stores.entries()) {
      for (const [j, site] of sites.entries()) storeAt(k, cursors.get(stream) as Cursor, site, memberOf(values[i], j));
    }
  };

  const foldOf = (index: number): Fold => (terms[index] as { name: Fold }).name;
  const neutral = (fold: number): number => neutralOf(foldOf(fold), isFloatLane(terms[fold].type));
  const combine = (fold: number, a: Vector, b: Vector): Vector => combined(k, foldOf(fold), a, b);
  const newTotals = (pass: Pass): Vector[] =>
    pass.folds.map((fold) => (isFloatLane(terms[fold].type) ? k.f32 : k.i32).of(neutral(fold)));
  /** Where a pass's long sums are among its folds. */
  const longSums = ({ folds }: Pass): number[] =>
    [...folds.keys()].filter((i) => args.isLong && foldOf(folds[i]) === "sum" && isFloatLane(terms[folds[i]].type));

  /** Computes what each site adds to a fold. Lanes outside `live` add nothing. */
  const accumulators = (fold: number, known: Known, cursors: Cursors, sites: Sites, live?: Ints): Accumulate[] => {
    const [input] = terms[fold].inputs;
    const term = terms[input];
    const isDot = foldOf(fold) === "sum" && term.kind === "scalar" && term.name === "mul" && term.type === "f32";
    if (isDot && !live && !known.has(input)) {
      const factors = term.inputs.map((factor) => operand(factor, known, cursors, sites) as Floats);
      return sites.map((_, j) => {
        const [a, b] = factors.map((factor) => memberOf(factor, j));
        return (total) => (total ? k.f32.mulAdd(a, b, total as Floats) : k.f32.mul(a, b));
      });
    }
    const value = operand(input, known, cursors, sites);
    const counted = live ? opsFor(ranked, value).select(live, value, neutral(fold)) : value;
    return sites.map((_, j) => (total) => (total ? combine(fold, total, memberOf(counted, j)) : memberOf(counted, j)));
  };

  /** Some sites of one pass. `take` is called for each of them, with the place of each fold in the pass. */
  const visit = (
    pass: Pass,
    steady: Known,
    cursors: Cursors,
    sites: Sites,
    take: (place: number, site: Site, accumulate: Accumulate) => void,
    live?: Ints,
  ): void => {
    const known = new Map(steady);
    for (const [i, fold] of pass.folds.entries()) {
      for (const [j, accumulate] of accumulators(fold, known, cursors, sites, live).entries())
        take(i, sites[j], accumulate);
    }
    store(pass.stores, known, cursors, sites);
  };

  const forked = (cursors: Cursors, wanted: Iterable<number>): Cursors =>
    new Map([...wanted].map((stream) => [stream, fork(k, cursors.get(stream) as Cursor)]));

  /** The body gets cursors that it may move. */
  const overReducedAxes = (pass: Pass, outer: Cursors, body: (cursors: Cursors) => void, level = 0): void => {
    const cursors = forked(outer, pass.streams);
    const loop = args.reducedLoops.at(level);
    if (loop === undefined) {
      body(cursors);
      return;
    }
    k.repeat(loop.count(), () => {
      overReducedAxes(pass, cursors, body, level + 1);
      for (const [stream, { address }] of cursors) k.word.advance(address, loop.step(stream));
    });
  };

  /**
   * A pass over a row that is in the cache leaves memory idle. So the first pass prefetches the streams that only later
   * ones touch, and the second prefetches the first's next row.
   */
  const prefetchedIn = (pass: Pass): Cursor[] | undefined => {
    const { rowStep } = args;
    if (!rowStep) return undefined;
    const [first, second] = schedule.passes;
    return [...start]
      .filter(([, { spacing, isCached }]) => spacing === "adjacent" && !isCached)
      .filter(([stream]) => pass === (first.streams.includes(stream) ? second : first))
      .map(([stream, row]) => {
        const cursor = fork(k, row);
        if (pass === second) k.word.advance(cursor.address, rowStep(stream));
        return cursor;
      });
  };

  /** A round's values are combined among themselves, so each total has one step a round to wait for. */
  const foldRound = (pass: Pass, steady: Known, cursors: Cursors, sites: Site[], totals: readonly Vector[]): void => {
    const { lanes } = k.target;
    const needsMask = sites[0].lanes < lanes && pass.folds.length > 0;
    const live = needsMask
      ? k.i32.ofLanes(Array.from({ length: lanes }, (_, lane) => (lane < sites[0].lanes ? -1 : 0)))
      : undefined;
    const round: Vector[] = [];
    const take = (i: number, _site: Site, accumulate: Accumulate): void => {
      round[i] = accumulate(round[i]);
    };
    for (const rank of inRanks(sites)) visit(pass, steady, cursors, rank, take, live);
    for (const [i, fold] of pass.folds.entries()) k.set(totals[i], combine(fold, totals[i], round[i]));
  };

  /** The lanes run along a reduced axis, so each total is folded across them, and steady terms fill them all. */
  const reduceAlongLanes = (): void => {
    const steady: Known = new Map();
    for (const pass of schedule.passes) {
      for (const term of pass.steady) compute(term, steady, start, ANYWHERE);
      const totals = newTotals(pass);
      const sums = blockedSums(
        k,
        longSums(pass).map((i) => totals[i] as Floats),
      );
      overReducedAxes(pass, start, (cursors) => {
        const round = (sites: Site[]): void => {
          foldRound(pass, steady, cursors, sites, totals);
          sums.count();
        };
        walkLanes(k, args.lanesAxis, cursors.values(), round, prefetchedIn(pass));
      });
      sums.finish();
      for (const [i, fold] of pass.folds.entries()) {
        const both = (a: Vector, b: Vector): Vector => combine(fold, a, b);
        steady.set(fold, reduceLanes(k, totals[i], both));
      }
    }
    store(schedule.finalStores, steady, start, ANYWHERE);
  };

  /** Each lane has a result of its own. With nothing to reduce, this is a plain elementwise loop. */
  const reduceAcrossLanes = (): void => {
    const strip = forked(start, start.keys());
    const hoisted: Known = new Map();
    for (const [index, term] of terms.entries()) {
      const hasRoom = !args.isAbreast && schedule.passes.length === 0 && hoisted.size < MOST_HOISTED;
      const isRepeated = term.kind === "load" && strip.get(term.stream)?.spacing === "repeated";
      if (hasRoom && isRepeated) compute(index, hoisted, strip, ANYWHERE);
    }
    walkLanes(k, args.lanesAxis, strip.values(), (sites) => {
      const ranks = inRanks(sites);
      const steady = ranks.map((): Known => new Map(hoisted));
      for (const pass of schedule.passes) {
        for (const [i, rank] of ranks.entries()) for (const term of pass.steady) compute(term, steady[i], strip, rank);
        const totals = sites.map(() => newTotals(pass));
        const sums = blockedSums(
          k,
          longSums(pass).flatMap((i) => totals.map((each) => each[i] as Floats)),
        );
        const take = (i: number, { index }: Site, accumulate: Accumulate): void =>
          k.set(totals[index][i], accumulate(totals[index][i]));
        overReducedAxes(pass, strip, (cursors) => {
          for (const [i, rank] of ranks.entries()) visit(pass, steady[i], cursors, rank, take);
          sums.count();
        });
        sums.finish();
        for (const [i, rank] of ranks.entries()) {
          for (const [j, fold] of pass.folds.entries())
            steady[i].set(fold, bundleOf(rank.map(({ index }) => totals[index][j])));
        }
      }
      for (const [i, rank] of ranks.entries()) store(schedule.finalStores, steady[i], strip, rank);
    });
  };

  if (problem.reduced.at(-1)) reduceAlongLanes();
  else reduceAcrossLanes();
}
