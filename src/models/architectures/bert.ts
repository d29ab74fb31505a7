// BERT's encoder, which sentence-embedding models such as MiniLM, E5 and BGE are built on.
import { attention, layerNorm, type Tensor } from "../../index.js";
import { type Checkpoint, type EmbeddingNetwork, type Name, stored } from "../architecture.js";
import { readVocabularySize } from "../blocks/index.js";

export async function bert(checkpoint: Checkpoint): Promise<EmbeddingNetwork> {
  const { config, ggufShapes, load } = checkpoint;
  const json = config.transformers;
  const vocabularySize = readVocabularySize(checkpoint, 30_522);
  const contextLength = config.count(["max_position_embeddings", "context_length"], { transformers: 512 });
  const segments = json.count("type_vocab_size", ggufShapes?.get("token_types.weight")?.[0] ?? 2);
  const layers = config.count(["num_hidden_layers", "block_count"], { transformers: 12 });
  const width = config.count(["hidden_size", "embedding_length"], { transformers: 768 });
  const ffnWidth = config.count(["intermediate_size", "feed_forward_length"], { transformers: 3072 });
  const heads = config.count(["num_attention_heads", "attention.head_count"], { transformers: 12 });
  const eps = config.number(["layer_norm_eps", "attention.layer_norm_epsilon"], { transformers: 1e-12 });
  const activation = config.choice(
    ["hidden_act", "hidden_activation"],
    ["gelu", "gelu_new", "gelu_pytorch_tanh"],
    "gelu",
  );
  const approximate = activation === "gelu" ? "none" : "tanh";
  json.choice("position_embedding_type", ["absolute"], "absolute");
  for (const key of ["is_decoder", "is_causal"]) json.choice(key, [false], false);
  if (config.isGguf) config.choice("embedding_length_out", [width, 0], width);
  config.inGguf({ "attention.causal": false, "attention.head_count_kv": heads });
  config.inGguf({ "attention.key_length": width / heads, "attention.value_length": width / heads });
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
