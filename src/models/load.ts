import { Config } from "../formats/transformers/config.js";
import { defaultsFromGguf, defaultsFromJson, type GenerationDefaults } from "../formats/transformers/generation.js";
import { type FileSource, openGguf } from "../gguf.js";
import { type Device, GgmlError } from "../index.js";
import { checkNumber, checkOptions } from "./checks.js";
import { applyAdapter, checkAdapter } from "./lora/adapter-file.js";
import { LanguageModel } from "./model.js";
import { LOAD_OPTIONS, type LoadNetworkOptions, loadNetwork } from "./network.js";
import type { ModelFiles } from "./sources/model-files.js";

export interface LoadModelOptions extends LoadNetworkOptions {
  /** A LoRA adapter in llama.cpp's GGUF format, such as `finetune` makes. The model's own weights stay as they are. */
  readonly lora?: FileSource;
  /** Multiplies what the adapter adds. The default is 1. */
  readonly loraScale?: number;
}

/**
 * Loads a language model from a GGUF file (whatever `openGguf` takes), a Hugging Face folder or `hf:owner/name`.
 * @example const model = await loadModel(await openDevice(), "hf:openai-community/gpt2", { type: "q8_0" });
 */
export async function loadModel(
  device: Device,
  source: FileSource,
  options: LoadModelOptions = {},
): Promise<LanguageModel> {
  options = checkOptions(options, [...LOAD_OPTIONS, "lora", "loraScale"]);
  const { lora, loraScale = 1, signal, onProgress } = options;
  checkNumber("loraScale", loraScale, 0);
  if (lora === undefined && options.loraScale !== undefined) {
    throw new GgmlError("ARGUMENT", "loraScale scales an adapter, but no lora was given");
  }
  const adapter = lora === undefined ? undefined : await openGguf(lora, { signal, onProgress });
  try {
    const parts = await loadNetwork(device, source, "language", options, async (files) => {
      if (adapter) checkAdapter(adapter, files.architecture);
      const tokenizer = await files.tokenizer();
      return {
        defaults: await readDefaults(files),
        settings: settingsOf(files),
        tokenizer,
        isCausal: files.isCausal(),
        startToken: files.startToken,
        endTokens: [...new Set([...files.endTokens, ...tokenizer.endTokens])],
      };
    });
    if (adapter === undefined) return new LanguageModel(parts);
    const factors = await applyAdapter(parts, adapter, loraScale, { signal }).catch(async (error) => {
      await Promise.all(parts.weights.map((each) => each.dispose()));
      throw error;
    });
    return new LanguageModel({ ...parts, weights: [...parts.weights, factors] });
  } finally {
    await adapter?.close();
  }
}

async function readDefaults({ folder, metadata, config }: ModelFiles): Promise<GenerationDefaults> {
  if (metadata) {
    const values = [...metadata].map(([key, value]) => [key, typeof value === "bigint" ? Number(value) : value]);
    return defaultsFromGguf(new Config("the GGUF file", Object.fromEntries(values)));
  }
  // Older folders keep them in config.json, where transformers still looks.
  const name = "generation_config.json";
  return defaultsFromJson((await folder?.has(name)) ? new Config(name, await folder?.json(name)) : config);
}

/** What config.json says of how it was saved, or of its tokens, and not of the network. */
const INCIDENTAL = /^(_.*|transformers_version|architectures|(torch_)?dtype|use_cache|.*_token_id)$/;

function settingsOf({ metadata, architecture, config }: ModelFiles): Record<string, unknown> {
  const prefix = metadata ? `${architecture}.` : "";
  const keys = config.keys().flatMap((key) => (key.startsWith(prefix) ? key.slice(prefix.length) : []));
  return Object.fromEntries(keys.filter((key) => !INCIDENTAL.test(key)).map((key) => [key, config.peek(key)]));
}
