// Llama, and the models that share its layout, such as SmolLM2.
import type { Checkpoint } from "../architecture.js";
import {
  type DecoderNetwork,
  gatedMlp,
  loadDecoder,
  mixtureOfExperts,
  preNormLayer,
  readDecoder,
  readExperts,
  readHeads,
  readMlp,
  readRotary,
  readWindows,
  selfAttention,
} from "../blocks/index.js";

export function llama(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const json = checkpoint.config.transformers;
  // pretraining_tp only regroups the same sums, and is ignored.
  const decoder = readDecoder(checkpoint, { defaults: { contextLength: 2048 } });
  const heads = readHeads(decoder);
  const rotary = readRotary(checkpoint, { ...decoder, ...heads, interleavesInGguf: true, hasFactorsInGguf: true });
  const attention = { ...heads, rotary, bias: json.flag("attention_bias", false) };
  const mlp = { ...readMlp(decoder), bias: json.flag("mlp_bias", false) };
  // Mistral's and Mixtral's GGUF files have this architecture too.
  const windows = checkpoint.config.isGguf ? readWindows(decoder) : [];
  const counts = checkpoint.config.isGguf ? readExperts(decoder) : undefined;
  return loadDecoder(decoder, (layer) => {
    const mixer = selfAttention(layer, { ...attention, window: windows[layer.index] });
    return preNormLayer(
      layer,
      mixer,
      counts?.experts ? mixtureOfExperts(layer, { ...mlp, ...counts }) : gatedMlp(layer, mlp),
    );
  });
}
