// Linear recurrent layers. A sequence gives the same results whether it is fed whole, or in pieces that pass the state on.
import { checkOptions } from "../base/checks.js";
import type { Node } from "../graph/node.js";
import type { RecurrenceResult } from "../ops/linear-recurrence.js";
import * as recurrent from "../ops/recurrent.js";
import { build, nodeOf, optionalNodeOf, type Tensor } from "./tensor.js";

export interface RecurrentInputs {
  /**
   * `[batch, tokens, heads, keySize]`, already scaled. With fewer heads than the values, each serves a group of
   * adjacent value heads.
   */
  readonly queries: Tensor;
  /** Shaped like the queries. */
  readonly keys: Tensor;
  /** `[batch, tokens, heads, valueSize]` */
  readonly values: Tensor;
  /** The factor (not its logarithm) for each column of the state. It broadcasts to `[batch, tokens, heads, keySize]`. */
  readonly decay: Tensor;
  /** `[batch, heads, valueSize, keySize]`. The default is zeros. */
  readonly state?: Tensor;
}

export interface RecurrentResult {
  /** `[batch, tokens, heads, valueSize]` */
  readonly output: Tensor;
  /** After the last token: `[batch, heads, valueSize, keySize]`. */
  readonly state: Tensor;
}

function buildRecurrence<Name extends string>(
  name: string,
  inputs: Readonly<Record<Name, Tensor> & { state?: Tensor }>,
  required: readonly Name[],
  compose: (nodes: Record<Name, Node> & { state?: Node }) => RecurrenceResult,
): RecurrentResult {
  let state: Node;
  const output = build(name, () => {
    inputs = checkOptions(inputs, [...required, "state"]);
    const nodes = Object.fromEntries(required.map((key) => [key, nodeOf(inputs[key], key)])) as Record<Name, Node>;
    const scanned = compose({ ...nodes, state: optionalNodeOf(inputs.state, "state") });
    state = scanned.state;
    return scanned.output;
  });
  return { output, state: build(name, () => state) };
}

const COMMON_INPUTS = ["queries", "keys", "values", "decay"] as const;

/** For each token and head: `S = S * decay + outer(v, k)`, and the output is `S q`. */
export function gatedLinearAttention(inputs: RecurrentInputs): RecurrentResult {
  return buildRecurrence("gatedLinearAttention", inputs, COMMON_INPUTS, recurrent.gatedLinearAttention);
}

/** `S = S * decay`, then `S += beta * outer(v - S k, k)`, and the output is `S q`. `beta` is `[batch, tokens, heads]`. */
export function gatedDeltaRule(inputs: RecurrentInputs & { readonly beta: Tensor }): RecurrentResult {
  return buildRecurrence("gatedDeltaRule", inputs, [...COMMON_INPUTS, "beta"], (nodes) =>
    recurrent.gatedDeltaRule(nodes, nodes.beta),
  );
}

/**
 * The output is `(S + outer(v, k * bonus)) q`, and then `S = S * decay + outer(v, k)`. The queries are RWKV's
 * receptance, and `bonus` is `[heads, keySize]`.
 */
export function rwkv6(inputs: RecurrentInputs & { readonly bonus: Tensor }): RecurrentResult {
  return buildRecurrence("rwkv6", inputs, [...COMMON_INPUTS, "bonus"], (nodes) => recurrent.rwkv6(nodes, nodes.bonus));
}

/** `S = S * decay + outer(S a, b) + outer(v, k)`, and the output is `S q`. `a` and `b` broadcast as `decay` does. */
export function rwkv7(inputs: RecurrentInputs & { readonly a: Tensor; readonly b: Tensor }): RecurrentResult {
  return buildRecurrence("rwkv7", inputs, [...COMMON_INPUTS, "a", "b"], (nodes) =>
    recurrent.rwkv7(nodes, nodes.a, nodes.b),
  );
}

export interface SelectiveScanInputs {
  /** `[batch, tokens, heads, headSize]` */
  readonly x: Tensor;
  /** Step sizes, after any softplus: `[batch, tokens, heads]`. */
  readonly dt: Tensor;
  /** `[heads, stateSize]` in Mamba, and `[heads, 1]` in Mamba-2. */
  readonly a: Tensor;
  /** `[batch, tokens, groups, stateSize]`. Each group serves adjacent heads. */
  readonly b: Tensor;
  /** Shaped like `b`. */
  readonly c: Tensor;
  /** `[batch, heads, headSize, stateSize]`. The default is zeros. */
  readonly state?: Tensor;
}

/** Mamba's state-space scan: `S = S * exp(dt * a) + outer(dt * x, b)`, and the output is `S c`. */
export function selectiveScan(inputs: SelectiveScanInputs): RecurrentResult {
  return buildRecurrence("selectiveScan", inputs, ["x", "dt", "a", "b", "c"], recurrent.selectiveScan);
}
