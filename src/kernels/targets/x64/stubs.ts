/** The trampolines and the CPUID probe that the native loader needs besides kernels. They use only baseline x86-64. */
import type { X64Memory } from "./assembler.js";
import { Assembler, eax, ebx, ecx, label, memory, R64, rbx, rcx, rdi, rdx, rsi, rsp, XMM } from "./assembler.js";

/** Where the probe leaves each result, counted in u32. */
const WORD = { highestLeaf: 0, features: 1, extendedFeatures: 2, enabledState: 3, extendedEcx: 4, subleafEax: 5 };

const OSXSAVE = 2 ** 27;
const XMM_AND_YMM_STATE = 0b110;
/** The mask registers, the upper halves of zmm0 to zmm15, and zmm16 to zmm31. */
const ZMM_STATE = 0b1110_0000;
/** The bits of CPUID's leaf 7 for the parts of AVX-512 that come together on all but Xeon Phi. */
const AVX512_BITS = { F: 16, DQ: 17, BW: 30, VL: 31 };
const EXTENDED_LEAF = 7;
/** In ECX of that leaf, and in EAX of its subleaf 1, which reads as zero on a processor that has no such subleaf. */
const [AVX512_VNNI, AVX_VNNI] = [2 ** 11, 2 ** 4];

/** `(arguments, scratch, entry)`: jumps to the kernel at `entry`, so that one foreign function can call them all. */
export function trampoline(): Uint8Array {
  const a = new Assembler();
  a.emit("jmp", rdx);
  return a.finish();
}

/**
 * The trampoline for the Windows x64 ABI, which passes arguments in rcx, rdx and r8, and has rsi, rdi and xmm6 to xmm15
 * callee-saved. Kernels follow System V everywhere.
 */
export function windowsTrampoline(): Uint8Array {
  const a = new Assembler();
  const kept = XMM.slice(6, 16);
  const slot = (index: number): X64Memory => memory(rsp, 16 * index);
  // With the return address and two pushes, the last 8 bytes align the stack to 16.
  const frameBytes = 16 * kept.length + 8;
  for (const register of [rsi, rdi]) a.emit("push", register);
  a.emit("add", rsp, -frameBytes);
  for (const [index, register] of kept.entries()) a.emit("movups", slot(index), register);
  a.emit("mov", rdi, rcx);
  a.emit("mov", rsi, rdx);
  a.emit("call", R64[8]);
  for (const [index, register] of kept.entries()) a.emit("movups", register, slot(index));
  a.emit("add", rsp, frameBytes);
  for (const register of [rdi, rsi]) a.emit("pop", register);
  a.emit("ret");
  return a.finish();
}

/** A kernel that writes the results of `cpuid` and `xgetbv` to scratch memory, for the functions below. */
export function featureProbe(): Uint8Array {
  const a = new Assembler();
  const cpuid = (leaf: number, subleaf = 0): void => {
    a.emit("mov", eax, leaf);
    a.emit("mov", ecx, subleaf);
    a.emit("cpuid");
  };
  a.emit("push", rbx);
  cpuid(0);
  a.emit("mov", memory(rsi, 4 * WORD.highestLeaf), eax);
  cpuid(EXTENDED_LEAF);
  a.emit("mov", memory(rsi, 4 * WORD.extendedFeatures), ebx);
  a.emit("mov", memory(rsi, 4 * WORD.extendedEcx), ecx);
  cpuid(EXTENDED_LEAF, 1);
  a.emit("mov", memory(rsi, 4 * WORD.subleafEax), eax);
  cpuid(1);
  a.emit("mov", memory(rsi, 4 * WORD.features), ecx);

  // Without OSXSAVE, `xgetbv` is an illegal instruction.
  const done = label();
  a.emit("mov", eax, 0);
  a.emit("and", rcx, OSXSAVE);
  a.emit("je", done);
  a.emit("mov", ecx, 0);
  a.emit("xgetbv");
  a.bind(done);
  a.emit("mov", memory(rsi, 4 * WORD.enabledState), eax);

  a.emit("pop", rbx);
  a.emit("mov", eax, 0);
  a.emit("ret");
  return a.finish();
}

/** Names the first feature that the `avx2` target needs and the probed processor or system lacks. */
export function missingAvx2Feature(words: Uint32Array): string | undefined {
  const has = (word: number, mask: number): boolean => (words[word] & mask) === mask;
  const hasAvx = has(WORD.features, 2 ** 28);
  if (!hasAvx || words[WORD.highestLeaf] < EXTENDED_LEAF || !has(WORD.extendedFeatures, 2 ** 5)) return "AVX2";
  if (!has(WORD.features, 2 ** 12)) return "FMA";
  if (!has(WORD.features, 2 ** 29)) return "F16C";
  if (!has(WORD.enabledState, XMM_AND_YMM_STATE)) return "operating system support for YMM registers";
  return undefined;
}

/** The same for the `avx512` target. */
export function missingAvx512Feature(words: Uint32Array): string | undefined {
  const part = Object.entries(AVX512_BITS).find(([, bit]) => ((words[WORD.extendedFeatures] >>> bit) & 1) === 0);
  const isEnabled = (words[WORD.enabledState] & ZMM_STATE) === ZMM_STATE;
  const missing = missingAvx2Feature(words) ?? (part && `AVX-512 ${part[0]}`);
  return missing ?? (isEnabled ? undefined : "operating system support for ZMM registers");
}

/** The same for `avx-vnni`. */
export function missingAvxVnniFeature(words: Uint32Array): string | undefined {
  return missingAvx2Feature(words) ?? (words[WORD.subleafEax] & AVX_VNNI ? undefined : "AVX-VNNI");
}

/** The same for `avx512-vnni`. */
export function missingAvx512VnniFeature(words: Uint32Array): string | undefined {
  return missingAvx512Feature(words) ?? (words[WORD.extendedEcx] & AVX512_VNNI ? undefined : "AVX-512 VNNI");
}
