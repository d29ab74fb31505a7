// Decides which values share memory: updates work in place where they can, elementwise results take over a dying
// input, and variables' new values go straight to the variables.
import { isQuantized, LAYOUTS } from "../dtypes/layout.js";
import { type Layout, sameElements } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { asOp } from "../graph/origin.js";
import { copy } from "../ops/cast.js";
import { writeWindowOp } from "../ops/windows.js";
import { committedValues } from "./computation.js";
import { stepFor } from "./fuse.js";
import { type Simplified, type SlotAttrs, updateChain } from "./simplify.js";
import { type Abilities, allOperands, baseOf, type Step } from "./step.js";

/** Memory that holds one value after another. Times count steps; host inputs are there from -1. */
export interface Buffer {
  /** The slot whose state it is; undefined in the arena. */
  readonly slot: number | undefined;
  readonly byteLength: number;
  readonly start: number;
  end: number;
}

export interface Assignment {
  /** With the copies that turned out to be needed. */
  readonly steps: readonly Step[];
  readonly commitFrom: number;
  readonly buffers: ReadonlyMap<Node, Buffer>;
}

const FOREVER = Number.POSITIVE_INFINITY;

/** Moves the steps that only compute variables' new values, and cannot fail, to the end. */
function deferCommits(steps: readonly Step[], committed: ReadonlySet<Node>): { early: Step[]; late: Step[] } {
  if (committed.size === 0) return { early: [...steps], late: [] };
  const neededEarly = new Set<Node>();
  const early: Step[] = [];
  const late: Step[] = [];
  for (const step of steps.toReversed()) {
    const commits = step.writes.some((node) => committed.has(node) && !isQuantized(node.dtype));
    if (commits && !step.writes.some((node) => neededEarly.has(node))) late.push(step);
    else {
      early.push(step);
      for (const operand of allOperands(step)) neededEarly.add(operand.storage);
    }
  }
  return { early: early.reverse(), late: late.reverse() };
}

function lastUses(steps: readonly Step[], { outputs, writes }: Simplified): Map<Node, number> {
  const last = new Map<Node, number>();
  for (let time = 0; time < steps.length; time++) {
    for (const operand of allOperands(steps[time])) last.set(operand.storage, time);
  }
  for (const kept of [...outputs, ...writes.map((write) => write.value)]) last.set(kept.storage, FOREVER);
  return last;
}

export function assignBuffers(
  fused: readonly Step[],
  graph: Simplified,
  backends: readonly Abilities[],
  reuse: boolean,
): Assignment {
  const chains = graph.writes.map(updateChain);
  const committed = committedValues(graph);
  const { early, late } = deferCommits(fused, committed);
  const ordered = [...early, ...late];
  const last = lastUses(ordered, graph);

  const buffers = new Map<Node, Buffer>();
  const bufferOf = (node: Node): Buffer => buffers.get(node.storage) as Buffer;
  for (const slot of graph.slots) {
    const { index, source }: SlotAttrs = slot.attrs;
    const end = last.get(slot) ?? -1;
    buffers.set(slot, { slot: source === "host" ? undefined : index, byteLength: slot.byteLength, start: -1, end });
  }
  /** The state in which each of these nodes may be built. */
  const homes = new Map<Node, Buffer>();
  for (const [i, { state, value }] of graph.writes.entries()) {
    for (const node of [value, ...chains[i]]) homes.set(node, bufferOf(state));
  }

  /** Whether a step can write `result` over a buffer: it is the last to read it, each element just before its write. */
  const canOverwrite = (step: Step, time: number, buffer: Buffer, result: Node): boolean => {
    if (buffer.end > time) return false;
    const target: Layout = result.is(writeWindowOp) ? result.attrs : result;
    const inStep = (read: Node): boolean =>
      result.op.kind === "map" &&
      !isQuantized(result.dtype) &&
      LAYOUTS[read.dtype].blockBytes === LAYOUTS[result.dtype].blockBytes &&
      read.storage.size === result.size &&
      sameElements(read, target, step.domain?.shape ?? target.shape);
    return step.reads.every((read) => bufferOf(read) !== buffer || inStep(read));
  };

  const steps: Step[] = [];
  let commitFrom = 0;
  const addCopy = (source: Node, into: Buffer): void => {
    const node = asOp(source.origin, () => copy(source));
    buffers.set(node, into);
    steps.push(stepFor(node, backends));
  };

  const chooseBuffer = (step: Step, time: number, node: Node): Buffer => {
    const fresh: Buffer = { slot: undefined, byteLength: node.byteLength, start: time, end: time };
    const home = committed.has(node) && time < early.length ? undefined : homes.get(node);
    const base = node === step.writes[0] ? baseOf(step) : undefined;
    if (base !== undefined) {
      const buffer = bufferOf(base);
      const writable = buffer === home || (buffer.slot === undefined && reuse);
      if (base.isWhole && writable && canOverwrite(step, time, buffer, node)) return buffer;
      const target = home !== undefined && home.end < time ? home : fresh;
      addCopy(base, target);
      return target;
    }
    if (home !== undefined && canOverwrite(step, time, home, node)) return home;
    if (!reuse) return fresh;
    const inArena = step.reads.map(bufferOf).filter((buffer) => buffer.slot === undefined);
    return inArena.find((buffer) => canOverwrite(step, time, buffer, node)) ?? fresh;
  };

  for (const [time, step] of ordered.entries()) {
    for (const node of step.writes) {
      const buffer = chooseBuffer(step, time, node);
      // Past `time`, so that no other result of this step takes it too.
      buffer.end = Math.max(last.get(node) ?? 0, time + 0.5);
      buffers.set(node, buffer);
    }
    steps.push(step);
    if (time < early.length) commitFrom = steps.length;
  }
  for (const { state, value } of graph.writes) if (bufferOf(value) !== bufferOf(state)) addCopy(value, bufferOf(state));
  return { steps, commitFrom, buffers };
}
