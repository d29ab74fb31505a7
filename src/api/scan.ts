// The public loop: checks the nesting of its tensors, and makes a carry of each variable that the body writes.
import { checkFlag, checkInteger, checkOptions } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { describeValue } from "../base/values.js";
import { formatType, sameShape } from "../graph/layout.js";
import { asOp, type Node } from "../graph/node.js";
import { type LoopAttrs, scan as scanNodes } from "../ops/scan.js";
import { alias } from "../ops/views.js";
import { type Flat, flatten, type Nested, nest } from "./nested.js";
import type { VariableHandle } from "./runtime.js";
import { build } from "./tensor.js";
import { recordWrite, type Tensors, takeWrites, versionsOf } from "./trace.js";

export interface ScanOptions {
  /** Runs from the last item to the first. The stacked outputs keep the order of the items. */
  readonly reverse?: boolean;
  /** How many times to run. It is needed only if there is no sequence. */
  readonly length?: number;
}

function lengthOf({ nodes, names }: Flat, given: number | undefined): number {
  const scalar = nodes.findIndex((node) => node.rank === 0);
  if (scalar >= 0) refuse("SHAPE", `${names[scalar]} has no axis to loop over`);
  if (given === undefined && nodes.length === 0) refuse("ARGUMENT", "needs a sequence, or else a length");
  const length = given === undefined ? nodes[0].shape[0] : checkInteger("the length", given, 0);
  const other = nodes.findIndex((node) => node.shape[0] !== length);
  if (other < 0) return length;
  const source = given === undefined ? `${names[0]} has ${length}` : `the length is ${length}`;
  refuse("SHAPE", `${names[other]} has ${nodes[other].shape[0]} items along its first axis, but ${source}`);
}

/** The next carries, in the order of the first. */
function nextCarries(first: Flat, returned: unknown): Node[] {
  const next = flatten(returned, "carry");
  const byName = new Map(next.names.map((name, i) => [name, next.nodes[i]]));
  if (byName.size !== first.names.length || !first.names.every((name) => byName.has(name))) {
    const [got, gave] = [first, next].map(({ names }) => names.join(", ") || "no carry");
    refuse("ARGUMENT", `the body must return a carry nested like its first, but it got ${got}, and returned ${gave}`);
  }
  return first.names.map((name, i) => {
    const [before, after] = [first.nodes[i], byName.get(name) as Node];
    if (sameShape(before.shape, after.shape) && before.dtype === after.dtype) return after;
    return refuse(
      sameShape(before.shape, after.shape) ? "DTYPE" : "SHAPE",
      `${name} must keep its dtype and shape, but the body turns ${formatType(before)} into ${formatType(after)}`,
    );
  });
}

/**
 * A loop over the first axis of `sequences`, as in JAX. `body` gets the carry and one item of each sequence, and returns
 * `[next carry, output]`. The result is `[last carry, stacked outputs]`. Each of these is a tensor, or several nested in
 * objects and arrays, or null.
 *
 * The body is built and planned once, however long the loop is. It may capture tensors, which get their gradients, and
 * write to variables, as `dropout` does.
 */
export function scan<Carry, Sequences, Output>(
  body: (carry: Nested<Carry>, item: Nested<Sequences>) => readonly [Nested<Carry>, Output & NoInfer<Tensors<Output>>],
  initial: Carry & NoInfer<Tensors<Carry>>,
  sequences: Sequences & NoInfer<Tensors<Sequences>>,
  options: ScanOptions = {},
): [Nested<Carry>, Nested<Output>] {
  return asOp("scan", () => {
    if (typeof body !== "function") refuse("ARGUMENT", `the body must be a function, not ${describeValue(body)}`);
    const { reverse = false, length } = checkOptions(options, ["reverse", "length"]);
    const [first, items] = [flatten(initial, "carry"), flatten(sequences, "sequence")];
    const attrs = { length: lengthOf(items, length), reverse: checkFlag("reverse", reverse) };
    return loop(body as (carry: unknown, item: unknown) => unknown, first, items, attrs, []);
  }) as [Nested<Carry>, Nested<Output>];
}

/** Which variables a body writes shows only once it has been built. It is then built again, with those as carries. */
function loop(
  body: (carry: unknown, item: unknown) => unknown,
  first: Flat,
  sequences: Flat,
  attrs: LoopAttrs,
  variables: readonly VariableHandle[],
): [unknown, unknown] {
  const count = first.nodes.length;
  const latest = (variable: VariableHandle): Node => versionsOf(variable).at(-1) as Node;
  let output = flatten(null, "output");
  const step = (carries: Node[], items: Node[]): { carries: Node[]; outputs: readonly Node[] } => {
    for (const [i, variable] of variables.entries()) recordWrite(variable, carries[count + i], true);
    const result = asOp(undefined, () => body(nest(first, carries), nest(sequences, items)));
    if (!Array.isArray(result) || result.length !== 2) {
      const given = Array.isArray(result) ? `an array of ${result.length}` : describeValue(result);
      refuse("ARGUMENT", `the body must return [carry, output], with null for no output, not ${given}`);
    }
    output = flatten(result[1], "output");
    return { carries: [...nextCarries(first, result[0]), ...variables.map(latest)], outputs: output.nodes };
  };
  const initial = [...first.nodes, ...variables.map(latest)];
  const { result, written } = takeWrites(() => scanNodes(initial, sequences.nodes, step, attrs));
  if (written.size > variables.length) {
    if (variables.length > 0)
      refuse("USAGE", "the body writes to a new variable each time it is called; make variables and layers outside it");
    return loop(body, first, sequences, attrs, [...written.keys()]);
  }

  for (const [i, variable] of variables.entries())
    recordWrite(variable, result.carries[count + i], written.get(variable) as boolean);
  // An output that is just the item is its sequence, but must have a gradient of its own.
  const stacked = result.outputs.map((node) => build("scan", () => alias(node)).node);
  return [nest(first, result.carries), nest(output, stacked)];
}
