// Linear recurrences: gated linear attention, the gated delta rule, RWKV and Mamba's selective scan. Each head has a
// state matrix [valueSize, keySize], which each token decays, updates and reads. The scan is unrolled over the tokens.
import { refuse } from "../base/errors.js";
import { broadcastsTo, formatShape, padShape, type Shape } from "../graph/layout.js";
import type { Node } from "../graph/node.js";
import { accumulator, cast } from "./cast.js";
import { checkReal } from "./checks.js";
import { add, exp, mul, sub } from "./elementwise.js";
import { concat } from "./rearrange.js";
import { sum } from "./reduce.js";
import { slice } from "./strided.js";
import { expand, full, reshape, squeeze, unsqueeze, withGradient } from "./views.js";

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

export function gatedLinearAttention(operands: Recurrence): ScanResult {
  return scanTokens(operands, {}, (previous, { query, key, value, decay }) => {
    const state = addOuter(mul(previous, decay), value, key);
    return { state, output: matvec(state, query) };
  });
}

export function rwkv6(operands: Recurrence, bonus: Node): ScanResult {
  return scanTokens(operands, { bonus }, (previous, { query, key, value, decay, extras: [bonus] }) => ({
    output: matvec(addOuter(previous, value, mul(key, bonus)), query),
    state: addOuter(mul(previous, decay), value, key),
  }));
}

export function rwkv7(operands: Recurrence, a: Node, b: Node): ScanResult {
  return scanTokens(operands, { a, b }, (previous, { query, key, value, decay, extras: [a, b] }) => {
    const recalled = matvec(previous, a);
    const state = addOuter(addOuter(mul(previous, decay), value, key), recalled, b);
    return { state, output: matvec(state, query) };
  });
}

/** `beta` is `[batch, tokens, heads]`. */
export function gatedDeltaRule(operands: Recurrence, beta: Node): ScanResult {
  const rates = unsqueeze(perHead("beta", beta, operands.values), -1);
  return scanTokens(operands, { rates }, (previous, { query, key, value, decay, extras: [rate] }) => {
    const decayed = mul(previous, decay);
    const state = addOuter(decayed, mul(sub(value, matvec(decayed, key)), rate), key);
    return { state, output: matvec(state, query) };
  });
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
export function selectiveScan({ x, dt, a, b, c, state }: StateSpace): ScanResult {
  const heads = checkSequence("x", x)[2];
  const rates = checkOperand("a", a, "[heads, stateSize]", [heads, checkSequence("b", b)[3]]);
  checkSequence("c", c);
  const steps = unsqueeze(perHead("dt", dt, x), -1);
  return gatedLinearAttention({ queries: c, keys: b, values: mul(x, steps), decay: exp(mul(steps, rates)), state });
}

/** The state times a vector, as a column. */
const matvec = (state: Node, row: Node): Node => sum(mul(state, row), -1, true);
const addOuter = (state: Node, column: Node, row: Node): Node => add(state, mul(column, row));

const TOKEN_AXIS = 1;
const PER_KEY = "[batch, tokens, heads, keySize]";

/** One token's operands, which broadcast against the state: the value as a column, and the rest as rows. */
interface TokenOperands {
  readonly query: Node;
  readonly key: Node;
  readonly value: Node;
  readonly decay: Node;
  readonly extras: readonly Node[];
}

/** Checks the operands, and scans `step` over the tokens. `extras` have the keys' shape, and errors use their names. */
function scanTokens(
  { queries, keys, values, decay, state }: Recurrence,
  extras: Readonly<Record<string, Node>>,
  step: (state: Node, token: TokenOperands) => { state: Node; output: Node },
): ScanResult {
  const [batch, tokens, heads, valueSize] = checkSequence("the values", values);
  const keySize = checkSequence("the keys", keys)[3];
  checkSequence("the queries", queries);
  const perKey = { "the queries": repeatHeads(queries, heads), "the keys": repeatHeads(keys, heads), decay, ...extras };
  const rows = Object.entries(perKey).map(([name, x]) =>
    checkOperand(name, x, PER_KEY, [batch, tokens, heads, keySize]),
  );
  const columns = checkOperand("the values", values, "[batch, tokens, heads, valueSize]", values.shape);

  const stateShape = [batch, heads, valueSize, keySize];
  const given = state && checkOperand("the state", state, "[batch, heads, valueSize, keySize]", stateShape);
  const dtype = accumulator(...[...rows, columns, given ?? columns].map((x) => x.dtype));
  const initial = given ? expand(cast(given, dtype), stateShape) : full(stateShape, 0, dtype);
  if (tokens === 0) return { output: full(values.shape, 0, dtype), states: [initial] };

  const sequences = [
    unsqueeze(columns, -1),
    ...rows.map((x) => unsqueeze(expand(x, x.shape.with(TOKEN_AXIS, tokens)), -2)),
  ];
  const { output, states } = scan(
    unsqueeze(initial, TOKEN_AXIS),
    sequences,
    TOKEN_AXIS,
    (previous, [value, query, key, decay, ...extras]) => step(previous, { query, key, value, decay, extras }),
  );
  return { output: squeeze(output, -1), states: states.map((each) => squeeze(each, TOKEN_AXIS)) };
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

function perHead(name: string, x: Node, values: Node): Node {
  return checkOperand(name, x, "[batch, tokens, heads]", checkSequence("the values", values).slice(0, -1));
}

function repeatHeads(x: Node, heads: number): Node {
  const groups = x.shape[2];
  if (groups === 1 || heads % groups !== 0) return x;
  return reshape(expand(unsqueeze(x, 3), x.shape.toSpliced(3, 0, heads / groups)), x.shape.with(2, heads));
}

export interface ScanResult {
  /** Every step's output, concatenated along the axis. */
  readonly output: Node;
  /** The initial state, and then the state after each step. */
  readonly states: readonly Node[];
}

/** An unrolled scan along a non-empty axis. Each step's items and output keep that axis, with length 1. */
export function scan(
  initial: Node,
  sequences: readonly Node[],
  axis: number,
  step: (state: Node, items: Node[]) => { state: Node; output: Node },
): ScanResult {
  const slices = sequences.map((sequence) => unbind(sequence, axis));
  const states = [initial];
  const outputs = slices[0].map((_, index) => {
    const items = slices.map((sequence) => sequence[index]);
    const { state, output } = step(states[index], items);
    states.push(state);
    return output;
  });
  // Through concat's own VJP, the backward pass would keep a copy of the whole gradient for each step.
  return { output: withGradient(concat(outputs, axis), outputs, (g) => unbind(g, axis)), states };
}

/** The slices of length 1. A slice's gradient is as large as its source, so halving keeps the total at n log n. */
function unbind(x: Node, axis: number): Node[] {
  const half = Math.floor(x.shape[axis] / 2);
  return half === 0 ? [x] : [slice(x, axis, 0, half), slice(x, axis, half)].flatMap((part) => unbind(part, axis));
}
