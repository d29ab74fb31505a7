// The recipes in docs/recipes.md, against the builders of ggml's API that they stand for.
import {
  alibiSlopes,
  attention,
  avgPool1d,
  compare,
  concat,
  conv1d,
  conv2d,
  einsum,
  fold,
  type HostValues,
  ones,
  openDevice,
  rope,
  type Tensor,
  tensor,
  unfold,
  where,
} from "ggml-ts";
import * as g from "ggml-ts/compat";
import { afterAll, expect, test } from "vitest";
import { type CaseInput, dataFor, f32, indicesBelow } from "../../src/testing/case.js";
import { uniform } from "../../src/testing/check-gradients.js";
import { backendNamed, compute, context, graphOf, newTensor, read } from "../compat/api/support.js";

const device = await openDevice();
afterAll(() => device.dispose());

function recipe(
  name: string,
  inputs: CaseInput[],
  theirs: (ctx: g.GgmlContext, ...inputs: g.GgmlTensor[]) => g.GgmlTensor,
  ours: (...inputs: Tensor[]) => Tensor,
): void {
  test(name, async () => {
    const random = uniform(0);
    const values = inputs.map((input) => dataFor(input, random) as HostValues & { data: Float32Array });
    const ctx = context();
    const operands = values.map(({ shape, data, dtype }) =>
      newTensor(ctx, shape.toReversed(), [...data], dtype === "i32" ? g.GGML_TYPE_I32 : g.GGML_TYPE_F32),
    );
    const result = theirs(ctx, ...operands);
    compute(backendNamed("reference"), graphOf(ctx, result));
    const actual = await device.evaluate(ours(...values.map((each) => tensor(each))));
    const { close, summary } = compare(actual, Float64Array.from(read(result)));
    expect(close, summary).toBe(true);
  });
}

const X: CaseInput = { shape: [2, 3, 8], range: [-4, 4] };
const softplus = (x: number): number => Math.log1p(Math.exp(x));

for (const [name, activate] of Object.entries<(x: Tensor) => Tensor>({
  swiglu: (x) => x.silu(),
  geglu: (x) => x.gelu({ approximate: "tanh" }),
  reglu: (x) => x.relu(),
})) {
  recipe(name, [X], Reflect.get(g, `ggml_${name}`), (x) => {
    const [a, b] = x.split(4, -1);
    return activate(a).mul(b);
  });
}
recipe(
  "swiglu_oai",
  [X, X],
  (ctx, a, b) => g.ggml_swiglu_oai(ctx, a, b, 1.5, 2),
  (a, b) => {
    const c = a.clamp({ max: 2 });
    return c.mul(c.mul(1.5).sigmoid()).mul(b.clamp({ min: -2, max: 2 }).add(1));
  },
);
recipe("gelu", [X], g.ggml_gelu, (x) => x.gelu({ approximate: "tanh" }));
recipe("gelu_erf", [X], g.ggml_gelu_erf, (x) => x.gelu());
recipe("gelu_quick", [X], g.ggml_gelu_quick, (x) => x.mul(x.mul(1.702).sigmoid()));
recipe(
  "xielu",
  [X],
  (ctx, x) => g.ggml_xielu(ctx, x, 0.3, 0.8, 0.5, -0.25),
  (x) =>
    where(
      x.gt(0),
      x.square().mul(softplus(0.8)),
      x
        .clamp({ max: -0.25 })
        .expm1()
        .sub(x)
        .mul(0.5 + softplus(0.3)),
    ).add(x.mul(0.5)),
);
recipe("step", [X], g.ggml_step, (x) => x.gt(0).to("f32"));
recipe(
  "round",
  [X],
  (ctx, x) => g.ggml_round(ctx, g.ggml_scale(ctx, g.ggml_floor(ctx, x), 0.5)),
  (whole) => {
    const x = whole.floor().mul(0.5);
    return where(x.sub(x.trunc()).abs().eq(0.5), x.trunc().add(x.sign()), x.round());
  },
);
recipe("add, tiled", [X, f32(1, 3, 4)], g.ggml_add, (a, b) => a.add(b.repeat([2, 1, 2])));
recipe("add_id", [X, f32(5, 8), indicesBelow(5, 2, 3)], g.ggml_add_id, (a, b, ids) => a.add(b.getRows(ids)));
const VIEW = [[2, 3], [8, 1], 2] as const;
recipe(
  "set",
  [X, f32(2, 3)],
  (ctx, a, b) => g.ggml_set(ctx, a, b, 32, 96, 192, 8),
  (a, b) => a.asStridedScatter(b, ...VIEW),
);
recipe(
  "acc",
  [X, f32(2, 3)],
  (ctx, a, b) => g.ggml_acc(ctx, a, b, 32, 96, 192, 8),
  (a, b) => a.asStridedScatter(a.asStrided(...VIEW).add(b), ...VIEW),
);
recipe("count_equal", [indicesBelow(2, 3, 8), indicesBelow(2, 3, 8)], g.ggml_count_equal, (a, b) => a.eq(b).sum());
recipe("diag", [f32(2, 1, 4)], g.ggml_diag, (x) => x.expand([2, 4, 4]).tril().triu());
recipe(
  "diag_mask_zero",
  [X],
  (ctx, x) => g.ggml_diag_mask_zero(ctx, x, 2),
  (x) => x.tril(2),
);
recipe(
  "diag_mask_inf",
  [X],
  (ctx, x) => g.ggml_diag_mask_inf(ctx, x, 2),
  (x) => where(ones([3, 8], { dtype: "bool" }).tril(2), x, Number.NEGATIVE_INFINITY),
);

recipe(
  "soft_max_ext",
  [f32(3, 2, 8), f32(2, 8)],
  (ctx, x, mask) => g.ggml_soft_max_ext(ctx, x, mask, 0.5, 8),
  (x, mask) =>
    x
      .mul(0.5)
      .add(mask.mul(alibiSlopes(3, 8).reshape([3, 1, 1])))
      .softmax(),
);
recipe(
  "soft_max_add_sinks",
  [X, f32(2)],
  (ctx, x, sinks) => {
    const result = g.ggml_soft_max(ctx, x);
    g.ggml_soft_max_add_sinks(result, sinks);
    return result;
  },
  (x, sinks) =>
    concat([x, sinks.reshape([2, 1, 1]).expand([2, 3, 1])], -1)
      .softmax()
      .slice(-1, 0, -1),
);
recipe(
  "flash_attn_ext",
  [f32(3, 2, 4), f32(3, 5, 4), f32(3, 5, 4), f32(2, 5)],
  (ctx, q, k, v, mask) => g.ggml_flash_attn_ext(ctx, q, k, v, g.ggml_cast(ctx, mask, g.GGML_TYPE_F16), 0.5, 8, 0),
  (q, k, v, mask) => attention(q, k, v, { mask: mask.to("f16"), maskScales: alibiSlopes(3, 8) }).transpose(0, 1),
);
recipe(
  "rope_ext",
  [f32(5, 1, 12), indicesBelow(50, 5)],
  (ctx, x, at) => g.ggml_rope_ext(ctx, x, at, null, 12, g.GGML_ROPE_TYPE_NEOX, 64, 10_000, 0.25, 0.5, 1.5, 32, 1),
  (x, at) =>
    rope(x.squeeze(1), at, { positionScale: 0.25, magnitude: 1.5, yarn: { originalLength: 64, strength: 0.5 } }),
);
for (const [name, mode, coordinates] of [
  ["rope_multi", g.GGML_ROPE_TYPE_MROPE, [0, 0, 1, 1, 2, 2]],
  ["rope_multi, interleaved", g.GGML_ROPE_TYPE_IMROPE, [0, 1, 2, 0, 1, 2]],
] as const) {
  recipe(
    name,
    [f32(5, 1, 12), indicesBelow(50, 20)],
    (ctx, x, at) => g.ggml_rope_multi(ctx, x, at, null, 12, [2, 2, 2, 0], mode, 0, 10_000, 1, 0, 1, 32, 1),
    (x, at) => rope(x.squeeze(1), at.reshape([4, 5]).transpose(), { coordinates }),
  );
}
recipe(
  "vision RoPE",
  [f32(5, 1, 8), indicesBelow(50, 20)],
  (ctx, x, at) => g.ggml_rope_multi(ctx, x, at, null, 4, [2, 2, 0, 0], g.GGML_ROPE_TYPE_VISION, 0, 100, 1, 0, 1, 32, 1),
  (x, at) =>
    rope(x.squeeze(1), at.reshape([4, 5]).transpose(), {
      coordinates: [0, 0, 1, 1],
      base: 1,
      frequencyFactors: tensor([0, 1, 0, 1].map((index) => 100 ** ((2 * index) / 4))),
    }),
);
recipe("out_prod", [f32(4, 3), f32(4, 5)], g.ggml_out_prod, (a, b) => einsum("...ki,...kj->...ji", a, b));

const IMAGE = f32(1, 3, 5, 6);
recipe(
  "conv_2d_dw",
  [f32(3, 1, 2, 2), IMAGE],
  (ctx, w, x) => g.ggml_conv_2d_dw_direct(ctx, w, x, 1, 1, 0, 0, 1, 1),
  (w, x) => conv2d(x, w, { groups: 3 }),
);
recipe(
  "im2col",
  [f32(1, 3, 2, 3), IMAGE],
  (ctx, w, x) => g.ggml_im2col(ctx, w, x, 1, 1, 0, 0, 1, 1, true, g.GGML_TYPE_F32),
  (_, x) => unfold(x, [2, 3]).transpose(),
);
recipe(
  "col2im_1d",
  [f32(4, 6)],
  (ctx, x) => g.ggml_col2im_1d(ctx, x, 2, 2, 1),
  (columns) => fold(columns.transpose(), [1, 7], [1, 3], { stride: [1, 2], padding: [0, 1] }),
);
recipe(
  "pool_1d",
  [X],
  (ctx, x) => g.ggml_pool_1d(ctx, x, g.GGML_OP_POOL_AVG, 3, 2, 1),
  (x) => avgPool1d(x, 3, { stride: 2, padding: 1, countIncludePad: false }),
);
recipe(
  "win_part",
  [f32(3, 5, 2)],
  (ctx, x) => g.ggml_win_part(ctx, x, 2),
  (x) => x.pad([0, 0, 0, 1, 0, 1]).reshape([2, 2, 3, 2, 2]).transpose(1, 2).flatten(0, 1),
);
recipe(
  "get_rel_pos",
  [f32(5, 4)],
  (ctx, x) => g.ggml_get_rel_pos(ctx, x, 3, 3),
  (table) => {
    const i = tensor(Int32Array.of(0, 1, 2));
    // ggml gives f16.
    return table.getRows(i.unsqueeze(1).sub(i).add(2)).to("f16");
  },
);
recipe("add_rel_pos", [f32(2, 4, 9), f32(2, 2, 2, 3), f32(2, 2, 2, 3)], g.ggml_add_rel_pos, (scores, pw, ph) =>
  scores.reshape([2, 2, 2, 3, 3]).add(ph.unsqueeze(-1)).add(pw.unsqueeze(-2)),
);
recipe(
  "timestep_embedding",
  [{ shape: [3], range: [0, 9] }],
  (ctx, t) => g.ggml_timestep_embedding(ctx, t, 8, 100),
  (t) => {
    const angles = t.unsqueeze(1).mul(tensor([0, 1, 2, 3].map((j) => 100 ** (-j / 4))));
    return concat([angles.cos(), angles.sin()], -1);
  },
);

recipe("ssm_conv", [X, f32(3, 4)], g.ggml_ssm_conv, (x, weight) =>
  conv1d(x, weight.unsqueeze(1), { groups: 3 }).transpose(),
);
recipe(
  "lightning_indexer",
  [f32(2, 3, 2, 4), f32(2, 5, 4), f32(2, 3, 2), f32(2, 3, 5)],
  (ctx, q, k, weights, mask) =>
    g.ggml_lightning_indexer(
      ctx,
      q,
      g.ggml_reshape_4d(ctx, k, 4, 1, 5, 2),
      g.ggml_reshape_4d(ctx, weights, 2, 3, 1, 2),
      g.ggml_cast(ctx, g.ggml_reshape_4d(ctx, mask, 5, 3, 1, 2), g.GGML_TYPE_F16),
    ),
  (q, k, weights, mask) =>
    einsum("...qhd,...kd->...qhk", q, k).relu().mul(weights.unsqueeze(-1)).sum(-2).add(mask.to("f16")),
);
recipe("dsv4_hc_pre", [f32(3, 4, 5), f32(3, 4)], g.ggml_dsv4_hc_pre, (x, weights) => einsum("thd,th->td", x, weights));
recipe(
  "dsv4_hc_post",
  [f32(3, 5), f32(3, 4, 5), f32(3, 4), f32(3, 4, 4)],
  g.ggml_dsv4_hc_post,
  (x, residual, post, comb) => einsum("tgh,tgd->thd", comb, residual).add(einsum("th,td->thd", post, x)),
);
recipe(
  "dsv4_hc_comb",
  [f32(3, 24), f32(3), f32(24)],
  (ctx, mixes, scale, base) => g.ggml_dsv4_hc_comb(ctx, mixes, scale, base, 0.01, 2),
  (mixes, scale, base) => {
    const logits = mixes.mul(scale.select(0, 2)).add(base).slice(1, 8).reshape([3, 4, 4]);
    return [-2, -1, -2].reduce(
      (x, axis) => x.div(x.sum(axis, { keepDims: true }).add(0.01)),
      logits.softmax(-1).add(0.01),
    );
  },
);
