import { GgmlError, messageOf } from "../../../base/errors.js";
import { loadNativeHost, type NativeHost, needsOptIn, type Unavailable } from "../../../base/host/native.js";
import { environmentVariableIfAllowed } from "../../../base/host/system.js";
import { show } from "../../../base/values.js";
import { at, type Emitter, type Target } from "../../../kernels/language/emitter.js";
import { times } from "../../../kernels/loops.js";
import { trampoline as arm64Trampoline } from "../../../kernels/targets/arm64/machine.js";
import { neon, neonDot } from "../../../kernels/targets/arm64/neon.js";
import { avx2, avxVnni } from "../../../kernels/targets/x64/avx2.js";
import { avx512, avx512Vnni } from "../../../kernels/targets/x64/avx512.js";
import {
  featureProbe,
  missingAvx2Feature,
  missingAvx512Feature,
  missingAvx512VnniFeature,
  missingAvxVnniFeature,
  trampoline,
  windowsTrampoline,
} from "../../../kernels/targets/x64/stubs.js";
import { allocate, type Block } from "../../heap.js";
import type { Engine } from "../engine.js";
import { KernelCache, type LoadedCode } from "../engine.js";

const PROBE_WORDS = 16;
const MAX_TARGET = "GGML_TS_MAX_TARGET";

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

/** Uses each extension that a target may need: integer vectors, products of bytes, fused multiply-add and half floats. */
function selfTest(k: Emitter): void {
  const { f32, i32 } = k;
  const counts = i32.add(i32.ofLanes(times(k.target.lanes, (lane) => lane)), 1);
  const squares = k.target.int8Dot ? k.packed.dotInt8(counts, counts, 0) : i32.mul(counts, counts);
  f32.store("f32", at(k.scratch), f32.narrow(f32.mulAdd(f32.fromInts(squares), 2, 0.5), "f16"));
}

/** A target for this architecture, with the first thing that it needs and the machine lacks. */
interface Candidate {
  readonly target: Target;
  readonly missing?: string;
}

/** Fastest first. */
function candidatesFor(host: NativeHost, through: number): Candidate[] {
  if (host.architecture === "arm64") {
    const missing = host.hasDotProduct() ? undefined : "the dot product extension";
    return [{ target: neonDot, missing }, { target: neon }];
  }
  const features = new Uint32Array(runOnce(host, through, featureProbe()));
  return [
    { target: avx512Vnni, missing: missingAvx512VnniFeature(features) },
    { target: avx512, missing: missingAvx512Feature(features) },
    { target: avxVnni, missing: missingAvxVnniFeature(features) },
    { target: avx2, missing: missingAvx2Feature(features) },
  ];
}

/** Why the target cannot be used, if it cannot. */
function refusalOf(host: NativeHost, through: number, { target, missing }: Candidate): string | undefined {
  if (missing !== undefined) return `native code needs ${missing}, which this machine lacks`;
  const actual = new Float32Array(runOnce(host, through, target.assemble(selfTest)), 0, target.lanes).join();
  const expected = times(target.lanes, (lane) => 2 * (lane + 1) ** 2 + 0.5).join();
  return actual === expected ? undefined : `the self-test of native code gave ${actual} instead of ${expected}`;
}

/** The fastest target that works, and is no wider than `widest`. */
function chooseTarget(host: NativeHost, through: number, widest: string | undefined): Target | Unavailable {
  const all = candidatesFor(host, through);
  const first = widest === undefined ? 0 : all.findIndex(({ target }) => target.name === widest);
  if (first < 0) {
    const names = all.map(({ target }) => target.name).join(", ");
    throw new GgmlError(
      "ARGUMENT",
      `${MAX_TARGET} must be one of ${names} on this processor, but it is ${show(widest)}`,
    );
  }
  let refusal: string | undefined;
  for (const candidate of all.slice(first)) {
    refusal = refusalOf(host, through, candidate);
    if (refusal === undefined) return candidate.target;
  }
  return { unavailable: refusal as string };
}

function trampolineFor({ architecture, isWindows }: NativeHost): Uint8Array {
  if (architecture === "arm64") return arm64Trampoline();
  return isWindows ? windowsTrampoline() : trampoline();
}

let mappedTrampoline: number | undefined;

function open(host: NativeHost, widest: string | undefined): Engine | Unavailable {
  mappedTrampoline ??= host.mapCode(trampolineFor(host));
  const through = mappedTrampoline;
  const target = chooseTarget(host, through, widest);
  if ("unavailable" in target) return target;
  const kernels = new KernelCache(target, (code) => loadCode(host, code));
  return {
    name: "native",
    target,
    kernels,
    get kernelsGenerated(): number {
      return kernels.generated;
    },
    trampoline: through,
    allocate: (byteLength: number): Block => allocate(byteLength, { spill: true }),
    addressOf,
  };
}

/** `widest` names the most capable target that may be used. By default the environment does, if anything. */
export function createNativeEngine(widest?: string): Engine | Unavailable {
  const host = loadNativeHost();
  try {
    return "unavailable" in host ? host : open(host, widest ?? environmentVariableIfAllowed(MAX_TARGET));
  } catch (error) {
    if (error instanceof GgmlError && error.code === "ARGUMENT") throw error;
    return { unavailable: messageOf(error) };
  }
}

let native: Engine | Unavailable | undefined;

/** Where native code is untested, only a user who names it gets it. */
export function nativeEngine({ isNamed = false } = {}): Engine | Unavailable {
  const refusal = isNamed ? undefined : needsOptIn();
  if (refusal) return refusal;
  native ??= createNativeEngine();
  return native;
}
