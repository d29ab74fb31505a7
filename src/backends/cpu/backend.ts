// The CPU backend, for both WebAssembly and native code. It compiles a segment in three parts: each step becomes tasks
// of kernel calls (steps/), the steps' tasks become stages with barriers between them (stages.ts), and the stages become
// a job (threads/job.ts).
import { type Node, nextNodeId, storageNodes } from "../../graph/node.js";
import { empty } from "../../ops/leaves.js";
import { type DynamicSize, resizeStep } from "../../plan/dynamic.js";
import { rebuild } from "../../plan/simplify.js";
import type { Tiling } from "../../plan/step.js";
import type { Backend, Executable, Packing, Regions, Segment } from "../backend.js";
import type { Block } from "../heap.js";
import { isFusible, splitReduction } from "../map-problem.js";
import type { Engine } from "./engine.js";
import type { KernelError } from "./engines/linker.js";
import { packingFor } from "./packing.js";
import { StageBuilder } from "./stages.js";
import { kernelError, ruleFor } from "./steps/rules.js";
import { CpuExecutable } from "./threads/job.js";
import type { Stage } from "./threads/job-table.js";

export class CpuBackend implements Backend {
  readonly name: string;
  readonly threads: number;
  readonly packing: Packing;
  readonly #engine: Engine;
  readonly #builders = new WeakMap<Segment, StageBuilder>();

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
    const rule = ruleFor(node);
    if (node.dtype !== "f64" || !rule?.composeF64) return rule?.lower?.(node, this.#engine.target) ?? node;
    const firstId = nextNodeId();
    const value = rule.composeF64(node);
    return rebuild(
      { outputs: [value], writes: [] },
      (part) => (part.size === 0 ? empty(part.dtype, part.shape) : this.lower(part)),
      storageNodes([value], firstId),
    ).outputs[0];
  }

  supports(node: Node): boolean {
    return isFusible(node, "cpu") || (ruleFor(node)?.supports(node) ?? false);
  }

  fuses(node: Node): boolean {
    return isFusible(node, "cpu");
  }

  tilingOf(node: Node): Tiling | undefined {
    return ruleFor(node)?.tiling?.(node, this.#engine.target);
  }

  isCompanion(node: Node, update: Node): boolean {
    return ruleFor(update)?.companion?.accepts(node, update) ?? false;
  }

  isResizable(segment: Segment, bound: number): boolean {
    return this.#builderFor(segment).isResizable(bound);
  }

  warmUp(segment: Segment, dynamic?: DynamicSize): Iterable<undefined> {
    return this.#engine.kernels.warmUp(this.#builderFor(segment).distinctWork(dynamic));
  }

  compile(segment: Segment, dynamic?: DynamicSize): Executable {
    const { steps, commitFrom } = segment;
    const toUserError = ({ stage, detail }: KernelError, regions: Regions["host"]): Error =>
      kernelError((dynamic ? resizeStep(steps[stage], dynamic).step : steps[stage]).nodes[0], detail, segment, regions);
    const stages = this.stages(segment, dynamic);
    return new CpuExecutable(this.#engine, stages, { threads: this.threads, commitFrom }, toUserError);
  }

  /** The kernel calls for each step. */
  stages(segment: Segment, dynamic?: DynamicSize): Stage[] {
    return this.#builderFor(segment).stages(dynamic);
  }

  #builderFor(segment: Segment): StageBuilder {
    const builder = this.#builders.get(segment) ?? new StageBuilder(segment, this.#engine.target, this.threads);
    this.#builders.set(segment, builder);
    return builder;
  }
}
