// A decoder's stack as an embedder: a padded batch goes through its layers as one chunk, with no cache.
import { arange, attention, GgmlError, type Tensor, tensor } from "../../index.js";
import type { Checkpoint, Chunk, EmbeddingNetwork, TextBatch } from "../architecture.js";
import { layerCaches } from "../language-network.js";
import type { DecoderNetwork } from "./decoder.js";

export interface DecoderEmbedderOptions {
  readonly isCausal: boolean;
  /** From a layer's sliding window to the `window` of `attention`, if they differ. */
  readonly reach?: (window: number) => number;
}

/** @param declare A language architecture whose layers each attend to their own keys and values. */
export async function decoderEmbedder(
  checkpoint: Checkpoint,
  declare: (checkpoint: Checkpoint) => Promise<DecoderNetwork>,
  { isCausal, reach = (window: number): number => window }: DecoderEmbedderOptions,
): Promise<EmbeddingNetwork> {
  const decoder = await declare({ ...checkpoint, mayLackHead: true });
  const { vocabularySize, contextLength, width } = decoder;
  const caches = layerCaches(decoder);

  function hidden({ tokens, lengths }: TextBatch): Tensor {
    const [texts, length] = tokens.shape;
    const byHead = (x: Tensor): Tensor => x.reshape([texts, length, ...x.shape.slice(1)]).transpose(1, 2);
    const chunk: Chunk = {
      tokens: tokens.flatten(),
      positions: arange(length).expand([texts, length]).flatten(),
      sequenceLength: tensor(length, { dtype: "i32" }),
      attend(layer, queries, keys, values, { window: given, ...options } = {}): Tensor {
        const window = given ?? caches[layer].window;
        // Padding comes last, so a causal mask already hides it.
        const mask = isCausal ? { causal: true } : { length: lengths };
        const [q, k, v] = [queries, keys ?? needsState(), values ?? needsState()].map(byHead);
        const attended = attention(q, k, v, { ...options, ...mask, window: window && reach(window) });
        return attended.transpose(1, 2).reshape([texts * length, -1]);
      },
      convolve: needsState,
      recur: needsState,
      needed: (_layer: number, x: Tensor): Tensor => x,
    };
    return decoder.hidden(chunk).reshape([texts, length, width]);
  }
  return { vocabularySize, contextLength, width, pooling: isCausal ? "last" : "mean", hidden };
}

function needsState(): never {
  throw new GgmlError("UNSUPPORTED", "a decoder can embed only if each layer attends to its own keys and values");
}
