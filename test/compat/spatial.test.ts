import * as g from "ggml-ts/compat";
import { describe, expect, onTestFinished, test } from "vitest";

const [MAX, AVG] = [g.GGML_OP_POOL_MAX, g.GGML_OP_POOL_AVG];

function context(no_alloc = true) {
  const ctx = g.ggml_init({ mem_size: 0, mem_buffer: null, no_alloc });
  onTestFinished(() => g.ggml_free(ctx));
  const contents = new Map<g.GgmlTensor, number[]>();
  const f32 = (ne: number[], values: number[] = []) => {
    const tensor = g.ggml_new_tensor(ctx, g.GGML_TYPE_F32, ne.length, ne);
    contents.set(tensor, values);
    return tensor;
  };
  return { ctx, f32, contents };
}

function valuesOf(tensor: g.GgmlTensor): number[] {
  const values = new Float32Array(g.ggml_nelements(tensor));
  g.ggml_backend_tensor_get(tensor, values, 0, values.byteLength);
  return [...values];
}

type Build = (ctx: g.GgmlContext, f32: (ne: number[], values?: number[]) => g.GgmlTensor) => g.GgmlTensor;

const CASES: [title: string, build: Build, ne: number[], values: number[]][] = [
  [
    "conv_1d keeps batches and channels apart",
    (ctx, f32) => g.ggml_conv_1d(ctx, f32([2, 1, 2], [1, 1, 1, -1]), f32([3, 1, 2], [1, 2, 3, 10, 20, 30]), 1, 0, 1),
    [2, 2, 2, 1],
    [3, 5, -1, -1, 30, 50, -10, -10],
  ],
  [
    "conv_1d keeps f32 accuracy",
    (ctx, f32) => g.ggml_conv_1d(ctx, f32([1, 1, 2], [4097, 1]), f32([1], [2049]), 1, 0, 1),
    [1, 2, 1, 1],
    [4097 * 2049, 2049],
  ],
  [
    "conv_1d_ph pads by half the kernel",
    (ctx, f32) => g.ggml_conv_1d_ph(ctx, f32([3], [1, 10, 100]), f32([2], [1, 2]), 1, 1),
    [2, 1, 1, 1],
    [210, 21],
  ],
  [
    "conv_1d_dw takes a batch",
    (ctx, f32) =>
      g.ggml_conv_1d_dw(ctx, f32([2, 1, 2], [1, 1, 1, -1]), f32([2, 2, 2], [1, 2, 3, 5, 10, 20, 30, 50]), 1, 0, 1),
    [1, 2, 2, 1],
    [3, -2, 30, -20],
  ],
  [
    "conv_2d_sk_p0 steps by the kernel",
    (ctx, f32) => g.ggml_conv_2d_sk_p0(ctx, f32([2, 1], [1, 10]), f32([4, 2], [1, 2, 3, 4, 5, 6, 7, 8])),
    [2, 2, 1, 1],
    [21, 43, 65, 87],
  ],
  [
    "a kernel may hang over by less than a stride, as in C",
    (ctx, f32) => g.ggml_conv_2d_direct(ctx, f32([3, 1], [1, 10, 100]), f32([2, 1], [1, 2]), 2, 1, 0, 0, 1, 1),
    [1, 1, 1, 1],
    [21],
  ],
  [
    "conv_transpose_1d takes padding and dilation",
    (ctx, f32) => g.ggml_conv_transpose_1d(ctx, f32([2], [1, 10]), f32([3], [1, 2, 3]), 1, 1, 2),
    [3, 1, 1, 1],
    [2, 13, 20],
  ],
  [
    "im2col_back adds what overlaps",
    (ctx, f32) =>
      g.ggml_im2col_back(ctx, f32([2, 3], [1, 2, 3, 4, 5, 6]), f32([2]), [2, 1, 1, 1], 1, 0, 1, 0, 1, 0, false),
    [2, 1, 1, 1],
    [5, 9],
  ],
  [
    "im2col_back in two dimensions",
    (ctx, f32) =>
      g.ggml_im2col_back(
        ctx,
        f32([2, 2, 2], [1, 2, 3, 4, 5, 6, 7, 8]),
        f32([1, 2]),
        [2, 3, 1, 1],
        1,
        1,
        0,
        0,
        1,
        1,
        true,
      ),
    [2, 3, 1, 1],
    [1, 3, 7, 11, 6, 8],
  ],
  [
    "max pooling does not start from zero",
    (ctx, f32) => g.ggml_pool_2d(ctx, f32([2, 2], [-4, -3, -2, -1]), MAX, 2, 2, 2, 2, 0, 0),
    [1, 1, 1, 1],
    [-1],
  ],
  [
    "max pooling ignores the padding",
    (ctx, f32) => g.ggml_pool_2d(ctx, f32([2, 2], [-4, -3, -2, -1]), MAX, 2, 2, 2, 2, 1, 1),
    [2, 2, 1, 1],
    [-4, -3, -2, -1],
  ],
  [
    "half a padding goes at the far end",
    (ctx, f32) => g.ggml_pool_2d(ctx, f32([2, 2], [4, 3, 2, 1]), MAX, 2, 2, 1, 1, 0.5, 0.5),
    [2, 2, 1, 1],
    [4, 3, 2, 1],
  ],
  [
    "pool_2d_back gives a tie to the first",
    (ctx, f32) => g.ggml_pool_2d_back(ctx, f32([1], [8]), f32([2, 2], [0, 5, 5, 5]), MAX, 2, 2, 2, 2, 0, 0),
    [2, 2, 1, 1],
    [0, 8, 0, 0],
  ],
  [
    "pool_2d_back shares a mean",
    (ctx, f32) => g.ggml_pool_2d_back(ctx, f32([2], [8, 4]), f32([3, 1], [1, 2, 3]), AVG, 2, 1, 1, 1, 0, 0),
    [3, 1, 1, 1],
    [4, 6, 2],
  ],
];

describe.each(["reference", "wasm", "native"])("%s", (name) => {
  test.for(CASES)("%s", ([, build, ne, values], { skip }) => {
    const backend = g.ggml_backend_init_by_name(name, null);
    if (backend === null) return skip(`this machine has no ${name} backend`);
    onTestFinished(() => g.ggml_backend_free(backend));
    const { ctx, f32, contents } = context();
    const [result, graph] = [build(ctx, f32), g.ggml_new_graph(ctx)];
    g.ggml_build_forward_expand(graph, result);
    const buffer = g.ggml_backend_alloc_ctx_tensors(ctx, backend);
    onTestFinished(() => g.ggml_backend_buffer_free(buffer));
    for (const [tensor, given] of contents)
      g.ggml_backend_tensor_set(tensor, Float32Array.from(given), 0, 4 * given.length);
    g.ggml_backend_graph_compute(backend, graph);
    expect([result.ne, valuesOf(result)]).toEqual([ne, values]);
  });
});

describe("a Conv1d ported from PyTorch", () => {
  test.each([5, 10])("is told that its data is reversed, at a stride of %i", (stride) => {
    const { ctx, f32 } = context();
    expect(() => g.ggml_conv_1d(ctx, f32([10, 1, 512]), f32([1, 1, 297_328]), stride, 0, 1)).toThrow(
      /kernel ne\[10,1,512\] and data ne\[1,1,297328\].*data's axes look reversed: did you mean ne\[297328,1,1\]/,
    );
  });

  test("is told that its kernel is reversed", () => {
    const { ctx, f32 } = context();
    expect(() => g.ggml_conv_1d(ctx, f32([512, 1, 10]), f32([403]), 5, 0, 1)).toThrow(
      "kernel's axes look reversed: did you mean ne[10,1,512]",
    );
  });

  test("has its shape at once, and no values before it is computed", () => {
    const { ctx, f32 } = context(false);
    const result = g.ggml_conv_1d(ctx, f32([10, 1, 512]), f32([403]), 5, 0, 1);
    expect(result.ne).toEqual([79, 512, 1, 1]);
    expect(() => valuesOf(result)).toThrow("has not been computed");
  });
});

test("conv_2d_dw_direct keeps its data's channels adjacent", () => {
  const { ctx, f32 } = context();
  const data = g.ggml_permute(ctx, f32([4, 5, 6]), 2, 0, 1, 3);
  const { ne, nb } = g.ggml_conv_2d_dw_direct(ctx, f32([3, 3, 1, 4]), data, 1, 1, 0, 0, 1, 1);
  expect({ ne, nb }).toEqual({ ne: [3, 4, 4, 1], nb: [16, 48, 4, 192] });
});
