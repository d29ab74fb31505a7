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
import type { Engine } from "./engine.js";
import { MAX_IDLE_KERNELS } from "./engine.js";
import type { KernelError } from "./engines/linker.js";
import { packingFor } from "./packing.js";
import type { CpuRule } from "./steps/context.js";
import { fusedWork } from "./steps/fused.js";
import { ruleFor } from "./steps/rules.js";
import { CpuExecutable } from "./threads/job.js";
import type { Stage } from "./threads/job-table.js";

/** The wasm and native backends: the same kernels, generated for the engine's target. */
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
    return this.#engine.kernelsGenerated;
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

  /** Generates the kernels one at a time, as many as the cache keeps with nobody holding them. */
  *warmUp(segment: Segment): Generator<undefined, void> {
    const stages = this.stages(segment);
    this.#warmed.set(segment, stages);
    const { kernels } = this.#engine;
    const keys = new Set<string>();
    yield;
    // Steps of one kind share their tasks.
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
    const explain = ({ stage, detail }: KernelError): Error => indexError(steps[stage].nodes[0], detail);
    const stages = this.#warmed.get(segment) ?? this.stages(segment);
    return new CpuExecutable(this.#engine, stages, { threads: this.threads, commitFrom }, explain);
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

// A network repeats its layers, so most steps differ from an earlier one only in where their operands lie.

/** Everything that a step's calls may depend on, apart from addresses. `regions` tells which operands share memory. */
function keyOf(step: Step, segment: Segment, regions: ReadonlyMap<Node, number>, words: Interner): string {
  const key = [step.nodes.length];
  const met: Node[] = [];
  const add = ({ storage }: Node): void => {
    const known = met.indexOf(storage);
    key.push(known);
    if (known >= 0) return;
    met.push(storage);
    const slot = storage.is(slotOp) ? (segment.isPacked(storage) ? "packed" : storage.attrs.source) : "";
    key.push(words.intern(storage.is(constantOp) ? storage.structuralKey : slot), words.intern(storage.dtype));
    key.push(regions.get(storage) ?? -1);
    pushShape(key, storage.shape);
  };
  for (const node of step.nodes) {
    key.push(words.intern(node.structuralKey), regions.get(node) ?? -1);
    node.inputs.forEach(add);
    met.push(node);
  }
  key.push(step.writes.length);
  step.writes.forEach(add);
  if (step.domain) pushShape(key, step.domain.shape);
  if (step.domain?.reduced) pushShape(key, step.domain.reduced);
  return key.join();
}

/** The work of each step. `make` is asked once for each kind, with every operand at the start of a region of its own. */
export function workOfSteps(segment: Segment, make: (step: Step, segment: Segment) => Work): Work[] {
  const templates = new Map<string, Work>();
  const words = new Interner();
  const workOf = (step: Step): Work => {
    const places: Pointer[] = [];
    const regions = new Map<Node, number>();
    for (const { storage } of step.writes.concat(allOperands(step))) {
      const place = segment.locate(storage);
      const known = places.findIndex(({ region, offset }) => region === place.region && offset === place.offset);
      regions.set(storage, known >= 0 ? known : places.push(place) - 1);
    }
    const key = keyOf(step, segment, regions, words);
    if (!templates.has(key)) {
      const locate = ({ storage }: Node): Pointer => ({ region: regions.get(storage) as number, offset: 0 });
      templates.set(key, make(step, { ...segment, locate }));
    }
    const { tasks, scratchBytes } = templates.get(key) as Work;
    return { tasks, scratchBytes, bases: places };
  };
  return withSharedKernels(() => segment.steps.map(workOf));
}

interface Extent {
  readonly region: number;
  readonly start: number;
  readonly end: number;
}

/** Bounds the search, which is quadratic in this. */
const MOST_UNORDERED_EXTENTS = 128;

function collide(some: readonly Extent[], others: readonly Extent[]): boolean {
  return some.some((a) => others.some((b) => a.region === b.region && a.start < b.end && b.start < a.end));
}

/** For each step, whether it must wait for all before it: it touches what one since the last barrier wrote, or the reverse. */
export function barriers({ steps, locate }: Segment): boolean[] {
  const extentOf = (node: Node): Extent => {
    const { region, offset } = locate(node);
    const { start, end } = span(node);
    return { region, start: offset + bytesFor(node.dtype, start), end: offset + bytesFor(node.dtype, end) };
  };
  let read: Extent[] = [];
  let written: Extent[] = [];
  return steps.map((step) => {
    const reads = step.reads.map(extentOf);
    const writes = step.writes.map(extentOf);
    const isCrowded = read.length + written.length > MOST_UNORDERED_EXTENTS;
    const waits = isCrowded || collide(reads, written) || collide(writes, written) || collide(writes, read);
    read = waits ? reads : read.concat(reads);
    written = waits ? writes : written.concat(writes);
    return waits;
  });
}
