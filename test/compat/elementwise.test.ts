// What C's elementwise, reduction and layout builders do at their edges, against values worked out by hand.
import * as g from "ggml-ts/compat";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { referenceBackend } from "../../src/backends/reference.js";
import { dtypeOf } from "../../src/compat/core/arguments.js";
import { encode } from "../../src/dtypes/codec.js";
import { engines } from "../support/kernels.js";

const [F32, F16, BF16, I32, I64] = [
  g.GGML_TYPE_F32,
  g.GGML_TYPE_F16,
  g.GGML_TYPE_BF16,
  g.GGML_TYPE_I32,
  g.GGML_TYPE_I64,
];
const SIX = [1, 2, 3, 4, 5, 6];

type Make = (ne: number[], values?: number[], type?: number) => g.GgmlTensor;
type Build = (ctx: g.GgmlContext, t: Make) => g.GgmlTensor;

function built(build: Build) {
  const ctx = g.ggml_init({ mem_size: 0, mem_buffer: null, no_alloc: true });
  onTestFinished(() => g.ggml_free(ctx));
  const contents = new Map<g.GgmlTensor, Uint8Array>();
  const result = build(ctx, (ne, values = [], type = F32) => {
    const tensor = g.ggml_new_tensor(ctx, type, ne.length, ne);
    const bytes = new Uint8Array(g.ggml_nbytes(tensor));
    if (values.length > 0) encode(dtypeOf(type), Float64Array.from(values), bytes);
    contents.set(tensor, bytes);
    return tensor;
  });
  return { ctx, contents, result };
}

/** The result, or with `first`, what the first tensor holds afterwards. */
function computed(backendName: string, build: Build, { first = false, runs = 1 } = {}): number[] {
  const { ctx, contents, result } = built(build);
  const backend = g.ggml_backend_init_by_name(backendName, null) as g.GgmlBackend;
  const read = g.ggml_cast(ctx, first ? [...contents.keys()][0] : result, F32);
  const graph = g.ggml_new_graph(ctx);
  for (const tensor of [result, read]) g.ggml_build_forward_expand(graph, tensor);
  const buffer = g.ggml_backend_alloc_ctx_tensors(ctx, backend);
  onTestFinished(() => {
    g.ggml_backend_buffer_free(buffer);
    g.ggml_backend_free(backend);
  });
  for (const [tensor, bytes] of contents) g.ggml_backend_tensor_set(tensor, bytes, 0, bytes.length);
  for (let run = 0; run < runs; run++) g.ggml_backend_graph_compute(backend, graph);
  const values = new Float32Array(g.ggml_nelements(read));
  g.ggml_backend_tensor_get(read, values, 0, values.byteLength);
  return [...values];
}

type Case = [title: string, build: Build, values: number[]];

const ON_KERNELS: Case[] = [
  ...[F32, F16, BF16].map(
    (type): Case => [
      `sum follows strides in ${dtypeOf(type)}`,
      (ctx, t) => g.ggml_sum(ctx, g.ggml_transpose(ctx, t([3, 2], SIX, type))),
      [21],
    ],
  ),
  ["mul tiles its second operand", (ctx, t) => g.ggml_mul(ctx, t([6], SIX), t([2], [1, 10])), [1, 20, 3, 40, 5, 60]],
  [
    "sub tiles over a transposed view",
    (ctx, t) => g.ggml_sub(ctx, g.ggml_transpose(ctx, t([1, 6], SIX)), t([3], [1, 2, 3])),
    [0, 0, 0, 3, 3, 3],
  ],
  ["add rounds to the first operand's type", (ctx, t) => g.ggml_add(ctx, t([1], [2048], F16), t([1], [1.25])), [2050]],
  ["add_cast does not", (ctx, t) => g.ggml_add_cast(ctx, t([1], [2048], F16), t([1], [1.25]), F32), [2049.25]],
  ["add takes an empty tensor", (ctx, t) => g.ggml_add(ctx, t([4, 0]), t([2])), []],
  [
    "round takes halves away from zero",
    (ctx, t) => g.ggml_round(ctx, t([6], [0.5, -0.5, 2.5, 0.49999997, 8388609, -Infinity])),
    [1, -1, 3, 0, 8388609, -Infinity],
  ],
  ["clamp lets the minimum win", (ctx, t) => g.ggml_clamp(ctx, t([3], [0, 1.5, 5]), 2, 1), [2, 2, 2]],
  [
    "a swapped GLU leaves out an odd element",
    (ctx, t) => g.ggml_reglu_swapped(ctx, t([5], [2, 3, -1, 4, 99])),
    [0, 12],
  ],
  [
    "argmax takes the last of equals",
    (ctx, t) => g.ggml_argmax(ctx, t([3, 2], [7, 7, 1, -Infinity, -Infinity, -Infinity])),
    [1, 2],
  ],
  [
    "argmax takes a long row",
    (ctx, t) => g.ggml_argmax(ctx, t([70_001], new Array(70_001).fill(0).with(69_999, 1))),
    [69_999],
  ],
  ["acc adds overlapping rows", (ctx, t) => g.ggml_acc(ctx, t([5]), t([3, 2], SIX), 4, 0, 0, 4), [0, 1, 6, 8, 6]],
  [
    "set_1d keeps the destination's strides",
    (ctx, t) => g.ggml_set_1d(ctx, t([3, 2], SIX), t([1, 2], [8, 9]), 4),
    [1, 8, 3, 4, 9, 6],
  ],
  ["set_2d takes a stride", (ctx, t) => g.ggml_set_2d(ctx, t([6], SIX), t([1, 2], [8, 9]), 16, 0), [8, 2, 3, 4, 9, 6]],
  [
    "set_rows repeats lists of i64 indices",
    (ctx, t) => g.ggml_set_rows(ctx, t([1, 2, 4], [], F16), t([1, 1, 4], [1, 2, 3, 4]), t([1, 2], [1, 0], I64)),
    [0, 1, 2, 0, 0, 3, 4, 0],
  ],
  [
    "get_rows_back sums repeats",
    (ctx, t) => g.ggml_get_rows_back(ctx, t([2, 3], SIX), t([3], [1, 1, 0], I32), t([2, 3])),
    [5, 6, 4, 6, 0, 0],
  ],
  [
    "circular padding wraps many times",
    (ctx, t) => g.ggml_pad_ext_circular(ctx, t([2], [1, 2]), 5, 1, 0, 0, 0, 0, 0, 0),
    [2, 1, 2, 1, 2, 1, 2, 1],
  ],
  ["negative padding crops", (ctx, t) => g.ggml_pad_ext(ctx, t([3], [1, 2, 3]), -1, 1, 0, 0, 0, 0, 0, 0), [2, 3, 0]],
  ["arange counts in f32", (ctx) => g.ggml_arange(ctx, 0, 2.1, 0.7), [0, 0.7, 1.4].map(Math.fround)],
];

const ON_REFERENCE: Case[] = [
  ["top_k gives the largest first", (ctx, t) => g.ggml_top_k(ctx, t([5], [3, 9, 1, 9, 4]), 3), [1, 3, 4]],
  ["count_equal counts", (ctx, t) => g.ggml_count_equal(ctx, t([3], [1, 2, 3], I32), t([3], [1, 0, 3], I32)), [2]],
];

describe.each(["reference", ...engines.map((engine) => engine.name)])("%s", (backend) => {
  test.each(ON_KERNELS)("%s", (_, build, values) => {
    const fallback = vi.spyOn(referenceBackend, "compile");
    onTestFinished(() => fallback.mockRestore());
    expect(computed(backend, build)).toEqual(values);
    if (backend !== "reference") expect(fallback).not.toHaveBeenCalled();
  });

  test.each(ON_REFERENCE)("%s", (_, build, values) => expect(computed(backend, build)).toEqual(values));

  test("only an in-place op changes its operand, and then at each run", () => {
    const after = (add: typeof g.ggml_add): number[] =>
      computed(backend, (ctx, t) => add(ctx, t([2], [1, 2]), t([2], [10, 10])), { first: true, runs: 2 });
    expect(after(g.ggml_add)).toEqual([1, 2]);
    expect(after(g.ggml_add_inplace)).toEqual([21, 22]);
  });

  test("an in-place op on a view leaves the rest alone", () => {
    const build: Build = (ctx, t) => g.ggml_neg_inplace(ctx, g.ggml_view_2d(ctx, t([3, 2], SIX), 1, 2, 12, 4));
    expect(computed(backend, build, { first: true })).toEqual([1, -2, 3, 4, -5, 6]);
  });

  test("an i64 index beyond 32 bits does not wrap into range", () => {
    const build: Build = (ctx, t) => g.ggml_set_rows(ctx, t([1, 2]), t([1]), t([1], [2 ** 32], I64));
    expect(() => computed(backend, build)).toThrow(/ggml_set_rows: index .* out of range/);
  });
});

test.each<[RegExp, Build]>([
  [/ggml_add: ne\[4,1,1,1\] cannot be repeated to fill ne\[6,1,1,1\]/, (ctx, t) => g.ggml_add(ctx, t([6]), t([4]))],
  [/ggml_add1: .*one element/, (ctx, t) => g.ggml_add1(ctx, t([2]), t([2]))],
  [/ggml_unary: 22 is not one of the GGML_UNARY_OP/, (ctx, t) => g.ggml_unary(ctx, t([2]), 22)],
  [/ggml_swiglu_split: .*same shape/, (ctx, t) => g.ggml_swiglu_split(ctx, t([2]), t([1]))],
  [/ggml_set_1d: .*storage has only 3/, (ctx, t) => g.ggml_set_1d(ctx, t([3]), t([2]), 8)],
  [/ggml_set_1d: .*multiples of 4/, (ctx, t) => g.ggml_set_1d(ctx, t([3]), t([2]), 1)],
  [/ggml_argsort_top_k: k is 3/, (ctx, t) => g.ggml_argsort_top_k(ctx, t([2]), 3)],
  [/ggml_arange: cannot count/, (ctx) => g.ggml_arange(ctx, 0, 1, 0)],
])("refuses: %s", (message, build) => expect(() => built(build)).toThrow(message));

test("a result tells which variant made it", () => {
  const { result } = built((ctx, t) => g.ggml_tanh_inplace(ctx, g.ggml_geglu(ctx, t([4]))));
  expect(g.ggml_get_unary_op(result)).toBe(g.GGML_UNARY_OP_TANH);
  expect(g.ggml_get_glu_op(result.src[0] as g.GgmlTensor)).toBe(g.GGML_GLU_OP_GEGLU);
  expect(() => g.ggml_get_glu_op(result)).toThrow("does not apply to the result of ggml_tanh_inplace");
});
