// Gathers and scatters rows by index: getRows, setRows and addRows on unquantised tables. It loops over the batch and
// the indices, checks each index, and copies or adds that row with the lanes along it.
import { bytesFor, elementCount } from "../../dtypes/layout.js";
import { at, type Emitter, type Target, type Word } from "../language/emitter.js";
import { induction, nestCall, pointerLoop, unrolledLoop } from "../loops.js";
import { reduceLanes } from "../math.js";
import { boxSize, splitBox, taskCount, type Work } from "../task.js";
import {
  accessPattern,
  type Cursor,
  emitInnerLoop,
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
/** A contiguous list of this many narrow rows is bounds-checked first, by vectors, so that its loop has no branch. */
const LONG_LIST = 32;
const LIST_UNROLL = 4;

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
    const checksFirst = isNarrow && indexStep === 4 && box[last - 1].length >= LONG_LIST;
    const call = nestCall({
      key: `${action} rows ${table.dtype} ${values.dtype} ${patterns} tail=${tail} narrow=${isNarrow} ${checksFirst}`,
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
          return { dtype: operands[operand].dtype, pattern, address, stride };
        };
        const moveRow = (index: Word, valuesAt: Word): void => {
          const row = cursor(0, k.word.add(tableAt, k.word.mul(index, rowStep)), "tableStep");
          const list = cursor(2, isNarrow ? valuesAt : k.word.of(valuesAt), "valuesStep");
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
        };
        if (checksFirst) checkList(emitter, firstIndex, value("count"), rows);
        const [indexAt, valuesAt] = [k.word.of(firstIndex), k.word.of(firstValues)];
        const [nextIndex, nextValues] = [checksFirst ? 4 : value("indexStep"), value("listStep")];
        const moveRows = (count: number): void => {
          for (let i = 0; i < count; i++) {
            const index = k.word.load(at(indexAt));
            if (!checksFirst) checkRange(k, index, index, rows);
            moveRow(index, valuesAt);
            k.word.advance(indexAt, nextIndex);
            k.word.advance(valuesAt, nextValues);
          }
        };
        if (checksFirst) unrolledLoop(k, value("count"), LIST_UNROLL, moveRows);
        else k.repeat(value("count"), () => moveRows(1));
      },
    });
    return { calls: [call], cost: boxSize(box) * elementCost };
  });
  return { tasks, scratchBytes: 4 };
}

function checkRange(k: Pick<Emitter, "when" | "fail">, least: Word, largest: Word, rows: Word): void {
  k.when([least, "lt", 0], () => k.fail(least));
  k.when([largest, "ge", rows], () => k.fail(largest));
}

/** Checks a contiguous list of at least one vector of indices. The last vector may overlap the one before. */
function checkList(k: Emitter, list: Word, count: Word, rows: Word): void {
  const { lanes } = k.target;
  const tail = k.i32.load("i32", at(k.word.add(list, k.word.mul(count, 4)), -4 * lanes));
  const extremes = (["min", "max"] as const).map((which) => ({ combine: k.i32[which], value: k.i32.of(tail) }));
  pointerLoop(k, k.word.shiftRight(count, Math.log2(lanes)), [induction(list, 4 * lanes)], ([cursor]) => {
    const indices = k.i32.load("i32", at(cursor));
    for (const { combine, value } of extremes) k.set(value, combine(value, indices));
  });
  const [least, largest] = extremes.map(({ combine, value }) => {
    k.i32.store("i32", at(k.scratch), reduceLanes(k, value, combine), { lanes: 1 });
    return k.word.load(at(k.scratch));
  });
  checkRange(k, least, largest, rows);
}
