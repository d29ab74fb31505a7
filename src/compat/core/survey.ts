// Questions that planning alone answers. They generate no kernel and take no memory.
import { referenceBackend } from "../../backends/reference/backend.js";
import { Lru } from "../../base/lru.js";
import type { Recipe } from "../../plan/computation.js";
import { Placement } from "../../plan/placement.js";
import { makePlan, type Plan } from "../../plan/plan.js";
import { simplify } from "../../plan/simplify.js";
import type { GgmlTensor } from "../tensor.js";
import type { GgmlDevice } from "./device.js";
import { type Keeps, Structure } from "./lower.js";

const verdicts = new Lru<boolean>(512);

function planOn({ core, accelerator }: GgmlDevice, recipe: Recipe): Plan {
  const placement = accelerator && new Placement(accelerator, recipe, []);
  const backends = [...(placement ? [placement.abilities] : []), core, referenceBackend];
  return makePlan(simplify(recipe, core, placement), backends, { fusion: true, memoryReuse: true });
}

/** The memory that the results which are not kept share. */
export function arenaBytes(device: GgmlDevice, nodes: readonly GgmlTensor[], keeps: Keeps): number {
  return planOn(device, new Structure(nodes, keeps).lower().recipe).arenaBytes;
}

/** Whether the device computes a tensor without leaving any step to another. */
export function hasKernels(device: GgmlDevice, node: GgmlTensor): boolean {
  if (node.operation === undefined || device.core === referenceBackend) return true;
  const structure = new Structure([node], () => true);
  return verdicts.obtain(`${device.name}\n${structure.key}`, () =>
    planOn(device, structure.lower().recipe).steps.every((step) => step.backend.name === device.name),
  );
}
