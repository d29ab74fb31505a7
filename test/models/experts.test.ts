// What families.test.ts leaves out of the mixtures of experts: their types in memory, further GGUF layouts, and LoRA.
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { type DType, openDevice } from "ggml-ts";
import { type ArrayTensor, convertToGguf, ggufBytes, mergeAdapter, openGguf, tensorsOf } from "ggml-ts/gguf";
import { finetune, type LanguageModel, type LoadModelOptions, loadModel } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { family, familyFolder, gapFrom, promptOf } from "./families.js";
import { failure, largestDifference, temporaryFolder } from "./support.js";

const device = await openDevice({ threads: 1 });
afterAll(() => device.dispose());

async function converted(name: string, onWarning?: (message: string) => void): Promise<Uint8Array> {
  const path = join(temporaryFolder(), "model.gguf");
  await convertToGguf(familyFolder(name), path, { type: "f32", onWarning });
  return readFileSync(path);
}

async function rewritten(name: string, edit: (tensors: Map<string, ArrayTensor>) => void, keys = {}) {
  const file = await openGguf(await converted(name));
  const tensors = new Map<string, ArrayTensor>();
  for (const { name } of file.tensors) tensors.set(name, await file.read(name));
  edit(tensors);
  return ggufBytes({ metadata: file.metadata.with(keys), tensors: tensorsOf(tensors) });
}

const logitsOf = (model: LanguageModel, name: string, length?: number): Promise<Float32Array> =>
  model.createSession({ cacheType: "f32" }).feed(promptOf(family(name)).slice(0, length), { logits: "all" });

async function gapOf(model: LanguageModel, name: string, length?: number): Promise<number> {
  return gapFrom(family(name).logits, family(name).stride, await logitsOf(model, name, length));
}

/** The types of the first layer's variables whose names match. */
const typesIn = ({ loaded }: LanguageModel, pattern: RegExp): DType[] =>
  loaded.weights
    .flatMap(({ tensors }) => tensors)
    .filter(({ name }) => name.startsWith("blk.0.") && pattern.test(name))
    .map(({ dtype }) => dtype);

test("gate and up share a variable if their types agree, and otherwise each keeps its own", async () => {
  await using alike = await loadModel(device, await converted("qwen3-moe"));
  expect(typesIn(alike, /(gate|up)_exps/)).toEqual(["f32"]);
  // This model's values are bf16's, so nothing is rounded.
  const file = await rewritten("qwen3-moe", (tensors) => {
    for (const [name, tensor] of tensors) if (/up_exps/.test(name)) tensors.set(name, { ...tensor, dtype: "bf16" });
  });
  await using mixed = await loadModel(device, file);
  expect(typesIn(mixed, /(gate|up)_exps/)).toEqual(["f32", "bf16"]);
  expect(await gapOf(mixed, "qwen3-moe")).toBeLessThan(1e-4);
});

test("reads a GGUF file whose gate and up are fused", async () => {
  const file = await rewritten("qwen3-moe", (tensors) => {
    for (const name of [...tensors.keys()].filter((each) => /gate_exps/.test(each))) {
      const names = [name, name.replace("gate", "up")];
      const parts = names.map((each) => tensors.get(each) as ArrayTensor);
      const [experts, outputs, inputs] = parts[0].shape;
      const size = outputs * inputs;
      const data = Float32Array.from({ length: 2 * experts * size }, (_, i) => {
        const matrix = Math.floor(i / size);
        return Number(parts[matrix % 2].data[(matrix >> 1) * size + (i % size)]);
      });
      tensors.set(name.replace("gate", "gate_up"), { data, shape: [experts, 2 * outputs, inputs] });
      for (const each of names) tensors.delete(each);
    }
  });
  await using model = await loadModel(device, file);
  expect(await gapOf(model, "qwen3-moe")).toBeLessThan(1e-4);
});

test.each<[LoadModelOptions, DType]>([
  [{}, "mxfp4"],
  [{ type: "q8_0" }, "q8_0"],
])("with %o, MXFP4 experts are held in %s, and the router in f32", async (options, dtype) => {
  for (const source of [familyFolder("gpt-oss-mxfp4"), await converted("gpt-oss-mxfp4")]) {
    await using model = await loadModel(device, source, options);
    expect(typesIn(model, /_exps\.weight/)).toEqual([dtype, dtype]);
    expect(typesIn(model, /gate_inp\.weight/)).toEqual(["f32"]);
  }
});

test("MXFP4 as stored gives transformers' logits, but for the rounding of its inputs", async () => {
  const name = "gpt-oss-mxfp4";
  await using reference = await openDevice({ backend: "reference" });
  // That backend rounds no input.
  expect(await gapOf(await loadModel(reference, familyFolder(name)), name, 24)).toBeLessThan(1e-4);

  // Rounding to 8 bits adds noise of absmax / 127 / sqrt(12), and the absmax of 32 inputs is at most sqrt(32) times
  // their RMS. Two layers have four such matmuls in a row, whose noise is independent. Every expert is in use, so no
  // choice can change.
  const bound = (Math.sqrt(32) / 127 / Math.sqrt(12)) * Math.sqrt(4);
  await using model = await loadModel(device, familyFolder(name));
  const [expected, actual] = [Array.from(family(name).logits), await logitsOf(model, name)];
  const errors = expected.map((value, i) => actual[i * family(name).stride] - value);
  expect(Math.hypot(...errors) / Math.hypot(...expected)).toBeLessThan(bound);
});

test("converting warns that llama.cpp will truncate YaRN's ramp", async () => {
  const warnings: string[] = [];
  await converted("gpt-oss-published-rope", (message) => warnings.push(message));
  expect(warnings).toContainEqual(expect.stringMatching(/llama.cpp ignores YaRN's "truncate"/));
});

test("an adapter of experts and routers gives the logits of the model that it is merged into", async () => {
  const base = await converted("mixtral");
  const factor = (shape: readonly number[], seed: number): ArrayTensor => ({
    data: Float32Array.from({ length: shape.reduce((a, b) => a * b) }, (_, i) => Math.sin(i * i + seed) / 8),
    shape,
  });
  const factors = (await openGguf(base)).tensors
    .filter(({ name }) => /gate_inp|down_exps|up_exps|0\.ffn_gate_exps/.test(name))
    .flatMap(({ name, shape }, i): [string, ArrayTensor][] => [
      [`${name}.lora_a`, factor(shape.with(-2, 3), i)],
      [`${name}.lora_b`, factor(shape.with(-1, 3), -i)],
    ]);
  const lora = await ggufBytes({
    metadata: { "general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora" },
    tensors: tensorsOf(new Map(factors)),
  });
  const path = join(temporaryFolder(), "merged.gguf");
  await mergeAdapter(base, lora, path, { loraScale: 2 });
  await using merged = await loadModel(device, path);
  await using adapted = await loadModel(device, familyFolder("mixtral"), { lora, loraScale: 2 });
  expect(await gapOf(merged, "mixtral", 40)).toBeGreaterThan(0.1);
  const [expected, actual] = await Promise.all([merged, adapted].map((model) => logitsOf(model, "mixtral", 40)));
  expect(largestDifference(actual, expected)).toBeLessThan(1e-4);
});

test("LoRA trains through MXFP4 experts as through their values in f32", async () => {
  const examples = [{ prompt: "The cat", completion: " sat on 12 mats" }];
  const runs: number[][] = [];
  for (const type of [undefined, "f32"] as const) {
    await using model = await loadModel(device, familyFolder("gpt-oss-mxfp4"), { type });
    const losses: number[] = [];
    const options = { steps: 12, batchSize: 1, learningRate: 0.01, seed: 1, validation: { examples } };
    const { adapter } = await finetune(model, { examples }, { ...options, onStep: ({ loss }) => losses.push(loss) });
    expect(adapter.tensors?.tensors.filter(({ name }) => !/attn_/.test(name))).toEqual([]);
    runs.push(losses);
  }
  const [quantized, exact] = runs;
  expect(quantized[11]).toBeLessThan(quantized[0] / 2);
  expect(largestDifference(quantized, exact)).toBeLessThan(exact[0] / 50);
});

test.each([
  ["mixtral", { num_experts_per_tok: 6 }, "FORMAT", /uses 6 experts, but there are only 5/],
  ["mixtral", { num_local_experts: 0 }, "FORMAT", /mixture of experts, but their number is 0/],
  ["mixtral", { num_local_experts: 2 ** 40 }, "SHAPE", /block_sparse_moe.gate.weight/],
  ["mixtral", { hidden_act: "gelu" }, "UNSUPPORTED", /hidden_act/],
  ["qwen3-moe", { moe_intermediate_size: 25 }, "SHAPE", /experts.0.gate_proj.weight/],
  ["qwen3-moe", { mlp_only_layers: [-1] }, "FORMAT", /mlp_only_layers/],
  ["gpt-oss-mxfp4", { intermediate_size: 128 }, "SHAPE", /gate_up_proj_blocks/],
  ["gpt-oss-mxfp4", { quantization_config: { quant_method: "awq" } }, "UNSUPPORTED", /"awq" for "quant_method"/],
])("%s with %o is refused", async (name, edits, code, message) => {
  await expect(loadModel(device, familyFolder(name, edits))).rejects.toEqual(failure(code, message));
});

test.each([
  ["qwen3-moe", { norm_topk_prob: false }],
  ["qwen3-moe", { use_sliding_window: true, sliding_window: 19 }],
  ["gpt-oss", { swiglu_limit: 5 }],
  ["gpt-oss", { swiglu_alpha: 1 }],
  ["gpt-oss", { tie_word_embeddings: true }],
])("%s with %o, which llama.cpp would not follow, is not converted", async (name, edits) => {
  await expect(convertToGguf(familyFolder(name, edits), join(temporaryFolder(), "model.gguf"))).rejects.toEqual(
    failure("UNSUPPORTED", new RegExp(`"${Object.keys(edits)[0]}", which cannot be converted`)),
  );
});

test.each(["expert_group_count", "expert_weights_scale"])("a GGUF file with %s is refused", async (key) => {
  const file = await rewritten("mixtral", () => {}, { [`llama.${key}`]: 2 });
  await expect(loadModel(device, file)).rejects.toEqual(failure("UNSUPPORTED", new RegExp(key)));
});
