// The CPU backend, for both WebAssembly and native code. It compiles a segment in three parts: each step becomes tasks
// of kernel calls (steps/), memory hazards between steps become barriers, and the resulting stages become a job
// (threads/job.ts).
import { bytesFor } from "../../dtypes/layout.js";
import { Interner, pushShape } from "../../graph/key.js";
import { span } from "../../graph/layout.js";
import type { Node } from "../../graph/node.js";
import { withSharedKernels } from "../../kernels/loops.js";
import type { Pointer, Work } from "../../kernels/task.js";
import { indexError } from "../../ops/indexing.js";
import { constantOp } from "../../ops/leaves.js";
import { slotOp } from "../../plan/computation.js";
import { allOperands, type Step } from "../../plan/step.js";
import type { Backend, Executable, Packing, Segment } from "../backend.js";
import type { Block } from "../heap.js";
import { isFusible, splitReduction } from "../map-problem.js";
import { type Engine, MAX_IDLE_KERNELS } from "./engine.js";
import type { KernelError } from "./engines/linker.js";
import { packingFor } from "./packing.js";
import type { CpuRule } from "./steps/context.js";
import { fusedWork } from "./steps/fused.js";
import { ruleFor } from "./steps/rules.js";
import { CpuExecutable } from "./threads/job.js";
import type { Stage } from "./threads/job-table.js";

export class CpuBackend implements Backend {
  readonly name: string;
  readonly threads: number;
  readonly packing: Packing;
  readonly #engine: Engine;
  readonly #warmed = new WeakMap<Segment, Stage[]>();

  constructor(engine: Engine, threads: number) {
    this.name = engine.name;
    this.threads = threads;
    this.packing = packingFor(engine);
    this.#engine = engine;
  }

  get kernelsGenerated(): number {
    return this.#engine.kernels.generated;
  }

  allocate(byteLength: number): Block {
    return this.#engine.allocate(byteLength);
  }

  lower(node: Node): Node {
    if (node.op.kind === "reduce") return splitReduction(node);
    return ruleFor(node)?.lower?.(node, this.#engine.target) ?? node;
  }

  supports(node: Node): boolean {
    return isFusible(node) || (ruleFor(node)?.supports(node) ?? false);
  }

  fuses(node: Node): boolean {
    return isFusible(node);
  }

  /** Generates the kernels one at a time, up to the number of unreferenced kernels that the cache keeps. */
  *warmUp(segment: Segment): Generator<undefined, void> {
    const stages = this.stages(segment);
    this.#warmed.set(segment, stages);
    const { kernels } = this.#engine;
    const keys = new Set<string>();
    yield;
    // Repeated steps share one array of tasks.
    for (const tasks of new Set(stages.map(({ work }) => work.tasks))) {
      for (const { calls } of tasks) {
        for (const { kernel } of calls) {
          if (keys.has(kernel.key)) continue;
          if (keys.add(kernel.key).size > MAX_IDLE_KERNELS) return;
          kernels.acquire(kernel);
          kernels.release(kernel.key);
          yield;
        }
      }
    }
  }

  compile(segment: Segment): Executable {
    const { steps, commitFrom } = segment;
    const toUserError = ({ stage, detail }: KernelError): Error => indexError(steps[stage].nodes[0], detail);
    const stages = this.#warmed.get(segment) ?? this.stages(segment);
    return new CpuExecutable(this.#engine, stages, { threads: this.threads, commitFrom }, toUserError);
  }

  /** The kernel calls for each step. */
  stages(segment: Segment): Stage[] {
    const works = workOfSteps(segment, (step, relative) => {
      const context = { target: this.#engine.target, threads: this.threads, segment: relative };
      const [node] = step.nodes;
      return step.domain ? fusedWork(step, step.domain, context) : (ruleFor(node) as CpuRule).work(node, context);
    });
    return barriers(segment).map((barrier, i) => ({ work: works[i], barrier }));
  }
}

/**
 * The work of each step. A network repeats its layers, so most steps differ from an earlier one only in their operands'
 * addresses. `make` is therefore called once per structural key, with each operand at offset 0 of a region of its own,
 * and each step relocates that template through `bases`.
 */
function workOfSteps(segment: Segment, make: (step: Step, segment: Segment) => Work): Work[] {
  const templates = new Map<string, Work>();
  const interner = new Interner();
  const workOf = (step: Step): Work => {
    const bases: Pointer[] = [];
    const regions = new Map<Node, number>();
    for (const { storage } of step.writes.concat(allOperands(step))) {
      const base = segment.locate(storage);
      const known = bases.findIndex(({ region, offset }) => region === base.region && offset === base.offset);
      regions.set(storage, known >= 0 ? known : bases.push(base) - 1);
    }
    const key = stepKey(step, segment, regions, interner);
    if (!templates.has(key)) {
      const locate = ({ storage }: Node): Pointer => ({ region: regions.get(storage) as number, offset: 0 });
      templates.set(key, make(step, { ...segment, locate }));
    }
    const { tasks, scratchBytes } = templates.get(key) as Work;
    return { tasks, scratchBytes, bases };
  };
  return withSharedKernels(() => segment.steps.map(workOf));
}

/** A structural key for a step: all that its kernel calls may depend on, except addresses. `regions` shows aliasing. */
function stepKey(step: Step, segment: Segment, regions: ReadonlyMap<Node, number>, interner: Interner): string {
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
    key.push(interner.intern(node.structuralKey), regions.get(node) ?? -1);
    node.inputs.forEach(add);
    seen.push(node);
  }
  key.push(step.writes.length);
  step.writes.forEach(add);
  if (step.domain) pushShape(key, step.domain.shape);
  if (step.domain?.reduced) pushShape(key, step.domain.reduced);
  return key.join();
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
