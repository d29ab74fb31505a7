// The primitive behind every linear recurrence, and the primitive for its gradient. Each head has a state S of
// [valueSize, keySize], which each token decays by columns, updates and reads:
//
//   linear      S = S * decay + v k^T                           output = S q
//   rwkv6       the same                                        output = S q, before the update
//   delta       S = S * decay, and S += beta (v - S k) k^T      output = S q
//   rwkv7       S = S * decay + v k^T + (S a) b^T               output = S q
//   selective   S = S * exp(steps * rates) + v k^T              output = S q
//
// CPU backends have fused kernels for f32. The same recurrence on `scan` serves for f64, the GPU and second derivatives.
import { elementCount } from "../dtypes/layout.js";
import type { Shape } from "../graph/layout.js";
import { apply, type Node, type Op, type OpCost } from "../graph/node.js";
import { gradientThrough } from "./autograd.js";
import { add, exp, mul, sub } from "./elementwise.js";
import {
  gradientShapes,
  INPUTS,
  type Inputs,
  named,
  type RecurrenceForm,
  referenceGradient,
  referenceRecurrence,
} from "./linear-recurrence-reference.js";
import { concat } from "./rearrange.js";
import { sum } from "./reduce.js";
import { scan } from "./scan.js";
import { slice } from "./strided.js";
import { expand, flatten, full, reshape, squeeze, transpose, unsqueeze } from "./views.js";

export interface RecurrenceAttrs {
  readonly form: RecurrenceForm;
  /** With both, the node is a vector: the final state, and then the output. */
  readonly results: "state" | "output" | "both";
}

export interface RecurrenceResult {
  /** `[batch, tokens, heads, valueSize]` */
  readonly output: Node;
  /** `[batch, heads, valueSize, keySize]` */
  readonly state: Node;
}

const donateOp: Op<undefined> = { name: "donate", kind: "view", infer: ([x]) => x };

/** Marks a state that a recurrence is to overwrite, as JAX's buffer donation does. No gradient flows through. */
export const donate = (state: Node): Node => apply(donateOp, [state]);

const isDonated = (x: Node): boolean => x.op === donateOp || (x.op.kind === "view" && isDonated(x.inputs[0]));

/** The caller has given the inputs one dtype, and the shapes that `Inputs` lists. None is empty. */
export function linearRecurrence(form: RecurrenceForm, given: Inputs<Node>): RecurrenceResult {
  const inputs = INPUTS[form].map((name) => given[name] as Node);
  if (given.values.shape[1] === 1 || isDonated(given.state)) {
    // Decoding is bound by memory. Apart from the output, the new state can overwrite the old, even in a variable.
    // Where that need not wait for the commit phase, one kernel computes both (plan/companions.ts).
    const output = apply(recurrenceOp, inputs, { form, results: "output" });
    return { output, state: apply(recurrenceUpdateOp, inputs, { form, results: "state" }) };
  }
  const packed = apply(recurrenceOp, inputs, { form, results: "both" });
  const [state, output] = unpack(packed, [given.state.shape, given.values.shape]);
  return { output, state };
}

export const recurrenceOp: Op<RecurrenceAttrs> = {
  name: "recurrence",
  kind: "opaque",
  infer(inputs, { form, results }) {
    const { state, values } = named(form, inputs);
    const shape = { state: state.shape, output: values.shape, both: [state.size + values.size] }[results];
    return { dtype: state.dtype, shape };
  },
  cost: ({ inputs, attrs }) => costOf(attrs.form, inputs, 1),
  gradient(g, { inputs, attrs: { form, results } }) {
    const { state, values } = named(form, inputs);
    const zeros = ({ shape }: Node): Node => full(shape, 0, g.dtype);
    const seeds =
      results === "both"
        ? unpack(g, [state.shape, values.shape])
        : [results === "state" ? g : zeros(state), results === "output" ? g : zeros(values)];
    const gradients = unpack(apply(recurrenceGradientOp, [...inputs, ...seeds], form), gradientShapes(form, inputs));
    return gradients.map((gradient, i) => (isPerGroup(form, i) ? sumGroups(gradient, inputs[i].shape[2]) : gradient));
  },
  reference(out, inputs, { form, results }) {
    const { state, output } = referenceRecurrence(form, inputs, out.dtype);
    out.write(results === "both" ? joined([state, output]) : { state, output }[results]);
  },
};

/** Gives the final state alone, in the memory of the initial one. */
export const recurrenceUpdateOp: Op<RecurrenceAttrs> = {
  ...recurrenceOp,
  updates: true,
  infallible: true,
  // By now the initial state is in `out`, and its own memory may have been reused.
  reference: (out, inputs, attrs) => recurrenceOp.reference?.(out, inputs.with(0, out), attrs),
};

/**
 * Takes a recurrence's inputs, and then the gradients of its final state and of its output. Gives one vector, with each
 * input's gradient in turn, in `gradientShapes`.
 */
export const recurrenceGradientOp: Op<RecurrenceForm> = {
  name: "recurrenceGradient",
  kind: "opaque",
  infer: (inputs, form) => ({
    dtype: inputs[0].dtype,
    shape: [gradientShapes(form, inputs).reduce((size, shape) => size + elementCount(shape), 0)],
  }),
  cost: ({ inputs, attrs }) => costOf(attrs, inputs, 2),
  gradient: (g, { inputs, attrs }) => gradientThrough(g, inputs, (aliases) => gradientByScan(attrs, aliases)),
  reference: (out, inputs, form) => out.write(joined(referenceGradient(form, inputs))),
};

/** Rewrites any of these primitives on `scan`, for a backend or a dtype that has no kernel. */
export function recurrenceByScan(node: Node): Node {
  if (node.is(recurrenceGradientOp)) return gradientByScan(node.attrs, node.inputs);
  const { form, results } = node.attrs as RecurrenceAttrs;
  const scanned = scanTokens(form, node.inputs);
  return results === "both" ? pack([scanned.state, scanned.output]) : scanned[results];
}

function costOf(form: RecurrenceForm, inputs: readonly Node[], passes: number): OpCost {
  const { state, values } = named(form, inputs);
  const perElement = { linear: 5, rwkv6: 5, delta: 7, rwkv7: 9, selective: 7 }[form];
  return { flops: passes * perElement * values.size * state.shape[3] };
}

function pack(parts: readonly Node[]): Node {
  const vectors = parts.map((part) => flatten(part));
  return concat(vectors, 0);
}

export function unpack(packed: Node, shapes: readonly Shape[]): Node[] {
  let end = 0;
  return shapes.map((shape) => {
    const start = end;
    end += elementCount(shape);
    return reshape(slice(packed, 0, start, end), shape);
  });
}

function joined(parts: readonly Float64Array[]): Float64Array {
  const all = new Float64Array(parts.reduce((length, part) => length + part.length, 0));
  let start = 0;
  for (const part of parts) {
    all.set(part, start);
    start += part.length;
  }
  return all;
}

const isPerGroup = (form: RecurrenceForm, input: number): boolean => ["queries", "keys"].includes(INPUTS[form][input]);

function sumGroups(x: Node, groups: number): Node {
  const heads = x.shape[2];
  return heads === groups ? x : sum(reshape(x, x.shape.toSpliced(2, 1, groups, heads / groups)), 3);
}

/** Gives each head its group's queries or keys. */
export function repeatGroups(x: Node, heads: number): Node {
  const groups = x.shape[2];
  if (groups === heads) return x;
  return reshape(expand(unsqueeze(x, 3), x.shape.toSpliced(3, 0, heads / groups)), x.shape.with(2, heads));
}

/** The state times a row, as a column. */
const matvec = (state: Node, row: Node): Node => sum(mul(state, row), -1, true);
const addOuter = (state: Node, column: Node, row: Node): Node => add(state, mul(column, row));

/** One token. Its inputs broadcast against the state: as columns if they have a number for each value, or as rows. */
function step(form: RecurrenceForm, token: Required<Inputs<Node>>): RecurrenceResult {
  const { state: previous, queries, keys, values } = token;
  let state = mul(previous, form === "selective" ? exp(mul(token.steps, token.rates)) : token.decay);
  state = addOuter(state, form === "delta" ? mul(sub(values, matvec(state, keys)), token.beta) : values, keys);
  if (form === "rwkv7") state = addOuter(state, matvec(previous, token.a), token.b);
  return { state, output: matvec(form === "rwkv6" ? previous : state, queries) };
}

function scanTokens(form: RecurrenceForm, inputs: readonly Node[]): RecurrenceResult {
  const given = named(form, inputs);
  const [, tokens, heads] = given.values.shape;
  const names = INPUTS[form].filter((name) => name !== "state" && name !== "rates");
  const sequences = names.map((name) => {
    const isColumn = name === "values" || name === "beta" || name === "steps";
    return transpose(unsqueeze(repeatGroups(given[name], heads), isColumn ? -1 : -2), 0, 1);
  });
  const { carries, outputs } = scan(
    [given.state],
    sequences,
    ([state], items) => {
      const next = step(form, { ...given, ...Object.fromEntries(names.map((name, i) => [name, items[i]])), state });
      return { carries: [next.state], outputs: [squeeze(next.output, -1)] };
    },
    { length: tokens, reverse: false },
  );
  return { state: carries[0], output: transpose(outputs[0], 0, 1) };
}

function gradientByScan(form: RecurrenceForm, inputs: readonly Node[]): Node {
  const shapes = gradientShapes(form, inputs);
  const expanded = shapes.map((shape, i) =>
    isPerGroup(form, i) ? repeatGroups(inputs[i], shape[2]) : expand(inputs[i], shape),
  );
  const gradients = gradientThrough(pack(inputs.slice(-2)), expanded, (aliases) => {
    const { state, output } = scanTokens(form, aliases);
    return pack([state, output]);
  });
  return pack(gradients as Node[]);
}
