/** Linear-scan register allocation, for any machine. */
import { RegisterPressure } from "./emitter.js";
import type { KernelIr, Machine, Operand, Register, RegisterClass } from "./ir.js";
import { commuted, type Instruction, newRegister, registerOf, renamed, type Scope, type Slot } from "./ir.js";

/** Sets every register's `physical`, spilling until all fit. Each round leaves fewer that can be spilled. */
export function allocate(program: KernelIr, machine: Machine): void {
  for (let victims = scan(program, machine); victims.length > 0; victims = scan(program, machine)) {
    spill(program, victims);
  }
}

/** Returns the registers that must live in memory. The allocation holds only if there are none. */
function scan(program: KernelIr, machine: Machine): Register[] {
  const intervals = findIntervals(program);
  const holders: Record<RegisterClass, (Register | undefined)[]> = { word: [], vector: [] };
  const victims: Register[] = [];

  let position = 0;
  let holding = holders.word;
  const isFree = (physical: number): boolean => {
    const holder = holding[physical];
    return holder === undefined || intervals[holder.id].end <= position;
  };
  const endsHere = (operand: Operand): operand is Register =>
    operand.kind === "register" && holding[operand.physical] === operand && isFree(operand.physical);

  for (; position < program.instructions.length; position++) {
    const { operation, result, operands, attribute: detail } = program.instructions[position];
    if (result === undefined || intervals[result.id].start !== position) continue;
    holding = holders[result.bank];
    const available = machine.registers[result.bank];
    // Taking over from an operand that ends here saves a move wherever an instruction overwrites its operand.
    // Some can overwrite only their addend, which comes last.
    const addsLast = operation === "f32.mulAdd" || operation === "i8.dotAdd";
    const ending = addsLast ? operands.findLast(endsHere) : operands.find(endsHere);
    let physical =
      operation === "parameter" ? machine.parameters[detail] : (ending?.physical ?? available.find(isFree));
    if (physical === undefined) {
      const victim = cheapest([result, ...holding], intervals);
      if (victim === undefined) {
        throw new RegisterPressure(`a hot loop needs more than ${available.length} vector registers`);
      }
      victims.push(victim);
      if (victim === result) continue;
      physical = victim.physical;
    }
    result.physical = physical;
    holding[physical] = result;
  }
  return victims;
}

/** The one that frees a register for longest at the least traffic to memory. */
function cheapest(candidates: readonly (Register | undefined)[], intervals: readonly Interval[]): Register | undefined {
  let best: Register | undefined;
  let least = Number.POSITIVE_INFINITY;
  for (const candidate of candidates) {
    if (!candidate?.spillable) continue;
    const { weight, start, end } = intervals[candidate.id];
    const cost = weight / (end - start + 1);
    if (cost >= least) continue;
    best = candidate;
    least = cost;
  }
  return best;
}

/** The stretch of instructions over which a register must keep its value. */
export interface Interval {
  readonly start: number;
  end: number;
  /** How many operands and results name it, each weighted by how often it runs. */
  weight: number;
}

/** Gives the interval of each register that the program names, by its id. */
export function findIntervals({ instructions, registers }: KernelIr): Interval[] {
  const loopEnds = new Map<Scope, number>();
  const intervals = new Array<Interval>(registers.length);
  const mention = (register: Register | undefined, position: number, block: Scope): void => {
    if (register === undefined) return;
    intervals[register.id] ??= { start: position, end: position, weight: 0 };
    const interval = intervals[register.id];
    // A register from outside a loop is needed again in the next round.
    let end = position;
    for (let inner = block; inner !== register.scope && inner.parent; inner = inner.parent) {
      if (inner.isLoop) end = loopEnds.get(inner) ?? end;
    }
    if (end > interval.end) interval.end = end;
    interval.weight += block.weight;
  };
  instructions.forEach(({ operation, scope: block }, position) => {
    if (operation === "again") loopEnds.set(block, position);
  });
  instructions.forEach(({ result, operands, scope: block }, position) => {
    for (let i = 0; i < operands.length; i++) mention(registerOf(operands[i]), position, block);
    mention(result, position, block);
  });
  return intervals;
}

/**
 * Moves the victims to stack slots. Each instruction that names one gets a short-lived stand-in, loaded before and
 * stored after. For vectors a whole hot loop counts as one instruction, so that no traffic is added inside it.
 */
export function spill(program: KernelIr, victims: readonly Register[]): void {
  for (const bank of ["word", "vector"] satisfies RegisterClass[]) {
    const slots = new Map<Register, Slot>();
    for (const victim of victims) {
      if (victim.bank === bank) slots.set(victim, { kind: "slot", bank, index: program.slots[bank]++ });
    }
    if (slots.size === 0) continue;
    const isVictim = (operand: Operand | undefined): boolean => slots.has((operand && registerOf(operand)) as Register);
    const namesVictim = ({ result, operands }: Instruction): boolean => isVictim(result) || operands.some(isVictim);
    const spans = bank === "vector" ? groupHotLoops(program.instructions) : program.instructions.map((one) => [one]);
    const rewritten: Instruction[] = [];
    for (const span of spans) {
      for (const one of span.some(namesVictim) ? withStandIns(program, span, slots) : span) rewritten.push(one);
    }
    program.instructions = rewritten;
  }
}

function groupHotLoops(instructions: readonly Instruction[]): Instruction[][] {
  const spans: Instruction[][] = [];
  for (const instruction of instructions) {
    const { operation, scope: block } = instruction;
    const continues = block.isHot && (operation !== "loop" || block.parent?.isHot);
    if (continues) spans[spans.length - 1].push(instruction);
    else spans.push([instruction]);
  }
  return spans;
}

function withStandIns(program: KernelIr, span: readonly Instruction[], slots: Map<Register, Slot>): Instruction[] {
  const isLoop = span.length > 1;
  const block = isLoop ? (span[0].scope.parent as Scope) : span[0].scope;
  const standIns = new Map<Register, Register>();
  const body = span.map((instruction) =>
    renamed(instruction, (register) => {
      if (!slots.has(register)) return register;
      const standIn = standIns.get(register) ?? newRegister(program, register.bank, block, false);
      standIns.set(register, standIn);
      return standIn;
    }),
  );
  for (const [victim, standIn] of standIns) {
    const slot = slots.get(victim) as Slot;
    // A loop may write only under a condition, and must then leave the old value.
    if (isLoop || span[0].operands.some((operand) => registerOf(operand) === victim)) {
      body.unshift({ operation: "move", result: standIn, operands: [slot], attribute: 0, scope: block });
    }
    if (span.some(({ result }) => result === victim)) {
      body.push({ operation: "store", result: undefined, operands: [slot, standIn], attribute: 0, scope: block });
    }
  }
  return body;
}

/** Removes the copies that come of every operation's making a new register. Nothing is reordered. */

/** Makes a vector load or broadcast an operand of the next instruction, where nothing else uses it and the machine allows. */
export function foldLoads(program: KernelIr, machine: Machine): void {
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
    const { operation, attribute: detail, scope: block } = user;
    return fits ? { operation, result: user.result, operands, attribute: detail, scope: block } : undefined;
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
export function tieOperands(program: KernelIr, machine: Machine): void {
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
export function mergeCopies(program: KernelIr): void {
  const { instructions, registers } = program;
  const intervals = findIntervals(program);
  const lastMention = new Int32Array(registers.length).fill(-1);
  const mergedInto = new Array<Register | undefined>(registers.length);

  /** The oldest operand that ends at this position, of those that `target` has been idle for. */
  const guestAt = (position: number, target: Register): Register | undefined => {
    const { operands, scope: block } = instructions[position];
    let guest: Register | undefined;
    for (let i = 0; i < operands.length; i++) {
      const operand = operands[i];
      if (operand.kind !== "register" || operand.bank !== target.bank || operand.scope !== block) continue;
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
