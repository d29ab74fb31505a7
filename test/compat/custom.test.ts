import * as g from "ggml-ts/compat";
import { expect, onTestFinished, test } from "vitest";

function context() {
  const ctx = g.ggml_init({ mem_size: 0, mem_buffer: null, no_alloc: false });
  onTestFinished(() => g.ggml_free(ctx));
  const matrix = (...values: number[]) => {
    const tensor = g.ggml_new_tensor_2d(ctx, g.GGML_TYPE_F32, 2, 2);
    g.ggml_get_data_f32(tensor).set(values);
    return tensor;
  };
  const compute = (result: g.GgmlTensor) => {
    const graph = g.ggml_new_graph(ctx);
    g.ggml_build_forward_expand(graph, result);
    g.ggml_graph_compute_with_ctx(ctx, graph, 2);
    return [...g.ggml_get_data_f32(result)];
  };
  return { ctx, matrix, compute };
}

function addScaled(dst: g.GgmlTensor, a: g.GgmlTensor, b: g.GgmlTensor, ith: number, nth: number, factor: number) {
  const [out, x, y] = [dst, a, b].map((tensor) => g.ggml_get_data_f32(tensor));
  for (let i = ith; i < out.length; i += nth) out[i] = x[i] + factor * y[i];
}

test("map_custom2 gets its sources, views too, and its own userdata", () => {
  const { ctx, matrix, compute } = context();
  const a = matrix(1, 2, 3, 4);
  const withFactor = (factor: number) =>
    g.ggml_map_custom2(ctx, a, g.ggml_transpose(ctx, a), addScaled, g.GGML_N_TASKS_MAX, factor);
  expect(compute(withFactor(10))).toEqual([11, 32, 23, 44]);
  expect(compute(withFactor(100))).toEqual([101, 302, 203, 404]);
});

test("the in-place form changes its first source", () => {
  const { ctx, matrix, compute } = context();
  const a = matrix(1, 2, 3, 4);
  compute(g.ggml_map_custom2_inplace(ctx, a, matrix(1, 1, 1, 1), addScaled, 1, 5));
  expect([...g.ggml_get_data_f32(a)]).toEqual([6, 7, 8, 9]);
});

test("custom_4d has a shape of its own, and finds its sources in dst", () => {
  const { ctx, matrix, compute } = context();
  const corners = (dst: g.GgmlTensor) =>
    g.ggml_get_data_f32(dst).set([0, 1].map((i) => g.ggml_get_data_f32(dst.src[i] as g.GgmlTensor)[3]));
  const result = g.ggml_custom_4d(
    ctx,
    g.GGML_TYPE_F32,
    3,
    1,
    1,
    1,
    [matrix(1, 2, 3, 4), matrix(5, 6, 7, 8)],
    2,
    corners,
    1,
    null,
  );
  expect(compute(result)).toEqual([4, 8, 0]);
});
