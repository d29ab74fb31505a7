// Comparing results within a tolerance, as `torch.testing.assert_close` does, but with a report in place of a throw.
import { checkNumber, checkOptions } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { formatShape, sameShape } from "../graph/layout.js";
import { asOp } from "../graph/node.js";
import { type HostData, HostTensor, numbersFrom, toHostBytes } from "./host-tensor.js";

/** An element is close if it is within `absolute + relative * |expected|`. The defaults suit f32: 1e-5 and 1e-4. */
export interface Tolerance {
  readonly absolute?: number;
  readonly relative?: number;
}

export interface Comparison {
  /** Whether every element is close. Equal infinities are, and so are two NaNs. */
  readonly close: boolean;
  /** How many elements are not close. */
  readonly mismatches: number;
  readonly largestError: number;
  /** The normalised mean squared error, `sum(error^2) / sum(expected^2)`, which is what ggml's tests limit. */
  readonly nmse: number;
  /** The element that is furthest beyond its tolerance, if any is. */
  readonly worst: { readonly index: readonly number[]; readonly actual: number; readonly expected: number } | undefined;
  /** The comparison in one line. */
  readonly summary: string;
}

/** @internal */
export function valuesOf(name: string, given: HostData): HostTensor {
  if (given instanceof HostTensor) return given;
  const { dtype, shape, bytes } = toHostBytes(name, given);
  return new HostTensor(dtype, shape, numbersFrom(dtype, bytes));
}

/** @internal */
export function unravel(position: number, shape: readonly number[]): number[] {
  const index = [...shape];
  for (let axis = shape.length - 1, left = position; axis >= 0; left = Math.floor(left / shape[axis--]))
    index[axis] = left % shape[axis];
  return index;
}

/** Compares two results of one shape. A bare typed array stands for any shape with as many elements. */
export function compare(actual: HostData, expected: HostData, tolerance: Tolerance = {}): Comparison {
  return asOp("compare", () => {
    const { absolute = 1e-5, relative = 1e-4 } = checkOptions(tolerance, ["absolute", "relative"]);
    checkNumber("absolute", absolute);
    checkNumber("relative", relative);
    const [a, b] = [valuesOf("the actual value", actual), valuesOf("the expected value", expected)];
    const isFlat = ArrayBuffer.isView(actual) || ArrayBuffer.isView(expected);
    if (isFlat ? a.data.length !== b.data.length : !sameShape(a.shape, b.shape)) {
      refuse("SHAPE", `the actual shape is ${formatShape(a.shape)}, and the expected one ${formatShape(b.shape)}`);
    }
    let [mismatches, largestError, squaredError, squares, worstExcess, worstAt] = [0, 0, 0, 0, 0, -1];
    for (let i = 0; i < b.data.length; i++) {
      const [got, want] = [a.data[i], b.data[i]];
      const bothFinite = Number.isFinite(got) && Number.isFinite(want);
      const error = bothFinite ? Math.abs(got - want) : Object.is(got, want) ? 0 : Number.POSITIVE_INFINITY;
      const excess = bothFinite ? error - absolute - relative * Math.abs(want) : error;
      largestError = Math.max(largestError, error);
      squaredError += error ** 2;
      if (bothFinite) squares += want ** 2;
      if (excess > 0) mismatches++;
      if (excess > worstExcess) [worstExcess, worstAt] = [excess, i];
    }
    const nmse = squaredError === 0 ? 0 : squaredError / squares;
    const shape = ArrayBuffer.isView(actual) ? b.shape : a.shape;
    const worst =
      worstAt < 0 ? undefined : { index: unravel(worstAt, shape), actual: a.data[worstAt], expected: b.data[worstAt] };
    const verdict = worst
      ? `${mismatches} of ${b.data.length} differ; at ${formatShape(worst.index)}, ${worst.actual} should be ${worst.expected}`
      : `all ${b.data.length} are close`;
    const summary = `${verdict} (largest error ${largestError.toExponential(1)}, NMSE ${nmse.toExponential(1)})`;
    return { close: mismatches === 0, mismatches, largestError, nmse, worst, summary };
  });
}
