// Inserts the copies between the host and an accelerator. Both lay the arena out alike, and each value is copied at
// most once: when a step on the other side first needs it.
import type { Node } from "../graph/node.js";
import { ARENA, type Plan } from "../plan/plan.js";
import type { SimplifiedGraph } from "../plan/simplify.js";
import { baseOf, type Step } from "../plan/step.js";
import type { Accelerator, Backend, RemoteBlock, Transfer } from "./backend.js";
import type { Compiled } from "./compiled-plan.js";
import type { Block } from "./heap.js";
import { RemoteStorage, Storage } from "./storage.js";

/** Consecutive steps for one backend. */
export interface Run {
  /** The index of the first in the plan. */
  readonly start: number;
  readonly steps: readonly Step[];
  readonly isRemote: boolean;
}

export interface Leg extends Run {
  readonly uploads: Transfer[];
  readonly downloads: Transfer[];
}

export interface Route {
  /** The runs, and remote ones without steps wherever a copy has no other to go with. */
  readonly legs: readonly Leg[];
  /** The slots whose state is also used on the side where it does not live. */
  readonly visitors: ReadonlySet<number>;
}

/**
 * @param remoteSlots Which slots' state lives on the accelerator.
 * @param isWatched Whether the host needs an operand before its step, wherever that runs.
 */
export function route(
  runs: readonly Run[],
  { slots, outputs }: SimplifiedGraph,
  { locate, steps }: Plan,
  remoteSlots: readonly boolean[],
  isWatched: (operand: Node) => boolean = () => false,
): Route {
  const legs: Leg[] = [];
  const visitors = new Set<number>();
  /** For each buffer, the sides that hold its latest value. */
  const holders = new Map<string, Set<boolean>>();
  const visit = (node: Node, isRemote: boolean): string => {
    const { region, offset } = locate(node);
    if (region !== ARENA && remoteSlots[region - 1] !== isRemote) visitors.add(region - 1);
    return `${region} ${offset}`;
  };
  const hold = (node: Node, isRemote: boolean): void => void holders.set(visit(node, isRemote), new Set([isRemote]));
  const addLeg = (run: Run): Leg => legs[legs.push({ ...run, uploads: [], downloads: [] }) - 1];

  /** Makes sure of a value on one side, by adding to the remote leg that `carrier` gives. */
  const need = (node: Node, isRemote: boolean, carrier: () => Leg): void => {
    if (node.storage.size === 0) return;
    const sides = holders.get(visit(node, isRemote));
    if (sides === undefined || sides.has(isRemote)) return;
    sides.add(isRemote);
    carrier()[isRemote ? "uploads" : "downloads"].push({ ...locate(node), byteLength: node.storage.byteLength });
  };

  for (const [index, slot] of slots.entries()) if (slot.size > 0) hold(slot, remoteSlots[index]);
  let latest: Leg | undefined;
  for (const run of runs) {
    const leg: Leg = { ...run, uploads: [], downloads: [] };
    const before = (): Leg => (latest ??= addLeg({ start: run.start, steps: [], isRemote: true }));
    for (const step of run.steps) {
      // An update finds its base in its result's memory.
      const operands = baseOf(step) ? [...step.reads, step.writes[0]] : step.reads;
      for (const operand of operands) need(operand, run.isRemote, run.isRemote ? () => leg : before);
      for (const operand of step.reads.filter(isWatched)) need(operand, false, before);
      for (const written of step.writes) if (written.size > 0) hold(written, run.isRemote);
    }
    legs.push(leg);
    if (run.isRemote) latest = leg;
  }

  // State that was changed abroad comes home only now, so that a run which fails leaves it as it was.
  const last = (): Leg =>
    legs.at(-1)?.isRemote ? (legs.at(-1) as Leg) : addLeg({ start: steps.length, steps: [], isRemote: true });
  for (const output of outputs) need(output, false, () => latest ?? last());
  for (const [index, slot] of slots.entries()) if (slot.attrs.source !== "host") need(slot, remoteSlots[index], last);
  return { legs, visitors };
}

/** Where a plan's regions lie on each side. */
export interface Regions {
  readonly host: readonly (Block | undefined)[];
  readonly remote?: readonly (RemoteBlock | undefined)[];
}

/** An executor's memory on its accelerator: the arena, and room for state that a run uses on both sides. */
export class RemoteMemory {
  readonly #accelerator: Accelerator;
  readonly #backend: Backend;
  #arena: RemoteBlock | undefined;
  #loans: { free(): void }[] = [];
  #mirrored: Storage[] = [];

  constructor(accelerator: Accelerator, backend: Backend) {
    this.#accelerator = accelerator;
    this.#backend = backend;
  }

  /** Completes the host's regions. They are valid until `finish`. */
  regionsFor(
    { plan, visitors }: Compiled,
    { slots }: SimplifiedGraph,
    bindings: readonly unknown[],
    onHost: Regions["host"],
  ): Regions {
    const host = [...onHost];
    const remote: (RemoteBlock | undefined)[] = [this.#reserveArena(plan.arenaBytes)];
    for (const [slot, binding] of bindings.entries()) {
      const isVisitor = visitors.has(slot);
      if (binding instanceof RemoteStorage) {
        remote.push(binding.block);
        if (isVisitor) host[slot + 1] = this.#lend(this.#backend.allocate(binding.byteLength));
      } else if (binding instanceof Storage && isVisitor) {
        const isFrozen = slots[slot].attrs.source === "frozen";
        remote.push(isFrozen ? this.#mirror(binding) : this.#lend(this.#accelerator.allocate(binding.byteLength)));
      } else remote.push(undefined);
    }
    return { host, remote };
  }

  finish(hasSucceeded: boolean): void {
    for (const loan of this.#loans.splice(0)) loan.free();
    for (const storage of this.#mirrored.splice(0)) {
      if (hasSucceeded && storage.mirror) storage.mirror.block.isCurrent = true;
      else storage.dropMirror();
    }
    if (this.#arena?.hasFailed) this.#arena = undefined;
  }

  dispose(): void {
    this.#arena?.free();
    this.#arena = undefined;
  }

  #lend<Loan extends { free(): void }>(loan: Loan): Loan {
    this.#loans.push(loan);
    return loan;
  }

  #mirror(storage: Storage): RemoteBlock {
    if (storage.mirror?.owner !== this.#accelerator) storage.dropMirror();
    storage.mirror ??= { owner: this.#accelerator, block: this.#accelerator.allocate(storage.byteLength) };
    if (!storage.mirror.block.isCurrent) this.#mirrored.push(storage);
    return storage.mirror.block;
  }

  #reserveArena(byteLength: number): RemoteBlock {
    if (this.#arena === undefined || this.#arena.byteLength < byteLength) {
      this.dispose();
      this.#arena = this.#accelerator.allocate(byteLength);
    }
    return this.#arena;
  }
}
