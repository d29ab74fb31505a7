// The models of the benchmark, as the metadata and the tensor shapes that llama.cpp's converter would write for them.
import { type GgufMetadataInput, ggufValue } from "ggml-ts/gguf";

interface Dimensions {
  readonly vocabulary: number;
  readonly layers: number;
  readonly width: number;
  /** Of the MLP, or of each expert. */
  readonly inner: number;
  readonly heads: number;
  readonly kvHeads: number;
  readonly headSize: number;
}

export interface Blueprint {
  readonly architecture: string;
  /** Keys are without the architecture's prefix. */
  readonly settings: GgufMetadataInput;
  readonly vocabulary: number;
  readonly shapes: ReadonlyMap<string, number[]>;
  /** What a sequence of so many tokens must keep: keys and values in f16, and any recurrent state in f32. */
  stateBytes(tokens: number): number;
  /** The share of a tensor that one token of decode reads. */
  shareRead(tensor: string): number;
}

type Shapes = Record<string, number[]>;

const MODELS = {
  /** SmolLM2-135M */
  "135M": [llama, { vocabulary: 49_152, layers: 30, width: 576, inner: 1536, heads: 9, kvHeads: 3, headSize: 64 }],
  /** Llama 3.2 1B */
  "1B": [llama, { vocabulary: 128_256, layers: 16, width: 2048, inner: 8192, heads: 32, kvHeads: 8, headSize: 64 }],
  "Qwen3.5-0.8B": [
    qwen35,
    { vocabulary: 248_320, layers: 24, width: 1024, inner: 3584, heads: 8, kvHeads: 2, headSize: 256 },
  ],
  "Gemma3-1B": [
    gemma3,
    { vocabulary: 262_144, layers: 26, width: 1152, inner: 6912, heads: 4, kvHeads: 1, headSize: 256 },
  ],
  /** Qwen3-30B-A3B's experts at half its width, with half as many of them and 19 of its 48 layers: 2 GB in q4_k_m. */
  "Qwen3-MoE": [
    qwen3Moe,
    { vocabulary: 151_936, layers: 19, width: 1024, inner: 768, heads: 16, kvHeads: 4, headSize: 128 },
  ],
} as const satisfies Record<string, readonly [(dimensions: Dimensions) => Blueprint, Dimensions]>;

export type ModelName = keyof typeof MODELS;

/** One model with a recurrent state, one with windows and one with experts. */
export const FAMILIES: readonly ModelName[] = ["Qwen3.5-0.8B", "Gemma3-1B", "Qwen3-MoE"];

export function blueprintOf(name: ModelName): Blueprint {
  const [architecture, dimensions] = MODELS[name];
  return architecture(dimensions);
}

/** The same matrices, but an eighth of the vocabulary, and of the layers if that leaves some of each kind. */
export function shallowBlueprintOf(name: ModelName): Blueprint {
  const [architecture, dimensions] = MODELS[name];
  const layers = Math.max(Math.ceil(dimensions.layers / 8), PERIODS.get(architecture) ?? 1);
  return architecture({ ...dimensions, layers, vocabulary: dimensions.vocabulary / 8 });
}

/** A decoder whose output layer is its embedding, unless `outer` has one. */
function decoder(
  architecture: string,
  dimensions: Dimensions,
  settings: GgufMetadataInput,
  layerShapes: (layer: number) => Shapes,
  outer: Shapes = {},
): Blueprint {
  const { vocabulary, layers, width, inner, heads, kvHeads, headSize } = dimensions;
  const shapes = new Map<string, number[]>([["token_embd.weight", [vocabulary, width]]]);
  for (let i = 0; i < layers; i++) {
    for (const [name, shape] of Object.entries(layerShapes(i))) shapes.set(`blk.${i}.${name}`, shape);
  }
  for (const [name, shape] of Object.entries({ "output_norm.weight": [width], ...outer })) shapes.set(name, shape);
  return {
    architecture,
    vocabulary,
    shapes,
    settings: {
      context_length: 8192,
      block_count: layers,
      embedding_length: width,
      feed_forward_length: inner,
      "attention.head_count": heads,
      "attention.head_count_kv": kvHeads,
      ...(heads * headSize !== width && { "attention.key_length": headSize, "attention.value_length": headSize }),
      "attention.layer_norm_rms_epsilon": 1e-6,
      "rope.freq_base": ggufValue("f32", 1e6),
      ...settings,
    },
    stateBytes: (tokens) => layers * kvBytes(dimensions, tokens),
    shareRead: () => 1,
  };
}

const kvBytes = ({ kvHeads, headSize }: Dimensions, tokens: number): number => 2 * 2 * tokens * kvHeads * headSize;

const weights = (shapes: Shapes): Shapes =>
  Object.fromEntries(Object.entries(shapes).map(([name, shape]) => [`${name}.weight`, shape]));

function attention({ width, heads, kvHeads, headSize }: Dimensions): Shapes {
  return weights({
    attn_norm: [width],
    attn_q: [heads * headSize, width],
    attn_k: [kvHeads * headSize, width],
    attn_v: [kvHeads * headSize, width],
    attn_output: [width, heads * headSize],
  });
}

const headNorms = ({ headSize }: Dimensions): Shapes => weights({ attn_q_norm: [headSize], attn_k_norm: [headSize] });

function mlp({ width, inner }: Dimensions, norm = "ffn_norm"): Shapes {
  return weights({ [norm]: [width], ffn_gate: [inner, width], ffn_up: [inner, width], ffn_down: [width, inner] });
}

function llama(dimensions: Dimensions): Blueprint {
  const settings = { "attention.layer_norm_rms_epsilon": 1e-5, "rope.freq_base": ggufValue("f32", 100_000) };
  return decoder("llama", dimensions, settings, () => ({ ...attention(dimensions), ...mlp(dimensions) }));
}

const GEMMA = { window: 512, period: 6 };

function gemma3(dimensions: Dimensions): Blueprint {
  const { layers, width } = dimensions;
  const layer = {
    ...attention(dimensions),
    ...headNorms(dimensions),
    ...mlp(dimensions),
    ...weights({ post_attention_norm: [width], post_ffw_norm: [width] }),
  };
  const full = Math.floor(layers / GEMMA.period);
  return {
    ...decoder("gemma3", dimensions, { "attention.sliding_window": GEMMA.window }, () => layer),
    stateBytes: (tokens) => kvBytes(dimensions, full * tokens + (layers - full) * Math.min(tokens, GEMMA.window)),
  };
}

const DELTA_NET = { heads: 16, headSize: 128, convolution: 4, period: 4 };

function qwen35(dimensions: Dimensions): Blueprint {
  const { layers, width, heads, headSize } = dimensions;
  const { convolution, period } = DELTA_NET;
  const inner = DELTA_NET.heads * DELTA_NET.headSize;
  const settings = {
    "rope.freq_base": ggufValue("f32", 1e7),
    "rope.dimension_count": headSize / 4,
    "rope.dimension_sections": Int32Array.of(11, 11, 10, 0),
    "ssm.conv_kernel": convolution,
    "ssm.inner_size": inner,
    "ssm.state_size": DELTA_NET.headSize,
    "ssm.time_step_rank": DELTA_NET.heads,
    "ssm.group_count": DELTA_NET.heads,
    full_attention_interval: period,
  };
  // Each query comes with a gate.
  const gatedAttention = {
    ...attention(dimensions),
    ...headNorms(dimensions),
    "attn_q.weight": [2 * heads * headSize, width],
  };
  const deltaNet = {
    ...weights({
      attn_norm: [width],
      attn_qkv_gate: [4 * inner, width],
      ssm_beta_alpha: [2 * DELTA_NET.heads, width],
      ssm_conv1d: [3 * inner, convolution],
      ssm_norm: [DELTA_NET.headSize],
      ssm_out: [width, inner],
    }),
    ssm_a: [DELTA_NET.heads],
    "ssm_dt.bias": [DELTA_NET.heads],
  };
  const full = Math.floor(layers / period);
  const recurrentBytes = 4 * inner * (DELTA_NET.headSize + 3 * (convolution - 1));
  return {
    ...decoder("qwen35", dimensions, settings, (layer) => ({
      ...((layer + 1) % period === 0 ? gatedAttention : deltaNet),
      ...mlp(dimensions, "post_attention_norm"),
    })),
    stateBytes: (tokens) => full * kvBytes(dimensions, tokens) + (layers - full) * recurrentBytes,
  };
}

const EXPERTS = { count: 64, used: 8 };

function qwen3Moe(dimensions: Dimensions): Blueprint {
  const { vocabulary, width, inner } = dimensions;
  const { count, used } = EXPERTS;
  const settings = {
    feed_forward_length: used * inner,
    expert_count: count,
    expert_used_count: used,
    expert_feed_forward_length: inner,
  };
  const experts = weights({
    ffn_norm: [width],
    ffn_gate_inp: [count, width],
    ffn_gate_exps: [count, inner, width],
    ffn_up_exps: [count, inner, width],
    ffn_down_exps: [count, width, inner],
  });
  const layer = { ...attention(dimensions), ...headNorms(dimensions), ...experts };
  return {
    ...decoder("qwen3moe", dimensions, settings, () => layer, { "output.weight": [vocabulary, width] }),
    shareRead: (tensor) => (tensor === "token_embd.weight" ? 1 / vocabulary : /_exps/.test(tensor) ? used / count : 1),
  };
}

const PERIODS = new Map([
  [gemma3, GEMMA.period],
  [qwen35, DELTA_NET.period],
]);
