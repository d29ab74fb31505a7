// ModernBERT: a pre-norm encoder with RoPE and GeGLU, in which most layers attend within a window.
import { rope, type Tensor } from "../../index.js";
import { type Config, type Linear, type Name, type Stored, stored, type TextBatch } from "../architecture.js";
import {
  ACTIVATIONS,
  attendInBatch,
  checkEncoderAttention,
  type EncoderDeclaration,
  type EncoderLayer,
  encoderArchitecture,
  headLinear,
  inSequence,
  neededTokens,
  readActivation,
  readVocabularySize,
  runEncoderLayers,
  storedLayerNorm,
  type TextHead,
} from "../blocks/index.js";

const PATTERN = "attention.sliding_window_pattern";
/** Indexed by llama.cpp's pooling type. */
const POOLINGS = [undefined, "mean", "cls"] as const;

export const modernBert = encoderArchitecture((checkpoint): EncoderDeclaration => {
  const { config, ggufShapes } = checkpoint;
  const json = config.transformers;
  const vocabularySize = readVocabularySize(checkpoint, 50_368);
  const contextLength = config.count(["max_position_embeddings", "context_length"], { transformers: 8192 });
  const layers = config.count(["num_hidden_layers", "block_count"], { transformers: 22 });
  const width = config.count(["hidden_size", "embedding_length"], { transformers: 768 });
  const ffnWidth = config.count(["intermediate_size", "feed_forward_length"], { transformers: 1152 });
  const heads = config.count(["num_attention_heads", "attention.head_count"], { transformers: 12 });
  // llama.cpp's converter takes `norm_eps` for an RMS norm's, and the other key from one that transformers ignores.
  const isMisnamed = config.isGguf && config.has("attention.layer_norm_rms_epsilon");
  const epsKey = `attention.layer_norm_${isMisnamed ? "rms_" : ""}epsilon`;
  const eps = config.number(["norm_eps", epsKey], { transformers: 1e-5 });
  const activation = readActivation(config, "hidden_activation", ["gelu", "silu", "swish"]);
  checkEncoderAttention(config, width, heads);
  // The span counts both sides of a token, and `sliding_window`, which transformers lets override it, counts one.
  const spanInJson = (): number =>
    json.has("sliding_window") ? 2 * json.count("sliding_window") : json.count("local_attention", 128);
  const span = config.integer([spanInJson, "attention.sliding_window"], 0);
  const isLocal = readPattern(config, layers);
  const globalBase = readBase(config, "full_attention", ["global_rope_theta", "rope.freq_base"], 160_000);
  const localBase = readBase(config, "sliding_attention", ["local_rope_theta", "rope.freq_base_swa"], 10_000);
  config.inGguf({ "rope.scaling.type": "none", "rope.dimension_count": width / heads });

  function hasBias(key: string, name: Name): boolean {
    const bias = ggufShapes?.has(`${name[1]}.bias`) ?? json.flag(key, false);
    if (bias) config.unlikeLlamaCpp("has no biases in ModernBERT, and will not load the file");
    return bias;
  }
  const norm = (name: Name): Stored<Linear> => storedLayerNorm(name, width, { eps, bias: hasBias("norm_bias", name) });

  function layer(i: number): Stored<EncoderLayer> {
    const name = (module: string, gguf: string): Name => [`model.layers.${i}.${module}`, `blk.${i}.${gguf}`];
    const linear = (own: Name, shape: readonly [number, number], key: string): Stored<Linear> =>
      stored.linear(own, shape, { bias: hasBias(key, own) });
    const weights = {
      // The first layer reads the embeddings' norm.
      attentionNorm: i === 0 ? inSequence([]) : norm(name("attn_norm", "attn_norm")),
      qkv: linear(name("attn.Wqkv", "attn_qkv"), [3 * width, width], "attention_bias"),
      out: linear(name("attn.Wo", "attn_output"), [width, width], "attention_bias"),
      mlpNorm: norm(name("mlp_norm", "ffn_norm")),
      gateUp: linear(name("mlp.Wi", "ffn_up"), [2 * ffnWidth, width], "mlp_bias"),
      down: linear(name("mlp.Wo", "ffn_down"), [width, ffnWidth], "mlp_bias"),
    };
    const window = span > 0 && isLocal(i) ? Math.floor(span / 2) + 1 : undefined;
    const base = window === undefined ? globalBase : localBase;
    const rotate = (x: Tensor, positions: Tensor): Tensor => rope(x, positions.unsqueeze(-1), { base });
    return stored.block(weights, ({ attentionNorm, qkv, out, mlpNorm, gateUp, down }) => (x, batch) => {
      x = neededTokens(x, batch).add(out(attendInBatch(qkv(attentionNorm(x)), batch, { heads, rotate, window })));
      const [gate, up] = gateUp(mlpNorm(x)).split(ffnWidth, -1);
      return x.add(down(activation(gate).mul(up)));
    });
  }

  const hidden = stored.block(
    {
      words: stored.vocabulary(["model.embeddings.tok_embeddings", "token_embd"], [vocabularySize, width]),
      firstNorm: norm(["model.embeddings.norm", "token_embd_norm"]),
      stack: stored.layers(layers, layer),
      lastNorm: norm(["model.final_norm", "output_norm"]),
    },
    ({ words, firstNorm, stack, lastNorm }) =>
      (batch: TextBatch): Tensor =>
        lastNorm(runEncoderLayers(stack, firstNorm(words.getRows(batch.tokens)), batch)),
  );

  function head(labels: number): Stored<Linear> {
    const kind = config.choice(["classifier_activation", "classifier.activation"], ["gelu", "silu", "tanh"], "gelu");
    const dense: Name = ["head.dense", "cls"];
    return inSequence([
      headLinear(dense, [width, width], { bias: hasBias("classifier_bias", dense), activation: ACTIVATIONS[kind] }),
      norm(["head.norm", "cls.norm"]),
      headLinear(["classifier", "cls.output"], [labels, width]),
    ]);
  }
  function textHead(labels: number): TextHead {
    const inJson = (): 1 | 2 => (json.choice("classifier_pooling", ["cls", "mean"], "cls") === "mean" ? 1 : 2);
    return { pooling: POOLINGS[config.choice([inJson, "classifier.pooling_type"], [1, 2], 1)], head: head(labels) };
  }
  // The head for masked words. llama.cpp's converter keeps its first half, as `cls`.
  const ignore = [/^(head|decoder)\./, /^cls\.(norm\.)?(weight|bias)$/];
  return { vocabularySize, contextLength, width, prefix: "model.", ignore, hidden, textHead, tokenHead: head };
});

/** Which layers have a window. Both formats give a period, which starts with a global layer, or a list. */
function readPattern(config: Config, layers: number): (layer: number) => boolean {
  function inJson(): number | boolean[] {
    const json = config.transformers;
    if (!json.has("layer_types")) return json.count("global_attn_every_n_layers", 3);
    const types = json.texts("layer_types");
    const areKnown = types.every((type) => type === "full_attention" || type === "sliding_attention");
    json.check(
      areKnown && types.length >= layers,
      `"layer_types" must give full or sliding attention for ${layers} layers`,
    );
    const local = types.slice(0, layers).map((type) => type === "sliding_attention");
    // Older builds of llama.cpp read only a period.
    const period = local.includes(false, 1) ? local.indexOf(false, 1) : layers;
    return local.every((isLocal, i) => isLocal === i % period > 0) ? period : local;
  }
  const pattern = config.perLayer<number | boolean>([inJson, PATTERN], layers, 3);
  // To llama.cpp, a period of 0 means that no layer is global.
  return (i) => (typeof pattern[i] === "boolean" ? pattern[i] : pattern[i] === 0 || i % pattern[i] > 0);
}

function readBase(config: Config, type: string, [older, gguf]: readonly [string, string], usual: number): number {
  const json = config.transformers;
  const own = json.section("rope_parameters").section(type);
  for (const settings of [own, json.section("rope_scaling")]) {
    for (const key of ["rope_type", "type"]) settings.choice(key, ["default"], "default");
  }
  return config.number([() => own.number("rope_theta", json.number(older, usual)), gguf], 10_000);
}
