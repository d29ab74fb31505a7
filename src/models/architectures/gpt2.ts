// GPT-2, and its smaller and larger relatives such as DistilGPT2.
import { concat, layerNorm, type Tensor } from "../../index.js";
import {
  type Checkpoint,
  type Chunk,
  type LanguageNetwork,
  type Name,
  stored,
  type TokenEmbedding,
} from "../architecture.js";
import { readVocabularySize, ungroupedHeadSize } from "../blocks/index.js";

export async function gpt2(checkpoint: Checkpoint): Promise<LanguageNetwork> {
  const { config, ggufShapes, load } = checkpoint;
  const json = config.transformers;
  // transformers takes the names that other models use too, and prefers them.
  const size = (usual: string, own: string, gguf: string, fallback: number): number =>
    config.count([json.has(usual) ? usual : own, gguf], { transformers: fallback });
  const vocabularySize = readVocabularySize(checkpoint, 50_257);
  const contextLength = size("max_position_embeddings", "n_positions", "context_length", 1024);
  const layers = size("num_hidden_layers", "n_layer", "block_count", 12);
  const width = size("hidden_size", "n_embd", "embedding_length", 768);
  const heads = size("num_attention_heads", "n_head", "attention.head_count", 12);
  const ffnWidth = config.count(["n_inner", "feed_forward_length"], { transformers: 4 * width });
  const eps = config.number(["layer_norm_epsilon", "attention.layer_norm_epsilon"], { transformers: 1e-5 });
  const isTied = json.flag("tie_word_embeddings", !ggufShapes?.has("output.weight"));
  const tanhForms = ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"];
  const isExact = !tanhForms.includes(json.choice("activation_function", [...tanhForms, "gelu"], "gelu_new"));
  const approximate = isExact ? "none" : "tanh";
  if (isExact) config.fixedInGguf("activation_function", "gelu", "gelu_new");
  if (config.isGguf) config.choice("hidden_activation", ["gelu", "gelu_new", "gelu_pytorch_tanh"], "gelu");
  // reorder_and_upcast_attn is ignored, since attention is in f32 anyway.
  json.choice("scale_attn_weights", [true], true);
  json.choice("scale_attn_by_inverse_layer_idx", [false], false);
  const headSize = ungroupedHeadSize(config, width, heads);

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
