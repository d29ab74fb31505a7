import type { FileSource } from "../gguf.js";
import { type Device, GgmlError, type Weights } from "../index.js";
import type { Architecture } from "./architecture.js";
import { gpt2 } from "./architectures/gpt2.js";
import { llama } from "./architectures/llama.js";
import { checkChoice, checkOptions } from "./checks.js";
import { LanguageModel } from "./model.js";
import { openModelFiles } from "./sources/open.js";
import type { Loaded, WeightTree } from "./weights/declare.js";
import { loadWeights } from "./weights/load.js";
import { WEIGHT_TYPES, type WeightType } from "./weights/precision.js";

/** By the `model_type` in config.json, or by `general.architecture` in a GGUF file. */
const ARCHITECTURES: Readonly<Record<string, Architecture>> = { gpt2, llama };

export interface LoadModelOptions {
  /** Converts the matrices while they load. By default they stay as they are stored. */
  readonly type?: WeightType;
  /** Aborting rejects the call with the code ABORTED, and leaves nothing on the device. */
  readonly signal?: AbortSignal;
  /** Counts bytes: those of `file` while it downloads, and then, with no `file`, those put on the device. */
  readonly onProgress?: (progress: { readonly file?: string; readonly loaded: number; readonly total: number }) => void;
}

/**
 * Loads a Llama or GPT-2 model from a GGUF file (whatever `openGguf` takes), a Hugging Face folder or `hf:owner/name`.
 * @example const model = await loadModel(await openDevice(), "hf:openai-community/gpt2", { type: "q8_0" });
 */
export async function loadModel(
  device: Device,
  source: FileSource,
  options: LoadModelOptions = {},
): Promise<LanguageModel> {
  const { type, signal, onProgress } = checkOptions(options, ["type", "signal", "onProgress"]);
  if (typeof device?.compile !== "function") {
    throw new GgmlError("ARGUMENT", "loadModel takes a device first: loadModel(await openDevice(), source)");
  }
  if (type !== undefined) checkChoice("type", type, WEIGHT_TYPES);
  const files = await openModelFiles(source, Object.keys(ARCHITECTURES), { signal, onProgress });
  try {
    const { architecture, config, ggufShapes, startToken, endTokens } = files;
    const tokenizer = await files.tokenizer();

    // The architecture asks for its weights once it has accepted the config, so a refusal costs no large download.
    const weights: Weights[] = [];
    const load = async <Tree extends WeightTree>(tree: Tree, optionalPrefix: string): Promise<Loaded<Tree>> => {
      const stored = await files.weights(tree);
      const { all, nested } = await loadWeights(device, stored, tree, { type, optionalPrefix, signal, onProgress });
      weights.push(all);
      return nested;
    };
    const network = await ARCHITECTURES[architecture]({ config, ggufShapes, load });
    return new LanguageModel({ device, architecture, network, weights, tokenizer, startToken, endTokens });
  } finally {
    await files.close();
  }
}
