import { ggufValue } from "../../formats/gguf/metadata.js";
import { type Architecture, moduleRules, type TensorRule } from "./architecture.js";
import type { Settings } from "./model-files.js";

export function bert(config: Settings): Architecture {
  const vocabularySize = config.count("vocab_size", 30_522);
  const context = config.count("max_position_embeddings", 512);
  const segments = config.count("type_vocab_size", 2);
  const layers = config.count("num_hidden_layers", 12);
  const width = config.count("hidden_size", 768);
  const inner = config.count("intermediate_size", 3072);
  const heads = config.count("num_attention_heads", 12);
  const activation = config.choice("hidden_act", ["gelu", "gelu_new", "gelu_pytorch_tanh"]);
  config.choice("position_embedding_type", ["absolute"]);
  for (const key of ["is_decoder", "is_causal"]) config.choice(key, [false]);
  config.check(width % heads === 0, `a width of ${width} cannot be split into ${heads} heads`);

  const table = (from: string, to: string, rows: number): TensorRule[] =>
    moduleRules({ from: `bert.embeddings.${from}`, to, shape: [rows, width] });

  return {
    hyperparameters: {
      block_count: layers,
      context_length: context,
      embedding_length: width,
      feed_forward_length: inner,
      "attention.head_count": heads,
      "attention.layer_norm_epsilon": ggufValue("f32", config.number("layer_norm_eps", 1e-12)),
      "attention.causal": false,
      hidden_activation: activation === "gelu" ? undefined : "gelu_pytorch_tanh",
    },
    isEncoder: true,
    vocabularySize,
    contextLength: context,
    layers,
    prefix: "bert.",
    ignored: /^(bert\.)?pooler\.|^cls\.(predictions|seq_relationship)\./,
    outerTensors: [
      ...table("word_embeddings", "token_embd", vocabularySize),
      ...table("position_embeddings", "position_embd", context),
      ...table("token_type_embeddings", "token_types", segments),
      ...moduleRules({ from: "bert.embeddings.LayerNorm", to: "token_embd_norm", shape: [width] }, width),
    ],
    layerTensors(layer: number): TensorRule[] {
      const module = (from: string, to: string, shape: number[]): TensorRule[] =>
        moduleRules({ from: `bert.encoder.layer.${layer}.${from}`, to: `blk.${layer}.${to}`, shape }, shape[0]);
      return [
        ...module("attention.self.query", "attn_q", [width, width]),
        ...module("attention.self.key", "attn_k", [width, width]),
        ...module("attention.self.value", "attn_v", [width, width]),
        ...module("attention.output.dense", "attn_output", [width, width]),
        ...module("attention.output.LayerNorm", "attn_output_norm", [width]),
        ...module("intermediate.dense", "ffn_up", [inner, width]),
        ...module("output.dense", "ffn_down", [width, inner]),
        ...module("output.LayerNorm", "layer_output_norm", [width]),
      ];
    },
    computedTensors: [],
  };
}
