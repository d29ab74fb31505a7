/** What an `Emitter` records and a target lowers: a flat list of instructions on virtual registers. */

import { GgmlError } from "../../base/errors.js";
import type { Address, Comparison, IntElement, Target, Vector, Word, WordLike } from "./emitter.js";

export type RegisterClass = "word" | "vector";

/** The body of the kernel, of a loop or of a branch. */
export interface Scope {
  readonly parent: Scope | undefined;
  readonly isLoop: boolean;
  /** Whether this is a hot loop, or lies in one. */
  readonly isHot: boolean;
  /** A guess at how often it runs. */
  readonly weight: number;
}

export interface Register {
  readonly kind: "register";
  readonly id: number;
  readonly bank: RegisterClass;
  /** The block that made it, outside which it is never used. */
  readonly scope: Scope;
  readonly spillable: boolean;
  /** The machine's register, once allocated. */
  physical: number;
}

export interface Memory {
  readonly kind: "memory";
  readonly base: Register;
  readonly offset: number;
  /** Whether its 4 bytes go to every lane. */
  readonly broadcast?: boolean;
}

/** A constant word. */
export interface Immediate {
  readonly kind: "immediate";
  readonly value: number;
}

/** The bits of a constant vector, or of a table for `word.addressOf`. Equal constants in a program are one object. */
export interface Constant {
  readonly kind: "constant";
  readonly lanes: Int32Array;
}

/** The home of a spilled register. Each bank counts its own. */
export interface Slot {
  readonly kind: "slot";
  readonly bank: RegisterClass;
  readonly index: number;
}

export type Operand = Register | Memory | Immediate | Constant | Slot;

/** `if` is closed by `end`. A loop opens with `loop`, and closes with `countDown` and `again` on its counter. */
export type ControlOperation = `if.${Comparison}` | "else" | "end" | "loop" | "countDown" | "again" | "fail";

/** On either bank. `move` also loads; `store` takes the place first, as all stores do. `parameter` emits nothing. */
export type CopyOperation = "parameter" | "move" | "store";

export type WordOperation =
  `word.${"add" | "sub" | "mul" | "min" | "max" | "shiftRight" | "load" | "store" | "addressOf"}` | "prefetch";

export type NarrowElement = Exclude<IntElement, "i32"> | "f16";

/** The unit within which most instruction sets shuffle, and address single elements. */
export const SEGMENT_BYTES = 16;

export type VectorOperation =
  | `${"f32" | "i32"}.${"add" | "sub" | "mul" | "min" | "max"}`
  | `f32.${Comparison | "div" | "sqrt" | "mulAdd" | "fromInts" | `round.${"even" | "down" | "up" | "zero"}`}`
  | `i32.${"eq" | "gt" | "abs" | "fromWord" | "fromFloats" | "shiftLeft" | "shiftRight" | "shiftRightSigned"}`
  | `i16.${"add" | "shiftLeft" | "shiftRightSigned" | "dot"}`
  | "i8.dot"
  // Takes its factors first and its addend last, as `f32.mulAdd` does. The first is read as `target.int8Dot` says.
  | "i8.dotAdd"
  // Each byte of the second operand selects one from the same segment of the first, or zero if it is negative.
  | "i8.shuffle"
  // Takes a vector of zeros and one of ones, both of which it may overwrite; then a table's address, and indices.
  | "gather"
  | "and"
  | "or"
  | "xor"
  | "select"
  | "swapLanes"
  // Alternates runs of `detail` lanes from the low or high halves of each segment. With runs of a segment or more, it
  // gives the even or odd segments of the first operand, and then those of the second.
  | `zip.${"low" | "high"}`
  // Between lanes and adjacent narrow elements, which lie in memory or at the bottom of a register.
  | `widen.${NarrowElement}`
  | `pack.${1 | 2 | "f16"}`
  // These move so many bytes, at index `detail` of the first segment. `loadLow` and `insert` clear the other segments.
  | `splat.${1 | 2 | 4}`
  | `loadLow.${4 | 8 | 16}`
  | `insert.${1 | 2 | 4}`
  | `extract.${1 | 2 | 4 | 8 | 16}`
  | `segment.${"insert" | "extract"}`;

/** What only a target that `hasMaskedMoves` has. */
export type MaskedOperation =
  // These move the elements, of so many bytes, that the bits of `detail` name, and touch no others. A load clears the rest.
  | `${"loadMasked" | "storeMasked"}.${1 | 2 | 4}`
  // Takes indices, which it may overwrite, and two vectors. An index counts along the first, and on into the second.
  | "permute";

export type Operation = ControlOperation | CopyOperation | WordOperation | VectorOperation | MaskedOperation;

/** Its result may share a machine register with any of its operands. */
export interface Instruction {
  readonly operation: Operation;
  readonly result: Register | undefined;
  readonly operands: readonly Operand[];
  /** A shift count, a distance or an index. */
  readonly attribute: number;
  readonly scope: Scope;
}

export interface KernelIr {
  instructions: readonly Instruction[];
  readonly registers: Register[];
  readonly slots: Record<RegisterClass, number>;
}

/** An instruction set, as the language sees it. */
export interface Machine {
  /** Those that may be allocated, the cheapest first. */
  readonly registers: Readonly<Record<RegisterClass, readonly number[]>>;
  /** Where the arguments' address and the scratch address arrive. */
  readonly parameters: readonly [number, number];
  /** Whether an address can hold this offset. */
  reaches(offset: number): boolean;
  /** Whether the value at this index, a constant or a vector in memory, can do without a register. */
  folds(operation: Operation, operands: readonly Operand[], index: number): boolean;
  /** Whether the result must be in the very register that holds the last operand. */
  isTied?(operation: Operation): boolean;
  /** Encodes a program whose registers have been allocated. */
  lower(program: KernelIr): Uint8Array;
}

/** Their first two operands may change places. */
const COMMUTATIVE: ReadonlySet<Operation> = new Set<Operation>([
  "f32.add",
  "f32.mul",
  "f32.mulAdd",
  "f32.eq",
  "f32.ne",
  "i32.add",
  "i32.mul",
  "i32.min",
  "i32.max",
  "i32.eq",
  "i16.add",
  "i16.dot",
  "and",
  "or",
  "xor",
]);

/** Puts a constant or memory second where that is allowed, since machines fold only there. */
export function commuted(operation: Operation, operands: readonly Operand[]): readonly Operand[] {
  if (operands.length < 2 || operands[0].kind === "register" || !COMMUTATIVE.has(operation)) return operands;
  return operands.toSpliced(0, 2, operands[1], operands[0]);
}

export function newRegister(program: KernelIr, bank: RegisterClass, block: Scope, spillable: boolean): Register {
  const register: Register = {
    kind: "register",
    id: program.registers.length,
    bank,
    scope: block,
    spillable,
    physical: -1,
  };
  program.registers.push(register);
  return register;
}

/** The register that an operand reads, as a value or as an address. */
export function registerOf(operand: Operand): Register | undefined {
  if (operand.kind === "register") return operand;
  return operand.kind === "memory" ? operand.base : undefined;
}

/** The same instruction, if no name changes. */
export function renamed(instruction: Instruction, rename: (register: Register) => Register): Instruction {
  const { operation, attribute: detail, scope: block } = instruction;
  let { operands } = instruction;
  for (let i = 0; i < operands.length; i++) {
    const operand = operands[i];
    const old = registerOf(operand);
    const base = old && rename(old);
    if (base === undefined || base === old) continue;
    operands = operands.with(i, operand.kind === "memory" ? { ...operand, base } : base);
  }
  const result = instruction.result && rename(instruction.result);
  if (result === instruction.result && operands === instruction.operands) return instruction;
  return { operation, result, operands, attribute: detail, scope: block };
}

const LOOP_WEIGHT = 8;

/** Records instructions, giving a register to each constant that the machine cannot take as an operand. */
export class Builder {
  readonly lanes: number;
  readonly hasMaskedMoves: boolean;
  readonly program: KernelIr;
  private readonly machine: Machine;
  private readonly instructions: Instruction[] = [];
  private readonly constants = new Map<number | string, Constant>();
  private readonly open = new Set<Scope>();
  private block: Scope = { parent: undefined, isLoop: false, isHot: false, weight: 1 };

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
    this.instructions.push({ operation, result, operands, attribute: detail, scope: this.block });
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
    if (register.scope !== this.block && !this.open.has(register.scope)) {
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

  private compute(bank: RegisterClass, operation: Operation, operands: readonly Operand[], detail = 0): Register {
    const result = newRegister(this.program, bank, this.block, bank === "word" || !this.block.isHot);
    this.emit(operation, result, operands, detail);
    return result;
  }
}

export function checkInteger(what: string, value: number, least: number, most: number): number {
  if (Number.isInteger(value) && value >= least && value <= most) return value;
  throw new GgmlError("USAGE", `a kernel gave ${value} as ${what}, which must be an integer from ${least} to ${most}`);
}
