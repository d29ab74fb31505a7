// Settings of the dense families that their recorded cases leave out: other spellings, and what is refused by name.
import { join } from "node:path";
import { openDevice } from "ggml-ts";
import { convertToGguf, openGguf } from "ggml-ts/gguf";
import { loadModel } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { expectTransformersLogits, family, familyFolder } from "./families.js";
import { explainChunk, failure, temporaryFolder } from "./support.js";

const device = await openDevice({ backend: "reference" });
afterAll(() => device.dispose());

async function convert(name: string, edits: object = {}) {
  const [path, warnings] = [join(temporaryFolder(), "model.gguf"), [] as string[]];
  await convertToGguf(familyFolder(name, edits), path, { type: "f32", onWarning: (text) => warnings.push(text) });
  const file = await openGguf(path);
  await file.close();
  return { metadata: file.metadata, warnings: warnings.join("\n") };
}

const longRope = (edits: object) => ({
  rope_scaling: { ...(family("phi4-mini").config.rope_scaling as object), ...edits },
});
const [FULL, SLIDING] = ["full_attention", "sliding_attention"];

test.each<[string, object, string, RegExp]>([
  [
    "mistral",
    { layer_types: [FULL, "chunked_attention", FULL] },
    "UNSUPPORTED",
    /"chunked_attention" in "layer_types"/,
  ],
  ["mistral", { layer_types: [FULL] }, "FORMAT", /"layer_types" has 1 items, for 3 layers/],
  ["mistral", { sliding_window: -1 }, "FORMAT", /"sliding_window"/],
  ["ministral3", { rope_parameters: { rope_type: "default" } }, "FORMAT", /lacks "llama_4_scaling_beta"/],
  ["phi3", { rope_scaling: { type: "linear", factor: 2 } }, "UNSUPPORTED", /"linear" for "type"/],
  ["phi4-mini", longRope({ long_factor: [1, 2] }), "FORMAT", /"long_factor" must have 6/],
  ["smollm3", { no_rope_layers: [1, 0] }, "FORMAT", /"no_rope_layers"/],
  ["gemma3", { attn_logit_softcapping: 50 }, "UNSUPPORTED", /50 for "attn_logit_softcapping"/],
  ["gemma3", { hidden_activation: "relu" }, "UNSUPPORTED", /"relu" for "hidden_activation"/],
  ["gemma3", { use_bidirectional_attention: true }, "UNSUPPORTED", /"use_bidirectional_attention"/],
  ["gemma4-moe", { use_bidirectional_attention: "all" }, "UNSUPPORTED", /"all" for "use_bidirectional_attention"/],
  [
    "gemma4-moe",
    { per_layer_config: { 1: { sliding_window: 3 } } },
    "UNSUPPORTED",
    /"per_layer_config".*"sliding_window"/,
  ],
  ["gemma4-moe", { num_kv_shared_layers: 1 }, "FORMAT", /earlier ones of their types/],
  ["gemma4-moe", { layer_types: [FULL, SLIDING] }, "FORMAT", /last of its "layer_types"/],
  ["gemma4-moe", { enable_moe_block: false }, "UNSUPPORTED", /does not use/],
  ["gpt-neox", { hidden_act: "relu" }, "UNSUPPORTED", /"relu" for "hidden_act"/],
])("%s refuses %j", (name, edits, code, message) =>
  expect(loadModel(device, familyFolder(name, edits))).rejects.toEqual(failure(code, message)),
);

const slidingRope = { rope_parameters: { [SLIDING]: { rope_type: "linear", factor: 2 } } };

test.each<[string, object, RegExp]>([
  ["gemma3", slidingRope, /"linear" for "rope_parameters.sliding_attention.rope_type"/],
  ["gpt-neox", { tie_word_embeddings: true }, /true for "tie_word_embeddings"/],
  ["smollm3", { no_rope_layers: null, no_rope_layer_interval: 2 }, /"no_rope_layers"/],
])("%s loads with %j, which llama.cpp could not follow, and so is not converted", async (name, edits, message) => {
  await (await loadModel(device, familyFolder(name, edits))).dispose();
  await expect(convert(name, edits)).rejects.toEqual(failure("UNSUPPORTED", message));
});

async function expectSameLogits(name: string, edits: object): Promise<void> {
  await using model = await loadModel(device, familyFolder(name, edits), { type: "f32" });
  await expectTransformersLogits(model, family(name), { length: 9, isBrief: true });
}

test("Gemma 3's rope_scaling changes only those of its rope_parameters that it names", () => {
  const rope = { rope_parameters: { [FULL]: { rope_type: "linear", factor: 2 } }, rope_scaling: { factor: 8 } };
  const text_config = { ...(family("gemma3-multimodal").config.text_config as object), ...rope };
  return expectSameLogits("gemma3-multimodal", { text_config });
});

test("YaRN's factor, if null, is the ratio of the context to the original one", () => {
  const recorded = family("ministral3").config.rope_parameters as Record<string, number>;
  return expectSameLogits("ministral3", {
    rope_parameters: { ...recorded, factor: null },
    max_position_embeddings: recorded.factor * recorded.original_max_position_embeddings,
  });
});

test("Mistral's window is 4,096 if its config is silent, and absent if it is null", async () => {
  const [silent, none] = await Promise.all(
    [undefined, null].map((sliding_window) => convert("mistral", { sliding_window, max_position_embeddings: 8192 })),
  );
  expect([silent, none].map(({ metadata }) => metadata.get("llama.attention.sliding_window"))).toEqual([4096, 0]);
  expect(silent.warnings).toMatch(/llama.cpp ignores .*"sliding_window".* after 4096 tokens/);
  expect(none.warnings).not.toMatch(/sliding_window/);
});

// sqrt(1 + ln(131072 / 4096) / ln(4096)), as for Phi-3.5.
test.each(["longrope", "su"])("Phi-3's scaling of type %s has LongRoPE's magnitude", async (type) => {
  const lengths = { max_position_embeddings: 131_072, original_max_position_embeddings: 4096 };
  const { metadata } = await convert("phi4-mini", { ...longRope({ type }), ...lengths });
  expect(metadata.get("phi3.rope.scaling.attn_factor")).toBeCloseTo(Math.sqrt(17 / 12), 6);
});

test("Gemma 4's layers that share a cache multiply only the last token of a prompt", async () => {
  const model = await loadModel(device, familyFolder("gemma4-per-layer"));
  const { steps } = await explainChunk(model, model.createSession(), 8);
  // Each of three layers, and then of two, has six linear layers. One more comes before them, and one after.
  const rows = steps.filter(({ ops }) => ops.includes("linear")).map(({ shape }) => shape[0]);
  expect(rows).toEqual([...new Array(19).fill(8), ...new Array(13).fill(1)]);
});
