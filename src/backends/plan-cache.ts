// The plan cache, in two levels. A structural key maps to a simplified graph. Each graph then has one compiled plan for
// each combination of packed and plain weights that it has been run with.
import { LruCache } from "../base/lru.js";
import type { Node } from "../graph/node.js";
import { type KeyedGraph, slotOp } from "../plan/computation.js";
import { type DynamicSize, hasResizableResults } from "../plan/dynamic.js";
import { makePlan, type Optimizations, type Plan } from "../plan/plan.js";
import { type SimplifiedGraph, simplify } from "../plan/simplify.js";
import type { Capabilities, Loop, Step } from "../plan/step.js";
import type { Backend, PackingPreference, Segment } from "./backend.js";
import { type Compiled, disposeLaunches } from "./launches.js";
import { insertTransfers, type Offload, type Offloader, type SegmentSteps } from "./offload.js";
import { referenceBackend } from "./reference.js";
import type { Binding } from "./storage.js";
import { packingPreferences, shouldBePacked } from "./weight-packing.js";

const MAX_GRAPHS = 64;
const MAX_PLANS_PER_GRAPH = 4;
/** An evicted size takes only a few milliseconds to compile again, and each holds up to megabytes of kernel calls. */
const MAX_SIZES_PER_PLAN = 8;
const MAX_RESIZED_ARENA = { bytes: 2 ** 26, ofState: 0.05 };

interface PlanSegment extends SegmentSteps, Segment {
  /** The segments of its body, if it is a loop on the host. */
  readonly body: readonly PlanSegment[] | undefined;
}

interface CachedGraph {
  readonly graph: SimplifiedGraph;
  readonly offload: Offload | undefined;
  /** For each slot. */
  readonly preferences: readonly PackingPreference[];
  /** Keyed by which slots are packed. */
  readonly plans: LruCache<CompiledPlan>;
  /** Checked first, so that a warm run builds no key. */
  lastPlan?: CompiledPlan;
}

export class PlanCache {
  plansMade = 0;
  readonly #backend: Backend;
  readonly #options: Optimizations;
  readonly #offloader: Offloader | undefined;
  readonly #graphs = new LruCache<CachedGraph>(MAX_GRAPHS, ({ plans }) => plans.clear());

  constructor(backend: Backend, options: Optimizations, offloader: Offloader | undefined) {
    this.#backend = backend;
    this.#options = options;
    this.#offloader = offloader;
  }

  keyOf(keyed: KeyedGraph, bindings: readonly Binding[]): string {
    return this.#offloader?.cacheKey(keyed, bindings) ?? keyed.key;
  }

  has(key: string): boolean {
    return this.#graphs.has(key);
  }

  graphFor(key: string, keyed: KeyedGraph, bindings: readonly Binding[]): CachedGraph {
    return this.#graphs.getOrCreate(key, () => {
      const offload = this.#offloader?.place(keyed, bindings);
      const graph = simplify(keyed, this.#backend, offload?.placement);
      const plans = new LruCache<CompiledPlan>(MAX_PLANS_PER_GRAPH, disposePlan);
      return { graph, offload, preferences: packingPreferences(graph, this.#backend, offload), plans };
    });
  }

  /** The graph's plan for the layouts that these weights will have once `repackWeights` has run. */
  planFor(cached: CachedGraph, bindings: readonly Binding[]): CompiledPlan {
    const { graph, offload, preferences, plans, lastPlan } = cached;
    const isPacked = (binding: Binding, slot: number): boolean =>
      shouldBePacked(this.#backend, binding, preferences[slot]);
    if (lastPlan && bindings.every((binding, slot) => isPacked(binding, slot) === lastPlan.packed[slot]))
      return lastPlan;
    const packed = bindings.map(isPacked);
    cached.lastPlan = plans.getOrCreate(packed.join(), () => {
      this.plansMade++;
      // In order of preference: the reference backend takes what the others leave.
      const backends = [...(offload ? [offload.placement.capabilities] : []), this.#backend, referenceBackend];
      return new CompiledPlan(graph, makePlan(graph, backends, this.#options), packed, offload);
    });
    return cached.lastPlan;
  }

  clear(): void {
    this.#graphs.clear();
  }
}

/**
 * A plan with its executables, one for each segment. They are compiled lazily, so that the executor can reserve the
 * arena first: a plan that is far too large has more tasks than JavaScript can hold.
 */
export class CompiledPlan {
  readonly graph: SimplifiedGraph;
  readonly plan: Plan;
  /** For each slot, whether the plan expects its weight packed. */
  readonly packed: readonly boolean[];
  /** The slots whose state is needed on the side where it does not live. Filled in by compiling. */
  readonly stagedSlots = new Set<number>();
  readonly #offload: Offload | undefined;
  /** Keyed by the dynamic size, if there is one. */
  readonly #launches = new LruCache<readonly Compiled[]>(MAX_SIZES_PER_PLAN, disposeLaunches);
  /** Kept only for a dynamic axis, since the backend holds each segment's templates for as long as it lives. */
  #dynamic: { readonly bound: number; readonly segments: PlanSegment[] | undefined } | undefined;

  constructor(graph: SimplifiedGraph, plan: Plan, packed: readonly boolean[], offload: Offload | undefined) {
    this.graph = graph;
    this.plan = plan;
    this.packed = packed;
    this.#offload = offload;
  }

  /** Whether the plan can run at any `DynamicSize` with this bound. Ask before giving one to the other methods. */
  isResizable(bound: number): boolean {
    if (this.#dynamic?.bound !== bound) {
      const segments = this.#split();
      const canResize = (segment: PlanSegment): boolean | undefined =>
        !segment.body && (segment.steps[0].backend as Backend).isResizable?.(segment, bound);
      this.#dynamic = {
        bound,
        segments:
          this.#hasModestArena() && hasResizableResults(this.graph, bound) && segments.every(canResize)
            ? segments
            : undefined,
      };
    }
    return this.#dynamic.segments !== undefined;
  }

  isCompiled(dynamic?: DynamicSize): boolean {
    return this.#launches.has(sizeKey(dynamic));
  }

  /** Compiles the plan on first use. */
  launches(dynamic?: DynamicSize): readonly Compiled[] {
    return this.#launches.getOrCreate(sizeKey(dynamic), () => this.#compile(this.#segmentsFor(dynamic), dynamic));
  }

  /** Compiles the plan, and yields wherever the caller may pause or abort. */
  *compileIncrementally(dynamic?: DynamicSize): Generator<undefined, void> {
    const segments = this.#segmentsFor(dynamic);
    yield* warmUp(segments, dynamic);
    this.#launches.getOrCreate(sizeKey(dynamic), () => this.#compile(segments, dynamic));
  }

  /**
   * Compiles each step separately, for the profiler. The caller disposes of the launches.
   * @param isReadOnHost Whether the host must be able to read an operand before its step.
   */
  compileSingleSteps(isReadOnHost: (operand: Node) => boolean): Compiled[] {
    return this.#compile(this.#split(1, isReadOnHost));
  }

  dispose(): void {
    this.#launches.clear();
  }

  /** Every size reserves the bound's arena, which a mask over a long context can make huge. */
  #hasModestArena(): boolean {
    const stateBytes = this.graph.slots.reduce((sum, slot) => sum + slot.byteLength, 0);
    return this.plan.arenaBytes <= MAX_RESIZED_ARENA.bytes + MAX_RESIZED_ARENA.ofState * stateBytes;
  }

  #segmentsFor(dynamic: DynamicSize | undefined): PlanSegment[] {
    return dynamic ? (this.#dynamic?.segments as PlanSegment[]) : this.#split();
  }

  /** Splits the steps into segments, and adds the transfers to and from the accelerator. */
  #split(maxSteps = Number.POSITIVE_INFINITY, isReadOnHost?: (operand: Node) => boolean): PlanSegment[] {
    const offload = this.#offload;
    const segments = splitSteps(this.plan.steps, maxSteps, offload?.placement.capabilities);
    const all = offload ? insertTransfers(segments, this, offload.remoteSlots, isReadOnHost) : segments;
    return this.#complete(all, this.plan, maxSteps);
  }

  #complete(segments: readonly SegmentSteps[], { commitFrom, locate }: Plan, maxSteps: number): PlanSegment[] {
    const isPacked = ({ storage }: Node): boolean => storage.is(slotOp) && this.packed[storage.attrs.index];
    return segments.map((each) => {
      const plan = each.isRemote ? undefined : each.steps[0].loop?.body;
      const body = plan && this.#complete(splitSteps(plan.steps, maxSteps), plan, maxSteps);
      return { ...each, commitFrom: Math.max(0, commitFrom - each.start), locate, isPacked, body };
    });
  }

  #compile(segments: readonly PlanSegment[], dynamic?: DynamicSize, commitFrom = this.plan.commitFrom): Compiled[] {
    const compiled: Compiled[] = [];
    try {
      for (const segment of segments) {
        const { start, steps, isRemote, locate, body } = segment;
        if (body) {
          const launches = this.#compile(body, undefined, Number.POSITIVE_INFINITY);
          compiled.push({ loop: steps[0].loop as Loop, locate, body: launches });
          continue;
        }
        const executable =
          this.#offload && isRemote
            ? this.#offload.accelerator.compile(segment)
            : (steps[0].backend as Backend).compile(segment, dynamic);
        compiled.push({ executable, abortable: start <= commitFrom, steps });
      }
      return compiled;
    } catch (error) {
      disposeLaunches(compiled);
      throw error;
    }
  }
}

/** A segment ends wherever the backend changes. A loop on the host is a segment of its own. */
function splitSteps(steps: readonly Step[], maxSteps: number, remote?: Capabilities): SegmentSteps[] {
  const segments: SegmentSteps[] = [];
  for (let start = 0, end = 1; start < steps.length; start = end++) {
    const { backend } = steps[start];
    const isRemote = backend === remote;
    const canJoin = (step: Step | undefined): boolean => step?.backend === backend && (isRemote || !step.loop);
    while (canJoin(steps[start]) && canJoin(steps[end]) && end - start < maxSteps) end++;
    segments.push({ start, steps: steps.slice(start, end), isRemote, uploads: [], downloads: [] });
  }
  return segments;
}

function* warmUp(segments: readonly PlanSegment[], dynamic: DynamicSize | undefined): Generator<undefined, void> {
  for (const segment of segments) {
    if (segment.body) yield* warmUp(segment.body, undefined);
    else if (!segment.isRemote) yield* (segment.steps[0].backend as Backend).warmUp?.(segment, dynamic) ?? [];
  }
}

const sizeKey = (dynamic: DynamicSize | undefined): string => (dynamic ? `${dynamic.size}/${dynamic.bound}` : "");

/** Not a closure in `graphFor`, which would keep the first run's graph and inputs alive. */
const disposePlan = (plan: CompiledPlan): void => plan.dispose();
