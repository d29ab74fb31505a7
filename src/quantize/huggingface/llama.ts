// Llama, and the two Qwens, which differ from it in their biases, their norms and the order of a head's rows.
import { ggufValue } from "../../formats/gguf/metadata.js";
import type { LazyTensor } from "../../formats/tensors/lazy-tensor.js";
import { lazyTensorsOf } from "../../formats/tensors/lazy-tensor.js";
import { tensorsOf } from "../../formats/tensors/sources.js";
import type { Config } from "../../formats/transformers/config.js";
import { readRopeScaling } from "../../formats/transformers/config.js";
import { interleaveRopeHalves } from "../../formats/transformers/rearrange.js";
import type { Keys } from "./architecture.js";
import { type Architecture, moduleRules, type TensorRule } from "./architecture.js";
import type { Settings } from "./model-files.js";

interface Variant {
  readonly qkvBias?: boolean;
  readonly outputBias?: boolean;
  readonly mlpBias?: boolean;
  /** Whether each head of Q and K is normalised. */
  readonly headNorms?: boolean;
  /** Whether llama.cpp rotates neighbouring values, and not the two halves of a head. */
  readonly rotatesNeighbours?: boolean;
  readonly defaultHeadSize?: number;
  readonly defaultContext: number;
}

export function llama(config: Settings): Architecture {
  const [bias, mlpBias] = [config.flag("attention_bias", false), config.flag("mlp_bias", false)];
  return decoder(config, { qkvBias: bias, outputBias: bias, mlpBias, rotatesNeighbours: true, defaultContext: 2048 });
}

export function qwen2(config: Settings): Architecture {
  return decoder(config, { qkvBias: true, defaultContext: 32_768 });
}

export function qwen3(config: Settings): Architecture {
  config.choice("attention_bias", [false]);
  return decoder(config, { headNorms: true, defaultHeadSize: 128, defaultContext: 32_768 });
}

function decoder(config: Settings, variant: Variant): Architecture {
  const vocabularySize = config.count("vocab_size");
  const context = config.count("max_position_embeddings", variant.defaultContext);
  const layers = config.count("num_hidden_layers");
  const width = config.count("hidden_size");
  const inner = config.count("intermediate_size");
  const heads = config.count("num_attention_heads");
  const kvHeads = config.count("num_key_value_heads", heads);
  const headSize = config.count("head_dim", variant.defaultHeadSize ?? Math.floor(width / heads));
  const isTied = config.flag("tie_word_embeddings", false);
  config.choice("hidden_act", ["silu", "swish"]);
  config.choice("use_sliding_window", [false]);
  config.check(heads % kvHeads === 0, `${heads} attention heads cannot share ${kvHeads} key-value heads evenly`);
  config.check(headSize % 2 === 0, `RoPE needs an even head size, not ${headSize}`);
  const rope = readRope(config, headSize, context, variant.rotatesNeighbours ?? false);

  function layerTensors(layer: number): TensorRule[] {
    const module = (from: string, to: string, shape: number[], hasBias?: boolean): TensorRule[] =>
      moduleRules(
        { from: `model.layers.${layer}.${from}`, to: `blk.${layer}.${to}`, shape },
        hasBias ? shape[0] : undefined,
      );
    const arrange = (tensor: LazyTensor): LazyTensor => interleaveRopeHalves(tensor, headSize);
    const rotated = [
      ...module("self_attn.q_proj", "attn_q", [heads * headSize, width], variant.qkvBias),
      ...module("self_attn.k_proj", "attn_k", [kvHeads * headSize, width], variant.qkvBias),
    ];
    const headNorms = ["q", "k"].flatMap((of) => module(`self_attn.${of}_norm`, `attn_${of}_norm`, [headSize]));
    return [
      ...module("input_layernorm", "attn_norm", [width]),
      ...(variant.rotatesNeighbours ? rotated.map((rule) => ({ ...rule, arrange })) : rotated),
      ...(variant.headNorms ? headNorms : []),
      ...module("self_attn.v_proj", "attn_v", [kvHeads * headSize, width], variant.qkvBias),
      ...module("self_attn.o_proj", "attn_output", [width, heads * headSize], variant.outputBias),
      ...module("post_attention_layernorm", "ffn_norm", [width]),
      ...module("mlp.gate_proj", "ffn_gate", [inner, width], variant.mlpBias),
      ...module("mlp.up_proj", "ffn_up", [inner, width], variant.mlpBias),
      ...module("mlp.down_proj", "ffn_down", [width, inner], variant.mlpBias),
    ];
  }

  return {
    hyperparameters: {
      block_count: layers,
      context_length: context,
      embedding_length: width,
      feed_forward_length: inner,
      "attention.head_count": heads,
      "attention.head_count_kv": kvHeads,
      "attention.key_length": headSize,
      "attention.value_length": headSize,
      "attention.layer_norm_rms_epsilon": ggufValue("f32", config.number("rms_norm_eps", 1e-6)),
      ...rope.hyperparameters,
    },
    vocabularySize,
    contextLength: context,
    layers,
    prefix: "model.",
    ignored: /^v_head\./,
    isTied,
    outerTensors: [
      { from: "model.embed_tokens.weight", to: "token_embd.weight", shape: [vocabularySize, width] },
      { from: "model.norm.weight", to: "output_norm.weight", shape: [width] },
      { from: "lm_head.weight", to: "output.weight", shape: [vocabularySize, width] },
    ],
    layerTensors,
    computedTensors: rope.computedTensors,
  };
}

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
