/**
 * The IR between the kernel language and the targets: a flat list of instructions on virtual registers, with structured
 * control flow. It is not SSA, since `set` reassigns a register. `Builder` records it, and a `Machine` lowers it.
 */
import { GgmlError } from "../../base/errors.js";
import type { Address, Comparison, IntElement, Rounding, Target, Vector, Vector64, Word, WordLike } from "./emitter.js";

export type RegisterBank = "word" | "vector";

/** The body of the kernel, of a loop or of a branch. */
export interface Scope {
  readonly parent: Scope | undefined;
  readonly isLoop: boolean;
  /** Whether this is a hot loop, or lies in one. */
  readonly isHot: boolean;
  /** The estimated execution frequency, for spill costs. */
  readonly weight: number;
}

export interface Register {
  readonly kind: "register";
  readonly id: number;
  readonly bank: RegisterBank;
  /** The scope that created it, outside which it is never used. */
  readonly scope: Scope;
  readonly spillable: boolean;
  /** The physical register, once allocated. */
  physical: number;
}

export interface Memory {
  readonly kind: "memory";
  readonly base: Register;
  readonly offset: number;
  /** Whether its 4 bytes are broadcast to every lane. */
  readonly broadcast?: boolean;
}

/** A constant word. */
export interface Immediate {
  readonly kind: "immediate";
  readonly value: number;
}

/** The bits of a constant vector, or of a table for `word.addressOf`. A kernel's equal constants are one object. */
export interface Constant {
  readonly kind: "constant";
  readonly lanes: Int32Array;
}

/** A stack slot for a spilled register. Each register bank numbers its own. */
export interface Slot {
  readonly kind: "slot";
  readonly bank: RegisterBank;
  readonly index: number;
}

export type Operand = Register | Memory | Immediate | Constant | Slot;

/** `if` is closed by `endIf`. A loop opens with `loop`, and closes with `decrement` and `endLoop` on its counter. */
type ControlOperation = `if.${Comparison}` | "else" | "endIf" | "loop" | "decrement" | "endLoop" | "fail";

/** For either register bank. `move` also loads. Every store takes its address first. `parameter` emits nothing. */
type CopyOperation = "parameter" | "move" | "store";

export type WordOperation =
  | `word.${"add" | "sub" | "mul" | "min" | "max" | "shiftRight" | "load" | "loadByte" | "store" | "addressOf"}`
  | "prefetch"
  | "prefetch.write";

export type NarrowElement = Exclude<IntElement, "i32"> | "f16";

/** A segment is what x86 calls a 128-bit lane: the unit within which most shuffles, inserts and extracts work. */
export const SEGMENT_BYTES = 16;

export type VectorOperation =
  | `${"f32" | "i32" | "f64"}.${"add" | "sub" | "mul" | "min" | "max"}`
  | `${"f32" | "f64"}.${Comparison | "div" | "sqrt" | "mulAdd" | `round.${Rounding}`}`
  | "f32.fromInts"
  | `i64.${"add" | "sub" | "eq" | "gt" | "shiftLeft" | "shiftRight"}`
  // The unsigned product of the low 32 bits of each lane.
  | "i64.mulLowWords"
  | `i32.${"eq" | "gt" | "abs" | "fromWord" | "fromFloats" | "shiftLeft" | "shiftRight" | "shiftRightSigned"}`
  | `i16.${"add" | "shiftLeft" | "shiftRightSigned" | "dot"}`
  | "i8.maddubs"
  // Takes its factors first and its addend last, like `f32.mulAdd`. `target.int8Dot` gives the first's signedness.
  | "i8.dotAdd"
  // Each byte of the second operand selects one from the same segment of the first, or zero if it is negative.
  | "i8.shuffle"
  // Takes a vector of zeros and one of ones, both of which it may clobber; then a table's address, and indices.
  | "gather"
  | "and"
  | "or"
  | "xor"
  | "select"
  | "swapLanes"
  // Interleaves runs of `attribute` lanes from the low or high half of each segment. With runs of a segment or more, it
  // gives the even or odd segments of the first operand, and then those of the second.
  | `zip.${"low" | "high"}`
  // Convert between lanes and contiguous narrow elements, in memory or at the bottom of a register.
  | `widen.${NarrowElement}`
  | `pack.${1 | 2 | "f16"}`
  // Convert between 64-bit lanes and the low half of a register.
  | `widen.${"i32" | "f32"}`
  | "pack.f32"
  // The low words of the first operand's 64-bit lanes, and then those of the second.
  | "pack.4"
  // The low half of the first operand, and then that of the second.
  | "joinHalves"
  // The suffix is an element's size in bytes, and `attribute` its index in the first segment. `loadLow` and `insert`
  // clear the other segments.
  | `splat.${1 | 2 | 4 | 8}`
  | `loadLow.${4 | 8 | 16}`
  | `insert.${1 | 2 | 4}`
  | `extract.${1 | 2 | 4 | 8 | 16}`
  | `segment.${"insert" | "extract"}`;

/** Only for a target that `hasMaskedMoves`. */
export type MaskedOperation =
  // The suffix is the element size in bytes, and `attribute` a bit mask of the elements. A load zeroes the rest.
  | `${"loadMasked" | "storeMasked"}.${1 | 2 | 4}`
  // Takes indices, which it may clobber, and two vectors, which it indexes as one of twice the length.
  | "permute";

/** Each has a capability of its own, and takes its addend last. The lane of `i8.dotAddByLane` is its `attribute`. */
export type OptionalMulAdd = "i32.mulAdd" | "i8.dotAddByLane" | "i8.matmulAdd";

export type Operation =
  ControlOperation | CopyOperation | WordOperation | VectorOperation | MaskedOperation | OptionalMulAdd;

/** Operations that add a product to their last operand. */
export const MUL_ADDS: ReadonlySet<Operation> = new Set<Operation>([
  "f32.mulAdd",
  "f64.mulAdd",
  "i32.mulAdd",
  "i8.dotAdd",
  "i8.dotAddByLane",
  "i8.matmulAdd",
]);

/** The result may share a physical register with any of the operands. */
export interface Instruction {
  readonly operation: Operation;
  readonly result: Register | undefined;
  readonly operands: readonly Operand[];
  /** A compile-time constant: a shift count, a lane distance, an index or a mask. */
  readonly attribute: number;
  readonly scope: Scope;
}

export interface KernelIr {
  instructions: readonly Instruction[];
  readonly registers: Register[];
  readonly slots: Record<RegisterBank, number>;
}

/** A target's back end: its allocatable registers, its operand constraints and its encoder. */
export interface Machine {
  /** The allocatable registers, cheapest first. */
  readonly registers: Readonly<Record<RegisterBank, readonly number[]>>;
  /** The registers in which the arguments' address and the scratch address arrive. */
  readonly parameters: readonly [number, number];
  /** Whether an addressing mode can hold this offset. */
  fitsOffset(offset: number): boolean;
  /** Whether the operand at this index, a constant or a vector in memory, can be folded into the instruction. */
  folds(operation: Operation, operands: readonly Operand[], index: number): boolean;
  /** Whether the result is tied to the last operand's register, as in a two-address instruction. */
  isTied?(operation: Operation): boolean;
  /** Encodes IR whose registers have been allocated. */
  lower(ir: KernelIr): Uint8Array;
}

/** Operations whose first two operands commute. */
const COMMUTATIVE: ReadonlySet<Operation> = new Set<Operation>([
  "f32.add",
  "f32.mul",
  "f32.mulAdd",
  "f32.eq",
  "f32.ne",
  "f64.add",
  "f64.mul",
  "f64.mulAdd",
  "i64.add",
  "i64.eq",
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

export function newRegister(ir: KernelIr, bank: RegisterBank, scope: Scope, spillable: boolean): Register {
  const register: Register = {
    kind: "register",
    id: ir.registers.length,
    bank,
    scope,
    spillable,
    physical: -1,
  };
  ir.registers.push(register);
  return register;
}

/** The register that an operand reads, as a value or as an address. */
export function registerOf(operand: Operand): Register | undefined {
  if (operand.kind === "register") return operand;
  return operand.kind === "memory" ? operand.base : undefined;
}

/** Returns the same object if no register changes. */
export function mapRegisters(instruction: Instruction, rename: (register: Register) => Register): Instruction {
  const { operation, attribute, scope } = instruction;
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
  return { operation, result, operands, attribute, scope };
}

/** The assumed trip count of a loop, for spill costs. */
const LOOP_WEIGHT = 8;

/** Records instructions, and materialises in a register each constant that the machine cannot fold. */
export class Builder {
  readonly lanes: number;
  readonly hasMaskedMoves: boolean;
  readonly ir: KernelIr;
  private readonly machine: Machine;
  private readonly instructions: Instruction[] = [];
  private readonly constants = new Map<number | string, Constant>();
  private readonly open = new Set<Scope>();
  private scope: Scope = { parent: undefined, isLoop: false, isHot: false, weight: 1 };

  constructor(machine: Machine, { lanes, hasMaskedMoves }: Target) {
    this.machine = machine;
    this.lanes = lanes;
    this.hasMaskedMoves = hasMaskedMoves;
    this.ir = { instructions: this.instructions, registers: [], slots: { word: 0, vector: 0 } };
    this.open.add(this.scope);
  }

  /** The kernel's parameters, copied out of their fixed registers so that they can be spilled. */
  parameters(): Register[] {
    const incoming = this.machine.parameters.map((_, index) => {
      const register = newRegister(this.ir, "word", this.scope, false);
      this.emit("parameter", register, [], index);
      return register;
    });
    return incoming.map((register) => this.word("move", [register]));
  }

  emit(operation: Operation, result: Register | undefined, given: readonly Operand[], attribute = 0): void {
    let operands = commuted(operation, given);
    for (let index = 0; index < operands.length && operation !== "move"; index++) {
      const operand = operands[index];
      const isConstant = operand.kind === "constant" || operand.kind === "immediate";
      if (!isConstant || this.machine.folds(operation, operands, index)) continue;
      operands = operands.with(index, this.compute(operand.kind === "constant" ? "vector" : "word", "move", [operand]));
    }
    this.instructions.push({ operation, result, operands, attribute, scope: this.scope });
  }

  word(operation: Operation, operands: readonly Operand[], attribute = 0): Register {
    return this.compute("word", operation, operands, attribute);
  }

  vector(operation: Operation, operands: readonly Operand[], attribute = 0): Register {
    return this.compute("vector", operation, operands, attribute);
  }

  nest(kind: "branch" | "loop" | "hot loop", body: () => void): void {
    const parent = this.scope;
    const isLoop = kind !== "branch";
    const weight = isLoop ? parent.weight * LOOP_WEIGHT : parent.weight;
    this.scope = { parent, isLoop, isHot: parent.isHot || kind === "hot loop", weight };
    this.open.add(this.scope);
    body();
    this.open.delete(this.scope);
    this.scope = parent;
  }

  register(value: Word | Vector | Vector64): Register {
    const register = this.ir.registers[value.id];
    if (register.scope !== this.scope && !this.open.has(register.scope)) {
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
    if (Number.isInteger(offset) && this.machine.fitsOffset(offset)) return { kind: "memory", base, offset };
    const immediate = this.wordOperand(offset);
    return { kind: "memory", base: this.word("word.add", [base, immediate]), offset: 0 };
  }

  private compute(bank: RegisterBank, operation: Operation, operands: readonly Operand[], attribute = 0): Register {
    const result = newRegister(this.ir, bank, this.scope, bank === "word" || !this.scope.isHot);
    this.emit(operation, result, operands, attribute);
    return result;
  }
}

export function checkInteger(what: string, value: number, min: number, max: number): number {
  if (Number.isInteger(value) && value >= min && value <= max) return value;
  throw new GgmlError("USAGE", `a kernel gave ${value} as ${what}, which must be an integer from ${min} to ${max}`);
}
