/**
 * The grouped GEMM of a mixture of experts (ggml's `mul_mat_id`).
 *
 * routing.ts sorts the assignments by expert at run time, so that rows which share a weight share tiles, and writes a
 * table of groups. The ids are data, so one plan serves every routing, and groups range from one row to hundreds. So
 * `expertMatmul` plans an ordinary matmul for each class of sizes, from a GEMV to a GEMM. It wraps the kernels of each
 * cache block in a loop over the groups of that class, from which they take their pointers and their M.
 */

import { bytesFor, isQuantized } from "../../dtypes/layout.js";
import { at, type Emitter, type Target, type Word } from "../language/emitter.js";
import { times } from "../loops.js";
import { precisionOf } from "../precision.js";
import { type Call, offsetBy, type Pointer, resolvePointer, splitRange, taskCount, type Work } from "../task.js";
import { type CacheBlock, cacheBlocks } from "./blocking.js";
import type { Matrix } from "./pack.js";
import { GROUP, groupCountFor, MAX_GROUP_ROWS } from "./routing.js";
import { chooseStrategy, estimateCost, type Gemm, type MatmulProblem } from "./strategy.js";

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
  /** The table of groups from `route`. */
  readonly groups: Pointer;
  /** Dense `[rows, columns]`. */
  readonly out: Pointer;
}

/** Calls are planned on placeholder regions, so that `groupedCall` can tell them apart. `AHEAD` is the next group's B. */
const [A, B, OUT, AHEAD] = times(4, (region): Pointer => ({ region, offset: 0 }));

/** The tallest tile of a GEMV. Each height is a kernel to generate, and taller ones gain little. */
const GEMV_TILE_ROWS = 4;
/** Up to this many assignments, or this share of the experts, are likely those of one token, and share no expert. */
const ONE_TOKEN = { assignments: 8, share: 1 / 8 };
/** A group's first rows prefetch the next group's weights, an equal part each. */
const LOOKAHEAD_ROWS = 12;

/** How groups of `least` to `most` rows are multiplied. */
interface SizeClass {
  readonly least: number;
  readonly most: number;
  readonly gemm: Gemm;
  /** Of its tiles, descending to 1. */
  readonly heights: readonly number[];
}

/** Every `stride`-th group from `first`. The table ends with empty groups, and a popular expert's are adjacent. */
interface GroupSet {
  readonly first: Pointer;
  readonly count: number;
  readonly stride: number;
}

export function expertMatmul(target: Target, problem: ExpertProblem, threads: number): Work {
  const { rows, experts, columns } = problem;
  const groupCount = groupCountFor(rows, experts);
  const classes = sizeClasses(target, problem);
  const averageRows = Math.min(MAX_GROUP_ROWS, Math.ceil(rows / experts));
  const typical = classes.find(({ most }) => averageRows <= most) as SizeClass;
  const cost = (rows / averageRows) * estimateCost(typical.gemm, averageRows, columns);
  const wanted = taskCount(cost, threads);

  // A task takes one cache block from as many groups as it can, so that its time hardly depends on the routing.
  const { strategy } = classes[classes.length - 1].gemm;
  const parts = Math.max(Math.ceil(columns / strategy.blockColumns), Math.ceil(wanted / groupCount));
  const ranges = splitRange(columns, parts, Math.max(...classes.map(({ gemm }) => gemm.strategy.columnAlignment)));
  const stride = Math.min(groupCount, Math.ceil(wanted / ranges.length));

  let scratchBytes = 0;
  const tasks = ranges.flatMap((range) => {
    const calls = classes.flatMap((sizes) =>
      cacheBlocks(sizes.gemm, [{ start: 0, length: 1 }], range).map((block) => {
        scratchBytes = Math.max(scratchBytes, block.scratchBytes);
        return groupedCall(problem, sizes, block);
      }),
    );
    return times(stride, (start) => {
      const first = offsetBy(problem.groups, start * GROUP.bytes);
      const set = { first, count: Math.ceil((groupCount - start) / stride), stride };
      return { calls: calls.map((call) => call(set)), cost: (cost * range.length) / columns / stride };
    });
  });
  return { tasks, scratchBytes };
}

function sizeClasses(target: Target, { rows, experts, columns, depth, b }: ExpertProblem): SizeClass[] {
  const sizeClass = (least: number, most: number, plannedRows: number): SizeClass => {
    const problem: MatmulProblem = {
      batch: [1],
      rows: plannedRows,
      columns,
      depth,
      a: { dtype: "f32", pointer: A, strides: [0, isQuantized(b.dtype) && !b.transposeB ? 1 : depth, 1] },
      b: { ...b, pointer: B },
      out: OUT,
    };
    const gemm = { target, problem, strategy: chooseStrategy(target, problem) };
    const tallest = gemm.strategy.tile.rows;
    const heights = plannedRows > GEMV_TILE_ROWS ? halvings(tallest) : times(tallest, (less) => tallest - less);
    return { least, most, gemm, heights };
  };
  if (rows <= Math.max(ONE_TOKEN.assignments, experts * ONE_TOKEN.share)) return [sizeClass(1, MAX_GROUP_ROWS, 1)];
  const { maxGemvRows } = target.tuning;
  const gemmRows = Math.max(maxGemvRows + 1, Math.min(MAX_GROUP_ROWS, Math.ceil(rows / experts)));
  return [
    sizeClass(1, 1, 1),
    sizeClass(2, maxGemvRows, GEMV_TILE_ROWS),
    sizeClass(maxGemvRows + 1, MAX_GROUP_ROWS, gemmRows),
  ];
}

/** The full tile height, and then descending powers of two, which cover any remainder. */
function halvings(tallest: number): number[] {
  return [tallest, ...times(Math.ceil(Math.log2(tallest)), (power) => 2 ** power).reverse()];
}

/** One call that multiplies each group of a class by its expert's cache block. Tiles of each height take what they can. */
function groupedCall(problem: ExpertProblem, sizes: SizeClass, block: CacheBlock): (set: GroupSet) => Call {
  const { gemm, heights, least, most } = sizes;
  const { b, columns } = problem;
  const ahead = block.stored && {
    pointer: offsetBy(AHEAD, block.stored.pointer.offset),
    rowBytes: Math.ceil(block.stored.bytes / LOOKAHEAD_ROWS),
  };
  const phases = [block.packCalls, ...heights.map((length) => block.multiply({ start: 0, length }, undefined, ahead))];
  const inner = phases.flat();
  const bases = [problem.a, b.pointer, problem.out, b.pointer];
  const innerArgs = inner.flatMap(({ args }) => args);
  const regions = innerArgs.map((arg) => (typeof arg === "number" ? undefined : arg.region));
  const resolved = innerArgs.map((arg) => (typeof arg === "number" ? arg : resolvePointer(bases, arg)));
  const values = {
    rowStep: gemm.problem.a.strides[1] * gemm.strategy.activationBytes,
    expertStep: bytesFor(b.dtype, b.strides[0]),
    outStep: columns * precisionOf(gemm.target, b.dtype).bytes,
    aheadStep: ahead?.rowBytes ?? 0,
  };
  const names = [...Object.keys(values), "first", "count", "groupStep"];

  const emit = (k: Emitter): void => {
    const value = (name: keyof typeof values | "first" | "count" | "groupStep"): Word =>
      k.argument(regions.length + names.indexOf(name));
    const multiply = (group: Word, next: Word): void => {
      const field = (of: Word, name: "expert" | "first" | "rows"): Word => k.word.load(at(of, GROUP[name]));
      const done = k.word.of(0);
      const shifts = [
        (): Word => k.word.mul(k.word.add(field(group, "first"), done), value("rowStep")),
        (): Word => k.word.mul(field(group, "expert"), value("expertStep")),
        (): Word => k.word.mul(k.word.add(field(group, "first"), done), value("outStep")),
        (): Word => {
          const part = k.word.min(done, Math.max(0, LOOKAHEAD_ROWS - heights[0]));
          return k.word.add(
            k.word.mul(field(next, "expert"), value("expertStep")),
            k.word.mul(part, value("aheadStep")),
          );
        },
      ];
      let start = 0;
      const emitCall = ({ kernel, args }: Call): void => {
        const first = start;
        const argument = (index: number): Word => {
          const [given, region] = [k.argument(first + index), regions[first + index]];
          return region === undefined ? given : k.word.add(given, shifts[region]());
        };
        kernel.emit({ ...k, argument, argumentAddress: (index) => k.argumentAddress(first + index) });
        start += args.length;
      };
      const [packCalls, ...tiles] = phases;
      packCalls.forEach(emitCall);
      for (const [index, height] of heights.entries()) {
        const left = (): Word => k.word.sub(field(group, "rows"), done);
        k.repeat(left(), () =>
          k.when([left(), "ge", height], () => {
            tiles[index].forEach(emitCall);
            k.word.advance(done, height);
          }),
        );
      }
    };
    forEachGroup(k, { first: value("first"), count: value("count"), step: () => value("groupStep") }, sizes, multiply);
  };
  const key = `groups of ${least}-${most} by ${heights} on ${regions.join("")}: ${inner.map(({ kernel }) => kernel.key)}`;
  const kernel = { key, emit };
  return ({ first, count, stride }) => ({
    kernel,
    args: [...resolved, ...Object.values(values), first, count, stride * GROUP.bytes],
  });
}

/** Runs `body` on each group of the class, one step late, so that it knows the next. The last is its own next. */
function forEachGroup(
  k: Emitter,
  { first, count, step }: { first: Word; count: Word; step: () => Word },
  { least, most }: SizeClass,
  body: (group: Word, next: Word) => void,
): void {
  const [cursor, waiting, next] = times(3, () => k.word.of(first));
  const [left, isWaiting] = [k.word.of(count), k.word.of(0)];
  k.repeat(k.word.add(count, 1), () => {
    const isDue = k.word.of(1);
    k.when([left, "gt", 0], () => {
      const rows = k.word.load(at(cursor, GROUP.rows));
      k.when([rows, "lt", least], () => k.set(isDue, 0));
      k.when([rows, "gt", most], () => k.set(isDue, 0));
      k.when([isDue, "ne", 0], () => k.set(next, cursor));
    });
    k.when([isDue, "ne", 0], () => {
      k.when([isWaiting, "ne", 0], () => body(waiting, next));
      k.set(waiting, next);
      k.set(isWaiting, 1);
    });
    k.word.advance(cursor, step());
    k.word.advance(left, -1);
  });
}
