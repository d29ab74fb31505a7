import { ggufValue } from "../../formats/gguf/metadata.js";
import { lazyTensorsOf } from "../../formats/tensors/lazy-tensor.js";
import { tensorsOf } from "../../formats/tensors/sources.js";
import type { Config } from "../../formats/transformers/config.js";
import { readRopeScaling } from "../../formats/transformers/config.js";
import type { Architecture, Keys } from "./architecture.js";
import type { Settings } from "./settings.js";

/** @param takesFactors Whether llama.cpp reads `rope_freqs.weight` for this architecture. */
export function readRope(
  config: Settings,
  headSize: number,
  context: number,
  takesFactors: boolean,
): Pick<Architecture, "hyperparameters" | "computedTensors"> {
  const scaling = readRopeScaling(config, headSize, context, takesFactors);
  const { base, type } = scaling;
  const hyperparameters: Keys = { "rope.dimension_count": headSize, "rope.freq_base": ggufValue("f32", base) };
  if (type === "linear" || type === "yarn") {
    hyperparameters["rope.scaling.type"] = type;
    hyperparameters["rope.scaling.factor"] = ggufValue("f32", scaling.factor);
  }
  if (type === "yarn") {
    checkPlainYarn(scaling.settings);
    hyperparameters["rope.scaling.original_context_length"] = scaling.originalLength;
  }
  if (type !== "llama3") return { hyperparameters, computedTensors: [] };

  const data = Float32Array.from(scaling.frequencyFactors);
  const computedTensors = lazyTensorsOf(tensorsOf({ "rope_freqs.weight": { data, shape: [data.length] } }));
  return { hyperparameters, computedTensors };
}

/** llama.cpp runs these architectures with YaRN's usual constants. */
function checkPlainYarn(rope: Config): void {
  rope.choice("beta_fast", [32], 32);
  rope.choice("beta_slow", [1], 1);
  rope.choice("truncate", [true], true);
  for (const key of ["attention_factor", "mscale", "mscale_all_dim"]) if (rope.has(key)) rope.choice(key, []);
}
