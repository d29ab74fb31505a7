// The entry point of this layer: opens a backend by name, and falls back from native code to WebAssembly for `auto`.
import { GgmlError } from "../base/errors.js";
import { defaultThreadCount, singleThreadReason } from "../base/host/system.js";
import { show } from "../base/values.js";
import type { Accelerator, Backend } from "./backend.js";
import { CpuBackend } from "./cpu/backend.js";
import type { Engine } from "./cpu/engine.js";
import { nativeEngine } from "./cpu/engines/native.js";
import { wasmEngine } from "./cpu/engines/wasm.js";
import { MAX_THREADS } from "./cpu/threads/control-block.js";
import { referenceBackend } from "./reference.js";

const NAMES = ["native", "wasm", "reference"] as const;
export type CpuBackendName = (typeof NAMES)[number];
export type BackendName = CpuBackendName | "webgpu";

export interface BackendSelection {
  readonly backend: Backend;
  readonly accelerator?: Accelerator;
  /** Why only one thread is available, or else why `auto` did not get the native backend. */
  readonly fallbackReason?: string;
}

function onEngine(engine: Engine, threads: number, whyNotNative?: string): BackendSelection {
  const whySingleThread = singleThreadReason();
  return {
    backend: new CpuBackend(engine, whySingleThread ? 1 : threads),
    fallbackReason: whySingleThread ?? whyNotNative,
  };
}

export function selectBackend(name: CpuBackendName | "auto", threads: number = defaultThreadCount()): BackendSelection {
  if (name !== "auto" && !NAMES.includes(name)) {
    throw new GgmlError(
      "ARGUMENT",
      `there is no backend "${String(name)}"; choose auto, ${NAMES.join(", ")} or webgpu`,
    );
  }
  if (!Number.isInteger(threads) || threads < 1 || threads > MAX_THREADS) {
    throw new GgmlError("ARGUMENT", `threads must be a whole number from 1 to ${MAX_THREADS}, not ${show(threads)}`);
  }
  if (typeof WebAssembly === "undefined") {
    throw new GgmlError("UNSUPPORTED", "every backend needs WebAssembly, which is turned off here");
  }
  if (name === "reference") return { backend: referenceBackend };
  if (name === "wasm") return onEngine(wasmEngine(), threads);
  const native = nativeEngine({ isNamed: name === "native" });
  if (!("unavailable" in native)) return onEngine(native, threads);
  if (name === "auto") return onEngine(wasmEngine(), threads, native.unavailable);
  throw new GgmlError("UNSUPPORTED", `the native backend is not available, but wasm is: ${native.unavailable}`);
}

/** WebGPU comes with the best CPU backend, for the ops that it lacks and the variables that stay on the host. */
export async function openBackend(name: BackendName | "auto", threads?: number): Promise<BackendSelection> {
  if (name !== "webgpu") return selectBackend(name, threads);
  const { backend } = selectBackend("auto", threads);
  const { openWebGpu } = await import("./webgpu/backend.js");
  return { backend, accelerator: await openWebGpu(), fallbackReason: singleThreadReason() };
}
