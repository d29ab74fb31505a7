import { copyFileSync, cpSync, existsSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";
import { type ConvertOptions, convertToGguf, openGguf, openSafetensors } from "ggml-ts/gguf";
import { describe, expect, onTestFinished, test } from "vitest";
import { command } from "../cli/support.js";
import { expectError, fixture, scratchFolder, valuesIn } from "../formats/support.js";

const FIXTURES = fileURLToPath(new URL("../fixtures", import.meta.url));
const readJson = (path: string) => JSON.parse(readFileSync(path, "utf8"));

/** A copy of a tiny model, with keys of its JSON files replaced. */
function model(name: string, changes: Record<string, object> = {}): string {
  const folder = scratchFolder();
  cpSync(join(FIXTURES, "models", name), folder, { recursive: true });
  for (const [file, keys] of Object.entries(changes)) {
    const path = join(folder, file);
    writeFileSync(path, JSON.stringify({ ...(existsSync(path) && readJson(path)), ...keys }));
  }
  return folder;
}

async function convert(source: string, type?: ConvertOptions["type"]) {
  const path = join(scratchFolder(), "out.gguf");
  const warnings: string[] = [];
  await convertToGguf(source, path, { type, onWarning: (message) => warnings.push(message) });
  const bytes = readFileSync(path);
  const file = await openGguf(bytes);
  const types = Object.fromEntries(file.tensors.map(({ name, dtype }) => [name, dtype]));
  const tokenizer = (key: string) => file.metadata.get(`tokenizer.ggml.${key}`);
  return { file, bytes, types, warnings, tokenizer, list: (key: string) => [...(tokenizer(key) as unknown[])] };
}

/** Writes model.safetensors, in which each value is the number of its row. Up to 256, bf16 holds those exactly. */
function writeRowNumbers(folder: string, shapes: Record<string, number[]>): void {
  const data: number[] = [];
  const entries = Object.entries(shapes).map(([name, shape]) => {
    const [start, [rows, columns = 1]] = [2 * data.length, shape];
    const bits = new Uint32Array(
      Float32Array.from({ length: rows * columns }, (_, i) => Math.floor(i / columns)).buffer,
    );
    for (const each of bits) data.push(each >>> 16);
    return [name, { dtype: "BF16", shape, data_offsets: [start, 2 * data.length] }];
  });
  const header = Buffer.from(JSON.stringify(Object.fromEntries(entries)));
  const parts = [BigUint64Array.of(BigInt(header.length)), header, Uint16Array.from(data)];
  const bytes = parts.map((part) => Buffer.from(part.buffer, part.byteOffset, part.byteLength));
  writeFileSync(join(folder, "model.safetensors"), Buffer.concat(bytes));
}

function numberedLlama(extra: Record<string, number[]> = {}): string {
  const sizes = { vocab_size: 4, hidden_size: 32, intermediate_size: 32, num_hidden_layers: 1 };
  const config = { model_type: "llama", ...sizes, num_attention_heads: 8, num_key_value_heads: 2 };
  const folder = scratchFolder();
  writeFileSync(join(folder, "config.json"), JSON.stringify({ ...config, tie_word_embeddings: true }));
  const square = ["self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"];
  const inLayer = (modules: string[], shape: number[]) =>
    Object.fromEntries(modules.map((module) => [`model.layers.0.${module}.weight`, shape]));
  writeRowNumbers(folder, {
    "model.embed_tokens.weight": [4, 32],
    "model.norm.weight": [32],
    ...inLayer(square, [32, 32]),
    ...inLayer(["self_attn.k_proj", "self_attn.v_proj"], [8, 32]),
    ...inLayer(["input_layernorm", "post_attention_layernorm"], [32]),
    ...extra,
  });
  return folder;
}

describe("tensors", () => {
  test("K's rows are reordered by the key-value head count", async () => {
    const { file } = await convert(numberedLlama());
    const rows = async (name: string) => (await valuesIn(file, `blk.0.${name}.weight`)).filter((_, i) => i % 32 === 0);
    expect(await rows("attn_k")).toEqual([0, 2, 1, 3, 4, 6, 5, 7]);
    expect((await rows("attn_q")).slice(24)).toEqual([24, 26, 25, 27, 28, 30, 29, 31]);
    expect(await rows("attn_v")).toEqual([0, 1, 2, 3, 4, 5, 6, 7]);
  });

  test("GPT-2's matrices are transposed, and its output stays tied", async () => {
    const folder = model("gpt2");
    const { file, types } = await convert(folder, "f32");
    const stored = await openSafetensors(folder);
    onTestFinished(() => stored.close());
    const { data, shape } = await stored.read("transformer.h.0.attn.c_attn.weight");
    const [inputs, outputs] = shape;
    const expected = Array.from(data.keys(), (i) => data[(i % inputs) * outputs + Math.floor(i / inputs)]);
    expect(await valuesIn(file, "blk.0.attn_qkv.weight")).toEqual(expected);
    expect(types).not.toHaveProperty(["output.weight"]);
  });

  test("the default is f16, or bf16 where that is stored; norms, biases and positions are f32", async () => {
    expect((await convert(model("gpt2"))).types).toMatchObject({
      "token_embd.weight": "f16",
      "position_embd.weight": "f32",
      "blk.0.attn_qkv.bias": "f32",
    });
    const { types, file } = await convert(numberedLlama());
    expect(types).toMatchObject({ "blk.0.attn_q.weight": "bf16", "output_norm.weight": "f32" });
    expect(file.metadata.get("general.file_type")).toBe(32);
  });

  test("rows that are not whole blocks fall back to f16, with a warning", async () => {
    const { types, warnings } = await convert(model("llama-3"), "Q8_0");
    expect(types).toMatchObject({
      "blk.0.ffn_up.weight": "q8_0",
      "blk.0.ffn_down.weight": "f16",
      "rope_freqs.weight": "f32",
    });
    expect(warnings).toEqual([expect.stringMatching(/2 of 16 matrices.*ffn_down.*f16/)]);
  });

  test.for(["sharded", "sharded/model.safetensors.index.json"])("another model keeps its names: %s", async (name) => {
    const { file, warnings } = await convert(fixture(name), "f32");
    const stored = await openSafetensors(fixture(name));
    onTestFinished(() => stored.close());
    expect(file.tensors.map((each) => each.name)).toEqual(stored.tensors.map((each) => each.name));
    for (const { name } of stored.tensors) expect(await valuesIn(file, name)).toEqual(await valuesIn(stored, name));
    expect(warnings[0]).toMatch(/keep their own names/);
  });

  test("a file is converted with the config beside it, unless it holds other weights", async () => {
    const folder = model("llama-3");
    expect((await convert(join(folder, "model.safetensors"))).bytes).toEqual((await convert(folder)).bytes);
    copyFileSync(fixture("sample.safetensors"), join(folder, "other.safetensors"));
    const { file } = await convert(join(folder, "other.safetensors"));
    expect(file.metadata.get("general.architecture")).toBe("unknown");
  });
});

describe("the vocabulary", () => {
  test.for([
    ["gpt2", "gpt-2", false],
    ["llama-tied", "smollm", false],
    // Llama 3's pattern, but without its ignore_merges.
    ["llama-3", "dbrx", true],
    ["llama-2", "default", true],
  ] as const)("of %s splits as %s", async ([name, pre, addsBos]) => {
    const { tokenizer, list, warnings } = await convert(model(name));
    expect([tokenizer("pre"), tokenizer("add_bos_token"), warnings]).toEqual([pre, addsBos, []]);
    expect([list("tokens").slice(319), list("token_type").slice(319)]).toEqual([["[PAD319]"], [5]]);
  });

  test("an unknown pre-tokenizer gets a warning, and no name", async () => {
    const pre_tokenizer = { type: "ByteLevel", add_prefix_space: true };
    const { tokenizer, warnings } = await convert(model("llama-tied", { "tokenizer.json": { pre_tokenizer } }));
    expect([tokenizer("pre"), warnings]).toEqual([undefined, [expect.stringMatching(/pre-tokenizer.* unknown/)]]);
  });

  test("vocab.json and merges.txt serve as tokenizer.json does", async () => {
    const folder = model("gpt2");
    const expected = await convert(folder);
    const { vocab, merges } = readJson(join(folder, "tokenizer.json")).model;
    rmSync(join(folder, "tokenizer.json"));
    writeFileSync(join(folder, "vocab.json"), JSON.stringify(vocab));
    const lines = ["#version: 0.2", ...merges.map((pair: string[]) => pair.join(" ")), ""];
    writeFileSync(join(folder, "merges.txt"), lines.join("\r\n"));
    const { tokenizer } = await convert(folder);
    for (const key of ["tokens", "merges", "pre", "token_type"])
      expect(tokenizer(key)).toEqual(expected.tokenizer(key));
  });

  test("tokenizer.model reads as the SentencePiece library reads it, and is refused when cut short", async () => {
    const folder = model("llama-2");
    const bytes = readFileSync(join(FIXTURES, "sentencepiece/tokenizer.model"));
    writeFileSync(join(folder, "tokenizer.model"), bytes);
    rmSync(join(folder, "tokenizer.json"));
    const { tokenizer, list } = await convert(folder);
    const [tokens, scores, types] = ["tokens", "scores", "token_type"].map((key) => list(key).slice(0, 310));
    expect({ tokens, scores, types }).toEqual(readJson(join(FIXTURES, "sentencepiece/expected.json")));
    expect([tokenizer("model"), tokenizer("add_space_prefix")]).toEqual(["llama", false]);

    for (let length = 200; length < 220; length++) {
      writeFileSync(join(folder, "tokenizer.model"), bytes.subarray(0, length));
      await expect(convert(folder)).rejects.toThrow(/tokenizer.model is (damaged|cut short)/);
    }
  });

  test("tokenizer_config.json gives added tokens, special ids and templates", async () => {
    const added = ["<think>", "<|fim|>", ...Array.from({ length: 15 }, (_, i) => `<${i}>`), "far"];
    const settings = {
      added_tokens_decoder: Object.fromEntries(added.map((content, i) => [303 + i, { content }])),
      eos_token: { content: "<|im_end|>" },
      pad_token: "<|fim|>",
      chat_template: [
        { name: "default", template: "A" },
        { name: "tool use", template: "B" },
      ],
    };
    const folder = model("llama-tied", { "tokenizer_config.json": settings, "config.json": { eos_token_id: 0 } });
    const { file, list, warnings } = await convert(folder);
    expect(list("token_type").slice(302, 305)).toEqual([1, 4, 3]);
    expect(Object.fromEntries(file.metadata)).toMatchObject({
      "tokenizer.ggml.eos_token_id": 2,
      "tokenizer.ggml.padding_token_id": 304,
      "tokenizer.chat_template": "A",
      "tokenizer.chat_template.tool_use": "B",
      "tokenizer.chat_templates": ["tool_use"],
    });
    expect(warnings).toEqual([expect.stringMatching(/"far" has id 320/)]);
  });

  test("a byte order mark and CRLF change nothing", async () => {
    const folder = model("llama-3", { "tokenizer_config.json": { eos_token: "<pad>" } });
    writeFileSync(join(folder, "chat_template.jinja"), "a\nb");
    const { bytes, file } = await convert(folder);
    expect(file.metadata.get("tokenizer.chat_template")).toBe("a\nb");
    for (const name of readdirSync(folder).filter((each) => /\.(json|jinja)$/.test(each))) {
      const path = join(folder, name);
      const text = name.endsWith(".json") ? JSON.stringify(readJson(path), null, 1) : readFileSync(path, "utf8");
      writeFileSync(path, `\ufeff${text.replaceAll("\n", "\r\n")}`);
    }
    expect((await convert(folder)).bytes).toEqual(bytes);
  });
});

describe("refusals", () => {
  test.for([
    [{ num_hidden_layers: 2 ** 31 }, "FORMAT", /2147483648 layers, and the limit is 4096/],
    [{ num_hidden_layers: 4096 }, "NOT_FOUND", /lack the tensor "model.layers.2.input_layernorm.weight"/],
    [{ num_hidden_layers: 1 }, "UNSUPPORTED", /no place for "model.layers.1\./],
    [{ vocab_size: 2 ** 31 }, "SHAPE", /has shape \[320, 32\], but the model's config calls for \[2147483648, 32\]/],
    [{ hidden_size: "32" }, "FORMAT", /"hidden_size" in config.json must be a whole number/],
    [{ hidden_act: "gelu" }, "UNSUPPORTED", /"gelu" for "hidden_act"/],
    [{ rope_scaling: { type: "longrope" } }, "UNSUPPORTED", /"longrope"/],
    [
      { rope_scaling: { type: "yarn", factor: 2, mscale: 1, mscale_all_dim: 2 } },
      "UNSUPPORTED",
      /2 for "mscale_all_dim"/,
    ],
  ] as const)("of the config %j", ([config, code, message]) =>
    expectError(convert(model("llama-3", { "config.json": config })), code, message),
  );

  test.for(["q4_k_m", "iq2_xxs", "i8", "q8_1"])("of the type %s", (type) =>
    expectError(convert(model("gpt2"), type as "f16"), "DTYPE", /the types are f16, .*then quantise/),
  );

  test("a pickled checkpoint gets the Python that converts it", async () => {
    const folder = model("gpt2");
    rmSync(join(folder, "model.safetensors"));
    copyFileSync(fixture("pytorch_model.bin"), join(folder, "pytorch_model.bin"));
    await expectError(convert(folder), "UNSUPPORTED", /safetensors\.torch\.save_file/);
    await expectError(convert(join(folder, "pytorch_model.bin")), "FORMAT", /safetensors\.torch\.save_file/);
  });

  test("an abort leaves the old file, and nothing else", async () => {
    const [folder, stop] = [scratchFolder(), new AbortController()];
    const path = join(folder, "out.gguf");
    await convertToGguf(model("gpt2"), path, { type: "f32" });
    const old = readFileSync(path);
    const options = { signal: stop.signal, onProgress: () => stop.abort() };
    await expectError(convertToGguf(model("gpt2"), path, options), "ABORTED", /aborted/);
    expect([readdirSync(folder), readFileSync(path).equals(old)]).toEqual([["out.gguf"], true]);
  });
});

test("the command converts, warns on standard error, and fails in one line", async () => {
  const [folder, path] = [model("llama-3"), join(scratchFolder(), "out.gguf")];
  const { status, stdout, stderr } = await command(["convert", folder, path, "--type", "Q4_0"]);
  expect([status, stdout]).toEqual([0, expect.stringMatching(/^wrote .*out.gguf: [\d.]+ MB\n$/)]);
  expect(stderr).toMatch(/^ggml-ts: warning: 2 of 16 matrices.*\n$/);
  expect(readFileSync(path)).toEqual((await convert(folder, "q4_0")).bytes);
  expect(await command(["convert", join(folder, "absent"), path])).toMatchObject({
    status: 1,
    stderr: expect.stringMatching(/^ggml-ts: .*no such file.*\n$/),
  });
});
