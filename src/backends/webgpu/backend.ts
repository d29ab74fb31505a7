// The WebGPU backend: lowers each step of a segment to WGSL dispatches.
import type { Node } from "../../graph/node.js";
import type { Dispatch, GpuTarget } from "../../kernels/wgsl/dispatch.js";
import { mapDispatches } from "../../kernels/wgsl/map.js";
import { copy } from "../../ops/cast.js";
import { isLoopNode, stackedOp } from "../../ops/scan.js";
import { kernelSteps, type Location, type Loop, type Step } from "../../plan/step.js";
import type { Accelerator, AdapterInfo, Executable, RemoteBlock, RemoteSegment, Segment } from "../backend.js";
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
    // The planner copies a loop's values, and a kernel stores whole words.
    if (isLoopNode(node))
      return isFusible(copy(node), "gpu") && (!node.is(stackedOp) || node.inputs[1].byteLength % 4 === 0);
    return isFusible(node, "gpu") || (ruleFor(node)?.supports(node) ?? false);
  }

  fuses(node: Node): boolean {
    return isFusible(node, "gpu");
  }

  compile(segment: RemoteSegment): Executable {
    const { target } = this.context;
    const steps = kernelSteps(segment.steps);
    const indexOf = new Map(steps.map((step, index) => [step, index]));
    let canFail = false;
    const dispatchesOf = (step: Step, block: Segment, isCommit: boolean): Dispatch[] => {
      const { loop, domain, nodes } = step;
      if (loop) {
        return Array.from({ length: loop.length }, (_, i) => iterationOf(loop, i, block)).flatMap((iteration) =>
          loop.body.steps.flatMap((inner) => dispatchesOf(inner, iteration, false)),
        );
      }
      const context = {
        target,
        segment: block,
        step: indexOf.get(step) as number,
        skipsAfterError: canFail && isCommit,
      };
      const own = domain
        ? mapDispatches(withMergedAxes(mapProblem(step, domain, context)), context)
        : (ruleFor(nodes[0]) as GpuRule).dispatches(nodes[0], context);
      canFail ||= own.some(({ errorAccess }) => errorAccess === "write");
      return own.filter(({ workgroups }) => workgroups > 0);
    };
    const dispatches = segment.steps.flatMap((step, index) => dispatchesOf(step, segment, index >= segment.commitFrom));
    return new GpuExecutable(this.context, this.#pipelines, { ...segment, steps }, dispatches);
  }

  dispose(): void {
    this.context.dispose();
  }
}

/** A loop's body, with the addresses that its values have in one iteration. */
function iterationOf({ body, windows }: Loop, index: number, outer: Segment): Segment {
  const locate = (value: Node): Location => {
    const inBody = body.locate(value);
    const { node, offset, stride } = windows[inBody.region];
    const start = outer.locate(node);
    return { region: start.region, offset: start.offset + offset + index * stride + inBody.offset };
  };
  return { ...outer, steps: body.steps, locate };
}

export async function openWebGpu(limits?: Partial<GpuTarget>): Promise<WebGpuBackend> {
  return new WebGpuBackend(await openContext(limits));
}
