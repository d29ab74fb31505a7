// GPT-2, and its smaller and larger relatives such as DistilGPT2.
import { concat, layerNorm, type Tensor } from "../../index.js";
import type { Checkpoint, Chunk, Network, Shapes } from "../architecture.js";
import type { Config } from "../config.js";
import { exact, matrix, moduleNames, transposed, vocabulary, type Weight } from "../weights/declare.js";

/** Each module's name in transformers and in GGUF. `#` is the layer's number. */
const NAMES = {
  embedding: ["transformer.wte", "token_embd"],
  positions: ["transformer.wpe", "position_embd"],
  attentionNorm: ["transformer.h.#.ln_1", "blk.#.attn_norm"],
  qkv: ["transformer.h.#.attn.c_attn", "blk.#.attn_qkv"],
  out: ["transformer.h.#.attn.c_proj", "blk.#.attn_output"],
  mlpNorm: ["transformer.h.#.ln_2", "blk.#.ffn_norm"],
  up: ["transformer.h.#.mlp.c_fc", "blk.#.ffn_up"],
  down: ["transformer.h.#.mlp.c_proj", "blk.#.ffn_down"],
  norm: ["transformer.ln_f", "output_norm"],
  output: ["lm_head", "output"],
} as const;

interface Settings {
  readonly vocabularySize: number;
  readonly contextLength: number;
  readonly layers: number;
  readonly width: number;
  readonly inner: number;
  readonly heads: number;
  readonly eps: number;
  readonly isTied: boolean;
  readonly approximate: "none" | "tanh";
}

export async function gpt2({ config, ggufShapes, load }: Checkpoint): Promise<Network> {
  const settings = ggufShapes ? fromGguf(config, ggufShapes) : fromTransformers(config);
  const { vocabularySize, contextLength, layers, width, inner, heads, eps, isTied, approximate } = settings;
  const headSize = width / heads;
  config.check(Number.isInteger(headSize), `a width of ${width} cannot be split into ${heads} heads`);

  const names = moduleNames(NAMES, ggufShapes !== undefined);
  const projection = (module: string, inputs: number, outputs: number): { weight: Weight; bias: Weight } => ({
    // transformers stores GPT-2's matrices as `[inputs, outputs]`, and `linear` takes them the other way round.
    weight: ggufShapes
      ? matrix(`${module}.weight`, [outputs, inputs])
      : transposed(matrix(`${module}.weight`, [inputs, outputs])),
    bias: exact(`${module}.bias`, [outputs]),
  });
  const weights = await load(
    {
      embedding: vocabulary(`${names().embedding}.weight`, [vocabularySize, width]),
      positions: exact(`${names().positions}.weight`, [contextLength, width]),
      layers: Array.from({ length: layers }, (_, layer) => {
        const { attentionNorm, qkv, out, mlpNorm, up, down } = names(layer);
        return {
          attentionNorm: norm(attentionNorm, width),
          qkv: projection(qkv, width, 3 * width),
          out: projection(out, width, width),
          mlpNorm: norm(mlpNorm, width),
          up: projection(up, width, inner),
          down: projection(down, inner, width),
        };
      }),
      norm: norm(names().norm, width),
      output: isTied ? undefined : vocabulary(`${names().output}.weight`, [vocabularySize, width]),
    },
    "transformer.",
  );

  function hidden({ tokens, positions, attend, needed }: Chunk): Tensor {
    let x = weights.embedding.getRows(tokens).add(weights.positions.getRows(positions));
    for (const [layer, { attentionNorm, qkv, out, mlpNorm, up, down }] of weights.layers.entries()) {
      const [queries, keys, values] = layerNorm(x, { ...attentionNorm, eps })
        .linear(qkv.weight, qkv.bias)
        .reshape([-1, 3 * heads, headSize])
        .split(heads, 1);
      x = needed(layer, x).add(attend(layer, queries, keys, values).linear(out.weight, out.bias));

      const expanded = layerNorm(x, { ...mlpNorm, eps }).linear(up.weight, up.bias);
      x = x.add(expanded.gelu({ approximate }).linear(down.weight, down.bias));
    }
    return x;
  }

  function logits(x: Tensor): Tensor {
    const normed = layerNorm(x, { ...weights.norm, eps });
    const output = weights.output ?? weights.embedding;
    return ["f32", "f16", "bf16"].includes(output.dtype) ? normed.linear(output) : linearWithOutliers(normed, output);
  }

  return { vocabularySize, contextLength, cache: { layers, heads, headSize }, hidden, logits };
}

function norm(module: string, width: number): { weight: Weight; bias: Weight } {
  return { weight: exact(`${module}.weight`, [width]), bias: exact(`${module}.bias`, [width]) };
}

/**
 * A quantised product rounds each block of its input to 8 bits. A few of GPT-2's last activations are hundreds of times
 * the others, and would round them to nothing, so the large and the small go through as separate rows.
 */
function linearWithOutliers(x: Tensor, weight: Tensor): Tensor {
  const squares = x.mul(x);
  const large = x.mul(squares.gt(squares.mean(-1).unsqueeze(-1)));
  const [first, second] = concat([large, x.sub(large)])
    .linear(weight)
    .split(x.shape[0], 0);
  return first.add(second);
}

function fromGguf(config: Config, shapes: Shapes): Settings {
  return {
    vocabularySize: shapes.get("token_embd.weight")?.[0] ?? 0,
    contextLength: config.count("context_length"),
    layers: config.count("block_count"),
    width: config.count("embedding_length"),
    inner: config.count("feed_forward_length"),
    heads: config.count("attention.head_count"),
    eps: config.number("attention.layer_norm_epsilon"),
    isTied: !shapes.has("output.weight"),
    approximate: "tanh",
  };
}

function fromTransformers(config: Config): Settings {
  const width = config.count("n_embd", 768);
  const activation = config.choice("activation_function", ["gelu_new", "gelu_pytorch_tanh", "gelu"], "gelu_new");
  config.choice("scale_attn_weights", [true], true);
  config.choice("scale_attn_by_inverse_layer_idx", [false], false);
  return {
    vocabularySize: config.count("vocab_size", 50_257),
    contextLength: config.count("n_positions", 1024),
    layers: config.count("n_layer", 12),
    width,
    inner: config.count("n_inner", 4 * width),
    heads: config.count("n_head", 12),
    eps: config.number("layer_norm_epsilon", 1e-5),
    isTied: config.flag("tie_word_embeddings", true),
    approximate: activation === "gelu" ? "none" : "tanh",
  };
}
