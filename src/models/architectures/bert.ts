// BERT, and the encoders that differ from it in little but names: DistilBERT, RoBERTa (with XLM-R and CamemBERT) and
// MPNet. llama.cpp stores all but MPNet as `bert`.
import { arange, GgmlError, type Tensor, tensor } from "../../index.js";
import {
  type Checkpoint,
  type Config,
  type Linear,
  type Name,
  type Stored,
  stored,
  type TextBatch,
} from "../architecture.js";
import {
  ACTIVATIONS,
  attendInBatch,
  checkEncoderAttention,
  type EncoderDeclaration,
  encoderArchitecture,
  headLinear,
  inSequence,
  neededTokens,
  readActivation,
  readVocabularySize,
  runEncoderLayers,
  storedLayerNorm,
  type TextHead,
  typeRows,
} from "../blocks/index.js";

/** BERT's conventions in a folder, which each relative changes in part. */
const BERT = {
  prefix: "bert.",
  vocabularySize: 30_522,
  layers: 12,
  keys: {
    layers: "num_hidden_layers",
    width: "hidden_size",
    heads: "num_attention_heads",
    ffnWidth: "intermediate_size",
    activation: "hidden_act",
    eps: "layer_norm_eps" as string | (() => number),
  },
  /** The first token's row in the table of positions. GGUF files start there. */
  firstPosition: (_json: Config): number => 0,
  hasTypes: true,
  hasRelativeBias: false,
  stack: "encoder.layer",
  modules: {
    attn_q: "attention.self.query",
    attn_k: "attention.self.key",
    attn_v: "attention.self.value",
    attn_output: "attention.output.dense",
    attn_output_norm: "attention.output.LayerNorm",
    ffn_up: "intermediate.dense",
    ffn_down: "output.dense",
    layer_output_norm: "output.LayerNorm",
  },
  textHead: { dense: "bert.pooler.dense", activation: "tanh" as "tanh" | "relu", output: "classifier" },
};

const DISTILBERT: typeof BERT = {
  ...BERT,
  prefix: "distilbert.",
  layers: 6,
  keys: {
    layers: "n_layers",
    width: "dim",
    heads: "n_heads",
    ffnWidth: "hidden_dim",
    activation: "activation",
    eps: (): number => 1e-12,
  },
  hasTypes: false,
  stack: "transformer.layer",
  modules: {
    attn_q: "attention.q_lin",
    attn_k: "attention.k_lin",
    attn_v: "attention.v_lin",
    attn_output: "attention.out_lin",
    attn_output_norm: "sa_layer_norm",
    ffn_up: "ffn.lin1",
    ffn_down: "ffn.lin2",
    layer_output_norm: "output_layer_norm",
  },
  textHead: { dense: "pre_classifier", activation: "relu", output: "classifier" },
};

const ROBERTA: typeof BERT = {
  ...BERT,
  prefix: "roberta.",
  vocabularySize: 50_265,
  firstPosition: (json: Config): number => json.integer("pad_token_id", 1) + 1,
  textHead: { dense: "classifier.dense", activation: "tanh", output: "classifier.out_proj" },
};

const MPNET: typeof BERT = {
  ...ROBERTA,
  prefix: "mpnet.",
  vocabularySize: 30_527,
  firstPosition: (): number => 2,
  hasTypes: false,
  hasRelativeBias: true,
  modules: {
    ...BERT.modules,
    attn_q: "attention.attn.q",
    attn_k: "attention.attn.k",
    attn_v: "attention.attn.v",
    attn_output: "attention.attn.o",
    attn_output_norm: "attention.LayerNorm",
  },
};

/** The pooler, which only a text's head reads, and the heads of pre-training. */
const UNUSED = [/^(\w+\.)?pooler\./, /^cls\.(predictions|seq_relationship)\./, /^(lm_head\.|vocab_)/];

/** MPNet has this many, whatever its config says. */
const BUCKETS = 32;

export const bert = encoderArchitecture((checkpoint) => {
  // Of those that are stored as `bert`, only DistilBERT has no token types.
  const isDistilled = checkpoint.ggufShapes?.has("token_types.weight") === false;
  return declare(checkpoint, isDistilled ? DISTILBERT : BERT);
});
export const distilbert = encoderArchitecture((checkpoint) => declare(checkpoint, DISTILBERT));
export const roberta = encoderArchitecture((checkpoint) => declare(checkpoint, ROBERTA));
export const mpnet = encoderArchitecture((checkpoint) => {
  checkpoint.config.unlikeLlamaCpp("has no MPNet, and will not load the file");
  return declare(checkpoint, MPNET);
});

function declare(checkpoint: Checkpoint, family: typeof BERT): EncoderDeclaration {
  const { config, ggufShapes } = checkpoint;
  const { prefix, keys, modules } = family;
  const json = config.transformers;
  const vocabularySize = readVocabularySize(checkpoint, family.vocabularySize);
  const [first, rows] = [family.firstPosition(json), json.count("max_position_embeddings", 512)];
  config.check(first < rows, `its ${rows} positions all come before the first token's, which is ${first}`);
  const contextLength = config.count([() => rows - first, "context_length"]);
  const layers = config.count([keys.layers, "block_count"], { transformers: family.layers });
  const width = config.count([keys.width, "embedding_length"], { transformers: 768 });
  const ffnWidth = config.count([keys.ffnWidth, "feed_forward_length"], { transformers: 3072 });
  const heads = config.count([keys.heads, "attention.head_count"], { transformers: 12 });
  const eps = config.number([keys.eps, "attention.layer_norm_epsilon"], { transformers: 1e-12 });
  const activation = readActivation(config, keys.activation, ["gelu", "gelu_new", "gelu_pytorch_tanh"]);
  json.choice("position_embedding_type", ["absolute"], "absolute");
  if (config.isGguf) config.choice("embedding_length_out", [width, 0], width);
  checkEncoderAttention(config, width, heads);
  const rowsOf = (tensor: string, key: string, usual: number): number =>
    ggufShapes?.get(tensor)?.[0] ?? json.count(key, usual);
  const buckets = family.hasRelativeBias ? rowsOf("attn_rel_b.weight", "relative_attention_num_buckets", BUCKETS) : 0;
  config.check(!family.hasRelativeBias || buckets >= BUCKETS, `it has ${buckets} buckets, but MPNet uses ${BUCKETS}`);

  const norm = (name: Name): Stored<Linear> => storedLayerNorm(name, width, { eps, bias: true });
  const embedding = (module: string, gguf: string): Name => [`${prefix}embeddings.${module}`, gguf];
  const weights = {
    words: stored.vocabulary(embedding("word_embeddings", "token_embd"), [vocabularySize, width]),
    positions: stored.module(embedding("position_embeddings", "position_embd"), [contextLength, width], {
      from: first === 0 ? undefined : (folder) => folder.read([rows, width]).slice(0, first, rows),
    }),
    types: family.hasTypes
      ? stored.module(embedding("token_type_embeddings", "token_types"), [
          rowsOf("token_types.weight", "type_vocab_size", 2),
          width,
        ])
      : undefined,
    norm: norm(embedding("LayerNorm", "token_embd_norm")),
    relative: family.hasRelativeBias
      ? stored.module([`${prefix}encoder.relative_attention_bias`, "attn_rel_b"], [buckets, heads])
      : undefined,
    layers: stored.layers(layers, (i) => {
      const name = (gguf: keyof typeof modules): Name => [
        `${prefix}${family.stack}.${i}.${modules[gguf]}`,
        `blk.${i}.${gguf}`,
      ];
      const biased = { bias: true };
      const [q, k, v, out] = (["attn_q", "attn_k", "attn_v", "attn_output"] as const).map((part) =>
        stored.linear(name(part), [width, width], biased),
      );
      const fused = `blk.${i}.attn_qkv`;
      return {
        qkv: ggufShapes?.has(`${fused}.weight`)
          ? stored.linear(fused, [3 * width, width], biased)
          : stored.joined(q, k, v),
        out,
        attentionNorm: norm(name("attn_output_norm")),
        up: stored.linear(name("ffn_up"), [ffnWidth, width], biased),
        down: stored.linear(name("ffn_down"), [width, ffnWidth], biased),
        mlpNorm: norm(name("layer_output_norm")),
      };
    }),
  };

  const hidden = stored.block(weights, ({ words, positions, types, norm, relative, layers }) => (batch: TextBatch) => {
    const length = batch.tokens.shape[1];
    const embedded = words.getRows(batch.tokens).add(positions.weight.slice(0, 0, length));
    const bias = relative && relativeBias(relative.weight, length);
    const steps = layers.map(({ qkv, out, attentionNorm, up, down, mlpNorm }) => (x: Tensor, own: TextBatch) => {
      x = attentionNorm(neededTokens(x, own).add(out(attendInBatch(qkv(x), own, { heads, bias }))));
      return mlpNorm(x.add(down(activation(up(x)))));
    });
    return runEncoderLayers(steps, norm(types ? embedded.add(typeRows(types.weight, batch)) : embedded), batch);
  });

  function textHead(labels: number): TextHead {
    const { dense, activation, output } = family.textHead;
    if (ggufShapes && !(ggufShapes.has("cls.weight") && ggufShapes.has("cls.output.weight"))) {
      const problem =
        "the GGUF file lacks BERT's pooler, which llama.cpp's converter drops, and its scores would be wrong";
      throw new GgmlError("UNSUPPORTED", `${problem}; load the model's folder, or convert that with "ggml-ts convert"`);
    }
    if (activation !== "tanh") config.unlikeLlamaCpp(`applies tanh where the model's head has ${activation}`);
    const head = inSequence([
      headLinear([dense, "cls"], [width, width], { activation: ACTIVATIONS[activation] }),
      headLinear([output, "cls.output"], [labels, width]),
    ]);
    return { pooling: "cls", head };
  }
  return { vocabularySize, contextLength, width, prefix, ignore: UNUSED, hidden, textHead };
}

/** T5's bias, `[heads, queries, keys]`. Each direction has a bucket for each distance below 8, and wider ones to 128. */
function relativeBias(table: Tensor, length: number): Tensor {
  const buckets = Int32Array.from({ length: 2 * length - 1 }, (_, i) => {
    const offset = i - (length - 1);
    const distance = Math.abs(offset);
    const bucket = distance < 8 ? distance : Math.min(15, 8 + Math.floor(2 * Math.log2(distance / 8)));
    return offset > 0 ? BUCKETS / 2 + bucket : bucket;
  });
  const positions = arange(length);
  const offsets = positions.add(length - 1).sub(positions.unsqueeze(1));
  const byOffset = table.getRows(tensor(buckets)).transpose(0, 1);
  return byOffset.indexSelect(1, offsets.flatten()).reshape([-1, length, length]);
}
