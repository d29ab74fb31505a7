// GPT-2 (550 MB) comes from the Hugging Face cache, or is downloaded into it.
import { openDevice } from "ggml-ts";
import { loadModel } from "ggml-ts/models";
import { expect, test } from "vitest";
import { collect, expectedIn, fixture } from "../models/support.js";

test.each([
  ["auto", undefined],
  ["webgpu", undefined],
  ["webgpu", 6],
] as const)(
  "GPT-2 in f32 gives transformers' 16 greedy tokens on %s, with gpuLayers %s",
  async (backend, gpuLayers) => {
    const { prompt, greedy } = await expectedIn(fixture("real-gpt2"));
    await using device = await openDevice({ backend });
    const model = await loadModel(device, "hf:openai-community/gpt2", { gpuLayers });
    const { tokens } = await collect(model.generate(prompt, { temperature: 0, maxTokens: 16 }));
    expect(tokens).toEqual(greedy.slice(0, 16));
  },
);
