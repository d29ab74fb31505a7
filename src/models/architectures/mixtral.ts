// Mixtral: Mistral with a mixture of experts in place of each MLP. `llama` loads its GGUF files.
import type { Checkpoint } from "../architecture.js";
import {
  type DecoderNetwork,
  loadDecoder,
  mixtureOfExperts,
  preNormLayer,
  readDecoder,
  readExperts,
  readHeads,
  readMlp,
  readRotary,
  readWindow,
  selfAttention,
} from "../blocks/index.js";

export function mixtral(checkpoint: Checkpoint): Promise<DecoderNetwork> {
  const decoder = readDecoder(checkpoint, {
    defaults: { vocabularySize: 32_000, contextLength: 131_072, layers: 32, width: 4096, eps: 1e-5 },
  });
  const heads = readHeads(decoder, { heads: 32, kvHeads: 8 });
  const inGguf = { interleavesInGguf: true, hasFactorsInGguf: true };
  const attention = {
    ...heads,
    rotary: readRotary(checkpoint, { ...decoder, ...heads, ...inGguf, defaultBase: 1_000_000 }),
    window: readWindow(decoder, { isIgnoredByLlamaCpp: true }),
  };
  // router_jitter_noise serves only training, and is ignored.
  const mixture = {
    ...readMlp(decoder, 14_336),
    ...readExperts(decoder, { experts: 8, used: 2 }),
    routerNames: ["block_sparse_moe.gate", "mlp.gate"],
    expertNames: ["block_sparse_moe.experts", "mlp.experts"],
  };
  return loadDecoder(decoder, (layer) =>
    preNormLayer(layer, selfAttention(layer, attention), mixtureOfExperts(layer, mixture)),
  );
}
