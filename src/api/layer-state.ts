// The ops behind a language model's state (models/chunk.ts): a KV cache that is a ring, a convolution's history, and a
// recurrent state that is updated in place. They are not public, and their caller has checked the shapes.
import { attention } from "../ops/attention.js";
import { donate } from "../ops/linear-recurrence.js";
import { shiftHistory, shortConvolution } from "../ops/short-convolution.js";
import { alias } from "../ops/views.js";
import type { Variable } from "./device.js";
import type { AttentionOptions } from "./functional.js";
import type { RecurrentResult } from "./recurrent.js";
import { build, optionalNodeOf, type Tensor } from "./tensor.js";
import { recordWrite } from "./trace.js";

export { RING_GRAIN } from "../ops/attention.js";

/** Causal attention over a KV cache that has position `p` in row `p % rows`. `length` counts every position so far. */
export function attendOverRing(
  queries: Tensor,
  [keys, values]: readonly Tensor[],
  length: Tensor,
  { sinks, ...options }: Pick<AttentionOptions, "scale" | "softcap" | "sinks" | "window">,
): Tensor {
  return build("attention", () => {
    const settings = {
      ...options,
      causal: true,
      ring: true,
      length: length.node,
      sinks: optionalNodeOf(sinks, "sinks"),
    };
    return attention(queries.to("f32").node, keys.node, values.node, settings);
  });
}

/** A causal depthwise convolution of `[tokens, channels]`. It continues from any history, which it then moves on. */
export function convolveRows(x: Tensor, weight: Tensor, history: Variable | undefined): Tensor {
  const result = build("convolve", () => shortConvolution(x.node, weight.node, history?.node));
  history?.assign(build("convolve", () => shiftHistory(history.node, x.node)));
  return result;
}

/** Runs a recurrence from a variable, and leaves the new state there. After a failed run, that may hold anything. */
export function recurInPlace(variable: Variable, recur: (state: Tensor) => RecurrentResult): Tensor {
  // Only the CPU's kernel gives the output while it overwrites the state.
  if (!variable.device.runtime.canResize) {
    const { output, state } = recur(variable);
    variable.assign(state);
    return output;
  }
  const { output, state } = recur(build("recur", () => donate(variable.node)));
  recordWrite(variable, alias(state.to(variable.dtype).node), true);
  return output;
}
