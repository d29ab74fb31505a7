import { ggufBytes } from "ggml-ts/gguf";
import { loadTokenizer, type Tokenizer } from "ggml-ts/models";
import type { StrictConfig } from "../../src/convert/model-files.js";
import { modelFilesOf } from "../../src/convert/model-files.js";
import { readVocabulary } from "../../src/convert/vocabulary.js";

/** These two give what the functions of the same names in test/oracles/tokenizer_files.py do. */
export function places(tokenizer: Tokenizer, text: string): string {
  return tokenizer
    .align(text)
    .tokens.map(({ start, end, word }) => `${start}-${end}:${word}`)
    .join(" ");
}

export function pair(tokenizer: Tokenizer, first: string, second: string, limit: number): string {
  const { tokens, types } = tokenizer.encodePair(first, second, limit);
  return tokens.map((token, i) => `${token}:${types[i]}`).join(" ");
}

/** The vocabulary that `convert` writes for a model, in a GGUF file without weights. */
export async function convertedTokenizer(
  source: string,
  size?: number,
): Promise<{ tokenizer: Tokenizer; bytes: Uint8Array; warnings: string[] }> {
  const files = await modelFilesOf(source, {});
  const config = (await files.json("config.json")) as StrictConfig;
  const warnings: string[] = [];
  const keys = await readVocabulary(files, config, size ?? config.count("vocab_size"), (each) => warnings.push(each));
  const metadata = Object.fromEntries(Object.entries(keys).filter(([, value]) => value !== undefined));
  const bytes = await ggufBytes({ metadata: { "general.architecture": "llama", ...metadata } });
  return { tokenizer: await loadTokenizer(bytes), bytes, warnings };
}
