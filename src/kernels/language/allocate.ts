/** Linear-scan register allocation, for any machine. */
import { RegisterPressure } from "./emitter.js";
import { findIntervals, type Interval } from "./intervals.js";
import type { Bank, Machine, Operand, Program, Register } from "./program.js";
import { spill } from "./spill.js";

/** Sets every register's `physical`, spilling until all fit. Each round leaves fewer that can be spilled. */
export function allocate(program: Program, machine: Machine): void {
  for (let victims = scan(program, machine); victims.length > 0; victims = scan(program, machine)) {
    spill(program, victims);
  }
}

/** Returns the registers that must live in memory. The allocation holds only if there are none. */
function scan(program: Program, machine: Machine): Register[] {
  const intervals = findIntervals(program);
  const holders: Record<Bank, (Register | undefined)[]> = { word: [], vector: [] };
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
    const { operation, result, operands, detail } = program.instructions[position];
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
