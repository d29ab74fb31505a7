// Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, a window, partial RoPE and LongRoPE.
import { rope, type Tensor, type Variable, where } from "../../index.js";
import { type Checkpoint, type Chunk, type LanguageNetwork, type Stored, stored } from "../architecture.js";
import {
  type Block,
  type Decoder,
  gatedMlp,
  loadDecoder,
  preNormLayer,
  readDecoder,
  readHeads,
  readMlp,
  readUnscaledRope,
  readWindow,
  selfAttention,
} from "../blocks/index.js";

export async function phi3(checkpoint: Checkpoint): Promise<LanguageNetwork> {
  const { config } = checkpoint;
  const decoder = readDecoder(checkpoint, {
    defaults: { vocabularySize: 32_064, contextLength: 4096, layers: 32, width: 3072, eps: 1e-5 },
  });
  const { width } = decoder;
  const { heads, kvHeads, headSize } = readHeads(decoder, { heads: 32 });
  config.fixedInGguf("head_dim", headSize, width / heads);
  const { rotate, recomputesPast } = readLongRope(decoder, headSize);
  const window = readWindow(decoder, { isIgnoredByLlamaCpp: true });
  const { ffnWidth } = readMlp(decoder, 8192);

  const network = await loadDecoder(decoder, (layer) => {
    // Early GGUF files hold Q, K and V apart.
    const qkv = layer.hasInGguf("attn_q.weight")
      ? undefined
      : layer.linear("self_attn.qkv_proj", "attn_qkv", [(heads + 2 * kvHeads) * headSize, width]);
    const gateUp = layer.linear("mlp.gate_up_proj", "ffn_up", [2 * ffnWidth, width]);
    const attention = selfAttention(layer, { heads, kvHeads, headSize, rotary: { rotate }, window, qkv });
    return preNormLayer(layer, attention, gatedMlp(layer, { ffnWidth, gateUp }));
  });
  return { ...network, recomputesPast };
}

/**
 * LongRoPE has two sets of frequency factors. As in transformers, a sequence takes the long ones for all its tokens once
 * it outgrows the original context.
 */
function readLongRope(decoder: Decoder, headSize: number): { rotate: Stored<Block>; recomputesPast?: number } {
  const { config, contextLength, ggufShapes } = decoder;
  const { base, dimensions, settings } = readUnscaledRope(config, { headSize, contextLength, defaultFraction: 1 });
  // The first checkpoints called it "su" or "yarn".
  const types = ["default", "longrope", "su", "yarn"];
  const type = settings.choice(settings.has("rope_type") ? "rope_type" : "type", types, "default");
  const isScaled = ggufShapes?.has("rope_factors_long.weight") ?? type !== "default";
  if (config.isGguf) {
    config.choice("rope.scaling.type", ["none", "longrope"], "none");
    config.choice("rope.scaling.factor", [0, 1], 1);
  }
  const originalLength = config.count(["original_max_position_embeddings", "rope.scaling.original_context_length"], {
    transformers: 4096,
    gguf: contextLength,
  });

  function impliedMagnitude(): number {
    const factor = Math.max(settings.number("factor", contextLength / originalLength), 1);
    return settings.number("attention_factor", Math.sqrt(1 + Math.log(factor) / Math.log(originalLength)));
  }
  const magnitude = config.number([isScaled ? impliedMagnitude : () => 1, "rope.scaling.attn_factor"], 1);

  function factors(kind: "short" | "long"): Stored<Variable> {
    const values = config.isGguf ? [] : settings.numbers(`${kind}_factor`);
    const rule = `"${kind}_factor" must have ${dimensions / 2} numbers above 0`;
    config.check(config.isGguf || (values.length === dimensions / 2 && !values.includes(0)), rule);
    return stored.tensor(`rope_factors_${kind}.weight`, [dimensions / 2], {
      from: (folder) => folder.constant(values),
    });
  }
  const rotate = stored.block(
    isScaled ? { short: factors("short"), long: factors("long") } : undefined,
    (sets) =>
      (x: Tensor, { positions, sequenceLength }: Chunk): Tensor => {
        const frequencyFactors = sets && where(sequenceLength.gt(originalLength), sets.long, sets.short);
        return rope(x, positions.unsqueeze(-1), { base, dimensions, magnitude, frequencyFactors });
      },
  );
  return { rotate, recomputesPast: isScaled ? originalLength : undefined };
}
