// SmolLM3, which is Llama without RoPE in every fourth layer (NoPE).
import type { Checkpoint } from "../architecture.js";
import {
  type Decoder,
  type DecoderNetwork,
  gatedMlp,
  loadDecoder,
  preNormLayer,
  readDecoder,
  readHeads,
  readMlp,
  readRotary,
  readWindows,
  selfAttention,
} from "../blocks/index.js";

const NOPE_INTERVAL = 4;

export function smollm3(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const { config } = checkpoint;
  const json = config.transformers;
  const decoder = readDecoder(checkpoint, {
    defaults: { vocabularySize: 128_256, contextLength: 32_768, layers: 36, width: 2048, isTied: true },
  });
  const heads = readHeads(decoder, { heads: 16, kvHeads: 4 });
  const rotary = readRotary(checkpoint, { ...decoder, ...heads, defaultBase: 2_000_000, interleavesInGguf: true });
  const rotates = readRotatingLayers(decoder);
  const slides = (layer: number): boolean => json.flag("use_sliding_window", false) && !rotates[layer];
  const windows = readWindows(decoder, {
    slides,
    ggufPeriod: 1,
    isIgnoredByLlamaCpp: json.flag("use_sliding_window", false),
  });
  const [bias, mlpBias] = ["attention_bias", "mlp_bias"].map((key) =>
    config.fixedInGguf(key, json.flag(key, false), false),
  );
  const mlp = { ...readMlp(decoder, 11_008), bias: mlpBias };
  return loadDecoder(decoder, (layer) => {
    const attention = selfAttention(layer, {
      ...heads,
      bias,
      // GGUF files reorder the rows of Q and K in every layer.
      rotary: rotates[layer.index] ? rotary : { ggufRow: rotary.ggufRow },
      window: windows[layer.index],
    });
    return preNormLayer(layer, attention, gatedMlp(layer, mlp));
  });
}

function readRotatingLayers({ config, layers }: Decoder): boolean[] {
  const every = (interval: number): boolean[] => Array.from({ length: layers }, (_, i) => (i + 1) % interval !== 0);
  const json = config.transformers;
  const implied = every(json.count("no_rope_layer_interval", NOPE_INTERVAL));
  // Despite its name, no_rope_layers has a 1 for each layer that rotates.
  if (config.isGguf) return config.perLayer("attention.rope_pattern", layers, implied).map(Boolean);
  const rotates = json.perLayer("no_rope_layers", layers, implied).map(Boolean);
  return config.fixedInGguf("no_rope_layers", rotates, every(NOPE_INTERVAL));
}
