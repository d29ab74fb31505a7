// The planner's entry point: turns a simplified graph into ordered steps, with a location in memory for every value.
import type { Node } from "../graph/node.js";
import { endOp } from "../ops/scan.js";
import { fuseCompanions } from "./companions.js";
import { type Computation, committedValues } from "./computation.js";
import { fuseEpilogues } from "./epilogue.js";
import { fuse } from "./fuse.js";
import { type BlockPlanner, Blocks, planLoop } from "./loops.js";
import { assignBuffers, type Entries, layOutArena, type PlanBuffer } from "./memory.js";
import type { SimplifiedGraph } from "./simplify.js";
import type { BlockPlan, Capabilities, Step } from "./step.js";

export const ARENA = 0;

export type Plan = BlockPlan;

/** Each can be turned off, to tell a bug in the planner from one in a kernel. */
export interface Optimizations {
  readonly fusion: boolean;
  readonly memoryReuse: boolean;
}

export function makePlan(graph: SimplifiedGraph, backends: readonly Capabilities[], options: Optimizations): Plan {
  const blocks = new Blocks(graph.nodes);

  const stepsOf = (nodes: readonly Node[], block: Computation, takers: readonly Capabilities[]): Step[] => {
    const loops = new Map(nodes.filter((node) => node.is(endOp)).map((end) => [end, loopStep(end, takers)]));
    const committed = committedValues(block);
    const kept = new Set([...block.outputs, ...block.writes.map(({ value }) => value)].map((node) => node.storage));
    const groups = fuse(nodes, takers, { kept, committed, loops, enabled: options.fusion });
    return options.fusion ? fuseEpilogues(fuseCompanions(groups, committed), kept, committed) : groups;
  };

  const loopStep = (end: Node, outer: readonly Capabilities[]): Step => {
    const takers = outer.flatMap((backend) => (backend.inLoop ? (backend.inLoop(end) ?? []) : backend));
    const planner: BlockPlanner = {
      steps: (nodes, writes) => stepsOf(nodes, { outputs: [], writes }, takers),
      memory: (steps, writes, states) =>
        locateValues(steps, { outputs: [], writes }, new Map(states.map((state, i) => [state, i])), takers, options),
    };
    return planLoop(end, blocks, planner, outer[outer.length - takers.length]);
  };

  const slots = new Map(graph.slots.map((slot) => [slot, slot.attrs.source === "host" ? undefined : slot.attrs.index]));
  return locateValues(stepsOf(blocks.nodesOf(undefined), graph, backends), graph, slots, backends, options);
}

function locateValues(
  fused: readonly Step[],
  block: Computation,
  entries: Entries,
  backends: readonly Capabilities[],
  { memoryReuse }: Optimizations,
): Plan {
  const { steps, commitFrom, buffers } = assignBuffers(fused, block, entries, backends, memoryReuse);
  const inArena = [...new Set(buffers.values())].filter((buffer) => buffer.slot === undefined);
  const arena = layOutArena(inArena, memoryReuse);
  return {
    steps,
    commitFrom,
    arenaBytes: arena.byteLength,
    peakBytes: arena.peakBytes,
    locate(node) {
      const buffer = buffers.get(node.storage) as PlanBuffer;
      if (buffer.slot !== undefined) return { region: buffer.slot + 1, offset: 0 };
      return { region: ARENA, offset: arena.offsets.get(buffer) ?? 0 };
    },
  };
}
