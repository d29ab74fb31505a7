/**
 * Lowers the IR to AArch64: the AAPCS64 frame, control flow, general-purpose registers and moves. neon.ts supplies the
 * rules for vector operations.
 */
import type {
  Constant,
  Immediate,
  Instruction,
  KernelIr,
  Machine,
  Operand,
  Operation,
  Register,
  WordOperation,
} from "../../language/ir.js";
import { MUL_ADDS } from "../../language/ir.js";
import { controlLowering, stackProbeOffsets } from "../native.js";
import type { Arm64Memory, Assembler, Label } from "./assembler.js";
import { assemble, memory, SPARE_WORD, STACK_POINTER } from "./assembler.js";

interface LoweredOperands {
  /** The result, if there is one, and then the operands. One in memory has its base here. */
  readonly registers: readonly number[];
  /** The operand in memory, if there is one. */
  readonly address: Arm64Memory | undefined;
  readonly attribute: number;
  /** The index in `registers` of a by-element operand, whose first lane stands for all; or -1. */
  readonly element: number;
}

export type Arm64Rule = (a: Assembler, operands: LoweredOperands) => void;
type Arm64Rules = Readonly<Partial<Record<Operation, Arm64Rule>>>;

/** Never allocated. A constant operand is loaded to the first, and rules may overwrite the second. */
export const [CONSTANT_VECTOR, SPARE_VECTOR] = [30, 31];

const range = (first: number, last: number): number[] => Array.from({ length: last - first + 1 }, (_, i) => first + i);

/** Of these vector registers, only the low halves are callee-saved. */
const CALLEE_SAVED = { word: range(19, 28), vector: range(8, 15) };
/** x18 is the platform register, and x29 and x30 are left alone for stack unwinders. */
export const REGISTERS = {
  word: [...range(0, 15), ...CALLEE_SAVED.word],
  vector: [...range(0, 7), ...range(16, 29), ...CALLEE_SAVED.vector],
};

const WORD_BYTES = 8;
const VECTOR_BYTES = 16;
const LOOP_ALIGNMENT = 16;

const minOrMax =
  (select: "csel.lt" | "csel.gt"): Arm64Rule =>
  (a, { registers: [result, x, y] }) => {
    a.emit("cmp", x, y);
    a.emit(select, result, x, y);
  };

const WORD_RULES: Readonly<Record<Exclude<WordOperation, "word.addressOf">, Arm64Rule>> = {
  "word.add": (a, { registers }) => a.emit("add", ...registers),
  "word.sub": (a, { registers }) => a.emit("sub", ...registers),
  "word.mul": (a, { registers }) => a.emit("mul", ...registers),
  "word.min": minOrMax("csel.lt"),
  "word.max": minOrMax("csel.gt"),
  "word.shiftRight": (a, { registers, attribute }) => a.emit("asr", ...registers, attribute),
  "word.load": (a, { registers: [result], address }) => a.access("ldrsw", address as Arm64Memory, result),
  "word.loadByte": (a, { registers: [result], address }) => a.access("ldrb", address as Arm64Memory, result),
  "word.store": (a, { registers: [, value], address }) => a.access("str.w", address as Arm64Memory, value),
  prefetch: (a, { address }) => a.access("prfm", address as Arm64Memory),
  "prefetch.write": (a, { address }) => a.access("prfm", address as Arm64Memory),
};

export function moveVector(a: Assembler, to: number, from: number): void {
  if (to !== from) a.emit("orr", to, from, from);
}

/** `byElementOperations` can take their second factor from the first lane of a register, as `fmla` and `sdot` do. */
export function arm64Machine(vectorRules: Arm64Rules, byElementOperations: readonly Operation[]): Machine {
  const rules = { ...WORD_RULES, ...vectorRules };
  return {
    registers: REGISTERS,
    parameters: [0, 1],
    fitsOffset: () => true,
    folds(operation, operands, index) {
      if (operands[index].kind === "immediate") return true;
      // An addend is overwritten, so it is better off in the result's register.
      if (operation === "i8.dotAdd" || (MUL_ADDS.has(operation) && index === 2)) return false;
      return index === operands.findLastIndex(({ kind }) => kind === "constant");
    },
    lower(ir) {
      const elements = byElementOperands(ir, byElementOperations);
      return assemble((a) => new Lowering(a, ir, rules, elements).run());
    },
  };
}

class Lowering {
  private readonly exit: Label = {};
  private readonly control = controlLowering<Label, number>({
    label: () => ({}),
    bind: (label) => this.a.bind(label),
    jump: (label, condition) => this.a.jump(label, condition),
    compare: (registers) => this.a.emit("cmp", ...registers),
    decrement: (registers) => this.a.emit("subs", ...registers, 1),
    alignLoop: () => this.a.align(LOOP_ALIGNMENT),
    fail: () => {
      this.a.moveConstant(0, 1);
      this.a.jump(this.exit);
    },
  });
  private readonly a: Assembler;
  private readonly ir: KernelIr;
  private readonly rules: Arm64Rules;
  private readonly elements: ReadonlySet<Operand>;

  constructor(a: Assembler, ir: KernelIr, rules: Arm64Rules, elements: ReadonlySet<Operand>) {
    this.a = a;
    this.ir = ir;
    this.rules = rules;
    this.elements = elements;
  }

  /** The frame holds the vector slots, then the word slots, then the saved registers. */
  run(): void {
    const { a } = this;
    const { instructions, slots } = this.ir;
    const saved = (["word", "vector"] as const).flatMap((bank) => {
      const written = new Set(instructions.map(({ result }) => result?.bank === bank && result.physical));
      const size: "x" | 8 = bank === "word" ? "x" : 8;
      return CALLEE_SAVED[bank].filter((register) => written.has(register)).map((register) => ({ register, size }));
    });
    const transferSaved = (direction: "ldr" | "str"): void => {
      for (const [index, { register, size }] of saved.entries()) {
        a.access(`${direction}.${size}`, this.wordSlot(slots.word + index), register);
      }
    };
    const frameBytes = Math.ceil(this.wordSlot(slots.word + saved.length).offset / VECTOR_BYTES) * VECTOR_BYTES;

    if (frameBytes > 0) a.addConstant(STACK_POINTER, STACK_POINTER, -frameBytes);
    for (const offset of stackProbeOffsets(frameBytes)) a.access("str.x", memory(STACK_POINTER, offset), 0);
    transferSaved("str");
    for (const instruction of instructions) this.lower(instruction);
    a.moveConstant(0, 0);
    a.bind(this.exit);
    transferSaved("ldr");
    if (frameBytes > 0) a.addConstant(STACK_POINTER, STACK_POINTER, frameBytes);
    a.emit("ret");
  }

  private wordSlot(index: number): Arm64Memory {
    return memory(STACK_POINTER, this.ir.slots.vector * VECTOR_BYTES + index * WORD_BYTES);
  }

  private memoryOf(operand: Operand): Arm64Memory | undefined {
    if (operand.kind === "memory") return memory(operand.base.physical, operand.offset);
    if (operand.kind !== "slot") return undefined;
    return operand.bank === "word" ? this.wordSlot(operand.index) : memory(STACK_POINTER, operand.index * VECTOR_BYTES);
  }

  /** Loads a constant, into a spare register unless another is given. */
  private inRegister(operand: Operand, to?: number): number {
    if (operand.kind === "register") return operand.physical;
    if (operand.kind === "memory" || operand.kind === "slot") return (this.memoryOf(operand) as Arm64Memory).base;
    const register = to ?? (operand.kind === "constant" ? CONSTANT_VECTOR : SPARE_WORD);
    if (operand.kind === "constant") this.a.loadConstant(register, operand.lanes);
    else this.a.moveConstant(register, operand.value);
    return register;
  }

  private lower({ operation, result, operands, attribute }: Instruction): void {
    const { a } = this;
    const all = result ? [result, ...operands] : operands;
    const [first, second, third] = all as [Register, Operand, Immediate | undefined];
    const address = operands.map((operand) => this.memoryOf(operand)).find(Boolean);
    if (operation === "move") this.move(first, second, address);
    else if (operation === "store") this.transfer("str", second as Register, address as Arm64Memory);
    else if (operation === "word.addressOf") a.addressOf(first.physical, (second as Constant).lanes);
    else if (operation === "word.add" && third?.kind === "immediate") {
      a.addConstant(first.physical, this.inRegister(second), third.value);
    } else {
      const registers = all.map((operand) => this.inRegister(operand));
      const rule = this.rules[operation];
      const element = all.findIndex((operand) => this.elements.has(operand));
      if (rule) rule(a, { registers, address, attribute, element });
      else this.control(operation, registers);
    }
  }

  private transfer(direction: "ldr" | "str", { bank, physical }: Register, address: Arm64Memory): void {
    this.a.access(`${direction}.${bank === "word" ? "x" : 16}`, address, physical);
  }

  private move(to: Register, from: Operand, address: Arm64Memory | undefined): void {
    const source = this.inRegister(from, to.physical);
    if (address) this.transfer("ldr", to, address);
    else if (to.bank === "vector") moveVector(this.a, to.physical, source);
    else if (to.physical !== source) this.a.emit("mov", to.physical, source);
  }
}

/**
 * Finds the broadcasts that need fill only their first lane, because their only use is as a by-element factor of these
 * operations. `ldr` takes an offset and `ld1r` does not, so this saves an instruction for each.
 */
function byElementOperands({ instructions }: KernelIr, users: readonly Operation[]): ReadonlySet<Operand> {
  const elements = new Set<Operand>();
  for (const { operation, result } of instructions) if (operation === "splat.4" && result) elements.add(result);
  for (const { operation, result, operands } of instructions) {
    if (result && operation !== "splat.4") elements.delete(result);
    const factors = users.includes(operation) ? operands.slice(0, 2) : [];
    const kept = factors.findLastIndex((factor) => elements.has(factor));
    for (const [index, operand] of operands.entries()) if (index !== kept) elements.delete(operand);
  }
  return elements;
}

/**
 * `(arguments, scratch, entry)`: jumps to the kernel at `entry`, so that one foreign function can call them all.
 * Another thread may have written that kernel, so `isb` first discards any instructions that were already fetched.
 */
export function trampoline(): Uint8Array {
  return assemble((a) => {
    a.emit("isb");
    a.emit("br", 2);
  });
}
