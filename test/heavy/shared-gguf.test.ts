import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { closeSync, openSync, readdirSync, readFileSync, writeSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import {
  convertTensors,
  type DType,
  ggufBytes,
  ggufValue,
  openGguf,
  openModelFolder,
  tensorsOf,
  writeGguf,
} from "ggml-ts/gguf";
import { describe, expect, test } from "vitest";
import { needsImportance } from "../../src/dtypes/codec.js";
import { bytesFor } from "../../src/dtypes/layout.js";
import { decoded, EXACT, encoded, QUANTIZED, roundTripError } from "../dtypes/support.js";
import { startHub } from "../formats/mock-hub.js";
import { BUILT, bytesIn, fixtureBytes, scratchFolder, valuesIn } from "../formats/support.js";
import { pythonPath, sharedPath } from "../support/tools.js";

const shared = sharedPath("gguf/");
const filesIn = (folder: string): string[] =>
  readdirSync(join(shared, folder)).filter((name) => name.endsWith(".gguf"));

describe("files from other writers", () => {
  test.each(filesIn("variants"))("%s opens, and rewrites without loss", async (name) => {
    const path = join(shared, "variants", name);
    await using file = await openGguf(path);
    expect(file.metadata.get("sample.count")).toBe(7);
    if (name === "no-tensors.gguf") expect(file.tensors).toEqual([]);
    else {
      expect(await file.read("a")).toEqual({ dtype: "f32", shape: [2, 3], data: Float32Array.of(1, 2, 3, 4, 5, 6) });
      expect(await valuesIn(file, "h")).toEqual([0.5, -1, 2]);
      expect(await valuesIn(file, "q")).toEqual(Array.from({ length: 32 }, (_, i) => i / 4 - 4));
    }
    // We write one file of version 3, little-endian and padded to the end.
    const expected = readFileSync(
      /^(big-endian|version-2|split)/.test(name) ? join(shared, "variants/plain.gguf") : path,
    );
    const padding = Buffer.alloc(Math.ceil(expected.length / file.alignment) * file.alignment - expected.length);
    expect(Buffer.from(await ggufBytes({ metadata: file.metadata, tensors: file }))).toEqual(
      Buffer.concat([expected, padding]),
    );
  });

  test.each([...filesIn("."), ...filesIn("vocab").map((name) => `vocab/${name}`)])("%s rewrites", async (name) => {
    await using file = await openGguf(join(shared, name));
    const original = readFileSync(join(shared, name));
    const rewritten = await ggufBytes({ metadata: file.metadata, tensors: file });
    // The comparison starts after the version.
    expect(original.subarray(8).equals(rewritten.subarray(8, original.length))).toBe(true);
  });

  const isStored = (dtype: DType): boolean => dtype !== "q8_1" && dtype !== "q8_k";

  test.each(QUANTIZED.filter(isStored))("%s decodes as in ggml", async (dtype) => {
    await using file = await openGguf(join(shared, "quants.gguf"));
    expect(await valuesIn(file, dtype)).toEqual(await valuesIn(file, `${dtype}.decoded`));
  });

  test.each(QUANTIZED.filter(isStored))("%s loses no more than 1.02 times what ggml does", async (dtype) => {
    await using file = await openGguf(join(shared, "quants.gguf"));
    const importance = needsImportance(dtype) ? ((await file.read("importance")).data as Float32Array) : undefined;
    const error = roundTripError(dtype, (await file.read("source")).data as Float32Array, importance);
    expect(error).toBeLessThanOrEqual(1.02 * (file.metadata.get(`quants.rmse.${dtype}`) as number));
  });

  test.each(EXACT.filter(isStored))("%s encodes to ggml's bytes", async (dtype) => {
    await using file = await openGguf(join(shared, "quants.gguf"));
    const converted = convertTensors(file, ({ name }) => (name === "source" ? dtype : undefined));
    expect(await bytesIn(converted, "source")).toEqual(await bytesIn(file, dtype));
  });
});

test("a tensor past 4 GiB, in a sparse file with a large vocabulary, is read in little memory", async () => {
  const tokens = Array.from({ length: 150_000 }, (_, i) => `token ${i}`);
  const tensors = tensorsOf({
    huge: { data: new Int8Array(32), shape: [32] },
    last: { data: Float32Array.of(1, 2, 3, 4), shape: [4] },
  });
  const small = Buffer.from(await ggufBytes({ metadata: { tokens }, tensors }));
  const gap = 5 * 2 ** 30;
  // A record is its name, a u32 rank, a u64 extent, a u32 type and a u64 offset.
  small.writeBigUInt64LE(BigInt(gap), small.lastIndexOf("huge") + 8);
  small.writeBigUInt64LE(BigInt(gap), small.lastIndexOf("last") + 20);
  const dataStart = small.length - 64;
  const path = join(scratchFolder(), "sparse.gguf");
  const descriptor = openSync(path, "w");
  writeSync(descriptor, small, 0, dataStart, 0);
  writeSync(descriptor, Uint8Array.of(9), 0, 1, dataStart + gap - 1);
  writeSync(descriptor, small, dataStart + 32, 32, dataStart + gap);
  closeSync(descriptor);

  const script = `import { openGguf } from ${JSON.stringify(BUILT)};
    const file = await openGguf(process.argv[1]);
    const end = new Uint8Array(2);
    await file.readBytes("huge", end, ${gap - 2});
    const found = [file.metadata.get("tokens").at(-1), [...end], [...(await file.read("last")).data]];
    console.log(JSON.stringify({ found, megabytes: process.memoryUsage.rss() / 1e6 }));`;
  const result = JSON.parse(
    execFileSync(process.execPath, ["--input-type=module", "-e", script, path], { encoding: "utf8" }),
  );
  expect(result.found).toEqual(["token 149999", [0, 9], [1, 2, 3, 4]]);
  expect(result.megabytes).toBeLessThan(200);
});

const interpreter = pythonPath();
const python = (script: string, ...args: string[]): unknown =>
  JSON.parse(execFileSync(interpreter, ["-c", script, ...args], { encoding: "utf8" }));

describe("Python reads what we write", () => {
  test("a GGUF file", async () => {
    const data = Float32Array.from({ length: 768 }, (_, i) => Math.sin(i));
    const dtypes: DType[] = ["f32", "f16", "bf16", "q4_0", "q5_1", "q8_0", "q4_k", "q6_k", "iq4_xs"];
    const path = join(scratchFolder(), "ours.gguf");
    await writeGguf(path, {
      metadata: { "general.alignment": 64, name: "é", eps: 0.5, base: ggufValue("f32", 100), ids: [1, -2], big: 5n },
      tensors: tensorsOf(new Map(dtypes.map((dtype) => [dtype, { data, shape: [3, 1, 256], dtype }]))),
    });
    const script = `
import gguf, json, sys
file = gguf.GGUFReader(sys.argv[1])
keys = {k: [f.types[-1].name, f.contents()] for k, f in file.fields.items() if "." not in k}
tensors = {t.name: [t.shape.tolist(), gguf.dequantize(t.data, t.tensor_type).flatten().tolist()] for t in file.tensors}
print(json.dumps([keys, tensors]))`;
    await using file = await openGguf(path);
    const ours = await Promise.all(dtypes.map(async (dtype) => [dtype, [[256, 1, 3], await valuesIn(file, dtype)]]));
    expect(python(script, path)).toEqual([
      {
        name: ["STRING", "é"],
        eps: ["FLOAT32", 0.5],
        base: ["FLOAT32", 100],
        ids: ["INT32", [1, -2]],
        big: ["INT64", 5],
      },
      Object.fromEntries(ours),
    ]);
  });

  test("the hub cache, offline", async () => {
    await startHub({
      "config.json": Buffer.from('{"n":1}'),
      "model.safetensors": fixtureBytes("sample.safetensors"),
    });
    const folder = await openModelFolder("hf:owner/name");
    await Promise.all([folder.json("config.json"), folder.weights(), folder.has("absent.json")]);
    const script = `
import huggingface_hub as hub, json
config = json.load(open(hub.hf_hub_download("owner/name", "config.json", local_files_only=True)))
scan = hub.scan_cache_dir()
absent = hub.try_to_load_from_cache("owner/name", "absent.json") is hub._CACHED_NO_EXIST
print(json.dumps([config, absent, [repo.nb_files for repo in scan.repos], [str(w) for w in scan.warnings]]))`;
    expect(python(script)).toEqual([{ n: 1 }, true, [2], []]);
  });
});

const oracle = fileURLToPath(new URL("../oracles/blocks.py", import.meta.url));

describe("libggml", () => {
  /** Enough to reach every entry of the largest grid. */
  const count = 2 ** 18;
  const values = Float32Array.from({ length: count / 16 }, (_, i) => Math.sin(i * i) * 1.5 ** ((i % 997) / 100));
  const importance = Float32Array.from({ length: 512 }, (_, i) => i % 7);

  test.each(QUANTIZED)("decodes random and encoded blocks of %s to the values that we do", (dtype) => {
    const random = createHash("shake128", { outputLength: bytesFor(dtype, count) }).digest();
    const input = Buffer.concat([random, encoded(dtype, values), encoded(dtype, values, importance)]);
    const ours = decoded(dtype, input);
    const output = execFileSync(interpreter, [oracle, dtype, `${ours.length}`], { input, maxBuffer: 8 * count });
    const theirs = decoded("f32", output);
    expect(ours.findIndex((value, i) => !Object.is(value, theirs[i]))).toBe(-1);
  });
});
