/**
 * The grouped GEMM of a mixture of experts (ggml's `mul_mat_id`). An assignment is one token with one of its top-k
 * experts.
 *
 * `route` sorts the assignments by expert at run time, so that rows which share a weight share tiles, and writes a
 * table of groups. `expertMatmul` plans an ordinary matmul for a group of average size, and wraps its kernels to take
 * their pointers and their M from a group. The ids are data, so one plan serves every routing.
 */

import { bytesFor, isQuantized } from "../../dtypes/layout.js";
import { at, type Emitter, type Target, type Word } from "../language/emitter.js";
import { pointerLoop, times } from "../loops.js";
import { precisionOf } from "../precision.js";
import { type Call, type Kernel, offsetBy, type Pointer, splitBox, taskCount, type Work } from "../task.js";
import { cacheBlocks } from "./blocking.js";
import type { Matrix } from "./pack.js";
import { chooseStrategy, estimateCost, type MatmulProblem } from "./strategy.js";

/** A group is a run of sorted rows for one expert. These are the byte offsets of its i32 fields, and its size. */
const GROUP = { expert: 0, first: 4, rows: 8, bytes: 12 };
/** A popular expert's rows make several groups, so that no ids make a task long. */
const MAX_GROUP_ROWS = 384;
/** In nanoseconds. */
const COST_PER_ASSIGNMENT = 5;

/** The layout of the routing table: where each section starts, in i32 elements. */
interface Routes {
  /** For each sorted row, its row of A. */
  readonly sources: number;
  /** For each assignment, its sorted row. */
  readonly positions: number;
  /** For each expert, its first sorted row; and then the number of rows. */
  readonly starts: number;
  readonly groups: number;
  /** Enough for any ids. Unused groups have no rows. */
  readonly groupCount: number;
  readonly length: number;
}

export function routesFor(assignments: number, experts: number): Routes {
  const activeExperts = Math.min(assignments, experts);
  const groupCount = activeExperts + Math.floor((assignments - activeExperts) / MAX_GROUP_ROWS);
  const groups = 2 * assignments + experts + 1;
  return {
    sources: 0,
    positions: assignments,
    starts: 2 * assignments,
    groups,
    groupCount,
    length: groups + (groupCount * GROUP.bytes) / 4,
  };
}

interface RouteProblem {
  /** Dense i32 `[rows, topK]`, all in range. */
  readonly ids: Pointer;
  readonly rows: number;
  readonly topK: number;
  readonly experts: number;
  readonly out: Pointer;
}

export function route({ ids, rows, topK, experts, out }: RouteProblem): Work {
  const { sources, positions, starts, groups, groupCount } = routesFor(rows * topK, experts);
  const parts = [sources, positions, starts, groups].map((start) => offsetBy(out, start * 4));
  const call = { kernel: countingSort, args: [ids, rows, topK, experts, ...parts, groupCount] };
  return { tasks: [{ calls: [call], cost: (rows * topK + experts) * COST_PER_ASSIGNMENT }], scratchBytes: experts * 4 };
}

/** Scratch memory holds a counter for each expert: first its number of assignments, and then its next sorted row. */
const countingSort: Kernel = {
  key: "route to experts",
  emit(k) {
    const [ids, rows, topK, experts, sources, positions, starts, groups, groupCount] = times(9, (index) =>
      k.argument(index),
    );
    const element = (list: Word, index: Word): Word => k.word.add(list, k.word.mul(index, 4));
    const countAssignment = (id: Word): Word => {
      const counter = at(element(k.scratch, k.word.load(at(id))));
      const before = k.word.load(counter);
      k.word.store(counter, k.word.add(before, 1));
      return before;
    };
    pointerLoop(k, experts, [[k.scratch, 4]], ([counter]) => k.word.store(at(counter), k.word.of(0)));
    pointerLoop(k, groupCount, [[groups, GROUP.bytes]], ([group]) => k.word.store(at(group, GROUP.rows), k.word.of(0)));
    pointerLoop(k, k.word.mul(rows, topK), [[ids, 4]], ([id]) => countAssignment(id));

    const [expert, first, row] = times(3, () => k.word.of(0));
    pointerLoop(k, experts, [[k.scratch, 4]], ([counter]) => {
      const left = k.word.load(at(counter));
      k.word.store(at(counter), first);
      k.word.store(at(element(starts, expert)), first);
      k.repeat(left, () =>
        k.when([left, "gt", 0], () => {
          const taken = k.word.min(left, MAX_GROUP_ROWS);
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

    k.word.store(at(element(starts, expert)), first);

    k.repeat(rows, () => {
      k.repeat(topK, () => {
        const position = countAssignment(ids);
        k.word.store(at(positions), position);
        k.word.store(at(element(sources, position)), row);
        for (const cursor of [ids, positions]) k.word.advance(cursor, 4);
      });
      k.word.advance(row, 1);
    });
  },
};

/** Multiplies each sorted row by the expert of its group. No extent is zero. */
interface ExpertProblem {
  readonly rows: number;
  readonly experts: number;
  readonly columns: number;
  readonly depth: number;
  /** Dense rows: f32 (f64 if `b` is), or the output of `quantizeActivations` where `b` is quantised along K. */
  readonly a: Pointer;
  /** `[experts, columns, depth]` */
  readonly b: Matrix;
  /** The output of `route`. */
  readonly routes: Pointer;
  /** Dense `[rows, columns]`. */
  readonly out: Pointer;
}

/** Calls are planned on placeholder regions, so that `groupedCall` can tell A, B and C apart. */
const [A, B, OUT] = times(3, (region): Pointer => ({ region, offset: 0 }));

/** Where an operand starts, and the bytes from one row (for B, one expert) to the next. */
interface GroupedOperand {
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
    a: { dtype: "f32", pointer: A, strides: [0, isQuantized(b.dtype) && !b.transposeB ? 1 : depth, 1] },
    b: { ...b, pointer: B },
    out: OUT,
  };
  const strategy = chooseStrategy(target, typical);
  const gemm = { target, problem: typical, strategy };
  const operands = [
    { pointer: given.a, step: typical.a.strides[1] * strategy.activationBytes },
    { pointer: b.pointer, step: bytesFor(b.dtype, b.strides[0]) },
    { pointer: given.out, step: columns * precisionOf(target, b.dtype).bytes },
  ];
  const heights = tileHeights(strategy.tile.rows);
  const cost = (count: number, width: number): number => count * estimateCost(gemm, rows, width);
  // The last groups are usually empty, so the others need smaller tasks to keep every thread busy.
  const usedGroups = Math.min(groupCount, experts * Math.ceil(rows / MAX_GROUP_ROWS));
  const wanted = Math.floor((taskCount(cost(groupCount, columns), threads) * groupCount) / usedGroups);

  let scratchBytes = 0;
  const tasks = splitBox([groupCount, columns], wanted, [1, strategy.columnAlignment]).map(
    ([groupRange, columnRange]) => {
      const calls = cacheBlocks(gemm, [{ start: 0, length: 1 }], columnRange).flatMap((block) => {
        scratchBytes = Math.max(scratchBytes, block.scratchBytes);
        const tiles = heights.flatMap((length, index) =>
          block.multiply({ start: 0, length }).map((call) => groupedCall(call, operands, heights.slice(0, index + 1))),
        );
        return [...block.packCalls.map((call) => groupedCall(call, operands, [])), ...tiles];
      });
      const forGroup = (index: number): Call[] => {
        const group = offsetBy(given.routes, groups * 4 + (groupRange.start + index) * GROUP.bytes);
        return calls.map(({ kernel, args }) => ({ kernel, args: [...args, group] }));
      };
      return { calls: times(groupRange.length, forGroup).flat(), cost: cost(groupRange.length, columnRange.length) };
    },
  );
  return { tasks, scratchBytes };
}

/** The full tile height, and then descending powers of two, which cover any remainder. */
function tileHeights(tallest: number): number[] {
  return [tallest, ...times(Math.ceil(Math.log2(tallest)), (power) => 2 ** power).reverse()];
}

/**
 * Wraps a call to run on one group, whose address the caller appends as the last argument. Tiles of each height in turn
 * take what they can of the group's rows, and the wrapped kernel runs on those of the last height. Without heights, it
 * runs once if the group has any rows.
 */
function groupedCall({ kernel, args }: Call, operands: readonly GroupedOperand[], heights: readonly number[]): Call {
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
  const resolved = args.map((arg) =>
    typeof arg === "number" ? arg : offsetBy(operands[arg.region].pointer, arg.offset),
  );
  return {
    kernel: { key: `grouped by ${heights} on ${regions.join("")}: ${kernel.key}`, emit },
    args: [...resolved, ...operands.map(({ step }) => step)],
  };
}
