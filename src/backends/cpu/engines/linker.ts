// Calls loaded kernels from any thread. Workers load this module, so it must not import the code generators.
import { GgmlError } from "../../../base/errors.js";
import { loadNativeHost } from "../../../base/host/native.js";

/** `args` and `scratch` are addresses in the WebAssembly memory, on either engine. Returns 0, or 1 after `fail`. */
export type Invoke = (entry: number, args: number, scratch: number) => number;

/**
 * A WebAssembly kernel's entry points to this header, and the module's bytes follow it. A slot is reused once its
 * kernel is unloaded, which bounds each thread's cache of instances. An id is never reused.
 */
export const MODULE = { slot: 0, id: 1, byteLength: 2, cells: 3 } as const;

/** The heap's tables are made of 8-byte cells, each a float64 or a kernel's argument. */
export const CELL = 8;

interface KernelInstance {
  readonly id: number;
  readonly kernel: (args: number, scratch: number) => number;
}

/** One thread's view of the WebAssembly memory, and its own instances of the kernels. */
export class Linker {
  cells: Float64Array;
  readonly #memory: WebAssembly.Memory;
  readonly #instances: (KernelInstance | undefined)[] = [];
  #native: Invoke | undefined;

  constructor(memory: WebAssembly.Memory) {
    this.#memory = memory;
    this.cells = new Float64Array(memory.buffer);
  }

  /** Refreshes `cells` if the memory has grown to `byteLength`. */
  refreshView(byteLength: number): void {
    if (this.cells.length * CELL >= byteLength) return;
    // A thread sees another's `grow` only after a delay, unless it calls `grow` itself.
    if (this.#memory.buffer.byteLength < byteLength) this.#memory.grow(0);
    this.cells = new Float64Array(this.#memory.buffer);
  }

  /** The `Invoke` for the engine with this trampoline. */
  invoker(trampoline: number): Invoke {
    if (trampoline === 0) return this.#wasm;
    this.#native ??= this.#linkNative(trampoline);
    return this.#native;
  }

  readonly #wasm: Invoke = (entry: number, args: number, scratch: number): number => {
    const header = entry / CELL;
    const instance = this.#instances[this.cells[header + MODULE.slot]];
    const isCurrent = instance !== undefined && instance.id === this.cells[header + MODULE.id];
    return (isCurrent ? instance : this.#instantiate(header)).kernel(args, scratch);
  };

  #instantiate(header: number): KernelInstance {
    const { cells } = this;
    const bytes = new Uint8Array(cells.buffer, (header + MODULE.cells) * CELL, cells[header + MODULE.byteLength]);
    const module = new WebAssembly.Module(bytes.slice());
    const { exports } = new WebAssembly.Instance(module, { env: { memory: this.#memory, address: bytes.byteOffset } });
    const instance = { id: cells[header + MODULE.id], kernel: exports.kernel as KernelInstance["kernel"] };
    this.#instances[cells[header + MODULE.slot]] = instance;
    return instance;
  }

  #linkNative(trampoline: number): Invoke {
    const host = loadNativeHost();
    if ("unavailable" in host) throw new GgmlError("BACKEND", host.unavailable);
    const call = host.functionAt(trampoline);
    const base = host.addressOf(this.#memory.buffer);
    return (entry: number, args: number, scratch: number): number => call(base + args, base + scratch, entry);
  }
}

/** A kernel called `fail`, as for an index out of range. Only the job's owner knows what `detail` means. */
export class KernelError extends Error {
  readonly stage: number;
  readonly detail: number;

  constructor(stage: number, detail: number) {
    super(`a kernel of stage ${stage} failed with ${detail}`);
    this.stage = stage;
    this.detail = detail;
  }
}
