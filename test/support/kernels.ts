import { createRequire } from "node:module";
import { type Engine, KernelCache } from "../../src/backends/cpu/engine.js";
import { KernelError } from "../../src/backends/cpu/engines/linker.js";
import { createNativeEngine, nativeEngine } from "../../src/backends/cpu/engines/native.js";
import { wasmEngine } from "../../src/backends/cpu/engines/wasm.js";
import { Job } from "../../src/backends/cpu/threads/job.js";
import { reserveScratch } from "../../src/backends/cpu/threads/thread-pool.js";
import type { Block } from "../../src/backends/heap.js";
import { PAGE } from "../../src/backends/heap.js";
import { roundUp } from "../../src/base/math.js";
import type { Target } from "../../src/kernels/language/emitter.js";
import type { Machine } from "../../src/kernels/language/ir.js";
import { neonDot, neonI8mm, neonInt8Machine } from "../../src/kernels/targets/arm64/neon.js";
import { avx512, avx512Machine, avx512Vnni, avx512VnniMachine } from "../../src/kernels/targets/x64/avx512.js";
import { resolvePointer, type Work } from "../../src/kernels/task.js";
import { bochsFor } from "./bochs.js";
import { type Emulator, interpreterOf } from "./interpreter.js";

const native = nativeEngine();

/** WebAssembly, and native code where it is available. */
export const engines: Engine[] = "unavailable" in native ? [wasmEngine()] : [wasmEngine(), native];

const emulators = new Map<Engine, Emulator>();
/** The addresses of the pages that follow the regions of an emulated run. */
const emulatedGuardPages = new Set<number>();

/** Only `runWork` can run this engine's kernels. It has the WebAssembly engine's memory. */
function emulated(name: string, emulator: Emulator): Engine {
  const { target } = emulator;
  const kernels = new KernelCache(target, () => ({ entry: 0, unload() {} }));
  const engine = { ...wasmEngine(), name, target, kernels } as unknown as Engine;
  emulators.set(engine, emulator);
  return engine;
}

const interpreted = (target: Target, machine: Machine): Engine =>
  emulated("interpreted", interpreterOf(target, machine));

/** Set by the projects of these names. */
const EMULATOR = process.env.GGML_TS_TEST_EMULATOR as "interpreted" | "bochs" | undefined;

function targetsToTest(): Engine[] {
  if (EMULATOR === "interpreted")
    return [interpreted(avx512, avx512Machine), interpreted(avx512Vnni, avx512VnniMachine)];
  if (EMULATOR === "bochs")
    return [avx512, avx512Vnni].map((target) => emulated("bochs", bochsFor(target, emulatedGuardPages)));
  if ("unavailable" in native) return engines;
  const names = process.arch === "x64" ? ["avx512", "avx-vnni", "avx2"] : ["neon-i8mm", "neon-dot", "neon"];
  const all = [...engines, ...names.map((name) => createNativeEngine(name) as Engine)];
  return all.filter((engine, index) => all.findIndex(({ target }) => target === engine.target) === index);
}

/** `engines`, and every other target that runs here. Under an emulator, it is both of AVX-512 instead. */
export const everyTarget: Engine[] = targetsToTest();

/** One of `everyTarget` for each engine and vector width. The others differ only in their int8 products. */
export const everyFloatTarget: Engine[] = everyTarget.filter(
  ({ name, target }, index) =>
    everyTarget.findIndex((other) => other.name === name && other.target.lanes === target.lanes) === index,
);

/** `everyTarget`, to which the interpreter adds the Arm targets that differ from NEON only in their int8 products. */
export const everyInt8Target: Engine[] =
  EMULATOR === "interpreted"
    ? [...everyTarget, ...[neonI8mm, neonDot].map((target) => interpreted(target, neonInt8Machine))]
    : everyTarget;

/** A NaN in f32, f16 and bf16 alike, and unlike the all-ones of a mask, so that reading a canary shows too. */
export const CANARY = Buffer.alloc(PAGE, Uint8Array.of(0xa5, 0xff, 0xc3, 0x7f));
const CANARY_WORD = CANARY.readInt32LE();

/** The system's page size, which on Arm may be larger than the heap's, and a call that opens or closes one page. */
function systemPages(): { byteLength: number; setAccess(page: number, isOpen: boolean): boolean } {
  const koffi = createRequire(import.meta.url)("koffi");
  if (process.platform === "win32") {
    const [PAGE_NOACCESS, PAGE_READWRITE] = [1, 4];
    const change = koffi.load("kernel32.dll").func("int VirtualProtect(intptr_t, size_t, uint32_t, void *)");
    const setAccess = (page: number, isOpen: boolean): boolean =>
      change(page, PAGE, isOpen ? PAGE_READWRITE : PAGE_NOACCESS, new Uint32Array(1)) !== 0;
    return { byteLength: PAGE, setAccess };
  }
  const [PROT_NONE, PROT_READ_WRITE] = [0, 3];
  const libc = koffi.load(null);
  const byteLength = libc.func("int getpagesize()")();
  const mprotect = libc.func("int mprotect(intptr_t, size_t, int)");
  return {
    byteLength,
    setAccess: (page, isOpen) => mprotect(page, byteLength, isOpen ? PROT_READ_WRITE : PROT_NONE) === 0,
  };
}

const pages = "unavailable" in native ? undefined : systemPages();
const GUARD_BYTES = pages?.byteLength ?? PAGE;

function protect(page: number, { isOpen }: { isOpen: boolean }): void {
  if (!pages?.setAccess(page, isOpen)) throw new Error("the system refused a guard page");
}

function checkCanary(bytes: Uint8Array, where: string): void {
  if (CANARY.equals(bytes)) return;
  const index = bytes.findIndex((byte, position) => byte !== CANARY[position]);
  throw new Error(`a kernel wrote to byte ${index} of the ${PAGE} ${where}`);
}

/** A region's copy in the heap. A canary precedes it. Another follows, which native code and Bochs cannot even read. */
class Guarded {
  readonly address: number;
  readonly #block: Block;
  readonly #original: Uint8Array;
  readonly #start: number;
  readonly #end: number;
  readonly #guardPage: number;
  readonly #isNative: boolean;

  constructor(engine: Engine, view: ArrayBufferView) {
    this.#original = new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
    this.#block = engine.allocate(PAGE + view.byteLength + 2 * GUARD_BYTES);
    const base = engine.addressOf(this.#block);
    this.#end = roundUp(base + PAGE + view.byteLength, GUARD_BYTES) - base;
    this.#start = this.#end - view.byteLength;
    this.address = base + this.#start;
    this.#block.bytes(this.#start - PAGE, PAGE).set(CANARY);
    this.#block.bytes(this.#start, view.byteLength).set(this.#original);
    this.#block.bytes(this.#end, PAGE).set(CANARY);
    this.#guardPage = base + this.#end;
    this.#isNative = engine.name === "native";
    if (this.#isNative) protect(this.#guardPage, { isOpen: false });
    else emulatedGuardPages.add(this.#guardPage);
  }

  collect(region: number): void {
    checkCanary(this.#block.bytes(this.#start - PAGE, PAGE), `before region ${region}`);
    if (!this.#isNative) checkCanary(this.#block.bytes(this.#end, PAGE), `after region ${region}`);
    this.#original.set(this.#block.bytes(this.#start, this.#original.length));
  }

  free(): void {
    if (this.#isNative) protect(this.#guardPage, { isOpen: true });
    else emulatedGuardPages.delete(this.#guardPage);
    this.#block.free();
  }
}

/** Makes every call in order, on one thread. */
function emulate(emulator: Emulator, { tasks, bases }: Work, stage: number, addresses: number[], scratch: Block): void {
  const memory = wasmEngine();
  for (const call of tasks.flatMap(({ calls }) => calls)) {
    const values = BigInt64Array.from(call.args, (arg) => {
      if (typeof arg === "number") return BigInt(arg);
      const { region, offset } = resolvePointer(bases, resolvePointer(call.bases, arg));
      return BigInt(addresses[region] + offset);
    });
    const args = memory.allocate(values.byteLength + 8);
    args.bytes(0, values.byteLength).set(new Uint8Array(values.buffer));
    const status = emulator.load(call.kernel)(memory.addressOf(args), memory.addressOf(scratch));
    args.free();
    if (status !== 0) throw new KernelError(stage, Buffer.from(scratch.bytes(0, 4)).readInt32LE());
  }
}

function runStage(engine: Engine, work: Work, stage: number, addresses: number[], threads: number): void {
  // `fail` writes a word, whatever was declared.
  const declared = Math.max(4, work.scratchBytes);
  const { block, stride } = reserveScratch(declared, threads);
  const canaries = Array.from({ length: threads }, (_, thread) => {
    const { buffer, byteOffset } = block.bytes(thread * stride, stride);
    new Int32Array(buffer, byteOffset, Math.ceil(declared / 4)).fill(CANARY_WORD);
    const canary = block.bytes(thread * stride + declared, PAGE);
    canary.set(CANARY);
    return canary;
  });
  const emulator = emulators.get(engine);
  const job = emulator ? undefined : new Job(engine, [{ work, barrier: true }], { threads });
  try {
    job?.bind(addresses);
    job?.runSync();
    if (emulator) emulate(emulator, work, stage, addresses, block);
  } catch (error) {
    throw error instanceof KernelError ? new KernelError(stage, error.detail) : error;
  } finally {
    job?.dispose();
    for (const canary of canaries) checkCanary(canary, `after the ${work.scratchBytes} bytes of scratch declared`);
  }
}

/**
 * Runs each work in turn on copies of the regions (region `i` is `Pointer.region` `i`), and copies them back, also
 * after a `KernelError`. Scratch memory starts as NaNs. Throws if a kernel writes outside its memory.
 *
 * On the native engine, so much as reading past a region's end is a segmentation fault, which Vitest reports as a
 * worker that exited unexpectedly. A region's start is therefore only as aligned as its length.
 */
export function runWork(engine: Engine, work: Work | Work[], regions: ArrayBufferView[], threads = 1): void {
  const copies = regions.map((view) => new Guarded(engine, view));
  const addresses = copies.map(({ address }) => address);
  try {
    for (const [stage, each] of [work].flat().entries()) runStage(engine, each, stage, addresses, threads);
  } finally {
    try {
      for (const [region, copy] of copies.entries()) copy.collect(region);
    } finally {
      for (const copy of copies) copy.free();
    }
  }
}
