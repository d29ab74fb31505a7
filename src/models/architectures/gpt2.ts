// GPT-2, and its smaller and larger relatives such as DistilGPT2.
import { concat, layerNorm, type Tensor } from "../../index.js";
import {
  type Checkpoint,
  type Chunk,
  type Config,
  type LanguageNetwork,
  type Name,
  stored,
  type TokenEmbedding,
} from "../architecture.js";

interface Gpt2Config {
  readonly vocabularySize: number;
  readonly contextLength: number;
  readonly layers: number;
  readonly width: number;
  readonly ffnWidth: number;
  readonly heads: number;
  readonly eps: number;
  readonly isTied: boolean;
  readonly approximate: "none" | "tanh";
}

export async function gpt2({ config, ggufShapes, load }: Checkpoint): Promise<LanguageNetwork> {
  const settings = ggufShapes ? fromGguf(config, ggufShapes) : fromTransformers(config);
  const { vocabularySize, contextLength, layers, width, ffnWidth, heads, eps, isTied, approximate } = settings;
  const headSize = width / heads;
  config.check(Number.isInteger(headSize), `a width of ${width} cannot be split into ${heads} heads`);

  const [norm, linear] = [{ bias: true }, { bias: true, transposed: true }];
  const weights = await load(
    {
      embedding: stored.embedding(["transformer.wte", "token_embd"], [vocabularySize, width], {
        output: ["lm_head", "output"],
        tied: isTied,
      }),
      positions: stored.tensor(["transformer.wpe.weight", "position_embd.weight"], [contextLength, width]),
      layers: stored.layers(layers, (i) => {
        const name = (module: string, gguf: string): Name => [`transformer.h.${i}.${module}`, `blk.${i}.${gguf}`];
        return {
          attentionNorm: stored.module(name("ln_1", "attn_norm"), [width], norm),
          qkv: stored.linear(name("attn.c_attn", "attn_qkv"), [3 * width, width], linear),
          out: stored.linear(name("attn.c_proj", "attn_output"), [width, width], linear),
          mlpNorm: stored.module(name("ln_2", "ffn_norm"), [width], norm),
          up: stored.linear(name("mlp.c_fc", "ffn_up"), [ffnWidth, width], linear),
          down: stored.linear(name("mlp.c_proj", "ffn_down"), [width, ffnWidth], linear),
        };
      }),
      norm: stored.module(["transformer.ln_f", "output_norm"], [width], norm),
    },
    // These heads stand beside the output layer, and serve only training.
    { optionalPrefix: "transformer.", ignore: [/^(v_head|multiple_choice_head)\./] },
  );

  function logits({ tokens, positions, attend, needed }: Chunk): Tensor {
    let x = weights.embedding.embed(tokens).add(weights.positions.getRows(positions));
    for (const [layer, { attentionNorm, qkv, out, mlpNorm, up, down }] of weights.layers.entries()) {
      const [queries, keys, values] = qkv(layerNorm(x, { ...attentionNorm, eps }))
        .reshape([-1, 3 * heads, headSize])
        .split(heads, 1);
      x = needed(layer, x).add(out(attend(layer, queries, keys, values)));
      x = x.add(down(up(layerNorm(x, { ...mlpNorm, eps })).gelu({ approximate })));
    }
    const normed = layerNorm(x, { ...weights.norm, eps });
    const { unembed, outputDtype } = weights.embedding;
    return ["f32", "f16", "bf16"].includes(outputDtype) ? unembed(normed) : unembedWithOutliers(normed, unembed);
  }

  return { vocabularySize, contextLength, cache: { layers, heads, headSize }, logits };
}

/**
 * A quantised matmul quantises each block of its activations to 8 bits. GPT-2's final activations have outliers,
 * hundreds of times the others, which would then round to zero. So the outliers and the rest go through as separate
 * rows.
 */
function unembedWithOutliers(x: Tensor, unembed: TokenEmbedding["unembed"]): Tensor {
  const squares = x.mul(x);
  const large = x.mul(squares.gt(squares.mean(-1).unsqueeze(-1)));
  const [first, second] = unembed(concat([large, x.sub(large)])).split(x.shape[0], 0);
  return first.add(second);
}

function fromGguf(config: Config, shapes: ReadonlyMap<string, readonly number[]>): Gpt2Config {
  const [width, heads] = [config.count("embedding_length"), config.count("attention.head_count")];
  config.choice("attention.head_count_kv", [heads], heads);
  for (const of of ["key", "value"]) config.choice(`attention.${of}_length`, [width / heads], width / heads);
  config.choice("hidden_activation", ["gelu", "gelu_new", "gelu_pytorch_tanh"], "gelu");
  return {
    vocabularySize: shapes.get("token_embd.weight")?.[0] ?? 0,
    contextLength: config.count("context_length"),
    layers: config.count("block_count"),
    width,
    ffnWidth: config.count("feed_forward_length"),
    heads,
    eps: config.number("attention.layer_norm_epsilon"),
    isTied: !shapes.has("output.weight"),
    approximate: "tanh",
  };
}

function fromTransformers(config: Config): Gpt2Config {
  // transformers takes the names that other models use too, and prefers them.
  const width = config.count("hidden_size", config.count("n_embd", 768));
  const activations = ["gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"];
  const activation = config.choice("activation_function", activations, "gelu_new");
  config.choice("scale_attn_weights", [true], true);
  config.choice("scale_attn_by_inverse_layer_idx", [false], false);
  // reorder_and_upcast_attn is ignored, since attention is in f32 anyway.
  return {
    vocabularySize: config.count("vocab_size", 50_257),
    contextLength: config.count("max_position_embeddings", config.count("n_positions", 1024)),
    layers: config.count("num_hidden_layers", config.count("n_layer", 12)),
    width,
    ffnWidth: config.count("n_inner", 4 * width),
    heads: config.count("num_attention_heads", config.count("n_head", 12)),
    eps: config.number("layer_norm_epsilon", 1e-5),
    isTied: config.flag("tie_word_embeddings", true),
    approximate: activation === "gelu" ? "none" : "tanh",
  };
}
