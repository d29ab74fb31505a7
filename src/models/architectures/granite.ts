// Granite: Llama with four multipliers. Granite MoE has experts in place of the MLP, and perhaps a shared MLP beside them.
// In Granite 4, most layers mix tokens by Mamba-2, and the attention of the others may have no RoPE.
import { type Checkpoint, type FromFolder, type Stored, stored } from "../architecture.js";
import {
  type Block,
  type Decoder,
  type DecoderNetwork,
  gatedMlp,
  type LayerScope,
  loadDecoder,
  mamba2,
  mixtureOfExperts,
  needsBothKindsInGguf,
  preNormLayer,
  readDecoder,
  readExperts,
  readHybridHeads,
  readLayerTypes,
  readMamba,
  readMlp,
  readRotary,
  selfAttention,
} from "../blocks/index.js";

const DEFAULTS = { vocabularySize: 32_000, contextLength: 2048, layers: 32, width: 4096 };
const DEFAULT_EXPERTS = { experts: 8, used: 2 };
const DEFAULT_FFN_WIDTH = 11_008;
/** Whether each type has attention. `mamba` and `attention` are the names in the published checkpoints. */
const LAYER_TYPES = { linear_attention: false, mamba: false, full_attention: true, attention: true };

type FeedForward = (layer: LayerScope) => Stored<Block>;

export function granite(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  // Granite 4 has this name in GGUF too, if all its layers have attention.
  if (checkpoint.config.isGguf) return graniteMoe(checkpoint);
  const decoder = readDecoder(checkpoint, { defaults: DEFAULTS });
  const mlp = { ...readMlp(decoder, DEFAULT_FFN_WIDTH), bias: decoder.config.transformers.flag("mlp_bias", false) };
  return load(decoder, (layer) => gatedMlp(layer, mlp));
}

export function graniteMoe(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const decoder = readDecoder(checkpoint, { defaults: DEFAULTS });
  return load(decoder, readFeedForward(decoder, 0));
}

export function graniteHybrid(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const decoder = readDecoder(checkpoint, { defaults: DEFAULTS });
  const attends = readLayerTypes(decoder, LAYER_TYPES) ?? new Array(decoder.layers).fill(false);
  const positions = decoder.config.transformers.choice("position_embedding_type", ["rope", "nope"], "nope");
  if (attends.includes(false)) needsBothKindsInGguf(decoder, attends);
  else if (readExperts(decoder, DEFAULT_EXPERTS).experts > 0) {
    // This is written as Granite MoE, which llama.cpp always runs with RoPE.
    decoder.config.fixedInGguf("position_embedding_type", positions, "rope");
  }
  return load(decoder, readFeedForward(decoder, 1024), attends, positions === "rope");
}

function load(
  decoder: Decoder,
  feedForward: FeedForward,
  attendsInFolder: readonly boolean[] = [],
  hasRopeInFolder = true,
): Promise<DecoderNetwork> {
  const { config } = decoder;
  const { attends, ...heads } = readHybridHeads(decoder, attendsInFolder, { heads: 32 });
  const mamba = attends.includes(false) ? readMamba(decoder) : undefined;
  // llama.cpp has taken this key for the switch.
  const hasRope = config.flag([() => hasRopeInFolder, "rope.scaling.finetuned"], true);

  // In GGUF, 0 stands for none.
  const multiplier = (key: string, gguf: string, none = 1): number => {
    const value = config.number([key, gguf], { transformers: 1, gguf: 0 });
    return config.isGguf ? value || none : config.fixedInGguf(key, value, value || none);
  };
  const rotary = readRotary(decoder, { ...decoder, ...heads, interleavesInGguf: true, hasFactorsInGguf: true });
  const attention = {
    ...heads,
    // GGUF files reorder the rows of Q and K even without RoPE, and so do their adapters.
    rotary: hasRope ? rotary : { ggufRow: rotary.ggufRow },
    bias: config.transformers.flag("attention_bias", false),
    scale: multiplier("attention_multiplier", "attention.scale", heads.headSize ** -0.5),
  };
  const residualScale = multiplier("residual_multiplier", "residual_scale");
  const logitDivisor = multiplier("logits_scaling", "logit_scale");
  config.check(logitDivisor > 0, '"logits_scaling" divides the logits, and must be above 0');
  return loadDecoder(
    decoder,
    (layer) => {
      const mixer = mamba && !attends[layer.index] ? mamba2(layer, mamba) : selfAttention(layer, attention);
      return preNormLayer(layer, mixer, feedForward(layer), { residualScale });
    },
    { embeddingScale: multiplier("embedding_multiplier", "embedding_scale"), logitScale: 1 / logitDivisor },
  );
}

function readFeedForward(decoder: Decoder, defaultSharedWidth: number): FeedForward {
  const { config } = decoder;
  const { ffnWidth } = readMlp(decoder, DEFAULT_FFN_WIDTH);
  const counts = readExperts(decoder, DEFAULT_EXPERTS);
  const sharedWidth = config.integer(["shared_intermediate_size", "expert_shared_feed_forward_length"], {
    transformers: defaultSharedWidth,
    gguf: 0,
  });
  if (counts.experts === 0) {
    // Alone, the shared MLP is llama.cpp's plain one. Its converter leaves the absent experts' width in that key.
    const width = sharedWidth || ffnWidth;
    if (!config.isGguf) config.inGguf({ feed_forward_length: width });
    return (layer) => sharedMlp(layer, width, "");
  }
  const mixture = {
    ...counts,
    ffnWidth,
    routerNames: ["block_sparse_moe.router.layer", "block_sparse_moe.router"],
    expertNames: ["block_sparse_moe.experts"],
  };
  return (layer) => {
    const routed = mixtureOfExperts(layer, mixture);
    if (sharedWidth === 0) return routed;
    return stored.block(
      { routed, shared: sharedMlp(layer, sharedWidth, "_shexp") },
      ({ routed, shared }): Block =>
        (x, chunk) =>
          routed(x, chunk).add(shared(x, chunk)),
    );
  };
}

/** A folder has its gate and up projections in one tensor. */
function sharedMlp(layer: LayerScope, ffnWidth: number, ggufSuffix: string): Stored<Block> {
  const { width } = layer.decoder;
  const halves = ["gate", "up"].map((part, i) => {
    const from: FromFolder = ({ read }) => read([2 * ffnWidth, width]).slice(0, i * ffnWidth, (i + 1) * ffnWidth);
    return layer.linear("shared_mlp.input_linear", `ffn_${part}${ggufSuffix}`, [ffnWidth, width], { from });
  });
  const down = layer.linear("shared_mlp.output_linear", `ffn_down${ggufSuffix}`, [width, ffnWidth]);
  return gatedMlp(layer, { ffnWidth, gateUp: stored.joined(...halves), down });
}
