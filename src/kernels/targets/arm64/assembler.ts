/** The AArch64 assembler, driven by the table in forms.ts. Constants go to a literal pool after the code. */
import { GgmlError } from "../../../base/errors.js";
import type { Comparison } from "../../language/emitter.js";
import { OPPOSITE } from "../native.js";
import { ACCESSES, type AccessName, type Field, FORMS, type Form, type FormName, PAGE } from "./forms.js";

/** The scratch register (IP0), for addresses and constants that do not fit an instruction. It is never allocated. */
export const SPARE_WORD = 16;
export const STACK_POINTER = 31;

export interface Arm64Memory {
  readonly kind: "memory";
  readonly base: number;
  readonly offset: number;
}

export interface Label {
  position?: number;
}

export const memory = (base: number, offset = 0): Arm64Memory => ({ kind: "memory", base, offset });

const INSTRUCTION_BYTES = 4;
const POOL_ALIGNMENT = 16;
const HALF = 2 ** 16;
/** How far a conditional branch and a literal load reach. */
const NEAR_BYTES = 2 ** 20;

const fits = ({ min, max, step }: Field, value: number): boolean => value >= min && value <= max && value % step === 0;

export function encode({ syntax, opcode, fields }: Form, values: readonly number[]): number {
  let word = opcode;
  for (let index = 0; index < fields.length; index++) {
    if (!fits(fields[index], values[index])) {
      throw new GgmlError("BACKEND", `AArch64's ${syntax} cannot take ${values.join(", ")}`);
    }
    word |= fields[index].bits(values[index]);
  }
  return word;
}

/**
 * Runs `write` and returns its code, which must be loaded at the start of a page. Code beyond `NEAR_BYTES` is written
 * again, with long branches.
 */
export function assemble(write: (a: Assembler) => void): Uint8Array {
  const written = (isLong: boolean): Assembler => {
    const a = new Assembler(isLong);
    write(a);
    a.appendPool();
    return a;
  };
  const short = written(false);
  return (short.position < NEAR_BYTES ? short : written(true)).link();
}

/** Encodes instructions, and expands what does not fit in one. Registers are given by number. */
export class Assembler {
  private readonly words: number[] = [];
  /** Each encodes an instruction that had to wait for a label. */
  private readonly fixups: (() => void)[] = [];
  private readonly pool = new Map<Int32Array, Label>();
  private readonly isLong: boolean;

  constructor(isLong: boolean) {
    this.isLong = isLong;
  }

  get position(): number {
    return this.words.length * INSTRUCTION_BYTES;
  }

  emit(name: FormName, ...values: number[]): void {
    this.words.push(encode(FORMS[name], values));
  }

  access(name: AccessName, address: Arm64Memory, ...register: number[]): void {
    const form = ACCESSES[name].find(({ fields }) => fits(fields[fields.length - 1], address.offset));
    if (form) this.words.push(encode(form, [...register, address.base, address.offset]));
    else this.access(name, memory(this.pointerTo(address)), ...register);
  }

  /** A register that holds the address, for an instruction that takes no offset. */
  pointerTo({ base, offset }: Arm64Memory): number {
    if (offset === 0) return base;
    this.addConstant(SPARE_WORD, base, offset);
    return SPARE_WORD;
  }

  addConstant(to: number, from: number, value: number): void {
    const [high, low] = [Math.floor(Math.abs(value) / PAGE), Math.abs(value) % PAGE];
    if (high >= PAGE) {
      this.moveConstant(SPARE_WORD, value);
      this.emit("add", to, from, SPARE_WORD);
      return;
    }
    const direction = value < 0 ? "sub" : "add";
    if (high > 0) this.emit(`${direction}High`, to, from, high);
    if (low > 0 || high === 0) this.emit(`${direction}Low`, to, high > 0 ? to : from, low);
  }

  moveConstant(to: number, value: number): void {
    const half = (shift: number): number => Math.floor(value / 2 ** shift) & (HALF - 1);
    const background = value < 0 ? HALF - 1 : 0;
    this.emit(value < 0 ? "movn" : "movz", to, half(0) ^ background);
    for (const shift of [16, 32, 48]) if (half(shift) !== background) this.emit("movk", to, half(shift), shift);
  }

  addressOf(to: number, lanes: Int32Array): void {
    const start = this.pooled(lanes);
    const pageOf = (position: number): number => position - (position % PAGE);
    this.addFixup("adrp", start, (target, here) => [to, pageOf(target) - pageOf(here)]);
    this.addFixup("addLow", start, (target) => [to, to, target % PAGE]);
  }

  loadConstant(to: number, lanes: Int32Array): void {
    if (lanes.every((lane) => lane === 0)) this.emit("zero", to);
    else if (!this.isLong) this.addFixup("literal", this.pooled(lanes), (target, here) => [to, target - here]);
    else {
      this.addressOf(SPARE_WORD, lanes);
      this.access("ldr.16", memory(SPARE_WORD), to);
    }
  }

  jump(label: Label, condition?: Comparison): void {
    if (condition && this.isLong) this.emit(`b.${OPPOSITE[condition]}`, 2 * INSTRUCTION_BYTES);
    this.addFixup(condition && !this.isLong ? `b.${condition}` : "b", label, (target, here) => [target - here]);
  }

  bind(label: Label): void {
    label.position = this.position;
  }

  align(boundary: number): void {
    while (this.position % boundary !== 0) this.emit("nop");
  }

  appendPool(): void {
    for (const [lanes, start] of this.pool) {
      this.align(POOL_ALIGNMENT);
      this.bind(start);
      for (const lane of lanes) this.words.push(lane);
    }
  }

  link(): Uint8Array {
    for (const fixup of this.fixups) fixup();
    return new Uint8Array(Int32Array.from(this.words).buffer);
  }

  private pooled(lanes: Int32Array): Label {
    const start = this.pool.get(lanes) ?? {};
    this.pool.set(lanes, start);
    return start;
  }

  private addFixup(name: FormName, label: Label, values: (target: number, here: number) => number[]): void {
    const index = this.words.push(0) - 1;
    this.fixups.push(() => {
      this.words[index] = encode(FORMS[name], values(label.position ?? Number.NaN, index * INSTRUCTION_BYTES));
    });
  }
}
