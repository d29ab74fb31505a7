// Gemma 3: norms on both sides of attention and of the MLP, and mostly sliding layers, which have a RoPE of their own.
import { rmsNorm, type Tensor } from "../../index.js";
import { type Checkpoint, type EmbeddingNetwork, type Linear, type Stored, stored } from "../architecture.js";
import {
  type Block,
  type Decoder,
  type DecoderLayer,
  type DecoderNetwork,
  decoderEmbedder,
  gatedMlp,
  type LayerScope,
  loadDecoder,
  preNormLayer,
  type Rotary,
  type RotaryOptions,
  readDecoder,
  readHeads,
  readRotary,
  readWindows,
  selfAttention,
} from "../blocks/index.js";

/** The last of every so many layers has full attention. */
export const PERIOD = 6;
/** llama.cpp knows the 27B model, whose scores have another scale, by its number of layers. */
const LAYERS_OF_27B = 62;

export function gemma3(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const { config } = checkpoint;
  const json = config.transformers;
  const decoder = readDecoder(checkpoint, {
    norm: "offsetRms",
    defaults: { vocabularySize: 262_208, contextLength: 131_072, layers: 26, width: 2304, isTied: true },
  });
  const { width, layers } = decoder;
  const heads = readHeads(decoder, { heads: 8, kvHeads: 4, headSize: 256 });
  const period = json.count("sliding_window_pattern", PERIOD);
  const slides = (layer: number): boolean => (layer + 1) % period !== 0;
  const windows = readWindows(decoder, { defaultWindow: 4096, slides, ggufPeriod: PERIOD });
  const [full, sliding] = readRotaries(decoder, heads, heads);
  const bias = config.fixedInGguf("attention_bias", json.flag("attention_bias", false), false);
  json.choice("attn_logit_softcapping", [0], 0);
  const ffnWidth = config.count(["intermediate_size", "feed_forward_length"], { transformers: 9216 });
  const mlp = { ffnWidth, activation: readGelu(decoder) };

  // GGUF has no key for the scale of the scores, so any other than llama.cpp's goes into the queries' norm.
  const ggufScalar = layers === LAYERS_OF_27B ? Math.floor(width / heads.heads) : heads.headSize;
  const scalar = json.number("query_pre_attn_scalar", 256);
  config.check(scalar > 0, '"query_pre_attn_scalar" must be above 0');
  const queryGain = Math.sqrt(ggufScalar / scalar);

  // transformers' multimodal class leaves the cap out.
  const isMultimodal = json.texts("architectures", [""]).includes("Gemma3ForConditionalGeneration");
  const cap = (): number => (isMultimodal ? 0 : json.number("final_logit_softcapping", 0));
  const softcap = config.number([cap, "final_logit_softcapping"], 0);

  function declare(layer: LayerScope): DecoderLayer {
    const window = windows[layer.index];
    const attention = selfAttention(layer, {
      ...heads,
      bias,
      window,
      scale: ggufScalar ** -0.5,
      rotary: window ? sliding : full,
      headNorms: [
        queryNorm(layer, heads.headSize, queryGain),
        layer.norm("self_attn.k_norm", "attn_k_norm", heads.headSize),
      ],
    });
    return sandwichLayer(layer, attention, gatedMlp(layer, mlp));
  }
  return loadDecoder(decoder, declare, { embeddingScale: Math.sqrt(width), softcap });
}

/** EmbeddingGemma, which attends both ways. Its window counts the tokens on both sides. */
export function gemma3Embedder(checkpoint: Checkpoint): Promise<EmbeddingNetwork> {
  const { config } = checkpoint;
  const isCausal = config.flag(
    [() => !config.transformers.flag("use_bidirectional_attention", false), "attention.causal"],
    false,
  );
  config.transformers.choice("is_causal", [isCausal], isCausal);
  if (isCausal) config.unlikeLlamaCpp("attends both ways in a Gemma 3 that embeds, where this one is causal");
  const reach = (window: number): number => (isCausal ? window : Math.floor(window / 2) + 1);
  return decoderEmbedder(checkpoint, gemma3, { isCausal, reach });
}

function queryNorm(layer: LayerScope, headSize: number, gain: number): Stored<Linear> {
  const weights = stored.module(layer.name("self_attn.q_norm", "attn_q_norm"), [headSize], {
    from: (folder) => folder.read().map((x) => (x + 1) * gain),
  });
  const { eps } = layer.decoder;
  return stored.block(weights, (affine) => (x: Tensor) => rmsNorm(x, { ...affine, eps }));
}

/** A pre-norm layer that also normalises what each part adds. */
function sandwichLayer(layer: LayerScope, attention: DecoderLayer, mlp: Stored<Block>): DecoderLayer {
  const forward = normed(attention.forward, layer.norm("post_attention_layernorm", "post_attention_norm"));
  return preNormLayer(
    layer,
    { ...attention, forward },
    normed(mlp, layer.norm("post_feedforward_layernorm", "post_ffw_norm")),
    { norms: [layer.norm("input_layernorm", "attn_norm"), layer.norm("pre_feedforward_layernorm", "ffn_norm")] },
  );
}

function normed(block: Stored<Block>, norm: Stored<Linear>): Stored<Block> {
  return stored.block(
    { block, norm },
    (parts): Block =>
      (x, chunk) =>
        parts.norm(parts.block(x, chunk)),
  );
}

type RotaryKind = Pick<RotaryOptions, "headSize" | "defaultProportion">;

export function readRotaries(decoder: Decoder, full: RotaryKind, sliding: RotaryKind): [full: Rotary, sliding: Rotary] {
  const olderKeys = { base: "rope_local_base_freq" };
  return [
    readRotary(decoder, { ...decoder, ...full, layerType: "full_attention", defaultBase: 1_000_000 }),
    readRotary(decoder, { ...decoder, ...sliding, layerType: "sliding_attention", olderKeys }),
  ];
}

export function readGelu({ config }: Decoder): Linear {
  const tanhForms = ["gelu_pytorch_tanh", "gelu_new", "gelu_fast"];
  (config.isGguf ? config : config.transformers).choice("hidden_activation", tanhForms, tanhForms[0]);
  return (x: Tensor): Tensor => x.gelu({ approximate: "tanh" });
}
