// `debug.nanCheck`: finds the first op to produce a NaN, by a dry run that writes nothing and flags every value.
import type { Executor } from "../backends/executor.js";
import type { Binding } from "../backends/storage.js";
import { GgmlError } from "../base/errors.js";
import { isFloat } from "../dtypes/layout.js";
import { formatShape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { cast, copy } from "../ops/cast.js";
import { ne } from "../ops/elementwise.js";
import { emptyOp } from "../ops/leaves.js";
import { max } from "../ops/reduce.js";
import { full } from "../ops/views.js";
import { type KeyedGraph, keyedGraph } from "../plan/computation.js";
import { rebuild } from "../plan/simplify.js";
import { variableOf } from "./runtime.js";

const describe = ({ dtype, shape }: Node): string => `${dtype} ${formatShape(shape)}`;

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
    this.#dryRun = keyedGraph({ outputs: flags, writes: [] });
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
    for (let earlier = oldest(source.inputs); earlier !== undefined; earlier = oldest(earlier.inputs))
      [consumer, source] = [source, earlier];
    if (source.op.kind !== "leaf") {
      const operands = source.inputs.map(describe).join(" and ");
      const step = source.op.name === source.userOp ? "" : `, in its ${source.op.name}${operands && ` of ${operands}`}`;
      throw new GgmlError(
        "NOT_FINITE",
        `${source.userOp} is the first op to produce a NaN${step}; that result is ${describe(source)}`,
      );
    }
    const holder = variableOf(source) ?? `an input, ${describe(source)},`;
    throw new GgmlError(
      "NOT_FINITE",
      `${holder} holds a NaN before the run${consumer ? `, which ${consumer.userOp} passes on` : ""}`,
    );
  }
}
