import type { AdapterInfo } from "../backends/backend.js";
import { type BackendName, type BackendSelection, openBackend } from "../backends/select.js";
import { Storage } from "../backends/storage.js";
import { checkFlag, checkOptions } from "../base/checks.js";
import { GgmlError } from "../base/errors.js";
import { describeValue } from "../base/values.js";
import type { DType, TensorSource } from "../dtypes/layout.js";
import { asOp } from "../graph/node.js";
import { checkDType, checkRankLimit, checkShape, checkWholeBlocks } from "../ops/checks.js";
import { type DTypeOf, type HostData, toHostBytes } from "./host-tensor.js";
import { Program, type Results, type RunOptions, type Tensors } from "./program.js";
import { type DebugSettings, Runtime } from "./runtime.js";
import type { Tensor } from "./tensor.js";
import { flattenOutputs, Traced } from "./traced.js";
import { Variable, type VariableSpec } from "./variable.js";
import { type LoadOptions, loadWeights, type Weights } from "./weights.js";

export interface DeviceOptions {
  /** `"auto"`, the default, takes native where it can, and otherwise wasm. The GPU is used only if it is named. */
  readonly backend?: BackendName | "auto";
  /** How many threads compute, counting the caller's. The default is the number of cores that this process may use. */
  readonly threads?: number;
  readonly debug?: {
    /** A run that would output or store a NaN is rejected instead, naming the op that produced it. It runs twice. */
    readonly nanCheck?: boolean;
    /** False gives each op its own kernel. */
    readonly fusion?: boolean;
    /** False gives each value its own memory. */
    readonly memoryReuse?: boolean;
  };
}

export interface DeviceInfo {
  readonly backend: BackendName;
  readonly threads: number;
  /** Why `"auto"` did not get the fastest backend, or why a page has one thread; otherwise undefined. */
  readonly fallbackReason: string | undefined;
  /** The GPU, on the webgpu backend. */
  readonly adapter?: AdapterInfo;
}

export interface DeviceStats {
  /** Plans made by this device. A warm program makes none. */
  readonly plans: number;
  /** Kernels generated for this backend, by all devices in the process. */
  readonly kernels: number;
  readonly variableBytes: number;
  /** The working memory that all programs share: as much as the largest has needed. */
  readonly arenaBytes: number;
}

export interface VariableOptions {
  readonly name?: string;
  /** See `Variable.frozen`. The default is false. */
  readonly frozen?: boolean;
  /** On a GPU device, keeps it in the CPU's memory, and the ops that use it run there. The default is false. */
  readonly onCpu?: boolean;
}

/** Where programs run and variables live. It owns both, and does their work in the order of the calls. */
export class Device {
  readonly info: DeviceInfo;
  /** @internal */
  readonly runtime: Runtime;

  /** @internal */
  constructor(selection: BackendSelection, debug: DebugSettings) {
    const { backend, accelerator, fallbackReason } = selection;
    this.info = Object.freeze({
      backend: (accelerator ?? backend).name as BackendName,
      threads: backend.threads,
      fallbackReason,
      ...(accelerator && { adapter: accelerator.adapter }),
    });
    this.runtime = new Runtime(selection, debug);
  }

  get stats(): DeviceStats {
    const { executor, accelerator, storageBytes } = this.runtime;
    const { plansMade, arenaBytes, backend } = executor;
    const kernels = (accelerator ?? backend).kernelsGenerated;
    return { plans: plansMade, kernels, variableBytes: storageBytes, arenaBytes };
  }

  /** A new variable with a copy of the data; or, given only a shape, with zeros. */
  variable<Contents extends HostData | { readonly shape: readonly number[]; readonly dtype?: DType }>(
    contents: Contents,
    options?: VariableOptions,
  ): Variable<DTypeOf<Contents>>;
  variable(
    contents: HostData | { readonly shape: readonly number[]; readonly dtype?: DType },
    options: VariableOptions = {},
  ): Variable {
    return asOp("variable", () => {
      const { name, frozen = false, onCpu = false } = checkOptions(options, ["name", "frozen", "onCpu"]);
      if (
        typeof contents === "object" &&
        contents !== null &&
        "shape" in contents &&
        !("data" in contents || "bytes" in contents) &&
        !("node" in contents)
      ) {
        const { shape, dtype = "f32" } = checkOptions(contents, ["shape", "dtype"]);
        const variable = this.allocate({ dtype: checkDType(dtype), shape, frozen, name }, onCpu);
        if (variable.storage instanceof Storage) variable.storage.block.clear();
        return variable;
      }
      const { dtype, shape, bytes } = toHostBytes("the contents", contents);
      const variable = this.allocate({ dtype, shape, frozen, name }, onCpu);
      variable.storage.write(bytes);
      return variable;
    });
  }

  /** Loads every tensor of a source, such as an open GGUF or safetensors file, in the dtype that it has there. */
  async load(source: TensorSource, options: LoadOptions = {}): Promise<Weights> {
    this.runtime.checkOpen();
    return loadWeights(this, source, checkOptions(options, ["frozen", "onCpu", "signal", "onProgress"], "load"));
  }

  /**
   * Makes a program from a function that builds a graph. The function gets a Tensor or a Variable for each argument of
   * `run`, nested in the same way. Numbers that it captures are constants; variables are read at each run.
   */
  compile<Inputs = Record<string, Tensor>, Outputs = unknown>(
    body: (inputs: Inputs) => Outputs & NoInfer<Tensors<Outputs>>,
  ): Program<Inputs, Outputs> {
    this.runtime.checkOpen();
    if (typeof body !== "function")
      throw new GgmlError("ARGUMENT", `compile takes a function, not ${describeValue(body)}`);
    return new Program(this, body);
  }

  /** Computes a tensor, or several nested in objects and arrays, once. */
  async evaluate<Outputs>(
    outputs: Outputs & NoInfer<Tensors<Outputs>>,
    options: RunOptions = {},
  ): Promise<Results<Outputs>> {
    const { signal } = checkOptions(options, ["signal"], "evaluate");
    const { nodes, nesting } = asOp("evaluate", () => flattenOutputs(outputs));
    return new Traced(this, nodes, nesting, [], []).run([], signal) as Promise<Results<Outputs>>;
  }

  /** Lets the work that has been started finish, then frees every variable and program. */
  dispose(): Promise<void> {
    return this.runtime.dispose();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  /** @internal A variable whose contents are unspecified. */
  allocate(spec: VariableSpec, onCpu = false): Variable {
    const shape = checkShape(spec.shape);
    checkRankLimit(shape);
    checkWholeBlocks(spec.dtype, shape);
    return new Variable(
      this,
      { ...spec, shape },
      this.runtime.allocate(spec.dtype, shape, checkFlag("frozen", spec.frozen), checkFlag("onCpu", onCpu)),
    );
  }
}

/** Opens the fastest CPU backend that works here, or the one that is named. */
export async function openDevice(options: DeviceOptions = {}): Promise<Device> {
  const {
    backend = "auto",
    threads,
    debug = {},
  } = checkOptions(options, ["backend", "threads", "debug"], "openDevice");
  const {
    fusion = true,
    memoryReuse = true,
    nanCheck = false,
  } = checkOptions(debug, ["nanCheck", "fusion", "memoryReuse"], "openDevice");
  return new Device(await openBackend(backend, threads), { fusion, memoryReuse, nanCheck });
}
