// LFM2. Most layers mix tokens by a short gated convolution, and the others by attention. LFM2-MoE has a mixture of
// experts in place of the MLP in all but its first few layers.
import { type Checkpoint, type Config, type Stored, stored } from "../architecture.js";
import {
  type Block,
  causalConvolution,
  type Decoder,
  type DecoderLayer,
  type DecoderNetwork,
  gatedMlp,
  type LayerScope,
  loadDecoder,
  mixtureOfExperts,
  needsBothKindsInGguf,
  preNormLayer,
  readDecoder,
  readExperts,
  readHybridHeads,
  readLayerTypes,
  readRotary,
  selfAttention,
} from "../blocks/index.js";

/** In llama.cpp's `expert_gating_func`. */
const SIGMOID_GATING = 2;

export function lfm2(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const { config } = checkpoint;
  const ffnWidth = config.count([() => impliedFfnWidth(config.transformers), "feed_forward_length"]);
  return load(readSettings(checkpoint, 2560), (layer) => mlp(layer, ffnWidth));
}

export function lfm2Moe(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const { config } = checkpoint;
  const json = config.transformers;
  const decoder = readSettings(checkpoint, 2048);
  const denseWidth = config.count(["intermediate_size", "feed_forward_length"], { transformers: 7168 });
  const denseLayers = config.integer(["num_dense_layers", "leading_dense_block_count"], { transformers: 2, gguf: 0 });
  config.inGguf({ expert_gating_func: SIGMOID_GATING });
  const mixture = {
    ...readExperts(decoder, { experts: 32, used: 4 }),
    ffnWidth: config.count(["moe_intermediate_size", "expert_feed_forward_length"], { transformers: 1792 }),
    scores: "sigmoid",
    normalize: config.fixedInGguf("norm_topk_prob", json.flag("norm_topk_prob", true), true),
    scale: config.fixedInGguf("routed_scaling_factor", json.number("routed_scaling_factor", 1), 1),
    routerNames: ["feed_forward.gate"],
    expertNames: ["feed_forward.experts"],
  } as const;
  const hasBias = config.fixedInGguf("use_expert_bias", json.flag("use_expert_bias", true), true);
  return load(decoder, (layer) => {
    if (layer.index < denseLayers) return mlp(layer, denseWidth);
    const bias = stored.tensor(layer.name("feed_forward.expert_bias", "exp_probs_b.bias"), [mixture.experts]);
    return mixtureOfExperts(layer, { ...mixture, selectionBias: hasBias ? bias : undefined });
  });
}

function readSettings(checkpoint: Checkpoint, width: number): Decoder {
  const { config } = checkpoint;
  // In llama.cpp, this also centres the convolutions, which transformers leaves causal.
  config.fixedInGguf("is_causal", config.transformers.flag("is_causal", true), true);
  if (config.isGguf) config.choice("attention.causal", [true], true);
  const defaults = { vocabularySize: 65_536, contextLength: 128_000, layers: 32, width, eps: 1e-5, isTied: true };
  const decoder = readDecoder(checkpoint, { epsKey: "norm_eps", defaults });
  return { ...decoder, isTied: config.transformers.flag("tie_embedding", decoder.isTied) };
}

function impliedFfnWidth(json: Config): number {
  const given = json.count("block_ff_dim", json.count("intermediate_size", 12_288));
  if (!json.flag("block_auto_adjust_ff_dim", true)) return given;
  const scaled = Math.floor(json.number("block_ffn_dim_multiplier", 1) * Math.floor((2 * given) / 3));
  const multiple = json.count("block_multiple_of", 256);
  return multiple * Math.ceil(scaled / multiple);
}

function load(decoder: Decoder, feedForward: (layer: LayerScope) => Stored<Block>): Promise<DecoderNetwork> {
  const { config, width, layers, prefix } = decoder;
  const json = config.transformers;
  const every = [...new Array(layers).keys()];
  const listed = json.integers("full_attn_idxs", every);
  const byType = readLayerTypes(decoder, { conv: false, full_attention: true }) ?? every.map((i) => listed.includes(i));
  const { attends, ...heads } = readHybridHeads(decoder, byType, { heads: 32, kvHeads: 8 });
  needsBothKindsInGguf(decoder, attends);
  config.fixedInGguf("head_dim", heads.headSize, width / heads.heads);
  const rotary = readRotary(decoder, { ...decoder, ...heads, defaultBase: 1e6 });
  const size = config.count(["conv_L_cache", "shortconv.l_cache"], { transformers: 3 });
  config.fixedInGguf("conv_L_cache", size, Math.max(size, 2));
  const bias = config.fixedInGguf("conv_bias", json.flag("conv_bias", false), false);

  const attention = (layer: LayerScope): DecoderLayer =>
    selfAttention(layer, {
      ...heads,
      rotary,
      headNorms: [
        layer.norm("self_attn.q_layernorm", "attn_q_norm", heads.headSize),
        layer.norm("self_attn.k_layernorm", "attn_k_norm", heads.headSize),
      ],
      out: layer.linear("self_attn.out_proj", "attn_output", [width, heads.heads * heads.headSize]),
    });
  return loadDecoder(
    decoder,
    (layer) => {
      const mixer = attends[layer.index] ? attention(layer) : gatedConvolution(layer, size, bias);
      const norms = [layer.norm("operator_norm", "attn_norm"), layer.norm("ffn_norm", "ffn_norm")] as const;
      return preNormLayer(layer, mixer, feedForward(layer), { norms });
    },
    // Despite its names, this is the final norm.
    { names: { norm: [`${prefix}embedding_norm`, "token_embd_norm"] } },
  );
}

function gatedConvolution(layer: LayerScope, size: number, bias: boolean): DecoderLayer {
  const { width } = layer.decoder;
  const convolution = { channels: width, size };
  const weights = {
    project: layer.linear("conv.in_proj", "shortconv.in_proj", [3 * width, width], { bias }),
    convolve: causalConvolution(layer, ["conv.conv", "shortconv.conv"], { ...convolution, bias }),
    out: layer.linear("conv.out_proj", "shortconv.out_proj", [width, width], { bias }),
  };
  const forward = stored.block(
    weights,
    ({ project, convolve, out }): Block =>
      (x, chunk) => {
        const [inputGate, outputGate, values] = project(x).split(width, 1);
        return out(chunk.needed(layer.index, outputGate.mul(convolve(inputGate.mul(values), chunk))));
      },
  );
  return { cache: { convolution }, forward };
}

function mlp(layer: LayerScope, ffnWidth: number): Stored<Block> {
  const { width } = layer.decoder;
  return gatedMlp(layer, {
    ffnWidth,
    gateUp: stored.joined(
      layer.linear("feed_forward.w1", "ffn_gate", [ffnWidth, width]),
      layer.linear("feed_forward.w3", "ffn_up", [ffnWidth, width]),
    ),
    down: layer.linear("feed_forward.w2", "ffn_down", [width, ffnWidth]),
  });
}
