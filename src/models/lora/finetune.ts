import type { GgufContents } from "../../gguf.js";
import { GgmlError } from "../../index.js";
import { LanguageModel } from "../model.js";
import { corpusOf } from "./corpus.js";
import type { TrainingData } from "./examples.js";
import { checkFinetuneOptions, chosenLayers, type FinetuneOptions, type Validation } from "./options.js";

export interface FinetuneResult {
  /** In llama.cpp's format, for `writeGguf` or `ggufBytes`. `loadModel` takes the file or the bytes as `lora`. */
  readonly adapter: GgufContents;
  readonly steps: number;
  /** From before the first step to after the last. It is empty if nothing was held out. */
  readonly validations: readonly Validation[];
}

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
  if (model.parts.linearLayers.adapter.size > 0) {
    throw new GgmlError("USAGE", "the model already has an adapter; load it without one to fine-tune it");
  }
  const checked = checkFinetuneOptions(options, model.maxContextLength);
  chosenLayers(model.parts.linearLayers.shapes, checked.targets); // Refuses a bad one before the data is tokenised.
  const corpus = await corpusOf(model, data, checked);
  // Programs that only generate do not load the training code.
  const { Training } = await import("./training.js");
  const training = new Training(model, corpus, checked);
  try {
    return await training.complete();
  } finally {
    await training.dispose();
  }
}
