// Tracing, as in JAX's jit: a compiled function is called once for each signature of its inputs, with symbolic tensors,
// and the graph that it builds is cached. Writes to variables are functionalised: each makes a new version, and the
// last version of each variable becomes a write of the graph.
import type { TimedStep } from "../backends/profiler.js";
import type { Binding } from "../backends/storage.js";
import { GgmlError, refuse } from "../base/errors.js";
import { LruCache } from "../base/lru.js";
import { mapTree } from "../base/values.js";
import { isQuantized } from "../dtypes/layout.js";
import { apply, asOp, type Node, reachable } from "../graph/node.js";
import { checkRankLimit } from "../ops/checks.js";
import { inputOp, literalOp, type Signature } from "../ops/leaves.js";
import { stackedOverLoops } from "../ops/scan.js";
import { nameOp } from "../ops/views.js";
import { type KeyedGraph, keyedGraph, type StateWrite } from "../plan/computation.js";
import { type DynamicSize, isDynamic, resizeShape } from "../plan/dynamic.js";
import { HostTensor, isHostData, numbersFrom, type Result, snapshot, toHostBytes } from "./host-tensor.js";
import { NanCheck } from "./nan-check.js";
import { type Flat, flatten } from "./nested.js";
import { isVariable, type Runtime, type VariableHandle, variableOf } from "./runtime.js";
import { PLAIN_ARRAY_HINT, Tensor } from "./tensor.js";

/** Accepts `Outputs` only if all its leaves are Tensors, since a program can return nothing else. */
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

/** What `run` returns for a function's outputs: the same nesting, with a `Result` for each Tensor. */
export type Results<Outputs> =
  Outputs extends Tensor<infer D>
    ? Result<D>
    : Outputs extends object
      ? { -readonly [K in keyof Outputs]: Results<Outputs[K]> }
      : Outputs;

/** One argument of a run: encoded host data, or a variable. */
type Argument = Uint8Array | VariableHandle;

interface FlatInputs {
  readonly args: Argument[];
  readonly signatures: Signature[];
  /** The tree of inputs, with each replaced by its index in `args`. */
  readonly nesting: unknown;
  /** Calls with equal keys can share a trace. */
  readonly key: string;
}

type FlatOutputs = Pick<Flat, "nodes" | "nesting">;

/** Asks for named tensors as extra outputs: those listed, or all. */
interface CaptureRequest {
  readonly names: readonly string[] | undefined;
}

/** Makes a variable like this one but with no storage, to stand for an argument in a trace. */
type PlaceholderFactory = (variable: VariableHandle) => VariableHandle;

interface TracedCall {
  readonly graph: TracedGraph;
  readonly args: Argument[];
}

const MAX_TRACES = 32;

/** The traces of one compiled function, in an LRU cache keyed by the inputs' nesting, dtypes and shapes. */
export class TraceCache<Inputs> {
  readonly #runtime: Runtime;
  readonly #traces = new LruCache<() => TracedGraph>(MAX_TRACES);
  readonly #placeholderFor: PlaceholderFactory;
  readonly #refusedBounds = new Set<number>();
  #body: ((inputs: Inputs) => unknown) | undefined;

  constructor(runtime: Runtime, body: (inputs: Inputs) => unknown, placeholderFor: PlaceholderFactory) {
    this.#runtime = runtime;
    this.#body = body;
    this.#placeholderFor = placeholderFor;
  }

  /** Checks and encodes the inputs of a call, and finds or makes its trace. */
  graphFor(inputs: unknown, capture?: CaptureRequest): TracedCall {
    this.#runtime.checkOpen();
    const call = flattenInputs(inputs, this.#runtime);
    const { args } = call;
    const key = capture === undefined ? call.key : call.key + JSON.stringify(capture);
    const graph = this.#traces.getOrCreate(key, () => this.#trace(call, [], capture))();
    // An argument that the function also captures aliases itself, so it needs a trace with one leaf for both uses.
    const aliased = args.filter((arg): arg is VariableHandle => isVariable(arg) && graph.captured.has(arg));
    if (aliased.length === 0) return { graph, args };
    const aliasKey = aliased.map((variable) => `${args.indexOf(variable)}=${variable.leaf.id}`);
    return { graph: this.#traces.getOrCreate(key + aliasKey, () => this.#trace(call, aliased, capture))(), args };
  }

  /** Does the first half of `graphAtBound`, calling the function, so that the caller can pause before the second. */
  traceAhead(inputs: unknown): void {
    if (!this.#runtime.canResize) return;
    const call = flattenInputs(inputs, this.#runtime);
    this.#traces.getOrCreate(call.key, () => this.#trace(call, [], undefined));
  }

  /** `graphFor` inputs with a dynamic axis at its bound. Undefined if the trace could not be resized. */
  graphAtBound(inputs: unknown, bound: number): TracedCall | undefined {
    if (!this.#runtime.canResize || this.#refusedBounds.has(bound)) return undefined;
    try {
      const traced = this.graphFor(inputs);
      return traced.graph.hasStaticData(bound) ? traced : undefined;
    } catch (error) {
      if (error instanceof GgmlError && error.code === "DISPOSED") throw error;
      // The bound may be more than the function takes. Any other error recurs in a trace at the true size.
      this.#refusedBounds.add(bound);
      return undefined;
    }
  }

  dispose(): void {
    this.#body = undefined;
    this.#traces.clear();
  }

  /** The graph is keyed when it is first asked for. */
  #trace(call: FlatInputs, aliased: readonly VariableHandle[], capture: CaptureRequest | undefined): () => TracedGraph {
    const body = this.#body;
    if (body === undefined) throw new GgmlError("DISPOSED", "the program has been disposed of");
    const parameters = call.args.map((arg, i): Tensor => {
      if (!isVariable(arg)) return new Tensor(apply(inputOp, [], call.signatures[i]));
      return aliased.includes(arg) ? arg : this.#placeholderFor(arg);
    });
    const leaves = parameters.map((each) => (isVariable(each) ? each.leaf : each.node));
    const inputs = mapTree(call.nesting ?? {}, (index) => parameters[index as number]) as Inputs;
    const { result, writes, used } = trace(() => {
      const outputs = asOp(undefined, () => callBody(body, inputs));
      if (outputs instanceof Promise) {
        outputs.catch(() => {});
        throw new GgmlError("USAGE", "a compiled function only builds a graph, so it cannot be async");
      }
      return flatten(outputs, "output");
    });
    const outputs = capture === undefined ? result : withNamedTensors(result, writes, capture);
    return lazyGraph(this.#runtime, outputs, writes, leaves, used);
  }
}

/** Not a closure in `#trace`, which would keep the first call's data alive. */
function lazyGraph(...args: ConstructorParameters<typeof TracedGraph>): () => TracedGraph {
  let graph: TracedGraph | undefined;
  return () => (graph ??= new TracedGraph(...args));
}

/** A graph that is ready to run. It knows where each leaf's data comes from, and how to nest the results. */
export class TracedGraph {
  readonly keyed: KeyedGraph;
  /** The variables that the function closed over, even if it only asked for their gradients. */
  readonly captured: Set<object>;
  readonly #runtime: Runtime;
  readonly #nesting: unknown;
  /** For each leaf, the index of an argument, or else the literal or captured variable that it always reads. */
  readonly #sources: readonly (number | Argument)[];
  #nanCheck: NanCheck | undefined;
  #staticExtents: number[] | undefined;

  constructor(
    runtime: Runtime,
    { nodes: outputs, nesting }: FlatOutputs,
    writes: readonly StateWrite[] = [],
    parameters: readonly Node[] = [],
    used: Iterable<object> = [],
  ) {
    this.captured = new Set(used);
    this.#runtime = runtime;
    this.#nesting = nesting;
    this.keyed = keyedGraph({ outputs, writes });
    const positions = new Map(parameters.map((leaf, index) => [leaf, index]));
    this.#sources = this.keyed.leaves.map((leaf) => positions.get(leaf) ?? this.#capture(leaf));
  }

  bindings(args: readonly Argument[]): Binding[] {
    return this.#sources.map((source) => {
      const argument = typeof source === "number" ? args[source] : source;
      return isVariable(argument) ? argument.storage : argument;
    });
  }

  run(args: readonly Argument[], signal: AbortSignal | undefined, log?: TimedStep[]): Promise<unknown> {
    const runtime = this.#runtime;
    // A run that starts now copies its inputs to the arena before the caller can change them. Others need a snapshot.
    const held =
      runtime.isIdle && !runtime.checksNan ? args : args.map((arg) => (isVariable(arg) ? arg : snapshot(arg)));
    const bindings = this.bindings(held);
    const work = async (): Promise<unknown> => {
      if (runtime.checksNan) {
        this.#nanCheck ??= new NanCheck(this.keyed);
        await this.#nanCheck.check(runtime.executor, bindings, signal);
      }
      return this.#results(await runtime.executor.run(this.keyed, bindings, signal, log));
    };
    return runtime.enqueue(work, signal, bindings);
  }

  /** A variable or a literal with an extent that is a multiple of the bound would be taken for dynamic. */
  hasStaticData(bound: number): boolean {
    this.#staticExtents ??= [...new Set(this.keyed.leaves.flatMap((leaf) => (leaf.is(inputOp) ? [] : leaf.shape)))];
    return !isDynamic(this.#staticExtents, bound);
  }

  /** See `Program.runResized`. */
  async runResized(args: readonly Argument[], dynamic: DynamicSize, signal: AbortSignal | undefined): Promise<unknown> {
    const runtime = this.#runtime;
    const bindings = this.bindings(args.map((arg) => (isVariable(arg) ? arg : snapshot(arg))));
    const work = async (): Promise<unknown> => {
      const outputs = await runtime.executor.runResized(this.keyed, bindings, dynamic, signal);
      return outputs && this.#results(outputs, dynamic);
    };
    return runtime.enqueue(work, signal, bindings);
  }

  #results(outputs: readonly Uint8Array[], dynamic?: DynamicSize): unknown {
    return mapTree(this.#nesting, (index) => {
      const { dtype, shape: traced } = this.keyed.outputs[index as number];
      const shape = dynamic ? resizeShape(traced, dynamic) : traced;
      return new HostTensor(dtype, shape, numbersFrom(isQuantized(dtype) ? "f32" : dtype, outputs[index as number]));
    });
  }

  #capture(leaf: Node): Argument {
    if (leaf.is(literalOp)) return leaf.attrs.bytes;
    const variable = variableOf(leaf);
    if (variable === undefined) {
      throw new GgmlError(
        "USAGE",
        "a tensor depends on the input of another compiled function, and has no value outside it",
      );
    }
    checkDevice(variable, this.#runtime);
    this.captured.add(variable);
    return variable;
  }
}

interface WriteHistory {
  readonly versions: Node[];
  inPlace: boolean;
}

let activeTrace:
  | { readonly histories: Map<VariableHandle, WriteHistory>; readonly used: Set<VariableHandle> }
  | undefined;

/** Calls a function that builds a graph, and records the variables that it uses and what it writes to them. */
export function trace<T>(body: () => T): { result: T; writes: StateWrite[]; used: ReadonlySet<object> } {
  const outer = activeTrace;
  const histories = new Map<VariableHandle, WriteHistory>();
  const used = new Set<VariableHandle>();
  activeTrace = { histories, used };
  try {
    const result = body();
    const writes = [...histories].map(([{ leaf }, { versions, inPlace }]) => ({
      state: leaf,
      value: versions[versions.length - 1],
      inPlace,
    }));
    return { result, writes, used };
  } finally {
    activeTrace = outer;
  }
}

/** Every version of the variable in the current trace, oldest first. */
export function versionsOf(variable: VariableHandle): readonly Node[] {
  activeTrace?.used.add(variable);
  return activeTrace?.histories.get(variable)?.versions ?? [variable.leaf];
}

export function recordWrite(variable: VariableHandle, value: Node, inPlace: boolean): void {
  if (activeTrace === undefined) {
    refuse(
      "USAGE",
      "works only inside a function given to device.compile; to set a variable now, await variable.write(data)",
    );
  }
  const history = activeTrace.histories.get(variable) ?? { versions: [variable.leaf], inPlace };
  history.versions.push(value);
  history.inPlace &&= inPlace;
  activeTrace.histories.set(variable, history);
}

/** Calls `build`, and then undoes its writes. Gives each variable that it wrote, and whether all of that was in place. */
export function takeWrites<T>(build: () => T): { result: T; written: Map<VariableHandle, boolean> } {
  const histories = activeTrace?.histories ?? new Map<VariableHandle, WriteHistory>();
  const counts = new Map([...histories].map(([variable, { versions }]) => [variable, versions.length]));
  const written = new Map<VariableHandle, boolean>();
  try {
    return { result: build(), written };
  } finally {
    for (const [variable, { versions, inPlace }] of histories) {
      const count = counts.get(variable);
      if (count === versions.length) continue;
      written.set(variable, inPlace);
      if (count === undefined) histories.delete(variable);
      else versions.length = count;
    }
  }
}

export function isTracing(): boolean {
  return activeTrace !== undefined;
}

function flattenInputs(inputs: unknown, runtime: Runtime): FlatInputs {
  const args: Argument[] = [];
  const signatures: Signature[] = [];
  let key = "";
  const add = (leaf: unknown, path: string): number => {
    const name = path === "" ? "the input" : `input "${path}"`;
    if (isVariable(leaf)) {
      checkDevice(leaf, runtime);
      if (args.includes(leaf)) return args.indexOf(leaf);
    } else if (leaf instanceof Tensor) {
      refuse("ARGUMENT", `${name} is a Tensor, which holds no data; pass { data, shape }, a result, or a Variable`);
    }
    const given = isVariable(leaf) ? leaf : toHostBytes(name, leaf);
    checkRankLimit(given.shape);
    key += `${isVariable(given) ? given.frozen : ""} ${given.dtype} ${given.shape};`;
    signatures.push({ dtype: given.dtype, shape: given.shape });
    return args.push(isVariable(given) ? given : given.bytes) - 1;
  };
  const nesting = asOp("run", () => mapTree(inputs, add, isHostData));
  return { args, signatures, nesting, key: key + JSON.stringify(nesting) };
}

/** The outputs in the form that `Program.capture` returns. */
function withNamedTensors(
  { nodes, nesting }: FlatOutputs,
  writes: readonly StateWrite[],
  { names }: CaptureRequest,
): FlatOutputs {
  const found = namedTensors([...nodes, ...writes.map((write) => write.value)], names);
  const named = Object.fromEntries([...found.keys()].map((name, i) => [name, nodes.length + i]));
  return { nodes: [...nodes, ...found.values()], nesting: { outputs: nesting, named } };
}

/** The named tensors that these values depend on: those in `names`, or else all. */
function namedTensors(values: readonly Node[], names: readonly string[] | undefined): Map<string, Node> {
  const found = new Map<string, Node>();
  for (const node of reachable(values, (each) => each.inputs)) {
    if (!node.is(nameOp) || node.attrs === undefined || (names !== undefined && !names.includes(node.attrs))) continue;
    if (found.has(node.attrs))
      throw new GgmlError("USAGE", `two tensors are named "${node.attrs}", so neither can be captured`);
    found.set(node.attrs, stackedOverLoops(node));
  }
  const missing = names?.find((name) => !found.has(name));
  if (missing !== undefined) throw new GgmlError("NOT_FOUND", `the program computes no tensor named "${missing}"`);
  return found;
}

const MAX_LISTED_INPUTS = 8;

/** A missing input, or a plain array for one, surfaces as a TypeError in `body`, so the error lists the inputs. */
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
    const given = names.slice(0, MAX_LISTED_INPUTS).join(", ") + (names.length > MAX_LISTED_INPUTS ? ", ..." : "");
    const message = `the compiled function, given ${given || "no input"}, threw: ${cause.message}${hint}`;
    throw new GgmlError("USAGE", message, { cause });
  }
}

function checkDevice(variable: VariableHandle, runtime: Runtime): void {
  if (variable.device.runtime !== runtime)
    throw new GgmlError("USAGE", `${variable} belongs to another device; load it on this one`);
}
