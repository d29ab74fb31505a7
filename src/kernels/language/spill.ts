import {
  type Bank,
  type Block,
  type Instruction,
  newRegister,
  type Operand,
  type Program,
  type Register,
  registerOf,
  renamed,
  type Slot,
} from "./program.js";

/**
 * Moves the victims to stack slots. Each instruction that names one gets a short-lived stand-in, loaded before and
 * stored after. For vectors a whole hot loop counts as one instruction, so that no traffic is added inside it.
 */
export function spill(program: Program, victims: readonly Register[]): void {
  for (const bank of ["word", "vector"] satisfies Bank[]) {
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
    const { operation, block } = instruction;
    const continues = block.isHot && (operation !== "loop" || block.parent?.isHot);
    if (continues) spans[spans.length - 1].push(instruction);
    else spans.push([instruction]);
  }
  return spans;
}

function withStandIns(program: Program, span: readonly Instruction[], slots: Map<Register, Slot>): Instruction[] {
  const isLoop = span.length > 1;
  const block = isLoop ? (span[0].block.parent as Block) : span[0].block;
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
      body.unshift({ operation: "move", result: standIn, operands: [slot], detail: 0, block });
    }
    if (span.some(({ result }) => result === victim)) {
      body.push({ operation: "store", result: undefined, operands: [slot, standIn], detail: 0, block });
    }
  }
  return body;
}
