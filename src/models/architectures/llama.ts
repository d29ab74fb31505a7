// Llama, and the models that share its layout, such as SmolLM2 and TinyLlama.
import { rmsNorm, rope, type Tensor, tensor } from "../../index.js";
import type { Chunk, LoadWeights, Network } from "../architecture.js";
import type { Config } from "../config.js";
import { exact, joined, matrix, vocabulary, type Weight } from "../weights/declare.js";

const SCALINGS = ["default", "linear", "llama3"] as const;

export async function llama(config: Config, load: LoadWeights): Promise<Network> {
  const vocabularySize = config.count("vocab_size");
  const contextLength = config.count("max_position_embeddings", 2048);
  const layers = config.count("num_hidden_layers");
  const width = config.count("hidden_size");
  const inner = config.count("intermediate_size");
  const heads = config.count("num_attention_heads");
  const kvHeads = config.count("num_key_value_heads", heads);
  const headSize = config.count("head_dim", Math.floor(width / heads));
  const eps = config.number("rms_norm_eps", 1e-6);
  const attentionBias = config.flag("attention_bias", false);
  const mlpBias = config.flag("mlp_bias", false);
  const isTied = config.flag("tie_word_embeddings", false);
  const rotation = rotationOf(config, headSize, contextLength);
  config.choice("hidden_act", ["silu", "swish"], "silu");
  config.check(heads % kvHeads === 0, `${heads} attention heads cannot share ${kvHeads} key-value heads evenly`);

  const weights = await load(
    {
      embedding: vocabulary("model.embed_tokens.weight", [vocabularySize, width]),
      layers: Array.from({ length: layers }, (_, layer) => {
        const at = `model.layers.${layer}`;
        const [queryWidth, kvWidth] = [heads * headSize, kvHeads * headSize];
        const qkv = { q_proj: queryWidth, k_proj: kvWidth, v_proj: kvWidth };
        return {
          attentionNorm: exact(`${at}.input_layernorm.weight`, [width]),
          qkv: projections(`${at}.self_attn`, width, qkv, attentionBias),
          out: projections(`${at}.self_attn`, queryWidth, { o_proj: width }, attentionBias),
          mlpNorm: exact(`${at}.post_attention_layernorm.weight`, [width]),
          gateUp: projections(`${at}.mlp`, width, { gate_proj: inner, up_proj: inner }, mlpBias),
          down: projections(`${at}.mlp`, inner, { down_proj: width }, mlpBias),
        };
      }),
      norm: exact("model.norm.weight", [width]),
      output: isTied ? undefined : vocabulary("lm_head.weight", [vocabularySize, width]),
    },
    "model.",
  );

  function hidden({ tokens, positions, attend }: Chunk): Tensor {
    let x = weights.embedding.getRows(tokens);
    for (const [layer, { attentionNorm, qkv, out, mlpNorm, gateUp, down }] of weights.layers.entries()) {
      const [unrotated, values] = rmsNorm(x, { weight: attentionNorm, eps })
        .linear(qkv.weight, qkv.bias)
        .reshape([-1, heads + 2 * kvHeads, headSize])
        .split([heads + kvHeads, kvHeads], 1);
      const [queries, keys] = rope(unrotated, positions.unsqueeze(-1), rotation).split([heads, kvHeads], 1);
      x = x.add(attend(layer, queries, keys, values).linear(out.weight, out.bias));

      const [gate, up] = rmsNorm(x, { weight: mlpNorm, eps }).linear(gateUp.weight, gateUp.bias).split(inner, 1);
      x = x.add(gate.silu().mul(up).linear(down.weight, down.bias));
    }
    return x;
  }

  function logits(x: Tensor): Tensor {
    return rmsNorm(x, { weight: weights.norm, eps }).linear(weights.output ?? weights.embedding);
  }

  return { vocabularySize, contextLength, cache: { layers, heads: kvHeads, headSize }, hidden, logits };
}

/** Linear layers that read one input, as a single layer with their outputs side by side. One large matmul is faster. */
function projections(
  module: string,
  inputs: number,
  outputs: Record<string, number>,
  hasBias: boolean,
): { weight: Weight; bias: Weight | undefined } {
  const parts = Object.entries(outputs);
  return {
    weight: joined(parts.map(([name, size]) => matrix(`${module}.${name}.weight`, [size, inputs]))),
    bias: hasBias ? joined(parts.map(([name, size]) => exact(`${module}.${name}.bias`, [size]))) : undefined,
  };
}

function rotationOf(config: Config, headSize: number, context: number): { base: number; frequencyFactors?: Tensor } {
  // transformers 5 gathered rope_theta and rope_scaling into rope_parameters.
  const settings = config.section(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const base = settings.number("rope_theta", config.number("rope_theta", 10_000));
  const type = settings.choice(settings.has("rope_type") ? "rope_type" : "type", SCALINGS, "default");
  for (const place of [config, settings]) place.choice("partial_rotary_factor", [1], 1);
  if (type === "default") return { base };

  const factor = settings.number("factor");
  settings.check(factor > 0, "the factor must be above 0");
  const factors = Array.from({ length: headSize / 2 }, (_, pair) => {
    if (type === "linear") return factor;
    // Llama 3 slows the pairs that turned few times in training, keeps the fast ones, and blends those in between.
    const trained = settings.count("original_max_position_embeddings", context);
    const turns = (trained * base ** ((-2 * pair) / headSize)) / (2 * Math.PI);
    const [low, high] = [settings.number("low_freq_factor"), settings.number("high_freq_factor")];
    const kept = turns <= low ? 0 : Math.min(1, (turns - low) / (high - low));
    return 1 / (kept + (1 - kept) / factor);
  });
  return { base, frequencyFactors: tensor(factors) };
}
