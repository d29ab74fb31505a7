import { GgmlError } from "../../../base/errors.js";
import { FORMS, type Form } from "./forms.js";
import {
  fitsSigned,
  isRegister,
  type Label,
  label,
  memory,
  type Pooled,
  rax,
  rbp,
  rsp,
  type X64Memory,
  type X64Operand,
  type X64Register,
} from "./operands.js";

const FORMS_OF = new Map<string, Form[]>();
for (const form of FORMS) FORMS_OF.set(form.mnemonic, [...(FORMS_OF.get(form.mnemonic) ?? []), form]);

const TRAILING_BYTES: Readonly<Record<string, number>> = { imm8: 1, uimm8: 1, imm32: 4, imm64: 8 };
const SHORT_JUMP_BYTES = 2;
const POOL_ALIGNMENT = 32;
const SCALE_BY_FOUR = 0x80;

/** The operands that give `nop` each length, longest first. */
const NOPS: readonly (readonly [bytes: number, ...X64Operand[]])[] = [
  [8, memory(rsp, 256)],
  [7, memory(rax, 256)],
  [5, memory(rsp, 1)],
  [4, memory(rax, 1)],
  [3, memory(rax)],
  [1],
];

/** Four bytes that are to hold the distance from the end of their instruction to a label. */
interface Reference {
  readonly label: Label;
  readonly position: number;
  readonly end: number;
}

/** Encodes instructions. The table of forms is the only way to a byte of code. */
export class Assembler {
  private readonly bytes: number[] = [];
  private readonly references: Reference[] = [];
  private readonly pool = new Map<Int32Array, Label>();

  /** Returns the form that it chose. */
  emit(mnemonic: string, ...operands: X64Operand[]): Form {
    for (const form of FORMS_OF.get(mnemonic) ?? []) {
      if (!this.fits(form, operands)) continue;
      this.encode(form, operands);
      return form;
    }
    throw new GgmlError("BACKEND", `x86-64 has no form of ${mnemonic} for ${JSON.stringify(operands)}`);
  }

  place(target: Label): void {
    target.position = this.bytes.length;
  }

  align(boundary: number): void {
    let gap = (boundary - (this.bytes.length % boundary)) % boundary;
    for (const [bytes, ...operands] of NOPS) {
      for (; gap >= bytes; gap -= bytes) this.emit("nop", ...operands);
    }
  }

  /** The code, followed by its constants. It runs at any address that is as aligned as the pool. */
  finish(): Uint8Array {
    for (const [lanes, start] of this.pool) {
      this.align(POOL_ALIGNMENT);
      this.place(start);
      for (const lane of lanes) this.integer(lane, 4);
    }
    const code = new Uint8Array(this.bytes);
    const view = new DataView(code.buffer);
    for (const { label, position, end } of this.references) {
      if (label.position === undefined) throw new GgmlError("BACKEND", `the jump at byte ${position} leads nowhere`);
      view.setInt32(position, label.position - end, true);
    }
    return code;
  }

  private fits(form: Form, operands: readonly X64Operand[]): boolean {
    return (
      form.operands.length === operands.length &&
      form.operands.every((kinds, index) => kinds.some((kind) => this.isOfKind(operands[index], kind)))
    );
  }

  private isOfKind(operand: X64Operand, kind: string): boolean {
    if (typeof operand === "number") {
      if (kind === "uimm8") return operand >= 0 && operand < 256;
      return kind in TRAILING_BYTES && fitsSigned(operand, 8 * TRAILING_BYTES[kind]);
    }
    if (operand.kind === "memory")
      return (operand.index ? kind === "vm32y" : kind[0] === "m") && fitsSigned(operand.offset, 32);
    if (operand.kind === "constant") return kind[0] === "m";
    if (operand.kind !== "label") return kind === operand.kind;
    if (kind !== "rel8") return kind === "rel32";
    return operand.position !== undefined && fitsSigned(operand.position - this.bytes.length - SHORT_JUMP_BYTES, 8);
  }

  private encode(form: Form, operands: readonly X64Operand[]): void {
    const at = (place: string): X64Operand | undefined => {
      const index = form.places.indexOf(place);
      return index < 0 ? undefined : operands[index];
    };
    const rm = at("M");
    const reg = numberOf(at("R")) ?? form.extension;
    const inOpcode = numberOf(at("O"));
    const index = numberOf((rm as X64Memory | undefined)?.index) ?? 0;
    this.prefix(form, reg >> 3, index >> 3, (inOpcode ?? numberOf(rm) ?? 0) >> 3, numberOf(at("V")) ?? 0);
    for (const byte of form.opcode) this.bytes.push(byte + ((inOpcode ?? 0) & 7));

    const last = operands[operands.length - 1];
    const lastKind = form.operands.at(-1)?.[0] ?? "";
    const selector = numberOf(at("S"));
    const trailing = selector === undefined ? (TRAILING_BYTES[lastKind] ?? 0) : 1;
    if (rm !== undefined) this.modRm(reg & 7, rm as X64Register | X64Memory | Pooled, trailing);
    if (trailing > 0) this.integer(selector === undefined ? (last as number) : selector << 4, trailing);
    if (lastKind === "rel32") this.refer(last as Label, 0);
    if (lastKind === "rel8") this.integer(((last as Label).position as number) - this.bytes.length - 1, 1);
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

  private modRm(reg: number, rm: X64Register | X64Memory | Pooled, trailing: number): void {
    const push = (mode: number, field: number): number => this.bytes.push((mode << 6) | (reg << 3) | (field & 7));
    if (rm.kind === "constant") {
      // What would be rbp with no displacement means relative to the next instruction.
      push(0, rbp.number);
      const start = this.pool.get(rm.lanes) ?? label();
      this.pool.set(rm.lanes, start);
      this.refer(start, trailing);
    } else if (rm.kind === "memory") {
      const base = rm.base.number & 7;
      const mode = rm.offset === 0 && base !== rbp.number ? 0 : fitsSigned(rm.offset, 8) ? 1 : 2;
      // What would be rsp announces a SIB byte, in which it stands for no index.
      push(mode, rm.index ? rsp.number : base);
      if (rm.index) this.bytes.push(SCALE_BY_FOUR | ((rm.index.number & 7) << 3) | base);
      else if (base === rsp.number) this.bytes.push((rsp.number << 3) | base);
      this.integer(rm.offset, [0, 1, 4][mode]);
    } else {
      push(3, rm.number);
    }
  }

  private refer(target: Label, trailing: number): void {
    const position = this.bytes.length;
    this.references.push({ label: target, position, end: position + 4 + trailing });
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

function numberOf(operand: X64Operand | undefined): number | undefined {
  if (operand === undefined || typeof operand === "number") return undefined;
  if (operand.kind === "memory") return operand.base.number;
  return isRegister(operand) ? operand.number : undefined;
}
