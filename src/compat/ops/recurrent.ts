// ggml.h: state-space and linear-attention recurrences (Mamba, RWKV, GLA, gated DeltaNet). As in C, each scan returns
// one tensor: the outputs, followed by the final states.
import { checkInteger, checkNumber } from "../../base/checks.js";
import { refuse } from "../../base/errors.js";
import type { Node } from "../../graph/node.js";
import { softplus } from "../../ops/activations.js";
import { exp, mul } from "../../ops/elementwise.js";
import { shortConvolution } from "../../ops/ggml-extras.js";
import { takeRows } from "../../ops/indexing.js";
import type { RecurrenceResult } from "../../ops/linear-recurrence.js";
import { concat } from "../../ops/rearrange.js";
import { gatedDeltaRule, gatedLinearAttention, rwkv6, rwkv7, selectiveScan } from "../../ops/recurrent.js";
import { slice } from "../../ops/strided.js";
import { flatten, full, reshape, transpose } from "../../ops/views.js";
import {
  GGML_OP_GATED_DELTA_NET,
  GGML_OP_GATED_LINEAR_ATTN,
  GGML_OP_RWKV_WKV6,
  GGML_OP_RWKV_WKV7,
  GGML_OP_SSM_CONV,
  GGML_OP_SSM_SCAN,
} from "../constants.js";
import { buildOp, type GgmlContext } from "../core/builder.js";
import type { GgmlTensor } from "../core/tensor.js";
import { expectShape, repeatAxis } from "./operands.js";

export function ggml_ssm_conv(ctx: GgmlContext, sx: GgmlTensor, c: GgmlTensor): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_ssm_conv",
    op: GGML_OP_SSM_CONV,
    src: [sx, c],
    lower([sx, c]) {
      const [, batch, channels, length] = sx.shape;
      const taps = c.shape[3];
      if (length < taps - 1) refuse("SHAPE", `${taps} taps need rows of at least ${taps - 1} in sx, not ${length}`);
      return transpose(
        shortConvolution(expectShape("sx", sx, [batch, channels, length]), expectShape("c", c, [channels, taps])),
      );
    },
  });
}

export function ggml_ssm_scan(
  ctx: GgmlContext,
  s: GgmlTensor,
  x: GgmlTensor,
  dt: GgmlTensor,
  A: GgmlTensor,
  B: GgmlTensor,
  C: GgmlTensor,
  ids: GgmlTensor,
  K: number,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_ssm_scan",
    op: GGML_OP_SSM_SCAN,
    src: [s, x, dt, A, B, C, ids],
    params: K,
    lower([s, x, dt, a, b, c, ids], slots) {
      const [batch, tokens, heads, size] = x.shape;
      const stateShape = [heads, size, b.shape[3]];
      const stored = flatten(expectShape("s", s, [s.shape[0], ...stateShape]), 1);
      const sequences = {
        x,
        dt: softplus(expectShape("dt", dt, [batch, tokens, heads])),
        b,
        c: expectShape("C", c, b.shape),
      };
      const rates = expectShape("A", a, [heads, a.shape[3]]);
      const initial = reshape(takeRows(stored, expectShape("ids", ids, [batch])), [batch, ...stateShape]);
      return packResult(
        withSnapshots(sequences, tokens, initial, slots, (part, state) => selectiveScan({ ...part, a: rates, state })),
      );
    },
  });
}

export function ggml_rwkv_wkv6(
  ctx: GgmlContext,
  k: GgmlTensor,
  v: GgmlTensor,
  r: GgmlTensor,
  tf: GgmlTensor,
  td: GgmlTensor,
  state: GgmlTensor,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_rwkv_wkv6",
    op: GGML_OP_RWKV_WKV6,
    src: [k, v, r, tf, td, state],
    lower([keys, values, queries, bonus, decay, initial]) {
      const operands = splitSequences(initial, { keys, values, queries, decay });
      return withTransposedState(operands.state, (state) =>
        rwkv6({ ...operands, state }, reshape(bonus, keys.shape.slice(2))),
      );
    },
  });
}

export function ggml_gated_linear_attn(
  ctx: GgmlContext,
  k: GgmlTensor,
  v: GgmlTensor,
  q: GgmlTensor,
  g: GgmlTensor,
  state: GgmlTensor,
  scale: number,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_gated_linear_attn",
    op: GGML_OP_GATED_LINEAR_ATTN,
    src: [k, v, q, g, state],
    params: scale,
    lower([keys, values, q, decay, initial], scale) {
      const operands = splitSequences(initial, { keys, values, queries: mul(q, checkNumber("scale", scale)), decay });
      return withTransposedState(operands.state, (state) => gatedLinearAttention({ ...operands, state }));
    },
  });
}

export function ggml_rwkv_wkv7(
  ctx: GgmlContext,
  r: GgmlTensor,
  w: GgmlTensor,
  k: GgmlTensor,
  v: GgmlTensor,
  a: GgmlTensor,
  b: GgmlTensor,
  state: GgmlTensor,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_rwkv_wkv7",
    op: GGML_OP_RWKV_WKV7,
    src: [r, w, k, v, a, b, state],
    lower([queries, decay, keys, values, a, b, initial]) {
      const operands = splitSequences(initial, { keys, values, queries, decay, a, b });
      const { output, state } = rwkv7(operands, operands.a, operands.b);
      return packResultRows({ output, states: [state] });
    },
  });
}

export function ggml_gated_delta_net(
  ctx: GgmlContext,
  q: GgmlTensor,
  k: GgmlTensor,
  v: GgmlTensor,
  g: GgmlTensor,
  beta: GgmlTensor,
  state: GgmlTensor,
  K: number,
): GgmlTensor {
  return buildOp(ctx, {
    name: "ggml_gated_delta_net",
    op: GGML_OP_GATED_DELTA_NET,
    src: [q, k, v, g, beta, state],
    params: K,
    lower([q, k, values, g, beta, state], slots) {
      const [batch, tokens, heads, size] = values.shape;
      const repeatHeads = (name: string, x: Node): Node =>
        expectShape(
          name,
          repeatAxis(name, repeatAxis(name, x, 0, batch, "interleave"), 2, heads, "tile"),
          values.shape,
        );
      const sequences = {
        queries: mul(repeatHeads("q", q), 1 / Math.sqrt(size)),
        keys: repeatHeads("k", k),
        values,
        decay: exp(g),
        beta: flatten(expectShape("beta", beta, [batch, tokens, heads, 1]), 2),
      };
      const initial = expectShape("state", state, [batch, heads, size, size]);
      return packResultRows(
        withSnapshots(sequences, tokens, initial, slots, (part, state) =>
          gatedDeltaRule({ ...part, state }, part.beta),
        ),
        slots,
      );
    },
  });
}

interface Snapshots {
  readonly output: Node;
  /** The state after each of the last tokens, latest first. */
  readonly states: readonly Node[];
}

/** Keeps the last `slots` states, by feeding the last tokens one at a time. Slots before the initial state are zeros. */
function withSnapshots<Name extends string>(
  sequences: Record<Name, Node>,
  tokens: number,
  initial: Node,
  slots: number,
  run: (part: Record<Name, Node>, state: Node) => RecurrenceResult,
): Snapshots {
  const singles = Math.min(checkInteger("K", slots, 1) - 1, tokens);
  const outputs: Node[] = [];
  const states: Node[] = [];
  for (let start = 0, end = tokens - singles; end <= tokens; start = end++) {
    // An operand that is broadcast over the tokens, or that does not fit them, is left for `run` to judge.
    const cut = (x: Node): Node => (x.shape[1] === tokens ? slice(x, 1, start, end) : x);
    const part = Object.fromEntries(Object.entries<Node>(sequences).map(([name, x]) => [name, cut(x)]));
    const { output, state } = run(part as Record<Name, Node>, states.at(0) ?? initial);
    outputs.push(output);
    states.unshift(state);
  }
  const unused = full([slots - states.length, ...initial.shape], 0);
  return { output: singles === 0 ? outputs[0] : concat(outputs, 1), states: [...states, unused] };
}

function packResult({ output, states }: Snapshots): Node {
  const parts = [output, ...states].map((part) => flatten(part));
  return concat(parts, 0);
}

/** As `packResult`, with a row for each token's heads. */
function packResultRows(snapshots: Snapshots, slots = 1): Node {
  const [batch, tokens, heads, size] = snapshots.output.shape;
  return reshape(packResult(snapshots), [batch * (tokens + slots * size), heads * size]);
}

/** Adds a batch axis, for ops whose sequences are concatenated on one axis, with a row of state for each. */
function splitSequences<Name extends string>(state: Node, sources: Record<Name, Node>): Record<Name | "state", Node> {
  const entries = Object.entries<Node>(sources);
  const [, tokens, heads, size] = entries[0][1].shape;
  const batch = state.shape[2];
  if (tokens % batch !== 0) refuse("SHAPE", `${tokens} tokens do not divide among the state's ${batch} sequences`);
  const split = entries.map(([name, x]) => [
    name,
    reshape(expectShape(name, x, [tokens, heads, size]), [batch, tokens / batch, heads, size]),
  ]);
  return { ...Object.fromEntries(split), state: reshape(state, [batch, heads, size, size]) };
}

/** For ops whose state is `[key, value]`, where the library's is `[value, key]`. */
function withTransposedState(initial: Node, run: (state: Node) => RecurrenceResult): Node {
  const { output, state } = run(transpose(initial));
  return packResultRows({ output, states: [transpose(state)] });
}
