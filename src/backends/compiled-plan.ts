import type { Node } from "../graph/node.js";
import { slotOp } from "../plan/computation.js";
import { makePlan, type Optimizations, type Plan } from "../plan/plan.js";
import type { SimplifiedGraph } from "../plan/simplify.js";
import type { Capabilities, Step } from "../plan/step.js";
import type { Accelerator, Backend, Executable, RemoteSegment, Segment } from "./backend.js";
import { type Run, route } from "./offload.js";

export type Demand = "packed" | "either" | "plain";

/** What takes part in a plan besides the host's backends. */
export interface Offloading {
  readonly accelerator: Accelerator;
  /** The accelerator, as the planner is to see it. */
  readonly abilities: Capabilities;
  /** Which slots' state lives there. */
  readonly remoteSlots: readonly boolean[];
}

/** For each slot, what its uses together make of the first backend's packed form. One refusal decides. */
export function packingDemands(
  graph: SimplifiedGraph,
  [backend]: readonly Backend[],
  offloading?: Offloading,
): Demand[] {
  const demands = graph.slots.map(
    ({ attrs }): Demand =>
      attrs.source === "frozen" && backend.packing && !offloading?.remoteSlots[attrs.index] ? "either" : "plain",
  );
  for (const node of graph.nodes) {
    for (let input = 0; input < node.inputs.length; input++) {
      const { storage } = node.inputs[input];
      if (!storage.is(slotOp) || demands[storage.attrs.index] === "plain") continue;
      const demand =
        (!offloading?.abilities.supports(node) && backend.supports(node) && backend.packing?.preference(node, input)) ||
        "plain";
      if (demand !== "either") demands[storage.attrs.index] = demand;
    }
  }
  return demands;
}

export interface Part {
  readonly executable: Executable;
  readonly abortable: boolean;
  readonly steps?: readonly Step[];
}

/** A plan, cut into runs of steps for one backend, each ready to execute. */
export class Compiled {
  readonly plan: Plan;
  /** Which slots it expects in packed form. */
  readonly packed: readonly boolean[];
  /** Once it is prepared: the slots whose state must be copied to the side where it does not live. */
  visitors: ReadonlySet<number> = new Set();
  readonly #graph: SimplifiedGraph;
  readonly #offloading: Offloading | undefined;
  #parts: readonly Part[] | undefined;

  constructor(
    graph: SimplifiedGraph,
    packed: readonly boolean[],
    backends: readonly Backend[],
    options: Optimizations,
    offloading?: Offloading,
  ) {
    this.packed = packed;
    this.#graph = graph;
    this.#offloading = offloading;
    this.plan = makePlan(graph, offloading ? [offloading.abilities, ...backends] : backends, options);
  }

  /** Find room for the arena first: a plan that is far too large has more tasks than JavaScript can hold. */
  prepare(): readonly Part[] {
    this.#parts ??= this.cut(Number.POSITIVE_INFINITY);
    return this.#parts;
  }

  get isPrepared(): boolean {
    return this.#parts !== undefined;
  }

  /** As `prepare`, but it yields wherever its caller may pause or give up. */
  *prepareGradually(): Generator<undefined, void> {
    const segments = this.#segments(Number.POSITIVE_INFINITY);
    for (const segment of segments) {
      if (!segment.isRemote) yield* (segment.steps[0].backend as Backend).warmUp?.(segment) ?? [];
    }
    this.#parts = this.#compile(segments);
  }

  /**
   * The plan in new parts of at most so many steps, for the caller to dispose of.
   * @param isWatched Whether the host must be able to read an operand before its step.
   */
  cut(mostSteps: number, isWatched?: (operand: Node) => boolean): Part[] {
    return this.#compile(this.#segments(mostSteps, isWatched));
  }

  dispose(): void {
    disposeParts(this.#parts ?? []);
  }

  #segments(mostSteps: number, isWatched?: (operand: Node) => boolean): (Run & Segment)[] {
    const { steps, commitFrom, locate } = this.plan;
    const offloading = this.#offloading;
    const runs: Run[] = [];
    for (let start = 0, end = 0; start < steps.length; start = end) {
      const { backend } = steps[start];
      while (steps[end]?.backend === backend && end - start < mostSteps) end++;
      runs.push({ start, steps: steps.slice(start, end), isRemote: backend === offloading?.abilities });
    }
    const routed = offloading && route(runs, this.#graph, this.plan, offloading.remoteSlots, isWatched);
    if (routed) this.visitors = new Set([...this.visitors, ...routed.visitors]);

    const isPacked = ({ storage }: Node): boolean => storage.is(slotOp) && this.packed[storage.attrs.index];
    return (routed?.legs ?? runs).map((run) => ({
      ...run,
      commitFrom: Math.max(0, commitFrom - run.start),
      locate,
      isPacked,
    }));
  }

  #compile(segments: readonly (Run & Segment)[]): Part[] {
    const offloading = this.#offloading;
    const parts: Part[] = [];
    try {
      for (const segment of segments) {
        const { start, steps, isRemote } = segment;
        const executable =
          offloading && isRemote
            ? offloading.accelerator.compile(segment as typeof segment & RemoteSegment)
            : (steps[0].backend as Backend).compile(segment);
        parts.push({ executable, abortable: start <= this.plan.commitFrom, steps });
      }
      return parts;
    } catch (error) {
      disposeParts(parts);
      throw error;
    }
  }
}

export function disposeParts(parts: readonly Part[]): void {
  for (const { executable } of parts) executable.dispose();
}
