// Mistral, which is Llama with a sliding window, and Ministral 3, which sharpens attention as the position grows.
import type { Tensor } from "../../index.js";
import type { Checkpoint, Chunk } from "../architecture.js";
import {
  type AttentionBlockOptions,
  type Decoder,
  type DecoderNetwork,
  gatedMlp,
  loadDecoder,
  preNormLayer,
  readDecoder,
  readHeads,
  readMlp,
  readRotary,
  readWindow,
  readWindows,
  selfAttention,
} from "../blocks/index.js";

const DEFAULT_FFN_WIDTH = 14_336;

/** Also the first Ministral, whose `layer_types` give only some layers the window. `llama` loads their GGUF files. */
export function mistral(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const decoder = readDecoder(checkpoint, {
    defaults: { vocabularySize: 32_000, contextLength: 131_072, layers: 32, width: 4096 },
  });
  const heads = readHeads(decoder, { heads: 32, kvHeads: 8 });
  const rotary = readRotary(checkpoint, { ...decoder, ...heads, interleavesInGguf: true, hasFactorsInGguf: true });
  const windows = readWindows(decoder, { defaultWindow: 4096, isIgnoredByLlamaCpp: true });
  const mlp = readMlp(decoder, DEFAULT_FFN_WIDTH);
  return loadDecoder(decoder, (layer) => {
    const attention = selfAttention(layer, { ...heads, rotary, window: windows[layer.index] });
    return preNormLayer(layer, attention, gatedMlp(layer, mlp));
  });
}

/** Its GGUF files are named `mistral3`, as are those of Mistral Small 3, which have no temperature. */
export function ministral3(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const decoder = readDecoder(checkpoint, {
    defaults: { vocabularySize: 131_072, contextLength: 262_144, layers: 34, width: 4096, eps: 1e-5 },
  });
  const heads = readHeads(decoder, { heads: 32, kvHeads: 8, headSize: 128 });
  const inGguf = { interleavesInGguf: true, hasFactorsInGguf: true, hasYarnInGguf: true };
  const attention = {
    ...heads,
    rotary: readRotary(checkpoint, { ...decoder, ...heads, ...inGguf }),
    window: readWindow(decoder, { isIgnoredByLlamaCpp: true }),
    adjustQueries: readTemperature(decoder),
  };
  const mlp = readMlp(decoder, DEFAULT_FFN_WIDTH);
  return loadDecoder(decoder, (layer) => preNormLayer(layer, selfAttention(layer, attention), gatedMlp(layer, mlp)));
}

/** As in Llama 4, queries grow with the logarithm of how many original contexts lie before them. */
function readTemperature({ config, contextLength }: Decoder): AttentionBlockOptions["adjustQueries"] {
  const json = config.transformers;
  const settings = json.section(json.has("rope_scaling") ? "rope_scaling" : "rope_parameters");
  const beta = config.number([() => settings.number("llama_4_scaling_beta"), "attention.temperature_scale"], 0);
  if (beta === 0) return undefined;
  const key = "original_max_position_embeddings";
  const original = (): number => json.count(key, settings.count(key, contextLength));
  const length = config.count([original, "rope.scaling.original_context_length"], contextLength);
  return (queries: Tensor, { positions }: Chunk): Tensor => {
    // Half a position keeps the quotient clear of whole numbers, where rounding could fall short.
    const contexts = positions.to("f32").add(0.5).div(length).floor();
    return queries.mul(contexts.add(1).log().mul(beta).add(1).reshape([-1, 1, 1]));
  };
}
