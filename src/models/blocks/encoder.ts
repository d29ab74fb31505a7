// The parts that encoders share: attention over a padded batch, pooling, and the heads that make one stack of layers an
// embedder, a text classifier and a token classifier.
import { arange, attention, layerNorm, type Tensor, where } from "../../index.js";
import {
  type Architecture,
  type Checkpoint,
  type ClassifierNetwork,
  type Config,
  type EmbeddingNetwork,
  type FromFolder,
  type Linear,
  type Name,
  type Stored,
  stored,
  type TextBatch,
} from "../architecture.js";
import { ungroupedHeadSize } from "./attention.js";
import type { Activation } from "./mlp.js";

/** Far above any real model's. It bounds what a config can make us allocate before the weights have been checked. */
const MAX_LABELS = 2 ** 20;

/** By their names in config.json, which GGUF keeps. */
export const ACTIVATIONS = {
  gelu: (x: Tensor): Tensor => x.gelu(),
  gelu_new: (x: Tensor): Tensor => x.gelu({ approximate: "tanh" }),
  gelu_pytorch_tanh: (x: Tensor): Tensor => x.gelu({ approximate: "tanh" }),
  relu: (x: Tensor): Tensor => x.relu(),
  silu: (x: Tensor): Tensor => x.silu(),
  swish: (x: Tensor): Tensor => x.silu(),
  tanh: (x: Tensor): Tensor => x.tanh(),
};

export type ActivationName = keyof typeof ACTIVATIONS;

/** @param inLlamaCpp Those that llama.cpp computes for this architecture. The first is the default. */
export function readActivation(config: Config, key: string, inLlamaCpp: readonly ActivationName[]): Activation {
  const name = config.choice([key, "hidden_activation"], Object.keys(ACTIVATIONS) as ActivationName[], inLlamaCpp[0]);
  if (!inLlamaCpp.includes(name)) config.unlikeLlamaCpp(`applies ${inLlamaCpp[0]} where the model has ${name}`);
  return ACTIVATIONS[name];
}

/** Refuses any attention but the bidirectional, in which each head has its own keys and values. */
export function checkEncoderAttention(config: Config, width: number, heads: number, headSize = width / heads): void {
  ungroupedHeadSize(config, width, heads, headSize);
  for (const key of ["is_decoder", "is_causal"]) config.transformers.choice(key, [false], false);
  config.inGguf({ "attention.causal": false });
}

/** Layer norm over the last axis. */
export function storedLayerNorm(
  name: Name,
  width: number,
  { eps, ...options }: { readonly eps: number; readonly bias: boolean; readonly from?: FromFolder },
): Stored<Linear> {
  return stored.block(stored.module(name, [width], options), (affine) => (x) => layerNorm(x, { ...affine, eps }));
}

/** A linear layer of a head. It stays in f32, as it is small, and nothing after it averages its errors out. */
export function headLinear(
  name: Name,
  shape: readonly [outputs: number, inputs: number],
  options: { readonly bias?: boolean; readonly activation?: Activation; readonly from?: FromFolder } = {},
): Stored<Linear> {
  const { bias = true, activation, from } = options;
  const linear = stored.linear(name, shape, { bias, from, exact: true });
  return activation ? stored.block(linear, (apply) => (x) => activation(apply(x))) : linear;
}

/** Applies each step to the result of the last. With no steps, it is the identity. */
export function inSequence(steps: readonly Stored<Linear>[]): Stored<Linear> {
  return stored.block(steps, (loaded) => (x) => loaded.reduce((y, step) => step(y), x));
}

/** Maps `[texts, tokens, width]` to its `neededTokens`. */
export type EncoderLayer = (x: Tensor, batch: TextBatch) => Tensor;

/** Of the tokens on axis 1, those whose states are wanted. */
export function neededTokens(x: Tensor, { firstOnly }: TextBatch): Tensor {
  return firstOnly ? x.slice(1, 0, 1) : x;
}

/** Every layer but the last computes all tokens. */
export function runEncoderLayers(layers: readonly EncoderLayer[], x: Tensor, batch: TextBatch): Tensor {
  return layers.reduce((y, layer, i) => layer(y, i < layers.length - 1 ? { ...batch, firstOnly: false } : batch), x);
}

export interface BatchAttentionOptions {
  readonly heads: number;
  /** Applies RoPE to `[texts, tokens, heads, headSize]`. */
  readonly rotate?: (x: Tensor, positions: Tensor) => Tensor;
  readonly window?: number;
  /** Added to the scores: `[heads, tokens, tokens]`. */
  readonly bias?: Tensor;
}

/** Q, K and V side by side, `[texts, tokens, 3 * size]`, give the `neededTokens` of `[texts, tokens, size]`. */
export function attendInBatch(qkv: Tensor, batch: TextBatch, options: BatchAttentionOptions): Tensor {
  const { heads, rotate, window, bias } = options;
  const [texts, length] = qkv.shape;
  const [qk, values] = qkv.reshape([texts, length, 3 * heads, -1]).split([2 * heads, heads], 2);
  const [queries, keys] = (rotate?.(qk, arange(length)) ?? qk).split(heads, 2);
  const [q, k, v] = [neededTokens(queries, batch), keys, values].map((x) => x.transpose(1, 2));
  const mask = bias && neededTokens(bias, batch);
  return attention(q, k, v, { length: batch.lengths, window, mask }).transpose(1, 2).flatten(2);
}

/** Each token's row of a table of token types. A model with one type reads both texts of a pair alike. */
export function typeRows(table: Tensor, { types }: TextBatch): Tensor {
  return types && table.shape[0] > 1 ? table.getRows(types) : table.select(0, 0);
}

/** @internal `[texts, tokens, width]` gives `[texts, width]`. Padding takes no part, and nor do the first `skipped` tokens. */
export function pool(
  hidden: Tensor,
  lengths: Tensor,
  pooling: "mean" | "cls" | "max" | "last",
  skipped?: Tensor,
): Tensor {
  const positions = arange(hidden.shape[1]).reshape([-1, 1]);
  const ends = lengths.reshape([-1, 1, 1]);
  if (pooling === "last") return where(positions.eq(ends.sub(1)), hidden, 0).sum(1);
  // A text that merges with its prefix into fewer tokens still has its last one.
  const starts = skipped && ends.sub(1).minimum(skipped);
  if (pooling === "cls") return starts ? where(positions.eq(starts), hidden, 0).sum(1) : hidden.select(1, 0);
  const kept = (other: number): Tensor =>
    where(positions.lt(ends), starts ? where(positions.lt(starts), other, hidden) : hidden, other);
  if (pooling === "max") return kept(Number.NEGATIVE_INFINITY).max(1);
  const counts = starts ? ends.sub(starts) : ends;
  return kept(0).sum(1).div(counts.squeeze(1));
}

/** A classifier's labels, in the order of its logits: `id2label` in config.json, or `classifier.output_labels` in GGUF. */
export function readLabels({ config, ggufShapes }: Checkpoint): readonly string[] {
  function numbered(count: number): string[] {
    config.check(count <= MAX_LABELS, `it has ${count} labels, and the limit is ${MAX_LABELS}`);
    return Array.from({ length: count }, (_, i) => `LABEL_${i}`);
  }
  function inJson(): string[] {
    const names = config.transformers.section("id2label");
    const ids = names.keys();
    return ids.length > 0
      ? ids.map((_, id) => names.text(`${id}`))
      : numbered(config.transformers.count("num_labels", 2));
  }
  // llama.cpp's converter leaves out the names that transformers made up.
  const unnamed = numbered(ggufShapes?.get("cls.output.weight")?.[0] ?? 1);
  return Object.freeze([...config.texts([inJson, "classifier.output_labels"], unnamed)]);
}

/** From a text's pooled state to its logits. */
export interface TextHead {
  readonly pooling: "cls" | "mean";
  readonly head: Stored<Linear>;
}

/** An encoder's stack of layers, and the heads that can follow it. */
export interface EncoderDeclaration {
  readonly vocabularySize: number;
  readonly contextLength: number;
  readonly width: number;
  /** What the stack's names start with in a folder that has a head. */
  readonly prefix: string;
  /** Stored tensors that do not affect the result, such as a pre-training head. */
  readonly ignore: readonly RegExp[];
  readonly hidden: Stored<EmbeddingNetwork["hidden"]>;
  textHead(labels: number): TextHead;
  /** From a token's state to its logits. By default it is one linear layer, `classifier`. */
  tokenHead?(labels: number): Stored<Linear>;
}

export type EncoderArchitecture = Required<
  Pick<Architecture, "embedding" | "textClassification" | "tokenClassification">
>;

/** An architecture for embedding, reranking and classifying. */
export function encoderArchitecture(declare: (checkpoint: Checkpoint) => EncoderDeclaration): EncoderArchitecture {
  async function load(
    checkpoint: Checkpoint,
    { vocabularySize, contextLength, width, prefix, ignore, hidden }: EncoderDeclaration,
    head = inSequence([]),
  ): Promise<EmbeddingNetwork & { readonly head: Linear }> {
    const loaded = await checkpoint.load({ hidden, head }, { optionalPrefix: prefix, ignore });
    return { vocabularySize, contextLength, width, ...loaded };
  }
  return {
    embedding: async (checkpoint: Checkpoint): Promise<EmbeddingNetwork> => load(checkpoint, declare(checkpoint)),

    async textClassification(checkpoint: Checkpoint): Promise<ClassifierNetwork> {
      const [encoder, labels] = [declare(checkpoint), readLabels(checkpoint)];
      const { pooling, head: declared } = encoder.textHead(labels.length);
      const { hidden, head, ...sizes } = await load(checkpoint, encoder, declared);
      const logits = (batch: TextBatch): Tensor =>
        head(pool(hidden({ ...batch, firstOnly: pooling === "cls" }), batch.lengths, pooling));
      return { ...sizes, labels, logits };
    },

    async tokenClassification(checkpoint: Checkpoint): Promise<ClassifierNetwork> {
      const [encoder, labels] = [declare(checkpoint), readLabels(checkpoint)];
      const declared =
        encoder.tokenHead?.(labels.length) ?? headLinear(["classifier", "cls.output"], [labels.length, encoder.width]);
      const { hidden, head, ...sizes } = await load(checkpoint, encoder, declared);
      return { ...sizes, labels, logits: (batch: TextBatch): Tensor => head(hidden(batch)) };
    },
  };
}
