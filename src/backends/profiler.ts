// The profiler's measurements: each step's time, and the FLOPs and bytes that it cannot do without.
import { now } from "../base/host/event-loop.js";
import { elementCount } from "../dtypes/layout.js";
import { HostView } from "../graph/host-view.js";
import type { Node, OpCost } from "../graph/node.js";
import { copyOp } from "../ops/cast.js";
import type { Plan } from "../plan/plan.js";
import type { Step } from "../plan/step.js";
import type { Launch, Regions } from "./backend.js";
import type { Block } from "./heap.js";
import { type Compiled, iterations } from "./launches.js";

export interface TimedStep {
  readonly step: Step;
  /** On a monotonic clock, in milliseconds. */
  readonly start: number;
  readonly milliseconds: number;
  readonly flops: number;
  readonly bytes: number;
}

/** A step's cost can depend on the values of its lengths and indices, so the host must be able to read those. */
export const isReadByProfiler = ({ dtype }: Node): boolean => dtype === "i32";

/** Yields launches of one step each. A step is timed from its yield until the driver resumes the generator. */
export function* timeSteps(
  plan: Plan,
  compiled: readonly Compiled[],
  regions: Regions,
  log: TimedStep[],
): Generator<Launch, void, undefined> {
  for (const each of compiled) {
    if ("loop" in each) {
      for (const inner of iterations(each, regions)) yield* timeSteps(each.loop.body, each.body, inner, log);
      continue;
    }
    const valuesOf = (operand: Node): Float64Array => {
      const { region, offset } = plan.locate(operand);
      const window = (at: number, length: number): Uint8Array =>
        (regions.host[region] as Block).bytes(offset + at, length);
      return new HostView(window, operand.dtype, operand).read();
    };
    each.executable.bind(regions.host, regions.remote);
    const step = each.steps?.at(0);
    const cost = step && costOf(step, valuesOf);
    const start = now();
    yield each;
    if (step && cost) log.push({ step, start, milliseconds: now() - start, ...cost });
  }
}

/** `Step.reads` without duplicates: a fused step lists an operand once for each use. */
export function distinctReads({ reads }: Step): Node[] {
  const keyOf = ({ storage, offset, shape, strides }: Node): string => [storage.id, offset, shape, strides].join(" ");
  return [...new Map(reads.map((operand) => [keyOf(operand), operand])).values()];
}

/** `valuesOf` reads an operand as it is just before the step. */
function costOf(step: Step, valuesOf: (operand: Node) => Float64Array): { flops: number; bytes: number } {
  // An accelerator runs a loop as one step, and the host never sees the values in its body.
  if (step.loop) {
    const { length, body } = step.loop;
    const costs = body.steps.map((inner) => costOf(inner, ({ size }) => new Float64Array(size)));
    return {
      flops: length * sum(costs.map(({ flops }) => flops)),
      bytes: length * sum(costs.map(({ bytes }) => bytes)),
    };
  }
  const stated = step.nodes.map((node): OpCost => node.op.cost?.(node, valuesOf) ?? {});
  const fractions = new Map(stated.flatMap((cost) => cost.partialReads ?? []));
  const read = distinctReads(step).map((operand) => distinctBytes(operand) * Math.min(1, fractions.get(operand) ?? 1));
  return {
    flops: sum(step.nodes.map((node, i) => stated[i].flops ?? defaultFlops(node))),
    bytes: Math.round(sum([...read, ...(step.epilogue ?? step).writes.map(writtenBytes)])),
  };
}

const sum = (numbers: readonly number[]): number => numbers.reduce((a, b) => a + b, 0);

/** An element that is broadcast, or lies in several overlapping windows, counts once. */
function distinctBytes({ shape, strides, storage }: Node): number {
  const count = elementCount(shape.filter((extent, axis) => extent === 0 || strides[axis] !== 0));
  return count && storage.byteLength * Math.min(1, count / storage.size);
}

/** An update writes as many elements as its last operand has. */
function writtenBytes(node: Node): number {
  if (!node.op.updates || node.size === 0) return node.byteLength;
  return (node.byteLength / node.size) * (node.inputs.at(-1) as Node).size;
}

function defaultFlops(node: Node): number {
  if (node.op.kind === "reduce") return node.inputs[0].size;
  const onlyMoves = node.op.updates || node.inputs.length === 0 || node.op === copyOp;
  return node.op.kind === "map" && !onlyMoves ? node.size : 0;
}
