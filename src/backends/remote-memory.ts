import type { Simplified } from "../plan/simplify.js";
import type { Accelerator, RemoteBlock } from "./accelerator.js";
import type { Backend } from "./backend.js";
import type { Compiled } from "./compiled.js";
import type { Block } from "./memory/heap.js";
import { RemoteStorage } from "./remote-storage.js";
import { Storage } from "./storage.js";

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
    { slots }: Simplified,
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
