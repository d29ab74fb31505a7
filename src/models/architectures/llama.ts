// Llama, and the models that share its layout, such as SmolLM2 and TinyLlama.
import { concat, type RopeOptions, rmsNorm, rope, type Tensor, tensor } from "../../index.js";
import type { Checkpoint, Chunk, Network, Shapes } from "../architecture.js";
import type { Config } from "../config.js";
import { exact, joined, type Loaded, matrix, moduleNames, Stack, vocabulary, type Weight } from "../weights/declare.js";

/** Each module's name in transformers and in GGUF. `#` is the layer's number. */
const NAMES = {
  embedding: ["model.embed_tokens", "token_embd"],
  attentionNorm: ["model.layers.#.input_layernorm", "blk.#.attn_norm"],
  query: ["model.layers.#.self_attn.q_proj", "blk.#.attn_q"],
  key: ["model.layers.#.self_attn.k_proj", "blk.#.attn_k"],
  value: ["model.layers.#.self_attn.v_proj", "blk.#.attn_v"],
  out: ["model.layers.#.self_attn.o_proj", "blk.#.attn_output"],
  mlpNorm: ["model.layers.#.post_attention_layernorm", "blk.#.ffn_norm"],
  gate: ["model.layers.#.mlp.gate_proj", "blk.#.ffn_gate"],
  up: ["model.layers.#.mlp.up_proj", "blk.#.ffn_up"],
  down: ["model.layers.#.mlp.down_proj", "blk.#.ffn_down"],
  norm: ["model.norm", "output_norm"],
  output: ["lm_head", "output"],
} as const;

const SCALINGS = ["default", "linear", "llama3"] as const;

interface Settings {
  readonly vocabularySize: number;
  readonly contextLength: number;
  readonly layers: number;
  readonly width: number;
  readonly inner: number;
  readonly heads: number;
  readonly kvHeads: number;
  readonly headSize: number;
  readonly eps: number;
  readonly isTied: boolean;
  readonly rotation: RopeOptions;
  hasBias(module: string): boolean;
}

type Projection = { weights: Stack; bias: Weight | undefined };

export async function llama({ config, ggufShapes, load }: Checkpoint): Promise<Network> {
  const settings = ggufShapes ? fromGguf(config, ggufShapes) : fromTransformers(config);
  const { vocabularySize, contextLength, layers, width, inner, heads, kvHeads, headSize, eps } = settings;
  config.check(heads % kvHeads === 0, `${heads} attention heads cannot share ${kvHeads} key-value heads evenly`);

  const names = moduleNames(NAMES, ggufShapes !== undefined);
  const weights = await load(
    {
      embedding: vocabulary(`${names().embedding}.weight`, [vocabularySize, width]),
      layers: Array.from({ length: layers }, (_, layer) => {
        const { attentionNorm, query, key, value, out, mlpNorm, gate, up, down } = names(layer);
        const [queryWidth, kvWidth] = [heads * headSize, kvHeads * headSize];
        return {
          attentionNorm: exact(`${attentionNorm}.weight`, [width]),
          qkv: projection(settings, width, { [query]: queryWidth, [key]: kvWidth, [value]: kvWidth }),
          out: projection(settings, queryWidth, { [out]: width }),
          mlpNorm: exact(`${mlpNorm}.weight`, [width]),
          gateUp: projection(settings, width, { [gate]: inner, [up]: inner }),
          down: projection(settings, inner, { [down]: width }),
        };
      }),
      norm: exact(`${names().norm}.weight`, [width]),
      output: settings.isTied ? undefined : vocabulary(`${names().output}.weight`, [vocabularySize, width]),
      frequencyFactors: ggufShapes?.has("rope_freqs.weight") ? exact("rope_freqs.weight", [headSize / 2]) : undefined,
    },
    "model.",
  );
  const rotation = { frequencyFactors: weights.frequencyFactors, ...settings.rotation };

  function hidden({ tokens, positions, attend, needed }: Chunk): Tensor {
    let x = weights.embedding.getRows(tokens);
    for (const [layer, { attentionNorm, qkv, out, mlpNorm, gateUp, down }] of weights.layers.entries()) {
      const [unrotated, values] = project(rmsNorm(x, { weight: attentionNorm, eps }), qkv)
        .reshape([-1, heads + 2 * kvHeads, headSize])
        .split([heads + kvHeads, kvHeads], 1);
      const [queries, keys] = rope(unrotated, positions.unsqueeze(-1), rotation).split([heads, kvHeads], 1);
      x = needed(layer, x).add(project(attend(layer, queries, keys, values), out));

      const [gate, up] = project(rmsNorm(x, { weight: mlpNorm, eps }), gateUp).split(inner, 1);
      x = x.add(project(gate.silu().mul(up), down));
    }
    return x;
  }

  function logits(x: Tensor): Tensor {
    return rmsNorm(x, { weight: weights.norm, eps }).linear(weights.output ?? weights.embedding);
  }

  return { vocabularySize, contextLength, cache: { layers, heads: kvHeads, headSize }, hidden, logits };
}

/** Linear layers that read one input, as a single layer with their outputs side by side. */
function projection({ hasBias }: Settings, inputs: number, outputs: Record<string, number>): Projection {
  const parts = Object.entries(outputs);
  const isBiased = Object.keys(outputs).some(hasBias);
  return {
    weights: new Stack(parts.map(([module, size]) => matrix(`${module}.weight`, [size, inputs]))),
    bias: isBiased ? joined(parts.map(([module, size]) => exact(`${module}.bias`, [size]))) : undefined,
  };
}

function project(x: Tensor, { weights, bias }: Loaded<Projection>): Tensor {
  const parts = weights.map((weight) => x.linear(weight));
  const whole = parts.length === 1 ? parts[0] : concat(parts, -1);
  return bias ? whole.add(bias) : whole;
}

function fromGguf(config: Config, shapes: Shapes): Settings {
  const width = config.count("embedding_length");
  const heads = config.count("attention.head_count");
  const headSize = config.count("attention.key_length", Math.floor(width / heads));
  for (const key of ["attention.value_length", "rope.dimension_count"]) config.choice(key, [headSize], headSize);
  config.choice("expert_count", [0], 0);
  config.choice("rope.scaling.attn_factor", [1], 1);
  const isScaled = config.choice("rope.scaling.type", ["none", "linear"], "linear") === "linear";
  // Early files have rope.scale_linear, and a factor of 0 stands for none.
  const factor = (isScaled && config.number("rope.scaling.factor", config.number("rope.scale_linear", 1))) || 1;
  return {
    vocabularySize: shapes.get("token_embd.weight")?.[0] ?? 0,
    contextLength: config.count("context_length"),
    layers: config.count("block_count"),
    width,
    inner: config.count("feed_forward_length"),
    heads,
    kvHeads: config.count("attention.head_count_kv", heads),
    headSize,
    eps: config.number("attention.layer_norm_rms_epsilon"),
    isTied: !shapes.has("output.weight"),
    // The rows of the query and key matrices are stored so that each rotated pair are neighbours.
    rotation: { base: config.number("rope.freq_base", 10_000), positionScale: 1 / factor, interleaved: true },
    hasBias: (module: string): boolean => shapes.has(`${module}.bias`),
  };
}

function fromTransformers(config: Config): Settings {
  const contextLength = config.count("max_position_embeddings", 2048);
  const width = config.count("hidden_size");
  const heads = config.count("num_attention_heads");
  const headSize = config.count("head_dim", Math.floor(width / heads));
  config.choice("hidden_act", ["silu", "swish"], "silu");
  return {
    vocabularySize: config.count("vocab_size"),
    contextLength,
    layers: config.count("num_hidden_layers"),
    width,
    inner: config.count("intermediate_size"),
    heads,
    kvHeads: config.count("num_key_value_heads", heads),
    headSize,
    eps: config.number("rms_norm_eps", 1e-6),
    isTied: config.flag("tie_word_embeddings", false),
    rotation: rotationOf(config, headSize, contextLength),
    hasBias: (module: string): boolean => config.flag(module.includes(".mlp.") ? "mlp_bias" : "attention_bias", false),
  };
}

function rotationOf(config: Config, headSize: number, context: number): RopeOptions {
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
