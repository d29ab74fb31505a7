import * as g from "ggml-ts/compat";
import { expect, test } from "vitest";

function wave(count: number): Float32Array {
  return Float32Array.from({ length: count }, (_, i) => Math.sin(i * i));
}

function quantizeRows(type: number, columns: number, rows: number): number {
  const count = columns * rows;
  return g.ggml_quantize_chunk(type, wave(count), new Uint8Array(4 * count), 0, rows, columns, null);
}

test("rows must be whole blocks, even where the whole tensor is", () => {
  expect(() => quantizeRows(g.GGML_TYPE_Q4_K, 4544, 4)).toThrow(/blocks of 256, but n_per_row is 4544/);
  expect(() => quantizeRows(g.GGML_TYPE_Q4_K, 14, 14 * 3 * 32)).toThrow(/blocks of 256, but n_per_row is 14/);
  expect(quantizeRows(g.GGML_TYPE_Q4_K, 256, 3)).toBe(432);
});

test("start picks the same rows of src and dst", () => {
  const src = Float32Array.from({ length: 96 }, (_, i) => 159 - i);
  const dst = new Uint8Array(3 * 34).fill(0xee);
  expect(g.ggml_quantize_chunk(g.GGML_TYPE_Q8_0, src, dst, 32, 1, 32, null)).toBe(34);
  // The row's peak is 127, so its scale is exactly 1.
  const untouched = new Array(34).fill(0xee);
  expect([...dst]).toEqual([...untouched, 0x00, 0x3c, ...src.subarray(32, 64), ...untouched]);
  expect(() => g.ggml_quantize_chunk(g.GGML_TYPE_Q8_0, src, dst, 1, 1, 32, null)).toThrow(/whole rows of 32/);
  expect(() => g.ggml_quantize_chunk(g.GGML_TYPE_Q8_0, src, dst, 64, 2, 32, null)).toThrow(/src: 512 bytes/);
});

test("three types require an imatrix, as in C", () => {
  for (const type of [g.GGML_TYPE_IQ2_XXS, g.GGML_TYPE_IQ2_XS, g.GGML_TYPE_IQ1_S]) {
    expect(g.ggml_quantize_requires_imatrix(type)).toBe(true);
    expect(() => quantizeRows(type, 256, 1)).toThrow(/needs an imatrix/);
  }
  expect([g.GGML_TYPE_IQ1_M, g.GGML_TYPE_Q4_K].map(g.ggml_quantize_requires_imatrix)).toEqual([false, false]);
});

test("an imatrix lowers the error in the columns that it favours", () => {
  const [type, src] = [g.GGML_TYPE_Q4_K, wave(2048)];
  const imatrix = Float32Array.from({ length: 256 }, (_, column) => (column % 8 === 0 ? 1000 : 1));
  function favouredError(weights: Float32Array | null): number {
    const [dst, decoded] = [new Uint8Array(8 * 144), new Float32Array(src.length)];
    g.ggml_quantize_chunk(type, src, dst, 0, 8, 256, weights);
    g.ggml_get_type_traits(type).to_float(dst, decoded, src.length);
    return decoded.reduce((sum, value, i) => sum + (i % 8 === 0 ? (value - src[i]) ** 2 : 0), 0);
  }
  g.ggml_quantize_init(type);
  expect(favouredError(imatrix)).toBeLessThan(0.8 * favouredError(null));
  g.ggml_quantize_free();
});
