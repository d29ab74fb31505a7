// What C's interface allows beyond the recorded conformance cases, against results worked by hand.
import * as g from "ggml-ts/compat";
import { expect, test } from "vitest";

type Make = (ne: number[], values: number[], type?: number) => g.GgmlTensor;

function compute(build: (ctx: g.GgmlContext, make: Make) => g.GgmlTensor): { ne: number[]; values: number[] } {
  const ctx = g.ggml_init({ mem_size: 0, mem_buffer: null, no_alloc: false });
  try {
    const result = build(ctx, (ne, values, type = g.GGML_TYPE_F32) => {
      const tensor = g.ggml_new_tensor(ctx, type, ne.length, ne);
      const data = (type === g.GGML_TYPE_I32 ? Int32Array : Float32Array).from(values);
      g.ggml_backend_tensor_set(tensor, data, 0, data.byteLength);
      return tensor;
    });
    const graph = g.ggml_new_graph(ctx);
    g.ggml_build_forward_expand(graph, result);
    g.ggml_graph_compute_with_ctx(ctx, graph, 1);
    const values = new Float32Array(g.ggml_nelements(result));
    g.ggml_backend_tensor_get(result, values, 0, values.byteLength);
    return { ne: [...result.ne], values: [...values] };
  } finally {
    g.ggml_free(ctx);
  }
}

const byExperts = (ids: number[]) =>
  compute((ctx, make) =>
    g.ggml_mul_mat_id(ctx, make([1, 1, 2], [2, 3]), make([1, 2], [1, 10]), make([4], ids, g.GGML_TYPE_I32)),
  );

test("ggml_mul_mat_id repeats the rows of b as a whole", () => {
  expect(byExperts([0, 0, 1, 1])).toEqual({ ne: [1, 4, 1, 1], values: [2, 20, 3, 30] });
});

test("ggml_mul_mat_id names an id that is out of range", () => {
  expect(() => byExperts([0, 7, 1, 1])).toThrow("ggml_mul_mat_id: index 7 is out of range");
});

test("ggml_gated_delta_net shares q and k among sequences, and fills the slots that C leaves unwritten", () => {
  const { ne, values } = compute((ctx, make) => {
    const each = (values: number[]) => make([1, 1, 1, 2], values);
    return g.ggml_gated_delta_net(
      ctx,
      make([1], [3]),
      make([1], [2]),
      each([4, 8]),
      each([0, 0]),
      each([0.5, 0.25]),
      each([1, 2]),
      3,
    );
  });
  // The state becomes s + beta * (v - s * k) * k.
  expect(ne).toEqual([1, 8, 1, 1]);
  expect(values).toEqual([9, 12, 3, 4, 1, 2, 0, 0]);
});

test.each([
  { left: true, lower: false, uni: false, expected: [-2, 0, 3, 4] },
  { left: false, lower: true, uni: false, expected: [-4, 4, -2, 4] },
  { left: true, lower: true, uni: true, expected: [8, 16, -20, -48] },
])("ggml_solve_tri with left $left, lower $lower and uni $uni", ({ left, lower, uni, expected }) => {
  const solved = compute((ctx, make) =>
    g.ggml_solve_tri(ctx, make([2, 2], [2, 4, 4, 4]), make([2, 2], [8, 16, 12, 16]), left, lower, uni),
  );
  expect(solved.values).toEqual(expected);
});
