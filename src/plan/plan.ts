// The planner's entry point: turns a simplified graph into ordered steps, with a location in memory for every value.
import type { Node } from "../graph/node.js";
import { committedValues } from "./computation.js";
import { fuseEpilogues } from "./epilogue.js";
import { fuse } from "./fuse.js";
import { assignBuffers, layOutArena, type PlanBuffer } from "./memory.js";
import type { SimplifiedGraph } from "./simplify.js";
import type { Capabilities, Step } from "./step.js";

/** Region 0 is the arena, and region `i + 1` the state in slot `i`. The offset counts bytes. */
export interface Location {
  readonly region: number;
  readonly offset: number;
}

export const ARENA = 0;

export interface Plan {
  readonly steps: readonly Step[];
  /** The first step of the commit phase, which writes variables' new values, cannot fail, and is never aborted. */
  readonly commitFrom: number;
  readonly arenaBytes: number;
  readonly peakBytes: number;
  /** Where a node's storage starts. */
  locate(node: Node): Location;
}

/** Each can be turned off, to tell a bug in the planner from one in a kernel. */
export interface Optimizations {
  readonly fusion: boolean;
  readonly memoryReuse: boolean;
}

export function makePlan(graph: SimplifiedGraph, backends: readonly Capabilities[], options: Optimizations): Plan {
  const values = graph.writes.map((write) => write.value);
  const committed = committedValues(graph);
  const kept = new Set([...graph.outputs, ...values].map((node) => node.storage));
  const groups = fuse(graph.nodes, backends, { kept, committed, enabled: options.fusion });
  const fused = options.fusion ? fuseEpilogues(groups, kept, committed) : groups;
  const { steps, commitFrom, buffers } = assignBuffers(fused, graph, backends, options.memoryReuse);
  const inArena = [...new Set(buffers.values())].filter((buffer) => buffer.slot === undefined);
  const arena = layOutArena(inArena, options.memoryReuse);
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
