// Gathers and scatters rows by index: getRows, setRows and addRows on unquantised tables. It loops over the batch and
// the indices, checks each index, and copies or adds that row with the lanes along it.
import { bytesFor, elementCount } from "../../dtypes/layout.js";
import { at, type Target, type Word } from "../language/emitter.js";
import { induction, nestCall, pointerLoop } from "../loops.js";
import { boxSize, splitBox, taskCount, type Work } from "../task.js";
import {
  accessPattern,
  type Cursor,
  emitInnerLoop,
  fork,
  loadAt,
  pointerAt,
  storeAt,
  tripCounts,
  type VectorSlot,
} from "./cursors.js";
import { convert, opsOf } from "./elementwise64.js";
import { interleaved } from "./interleave.js";
import type { MapOperand } from "./problem.js";

/** Each operand has a stride for every axis of the shape. */
export interface RowsProblem {
  readonly action: "get" | "set" | "add";
  /** `[...batch, count, width]` */
  readonly shape: readonly number[];
  /** Its stride along `count` is 0. */
  readonly table: MapOperand;
  readonly rows: number;
  readonly rowStride: number;
  readonly indices: MapOperand;
  readonly values: MapOperand;
}

const UNROLL = 2;
const ELEMENT_COST = 0.25;
const ROW_COST = { narrow: 1, wide: 5 };

/** A bad index fails the run. */
export function rowsWork(target: Target, problem: RowsProblem, threads: number): Work {
  const { action, shape, table, indices, values } = problem;
  const operands = [table, indices, values];
  const last = shape.length - 1;
  const patterns = operands.map((operand) => accessPattern(target, operand));
  const elementCost = ELEMENT_COST + ROW_COST[shape[last] < target.lanes ? "narrow" : "wide"] / shape[last];
  // Writes to one row must stay in order, so a scatter never splits the indices among tasks.
  const grains = shape.map((extent, axis) =>
    axis === last ? 4 * target.lanes : axis === last - 1 && action !== "get" ? extent : 1,
  );

  const tasks = splitBox(shape, taskCount(elementCount(shape) * elementCost, threads), grains).map((box) => {
    const tail = box[last].length % target.lanes;
    // A row of less than a vector, as in `gather`, needs no loop.
    const isNarrow = tail === box[last].length;
    const stepsAlong = (axis: number): number[] => operands.map(({ dtype, strides }) => bytesFor(dtype, strides[axis]));
    const [tableStep, , valuesStep] = stepsAlong(last);
    const [, indexStep, listStep] = stepsAlong(last - 1);
    const call = nestCall({
      key: `${action} rows ${table.dtype} ${values.dtype} ${patterns} tail=${tail} narrow=${isNarrow}`,
      pointers: operands.map((operand) => pointerAt(operand, box)),
      loops: box.slice(0, last - 1).map((range, axis) => ({ count: range.length, steps: stepsAlong(axis) })),
      values: {
        ...tripCounts(box[last].length, target.lanes, UNROLL),
        count: box[last - 1].length,
        indexStep,
        listStep,
        rows: problem.rows,
        rowStep: bytesFor(table.dtype, problem.rowStride),
        tableStep,
        valuesStep,
      },
      body(emitter, [tableAt, firstIndex, firstValues], value) {
        const k = interleaved(emitter);
        const [rows, rowStep] = [value("rows"), value("rowStep")];
        const cursor = (operand: 0 | 2, address: Word, step: "tableStep" | "valuesStep"): Cursor => {
          const pattern = patterns[operand];
          const stride = pattern === "strided" ? value(step) : undefined;
          return fork(k, { dtype: operands[operand].dtype, pattern, address, stride });
        };
        const lists = [induction(firstIndex, value("indexStep")), induction(firstValues, value("listStep"))];
        pointerLoop(k, value("count"), lists, ([indexAt, valuesAt]) => {
          const index = k.word.load(at(indexAt));
          k.when([index, "lt", 0], () => k.fail(index));
          k.when([index, "ge", rows], () => k.fail(index));
          const row = cursor(0, k.word.add(tableAt, k.word.mul(index, rowStep)), "tableStep");
          const list = cursor(2, valuesAt, "valuesStep");
          const [from, to] = action === "get" ? [row, list] : [list, row];
          const move = (slots: VectorSlot[]): void => {
            for (const slot of slots) {
              const element = convert(k, loadAt(k, from, slot), from.dtype, to.dtype);
              // A true mask is -1, so the least of two is their union.
              const add = opsOf(k, element)[to.dtype === "bool" ? "min" : "add"];
              storeAt(k, to, slot, action === "add" ? add(element, loadAt(k, to, slot)) : element);
            }
          };
          const loop = { unroll: UNROLL, tail, trips: () => value("trips"), remainder: () => value("remainder") };
          if (isNarrow) move([{ index: 0, lanes: tail }]);
          else emitInnerLoop(k, loop, [from, to], move);
        });
      },
    });
    return { calls: [call], cost: boxSize(box) * elementCost };
  });
  return { tasks, scratchBytes: 0 };
}
