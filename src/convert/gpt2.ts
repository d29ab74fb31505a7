// Converts GPT-2, whose linear layers are transposed on the way.
import { ggufValue } from "../formats/gguf/metadata.js";
import { transposed } from "../formats/transformers/rearrange.js";
import { type ArchitectureMapping, mapModule, type TensorMapping } from "./architecture.js";
import type { StrictConfig } from "./model-files.js";

export function gpt2(config: StrictConfig): ArchitectureMapping {
  const vocabularySize = config.count("vocab_size", 50_257);
  // transformers also accepts the keys that other models use, and prefers them.
  const context = config.count("max_position_embeddings", config.count("n_positions", 1024));
  const layers = config.count("num_hidden_layers", config.count("n_layer", 12));
  const hiddenSize = config.count("hidden_size", config.count("n_embd", 768));
  const intermediateSize = config.count("n_inner", 4 * hiddenSize);
  const heads = config.count("num_attention_heads", config.count("n_head", 12));
  const isTied = config.flag("tie_word_embeddings", true);
  config.choice("activation_function", ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"]);
  config.choice("scale_attn_weights", [true]);
  config.choice("scale_attn_by_inverse_layer_idx", [false]);
  config.check(hiddenSize % heads === 0, `a width of ${hiddenSize} cannot be split into ${heads} heads`);

  const norm = (from: string, to: string): TensorMapping[] => mapModule({ from, to, shape: [hiddenSize] }, hiddenSize);
  // GPT-2's Conv1D layers store their matrices as [inputs, outputs].
  const projection = (from: string, to: string, inputs: number, outputs: number): TensorMapping[] =>
    mapModule({ from, to, shape: [inputs, outputs], transform: transposed }, outputs);

  return {
    hyperparameters: {
      embedding_length: hiddenSize,
      feed_forward_length: intermediateSize,
      "attention.head_count": heads,
      "attention.layer_norm_epsilon": ggufValue("f32", config.number("layer_norm_epsilon", 1e-5)),
    },
    vocabularySize,
    contextLength: context,
    layers,
    prefix: "transformer.",
    ignored: /^(v_head|multiple_choice_head)\./,
    isTied,
    outerTensors: [
      { from: "transformer.wte.weight", to: "token_embd.weight", shape: [vocabularySize, hiddenSize] },
      { from: "transformer.wpe.weight", to: "position_embd.weight", shape: [context, hiddenSize] },
      ...norm("transformer.ln_f", "output_norm"),
      { from: "lm_head.weight", to: "output.weight", shape: [vocabularySize, hiddenSize] },
    ],
    layerTensors(layer: number): TensorMapping[] {
      const [from, to] = [`transformer.h.${layer}`, `blk.${layer}`];
      return [
        ...norm(`${from}.ln_1`, `${to}.attn_norm`),
        ...projection(`${from}.attn.c_attn`, `${to}.attn_qkv`, hiddenSize, 3 * hiddenSize),
        ...projection(`${from}.attn.c_proj`, `${to}.attn_output`, hiddenSize, hiddenSize),
        ...norm(`${from}.ln_2`, `${to}.ffn_norm`),
        ...projection(`${from}.mlp.c_fc`, `${to}.ffn_up`, hiddenSize, intermediateSize),
        ...projection(`${from}.mlp.c_proj`, `${to}.ffn_down`, intermediateSize, hiddenSize),
      ];
    },
    computedTensors: [],
  };
}
