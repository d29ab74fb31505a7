// The native engine. It probes the CPU, picks the widest target that passes a self-test, and maps each kernel into
// executable pages. Every kernel is called through one trampoline, so that koffi binds only one function.
import { GgmlError, messageOf } from "../../../base/errors.js";
import { loadNativeHost, type NativeHost, needsOptIn, type Unavailable } from "../../../base/host/native.js";
import { environmentVariableIfAllowed, gainsFromI8mm } from "../../../base/host/system.js";
import { show } from "../../../base/values.js";
import { at, type Emitter, type Target } from "../../../kernels/language/emitter.js";
import { times } from "../../../kernels/loops.js";
import { trampoline as arm64Trampoline } from "../../../kernels/targets/arm64/machine.js";
import { neon, neonDot, neonI8mm } from "../../../kernels/targets/arm64/neon.js";
import { avx2, avxVnni } from "../../../kernels/targets/x64/avx2.js";
import { avx512, avx512Vnni } from "../../../kernels/targets/x64/avx512.js";
import * as x64 from "../../../kernels/targets/x64/stubs.js";
import { allocate, type Block } from "../../heap.js";
import { type Engine, KernelCache, type LoadedCode } from "../engine.js";

const PROBE_WORDS = 16;
const MAX_TARGET = "GGML_TS_MAX_TARGET";

let native: Engine | Unavailable | undefined;

/** The shared engine. Where native code is untested, the user must opt in by asking for the native backend. */
export function nativeEngine({ hasOptedIn = false } = {}): Engine | Unavailable {
  const reason = hasOptedIn ? undefined : needsOptIn();
  if (reason) return reason;
  native ??= createNativeEngine();
  return native;
}

/** `widest` names the most capable target allowed, and defaults to the variable GGML_TS_MAX_TARGET. */
export function createNativeEngine(widest?: string): Engine | Unavailable {
  const host = loadNativeHost();
  try {
    return "unavailable" in host ? host : open(host, widest ?? environmentVariableIfAllowed(MAX_TARGET));
  } catch (error) {
    if (error instanceof GgmlError && error.code === "ARGUMENT") throw error;
    return { unavailable: messageOf(error) };
  }
}

let mappedTrampoline: number | undefined;

function open(host: NativeHost, widest: string | undefined): Engine | Unavailable {
  mappedTrampoline ??= host.mapCode(trampolineFor(host));
  const trampoline = mappedTrampoline;
  const target = chooseTarget(host, trampoline, widest);
  if ("unavailable" in target) return target;
  const kernels = new KernelCache(target, (code) => loadCode(host, code));
  return {
    name: "native",
    target,
    kernels,
    trampoline,
    allocate: (byteLength: number): Block => allocate(byteLength, { spill: true }),
    addressOf,
  };
}

function loadCode(host: NativeHost, code: Uint8Array): LoadedCode {
  const entry = host.mapCode(code);
  const byteLength = code.length;
  return { entry, unload: (): void => host.unmapCode(entry, byteLength) };
}

/** The host is loaded before an engine exists, so every block has this address. */
function addressOf(block: Block): number {
  return block.nativeAddress as number;
}

/** Runs a kernel that takes no arguments, and returns the start of its scratch memory. */
function runOnce(host: NativeHost, trampoline: number, code: Uint8Array): ArrayBuffer {
  const scratch = allocate(PROBE_WORDS * 4);
  let loaded: LoadedCode | undefined;
  try {
    scratch.clear();
    loaded = loadCode(host, code);
    host.functionAt(trampoline)(0, addressOf(scratch), loaded.entry);
    return scratch.bytes(0, scratch.byteLength).slice().buffer;
  } finally {
    loaded?.unload();
    scratch.free();
  }
}

/** Exercises each extension that a target may need: integer vectors, int8 products, FMA and f16 conversion. */
function selfTest(k: Emitter): void {
  const { f32, i32, packed, target } = k;
  let counts = i32.add(i32.ofLanes(times(target.lanes, (lane) => lane)), 1);
  // Each of these multiplies by an identity.
  if (target.hasDotByLane) counts = packed.dotInt8ByLane(counts, i32.ofLanes([0, 0, 0, 1]), 3, 0);
  if (target.hasInt8Matmul) counts = packed.matmulInt8(counts, i32.ofLanes([1, 0, 0, 1]), 0);
  const squares = target.int8Dot ? packed.dotInt8(counts, counts, 0) : i32.mul(counts, counts);
  f32.store("f32", at(k.scratch), f32.narrow(f32.mulAdd(f32.fromInts(squares), 2, 0.5), "f16"));
}

/** A target for this architecture, with the first feature that it needs and the CPU lacks. */
interface TargetCandidate {
  readonly target: Target;
  readonly missing?: string;
  /** Whether the next is faster on this CPU, so that this one is taken only by name. */
  readonly isSlower?: boolean;
}

/** Widest first. */
function candidatesFor(host: NativeHost, trampoline: number): TargetCandidate[] {
  if (host.architecture === "arm64") {
    const { dotprod, i8mm } = host.armFeatures();
    const missing = dotprod ? undefined : "the dot product extension";
    return [
      { target: neonI8mm, missing: i8mm ? missing : "i8mm", isSlower: i8mm && !gainsFromI8mm() },
      { target: neonDot, missing },
      { target: neon },
    ];
  }
  const features = new Uint32Array(runOnce(host, trampoline, x64.featureProbe()));
  return [
    { target: avx512Vnni, missing: x64.missingAvx512VnniFeature(features) },
    { target: avx512, missing: x64.missingAvx512Feature(features) },
    { target: avxVnni, missing: x64.missingAvxVnniFeature(features) },
    { target: avx2, missing: x64.missingAvx2Feature(features) },
  ];
}

function whyUnusable(host: NativeHost, trampoline: number, { target, missing }: TargetCandidate): string | undefined {
  if (missing !== undefined) return `native code needs ${missing}, which this machine lacks`;
  const actual = new Float32Array(runOnce(host, trampoline, target.assemble(selfTest)), 0, target.lanes).join();
  const expected = times(target.lanes, (lane) => 2 * (lane + 1) ** 2 + 0.5).join();
  return actual === expected ? undefined : `the self-test of native code gave ${actual} instead of ${expected}`;
}

/** The fastest target that works, and is no wider than `widest`. */
function chooseTarget(host: NativeHost, trampoline: number, widest: string | undefined): Target | Unavailable {
  const all = candidatesFor(host, trampoline);
  const first = all.findIndex(({ target, isSlower }) => (widest === undefined ? !isSlower : target.name === widest));
  if (first < 0) {
    const names = all.map(({ target }) => target.name).join(", ");
    const rule = `${MAX_TARGET} must be one of ${names} on this processor`;
    throw new GgmlError("ARGUMENT", `${rule}, but it is ${show(widest)}`);
  }
  let reason: string | undefined;
  for (const candidate of all.slice(first)) {
    reason = whyUnusable(host, trampoline, candidate);
    if (reason === undefined) return candidate.target;
  }
  return { unavailable: reason as string };
}

function trampolineFor({ architecture, isWindows }: NativeHost): Uint8Array {
  if (architecture === "arm64") return arm64Trampoline();
  return isWindows ? x64.windowsTrampoline() : x64.trampoline();
}
