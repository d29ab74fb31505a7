// A backward pass is one node of a graph, which writes all of its gradients. The rules are the core's.
import type { Node } from "../../graph/node.js";
import { add, mul } from "../../ops/arithmetic.js";
import { backward } from "../../ops/backward.js";
import { cast } from "../../ops/cast.js";
import { full } from "../../ops/views.js";
import { readWindow } from "../../ops/windows.js";
import type { Operation } from "../builder.js";
import type { GgmlTensor } from "../tensor.js";
import type { Memory, Tape } from "./memory.js";

export type TensorMap = ReadonlyMap<GgmlTensor, GgmlTensor>;

export interface Pass {
  /** The ops that it differentiates, in order. */
  readonly forward: readonly GgmlTensor[];
  /** For each loss, the tensor that holds its own gradient. */
  readonly seeds: TensorMap;
  /** For each tensor, the result that its gradient is written to. One that is a view is added to instead. */
  readonly gradients: TensorMap;
  /** What `ggml_graph_reset` resets: the seeds, and the tensors that those views show. */
  readonly accumulators: TensorMap;
}

/** The operation of a pass's node and of its gradients. They have nothing to lower but the pass. */
export const PART_OF_PASS: Operation = {
  name: "ggml_build_backward_expand",
  params: undefined,
  writes: new Set(),
  lower: ([source]) => source,
};

/** The tensors that computing a node gives a value. */
export function resultsOf(node: GgmlTensor): GgmlTensor[] {
  return node.pass ? [node, ...node.pass.gradients.values()] : [node];
}

/** The same pass over other tensors. */
export function mapPass(pass: Pass, replace: (tensor: GgmlTensor) => GgmlTensor): Pass {
  const mapped = (map: TensorMap): TensorMap => new Map([...map].map(([key, value]) => [replace(key), replace(value)]));
  return {
    forward: pass.forward.map(replace),
    seeds: mapped(pass.seeds),
    gradients: mapped(pass.gradients),
    accumulators: mapped(pass.accumulators),
  };
}

/** Whether the pass at this index comes straight after its forward ops, and nothing comes before those. */
export function followsForward(nodes: readonly GgmlTensor[], index: number): boolean {
  const { forward } = nodes[index].pass as Pass;
  return forward.length === index && forward.every((node, i) => node === nodes[i]);
}

/** Writes the wanted gradients to `memory`, given the tape of the pass's forward ops. */
export function writeGradients(
  { seeds, gradients }: Pass,
  tape: Tape,
  memory: Memory,
  isWanted: (gradient: GgmlTensor) => boolean,
): void {
  const terms = [...seeds].map(([loss, seed]) =>
    mul(readWindow(tape.handleOf(loss), loss.layout), cast(memory.read(seed), "f32")),
  );
  const total = terms.reduce((sum, term) => add(sum, term));
  const wanted = [...gradients].filter(([, gradient]) => isWanted(gradient));
  const handles = wanted.map(([tensor]) => tape.handleOf(tensor));
  const found = backward(total, full(total.shape, 1, total.dtype), handles);
  for (const [i, [tensor, gradient]] of wanted.entries()) {
    const ofRoot: Node | undefined = found[i];
    const value = ofRoot && tensor.view_src ? readWindow(ofRoot, tensor.layout) : ofRoot;
    if (gradient.view_src === null) {
      memory.write(gradient, value ? cast(value, gradient.dtype) : full(gradient.shape, 0, gradient.dtype));
    } else if (value) {
      memory.write(gradient, add(memory.read(gradient), value));
    }
  }
}
