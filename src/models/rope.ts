import { type RopeOptions, tensor } from "../index.js";
import type { Checkpoint } from "./architecture.js";
import type { Config } from "./config.js";

/**
 * A checkpoint's base and scaling, as options for `rope`: linear, YaRN or Llama 3's. A GGUF file keeps the last in the
 * tensor `rope_freqs.weight`, which the architecture loads as `frequencyFactors`.
 */
export function readRope(
  { config, ggufShapes }: Checkpoint,
  sizes: { readonly headSize: number; readonly contextLength: number },
): RopeOptions {
  const { headSize, contextLength } = sizes;
  return ggufShapes ? fromGguf(config, headSize, contextLength) : fromTransformers(config, headSize, contextLength);
}

function fromGguf(config: Config, headSize: number, contextLength: number): RopeOptions {
  config.choice("rope.dimension_count", [headSize], headSize);
  config.choice("rope.scaling.attn_factor", [1], 1);
  const base = config.number("rope.freq_base", 10_000);
  const type = config.choice("rope.scaling.type", ["none", "linear", "yarn"], "linear");
  // Early files have rope.scale_linear, and a factor of 0 stands for none.
  const factor = config.number("rope.scaling.factor", config.number("rope.scale_linear", 1)) || 1;
  if (type === "none") return { base };
  if (type === "linear") return { base, positionScale: 1 / factor };
  const originalLength = config.count("rope.scaling.original_context_length", contextLength);
  return { base, positionScale: 1 / factor, yarn: { originalLength } };
}

function fromTransformers(config: Config, headSize: number, contextLength: number): RopeOptions {
  // transformers 5 gathered rope_theta and rope_scaling into rope_parameters.
  const settings = config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const base = settings.number("rope_theta", config.number("rope_theta", 10_000));
  const types = ["default", "dynamic", "linear", "yarn", "llama3"] as const;
  const type = settings.choice(settings.has("rope_type") ? "rope_type" : "type", types, "default");
  for (const place of [config, settings]) place.choice("partial_rotary_factor", [1], 1);
  // Dynamic scaling starts only past the context length.
  if (type === "default" || type === "dynamic") return { base };

  const factor = settings.number("factor");
  settings.check(factor > 0, "the factor must be above 0");
  if (type === "linear") return { base, positionScale: 1 / factor };
  const originalLength = settings.count("original_max_position_embeddings", contextLength);
  if (type === "yarn") return { base, positionScale: 1 / factor, ...yarnOf(settings, factor, originalLength) };

  // Llama 3 slows the pairs that turned few times in training, keeps the fast ones, and blends those in between.
  const [low, high] = [settings.number("low_freq_factor"), settings.number("high_freq_factor")];
  const factors = Array.from({ length: headSize / 2 }, (_, pair) => {
    const turns = (originalLength * base ** ((-2 * pair) / headSize)) / (2 * Math.PI);
    const kept = turns <= low ? 0 : Math.min(1, (turns - low) / (high - low));
    return 1 / (kept + (1 - kept) / factor);
  });
  return { base, frequencyFactors: tensor(factors) };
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
