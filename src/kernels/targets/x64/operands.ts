/** The operands of x86-64 instructions. A number is an immediate. */
export type X64Operand = X64Register | X64Memory | Pooled | Label | number;

export interface X64Register {
  readonly kind: "r64" | "r32" | "xmm" | "ymm" | "zmm" | "k";
  readonly number: number;
  readonly mask?: WriteMask;
}

/** Limits an AVX-512 instruction to the lanes that a `k` register names. The others are kept or zeroed. */
export interface WriteMask {
  readonly register: X64Register;
  readonly zeroes: boolean;
}

export interface X64Memory {
  readonly kind: "memory";
  readonly base: X64Register;
  readonly offset: number;
  /** For a gather: a vector that counts 4-byte elements from there. */
  readonly index?: X64Register;
  /** Whether 4 bytes are loaded into every lane: AVX-512's embedded broadcast. */
  readonly broadcast?: boolean;
  readonly mask?: WriteMask;
}

/** Data in the pool after the code, addressed relative to the instruction. */
export interface Pooled {
  readonly kind: "constant";
  readonly lanes: Int32Array;
  readonly broadcast?: boolean;
}

export interface Label {
  readonly kind: "label";
  position: number | undefined;
}

function bank(kind: X64Register["kind"], length: number): readonly X64Register[] {
  return Array.from({ length }, (_, number) => ({ kind, number }));
}

/** There is one object for each register, so that they compare by identity. */
export const R64 = bank("r64", 16);
export const R32 = bank("r32", 16);
export const XMM = bank("xmm", 32);
export const YMM = bank("ymm", 32);
export const ZMM = bank("zmm", 32);
export const K = bank("k", 8);

/** Vector registers from this number up exist only with AVX-512, and need its EVEX encoding. */
export const VEX_REGISTERS = 16;

export const [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi] = R64;
export const [eax, ecx, , ebx] = R32;

export function memory(base: X64Register, offset = 0): X64Memory {
  return { kind: "memory", base, offset };
}

export function label(): Label {
  return { kind: "label", position: undefined };
}

export function isRegister(operand: X64Operand): operand is X64Register {
  return typeof operand !== "number" && "number" in operand;
}

/** The low 32 bits of a general register, or the low 128 of a vector. Other operands stay as they are. */
export function low(operand: X64Operand): X64Operand {
  return isRegister(operand) ? (operand.kind === "r64" ? R32 : XMM)[operand.number] : operand;
}

/** The low 256 bits of a vector. Other operands stay as they are. */
export function lowHalf(operand: X64Operand): X64Operand {
  return isRegister(operand) ? YMM[operand.number] : operand;
}

export function fitsSigned(value: number, bits: 8 | 32 | 64): boolean {
  const limit = bits === 8 ? 2 ** 7 : bits === 32 ? 2 ** 31 : 2 ** 63;
  return value >= -limit && value < limit;
}
