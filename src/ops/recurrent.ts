// Linear recurrences: gated linear attention, the gated delta rule, RWKV and Mamba's selective scan. Each checks its
// operands, and gives them the shapes that the primitive in linear-recurrence.ts takes.
import { refuse } from "../base/errors.js";
import { broadcastsTo, formatShape, padShape, type Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { accumulator, cast } from "./cast.js";
import { checkReal } from "./checks.js";
import { add, exp, mul } from "./elementwise.js";
import { linearRecurrence, type RecurrenceResult, repeatGroups } from "./linear-recurrence.js";
import type { Inputs, RecurrenceForm } from "./linear-recurrence-reference.js";
import { sum } from "./reduce.js";
import { expand, full, reshape, unsqueeze } from "./views.js";

export interface Recurrence {
  /** `[batch, tokens, heads, keySize]`. Each query and key head may serve a group of adjacent value heads. */
  readonly queries: Node;
  readonly keys: Node;
  /** `[batch, tokens, heads, valueSize]` */
  readonly values: Node;
  /** The factor for each column of the state. */
  readonly decay: Node;
  /** `[batch, heads, valueSize, keySize]`; zeros by default. */
  readonly state?: Node;
}

export function gatedLinearAttention(operands: Recurrence): RecurrenceResult {
  return recur("linear", checkInputs(operands));
}

export function rwkv6(operands: Recurrence, bonus: Node): RecurrenceResult {
  const inputs = checkInputs(operands);
  const weights = perKey("bonus", bonus, inputs);
  const [queries, keys] = [inputs.queries, inputs.keys].map((x) => repeatGroups(x, inputs.values.shape[2]));
  const dtype = accumulator(weights.dtype, inputs.state.dtype);
  const { output, state } = recur("rwkv6", { ...inputs, state: cast(inputs.state, dtype) });
  // A token's own value reaches its output without passing through the state.
  return { output: add(output, mul(inputs.values, sum(mul(mul(keys, weights), queries), -1, true))), state };
}

export function rwkv7(operands: Recurrence, a: Node, b: Node): RecurrenceResult {
  const inputs = checkInputs(operands);
  return recur("rwkv7", { ...inputs, a: perKey("a", a, inputs), b: perKey("b", b, inputs) });
}

/** `beta` is `[batch, tokens, heads]`. */
export function gatedDeltaRule(operands: Recurrence, beta: Node): RecurrenceResult {
  const rates = perHead("beta", beta, operands.values);
  return recur("delta", { ...checkInputs(operands), beta: rates });
}

export interface StateSpace {
  readonly x: Node;
  readonly dt: Node;
  readonly a: Node;
  readonly b: Node;
  readonly c: Node;
  readonly state?: Node;
}

/** Mamba's selective scan is gated linear attention with Q = C, K = B, V = x * dt and decay = exp(dt * A). */
export function selectiveScan({ x, dt, a, b, c, state }: StateSpace): RecurrenceResult {
  const [batch, tokens, heads, headSize] = checkSequence("x", x);
  const rates = checkOperand("a", a, "[heads, stateSize]", [heads, checkSequence("b", b)[3]]);
  checkSequence("c", c);
  const steps = perHead("dt", dt, x);
  const inputs = checkInputs({ queries: c, keys: b, values: mul(x, steps), decay: exp(mul(steps, rates)), state });
  // The decay is stored only if it is no larger than x. Otherwise the kernel computes it.
  if (rates.shape[1] <= headSize || inputs.values.size === 0) return recur("linear", inputs);

  const { queries, keys, values } = inputs;
  const joined = headsToJoin(heads / queries.shape[2], heads / keys.shape[2], headSize);
  const rows = [heads / joined, joined * headSize];
  const likeValues = (y: Node): Node => reshape(expand(y, x.shape), [batch, tokens, ...rows]);
  const likeState = (y: Node): Node => reshape(expand(y, inputs.state.shape), [batch, ...rows, rates.shape[1]]);
  const result = recur("selective", {
    state: likeState(inputs.state),
    queries,
    keys,
    values: likeValues(values),
    steps: likeValues(steps),
    rates: likeState(unsqueeze(rates, 1)),
  });
  return { output: reshape(result.output, x.shape), state: reshape(result.state, inputs.state.shape) };
}

/** Enough rows to fill the kernel's blocks, while leaving it many heads to share among threads. */
const JOINED_ROWS = 64;

/** Mamba's heads have one row each. Adjacent ones that share their queries and keys can be the rows of one head. */
function headsToJoin(perQuery: number, perKey: number, headSize: number): number {
  let joined = 1;
  for (let count = 2; count <= perKey && joined * headSize < JOINED_ROWS; count++) {
    if (perQuery % count === 0 && perKey % count === 0) joined = count;
  }
  return joined;
}

/** Promotes the inputs to one dtype. */
function recur(form: RecurrenceForm, given: Inputs<Node>): RecurrenceResult {
  const dtype = accumulator(...Object.values(given).map((x) => x.dtype));
  const promoted = Object.entries(given).map(([name, x]) => [name, cast(x, dtype)]);
  const inputs: Inputs<Node> = Object.fromEntries(promoted);
  const { state, values } = inputs;
  if (state.size === 0 || values.size === 0) return { output: full(values.shape, 0, dtype), state };
  return linearRecurrence(form, inputs);
}

const PER_KEY = "[batch, tokens, heads, keySize]";

/** Checks the operands that all forms have, and expands them to the shapes of `Inputs`. */
function checkInputs({ queries, keys, values, decay, state }: Recurrence): Inputs<Node> {
  const [batch, tokens, heads, valueSize] = checkSequence("the values", values);
  const keySize = checkSequence("the keys", keys)[3];
  checkSequence("the queries", queries);
  const perGroup = (name: string, x: Node): Node => {
    const shape = [batch, tokens, heads % x.shape[2] === 0 ? x.shape[2] : heads, keySize];
    return expand(checkOperand(name, x, PER_KEY, shape), shape);
  };
  const grouped = { queries: perGroup("the queries", queries), keys: perGroup("the keys", keys) };
  const decays = checkOperand("decay", decay, PER_KEY, [batch, tokens, heads, keySize]);
  const stateShape = [batch, heads, valueSize, keySize];
  return {
    ...grouped,
    decay: expand(decays, [batch, tokens, heads, decays.shape[3]]),
    values: checkOperand("the values", values, "[batch, tokens, heads, valueSize]", values.shape),
    state: state
      ? expand(checkOperand("the state", state, "[batch, heads, valueSize, keySize]", stateShape), stateShape)
      : full(stateShape, 0),
  };
}

function perKey(name: string, x: Node, { values, keys }: Inputs<Node>): Node {
  const shape = values.shape.with(3, keys.shape[3]);
  return expand(checkOperand(name, x, PER_KEY, shape), shape);
}

/** Checks that `x` broadcasts to `shape`, and returns it upcast and padded to that rank. */
function checkOperand(name: string, x: Node, axes: string, shape: Shape): Node {
  checkReal(name, x);
  if (x.rank > shape.length || !broadcastsTo(x.shape, shape)) {
    refuse("SHAPE", `${name} must broadcast to ${axes}, here ${formatShape(shape)}, not be ${formatShape(x.shape)}`);
  }
  return reshape(cast(x, accumulator(x.dtype)), padShape(x.shape, shape.length));
}

function checkSequence(name: string, x: Node): Shape {
  if (x.rank !== 4) refuse("SHAPE", `${name} must be [batch, tokens, heads, size], not ${formatShape(x.shape)}`);
  return x.shape;
}

/** Gives `[batch, tokens, heads, 1]`. */
function perHead(name: string, x: Node, values: Node): Node {
  const shape = checkSequence("the values", values).slice(0, -1);
  return unsqueeze(expand(checkOperand(name, x, "[batch, tokens, heads]", shape), shape), -1);
}
