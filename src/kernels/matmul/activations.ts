/**
 * Dynamic int8 quantisation of A, for a matmul with quantised weights. Each row is cut into groups as long as the
 * weights' groups, and each group is quantised symmetrically, with the scale absmax / 127. `GroupLayout` gives the
 * stored form. The kernel loops over rows and then groups, and reads each group twice: for its absmax, and to round it.
 */
import type { DType } from "../../dtypes/layout.js";
import type { Address, Emitter, Floats, IntElement, Ints, Target, Word } from "../language/emitter.js";
import { at, ELEMENT_BYTES } from "../language/emitter.js";
import { nestCall } from "../loops.js";
import { reduceLanes } from "../math.js";
import { offsetBy, type Pointer, splitRange, taskCount, type Work } from "../task.js";
import { subBlockCount, subBlockLength } from "../weights/format.js";
import { ACTIVATION_LIMIT, type GroupLayout, groupLayout, LOW_SUM_BITS } from "./int8-dot.js";

/** In nanoseconds. */
const COST_PER_ELEMENT = 0.5;
/** A group with a smaller absmax becomes zeros: its scale would be subnormal, and the inverse infinite. */
const MIN_MAGNITUDE = 2 ** -100;
const PREFETCH_DISTANCE = 2048;

export function activationRowBytes(target: Target, weightType: DType, depth: number): number {
  const { bytes, format } = groupLayout(target, weightType);
  return (depth / format.groupLength) * bytes;
}

interface QuantizeProblem {
  readonly weightType: DType;
  readonly rows: number;
  readonly depth: number;
  readonly source: Pointer;
  /** In f32 elements. */
  readonly rowStride: number;
  readonly out: Pointer;
}

export function quantizeActivations(target: Target, problem: QuantizeProblem, threads: number): Work {
  const { weightType, rows, depth, source, rowStride, out } = problem;
  const layout = groupLayout(target, weightType);
  const { groupLength } = layout.format;
  const groups = depth / groupLength;
  const rowBytes = groups * layout.bytes;
  const tasks = splitRange(rows, taskCount(rows * depth * COST_PER_ELEMENT, threads)).map(({ start, length }) => {
    const call = nestCall({
      key: `quantize activations ${layout.key}`,
      pointers: [offsetBy(source, start * rowStride * 4), offsetBy(out, start * rowBytes)],
      loops: [
        { count: length, steps: [rowStride * 4, rowBytes] },
        { count: groups, steps: [groupLength * 4, layout.bytes] },
      ],
      values: {},
      body: (k, [from, to]) => quantizeGroup(k, layout, from, to),
    });
    return { calls: [call], cost: length * depth * COST_PER_ELEMENT };
  });
  return { tasks, scratchBytes: 0 };
}

function quantizeGroup(k: Emitter, layout: GroupLayout, from: Word, to: Word): void {
  const { f32, i32 } = k;
  const { lanes } = k.target;
  const { dot, format } = layout;
  const load = (position: number): Floats => f32.load("f32", at(from, position * 4));
  if (k.target.tuning.aggressivePrefetch) k.prefetch(at(from, PREFETCH_DISTANCE), 4 * format.groupLength);

  // Compared as integers, a NaN is the largest magnitude, so it propagates to the scale and then to the result.
  const magnitude = (position: number): Ints => i32.bitsOf(f32.abs(load(position)));
  let magnitudes = magnitude(0);
  for (let position = lanes; position < format.groupLength; position += lanes) {
    magnitudes = i32.max(magnitudes, magnitude(position));
  }
  const absMax = f32.fromBits(reduceLanes(k, magnitudes, i32.max));
  const tiny = f32.compare(absMax, "lt", MIN_MAGNITUDE);
  const scale = f32.select(tiny, 0, f32.div(absMax, ACTIVATION_LIMIT));
  const inverse = f32.select(tiny, 0, f32.div(ACTIVATION_LIMIT, absMax));
  f32.store("f32", at(to, layout.scaleOffset), f32.mul(scale, 1 / dot.gain), { lanes: 1 });

  const length = subBlockLength(format);
  for (let subBlock = 0; subBlock < subBlockCount(format); subBlock++) {
    let sums: Ints | undefined;
    const start = subBlock * layout.subBlockBytes;
    for (let position = 0; position < length; position += lanes) {
      const quants = i32.fromFloats(f32.mul(load(subBlock * length + position), inverse));
      i32.store(dot.element, at(to, start + position * ELEMENT_BYTES[dot.element]), dot.arrange(k, quants));
      if (layout.sums) sums = sums ? i32.add(sums, quants) : quants;
    }
    if (!sums) continue;
    if (layout.sums === "bias") storeBias(k, at(to, start + length), sums, format.zeroPoint);
    else storeSum(k, layout, to, subBlock, reduceLanes(k, sums, i32.add), scale);
  }
}

/** Lane `i` of `sums` adds up activations at position `i % 4` of their quads. */
function storeBias({ i32, target }: Emitter, { base, offset }: Address, sums: Ints, zeroPoint: number): void {
  let halves = sums;
  for (let distance = 1; distance < target.lanes; distance *= 2) {
    if (distance !== 2) halves = i32.add(halves, i32.swapLanes(halves, distance));
  }
  const biases = i32.mul(halves, -zeroPoint);
  i32.store("i16", at(base, offset), biases, { lanes: 1 });
  i32.store("i16", at(base, offset + 2), i32.swapLanes(biases, 2), { lanes: 1 });
}

function storeSum(k: Emitter, layout: GroupLayout, group: Word, subBlock: number, sum: Ints, scale: Floats): void {
  const { f32, i32 } = k;
  const { format, sums, sumsOffset } = layout;
  const store = (element: IntElement, index: number, value: Ints): void =>
    i32.store(element, at(group, sumsOffset + index * ELEMENT_BYTES[element]), value, { lanes: 1 });
  if (sums === "i16") store("i16", subBlock, sum);
  else if (sums === "i8") {
    store("i8", subBlock, i32.shiftRightSigned(sum, LOW_SUM_BITS));
    store("i8", subBlockCount(format) + subBlock, i32.and(sum, 2 ** LOW_SUM_BITS - 1));
  } else {
    const term = format.min ? sum : i32.mul(sum, -format.zeroPoint);
    store("i32", 0, sums === "i32" ? term : i32.bitsOf(f32.mul(f32.fromInts(term), scale)));
  }
}
