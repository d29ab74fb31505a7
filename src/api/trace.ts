import type { TimedStep } from "../backends/profiler.js";
import type { Binding } from "../backends/storage.js";
import { GgmlError, refuse } from "../base/errors.js";
import { mapTree } from "../base/values.js";
import { isQuantized } from "../dtypes/layout.js";
import type { Node } from "../graph/node.js";
import { reachable } from "../graph/node.js";
import { literalOp } from "../ops/leaves.js";
import { nameOp } from "../ops/views.js";
import type { StateWrite } from "../plan/computation.js";
import { type KeyedGraph, keyedGraph } from "../plan/computation.js";
import type { Device } from "./device.js";
import { Variable } from "./device.js";
import { HostTensor, numbersFrom, snapshot } from "./host-tensor.js";
import { NanCheck } from "./nan-check.js";
import { nodeOf } from "./tensor.js";

/** A variable, as far as tracing is concerned: `leaf` is its value when a run starts. */
interface TracedVariable {
  readonly leaf: Node;
}

interface WriteHistory {
  readonly versions: Node[];
  inPlace: boolean;
}

let active: { readonly histories: Map<TracedVariable, WriteHistory>; readonly used: Set<TracedVariable> } | undefined;

/** Calls a function that builds a graph, and gathers the variables that it uses and what it writes to them. */
export function trace<T>(body: () => T): { result: T; writes: StateWrite[]; used: ReadonlySet<object> } {
  const outer = active;
  const histories = new Map<TracedVariable, WriteHistory>();
  const used = new Set<TracedVariable>();
  active = { histories, used };
  try {
    const result = body();
    const writes = [...histories].map(([{ leaf }, { versions, inPlace }]) => ({
      state: leaf,
      value: versions[versions.length - 1],
      inPlace,
    }));
    return { result, writes, used };
  } finally {
    active = outer;
  }
}

/** Each value that the variable has had in the program being traced, oldest first. */
export function versionsOf(variable: TracedVariable): readonly Node[] {
  active?.used.add(variable);
  return active?.histories.get(variable)?.versions ?? [variable.leaf];
}

export function recordWrite(variable: TracedVariable, value: Node, inPlace: boolean): void {
  if (active === undefined) {
    refuse(
      "USAGE",
      "works only inside a function given to device.compile; to set a variable now, await variable.write(data)",
    );
  }
  const history = active.histories.get(variable) ?? { versions: [variable.leaf], inPlace };
  history.versions.push(value);
  history.inPlace &&= inPlace;
  active.histories.set(variable, history);
}

export function isTracing(): boolean {
  return active !== undefined;
}

/** What a run is given: encoded host data, or a variable. */
export type Argument = Uint8Array | Variable;

/** The tensors with names that these values depend on; all of them, or the ones asked for. */
export function namedTensors(values: readonly Node[], names: readonly string[] | undefined): Map<string, Node> {
  const found = new Map<string, Node>();
  for (const node of reachable(values, (each) => each.inputs)) {
    if (!node.is(nameOp) || node.attrs === undefined || (names !== undefined && !names.includes(node.attrs))) continue;
    if (found.has(node.attrs))
      throw new GgmlError("USAGE", `two tensors are named "${node.attrs}", so neither can be captured`);
    found.set(node.attrs, node);
  }
  const missing = names?.find((name) => !found.has(name));
  if (missing !== undefined) throw new GgmlError("NOT_FOUND", `the program computes no tensor named "${missing}"`);
  return found;
}

/** The nodes in a function's result, and the result's nesting with each node's index in its place. */
export function flattenOutputs(result: unknown): { nodes: Node[]; nesting: unknown } {
  const nodes: Node[] = [];
  const nesting = mapTree(
    result,
    (leaf, path) => nodes.push(nodeOf(leaf, path === "" ? "the output" : `output "${path}"`)) - 1,
  );
  return { nodes, nesting };
}

/** A graph that is ready to run on a device: it knows where each leaf's data comes from, and how to nest the results. */
export class TracedGraph {
  readonly keyed: KeyedGraph;
  /** The variables that it uses without being given them, even if only to ask for their gradients. */
  readonly captured: Set<object>;
  readonly #device: Device;
  readonly #nesting: unknown;
  /** For each leaf: the index of an argument, or what it always is. */
  readonly #sources: readonly (number | Argument)[];
  #nanSearch: NanCheck | undefined;

  constructor(
    device: Device,
    outputs: readonly Node[],
    nesting: unknown,
    writes: readonly StateWrite[],
    parameters: readonly Node[],
    used: Iterable<object> = [],
  ) {
    this.captured = new Set(used);
    this.#device = device;
    this.#nesting = nesting;
    this.keyed = keyedGraph({ outputs, writes });
    const positions = new Map(parameters.map((leaf, index) => [leaf, index]));
    this.#sources = this.keyed.leaves.map((leaf) => positions.get(leaf) ?? this.#capture(leaf));
  }

  bindings(args: readonly Argument[]): Binding[] {
    return this.#sources.map((source) => {
      const argument = typeof source === "number" ? args[source] : source;
      return argument instanceof Variable ? argument.storage : argument;
    });
  }

  run(args: readonly Argument[], signal: AbortSignal | undefined, log?: TimedStep[]): Promise<unknown> {
    const { runtime } = this.#device;
    // A run that starts now copies its inputs into the arena before the caller can change them.
    const held =
      runtime.isIdle && !runtime.checksNan ? args : args.map((arg) => (arg instanceof Variable ? arg : snapshot(arg)));
    const bindings = this.bindings(held);
    return runtime.enqueue(async () => {
      if (runtime.checksNan) {
        this.#nanSearch ??= new NanCheck(this.keyed);
        await this.#nanSearch.check(runtime.executor, bindings, signal);
      }
      return this.#results(await runtime.executor.run(this.keyed, bindings, signal, log));
    }, signal);
  }

  #results(outputs: readonly Uint8Array[]): unknown {
    return mapTree(this.#nesting, (index) => {
      const { dtype, shape } = this.keyed.outputs[index as number];
      return new HostTensor(dtype, shape, numbersFrom(isQuantized(dtype) ? "f32" : dtype, outputs[index as number]));
    });
  }

  #capture(leaf: Node): Argument {
    if (leaf.is(literalOp)) return leaf.attrs.bytes;
    const variable = Variable.of(leaf);
    if (variable === undefined) {
      throw new GgmlError(
        "USAGE",
        "a tensor depends on the input of another compiled function, and has no value outside it",
      );
    }
    checkDevice(variable, this.#device);
    this.captured.add(variable);
    return variable;
  }
}

export function checkDevice(variable: Variable, device: Device): void {
  if (variable.device !== device)
    throw new GgmlError("USAGE", `${variable} belongs to another device; load it on this one`);
}
