// What is done to a text before the network, and to its tokens' vectors after it.
import { type Pipeline, pipelineInGguf, readPipeline } from "../../formats/transformers/sentence-transformers.js";
import { l2Normalize, type Tensor } from "../../index.js";
import type { ModelFiles } from "../sources/model-files.js";
import type { Tokenizer } from "../tokenizers/tokenizer.js";
import type { LoadEmbeddingModelOptions } from "./load.js";
import { pool } from "./pooling.js";

export interface Recipe extends Pipeline {
  /** How many of a text's first tokens the pooling leaves out. */
  readonly skipped: number;
  /** A model's own normalising comes before the cut to `dimensions`, and a caller's after it. */
  readonly normalizesLast: boolean;
}

/** The model's own pipeline, under the caller's options. */
export async function readRecipe(
  files: ModelFiles,
  { pooling, normalize, prefix }: LoadEmbeddingModelOptions,
): Promise<{ recipe: Recipe; tokenizer: Tokenizer }> {
  const { folder, config } = files;
  const own = folder
    ? await readPipeline(async (name) => ((await folder.has(name)) ? folder.json(name) : undefined), pooling)
    : pipelineInGguf(config);
  const pipeline = {
    ...own,
    pooling: pooling ?? own.pooling,
    normalize: normalize ?? own.normalize,
    prefix: prefix ?? own.prefix,
  };
  const tokenizer = await files.tokenizer();
  const skipped = pipeline.poolsPrefix || pipeline.prefix === "" ? 0 : prefixLength(pipeline, tokenizer);
  return { recipe: { ...pipeline, skipped, normalizesLast: normalize === true }, tokenizer };
}

/** Counts the token that opens every text, but not the one that closes it. */
function prefixLength(pipeline: Pipeline, tokenizer: Tokenizer): number {
  const tokens = tokenizer.encode(preparedText(pipeline, ""));
  return tokens.length - (tokens.at(-1) === tokenizer.encode("").at(-1) ? 1 : 0);
}

/** What the tokenizer gets. */
export function preparedText({ prefix, lowerCase }: Pipeline, text: string): string {
  // sentence-transformers lowers each letter on its own, where JavaScript gives a word's last sigma its final form.
  return lowerCase ? (prefix + text).replaceAll("Σ", "σ").toLowerCase() : prefix + text;
}

/** `[texts, tokens, width]` gives each text's vector. */
export function vectorsOf(recipe: Recipe, hidden: Tensor, lengths: Tensor): Tensor {
  const { dimensions, normalize, normalizesLast } = recipe;
  const cut = (x: Tensor): Tensor => (dimensions && dimensions < x.shape[1] ? x.slice(1, 0, dimensions) : x);
  const pooled = pool(hidden, lengths, recipe.pooling, recipe.skipped);
  if (!normalize) return cut(pooled);
  return normalizesLast ? l2Normalize(cut(pooled)) : cut(l2Normalize(pooled));
}
