// Converts Llama, Qwen2 and Qwen3, which differ in their biases, QK norms and RoPE layout.
import { ggufValue } from "../formats/gguf/metadata.js";
import { type LazyTensor, lazyTensorsOf } from "../formats/tensors/lazy-tensor.js";
import { tensorsOf } from "../formats/tensors/sources.js";
import { type Config, readRopeScaling } from "../formats/transformers/config.js";
import { interleaveRopeHalves } from "../formats/transformers/rearrange.js";
import { type ArchitectureMapping, type MetadataKeys, mapModule, type TensorMapping } from "./architecture.js";
import type { StrictConfig } from "./model-files.js";

interface LlamaVariant {
  readonly qkvBias?: boolean;
  readonly outputBias?: boolean;
  readonly mlpBias?: boolean;
  readonly qkNorm?: boolean;
  /** Whether llama.cpp's RoPE rotates adjacent pairs, and not the two halves of a head. Q and K are then permuted. */
  readonly interleavedRope?: boolean;
  readonly defaultHeadSize?: number;
  readonly defaultContext: number;
}

export function llama(config: StrictConfig): ArchitectureMapping {
  const [bias, mlpBias] = [config.flag("attention_bias", false), config.flag("mlp_bias", false)];
  return decoder(config, { qkvBias: bias, outputBias: bias, mlpBias, interleavedRope: true, defaultContext: 2048 });
}

export function qwen2(config: StrictConfig): ArchitectureMapping {
  return decoder(config, { qkvBias: true, defaultContext: 32_768 });
}

export function qwen3(config: StrictConfig): ArchitectureMapping {
  config.choice("attention_bias", [false]);
  return decoder(config, { qkNorm: true, defaultHeadSize: 128, defaultContext: 32_768 });
}

function decoder(config: StrictConfig, variant: LlamaVariant): ArchitectureMapping {
  const vocabularySize = config.count("vocab_size");
  const context = config.count("max_position_embeddings", variant.defaultContext);
  const layers = config.count("num_hidden_layers");
  const hiddenSize = config.count("hidden_size");
  const intermediateSize = config.count("intermediate_size");
  const heads = config.count("num_attention_heads");
  const kvHeads = config.count("num_key_value_heads", heads);
  const headSize = config.count("head_dim", variant.defaultHeadSize ?? Math.floor(hiddenSize / heads));
  const isTied = config.flag("tie_word_embeddings", false);
  config.choice("hidden_act", ["silu", "swish"]);
  config.choice("use_sliding_window", [false]);
  config.check(heads % kvHeads === 0, `${heads} attention heads cannot share ${kvHeads} key-value heads evenly`);
  config.check(headSize % 2 === 0, `RoPE needs an even head size, not ${headSize}`);
  const rope = readRope(config, headSize, context, variant.interleavedRope ?? false);

  function layerTensors(layer: number): TensorMapping[] {
    const module = (from: string, to: string, shape: number[], hasBias?: boolean): TensorMapping[] =>
      mapModule(
        { from: `model.layers.${layer}.${from}`, to: `blk.${layer}.${to}`, shape },
        hasBias ? shape[0] : undefined,
      );
    const transform = (tensor: LazyTensor): LazyTensor => interleaveRopeHalves(tensor, headSize);
    const rotated = [
      ...module("self_attn.q_proj", "attn_q", [heads * headSize, hiddenSize], variant.qkvBias),
      ...module("self_attn.k_proj", "attn_k", [kvHeads * headSize, hiddenSize], variant.qkvBias),
    ];
    const qkNorm = ["q", "k"].flatMap((of) => module(`self_attn.${of}_norm`, `attn_${of}_norm`, [headSize]));
    return [
      ...module("input_layernorm", "attn_norm", [hiddenSize]),
      ...(variant.interleavedRope ? rotated.map((mapping) => ({ ...mapping, transform })) : rotated),
      ...(variant.qkNorm ? qkNorm : []),
      ...module("self_attn.v_proj", "attn_v", [kvHeads * headSize, hiddenSize], variant.qkvBias),
      ...module("self_attn.o_proj", "attn_output", [hiddenSize, heads * headSize], variant.outputBias),
      ...module("post_attention_layernorm", "ffn_norm", [hiddenSize]),
      ...module("mlp.gate_proj", "ffn_gate", [intermediateSize, hiddenSize], variant.mlpBias),
      ...module("mlp.up_proj", "ffn_up", [intermediateSize, hiddenSize], variant.mlpBias),
      ...module("mlp.down_proj", "ffn_down", [hiddenSize, intermediateSize], variant.mlpBias),
    ];
  }

  return {
    hyperparameters: {
      embedding_length: hiddenSize,
      feed_forward_length: intermediateSize,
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
      { from: "model.embed_tokens.weight", to: "token_embd.weight", shape: [vocabularySize, hiddenSize] },
      { from: "model.norm.weight", to: "output_norm.weight", shape: [hiddenSize] },
      { from: "lm_head.weight", to: "output.weight", shape: [vocabularySize, hiddenSize] },
    ],
    layerTensors,
    computedTensors: rope.computedTensors,
  };
}

/** @param hasFrequencyFactors Whether llama.cpp reads `rope_freqs.weight` for this architecture. */
function readRope(
  config: StrictConfig,
  headSize: number,
  context: number,
  hasFrequencyFactors: boolean,
): Pick<ArchitectureMapping, "hyperparameters" | "computedTensors"> {
  const scaling = readRopeScaling(config, headSize, context, hasFrequencyFactors);
  const { base, type } = scaling;
  const hyperparameters: MetadataKeys = { "rope.dimension_count": headSize, "rope.freq_base": ggufValue("f32", base) };
  if (type === "linear" || type === "yarn") {
    hyperparameters["rope.scaling.type"] = type;
    hyperparameters["rope.scaling.factor"] = ggufValue("f32", scaling.factor);
  }
  if (type === "yarn") {
    checkDefaultYarn(scaling.settings);
    hyperparameters["rope.scaling.original_context_length"] = scaling.originalLength;
  }
  if (type !== "llama3") return { hyperparameters, computedTensors: [] };

  const data = Float32Array.from(scaling.frequencyFactors);
  const computedTensors = lazyTensorsOf(tensorsOf({ "rope_freqs.weight": { data, shape: [data.length] } }));
  return { hyperparameters, computedTensors };
}

/** llama.cpp runs these architectures with YaRN's default constants. */
function checkDefaultYarn(rope: Config): void {
  rope.choice("beta_fast", [32], 32);
  rope.choice("beta_slow", [1], 1);
  rope.choice("truncate", [true], true);
  for (const key of ["attention_factor", "mscale", "mscale_all_dim"]) if (rope.has(key)) rope.choice(key, []);
}
