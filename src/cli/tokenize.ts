import { loadTokenizer } from "../models/index.js";
import { ProgressBar } from "./progress.js";

export interface TokenizeFlags {
  readonly prompt: string;
  readonly special: boolean;
}

/** Prints the text's token ids as a JSON array. */
export async function tokenize(source: string, { prompt, special }: TokenizeFlags, signal: AbortSignal): Promise<void> {
  const bar = new ProgressBar();
  const tokenizer = await loadTokenizer(source, {
    signal,
    onProgress: ({ file, loaded, total }) => bar.show(`downloading ${file}`, loaded, total),
  }).finally(() => bar.clear());
  console.log(JSON.stringify(tokenizer.encode(prompt, { addSpecial: special, parseSpecial: special })));
}
