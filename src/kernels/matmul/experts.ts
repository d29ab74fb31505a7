// Products by experts are an ordinary product's calls, with pointers and row counts taken from a group at run time.
import { bytesFor, isQuantized } from "../../dtypes/layout.js";
import { at, type Emitter, type Target, type Word } from "../language/emitter.js";
import { times } from "../loops.js";
import { type Call, offsetBy, type Pointer, splitBox, taskCount, type Work } from "../task.js";
import { chooseMethod } from "./method.js";
import { blocksOf, itemCost } from "./plan.js";
import type { MatmulProblem, Matrix } from "./problem.js";
import { GROUP, routesFor } from "./routes.js";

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
