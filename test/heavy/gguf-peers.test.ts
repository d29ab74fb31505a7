import { execFileSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { GGMLQuantizationType, GGUFValueType, gguf } from "@huggingface/gguf";
import {
  type DType,
  type GgufType,
  ggufBytes,
  ggufValue,
  openGguf,
  tensorsOf,
  writeGguf,
  writeGgufShards,
} from "ggml-ts/gguf";
import { beforeEach, describe, expect, test } from "vitest";
import { bytesIn, scratchFolder } from "../formats/support.js";
import { needsLlamaCpp } from "../support/skips.js";
import { llamaCppPath, pythonPath } from "../support/tools.js";

const KEYS: [GgufType, keyof typeof GGUFValueType, number | bigint | boolean | string | string[]][] = [
  ["u8", "UINT8", 255],
  ["i8", "INT8", -128],
  ["u16", "UINT16", 65535],
  ["i16", "INT16", -32768],
  ["u32", "UINT32", 2 ** 32 - 1],
  ["i32", "INT32", -(2 ** 31)],
  ["u64", "UINT64", 2n ** 64n - 1n],
  ["i64", "INT64", -(2n ** 63n)],
  ["f32", "FLOAT32", 0.5],
  ["f64", "FLOAT64", 0.1],
  ["bool", "BOOL", true],
  ["string", "STRING", "café 🦙"],
  ["string[]", "ARRAY", ["a", ""]],
];
const DTYPES: DType[] = ["f32", "f16", "q4_0", "q8_0", "q4_k", "q6_k", "mxfp4", "nvfp4"];
const data = Float32Array.from({ length: 3 * 256 }, (_, i) => Math.sin(i));
const contents = {
  metadata: new Map(KEYS.map(([type, , value]) => [`key.${type}`, ggufValue(type, value)])),
  tensors: tensorsOf(new Map(DTYPES.map((dtype) => [dtype, { data, shape: [3, 256], dtype }]))),
};

/** As we write it, less the split keys that llama.cpp leaves in a merged file. */
async function rewritten(path: string): Promise<Uint8Array> {
  await using file = await openGguf(path);
  const splitKeys = { "split.no": undefined, "split.count": undefined, "split.tensors.count": undefined };
  return await ggufBytes({ metadata: file.metadata.with(splitKeys), tensors: file });
}

async function written(): Promise<string> {
  const path = join(scratchFolder(), "ours.gguf");
  await writeGguf(path, contents);
  return path;
}

test("@huggingface/gguf reads what we write", async () => {
  const path = await written();
  const { typedMetadata, tensorInfos, tensorDataOffset } = await gguf(path, {
    allowLocalFile: true,
    typedMetadata: true,
  });
  for (const [type, theirs, value] of KEYS) {
    expect(typedMetadata[`key.${type}`]).toMatchObject({ type: GGUFValueType[theirs], value });
  }
  expect(tensorInfos.map(({ name, dtype, shape }) => [name, GGMLQuantizationType[dtype], shape])).toEqual(
    DTYPES.map((dtype) => [dtype, dtype.toUpperCase(), [256n, 3n]]),
  );
  for (const { name, offset } of tensorInfos) {
    const bytes = await bytesIn(contents.tensors, name);
    const start = Number(tensorDataOffset + offset);
    expect(new Uint8Array(readFileSync(path).subarray(start, start + bytes.length))).toEqual(bytes);
  }
});

describe("llama-gguf-split", () => {
  beforeEach(needsLlamaCpp);
  const tool = (...args: string[]) => execFileSync(llamaCppPath("llama-gguf-split"), args, { stdio: "pipe" });

  test.each([{ maxTensors: 3 }, { maxBytes: 2000 }, {}])("merges our shards of %o", async (limits) => {
    const folder = scratchFolder();
    const [first] = await writeGgufShards(join(folder, "ours"), contents, limits);
    tool("--merge", first, join(folder, "merged.gguf"));
    expect(await rewritten(join(folder, "merged.gguf"))).toEqual(await ggufBytes(contents));
  });

  test("makes the same shards as we do, which we open", async () => {
    const folder = scratchFolder();
    tool("--split-max-tensors", "3", await written(), join(folder, "theirs"));
    const ours = await writeGgufShards(join(folder, "ours"), contents, { maxTensors: 3 });
    const theirs = [1, 2, 3].map((i) => join(folder, `theirs-0000${i}-of-00003.gguf`));
    expect(ours.map((path) => readFileSync(path))).toEqual(theirs.map((path) => readFileSync(path)));
    expect(await rewritten(theirs[0])).toEqual(await ggufBytes(contents));
  });
});

test("we read what gguf-py has made big-endian", async () => {
  const path = await written();
  execFileSync(pythonPath(), ["-m", "gguf.scripts.gguf_convert_endian", path, "big"], {
    input: "YES\n",
    stdio: "pipe",
  });
  expect(readFileSync(path).readUInt32BE(4)).toBe(3);
  expect(await rewritten(path)).toEqual(await ggufBytes(contents));
});
