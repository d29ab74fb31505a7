import { GgmlError } from "../../base/errors.js";
import { isRecord, show } from "../../base/values.js";
import type { Config } from "./config.js";

/** `settings` is the part of the config that describes the scaling. */
export type RopeScaling = { readonly base: number } & (
  | { readonly type: "none" }
  | { readonly type: "linear"; readonly factor: number }
  | { readonly type: "yarn"; readonly factor: number; readonly originalLength: number; readonly settings: Config }
  | { readonly type: "llama3"; readonly frequencyFactors: readonly number[] }
);

const TYPES = ["default", "dynamic", "linear", "yarn"] as const;
/** Far above any real model's. It bounds what a config can make us allocate before the weights are checked. */
const MAX_HEAD_SIZE = 2 ** 16;

/** RoPE's base and scaling, from a config.json. */
export function readRopeScaling(
  config: Config,
  headSize: number,
  contextLength: number,
  allowsLlama3 = true,
): RopeScaling {
  // transformers 5 gathered rope_theta and rope_scaling into rope_parameters.
  const settings = config.section(
    config.section("rope_scaling").keys().length > 0 ? "rope_scaling" : "rope_parameters",
  );
  const nested = settings.keys().find((key) => isRecord(settings.get(key)));
  if (nested !== undefined) {
    const fault = `${settings.label} has settings for ${show(nested)}`;
    throw new GgmlError("UNSUPPORTED", `${fault}, but RoPE that varies by the type of layer is not supported`);
  }
  const base = settings.number("rope_theta", config.number("rope_theta", 10_000));
  const types = allowsLlama3 ? ([...TYPES, "llama3"] as const) : TYPES;
  const type = settings.choice(settings.has("rope_type") ? "rope_type" : "type", types, "default");
  for (const place of [config, settings]) place.choice("partial_rotary_factor", [1], 1);
  config.check(headSize <= MAX_HEAD_SIZE, `the head size is ${headSize}, and the limit is ${MAX_HEAD_SIZE}`);
  // Dynamic scaling starts only past the context length.
  if (type === "default" || type === "dynamic") return { base, type: "none" };

  const factor = settings.number("factor");
  settings.check(factor > 0, "the factor must be above 0");
  if (type === "linear") return { base, type, factor };
  // transformers prefers the one at the top level.
  const key = "original_max_position_embeddings";
  const originalLength = config.count(key, settings.count(key, contextLength));
  settings.check(type !== "yarn" || factor >= 1, "YaRN's factor must be 1 or more");
  if (type === "yarn") return { base, type, factor, originalLength, settings };

  // Llama 3 slows the pairs that turned few times in training, keeps the fast ones, and blends those in between.
  const [low, high] = [settings.number("low_freq_factor"), settings.number("high_freq_factor")];
  const frequencyFactors = Array.from({ length: headSize / 2 }, (_, pair) => {
    const turns = (originalLength * base ** ((-2 * pair) / headSize)) / (2 * Math.PI);
    const kept = turns <= low ? 0 : Math.min(1, (turns - low) / (high - low));
    return 1 / (kept + (1 - kept) / factor);
  });
  return { base, type, frequencyFactors };
}
