import { GgmlError } from "../../base/errors.js";
import type { Address, Target, Vector, Word, WordLike } from "./emitter.js";
import {
  type Bank,
  type Block,
  type Constant,
  commuted,
  type Instruction,
  type Machine,
  type Memory,
  newRegister,
  type Operand,
  type Operation,
  type Program,
  type Register,
} from "./program.js";

const LOOP_WEIGHT = 8;

/** Records instructions, giving a register to each constant that the machine cannot take as an operand. */
export class Builder {
  readonly lanes: number;
  readonly hasMaskedMoves: boolean;
  readonly program: Program;
  private readonly machine: Machine;
  private readonly instructions: Instruction[] = [];
  private readonly constants = new Map<number | string, Constant>();
  private readonly open = new Set<Block>();
  private block: Block = { parent: undefined, isLoop: false, isHot: false, weight: 1 };

  constructor(machine: Machine, { lanes, hasMaskedMoves }: Target) {
    this.machine = machine;
    this.lanes = lanes;
    this.hasMaskedMoves = hasMaskedMoves;
    this.program = { instructions: this.instructions, registers: [], slots: { word: 0, vector: 0 } };
    this.open.add(this.block);
  }

  /** The kernel's parameters, copied out of the registers that they arrive in so that they can be spilled. */
  parameters(): Register[] {
    const arrivals = this.machine.parameters.map((_, index) => {
      const register = newRegister(this.program, "word", this.block, false);
      this.emit("parameter", register, [], index);
      return register;
    });
    return arrivals.map((register) => this.word("move", [register]));
  }

  emit(operation: Operation, result: Register | undefined, given: readonly Operand[], detail = 0): void {
    let operands = commuted(operation, given);
    for (let index = 0; index < operands.length && operation !== "move"; index++) {
      const operand = operands[index];
      const isConstant = operand.kind === "constant" || operand.kind === "immediate";
      if (!isConstant || this.machine.folds(operation, operands, index)) continue;
      operands = operands.with(index, this.compute(operand.kind === "constant" ? "vector" : "word", "move", [operand]));
    }
    this.instructions.push({ operation, result, operands, detail, block: this.block });
  }

  word(operation: Operation, operands: readonly Operand[], detail = 0): Register {
    return this.compute("word", operation, operands, detail);
  }

  vector(operation: Operation, operands: readonly Operand[], detail = 0): Register {
    return this.compute("vector", operation, operands, detail);
  }

  nest(kind: "branch" | "loop" | "hot loop", body: () => void): void {
    const parent = this.block;
    const isLoop = kind !== "branch";
    const weight = isLoop ? parent.weight * LOOP_WEIGHT : parent.weight;
    this.block = { parent, isLoop, isHot: parent.isHot || kind === "hot loop", weight };
    this.open.add(this.block);
    body();
    this.open.delete(this.block);
    this.block = parent;
  }

  register(value: Word | Vector): Register {
    const register = this.program.registers[value.id];
    if (register.block !== this.block && !this.open.has(register.block)) {
      throw new GgmlError(
        "USAGE",
        "a kernel used a register outside the loop or branch that made it: make the register outside, and set it",
      );
    }
    return register;
  }

  wordOperand(value: WordLike): Operand {
    if (typeof value !== "number") return this.register(value);
    checkInteger("a word constant", value, Number.MIN_SAFE_INTEGER, Number.MAX_SAFE_INTEGER);
    return { kind: "immediate", value };
  }

  /** The same 32 bits in every lane, or each lane's own. */
  constant(bits: number | readonly number[]): Constant {
    const key = typeof bits === "number" ? bits : bits.join();
    let constant = this.constants.get(key);
    if (constant === undefined) {
      const lanes = typeof bits === "number" ? new Int32Array(this.lanes).fill(bits) : Int32Array.from(bits);
      constant = { kind: "constant", lanes };
      this.constants.set(key, constant);
    }
    return constant;
  }

  address({ base, offset }: Address): Memory {
    return this.memory(this.register(base), offset);
  }

  memory(base: Register, offset: number): Memory {
    if (Number.isInteger(offset) && this.machine.reaches(offset)) return { kind: "memory", base, offset };
    const immediate = this.wordOperand(offset);
    return { kind: "memory", base: this.word("word.add", [base, immediate]), offset: 0 };
  }

  private compute(bank: Bank, operation: Operation, operands: readonly Operand[], detail = 0): Register {
    const result = newRegister(this.program, bank, this.block, bank === "word" || !this.block.isHot);
    this.emit(operation, result, operands, detail);
    return result;
  }
}

export function checkInteger(what: string, value: number, least: number, most: number): number {
  if (Number.isInteger(value) && value >= least && value <= most) return value;
  throw new GgmlError("USAGE", `a kernel gave ${value} as ${what}, which must be an integer from ${least} to ${most}`);
}
