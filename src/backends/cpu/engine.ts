// An engine loads and calls generated code: WebAssembly modules or native machine code (engines/). Each has a cache of
// its loaded kernels.
import type { Target } from "../../kernels/language/emitter.js";
import type { Kernel, Work } from "../../kernels/task.js";
import type { Block } from "../heap.js";

export interface Engine {
  readonly name: "wasm" | "native";
  readonly target: Target;
  readonly kernels: KernelCache;
  /** The address through which every native kernel is called; 0 for WebAssembly. */
  readonly trampoline: number;
  /** Memory that this engine's kernels can address. */
  allocate(byteLength: number): Block;
  addressOf(block: Block): number;
}

export interface LoadedCode {
  /** The handle that `Invoke` takes. */
  readonly entry: number;
  unload(): void;
}

interface CachedKernel {
  readonly code: LoadedCode;
  references: number;
}

/** Enough for several models, so that a program that is compiled again finds its kernels. */
export const MAX_IDLE_KERNELS = 512;

/** Reference-counted kernels, by key. Those that no job references are kept in an LRU cache. */
export class KernelCache {
  /** How many kernels have been generated. A warm program should add none. */
  generated = 0;
  readonly #target: Target;
  readonly #load: (code: Uint8Array) => LoadedCode;
  readonly #loaded = new Map<string, CachedKernel>();
  /** Oldest first. */
  readonly #idle = new Map<string, LoadedCode>();

  constructor(target: Target, load: (code: Uint8Array) => LoadedCode) {
    this.#target = target;
    this.#load = load;
  }

  get size(): number {
    return this.#loaded.size;
  }

  /** Generates the kernel if needed. Returns its entry, which stays valid until the matching `release`. */
  acquire(kernel: Kernel): number {
    const record = this.#loaded.get(kernel.key) ?? this.#add(kernel, this.#target.assemble(kernel.emit));
    record.references++;
    this.#idle.delete(kernel.key);
    return record.code.entry;
  }

  /**
   * Generates the kernels that these works call, up to as many as the cache keeps unreferenced. Yields wherever the
   * caller may pause or abort.
   */
  *warmUp(works: Iterable<Work>): Generator<undefined, void> {
    const keys = new Set<string>();
    for (const { tasks } of works) {
      yield;
      for (const { calls } of tasks) {
        for (const { kernel } of calls) {
          if (keys.has(kernel.key)) continue;
          if (keys.add(kernel.key).size > MAX_IDLE_KERNELS) return;
          if (!this.#loaded.has(kernel.key)) {
            const code = yield* this.#target.assembleInPhases(kernel.emit);
            // Another device may have generated it during a pause.
            if (!this.#loaded.has(kernel.key)) this.#add(kernel, code);
          }
          this.acquire(kernel);
          this.release(kernel.key);
          yield;
        }
      }
    }
  }

  release(key: string): void {
    const record = this.#loaded.get(key);
    if (!record || --record.references > 0) return;
    this.#idle.set(key, record.code);
    if (this.#idle.size <= MAX_IDLE_KERNELS) return;
    const [[oldest, code]] = this.#idle;
    this.#idle.delete(oldest);
    this.#loaded.delete(oldest);
    code.unload();
  }

  #add({ key }: Kernel, code: Uint8Array): CachedKernel {
    const record = { code: this.#load(code), references: 0 };
    this.#loaded.set(key, record);
    this.generated++;
    return record;
  }
}
