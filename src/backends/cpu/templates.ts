// A network repeats its layers, so most steps differ from an earlier one only in where their operands lie.
import { addShape, Vocabulary } from "../../graph/form.js";
import type { Node } from "../../graph/node.js";
import { withSharedKernels } from "../../kernels/loops.js";
import type { Pointer, Work } from "../../kernels/task.js";
import { constantOp } from "../../ops/leaves.js";
import { slotOp } from "../../plan/simplify.js";
import { allOperands, type Step } from "../../plan/step.js";
import type { Segment } from "../backend.js";

/** Everything that a step's calls may depend on, apart from addresses. `regions` tells which operands share memory. */
function keyOf(step: Step, segment: Segment, regions: ReadonlyMap<Node, number>, words: Vocabulary): string {
  const key = [step.nodes.length];
  const met: Node[] = [];
  const add = ({ storage }: Node): void => {
    const known = met.indexOf(storage);
    key.push(known);
    if (known >= 0) return;
    met.push(storage);
    const slot = storage.is(slotOp) ? (segment.isPacked(storage) ? "packed" : storage.attrs.source) : "";
    key.push(words.numberOf(storage.is(constantOp) ? storage.form : slot), words.numberOf(storage.dtype));
    key.push(regions.get(storage) ?? -1);
    addShape(key, storage.shape);
  };
  for (const node of step.nodes) {
    key.push(words.numberOf(node.form), regions.get(node) ?? -1);
    node.inputs.forEach(add);
    met.push(node);
  }
  key.push(step.writes.length);
  step.writes.forEach(add);
  if (step.domain) addShape(key, step.domain.shape);
  if (step.domain?.folded) addShape(key, step.domain.folded);
  return key.join();
}

/** The work of each step. `make` is asked once for each kind, with every operand at the start of a region of its own. */
export function workOfSteps(segment: Segment, make: (step: Step, segment: Segment) => Work): Work[] {
  const templates = new Map<string, Work>();
  const words = new Vocabulary();
  const workOf = (step: Step): Work => {
    const places: Pointer[] = [];
    const regions = new Map<Node, number>();
    for (const { storage } of step.writes.concat(allOperands(step))) {
      const place = segment.locate(storage);
      const known = places.findIndex(({ region, offset }) => region === place.region && offset === place.offset);
      regions.set(storage, known >= 0 ? known : places.push(place) - 1);
    }
    const key = keyOf(step, segment, regions, words);
    if (!templates.has(key)) {
      const locate = ({ storage }: Node): Pointer => ({ region: regions.get(storage) as number, offset: 0 });
      templates.set(key, make(step, { ...segment, locate }));
    }
    const { tasks, scratchBytes } = templates.get(key) as Work;
    return { tasks, scratchBytes, bases: places };
  };
  return withSharedKernels(() => segment.steps.map(workOf));
}
