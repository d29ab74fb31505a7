import { type ModelFolder, openModelFolder } from "../gguf.js";
import { type Device, GgmlError, type Weights } from "../index.js";
import type { Architecture } from "./architecture.js";
import { gpt2 } from "./architectures/gpt2.js";
import { llama } from "./architectures/llama.js";
import { checkChoice, checkOptions } from "./checks.js";
import { Config } from "./config.js";
import { LanguageModel } from "./model.js";
import { readTokenizer } from "./tokenizers/huggingface.js";
import type { Loaded, WeightTree } from "./weights/declare.js";
import { loadWeights } from "./weights/load.js";
import { WEIGHT_TYPES, type WeightType } from "./weights/precision.js";

/** By the `model_type` in config.json. */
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
 * Loads a Llama or GPT-2 model from a Hugging Face folder, or from `hf:owner/name`.
 * @example const model = await loadModel(await openDevice(), "hf:openai-community/gpt2", { type: "q8_0" });
 */
export async function loadModel(
  device: Device,
  source: string | URL,
  options: LoadModelOptions = {},
): Promise<LanguageModel> {
  const { type, signal, onProgress } = checkOptions(options, ["type", "signal", "onProgress"]);
  if (typeof device?.compile !== "function") {
    throw new GgmlError("ARGUMENT", "loadModel takes a device first: loadModel(await openDevice(), source)");
  }
  if (type !== undefined) checkChoice("type", type, WEIGHT_TYPES);
  if (/\.gguf$/i.test(String(source))) {
    const fix = "give the model's Hugging Face folder, or hf:owner/name";
    throw new GgmlError("UNSUPPORTED", `cannot run ${source}: language models in GGUF files are not supported; ${fix}`);
  }
  const folder = await openModelFolder(source, { signal, onProgress });
  const config = new Config("config.json", await folder.json("config.json"));
  const architecture = config.choice("model_type", Object.keys(ARCHITECTURES));
  const controlTokens = await readControlTokens(folder, config);
  const tokenizer = await readTokenizer(folder);

  // The architecture asks for its weights once it has accepted the config, so a refusal costs no large download.
  const weights: Weights[] = [];
  const load = async <Tree extends WeightTree>(tree: Tree, optionalPrefix: string): Promise<Loaded<Tree>> => {
    const file = await folder.weights();
    try {
      const { all, nested } = await loadWeights(device, file, tree, { type, optionalPrefix, signal, onProgress });
      weights.push(all);
      return nested;
    } finally {
      await file.close();
    }
  };
  const network = await ARCHITECTURES[architecture](config, load);
  return new LanguageModel({ device, architecture, network, weights, tokenizer, ...controlTokens });
}

async function readControlTokens(
  folder: ModelFolder,
  config: Config,
): Promise<{ startToken: number | undefined; endTokens: number[] }> {
  const name = "generation_config.json";
  const configs = (await folder.has(name)) ? [new Config(name, await folder.json(name)), config] : [config];
  return {
    startToken: configs.flatMap((each) => each.tokens("bos_token_id")).at(0),
    endTokens: configs.flatMap((each) => each.tokens("eos_token_id")),
  };
}
