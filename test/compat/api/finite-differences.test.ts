// Each gradient against the change in the loss when one element is nudged, through C's functions alone.
import * as g from "ggml-ts/compat";
import { describe, expect, test } from "vitest";
import { backwardOf, gradientIn, parameter } from "./backward.js";
import { context, count, graphOf, newTensor, read, typeNamed } from "./support.js";

type Tensor = g.GgmlTensor;
interface Setup {
  readonly ctx: g.GgmlContext;
  /** Has as many entries as the rank. */
  readonly ne: number[];
  /** A new parameter. */
  x(ne?: number[], range?: "signed" | "positive"): Tensor;
  /** Bytes in one of its elements. */
  readonly size: number;
}
type Build = (setup: Setup) => Tensor;

const NE = [4, 3, 2, 2];
const ALL_RANKS = [1, 2, 3, 4];

/** Values are odd multiples of 1/64, and differ: so they are exact in f16, and no nudge reaches a kink or a tie. */
const NUDGE = 1 / 128;
function spread(length: number, start: number, range: string): number[] {
  return count(length, start).map((i) => (2 * ((i * 37) % 64) + (range === "positive" ? 33 : -63)) / 64);
}

const ids = (ctx: g.GgmlContext, ne: number[], limit: number): Tensor =>
  newTensor(
    ctx,
    ne,
    count(ne.reduce((a, b) => a * b, 1)).map((i) => (i * i) % limit),
    g.GGML_TYPE_I32,
  );
const padded = (ne: number[]): number[] => [0, 1, 2, 3].map((axis) => ne[axis] ?? 1);

const unary =
  (op: typeof g.ggml_neg, range?: "positive"): Build =>
  ({ ctx, ne, x }) =>
    op(ctx, x(ne, range));
const binary =
  (op: typeof g.ggml_add): Build =>
  ({ ctx, ne, x }) =>
    op(ctx, x(), x(ne, "positive"));
const patch =
  (op: typeof g.ggml_acc): Build =>
  ({ ctx, ne, x, size }) => {
    const a = x();
    return op(ctx, a, x(ne.map((extent) => Math.max(extent - 1, 2))), a.nb[1], a.nb[2], a.nb[3], size);
  };
const rope =
  (mode: number): Build =>
  ({ ctx, ne, x }) =>
    g.ggml_rope(ctx, x(), ids(ctx, [ne[2] ?? 1], 7), 4, mode);
const pool =
  (op: number): Build =>
  ({ ctx, x }) =>
    g.ggml_pool_2d(ctx, x(), op, 2, 2, 2, 1, 0, 0);

const CASES: Record<string, Build | [Build, ranks: number[]]> = {
  add: binary(g.ggml_add),
  sub: binary(g.ggml_sub),
  mul: binary(g.ggml_mul),
  div: binary(g.ggml_div),
  "broadcast mul": ({ ctx, x }) => g.ggml_mul(ctx, x(), x([2])),
  add1: ({ ctx, x }) => g.ggml_add1(ctx, x(), x([1])),
  scale: ({ ctx, x }) => g.ggml_scale(ctx, x(), -1.5),
  neg: unary(g.ggml_neg),
  sqr: unary(g.ggml_sqr),
  sqrt: unary(g.ggml_sqrt, "positive"),
  log: unary(g.ggml_log, "positive"),
  exp: unary(g.ggml_exp),
  sin: unary(g.ggml_sin),
  cos: unary(g.ggml_cos),
  abs: unary(g.ggml_abs),
  sgn: unary(g.ggml_sgn),
  step: unary(g.ggml_step),
  relu: unary(g.ggml_relu),
  elu: unary(g.ggml_elu),
  tanh: unary(g.ggml_tanh),
  sigmoid: unary(g.ggml_sigmoid),
  gelu: unary(g.ggml_gelu),
  silu: unary(g.ggml_silu),
  sum: unary(g.ggml_sum),
  sum_rows: unary(g.ggml_sum_rows),
  mean: unary(g.ggml_mean),
  repeat: ({ ctx, ne, x }) =>
    g.ggml_repeat(
      ctx,
      x(),
      newTensor(
        ctx,
        ne.map((extent) => 2 * extent),
      ),
    ),
  repeat_back: ({ ctx, x }) => g.ggml_repeat_back(ctx, x(), newTensor(ctx, [2])),
  mul_mat: ({ ctx, ne, x }) => g.ggml_mul_mat(ctx, x(ne.slice(0, 3)), x()),
  rms_norm: ({ ctx, x }) => g.ggml_rms_norm(ctx, x(), 1e-6),
  cpy: ({ ctx, ne, x }) => g.ggml_cpy(ctx, x(), x(ne.toReversed())),
  reshape: ({ ctx, ne, x }) => g.ggml_reshape(ctx, x(), newTensor(ctx, [2, ...ne.slice(2), 2 * (ne[1] ?? 1)])),
  acc: patch(g.ggml_acc),
  set: patch(g.ggml_set),
  set_1d: ({ ctx, x, size }) => g.ggml_set_1d(ctx, x(), x([2]), size),
  set_2d: [({ ctx, x, size }) => g.ggml_set_2d(ctx, x(), x([2, 2]), 4 * size, size), [2, 3, 4]],
  view_1d: ({ ctx, x, size }) => g.ggml_view_1d(ctx, x(), 2, size),
  "overlapping view_2d": ({ ctx, x, size }) => g.ggml_view_2d(ctx, x(), 2, 2, size, size),
  view_3d: [({ ctx, x, size }) => g.ggml_view_3d(ctx, x(), 2, 2, 2, 4 * size, 12 * size, size), [3, 4]],
  permute: ({ ctx, x }) => g.ggml_cont(ctx, g.ggml_permute(ctx, x(), 2, 0, 3, 1)),
  transpose: unary(g.ggml_transpose),
  get_rows: ({ ctx, ne, x }) => g.ggml_get_rows(ctx, x(), ids(ctx, [4, ...padded(ne).slice(2)], ne[1] ?? 1)),
  diag_mask_zero: ({ ctx, x }) => g.ggml_diag_mask_zero(ctx, x(), 1),
  diag_mask_inf: ({ ctx, x }) => g.ggml_soft_max(ctx, g.ggml_diag_mask_inf(ctx, x(), 1)),
  soft_max: unary(g.ggml_soft_max),
  cross_entropy_loss: ({ ctx, ne, x }) => g.ggml_cross_entropy_loss(ctx, x(), g.ggml_soft_max(ctx, x(ne))),
  rope: rope(g.GGML_ROPE_TYPE_NORMAL),
  "NeoX rope": rope(g.GGML_ROPE_TYPE_NEOX),
  "1-D im2col": [
    ({ ctx, ne, x }) =>
      g.ggml_im2col(ctx, newTensor(ctx, [2, ne[1] ?? 1]), x(), 1, 0, 1, 0, 2, 0, false, g.GGML_TYPE_F32),
    [1, 2, 3],
  ],
  "2-D im2col": [
    ({ ctx, ne, x }) =>
      g.ggml_im2col(ctx, newTensor(ctx, [2, 2, ne[2] ?? 1]), x(), 2, 1, 1, 0, 1, 1, true, g.GGML_TYPE_F32),
    [2, 3, 4],
  ],
  "max pool_2d": [pool(g.GGML_OP_POOL_MAX), [2, 3, 4]],
  "average pool_2d": [pool(g.GGML_OP_POOL_AVG), [2, 3, 4]],
};

/** The gradients for parameters of a type, and a function that estimates them. */
function differentiate(build: Build, rank: number, type: number): { found: number[]; estimate(): number[] } {
  const ctx = context();
  const ne = NE.slice(0, rank);
  const parameters: Tensor[] = [];
  const x: Setup["x"] = (shape = ne, range = "signed") => {
    const values = spread(
      shape.reduce((a, b) => a * b, 1),
      11 * parameters.length,
      range,
    );
    parameters.push(parameter(ctx, shape, values, type));
    return parameters[parameters.length - 1];
  };
  const y = build({ ctx, ne, x, size: g.ggml_type_size(type) });
  const weights = newTensor(
    ctx,
    y.ne,
    count(g.ggml_nelements(y)).map((i) => Math.sin(i * i)),
  );
  const loss = g.ggml_sum(ctx, g.ggml_mul(ctx, g.ggml_cast(ctx, y, g.GGML_TYPE_F32), weights));
  const [forward, backward] = [graphOf(ctx, loss), backwardOf(ctx, loss)];
  g.ggml_graph_reset(backward);
  g.ggml_graph_compute_with_ctx(ctx, backward, 1);

  const lossWith = (tensor: Tensor, i: number, value: number): number => {
    g.ggml_set_f32_1d(tensor, i, value);
    g.ggml_graph_compute_with_ctx(ctx, forward, 1);
    return g.ggml_get_f32_1d(loss, 0);
  };
  const slopes = (tensor: Tensor): number[] =>
    read(tensor).map((value, i) => {
      const change = lossWith(tensor, i, value + NUDGE) - lossWith(tensor, i, value - NUDGE);
      g.ggml_set_f32_1d(tensor, i, value);
      return change / (2 * NUDGE);
    });
  return {
    found: parameters.flatMap((p) => read(gradientIn(backward, p))),
    estimate: () => parameters.flatMap(slopes),
  };
}

function expectNear(actual: number[], expected: number[], limit: number): void {
  expect(actual.length).toBe(expected.length);
  const errors = expected.map((value, i) => Math.abs(actual[i] - value) / Math.max(1, Math.abs(value)));
  expect(Math.max(...errors)).toBeLessThan(limit);
}

describe.each(Object.entries(CASES))("%s", (_, entry) => {
  const [build, ranks] = Array.isArray(entry) ? entry : [entry, ALL_RANKS];
  test.each(ranks)("at rank %i", (rank) => {
    const [single, half] = ["F32", "F16"].map((type) => differentiate(build, rank, typeNamed(type)));
    const slopes = single.estimate();
    expectNear(single.found, slopes, 2e-3);
    // Rounding a result to f16 moves a slope by up to 2^-11 of it over the nudge. The f32 slopes are the sharper check.
    expectNear(half.found, half.estimate(), 0.25);
    expectNear(half.found, slopes, 5e-3);
  });
});
