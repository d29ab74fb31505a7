// What an encoder-decoder speech architecture returns. Features, caches, decoding and timestamps are done for it.
import type { Tensor } from "../../index.js";

/** Tokens that go through a speech model's decoder together. */
export interface SpeechChunk {
  /** i32 `[tokens]` */
  readonly tokens: Tensor;
  /** i32 `[tokens]` */
  readonly positions: Tensor;
  /**
   * Attends causally over these keys and values, and those that came before. The operands are `[tokens, heads,
   * headSize]`, and the result is `[tokens, heads * headSize]`.
   */
  attend(layer: number, queries: Tensor, keys: Tensor, values: Tensor): Tensor;
  /** Attends over the layer's cached `crossKeysAndValues`. The shapes are those of `attend`. */
  crossAttend(layer: number, queries: Tensor): Tensor;
  /** The rows of `x` whose logits are wanted. */
  needed(x: Tensor): Tensor;
}

/** An encoder-decoder, such as Whisper, which hears a window of audio and writes its text a token at a time. */
export interface SpeechSeq2SeqNetwork {
  readonly vocabularySize: number;
  /** The most tokens that the decoder holds. */
  readonly contextLength: number;
  /** The shape of one window's log-mel spectrogram. */
  readonly featureShape: readonly [melBins: number, frames: number];
  /** The shape of the decoder's KV cache, and of its cross-attention cache, which has `audioPositions` positions. */
  readonly cache: {
    readonly layers: number;
    readonly heads: number;
    readonly headSize: number;
    readonly audioPositions: number;
  };
  /** `featureShape` gives `[audioPositions, width]`. */
  encode(features: Tensor): Tensor;
  /** A decoder layer's keys and values for an encoded window, each `[audioPositions, heads, headSize]`. */
  crossKeysAndValues(layer: number, encoded: Tensor): readonly Tensor[];
  /** `[rows, vocabularySize]`, for the `needed` rows. */
  logits(chunk: SpeechChunk): Tensor;
}
