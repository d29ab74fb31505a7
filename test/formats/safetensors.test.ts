import { copyFileSync, cpSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { openModelFolder, openSafetensors } from "ggml-ts/gguf";
import { expect, test } from "vitest";
import { expectError, fixture, fixtureBytes, scratchFolder, valuesIn } from "./support.js";

function build(header: unknown, dataBytes: number): Buffer {
  const json = Buffer.from(typeof header === "string" ? header : JSON.stringify(header), "latin1");
  return Buffer.concat([new Uint8Array(BigUint64Array.of(BigInt(json.length)).buffer), json, Buffer.alloc(dataBytes)]);
}

const f32 = (start: number, shape: unknown = [1]) => ({ dtype: "F32", shape, data_offsets: [start, start + 4] });

test("reads what safetensors wrote", async () => {
  await using file = await openSafetensors(fixture("sample.safetensors"));
  expect([...file.metadata]).toEqual([["format", "pt"]]);
  for (const name of ["f32", "f16", "bf16", "f64", "i8", "i16", "i32", "i64"]) {
    expect(file.tensors).toContainEqual({ name, dtype: name, shape: [2, 3] });
    expect(await valuesIn(file, name)).toEqual([-2, -1, 0, 1, 2, 3]);
  }
  for (const bits of [8, 16, 32]) {
    expect(await valuesIn(file, `u${bits}`)).toEqual([2 ** bits - 2, 2 ** bits - 1, 0, 1, 2, 3]);
  }
  expect((await file.read("bool")).data).toEqual(Uint8Array.of(1, 1, 0, 1, 1, 1));
  expect(await file.read("scalar")).toEqual({ dtype: "f32", shape: [], data: Float32Array.of(2.5) });
  expect(await file.read("empty")).toEqual({ dtype: "f32", shape: [0, 4], data: new Float32Array() });
});

test.each(["sharded", "sharded/model.safetensors.index.json"])("%s opens all shards", async (name) => {
  await using file = await openSafetensors(fixture(name));
  expect(file.tensors.map((tensor) => tensor.name)).toEqual(["a", "b", "c"]);
  expect(await valuesIn(file, "c")).toEqual([2, 2, 2, 2]);
});

test("__proto__ is only a name", async () => {
  const file = await openSafetensors(build(`{"__proto__":${JSON.stringify(f32(0))}}  `, 4));
  expect(await valuesIn(file, "__proto__")).toEqual([0]);
});

test.each<[Buffer, RegExp]>([
  [fixtureBytes("pytorch_model.bin"), /pickled PyTorch checkpoint.*save_file/],
  [fixtureBytes("sample.gguf"), /GGUF file; open it with openGguf/],
  [fixtureBytes("sample.safetensors").subarray(0, 100), /truncated.*the header/],
  [build({ a: f32(0) }, 3), /truncated.*tensor "a"/],
  [build({ a: f32(0) }, 5), /1 bytes at its end/],
  [build({ a: f32(0), b: f32(8) }, 12), /"b" follows a gap/],
  [build({ a: f32(0), b: f32(2) }, 6), /"b" overlaps/],
  [build({ a: f32(0, [2]) }, 4), /has 4 bytes, but \[2\] of F32 takes 8/],
  [build({ a: f32(0, [-1, -1]) }, 4), /lacks a valid/],
  [
    build(`{"a\\"}:":${JSON.stringify(f32(0))}, "\\u0061\\"}:" :${JSON.stringify(f32(4))}}`, 8),
    /duplicate tensor name, "a/,
  ],
  [build({ a: null }, 0), /lacks a valid/],
  [build({ __metadata__: { a: 1 } }, 0), /not an object of strings/],
  [build("{nope", 0), /JSON is invalid/],
  [build('{"\xff":1}', 0), /not valid UTF-8/],
])("a bad file, case %#", (bytes, message) => expectError(openSafetensors(bytes), "FORMAT", message));

test("a dtype that we lack", () => {
  const bytes = build({ a: { dtype: "F8_E4M3", shape: [1], data_offsets: [0, 1] } }, 1);
  return expectError(openSafetensors(bytes), "UNSUPPORTED", /"a" has the dtype "F8_E4M3"/);
});

test("bad folders and indexes", async () => {
  const folder = scratchFolder();
  await expectError(openSafetensors(folder), "NOT_FOUND", /model\.safetensors: no such file/);
  copyFileSync(fixture("pytorch_model.bin"), join(folder, "pytorch_model.bin"));
  await expectError(openSafetensors(folder), "UNSUPPORTED", /only pytorch_model\.bin: a pickled/);
  cpSync(fixture("sharded"), folder, { recursive: true });
  rmSync(join(folder, "model-00002-of-00002.safetensors"));
  await expectError(openSafetensors(folder), "NOT_FOUND", /shard.*missing.*00002-of-00002/);
  for (const [index, message] of [
    [{ weight_map: { a: "../model.safetensors" } }, /no file in its folder/],
    [{ weight_map: { z: "model-00001-of-00002.safetensors" } }, /"z".*lacks it/],
    [{}, /no "weight_map"/],
  ] as const) {
    writeFileSync(join(folder, "model.safetensors.index.json"), JSON.stringify(index));
    await expectError(openSafetensors(folder), "FORMAT", message);
  }
});

test("a local model folder", async () => {
  const folder = await openModelFolder(fixture("sharded"));
  expect([await folder.has("config.json"), await folder.has("tokenizer.json")]).toEqual([true, false]);
  expect(await folder.json("config.json")).toEqual({ model_type: "sample" });
  expect(await folder.text("config.json")).toBe('{"model_type": "sample"}\n');
  expect((await folder.weights()).tensors).toHaveLength(3);
  await expectError(folder.json("tokenizer.json"), "NOT_FOUND", /tokenizer\.json/);
  await expectError(folder.text("../sample.gguf"), "ARGUMENT", /no name for a file/);
  await expectError(openModelFolder(fixture("sample.gguf")), "ARGUMENT", /is not a folder/);
  await expectError(openModelFolder("some-owner/some-model"), "NOT_FOUND", /write hf:some-owner\/some-model/);

  const clone = scratchFolder();
  writeFileSync(join(clone, "tokenizer.json"), "version https://git-lfs.github.com/spec/v1\n");
  await expectError((await openModelFolder(clone)).json("tokenizer.json"), "FORMAT", /Git LFS pointer/);
});

test("a folder's JSON may have NaN and Infinity, as Python writes them", async () => {
  const folder = scratchFolder();
  writeFileSync(join(folder, "config.json"), '{"limit": [-Infinity, Infinity], "a\\"NaN": NaN, "word": "Infinity"}');
  const expected = { limit: [-Infinity, Infinity], 'a"NaN': NaN, word: "Infinity" };
  expect(await (await openModelFolder(folder)).json("config.json")).toEqual(expected);
});
