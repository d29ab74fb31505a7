/**
 * Register allocation for any machine: load folding, copy coalescing, and linear scan with spilling. There is no
 * optimiser or scheduler, so instructions keep the author's order.
 */
import { RegisterPressure } from "./emitter.js";
import type { Instruction, KernelIr, Machine, Operand, Register, RegisterBank, Scope, Slot } from "./ir.js";
import { commuted, MUL_ADDS, mapRegisters, newRegister, registerOf } from "./ir.js";

/** Rewrites the IR in place. Throws `RegisterPressure` if a hot loop would need to spill a vector. */
export function allocateRegisters(ir: KernelIr, machine: Machine): void {
  foldLoads(ir, machine);
  tieOperands(ir, machine);
  coalesceCopies(ir);
  linearScan(ir, machine);
}

/** Folds a vector load or broadcast into the next instruction, if that is its only use and the machine allows. */
function foldLoads(ir: KernelIr, machine: Machine): void {
  const occurrences = new Int32Array(ir.registers.length);
  ir.instructions.forEach(({ result, operands }) => {
    if (result) occurrences[result.id]++;
    for (let i = 0; i < operands.length; i++) {
      const operand = operands[i];
      if (operand.kind === "register") occurrences[operand.id]++;
    }
  });
  const fold = (load: Instruction, user: Instruction): Instruction | undefined => {
    const { result, operands: source } = load;
    const broadcast = load.operation === "splat.4";
    if (!(broadcast || load.operation === "move") || result?.bank !== "vector") return undefined;
    if (source[0].kind !== "memory") return undefined;
    const index = user.operands.indexOf(result);
    if (index < 0 || occurrences[result.id] !== 2) return undefined;
    const operands = commuted(user.operation, user.operands.with(index, { ...source[0], broadcast }));
    const fits = operands.every(({ kind }, at) => kind === "register" || machine.folds(user.operation, operands, at));
    const { operation, attribute, scope } = user;
    return fits ? { operation, result: user.result, operands, attribute, scope } : undefined;
  };

  const kept: Instruction[] = [];
  ir.instructions.forEach((instruction) => {
    const folded = kept.length > 0 ? fold(kept[kept.length - 1], instruction) : undefined;
    if (folded) kept.pop();
    kept.push(folded ?? instruction);
  });
  ir.instructions = kept;
}

/** Puts tied operations in two-address form. The copy of the last operand is free if that operand dies there. */
function tieOperands(ir: KernelIr, machine: Machine): void {
  if (!ir.instructions.some(({ operation }) => machine.isTied?.(operation))) return;
  ir.instructions = ir.instructions.flatMap((instruction) => {
    const { operation, result, operands } = instruction;
    if (!result || !machine.isTied?.(operation)) return [instruction];
    return [
      { ...instruction, operation: "move", operands: operands.slice(-1) },
      { ...instruction, operands: operands.with(-1, result) },
    ];
  });
}

/**
 * Removes the moves that `set` makes. A register is dead from its last occurrence until it is `set`. Its new value, and
 * the chain of values that led there, can be computed directly in it if they are live only within that gap.
 */
function coalesceCopies(ir: KernelIr): void {
  const { instructions, registers } = ir;
  const intervals = liveIntervals(ir);
  const lastOccurrence = new Int32Array(registers.length).fill(-1);
  const mergedInto = new Array<Register | undefined>(registers.length);

  /** The oldest operand that dies at this position and was defined after `target` went dead. */
  const candidateAt = (position: number, target: Register): Register | undefined => {
    const { operands, scope } = instructions[position];
    let candidate: Register | undefined;
    for (let i = 0; i < operands.length; i++) {
      const operand = operands[i];
      if (operand.kind !== "register" || operand.bank !== target.bank || operand.scope !== scope) continue;
      const { start, end } = intervals[operand.id];
      if (
        end === position &&
        start >= lastOccurrence[target.id] &&
        !(candidate && intervals[candidate.id].start <= start)
      )
        candidate = operand;
    }
    return candidate;
  };

  instructions.forEach(({ operation, result, operands }, position) => {
    if (operation === "move" && result && lastOccurrence[result.id] >= 0 && operands[0] !== result) {
      for (
        let candidate = candidateAt(position, result);
        candidate;
        candidate = candidateAt(intervals[candidate.id].start, result)
      ) {
        mergedInto[candidate.id] = result;
      }
    }
    for (let i = 0; i < operands.length; i++) {
      const register = registerOf(operands[i]);
      if (register) lastOccurrence[register.id] = position;
    }
    if (result) lastOccurrence[result.id] = position;
  });

  const resolve = (register: Register): Register => {
    const merged = mergedInto[register.id];
    return merged ? resolve(merged) : register;
  };
  ir.instructions = instructions
    .map((instruction) => mapRegisters(instruction, resolve))
    .filter(({ operation, result, operands }) => operation !== "move" || operands[0] !== result);
}

interface LiveInterval {
  readonly start: number;
  end: number;
  /** Its uses and definitions, each weighted by its execution frequency. */
  weight: number;
}

/** Indexed by register id. */
function liveIntervals({ instructions, registers }: KernelIr): LiveInterval[] {
  const loopEnds = new Map<Scope, number>();
  const intervals = new Array<LiveInterval>(registers.length);
  const visit = (register: Register | undefined, position: number, scope: Scope): void => {
    if (register === undefined) return;
    intervals[register.id] ??= { start: position, end: position, weight: 0 };
    const interval = intervals[register.id];
    // A register from outside a loop is live until the loop's back edge.
    let end = position;
    for (let inner = scope; inner !== register.scope && inner.parent; inner = inner.parent) {
      if (inner.isLoop) end = loopEnds.get(inner) ?? end;
    }
    if (end > interval.end) interval.end = end;
    interval.weight += scope.weight;
  };
  instructions.forEach(({ operation, scope }, position) => {
    if (operation === "endLoop") loopEnds.set(scope, position);
  });
  instructions.forEach(({ result, operands, scope }, position) => {
    for (let i = 0; i < operands.length; i++) visit(registerOf(operands[i]), position, scope);
    visit(result, position, scope);
  });
  return intervals;
}

/** Sets every register's `physical`, spilling until all fit. This ends, since each round leaves fewer spillable. */
function linearScan(ir: KernelIr, machine: Machine): void {
  for (let victims = scan(ir, machine); victims.length > 0; victims = scan(ir, machine)) {
    spill(ir, victims);
  }
}

/** One pass. Returns the registers to spill; the allocation is valid only if there are none. */
function scan(ir: KernelIr, machine: Machine): Register[] {
  const intervals = liveIntervals(ir);
  const holders: Record<RegisterBank, (Register | undefined)[]> = { word: [], vector: [] };
  const victims: Register[] = [];

  let position = 0;
  let holding = holders.word;
  const isFree = (physical: number): boolean => {
    const holder = holding[physical];
    return holder === undefined || intervals[holder.id].end <= position;
  };
  const endsHere = (operand: Operand): operand is Register =>
    operand.kind === "register" && holding[operand.physical] === operand && isFree(operand.physical);

  for (; position < ir.instructions.length; position++) {
    const { operation, result, operands, attribute } = ir.instructions[position];
    if (result === undefined || intervals[result.id].start !== position) continue;
    holding = holders[result.bank];
    const available = machine.registers[result.bank];
    // Reusing the register of an operand that dies here saves a move on two-address instructions. Some of those can
    // overwrite only their addend, which comes last.
    const ending = MUL_ADDS.has(operation) ? operands.findLast(endsHere) : operands.find(endsHere);
    let physical =
      operation === "parameter" ? machine.parameters[attribute] : (ending?.physical ?? available.find(isFree));
    if (physical === undefined) {
      const victim = cheapestToSpill([result, ...holding], intervals);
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

/** The spill cost is the weighted number of uses, divided by the length of the interval. */
function cheapestToSpill(
  candidates: readonly (Register | undefined)[],
  intervals: readonly LiveInterval[],
): Register | undefined {
  let best: Register | undefined;
  let minCost = Number.POSITIVE_INFINITY;
  for (const candidate of candidates) {
    if (!candidate?.spillable) continue;
    const { weight, start, end } = intervals[candidate.id];
    const cost = weight / (end - start + 1);
    if (cost >= minCost) continue;
    best = candidate;
    minCost = cost;
  }
  return best;
}

/**
 * Moves the victims to stack slots. Each instruction that uses one gets a short-lived temporary, reloaded before and
 * stored after. For vectors a whole hot loop counts as one instruction, so that it contains no spill code.
 */
function spill(ir: KernelIr, victims: readonly Register[]): void {
  for (const bank of ["word", "vector"] satisfies RegisterBank[]) {
    const slots = new Map<Register, Slot>();
    for (const victim of victims) {
      if (victim.bank === bank) slots.set(victim, { kind: "slot", bank, index: ir.slots[bank]++ });
    }
    if (slots.size === 0) continue;
    const { instructions } = ir;
    const rewritten: Instruction[] = [];
    for (let start = 0, end = 0; start < instructions.length; start = end) {
      let needsReloads = false;
      do needsReloads = usesAny(instructions[end++], slots) || needsReloads;
      while (bank === "vector" && end < instructions.length && continuesHotLoop(instructions[end]));
      if (needsReloads) for (const each of withReloads(ir, instructions.slice(start, end), slots)) rewritten.push(each);
      else for (let i = start; i < end; i++) rewritten.push(instructions[i]);
    }
    ir.instructions = rewritten;
  }
}

function usesAny({ result, operands }: Instruction, victims: ReadonlyMap<Register | undefined, Slot>): boolean {
  for (let i = 0; i < operands.length; i++) if (victims.has(registerOf(operands[i]))) return true;
  return victims.has(result);
}

function continuesHotLoop({ operation, scope }: Instruction): boolean {
  return scope.isHot && (operation !== "loop" || scope.parent?.isHot === true);
}

function withReloads(ir: KernelIr, span: readonly Instruction[], slots: Map<Register, Slot>): Instruction[] {
  const isLoop = span.length > 1;
  const scope = isLoop ? (span[0].scope.parent as Scope) : span[0].scope;
  const temporaries = new Map<Register, Register>();
  const body = span.map((instruction) =>
    mapRegisters(instruction, (register) => {
      if (!slots.has(register)) return register;
      const temporary = temporaries.get(register) ?? newRegister(ir, register.bank, scope, false);
      temporaries.set(register, temporary);
      return temporary;
    }),
  );
  for (const [victim, temporary] of temporaries) {
    const slot = slots.get(victim) as Slot;
    // A loop's write may be conditional, so the old value is always reloaded.
    if (isLoop || span[0].operands.some((operand) => registerOf(operand) === victim)) {
      body.unshift({ operation: "move", result: temporary, operands: [slot], attribute: 0, scope });
    }
    if (span.some(({ result }) => result === victim)) {
      body.push({ operation: "store", result: undefined, operands: [slot, temporary], attribute: 0, scope });
    }
  }
  return body;
}
