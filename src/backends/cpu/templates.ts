// A network repeats its layers, so most steps differ from an earlier one only in where their operands lie.
import type { Node } from "../../graph/node.js";
import { type Argument, offsetBy, type Pointer, type Work } from "../../kernels/task.js";
import { constantOp } from "../../ops/leaves.js";
import { spell, spellNode } from "../../plan/computation.js";
import { slotOp } from "../../plan/simplify.js";
import { allOperands, type Step } from "../../plan/step.js";
import type { Segment } from "../backend.js";

/** Everything that a step's calls may depend on, apart from addresses. `regions` tells which operands share memory. */
function keyOf(step: Step, segment: Segment, regions: ReadonlyMap<Node, number>): string {
  const numbers = new Map<Node, number>();
  const parts = [spell(step.domain)];
  const numberOf = (storage: Node): number => {
    if (!numbers.has(storage)) {
      numbers.set(storage, numbers.size);
      const slot = storage.is(slotOp) ? `${storage.attrs.source} ${segment.isPacked(storage)}` : "";
      const constant = storage.is(constantOp) ? spell(storage.attrs) : "";
      parts.push(`${storage.dtype} ${storage.shape} ${regions.get(storage)} ${slot} ${constant}`);
    }
    return numbers.get(storage) as number;
  };
  for (const node of step.nodes) parts.push(`${numberOf(node)} = ${spellNode(node, numberOf)}`);
  parts.push(step.writes.map(numberOf).join());
  return parts.join("\n");
}

function relocated({ tasks, ...rest }: Work, places: readonly Pointer[]): Work {
  const move = (arg: Argument): Argument => (typeof arg === "number" ? arg : offsetBy(places[arg.region], arg.offset));
  return {
    ...rest,
    tasks: tasks.map((task) => ({
      ...task,
      calls: task.calls.map(({ kernel, args }) => ({ kernel, args: args.map(move) })),
    })),
  };
}

/** The work of each step. `make` is asked once for each kind, with every operand at the start of a region of its own. */
export function workOfSteps(segment: Segment, make: (step: Step, segment: Segment) => Work): Work[] {
  const templates = new Map<string, Work>();
  return segment.steps.map((step) => {
    const places: Pointer[] = [];
    const regions = new Map<Node, number>();
    for (const { storage } of [...step.writes, ...allOperands(step)]) {
      const place = segment.locate(storage);
      const known = places.findIndex(({ region, offset }) => region === place.region && offset === place.offset);
      regions.set(storage, known >= 0 ? known : places.push(place) - 1);
    }
    const key = keyOf(step, segment, regions);
    if (!templates.has(key)) {
      const locate = ({ storage }: Node): Pointer => ({ region: regions.get(storage) as number, offset: 0 });
      templates.set(key, make(step, { ...segment, locate }));
    }
    return relocated(templates.get(key) as Work, places);
  });
}
