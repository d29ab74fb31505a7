// `debug.nanCheck`: finds the first op to produce a NaN, by a dry run that writes nothing and flags every value.
import type { Executor } from "../backends/executor.js";
import type { Binding } from "../backends/storage.js";
import { GgmlError } from "../base/errors.js";
import { isFloat } from "../dtypes/layout.js";
import { formatType } from "../graph/layout.js";
import { endOf, type Node } from "../graph/node.js";
import { cast, copy } from "../ops/cast.js";
import { gt, ne } from "../ops/elementwise.js";
import { emptyOp } from "../ops/leaves.js";
import { max } from "../ops/reduce.js";
import { attrsOf, carriesOf, stackedOf } from "../ops/scan.js";
import { full } from "../ops/views.js";
import { type KeyedGraph, keyedGraph } from "../plan/computation.js";
import { rebuild } from "../plan/simplify.js";
import { variableOf } from "./runtime.js";

/** Whether a flag is set in any iteration. Those that begin with a NaN in a carry only pass it on, and do not count. */
function afterLoops(flag: Node, flagOf: (operand: Node) => Node | undefined): Node {
  const { loop } = flag;
  if (loop === undefined) return flag;
  if (attrsOf(loop).length === 0) return cast(full([], 0), "bool");
  const inherited = carriesOf(endOf(loop) as Node).flatMap(({ carry }) => flagOf(carry) ?? []);
  const own = inherited.reduce((rest, each) => gt(rest, stackedOf(loop, each)), stackedOf(loop, flag));
  return afterLoops(cast(max(own), "bool"), flagOf);
}

/** A loop's result may have its NaN from a carry: from its first value, or from an earlier iteration. */
function causesOf({ op, inputs }: Node): readonly Node[] {
  if (op.loopRole !== "result") return inputs;
  return [...inputs, ...carriesOf(inputs[0]).flatMap(({ carry, next }) => [next, ...carry.storage.inputs])];
}

export class NanCheck {
  readonly #original: KeyedGraph;
  readonly #dryRun: KeyedGraph;
  /** The run's outputs and written values. */
  readonly #results: readonly Node[];
  /** For each operand, the index of the dry run's output that says whether it has a NaN. */
  readonly #flagAt = new Map<Node, number>();

  constructor(original: KeyedGraph) {
    const flags: Node[] = [];
    // Each flag is made just before its value's first use, so that the value's lifetime does not grow.
    const watch = (operand: Node): void => {
      if (this.#flagAt.has(operand) || !isFloat(operand.dtype) || operand.size === 0) return;
      this.#flagAt.set(operand, flags.push(cast(max(ne(operand, operand)), "bool")) - 1);
    };
    const outputs = [...original.outputs, ...original.writes.map((write) => write.value)];
    this.#results = rebuild({ outputs, writes: [] }, (node) => {
      for (const operand of node.inputs) watch(operand);
      return node.is(emptyOp) ? copy(full(node.shape, 0), node.dtype) : node;
    }).outputs;
    for (const result of this.#results) watch(result);
    this.#original = original;
    const flagOf = (operand: Node): Node | undefined => flags[this.#flagAt.get(operand) ?? -1];
    this.#dryRun = keyedGraph({ outputs: flags.map((flag) => afterLoops(flag, flagOf)), writes: [] });
  }

  /** Throws if the run would output or store a NaN. One that an op makes and then masks out does not count. */
  async check(executor: Executor, bindings: readonly Binding[], signal: AbortSignal | undefined): Promise<void> {
    const given = this.#dryRun.leaves.map((leaf) => bindings[this.#original.slotOf.get(leaf) as number]);
    const flags = await executor.run(this.#dryRun, given, signal);
    const hasNan = (operand: Node): boolean => flags[this.#flagAt.get(operand) ?? -1]?.[0] === 1;
    const oldest = (operands: readonly Node[]): Node | undefined =>
      operands
        .filter(hasNan)
        .map((operand) => operand.storage)
        .sort((a, b) => a.id - b.id)[0];

    let source = oldest(this.#results);
    if (source === undefined) return;
    let consumer: Node | undefined;
    for (let earlier = oldest(causesOf(source)); earlier !== undefined; earlier = oldest(causesOf(earlier)))
      [consumer, source] = [source, earlier];
    if (source.op.kind !== "leaf") {
      const operands = source.inputs.map(formatType).join(" and ");
      const step = source.op.name === source.userOp ? "" : `, in its ${source.op.name}${operands && ` of ${operands}`}`;
      throw new GgmlError(
        "NOT_FINITE",
        `${source.userOp} is the first op to produce a NaN${step}; that result is ${formatType(source)}`,
      );
    }
    const holder = variableOf(source) ?? `an input, ${formatType(source)},`;
    throw new GgmlError(
      "NOT_FINITE",
      `${holder} holds a NaN before the run${consumer ? `, which ${consumer.userOp} passes on` : ""}`,
    );
  }
}
