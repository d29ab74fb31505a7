import * as g from "ggml-ts/compat";
import { expect, test } from "vitest";
import { present } from "./support.js";

function reopened(gguf: g.GgufContext): g.GgufContext {
  const bytes = new Uint8Array(g.gguf_get_meta_size(gguf));
  g.gguf_get_meta_data(gguf, bytes);
  return present(g.gguf_init_from_buffer(bytes, bytes.length, { no_alloc: false, ctx: null }));
}

test.for([
  ["u8", g.GGUF_TYPE_UINT8, 255, Uint8Array.of(0, 255)],
  ["i8", g.GGUF_TYPE_INT8, -128, Int8Array.of(-128, 127)],
  ["u16", g.GGUF_TYPE_UINT16, 65_535, Uint16Array.of(0, 65_535)],
  ["i16", g.GGUF_TYPE_INT16, -32_768, Int16Array.of(-32_768, 1)],
  ["u32", g.GGUF_TYPE_UINT32, 2 ** 32 - 1, Uint32Array.of(0, 2 ** 32 - 1)],
  ["i32", g.GGUF_TYPE_INT32, -(2 ** 31), Int32Array.of(-(2 ** 31), 1)],
  ["u64", g.GGUF_TYPE_UINT64, 2 ** 53 - 1, BigUint64Array.of(0n, 2n ** 64n - 1n)],
  ["i64", g.GGUF_TYPE_INT64, -(2 ** 40), BigInt64Array.of(-(2n ** 63n), 1n)],
  ["f32", g.GGUF_TYPE_FLOAT32, Math.fround(0.1), Float32Array.of(Number.NaN, -0)],
  ["f64", g.GGUF_TYPE_FLOAT64, 0.1, Float64Array.of(1e300, 0.1)],
  ["bool", g.GGUF_TYPE_BOOL, true, Int8Array.of(1, 0)],
] as const)("%s is written and read back, alone and in an array", ([name, type, value, items]) => {
  const [set, get] = ["set", "get"].map((verb) => Reflect.get(g, `gguf_${verb}_val_${name}`));
  const out = g.gguf_init_empty();
  set(out, "one", value);
  g.gguf_set_arr_data(out, "many", type, items, 2);
  const gguf = reopened(out);
  expect(g.gguf_type_name(type)).toBe(name);
  expect([g.gguf_get_kv_type(gguf, 0), g.gguf_get_kv_type(gguf, 1)]).toEqual([type, g.GGUF_TYPE_ARRAY]);
  expect(get(gguf, 0)).toBe(value);
  expect(Number(g.gguf_get_val_data(gguf, 0)[0])).toBe(Number(value));
  expect([g.gguf_get_arr_type(gguf, 1), g.gguf_get_arr_n(gguf, 1)]).toEqual([type, 2]);
  expect(g.gguf_get_arr_data(gguf, 1)).toStrictEqual(items);
});

test("strings are written and read back, in a header that takes several reads", () => {
  const tokens = Array.from({ length: 20_000 }, (_, i) => `é${i}`);
  const out = g.gguf_init_empty();
  g.gguf_set_arr_str(out, "tokens", tokens, tokens.length);
  g.gguf_set_val_str(out, "name", "模型");
  const gguf = reopened(out);
  expect([g.gguf_get_arr_n(gguf, 0), g.gguf_get_arr_str(gguf, 0, 19_999)]).toEqual([20_000, "é19999"]);
  expect(g.gguf_get_val_str(gguf, 1)).toBe("模型");
  expect([8, 9, 13].map(g.gguf_type_name)).toEqual(["str", "arr", null]);
});

test("a header has the bytes that the format describes", () => {
  const gguf = g.gguf_init_empty();
  g.gguf_set_val_u16(gguf, "k", 0x1234);
  const bytes = Buffer.alloc(g.gguf_get_meta_size(gguf), 0xff);
  g.gguf_get_meta_data(gguf, bytes);
  const fields = "47475546 03000000 0000000000000000 0100000000000000 0100000000000000 6b 02000000 3412";
  expect(bytes.toString("hex")).toBe(fields.replaceAll(" ", "").padEnd(128, "0"));
  expect(g.gguf_get_data_offset(reopened(gguf))).toBe(39);
});

test("a key that is set or copied goes last, and removing one gives its id", () => {
  const [gguf, other] = [g.gguf_init_empty(), g.gguf_init_empty()];
  for (const key of ["a", "b", "c", "a"]) g.gguf_set_val_u8(gguf, key, 1);
  g.gguf_set_val_str(other, "b", "new");
  g.gguf_set_kv(gguf, other);
  expect([0, 1, 2].map((id) => g.gguf_get_key(gguf, id))).toEqual(["c", "a", "b"]);
  expect([g.gguf_remove_key(gguf, "a"), g.gguf_remove_key(gguf, "a"), g.gguf_get_n_kv(gguf)]).toEqual([1, -1, 2]);
  expect(g.gguf_get_val_str(gguf, g.gguf_find_key(gguf, "b"))).toBe("new");
});

test("mistakes throw, and say what to call", () => {
  const gguf = g.gguf_init_empty();
  g.gguf_set_val_u64(gguf, "wide", 2n ** 63n + 1n);
  g.gguf_set_arr_str(gguf, "words", ["a"], 1);
  expect(() => g.gguf_get_val_u32(gguf, 0)).toThrow(/"wide" has the type u64; call gguf_get_val_u64/);
  expect(() => g.gguf_get_val_u64(gguf, 0)).toThrow(/9223372036854775809.*gguf_get_val_data/);
  expect(g.gguf_get_val_data(gguf, 0)[0]).toBe(2n ** 63n + 1n);
  expect(() => g.gguf_get_arr_data(gguf, 1)).toThrow(/call gguf_get_arr_str/);
  expect(() => g.gguf_get_arr_str(gguf, 1, 1)).toThrow(/index is 1/);
  expect(() => g.gguf_get_val_u8(gguf, g.gguf_find_key(gguf, "absent"))).toThrow(/absent/);
  expect(() => g.gguf_set_val_u8(gguf, "wide", 256)).toThrow(/u8 cannot hold/);
  expect(() => g.gguf_set_arr_data(gguf, "k", g.GGUF_TYPE_INT32, new Int32Array(1), 2)).toThrow(/8 bytes/);
  expect(() => g.gguf_set_val_u32(gguf, g.GGUF_KEY_GENERAL_ALIGNMENT, 48)).toThrow(/power of two/);
  expect(() => g.gguf_set_val_i32(gguf, g.GGUF_KEY_GENERAL_ALIGNMENT, 64)).toThrow(/must be a u32/);
  expect(g.gguf_get_n_kv(gguf)).toBe(2);
  g.gguf_free(gguf);
  expect(() => g.gguf_get_n_kv(gguf)).toThrow(/has been freed/);
});
