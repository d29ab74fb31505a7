// GPT-2, and its smaller and larger relatives such as DistilGPT2.
import { layerNorm, type Tensor } from "../../index.js";
import type { Chunk, LoadWeights, Network } from "../architecture.js";
import type { Config } from "../config.js";
import { exact, matrix, transposed, vocabulary, type Weight } from "../weights/declare.js";

export async function gpt2(config: Config, load: LoadWeights): Promise<Network> {
  const vocabularySize = config.count("vocab_size", 50_257);
  const contextLength = config.count("n_positions", 1024);
  const layers = config.count("n_layer", 12);
  const width = config.count("n_embd", 768);
  const inner = config.count("n_inner", 4 * width);
  const heads = config.count("n_head", 12);
  const headSize = width / heads;
  const eps = config.number("layer_norm_epsilon", 1e-5);
  const isTied = config.flag("tie_word_embeddings", true);
  const activation = config.choice("activation_function", ["gelu_new", "gelu_pytorch_tanh", "gelu"], "gelu_new");
  const approximate = activation === "gelu" ? "none" : "tanh";
  config.choice("scale_attn_weights", [true], true);
  config.choice("scale_attn_by_inverse_layer_idx", [false], false);
  config.check(Number.isInteger(headSize), `a width of ${width} cannot be split into ${heads} heads`);

  const weights = await load(
    {
      embedding: vocabulary("transformer.wte.weight", [vocabularySize, width]),
      positions: exact("transformer.wpe.weight", [contextLength, width]),
      layers: Array.from({ length: layers }, (_, layer) => {
        const at = `transformer.h.${layer}`;
        return {
          attentionNorm: norm(`${at}.ln_1`, width),
          qkv: projection(`${at}.attn.c_attn`, width, 3 * width),
          out: projection(`${at}.attn.c_proj`, width, width),
          mlpNorm: norm(`${at}.ln_2`, width),
          up: projection(`${at}.mlp.c_fc`, width, inner),
          down: projection(`${at}.mlp.c_proj`, inner, width),
        };
      }),
      norm: norm("transformer.ln_f", width),
      output: isTied ? undefined : vocabulary("lm_head.weight", [vocabularySize, width]),
    },
    "transformer.",
  );

  function hidden({ tokens, positions, attend }: Chunk): Tensor {
    let x = weights.embedding.getRows(tokens).add(weights.positions.getRows(positions));
    for (const [layer, { attentionNorm, qkv, out, mlpNorm, up, down }] of weights.layers.entries()) {
      const [queries, keys, values] = layerNorm(x, { ...attentionNorm, eps })
        .linear(qkv.weight, qkv.bias)
        .reshape([-1, 3 * heads, headSize])
        .split(heads, 1);
      x = x.add(attend(layer, queries, keys, values).linear(out.weight, out.bias));

      const expanded = layerNorm(x, { ...mlpNorm, eps }).linear(up.weight, up.bias);
      x = x.add(expanded.gelu({ approximate }).linear(down.weight, down.bias));
    }
    return x;
  }

  function logits(x: Tensor): Tensor {
    return layerNorm(x, { ...weights.norm, eps }).linear(weights.output ?? weights.embedding);
  }

  return { vocabularySize, contextLength, cache: { layers, heads, headSize }, hidden, logits };
}

function norm(module: string, width: number): { weight: Weight; bias: Weight } {
  return { weight: exact(`${module}.weight`, [width]), bias: exact(`${module}.bias`, [width]) };
}

/** GPT-2 stores its matrices as `[inputs, outputs]`, and `linear` takes them the other way round. */
function projection(module: string, inputs: number, outputs: number): { weight: Weight; bias: Weight } {
  return {
    weight: transposed(matrix(`${module}.weight`, [inputs, outputs])),
    bias: exact(`${module}.bias`, [outputs]),
  };
}
