import type { Config } from "../formats/transformers/config.js";
import { readRopeScaling } from "../formats/transformers/rope.js";
import { type RopeOptions, tensor } from "../index.js";
import type { Checkpoint } from "./architecture.js";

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

function fromTransformers(config: Config, headSize: number, contextLength: number): RopeOptions {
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
