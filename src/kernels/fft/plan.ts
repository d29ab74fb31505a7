// Splits a batch of FFTs into groups, one transform to a lane, and the groups into tasks. kernel.ts has the algorithm.
import { bytesFor, elementCount } from "../../dtypes/layout.js";
import type { Target, Word } from "../language/emitter.js";
import { induction, nestCall, pointerLoop } from "../loops.js";
import { boxSize, type Call, offsetBy, type Pointer, type Range, splitBox, taskCount, type Work } from "../task.js";
import { FftEmitter, pointsOf, radicesOf, scratchBytesFor, type Transform } from "./kernel.js";
import type { Group, Pattern } from "./transfer.js";

/** The input or the output. Strides count real numbers. */
export interface Signals {
  readonly pointer: Pointer;
  readonly batchStrides: readonly number[];
  readonly elements: number;
  readonly elementStride: number;
  /** 1 for real elements, and 2 for complex ones. */
  readonly parts: number;
  readonly partStride: number;
}

/** If either side is real, the other has only the first `length / 2 + 1` bins. A short input is padded with zeros. */
export interface FftProblem extends Omit<Transform, "isReal"> {
  /** At least one axis. The lanes run along the last. */
  readonly batch: readonly number[];
  readonly input: Signals;
  readonly output: Signals;
  /** `[length, 2]`: the powers of exp(-2πi / length), or of its conjugate for the inverse. */
  readonly roots: Pointer;
}

/** In nanoseconds, for one vector of complex elements in one pass. */
const PASS_COST = 1.2;

export function fftWork(target: Target, problem: FftProblem, threads: number): Work {
  const { dtype, length, inverse, scale, batch, input, output } = problem;
  const transform = { dtype, length, inverse, scale, isReal: input.parts === 1 || output.parts === 1 };
  const sides = [input, output].map((side) => (side.parts === 1 && length % 2 === 0 ? asPairs(side) : side));
  const last = batch.length - 1;
  const lanes = Math.min((4 * target.lanes) / bytesFor(dtype, 1), batch[last]);
  const patterns = sides.map((side) => patternOf(side, dtype === "f32", lanes === target.lanes));
  const stepsAlong = (axis: number): number[] => sides.map(({ batchStrides }) => bytesFor(dtype, batchStrides[axis]));
  const steps = sides.flatMap((side, i) => [
    [`lane ${i}`, stepsAlong(last)[i]],
    [`element ${i}`, bytesFor(dtype, side.elementStride)],
    [`part ${i}`, bytesFor(dtype, side.partStride)],
  ]);
  const key = `fft ${Object.values(transform)} from ${input.elements} lanes=${lanes} ${patterns}`;

  const callFor = (outer: readonly Range[], first: number, groups: number): Call => {
    const corner = [...outer.map(({ start }) => start), first];
    const offsets = sides.map((_, i) => corner.reduce((sum, index, axis) => sum + index * stepsAlong(axis)[i], 0));
    return nestCall<string>({
      key,
      pointers: [...sides.map(({ pointer }, i) => offsetBy(pointer, offsets[i])), problem.roots],
      loops: outer.map((range, axis) => ({ count: range.length, steps: [...stepsAlong(axis), 0] })),
      values: { groups, ...Object.fromEntries(steps) },
      body(k, [from, to, roots], value) {
        const emitter = new FftEmitter(k, transform, roots);
        emitter.tabulatePositions();
        const cursors = [from, to].map((start, i) => induction(start, () => k.word.mul(value(`lane ${i}`), lanes)));
        pointerLoop(k, value("groups"), cursors, (starts) => {
          const [source, destination] = sides.map(({ elements, parts }, i): Group => {
            const step = (name: string): Word => value(`${name} ${i}`);
            return { start: starts[i], lanes, elements, parts, pattern: patterns[i], step };
          });
          emitter.transform(source, destination);
        });
      },
    });
  };

  const points = pointsOf(transform);
  const groupCost = PASS_COST * points * radicesOf(points).reduce((passes, radix) => passes + 1 + radix / 16, 4);
  const groups = batch.with(last, Math.floor(batch[last] / lanes));
  const tasks = splitBox(groups, taskCount(elementCount(groups) * groupCost, threads)).map((box) => {
    const [outer, { start, length: count }] = [box.slice(0, last), box[last]];
    const calls = [callFor(outer, start * lanes, count)];
    // The last group overlaps the one before, so that a tail needs no kernel of its own.
    if (start + count === groups[last] && batch[last] % lanes !== 0) calls.push(callFor(outer, batch[last] - lanes, 1));
    return { calls, cost: boxSize(box) * groupCost };
  });
  return { tasks, scratchBytes: scratchBytesFor(target, transform) };
}

/** A real signal of even length, as complex elements that are pairs of samples. */
function asPairs(side: Signals): Signals {
  const { elements, elementStride } = side;
  return { ...side, elements: elements / 2, elementStride: 2 * elementStride, parts: 2, partStride: elementStride };
}

function patternOf(side: Signals, canShuffle: boolean, fillsLanes: boolean): Pattern {
  const { batchStrides, elementStride, parts, partStride } = side;
  const isInterleaved = parts === 2 && partStride === 1;
  if (batchStrides.at(-1) === 1) return "columns";
  if (!canShuffle) return "strided";
  if (isInterleaved && batchStrides.at(-1) === 2 && fillsLanes) return "interleaved columns";
  if (isInterleaved && elementStride === 2) return "interleaved rows";
  return elementStride === 1 ? "rows" : "strided";
}
