/** Operations on general registers, which every vector width shares. */
import type { WordOperation } from "../../language/program.js";
import type { Assembler } from "./assembler.js";
import { fitsSigned, low, memory, type X64Operand, type X64Register } from "./operands.js";

/** How an operation is encoded. Its operands follow the result, if it has one. */
export interface Rule {
  /** Whether the operand at this index can be an immediate, or in memory. By default none can. */
  readonly folds?: (index: number, isRegister: (index: number) => boolean) => boolean;
  /** Whether that memory can be an embedded broadcast. */
  readonly broadcasts?: boolean;
  emit(a: Assembler, operands: readonly X64Operand[], detail: number): void;
}

export function moveWord(a: Assembler, to: X64Operand, from: X64Operand): void {
  const zeroExtends = typeof from === "number" && from >= 0 && fitsSigned(from, 32);
  if (to !== from) a.emit("mov", zeroExtends ? low(to) : to, from);
}

/** Gets one operand of a commutative operation into the result, and returns the other. */
function prepare(a: Assembler, [result, x, y]: readonly X64Operand[]): X64Operand {
  if (result === y) return x;
  moveWord(a, result, x);
  return y;
}

function extreme(replace: string): Rule {
  return {
    emit(a, operands) {
      const other = prepare(a, operands);
      a.emit("cmp", operands[0], other);
      a.emit(replace, operands[0], other);
    },
  };
}

export const WORD_RULES: Readonly<Record<WordOperation, Rule>> = {
  "word.add": {
    folds: () => true,
    emit(a, operands) {
      const [result, x, y] = operands;
      if (typeof y === "number" && result !== x) a.emit("lea", result, memory(x as X64Register, y));
      else a.emit("add", result, prepare(a, operands));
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
      else a.emit("imul", operands[0], prepare(a, operands));
    },
  },
  "word.min": extreme("cmovg"),
  "word.max": extreme("cmovl"),
  "word.shiftRight": {
    emit(a, [result, x], bits) {
      moveWord(a, result, x);
      a.emit("sar", result, bits);
    },
  },
  "word.load": { emit: (a, operands) => a.emit("movsxd", ...operands) },
  "word.store": { emit: (a, [place, value]) => a.emit("mov", place, low(value)) },
  "word.addressOf": { folds: () => true, emit: (a, operands) => a.emit("lea", ...operands) },
  prefetch: { emit: (a, operands) => a.emit("prefetcht0", ...operands) },
};
