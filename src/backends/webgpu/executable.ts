// Runs a segment's dispatches on the GPU: compiles and caches their pipelines, binds their pages, and submits them.
import { GgmlError, throwIfAborted } from "../../base/errors.js";
import { LruCache } from "../../base/lru.js";
import { roundUp } from "../../base/math.js";
import { objectId } from "../../graph/key.js";
import type { Dispatch } from "../../kernels/wgsl/dispatch.js";
import { MAX_WORKGROUPS } from "../../kernels/wgsl/shader.js";
import { indexError } from "../../ops/indexing.js";
import type { Executable, RemoteBlock, RemoteSegment } from "../backend.js";
import type { Block } from "../heap.js";
import { type GpuContext, USAGE } from "./context.js";
import { GpuBlock, Readback } from "./memory.js";

/** Every GPU accepts a binding's offset at a multiple of this. */
const BINDING_ALIGNMENT = 256;
const ERROR_RECORD_BYTES = 8;
/** `GPUShaderStage.COMPUTE` */
const COMPUTE = 4;
const MAX_PIPELINES = 1024;
/** In one submission. Lavapipe maps memory for each until the submission ends, and crashes at the process's limit. */
const MAX_DISPATCHES = 2 ** 14;

interface Pipeline {
  readonly pipeline: GPUComputePipeline;
  readonly layout: GPUBindGroupLayout;
}

/**
 * What the dispatches of one shader on the same pages share. A loop repeats its dispatches in each iteration, and a
 * bind group for each would exhaust some drivers.
 */
interface SharedBinding extends Pipeline {
  /** Any one of them. */
  readonly dispatch: Dispatch;
  readonly parameters: GPUBufferBinding;
  /** The pages that `group` was made for. */
  pages: readonly GPUBuffer[];
  group?: GPUBindGroup;
}

/** A dispatch that is ready to encode. */
interface BoundDispatch {
  readonly binding: SharedBinding;
  /** The dynamic offset of its parameters. */
  readonly offset: number;
  readonly workgroups: number;
}

interface PreparedRun {
  readonly launches: readonly BoundDispatch[];
  readonly parameters: GPUBuffer;
  readonly errorRecord: GpuBlock;
}

/** Runs a segment as one submission, unless it has a long loop. */
export class GpuExecutable implements Executable {
  readonly #context: GpuContext;
  readonly #pipelines: PipelineCache;
  readonly #segment: RemoteSegment;
  readonly #dispatches: readonly Dispatch[];
  #prepared: PreparedRun | undefined;
  #host: readonly (Block | undefined)[] = [];
  #remote: readonly (GpuBlock | undefined)[] = [];

  constructor(context: GpuContext, pipelines: PipelineCache, segment: RemoteSegment, dispatches: readonly Dispatch[]) {
    this.#context = context;
    this.#pipelines = pipelines;
    this.#segment = segment;
    this.#dispatches = dispatches;
  }

  bind(regions: readonly (Block | undefined)[], remote: readonly (RemoteBlock | undefined)[] = []): void {
    this.#host = regions;
    this.#remote = remote as readonly (GpuBlock | undefined)[];
  }

  /** An abort takes effect only until the work is submitted, since WebGPU cannot cancel it. */
  async run(signal?: AbortSignal): Promise<void> {
    const { steps, uploads, downloads } = this.#segment;
    this.#context.checkAlive();
    if (this.#prepared?.errorRecord.hasFailed) this.dispose();
    this.#prepared ??= await this.#prepare();
    const prepared = this.#prepared;
    const { launches, errorRecord } = prepared;
    await Promise.all([errorRecord, ...this.#remote].flatMap((block) => block?.pending ?? []));
    throwIfAborted(signal);

    const readback = new Readback(this.#context);
    readback.add(errorRecord, 0, ERROR_RECORD_BYTES, ({ buffer, byteOffset }) => {
      const [step, detail] = new Int32Array(buffer, byteOffset, 2);
      if (step > 0) throw indexError(steps[step - 1].nodes[0], detail);
    });
    for (const { region, offset, byteLength } of downloads) {
      readback.add(this.#block(region), offset, byteLength, (bytes, done) =>
        (this.#host[region] as Block).bytes(offset + done, bytes.length).set(bytes),
      );
    }
    await readback.submit("a run", (encoder) => {
      for (const { region, offset, byteLength } of uploads) {
        const block = this.#block(region);
        if (!block.isCurrent) block.enqueueWrite(offset, (this.#host[region] as Block).bytes(offset, byteLength));
      }
      const { device } = this.#context;
      // The last submission is a full one, so that the writes to variables, which come last, are not split.
      const last = Math.max(0, launches.length - MAX_DISPATCHES);
      for (let start = 0; start < last; start += MAX_DISPATCHES) {
        const earlier = device.createCommandEncoder();
        this.#encode(earlier, prepared, start, Math.min(start + MAX_DISPATCHES, last));
        device.queue.submit([earlier.finish()]);
      }
      this.#encode(encoder, prepared, last, launches.length);
    });
  }

  runSync(): void {
    throw new GgmlError("USAGE", "WebGPU cannot be waited for; use a CPU backend for this call");
  }

  dispose(): void {
    this.#prepared?.parameters.destroy();
    this.#prepared?.errorRecord.free();
    this.#prepared = undefined;
  }

  #block(region: number): GpuBlock {
    return this.#remote[region] as GpuBlock;
  }

  #encode(encoder: GPUCommandEncoder, { launches, errorRecord }: PreparedRun, start: number, end: number): void {
    if (start === 0) encoder.clearBuffer(errorRecord.pages[0]);
    const pass = encoder.beginComputePass();
    for (const { binding, offset, workgroups } of launches.slice(start, end)) {
      pass.setPipeline(binding.pipeline);
      pass.setBindGroup(0, this.#groupFor(binding, errorRecord), [offset]);
      pass.dispatchWorkgroups(Math.min(workgroups, MAX_WORKGROUPS), Math.ceil(workgroups / MAX_WORKGROUPS));
    }
    pass.end();
  }

  async #prepare(): Promise<PreparedRun> {
    const { device } = this.#context;
    const pipelines = await Promise.all(this.#dispatches.map((dispatch) => this.#pipelines.for(dispatch)));
    const sizes = this.#dispatches.map(({ parameters }) => roundUp(4 * parameters.length, BINDING_ALIGNMENT));
    const words = new Uint32Array(sizes.reduce((total, size) => total + size, BINDING_ALIGNMENT) / 4);
    const launches: BoundDispatch[] = [];
    let parameters: GPUBuffer | undefined;
    const failure = await this.#context.captureErrors("a plan's parameters", () => {
      const usage = USAGE.uniform | USAGE.storage | USAGE.copyTo;
      const buffer = device.createBuffer({ size: words.byteLength, usage });
      parameters = buffer;
      const bindings = new Map<string, SharedBinding>();
      let offset = 0;
      for (const [i, dispatch] of this.#dispatches.entries()) {
        words.set(dispatch.parameters, offset / 4);
        const key = [
          objectId(pipelines[i]),
          sizes[i],
          ...dispatch.pages.flatMap(({ region, index }) => [region, index]),
        ].join();
        const binding = bindings.get(key) ?? {
          ...pipelines[i],
          dispatch,
          parameters: { buffer, size: sizes[i] },
          pages: [],
        };
        bindings.set(key, binding);
        launches.push({ binding, offset, workgroups: dispatch.workgroups });
        offset += sizes[i];
      }
      device.queue.writeBuffer(buffer, 0, words);
    });
    if (failure || parameters === undefined) {
      parameters?.destroy();
      throw failure;
    }
    return { launches, parameters, errorRecord: new GpuBlock(this.#context, ERROR_RECORD_BYTES) };
  }

  /** The bind group is rebuilt only when one of its buffers changes, as when another session's KV cache is passed. */
  #groupFor(shared: SharedBinding, errorRecord: GpuBlock): GPUBindGroup {
    const { dispatch, layout, parameters } = shared;
    // An empty operand may lie where there is no page. It is never read, so any buffer will do.
    const pageOf = ({ region, index }: Dispatch["pages"][number]): GPUBuffer =>
      this.#block(region).pages[index] ?? parameters.buffer;
    if (shared.group && dispatch.pages.every((page, i) => pageOf(page) === shared.pages[i])) return shared.group;
    shared.pages = dispatch.pages.map(pageOf);
    const buffers = [...shared.pages, ...(dispatch.errorAccess ? errorRecord.pages : [])];
    const resources = [parameters, ...buffers.map((buffer) => ({ buffer }))];
    const entries = resources.map((resource, binding) => ({ binding, resource }));
    shared.group = this.#context.device.createBindGroup({ layout, entries });
    return shared.group;
  }
}

/** Compiled shaders, keyed by their code. They compile asynchronously, so that a web page stays responsive. */
export class PipelineCache {
  generated = 0;
  readonly #context: GpuContext;
  readonly #cache = new LruCache<{ compiled?: Promise<Pipeline> }>(MAX_PIPELINES);

  constructor(context: GpuContext) {
    this.#context = context;
  }

  for(dispatch: Dispatch): Promise<Pipeline> {
    const entry = this.#cache.getOrCreate(dispatch.code, () => ({}));
    // A failure is not cached, since memory may be free by the next try.
    entry.compiled ??= this.#compile(dispatch).catch((error) => {
      entry.compiled = undefined;
      throw error;
    });
    return entry.compiled;
  }

  async #compile({ code, pages, errorAccess }: Dispatch): Promise<Pipeline> {
    const { device } = this.#context;
    const written = [...pages.map(({ isWritten }) => isWritten), ...(errorAccess ? [errorAccess === "write"] : [])];
    const storage = written.map((each): GPUBufferBindingType => (each ? "storage" : "read-only-storage"));
    const types = ["uniform" as const, ...storage];
    const entries = types.map((type, binding) => ({
      binding,
      visibility: COMPUTE,
      buffer: { type, hasDynamicOffset: type === "uniform" },
    }));
    this.generated++;
    let compiling: Promise<Pipeline | { readonly cause: unknown }> | undefined;
    const failure = await this.#context.captureErrors("compiling a shader", () => {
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
