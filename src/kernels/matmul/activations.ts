import type { DType } from "../../dtypes/layout.js";
import { at, ELEMENT_BYTES, type Emitter, type Target, type Word } from "../language/emitter.js";
import { foldLanes } from "../math.js";
import { nestCall, times } from "../nest.js";
import { splitRange, taskCount } from "../split.js";
import { offsetBy, type Pointer, type Work } from "../task.js";
import { formatOf } from "../weights/catalog.js";
import { SUB_BLOCK_LENGTH } from "../weights/format.js";
import { ACTIVATION_LIMIT, type MultiplyStep, multiplyStep } from "./multiply.js";

/**
 * A group of activations faces one sub-block of weights. It holds its integers, then two floats: the scale of a dot
 * product, and the term to add to it that cancels the weights' offset.
 */
export interface GroupLayout {
  readonly key: string;
  readonly step: MultiplyStep;
  readonly weightOffset: number;
  readonly scaleAt: number;
  readonly correctionAt: number;
  readonly bytes: number;
}

export function groupLayout(target: Target, weightType: DType): GroupLayout {
  const format = formatOf(weightType);
  const step = multiplyStep(target, format);
  const scaleAt = SUB_BLOCK_LENGTH * ELEMENT_BYTES[step.element];
  const key = `${step.element} offset=${format.offset}`;
  return { key, step, weightOffset: format.offset, scaleAt, correctionAt: scaleAt + 4, bytes: scaleAt + 8 };
}

/** Weights whose keys are equal can share one set of quantised activations. */
export function activationFormat(target: Target, weightType: DType, depth: number): { key: string; rowBytes: number } {
  const { key, bytes } = groupLayout(target, weightType);
  return { key, rowBytes: (depth / SUB_BLOCK_LENGTH) * bytes };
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

const GROUP_COST = 15;

export function quantizeActivations(target: Target, activations: Activations, threads: number): Work {
  const { weightType, rows, depth, source, rowStride, out } = activations;
  const layout = groupLayout(target, weightType);
  const groups = depth / SUB_BLOCK_LENGTH;
  const rowBytes = groups * layout.bytes;
  const tasks = splitRange(rows, taskCount(rows * groups * GROUP_COST, threads)).map(({ start, length }) => {
    const call = nestCall({
      key: `quantize activations ${layout.key}`,
      places: [offsetBy(source, start * rowStride * 4), offsetBy(out, start * rowBytes)],
      loops: [
        { count: length, steps: [rowStride * 4, rowBytes] },
        { count: groups, steps: [SUB_BLOCK_LENGTH * 4, layout.bytes] },
      ],
      values: {},
      body: (k, [from, to]) => quantizeGroup(k, layout, from, to),
    });
    return { calls: [call], cost: length * groups * GROUP_COST };
  });
  return { tasks, scratchBytes: 0 };
}

/** Groups below this become zeros: their scales would be subnormal, and the inverses infinite. */
const TINY = 2 ** -100;

function quantizeGroup(k: Emitter, layout: GroupLayout, from: Word, to: Word): void {
  const { f32, i32 } = k;
  const { lanes } = k.target;
  const { step } = layout;
  const values = times(SUB_BLOCK_LENGTH / lanes, (vector) => f32.load("f32", at(from, vector * lanes * 4)));

  // Compared as integers, a NaN is the largest magnitude, so it reaches the scale and then the result.
  const magnitudes = values.map((value) => i32.bitsOf(f32.abs(value))).reduce((x, y) => i32.max(x, y));
  const largest = f32.fromBits(foldLanes(k, magnitudes, (x, y) => i32.max(x, y)));
  const tiny = f32.compare(largest, "lt", TINY);
  const scale = f32.select(tiny, 0, f32.div(largest, ACTIVATION_LIMIT));
  const inverse = f32.select(tiny, 0, f32.div(ACTIVATION_LIMIT, largest));

  const codes = values.map((value) => i32.fromFloats(f32.mul(value, inverse)));
  for (const [vector, code] of codes.entries()) {
    i32.store(step.element, at(to, vector * lanes * ELEMENT_BYTES[step.element]), step.arrange(k, code));
  }
  f32.store("f32", at(to, layout.scaleAt), f32.mul(scale, 1 / step.gain), { lanes: 1 });
  if (layout.weightOffset === 0) return;

  const sum = foldLanes(
    k,
    codes.reduce((x, y) => i32.add(x, y)),
    (x, y) => i32.add(x, y),
  );
  const correction = f32.mul(f32.mul(f32.fromInts(sum), -layout.weightOffset), scale);
  f32.store("f32", at(to, layout.correctionAt), correction, { lanes: 1 });
}
