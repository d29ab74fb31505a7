// Llama and the models that share its layout, such as SmolLM2. Qwen2 adds biases, and Qwen3 normalises its heads.
import { concat, rmsNorm, rope, type Tensor } from "../../index.js";
import {
  type Checkpoint,
  type Chunk,
  type Config,
  type LanguageNetwork,
  type LinearOptions,
  type Name,
  readRope,
  type StoredLinear,
  stored,
} from "../architecture.js";

interface LlamaVariant {
  /** Whether transformers gives a bias to the layer with this name in GGUF. */
  hasBias(config: Config, ggufModule: string): boolean;
  readonly hasHeadNorms?: boolean;
  /** Whether GGUF files permute the rows of Q and K for interleaved RoPE. */
  readonly interleavesRope?: boolean;
  /** What transformers assumes where the config is silent. */
  readonly defaults: { readonly contextLength: number; readonly headSize?: number };
}

interface LlamaConfig {
  readonly vocabularySize: number;
  readonly contextLength: number;
  readonly layers: number;
  readonly width: number;
  readonly ffnWidth: number;
  readonly heads: number;
  readonly kvHeads: number;
  readonly headSize: number;
  readonly eps: number;
  readonly isTied: boolean;
  hasBias(ggufModule: string): boolean;
}

export function llama(checkpoint: Checkpoint): Promise<LanguageNetwork> {
  const hasBias = (config: Config, module: string): boolean =>
    config.flag(/ffn/.test(module) ? "mlp_bias" : "attention_bias", false);
  return decoder(checkpoint, { hasBias, interleavesRope: true, defaults: { contextLength: 2048 } });
}

export function qwen2(checkpoint: Checkpoint): Promise<LanguageNetwork> {
  const hasBias = (_config: Config, module: string): boolean => /attn_[qkv]$/.test(module);
  return decoder(checkpoint, { hasBias, defaults: { contextLength: 32_768 } });
}

export function qwen3(checkpoint: Checkpoint): Promise<LanguageNetwork> {
  const hasBias = (config: Config, module: string): boolean =>
    /attn/.test(module) && config.flag("attention_bias", false);
  return decoder(checkpoint, { hasBias, hasHeadNorms: true, defaults: { contextLength: 32_768, headSize: 128 } });
}

async function decoder(checkpoint: Checkpoint, variant: LlamaVariant): Promise<LanguageNetwork> {
  const { config, ggufShapes, load } = checkpoint;
  const settings = ggufShapes ? fromGguf(config, ggufShapes) : fromTransformers(config, variant);
  const { vocabularySize, contextLength, layers, width, ffnWidth, heads, kvHeads, headSize, eps, hasBias } = settings;
  config.check(heads % kvHeads === 0, `${heads} attention heads cannot share ${kvHeads} key-value heads evenly`);
  config.check(headSize % 2 === 0, `RoPE needs an even head size, not ${headSize}`);
  const scaling = readRope(checkpoint, settings);

  const permuted = variant.interleavesRope ? { ggufRow: (row: number): number => interleavedRow(row, headSize) } : {};
  const weights = await load(
    {
      embedding: stored.embedding(["model.embed_tokens", "token_embd"], [vocabularySize, width], {
        output: ["lm_head", "output"],
        tied: settings.isTied,
      }),
      layers: stored.layers(layers, (i) => {
        const name = (module: string, gguf: string): Name => [`model.layers.${i}.${module}`, `blk.${i}.${gguf}`];
        const linear = (module: string, gguf: string, shape: [number, number], options?: LinearOptions): StoredLinear =>
          stored.linear(name(module, gguf), shape, { bias: hasBias(`blk.${i}.${gguf}`), ...options });
        return {
          attentionNorm: stored.module(name("input_layernorm", "attn_norm"), [width]),
          qkv: stored.joined(
            linear("self_attn.q_proj", "attn_q", [heads * headSize, width], permuted),
            linear("self_attn.k_proj", "attn_k", [kvHeads * headSize, width], permuted),
            linear("self_attn.v_proj", "attn_v", [kvHeads * headSize, width]),
          ),
          headNorms: variant.hasHeadNorms
            ? ["q", "k"].map((of) => stored.module(name(`self_attn.${of}_norm`, `attn_${of}_norm`), [headSize]))
            : undefined,
          out: linear("self_attn.o_proj", "attn_output", [width, heads * headSize]),
          mlpNorm: stored.module(name("post_attention_layernorm", "ffn_norm"), [width]),
          gateUp: stored.joined(
            linear("mlp.gate_proj", "ffn_gate", [ffnWidth, width]),
            linear("mlp.up_proj", "ffn_up", [ffnWidth, width]),
          ),
          down: linear("mlp.down_proj", "ffn_down", [width, ffnWidth]),
        };
      }),
      norm: stored.module(["model.norm", "output_norm"], [width]),
      ropeFactors: ggufShapes?.has("rope_freqs.weight")
        ? stored.tensor("rope_freqs.weight", [headSize / 2])
        : undefined,
    },
    // A value head serves only reinforcement learning.
    { optionalPrefix: "model.", ignore: [/^v_head\./] },
  );
  const interleaved = Boolean(ggufShapes && variant.interleavesRope);
  const rotation = { frequencyFactors: weights.ropeFactors, interleaved, ...scaling };

  function logits({ tokens, positions, attend, needed }: Chunk): Tensor {
    let x = weights.embedding.embed(tokens);
    for (const [layer, { attentionNorm, qkv, headNorms, out, mlpNorm, gateUp, down }] of weights.layers.entries()) {
      let [qk, values] = qkv(rmsNorm(x, { weight: attentionNorm.weight, eps }))
        .reshape([-1, heads + 2 * kvHeads, headSize])
        .split([heads + kvHeads, kvHeads], 1);
      if (headNorms) {
        const parts = qk.split([heads, kvHeads], 1);
        qk = concat(
          parts.map((part, i) => rmsNorm(part, { weight: headNorms[i].weight, eps })),
          1,
        );
      }
      const [queries, keys] = rope(qk, positions.unsqueeze(-1), rotation).split([heads, kvHeads], 1);
      x = needed(layer, x).add(out(attend(layer, queries, keys, values)));

      const [gate, up] = gateUp(rmsNorm(x, { weight: mlpNorm.weight, eps })).split(ffnWidth, 1);
      x = x.add(down(gate.silu().mul(up)));
    }
    return weights.embedding.unembed(rmsNorm(x, { weight: weights.norm.weight, eps }));
  }

  return { vocabularySize, contextLength, cache: { layers, heads: kvHeads, headSize }, logits };
}

/** The first half of a head goes to its even rows, and the second to its odd ones. */
function interleavedRow(row: number, headSize: number): number {
  const [index, half] = [row % headSize, headSize / 2];
  return row - index + 2 * (index % half) + Math.floor(index / half);
}

function fromGguf(config: Config, shapes: ReadonlyMap<string, readonly number[]>): LlamaConfig {
  const width = config.count("embedding_length");
  const heads = config.count("attention.head_count");
  const headSize = config.count("attention.key_length", Math.floor(width / heads));
  config.choice("attention.value_length", [headSize], headSize);
  config.choice("expert_count", [0], 0);
  config.choice("hidden_activation", ["silu", "swish", "swiglu"], "silu");
  return {
    vocabularySize: shapes.get("token_embd.weight")?.[0] ?? 0,
    contextLength: config.count("context_length"),
    layers: config.count("block_count"),
    width,
    ffnWidth: config.count("feed_forward_length"),
    heads,
    kvHeads: config.count("attention.head_count_kv", heads),
    headSize,
    eps: config.number("attention.layer_norm_rms_epsilon"),
    isTied: !shapes.has("output.weight"),
    hasBias: (module: string): boolean => shapes.has(`${module}.bias`),
  };
}

function fromTransformers(config: Config, { hasBias, defaults }: LlamaVariant): LlamaConfig {
  const width = config.count("hidden_size");
  const heads = config.count("num_attention_heads");
  config.choice("hidden_act", ["silu", "swish"], "silu");
  config.choice("use_sliding_window", [false], false);
  // pretraining_tp only regroups the same sums, and is ignored.
  return {
    vocabularySize: config.count("vocab_size"),
    contextLength: config.count("max_position_embeddings", defaults.contextLength),
    layers: config.count("num_hidden_layers"),
    width,
    ffnWidth: config.count("intermediate_size"),
    heads,
    kvHeads: config.count("num_key_value_heads", heads),
    headSize: config.count("head_dim", defaults.headSize ?? Math.floor(width / heads)),
    eps: config.number("rms_norm_eps", 1e-6),
    isTied: config.flag("tie_word_embeddings", false),
    hasBias: (module: string): boolean => hasBias(config, module),
  };
}
