import { bytesFor, elementCount } from "../../dtypes/layout.js";
import { at, type Target, type Word } from "../language/emitter.js";
import { nestCall } from "../loops.js";
import { splitBox, taskCount, type Work } from "../task.js";
import { type Cursor, extentValues, fork, loadAt, pointerAt, spacingOf, storeAt, walkLanes } from "./cursors.js";
import type { Stream } from "./problem.js";
import { converted, opsFor } from "./scalars.js";

/** Moves rows between a table and a list of values. Every stream has a stride for each axis of the shape. */
export interface RowsProblem {
  readonly action: "get" | "set" | "add";
  /** `[...batch, count, width]` */
  readonly shape: readonly number[];
  /** Its stride along `count` is 0. */
  readonly table: Stream;
  readonly rows: number;
  readonly rowStride: number;
  readonly indices: Stream;
  readonly values: Stream;
}

const UNROLL = 2;
const ELEMENT_COST = 0.25;
const ROW_COST = 5;

/** A bad index fails the run. */
export function rowsWork(target: Target, problem: RowsProblem, threads: number): Work {
  const { action, shape, table, indices, values } = problem;
  const streams = [table, indices, values];
  const last = shape.length - 1;
  const spacings = streams.map(({ type, strides }) => spacingOf(target, type, strides[last]));
  const elementCost = ELEMENT_COST + ROW_COST / shape[last];
  // Writes to one row must stay in order, so the list of indices is never cut for them.
  const grains = shape.map((extent, axis) =>
    axis === last ? 4 * target.lanes : axis === last - 1 && action !== "get" ? extent : 1,
  );

  const tasks = splitBox(shape, taskCount(elementCount(shape) * elementCost, threads), grains).map((box) => {
    const tail = box[last].length % target.lanes;
    const stepsAlong = (axis: number): number[] => streams.map(({ type, strides }) => bytesFor(type, strides[axis]));
    const [tableStep, , valuesStep] = stepsAlong(last);
    const call = nestCall({
      key: `${action} rows ${table.type} ${values.type} ${spacings} tail=${tail}`,
      pointers: streams.map((stream) => pointerAt(stream, box)),
      loops: box.slice(0, last).map((range, axis) => ({ count: range.length, steps: stepsAlong(axis) })),
      values: {
        ...extentValues(box[last].length, target.lanes, UNROLL),
        rows: problem.rows,
        rowStep: bytesFor(table.type, problem.rowStride),
        tableStep,
        valuesStep,
      },
      body(k, [tableAt, indexAt, valuesAt], value) {
        const index = k.word.load(at(indexAt));
        k.when([index, "lt", 0], () => k.fail(index));
        k.when([index, "ge", value("rows")], () => k.fail(index));
        const cursor = (stream: 0 | 2, address: Word, step: "tableStep" | "valuesStep"): Cursor => {
          const spacing = spacings[stream];
          return fork(k, {
            type: streams[stream].type,
            spacing,
            address,
            stride: spacing === "strided" ? value(step) : undefined,
          });
        };
        const row = cursor(0, k.word.add(tableAt, k.word.mul(index, value("rowStep"))), "tableStep");
        const list = cursor(2, valuesAt, "valuesStep");
        const [from, to] = action === "get" ? [row, list] : [list, row];
        const extent = { unroll: UNROLL, tail, runs: () => value("runs"), singles: () => value("singles") };
        walkLanes(k, extent, [from, to], (sites) => {
          for (const site of sites) {
            const moved = converted(k, loadAt(k, from, site), from.type, to.type);
            storeAt(k, to, site, action === "add" ? opsFor(k, moved).add(moved, loadAt(k, to, site)) : moved);
          }
        });
      },
    });
    return { calls: [call], cost: elementCount(box.map((range) => range.length)) * elementCost };
  });
  return { tasks, scratchBytes: 0 };
}
