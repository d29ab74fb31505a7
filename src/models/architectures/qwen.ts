// Qwen2, which is Llama with biases for Q, K and V, and Qwen3, which normalises the heads of Q and K instead.
import type { Checkpoint } from "../architecture.js";
import {
  type AttentionBlockOptions,
  type DecoderNetwork,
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

function qwen(checkpoint: Checkpoint, variant: Partial<AttentionBlockOptions>): Promise<DecoderNetwork> {
  checkpoint.config.transformers.choice("use_sliding_window", [false], false);
  const decoder = readDecoder(checkpoint, { defaults: { contextLength: 32_768 } });
  const heads = readHeads(decoder, variant);
  const attention = { ...variant, ...heads, rotary: readRotary(checkpoint, { ...decoder, ...heads }) };
  const mlp = readMlp(decoder);
  return loadDecoder(decoder, (layer) => preNormLayer(layer, selfAttention(layer, attention), gatedMlp(layer, mlp)));
}
