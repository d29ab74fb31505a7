/**
 * The x86-64 assembler: operands, and their encoding with REX, VEX or EVEX prefixes, driven by the table in forms.ts.
 * Constants go to a literal pool after the code.
 */
import { GgmlError } from "../../../base/errors.js";
import { type Form, formsOf, KIND, type Vex } from "./forms.js";

/** A number is an immediate. */
export type X64Operand = X64Register | X64Memory | PoolConstant | Label | number;

export interface X64Register {
  readonly kind: "r64" | "r32" | "xmm" | "ymm" | "zmm" | "k";
  readonly number: number;
  readonly mask?: WriteMask;
}

/** An AVX-512 write mask. The other lanes are merged or zeroed. */
interface WriteMask {
  readonly register: X64Register;
  readonly zeroes: boolean;
}

export interface X64Memory {
  readonly kind: "memory";
  readonly base: X64Register;
  readonly offset: number;
  /** For a gather (VSIB): a vector of indices, scaled by four. */
  readonly index?: X64Register;
  /** Whether 4 bytes are loaded into every lane: AVX-512's embedded broadcast. */
  readonly broadcast?: boolean;
  readonly mask?: WriteMask;
}

/** Data in the literal pool, addressed relative to RIP. */
export interface PoolConstant {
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

const IMMEDIATE_BYTES = new Map<number | undefined, number>([
  [KIND.imm8, 1],
  [KIND.uimm8, 1],
  [KIND.imm32, 4],
  [KIND.imm64, 8],
]);
const SHORT_JUMP_BYTES = 2;
const CACHE_LINE = 64;
const SCALE_BY_FOUR = 0x80;

/** The operands that give `nop` each length, longest first. */
const NOPS: readonly { readonly bytes: number; readonly operands: readonly X64Operand[] }[] = [
  { bytes: 8, operands: [memory(rsp, 256)] },
  { bytes: 7, operands: [memory(rax, 256)] },
  { bytes: 5, operands: [memory(rsp, 1)] },
  { bytes: 4, operands: [memory(rax, 1)] },
  { bytes: 3, operands: [memory(rax)] },
  { bytes: 1, operands: [] },
];

/** A rel32 to patch with the distance from the end of its instruction to a label. */
interface Fixup {
  readonly label: Label;
  readonly position: number;
  readonly end: number;
}

/** Every byte of code comes from a row of the table of forms, which the tests check against objdump. */
export class Assembler {
  private readonly bytes: number[] = [];
  private readonly fixups: Fixup[] = [];
  private readonly pool = new Map<Int32Array, Label>();
  private readonly scalars = new Map<number, Int32Array>();

  /** Returns the form that it chose. */
  emit(mnemonic: string, ...operands: X64Operand[]): Form {
    const forms = formsOf(mnemonic);
    const needsEvex = operands.some(isEvexOnly);
    for (let index = 0; index < forms.length; index++) {
      if ((needsEvex && !forms[index].vex?.isEvex) || !this.fits(forms[index], operands)) continue;
      this.encode(forms[index], operands);
      return forms[index];
    }
    throw new GgmlError("BACKEND", `x86-64 has no form of ${mnemonic} for ${JSON.stringify(operands)}`);
  }

  bind(target: Label): void {
    target.position = this.bytes.length;
  }

  align(boundary: number): void {
    let gap = (boundary - (this.bytes.length % boundary)) % boundary;
    for (const { bytes, operands } of NOPS) {
      for (; gap >= bytes; gap -= bytes) this.emit("nop", ...operands);
    }
  }

  /** One 32-bit constant. Equal ones share an entry in the pool. */
  scalar(bits: number): PoolConstant {
    const lanes = this.scalars.get(bits) ?? Int32Array.of(bits);
    this.scalars.set(bits, lanes);
    return { kind: "constant", lanes };
  }

  /** The code, followed by its literal pool. It is position-independent, but must start at a cache line. */
  finish(): Uint8Array {
    for (const [lanes, start] of [...this.pool].sort(([a], [b]) => b.length - a.length)) {
      this.align(Math.min(lanes.byteLength, CACHE_LINE));
      this.bind(start);
      for (const lane of lanes) this.integer(lane, 4);
    }
    const code = new Uint8Array(this.bytes);
    const view = new DataView(code.buffer);
    for (const { label, position, end } of this.fixups) {
      if (label.position === undefined) throw new GgmlError("BACKEND", `the jump at byte ${position} leads nowhere`);
      view.setInt32(position, label.position - end, true);
    }
    return code;
  }

  private fits({ accepts }: Form, operands: readonly X64Operand[]): boolean {
    if (accepts.length !== operands.length) return false;
    for (let i = 0; i < accepts.length; i++) if ((accepts[i] & this.kindsOf(operands[i])) === 0) return false;
    return true;
  }

  /** The bits of every kind that an operand can be. */
  private kindsOf(operand: X64Operand): number {
    if (typeof operand === "number") {
      const signed = (fitsSigned(operand, 8) ? KIND.imm8 : 0) | (fitsSigned(operand, 32) ? KIND.imm32 : 0);
      return signed | (operand >= 0 && operand < 256 ? KIND.uimm8 : 0) | (fitsSigned(operand, 64) ? KIND.imm64 : 0);
    }
    switch (operand.kind) {
      case "memory":
        if (!fitsSigned(operand.offset, 32)) return 0;
        if (operand.index) return operand.index.kind === "zmm" ? KIND.vm32z : KIND.vm32y;
        return operand.broadcast ? KIND.m32bcst : KIND.m;
      case "constant":
        return operand.broadcast ? KIND.m32bcst : KIND.m;
      case "label": {
        const { position = Number.NaN } = operand;
        return KIND.rel32 | (fitsSigned(position - this.bytes.length - SHORT_JUMP_BYTES, 8) ? KIND.rel8 : 0);
      }
      default:
        return KIND[operand.kind];
    }
  }

  private encode(form: Form, operands: readonly X64Operand[]): void {
    const { at, opcode, accepts } = form;
    const rm = at.M < 0 ? undefined : (operands[at.M] as X64Register | X64Memory | PoolConstant);
    const reg = numberAt(operands, at.R) ?? form.extension;
    const inOpcode = numberAt(operands, at.O) ?? 0;
    const base = rm?.kind === "memory" ? rm.base.number : (numberAt(operands, at.M) ?? inOpcode);
    const index = rm?.kind === "memory" ? (rm.index?.number ?? 0) : 0;
    const vvvv = numberAt(operands, at.V) ?? 0;
    const broadcast = (rm as X64Memory | undefined)?.broadcast === true;
    if (form.vex?.isEvex) {
      // The fifth bit of a register in ModRM.rm goes where an index's fourth would, and an index's fifth in vvvv's.
      const x = rm?.kind === "memory" ? (index >> 3) & 1 : base >> 4;
      const { mask } = operands[0] as X64Register;
      this.evexPrefix(form, reg, x, (base >> 3) & 1, vvvv | (index & 16), broadcast, mask);
    } else this.prefix(form, reg >> 3, index >> 3, base >> 3, vvvv);
    for (let i = 0; i < opcode.length; i++) this.bytes.push(opcode[i] + (inOpcode & 7));

    const last = operands.at(-1);
    const lastKind = accepts.at(-1);
    const selector = numberAt(operands, at.S);
    const trailing = selector === undefined ? (IMMEDIATE_BYTES.get(lastKind) ?? 0) : 1;
    const unit = form.vex?.isEvex ? (broadcast ? 4 : form.memoryBytes) : 1;
    if (rm !== undefined) this.modRm(reg & 7, rm, trailing, unit);
    if (trailing > 0) this.integer(selector === undefined ? (last as number) : selector << 4, trailing);
    if (lastKind === KIND.rel32) this.addFixup(last as Label, 0);
    if (lastKind === KIND.rel8) this.integer(((last as Label).position as number) - this.bytes.length - 1, 1);
  }

  /** `r`, `x` and `b` are the fourth bits of the registers in ModRM.reg, SIB.index and ModRM.rm. VEX inverts them. */
  private prefix({ vex, wide }: Form, r: number, x: number, b: number, vvvv: number): void {
    const w = wide ? 1 : 0;
    if (vex === undefined) {
      if (w || r || b) this.bytes.push(0x40 | (w << 3) | (r << 2) | b);
      return;
    }
    const tail = ((15 - vvvv) << 3) | (vex.length << 2) | vex.prefix;
    if (vex.map === 1 && !w && !x && !b) this.bytes.push(0xc5, ((1 - r) << 7) | tail);
    else this.bytes.push(0xc4, ((1 - r) << 7) | ((1 - x) << 6) | ((1 - b) << 5) | vex.map, (w << 7) | tail);
  }

  /** `reg` and `vvvv` are full five-bit register numbers. The prefix holds their bits inverted, but not the mask's. */
  private evexPrefix(
    form: Form,
    reg: number,
    x: number,
    b: number,
    vvvv: number,
    broadcast: boolean,
    mask?: WriteMask,
  ): void {
    const { length, prefix, map } = form.vex as Vex;
    const extensions = ((reg & 8) << 4) | (x << 6) | (b << 5) | (reg & 16);
    const masking = mask ? (mask.zeroes ? 0x80 : 0) | mask.register.number : 0;
    this.bytes.push(
      0x62,
      (extensions ^ 0xf0) | map,
      (form.wide ? 0x80 : 0) | ((~vvvv & 15) << 3) | 4 | prefix,
      masking | (length << 5) | (broadcast ? 0x10 : 0) | ((~vvvv & 16) >> 1),
    );
  }

  /** A one-byte displacement is scaled by `unit`: EVEX's disp8*N. */
  private modRm(reg: number, rm: X64Register | X64Memory | PoolConstant, trailing: number, unit: number): void {
    const push = (mode: number, field: number): number => this.bytes.push((mode << 6) | (reg << 3) | (field & 7));
    if (rm.kind === "constant") {
      // rbp's encoding with no displacement means RIP-relative.
      push(0, rbp.number);
      const start = this.pool.get(rm.lanes) ?? label();
      this.pool.set(rm.lanes, start);
      this.addFixup(start, trailing);
    } else if (rm.kind === "memory") {
      const base = rm.base.number & 7;
      const isShort = rm.offset % unit === 0 && fitsSigned(rm.offset / unit, 8);
      const mode = rm.offset === 0 && base !== rbp.number ? 0 : isShort ? 1 : 2;
      // rsp's encoding announces a SIB byte, in which it means no index.
      push(mode, rm.index ? rsp.number : base);
      if (rm.index) this.bytes.push(SCALE_BY_FOUR | ((rm.index.number & 7) << 3) | base);
      else if (base === rsp.number) this.bytes.push((rsp.number << 3) | base);
      if (mode === 2) this.integer(rm.offset, 4);
      else this.integer(rm.offset / unit, mode);
    } else {
      push(3, rm.number);
    }
  }

  private addFixup(target: Label, trailing: number): void {
    const position = this.bytes.length;
    this.fixups.push({ label: target, position, end: position + 4 + trailing });
    this.integer(0, 4);
  }

  /** Little-endian two's complement, by arithmetic, which is exact beyond 32 bits. */
  private integer(value: number, bytes: number): void {
    for (let rest = value, index = 0; index < bytes; index++) {
      const higher = Math.floor(rest / 256);
      this.bytes.push(rest - higher * 256);
      rest = higher;
    }
  }
}

function isEvexOnly(operand: X64Operand): boolean {
  if (typeof operand === "number") return false;
  const { number = 0, mask } = operand as Partial<X64Register>;
  return number >= VEX_REGISTERS || mask !== undefined;
}

/** The number of the operand at this index, if there is one and it is a register. */
function numberAt(operands: readonly X64Operand[], index: number): number | undefined {
  return index < 0 ? undefined : (operands[index] as Partial<X64Register>).number;
}
