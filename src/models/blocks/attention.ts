// Grouped-query self-attention, with optional RoPE, QK norms, a sliding window and sinks.
import { concat, type Tensor, type Variable } from "../../index.js";
import { type AttendOptions, type Chunk, type Config, type Linear, type Stored, stored } from "../architecture.js";
import type { Block, Decoder, DecoderLayer, LayerScope } from "./decoder.js";
import type { Rotary } from "./rope.js";

export interface Heads {
  readonly heads: number;
  readonly kvHeads: number;
  readonly headSize: number;
}

/**
 * @param defaults What transformers assumes where config.json is silent, if not what Llama does.
 * @param readKvHeads For a model whose files do not give the key-value heads as one number.
 */
export function readHeads(
  { config, width }: Decoder,
  defaults: Partial<Heads> = {},
  readKvHeads?: (heads: number) => number,
): Heads {
  const heads = config.count(["num_attention_heads", "attention.head_count"], { transformers: defaults.heads });
  const kvHeads =
    readKvHeads?.(heads) ??
    config.count(["num_key_value_heads", "attention.head_count_kv"], {
      transformers: defaults.kvHeads ?? heads,
      gguf: heads,
    });
  const usualSize = Math.floor(width / heads);
  const headSize = config.count(["head_dim", "attention.key_length"], {
    transformers: defaults.headSize ?? usualSize,
    gguf: usualSize,
  });
  config.inGguf({ "attention.value_length": headSize });
  config.check(heads % kvHeads === 0, `${heads} attention heads cannot share ${kvHeads} key-value heads evenly`);
  return { heads, kvHeads, headSize };
}

/** The head size, in a model whose heads each have their own keys and values. By default they divide the width. */
export function ungroupedHeadSize(config: Config, width: number, heads: number, headSize = width / heads): number {
  config.check(Number.isInteger(headSize), `a width of ${width} cannot be split into ${heads} heads`);
  config.inGguf({
    "attention.head_count_kv": heads,
    "attention.key_length": headSize,
    "attention.value_length": headSize,
  });
  return headSize;
}

export interface AttentionBlockOptions extends Heads, Omit<AttendOptions, "sinks"> {
  readonly rotary?: Partial<Omit<Rotary, "rotate">> & { readonly rotate?: Stored<Block> };
  /** Whether a folder has biases for Q, K and V. */
  readonly bias?: boolean;
  /** The same for the output projection. By default it is as `bias`. */
  readonly outputBias?: boolean;
  /** Norms of each head of Q and of K, before RoPE. With `true`, they have their usual names. */
  readonly headNorms?: boolean | readonly [Stored<Linear>, Stored<Linear>];
  readonly sinks?: Stored<Variable>;
  /** In place of `q_proj`, `k_proj` and `v_proj`: a layer that gives their outputs side by side. */
  readonly qkv?: Stored<Linear>;
  /** In place of `o_proj`. */
  readonly out?: Stored<Linear>;
  /** A norm of each head of V. */
  readonly valueNorm?: Linear;
  /** A last change to the queries, `[tokens, heads, headSize]`. */
  readonly adjustQueries?: (queries: Tensor, chunk: Chunk) => Tensor;
}

export function selfAttention(layer: LayerScope, options: AttentionBlockOptions): DecoderLayer {
  const { heads, kvHeads, headSize, rotary, scale, softcap, window, adjustQueries, valueNorm } = options;
  const outShape = [layer.decoder.width, heads * headSize] as const;
  const bias = options.outputBias ?? options.bias;
  const weights = {
    qkv: options.qkv ?? qkvProjection(layer, options),
    headNorms:
      options.headNorms === true
        ? ["q", "k"].map((of) => layer.norm(`self_attn.${of}_norm`, `attn_${of}_norm`, headSize))
        : options.headNorms || undefined,
    rotate: rotary?.rotate,
    sinks: options.sinks,
    out: options.out ?? layer.linear("self_attn.o_proj", "attn_output", outShape, { bias }),
  };
  const forward = stored.block(
    weights,
    ({ qkv, headNorms, rotate, sinks, out }): Block =>
      (x, chunk) => {
        let [qk, values] = qkv(x)
          .reshape([-1, heads + 2 * kvHeads, headSize])
          .split([heads + kvHeads, kvHeads], 1);
        if (headNorms) {
          const normed = qk.split([heads, kvHeads], 1).map((part, i) => headNorms[i](part));
          qk = concat(normed, 1);
        }
        const [queries, keys] = (rotate?.(qk, chunk) ?? qk).split([heads, kvHeads], 1);
        const adjusted = adjustQueries?.(queries, chunk) ?? queries;
        values = valueNorm?.(values) ?? values;
        return out(chunk.attend(layer.index, adjusted, keys, values, { scale, softcap, window, sinks }));
      },
  );
  return { cache: { heads: kvHeads, headSize, window: window ?? undefined }, forward };
}

/** A layer that gives Q, K and V side by side. */
export function qkvProjection(layer: LayerScope, options: AttentionBlockOptions): Stored<Linear> {
  const { heads, kvHeads, headSize, bias } = options;
  const { width } = layer.decoder;
  if (layer.hasInGguf("attn_qkv.weight")) {
    return layer.linear("self_attn.qkv_proj", "attn_qkv", [(heads + 2 * kvHeads) * headSize, width]);
  }
  const ggufRow = options.rotary?.ggufRow;
  return stored.joined(
    layer.linear("self_attn.q_proj", "attn_q", [heads * headSize, width], { bias, ggufRow }),
    layer.linear("self_attn.k_proj", "attn_k", [kvHeads * headSize, width], { bias, ggufRow }),
    layer.linear("self_attn.v_proj", "attn_v", [kvHeads * headSize, width], { bias }),
  );
}
