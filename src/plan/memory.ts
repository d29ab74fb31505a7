// Decides which values share memory: updates work in place where they can, elementwise results take over a dying
// input, and variables' new values go straight to the variables.

import { FreeRanges } from "../base/free-ranges.js";
import { roundUp } from "../base/math.js";
import { isQuantized, LAYOUTS } from "../dtypes/layout.js";
import { type Layout, sameElements } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { asOp } from "../graph/node.js";
import { copy } from "../ops/cast.js";
import { writeWindowOp } from "../ops/windows.js";
import { committedValues } from "./computation.js";
import { stepFor } from "./fuse.js";
import { type SimplifiedGraph, type SlotAttrs, updateChain } from "./simplify.js";
import { allOperands, baseOf, type Capabilities, type Step } from "./step.js";

/** Memory that holds one value after another. Times count steps; host inputs are there from -1. */
export interface PlanBuffer {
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
  readonly buffers: ReadonlyMap<Node, PlanBuffer>;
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

function lastUses(steps: readonly Step[], { outputs, writes }: SimplifiedGraph): Map<Node, number> {
  const last = new Map<Node, number>();
  for (let time = 0; time < steps.length; time++) {
    for (const operand of allOperands(steps[time])) last.set(operand.storage, time);
  }
  for (const kept of [...outputs, ...writes.map((write) => write.value)]) last.set(kept.storage, FOREVER);
  return last;
}

export function assignBuffers(
  fused: readonly Step[],
  graph: SimplifiedGraph,
  backends: readonly Capabilities[],
  reuse: boolean,
): Assignment {
  const chains = graph.writes.map(updateChain);
  const committed = committedValues(graph);
  const { early, late } = deferCommits(fused, committed);
  const ordered = [...early, ...late];
  const last = lastUses(ordered, graph);

  const buffers = new Map<Node, PlanBuffer>();
  const bufferOf = (node: Node): PlanBuffer => buffers.get(node.storage) as PlanBuffer;
  for (const slot of graph.slots) {
    const { index, source }: SlotAttrs = slot.attrs;
    const end = last.get(slot) ?? -1;
    buffers.set(slot, { slot: source === "host" ? undefined : index, byteLength: slot.byteLength, start: -1, end });
  }
  /** The state in which each of these nodes may be built. */
  const homes = new Map<Node, PlanBuffer>();
  for (const [i, { state, value }] of graph.writes.entries()) {
    for (const node of [value, ...chains[i]]) homes.set(node, bufferOf(state));
  }

  /** Whether a step can write `result` over a buffer: it is the last to read it, each element just before its write. */
  const canOverwrite = (step: Step, time: number, buffer: PlanBuffer, result: Node): boolean => {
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
  const addCopy = (source: Node, into: PlanBuffer): void => {
    const node = asOp(source.userOp, () => copy(source));
    buffers.set(node, into);
    steps.push(stepFor(node, backends));
  };

  const chooseBuffer = (step: Step, time: number, node: Node): PlanBuffer => {
    const fresh: PlanBuffer = { slot: undefined, byteLength: node.byteLength, start: time, end: time };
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

/** A cache line, so that threads writing neighbouring buffers do not share one. */
const ALIGNMENT = 64;

export interface Arena {
  readonly byteLength: number;
  /** The most bytes that are live at once, which no placement can beat. */
  readonly peakBytes: number;
  readonly offsets: ReadonlyMap<PlanBuffer, number>;
}

interface Event {
  readonly time: number;
  readonly buffer: PlanBuffer;
  readonly begins: boolean;
}

const footprint = (buffer: PlanBuffer): number => roundUp(buffer.byteLength, ALIGNMENT);

/** Best fit, as the buffers come and go. */
function place(events: readonly Event[]): Arena {
  const free = new FreeRanges();
  const offsets = new Map<PlanBuffer, number>();
  let byteLength = 0;
  let liveBytes = 0;
  let peakBytes = 0;
  for (const { buffer, begins } of events) {
    const length = footprint(buffer);
    liveBytes += begins ? length : -length;
    peakBytes = Math.max(peakBytes, liveBytes);
    if (!begins) {
      free.give(offsets.get(buffer) as number, length);
      continue;
    }
    let offset = free.take(length, ALIGNMENT);
    if (offset === undefined) {
      const missing = free.freeFrom(byteLength) + length - byteLength;
      free.give(byteLength, missing);
      byteLength += missing;
      offset = free.take(length, ALIGNMENT) as number;
    }
    offsets.set(buffer, offset);
  }
  return { byteLength, peakBytes, offsets };
}

/** Beginnings come before the ends of the same step, and among them the largest first. */
function timeline(buffers: readonly PlanBuffer[], first: (buffer: PlanBuffer) => number, last: typeof first): Event[] {
  const events = (time: typeof first, begins: boolean): Event[] =>
    buffers.map((buffer) => ({ time: time(buffer), buffer, begins }));
  return events(first, true)
    .concat(events(last, false))
    .sort(
      (a, b) => a.time - b.time || Number(b.begins) - Number(a.begins) || b.buffer.byteLength - a.buffer.byteLength,
    );
}

/**
 * Gives each buffer an offset, so that none that are live together overlap. Best fit does well when large buffers
 * come first, and a network's largest often come last: so it is tried in both directions of time.
 */
export function layOutArena(all: readonly PlanBuffer[], reuse: boolean): Arena {
  const buffers = all.filter((buffer) => buffer.byteLength > 0);
  const endOf = ({ end }: PlanBuffer): number =>
    reuse ? Math.min(end, Number.MAX_SAFE_INTEGER) : Number.MAX_SAFE_INTEGER;
  const forward = place(timeline(buffers, (buffer) => buffer.start, endOf));
  if (forward.byteLength === forward.peakBytes) return forward;
  const backward = place(
    timeline(
      buffers,
      (buffer) => -endOf(buffer),
      (buffer) => -buffer.start,
    ),
  );
  return backward.byteLength < forward.byteLength ? backward : forward;
}
