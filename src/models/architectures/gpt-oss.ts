// OpenAI's gpt-oss: attention with sinks and a sliding window in every other layer, and experts with biases and a
// clamped SwiGLU. The published experts are in MXFP4, and stay so.
import type { Tensor } from "../../index.js";
import { type Checkpoint, type FolderTensor, type FolderTensors, stored } from "../architecture.js";
import {
  type Decoder,
  type DecoderNetwork,
  type ExpertProjection,
  type Heads,
  loadDecoder,
  mixtureOfExperts,
  preNormLayer,
  type Rotary,
  readDecoder,
  readExperts,
  readHeads,
  readRotary,
  readWindows,
  selfAttention,
} from "../blocks/index.js";

const PUBLISHED_YARN = { rope_type: "yarn", factor: 32, original_max_position_embeddings: 4096, truncate: false };

export function gptOss(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const { config } = checkpoint;
  const json = config.transformers;
  json.section("quantization_config").choice("quant_method", ["mxfp4"], "mxfp4");
  const decoder = readDecoder(checkpoint, {
    defaults: { vocabularySize: 201_088, contextLength: 131_072, layers: 36, width: 2880, eps: 1e-5 },
  });
  config.fixedInGguf("tie_word_embeddings", decoder.isTied, false);
  const heads = readHeads(decoder, { heads: 64, kvHeads: 8, headSize: 64 });
  const rotary = readYarn(decoder, heads);
  const bias = config.fixedInGguf("attention_bias", json.flag("attention_bias", true), true);
  const windows = readWindows(decoder, { defaultWindow: 128, slides: (layer) => layer % 2 === 0, ggufPeriod: 2 });

  const [alpha, limit] = Object.entries({ swiglu_alpha: 1.702, swiglu_limit: 7 }).map(([key, usual]) =>
    config.fixedInGguf(key, json.number(key, usual), usual),
  );
  const mixture = {
    ...readExperts(decoder, { experts: 128, used: 4 }),
    ffnWidth: config.count(["intermediate_size", "expert_feed_forward_length"], { transformers: 2880 }),
    bias: true,
    routerNames: ["mlp.router"],
    from: readProjection,
    glu(gate: Tensor, up: Tensor): Tensor {
      const clamped = gate.clamp({ max: limit });
      return clamped.mul(clamped.mul(alpha).sigmoid()).mul(up.clamp({ min: -limit, max: limit }).add(1));
    },
  };

  return loadDecoder(decoder, (layer) => {
    const sinks = stored.tensor(layer.name("self_attn.sinks", "attn_sinks.weight"), [heads.heads]);
    const attention = selfAttention(layer, { ...heads, rotary, bias, sinks, window: windows[layer.index] });
    return preNormLayer(layer, attention, mixtureOfExperts(layer, mixture), {
      norms: [
        layer.norm("input_layernorm", "attn_norm"),
        layer.norm("post_attention_layernorm", "post_attention_norm"),
      ],
    });
  });
}

function readYarn(decoder: Decoder, { headSize }: Heads): Rotary {
  const { config } = decoder;
  let truncatesInGguf = true;
  if (config.isGguf) {
    config.inGguf({ "rope.freq_base_swa": config.number("rope.freq_base", 10_000) });
    // Files of the published models are older than the key for this.
    const scaling = config.section("rope.scaling");
    truncatesInGguf =
      scaling.number("factor", 0) !== PUBLISHED_YARN.factor ||
      scaling.integer("original_context_length", 0) !== PUBLISHED_YARN.original_max_position_embeddings;
  }
  return readRotary(decoder, {
    ...decoder,
    headSize,
    defaultBase: 150_000,
    defaultScaling: PUBLISHED_YARN,
    truncatesInGguf,
  });
}

/** Gate and up have alternate outputs of one tensor. Unless in MXFP4, a weight is `[experts, inputs, outputs]`. */
function readProjection(folder: FolderTensors, module: string, which: ExpertProjection): FolderTensor {
  const [experts, outputs, inputs] = folder.shape;
  const [name, step] = which === "down" ? [`${module}.down_proj`, 1] : [`${module}.gate_up_proj`, 2];
  const [start, end] = [which === "up" ? 1 : 0, step * outputs];
  if (inputs === undefined) return folder.read([experts, end], `${name}_bias`).slice(1, start, end, step);
  if (folder.has(`${name}_blocks`)) return folder.readMxfp4(name, { start, step });
  return folder.read([experts, inputs, end], name).slice(2, start, end, step).transpose();
}
