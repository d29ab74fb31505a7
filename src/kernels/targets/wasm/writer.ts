/**
 * Lowers allocated IR to a WebAssembly module. Registers and stack slots become locals, and each instruction pushes its
 * operands and sets its result.
 */
import type { Instruction, KernelIr, Operand, Operation, Register, RegisterBank, Slot } from "../../language/ir.js";
import { type Bytes, DATA_OFFSET, encodeModule, I32, OP, unsigned, V128 } from "./binary.js";

/**
 * The engine allocates the physical registers. Allocating here too keeps the locals few, and refuses a hot loop that
 * x86-64's sixteen vector registers could never hold.
 */
export const LOCALS: Readonly<Record<RegisterBank, number>> = { word: 32, vector: 16 };

/** Leaves an instruction's result, if it has one, on the stack. */
export type WasmRule = (w: Writer, operands: readonly Operand[], attribute: number) => void;
export type WasmRules = Readonly<Partial<Record<Operation, WasmRule>>>;

export class Writer {
  private readonly code: number[] = [];
  /** The local that holds each constant. They follow the words and the vectors. */
  private readonly constants = new Map<Int32Array, number>();
  private readonly data: number[] = [];
  /** Where each table starts in the data. */
  private readonly tables = new Map<Int32Array, number>();
  private readonly wordLocals: number;
  private readonly vectorLocals: number;

  private constructor(ir: KernelIr) {
    this.wordLocals = LOCALS.word + ir.slots.word;
    this.vectorLocals = LOCALS.vector + ir.slots.vector;
  }

  static lower(ir: KernelIr, rules: WasmRules): Uint8Array {
    const w = new Writer(ir);
    for (const instruction of ir.instructions) w.instruction(instruction, rules);
    const prologue = [...w.constants].flatMap(([lanes, local]) => [...OP.vectorConst(lanes), ...OP.localSet(local)]);
    return encodeModule({
      importsMemory: true,
      locals: [
        [w.wordLocals - 2, I32],
        [w.vectorLocals + w.constants.size, V128],
      ],
      code: prologue.concat(w.code, OP.const(0)),
      data: w.data,
    });
  }

  write(...parts: Bytes[]): void {
    for (const part of parts) for (const byte of part) this.code.push(byte);
  }

  /** Puts values on the stack. Memory gives its base, and leaves its offset to `access`. */
  push(...operands: Operand[]): void {
    for (const operand of operands) {
      if (operand.kind === "immediate") this.write(OP.const(operand.value));
      else if (operand.kind === "constant") this.pushConstant(operand.lanes);
      else this.write(OP.localGet(this.local(operand.kind === "memory" ? operand.base : operand)));
    }
  }

  pushAddress(table: Int32Array): void {
    const start = this.tables.get(table) ?? this.data.length;
    if (!this.tables.has(table)) {
      for (const byte of new Uint8Array(table.slice().buffer)) this.data.push(byte);
      this.tables.set(table, start);
    }
    this.write(OP.moduleAddress, OP.const(DATA_OFFSET + start), OP.add);
  }

  /** A load or a store, with no promise of alignment. */
  access(opcode: Bytes, operand: Operand): void {
    this.write(opcode, [0], unsigned(operand.kind === "memory" ? operand.offset : 0));
  }

  /** Constants are set on entry, since Node 24 rebuilds a `v128.const` in each iteration, halving `exp`'s speed. */
  private pushConstant(lanes: Int32Array): void {
    const takesOneInstruction = lanes.every((lane) => lane === 0) || lanes.every((lane) => lane === -1);
    if (takesOneInstruction) {
      this.write(OP.vectorConst(lanes));
      return;
    }
    const local = this.constants.get(lanes) ?? this.wordLocals + this.vectorLocals + this.constants.size;
    this.constants.set(lanes, local);
    this.write(OP.localGet(local));
  }

  private local(operand: Register | Slot): number {
    const index = operand.kind === "slot" ? LOCALS[operand.bank] + operand.index : operand.physical;
    return operand.bank === "word" ? index : this.wordLocals + index;
  }

  private instruction({ operation, result, operands, attribute }: Instruction, rules: WasmRules): void {
    const [first, second] = operands;
    if (operation === "parameter") return;
    if (operation === "move") {
      this.push(first);
      if (first.kind === "memory") this.access(result?.bank === "word" ? OP.load : OP.vectorLoad, first);
    } else if (first?.kind === "slot") {
      this.push(second);
      this.write(OP.localSet(this.local(first)));
    } else {
      (rules[operation] as WasmRule)(this, operands, attribute);
    }
    if (result) this.write(OP.localSet(this.local(result)));
  }
}
