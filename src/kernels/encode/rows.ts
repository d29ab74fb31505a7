// `setRows` into a q8_0 table, such as a quantised KV cache. The row indices are known only at run time.
import { roundUp } from "../../base/math.js";
import { bytesFor, elementCount, LAYOUTS } from "../../dtypes/layout.js";
import { at, type Target } from "../language/emitter.js";
import { nestCall, tilesAndTail } from "../loops.js";
import type { RowsProblem } from "../map/rows.js";
import { reduceLanes } from "../math.js";
import { boxSize, offsetBy, type Strided, splitBox, taskCount, type Work } from "../task.js";
import { LaneBlocks } from "./blocks.js";
import { encoderFor } from "./tensor.js";

/** The values are f32. Within a row, both they and the table's blocks are contiguous. */
interface EncodeRowsProblem extends Pick<RowsProblem, "shape" | "rows" | "rowStride"> {
  readonly table: Strided;
  readonly indices: Strided;
  readonly values: Strided;
}

const TYPES = ["q8_0", "i32", "f32"] as const;
const { blockLength, blockBytes } = LAYOUTS.q8_0;

/** A bad index fails the run. So does a row that cannot be encoded, which reports its own, valid, index. */
export function encodeRowsWork({ lanes }: Target, problem: EncodeRowsProblem, threads: number): Work {
  const q8_0 = encoderFor("q8_0");
  const streams = [problem.table, problem.indices, problem.values];
  const shape = problem.shape.slice(0, -1);
  const blocks = problem.shape[shape.length] / blockLength;
  const rowCost = roundUp(blocks, lanes) * blockLength * q8_0.cost;
  // Writes to the same row must stay in order, so the axis of indices is never split among tasks.
  const grains = shape.map((extent, axis) => (axis === shape.length - 1 ? extent : 1));
  const steps = shape.map((_, axis) => streams.map(({ strides }, i) => bytesFor(TYPES[i], strides[axis])));

  const tasks = splitBox(shape, taskCount(elementCount(shape) * rowCost, threads), grains).map((box) => {
    const startOf = (i: number): number => box.reduce((sum, { start }, axis) => sum + start * steps[axis][i], 0);
    const call = nestCall({
      key: `encode rows q8_0 ${blocks}`,
      pointers: streams.map(({ pointer }, i) => offsetBy(pointer, startOf(i))),
      loops: box.map(({ length }, axis) => ({ count: length, steps: steps[axis] })),
      values: { rows: problem.rows, rowStep: bytesFor("q8_0", problem.rowStride) },
      body(k, [tableAt, indexAt, valuesAt], value) {
        const { word } = k;
        const index = word.load(at(indexAt));
        k.when([index, "lt", 0], () => k.fail(index));
        k.when([index, "ge", value("rows")], () => k.fail(index));
        const from = word.of(valuesAt);
        const to = word.add(tableAt, word.mul(index, value("rowStep")));
        const failed = k.i32.of(0);
        for (const { count, size } of tilesAndTail(blocks, lanes)) {
          const group = new LaneBlocks(k, "q8_0", size, to, failed);
          k.repeat(count, () => {
            group.load("f32", from);
            q8_0.emit(k, group);
            word.advance(from, bytesFor("f32", size * blockLength));
            word.advance(to, size * blockBytes);
          });
        }
        k.i32.store("i32", at(k.scratch), reduceLanes(k, failed, k.i32.or));
        k.when([word.load(at(k.scratch)), "ne", 0], () => k.fail(index));
      },
    });
    return { calls: [call], cost: boxSize(box) * rowCost };
  });
  return { tasks, scratchBytes: blockLength * lanes * 4 };
}
