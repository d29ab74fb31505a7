// What we convert, run by llama.cpp and compared with transformers.
import { execFile } from "node:child_process";
import { existsSync, mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import { convertToGguf, openGguf } from "ggml-ts/gguf";
import { afterAll, beforeAll, describe, expect, test } from "vitest";

const run = promisify(execFile);
const python = process.env.GGML_TS_PYTHON ?? "";
const programs = process.env.GGML_TS_LLAMA_CPP ?? "";
const ORACLE = fileURLToPath(new URL("../oracles/convert.py", import.meta.url));
const VOCABULARY = fileURLToPath(new URL("../../../shared/gguf/vocab/ggml-vocab-gpt-2.gguf", import.meta.url));

const scratch = mkdtempSync(join(tmpdir(), "ggml-ts-"));
afterAll(() => rmSync(scratch, { recursive: true, force: true }));

describe.skipIf(!python || !programs)("in llama.cpp (needs GGML_TS_PYTHON and GGML_TS_LLAMA_CPP)", () => {
  beforeAll(() => run(python, [ORACLE, join(scratch, "models")]), 120_000);

  test.for([
    // llama.cpp looks GELU up in a table of f16 values.
    ["gpt2", "f32", 2e-3],
    ["llama-2", "f32", 1e-4],
    ["llama-3", "f32", 1e-4],
    ["llama-tied", "f32", 1e-4],
    ["qwen2", "f32", 1e-4],
    ["qwen3", "f32", 1e-4],
    ["qwen3", "f16", 1e-2],
    ["qwen2", "bf16", 5e-2],
  ] as const)("%s in %s gives transformers' tokens and logits", async ([name, type, tolerance]) => {
    const [folder, file] = [join(scratch, "models", name), join(scratch, `${name}.gguf`)];
    const { prompt, ids, logits } = JSON.parse(readFileSync(join(folder, "expected.json"), "utf8"));
    await convertToGguf(folder, file, { type, onWarning: (message) => expect.fail(message) });

    const exact = ["-t", "1", "-fa", "off", "-ctk", "f32", "-ctv", "f32"];
    const saving = ["--save-logits", "--logits-output-dir", scratch];
    await run(join(programs, "llama-debug"), ["-m", file, "-p", prompt, ...exact, ...saving], { maxBuffer: 2 ** 26 });
    const saved = (suffix: string) => new Uint8Array(readFileSync(join(scratch, `llamacpp-${name}${suffix}`))).buffer;
    expect([...new Int32Array(saved("-tokens.bin"))]).toEqual(ids);
    const actual = [...new Float32Array(saved(".bin"))];
    expect(actual).toHaveLength(logits.length);
    const error = Math.hypot(...actual.map((logit, i) => logit - logits[i])) / Math.hypot(...logits);
    expect(error).toBeLessThan(tolerance);
  });
});

test("the real GPT-2 gets the vocabulary that llama.cpp's converter gave it", async ({ skip }) => {
  skip(!existsSync(VOCABULARY), "needs ../shared/gguf/vocab, which is absent");
  const path = join(scratch, "real-gpt2.gguf");
  await convertToGguf("hf:openai-community/gpt2", path);
  const [ours, theirs] = [await openGguf(path), await openGguf(VOCABULARY)];
  const keys = [...theirs.metadata.keys()].filter((key) => /^(gpt2|tokenizer)\./.test(key));
  expect(keys).toContain("tokenizer.ggml.merges");
  for (const key of keys) {
    expect(ours.metadata.entry(key)?.type, key).toBe(theirs.metadata.entry(key)?.type);
    expect(ours.metadata.get(key), key).toEqual(theirs.metadata.get(key));
  }
  await Promise.all([ours.close(), theirs.close()]);
});
