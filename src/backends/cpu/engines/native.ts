import { messageOf } from "../../../base/errors.js";
import { loadNativeHost, type NativeHost, type Unavailable } from "../../../base/host/native.js";
import { at, type Emitter } from "../../../kernels/language/emitter.js";
import { avx2 } from "../../../kernels/targets/x64/avx2.js";
import { featureProbe, missingAvx2Feature, trampoline } from "../../../kernels/targets/x64/stubs.js";
import { allocate, type Block } from "../../memory/heap.js";
import type { Engine } from "../engine.js";
import { KernelCache, type LoadedCode } from "./kernel-cache.js";

const PROBE_WORDS = 16;

function loadCode(host: NativeHost, code: Uint8Array): LoadedCode {
  const entry = host.mapCode(code);
  const byteLength = code.length;
  return { entry, unload: (): void => host.unmapCode(entry, byteLength) };
}

/** The host is loaded before an engine exists, so every block has this address. */
function addressOf(block: Block): number {
  return block.nativeAddress as number;
}

/** Runs a kernel that takes no arguments, and gives the start of its scratch memory. */
function runOnce(host: NativeHost, through: number, code: Uint8Array): ArrayBuffer {
  const scratch = allocate(PROBE_WORDS * 4);
  let loaded: LoadedCode | undefined;
  try {
    scratch.clear();
    loaded = loadCode(host, code);
    host.functionAt(through)(0, addressOf(scratch), loaded.entry);
    return scratch.bytes(0, scratch.byteLength).slice().buffer;
  } finally {
    loaded?.unload();
    scratch.free();
  }
}

const LANES = Array.from({ length: avx2.lanes }, (_, lane) => lane);

/** Uses each extension that the target needs: integer vectors, fused multiply-add and half floats. */
function selfTest(k: Emitter): void {
  const lanes = k.f32.fromInts(k.i32.add(k.i32.ofLanes(LANES), 1));
  k.f32.store("f32", at(k.scratch), k.f32.narrow(k.f32.mulAdd(lanes, lanes, 0.5), "f16"));
}

function refusal(host: NativeHost, through: number): string | undefined {
  const missing = missingAvx2Feature(new Uint32Array(runOnce(host, through, featureProbe())));
  if (missing !== undefined) return `native code needs ${missing}, which this machine lacks`;
  const actual = new Float32Array(runOnce(host, through, avx2.assemble(selfTest)), 0, LANES.length).join();
  const expected = LANES.map((lane) => (lane + 1) ** 2 + 0.5).join();
  return actual === expected ? undefined : `the self-test of native code gave ${actual} instead of ${expected}`;
}

function open(host: NativeHost): Engine | Unavailable {
  const through = host.mapCode(trampoline());
  const unavailable = refusal(host, through);
  if (unavailable !== undefined) return { unavailable };
  const kernels = new KernelCache(avx2, (code) => loadCode(host, code));
  return {
    name: "native",
    target: avx2,
    kernels,
    get kernelsGenerated(): number {
      return kernels.generated;
    },
    trampoline: through,
    allocate: (byteLength: number): Block => allocate(byteLength, { spill: true }),
    addressOf,
  };
}

export function createNativeEngine(): Engine | Unavailable {
  const host = loadNativeHost();
  try {
    return "unavailable" in host ? host : open(host);
  } catch (error) {
    return { unavailable: messageOf(error) };
  }
}
