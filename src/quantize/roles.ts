// What each tensor is for, going by llama.cpp's names, and where it stands in its model.

import type { TensorInfo } from "../dtypes/layout.js";
import { isInteger } from "../dtypes/layout.js";
import type { GgufMetadata } from "../formats/gguf/metadata.js";

const ROLE_NAMES = {
  output: /^output\.weight$/,
  embedding: /^(per_layer_)?token_embd\.weight$/,
  query: /attn_q\.weight/,
  key: /attn_k\.weight/,
  value: /attn_(v|qkv|qkv_gate|kv_b)\.weight/,
  attentionOutput: /attn_output\.weight/,
  up: /ffn_(up|gate)/,
  down: /ffn_down/,
};

export type Role = keyof typeof ROLE_NAMES | "other";

/** Weights that are small or sensitive, or that llama.cpp gives to ops which take no quantised type. */
const LEFT_ALONE: readonly RegExp[] = [
  /_norm\.weight/,
  /ffn_gate_inp\.weight/,
  /(^|\.)position_embd\.|^token_types\.|attn_rel_b\.|\.rel_pos|\.patch_(embd|merger)|sam\.(pos_embd|neck\.|net_)/,
  /ssm_conv1d|shortconv\.conv\.|conv\.(dw|pw\d)\.|conv_dw\./,
  /time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight/,
  /altup|laurel|per_layer_model_proj|engram_gate\.weight|indexer\.[kq]_proj\.weight/,
  /conv2d_spatial\.weight|^a\.conv1d\.|^a\.gen\.wav\.quant\.|a\.rvq\.codebook|mm\.a\.code_embd/,
];

/** What the rules may ask about a weight. */
export interface Place {
  readonly role: Role;
  readonly layer: number;
  readonly layers: number;
  readonly rowLength: number;
  /** Whether the tensor is a stack of matrices, one for each expert. Other tensors have three axes too. */
  readonly stacked: boolean;
  readonly architecture: string;
  readonly experts: number;
  /** Query heads for each key head. */
  readonly sharing: number;
}

function layerOf({ name }: TensorInfo): number {
  return Number(/(?:^|\.)blk\.(\d+)\./.exec(name)?.[1] ?? 0);
}

/** The place of each tensor that may change its type, by name. */
export function placeWeights(tensors: readonly TensorInfo[], metadata: GgufMetadata): Map<string, Place> {
  const architecture = String(metadata.get("general.architecture"));
  // A setting that varies by layer is an array.
  const setting = (key: string): number => Number([metadata.get(`${architecture}.${key}`)].flat()[0]) || 0;
  const heads = setting("attention.head_count");
  const model = {
    architecture,
    experts: setting("expert_count"),
    sharing: heads / (setting("attention.head_count_kv") || heads || 1),
    layers: setting("block_count") || tensors.reduce((most, tensor) => Math.max(most, layerOf(tensor) + 1), 0),
  };

  const tied = !tensors.some(({ name }) => ROLE_NAMES.output.test(name));
  const weights = weightsAmong(tensors).sort((a, b) => layerOf(a) - layerOf(b));
  const valueCount = weights.filter(({ name }) => ROLE_NAMES.value.test(name)).length;
  const places = new Map<string, Place>();
  let valuesSeen = 0;
  for (const tensor of weights) {
    const { name, shape } = tensor;
    const named = (Object.entries(ROLE_NAMES).find(([, pattern]) => pattern.test(name))?.[0] ?? "other") as Role;
    const role = named === "embedding" && tied ? "output" : named;
    // In a hybrid model only some layers have attention, and only those count.
    const position = role === "value" ? { layer: valuesSeen++, layers: valueCount } : { layer: layerOf(tensor) };
    const stacked = /_(ch)?exps\./.test(name);
    places.set(name, { ...model, ...position, role, stacked, rowLength: shape[shape.length - 1] });
  }
  return places;
}

function weightsAmong(tensors: readonly TensorInfo[]): TensorInfo[] {
  const matrices = tensors.filter(({ dtype, shape }) => !isInteger(dtype) && shape.slice(0, -1).some((n) => n > 1));
  const named = matrices.filter(({ name }) => name.endsWith("weight"));
  // A model that calls nothing a weight follows some other convention.
  return (named.length > 0 ? named : matrices).filter(({ name }) => !LEFT_ALONE.some((kind) => kind.test(name)));
}
