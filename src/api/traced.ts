import type { Binding } from "../backends/executor.js";
import type { TimedStep } from "../backends/profiler.js";
import { GgmlError } from "../base/errors.js";
import { isQuantized } from "../dtypes/layout.js";
import type { Node } from "../graph/node.js";
import { reachable } from "../graph/node.js";
import { nameOp } from "../ops/aliases.js";
import { literalOp } from "../ops/leaves.js";
import { type KeyedGraph, keyedGraph, type StateWrite } from "../plan/computation.js";
import type { Device } from "./device.js";
import { HostTensor, numbersFrom, snapshot } from "./host-tensor.js";
import { NanSearch } from "./nan-search.js";
import { nodeOf } from "./tensor.js";
import { mapTree } from "./tree.js";
import { Variable } from "./variable.js";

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
export class Traced {
  readonly keyed: KeyedGraph;
  /** The variables that it uses without being given them, even if only to ask for their gradients. */
  readonly captured: Set<object>;
  readonly #device: Device;
  readonly #nesting: unknown;
  /** For each leaf: the index of an argument, or what it always is. */
  readonly #sources: readonly (number | Argument)[];
  #nanSearch: NanSearch | undefined;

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
        this.#nanSearch ??= new NanSearch(this.keyed);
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
