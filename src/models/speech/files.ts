// A speech model's JSON files. GGUF has no keys for a feature extractor, an alphabet or Whisper's generation settings,
// so `convert` stores each file whole, as `ARCHITECTURE.files.NAME`, and one reader serves both formats.
import { isRecord } from "../../base/values.js";
import { Config } from "../../formats/transformers/config.js";
import { GgmlError } from "../../index.js";
import type { ModelFolder } from "../../tensor-files.js";
import type { ModelFiles } from "../files.js";

export type JsonFiles = Pick<ModelFolder, "has" | "json">;

export const MODEL_CONFIG = "config.json";
export const GENERATION_CONFIG = "generation_config.json";
const PROCESSOR = "processor_config.json";
const PREPROCESSOR = "preprocessor_config.json";
export const VOCABULARY = "vocab.json";
export const ADDED_TOKENS = "added_tokens.json";
export const TOKENIZER_CONFIG = "tokenizer_config.json";
export const SPECIAL_TOKENS = "special_tokens_map.json";

const keyOf = (name: string): string => `files.${name.replace(/\.json$/, "")}`;

export function jsonFilesOf({ folder, config }: ModelFiles): JsonFiles {
  if (folder) return folder;
  return {
    has: async (name: string): Promise<boolean> => config.has(keyOf(name)),
    async json(name: string): Promise<unknown> {
      const text = config.text(keyOf(name));
      try {
        return JSON.parse(text);
      } catch (cause) {
        throw new GgmlError("FORMAT", `the copy of ${name} in ${config.label} is not JSON`, { cause });
      }
    },
  };
}

/**
 * The metadata that holds the files, without the architecture's prefix.
 * @param read Gives undefined for a file that is absent.
 * @param hasTokenizer Whether the model has a tokenizer, which has keys of its own, and not an alphabet.
 */
export async function jsonFileKeys(
  read: (name: string) => Promise<unknown>,
  hasTokenizer: boolean,
): Promise<Record<string, string>> {
  const own = hasTokenizer
    ? [MODEL_CONFIG, GENERATION_CONFIG]
    : [VOCABULARY, ADDED_TOKENS, TOKENIZER_CONFIG, SPECIAL_TOKENS];
  const keys: Record<string, string> = {};
  for (const name of [PROCESSOR, PREPROCESSOR, ...own]) {
    const json = await read(name);
    // Older files list the mel filters, which transformers computes anew.
    if (json !== undefined)
      keys[keyOf(name)] = JSON.stringify(isRecord(json) ? { ...json, mel_filters: undefined } : json);
  }
  if (keyOf(PROCESSOR) in keys || keyOf(PREPROCESSOR) in keys) return keys;
  throw new GgmlError("NOT_FOUND", `the model lacks ${PREPROCESSOR}, which says how it takes audio`);
}

export async function readConfig(files: JsonFiles, name: string): Promise<Config> {
  return new Config(name, await files.json(name));
}

/** The feature extractor's settings. Since version 5, transformers saves them inside the processor's. */
export async function readPreprocessor(files: JsonFiles): Promise<Config> {
  const processor = (await files.has(PROCESSOR)) ? await readConfig(files, PROCESSOR) : undefined;
  return processor?.has("feature_extractor") ? processor.section("feature_extractor") : readConfig(files, PREPROCESSOR);
}
