// `ggml-ts tokenize`: prints a text's token ids as a JSON array.
import { loadTokenizer } from "../models/index.js";
import { withLoadingBar } from "./load-model.js";
import { readPrompt } from "./text-file.js";

export interface TokenizeFlags {
  readonly prompt?: string;
  readonly file?: string;
  readonly special: boolean;
}

export async function tokenize(source: string, flags: TokenizeFlags, signal: AbortSignal): Promise<void> {
  const { special } = flags;
  const prompt = await readPrompt(flags, signal);
  const tokenizer = await withLoadingBar((onProgress) => loadTokenizer(source, { signal, onProgress }));
  console.log(JSON.stringify(tokenizer.encode(prompt, { addSpecial: special, parseSpecial: special })));
}
