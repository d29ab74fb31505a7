import type { TimedStep } from "../backends/profiler.js";
import { checkOptions } from "../base/checks.js";
import { GgmlError, refuse } from "../base/errors.js";
import { LruCache } from "../base/lru.js";
import type { ArrayOf } from "../dtypes/arrays.js";
import type { DType } from "../dtypes/layout.js";
import { apply, asOp, type Node } from "../graph/node.js";
import { checkRankLimit } from "../ops/checks.js";
import { inputOp, type Signature } from "../ops/leaves.js";
import type { Device } from "./device.js";
import { type HostBytes, type HostData, type HostValues, isHostData, type Result, toHostBytes } from "./host-tensor.js";
import { Profile } from "./profile.js";
import { PLAIN_ARRAY_HINT, Tensor } from "./tensor.js";
import { trace } from "./trace.js";
import { type Argument, checkDevice, flattenOutputs, namedTensors, Traced } from "./traced.js";
import { mapTree } from "./tree.js";
import { Variable } from "./variable.js";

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
  readonly #traces = new LruCache<Traced>(MOST_TRACES);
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

  #traced(call: Call, capture?: { names: readonly string[] | undefined }): Traced {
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
  ): Traced {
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
    if (capture === undefined) return new Traced(this.#device, result.nodes, result.nesting, writes, leaves, used);
    const named = [...namedTensors([...result.nodes, ...writes.map((write) => write.value)], capture.names)];
    const nesting = {
      outputs: result.nesting,
      named: Object.fromEntries(named.map(([name], i) => [name, result.nodes.length + i])),
    };
    return new Traced(this.#device, [...result.nodes, ...named.map(([, node]) => node)], nesting, writes, leaves, used);
  }
}
