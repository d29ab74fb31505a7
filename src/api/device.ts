// The public classes that hold or use a device's memory: Device, Variable, Weights and Program. They share a file
// because their public types refer to each other. The work is done in runtime.ts and trace.ts.
import type { AdapterInfo } from "../backends/backend.js";
import type { TimedStep } from "../backends/profiler.js";
import { type BackendName, type BackendSelection, openBackend } from "../backends/select.js";
import { type RemoteStorage, Storage } from "../backends/storage.js";
import { checkFlag, checkOptions } from "../base/checks.js";
import { GgmlError, refuse, throwIfAborted } from "../base/errors.js";
import { pause } from "../base/pause.js";
import { describeValue, isRecord } from "../base/values.js";
import { type ArrayOf, newArray } from "../dtypes/arrays.js";
import type { DType, TensorInfo, TensorSource } from "../dtypes/layout.js";
import { broadcastsTo, formatShape, sameShape } from "../graph/layout.js";
import { apply, asOp, type Node, reachable } from "../graph/node.js";
import { storedAs } from "../ops/cast.js";
import { checkDType, checkRankLimit, checkShape, checkWholeBlocks } from "../ops/checks.js";
import { setRows } from "../ops/indexing.js";
import { constant, stateOp } from "../ops/leaves.js";
import { alias, expand, stopGradient } from "../ops/views.js";
import type { DynamicSize } from "../plan/dynamic.js";
import { kernelSteps } from "../plan/step.js";
import {
  type DTypeOf,
  type HostBytes,
  type HostData,
  HostTensor,
  type HostValues,
  numbersFrom,
  type Result,
  snapshot,
  toHostBytes,
} from "./host-tensor.js";
import { type Reads, readWeights } from "./loading.js";
import { flatten } from "./nested.js";
import { Profile } from "./profile.js";
import { type DebugSettings, Runtime, variableOf } from "./runtime.js";
import { nodeOf, Tensor } from "./tensor.js";
import { type Results, recordWrite, type Tensors, TraceCache, TracedGraph, versionsOf } from "./trace.js";

export interface DeviceOptions {
  /** `"auto"`, the default, takes native where it can, and otherwise wasm. The GPU is used only if it is named. */
  readonly backend?: BackendName | "auto";
  /** How many threads compute, counting the caller's. The default is the number of cores that this process may use. */
  readonly threads?: number;
  readonly debug?: {
    /** Rejects a run that would output or store a NaN, naming the op that produced it. Each run is computed twice. */
    readonly nanCheck?: boolean;
    /** False turns kernel fusion off, so that each op is its own kernel. */
    readonly fusion?: boolean;
    /** False turns buffer reuse off, so that each value has its own memory. */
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
  /** How many plans this device has made. A run that hits the plan cache makes none. */
  readonly plans: number;
  /** Kernels generated for this backend, by all devices in the process. */
  readonly kernels: number;
  readonly variableBytes: number;
  /** The size of the arena: the working memory that all programs share, which is as large as the largest has needed. */
  readonly arenaBytes: number;
}

export interface VariableOptions {
  readonly name?: string;
  /** See `Variable.frozen`. The default is false. */
  readonly frozen?: boolean;
  /** On a GPU device, keeps the variable in CPU memory, and runs the ops that use it there. The default is false. */
  readonly onCpu?: boolean;
}

export interface LoadOptions {
  /** Loaded variables are frozen unless this is false, or is a function that returns false for that tensor. */
  readonly frozen?: boolean | ((tensor: TensorInfo) => boolean);
  /** On a GPU device, keeps these tensors in the CPU's memory. See `VariableOptions.onCpu`. */
  readonly onCpu?: boolean | ((tensor: TensorInfo) => boolean);
  readonly signal?: AbortSignal;
  /** Called as bytes arrive. */
  readonly onProgress?: (progress: { readonly loaded: number; readonly total: number }) => void;
}

/** Where programs run and variables live. A device owns both, and does their work in the order of the calls. */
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
      const hasShape = typeof contents === "object" && contents !== null && "shape" in contents;
      if (hasShape && !("data" in contents || "bytes" in contents) && !("node" in contents)) {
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

  /** Loads every tensor of a source, such as an open GGUF or safetensors file, in its stored dtype. */
  async load(source: TensorSource, options: LoadOptions = {}): Promise<Weights> {
    const { weights, reads } = await this.startLoad(source, options);
    try {
      await reads.wait();
      return weights;
    } catch (error) {
      // A failed load leaves nothing allocated.
      await weights.dispose();
      throw error;
    }
  }

  /** @internal As `load`, but resolves once the variables are allocated. The caller frees them if the reads fail. */
  async startLoad(source: TensorSource, options: LoadOptions): Promise<{ weights: Weights; reads: Reads }> {
    this.runtime.checkOpen();
    options = checkOptions(options, ["frozen", "onCpu", "signal", "onProgress"], "load");
    if (!Array.isArray(source?.tensors) || typeof source.readBytes !== "function") {
      const hint = source instanceof Promise ? "is an await missing?" : "open a file with openGguf or openSafetensors";
      throw new GgmlError("ARGUMENT", `load needs a source of tensors, not ${describeValue(source)}; ${hint}`);
    }
    const { frozen = true, onCpu = false, signal } = options;
    throwIfAborted(signal);
    const variables = new Map<string, Variable>();
    try {
      for (const tensor of source.tensors) {
        const { name, shape } = tensor;
        if (variables.has(name)) throw new GgmlError("ARGUMENT", `the source has two tensors named "${name}"`);
        const isFrozen = typeof frozen === "function" ? frozen(tensor) : frozen;
        const spec = { name, shape, dtype: checkDType(tensor.dtype), frozen: isFrozen };
        variables.set(name, this.allocate(spec, typeof onCpu === "function" ? onCpu(tensor) : onCpu));
      }
      return { weights: new Weights(variables), reads: readWeights(this.runtime, source, variables, options) };
    } catch (error) {
      await new Weights(variables).dispose();
      throw error;
    }
  }

  /**
   * Makes a program from a function that builds a graph. The function gets a Tensor or a Variable for each argument of
   * `run`, nested in the same way. Captured numbers become constants; captured variables are read at each run.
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
    const flat = asOp("evaluate", () => flatten(outputs, "output"));
    return new TracedGraph(this.runtime, flat).run([], signal) as Promise<Results<Outputs>>;
  }

  /** Lets the work that has been started finish, then frees every variable and program. */
  dispose(): Promise<void> {
    return this.runtime.dispose();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  /** @internal A variable with no storage, to stand for an argument in a trace. */
  placeholder({ dtype, shape, frozen }: Omit<VariableSpec, "name">): Variable {
    return new Variable(this, { dtype, shape, frozen, name: undefined }, undefined);
  }

  /** @internal An uninitialised variable. */
  allocate(spec: VariableSpec, onCpu = false): Variable {
    const shape = checkShape(spec.shape);
    checkRankLimit(shape);
    checkWholeBlocks(spec.dtype, shape);
    const storage = this.runtime.allocate(
      spec.dtype,
      shape,
      checkFlag("frozen", spec.frozen),
      checkFlag("onCpu", onCpu),
    );
    return new Variable(this, { ...spec, shape }, storage);
  }
}

/** Opens the fastest CPU backend that works here, or the one that is named. */
export async function openDevice(options: DeviceOptions = {}): Promise<Device> {
  const given = checkOptions(options, ["backend", "threads", "debug"], "openDevice");
  const debug = checkOptions(given.debug ?? {}, ["nanCheck", "fusion", "memoryReuse"], "openDevice");
  const { fusion = true, memoryReuse = true, nanCheck = false } = debug;
  return new Device(await openBackend(given.backend ?? "auto", given.threads), { fusion, memoryReuse, nanCheck });
}

interface VariableSpec {
  readonly dtype: DType;
  readonly shape: readonly number[];
  readonly frozen: boolean;
  readonly name: string | undefined;
}

/**
 * Mutable storage on a device. As a Tensor, it stands for its value at that point of a program: its contents when the
 * run starts, or what the program has since written to it.
 */
export class Variable<D extends DType = DType> extends Tensor<D> {
  readonly device: Device;
  /** No program can write to a frozen variable, so a backend may pack it into the layout that is fastest for matmul. */
  readonly frozen: boolean;
  /** @internal */
  readonly leaf: Node;
  /** @internal Whether `randomState` made it. */
  isRandomState = false;
  /** Undefined in a placeholder, which stands for an argument in a trace. */
  readonly #storage: Storage | RemoteStorage | undefined;
  readonly #name: string | undefined;
  #disposal: Promise<void> | undefined;

  /** @internal */
  constructor(device: Device, spec: VariableSpec, storage: Storage | RemoteStorage | undefined) {
    if (spec?.dtype === undefined) refuse("USAGE", "make a variable with device.variable(), not with new");
    const { dtype, shape, frozen, name } = spec;
    const owner: { variable?: Variable } = {};
    const leaf = apply(stateOp, [], { dtype, shape, frozen, owner });
    super(leaf);
    owner.variable = this;
    this.device = device;
    this.frozen = frozen;
    this.leaf = leaf;
    this.#storage = storage;
    this.#name = name;
  }

  /** @internal */
  static usedBy(result: Tensor): Variable[] {
    return reachable([result.node], (node) => node.inputs).flatMap((node) => Variable.of(node) ?? []);
  }

  /** @internal */
  static of(leaf: Node): Variable | undefined {
    return variableOf(leaf) as Variable | undefined;
  }

  /** @internal */
  override get node(): Node {
    if (this.#disposal !== undefined || this.device.runtime.isDisposed)
      refuse("DISPOSED", `${this} has been disposed of`);
    return versionsOf(this).at(-1) as Node;
  }

  /** @internal */
  get storage(): Storage | RemoteStorage {
    if (this.#disposal !== undefined) throw new GgmlError("DISPOSED", `${this} has been disposed of`);
    if (this.#storage !== undefined) return this.#storage;
    throw new GgmlError(
      "USAGE",
      `${this} only stands for an argument of run(), inside the compiled function that got it`,
    );
  }

  override get name(): string | undefined {
    return this.#name;
  }

  /**
   * Inside a compiled function: gives the variable a new value, which the rest of the function sees. All of a run's
   * assignments are applied together at its end, so an aborted or failed run applies none. No gradient flows through.
   */
  assign(value: Tensor | number): void {
    asOp("assign", () => {
      this.#checkWritable();
      const source =
        typeof value === "number"
          ? constant(value, this.dtype === "f64" || this.dtype === "i32" ? this.dtype : "f32")
          : nodeOf(value, "the value");
      if (source.rank > this.rank || !broadcastsTo(source.shape, this.shape)) {
        refuse("SHAPE", `a value of shape ${formatShape(source.shape)} does not fit ${this}`);
      }
      recordWrite(this, stopGradient(storedAs(expand(source, this.shape), this.dtype)), false);
    });
  }

  /**
   * Inside a compiled function: replaces rows in place, as `withRows` describes. This is how a KV cache grows. The
   * rows are written during the run, so after an aborted or failed one, any of them may hold old or new values.
   */
  setRows(indices: Tensor, values: Tensor): void {
    asOp("setRows", () => {
      this.#checkWritable();
      recordWrite(this, alias(setRows(this.node, nodeOf(indices, "the indices"), nodeOf(values, "the values"))), true);
    });
  }

  /** Reads the values, once the runs that were started before this call have ended. */
  async read(): Promise<Result<D>> {
    const { dtype, shape, byteLength } = this.storage;
    const bytes = newArray(Uint8Array, byteLength);
    await this.readBytes(bytes, 0);
    return new HostTensor(dtype, shape, numbersFrom(dtype, bytes)) as Result<D>;
  }

  /** Fills `target` with the variable's bytes from `byteOffset` on, as a file would store them. */
  async readBytes(target: Uint8Array, byteOffset = 0): Promise<void> {
    const { storage } = this;
    if (!(target instanceof Uint8Array)) throw new GgmlError("ARGUMENT", "readBytes fills a Uint8Array");
    if (!(Number.isInteger(byteOffset) && byteOffset >= 0 && byteOffset + target.length <= storage.byteLength)) {
      throw new GgmlError(
        "INDEX",
        `${target.length} bytes from ${byteOffset} lie outside the ${storage.byteLength} of ${this}`,
      );
    }
    await this.device.runtime.enqueue(() => storage.read(target, byteOffset), undefined, [storage]);
  }

  /** Replaces the values, in order with the device's runs, even if frozen. The data is copied at the call. */
  async write(data: HostData): Promise<void> {
    const { storage } = this;
    const { runtime } = this.device;
    const given = asOp("write", () => toHostBytes("the data", data, this.dtype));
    const fits = ArrayBuffer.isView(data)
      ? given.bytes.length === storage.byteLength
      : sameShape(given.shape, this.shape);
    if (!fits || given.dtype !== this.dtype) {
      const code = fits ? "DTYPE" : "SHAPE";
      throw new GgmlError(code, `write: ${given.dtype} of shape ${formatShape(given.shape)} does not fit ${this}`);
    }
    const bytes = runtime.isIdle ? given.bytes : snapshot(given.bytes);
    await runtime.enqueue(() => storage.write(bytes), undefined, [storage]);
  }

  /** Frees the memory, once the runs that were started before this call have ended. */
  async dispose(): Promise<void> {
    this.#disposal ??= this.device.runtime.release(this.storage);
    await this.#disposal;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  #checkWritable(): void {
    if (this.frozen) refuse("USAGE", `${this} is frozen; load it with { frozen: false } to train it`);
  }
}

/** Variables by name. A `Weights` is a `TensorSource`, so it can be saved to a file or loaded on another device. */
export class Weights implements TensorSource, Iterable<[string, Variable]> {
  readonly #variables: ReadonlyMap<string, Variable>;

  constructor(variables: Readonly<Record<string, Variable>> | Iterable<readonly [string, Variable]>) {
    if (!isRecord(variables) && !Array.isArray(variables))
      throw new GgmlError("ARGUMENT", `Weights takes Variables by name, not ${describeValue(variables)}`);
    this.#variables = new Map(Symbol.iterator in variables ? variables : Object.entries(variables));
    for (const [name, variable] of this.#variables) {
      if (!(variable instanceof Variable))
        throw new GgmlError("ARGUMENT", `"${name}" must be a Variable, not ${describeValue(variable)}`);
    }
  }

  get tensors(): readonly TensorInfo[] {
    return [...this.#variables].map(([name, { dtype, shape }]) => ({ name, dtype, shape }));
  }

  has(name: string): boolean {
    return this.#variables.has(name);
  }

  /** Throws if there is no such tensor, and suggests the closest names. */
  get(name: string): Variable {
    const variable = this.#variables.get(name);
    if (variable !== undefined) return variable;
    const nearest = [...this.#variables.keys()]
      .sort((a, b) => similarity(b, String(name)) - similarity(a, String(name)))
      .slice(0, 3);
    const hint =
      nearest.length === 0
        ? "there are none"
        : `the nearest are ${nearest.map((each) => JSON.stringify(each)).join(", ")}`;
    throw new GgmlError("NOT_FOUND", `there is no tensor "${name}"; ${hint}`);
  }

  [Symbol.iterator](): Iterator<[string, Variable]> {
    return this.#variables.entries();
  }

  async readBytes(name: string, target: Uint8Array, byteOffset: number): Promise<void> {
    await this.get(name).readBytes(target, byteOffset);
  }

  /** Disposes of every variable. */
  async dispose(): Promise<void> {
    await Promise.all([...this.#variables.values()].map((variable) => variable.dispose()));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }
}

/** Trigram similarity. Ties go to the shorter name. */
function similarity(name: string, wanted: string): number {
  const shared = [...wanted].filter((_, i) => name.includes(wanted.slice(i, i + 3))).length;
  return shared - name.length / 100;
}

/** What `run` takes for a Tensor. A Tensor that is declared with a dtype takes only data of that dtype. */
export type Input<D extends DType = DType> = DType extends D
  ? HostData | Variable
  :
      | Variable<D>
      | ((HostValues | HostBytes) & { readonly dtype: D })
      | (D extends "f32"
          ? number | { readonly data: readonly number[]; readonly shape: readonly number[]; readonly dtype?: D }
          : never)
      | (D extends "f32" | "f64" | "i32" | "i16" | "i8"
          ? ArrayOf<D> | { readonly data: ArrayOf<D>; readonly shape: readonly number[]; readonly dtype?: D }
          : never);

/** What `run` takes for a function's inputs: data or a Variable for each Tensor, and a Variable for each Variable. */
export type Feed<Inputs> = Inputs extends Variable
  ? Inputs
  : Inputs extends Tensor<infer D>
    ? Input<D>
    : Inputs extends string | number | bigint | boolean | symbol | ((...args: never) => unknown)
      ? { readonly error: "the function gets a Tensor for every input, so declare this one as a Tensor" }
      : Inputs extends object
        ? { readonly [K in keyof Inputs]: Feed<Inputs[K]> }
        : Inputs;

/** The arguments of `run`. The inputs may be left out only if the function needs none. */
export type RunArguments<Inputs, Options = RunOptions> =
  Record<never, never> extends Inputs
    ? [inputs?: Feed<Inputs>, options?: Options]
    : [inputs: Feed<Inputs>, options?: Options];

export interface RunOptions {
  /** Stops the run soon, or at once if it is still queued, and rejects it with the code ABORTED. */
  readonly signal?: AbortSignal;
}

/** How a program runs for one set of input shapes. */
export interface PlanSummary {
  /** In order. Each is one kernel, with the ops that were fused into it. The body of a `scan` is listed once. */
  readonly steps: readonly {
    readonly backend: string;
    readonly ops: readonly string[];
    readonly shape: readonly number[];
  }[];
  /** The working memory that the plan takes from the device's arena. */
  readonly arenaBytes: number;
  /** The peak of live bytes, which is a lower bound on the arena. */
  readonly liveBytes: number;
}

/** A compiled function. It is traced once for each set of input shapes and dtypes, and caches the latest 32 traces. */
export class Program<Inputs, Outputs> {
  readonly #runtime: Runtime;
  readonly #traces: TraceCache<Inputs>;

  /** @internal */
  constructor(device: Device, body: (inputs: Inputs) => Outputs) {
    this.#runtime = device.runtime;
    this.#traces = new TraceCache(device.runtime, body, (variable) => device.placeholder(variable));
  }

  /** Runs the program, after the device's earlier runs. Host data is copied at the call. */
  run(...args: RunArguments<Inputs>): Promise<Results<Outputs>>;
  async run(inputs?: unknown, options: RunOptions = {}): Promise<Results<Outputs>> {
    const { signal } = checkOptions(options, ["signal"], "run");
    const { graph, args } = this.#traces.graphFor(inputs);
    return graph.run(args, signal) as Promise<Results<Outputs>>;
  }

  /**
   * @internal Runs the program on the first `size` rows of the inputs that have `bound` of them, with one trace and one
   * plan for all sizes (plan/dynamic.ts). Gives undefined, having run nothing, if the function or the device rules that
   * out.
   */
  async runResized(
    inputs: Feed<Inputs>,
    dynamic: DynamicSize,
    signal?: AbortSignal,
  ): Promise<Results<Outputs> | undefined> {
    const traced = this.#traces.graphAtBound(inputs, dynamic.bound);
    return traced?.graph.runResized(traced.args, dynamic, signal) as Promise<Results<Outputs> | undefined>;
  }

  /**
   * @internal Does all that `runResized` would before it runs. It reads no data, so the inputs' variables may be
   * placeholders, and weights may still be loading.
   */
  async prepareResized(inputs: Feed<Inputs>, dynamic: DynamicSize, signal?: AbortSignal): Promise<void> {
    await pause(signal);
    this.#traces.traceAhead(inputs);
    await pause(signal);
    const traced = this.#traces.graphAtBound(inputs, dynamic.bound);
    if (!traced) return;
    const { graph, args } = traced;
    const bindings = graph.bindings(args.map(() => new Uint8Array()));
    await this.#runtime.enqueue(
      () => this.#runtime.executor.prepareResized(graph.keyed, bindings, dynamic, signal),
      signal,
    );
  }

  /** Runs the program, and also returns the tensors that it marked with `named`: those in `names`, or else all. */
  capture(
    ...args: RunArguments<Inputs, RunOptions & { readonly names?: readonly string[] }>
  ): Promise<{ outputs: Results<Outputs>; named: Record<string, Result> }>;
  async capture(
    inputs?: unknown,
    options: RunOptions & { readonly names?: readonly string[] } = {},
  ): Promise<{ outputs: Results<Outputs>; named: Record<string, Result> }> {
    const { signal, names } = checkOptions(options, ["signal", "names"], "capture");
    const { graph, args } = this.#traces.graphFor(inputs, { names });
    return graph.run(args, signal) as ReturnType<typeof this.capture>;
  }

  /** Runs the program with the same results and writes as `run`, but one step at a time, and times each step. */
  profile(...args: RunArguments<Inputs>): Promise<Profile<Results<Outputs>>>;
  async profile(inputs?: unknown, options: RunOptions = {}): Promise<Profile<Results<Outputs>>> {
    const { signal } = checkOptions(options, ["signal"], "profile");
    const { graph, args } = this.#traces.graphFor(inputs);
    const log: TimedStep[] = [];
    return new Profile((await graph.run(args, signal, log)) as Results<Outputs>, log);
  }

  /** Plans the program for inputs like these without running it, and says which backend takes each step. */
  async explain(...[inputs]: RunArguments<Inputs, never>): Promise<PlanSummary> {
    const { graph, args } = this.#traces.graphFor(inputs);
    const bindings = graph.bindings(args);
    const plan = await this.#runtime.enqueue(() => this.#runtime.executor.plan(graph.keyed, bindings));
    const steps = kernelSteps(plan.steps).map(({ backend, nodes, writes }) => ({
      backend: backend.name,
      ops: [...new Set(nodes.map((node) => node.userOp))],
      shape: [...writes[0].shape],
    }));
    return { steps, arenaBytes: plan.arenaBytes, liveBytes: plan.peakBytes };
  }

  /** Drops the cached traces. Runs that have been started still finish. */
  async dispose(): Promise<void> {
    this.#traces.dispose();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }
}
