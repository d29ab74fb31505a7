// Other writers' files, through gguf.h.
import { appendFileSync, readFileSync, statSync, truncateSync } from "node:fs";
import { pathToFileURL } from "node:url";
import * as g from "ggml-ts/compat";
import { expect, test } from "vitest";
import { loadFile, newContext, scratchPath, valuesOf } from "../compat/gguf/support.js";
import { sharedPath } from "../support/tools.js";

const SHARED = pathToFileURL(sharedPath("gguf/"));
const VALUES = { a: [1, 2, 3, 4, 5, 6], h: [0.5, -1, 2] };

function variant(name: string): URL {
  return new URL(`variants/${name}.gguf`, SHARED);
}

test.for([
  "plain",
  "alignment-64",
  "big-endian",
  "empty-and-nested-arrays",
  "long-names",
  "no-final-padding",
  "odd-strings-and-integers",
  "version-2",
])("the variant %s opens, and is the same once it is rewritten", (name) => {
  const [first, copy] = [loadFile(variant(name)), scratchPath()];
  expect(g.gguf_write_to_file(first.gguf, copy, false)).toBe(true);
  for (const { gguf, tensor } of [first, loadFile(copy)]) {
    expect(g.gguf_get_val_u32(gguf, g.gguf_find_key(gguf, "sample.count"))).toBe(7);
    expect({ a: valuesOf(tensor("a")), h: valuesOf(tensor("h")) }).toEqual(VALUES);
    expect(tensor("a").ne).toEqual([3, 2, 1, 1]);
    expect(valuesOf(tensor("q"))).toEqual(Array.from({ length: 32 }, (_, i) => i / 4 - 4));
  }
  const isNormalised = ["big-endian", "no-final-padding", "version-2"].includes(name);
  expect(readFileSync(copy)).toEqual(readFileSync(variant(isNormalised ? "plain" : name)));
});

test("a file with no tensors opens, and so does each part of a split one", () => {
  const { gguf } = loadFile(variant("no-tensors"));
  expect([g.gguf_get_n_tensors(gguf), g.gguf_get_data_offset(gguf)]).toEqual([0, 98]);
  const parts = [1, 2, 3].map((part) => loadFile(variant(`split-0000${part}-of-00003`)));
  const [a, h] = ["a", "h"].map((name) => parts.flatMap(({ ctx }) => g.ggml_get_tensor(ctx, name) ?? [])[0]);
  expect({ a: valuesOf(a), h: valuesOf(h) }).toEqual(VALUES);
});

test("a Conv1d from gguf-py gives PyTorch's result, and not before it is computed", () => {
  const { ctx, tensor } = loadFile(new URL("conv1d.gguf", SHARED));
  expect(tensor("weight").ne).toEqual([10, 1, 512, 1]);
  const result = g.ggml_conv_1d(ctx, tensor("weight"), tensor("input"), 5, 0, 1);
  expect(result.ne).toEqual(tensor("expected").ne);
  expect(() => g.ggml_get_data_f32(result)).toThrow(/not been computed.*ggml_graph_compute_with_ctx/);
  const graph = g.ggml_new_graph(ctx);
  g.ggml_build_forward_expand(graph, result);
  g.ggml_graph_compute_with_ctx(ctx, graph, 1);
  const expected = g.ggml_get_data_f32(tensor("expected"));
  const errors = g.ggml_get_data_f32(result).map((value, i) => Math.abs(value - expected[i]));
  expect(errors.reduce((a, b) => Math.max(a, b))).toBeLessThan(1e-5);
});

test("a tensor past 4 GiB of a sparse file is read by range", () => {
  const [ctx, out, path] = [newContext(true), g.gguf_init_empty(), scratchPath()];
  g.gguf_add_tensor(out, g.ggml_set_name(g.ggml_new_tensor_1d(ctx, g.GGML_TYPE_F32, 2), "last"));
  const meta = Buffer.alloc(g.gguf_get_meta_size(out));
  g.gguf_get_meta_data(out, meta);
  // After the name come the rank, one extent and the type, and then the offset.
  meta.writeBigUInt64LE(5n * 2n ** 30n, meta.indexOf("last") + 4 + 4 + 8 + 4);
  appendFileSync(path, meta);
  truncateSync(path, meta.length + 5 * 2 ** 30);
  appendFileSync(path, Float32Array.of(7, 8));
  expect(statSync(path).size).toBeGreaterThan(2 ** 32);
  const { gguf, tensor } = loadFile(path);
  expect(g.gguf_get_tensor_offset(gguf, 0)).toBe(5 * 2 ** 30);
  expect([...g.ggml_get_data_f32(tensor("last"))]).toEqual([7, 8]);
});
