// Multi-output fusion. A node has one result, so an op that both updates a state and gives an output, as a recurrence
// does, is two nodes with the same inputs. Where one kernel can compute both, they become one step, which reads the
// state once and overwrites it.
import { sameLayout } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import type { Step } from "./step.js";

/** @param committed These must wait for the commit phase, so they cannot be computed beside an output. */
export function fuseCompanions(steps: readonly Step[], committed: ReadonlySet<Node>): Step[] {
  const fused: Step[] = [];
  for (const step of steps) {
    const [update] = step.nodes;
    const previous = fused.at(-1);
    const companion = previous?.backend === step.backend ? previous.nodes[0] : undefined;
    if (
      companion &&
      step.backend.isCompanion?.(companion, update) &&
      sameInputs(companion, update) &&
      !committed.has(update)
    )
      fused[fused.length - 1] = { ...step, nodes: [companion, update], writes: [update, companion] };
    else fused.push(step);
  }
  return fused;
}

function sameInputs({ inputs }: Node, other: Node): boolean {
  return inputs.every((input, i) => input.storage === other.inputs[i]?.storage && sameLayout(input, other.inputs[i]));
}
