// The entry point of this layer: opens a backend by name, and falls back from native code to WebAssembly for `auto`.

import { checkInteger } from "../base/checks.js";
import { GgmlError } from "../base/errors.js";
import { defaultThreadCount, singleThreadReason } from "../base/host/system.js";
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
  const whyOne = singleThreadReason();
  return { backend: new CpuBackend(engine, whyOne ? 1 : threads), fallbackReason: whyOne ?? whyNotNative };
}

export function selectBackend(name: CpuBackendName | "auto", threads: number = defaultThreadCount()): BackendSelection {
  if (name !== "auto" && !NAMES.includes(name)) {
    const choices = `auto, ${NAMES.join(", ")} or webgpu`;
    throw new GgmlError("ARGUMENT", `there is no backend "${String(name)}"; choose ${choices}`);
  }
  checkInteger("threads", threads, 1, MAX_THREADS);
  if (typeof WebAssembly === "undefined") {
    throw new GgmlError("UNSUPPORTED", "every backend needs WebAssembly, which is turned off here");
  }
  if (name === "reference") return { backend: referenceBackend };
  if (name === "wasm") return onEngine(wasmEngine(), threads);
  const native = nativeEngine({ hasOptedIn: name === "native" });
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
