import type { Node } from "../graph/node.js";
import { withGradient } from "./aliases.js";
import { concat } from "./assemble.js";
import { slice } from "./views.js";

export interface Scanned {
  /** Every step's output, joined along the axis. */
  readonly output: Node;
  /** The initial state, and then the state after each step. */
  readonly states: readonly Node[];
}

/** The slices of length 1. A slice's gradient is as large as what it was cut from, so they are cut by halving. */
function unbind(x: Node, axis: number): Node[] {
  const half = Math.floor(x.shape[axis] / 2);
  return half === 0 ? [x] : [slice(x, axis, 0, half), slice(x, axis, half)].flatMap((part) => unbind(part, axis));
}

/** Carries a state along one axis of some sequences, which is not empty. Steps see and give that axis with length 1. */
export function scan(
  initial: Node,
  sequences: readonly Node[],
  axis: number,
  step: (state: Node, items: Node[]) => { state: Node; output: Node },
): Scanned {
  const slices = sequences.map((sequence) => unbind(sequence, axis));
  const states = [initial];
  const outputs = slices[0].map((_, index) => {
    const { state, output } = step(
      states[index],
      slices.map((items) => items[index]),
    );
    states.push(state);
    return output;
  });
  // Through the writes that join the outputs, the backward pass would keep a copy of the whole gradient for each step.
  return { output: withGradient(concat(outputs, axis), outputs, (g) => unbind(g, axis)), states };
}
