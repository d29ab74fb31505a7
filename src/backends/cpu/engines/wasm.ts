// The WebAssembly engine. Each kernel is a module of its own, whose bytes are stored in the heap, so that any thread
// can find and compile it without a message.
import { supportsRelaxedSimd, wasmTarget } from "../../../kernels/targets/wasm/simd128.js";
import { allocate, type Block, wasmAddressOf } from "../../heap.js";
import { type Engine, KernelCache, type LoadedCode } from "../engine.js";
import { CELL, MODULE } from "./linker.js";

let wasm: Engine | undefined;

export function wasmEngine(): Engine {
  if (wasm) return wasm;
  const target = wasmTarget({ relaxed: supportsRelaxedSimd() });
  wasm = {
    name: "wasm",
    target,
    kernels: new KernelCache(target, loadModule),
    trampoline: 0,
    allocate: (byteLength: number): Block => allocate(byteLength),
    addressOf: wasmAddressOf,
  };
  return wasm;
}

const freeSlots: number[] = [];
let slots = 0;
let modules = 0;

export function modulesUnloaded(): number {
  return modules - slots + freeSlots.length;
}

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
