// The short causal convolution of recurrent language models, over a sequence that arrives in pieces. It is depthwise, on
// rows of `[tokens, channels]`. A history of `[size - 1, channels]` holds the rows before these.
//
// The primitives exist for a dynamic axis (plan/dynamic.ts), which cannot pass through the composition's concatenation.
import { apply, type Node, type Op } from "../graph/node.js";
import { cast } from "./cast.js";
import { add, mul } from "./elementwise.js";
import { concat } from "./rearrange.js";
import { select, slice } from "./strided.js";
import { full, transpose } from "./views.js";

/** `weight` is `[channels, size]`. With no history the sequence starts here, and the result has a gradient. */
export function shortConvolution(x: Node, weight: Node, history: Node | undefined): Node {
  const [channels, size] = weight.shape;
  const operands = [cast(x, "f32"), transpose(cast(weight, "f32"))];
  return history
    ? apply(shortConvolutionOp, [history, ...operands])
    : sumOfTaps([full([size - 1, channels], 0), ...operands]);
}

/** The history after these rows. */
export function shiftHistory(history: Node, x: Node): Node {
  return apply(shiftHistoryOp, [history, cast(x, "f32")]);
}

function sumOfTaps([history, x, taps]: readonly Node[]): Node {
  const rows = history.size === 0 ? x : concat([history, x], 0);
  const term = (tap: number): Node => mul(slice(rows, 0, tap, tap + x.shape[0]), select(taps, 0, tap));
  return Array.from({ length: taps.shape[0] }, (_, tap) => term(tap)).reduce((sum, each) => add(sum, each));
}

/** Takes the history, the rows, and the taps as `[size, channels]`. */
export const shortConvolutionOp: Op<undefined> = {
  name: "shortConvolution",
  kind: "opaque",
  infer: ([, { dtype, shape }]) => ({ dtype, shape }),
  cost: ({ size, inputs: [, , taps] }) => ({ flops: 2 * size * taps.shape[0] }),
  decompose: sumOfTaps,
};

export const shiftHistoryOp: Op<undefined> = {
  name: "shiftHistory",
  kind: "opaque",
  infer: ([{ dtype, shape }]) => ({ dtype, shape }),
  cost: ({ size, inputs: [, x] }) => ({ partialReads: [[x, size / x.size]] }),
  decompose([history, x]) {
    const surplus = x.shape[0] - history.shape[0];
    return surplus >= 0 ? slice(x, 0, surplus) : concat([slice(history, 0, x.shape[0]), x], 0);
  },
};
