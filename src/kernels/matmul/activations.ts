import type { DType } from "../../dtypes/layout.js";
import {
  at,
  CACHE_LINE,
  ELEMENT_BYTES,
  type Emitter,
  type Floats,
  type Ints,
  type Target,
  type Word,
} from "../language/emitter.js";
import { nestCall } from "../loops.js";
import { reduceLanes } from "../math.js";
import { offsetBy, type Pointer, splitRange, taskCount, type Work } from "../task.js";
import { packedFormatOf } from "../weights/catalog.js";
import { type QuantFormat, subBlockCount, subBlockLength, withUnsignedCodes } from "../weights/format.js";
import { ACTIVATION_LIMIT, type MultiplyStep, multiplyStep } from "./int8-dot.js";

/**
 * A group of activations faces one group of weights. It holds its integers, the scale of a dot product, and then the
 * sums that the weights' offset or minimum multiplies: one float, or with sub-blocks a 16-bit integer for each.
 */
export interface GroupLayout {
  readonly key: string;
  readonly format: QuantFormat;
  readonly step: MultiplyStep;
  readonly hasSums: boolean;
  readonly scaleAt: number;
  readonly sumsAt: number;
  readonly bytes: number;
}

export function groupLayout(target: Target, weightType: DType): GroupLayout {
  const stored = packedFormatOf(weightType);
  const format = target.int8Dot === "unsigned" ? withUnsignedCodes(stored) : stored;
  const { groupLength, zeroPoint: offset, subBlocks } = format;
  const step = multiplyStep(target, format);
  const hasSums = offset !== 0 || format.min !== undefined;
  const scaleAt = groupLength * ELEMENT_BYTES[step.element];
  const sumBytes = subBlocks ? 2 * subBlockCount(format) : 4;
  const sums = subBlocks ? `each ${subBlocks.length}` : `offset=${offset}`;
  const key = `${groupLength} ${step.element} gain=${step.gain} sums ${hasSums ? sums : "none"}`;
  return { key, format, step, hasSums, scaleAt, sumsAt: scaleAt + 4, bytes: scaleAt + 4 + (hasSums ? sumBytes : 0) };
}

/** Weights whose keys are equal can share one set of quantised activations. */
export function activationFormat(target: Target, weightType: DType, depth: number): { key: string; rowBytes: number } {
  const { key, bytes, format } = groupLayout(target, weightType);
  return { key, rowBytes: (depth / format.groupLength) * bytes };
}

export interface Activations {
  readonly weightType: DType;
  readonly rows: number;
  readonly depth: number;
  readonly source: Pointer;
  /** In f32 elements. */
  readonly rowStride: number;
  readonly out: Pointer;
}

const ELEMENT_COST = 0.5;

export function quantizeActivations(target: Target, activations: Activations, threads: number): Work {
  const { weightType, rows, depth, source, rowStride, out } = activations;
  const layout = groupLayout(target, weightType);
  const { groupLength } = layout.format;
  const groups = depth / groupLength;
  const rowBytes = groups * layout.bytes;
  const tasks = splitRange(rows, taskCount(rows * depth * ELEMENT_COST, threads)).map(({ start, length }) => {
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
    return { calls: [call], cost: length * depth * ELEMENT_COST };
  });
  return { tasks, scratchBytes: 0 };
}

/** Groups below this become zeros: their scales would be subnormal, and the inverses infinite. */
const TINY = 2 ** -100;
const BYTES_AHEAD = 2048;

function quantizeGroup(k: Emitter, layout: GroupLayout, from: Word, to: Word): void {
  const { f32, i32 } = k;
  const { lanes } = k.target;
  const { step, format } = layout;
  const load = (position: number): Floats => f32.load("f32", at(from, position * 4));
  for (let line = 0; k.target.tuning.aggressivePrefetch && line < 4 * format.groupLength; line += CACHE_LINE)
    k.prefetch(at(from, BYTES_AHEAD + line));

  // Compared as integers, a NaN is the largest magnitude, so it reaches the scale and then the result.
  const magnitude = (position: number): Ints => i32.bitsOf(f32.abs(load(position)));
  let magnitudes = magnitude(0);
  for (let position = lanes; position < format.groupLength; position += lanes) {
    magnitudes = i32.max(magnitudes, magnitude(position));
  }
  const largest = f32.fromBits(reduceLanes(k, magnitudes, i32.max));
  const tiny = f32.compare(largest, "lt", TINY);
  const scale = f32.select(tiny, 0, f32.div(largest, ACTIVATION_LIMIT));
  const inverse = f32.select(tiny, 0, f32.div(ACTIVATION_LIMIT, largest));
  f32.store("f32", at(to, layout.scaleAt), f32.mul(scale, 1 / step.gain), { lanes: 1 });

  const length = subBlockLength(format);
  for (let subBlock = 0; subBlock < subBlockCount(format); subBlock++) {
    let sums: Ints | undefined;
    for (let position = subBlock * length; position < (subBlock + 1) * length; position += lanes) {
      const codes = i32.fromFloats(f32.mul(load(position), inverse));
      i32.store(step.element, at(to, position * ELEMENT_BYTES[step.element]), step.arrange(k, codes));
      if (layout.hasSums) sums = sums ? i32.add(sums, codes) : codes;
    }
    if (!sums) continue;
    const sum = reduceLanes(k, sums, i32.add);
    if (format.subBlocks) {
      i32.store("i16", at(to, layout.sumsAt + 2 * subBlock), sum, { lanes: 1 });
    } else {
      const multiple = f32.fromInts(format.min ? sum : i32.mul(sum, -format.zeroPoint));
      f32.store("f32", at(to, layout.sumsAt), f32.mul(multiple, scale), { lanes: 1 });
    }
  }
}
