// Questions that planning alone answers. They generate no kernel and take no memory.
import { referenceBackend } from "../../backends/reference.js";
import { LruCache } from "../../base/lru.js";
import type { KeyedGraph } from "../../plan/computation.js";
import { Placement } from "../../plan/placement.js";
import { makePlan, type Plan } from "../../plan/plan.js";
import { simplify } from "../../plan/simplify.js";
import type { GgmlTensor } from "../tensor.js";
import type { GgmlDevice } from "./device.js";
import { type Keeps, Structure } from "./lower.js";

const verdicts = new LruCache<boolean>(512);

function planOn({ core, accelerator }: GgmlDevice, keyed: KeyedGraph): Plan {
  const placement = accelerator && new Placement(accelerator, keyed, []);
  const backends = [...(placement ? [placement.capabilities] : []), core, referenceBackend];
  return makePlan(simplify(keyed, core, placement), backends, { fusion: true, memoryReuse: true });
}

/** The memory that the results which are not kept share. */
export function arenaBytes(device: GgmlDevice, nodes: readonly GgmlTensor[], keeps: Keeps): number {
  return planOn(device, new Structure(nodes, keeps).lower().keyed).arenaBytes;
}

/** Whether the device computes a tensor without leaving any step to another. */
export function hasKernels(device: GgmlDevice, node: GgmlTensor): boolean {
  if (node.operation === undefined || device.core === referenceBackend) return true;
  const structure = new Structure([node], () => true);
  return verdicts.getOrCreate(`${device.name}\n${structure.key}`, () =>
    planOn(device, structure.lower().keyed).steps.every((step) => step.backend.name === device.name),
  );
}
