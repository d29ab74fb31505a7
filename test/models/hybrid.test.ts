// Settings of Qwen 3.5, LFM2 and Granite that their recorded cases leave out: other spellings, and what is refused.
import { join } from "node:path";
import { openDevice } from "ggml-ts";
import { convertToGguf, openGguf } from "ggml-ts/gguf";
import { loadModel } from "ggml-ts/models";
import { afterAll, expect, test } from "vitest";
import { familyFolder } from "./families.js";
import { failure, temporaryFolder } from "./support.js";

const device = await openDevice({ backend: "reference" });
afterAll(() => device.dispose());

async function convertedKeys(name: string, edits: object = {}): Promise<Record<string, unknown>> {
  const path = join(temporaryFolder(), "model.gguf");
  await convertToGguf(familyFolder(name, edits), path);
  await using file = await openGguf(path);
  return Object.fromEntries(file.metadata);
}

test.each<[string, object, string, RegExp]>([
  [
    "qwen35",
    { layer_types: ["linear_attention", "sliding_attention", "conv"] },
    "UNSUPPORTED",
    /"sliding_attention" in/,
  ],
  ["qwen35", { layer_types: ["linear_attention"] }, "FORMAT", /"layer_types"/],
  ["qwen35", { linear_num_key_heads: 5 }, "FORMAT", /12 value heads cannot share 5 key heads/],
  ["qwen35", { linear_key_head_dim: 2 ** 40 }, "SHAPE", /in_proj_qkv/],
  ["qwen35", { hidden_act: "gelu" }, "UNSUPPORTED", /"gelu" for "hidden_act"/],
  ["qwen35-moe", { hidden_act: "gelu" }, "UNSUPPORTED", /"gelu" for "hidden_act"/],
  ["lfm2", { layer_types: ["conv", "constructor", "conv"] }, "UNSUPPORTED", /"constructor" in "layer_types"/],
  ["granite4", { position_embedding_type: "alibi" }, "UNSUPPORTED", /"alibi" for "position_embedding_type"/],
  ["granite4", { mamba_n_heads: 7 }, "FORMAT", /96 channels do not make 7 equal heads/],
  ["granite4", { mamba_n_groups: 5 }, "FORMAT", /24 heads do not make 5 equal groups/],
  ["granite4", { time_step_limit: [0] }, "FORMAT", /"time_step_limit"/],
  ["granite4", { time_step_limit: [2, 1] }, "FORMAT", /"time_step_limit"/],
  ["granite4", { logits_scaling: 0 }, "FORMAT", /"logits_scaling"/],
  ["granite4", { hidden_act: "relu" }, "UNSUPPORTED", /"relu" for "hidden_act"/],
])("%s refuses %j", (name, edits, code, message) =>
  expect(loadModel(device, familyFolder(name, edits))).rejects.toEqual(failure(code, message)),
);

test.each<[string, string, unknown]>([
  ["lfm2", "is_causal", false],
  ["lfm2-moe", "norm_topk_prob", false],
  ["lfm2-moe", "routed_scaling_factor", 2],
  ["granite4", "time_step_limit", [0, 3]],
  ["granite4-attention-moe", "position_embedding_type", "nope"],
  ["granite4", "residual_multiplier", 0],
])("%s loads with %s: %j, which llama.cpp could not follow, and so is not converted", async (name, key, value) => {
  await (await loadModel(device, familyFolder(name, { [key]: value }))).dispose();
  await expect(convertedKeys(name, { [key]: value })).rejects.toEqual(failure("UNSUPPORTED", new RegExp(`"${key}"`)));
});

test("Qwen 3.5's layers follow from their interval, if their types are not listed", async () => {
  const keys = await convertedKeys("qwen35", { layer_types: null, full_attention_interval: 3 });
  expect(keys["qwen35.attention.recurrent_layers"]).toEqual([true, true, false]);
});

test("Granite 4 without Mamba layers takes the name that llama.cpp's converter gives it", async () => {
  const converted = await Promise.all(
    ["granite4-attention", "granite4-attention-moe"].map((name) => convertedKeys(name)),
  );
  expect(converted.map((keys) => keys["general.architecture"])).toEqual(["granite", "granitemoe"]);
});
