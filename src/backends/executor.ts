// Runs computations for a device. One run:
//
// 1. finds or makes its plan (plan-cache.ts);
// 2. reserves the arena, and copies the host inputs into it;
// 3. on a plan's first run, compiles its steps into executables;
// 4. meanwhile, packs the frozen weights that the plan expects packed (weight-packing.ts);
// 5. binds the executables to memory, and launches them in order.
//
// The run is written once, as a generator of launches. `run` drives it asynchronously, and `runSync` by blocking.
import { throwIfAborted } from "../base/errors.js";
import { yieldIfDue } from "../base/host/event-loop.js";
import { systemMemory } from "../base/host/system.js";
import { bytesFor, elementCount } from "../dtypes/layout.js";
import type { KeyedGraph } from "../plan/computation.js";
import { type DynamicSize, resizeShape } from "../plan/dynamic.js";
import type { Optimizations, Plan } from "../plan/plan.js";
import type { Backend, Launch, Regions } from "./backend.js";
import type { Block } from "./heap.js";
import { disposeLaunches, launchAll } from "./launches.js";
import { Offloader, type OffloadOptions } from "./offload.js";
import { type CompiledPlan, PlanCache } from "./plan-cache.js";
import { isReadByProfiler, type TimedStep, timeSteps } from "./profiler.js";
import { Arena, type Binding, Storage } from "./storage.js";
import { repackWeights } from "./weight-packing.js";

/**
 * Yields each launch in turn, and returns the outputs' bytes. It yields undefined between phases of compilation, where
 * the driver may return to the event loop or abort.
 */
type Execution<Result = Uint8Array[]> = Generator<Launch | undefined, Result, undefined>;

/** A run that has its plan, and bindings that cannot change under it. */
interface PlannedRun {
  readonly compiled: CompiledPlan;
  readonly bindings: readonly Binding[];
}

/**
 * Host inputs must be copied before a run first pauses, but their offsets in the arena are known only after planning.
 * So a first run takes a snapshot of inputs up to this size. With larger ones, it plans without pausing.
 */
const MAX_SNAPSHOT_BYTES = 2 ** 22;

const ALL_OPTIMIZATIONS: Optimizations = { fusion: true, memoryReuse: true };

/** Runs one computation at a time. It owns the plan cache, and the arena that all the plans share. */
export class Executor {
  readonly backend: Backend;
  readonly #offloader: Offloader | undefined;
  readonly #plans: PlanCache;
  readonly #arena = new Arena<Block>();

  constructor(backend: Backend, options: Optimizations = ALL_OPTIMIZATIONS, offload?: OffloadOptions) {
    this.backend = backend;
    this.#offloader = offload && new Offloader(offload, backend);
    this.#plans = new PlanCache(backend, options, this.#offloader);
  }

  get arenaBytes(): number {
    return this.#arena.block?.byteLength ?? 0;
  }

  get plansMade(): number {
    return this.#plans.plansMade;
  }

  /** Plans without running. This generates the kernels too, unless the arena could never fit in this machine. */
  plan(graph: KeyedGraph, bindings: readonly Binding[]): Plan {
    const cached = this.#plans.graphFor(this.#plans.keyOf(graph, bindings), graph, bindings);
    const compiled = this.#plans.planFor(cached, bindings);
    if (compiled.plan.arenaBytes <= systemMemory().total) compiled.launches();
    return compiled.plan;
  }

  /**
   * Host inputs are copied before this returns. The outputs' bytes are valid until the next run.
   * @param log For the profiler: the steps then run one at a time, and each one's time is appended.
   */
  run(graph: KeyedGraph, bindings: readonly Binding[], signal?: AbortSignal, log?: TimedStep[]): Promise<Uint8Array[]> {
    return drive(this.#planAndExecute(graph, bindings, log), signal);
  }

  /** Like `run`, at one size of a dynamic axis. Gives undefined, having run nothing, if the plan cannot be resized. */
  runResized(
    graph: KeyedGraph,
    bindings: readonly Binding[],
    dynamic: DynamicSize,
    signal?: AbortSignal,
  ): Promise<Uint8Array[] | undefined> {
    return drive(this.#executeResized(graph, bindings, dynamic), signal);
  }

  /** Plans and compiles for `runResized`. */
  prepareResized(
    graph: KeyedGraph,
    bindings: readonly Binding[],
    dynamic: DynamicSize,
    signal?: AbortSignal,
  ): Promise<void> {
    return drive(this.#compileResized(graph, bindings, dynamic), signal);
  }

  runSync(graph: KeyedGraph, bindings: readonly Binding[]): void {
    for (const launch of this.#planAndExecute(graph, bindings)) launch?.executable.runSync();
  }

  dispose(): void {
    this.#plans.clear();
    this.#offloader?.arena.free();
    this.#arena.free();
  }

  *#planAndExecute(graph: KeyedGraph, bindings: readonly Binding[], log?: TimedStep[]): Execution {
    return yield* this.#execute(yield* this.#plan(graph, bindings), undefined, log);
  }

  *#executeResized(
    graph: KeyedGraph,
    bindings: readonly Binding[],
    dynamic: DynamicSize,
  ): Execution<Uint8Array[] | undefined> {
    const planned = yield* this.#plan(graph, bindings);
    return planned.compiled.isResizable(dynamic.bound) ? yield* this.#execute(planned, dynamic) : undefined;
  }

  *#compileResized(graph: KeyedGraph, bindings: readonly Binding[], dynamic: DynamicSize): Execution<void> {
    const { compiled } = yield* this.#plan(graph, bindings);
    if (!compiled.isResizable(dynamic.bound)) return;
    yield;
    if (!compiled.isCompiled(dynamic)) yield* compiled.compileIncrementally(dynamic);
  }

  *#plan(graph: KeyedGraph, given: readonly Binding[]): Execution<PlannedRun> {
    const key = this.#plans.keyOf(graph, given);
    const snapshot = this.#plans.has(key) ? undefined : snapshotIfSmall(given);
    const bindings = snapshot ?? given;
    if (snapshot) yield;
    const cached = this.#plans.graphFor(key, graph, bindings);
    if (snapshot) yield;
    const compiled = this.#plans.planFor(cached, bindings);
    if (snapshot) yield;
    return { compiled, bindings };
  }

  *#execute({ compiled, bindings }: PlannedRun, dynamic: DynamicSize | undefined, log?: TimedStep[]): Execution {
    const host = this.#bindInputs(compiled, bindings);
    const compiling = compiled.isCompiled(dynamic) ? [] : compiled.compileIncrementally(dynamic);
    yield* repackWeights(this.backend, bindings, compiled.packed, compiling);

    const singleSteps = log && compiled.compileSingleSteps(isReadByProfiler);
    let hasSucceeded = false;
    try {
      const regions = this.#offloader?.acquireRegions(compiled, bindings, host) ?? { host };
      if (log && singleSteps) yield* timeSteps(compiled.plan, singleSteps, regions, log);
      else yield* launchAll(compiled.launches(dynamic), regions);
      hasSucceeded = true;
      return readOutputs(compiled, regions, host, dynamic);
    } finally {
      disposeLaunches(singleSteps ?? []);
      this.#offloader?.releaseRegions(hasSucceeded);
    }
  }

  /** Copies the host inputs into the arena, and returns the host's regions: the arena, then each slot's state. */
  #bindInputs({ graph, plan }: CompiledPlan, bindings: readonly Binding[]): Regions["host"] {
    const arena = this.#arena.reserve(plan.arenaBytes, this.backend);
    const regions: (Block | undefined)[] = [arena];
    for (const [index, binding] of bindings.entries()) {
      const slot = graph.slots[index];
      regions.push(binding instanceof Storage ? binding.block : undefined);
      // The run may change the state, which would leave its copy on the accelerator stale.
      if (binding instanceof Storage && slot.attrs.source !== "frozen") binding.dropMirror();
      if (binding instanceof Uint8Array) arena.bytes(plan.locate(slot).offset, binding.length).set(binding);
    }
    return regions;
  }
}

/** An abort or a failed launch is thrown into the execution, which may still have a launch to finish. */
async function drive<Result>(execution: Execution<Result>, signal: AbortSignal | undefined): Promise<Result> {
  throwIfAborted(signal);
  let next = execution.next();
  while (!next.done) {
    const launch = next.value;
    try {
      const pending = launch ? launch.executable.run(launch.abortable ? signal : undefined) : yieldIfDue();
      if (pending) await pending;
      if (!launch) throwIfAborted(signal);
    } catch (error) {
      next = execution.throw(error);
      continue;
    }
    next = execution.next();
  }
  return next.value;
}

function snapshotIfSmall(bindings: readonly Binding[]): Binding[] | undefined {
  const bytes = bindings.reduce((total, binding) => total + (binding instanceof Uint8Array ? binding.length : 0), 0);
  if (bytes > MAX_SNAPSHOT_BYTES) return undefined;
  return bindings.map((binding) => (binding instanceof Uint8Array ? new Uint8Array(binding) : binding));
}

/** A region that is not `persistent` is a staging buffer, which is freed with the run, so its bytes are copied out. */
function readOutputs(
  { graph, plan }: CompiledPlan,
  { host }: Regions,
  persistent: Regions["host"],
  dynamic: DynamicSize | undefined,
): Uint8Array[] {
  return graph.outputs.map((output) => {
    if (output.size === 0) return new Uint8Array(0);
    const { region, offset } = plan.locate(output);
    const length = dynamic
      ? bytesFor(output.dtype, elementCount(resizeShape(output.shape, dynamic)))
      : output.byteLength;
    const bytes = (host[region] as Block).bytes(offset + bytesFor(output.dtype, output.offset), length);
    return persistent[region] ? bytes : bytes.slice();
  });
}
