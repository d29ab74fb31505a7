// nomic-bert: BERT with RoPE and SwiGLU, and without biases. It was published with code of its own, whose names for
// settings and tensors are read beside those that transformers later gave them.
import type { Tensor } from "../../index.js";
import { type FromFolder, type Linear, type Name, type Stored, stored, type TextBatch } from "../architecture.js";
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
  readRotary,
  readVocabularySize,
  runEncoderLayers,
  storedLayerNorm,
  type TextHead,
  typeRows,
} from "../blocks/index.js";

const PREFIX = "nomic_bert.";

/** Settings of the original code, with the only values that transformers and llama.cpp implement. */
const FIXED = {
  activation_function: "swiglu",
  causal: false,
  mlp_fc1_bias: false,
  mlp_fc2_bias: false,
  moe_every_n_layers: 0,
  parallel_block: false,
  prenorm: false,
  qkv_proj_bias: false,
  rotary_emb_fraction: 1,
  rotary_emb_interleaved: false,
  rotary_emb_scale_base: 0,
  scale_attn_by_inverse_layer_idx: false,
  scale_attn_weights: true,
  use_rms_norm: false,
};

/** transformers saves the original names, unless it is asked for its own. */
const RENAMED = [
  ["encoder.layers", "layers"],
  ["emb_ln", "embeddings.LayerNorm"],
  ["attn.out_proj", "self_attn.o_proj"],
  ["fc11", "up_proj"],
  ["fc12", "gate_proj"],
  ["fc2", "down_proj"],
  ["norm1", "post_attention_layernorm"],
  ["norm2", "post_mlp_layernorm"],
];

const from: FromFolder = (folder) => {
  const { name, shape } = folder;
  const renamed = RENAMED.reduce((text, [original, own]) => text.replace(original, own), name);
  const parts = ["q", "k", "v"].map((part) => renamed.replace("attn.Wqkv", `self_attn.${part}_proj`));
  if (!folder.has(parts[0])) return folder.read();
  if (parts[0] === renamed) return folder.read(shape, renamed);
  return folder.stack(parts.map((part) => folder.read([shape[0] / 3, shape[1]], part))).reshape(shape);
};

export const nomicBert = encoderArchitecture((checkpoint): EncoderDeclaration => {
  const { config, ggufShapes } = checkpoint;
  const json = config.transformers;
  for (const [key, value] of Object.entries(FIXED)) json.choice(key, [value], value);
  const either = (key: string, original: string): string => (json.has(key) || !json.has(original) ? key : original);
  const size = (key: string, original: string, gguf: string, usual: number): number =>
    config.count([either(key, original), gguf], { transformers: usual });
  const vocabularySize = readVocabularySize(checkpoint, 30_528);
  // Past its trained length, the original code may scale RoPE by the length of the batch.
  const positions = json.has("rotary_scaling_factor") ? "max_trained_positions" : "n_positions";
  const contextLength = size("max_position_embeddings", positions, "context_length", 2048);
  const layers = size("num_hidden_layers", "n_layer", "block_count", 12);
  const width = size("hidden_size", "n_embd", "embedding_length", 768);
  const ffnWidth = size("intermediate_size", "n_inner", "feed_forward_length", 3072);
  const heads = size("num_attention_heads", "n_head", "attention.head_count", 12);
  const headSize = config.count(["head_dim", "attention.key_length"], Math.floor(width / heads));
  const epsKey = either("layer_norm_eps", "layer_norm_epsilon");
  const eps = config.number([epsKey, "attention.layer_norm_epsilon"], { transformers: 1e-12 });
  const activation = readActivation(config, "hidden_act", ["silu", "swish"]);
  const types = ggufShapes?.get("token_types.weight")?.[0] ?? json.count("type_vocab_size", 2);
  const rotary = readRotary(checkpoint, { headSize, contextLength, defaultBase: json.number("rotary_emb_base", 1000) });
  checkEncoderAttention(config, width, heads, headSize);
  if (heads * headSize !== width)
    config.unlikeLlamaCpp("needs the heads to add up to the width, and will not load the file");

  const norm = (name: Name): Stored<Linear> => storedLayerNorm(name, width, { eps, bias: true, from });
  function layer(i: number): Stored<EncoderLayer> {
    const name = (module: string, gguf: string): Name => [`${PREFIX}encoder.layers.${i}.${module}`, `blk.${i}.${gguf}`];
    const weights = {
      qkv: stored.linear(name("attn.Wqkv", "attn_qkv"), [3 * heads * headSize, width], { from }),
      rotateAt: rotary.rotate,
      out: stored.linear(name("attn.out_proj", "attn_output"), [width, heads * headSize], { from }),
      attentionNorm: norm(name("norm1", "attn_output_norm")),
      gateUp: stored.joined(
        stored.linear(name("mlp.fc12", "ffn_gate"), [ffnWidth, width], { from }),
        stored.linear(name("mlp.fc11", "ffn_up"), [ffnWidth, width], { from }),
      ),
      down: stored.linear(name("mlp.fc2", "ffn_down"), [width, ffnWidth], { from }),
      mlpNorm: norm(name("norm2", "layer_output_norm")),
    };
    return stored.block(weights, ({ qkv, rotateAt, out, attentionNorm, gateUp, down, mlpNorm }) => (x, batch) => {
      const rotate = (qk: Tensor, positions: Tensor): Tensor => rotateAt(qk, { positions });
      x = attentionNorm(neededTokens(x, batch).add(out(attendInBatch(qkv(x), batch, { heads, rotate }))));
      const [gate, up] = gateUp(x).split(ffnWidth, -1);
      return mlpNorm(x.add(down(activation(gate).mul(up))));
    });
  }

  const hidden = stored.block(
    {
      words: stored.vocabulary([`${PREFIX}embeddings.word_embeddings`, "token_embd"], [vocabularySize, width]),
      table: stored.module([`${PREFIX}embeddings.token_type_embeddings`, "token_types"], [types, width]),
      firstNorm: norm([`${PREFIX}emb_ln`, "token_embd_norm"]),
      stack: stored.layers(layers, layer),
    },
    ({ words, table, firstNorm, stack }) =>
      (batch: TextBatch): Tensor =>
        runEncoderLayers(stack, firstNorm(words.getRows(batch.tokens).add(typeRows(table.weight, batch))), batch),
  );

  function tokenHead(labels: number): Stored<Linear> {
    config.unlikeLlamaCpp("has no classifier for nomic-bert, and will not load the file");
    return headLinear(["classifier", "cls.output"], [labels, width]);
  }
  function textHead(labels: number): TextHead {
    const pooler = headLinear([`${PREFIX}pooler.dense`, "cls"], [width, width], { activation: ACTIVATIONS.tanh });
    return { pooling: "cls", head: inSequence([pooler, tokenHead(labels)]) };
  }
  const ignore = [/^(nomic_bert\.)?pooler\./, /^cls\.predictions\./];
  return { vocabularySize, contextLength, width, prefix: PREFIX, ignore, hidden, textHead, tokenHead };
});
