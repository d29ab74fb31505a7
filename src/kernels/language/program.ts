/** What an `Emitter` records and a target lowers: a flat list of instructions on virtual registers. */
import type { Comparison, IntElement } from "./emitter.js";

export type Bank = "word" | "vector";

/** The body of the kernel, of a loop or of a branch. */
export interface Block {
  readonly parent: Block | undefined;
  readonly isLoop: boolean;
  /** Whether this is a hot loop, or lies in one. */
  readonly isHot: boolean;
  /** A guess at how often it runs. */
  readonly weight: number;
}

export interface Register {
  readonly kind: "register";
  readonly id: number;
  readonly bank: Bank;
  /** The block that made it, outside which it is never used. */
  readonly block: Block;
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
  readonly bank: Bank;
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
  // Takes its factors first and its addend last, as `f32.mulAdd` does. The first is read as `target.byteQuads` says.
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
  readonly detail: number;
  readonly block: Block;
}

export interface Program {
  instructions: readonly Instruction[];
  readonly registers: Register[];
  readonly slots: Record<Bank, number>;
}

/** An instruction set, as the language sees it. */
export interface Machine {
  /** Those that may be allocated, the cheapest first. */
  readonly registers: Readonly<Record<Bank, readonly number[]>>;
  /** Where the arguments' address and the scratch address arrive. */
  readonly parameters: readonly [number, number];
  /** Whether an address can hold this offset. */
  reaches(offset: number): boolean;
  /** Whether the value at this index, a constant or a vector in memory, can do without a register. */
  folds(operation: Operation, operands: readonly Operand[], index: number): boolean;
  /** Whether the result must be in the very register that holds the last operand. */
  isTied?(operation: Operation): boolean;
  /** Encodes a program whose registers have been allocated. */
  lower(program: Program): Uint8Array;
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

export function newRegister(program: Program, bank: Bank, block: Block, spillable: boolean): Register {
  const register: Register = { kind: "register", id: program.registers.length, bank, block, spillable, physical: -1 };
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
  const { operation, detail, block } = instruction;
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
  return { operation, result, operands, detail, block };
}
