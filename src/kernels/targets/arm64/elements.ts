import type { Operand, Operation, Program } from "../../language/program.js";

/**
 * The broadcasts that need fill only their first lane, because nothing reads them but as one factor of these operations.
 * A plain load takes an offset, which a load to every lane does not, so this saves an instruction for each.
 */
export function findElements({ instructions }: Program, users: readonly Operation[]): ReadonlySet<Operand> {
  const elements = new Set<Operand>();
  for (const { operation, result } of instructions) if (operation === "splat.4" && result) elements.add(result);
  for (const { operation, result, operands } of instructions) {
    if (result && operation !== "splat.4") elements.delete(result);
    const factors = users.includes(operation) ? operands.slice(0, 2) : [];
    const kept = factors.findLastIndex((factor) => elements.has(factor));
    for (const [index, operand] of operands.entries()) if (index !== kept) elements.delete(operand);
  }
  return elements;
}
