// A real model's perplexity beside llama.cpp's, on the same file and tokens.
import { execFileSync } from "node:child_process";
import { openDevice } from "ggml-ts";
import { type LanguageModel, loadModel, perplexity } from "ggml-ts/models";
import { gpt2File, gpt2FileWithPlainOutput } from "../models.js";
import type { LlamaSession } from "../peers/llama.js";
import type { Settings, Suite } from "../suite.js";
import { formatGoal } from "../table.js";

const CHUNK = { tokens: 256, count: 8 };
const MOST_DIFFERENCE = 0.01;
/** One version of docs/architecture.md: English that the model has never seen, and that no edit changes. */
const TEXT_BLOB = "8cbf9592fdf6d1c96b1cea38b8b5bf4348850edd";

function scoredText(): string {
  try {
    const options = { cwd: new URL(".", import.meta.url), encoding: "utf8", stdio: "pipe" } as const;
    return execFileSync("git", ["cat-file", "blob", TEXT_BLOB], options);
  } catch (cause) {
    throw new Error("the perplexity rows take their text from git's history, so they need a full clone", { cause });
  }
}

/** The measure that `perplexity` takes: the second half of each chunk is scored. */
function perplexityIn(llama: LlamaSession, tokens: readonly number[]): number {
  const losses: number[] = [];
  for (let start = 0; start < tokens.length; start += CHUNK.tokens) {
    llama.truncate(0);
    llama.feed(tokens.slice(start, start + CHUNK.tokens), "all");
    for (let i = CHUNK.tokens / 2; i < CHUNK.tokens - 1; i++) {
      const logits = llama.logits(i);
      const target = logits[tokens[start + i + 1]];
      losses.push(Math.log(logits.reduce((sum, logit) => sum + Math.exp(logit - target), 0)));
    }
  }
  return Math.exp(losses.reduce((sum, loss) => sum + loss) / losses.length);
}

async function comparePerplexities(path: string, threads: number): Promise<string[]> {
  const { LlamaSession } = await import("../peers/llama.js");
  await using device = await openDevice({ backend: "native", threads });
  const model = await loadModel(device, path);
  const llama = new LlamaSession({ path, contextLength: CHUNK.tokens, threads, switches: ["repack", "flash"] });
  try {
    const tokens = model.tokenizer.encode(scoredText()).slice(0, CHUNK.tokens * CHUNK.count);
    const score = async (each: LanguageModel): Promise<number> =>
      (await perplexity(each, tokens, { contextLength: CHUNK.tokens })).perplexity;
    const inF32 = await score(await loadModel(device, path, { type: "f32" }));
    const [ours, theirs] = [await score(model), perplexityIn(llama, tokens)];
    const goal = formatGoal(`within ${100 * MOST_DIFFERENCE}%`, Math.abs(ours / theirs - 1) <= MOST_DIFFERENCE);
    return [...[inF32, ours, theirs].map((each) => each.toFixed(2)), (ours / theirs).toFixed(4), goal];
  } finally {
    llama.dispose();
  }
}

export function perplexitySuite({ threads }: Settings): Suite {
  const files = { ", f16 output": gpt2FileWithPlainOutput, "": gpt2File };
  return {
    title:
      `Perplexity of GPT-2 (a download of 550 MB) on ${CHUNK.count} chunks of ${CHUNK.tokens} tokens of a fixed version of docs/architecture.md. ` +
      "The first column decodes the same file to f32, and rounds no activations.\nGPT-2's last activations have " +
      "outliers. With a quantised output layer, llama.cpp rounds them together with the rest, and ggml-ts does not.",
    columns: ["in f32", "ggml-ts", "llama.cpp", "ours / theirs", "goal"].map((heading) => ({
      heading,
      width: heading.length,
    })),
    rows: Object.entries(files).flatMap(([variant, fileOf]) =>
      (["q8_0", "q4_0", "q4_k_m"] as const).map((type) => ({
        name: `perplexity, ${type}${variant}`,
        measure: async () => comparePerplexities(await fileOf(type), threads),
      })),
    ),
  };
}
