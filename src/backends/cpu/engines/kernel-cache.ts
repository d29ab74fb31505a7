import type { Target } from "../../../kernels/language/emitter.js";
import type { Kernel } from "../../../kernels/task.js";

export interface LoadedCode {
  /** What an `Invoke` takes to call it. */
  readonly entry: number;
  unload(): void;
}

/** Enough for several models, so that a program that is compiled again finds its kernels. */
export const IDLE_KERNELS = 512;

/** Kernels by key. Those that no job holds are dropped, least recently used first. */
export class KernelCache {
  generated = 0;
  readonly #target: Target;
  readonly #load: (code: Uint8Array) => LoadedCode;
  readonly #loaded = new Map<string, { readonly code: LoadedCode; holders: number }>();
  /** Oldest first. */
  readonly #idle = new Map<string, LoadedCode>();

  constructor(target: Target, load: (code: Uint8Array) => LoadedCode) {
    this.#target = target;
    this.#load = load;
  }

  get size(): number {
    return this.#loaded.size;
  }

  /** The kernel's entry, which stays valid until the matching `release`. */
  acquire(kernel: Kernel): number {
    let record = this.#loaded.get(kernel.key);
    if (!record) {
      record = { code: this.#load(this.#target.assemble((k) => kernel.emit(k))), holders: 0 };
      this.#loaded.set(kernel.key, record);
      this.generated++;
    }
    record.holders++;
    this.#idle.delete(kernel.key);
    return record.code.entry;
  }

  release(key: string): void {
    const record = this.#loaded.get(key);
    if (!record || --record.holders > 0) return;
    this.#idle.set(key, record.code);
    if (this.#idle.size <= IDLE_KERNELS) return;
    const [[oldest, code]] = this.#idle;
    this.#idle.delete(oldest);
    this.#loaded.delete(oldest);
    code.unload();
  }
}
