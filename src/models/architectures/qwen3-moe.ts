// Qwen3-MoE: Qwen3's attention, with a mixture of experts in place of the MLP in some or all layers.
import type { Checkpoint } from "../architecture.js";
import {
  type DecoderNetwork,
  gatedMlp,
  loadDecoder,
  mixtureOfExperts,
  preNormLayer,
  readDecoder,
  readExperts,
  readHeads,
  readMlp,
  readRotary,
  selfAttention,
} from "../blocks/index.js";

export function qwen3Moe(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const { config } = checkpoint;
  const json = config.transformers;
  const decoder = readDecoder(checkpoint, {
    defaults: { vocabularySize: 151_936, contextLength: 32_768, layers: 24, width: 2048 },
  });
  const heads = readHeads(decoder, { heads: 32, kvHeads: 4 });
  const hasWindow = json.flag("use_sliding_window", false) && !json.isNull("sliding_window");
  const window = hasWindow ? json.count("sliding_window", 4096) : decoder.contextLength;
  const attention = {
    ...heads,
    rotary: readRotary(checkpoint, { ...decoder, ...heads }),
    headNorms: true,
    bias: config.fixedInGguf("attention_bias", json.flag("attention_bias", false), false),
    window: config.fixedInGguf("use_sliding_window", window < decoder.contextLength, false) ? window : undefined,
  };

  const dense = readMlp(decoder, 6144);
  const counts = readExperts(decoder, { experts: 128, used: 8 });
  const mixture = {
    ...counts,
    ffnWidth: config.count(["moe_intermediate_size", "expert_feed_forward_length"], {
      transformers: 768,
      gguf: Math.floor(dense.ffnWidth / (counts.used || 1)),
    }),
    normalize: config.fixedInGguf("norm_topk_prob", json.flag("norm_topk_prob", false), true),
  };
  const step = config.fixedInGguf("decoder_sparse_step", json.count("decoder_sparse_step", 1), 1);
  const denseLayers = config.fixedInGguf("mlp_only_layers", json.integers("mlp_only_layers", []), []);
  const hasExperts = config.fixedInGguf("num_experts", counts.experts, counts.experts || 1) > 0;

  return loadDecoder(decoder, (layer) => {
    const isSparse = hasExperts && (layer.index + 1) % step === 0 && !denseLayers.includes(layer.index);
    const mlp = isSparse ? mixtureOfExperts(layer, mixture) : gatedMlp(layer, dense);
    return preNormLayer(layer, selfAttention(layer, attention), mlp);
  });
}
