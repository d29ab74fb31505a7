// Sorts the uses of experts at run time, so that the rows which share a weight can share tiles.

import { bytesFor, isQuantized } from "../../dtypes/layout.js";
import { at, type Emitter, type Target, type Word } from "../language/emitter.js";
import { times } from "../loops.js";
import { type Call, type Kernel, offsetBy, type Pointer, splitBox, taskCount, type Work } from "../task.js";
import { blocksOf, itemCost } from "./plan.js";
import type { MatmulProblem, Matrix } from "./problem.js";
import { chooseMethod } from "./strategy.js";

/** Adjacent sorted rows that go to one expert. These are the byte offsets of its i32 fields. */
export const GROUP = { expert: 0, first: 4, rows: 8, bytes: 12 };
/** A popular expert's rows make several groups, so that no task grows long whatever the ids are. */
const LARGEST_GROUP = 192;
const USE_COST = 5;

/** A table of i32, with where its parts start. */
export interface Routes {
  /** For each sorted row, the row of activations that it is. */
  readonly sources: number;
  /** For each use, its sorted row. */
  readonly places: number;
  readonly groups: number;
  /** Enough for any ids. Those left over have no rows. */
  readonly groupCount: number;
  readonly length: number;
}

export function routesFor(uses: number, experts: number): Routes {
  const busy = Math.min(uses, experts);
  const groupCount = busy + Math.floor((uses - busy) / LARGEST_GROUP);
  return { sources: 0, places: uses, groups: 2 * uses, groupCount, length: 2 * uses + (groupCount * GROUP.bytes) / 4 };
}

export interface Routing {
  /** Dense i32 `[rows, usesEach]`, all in range. */
  readonly ids: Pointer;
  readonly rows: number;
  readonly usesEach: number;
  readonly experts: number;
  readonly out: Pointer;
}

export function route({ ids, rows, usesEach, experts, out }: Routing): Work {
  const { sources, places, groups, groupCount } = routesFor(rows * usesEach, experts);
  const parts = [sources, places, groups].map((start) => offsetBy(out, start * 4));
  const call = { kernel: countingSort, args: [ids, rows, usesEach, experts, ...parts, groupCount] };
  return { tasks: [{ calls: [call], cost: (rows * usesEach + experts) * USE_COST }], scratchBytes: experts * 4 };
}

function walk(k: Emitter, start: Word, count: Word, step: number, visit: (item: Word) => void): void {
  const item = k.word.of(start);
  k.repeat(count, () => {
    visit(item);
    k.word.advance(item, step);
  });
}

/** Scratch memory holds a counter for each expert: first of its uses, and then of its next sorted row. */
const countingSort: Kernel = {
  key: "route to experts",
  emit(k) {
    const [ids, rows, usesEach, experts, sources, places, groups, groupCount] = times(8, (index) => k.argument(index));
    const element = (list: Word, index: Word): Word => k.word.add(list, k.word.mul(index, 4));
    const countUse = (id: Word): Word => {
      const counter = at(element(k.scratch, k.word.load(at(id))));
      const before = k.word.load(counter);
      k.word.store(counter, k.word.add(before, 1));
      return before;
    };
    walk(k, k.scratch, experts, 4, (counter) => k.word.store(at(counter), k.word.of(0)));
    walk(k, groups, groupCount, GROUP.bytes, (group) => k.word.store(at(group, GROUP.rows), k.word.of(0)));
    walk(k, ids, k.word.mul(rows, usesEach), 4, countUse);

    const [expert, first, row] = times(3, () => k.word.of(0));
    walk(k, k.scratch, experts, 4, (counter) => {
      const left = k.word.load(at(counter));
      k.word.store(at(counter), first);
      k.repeat(left, () =>
        k.when([left, "gt", 0], () => {
          const taken = k.word.min(left, LARGEST_GROUP);
          k.word.store(at(groups, GROUP.expert), expert);
          k.word.store(at(groups, GROUP.first), first);
          k.word.store(at(groups, GROUP.rows), taken);
          k.word.advance(groups, GROUP.bytes);
          k.word.advance(first, taken);
          k.set(left, k.word.sub(left, taken));
        }),
      );
      k.word.advance(expert, 1);
    });

    k.repeat(rows, () => {
      k.repeat(usesEach, () => {
        const place = countUse(ids);
        k.word.store(at(places), place);
        k.word.store(at(element(sources, place)), row);
        for (const cursor of [ids, places]) k.word.advance(cursor, 4);
      });
      k.word.advance(row, 1);
    });
  },
};

// Products by experts are an ordinary product's calls, with pointers and row counts taken from a group at run time.

/** Each sorted row times the expert of its group. No extent is zero. */
export interface ExpertProblem {
  readonly rows: number;
  readonly experts: number;
  readonly columns: number;
  readonly depth: number;
  /** Dense rows: f32, or the output of `quantizeActivations` where `b` is quantised. */
  readonly a: Pointer;
  /** `[experts, columns, depth]` */
  readonly b: Matrix;
  /** The output of `route`. */
  readonly routes: Pointer;
  /** Dense f32 `[rows, columns]`. */
  readonly out: Pointer;
}

/** Calls are planned on these stand-ins for regions, which tell the operands' pointers apart. */
const [A, B, OUT] = times(3, (region): Pointer => ({ region, offset: 0 }));

/** Where an operand starts, and the bytes from one row (or, for `b`, one expert) to the next. */
interface Operand {
  readonly pointer: Pointer;
  readonly step: number;
}

export function expertMatmul(target: Target, given: ExpertProblem, threads: number): Work {
  const { experts, columns, depth, b } = given;
  const { groups, groupCount } = routesFor(given.rows, experts);
  const rows = Math.ceil(given.rows / experts);
  const typical: MatmulProblem = {
    batch: [1],
    rows,
    columns,
    depth,
    a: { dtype: "f32", pointer: A, strides: [0, isQuantized(b.dtype) ? 1 : depth, 1] },
    b: { ...b, pointer: B },
    out: OUT,
  };
  const method = chooseMethod(target, typical);
  const operands = [
    { pointer: given.a, step: typical.a.strides[1] * method.activationBytes },
    { pointer: b.pointer, step: bytesFor(b.dtype, b.strides[0]) },
    { pointer: given.out, step: columns * 4 },
  ];
  const heights = tileHeights(method.tile.rows);
  const cost = (count: number, width: number): number => count * itemCost(target, typical, method, rows, width);
  const pieces = taskCount(cost(groupCount, columns), threads);

  let scratchBytes = 0;
  const tasks = splitBox([groupCount, columns], pieces, [1, method.tile.columns]).map(([share, columnRange]) => {
    const calls = blocksOf(target, typical, method, [{ start: 0, length: 1 }], columnRange).flatMap((block) => {
      scratchBytes = Math.max(scratchBytes, block.scratchBytes);
      const tiles = heights.flatMap((length, index) =>
        block.multiply({ start: 0, length }).map((call) => routed(call, operands, heights.slice(0, index + 1))),
      );
      return [...block.staging.map((call) => routed(call, operands, [])), ...tiles];
    });
    const forGroup = (index: number): Call[] => {
      const group = offsetBy(given.routes, groups * 4 + (share.start + index) * GROUP.bytes);
      return calls.map(({ kernel, args }) => ({ kernel, args: [...args, group] }));
    };
    return { calls: times(share.length, forGroup).flat(), cost: cost(share.length, columnRange.length) };
  });
  return { tasks, scratchBytes };
}

/** The tallest, and then the powers of two that cover whatever it leaves. */
function tileHeights(tallest: number): number[] {
  return [tallest, ...times(Math.ceil(Math.log2(tallest)), (power) => 2 ** power).reverse()];
}

/**
 * A call that lacks its last argument, a group. Tiles of each height in turn take what they can of the group's rows,
 * and the call is made for each tile of the last height. Without heights, it is made once if there are any rows.
 */
function routed({ kernel, args }: Call, operands: readonly Operand[], heights: readonly number[]): Call {
  const regions = args.map((arg) => (typeof arg === "number" ? undefined : arg.region));
  const emit = (k: Emitter): void => {
    const group = k.argument(args.length + operands.length);
    const [expert, row, left] = [GROUP.expert, GROUP.first, GROUP.rows].map((field) => k.word.load(at(group, field)));
    const argument = (index: number): Word => {
      const region = regions[index];
      if (region === undefined) return k.argument(index);
      const shift = k.word.mul(region === B.region ? expert : row, k.argument(args.length + region));
      return k.word.add(k.argument(index), shift);
    };
    const call = (): void => kernel.emit({ ...k, argument });
    if (heights.length === 0) k.when([left, "gt", 0], call);
    for (const [index, height] of heights.entries()) {
      k.repeat(left, () =>
        k.when([left, "ge", height], () => {
          if (index === heights.length - 1) call();
          k.word.advance(row, height);
          k.word.advance(left, -height);
        }),
      );
    }
  };
  const placed = args.map((arg) =>
    typeof arg === "number" ? arg : offsetBy(operands[arg.region].pointer, arg.offset),
  );
  return {
    kernel: { key: `routed by ${heights}: ${kernel.key}`, emit },
    args: [...placed, ...operands.map(({ step }) => step)],
  };
}
