import { supportsRelaxedSimd, wasmTarget } from "../../../kernels/targets/wasm/simd128.js";
import { allocate, type Block, wasmAddressOf } from "../../heap.js";
import type { Engine } from "../engine.js";
import { KernelCache, type LoadedCode } from "../engine.js";
import { CELL, MODULE } from "./linker.js";

const freeSlots: number[] = [];
let slots = 0;
let modules = 0;

export function modulesUnloaded(): number {
  return modules - slots + freeSlots.length;
}

/** The module goes into the heap, where each thread finds and compiles it without a message. */
function loadModule(code: Uint8Array): LoadedCode {
  const headerBytes = MODULE.cells * CELL;
  const block = allocate(headerBytes + code.length);
  const bytes = block.bytes(0, block.byteLength);
  const header = new Float64Array(bytes.buffer, bytes.byteOffset, MODULE.cells);
  const slot = freeSlots.pop() ?? slots++;
  header[MODULE.slot] = slot;
  header[MODULE.id] = ++modules;
  header[MODULE.byteLength] = code.length;
  bytes.set(code, headerBytes);
  return {
    entry: wasmAddressOf(block),
    unload(): void {
      freeSlots.push(slot);
      block.free();
    },
  };
}

export function createWasmEngine(): Engine {
  const target = wasmTarget({ relaxed: supportsRelaxedSimd() });
  const kernels = new KernelCache(target, loadModule);
  return {
    name: "wasm",
    target,
    kernels,
    get kernelsGenerated(): number {
      return kernels.generated;
    },
    trampoline: 0,
    allocate: (byteLength: number): Block => allocate(byteLength),
    addressOf: wasmAddressOf,
  };
}

let wasm: Engine | undefined;

export function wasmEngine(): Engine {
  wasm ??= createWasmEngine();
  return wasm;
}
