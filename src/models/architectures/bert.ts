// BERT's encoder, which sentence-embedding models such as MiniLM, E5 and BGE are built on.
import { attention, layerNorm, type Tensor } from "../../index.js";
import { type Checkpoint, type Config, type EmbeddingNetwork, type Name, stored } from "../architecture.js";

interface BertConfig {
  readonly vocabularySize: number;
  readonly contextLength: number;
  readonly segments: number;
  readonly layers: number;
  readonly width: number;
  readonly ffnWidth: number;
  readonly heads: number;
  readonly eps: number;
  readonly approximate: "none" | "tanh";
}

export async function bert({ config, ggufShapes, load }: Checkpoint): Promise<EmbeddingNetwork> {
  const settings = ggufShapes ? fromGguf(config, ggufShapes) : fromTransformers(config);
  const { vocabularySize, contextLength, segments, layers, width, ffnWidth, heads, eps, approximate } = settings;
  config.check(width % heads === 0, `a width of ${width} cannot be split into ${heads} heads`);

  const biased = { bias: true };
  const embedding = (module: string, gguf: string): Name => [`bert.embeddings.${module}`, gguf];
  const weights = await load(
    {
      words: stored.vocabulary(embedding("word_embeddings", "token_embd"), [vocabularySize, width]),
      positions: stored.module(embedding("position_embeddings", "position_embd"), [contextLength, width]),
      segments: stored.module(embedding("token_type_embeddings", "token_types"), [segments, width]),
      norm: stored.module(embedding("LayerNorm", "token_embd_norm"), [width], biased),
      layers: stored.layers(layers, (i) => {
        const name = (module: string, gguf: string): Name => [`bert.encoder.layer.${i}.${module}`, `blk.${i}.${gguf}`];
        return {
          qkv: stored.joined(
            stored.linear(name("attention.self.query", "attn_q"), [width, width], biased),
            stored.linear(name("attention.self.key", "attn_k"), [width, width], biased),
            stored.linear(name("attention.self.value", "attn_v"), [width, width], biased),
          ),
          out: stored.linear(name("attention.output.dense", "attn_output"), [width, width], biased),
          attentionNorm: stored.module(name("attention.output.LayerNorm", "attn_output_norm"), [width], biased),
          up: stored.linear(name("intermediate.dense", "ffn_up"), [ffnWidth, width], biased),
          down: stored.linear(name("output.dense", "ffn_down"), [width, ffnWidth], biased),
          mlpNorm: stored.module(name("output.LayerNorm", "layer_output_norm"), [width], biased),
        };
      }),
    },
    // The pooler and the pre-training heads do not affect the hidden states.
    { optionalPrefix: "bert.", ignore: [/^(bert\.)?pooler\./, /^cls\.(predictions|seq_relationship)\./] },
  );

  function hidden({ tokens, lengths }: { tokens: Tensor; lengths: Tensor }): Tensor {
    const [texts, length] = tokens.shape;
    const embedded = weights.words.getRows(tokens).add(weights.positions.weight.slice(0, 0, length));
    let x = layerNorm(embedded.add(weights.segments.weight.select(0, 0)), { ...weights.norm, eps });
    for (const { qkv, out, attentionNorm, up, down, mlpNorm } of weights.layers) {
      const [queries, keys, values] = qkv(x)
        .reshape([texts, length, 3 * heads, width / heads])
        .transpose(1, 2)
        .split(heads, 1);
      const attended = attention(queries, keys, values, { length: lengths }).transpose(1, 2).flatten(2);
      x = layerNorm(x.add(out(attended)), { ...attentionNorm, eps });
      x = layerNorm(x.add(down(up(x).gelu({ approximate }))), { ...mlpNorm, eps });
    }
    return x;
  }

  return { vocabularySize, contextLength, width, hidden };
}

function fromGguf(config: Config, shapes: ReadonlyMap<string, readonly number[]>): BertConfig {
  const [width, heads] = [config.count("embedding_length"), config.count("attention.head_count")];
  config.choice("attention.causal", [false], false);
  config.choice("attention.head_count_kv", [heads], heads);
  for (const of of ["key", "value"]) config.choice(`attention.${of}_length`, [width / heads], width / heads);
  config.choice("embedding_length_out", [width, 0], width);
  return {
    vocabularySize: shapes.get("token_embd.weight")?.[0] ?? 0,
    contextLength: config.count("context_length"),
    segments: shapes.get("token_types.weight")?.[0] ?? 2,
    layers: config.count("block_count"),
    width,
    ffnWidth: config.count("feed_forward_length"),
    heads,
    eps: config.number("attention.layer_norm_epsilon"),
    approximate: approximationIn(config, "hidden_activation"),
  };
}

function fromTransformers(config: Config): BertConfig {
  config.choice("position_embedding_type", ["absolute"], "absolute");
  for (const key of ["is_decoder", "is_causal"]) config.choice(key, [false], false);
  return {
    vocabularySize: config.count("vocab_size", 30_522),
    contextLength: config.count("max_position_embeddings", 512),
    segments: config.count("type_vocab_size", 2),
    layers: config.count("num_hidden_layers", 12),
    width: config.count("hidden_size", 768),
    ffnWidth: config.count("intermediate_size", 3072),
    heads: config.count("num_attention_heads", 12),
    eps: config.number("layer_norm_eps", 1e-12),
    approximate: approximationIn(config, "hidden_act"),
  };
}

function approximationIn(config: Config, key: string): BertConfig["approximate"] {
  return config.choice(key, ["gelu", "gelu_new", "gelu_pytorch_tanh"], "gelu") === "gelu" ? "none" : "tanh";
}
