import type { Node } from "../../graph/node.js";
import { indexError } from "../../ops/faults.js";
import type { Backend, Executable, Packing, Segment } from "../backend.js";
import { isFusible, splitReduction } from "../map-problem.js";
import type { Block } from "../memory/heap.js";
import { barriers } from "./barriers.js";
import type { Engine } from "./engine.js";
import { IDLE_KERNELS } from "./engines/kernel-cache.js";
import { CpuExecutable } from "./executable.js";
import { packingFor } from "./packing.js";
import type { CpuRule } from "./steps/context.js";
import { fusedWork } from "./steps/fused.js";
import { ruleFor } from "./steps/rules.js";
import { workOfSteps } from "./templates.js";
import type { KernelFault, Stage } from "./threads/job.js";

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
          if (keys.add(kernel.key).size > IDLE_KERNELS) return;
          kernels.acquire(kernel);
          kernels.release(kernel.key);
          yield;
        }
      }
    }
  }

  compile(segment: Segment): Executable {
    const { steps, commitFrom } = segment;
    const explain = ({ stage, detail }: KernelFault): Error => indexError(steps[stage].nodes[0], detail);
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
