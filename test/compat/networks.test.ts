import * as g from "ggml-ts/compat";
import { describe, expect, onTestFinished, test } from "vitest";

function open(name: string) {
  const ctx = g.ggml_init({ mem_size: 0, mem_buffer: null, no_alloc: true });
  const backend = g.ggml_backend_init_by_name(name, null) as g.GgmlBackend;
  const contents = new Map<g.GgmlTensor, Float32Array | Int32Array>();
  onTestFinished(() => {
    g.ggml_free(ctx);
    g.ggml_backend_free(backend);
  });
  const tensor = (ne: number[], values: number[], type = g.GGML_TYPE_F32) => {
    const made = g.ggml_new_tensor(ctx, type, ne.length, ne);
    contents.set(made, type === g.GGML_TYPE_I32 ? Int32Array.from(values) : Float32Array.from(values));
    return made;
  };
  /** Computes `result` so many times, and reads these tensors. */
  const compute = (result: g.GgmlTensor, read = [result], times = 1) => {
    const graph = g.ggml_new_graph(ctx);
    g.ggml_build_forward_expand(graph, result);
    const buffer = g.ggml_backend_alloc_ctx_tensors(ctx, backend);
    for (const [each, values] of contents) g.ggml_backend_tensor_set(each, values, 0, values.byteLength);
    for (let run = 0; run < times; run++) g.ggml_backend_graph_compute(backend, graph);
    const values = read.flatMap((each) => {
      const out = new Float32Array(g.ggml_nelements(each));
      g.ggml_backend_tensor_get(each, out, 0, out.byteLength);
      return [...out];
    });
    g.ggml_backend_buffer_free(buffer);
    return values;
  };
  return { ctx, tensor, compute };
}

const near = (values: number[], digits = 5) => values.map((value) => expect.closeTo(value, digits));

function isAvailable(name: string): boolean {
  const backend = g.ggml_backend_init_by_name(name, null);
  if (backend) g.ggml_backend_free(backend);
  return backend !== null;
}

describe.each(["reference", "wasm", "native"].filter(isAvailable))("%s", (name) => {
  test("mul_mat gives each matrix of a to a run of neighbours in b", () => {
    const { ctx, tensor, compute } = open(name);
    const product = g.ggml_mul_mat(ctx, tensor([1, 1, 2], [2, 3]), tensor([1, 1, 4], [1, 10, 100, 1000]));
    expect(compute(product)).toEqual([2, 20, 300, 3000]);
  });

  test("a matmul of f16 rows does not overflow", () => {
    const { ctx, tensor, compute } = open(name);
    const row = g.ggml_cast(ctx, tensor([32], Array(32).fill(300)), g.GGML_TYPE_F16);
    expect(compute(g.ggml_mul_mat(ctx, row, row))).toEqual([2_880_000]);
  });

  test.each([0, 1])("rms_norm_back can be placed over input %i", (target) => {
    const { ctx, tensor, compute } = open(name);
    const inputs = [tensor([4], [1, 0, 0, 0]), tensor([4], [1, 0, 0, 0])];
    const placed = g.ggml_cpy(ctx, g.ggml_rms_norm_back(ctx, inputs[0], inputs[1], 1e-4), inputs[target]);
    expect(compute(placed)).toEqual(near([0.0007995, 0, 0, 0], 6));
  });

  test("group_norm's last group takes what is left", () => {
    const { ctx, tensor, compute } = open(name);
    const x = tensor([2, 1, 3], [0, 0, 2, 2, 5, 9]);
    expect(compute(g.ggml_group_norm(ctx, x, 2, 0))).toEqual(near([-1, -1, 1, 1, -1, 1]));
  });

  test("a fully masked row gives zeros, and a mask may have spare rows", () => {
    const { ctx, tensor, compute } = open(name);
    const mask = tensor([2, 3], [0, -Infinity, -Infinity, -Infinity, NaN, NaN]);
    expect(compute(g.ggml_soft_max_ext(ctx, tensor([2, 2], [0, 0, 0, 0]), mask, 1, 0))).toEqual([1, 0, 0, 0]);
  });

  test("rope divides by its frequency factors", () => {
    const { ctx, tensor, compute } = open(name);
    const [x, positions, factors] = [tensor([2], [1, 0]), tensor([1], [1], g.GGML_TYPE_I32), tensor([1], [8])];
    const turned = g.ggml_rope_ext(ctx, x, positions, factors, 2, 0, 0, 10_000, 1, 0, 1, 0, 0);
    expect(compute(turned)).toEqual(near([0.992198, 0.124675]));
  });

  test("flash_attn_back lays out the gradients of q, k and v", () => {
    const { ctx, tensor, compute } = open(name);
    // Equal scores: each weight is 1/2, and the scores' gradients are d * (v - mean(v)) / 2 = [-2, 2].
    const [q, k, v, d] = [tensor([1], [3]), tensor([1, 2], [1, 1]), tensor([2], [1, 5]), tensor([1], [2])];
    const gradients = g.ggml_flash_attn_back(ctx, q, k, v, d, false);
    expect(compute(gradients)).toEqual(near([0, 0, 0, 0, -6, 6, 0, 0, 1, 1, 0, 0]));
  });

  test("opt_step_adamw carries its moments from step to step", () => {
    const { ctx, tensor, compute } = open(name);
    const [w, m, v] = [tensor([1], [1]), tensor([1], [0]), tensor([1], [0])];
    const step = g.ggml_opt_step_adamw(ctx, w, tensor([1], [4]), m, v, tensor([7], [0.1, 0.5, 0.75, 0, 0, 1, 1]));
    expect(compute(step, [w, m, v], 2)).toEqual(near([0.9 - 0.3 / Math.sqrt(7), 3, 7]));
  });
});

test("the ends of YaRN's ramp", () => {
  const dims = [0, 0];
  g.ggml_rope_yarn_corr_dims(128, 4096, 10_000, 32, 1, dims);
  expect(dims).toEqual([20, 46]);
});

test("attention remembers its precision", () => {
  const { ctx, tensor } = open("reference");
  const x = tensor([4, 2], []);
  const mixed = g.ggml_flash_attn_ext(ctx, x, x, x, null, 1, 0, 0);
  expect(g.ggml_flash_attn_ext_get_prec(mixed)).toBe(g.GGML_PREC_DEFAULT);
  g.ggml_flash_attn_ext_set_prec(mixed, g.GGML_PREC_F32);
  expect(g.ggml_flash_attn_ext_get_prec(mixed)).toBe(g.GGML_PREC_F32);
});

test("bad arguments are refused while building", () => {
  const { ctx, tensor } = open("reference");
  const [x, positions] = [tensor([8, 2, 3], []), tensor([3], [], g.GGML_TYPE_I32)];
  expect(() => g.ggml_mul_mat(ctx, x, tensor([2, 8, 3], []))).toThrow(/same ne\[0\]/);
  expect(() => g.ggml_mul_mat(ctx, x, tensor([8, 2, 4], []))).toThrow(/multiples/);
  expect(() => g.ggml_soft_max_ext(ctx, x, null, 1, 8)).toThrow(/needs a mask/);
  expect(() => g.ggml_soft_max_ext(ctx, x, tensor([8, 2, 2], []), 1, 0)).toThrow(/must divide 3/);
  expect(() => g.ggml_soft_max_add_sinks(g.ggml_soft_max(ctx, x), tensor([2], []))).toThrow(/3 elements/);
  expect(() => g.ggml_rope(ctx, x, positions, 8, 1)).toThrow(/mode must be/);
  expect(() => g.ggml_rope(ctx, x, positions, 8, g.GGML_ROPE_TYPE_MROPE)).toThrow(/ggml_rope_multi/);
  expect(() => g.ggml_rope_set_offset(g.ggml_rope(ctx, x, positions, 8, 0), 2)).toThrow(/from offset 2/);
  expect(() => g.ggml_flash_attn_ext_get_prec(x)).toThrow(/does not apply/);
});
