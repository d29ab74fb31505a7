/** The two routines that the loader needs besides kernels. They use only what every x86-64 processor has. */
import { Assembler } from "./assembler.js";
import { eax, ebx, ecx, label, memory, rbx, rcx, rdx, rsi } from "./operands.js";

/** Where the probe leaves each result, counted in u32. */
const WORD = { highestLeaf: 0, features: 1, extendedFeatures: 2, enabledState: 3 };

const OSXSAVE = 2 ** 27;
const XMM_AND_YMM_STATE = 0b110;
const EXTENDED_LEAF = 7;

/** `(arguments, scratch, entry)`: jumps to the kernel at `entry`, so that one foreign function can call them all. */
export function trampoline(): Uint8Array {
  const a = new Assembler();
  a.emit("jmp", rdx);
  return a.finish();
}

/** A kernel that writes to its scratch memory the words that `missingAvx2Feature` reads. */
export function featureProbe(): Uint8Array {
  const a = new Assembler();
  const cpuid = (leaf: number): void => {
    a.emit("mov", eax, leaf);
    a.emit("mov", ecx, 0);
    a.emit("cpuid");
  };
  a.emit("push", rbx);
  cpuid(0);
  a.emit("mov", memory(rsi, 4 * WORD.highestLeaf), eax);
  cpuid(EXTENDED_LEAF);
  a.emit("mov", memory(rsi, 4 * WORD.extendedFeatures), ebx);
  cpuid(1);
  a.emit("mov", memory(rsi, 4 * WORD.features), ecx);

  // Without OSXSAVE, `xgetbv` is an illegal instruction.
  const done = label();
  a.emit("mov", eax, 0);
  a.emit("and", rcx, OSXSAVE);
  a.emit("je", done);
  a.emit("mov", ecx, 0);
  a.emit("xgetbv");
  a.place(done);
  a.emit("mov", memory(rsi, 4 * WORD.enabledState), eax);

  a.emit("pop", rbx);
  a.emit("mov", eax, 0);
  a.emit("ret");
  return a.finish();
}

/** Names the first thing that the `avx2` target needs and the probed processor or system lacks. */
export function missingAvx2Feature(words: Uint32Array): string | undefined {
  const has = (word: number, mask: number): boolean => (words[word] & mask) === mask;
  const hasAvx = has(WORD.features, 2 ** 28);
  if (!hasAvx || words[WORD.highestLeaf] < EXTENDED_LEAF || !has(WORD.extendedFeatures, 2 ** 5)) return "AVX2";
  if (!has(WORD.features, 2 ** 12)) return "FMA";
  if (!has(WORD.features, 2 ** 29)) return "F16C";
  if (!has(WORD.enabledState, XMM_AND_YMM_STATE)) return "operating system support for YMM registers";
  return undefined;
}
