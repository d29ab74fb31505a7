/** How any thread calls a loaded kernel. Workers import this, so it knows nothing of generating code. */
import { GgmlError } from "../../../base/errors.js";
import { loadNativeHost } from "../../../base/host/native.js";

/** Arguments and scratch are addresses in the WebAssembly memory, for either engine. Gives 0, or 1 after `fail`. */
export type Invoke = (entry: number, args: number, scratch: number) => number;

/**
 * A WebAssembly kernel's entry is the address of these cells, which its module's bytes follow. A slot is reused once
 * its kernel is unloaded, which bounds each thread's cache; an id never is.
 */
export const MODULE = { slot: 0, id: 1, byteLength: 2, cells: 3 } as const;

/** The heap's tables are made of 8-byte cells, each a float64 or a kernel's argument. */
export const CELL = 8;

interface Instance {
  readonly id: number;
  readonly kernel: (args: number, scratch: number) => number;
}

/** One thread's way into the WebAssembly memory and the kernels. */
export class Linker {
  cells: Float64Array;
  readonly #memory: WebAssembly.Memory;
  readonly #instances: (Instance | undefined)[] = [];
  #native: Invoke | undefined;

  constructor(memory: WebAssembly.Memory) {
    this.#memory = memory;
    this.cells = new Float64Array(memory.buffer);
  }

  /** Catches up with a memory that has grown. */
  cover(byteLength: number): void {
    if (this.cells.length * CELL >= byteLength) return;
    // News of another thread's growing comes late, unless this one grows too.
    if (this.#memory.buffer.byteLength < byteLength) this.#memory.grow(0);
    this.cells = new Float64Array(this.#memory.buffer);
  }

  /** For the engine with this trampoline. */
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

  #instantiate(header: number): Instance {
    const { cells } = this;
    const bytes = new Uint8Array(cells.buffer, (header + MODULE.cells) * CELL, cells[header + MODULE.byteLength]);
    const module = new WebAssembly.Module(bytes.slice());
    const { exports } = new WebAssembly.Instance(module, { env: { memory: this.#memory, address: bytes.byteOffset } });
    const instance = { id: cells[header + MODULE.id], kernel: exports.kernel as Instance["kernel"] };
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

/** A kernel called `fail`. Only the job's owner knows what that means. */
export class KernelError extends Error {
  readonly stage: number;
  readonly detail: number;

  constructor(stage: number, detail: number) {
    super(`a kernel of stage ${stage} failed with ${detail}`);
    this.stage = stage;
    this.detail = detail;
  }
}
