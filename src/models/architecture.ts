// The public API that an architecture is written on: the checkpoint that it reads, the network that it returns, and a
// reader of RoPE settings. Loading, the KV cache, batching, sampling and training are done for it.
import { type Config, readRopeScaling } from "../formats/transformers/config.js";
import { type RopeOptions, type Tensor, tensor } from "../index.js";
import type { LanguageNetwork } from "./language-network.js";
import type { Loaded, WeightTree } from "./weights/stored.js";

export type { Config } from "../formats/transformers/config.js";
export type { AttendOptions, Chunk, LanguageNetwork, LayerCache } from "./language-network.js";
export type {
  EmbeddingOptions,
  Linear,
  LinearOptions,
  Loaded,
  Name,
  Stored,
  StoredLinear,
  TokenEmbedding,
  WeightTree,
} from "./weights/stored.js";
export { stored } from "./weights/stored.js";

/** A model's settings and weights, from a Hugging Face folder or a GGUF file. */
export interface Checkpoint {
  /** config.json, or the metadata under the architecture's name, such as `block_count` for `llama.block_count`. */
  readonly config: Config;
  /** A GGUF file's shapes by tensor name, which tell what its metadata leaves out. Undefined for a folder. */
  readonly ggufShapes: ReadonlyMap<string, readonly number[]> | undefined;
  /**
   * Loads the weights that were declared with `stored`, and returns them in the same nesting. Call it once.
   * @param options.optionalPrefix A prefix of the names that some checkpoints leave out, such as `"model."`.
   * @param options.ignore The stored tensors that do not affect the result, such as a pre-training head. Any other
   * undeclared tensor is then refused. Without this list, a folder's undeclared tensors are left out with a warning,
   * but one in a module or layer that is used is refused, as is an output layer that differs from the embedding.
   * It may resolve while the tensors are still being read. Any work that uses their values waits for them.
   */
  load<Tree extends WeightTree>(
    tree: Tree,
    options?: { readonly optionalPrefix?: string; readonly ignore?: readonly RegExp[] },
  ): Promise<Loaded<Tree>>;
}

/** An encoder, which gives each token of a text a hidden state. */
export interface EmbeddingNetwork {
  readonly vocabularySize: number;
  /** The most tokens that a text can have. */
  readonly contextLength: number;
  readonly width: number;
  /** i32 `[texts, tokens]`, padded at the end, and i32 `[texts]` give `[texts, tokens, width]`. */
  hidden(batch: { readonly tokens: Tensor; readonly lengths: Tensor }): Tensor;
}

/** A CTC acoustic model, which scores each letter and the blank for each short frame of a recording. */
export interface SpeechNetwork {
  /** Frame `i` is made from the `frameLength` samples that start at `i * frameStep`. */
  readonly frameLength: number;
  readonly frameStep: number;
  /** `[samples]` gives `[frames, letters]`. */
  logits(samples: Tensor): Tensor;
}

/** How to build a kind of model, for each task that it supports. */
export interface Architecture {
  /** For `loadModel`. */
  readonly language?: (checkpoint: Checkpoint) => Promise<LanguageNetwork>;
  /** For `loadEmbeddingModel`. */
  readonly embedding?: (checkpoint: Checkpoint) => Promise<EmbeddingNetwork>;
  /** For `loadSpeechModel`. */
  readonly speech?: (checkpoint: Checkpoint) => Promise<SpeechNetwork>;
}

/**
 * A checkpoint's frequency base and scaling (linear, YaRN or Llama 3), as options for `rope`. A GGUF file keeps Llama
 * 3's scaling in the tensor `rope_freqs.weight`, which the architecture loads as `frequencyFactors`.
 */
export function readRope(
  { config, ggufShapes }: Checkpoint,
  sizes: { readonly headSize: number; readonly contextLength: number },
): RopeOptions {
  const { headSize, contextLength } = sizes;
  return ggufShapes
    ? ropeFromGguf(config, headSize, contextLength)
    : ropeFromTransformers(config, headSize, contextLength);
}

function ropeFromGguf(config: Config, headSize: number, contextLength: number): RopeOptions {
  config.choice("rope.dimension_count", [headSize], headSize);
  config.choice("rope.scaling.attn_factor", [1], 1);
  const base = config.number("rope.freq_base", 10_000);
  const type = config.choice("rope.scaling.type", ["none", "linear", "yarn"], "linear");
  // Early files have rope.scale_linear, and a factor of 0 stands for none.
  const factor = config.number("rope.scaling.factor", config.number("rope.scale_linear", 1)) || 1;
  if (type === "none") return { base };
  if (type === "linear") return { base, positionScale: 1 / factor };
  // llama.cpp runs these architectures with YaRN's usual constants, where transformers would take the file's.
  config.choice("rope.scaling.yarn_beta_fast", [32], 32);
  config.choice("rope.scaling.yarn_beta_slow", [1], 1);
  config.choice("rope.scaling.yarn_ext_factor", [1, -1], 1);
  config.choice("rope.scaling.yarn_log_multiplier", [0], 0);
  config.choice("rope.scaling.yarn_truncate", [true], true);
  // yarn_attn_factor is ignored, as in llama.cpp. Public files have it from "attn_factor", which transformers ignores.
  const originalLength = config.count("rope.scaling.original_context_length", contextLength);
  return { base, positionScale: 1 / factor, yarn: { originalLength } };
}

function ropeFromTransformers(config: Config, headSize: number, contextLength: number): RopeOptions {
  const scaling = readRopeScaling(config, headSize, contextLength);
  const { base, type } = scaling;
  if (type === "none") return { base };
  if (type === "llama3") return { base, frequencyFactors: tensor(scaling.frequencyFactors) };
  const positionScale = 1 / scaling.factor;
  if (type === "linear") return { base, positionScale };
  return { base, positionScale, ...yarnOf(scaling.settings, scaling.factor, scaling.originalLength) };
}

function yarnOf(settings: Config, factor: number, originalLength: number): RopeOptions {
  settings.choice("truncate", [true], true);
  for (const key of ["mscale", "mscale_all_dim"]) settings.choice(key, [0], 0);
  const usualMagnitude = 1 + 0.1 * Math.log(factor);
  return {
    yarn: { originalLength, betaFast: settings.number("beta_fast", 32), betaSlow: settings.number("beta_slow", 1) },
    magnitude: settings.number("attention_factor", usualMagnitude) / usualMagnitude,
  };
}
