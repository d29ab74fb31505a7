import type { Node } from "../graph/node.js";
import { makePlan, type Optimizations, type Plan } from "../plan/plan.js";
import { type Simplified, slotOp } from "../plan/simplify.js";
import type { Backend, Executable } from "./backend.js";

export type Demand = "wants" | "accepts" | "refuses";

/** For each slot, what its uses together make of the first backend's packed form. One refusal decides. */
export function packingDemands(graph: Simplified, [backend]: readonly Backend[]): Demand[] {
  const demands = graph.slots.map(
    ({ attrs }): Demand => (attrs.source === "frozen" && backend.packing ? "accepts" : "refuses"),
  );
  for (const node of graph.nodes) {
    for (let input = 0; input < node.inputs.length; input++) {
      const { storage } = node.inputs[input];
      if (!storage.is(slotOp) || demands[storage.attrs.index] === "refuses") continue;
      const demand = (backend.supports(node) && backend.packing?.demand(node, input)) || "refuses";
      if (demand !== "accepts") demands[storage.attrs.index] = demand;
    }
  }
  return demands;
}

export interface Part {
  readonly executable: Executable;
  readonly abortable: boolean;
}

/** A plan, cut into runs of steps for one backend, each ready to execute. */
export class Compiled {
  readonly plan: Plan;
  /** Which slots it expects in packed form. */
  readonly packed: readonly boolean[];
  readonly parts: readonly Part[];

  constructor(graph: Simplified, packed: readonly boolean[], backends: readonly Backend[], options: Optimizations) {
    this.packed = packed;
    this.plan = makePlan(graph, backends, options);
    this.parts = this.cut(Number.POSITIVE_INFINITY);
  }

  /** The plan in new parts of at most so many steps, for the caller to dispose of. */
  cut(mostSteps: number): Part[] {
    const { steps, commitFrom, locate } = this.plan;
    const isPacked = ({ storage }: Node): boolean => storage.is(slotOp) && this.packed[storage.attrs.index];
    const parts: Part[] = [];
    try {
      for (let start = 0, end = 0; start < steps.length; start = end) {
        const backend = steps[start].backend as Backend;
        while (steps[end]?.backend === backend && end - start < mostSteps) end++;
        const segment = {
          steps: steps.slice(start, end),
          commitFrom: Math.max(0, commitFrom - start),
          locate,
          isPacked,
        };
        parts.push({ executable: backend.compile(segment), abortable: start <= commitFrom });
      }
      return parts;
    } catch (error) {
      disposeParts(parts);
      throw error;
    }
  }

  dispose(): void {
    disposeParts(this.parts);
  }
}

export function disposeParts(parts: readonly Part[]): void {
  for (const { executable } of parts) executable.dispose();
}
