import { LruCache } from "../../base/lru.js";
import type { Dispatch } from "../../kernels/wgsl/problem.js";
import type { GpuContext } from "./context.js";

export interface Pipeline {
  readonly pipeline: GPUComputePipeline;
  readonly layout: GPUBindGroupLayout;
}

/** `GPUShaderStage.COMPUTE` */
const COMPUTE = 4;
const MOST_PIPELINES = 1024;

/** Compiled shaders, by their code. They compile in the background, so that a page stays responsive. */
export class Pipelines {
  generated = 0;
  readonly #context: GpuContext;
  readonly #cache = new LruCache<{ compiled?: Promise<Pipeline> }>(MOST_PIPELINES);

  constructor(context: GpuContext) {
    this.#context = context;
  }

  for(dispatch: Dispatch): Promise<Pipeline> {
    const entry = this.#cache.getOrCreate(dispatch.code, () => ({}));
    // A failure is not kept, since memory may be free by the next try.
    entry.compiled ??= this.#compile(dispatch).catch((error) => {
      entry.compiled = undefined;
      throw error;
    });
    return entry.compiled;
  }

  async #compile({ code, pages, fault }: Dispatch): Promise<Pipeline> {
    const { device } = this.#context;
    const written = [...pages.map(({ isWritten }) => isWritten), ...(fault ? [fault === "reports"] : [])];
    const types = ["uniform", ...written.map((each) => (each ? "storage" : "read-only-storage"))];
    const entries = types.map((type, binding) => ({
      binding,
      visibility: COMPUTE,
      buffer: { type: type as GPUBufferBindingType },
    }));
    this.generated++;
    let compiling: Promise<Pipeline | { readonly cause: unknown }> | undefined;
    const failure = await this.#context.watch("compiling a shader", () => {
      const layout = device.createBindGroupLayout({ entries });
      compiling = device
        .createComputePipelineAsync({
          layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
          compute: { module: device.createShaderModule({ code }), entryPoint: "main" },
        })
        .then(
          (pipeline) => ({ pipeline, layout }),
          (cause) => ({ cause }),
        );
    });
    const compiled = compiling && (await this.#context.waitFor(compiling));
    if (failure || compiled === undefined) throw failure;
    if ("cause" in compiled) throw await this.#context.explain("compiling a shader", compiled.cause);
    return compiled;
  }
}
