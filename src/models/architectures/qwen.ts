// Qwen2, which is Llama with biases for Q, K and V, and Qwen3, which normalises the heads of Q and K instead.
import type { Checkpoint, EmbeddingNetwork } from "../architecture.js";
import {
  type AttentionBlockOptions,
  type DecoderNetwork,
  decoderEmbedder,
  gatedMlp,
  loadDecoder,
  preNormLayer,
  readDecoder,
  readHeads,
  readMlp,
  readRotary,
  selfAttention,
} from "../blocks/index.js";

export function qwen2(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  return qwen(checkpoint, { bias: true, outputBias: false });
}

export function qwen3(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const { config } = checkpoint;
  const bias = config.fixedInGguf("attention_bias", config.transformers.flag("attention_bias", false), false);
  return qwen(checkpoint, { bias, headNorms: true, headSize: 128 });
}

/** Qwen3-Embedding */
export function qwen3Embedder(checkpoint: Checkpoint): Promise<EmbeddingNetwork> {
  const { config } = checkpoint;
  const isCausal = config.flag(["is_causal", "attention.causal"], true);
  // Only code that comes with a model reads this key.
  if (isCausal) config.transformers.choice("use_bidirectional_attention", [false], false);
  return decoderEmbedder(checkpoint, qwen3, { isCausal });
}

function qwen(checkpoint: Checkpoint, variant: Partial<AttentionBlockOptions>): Promise<DecoderNetwork> {
  checkpoint.config.transformers.choice("use_sliding_window", [false], false);
  const decoder = readDecoder(checkpoint, { defaults: { contextLength: 32_768 } });
  const heads = readHeads(decoder, variant);
  const attention = { ...variant, ...heads, rotary: readRotary(checkpoint, { ...decoder, ...heads }) };
  const mlp = readMlp(decoder);
  return loadDecoder(decoder, (layer) => preNormLayer(layer, selfAttention(layer, attention), gatedMlp(layer, mlp)));
}
