/** What the x86-64 and AArch64 targets share: lowering structured control flow to branches, and stack probes. */
import type { Comparison } from "../language/emitter.js";
import type { Operation } from "../language/ir.js";

export const OPPOSITE: Readonly<Record<Comparison, Comparison>> = {
  eq: "ne",
  ne: "eq",
  lt: "ge",
  le: "gt",
  gt: "le",
  ge: "lt",
};

/** The instructions that control flow needs, for one assembler's labels and operands. */
interface BranchInstructions<Label, Operand> {
  label(): Label;
  bind(label: Label): void;
  /** Tests the flags of the last `compare` or `decrement`, if it has a condition. */
  jump(label: Label, condition?: Comparison): void;
  compare(operands: readonly Operand[]): void;
  decrement(operands: readonly Operand[]): void;
  alignLoop(): void;
  fail(): void;
}

type ControlLowering<Operand> = (operation: Operation, operands: readonly Operand[]) => void;

/** Returns a function to call with each control operation of one kernel, in order. */
export function controlLowering<Label, Operand>(a: BranchInstructions<Label, Operand>): ControlLowering<Operand> {
  // The head of each open loop, and the end of each open branch.
  const open: Label[] = [];
  const begin = (): Label => open[open.push(a.label()) - 1];
  const close = (): Label => open.pop() as Label;
  return (operation, operands) => {
    if (operation.startsWith("if.")) {
      a.compare(operands);
      a.jump(begin(), OPPOSITE[operation.slice("if.".length) as Comparison]);
    } else if (operation === "else") {
      const otherwise = close();
      a.jump(begin());
      a.bind(otherwise);
    } else if (operation === "loop") {
      a.alignLoop();
      a.bind(begin());
    } else if (operation === "endIf") a.bind(close());
    else if (operation === "decrement") a.decrement(operands);
    // Only the moves of a spilled counter can come after `decrement`, and they preserve its flags.
    else if (operation === "endLoop") a.jump(close(), "ne");
    else if (operation === "fail") a.fail();
  };
}

const PAGE = 4096;

/**
 * The offsets in a new frame to touch, in order, before using it. Windows grows a stack only through the guard page
 * beneath it, and elsewhere this keeps a large frame from skipping the guard.
 */
export function stackProbeOffsets(frameBytes: number): number[] {
  // Half a page at a time leaves room for what was pushed, or skipped for alignment, above the frame.
  const step = PAGE / 2;
  if (frameBytes <= step) return [];
  return Array.from({ length: Math.ceil(frameBytes / step) }, (_, index) =>
    Math.max(0, frameBytes - (index + 1) * step),
  );
}
