// Every stored tensor and setting that changes the result is honoured or refused by name, in a folder and in GGUF.
import { existsSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { openDevice } from "ggml-ts";
import {
  convertToGguf,
  type GgufMetadataInput,
  ggufBytes,
  openGguf,
  openSafetensors,
  type TensorFile,
  tensorsOf,
} from "ggml-ts/gguf";
import {
  type Checkpoint,
  finetune,
  type LanguageModel,
  loadEmbeddingModel,
  loadModel,
  loadSpeechModel,
  perplexity,
  registerArchitecture,
  stored,
} from "ggml-ts/models";
import { afterAll, beforeEach, describe, expect, type MockInstance, onTestFinished, test, vi } from "vitest";
import { isCopy } from "../../src/formats/transformers/lookup.js";
import { llama } from "../../src/models/architectures/llama.js";
import {
  collect,
  edited,
  expectedIn,
  failure,
  fixture,
  largestDifference,
  logitsFor,
  temporaryFolder,
} from "./support.js";

const device = await openDevice();
afterAll(() => device.dispose());

/** Null removes a tensor, and a shape makes one that is full of `value`. */
type TensorChange = null | { of: string; reversed?: boolean } | { shape: number[]; value?: number };
type Files = Record<string, object>;
interface Change {
  files?: Files;
  tensors?: Record<string, TensorChange>;
}

const [BERT, WAV2VEC2] = ["../embeddings/bert", "../speech/models/base"];
const cases: {
  tokens: number[];
  first: number;
  stride: number;
  texts: string[];
  language: Record<string, Change & { model: string }>;
  embeddings: Record<string, Files>;
} = JSON.parse(readFileSync(fixture("../model-files/cases.json"), "utf8"));
const results = await openSafetensors(readFileSync(fixture("../model-files/expected.safetensors")));
const expected = async (title: string) => (await results.read(title)).data as Float32Array;

async function allIn(file: TensorFile): Promise<Record<string, { data: Float32Array; shape: readonly number[] }>> {
  const read = async ({ name, shape }: TensorFile["tensors"][number]) => [
    name,
    { data: (await file.read(name)).data, shape },
  ];
  return Object.fromEntries(await Promise.all(file.tensors.map(read)));
}

const filled = ({ shape, value = 1 }: { shape: number[]; value?: number }) => ({
  data: new Float32Array(shape.reduce((size, extent) => size * extent, 1)).fill(value),
  shape,
});

/** A copy of a fixture. If its tensors change, all are written in f32. */
async function changed(model: string, { files = {}, tensors }: Change): Promise<string> {
  const edits = Object.entries(files).map(([name, keys]) => [
    name,
    Array.isArray(keys) ? () => JSON.stringify(keys) : keys,
  ]);
  const folder = edited(model, Object.fromEntries(edits));
  if (tensors === undefined) return folder;
  const path = join(folder, "model.safetensors");
  const before = await allIn(await openSafetensors(readFileSync(path)));
  const after = { ...before };
  for (const [name, change] of Object.entries(tensors)) {
    if (change === null) delete after[name];
    else if ("shape" in change) after[name] = filled(change);
    else {
      const { data, shape } = before[change.of];
      const [rows, width] = shape;
      const mirrored = (i: number) => (rows - 1 - Math.floor(i / width)) * width + (i % width);
      after[name] = { data: change.reversed ? data.map((_, i) => data[mirrored(i)]) : data, shape };
    }
  }
  let end = 0;
  const entries = Object.entries(after).map(([name, { data, shape }]) => {
    end += data.byteLength;
    return [name, { dtype: "F32", shape, data_offsets: [end - data.byteLength, end] }];
  });
  const header = Buffer.from(JSON.stringify(Object.fromEntries(entries)));
  const parts = [BigUint64Array.of(BigInt(header.length)), header, ...Object.values(after).map(({ data }) => data)];
  writeFileSync(path, Buffer.concat(parts.map((part) => Buffer.from(part.buffer, part.byteOffset, part.byteLength))));
  return folder;
}

async function converted(folder: string, onWarning?: (message: string) => void): Promise<string> {
  const path = join(temporaryFolder(), "model.gguf");
  await convertToGguf(folder, path, { type: "f32", onWarning });
  return path;
}

async function ggufWith(path: string, keys: GgufMetadataInput, added: Record<string, number[]> = {}) {
  const file = await openGguf(readFileSync(path));
  const extra = Object.entries(added).map(([name, shape]) => [name, filled({ shape })]);
  const tensors = tensorsOf({ ...(await allIn(file)), ...Object.fromEntries(extra) });
  return ggufBytes({ metadata: file.metadata.with(keys), tensors });
}

/** As the oracle takes them: two rows of a first feed, and the last of a second. */
async function logitsOf(model: LanguageModel): Promise<number[]> {
  const { tokens, first, stride } = cases;
  const [session, size] = [model.createSession(), model.vocabularySize];
  const all = await session.feed(tokens.slice(0, first), { logits: "all" });
  const rows = [all.subarray(0, size), all.subarray(-size), await session.feed(tokens.slice(first))];
  await model.dispose();
  return rows.flatMap((row) => [...row.filter((_, i) => i % stride === 0)]);
}

const flat = (vectors: Float32Array[]): number[] => vectors.flatMap((vector) => [...vector]);

describe("what is honoured, by a folder and the GGUF file made of it", () => {
  test.for(Object.entries(cases.language))("%s gives transformers' logits", async ([title, change]) => {
    const folder = await changed(change.model, change);
    for (const source of [folder, await converted(folder)]) {
      const logits = await logitsOf(await loadModel(device, source, { type: "f32" }));
      expect(largestDifference(logits, await expected(title)), source).toBeLessThan(1e-4);
    }
  });

  test.for(Object.entries(cases.embeddings))("%s gives sentence-transformers' vectors", async ([title, files]) => {
    const folder = await changed(BERT, { files });
    const wanted = await expected(title);
    for (const source of [folder, await converted(folder)]) {
      const model = await loadEmbeddingModel(device, source);
      const vectors = await model.embed(cases.texts, { truncate: true });
      expect(largestDifference(flat(vectors), wanted), source).toBeLessThan(2e-5);
      expect(model.dimensions).toBe(wanted.length / cases.texts.length);
    }
  });

  test("a head that is a copy of the embedding is held and written once", async () => {
    const folder = await changed("llama-tied", cases.language["a tied Llama with a copy as its head"]);
    const { loaded, vocabularySize } = await loadModel(device, folder);
    expect(loaded.weights[0].tensors.filter(({ shape }) => shape[0] === vocabularySize)).toHaveLength(1);
    const { tensors } = await openGguf(readFileSync(await converted(folder)));
    expect(tensors.map(({ name }) => name)).not.toContain("output.weight");
  });

  test("a head that differs in its last value is no copy, however long it is", async () => {
    const shape = [2 ** 20 + 3, 1];
    const [table, copy, other] = [0, 1, 2].map(() => filled({ shape }));
    other.data[shape[0] - 1] = 2;
    const source = tensorsOf({ table, copy, other });
    const [first, ...rest] = source.tensors;
    expect(await Promise.all(rest.map((each) => isCopy(source, [first, each], undefined)))).toEqual([true, false]);
  });

  test("a caller's prefix takes the place of the default prompt, and a caller's normalising comes last", async () => {
    const vectors = async (title: string, options: object) => {
      const model = await loadEmbeddingModel(device, await changed(BERT, { files: cases.embeddings[title] }), options);
      return flat(await model.embed(cases.texts));
    };
    for (const [title, options, result] of [
      ["a default prompt", { prefix: "", pooling: "cls" }, "prompts with no default"],
      ["prompts with no default", { prefix: "the cat sat: ", pooling: "mean" }, "a default prompt"],
      ["truncate_dim", { normalize: true }, "truncate_dim, normalised"],
    ] as const) {
      expect(largestDifference(await vectors(title, options), await expected(result)), title).toBeLessThan(2e-5);
    }
    await expect(vectors("truncate_dim", { prefix: 1 })).rejects.toEqual(failure("ARGUMENT", /prefix must be/));
  });

  test("the converter says what llama.cpp will not apply", async () => {
    const warnings: string[] = [];
    await converted(await changed(BERT, { files: cases.embeddings["a default prompt"] }), (each) =>
      warnings.push(each),
    );
    expect(warnings).toEqual([expect.stringMatching(/llama.cpp does not apply the default prompt "the cat sat: "/)]);
  });

  test.for(["llama-3", "gpt2"])(
    "an adapter of the embedding and the output of %s gives PEFT's logits",
    async (name) => {
      for (const source of [fixture(name), await converted(fixture(name))]) {
        const model = await loadModel(device, source, {
          type: "f32",
          lora: fixture(`../model-files/${name}-ends.gguf`),
        });
        expect(largestDifference(await logitsOf(model), await expected(`${name}-ends`)), source).toBeLessThan(1e-4);
      }
    },
  );
});

describe("a model that is not causal", () => {
  const load = async () =>
    loadModel(device, await ggufWith(await converted(fixture("llama-3")), { "llama.attention.causal": false }));

  test("sees the whole of a feed that is longer than a chunk, or that fills the context", async () => {
    const model = await load();
    const firstRow = async (tokens: number[], contextLength: number) => {
      const session = model.createSession({ contextLength });
      const all = await session.feed(tokens, { logits: "all" }).finally(() => session.dispose());
      return all.subarray(0, model.vocabularySize);
    };
    const tokens = Array.from({ length: 149 }, (_, i) => i);
    const roomy = await firstRow(tokens, 160);
    expect(largestDifference(await firstRow(tokens, 149), roomy)).toBeLessThan(1e-5);
    expect(largestDifference(await firstRow(tokens.with(-1, 7), 160), roomy)).toBeGreaterThan(1e-4);
  });

  test("reuses nothing of an earlier prompt", async () => {
    const model = await load();
    const [used, fresh] = [model.createSession(), model.createSession()];
    // Left to the garbage collector, they would change the device's memory during a later test.
    onTestFinished(() => model.dispose());
    await used.feed(cases.tokens);
    const prompt = [...cases.tokens.slice(0, 5), 1, 2];
    for (const session of [used, fresh]) await collect(session.generate(prompt, { maxTokens: 1, temperature: 0 }));
    expect(await used.feed([3])).toEqual(await fresh.feed([3]));
  });

  test("has no perplexity, and cannot be fine-tuned", async () => {
    const [model, text] = [await load(), "the cat ".repeat(200)];
    await expect(perplexity(model, text, { contextLength: 8 })).rejects.toEqual(failure("UNSUPPORTED", /not causal/));
    await expect(finetune(model, { text }, { steps: 1 })).rejects.toEqual(failure("UNSUPPORTED", /not causal/));
  });
});

const inConfig = (keys: object): Change => ({ files: { "config.json": keys } });
const withTensor = (name: string, ...shape: number[]): Change => ({ tensors: { [name]: { shape } } });
const loaderOf = (model: string) => ({ [BERT]: loadEmbeddingModel, [WAV2VEC2]: loadSpeechModel })[model] ?? loadModel;
const steps = (...types: string[]): Change => ({
  files: { "modules.json": types.map((type) => ({ type, path: type.endsWith("Pooling") ? "1_Pooling" : "" })) },
});
const [TRANSFORMER, POOLING, NORMALIZE, DENSE] = ["Transformer", "Pooling", "Normalize", "Dense"].map(
  (kind) => `sentence_transformers.models.${kind}`,
);
const inEncoder = (keys: object): Change => ({ files: { "sentence_bert_config.json": keys } });
const Q = "model.layers.0.self_attn.q_proj";

describe("what is refused by name", () => {
  test.for<[string, Change, RegExp]>([
    ["llama-2", inConfig({ quantization_config: { quant_method: "fp8" } }), /"quantization_config" for "fp8"/],
    ["gpt2", inConfig({ quantization: { bits: 4 } }), /"quantization"/],
    [BERT, inConfig({ quantization_config: { load_in_8bit: true } }), /"quantization_config"/],
    ["llama-2", withTensor(`${Q}.weight_scale`, 1), /q_proj.weight_scale"/],
    ["qwen3", withTensor(`${Q}.weight_scale_inv`, 1, 1), /q_proj.weight_scale_inv"/],
    ["llama-2", withTensor(`${Q}.bias`, 32), /q_proj.bias"/],
    ["qwen2", withTensor("model.layers.0.self_attn.q_norm.weight", 8), /q_norm.weight"/],
    ["qwen2", withTensor("lm_head.bias", 320), /"lm_head.bias"/],
    ["qwen2", withTensor(`${Q}.lora_A.weight`, 2, 32), /lora_A.weight"/],
    ["gpt2", withTensor("transformer.h.0.crossattention.c_attn.weight", 32, 64), /crossattention/],
    ["llama-tied", withTensor("score.weight", 1, 32), /reranker.*"score.weight"/],
    ["qwen3", inConfig({ architectures: ["Qwen3ForSequenceClassification"] }), /reranker.*Qwen3ForSeq/],
    ["qwen3", inConfig({ layer_types: ["sliding_attention"] }), /"sliding_attention" for "layer_types"/],
    ["qwen2", inConfig({ use_sliding_window: true }), /"use_sliding_window"/],
    ["llama-2", inConfig({ sliding_window: 4 }), /4 for "sliding_window"/],
    ["llama-2", inConfig({ per_layer_config: { 0: { rms_norm_eps: 1 } } }), /"per_layer_config"/],
    ["llama-2", inConfig({ use_bidirectional_attention: true }), /"use_bidirectional_attention"/],
    ["llama-2", inConfig({ transformers_weights: "other.safetensors" }), /"transformers_weights"/],
    ["qwen3", inConfig({ rope_parameters: { full_attention: { rope_theta: 5 } } }), /"full_attention"/],
    ["gpt2", inConfig({ scale_attn_by_inverse_layer_idx: true }), /scale_attn_by_inverse_layer_idx/],
    ["gpt2", { files: { "adapter_config.json": { peft_type: "LORA" } } }, /PEFT adapter \(adapter_config.json\)/],
    [BERT, inConfig({ architectures: ["BertForSequenceClassification"] }), /is a reranker \(cross-encoder\)/],
    [BERT, inConfig({ architectures: ["BertForTokenClassification"] }), /is a token classifier/],
    [BERT, withTensor("classifier.weight", 1, 16), /is a reranker.*"classifier.weight"/],
    [BERT, withTensor("qa_outputs.weight", 2, 16), /is a question-answering model/],
    [BERT, withTensor("linear.weight", 8, 16), /"linear.weight"/],
    [BERT, inConfig({ position_embedding_type: "relative_key" }), /position_embedding_type/],
    [BERT, inConfig({ is_decoder: true }), /is_decoder/],
    [BERT, { files: { "config_sentence_transformers.json": { model_type: "CrossEncoder" } } }, /is a reranker/],
    [BERT, steps(TRANSFORMER, DENSE, POOLING), /"Dense" step in place 2/],
    [BERT, steps(TRANSFORMER, NORMALIZE, POOLING), /"Normalize" step in place 2/],
    [BERT, steps("custom_st.Transformer", POOLING), /"custom_st.Transformer" step/],
    [BERT, inEncoder({ transformer_task: "fill-mask" }), /transformer_task/],
    [BERT, inEncoder({ config_args: { num_hidden_layers: 1 } }), /"config_args"/],
    [BERT, inEncoder({ modality_config: { text: { method_output_name: "pooler_output" } } }), /"pooler_output"/],
    [BERT, { files: { "1_Pooling/config.json": { pooling_mode: ["mean", "max"] } } }, /2 kinds of pooling/],
    [BERT, { files: { "2_Normalize/config.json": { module_input_name: "token_embeddings" } } }, /module_input_name/],
  ])("in a folder of %s, by the loader and the converter: %j", async ([model, change, message]) => {
    const [folder, path] = [await changed(model, change), join(temporaryFolder(), "out.gguf")];
    const { variableBytes } = device.stats;
    await expect(loaderOf(model)(device, folder)).rejects.toEqual(failure("UNSUPPORTED", message));
    expect(device.stats.variableBytes).toBe(variableBytes);
    await expect(convertToGguf(folder, path)).rejects.toEqual(failure("UNSUPPORTED", message));
    expect(existsSync(path)).toBe(false);
  });

  test.for<[Change, RegExp]>([
    [withTensor("wav2vec2.encoder.layers.0.adapter_layer.norm.weight", 16), /adapter_layer/],
    [inConfig({ architectures: ["Wav2Vec2ForSequenceClassification"] }), /classifier/],
  ])("in a folder of wav2vec2: %j", async ([change, message]) => {
    await expect(loadSpeechModel(device, await changed(WAV2VEC2, change))).rejects.toEqual(
      failure("UNSUPPORTED", message),
    );
  });

  test("a quantised folder is refused before its weights are opened", async () => {
    const folder = await changed("qwen3", inConfig({ quantization_config: { quant_method: "awq" } }));
    rmSync(join(folder, "model.safetensors"));
    await expect(loadModel(device, folder)).rejects.toEqual(failure("UNSUPPORTED", /"awq"/));
    await expect(converted(folder)).rejects.toEqual(failure("UNSUPPORTED", /"awq"/));
  });

  test("a default prompt that is not among the prompts", async () => {
    const folder = await changed(BERT, {
      files: { "config_sentence_transformers.json": { default_prompt_name: "x" } },
    });
    await expect(loadEmbeddingModel(device, folder)).rejects.toEqual(failure("FORMAT", /"default_prompt_name" is "x"/));
  });

  test.for<[string, GgufMetadataInput, Record<string, number[]>, RegExp]>([
    ["qwen2", { "qwen2.attention.sliding_window": 4 }, {}, /4 for "qwen2.attention.sliding_window"/],
    ["llama-2", { "llama.attention.scale": 0.5 }, {}, /"llama.attention.scale"/],
    ["llama-2", { "llama.attention.rope_pattern": [1, 0] }, {}, /0 for "llama.attention.rope_pattern"/],
    ["llama-2", { "llama.hidden_activation": "gelu" }, {}, /"llama.hidden_activation"/],
    ["llama-2", { "prism.hadamard.version": 1 }, {}, /"prism.hadamard.version"/],
    ["llama-2", {}, { "blk.0.attn_q.scale": [1] }, /"blk.0.attn_q.scale"/],
    ["qwen2", { "qwen2.final_logit_softcapping": 30 }, {}, /"qwen2.final_logit_softcapping"/],
    ["qwen2", { "qwen2.rope.scaling.type": "yarn", "qwen2.rope.scaling.yarn_beta_fast": 8 }, {}, /yarn_beta_fast/],
    ["qwen3", { "qwen3.nextn_predict_layers": 1 }, {}, /"qwen3.nextn_predict_layers"/],
    ["qwen3", { "qwen3.classifier_free_guidance": true }, {}, /"qwen3.classifier_free_guidance"/],
    ["qwen3", {}, { "cls.output.weight": [2, 32] }, /is a reranker/],
    ["gpt2", { "gpt2.attention.head_count_kv": 1 }, {}, /"gpt2.attention.head_count_kv"/],
    ["gpt2", { "gpt2.logit_scale": 0.5 }, {}, /"gpt2.logit_scale"/],
    [BERT, { "bert.pooling_type": 4 }, {}, /is a reranker.*"pooling_type" is 4/],
    [BERT, {}, { "cls.weight": [16, 16] }, /is a reranker.*"cls.weight"/],
    [BERT, { "bert.attention.max_alibi_bias": 8 }, {}, /"bert.attention.max_alibi_bias"/],
  ])("in a GGUF file of %s: %j %j", async ([model, keys, tensors, message]) => {
    const bytes = await ggufWith(await converted(fixture(model)), keys, tensors);
    const { variableBytes } = device.stats;
    const loading = model === BERT ? loadEmbeddingModel(device, bytes, { pooling: "cls" }) : loadModel(device, bytes);
    await expect(loading).rejects.toEqual(failure("UNSUPPORTED", message));
    expect(device.stats.variableBytes).toBe(variableBytes);
  });

  test.for<[string, Change, string, RegExp]>([
    ["llama-2", inConfig({ model_type: "mamba" }), "UNSUPPORTED", /nothing would run.*"mamba".*llama, .*qwen2/],
    ["gpt2", inConfig({ model_type: "bert" }), "FORMAT", /describes a bert model.*none of its tensors/],
    ["gpt2", { tensors: { "transformer.wte.weight": { shape: [320, 32], value: 7e4 } } }, "DTYPE", /token_embd.*bf16/],
  ])("the converter writes no file that nothing would run, of %s with %j", async ([model, change, code, message]) => {
    const path = join(temporaryFolder(), "out.gguf");
    await expect(convertToGguf(await changed(model, change), path)).rejects.toEqual(failure(code, message));
    expect(existsSync(path)).toBe(false);
  });
});

describe("what makes no difference", () => {
  test.for<[string, string[]]>([
    ["llama-2", ["model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight"]],
    ["gpt2", ["transformer.h.0.attn.bias", "h.1.attn.masked_bias", "multiple_choice_head.summary.weight"]],
  ])("in a folder of %s: %j", async ([name, tensors]) => {
    const folder = await changed(name, {
      files: { "config.json": { quantization_config: null, sliding_window: 4096, auto_map: {}, use_cache: false } },
      tensors: Object.fromEntries(tensors.map((each) => [each, { shape: [4] }])),
    });
    const wanted = await expectedIn(fixture(name));
    for (const source of [folder, await converted(folder)]) {
      const model = await loadModel(device, source, { type: "f32" });
      expect(largestDifference(await logitsFor(model, wanted), wanted.logits)).toBeLessThan(1e-4);
    }
  });

  test("layers past the config's count, which the converter does not drop for good", async () => {
    const folder = await changed("llama-3", inConfig({ num_hidden_layers: 1 }));
    const logits = await logitsOf(await loadModel(device, folder, { type: "f32" }));
    expect(largestDifference(logits, await expected("one layer of two"))).toBeLessThan(1e-4);
    await expect(converted(folder)).rejects.toEqual(failure("UNSUPPORTED", /no place for "model.layers.1./));
  });

  test("BERT's positions, labels and heads for pre-training", async () => {
    const names = ["embeddings.position_ids", "cls.predictions.bias", "cls.seq_relationship.weight"];
    const folder = await changed(BERT, {
      files: { ...cases.embeddings["a default prompt"], "config.json": { architectures: ["BertForMaskedLM"] } },
      tensors: Object.fromEntries(names.map((each) => [each, { shape: [4] }])),
    });
    for (const source of [
      folder,
      await ggufWith(await converted(folder), { "bert.classifier.output_labels": ["LABEL_0"] }),
    ]) {
      const vectors = await (await loadEmbeddingModel(device, source)).embed(cases.texts);
      expect(largestDifference(flat(vectors), await expected("a default prompt"))).toBeLessThan(2e-5);
    }
  });

  test("features that a GGUF file leaves off, and keys that nothing reads", async () => {
    const keys = {
      "qwen3.attention.causal": true,
      "qwen3.attention.sliding_window": 4096,
      "qwen3.logit_scale": 1,
      "qwen3.pooling_type": 3,
      "qwen3.notes": "mine",
    };
    const model = await loadModel(device, await ggufWith(await converted(fixture("qwen3")), keys));
    const wanted = await expectedIn(fixture("qwen3"));
    expect(largestDifference(await logitsFor(model, wanted), wanted.logits)).toBeLessThan(1e-4);
  });
});

describe("a registered architecture", () => {
  let warn: MockInstance;
  beforeEach(() => {
    warn = vi.spyOn(console, "warn").mockImplementation(() => {});
    return () => warn.mockRestore();
  });

  async function loadAs(change: Change, options: Parameters<Checkpoint["load"]>[1], read?: string) {
    registerArchitecture("partial", {
      async language({ config, load }) {
        const { embed, unembed } = await load(stored.embedding("model.embed_tokens", [320, 32]), options);
        if (read) config.has(read);
        const cache = { layers: 1, heads: 1, headSize: 32 };
        return { vocabularySize: 320, contextLength: 64, cache, logits: ({ tokens }) => unembed(embed(tokens)) };
      },
    });
    const files = { "config.json": { ...change.files?.["config.json"], model_type: "partial" } };
    return (await loadModel(device, await changed("llama-tied", { ...change, files }))).architecture;
  }

  test("may leave out whole parts, with a warning, but nothing of a module that it uses", async () => {
    expect(await loadAs({}, {})).toBe("partial");
    expect(warn).toHaveBeenCalledExactlyOnceWith(expect.stringMatching(/"model\..*does not use.*"ignore"/));
    const scaled = withTensor("model.embed_tokens.weight_scale", 1);
    await expect(loadAs(scaled, {})).rejects.toEqual(failure("UNSUPPORTED", /weight_scale/));
  });

  test("may leave out a copy of the embedding, but no head of its own", async () => {
    const withHead = (reversed: boolean) => ({
      tensors: { "lm_head.weight": { of: "model.embed_tokens.weight", reversed } },
    });
    expect(await loadAs(withHead(false), {})).toBe("partial");
    await expect(loadAs(withHead(true), {})).rejects.toEqual(failure("UNSUPPORTED", /lm_head.weight/));
    await expect(loadAs(withTensor("score.weight", 1), {})).rejects.toEqual(failure("UNSUPPORTED", /classifier/));
  });

  test("may leave out nothing of a layer that it uses", async () => {
    // Llama's network lacks Qwen3's norms of Q and K.
    registerArchitecture("lacking", {
      language: (checkpoint) => llama({ ...checkpoint, load: (tree) => checkpoint.load(tree) }),
    });
    const folder = edited("qwen3", { "config.json": { model_type: "lacking" } });
    await expect(loadModel(device, folder)).rejects.toEqual(failure("UNSUPPORTED", /[qk]_norm.*"ignore"/));
  });

  test("that lists what it ignores gets no other tensor", async () => {
    expect(await loadAs({}, { ignore: [/\.layers\./g, /^model\.norm\./] })).toBe("partial");
    await expect(loadAs({}, { ignore: [/\.layers\./] })).rejects.toEqual(failure("UNSUPPORTED", /model.norm.weight/));
    await expect(loadAs({}, { ignore: ["model."] as never })).rejects.toEqual(failure("ARGUMENT", /regular expr/));
  });

  test("answers for a setting by reading it", async () => {
    const windowed = inConfig({ sliding_window: 4 });
    await expect(loadAs(windowed, {})).rejects.toEqual(failure("UNSUPPORTED", /sliding_window/));
    expect(await loadAs(windowed, {}, "sliding_window")).toBe("partial");
  });
});
