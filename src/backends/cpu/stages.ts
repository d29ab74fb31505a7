// Turns a segment's steps into stages of tasks. A network repeats its layers, so most steps differ from an earlier one
// only in their operands' addresses. Each distinct step is therefore split into tasks once, as a template whose operands
// lie at offset 0 of regions of their own, and every step relocates its template. Memory hazards become barriers.
import { bytesFor, isQuantized } from "../../dtypes/layout.js";
import { attrsKey, Interner, NumericKeys, objectId, pushShape } from "../../graph/key.js";
import { type Layout, span } from "../../graph/layout.js";
import type { Node } from "../../graph/node.js";
import type { Target } from "../../kernels/language/emitter.js";
import { withSharedKernels } from "../../kernels/loops.js";
import { NOT_STORED, offsetBy, type Pointer, type Work } from "../../kernels/task.js";
import { constantOp } from "../../ops/leaves.js";
import { asStridedScatterOp } from "../../ops/strided.js";
import { slotOp } from "../../plan/computation.js";
import { type DynamicSize, isDynamic, isResizable, resizeStep } from "../../plan/dynamic.js";
import { allOperands, operandsOf, type Step } from "../../plan/step.js";
import type { Segment } from "../backend.js";
import type { CpuRule, StepContext } from "./steps/context.js";
import { epilogueOf, fusedWork } from "./steps/fused.js";
import { ruleFor } from "./steps/rules.js";
import type { Stage } from "./threads/job-table.js";

interface Template {
  readonly step: Step;
  /** The region of each storage that the step reads or writes. */
  readonly regions: ReadonlyMap<Node, number>;
  /** For each region, the least offset in bytes of the step's operands in it. */
  readonly origins: readonly number[];
  /** The latest work, and the size that it is for. It serves every size if the step has no dynamic axis. */
  latest?: { readonly size: number | undefined; readonly work: Work };
}

/** What a segment's stages have in common at every size of its dynamic axis. */
export class StageBuilder {
  readonly #segment: Segment;
  readonly #target: Target;
  readonly #threads: number;
  readonly #templates = new Set<Template>();
  readonly #uses: { readonly template: Template; readonly bases: readonly Pointer[] }[];
  readonly #barriers: boolean[];

  constructor(segment: Segment, target: Target, threads: number) {
    this.#segment = segment;
    this.#target = target;
    this.#threads = threads;
    const interner = new Interner();
    const keys = new NumericKeys<Template>();
    this.#uses = segment.steps.map((step) => {
      const { starts, regions } = regionsOf(step, segment);
      const origins = originsOf(step, segment, regions, starts.length);
      const key = stepKey({ step, regions, origins }, segment, interner);
      const template = keys.intern(key, { step, regions, origins });
      this.#templates.add(template);
      const moved = template.origins;
      return { template, bases: starts.map((start, i) => offsetBy(start, origins[i] - moved[i])) };
    });
    // One thread keeps to the order of the steps anyway.
    this.#barriers = threads === 1 ? segment.steps.map(() => true) : barriers(segment);
  }

  isResizable(bound: number): boolean {
    return [...this.#templates].every(({ step }) => isResizable(step, bound));
  }

  /** The work of each distinct step, made as it is asked for. */
  *distinctWork(dynamic: DynamicSize | undefined): Generator<Work, void> {
    for (const template of this.#templates) yield this.#workOf(template, dynamic);
  }

  stages(dynamic: DynamicSize | undefined): Stage[] {
    const works = new Map([...this.#templates].map((each) => [each, this.#workOf(each, dynamic)]));
    return this.#uses.map(({ template, bases }, i) => {
      const { tasks, scratchBytes } = works.get(template) as Work;
      return { work: { tasks, scratchBytes, bases }, barrier: this.#barriers[i] };
    });
  }

  #workOf(template: Template, given: DynamicSize | undefined): Work {
    const operands = template.step.writes.concat(template.step.reads);
    const dynamic = given && operands.some(({ shape }) => isDynamic(shape, given.bound)) ? given : undefined;
    if (template.latest && template.latest.size === dynamic?.size) return template.latest.work;
    const resized = dynamic && resizeStep(template.step, dynamic);
    const step = resized?.step ?? template.step;
    const locate = ({ storage }: Node): Pointer => ({
      region: template.regions.get(resized?.originals.get(storage) ?? storage) ?? NOT_STORED,
      offset: 0,
    });
    const context = { target: this.#target, threads: this.#threads, segment: { ...this.#segment, locate } };
    const work = withSharedKernels(() => stepWork(step, context));
    template.latest = { size: dynamic?.size, work };
    return work;
  }
}

function stepWork(step: Step, context: StepContext): Work {
  if (step.domain) return fusedWork(step, step.domain, context);
  const [node, update] = step.nodes;
  const companion = update && !step.epilogue && ruleFor(update)?.companion;
  if (companion) return companion.work(node, update, context);
  return (ruleFor(node) as CpuRule).work(node, context, step.epilogue && epilogueOf(step.epilogue, context));
}

/** Where each of a step's storages starts, and the index of that among the starts. Storages that alias share one. */
export function regionsOf(step: Step, segment: Segment): { starts: Pointer[]; regions: Map<Node, number> } {
  const starts: Pointer[] = [];
  const regions = new Map<Node, number>();
  for (const { storage } of step.writes.concat(allOperands(step))) {
    const start = segment.locate(storage);
    const known = starts.findIndex(({ region, offset }) => region === start.region && offset === start.offset);
    regions.set(storage, known >= 0 ? known : starts.push(start) - 1);
  }
  return { starts, regions };
}

/** So steps that differ only in which slice of a tensor they take, as in an unrolled loop, share a template. */
function originsOf(step: Step, segment: Segment, regions: ReadonlyMap<Node, number>, count: number): number[] {
  const origins = new Array<number>(count).fill(Number.POSITIVE_INFINITY);
  const touch = (node: Node, offset: number): void => {
    const region = regions.get(node.storage) as number;
    const isPlain = offset > 0 && !isQuantized(node.dtype) && !segment.isPacked(node);
    origins[region] = Math.min(origins[region], isPlain ? bytesFor(node.dtype, offset) : 0);
  };
  for (const read of step.reads) touch(read, read.offset);
  for (const write of step.writes) touch(write, write.is(asStridedScatterOp) ? write.attrs.offset : 0);
  return origins.map((origin) => (origin === Number.POSITIVE_INFINITY ? 0 : origin));
}

/** Appends what a node's structural key holds, with each offset counted from the origin of its region. */
function pushRelativeKey(key: number[], node: Node, { regions, origins }: Template, interner: Interner): void {
  const pushLayout = ({ shape, strides, offset }: Layout, { storage, dtype }: Node): void => {
    const origin = origins[regions.get(storage) ?? -1] ?? 0;
    pushShape(key, shape);
    pushShape(key, strides);
    key.push(Math.sign(origin), origin === 0 ? offset : bytesFor(dtype, offset) - origin);
  };
  const operands = operandsOf(node);
  key.push(-1, objectId(node.op), interner.intern(node.dtype), operands.length);
  pushShape(key, node.shape);
  if (node.is(asStridedScatterOp)) pushLayout(node.attrs, node);
  else key.push(interner.intern(attrsKey((node as Node).attrs)));
  for (const operand of operands) pushLayout(operand, operand);
}

/** A structural key for a step: all that its kernel calls may depend on, except addresses. `regions` shows aliasing. */
function stepKey(template: Template, segment: Segment, interner: Interner): number[] {
  const { step, regions, origins } = template;
  const isRelative = origins.some((origin) => origin > 0);
  const key = [step.nodes.length];
  const seen: Node[] = [];
  const add = ({ storage }: Node): void => {
    const known = seen.indexOf(storage);
    key.push(known);
    if (known >= 0) return;
    seen.push(storage);
    const slot = storage.is(slotOp) ? (segment.isPacked(storage) ? "packed" : storage.attrs.source) : "";
    key.push(interner.intern(storage.is(constantOp) ? storage.structuralKey : slot), interner.intern(storage.dtype));
    key.push(regions.get(storage) ?? -1);
    pushShape(key, storage.shape);
  };
  for (const node of step.nodes) {
    if (isRelative && (node.op.updates || node.inputs.some(({ offset }) => offset > 0)))
      pushRelativeKey(key, node, template, interner);
    else key.push(interner.intern(node.structuralKey));
    key.push(regions.get(node) ?? -1);
    node.inputs.forEach(add);
    seen.push(node);
  }
  key.push(step.writes.length);
  step.writes.forEach(add);
  if (step.domain) pushShape(key, step.domain.shape);
  if (step.domain?.reduced) pushShape(key, step.domain.reduced);
  return key;
}

interface ByteRange {
  readonly region: number;
  readonly start: number;
  readonly end: number;
}

/** Forces a barrier, to bound the search for hazards, which is quadratic. */
const MAX_TRACKED_RANGES = 128;

function overlap(some: readonly ByteRange[], others: readonly ByteRange[]): boolean {
  return some.some((a) => others.some((b) => a.region === b.region && a.start < b.end && b.start < a.end));
}

/** For each step, whether it needs a barrier: it has a RAW, WAW or WAR hazard with a step since the last one. */
function barriers({ steps, locate }: Segment): boolean[] {
  const rangeOf = (node: Node): ByteRange => {
    const { region, offset } = locate(node);
    const { start, end } = span(node);
    return { region, start: offset + bytesFor(node.dtype, start), end: offset + bytesFor(node.dtype, end) };
  };
  let read: ByteRange[] = [];
  let written: ByteRange[] = [];
  return steps.map((step) => {
    const reads = step.reads.map(rangeOf);
    const writes = step.writes.map(rangeOf);
    const isFull = read.length + written.length > MAX_TRACKED_RANGES;
    const waits = isFull || overlap(reads, written) || overlap(writes, written) || overlap(writes, read);
    read = waits ? reads : read.concat(reads);
    written = waits ? writes : written.concat(writes);
    return waits;
  });
}
