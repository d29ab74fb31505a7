// The inputs of the linear recurrences, and the reference implementation of their values and gradients. The rows of a
// state never mix, so it takes one row at a time through all the tokens.
import { type DType, elementCount } from "../dtypes/layout.js";
import type { HostView } from "../graph/host-view.js";
import type { Shape } from "../graph/layout.js";

export type RecurrenceForm = "linear" | "rwkv6" | "delta" | "rwkv7" | "selective";

export interface Inputs<T> {
  /** `[batch, heads, valueSize, keySize]` */
  readonly state: T;
  /** `[batch, tokens, groups, keySize]`. Each group serves adjacent heads. */
  readonly queries: T;
  readonly keys: T;
  /** `[batch, tokens, heads, valueSize]` */
  readonly values: T;
  /** `[batch, tokens, heads, keySize or 1]` */
  readonly decay?: T;
  /** `[batch, tokens, heads, 1]` */
  readonly beta?: T;
  /** `[batch, tokens, heads, keySize]` */
  readonly a?: T;
  readonly b?: T;
  /** Shaped like the values, and like the state. */
  readonly steps?: T;
  readonly rates?: T;
}

export type InputName = keyof Inputs<unknown>;

const COMMON = ["state", "queries", "keys", "values"] as const;

/** The order of each form's inputs. */
export const INPUTS: Readonly<Record<RecurrenceForm, readonly InputName[]>> = {
  linear: [...COMMON, "decay"],
  rwkv6: [...COMMON, "decay"],
  delta: [...COMMON, "decay", "beta"],
  rwkv7: [...COMMON, "decay", "a", "b"],
  selective: [...COMMON, "steps", "rates"],
};

/** Only the form's own inputs are there. */
export function named<T>(form: RecurrenceForm, inputs: readonly T[]): Required<Inputs<T>> {
  return Object.fromEntries(INPUTS[form].map((name, i) => [name, inputs[i]])) as Required<Inputs<T>>;
}

const isPerElement = (name: InputName): boolean => name === "state" || name === "rates";
const isPerRow = (name: InputName): boolean => name === "values" || name === "beta" || name === "steps";

/** A gradient is not yet summed over the heads of a group, the keys that share a decay, or the rows that share `beta`. */
export function gradientShapes(form: RecurrenceForm, inputs: readonly { readonly shape: Shape }[]): Shape[] {
  const { state, values } = named(form, inputs);
  const perKey = values.shape.with(3, state.shape[3]);
  return INPUTS[form].map((name) => (isPerElement(name) ? state.shape : isPerRow(name) ? values.shape : perKey));
}

/** Dense values, with the shape of the input `name` or of its gradient. */
interface Table {
  readonly name: InputName;
  readonly shape: Shape;
  readonly data: Float64Array;
}

/** One row of one head's state. */
interface Row {
  readonly item: number;
  readonly head: number;
  readonly heads: number;
  readonly index: number;
}

function* rowsOf([batch, heads, valueSize]: Shape): Generator<Row> {
  for (let item = 0; item < batch; item++)
    for (let head = 0; head < heads; head++)
      for (let index = 0; index < valueSize; index++) yield { item, head, heads, index };
}

/** The part of a table that a row meets at one token: a number for each key, or one for all. It is not a copy. */
function partOf({ name, shape, data }: Table, { item, head, heads, index }: Row, token: number): Float64Array {
  const [second, third] = isPerElement(name) ? [head, index] : [token, Math.floor((head * shape[2]) / heads)];
  const start = ((item * shape[1] + second) * shape[2] + third) * shape[3];
  if (!isPerRow(name)) return data.subarray(start, start + shape[3]);
  return data.subarray(start + (index % shape[3]), start + (index % shape[3]) + 1);
}

const tableOf = (name: InputName, view: HostView): Table => ({ name, shape: view.shape, data: view.read() });

function dot(x: Float64Array, y: Float64Array): number {
  let total = 0;
  for (let i = 0; i < x.length; i++) total += x[i] * y[i];
  return total;
}

function addScaled(total: Float64Array, x: Float64Array, scale: number): void {
  for (let i = 0; i < x.length; i++) total[i] += scale * x[i];
}

type Parts = Required<Inputs<Float64Array>>;

function partsOf(form: RecurrenceForm, tables: readonly Table[], row: Row, token: number): Parts {
  const parts = tables.map((table) => partOf(table, row, token));
  return named(form, parts);
}

/** What one token did to one row. */
interface Transition {
  readonly token: Parts;
  readonly previous: Float64Array;
  readonly decay: Float64Array;
  readonly decayed: Float64Array;
  readonly recalled: number;
  readonly written: number;
  readonly next: Float64Array;
}

function transition(form: RecurrenceForm, token: Parts, previous: Float64Array): Transition {
  const decay = previous.map((_, i) =>
    form === "selective" ? Math.exp(token.steps[0] * token.rates[i]) : token.decay[i % token.decay.length],
  );
  const decayed = previous.map((x, i) => x * decay[i]);
  const recalled = form === "delta" ? dot(decayed, token.keys) : form === "rwkv7" ? dot(previous, token.a) : 0;
  const written = form === "delta" ? token.beta[0] * (token.values[0] - recalled) : token.values[0];
  const next = decayed.slice();
  addScaled(next, token.keys, written);
  if (form === "rwkv7") addScaled(next, token.b, recalled);
  return { token, previous, decay, decayed, recalled, written, next };
}

/** The state is rounded to `dtype` after each token, so that a sequence may be cut anywhere. */
export function referenceRecurrence(
  form: RecurrenceForm,
  inputs: readonly HostView[],
  dtype: DType,
): { state: Float64Array; output: Float64Array } {
  const tables = INPUTS[form].map((name, i) => tableOf(name, inputs[i]));
  const { state, values } = named(form, tables);
  const output = { ...values, data: new Float64Array(values.data.length) };
  for (const row of rowsOf(state.shape)) {
    const current = partOf(state, row, 0);
    for (let t = 0; t < values.shape[1]; t++) {
      const { token, next } = transition(form, partsOf(form, tables, row, t), current);
      partOf(output, row, t)[0] = dot(form === "rwkv6" ? current : next, token.queries);
      current.set(dtype === "f32" ? Float32Array.from(next) : next);
    }
  }
  return { state: state.data, output: output.data };
}

/** The inputs end with the gradients of the final state and of the output. */
export function referenceGradient(form: RecurrenceForm, inputs: readonly HostView[]): Float64Array[] {
  const tables = INPUTS[form].map((name, i) => tableOf(name, inputs[i]));
  const [dFinal, dOutputs] = [tableOf("state", inputs[tables.length]), tableOf("values", inputs[tables.length + 1])];
  const gradients = gradientShapes(form, inputs).map(
    (shape, i): Table => ({ name: tables[i].name, shape, data: new Float64Array(elementCount(shape)) }),
  );
  for (const row of rowsOf(dFinal.shape)) {
    const history: Transition[] = [];
    for (let t = 0; t < dOutputs.shape[1]; t++) {
      const parts = partsOf(form, tables, row, t);
      history.push(transition(form, parts, history.at(-1)?.next ?? parts.state));
    }
    partOf(gradients[0], row, 0).set(partOf(dFinal, row, 0));
    for (let t = history.length - 1; t >= 0; t--) {
      reverseTransition(form, history[t], partOf(dOutputs, row, t)[0], partsOf(form, gradients, row, t));
    }
  }
  return gradients.map(({ data }) => data);
}

/** Adds to the token's gradients `d`, and moves `d.state` from after the token to before it. */
function reverseTransition(form: RecurrenceForm, forward: Transition, dOutput: number, d: Parts): void {
  const { token, previous, decay, decayed, recalled, written, next } = forward;
  const g = d.state;
  addScaled(d.queries, form === "rwkv6" ? previous : next, dOutput);
  if (form !== "rwkv6") addScaled(g, token.queries, dOutput);
  const dWritten = dot(g, token.keys);
  const dRecalled = form === "rwkv7" ? dot(g, token.b) : 0;
  addScaled(d.keys, g, written);
  d.values[0] = form === "delta" ? token.beta[0] * dWritten : dWritten;
  if (form === "delta") {
    d.beta[0] = dWritten * (token.values[0] - recalled);
    addScaled(d.keys, decayed, -d.values[0]);
    addScaled(g, token.keys, -d.values[0]);
  }
  if (form === "rwkv7") {
    addScaled(d.b, g, recalled);
    addScaled(d.a, previous, dRecalled);
  }
  for (let i = 0; i < g.length; i++) {
    if (form === "selective") {
      d.steps[0] += g[i] * decayed[i] * token.rates[i];
      d.rates[i] += g[i] * decayed[i] * token.steps[0];
    } else d.decay[i] += g[i] * previous[i];
    g[i] *= decay[i];
  }
  if (form === "rwkv6") addScaled(g, token.queries, dOutput);
  if (form === "rwkv7") addScaled(g, token.a, dRecalled);
}
