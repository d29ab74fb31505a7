// GPT-NeoX and Pythia: layer norms, partial RoPE, and an MLP that usually runs beside attention instead of after it.
import type { Tensor } from "../../index.js";
import { type Checkpoint, type FromFolder, type Linear, stored } from "../architecture.js";
import {
  type Block,
  type Decoder,
  type DecoderLayer,
  type DecoderNetwork,
  type LayerScope,
  loadDecoder,
  readDecoder,
  readRotary,
  selfAttention,
  ungroupedHeadSize,
} from "../blocks/index.js";

export async function gptNeox(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const { config } = checkpoint;
  const json = config.transformers;
  const decoder = readDecoder(checkpoint, {
    norm: "layer",
    epsKey: "layer_norm_eps",
    prefix: "gpt_neox.",
    defaults: { vocabularySize: 50_432, contextLength: 2048, layers: 44, width: 6144, eps: 1e-5 },
  });
  const { width } = decoder;
  const heads = config.count(["num_attention_heads", "attention.head_count"], { transformers: 64 });
  const headSize = ungroupedHeadSize(config, width, heads);
  const olderKeys = { base: "rotary_emb_base", fraction: "rotary_pct" };
  const rotary = readRotary(checkpoint, { ...decoder, headSize, defaultFraction: 0.25, olderKeys });
  const ffnWidth = config.count(["intermediate_size", "feed_forward_length"], { transformers: 24_576 });
  const isParallel = config.flag(["use_parallel_residual", "use_parallel_residual"], true);
  const bias = config.fixedInGguf("attention_bias", json.flag("attention_bias", true), true);
  config.fixedInGguf("tie_word_embeddings", decoder.isTied, false);
  const gelu = readGelu(decoder);

  // A folder keeps each head's Q, K and V together.
  const from: FromFolder = (folder) => {
    const tensor = folder.read();
    const rowOf = (row: number): number => {
      const [part, head] = [Math.floor(row / width), Math.floor((row % width) / headSize)];
      return (3 * head + part) * headSize + (row % headSize);
    };
    return tensor.take(
      0,
      Array.from({ length: 3 * width }, (_, row) => rowOf(row)),
    );
  };

  function declare(layer: LayerScope): DecoderLayer {
    const { cache, forward: attention } = selfAttention(layer, {
      heads,
      kvHeads: heads,
      headSize,
      rotary,
      qkv: layer.linear("attention.query_key_value", "attn_qkv", [3 * width, width], { bias, from }),
      out: layer.linear("attention.dense", "attn_output", [width, width], { bias }),
    });
    const weights = {
      attentionNorm: layer.norm("input_layernorm", "attn_norm"),
      attention,
      mlpNorm: layer.norm("post_attention_layernorm", "ffn_norm"),
      up: layer.linear("mlp.dense_h_to_4h", "ffn_up", [ffnWidth, width], { bias: true }),
      down: layer.linear("mlp.dense_4h_to_h", "ffn_down", [width, ffnWidth], { bias: true }),
    };
    const forward = stored.block(
      weights,
      ({ attentionNorm, attention, mlpNorm, up, down }): Block =>
        (x, chunk) => {
          const residual = chunk.needed(layer.index, x);
          const attended = residual.add(attention(attentionNorm(x), chunk));
          return attended.add(down(gelu(up(mlpNorm(isParallel ? residual : attended)))));
        },
    );
    return { cache, forward };
  }

  const network = await loadDecoder(decoder, declare, {
    names: {
      embedding: ["gpt_neox.embed_in", "token_embd"],
      norm: ["gpt_neox.final_layer_norm", "output_norm"],
      output: ["embed_out", "output"],
    },
    // Older checkpoints store the causal mask.
    ignore: [/\.attention\.(masked_)?bias$/],
  });
  // Pythia's queries exceed 1,000, and magnify any rounding of the keys: in f16, pythia-70m's logits are off by 0.6.
  return { ...network, prefersF32Cache: true };
}

/** llama.cpp always takes the tanh form, and its files do not say. Most published models have the exact one. */
function readGelu({ config }: Decoder): Linear {
  const forms = ["gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"];
  const approximate = config.choice(["hidden_act", "hidden_activation"], forms, "gelu") === "gelu" ? "none" : "tanh";
  return (x: Tensor): Tensor => x.gelu({ approximate });
}
