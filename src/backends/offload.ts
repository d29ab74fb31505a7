// Offloading part of a plan to an accelerator: where each node runs, the transfers between the two sides, and the
// memory that a run needs on each. Both sides lay the arena out identically, so a transfer is just a range of bytes.
import type { Node } from "../graph/node.js";
import type { KeyedGraph } from "../plan/computation.js";
import { Placement } from "../plan/placement.js";
import { ARENA, type Plan } from "../plan/plan.js";
import type { SimplifiedGraph } from "../plan/simplify.js";
import { baseOf, type Step } from "../plan/step.js";
import type { Accelerator, Backend, Regions, RemoteBlock, Transfer } from "./backend.js";
import { Arena, type Binding, RemoteStorage, Storage } from "./storage.js";

export interface OffloadOptions {
  readonly accelerator: Accelerator;
  /** Whether ops on variables that live on the host run there. Otherwise those variables are uploaded. */
  readonly partialOffload: boolean;
}

/** How one graph is split between the host and the accelerator. */
export interface Offload {
  readonly accelerator: Accelerator;
  readonly placement: Placement;
  /** For each slot, whether its state lives on the accelerator. */
  readonly remoteSlots: readonly boolean[];
}

/** A segment's steps and transfers, before it is completed to a `Segment`. */
export interface SegmentSteps {
  /** The index of the first step in the plan. */
  readonly start: number;
  readonly steps: readonly Step[];
  readonly isRemote: boolean;
  /** Only a remote segment has transfers. */
  readonly uploads: Transfer[];
  readonly downloads: Transfer[];
}

interface OffloadedPlan {
  readonly graph: SimplifiedGraph;
  readonly plan: Plan;
  /** The slots whose state is needed on the side where it does not live. */
  readonly stagedSlots: Set<number>;
}

/** An executor's use of its accelerator. It owns the remote arena, and the staging buffers of the current run. */
export class Offloader {
  readonly arena = new Arena<RemoteBlock>();
  readonly #accelerator: Accelerator;
  readonly #partialOffload: boolean;
  readonly #backend: Backend;
  readonly #staging: { free(): void }[] = [];
  /** The frozen weights whose mirrors the current run uploads. */
  readonly #uploading: Storage[] = [];

  constructor({ accelerator, partialOffload }: OffloadOptions, backend: Backend) {
    this.#accelerator = accelerator;
    this.#partialOffload = partialOffload;
    this.#backend = backend;
  }

  /** With partial offload, the plan also depends on which variables live on the host. */
  cacheKey({ key }: KeyedGraph, bindings: readonly Binding[]): string {
    if (!this.#partialOffload) return key;
    const hostSlots = bindings.flatMap((binding, slot) => (binding instanceof Storage ? slot : []));
    // A concatenation must be hashed anew on each run, so the usual case reuses the graph's own string.
    return hostSlots.length > 0 ? `${hostSlots} ${key}` : key;
  }

  place(graph: KeyedGraph, bindings: readonly Binding[]): Offload {
    const onHost = bindings.map((binding) =>
      binding instanceof Uint8Array || !this.#partialOffload ? undefined : binding instanceof Storage,
    );
    return {
      accelerator: this.#accelerator,
      placement: new Placement(this.#accelerator, graph, onHost),
      remoteSlots: bindings.map((binding) => binding instanceof RemoteStorage),
    };
  }

  /** Adds the remote regions and the staging buffers to the host's regions. All are valid until `releaseRegions`. */
  acquireRegions(compiled: OffloadedPlan, bindings: readonly Binding[], onHost: Regions["host"]): Regions {
    const host = [...onHost];
    const remote: (RemoteBlock | undefined)[] = [this.arena.reserve(compiled.plan.arenaBytes, this.#accelerator)];
    for (const [slot, binding] of bindings.entries()) {
      const isStaged = compiled.stagedSlots.has(slot);
      if (binding instanceof RemoteStorage) {
        remote.push(binding.block);
        if (isStaged) host[slot + 1] = this.#stage(this.#backend.allocate(binding.byteLength));
      } else if (binding instanceof Storage && isStaged) {
        const isFrozen = compiled.graph.slots[slot].attrs.source === "frozen";
        remote.push(isFrozen ? this.#mirror(binding) : this.#stage(this.#accelerator.allocate(binding.byteLength)));
      } else remote.push(undefined);
    }
    return { host, remote };
  }

  releaseRegions(hasSucceeded: boolean): void {
    for (const block of this.#staging.splice(0)) block.free();
    for (const storage of this.#uploading.splice(0)) {
      if (hasSucceeded && storage.mirror) storage.mirror.block.isCurrent = true;
      else storage.dropMirror();
    }
    if (this.arena.block?.hasFailed) this.arena.block = undefined;
  }

  #stage<Staging extends { free(): void }>(block: Staging): Staging {
    this.#staging.push(block);
    return block;
  }

  #mirror(storage: Storage): RemoteBlock {
    if (storage.mirror?.owner !== this.#accelerator) storage.dropMirror();
    storage.mirror ??= { owner: this.#accelerator, block: this.#accelerator.allocate(storage.byteLength) };
    if (!storage.mirror.block.isCurrent) this.#uploading.push(storage);
    return storage.mirror.block;
  }
}

/**
 * Attaches uploads and downloads to the remote segments, and adds to `stagedSlots`. Each value is copied at most
 * once, when the other side first needs it. A transfer with no remote segment to join gets one without steps.
 * @param isReadOnHost Whether the host needs an operand before its step, wherever that step runs.
 */
export function insertTransfers(
  segments: readonly SegmentSteps[],
  { graph: { slots, outputs }, plan: { locate, steps }, stagedSlots }: OffloadedPlan,
  remoteSlots: readonly boolean[],
  isReadOnHost: (operand: Node) => boolean = () => false,
): SegmentSteps[] {
  const result: SegmentSteps[] = [];
  const appendEmpty = (start: number): SegmentSteps =>
    result[result.push({ start, steps: [], isRemote: true, uploads: [], downloads: [] }) - 1];

  /** For each buffer, the sides that hold its latest value, as values of `isRemote`. */
  const validOn = new Map<string, Set<boolean>>();
  /** Records an access from one side, and returns the buffer's key. */
  const access = (node: Node, isRemote: boolean): string => {
    const { region, offset } = locate(node);
    if (region !== ARENA && remoteSlots[region - 1] !== isRemote) stagedSlots.add(region - 1);
    return `${region} ${offset}`;
  };
  const write = (node: Node, isRemote: boolean): void => void validOn.set(access(node, isRemote), new Set([isRemote]));
  /** If the value is stale on this side, adds its transfer to the remote segment that `target` returns. */
  const read = (node: Node, isRemote: boolean, target: () => SegmentSteps): void => {
    if (node.storage.size === 0) return;
    const sides = validOn.get(access(node, isRemote));
    if (sides === undefined || sides.has(isRemote)) return;
    sides.add(isRemote);
    target()[isRemote ? "uploads" : "downloads"].push({ ...locate(node), byteLength: node.storage.byteLength });
  };

  for (const [index, slot] of slots.entries()) if (slot.size > 0) write(slot, remoteSlots[index]);
  let lastRemote: SegmentSteps | undefined;
  for (const segment of segments) {
    const { start, isRemote } = segment;
    const previous = (): SegmentSteps => (lastRemote ??= appendEmpty(start));
    for (const step of segment.steps) {
      // An update's base already lies in its result's memory, so that is read too.
      const updated = step.loop?.bases.keys() ?? (baseOf(step) ? [step.writes[0]] : []);
      const operands = [...step.reads, ...updated];
      for (const operand of operands) read(operand, isRemote, isRemote ? () => segment : previous);
      for (const operand of step.reads.filter(isReadOnHost)) read(operand, false, previous);
      for (const written of step.writes) if (written.size > 0) write(written, isRemote);
    }
    result.push(segment);
    if (isRemote) lastRemote = segment;
  }

  const final = (): SegmentSteps => (result.at(-1)?.isRemote ? result[result.length - 1] : appendEmpty(steps.length));
  for (const output of outputs) read(output, false, () => lastRemote ?? final());
  // Staged state is written back only at the very end, so that a failed run leaves it unchanged.
  for (const [index, slot] of slots.entries()) if (slot.attrs.source !== "host") read(slot, remoteSlots[index], final);
  return result;
}
