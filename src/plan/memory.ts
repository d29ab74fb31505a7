// The memory planner, in two passes. `assignBuffers` decides which values share a buffer: updates run in place where
// they can, an elementwise result reuses an input at its last use, and variables' new values are written straight to
// the variables. `layOutArena` then gives the remaining buffers offsets in one arena, by their live ranges.

import { FreeRanges } from "../base/free-ranges.js";
import { roundUp } from "../base/math.js";
import { isQuantized, LAYOUTS } from "../dtypes/layout.js";
import { type Layout, sameElements } from "../graph/layout.js";
import { asOp, type Node } from "../graph/node.js";
import { NodeMap } from "../graph/node-map.js";
import { copy } from "../ops/cast.js";
import { emptyOp } from "../ops/leaves.js";
import { asStridedScatterOp } from "../ops/strided.js";
import { type Computation, committedValues } from "./computation.js";
import { stepFor } from "./fuse.js";
import { updateChain } from "./simplify.js";
import { allOperands, baseOf, type Capabilities, type Step } from "./step.js";

/** Memory that holds successive values. Its live range is in step indices; host inputs are live from -1. */
export interface PlanBuffer {
  /** The slot of the state that owns this memory; undefined in the arena. */
  readonly slot: number | undefined;
  readonly byteLength: number;
  readonly start: number;
  end: number;
}

interface BufferAssignment {
  /** Includes the copies that buffer assignment had to insert. */
  readonly steps: readonly Step[];
  readonly commitFrom: number;
  readonly buffers: NodeMap<PlanBuffer>;
}

/** The values that exist before the first step. Each maps to the slot of its state, or to undefined if it is in the arena. */
export type Entries = ReadonlyMap<Node, number | undefined>;

const FOREVER = Number.POSITIVE_INFINITY;

export function assignBuffers(
  fused: readonly Step[],
  graph: Computation,
  entries: Entries,
  backends: readonly Capabilities[],
  reuse: boolean,
): BufferAssignment {
  const chains = graph.writes.map(updateChain);
  const committed = committedValues(graph);
  const { early, late } = deferCommits(fused, committed);
  const ordered = [...early, ...late];
  const last = lastUses(ordered, graph);

  const buffers = new NodeMap<PlanBuffer>();
  const bufferOf = (node: Node): PlanBuffer => buffers.get(node.storage) as PlanBuffer;
  for (const [node, slot] of entries)
    buffers.set(node, { slot, byteLength: node.byteLength, start: -1, end: last.get(node) ?? -1 });
  /** For each written value and each update that leads to it: the state's buffer, in which it may be computed. */
  const stateBuffers = new Map<Node, PlanBuffer>();
  for (const [i, { state, value }] of graph.writes.entries()) {
    for (const node of [value, ...chains[i]]) stateBuffers.set(node, bufferOf(state));
  }

  /** Whether `result` may alias `buffer`: the step reads it last, and each element just before overwriting it. */
  const canOverwrite = (step: Step, time: number, buffer: PlanBuffer, result: Node): boolean => {
    if (buffer.end > time) return false;
    const [first] = step.nodes;
    // Other tasks are still reading an anchor's operands when its epilogue stores.
    if (step.epilogue && first.inputs.some((read) => bufferOf(read) === buffer)) return false;
    const { reads } = step.epilogue && result !== first ? step.epilogue : step;
    return reads.every((read) => bufferOf(read) !== buffer || isElementwise(step, read, result));
  };

  const steps: Step[] = [];
  let commitFrom = 0;
  const addCopy = (source: Node, into: PlanBuffer): void => {
    const node = asOp(source.userOp, () => copy(source));
    buffers.set(node, into);
    steps.push(stepFor(node, backends));
  };

  const stateBufferFor = (time: number, node: Node): PlanBuffer | undefined =>
    committed.has(node) && time < early.length ? undefined : stateBuffers.get(node);

  const chooseBuffer = (step: Step, time: number, node: Node): PlanBuffer => {
    const fresh: PlanBuffer = { slot: undefined, byteLength: node.byteLength, start: time, end: time };
    const stateBuffer = stateBufferFor(time, node);
    const base = step.loop ? step.loop.bases.get(node) : node === step.writes[0] ? baseOf(step) : undefined;
    if (base !== undefined) {
      const buffer = bufferOf(base);
      const writable = buffer === stateBuffer || (buffer.slot === undefined && reuse);
      if (base.isWhole && writable && canOverwrite(step, time, buffer, node)) return buffer;
      const target = stateBuffer !== undefined && stateBuffer.end < time ? stateBuffer : fresh;
      if (!base.storage.is(emptyOp)) addCopy(base, target);
      return target;
    }
    if (stateBuffer !== undefined && canOverwrite(step, time, stateBuffer, node)) return stateBuffer;
    if (!reuse) return fresh;
    const [first] = step.nodes;
    // An epilogue does best to overwrite its anchor's result, which is in cache.
    const candidates = step.epilogue && node !== first && buffers.has(first) ? [first, ...step.reads] : step.reads;
    for (let i = 0; i < candidates.length; i++) {
      const buffer = bufferOf(candidates[i]);
      if (buffer.slot === undefined && canOverwrite(step, time, buffer, node)) return buffer;
    }
    return fresh;
  };

  /** An anchor that only leads to a variable's new value is computed in that variable, if the step does not read it. */
  const anchorBuffer = (step: Step, time: number, { reads, writes: [result] }: Step): PlanBuffer => {
    const [anchor] = step.nodes;
    const state = reuse && !last.has(anchor) ? stateBufferFor(time, result) : undefined;
    const fits = reads.every((read) => read.storage !== anchor || isElementwise(step, read, result));
    return state !== undefined && state.end < time && fits ? state : chooseBuffer(step, time, anchor);
  };

  for (const [time, step] of ordered.entries()) {
    const [anchor] = step.nodes;
    if (step.epilogue && step.writes.includes(anchor)) {
      const buffer = anchorBuffer(step, time, step.epilogue);
      buffer.end = last.get(anchor) ?? time;
      buffers.set(anchor, buffer);
    }
    for (const node of (step.epilogue ?? step).writes) {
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

/** Whether a step reads each element of `read` at the index, and in the bytes, where it would store `result`. */
function isElementwise(step: Step, read: Node, result: Node): boolean {
  const target: Layout = result.is(asStridedScatterOp) ? result.attrs : result;
  return (
    result.op.kind === "map" &&
    !isQuantized(result.dtype) &&
    LAYOUTS[read.dtype].blockBytes === LAYOUTS[result.dtype].blockBytes &&
    read.storage.size === result.size &&
    sameElements(read, target, (step.epilogue ?? step).domain?.shape ?? target.shape)
  );
}

/** Splits off the commit phase (`late`): the steps that only compute variables' new values, and cannot fail. */
function deferCommits(steps: readonly Step[], committed: ReadonlySet<Node>): { early: Step[]; late: Step[] } {
  if (committed.size === 0) return { early: [...steps], late: [] };
  const neededEarly = new NodeMap<true>();
  const early: Step[] = [];
  const late: Step[] = [];
  for (const step of steps.toReversed()) {
    const commits = step.writes.some((node) => committed.has(node) && !isQuantized(node.dtype));
    if (commits && !step.writes.some((node) => neededEarly.has(node))) late.push(step);
    else {
      early.push(step);
      for (const operand of allOperands(step)) neededEarly.set(operand.storage, true);
    }
  }
  return { early: early.reverse(), late: late.reverse() };
}

function lastUses(steps: readonly Step[], { outputs, writes }: Computation): NodeMap<number> {
  const last = new NodeMap<number>();
  for (let time = 0; time < steps.length; time++) {
    for (const operand of allOperands(steps[time])) last.set(operand.storage, time);
  }
  for (const kept of [...outputs, ...writes.map((write) => write.value)]) last.set(kept.storage, FOREVER);
  return last;
}

/** A cache line, so that threads writing neighbouring buffers do not share one. */
const ALIGNMENT = 64;

interface ArenaLayout {
  readonly byteLength: number;
  /** The peak of live bytes, which is a lower bound on `byteLength`. */
  readonly peakBytes: number;
  readonly offsets: ReadonlyMap<PlanBuffer, number>;
}

interface LifetimeEvent {
  readonly time: number;
  readonly buffer: PlanBuffer;
  readonly allocates: boolean;
}

type TimeOf = (buffer: PlanBuffer) => number;

/** Less than this is not worth the time of a second attempt. */
const TOLERATED_WASTE = 0.005;

const footprint = (buffer: PlanBuffer): number => roundUp(buffer.byteLength, ALIGNMENT);

/**
 * Gives each buffer an offset, so that no two with overlapping live ranges overlap in memory. Best fit does well when
 * large buffers come first, but a network's largest often come last, so it is also tried with time reversed.
 */
export function layOutArena(all: readonly PlanBuffer[], reuse: boolean): ArenaLayout {
  const buffers = all.filter((buffer) => buffer.byteLength > 0);
  const endOf: TimeOf = ({ end }) => (reuse ? Math.min(end, Number.MAX_SAFE_INTEGER) : Number.MAX_SAFE_INTEGER);
  const forward = bestFit(timeline(buffers, (buffer) => buffer.start, endOf));
  if (forward.byteLength <= forward.peakBytes * (1 + TOLERATED_WASTE)) return forward;
  const reversedStart: TimeOf = (buffer) => -endOf(buffer);
  const backward = bestFit(timeline(buffers, reversedStart, (buffer) => -buffer.start));
  return backward.byteLength < forward.byteLength ? backward : forward;
}

/** Simulates a best-fit allocator over the events. */
function bestFit(events: readonly LifetimeEvent[]): ArenaLayout {
  const free = new FreeRanges();
  const offsets = new Map<PlanBuffer, number>();
  let byteLength = 0;
  let liveBytes = 0;
  let peakBytes = 0;
  for (const { buffer, allocates } of events) {
    const length = footprint(buffer);
    liveBytes += allocates ? length : -length;
    peakBytes = Math.max(peakBytes, liveBytes);
    if (!allocates) {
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

/** Within a step, allocations come before frees, and the largest first. */
function timeline(buffers: readonly PlanBuffer[], first: TimeOf, last: TimeOf): LifetimeEvent[] {
  const events = (time: TimeOf, allocates: boolean): LifetimeEvent[] =>
    buffers.map((buffer) => ({ time: time(buffer), buffer, allocates }));
  const inOrder = (a: LifetimeEvent, b: LifetimeEvent): number =>
    a.time - b.time || Number(b.allocates) - Number(a.allocates) || b.buffer.byteLength - a.buffer.byteLength;
  return events(first, true).concat(events(last, false)).sort(inOrder);
}
