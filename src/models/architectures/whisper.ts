// Whisper: a transformer encodes a window's log-mel spectrogram, and a second one writes the text while attending to it.
import { attention, conv1d, layerNorm, type Tensor } from "../../index.js";
import {
  type Checkpoint,
  type Linear,
  type Loaded,
  type SpeechChunk,
  type SpeechSeq2SeqNetwork,
  stored,
} from "../architecture.js";

type Names = readonly [transformers: string, gguf: string];

export async function whisper({ config, load }: Checkpoint): Promise<SpeechSeq2SeqNetwork> {
  const width = config.count(["d_model", "embedding_length"], 384);
  const melBins = config.count(["num_mel_bins", "audio.num_mel_bins"], 80);
  const vocabularySize = config.count("vocab_size", 51_865);
  const audioPositions = config.count(["max_source_positions", "encoder.context_length"], 1500);
  const contextLength = config.count(["max_target_positions", "decoder.context_length"], 448);
  const [encoder, decoder] = ["encoder", "decoder"].map((stack) => ({
    layers: config.count([`${stack}_layers`, `${stack}.block_count`], 4),
    heads: config.count([`${stack}_attention_heads`, `${stack}.attention.head_count`], 6),
    ffnWidth: config.count([`${stack}_ffn_dim`, `${stack}.feed_forward_length`], 1536),
  }));
  for (const { heads } of [encoder, decoder]) config.check(width % heads === 0, `${heads} heads must divide ${width}`);
  // transformers reads scale_embedding, but never applies it.
  config.transformers.choice("activation_function", ["gelu"], "gelu");

  const biased = { bias: true };
  const norm = (name: Names) => stored.module(name, [width], biased);
  const within =
    ([module, block]: Names) =>
    (own: string, gguf: string): Names => [`${module}.${own}`, `${block}.${gguf}`];

  function attentionWeights(layer: Names, module: string, gguf: string) {
    const name = within(layer);
    const [q, k, v, out] = ["q", "k", "v", "out"].map((part) =>
      stored.linear(name(`${module}.${part}_proj`, `${gguf}_${part === "out" ? "output" : part}`), [width, width], {
        bias: part !== "k",
      }),
    );
    return { norm: norm(name(`${module}_layer_norm`, `${gguf}_norm`)), q, k, v, out };
  }

  function layerWeights(layer: Names, ffnWidth: number) {
    const name = within(layer);
    const { q, k, v, ...rest } = attentionWeights(layer, "self_attn", "attn");
    return {
      self: { ...rest, qkv: stored.joined(q, k, v) },
      mlp: {
        norm: norm(name("final_layer_norm", "ffn_norm")),
        up: stored.linear(name("fc1", "ffn_up"), [ffnWidth, width], biased),
        down: stored.linear(name("fc2", "ffn_down"), [width, ffnWidth], biased),
      },
    };
  }

  const [inEncoder, inDecoder] = [within(["model.encoder", "enc"]), within(["model.decoder", "dec"])];
  const weights = await load(
    {
      conv1: stored.module(inEncoder("conv1", "conv1"), [width, melBins, 3], biased),
      conv2: stored.module(inEncoder("conv2", "conv2"), [width, width, 3], biased),
      audioPositions: stored.tensor(inEncoder("embed_positions.weight", "position_embd.weight"), [
        audioPositions,
        width,
      ]),
      encoderLayers: stored.layers(encoder.layers, (i) =>
        layerWeights(inEncoder(`layers.${i}`, `blk.${i}`), encoder.ffnWidth),
      ),
      encoderNorm: norm(inEncoder("layer_norm", "output_norm")),
      embedding: stored.embedding(["model.decoder.embed_tokens", "token_embd"], [vocabularySize, width], {
        output: ["proj_out", "output"],
        tied: config.transformers.flag("tie_word_embeddings", true),
      }),
      textPositions: stored.tensor(inDecoder("embed_positions.weight", "position_embd.weight"), [contextLength, width]),
      decoderLayers: stored.layers(decoder.layers, (i) => {
        const layer = inDecoder(`layers.${i}`, `blk.${i}`);
        const { k, v, ...rest } = attentionWeights(layer, "encoder_attn", "cross_attn");
        return { ...layerWeights(layer, decoder.ffnWidth), cross: { ...rest, kv: stored.joined(k, v) } };
      }),
      decoderNorm: norm(inDecoder("layer_norm", "output_norm")),
    },
    { optionalPrefix: "model.", ignore: [] },
  );

  /** A projection's outputs, as so many tensors of `[rows, heads, headSize]`. */
  function project(x: Tensor, projection: Linear, heads: number): Tensor[] {
    return projection(x)
      .reshape([x.shape[0], -1, width / heads])
      .split(heads, 1);
  }

  function withMlp(x: Tensor, { norm, up, down }: Loaded<ReturnType<typeof layerWeights>>["mlp"]): Tensor {
    return x.add(down(up(layerNorm(x, norm)).gelu()));
  }

  function encode(features: Tensor): Tensor {
    const { conv1, conv2 } = weights;
    let x = conv1d(features.unsqueeze(0), conv1.weight, { bias: conv1.bias, padding: 1 }).gelu();
    x = conv1d(x, conv2.weight, { bias: conv2.bias, padding: 1, stride: 2 }).gelu();
    x = x.squeeze(0).transpose().add(weights.audioPositions);
    for (const { self, mlp } of weights.encoderLayers) {
      const [q, k, v] = project(layerNorm(x, self.norm), self.qkv, encoder.heads).map((each) => each.transpose(0, 1));
      x = withMlp(x.add(self.out(attention(q, k, v).transpose(0, 1).flatten(1))), mlp);
    }
    return layerNorm(x, weights.encoderNorm);
  }

  function logits({ tokens, positions, attend, crossAttend, needed }: SpeechChunk): Tensor {
    let x = weights.embedding.embed(tokens).add(weights.textPositions.getRows(positions));
    for (const [i, { self, cross, mlp }] of weights.decoderLayers.entries()) {
      const [q, k, v] = project(layerNorm(x, self.norm), self.qkv, decoder.heads);
      x = x.add(self.out(attend(i, q, k, v)));
      const [queries] = project(layerNorm(x, cross.norm), cross.q, decoder.heads);
      x = withMlp(x.add(cross.out(crossAttend(i, queries))), mlp);
    }
    return weights.embedding.unembed(layerNorm(needed(x), weights.decoderNorm));
  }

  return {
    vocabularySize,
    contextLength,
    featureShape: [melBins, 2 * audioPositions],
    cache: { layers: decoder.layers, heads: decoder.heads, headSize: width / decoder.heads, audioPositions },
    encode,
    crossKeysAndValues: (layer, encoded) => project(encoded, weights.decoderLayers[layer].cross.kv, decoder.heads),
    logits,
  };
}
