// Gemma 4: Gemma 3's layers, to which each size adds some of per-layer embeddings, shared KV caches, one projection for
// both keys and values, and experts beside the MLP.
import { concat, rmsNorm, type Tensor } from "../../index.js";
import { type Checkpoint, type Chunk, type Linear, type Stored, stored } from "../architecture.js";
import {
  type Block,
  type Decoder,
  type DecoderLayer,
  type DecoderNetwork,
  gatedMlp,
  type LayerScope,
  loadDecoder,
  type MixtureOptions,
  mixtureOfExperts,
  readDecoder,
  readExperts,
  selfAttention,
} from "../blocks/index.js";
import { readGelu } from "./gemma3.js";
import { type Gemma4Layer, readLayers } from "./gemma4-settings.js";

export function gemma4(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const { config } = checkpoint;
  const json = config.transformers;
  // The unified class has neither per-layer embeddings nor experts.
  const isUnified = json.text("model_type", "") === "gemma4_unified_text";
  const contextLength = isUnified ? 262_144 : 131_072;
  const decoder = readDecoder(checkpoint, {
    defaults: { vocabularySize: 262_144, contextLength, layers: 30, width: 2304, isTied: true },
  });
  const { width } = decoder;
  // With "vision", only an image's tokens see each other.
  json.choice("use_bidirectional_attention", ["vision"], "vision");
  const bias = config.fixedInGguf("attention_bias", json.flag("attention_bias", false), false);
  const layers = readLayers(decoder, isUnified ? 1024 : 512);
  const gelu = readGelu(decoder);
  const inputSize = (): number => (isUnified ? 0 : json.integer("hidden_size_per_layer_input", 256));
  const size = config.integer([inputSize, "embedding_length_per_layer_input"], 0);
  const mixture =
    config.isGguf || (!isUnified && json.flag("enable_moe_block", false)) ? readMixture(decoder, gelu) : undefined;

  function declare(layer: LayerScope): DecoderLayer {
    const own = layers[layer.index];
    const { cache, forward } = (own.sharesWith === undefined ? attention : sharedAttention)(layer, own, bias);
    const weights = {
      attentionNorm: layer.norm("input_layernorm", "attn_norm"),
      attend: forward,
      postAttentionNorm: layer.norm("post_attention_layernorm", "post_attention_norm"),
      mlpNorm: layer.norm("pre_feedforward_layernorm", "ffn_norm"),
      mlp: gatedMlp(layer, { ffnWidth: own.ffnWidth, activation: gelu }),
      experts:
        mixture && (!config.isGguf || layer.hasInGguf("ffn_gate_inp.weight"))
          ? expertsBesideMlp(layer, mixture)
          : undefined,
      postMlpNorm: layer.norm("post_feedforward_layernorm", "post_ffw_norm"),
      input:
        size === 0
          ? undefined
          : {
              gate: layer.linear("per_layer_input_gate", "inp_gate", [size, width]),
              projection: layer.linear("per_layer_projection", "proj", [width, size]),
              norm: layer.norm("post_per_layer_input_norm", "post_norm"),
            },
      scale: stored.tensor(layer.name("layer_scalar", "layer_output_scale.weight"), [1]),
    };
    const block = stored.block(
      weights,
      (w): Block =>
        (x, chunk, layerInput) => {
          x = chunk.needed(layer.index, x).add(w.postAttentionNorm(w.attend(w.attentionNorm(x), chunk)));
          const dense = w.mlp(w.mlpNorm(x), chunk);
          x = x.add(w.postMlpNorm(w.experts?.(x, chunk, dense) ?? dense));
          if (w.input && layerInput) {
            const gated = gelu(w.input.gate(x)).mul(chunk.needed(layer.index, layerInput));
            x = x.add(w.input.norm(w.input.projection(gated)));
          }
          return x.mul(w.scale);
        },
    );
    return { cache, forward: block };
  }

  const sharing = layers.flatMap((each, i) => (each.sharesWith === undefined ? [] : i));
  return loadDecoder(decoder, declare, {
    embeddingScale: Math.sqrt(width),
    layerInputs: size === 0 ? undefined : perLayerEmbeddings(decoder, size),
    softcap: config.number(["final_logit_softcapping", "final_logit_softcapping"], 0),
    // Published checkpoints store keys' and values' weights even for layers that share a cache.
    ignore: sharing.map((i) => new RegExp(`(layers\\.${i}\\.self_attn\\.|blk\\.${i}\\.attn_)[kv](_proj|_norm)?\\.`)),
  });
}

function attention(layer: LayerScope, own: Gemma4Layer, bias: boolean): DecoderLayer {
  const { heads, kvHeads, headSize } = own;
  const { width, eps } = layer.decoder;
  const qk = stored.joined(
    layer.linear("self_attn.q_proj", "attn_q", [heads * headSize, width], { bias }),
    layer.linear("self_attn.k_proj", "attn_k", [kvHeads * headSize, width], { bias }),
  );
  const repeatKeys = (x: Tensor): Tensor => concat([x, x.slice(1, heads * headSize)], 1);
  const qkv = own.keysAreValues ? stored.block(qk, (project) => (x: Tensor) => repeatKeys(project(x))) : undefined;
  const valueNorm = (values: Tensor): Tensor => rmsNorm(values, { eps });
  return selfAttention(layer, { ...own, bias, qkv, valueNorm, headNorms: true, scale: 1 });
}

function sharedAttention(layer: LayerScope, own: Gemma4Layer, bias: boolean): DecoderLayer {
  const { heads, headSize, sharesWith } = own;
  const { width } = layer.decoder;
  const weights = {
    project: layer.linear("self_attn.q_proj", "attn_q", [heads * headSize, width], { bias }),
    norm: layer.norm("self_attn.q_norm", "attn_q_norm", headSize),
    rotate: own.rotary.rotate,
    out: layer.linear("self_attn.o_proj", "attn_output", [width, heads * headSize], { bias }),
  };
  const forward = stored.block(
    weights,
    ({ project, norm, rotate, out }): Block =>
      (x, chunk) => {
        const queries = rotate(norm(project(x).reshape([-1, heads, headSize])), chunk);
        return out(chunk.attend(layer.index, queries, undefined, undefined, { scale: 1 }));
      },
  );
  return { cache: { sharesWith }, forward };
}

/** Each layer's input is a token's own row for that layer, plus a projection of its embedding. */
function perLayerEmbeddings(decoder: Decoder, size: number): Stored<Block> {
  const { config, vocabularySize, layers, width, prefix } = decoder;
  const rows = config.isGguf ? vocabularySize : config.transformers.count("vocab_size_per_layer_input", 262_144);
  config.check(rows >= vocabularySize, '"vocab_size_per_layer_input" must cover the vocabulary');
  config.fixedInGguf("vocab_size_per_layer_input", rows, vocabularySize);
  const weights = {
    table: stored.vocabulary([`${prefix}embed_tokens_per_layer`, "per_layer_token_embd"], [rows, layers * size]),
    project: stored.linear([`${prefix}per_layer_model_projection`, "per_layer_model_proj"], [layers * size, width]),
    norm: decoder.norm([`${prefix}per_layer_projection_norm`, "per_layer_proj_norm"], size),
  };
  return stored.block(
    weights,
    ({ table, project, norm }): Block =>
      (x, { tokens }) => {
        const projected = norm(
          project(x)
            .mul(width ** -0.5)
            .reshape([-1, layers, size]),
        );
        return table.getRows(tokens).mul(Math.sqrt(size)).reshape([-1, layers, size]).add(projected).mul(Math.SQRT1_2);
      },
  );
}

function readMixture(decoder: Decoder, gelu: Linear): MixtureOptions | undefined {
  const counts = readExperts(decoder, {}, "top_k_experts");
  if (counts.experts === 0) return undefined;
  const ffnWidth = decoder.config.count(["moe_intermediate_size", "expert_feed_forward_length"]);
  const glu = (gate: Tensor, up: Tensor): Tensor => gelu(gate).mul(up);
  return { ...counts, ffnWidth, glu, routerNames: ["router.proj"], expertNames: ["experts"] };
}

/** From the residual stream and the MLP's output, the sum of that and the experts' output, each with its own norm. */
function expertsBesideMlp(
  layer: LayerScope,
  options: MixtureOptions,
): Stored<(x: Tensor, chunk: Chunk, dense: Tensor) => Tensor> {
  const { width, eps } = layer.decoder;
  const expertScales = stored.tensor(layer.name("router.per_expert_scale", "ffn_down_exps.scale"), [options.experts]);
  const weights = {
    denseNorm: layer.norm("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    routerScale: stored.tensor(layer.name("router.scale", "ffn_gate_inp.scale"), [width]),
    norm: layer.norm("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    experts: mixtureOfExperts(layer, { ...options, expertScales }),
    postNorm: layer.norm("post_feedforward_layernorm_2", "post_ffw_norm_2"),
  };
  return stored.block(weights, (w) => (x: Tensor, chunk: Chunk, dense: Tensor) => {
    const routed = rmsNorm(x, { weight: w.routerScale, eps }).mul(width ** -0.5);
    return w.denseNorm(dense).add(w.postNorm(w.experts(w.norm(x), chunk, routed)));
  });
}
