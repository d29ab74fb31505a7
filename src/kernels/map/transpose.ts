// A transposing copy of 4-byte elements. It loops over the batch, then over tiles, which it transposes in registers, so
// that loads and stores are both contiguous.
import { elementCount } from "../../dtypes/layout.js";
import { at, type Target } from "../language/emitter.js";
import { nestCall, stridedPointers, tilesAndTail, times } from "../loops.js";
import { boxSize, type Call, type Range, splitBox, taskCount, type Work } from "../task.js";
import { pointerAt } from "./cursors.js";
import type { MapOperand } from "./problem.js";

const ELEMENT_COST = 0.5;

/** `from` is contiguous along the last axis but one, and `to` along the last. */
export function transposeWork(
  target: Target,
  shape: readonly number[],
  from: MapOperand,
  to: MapOperand,
  threads: number,
): Work {
  const { lanes } = target;
  const [rowAxis, columnAxis] = [shape.length - 2, shape.length - 1];
  const stepsAlong = (axis: number, count = 1): number[] => [from, to].map(({ strides }) => 4 * count * strides[axis]);

  const callsFor = (box: readonly Range[]): Call[] =>
    // A tile is two vectors tall, so that each cache line that it reads is used whole.
    tilesAndTail(box[rowAxis].length, 2 * lanes).flatMap((rows) =>
      tilesAndTail(box[columnAxis].length, lanes).map((columns) => {
        const corner = box.map((range, axis) => ({
          ...range,
          start: range.start + (axis === rowAxis ? rows.start : axis === columnAxis ? columns.start : 0),
        }));
        return nestCall({
          key: `transpose ${rows.size} x ${columns.size}`,
          pointers: [pointerAt(from, corner), pointerAt(to, corner)],
          loops: [
            ...box.slice(0, rowAxis).map((range, axis) => ({ count: range.length, steps: stepsAlong(axis) })),
            { count: rows.count, steps: stepsAlong(rowAxis, rows.size) },
            { count: columns.count, steps: stepsAlong(columnAxis, columns.size) },
          ],
          values: { fromStep: stepsAlong(columnAxis)[0], toStep: stepsAlong(rowAxis)[1] },
          body(k, [source, destination], value) {
            const sources = stridedPointers(k, source, value("fromStep"), columns.size);
            const [row, toStep] = [k.word.of(destination), value("toStep")];
            for (let first = 0; first < rows.size; first += lanes) {
              const height = Math.min(lanes, rows.size - first);
              const loaded = sources.map((column) => k.f32.load("f32", at(column, 4 * first), { lanes: height }));
              for (const vector of k.f32.transpose(times(lanes, (i) => loaded[i] ?? k.f32.of(0))).slice(0, height)) {
                k.f32.store("f32", at(row), vector, { lanes: columns.size });
                k.word.advance(row, toStep);
              }
            }
          },
        });
      }),
    );

  const grains = shape.map((_, axis) => (axis < rowAxis ? 1 : 2 * lanes));
  const tasks = splitBox(shape, taskCount(elementCount(shape) * ELEMENT_COST, threads), grains).map((box) => ({
    calls: callsFor(box),
    cost: boxSize(box) * ELEMENT_COST,
  }));
  return { tasks, scratchBytes: 0 };
}
