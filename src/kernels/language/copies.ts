/** Removes the copies that come of every operation's making a new register. Nothing is reordered. */
import { findIntervals } from "./intervals.js";
import {
  commuted,
  type Instruction,
  type Machine,
  type Program,
  type Register,
  registerOf,
  renamed,
} from "./program.js";

/** Makes a vector load or broadcast an operand of the next instruction, where nothing else uses it and the machine allows. */
export function foldLoads(program: Program, machine: Machine): void {
  const mentions = new Int32Array(program.registers.length);
  program.instructions.forEach(({ result, operands }) => {
    if (result) mentions[result.id]++;
    for (let i = 0; i < operands.length; i++) {
      const operand = operands[i];
      if (operand.kind === "register") mentions[operand.id]++;
    }
  });
  const fold = (load: Instruction, user: Instruction): Instruction | undefined => {
    const { result, operands: source } = load;
    const broadcast = load.operation === "splat.4";
    if (!(broadcast || load.operation === "move") || result?.bank !== "vector") return undefined;
    if (source[0].kind !== "memory") return undefined;
    const index = user.operands.indexOf(result);
    if (index < 0 || mentions[result.id] !== 2) return undefined;
    const operands = commuted(user.operation, user.operands.with(index, { ...source[0], broadcast }));
    const fits = operands.every(({ kind }, at) => kind === "register" || machine.folds(user.operation, operands, at));
    const { operation, detail, block } = user;
    return fits ? { operation, result: user.result, operands, detail, block } : undefined;
  };

  const kept: Instruction[] = [];
  program.instructions.forEach((instruction) => {
    const folded = kept.length > 0 ? fold(kept[kept.length - 1], instruction) : undefined;
    if (folded) kept.pop();
    kept.push(folded ?? instruction);
  });
  program.instructions = kept;
}

/** Copies the last operand of a tied operation to its result first. Where that operand ends there, the copy is free. */
export function tieOperands(program: Program, machine: Machine): void {
  if (!program.instructions.some(({ operation }) => machine.isTied?.(operation))) return;
  program.instructions = program.instructions.flatMap((instruction) => {
    const { operation, result, operands } = instruction;
    if (!result || !machine.isTied?.(operation)) return [instruction];
    return [
      { ...instruction, operation: "move", operands: operands.slice(-1) },
      { ...instruction, operands: operands.with(-1, result) },
    ];
  });
}

/**
 * A register is idle from its last mention until it is `set`. The value that it is set to, and the chain of values
 * that led to that one, can be computed right in it if they begin and end within that time.
 */
export function mergeCopies(program: Program): void {
  const { instructions, registers } = program;
  const intervals = findIntervals(program);
  const lastMention = new Int32Array(registers.length).fill(-1);
  const mergedInto = new Array<Register | undefined>(registers.length);

  /** The oldest operand that ends at this position, of those that `target` has been idle for. */
  const guestAt = (position: number, target: Register): Register | undefined => {
    const { operands, block } = instructions[position];
    let guest: Register | undefined;
    for (let i = 0; i < operands.length; i++) {
      const operand = operands[i];
      if (operand.kind !== "register" || operand.bank !== target.bank || operand.block !== block) continue;
      const { start, end } = intervals[operand.id];
      if (end === position && start >= lastMention[target.id] && !(guest && intervals[guest.id].start <= start))
        guest = operand;
    }
    return guest;
  };

  instructions.forEach(({ operation, result, operands }, position) => {
    if (operation === "move" && result && lastMention[result.id] >= 0 && operands[0] !== result) {
      for (let guest = guestAt(position, result); guest; guest = guestAt(intervals[guest.id].start, result)) {
        mergedInto[guest.id] = result;
      }
    }
    for (let i = 0; i < operands.length; i++) {
      const register = registerOf(operands[i]);
      if (register) lastMention[register.id] = position;
    }
    if (result) lastMention[result.id] = position;
  });

  const resolve = (register: Register): Register => {
    const host = mergedInto[register.id];
    return host ? resolve(host) : register;
  };
  program.instructions = instructions
    .map((instruction) => renamed(instruction, resolve))
    .filter(({ operation, result, operands }) => operation !== "move" || operands[0] !== result);
}
