// Finds where a NaN comes from, with a trial run of the same graph that writes nothing and reports on every value.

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
import { Variable } from "./device.js";

const describe = ({ dtype, shape }: Node): string => `${dtype} ${formatShape(shape)}`;

export class NanCheck {
  readonly #original: KeyedGraph;
  readonly #trial: KeyedGraph;
  /** The run's outputs and written values. */
  readonly #results: readonly Node[];
  /** Where the trial's outputs say whether each operand has a NaN. */
  readonly #flagAt = new Map<Node, number>();

  constructor(original: KeyedGraph) {
    const flags: Node[] = [];
    // Each flag is made as soon as its value is, so that the value can die as early as it otherwise would.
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
    this.#trial = keyedGraph({ outputs: flags, writes: [] });
  }

  /** Throws if the run would output or store a NaN. Ops may make NaNs that they mask again, so only those count. */
  async check(executor: Executor, bindings: readonly Binding[], signal: AbortSignal | undefined): Promise<void> {
    const given = this.#trial.leaves.map((leaf) => bindings[this.#original.slotOf.get(leaf) as number]);
    const flags = await executor.run(this.#trial, given, signal);
    const hasNan = (operand: Node): boolean => flags[this.#flagAt.get(operand) ?? -1]?.[0] === 1;
    const oldest = (operands: readonly Node[]): Node | undefined =>
      operands
        .filter(hasNan)
        .map((operand) => operand.storage)
        .sort((a, b) => a.id - b.id)[0];

    let source = oldest(this.#results);
    if (source === undefined) return;
    let user: Node | undefined;
    for (let earlier = oldest(source.inputs); earlier !== undefined; earlier = oldest(earlier.inputs))
      [user, source] = [source, earlier];
    if (source.op.kind !== "leaf") {
      const operands = source.inputs.map(describe).join(" and ");
      const step = source.op.name === source.userOp ? "" : `, in its ${source.op.name}${operands && ` of ${operands}`}`;
      throw new GgmlError(
        "NOT_FINITE",
        `${source.userOp} is the first op to produce a NaN${step}; that result is ${describe(source)}`,
      );
    }
    const holder = Variable.of(source) ?? `an input, ${describe(source)},`;
    throw new GgmlError(
      "NOT_FINITE",
      `${holder} holds a NaN before the run${user ? `, which ${user.userOp} passes on` : ""}`,
    );
  }
}
