import { needsOptIn, type Unavailable } from "../../base/host/native.js";
import type { Target } from "../../kernels/language/emitter.js";
import type { Block } from "../memory/heap.js";
import type { KernelCache } from "./engines/kernel-cache.js";
import { createNativeEngine } from "./engines/native.js";
import { createWasmEngine } from "./engines/wasm.js";

export { defaultThreadCount } from "../../base/host/cores.js";

/** A way to load and call generated code. */
export interface Engine {
  readonly name: "wasm" | "native";
  readonly target: Target;
  readonly kernels: KernelCache;
  /** How many times code has been generated, which a warm program should not raise. */
  readonly kernelsGenerated: number;
  /** The address through which every native kernel is called; 0 for WebAssembly. */
  readonly trampoline: number;
  /** Memory that this engine's kernels can address. */
  allocate(byteLength: number): Block;
  addressOf(block: Block): number;
}

let wasm: Engine | undefined;
let native: Engine | Unavailable | undefined;

export function wasmEngine(): Engine {
  wasm ??= createWasmEngine();
  return wasm;
}

/** Where native code is untested, only a user who names it gets it. */
export function nativeEngine({ isNamed = false } = {}): Engine | Unavailable {
  const refusal = isNamed ? undefined : needsOptIn();
  if (refusal) return refusal;
  native ??= createNativeEngine();
  return native;
}
