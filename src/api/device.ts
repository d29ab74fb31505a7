import type { AdapterInfo } from "../backends/backend.js";
import type { TimedStep } from "../backends/profiler.js";
import { type BackendName, type BackendSelection, openBackend } from "../backends/select.js";
import type { RemoteStorage } from "../backends/storage.js";
import { Storage } from "../backends/storage.js";
import { checkFlag, checkOptions } from "../base/checks.js";
import { GgmlError, refuse, throwIfAborted } from "../base/errors.js";
import { yieldIfDue } from "../base/host/event-loop.js";
import { LruCache } from "../base/lru.js";
import { describeValue, isRecord, mapTree } from "../base/values.js";
import type { ArrayOf } from "../dtypes/arrays.js";
import { newArray } from "../dtypes/arrays.js";
import type { DType, TensorInfo, TensorSource } from "../dtypes/layout.js";
import { broadcastsTo, formatShape, sameShape } from "../graph/layout.js";
import { apply, asOp, type Node, reachable } from "../graph/node.js";
import { storedAs } from "../ops/cast.js";
import { checkDType, checkRankLimit, checkShape, checkWholeBlocks } from "../ops/checks.js";
import { setRows } from "../ops/indexing.js";
import { constant, inputOp, type Signature, stateOp } from "../ops/leaves.js";
import { alias, expand, stopGradient } from "../ops/views.js";
import {
  type DTypeOf,
  type HostBytes,
  type HostData,
  HostTensor,
  type HostValues,
  isHostData,
  numbersFrom,
  type Result,
  snapshot,
  toHostBytes,
} from "./host-tensor.js";
import { Profile } from "./profile.js";
import { type DebugSettings, Runtime } from "./runtime.js";
import { nodeOf, PLAIN_ARRAY_HINT, Tensor } from "./tensor.js";
import {
  type Argument,
  checkDevice,
  flattenOutputs,
  namedTensors,
  recordWrite,
  TracedGraph,
  trace,
  versionsOf,
} from "./trace.js";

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
    return new TracedGraph(this, nodes, nesting, [], []).run([], signal) as Promise<Results<Outputs>>;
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

/** @internal */
export interface VariableSpec {
  readonly dtype: DType;
  readonly shape: readonly number[];
  readonly frozen: boolean;
  readonly name: string | undefined;
}

/**
 * Storage on a device. As a Tensor, it stands for what it holds at that point of a program: its contents when the run
 * starts, or what the program has since written to it.
 */
export class Variable<D extends DType = DType> extends Tensor<D> {
  readonly device: Device;
  /** No program can write to a frozen variable, so a backend may keep it in the layout that is fastest to multiply. */
  readonly frozen: boolean;
  /** @internal */
  readonly leaf: Node;
  /** Undefined while it stands in for whichever variable a run will be given. */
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
  static isAnyUsedBy(result: Tensor, variables: Iterable<Variable>): boolean {
    const used = new Set(reachable([result.node], (node) => node.inputs));
    return [...variables].some((variable) => used.has(variable.leaf));
  }

  /** @internal */
  static usedBy(result: Tensor): Variable[] {
    return reachable([result.node], (node) => node.inputs).flatMap((node) => Variable.of(node) ?? []);
  }

  /** @internal */
  static of(leaf: Node): Variable | undefined {
    return leaf.is(stateOp) ? (leaf.attrs.owner as { variable: Variable }).variable : undefined;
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

  /** Its values, once the runs that were started before this call are over. */
  async read(): Promise<Result<D>> {
    const { dtype, shape, byteLength } = this.storage;
    const bytes = newArray(Uint8Array, byteLength);
    await this.readBytes(bytes, 0);
    return new HostTensor(dtype, shape, numbersFrom(dtype, bytes)) as Result<D>;
  }

  /** Fills `target` with its bytes as a file would store them, from `byteOffset` on. */
  async readBytes(target: Uint8Array, byteOffset = 0): Promise<void> {
    const { storage } = this;
    if (!(target instanceof Uint8Array)) throw new GgmlError("ARGUMENT", "readBytes fills a Uint8Array");
    if (!(Number.isInteger(byteOffset) && byteOffset >= 0 && byteOffset + target.length <= storage.byteLength)) {
      throw new GgmlError(
        "INDEX",
        `${target.length} bytes from ${byteOffset} lie outside the ${storage.byteLength} of ${this}`,
      );
    }
    await this.device.runtime.enqueue(() => storage.read(target, byteOffset));
  }

  /** Replaces its values, in turn with the device's runs. The data is copied at the call. Frozen variables allow this. */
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
    await runtime.enqueue(() => storage.write(bytes));
  }

  /** Frees its memory, once the runs that were started before this call are over. */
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

/** Variables by name. It is a source of tensors itself, so it can be saved to a file or loaded on another device. */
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

  /** Throws if there is no such tensor, and names the nearest. */
  get(name: string): Variable {
    const variable = this.#variables.get(name);
    if (variable !== undefined) return variable;
    const nearest = [...this.#variables.keys()]
      .sort((a, b) => likeness(b, String(name)) - likeness(a, String(name)))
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

/** How many runs of three characters two names share, less a little for the longer name. */
function likeness(name: string, wanted: string): number {
  const shared = [...wanted].filter((_, i) => name.includes(wanted.slice(i, i + 3))).length;
  return shared - name.length / 100;
}

export interface LoadOptions {
  /** Loaded variables are frozen unless this is false, or is a function that says false for that tensor. */
  readonly frozen?: boolean | ((tensor: TensorInfo) => boolean);
  /** On a GPU device, keeps these tensors in the CPU's memory. See `VariableOptions.onCpu`. */
  readonly onCpu?: boolean | ((tensor: TensorInfo) => boolean);
  readonly signal?: AbortSignal;
  /** Called as bytes arrive. */
  readonly onProgress?: (progress: { readonly loaded: number; readonly total: number }) => void;
}

/** Small enough for steady progress and prompt cancelling, large enough to read at the disk's speed. */
const CHUNK_BYTES = 16 * 2 ** 20;
/** As many as Node's file system has threads. */
const MOST_READERS = 4;

/** Each reader takes a run of neighbouring tensors, so that they seldom wait for the same fresh page. */
async function fill(
  { runtime, info }: Device,
  source: TensorSource,
  variables: ReadonlyMap<string, Variable>,
  { signal, onProgress }: LoadOptions,
): Promise<void> {
  const total = [...variables.values()].reduce((sum, variable) => sum + variable.storage.byteLength, 0);
  const readers = total > CHUNK_BYTES ? Math.min(info.threads, MOST_READERS) : 1;
  const shares = Array.from({ length: readers }, (): [string, Variable][] => []);
  let before = 0;
  for (const [name, variable] of variables) {
    shares[Math.floor((readers * before) / (total + 1))].push([name, variable]);
    before += variable.storage.byteLength;
  }

  let loaded = 0;
  const failures: unknown[] = [];
  const read = async (share: readonly [string, Variable][]): Promise<void> => {
    for (const [name, { storage }] of share) {
      for (let offset = 0; offset < storage.byteLength; offset += CHUNK_BYTES) {
        const length = Math.min(CHUNK_BYTES, storage.byteLength - offset);
        await runtime.holding(() => storage.fill(offset, length, (target) => source.readBytes(name, target, offset)));
        if (failures.length > 0) return;
        loaded += length;
        onProgress?.({ loaded, total });
        await yieldIfDue();
        runtime.checkOpen();
        throwIfAborted(signal);
      }
    }
  };
  // Even after a failure, no memory may be freed until every read has ended.
  await Promise.all(shares.map((share) => read(share).catch((error) => failures.push(error))));
  if (failures.length > 0) throw failures[0];
}

/** @internal Reads straight into the device's memory. Nothing stays allocated if it fails. */
export async function loadWeights(device: Device, source: TensorSource, options: LoadOptions): Promise<Weights> {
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
      variables.set(name, device.allocate(spec, typeof onCpu === "function" ? onCpu(tensor) : onCpu));
    }
    await fill(device, source, variables, options);
    return new Weights(variables);
  } catch (error) {
    await new Weights(variables).dispose();
    throw error;
  }
}

/** What `run` takes for a Tensor. One that is declared with a dtype takes only data of that dtype. */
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

/** Fits `Outputs` only if all its leaves are Tensors, since a program can give nothing else. */
export type Tensors<Outputs> =
  | Tensor
  | readonly Tensor[]
  | Readonly<Record<string, Tensor>>
  | (Outputs extends
      | Tensor
      | string
      | number
      | bigint
      | boolean
      | symbol
      | PromiseLike<unknown>
      | ((...args: never) => unknown)
      ? never
      : Outputs extends object
        ? { readonly [K in keyof Outputs]: Tensors<Outputs[K]> }
        : Outputs);

/** What `run` gives for a function's outputs. */
export type Results<Outputs> =
  Outputs extends Tensor<infer D>
    ? Result<D>
    : Outputs extends object
      ? { -readonly [K in keyof Outputs]: Results<Outputs[K]> }
      : Outputs;

export interface RunOptions {
  /** Stops the run soon, or at once if it is still waiting for its turn, and rejects it with the code ABORTED. */
  readonly signal?: AbortSignal;
}

/** How a program runs for one set of input shapes. */
export interface PlanSummary {
  /** In order. Each is one kernel, with the ops that were fused into it. */
  readonly steps: readonly {
    readonly backend: string;
    readonly ops: readonly string[];
    readonly shape: readonly number[];
  }[];
  /** The working memory that it takes from the device's arena. */
  readonly arenaBytes: number;
  /** The most bytes that are live at once, which is the least that the arena could be. */
  readonly liveBytes: number;
}

const MOST_TRACES = 32;

interface Call {
  readonly args: Argument[];
  readonly signatures: Signature[];
  /** The inputs' nesting, with each argument's index in its place. */
  readonly nesting: unknown;
  readonly key: string;
}

const MOST_NAMED_INPUTS = 8;

/** A missing input, or a plain array for one, shows only as a TypeError in the function. So say what it was given. */
function callBody<Inputs, Outputs>(body: (inputs: Inputs) => Outputs, inputs: Inputs): Outputs {
  try {
    return body(inputs);
  } catch (cause) {
    if (!(cause instanceof TypeError)) throw cause;
    const names: string[] = [];
    let hint = "";
    mapTree(inputs, (leaf, path) => {
      names.push(path === "" ? "one Tensor" : `"${path}"`);
      if (path.endsWith("]") && (leaf as Tensor).rank === 0) hint = `; ${PLAIN_ARRAY_HINT}`;
    });
    const given = names.slice(0, MOST_NAMED_INPUTS).join(", ") + (names.length > MOST_NAMED_INPUTS ? ", ..." : "");
    const message = `the compiled function, given ${given || "no input"}, threw: ${cause.message}${hint}`;
    throw new GgmlError("USAGE", message, { cause });
  }
}

/** A compiled function. It is traced once for each set of input shapes and dtypes, and keeps the latest 32 traces. */
export class Program<Inputs, Outputs> {
  readonly #device: Device;
  readonly #traces = new LruCache<TracedGraph>(MOST_TRACES);
  #body: ((inputs: Inputs) => Outputs) | undefined;

  /** @internal */
  constructor(device: Device, body: (inputs: Inputs) => Outputs) {
    this.#device = device;
    this.#body = body;
  }

  /** Runs it, after the device's earlier runs. Host data is copied at the call. */
  run(...args: RunArguments<Inputs>): Promise<Results<Outputs>>;
  async run(inputs?: unknown, options: RunOptions = {}): Promise<Results<Outputs>> {
    const { signal } = checkOptions(options, ["signal"], "run");
    const call = this.#parse(inputs);
    return this.#traced(call).run(call.args, signal) as Promise<Results<Outputs>>;
  }

  /** Runs it, and also returns the tensors that it gave a name with `named`: those in `names`, or else all. */
  capture(
    ...args: RunArguments<Inputs, RunOptions & { readonly names?: readonly string[] }>
  ): Promise<{ outputs: Results<Outputs>; named: Record<string, Result> }>;
  async capture(
    inputs?: unknown,
    options: RunOptions & { readonly names?: readonly string[] } = {},
  ): Promise<{ outputs: Results<Outputs>; named: Record<string, Result> }> {
    const { signal, names } = checkOptions(options, ["signal", "names"], "capture");
    const call = this.#parse(inputs);
    return this.#traced(call, { names }).run(call.args, signal) as ReturnType<typeof this.capture>;
  }

  /** Runs it once, with the same results and writes as `run`, but one step at a time, and says what each took. */
  profile(...args: RunArguments<Inputs>): Promise<Profile<Results<Outputs>>>;
  async profile(inputs?: unknown, options: RunOptions = {}): Promise<Profile<Results<Outputs>>> {
    const { signal } = checkOptions(options, ["signal"], "profile");
    const call = this.#parse(inputs);
    const log: TimedStep[] = [];
    return new Profile((await this.#traced(call).run(call.args, signal, log)) as Results<Outputs>, log);
  }

  /** Plans it for inputs like these without running it, and says which backend takes each step. */
  async explain(...[inputs]: RunArguments<Inputs, never>): Promise<PlanSummary> {
    const call = this.#parse(inputs);
    const traced = this.#traced(call);
    const bindings = traced.bindings(call.args);
    const { runtime } = this.#device;
    const plan = await runtime.enqueue(() => runtime.executor.plan(traced.keyed, bindings));
    const steps = plan.steps.map(({ backend, nodes, writes }) => ({
      backend: backend.name,
      ops: [...new Set(nodes.map((node) => node.userOp))],
      shape: [...writes[0].shape],
    }));
    return { steps, arenaBytes: plan.arenaBytes, liveBytes: plan.peakBytes };
  }

  /** Forgets its traces. Runs that have been started still finish. */
  async dispose(): Promise<void> {
    this.#body = undefined;
    this.#traces.clear();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }

  #parse(inputs: unknown): Call {
    this.#device.runtime.checkOpen();
    const args: Argument[] = [];
    const signatures: Signature[] = [];
    let key = "";
    const add = (leaf: unknown, path: string): number => {
      const name = path === "" ? "the input" : `input "${path}"`;
      if (leaf instanceof Variable) {
        checkDevice(leaf, this.#device);
        if (args.includes(leaf)) return args.indexOf(leaf);
      } else if (leaf instanceof Tensor) {
        refuse("ARGUMENT", `${name} is a Tensor, which holds no data; pass { data, shape }, a result, or a Variable`);
      }
      const given = leaf instanceof Variable ? leaf : toHostBytes(name, leaf);
      checkRankLimit(given.shape);
      key += `${given instanceof Variable ? given.frozen : ""} ${given.dtype} ${given.shape};`;
      signatures.push({ dtype: given.dtype, shape: given.shape });
      return args.push(given instanceof Variable ? given : given.bytes) - 1;
    };
    const nesting = asOp("run", () => mapTree(inputs, add, isHostData));
    return { args, signatures, nesting, key: key + JSON.stringify(nesting) };
  }

  #traced(call: Call, capture?: { names: readonly string[] | undefined }): TracedGraph {
    const key = capture === undefined ? call.key : call.key + JSON.stringify(capture);
    const general = this.#traces.getOrCreate(key, () => this.#trace(call, new Set(), capture));
    // A variable that is both passed and captured is one piece of state, and needs a trace that knows it.
    const shared = call.args.filter((arg): arg is Variable => arg instanceof Variable && general.captured.has(arg));
    if (shared.length === 0) return general;
    const which = shared.map((variable) => `${call.args.indexOf(variable)}=${variable.leaf.id}`);
    return this.#traces.getOrCreate(key + which, () => this.#trace(call, new Set(shared), capture));
  }

  #trace(
    call: Call,
    shared: ReadonlySet<Variable>,
    capture: { names: readonly string[] | undefined } | undefined,
  ): TracedGraph {
    const body = this.#body;
    if (body === undefined) throw new GgmlError("DISPOSED", "the program has been disposed of");
    const parameters = call.args.map((arg, i): Tensor => {
      if (!(arg instanceof Variable)) return new Tensor(apply(inputOp, [], call.signatures[i]));
      return shared.has(arg)
        ? arg
        : new Variable(this.#device, { ...call.signatures[i], frozen: arg.frozen, name: undefined }, undefined);
    });
    const leaves: Node[] = parameters.map((each) => (each instanceof Variable ? each.leaf : each.node));
    const inputs = mapTree(call.nesting ?? {}, (index) => parameters[index as number]) as Inputs;
    const { result, writes, used } = trace(() => {
      const outputs = asOp(undefined, () => callBody(body, inputs));
      if (outputs instanceof Promise) {
        outputs.catch(() => {});
        throw new GgmlError("USAGE", "a compiled function only builds a graph, so it cannot be async");
      }
      return flattenOutputs(outputs);
    });
    if (capture === undefined) return new TracedGraph(this.#device, result.nodes, result.nesting, writes, leaves, used);
    const named = [...namedTensors([...result.nodes, ...writes.map((write) => write.value)], capture.names)];
    const nesting = {
      outputs: result.nesting,
      named: Object.fromEntries(named.map(([name], i) => [name, result.nodes.length + i])),
    };
    return new TracedGraph(
      this.#device,
      [...result.nodes, ...named.map(([, node]) => node)],
      nesting,
      writes,
      leaves,
      used,
    );
  }
}
