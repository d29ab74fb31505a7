// Converts BERT's encoder, without its pooler or pre-training heads.
import { ggufValue } from "../formats/gguf/metadata.js";
import { type ArchitectureMapping, mapModule, type TensorMapping } from "./architecture.js";
import type { StrictConfig } from "./model-files.js";

export function bert(config: StrictConfig): ArchitectureMapping {
  const vocabularySize = config.count("vocab_size", 30_522);
  const context = config.count("max_position_embeddings", 512);
  const segments = config.count("type_vocab_size", 2);
  const layers = config.count("num_hidden_layers", 12);
  const hiddenSize = config.count("hidden_size", 768);
  const intermediateSize = config.count("intermediate_size", 3072);
  const heads = config.count("num_attention_heads", 12);
  const activation = config.choice("hidden_act", ["gelu", "gelu_new", "gelu_pytorch_tanh"]);
  config.choice("position_embedding_type", ["absolute"]);
  for (const key of ["is_decoder", "is_causal"]) config.choice(key, [false]);
  config.check(hiddenSize % heads === 0, `a width of ${hiddenSize} cannot be split into ${heads} heads`);

  const table = (from: string, to: string, rows: number): TensorMapping[] =>
    mapModule({ from: `bert.embeddings.${from}`, to, shape: [rows, hiddenSize] });

  return {
    hyperparameters: {
      embedding_length: hiddenSize,
      feed_forward_length: intermediateSize,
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
      ...mapModule({ from: "bert.embeddings.LayerNorm", to: "token_embd_norm", shape: [hiddenSize] }, hiddenSize),
    ],
    layerTensors(layer: number): TensorMapping[] {
      const module = (from: string, to: string, shape: number[]): TensorMapping[] =>
        mapModule({ from: `bert.encoder.layer.${layer}.${from}`, to: `blk.${layer}.${to}`, shape }, shape[0]);
      return [
        ...module("attention.self.query", "attn_q", [hiddenSize, hiddenSize]),
        ...module("attention.self.key", "attn_k", [hiddenSize, hiddenSize]),
        ...module("attention.self.value", "attn_v", [hiddenSize, hiddenSize]),
        ...module("attention.output.dense", "attn_output", [hiddenSize, hiddenSize]),
        ...module("attention.output.LayerNorm", "attn_output_norm", [hiddenSize]),
        ...module("intermediate.dense", "ffn_up", [intermediateSize, hiddenSize]),
        ...module("output.dense", "ffn_down", [hiddenSize, intermediateSize]),
        ...module("output.LayerNorm", "layer_output_norm", [hiddenSize]),
      ];
    },
    computedTensors: [],
  };
}
