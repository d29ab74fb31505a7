import { spawnSync } from "node:child_process";
import { chmodSync, copyFileSync, readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import {
  convertTensors,
  type GgufInput,
  ggufBytes,
  ggufValue,
  openGguf,
  type Progress,
  type TensorSource,
  tensorsOf,
  writeGguf,
} from "ggml-ts/gguf";
import { describe, expect, test } from "vitest";
import { BUILT, expectError, fixture, fixtureBytes, scratchFolder, valuesIn } from "./support.js";

const zeros = (length: number): TensorSource => tensorsOf({ w: { data: new Float32Array(length), shape: [length] } });

test.each([
  ["sample.gguf", "sample.gguf"],
  ["aligned-128.gguf", "aligned-128.gguf"],
  ["codecs.gguf", "codecs.gguf"],
  ["big-endian.gguf", "sample.gguf"],
  ["split-00001-of-00003.gguf", "sample.gguf"],
])("rewriting %s gives gguf-py's %s, byte for byte", async (input, expected) => {
  await using file = await openGguf(fixture(input));
  const out = join(scratchFolder(), "out.gguf");
  await writeGguf(out, { metadata: file.metadata, tensors: file });
  expect(readFileSync(out).equals(fixtureBytes(expected))).toBe(true);
  expect(fixtureBytes(expected).equals(await ggufBytes({ metadata: file.metadata, tensors: file }))).toBe(true);
});

describe("metadata", () => {
  test.each<[GgufInput, string, unknown]>([
    [7, "u32", 7],
    [-7, "i32", -7],
    [2 ** 32, "i64", 2n ** 32n],
    [7n, "i64", 7n],
    [2n ** 63n, "u64", 2n ** 63n],
    [0.1, "f32", Math.fround(0.1)],
    [NaN, "f32", NaN],
    [1e-60, "f64", 1e-60],
    [false, "bool", false],
    [[1, 2], "i32[]", [1, 2]],
    [[1, 2 ** 31], "u32[]", [1, 2 ** 31]],
    [[1, 0.5], "f32[]", [1, 0.5]],
    [Uint8Array.of(1), "u8[]", [1]],
    [new Float64Array(), "f64[]", []],
    [BigUint64Array.of(1n), "u64[]", [1n]],
    [[["a"], ggufValue("u16[]", [])], "array[]", [["a"], []]],
    [ggufValue("f32", 10000), "f32", 10000],
    [ggufValue("u64", 5), "u64", 5n],
  ])("%o is stored as %s", async (given, type, value) => {
    const { metadata } = await openGguf(await ggufBytes({ metadata: { key: given, absent: undefined } }));
    expect([...metadata]).toEqual([["key", value]]);
    expect(metadata.entry("key")?.type).toBe(type);
  });

  test("editing keeps positions, types and bytes, invalid UTF-8 too", async () => {
    const original = fixtureBytes("sample.gguf");
    original[original.indexOf("caf")] = 0xff;
    const file = await openGguf(original);
    const edited = file.metadata.with({ f32: 500, u8: 256, i8: undefined, extra: file.metadata.entry("u16") });
    expect(["f32", "u8", "i8", "extra"].map((key) => edited.entry(key)?.type)).toEqual([
      "f32",
      "u32",
      undefined,
      "u16",
    ]);
    expect(file.metadata.get("f32")).toBe(10000);
    const restored = file.metadata.with({ f32: 500, extra: 1 }).with({ f32: 10000, extra: undefined });
    expect(original.equals(await ggufBytes({ metadata: restored, tensors: file }))).toBe(true);
  });

  test("a change that plain JavaScript makes to the map is written", async () => {
    const { metadata } = await openGguf(fixtureBytes("sample.gguf"));
    (metadata as unknown as Map<string, number>).set("u16", 3);
    const written = await openGguf(await ggufBytes({ metadata }));
    expect({ ...written.metadata.entry("u16") }).toEqual({ type: "u16", value: 3 });
  });

  test("values that GGUF cannot hold", async () => {
    const cyclic: unknown[] = [];
    cyclic.push(cyclic);
    const refuses = (key: unknown, message: RegExp) =>
      expectError(ggufBytes({ metadata: { key: key as GgufInput } }), "ARGUMENT", message);
    await refuses(null, /key "key".*got null/);
    await refuses({ a: 1 }, /got an object/);
    await refuses([1, "a"], /share no type/);
    await refuses([], /empty array.*ggufValue/);
    await refuses(2n ** 64n, /got 18446744073709551616/);
    await refuses(cyclic, /nest at most 16/);
    await expectError(() => ggufValue("u8[]", [1, 256]), "ARGUMENT", /u8\[\] cannot hold 256, at index 1/);
    await expectError(() => ggufValue("i32", 0.5), "ARGUMENT", /i32 cannot hold 0.5/);
    await expectError(() => ggufValue("float" as never, 1), "ARGUMENT", /unknown GGUF value type "float"/);
    await expectError(ggufBytes({ metadata: { "general.alignment": 0 } }), "ARGUMENT", /alignment must be/);
  });
});

test("scalars, empty tensors, trailing ones and an odd alignment survive", async () => {
  const tensors = tensorsOf({
    scalar: { data: Float32Array.of(2.5), shape: [] },
    ones: { data: Int32Array.of(1, 2), shape: [1, 1, 2, 1, 1] },
    empty: { data: new Float32Array(), shape: [0, 32], dtype: "q4_0" },
  });
  const file = await openGguf(await ggufBytes({ metadata: { "general.alignment": 24 }, tensors }));
  expect([file.alignment, file.tensors]).toEqual([24, tensors.tensors]);
  expect(await Promise.all(file.tensors.map(({ name }) => valuesIn(file, name)))).toEqual([[2.5], [1, 2], []]);
});

test("tensors that GGUF cannot hold", async () => {
  const mask = tensorsOf({ mask: { data: Uint8Array.of(1), shape: [1] } });
  await expectError(ggufBytes({ tensors: mask }), "DTYPE", /"mask".*bool.*i8/);
  const twice = { tensors: [...zeros(1).tensors, ...zeros(1).tensors], readBytes: async () => {} };
  await expectError(ggufBytes({ tensors: twice }), "ARGUMENT", /duplicate tensor name "w"/);
  await expectError(ggufBytes({ tensors: { w: [1] } as never }), "ARGUMENT", /TensorSource.*tensorsOf/);
  await expectError(ggufBytes({ weights: mask } as never), "ARGUMENT", /property "weights"/);
});

test("a large tensor streams in bounded chunks, with progress", async () => {
  const data = Int32Array.from({ length: 2_500_000 }, (_, i) => i);
  const inner = tensorsOf({ w: { data, shape: [data.length] } });
  const reads: number[] = [];
  const tensors: TensorSource = {
    tensors: inner.tensors,
    readBytes(name, target, offset) {
      reads.push(target.length);
      return inner.readBytes(name, target, offset);
    },
  };
  const out = join(scratchFolder(), "out.gguf");
  const progress: Progress[] = [];
  await writeGguf(out, { tensors }, { onProgress: (step) => progress.push(step) });
  expect(Math.max(...reads)).toBeLessThanOrEqual(2 ** 22);
  expect(progress.at(-1)).toEqual({ file: out, loaded: statSync(out).size, total: statSync(out).size });
  await using written = await openGguf(out);
  expect(Buffer.from((await written.read("w")).data.buffer).equals(Buffer.from(data.buffer))).toBe(true);
});

test("a file can be converted over itself, and stays as private as it was", async () => {
  const path = join(scratchFolder(), "model.gguf");
  copyFileSync(fixture("codecs.gguf"), path);
  chmodSync(path, 0o600);
  const { mode } = statSync(path);
  await using old = await openGguf(path);
  await writeGguf(path, { tensors: convertTensors(old, ({ name }) => (name === "source" ? "q4_0" : undefined)) });
  await using converted = await openGguf(path);
  expect(await valuesIn(converted, "source")).toEqual(await valuesIn(old, "q4_0.decoded"));
  expect(statSync(path).mode).toBe(mode);
});

describe("a failed write leaves the old file, and nothing else", () => {
  async function expectUntouched(write: (path: string) => Promise<void> | void): Promise<void> {
    const folder = scratchFolder();
    writeFileSync(join(folder, "out.gguf"), "old");
    await write(join(folder, "out.gguf"));
    expect([readdirSync(folder), readFileSync(join(folder, "out.gguf"), "utf8")]).toEqual([["out.gguf"], "old"]);
  }

  test("a bad value", () => {
    const tensors = tensorsOf({ w: { data: new Float32Array(32).fill(NaN), shape: [32], dtype: "q8_0" } });
    return expectUntouched((path) => expectError(writeGguf(path, { tensors }), "ARGUMENT", /tensor "w".*NaN/));
  });

  test("an abort, even at the last byte", () => {
    const controller = new AbortController();
    const onProgress = ({ loaded, total }: Progress) => loaded === total && controller.abort();
    const options = { signal: controller.signal, onProgress };
    return expectUntouched((path) => expectError(writeGguf(path, { tensors: zeros(99) }, options), "ABORTED", /abort/));
  });

  test.skipIf(process.platform === "win32")("no room (needs ulimit)", () =>
    expectUntouched((path) => {
      const script = `import { writeGguf } from ${JSON.stringify(BUILT)};
        await writeGguf(process.argv[1], { metadata: { text: "x".repeat(1e5) } })
          .catch((error) => console.log(error.code, error.message));`;
      const node = [process.execPath, "--input-type=module", "-e", script, path];
      const { stdout } = spawnSync("sh", ["-c", 'ulimit -f 8 && exec "$@"', "sh", ...node], { encoding: "utf8" });
      expect(stdout).toBe(`IO cannot write ${path}: file too large\n`);
    }),
  );

  test("a path that cannot be written", async () => {
    const folder = scratchFolder();
    await expectError(writeGguf(folder, {}), "ARGUMENT", /it is a folder/);
    await expectError(writeGguf(join(folder, "no", "out.gguf"), {}), "NOT_FOUND", /cannot write .*out\.gguf/);
    await expectError(writeGguf("hf:owner/name/out.gguf", {}), "ARGUMENT", /local file/);
    expect(readdirSync(folder)).toEqual([]);
  });
});
