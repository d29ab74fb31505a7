import { ggufValue } from "../../formats/gguf/encode-value.js";
import { tensorsOf } from "../../formats/tensors/in-memory.js";
import { lazyTensorsOf } from "../../formats/tensors/lazy-tensor.js";
import type { Architecture, Keys } from "./architecture.js";
import type { Settings } from "./settings.js";

/** Dynamic scaling starts only past the context length that the file gives, so it needs no keys. */
const SCALINGS = ["default", "dynamic", "linear", "yarn"] as const;
/** Far above any real model's. It bounds what a config can make us allocate before the weights are checked. */
const MAX_HEAD_SIZE = 2 ** 16;

/** @param takesFactors Whether llama.cpp reads `rope_freqs.weight` for this architecture. */
export function readRope(
  config: Settings,
  headSize: number,
  context: number,
  takesFactors: boolean,
): Pick<Architecture, "hyperparameters" | "computedTensors"> {
  // transformers 5 gathered rope_theta and rope_scaling into rope_parameters.
  const rope = config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const base = rope.number("rope_theta", config.number("rope_theta", 10_000));
  const type = rope.choice(rope.has("rope_type") ? "rope_type" : "type", [
    ...SCALINGS,
    ...(takesFactors ? ["llama3"] : []),
  ]);
  for (const place of [config, rope]) place.choice("partial_rotary_factor", [1]);
  config.check(headSize <= MAX_HEAD_SIZE, `the head size is ${headSize}, and the limit is ${MAX_HEAD_SIZE}`);
  const trained = rope.count("original_max_position_embeddings", context);

  const hyperparameters: Keys = { "rope.dimension_count": headSize, "rope.freq_base": ggufValue("f32", base) };
  if (type === "linear" || type === "yarn") {
    hyperparameters["rope.scaling.type"] = type;
    hyperparameters["rope.scaling.factor"] = ggufValue("f32", rope.number("factor"));
  }
  if (type === "yarn") {
    checkPlainYarn(rope);
    hyperparameters["rope.scaling.original_context_length"] = trained;
  }
  if (type !== "llama3") return { hyperparameters, computedTensors: [] };

  // Llama 3 slows the pairs that turned few times in training, keeps the fast ones, and blends those in between.
  const [factor, low, high] = ["factor", "low_freq_factor", "high_freq_factor"].map((key) => rope.number(key));
  const data = Float32Array.from({ length: headSize / 2 }, (_, pair) => {
    const turns = (trained * base ** ((-2 * pair) / headSize)) / (2 * Math.PI);
    const kept = turns <= low ? 0 : Math.min(1, (turns - low) / (high - low));
    return 1 / (kept + (1 - kept) / factor);
  });
  const computedTensors = lazyTensorsOf(tensorsOf({ "rope_freqs.weight": { data, shape: [data.length] } }));
  return { hyperparameters, computedTensors };
}

/** llama.cpp runs these architectures with YaRN's usual constants. */
function checkPlainYarn(rope: Settings): void {
  rope.choice("beta_fast", [32]);
  rope.choice("beta_slow", [1]);
  rope.choice("truncate", [true]);
  for (const key of ["attention_factor", "mscale", "mscale_all_dim"]) if (rope.has(key)) rope.choice(key, []);
}
