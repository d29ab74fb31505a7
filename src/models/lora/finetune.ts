// The entry point of fine-tuning. The training code is a lazy chunk, which programs that only generate never load.
import { GgmlError } from "../../index.js";
import { LanguageModel } from "../model.js";
import { buildCorpus } from "./corpus.js";
import type { TrainingData } from "./examples.js";
import { checkFinetuneOptions, type FinetuneOptions, type FinetuneResult, targetLayers } from "./options.js";

/**
 * Trains a LoRA adapter for a model, whose own weights stay frozen, in whatever type they have.
 * @example await writeGguf("adapter.gguf", (await finetune(model, { text }, { steps: 200 })).adapter);
 */
export async function finetune(
  model: LanguageModel,
  data: TrainingData,
  options: FinetuneOptions = {},
): Promise<FinetuneResult> {
  if (!(model instanceof LanguageModel)) {
    throw new GgmlError("ARGUMENT", "finetune takes a model first: finetune(await loadModel(device, source), data)");
  }
  model.checkCausal("fine-tuning");
  if (model.loaded.linearLayers.adapter.size > 0) {
    throw new GgmlError("USAGE", "the model already has an adapter; load it without one to fine-tune it");
  }
  const checked = checkFinetuneOptions(options, model.maxContextLength);
  targetLayers(model.loaded.linearLayers.shapes, checked.targets); // Refuses bad targets before tokenising.
  const corpus = await buildCorpus(model, data, checked);
  const { Training } = await import("./training.js");
  const training = new Training(model, corpus, checked);
  try {
    return await training.run();
  } finally {
    await training.dispose();
  }
}
