import { now } from "../base/host/event-loop.js";
import { HostView } from "../graph/host-view.js";
import type { Node } from "../graph/node.js";
import type { Plan } from "../plan/plan.js";
import type { Step } from "../plan/step.js";
import type { Part } from "./compiled.js";
import { costOf } from "./costs.js";
import type { Block } from "./memory/heap.js";
import type { Regions } from "./remote-memory.js";

export interface TimedStep {
  readonly step: Step;
  /** By a steady clock, in milliseconds. */
  readonly start: number;
  readonly milliseconds: number;
  readonly flops: number;
  readonly bytes: number;
}

/** A step's cost can depend on its lengths and indices. */
export const isWatchedByProfiler = ({ dtype }: Node): boolean => dtype === "i32";

/** Gives parts of one step each, and takes the time until it is asked for the next. */
export function* stepByStep(
  { locate }: Plan,
  parts: readonly Part[],
  { host, remote }: Regions,
  log: TimedStep[],
): Generator<Part, void, undefined> {
  const valuesOf = (operand: Node): Float64Array => {
    const { region, offset } = locate(operand);
    const window = (at: number, length: number): Uint8Array => (host[region] as Block).bytes(offset + at, length);
    return new HostView(window, operand.dtype, operand).read();
  };
  for (const { executable } of parts) executable.bind(host, remote);
  for (const part of parts) {
    const step = part.steps?.at(0);
    const cost = step && costOf(step, valuesOf);
    const start = now();
    yield part;
    if (step && cost) log.push({ step, start, milliseconds: now() - start, ...cost });
  }
}
