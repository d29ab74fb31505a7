import { type Block, type Program, type Register, registerOf } from "./program.js";

/** The stretch of instructions over which a register must keep its value. */
export interface Interval {
  readonly start: number;
  end: number;
  /** How many operands and results name it, each weighted by how often it runs. */
  weight: number;
}

/** Gives the interval of each register that the program names, by its id. */
export function findIntervals({ instructions, registers }: Program): Interval[] {
  const loopEnds = new Map<Block, number>();
  const intervals = new Array<Interval>(registers.length);
  const mention = (register: Register | undefined, position: number, block: Block): void => {
    if (register === undefined) return;
    intervals[register.id] ??= { start: position, end: position, weight: 0 };
    const interval = intervals[register.id];
    // A register from outside a loop is needed again in the next round.
    let end = position;
    for (let inner = block; inner !== register.block && inner.parent; inner = inner.parent) {
      if (inner.isLoop) end = loopEnds.get(inner) ?? end;
    }
    if (end > interval.end) interval.end = end;
    interval.weight += block.weight;
  };
  instructions.forEach(({ operation, block }, position) => {
    if (operation === "again") loopEnds.set(block, position);
  });
  instructions.forEach(({ result, operands, block }, position) => {
    for (let i = 0; i < operands.length; i++) mention(registerOf(operands[i]), position, block);
    mention(result, position, block);
  });
  return intervals;
}
