// The WebGPU backend: lowers each step of a segment to WGSL dispatches.
import type { Node } from "../../graph/node.js";
import type { GpuTarget } from "../../kernels/wgsl/dispatch.js";
import { mapDispatches } from "../../kernels/wgsl/map.js";
import type { Accelerator, AdapterInfo, Executable, RemoteBlock, RemoteSegment } from "../backend.js";
import { isFusible, mapProblem, splitReduction, withMergedAxes } from "../map-problem.js";
import { type GpuContext, openContext } from "./context.js";
import { GpuExecutable, PipelineCache } from "./executable.js";
import { GpuBlock } from "./memory.js";
import { type GpuRule, ruleFor } from "./rules.js";

export class WebGpuBackend implements Accelerator {
  readonly name = "webgpu";
  readonly adapter: AdapterInfo;
  readonly maxOperands: number;
  readonly context: GpuContext;
  readonly #pipelines: PipelineCache;

  constructor(context: GpuContext) {
    this.adapter = context.adapter;
    // One binding is kept for an operand that spans two pages.
    this.maxOperands = context.target.maxPages - 1;
    this.context = context;
    this.#pipelines = new PipelineCache(context);
  }

  get kernelsGenerated(): number {
    return this.#pipelines.generated;
  }

  allocate(byteLength: number): RemoteBlock {
    return new GpuBlock(this.context, byteLength);
  }

  lower(node: Node): Node {
    if (node.op.kind === "reduce") return splitReduction(node);
    return ruleFor(node)?.lower?.(node) ?? node;
  }

  supports(node: Node): boolean {
    return isFusible(node) || (ruleFor(node)?.supports(node) ?? false);
  }

  fuses(node: Node): boolean {
    return isFusible(node);
  }

  compile(segment: RemoteSegment): Executable {
    const { target } = this.context;
    let canFail = false;
    const dispatches = segment.steps.flatMap((step, index) => {
      const context = { target, segment, step: index, skipsAfterError: canFail && index >= segment.commitFrom };
      const [node] = step.nodes;
      const own = step.domain
        ? mapDispatches(withMergedAxes(mapProblem(step, step.domain, context)), context)
        : (ruleFor(node) as GpuRule).dispatches(node, context);
      canFail ||= own.some(({ errorAccess }) => errorAccess === "write");
      return own.filter(({ workgroups }) => workgroups > 0);
    });
    return new GpuExecutable(this.context, this.#pipelines, segment, dispatches);
  }

  dispose(): void {
    this.context.dispose();
  }
}

export async function openWebGpu(limits?: Partial<GpuTarget>): Promise<WebGpuBackend> {
  return new WebGpuBackend(await openContext(limits));
}
