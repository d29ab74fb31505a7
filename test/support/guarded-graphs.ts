import type { Tensor } from "ggml-ts";
import { numbersFrom } from "../../src/api/host-tensor.js";
import { CpuBackend } from "../../src/backends/cpu/backend.js";
import type { Engine } from "../../src/backends/cpu/engine.js";
import { bytesFor } from "../../src/dtypes/layout.js";
import type { Node } from "../../src/graph/node.js";
import type { LiteralAttrs } from "../../src/ops/leaves.js";
import { recipeFor } from "../../src/plan/computation.js";
import { makePlan } from "../../src/plan/plan.js";
import { simplify } from "../../src/plan/simplify.js";
import { runWork } from "./kernels.js";

/** Plans a graph, and runs its kernels with every tensor in guarded memory of its own. */
export function computeGuarded(engine: Engine, outputs: Tensor[], threads: number): number[][] {
  const backend = new CpuBackend(engine, threads);
  const recipe = recipeFor({ outputs: outputs.map((output) => output.node), writes: [] });
  const graph = simplify(recipe, backend);
  const plan = makePlan(graph, [backend], { fusion: true, memoryReuse: false });
  const regions: Uint8Array[] = [];
  const regionAt = new Map<number, number>();
  const locate = (node: Node) => {
    const { offset } = plan.locate(node);
    if (!regionAt.has(offset)) regionAt.set(offset, regions.push(new Uint8Array(node.storage.byteLength)) - 1);
    return { region: regionAt.get(offset) as number, offset: 0 };
  };
  for (const [i, slot] of graph.slots.entries()) {
    const { region } = locate(slot);
    regions[region].set((recipe.leaves[i].attrs as LiteralAttrs).bytes);
  }
  const stages = backend.stages({ steps: plan.steps, commitFrom: plan.commitFrom, locate, isPacked: () => false });
  runWork(
    engine,
    stages.map((stage) => stage.work),
    regions,
    threads,
  );
  return graph.outputs.map((output) => {
    const start = bytesFor(output.dtype, output.offset);
    return [...numbersFrom(output.dtype, regions[locate(output).region].subarray(start, start + output.byteLength))];
  });
}
