import { throwIfAborted } from "../base/errors.js";
import { yieldIfDue } from "../base/host/event-loop.js";
import { systemMemory } from "../base/host/system.js";
import { LruCache } from "../base/lru.js";
import { bytesFor } from "../dtypes/layout.js";
import type { KeyedGraph } from "../plan/computation.js";
import { Placement } from "../plan/placement.js";
import { ARENA, type Optimizations, type Plan } from "../plan/plan.js";
import { type SimplifiedGraph, simplify } from "../plan/simplify.js";
import type { Accelerator, Backend, Executable } from "./backend.js";
import { Compiled, type Demand, disposeParts, type Offloading, type Part, packingDemands } from "./compiled-plan.js";
import type { Block } from "./heap.js";
import { RemoteMemory } from "./offload.js";
import { isWatchedByProfiler, stepByStep, type TimedStep } from "./profiler.js";
import { referenceBackend } from "./reference.js";
import { RemoteStorage, Storage } from "./storage.js";

/** What a run supplies for a leaf: host bytes, or state. */
export type Binding = Uint8Array | Storage | RemoteStorage;

interface Entry {
  readonly graph: SimplifiedGraph;
  readonly demands: readonly Demand[];
  readonly offloading: Offloading | undefined;
  /** By which slots are packed, since a program may be passed weights in either form. */
  readonly variants: LruCache<Compiled>;
  latest?: Compiled;
}

/**
 * A run as the executables to run in turn, each with whether it may be aborted. Undefined stands for a point in planning
 * at which it may pause or be aborted. It ends with the outputs' bytes.
 */
type Course = Generator<Part | undefined, Uint8Array[], undefined>;

export interface OffloadOptions {
  readonly accelerator: Accelerator;
  /** Whether ops follow the state that lives on the host. Otherwise it is copied to them. */
  readonly partialOffload: boolean;
}

const MOST_PLANS = 64;
const MOST_VARIANTS = 4;
/** Inputs up to this size are copied aside, so that a first run can pause before it has a plan to place them by. */
const MOST_HELD_BYTES = 2 ** 22;

/** Runs recipes, one at a time: it caches their plans, and owns the arena that they all share. */
export class Executor {
  /** In order of preference; the reference takes what the others leave. */
  readonly #backends: readonly Backend[];
  readonly #options: Optimizations;
  readonly #entries = new LruCache<Entry>(MOST_PLANS, (entry) => entry.variants.clear());
  #arena: Block | undefined;
  readonly #acceleration: OffloadOptions | undefined;
  readonly #remote: RemoteMemory | undefined;
  plansMade = 0;

  constructor(
    backend: Backend,
    options: Optimizations = { fusion: true, memoryReuse: true },
    acceleration?: OffloadOptions,
  ) {
    this.#acceleration = acceleration;
    this.#remote = acceleration && new RemoteMemory(acceleration.accelerator, backend);
    this.#backends = [backend, referenceBackend];
    this.#options = options;
  }

  get backend(): Backend {
    return this.#backends[0];
  }

  get arenaBytes(): number {
    return this.#arena?.byteLength ?? 0;
  }

  /** It also generates the kernels, unless the plan could never run here. */
  plan(recipe: KeyedGraph, bindings: readonly Binding[]): Plan {
    const compiled = this.#compile(this.#entry(this.#keyOf(recipe, bindings), recipe, bindings), bindings);
    if (compiled.plan.arenaBytes <= systemMemory().total) compiled.prepare();
    return compiled.plan;
  }

  /**
   * Host bytes are copied before this returns. The outputs' bytes are valid until the next run. Given a log, it runs
   * one step at a time, and notes each there.
   */
  async run(
    recipe: KeyedGraph,
    bindings: readonly Binding[],
    signal?: AbortSignal,
    log?: TimedStep[],
  ): Promise<Uint8Array[]> {
    throwIfAborted(signal);
    const course = this.#course(recipe, bindings, log);
    try {
      for (let next = course.next(); ; next = course.next()) {
        if (next.done) return next.value;
        const part = next.value;
        const pending = part ? part.executable.run(part.abortable ? signal : undefined) : yieldIfDue();
        if (pending) await pending;
        if (!part) throwIfAborted(signal);
      }
    } finally {
      course.return([]);
    }
  }

  /** As `run`, but it blocks. */
  runSync(recipe: KeyedGraph, bindings: readonly Binding[]): void {
    for (const part of this.#course(recipe, bindings)) part?.executable.runSync();
  }

  dispose(): void {
    this.#entries.clear();
    this.#remote?.dispose();
    this.#arena?.free();
    this.#arena = undefined;
  }

  *#course(recipe: KeyedGraph, given: readonly Binding[], log?: TimedStep[]): Course {
    const key = this.#keyOf(recipe, given);
    const held = this.#entries.has(key) ? undefined : copiedIfSmall(given);
    const bindings = held ?? given;
    if (held) yield;
    const entry = this.#entry(key, recipe, bindings);
    if (held) yield;
    const compiled = this.#compile(entry, bindings);
    if (held) yield;
    const { plan, packed } = compiled;
    const regions: (Block | undefined)[] = [this.#reserveArena(plan.arenaBytes)];
    for (const [slot, binding] of bindings.entries()) {
      regions.push(binding instanceof Storage ? binding.block : undefined);
      if (binding instanceof Storage && entry.graph.slots[slot].attrs.source !== "frozen") binding.dropMirror();
      if (!(binding instanceof Uint8Array)) continue;
      regions[ARENA]?.bytes(plan.locate(entry.graph.slots[slot]).offset, binding.length).set(binding);
    }
    if (!compiled.isPrepared) yield* compiled.prepareGradually();
    const parts = compiled.prepare();
    if (bindings.some((binding, slot) => this.#mustConvert(binding, packed[slot])))
      yield* this.#convert(bindings, packed);
    const timed = log && compiled.cut(1, isWatchedByProfiler);
    let hasSucceeded = false;
    try {
      const bound = this.#remote?.regionsFor(compiled, entry.graph, bindings, regions) ?? { host: regions };
      if (log && timed) yield* stepByStep(plan, timed, bound, log);
      else {
        for (const part of parts) {
          part.executable.bind(bound.host, bound.remote);
          yield part;
        }
      }
      hasSucceeded = true;
      return entry.graph.outputs.map((output) => {
        if (output.size === 0) return new Uint8Array(0);
        const { region, offset } = plan.locate(output);
        const bytes = (bound.host[region] as Block).bytes(
          offset + bytesFor(output.dtype, output.offset),
          output.byteLength,
        );
        // The host's copy of remote state is about to be freed.
        return regions[region] ? bytes : bytes.slice();
      });
    } finally {
      disposeParts(timed ?? []);
      this.#remote?.finish(hasSucceeded);
    }
  }

  #mustConvert(binding: Binding, pack: boolean): binding is Storage {
    return binding instanceof Storage && binding.packing !== (pack ? this.backend.packing : undefined);
  }

  /** Puts each weight in the form that the plan expects. Layers repeat their shapes, so a few packers serve them all. */
  *#convert(bindings: readonly Binding[], packed: readonly boolean[]): Generator<Part, void, undefined> {
    const { packing, threads } = this.backend;
    const packers = new Map<string, Executable>();
    try {
      for (const [slot, storage] of bindings.entries()) {
        if (!this.#mustConvert(storage, packed[slot])) continue;
        storage.unpack();
        storage.staysPlain = !packed[slot];
        if (!packed[slot] || packing === undefined) continue;
        const key = `${storage.dtype} ${storage.shape}`;
        const executable = packers.get(key) ?? packing.packer(storage.dtype, storage.shape, threads);
        packers.set(key, executable);
        try {
          executable.bind([storage.block]);
          yield { executable, abortable: false };
          storage.packing = packing;
        } finally {
          // Only a dying worker stops it part way. A half-packed weight must fail every later use, and not be read.
          if (storage.packing === undefined) storage.block.free();
        }
      }
    } finally {
      for (const packer of packers.values()) packer.dispose();
    }
  }

  #keyOf(recipe: KeyedGraph, bindings: readonly Binding[]): string {
    if (!this.#acceleration?.partialOffload) return recipe.key;
    const staying = bindings.flatMap((binding, slot) => (binding instanceof Storage ? slot : []));
    // Joining makes a new string to hash at each run, so the usual case keeps the recipe's own.
    return staying.length > 0 ? `${staying} ${recipe.key}` : recipe.key;
  }

  #entry(key: string, recipe: KeyedGraph, bindings: readonly Binding[]): Entry {
    const acceleration = this.#acceleration;
    return this.#entries.getOrCreate(key, () => {
      const remoteSlots = acceleration ? bindings.map((binding) => binding instanceof RemoteStorage) : [];
      const onHost = bindings.map((binding) =>
        binding instanceof Uint8Array || !acceleration?.partialOffload ? undefined : binding instanceof Storage,
      );
      const placement = acceleration && new Placement(acceleration.accelerator, recipe, onHost);
      const graph = simplify(recipe, this.backend, placement);
      placement?.close();
      const offloading = placement && {
        accelerator: acceleration.accelerator,
        abilities: placement.capabilities,
        remoteSlots,
      };
      const variants = new LruCache<Compiled>(MOST_VARIANTS, (compiled) => compiled.dispose());
      return { graph, offloading, demands: packingDemands(graph, this.#backends, offloading), variants };
    });
  }

  /** The entry's plan for the forms that these weights are in, or are about to be put in. */
  #compile(entry: Entry, bindings: readonly Binding[]): Compiled {
    const { packing } = this.backend;
    const willBePacked = (binding: Binding, slot: number): boolean => {
      if (entry.demands[slot] === "plain" || packing === undefined || !(binding instanceof Storage)) return false;
      return binding.packing === packing || (entry.demands[slot] === "packed" && binding.canPack(packing));
    };
    const known = entry.latest;
    if (known !== undefined && bindings.every((binding, slot) => willBePacked(binding, slot) === known.packed[slot]))
      return known;
    const packed = bindings.map(willBePacked);
    entry.latest = entry.variants.getOrCreate(packed.join(), () => {
      this.plansMade++;
      return new Compiled(entry.graph, packed, this.#backends, this.#options, entry.offloading);
    });
    return entry.latest;
  }

  #reserveArena(byteLength: number): Block {
    if (this.#arena === undefined || this.#arena.byteLength < byteLength) {
      this.#arena?.free();
      this.#arena = undefined;
      this.#arena = this.backend.allocate(byteLength);
    }
    return this.#arena;
  }
}

function copiedIfSmall(bindings: readonly Binding[]): Binding[] | undefined {
  const bytes = bindings.reduce((total, binding) => total + (binding instanceof Uint8Array ? binding.length : 0), 0);
  if (bytes > MOST_HELD_BYTES) return undefined;
  return bindings.map((binding) => (binding instanceof Uint8Array ? new Uint8Array(binding) : binding));
}
