import { execFileSync } from "node:child_process";
import { copyFileSync, existsSync, renameSync, truncateSync } from "node:fs";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { inspect } from "node:util";
import { gzipSync } from "node:zlib";
import { convertTensors, type FileSource, ggufBytes, openGguf } from "ggml-ts/gguf";
import { describe, expect, test } from "vitest";
import { parseGgufHeader } from "../../src/formats/gguf/header.js";
import { BUILT, bytesIn, expectError, fixture, fixtureBytes, scratchFolder, valuesIn } from "./support.js";

const path = fixture("sample.gguf");
const sample = fixtureBytes("sample.gguf");

const KEYS = [
  ["u8", "u8", 255],
  ["i8", "i8", -128],
  ["u16", "u16", 65534],
  ["i16", "i16", -32767],
  ["u32", "u32", 2 ** 32 - 2],
  ["i32", "i32", 7],
  ["u64", "u64", 2n ** 64n - 2n],
  ["i64", "i64", 1n - 2n ** 63n],
  ["f32", "f32", 10000],
  ["f64", "f64", 0.1],
  ["bool", "bool", true],
  ["__proto__", "string", "\ufeffcafé 🦙"],
  ["tokens", "string[]", ["a", "", "▁b"]],
  ["scores", "f32[]", [0.5, -1]],
  ["nested", "array[]", [[1, 2], ["x"]]],
] as const;

/** The sample with bytes replaced, `skip` bytes after the last occurrence of `marker`. */
function patched(marker: string, skip: number, bytes: number[] | string): Buffer {
  const copy = Buffer.from(sample);
  copy.set(Buffer.from(bytes as string), sample.lastIndexOf(marker) + marker.length + skip);
  return copy;
}

test("each string of an array is decoded by itself, whatever it and its neighbours hold", async () => {
  const odd = ["", "\0", "a\0b", "", "\ufeffa", "🦙", "é".repeat(8191), "x".repeat(16_383), "y".repeat(16_384), ""];
  const many = Array.from({ length: 9000 }, (_, i) => (i % 701 < odd.length ? odd[i % 701] : `Ġ${i}`));
  const lists = { odd, many, empty: [""], cut: ["one##", "##two"] };
  const bytes = Buffer.from(await ggufBytes({ metadata: lists }));
  // The halves of one character, at the end of a string and the start of the next.
  bytes.set([0xf0, 0x9f], bytes.indexOf("one##") + 3);
  bytes.set([0xa6, 0x99], bytes.indexOf("##two"));
  const { metadata } = await openGguf(bytes);
  expect(Object.fromEntries(metadata)).toEqual({ ...lists, cut: ["one\ufffd", "\ufffd\ufffdtwo"] });
});

test("an entry prints its array", async () => {
  const file = await openGguf(await ggufBytes({ metadata: { names: ["a", "b"] } }));
  expect(inspect(file.metadata.entry("names"))).toBe("{ type: 'string[]', value: [ 'a', 'b' ] }");
});

test.each<[string, FileSource]>([
  ["a path", path],
  ["a file URL", pathToFileURL(path)],
  ["a Blob", new Blob([sample])],
  ["unaligned bytes", Uint8Array.of(0, ...sample).subarray(1)],
  ["an ArrayBuffer", Uint8Array.from(sample).buffer],
  ["version 2", patched("GGUF", 0, [2])],
  ["alignment 128", fixture("aligned-128.gguf")],
  ["big-endian", fixture("big-endian.gguf")],
  ["the first shard", fixture("split-00001-of-00003.gguf")],
  ["the last shard", fixture("split-00003-of-00003.gguf")],
])("reads what gguf-py wrote: %s", async (_, source) => {
  await using file = await openGguf(source);
  expect(KEYS.map(([key]) => [key, file.metadata.entry(key)?.type, file.metadata.get(key)])).toEqual(KEYS);
  const plain = ["f32", "f16", "f64", "i8", "i16", "i32", "i64"];
  expect(file.tensors).toEqual([
    ...plain.map((name) => ({ name, dtype: name, shape: [2, 3] })),
    { name: "q8_0", dtype: "q8_0", shape: [2, 32] },
  ]);
  for (const name of plain) expect(await valuesIn(file, name)).toEqual([-2, -1, 0, 1, 2, 3]);
  const steps = Array.from({ length: 31 }, (_, i) => i);
  expect(await valuesIn(file, "q8_0")).toEqual([127, ...steps, -254, ...steps.map((i) => 2 * i)]);
});

test("any byte range of a big-endian tensor comes out little-endian", async () => {
  const file = await openGguf(fixture("big-endian.gguf"));
  for (const name of ["f64", "q8_0"]) {
    const whole = await bytesIn(await openGguf(sample), name);
    for (let start = 0; start < whole.length; start++) {
      const part = new Uint8Array(Math.min(37, whole.length - start));
      await file.readBytes(name, part, start);
      expect(part).toEqual(whole.slice(start, start + 37));
    }
  }
});

test("the parser asks for more until it has the header, and a long header is read in full", async () => {
  const facts = { label: "sample", size: sample.length };
  let length = 0;
  let parsed = parseGgufHeader(sample.subarray(0, length), facts);
  for (; typeof parsed === "number"; parsed = parseGgufHeader(sample.subarray(0, length), facts)) {
    expect(parsed).toBeGreaterThan(length);
    length = parsed;
  }
  expect(parsed.tensors).toHaveLength(8);
  const tokens = Array.from({ length: 50_000 }, (_, i) => `token ${i}`);
  expect((await openGguf(await ggufBytes({ metadata: { tokens } }))).metadata.get("tokens")).toEqual(tokens);
});

describe("bad files", () => {
  const lfs = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n";
  test.each<[Buffer | string, RegExp]>([
    ["", /it is empty/],
    [lfs, /Git LFS pointer.*git lfs pull/],
    ["\n<!DOCTYPE html><html>", /HTML/],
    ["tjgg\x03\0\0\0", /before GGUF/],
    [fixtureBytes("sample.safetensors"), /openSafetensors.*ggml-ts convert/],
    [gzipSync(sample), /compressed with gzip/],
    [Buffer.alloc(4096), /unfinished download/],
    [fixtureBytes("pytorch_model.bin"), /pickled PyTorch/],
    ["\x1b[2Jabc", /starts with "\\u001b\[2Jabc"/],
    [sample.subarray(0, 1150), /truncated.*1150 bytes.*tensor "q8_0"/],
    [patched("GGUF", 4, [0, 0, 0, 0, 1]), /truncated or damaged.*4294967296 tensors/],
    [patched("tokens", 8, [0, 0, 0, 1]), /truncated or damaged.*key "tokens", with 16777216 items/],
    [patched("scores", 0, [13]), /key "scores" has the unknown value type 13/],
    [patched("scores", -6, "tokens"), /duplicate key, "tokens"/],
    [patched("i64", -3, "i32"), /duplicate tensor name, "i32"/],
    [patched("q8_0", 0, [9]), /9 axes/],
    [patched("q8_0", 4, [31]), /\[2, 31\].*not whole blocks of q8_0/],
    [patched("q8_0", 12, Array(8).fill(255)), /impossible shape/],
    [patched("q8_0", 24, [0, 0]), /overlap/],
    [patched("i64", 24, [225]), /no multiple of 32/],
  ])("case %#", (contents, message) => expectError(openGguf(Buffer.from(contents as string)), "FORMAT", message));

  test("an unknown version", async () => {
    await expectError(openGguf(patched("GGUF", 0, [1])), "UNSUPPORTED", /version 1/);
  });

  test("an unknown tensor type hides nothing else, and is never dropped silently", async () => {
    const file = await openGguf(patched("i32", 20, [31]));
    expect(file.unknownTensors).toEqual([{ name: "i32", typeId: 31, shape: [2, 3], index: 5 }]);
    expect([file.tensors.length, file.metadata.get("u8")]).toEqual([7, 255]);
    expect(await valuesIn(file, "i64")).toEqual([-2, -1, 0, 1, 2, 3]);
    const message = /"i32" has the type number 31/;
    await expectError(file.read("i32"), "UNSUPPORTED", message);
    await expectError(ggufBytes({ tensors: file }), "UNSUPPORTED", message);
    await expectError(() => convertTensors(file, () => "f16"), "UNSUPPORTED", message);
  });

  test("a cut at any byte before the last tensor's end is called truncation", async () => {
    const end = sample.length - 28;
    for (let length = 4; length < end; length++) {
      await expectError(openGguf(sample.subarray(0, length)), "FORMAT", /truncated/);
    }
    expect(await valuesIn(await openGguf(sample.subarray(0, end)), "q8_0")).toHaveLength(64);
  });

  test("a missing, misnamed or lone shard", async () => {
    const folder = scratchFolder();
    const name = (index: number) => `split-0000${index}-of-00003.gguf`;
    for (const index of [1, 2]) copyFileSync(fixture(name(index)), join(folder, name(index)));
    await expectError(openGguf(join(folder, name(1))), "NOT_FOUND", /shard.*missing.*split-00003-of-00003/);
    copyFileSync(fixture(name(2)), join(folder, name(3)));
    await expectError(openGguf(join(folder, name(1))), "FORMAT", /shard 3 of 3/);
    await expectError(openGguf(fixtureBytes(name(2))), "ARGUMENT", /one of the 3 shards/);
  });
});

test("bad sources, names and ranges", async () => {
  await expectError(openGguf(fixture("absent.gguf")), "NOT_FOUND", /absent\.gguf: no such file/);
  await expectError(openGguf(fixture("sharded")), "ARGUMENT", /is a folder/);
  await expectError(openGguf(5 as never), "ARGUMENT", /expected a path.*got 5/);
  await expectError(openGguf(path, { signal: AbortSignal.abort() }), "ABORTED", /aborted/);
  const file = await openGguf(fixture("codecs.gguf"));
  await expectError(file.read("decoded"), "NOT_FOUND", /no tensor named "decoded".*"q8_0.decoded"/);
  await expectError(file.readBytes("source", new Uint8Array(2), 8191), "INDEX", /2 bytes from offset 8191.*has 8192/);
  await expectError(file.readBytes("source", new Uint8Array(2), -1), "INDEX", /offset -1/);
  await expectError(file.readBytes("source", new Float32Array(2) as never, 0), "ARGUMENT", /Float32Array/);
});

test("closing lets a read finish, is idempotent, and refuses later reads", async () => {
  const file = await openGguf(path);
  const [values] = await Promise.all([valuesIn(file, "i8"), file.close(), file.close()]);
  expect(values).toEqual([-2, -1, 0, 1, 2, 3]);
  await expectError(file.read("i8"), "DISPOSED", /closed/);
});

test("an open file outlives its name, and notices shrinking", async () => {
  const copy = join(scratchFolder(), "copy.gguf");
  copyFileSync(path, copy);
  await using file = await openGguf(copy);
  renameSync(copy, `${copy}.moved`);
  expect(await valuesIn(file, "f32")).toEqual([-2, -1, 0, 1, 2, 3]);
  truncateSync(`${copy}.moved`, 1100);
  await expectError(file.read("f32"), "IO", /shrunk/);
  await expectError(file.read("q8_0"), "IO", /shrunk/);
});

test.skipIf(!existsSync("/dev/fd"))("files that fail or are forgotten are closed silently (needs /dev/fd)", () => {
  const script = `
    import { readdirSync } from "node:fs";
    import { openGguf } from ${JSON.stringify(BUILT)};
    process.on("warning", console.log);
    const count = () => readdirSync("/dev/fd").length;
    await (await openGguf(process.argv[1])).close();
    const before = count();
    for (let i = 0; i < 20; i++) await openGguf(process.argv[2]).catch(() => {});
    const afterFailures = count() - before;
    await (async () => { for (let i = 0; i < 50; i++) await openGguf(process.argv[1]); })();
    for (let i = 0; i < 200 && count() > before; i++) await new Promise((resolve) => { gc(); setTimeout(resolve, 5); });
    console.log(afterFailures, count() - before);`;
  const args = ["--expose-gc", "--input-type=module", "-e", script, path, fixture("pytorch_model.bin")];
  expect(execFileSync(process.execPath, args, { encoding: "utf8" })).toBe("0 0\n");
});
