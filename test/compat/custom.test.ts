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

test.each([g.GGML_OP_DUP, g.GGML_OP_CPY, g.GGML_OP_CONT])("a view whose op is set to %i copies its source", (op) => {
  const { ctx, matrix, compute } = context();
  const target = matrix(0, 0, 0, 0);
  const column = g.ggml_view_2d(ctx, target, 1, 2, target.nb[1], 4);
  column.op = op;
  column.src[0] = g.ggml_view_1d(ctx, matrix(1, 2, 3, 4), 2, 8);
  compute(column);
  expect([...g.ggml_get_data_f32(target)]).toEqual([0, 3, 0, 4]);
});

test("other changes to a node's fields work or throw", () => {
  const { ctx, matrix, compute } = context();
  const a = matrix(1, 2, 3, 4);
  const sum = g.ggml_add(ctx, a, a);
  expect(() => Object.assign(sum, { op: g.GGML_OP_MUL })).toThrow(/call the op's builder/);
  expect(() => Object.assign(sum, { op_params: [1] })).toThrow(/no op_params/);
  sum.src[1] = matrix(10, 10, 10, 10);
  expect(compute(sum)).toEqual([11, 12, 13, 14]);

  sum.op = g.GGML_OP_NONE;
  g.ggml_set_f32(a, 0);
  expect(compute(g.ggml_neg(ctx, sum))).toEqual([-11, -12, -13, -14]);

  a.op = g.GGML_OP_DUP;
  expect(() => compute(a)).toThrow(/no src\[0\]/);
});

test("changed strides are honoured, and a tensor that has outgrown its memory is refused", () => {
  const { ctx, matrix, compute } = context();
  const turned = Object.assign(matrix(1, 2, 3, 4), { nb: [8, 4, 16, 16] });
  expect(compute(g.ggml_cont(ctx, turned))).toEqual([1, 3, 2, 4]);
  const a = matrix(1, 2, 3, 4);
  a.ne[1] = 1000;
  expect(() => compute(g.ggml_neg(ctx, a))).toThrow(/memory/);
});
