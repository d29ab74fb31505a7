import { now } from "../base/host/event-loop.js";
import { HostView } from "../graph/host-view.js";
import type { Node } from "../graph/node.js";
import type { Step } from "../plan/step.js";
import { type Compiled, disposeParts, type Part } from "./compiled.js";
import { costOf } from "./costs.js";
import type { Block } from "./memory/heap.js";

export interface TimedStep {
  readonly step: Step;
  /** By a steady clock, in milliseconds. */
  readonly start: number;
  readonly milliseconds: number;
  readonly flops: number;
  readonly bytes: number;
}

/** Gives each step of a plan as a part of its own, and takes the time until it is asked for the next. */
export function* stepByStep(
  compiled: Compiled,
  regions: readonly (Block | undefined)[],
  log: TimedStep[],
): Generator<Part, void, undefined> {
  const { steps, locate } = compiled.plan;
  const valuesOf = (operand: Node): Float64Array => {
    const { region, offset } = locate(operand);
    const window = (at: number, length: number): Uint8Array => (regions[region] as Block).bytes(offset + at, length);
    return new HostView(window, operand.dtype, operand).read();
  };
  const parts = compiled.cut(1);
  try {
    for (const { executable } of parts) executable.bind(regions);
    for (const [index, step] of steps.entries()) {
      const cost = costOf(step, valuesOf);
      const start = now();
      yield parts[index];
      log.push({ step, start, milliseconds: now() - start, ...cost });
    }
  } finally {
    disposeParts(parts);
  }
}
