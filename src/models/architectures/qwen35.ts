// Qwen 3.5. Most layers are gated delta nets, and the others have attention with a gate on its output. The larger
// models have a mixture of experts in place of the MLP.
import { type Checkpoint, type Stored, type StoredLinear, stored } from "../architecture.js";
import {
  type Block,
  type Decoder,
  type DecoderLayer,
  type DecoderNetwork,
  gatedDeltaNet,
  gatedMlp,
  type Heads,
  type LayerScope,
  loadDecoder,
  mixtureOfExperts,
  needsBothKindsInGguf,
  preNormLayer,
  qkvProjection,
  type Rotary,
  readDecoder,
  readDeltaNet,
  readExperts,
  readHeads,
  readLayerTypes,
  readMlp,
  readRotary,
} from "../blocks/index.js";

export function qwen35(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const defaults = { vocabularySize: 248_320, contextLength: 32_768, layers: 32, width: 4096 };
  const decoder = readDecoder(checkpoint, { norm: "offsetRms", defaults });
  const mlp = readMlp(decoder, 12_288);
  return load(decoder, 4, (layer) => gatedMlp(layer, mlp));
}

export function qwen35Moe(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const { config } = checkpoint;
  const defaults = { vocabularySize: 248_320, contextLength: 32_768, layers: 40, width: 2048 };
  const decoder = readDecoder(checkpoint, { norm: "offsetRms", defaults });
  config.transformers.choice("hidden_act", ["silu", "swish"], "silu");
  const widthOf = (key: string, gguf: string): number => config.count([key, gguf], { transformers: 512 });
  const mixture = {
    ...readExperts(decoder, { experts: 256, used: 8 }),
    ffnWidth: widthOf("moe_intermediate_size", "expert_feed_forward_length"),
  };
  const sharedWidth = widthOf("shared_expert_intermediate_size", "expert_shared_feed_forward_length");
  return load(decoder, 2, (layer) => withSharedExpert(layer, mixtureOfExperts(layer, mixture), sharedWidth));
}

function load(
  decoder: Decoder,
  defaultKvHeads: number,
  mlp: (layer: LayerScope) => Stored<Block>,
): Promise<DecoderNetwork> {
  const { config } = decoder;
  // GGUF counts the layers for multi-token prediction with the rest. They serve only speculative decoding.
  const drafts = config.isGguf ? config.integer("nextn_predict_layers", 0) : 0;
  config.check(drafts < decoder.layers, `${drafts} of its ${decoder.layers} layers are for multi-token prediction`);
  const layers = decoder.layers - drafts;
  const draftLayers = Array.from({ length: drafts }, (_, i) => new RegExp(`^blk\\.${layers + i}\\.`));
  const trunk = { ...decoder, layers };

  const isRecurrent = readRecurrentLayers(trunk);
  const deltaNet = readDeltaNet(trunk);
  const heads = readHeads(trunk, { heads: 16, kvHeads: defaultKvHeads, headSize: 256 });
  const bias = config.fixedInGguf("attention_bias", config.transformers.flag("attention_bias", false), false);
  const attention = { ...heads, bias, rotary: readSectionedRotary(trunk, heads) };
  return loadDecoder(
    trunk,
    (layer) => {
      const mixer = isRecurrent[layer.index] ? gatedDeltaNet(layer, deltaNet) : gatedAttention(layer, attention);
      return preNormLayer(layer, mixer, mlp(layer), {
        norms: [
          layer.norm("input_layernorm", "attn_norm"),
          layer.norm("post_attention_layernorm", "post_attention_norm"),
        ],
      });
    },
    { ignore: [/^(model\.)?(mtp|visual)\./, ...draftLayers] },
  );
}

function readRecurrentLayers(decoder: Decoder): readonly boolean[] {
  const { config, layers, ggufShapes } = decoder;
  const perLayer = (rule: (index: number) => boolean): boolean[] => Array.from({ length: layers }, (_, i) => rule(i));
  // The tensors decide, since older converters write an interval of 4 whatever the layers are.
  if (ggufShapes) return perLayer((i) => ggufShapes.has(`blk.${i}.ssm_a`));
  const interval = config.transformers.count("full_attention_interval", 4);
  const attends =
    readLayerTypes(decoder, { linear_attention: false, full_attention: true }) ??
    perLayer((i) => (i + 1) % interval === 0);
  needsBothKindsInGguf(decoder, attends);
  const isRecurrent = attends.map((has) => !has);
  // Before 1.0, llama.cpp reads only the interval.
  const first = attends.includes(true) ? attends.indexOf(true) : layers;
  config.inGguf({ "attention.recurrent_layers": isRecurrent, full_attention_interval: first + 1 });
  return isRecurrent;
}

/**
 * M-RoPE shares the pairs among time, height and width. A text token has the same position on all three, so its RoPE is
 * the plain one, whatever the sections.
 */
function readSectionedRotary(decoder: Decoder, heads: Heads): Rotary {
  const rotary = readRotary(decoder, { ...decoder, ...heads, defaultFraction: 0.25 });
  // llama.cpp deals the pairs out in turn, and does not rotate one whose section is full. Even sections have room for all.
  const sections = [0, 1, 2].map((axis) => Math.floor((rotary.dimensions / 2 + 2 - axis) / 3));
  if (!decoder.config.isGguf) decoder.config.inGguf({ "rope.dimension_sections": [...sections, 0] });
  return rotary;
}

/** Each head of the Q projection has its query, and then the gate for its output. */
function gatedAttention(layer: LayerScope, options: Heads & { bias: boolean; rotary: Rotary }): DecoderLayer {
  const { heads, kvHeads, headSize, bias, rotary } = options;
  const weights = {
    qkv: qkvProjection(layer, { ...options, heads: 2 * heads }),
    queryNorm: layer.norm("self_attn.q_norm", "attn_q_norm", headSize),
    keyNorm: layer.norm("self_attn.k_norm", "attn_k_norm", headSize),
    rotate: rotary.rotate,
    out: layer.linear("self_attn.o_proj", "attn_output", [layer.decoder.width, heads * headSize], { bias }),
  };
  const forward = stored.block(
    weights,
    ({ qkv, queryNorm, keyNorm, rotate, out }): Block =>
      (x, chunk) => {
        const [pairs, keys, values] = qkv(x)
          .reshape([-1, 2 * (heads + kvHeads), headSize])
          .split([2 * heads, kvHeads, kvHeads], 1);
        const [queries, gate] = pairs.reshape([-1, heads, 2 * headSize]).split(headSize, 2);
        const mixed = chunk.attend(
          layer.index,
          rotate(queryNorm(queries), chunk),
          rotate(keyNorm(keys), chunk),
          values,
        );
        const gated = mixed.reshape([-1, heads, headSize]).mul(chunk.needed(layer.index, gate).sigmoid());
        return out(gated.reshape([-1, heads * headSize]));
      },
  );
  return { cache: { heads: kvHeads, headSize }, forward };
}

/** Adds an expert that every token uses, with a weight of its own. */
function withSharedExpert(layer: LayerScope, routed: Stored<Block>, ffnWidth: number): Stored<Block> {
  const { width } = layer.decoder;
  const linear = (part: string, shape: readonly [number, number]): StoredLinear =>
    layer.linear(`mlp.shared_expert.${part}_proj`, `ffn_${part}_shexp`, shape);
  const weights = {
    routed,
    shared: gatedMlp(layer, {
      ffnWidth,
      gateUp: stored.joined(linear("gate", [ffnWidth, width]), linear("up", [ffnWidth, width])),
      down: linear("down", [width, ffnWidth]),
    }),
    gate: stored.tensor(layer.name("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight"), [1, width]),
  };
  return stored.block(
    weights,
    ({ routed, shared, gate }): Block =>
      (x, chunk) =>
        routed(x, chunk).add(shared(x, chunk).mul(x.linear(gate).sigmoid())),
  );
}
