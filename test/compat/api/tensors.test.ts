import * as g from "ggml-ts/compat";
import { expect, test } from "vitest";
import { heapUsage } from "../../../src/backends/heap.js";
import { backendNamed, context, count, expectError, newTensor, read, typeNamed } from "./support.js";

test("types have C's names and sizes", () => {
  expect([g.GGML_TYPE_Q4_K, g.GGML_TYPE_BF16, g.GGML_TYPE_IQ2_XXS].map(g.ggml_type_name)).toEqual([
    "q4_K",
    "bf16",
    "iq2_xxs",
  ]);
  expect(g.ggml_get_type_traits(g.GGML_TYPE_Q4_K)).toMatchObject({
    blck_size: 256,
    type_size: 144,
    is_quantized: true,
  });
  expect(g.ggml_row_size(g.GGML_TYPE_Q4_0, 64)).toBe(36);
  expectError(() => g.ggml_row_size(g.GGML_TYPE_Q4_K, 4544), "SHAPE", /256.*4544/);
  expect(g.ggml_nbytes(newTensor(context(true), [12288, 256000], [], g.GGML_TYPE_Q8_0))).toBe(3_342_336_000);
  expect([g.GGML_FTYPE_ALL_F32, g.GGML_FTYPE_MOSTLY_Q6_K].map(g.ggml_ftype_to_ggml_type)).toEqual([0, 14]);
  for (const mixed of [g.GGML_FTYPE_UNKNOWN, g.GGML_FTYPE_MOSTLY_Q4_1_SOME_F16, 99]) {
    expectError(() => g.ggml_ftype_to_ggml_type(mixed), "DTYPE", /no single type/);
  }
});

test("ops have C's names", () => {
  const ctx = context();
  const x = newTensor(ctx, [4]);
  expect([0, 1, 60, 100].map(g.ggml_op_name)).toEqual(["NONE", "DUP", "POOL_1D", "GLU"]);
  expect([g.ggml_gelu(ctx, x), g.ggml_swiglu(ctx, x), g.ggml_sqr(ctx, x)].map(g.ggml_op_desc)).toEqual([
    "GELU",
    "SWIGLU",
    "SQR",
  ]);
  expect(g.ggml_format_name(x, "blk.%02d.%s %zu%% %.1f", 7, "w", 3, 0.75).name).toBe("blk.07.w 3% 0.8");
});

test("halves and rows convert", () => {
  expect([g.ggml_fp32_to_fp16(-2), g.ggml_fp16_to_fp32(0x7bff)]).toEqual([0xc000, 65504]);
  expect([g.ggml_fp32_to_bf16(1.5).bits, g.ggml_bf16_to_fp32({ bits: 0xc040 })]).toEqual([0x3fc0, -3]);
  const [halves, floats] = [new Uint16Array(3), new Float32Array(3)];
  g.ggml_fp32_to_fp16_row(Float32Array.of(1, 0.5, 9), halves, 2);
  g.ggml_fp16_to_fp32_row(halves, floats, 3);
  expect([...halves, ...floats]).toEqual([0x3c00, 0x3800, 0, 1, 0.5, 0]);
  expectError(() => g.ggml_fp16_to_fp32_row(halves, floats, 4), "INDEX", /8 bytes.*6/);

  const [row, block, dot] = [Float32Array.from(count(32, 96)), new Uint8Array(34), { value: 0 }];
  const traits = g.ggml_get_type_traits_cpu(g.GGML_TYPE_Q8_0);
  traits.from_float?.(row, block, 32);
  traits.vec_dot(32, dot, 0, block, 0, new Float32Array(32).fill(2), 0, 1);
  expect(dot.value).toBe(32 * (96 + 127));
  expect(g.ggml_validate_row_data(g.GGML_TYPE_Q8_0, block, 34)).toBe(true);
  expect(g.ggml_validate_row_data(g.GGML_TYPE_Q8_0, block, 33)).toBe(false);
  block.set([0, 0x7c]);
  expect(g.ggml_validate_row_data(g.GGML_TYPE_Q8_0, block, 34)).toBe(false);
});

test("contiguity is judged axis by axis", () => {
  const ctx = context(true);
  const x = newTensor(ctx, [4, 3, 2]);
  const queries = [
    g.ggml_is_contiguous,
    g.ggml_is_contiguous_1,
    g.ggml_is_contiguous_2,
    g.ggml_is_contiguous_to_2,
    g.ggml_is_contiguous_rows,
    g.ggml_is_contiguously_allocated,
    g.ggml_is_permuted,
  ];
  const answers = (tensor: g.GgmlTensor) => queries.map((query) => Number(query(tensor))).join("");
  expect(answers(x)).toBe("1111110");
  expect(answers(g.ggml_view_3d(ctx, x, 2, 3, 2, 16, 48, 0))).toBe("0110100");
  expect(answers(g.ggml_view_3d(ctx, x, 4, 2, 2, 16, 48, 0))).toBe("0011100");
  expect(answers(g.ggml_transpose(ctx, x))).toBe("0000011");
  expect(g.ggml_is_contiguous_channels(g.ggml_permute(ctx, x, 2, 0, 1, 3))).toBe(true);
  expect([g.ggml_n_dims(x), g.ggml_nrows(x), g.ggml_is_matrix(x), g.ggml_is_3d(x)]).toEqual([3, 6, false, true]);
  expect([2, 3].map((length) => g.ggml_can_repeat(newTensor(ctx, [length]), x))).toEqual([true, false]);
  const index: g.Ref<number>[] = [{}, {}, {}];
  g.ggml_unravel_index(x, 22, index[0], index[1], index[2], null);
  expect(index.map((ref) => ref.value)).toEqual([2, 2, 1]);
});

test.each(["F32", "F16", "BF16", "F64", "I8", "I16", "I32", "I64"] as const)(
  "elements of %s go through any view",
  (name) => {
    const ctx = context();
    const x = newTensor(ctx, [3, 2], count(6), typeNamed(name));
    const turned = g.ggml_transpose(ctx, x);
    expect(read(turned)).toEqual([1, 4, 2, 5, 3, 6]);
    g.ggml_set_i32_nd(turned, 1, 0, 0, 0, -7);
    expect(g.ggml_get_i32_1d(x, 3)).toBe(-7);
    const corner = g.ggml_view_2d(ctx, x, 2, 2, x.nb[1], x.nb[0]);
    g.ggml_set_f32(corner, 9);
    expect(read(x)).toEqual([1, 9, 9, -7, 9, 9]);
    g.ggml_set_zero(g.ggml_view_2d(ctx, x, 1, 2, x.nb[1], x.nb[0]));
    expect(read(x)).toEqual([1, 0, 9, -7, 0, 9]);
    expect(read(g.ggml_set_i32(x, 5))).toEqual([5, 5, 5, 5, 5, 5]);
    expectError(() => g.ggml_get_f32_1d(x, 6), "INDEX", /element 6.*ne\[3,2,1,1\]/);
    expectError(() => g.ggml_set_f32_nd(x, 0, 2, 0, 0, 1), "INDEX", /\[0,2,0,0\]/);
  },
);

test("quantised elements can be read but not set", () => {
  const x = newTensor(context(), [32, 2], [], g.GGML_TYPE_Q8_0);
  x.data?.set([0, 0x38, 2, 6], 34);
  expect([0, 1].map((i) => g.ggml_get_f32_nd(x, i, 1, 0, 0))).toEqual([1, 3]);
  expectError(() => g.ggml_set_f32_1d(x, 0, 1), "DTYPE", /one by one/);
});

test("a context lists its tensors, and frees their memory", () => {
  const before = heapUsage().usedBytes;
  const ctx = g.ggml_init({ mem_size: 16 });
  const [a, b] = [g.ggml_new_f32(ctx, 1.5), g.ggml_set_name(newTensor(ctx, [100]), "b")];
  expect(g.ggml_get_first_tensor(ctx)).toBe(a);
  expect(g.ggml_get_next_tensor(ctx, a)).toBe(g.ggml_get_tensor(ctx, "b"));
  expect(g.ggml_get_next_tensor(ctx, b)).toBeNull();
  expect([g.ggml_used_mem(ctx), g.ggml_get_max_tensor_size(ctx)]).toEqual([2 * 368 + 16 + 400, 400]);
  g.ggml_get_data_f32(b)[99] = 3;
  expect([g.ggml_get_f32_1d(a, 0), g.ggml_get_f32_1d(b, 99)]).toEqual([1.5, 3]);
  g.ggml_free(ctx);
  expect(heapUsage().usedBytes).toBe(before);
  expectError(() => g.ggml_get_f32_1d(a, 0), "DISPOSED", /freed/);
  expectError(() => g.ggml_new_f32(ctx, 0), "DISPOSED", /context/);
});

test("bytes move in and out, in one range or in many", () => {
  const ctx = context();
  const [x, y] = [newTensor(ctx, [3, 2], count(6)), newTensor(ctx, [3, 2])];
  const column = new Float32Array(3);
  g.ggml_backend_tensor_get_2d(x, column, 4, 4, 2, 12, 8);
  expect([...column]).toEqual([2, 0, 5]);
  g.ggml_backend_tensor_set_2d_async(backendNamed("CPU"), x, column, 8, 4, 2, 12, 8);
  g.ggml_backend_tensor_memset(x, 0, 0, 4);
  expectError(() => g.ggml_backend_tensor_set_2d(x, column, 0, 4, 3, 12, 4), "INDEX", /outside the 24/);
  g.ggml_backend_tensor_copy(x, y);
  expect(read(y)).toEqual([0, 2, 2, 4, 5, 5]);
  expectError(() => g.ggml_backend_tensor_copy(x, newTensor(ctx, [6])), "SHAPE", /layout/);
});

test("tensors are placed in buffers", () => {
  const ctx = context(true);
  const [a, b, c] = [newTensor(ctx, [3]), newTensor(ctx, [8], [], g.GGML_TYPE_I8), newTensor(ctx, [2])];
  const buffer = g.ggml_backend_buft_alloc_buffer(g.ggml_backend_cpu_buffer_type(), 64);
  const talloc = g.ggml_tallocr_new(buffer);
  for (const tensor of [a, b]) g.ggml_tallocr_alloc(talloc, tensor);
  expectError(() => g.ggml_tallocr_alloc(talloc, c), "OUT_OF_MEMORY", /8 bytes.*at 64/);
  g.ggml_backend_buffer_clear(buffer, 2);
  expect([b.buffer === buffer, c.data, g.ggml_get_i32_1d(b, 7)]).toEqual([true, null, 2]);
  g.ggml_backend_buffer_free(buffer);
  expectError(() => read(a), "DISPOSED", /freed/);
  expectError(() => g.ggml_backend_buffer_get_size(buffer), "DISPOSED", /buffer/);

  const mapped = g.ggml_backend_cpu_buffer_from_ptr(Float32Array.of(1, 2, 3), 12);
  g.ggml_backend_tensor_alloc(mapped, c, g.ggml_backend_buffer_get_base(mapped) + 4);
  expect(read(c)).toEqual([2, 3]);
  g.ggml_backend_buffer_free(mapped);
});

test("the registry lists the devices, fastest first", () => {
  const devices = count(g.ggml_backend_dev_count(), 0).map(g.ggml_backend_dev_get);
  expect(devices.map(g.ggml_backend_dev_name).slice(-2)).toEqual(["wasm", "reference"]);
  expect(g.ggml_backend_get_device(backendNamed("CPU"))).toBe(devices[0]);
  expect([
    g.ggml_backend_init_by_name("CUDA0", null),
    g.ggml_backend_dev_by_type(g.GGML_BACKEND_DEVICE_TYPE_GPU),
  ]).toEqual([null, null]);
  const props: Partial<g.GgmlDeviceProps> = {};
  g.ggml_backend_dev_get_props(devices[0], props);
  expect(props.memory_total).toBeGreaterThan(props.memory_free as number);
  expect(g.ggml_cpu_has_wasm_simd()).toBe(Number(props.name === "wasm"));
  expect(g.ggml_backend_reg_get_proc_address(g.ggml_backend_cpu_reg(), "ggml_backend_set_n_threads")).toBe(
    g.ggml_backend_cpu_set_n_threads,
  );
});
