/**
 * Lowers the IR to x86-64, for any vector width: the System V frame, control flow and general-purpose registers.
 * avx2.ts and avx512.ts supply the rules for vector operations.
 */
import type { Instruction, KernelIr, Machine, Operand, VectorOperation, WordOperation } from "../../language/ir.js";
import { controlLowering, stackProbeOffsets } from "../native.js";
import type { Label, X64Operand, X64Register } from "./assembler.js";
import {
  Assembler,
  eax,
  fitsSigned,
  label,
  low,
  memory,
  R64,
  rax,
  rbp,
  rbx,
  rcx,
  rdi,
  rdx,
  rsi,
  rsp,
} from "./assembler.js";

/** Instruction selection for one IR operation. `emit` gets the result, if there is one, and then the operands. */
export interface X64Rule {
  /** Whether the operand at this index can be an immediate, or in memory. By default none can. */
  readonly folds?: (index: number, isRegister: (index: number) => boolean) => boolean;
  /** Whether that memory can be an embedded broadcast. */
  readonly broadcasts?: boolean;
  emit(a: Assembler, operands: readonly X64Operand[], attribute: number): void;
}

/** What AVX2 or AVX-512 adds to the machine. */
interface VectorUnit {
  readonly bytes: number;
  readonly registers: readonly X64Register[];
  readonly rules: Readonly<Partial<Record<VectorOperation, X64Rule>>>;
  /** Between registers, memory and constants. */
  move(a: Assembler, to: X64Operand, from: X64Operand): void;
}

type X64Rules = ReadonlyMap<string, X64Rule>;

const CALLER_SAVED = [rax, rcx, rdx, rsi, rdi, ...R64.slice(8, 12)];
const CALLEE_SAVED = [rbx, rbp, ...R64.slice(12)];
const WORD_BYTES = 8;
const LOOP_ALIGNMENT = 32;
const JUMPS = { eq: "je", ne: "jne", lt: "jl", le: "jle", gt: "jg", ge: "jge" } as const;

export function x64Machine(unit: VectorUnit): Machine {
  const rules: X64Rules = new Map(Object.entries({ ...WORD_RULES, ...unit.rules }));
  const numbers = (registers: readonly X64Register[]): number[] => registers.map(({ number }) => number);
  return {
    registers: { word: numbers([...CALLER_SAVED, ...CALLEE_SAVED]), vector: numbers(unit.registers) },
    parameters: [rdi.number, rsi.number],
    fitsOffset: (offset) => fitsSigned(offset, 32),
    folds(operation, operands, index) {
      const operand = operands[index];
      if (operand.kind === "immediate" && !fitsSigned(operand.value, 32)) return false;
      if (operand.kind === "memory" && operand.broadcast && !rules.get(operation)?.broadcasts) return false;
      const isRegister = (other: number): boolean => operands[other].kind === "register";
      return operation.startsWith("if.") || (rules.get(operation)?.folds?.(index, isRegister) ?? false);
    },
    isTied: (operation) => operation === "i8.dotAdd",
    lower: (ir) => new Lowering(ir, unit, rules).run(),
  };
}

function addWrittenWord(bits: number, { result }: Instruction): number {
  return result?.bank === "word" ? bits | (1 << result.physical) : bits;
}

const isVector = (operand: Operand | undefined): boolean => operand?.kind === "register" && operand.bank === "vector";

class Lowering {
  private readonly a = new Assembler();
  private readonly exit = label();
  private readonly control = controlLowering<Label, X64Operand>({
    label,
    bind: (target) => this.a.bind(target),
    jump: (target, condition) => this.a.emit(condition ? JUMPS[condition] : "jmp", target),
    compare: (operands) => this.a.emit("cmp", ...operands),
    decrement: ([counter]) => this.a.emit("dec", counter),
    alignLoop: () => this.a.align(LOOP_ALIGNMENT),
    fail: () => {
      this.a.emit("mov", eax, 1);
      this.a.emit("jmp", this.exit);
    },
  });
  private readonly ir: KernelIr;
  private readonly unit: VectorUnit;
  private readonly rules: X64Rules;

  constructor(ir: KernelIr, unit: VectorUnit, rules: X64Rules) {
    this.ir = ir;
    this.unit = unit;
    this.rules = rules;
  }

  /** The frame holds the vector slots, then the word slots, then the stack pointer from before it was aligned. */
  run(): Uint8Array {
    const { a, unit } = this;
    const { instructions, slots } = this.ir;
    const written = instructions.reduce(addWrittenWord, 0);
    const saved = CALLEE_SAVED.filter(({ number }) => written & (1 << number));
    const slotBytes = slots.vector * unit.bytes + slots.word * WORD_BYTES;

    for (const register of saved) a.emit("push", register);
    if (slotBytes > 0) {
      a.emit("mov", rax, rsp);
      a.emit("add", rsp, -slotBytes - WORD_BYTES);
      a.emit("and", rsp, -unit.bytes);
      for (const offset of [slotBytes, ...stackProbeOffsets(slotBytes)]) a.emit("mov", memory(rsp, offset), rax);
    }
    instructions.forEach(this.lower, this);
    a.emit("mov", eax, 0);
    a.bind(this.exit);
    if (slotBytes > 0) a.emit("mov", rsp, memory(rsp, slotBytes));
    for (const register of saved.toReversed()) a.emit("pop", register);
    a.emit("vzeroupper");
    a.emit("ret");
    return a.finish();
  }

  private convert(operand: Operand): X64Operand {
    switch (operand.kind) {
      case "register":
        return (operand.bank === "word" ? R64 : this.unit.registers)[operand.physical];
      case "memory":
        return {
          kind: "memory",
          base: R64[operand.base.physical],
          offset: operand.offset,
          broadcast: operand.broadcast,
        };
      case "immediate":
        return operand.value;
      case "constant":
        return operand;
      case "slot":
        if (operand.bank === "vector") return memory(rsp, operand.index * this.unit.bytes);
        return memory(rsp, this.ir.slots.vector * this.unit.bytes + operand.index * WORD_BYTES);
    }
  }

  private lower({ operation, result, operands, attribute }: Instruction): void {
    const converted = result ? [this.convert(result)] : [];
    for (let i = 0; i < operands.length; i++) converted.push(this.convert(operands[i]));
    const rule = this.rules.get(operation);
    if (rule) rule.emit(this.a, converted, attribute);
    else if (operation === "move" || operation === "store") {
      (isVector(result) || operands.some(isVector) ? this.unit.move : moveWord)(this.a, converted[0], converted[1]);
    } else this.control(operation, converted);
  }
}

function moveWord(a: Assembler, to: X64Operand, from: X64Operand): void {
  const zeroExtends = typeof from === "number" && from >= 0 && fitsSigned(from, 32);
  if (to !== from) a.emit("mov", zeroExtends ? low(to) : to, from);
}

/** Moves one operand of a commutative operation into the result, and returns the other. */
function toTwoAddress(a: Assembler, [result, x, y]: readonly X64Operand[]): X64Operand {
  if (result === y) return x;
  moveWord(a, result, x);
  return y;
}

function minOrMax(replace: string): X64Rule {
  return {
    emit(a, operands) {
      const other = toTwoAddress(a, operands);
      a.emit("cmp", operands[0], other);
      a.emit(replace, operands[0], other);
    },
  };
}

const WORD_RULES: Readonly<Record<WordOperation, X64Rule>> = {
  "word.add": {
    folds: () => true,
    emit(a, operands) {
      const [result, x, y] = operands;
      if (typeof y === "number" && result !== x) a.emit("lea", result, memory(x as X64Register, y));
      else a.emit("add", result, toTwoAddress(a, operands));
    },
  },
  "word.sub": {
    emit(a, [result, x, y]) {
      if (result === y && result !== x) {
        a.emit("neg", result);
        a.emit("add", result, x);
      } else {
        moveWord(a, result, x);
        a.emit("sub", result, y);
      }
    },
  },
  "word.mul": {
    folds: () => true,
    emit(a, operands) {
      if (typeof operands[2] === "number") a.emit("imul", ...operands);
      else a.emit("imul", operands[0], toTwoAddress(a, operands));
    },
  },
  "word.min": minOrMax("cmovg"),
  "word.max": minOrMax("cmovl"),
  "word.shiftRight": {
    emit(a, [result, x], bits) {
      moveWord(a, result, x);
      a.emit("sar", result, bits);
    },
  },
  "word.load": { emit: (a, operands) => a.emit("movsxd", ...operands) },
  "word.loadByte": { emit: (a, operands) => a.emit("movzx", ...operands) },
  "word.store": { emit: (a, [address, value]) => a.emit("mov", address, low(value)) },
  "word.addressOf": { folds: () => true, emit: (a, operands) => a.emit("lea", ...operands) },
  prefetch: { emit: (a, operands) => a.emit("prefetcht0", ...operands) },
  // Haswell, the only CPU with AVX2 that lacks it, runs it as a NOP.
  "prefetch.write": { emit: (a, operands) => a.emit("prefetchw", ...operands) },
};
