// Classifies a model's weights by their llama.cpp names: which may be quantised, and the role and layer of each.
import { isInteger, type TensorInfo } from "../dtypes/layout.js";
import type { GgufMetadata } from "../formats/gguf/metadata.js";

const ROLE_PATTERNS = {
  output: /^output\.weight$/,
  embedding: /^(per_layer_)?token_embd\.weight$/,
  query: /attn_q\.weight/,
  key: /attn_k\.weight/,
  value: /attn_(v|qkv|qkv_gate|kv_b)\.weight/,
  attentionOutput: /attn_output\.weight/,
  up: /ffn_(up|gate)/,
  down: /ffn_down/,
};

export type TensorRole = keyof typeof ROLE_PATTERNS | "other";

/** Weights that are small or sensitive, or that llama.cpp passes to ops without quantised support. */
const NEVER_QUANTIZED: readonly RegExp[] = [
  /_norm\.weight/,
  /ffn_gate_inp\.weight/,
  /(^|\.)position_embd\.|^token_types\.|attn_rel_b\.|\.rel_pos|\.patch_(embd|merger)|sam\.(pos_embd|neck\.|net_)/,
  /ssm_conv1d|shortconv\.conv\.|conv\.(dw|pw\d)\.|conv_dw\./,
  /time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight/,
  /altup|laurel|per_layer_model_proj|engram_gate\.weight|indexer\.[kq]_proj\.weight/,
  /conv2d_spatial\.weight|^a\.conv1d\.|^a\.gen\.wav\.quant\.|a\.rvq\.codebook|mm\.a\.code_embd/,
];

/** Our own keys: the tensors whose names do not show that they must stay exact, or that they have a row for each token. */
const ROLE_KEYS = { exact: "quantize.exact", vocabulary: "quantize.vocabulary" } as const;

/** The metadata that tells the quantiser what an architecture has declared, where it could not tell from the names. */
export function roleKeys(
  tensors: readonly TensorInfo[],
  declared: Readonly<Record<keyof typeof ROLE_KEYS, readonly string[]>>,
): Record<string, string[] | undefined> {
  const atRisk = new Set(quantizable(tensors).map(({ name }) => name));
  const exact = declared.exact.filter((name) => atRisk.has(name));
  const vocabulary = declared.vocabulary.filter((name) => !["embedding", "output"].includes(roleByName(name)));
  const unlessEmpty = (names: string[]): string[] | undefined => (names.length > 0 ? names : undefined);
  return { [ROLE_KEYS.exact]: unlessEmpty(exact), [ROLE_KEYS.vocabulary]: unlessEmpty(vocabulary) };
}

function roleByName(name: string): TensorRole {
  return (Object.entries(ROLE_PATTERNS).find(([, pattern]) => pattern.test(name))?.[0] ?? "other") as TensorRole;
}

/** What the rules of a mix may depend on. */
export interface WeightInfo {
  readonly role: TensorRole;
  readonly layer: number;
  readonly layers: number;
  /** How many weights of its role come before it. A layer with a shared expert has two of each MLP role. */
  readonly ordinal: number;
  readonly rowLength: number;
  /** Whether the tensor stacks one matrix for each MoE expert. Other tensors have three axes too. */
  readonly stacked: boolean;
  readonly architecture: string;
  readonly experts: number;
  /** Query heads for each KV head. */
  readonly gqaRatio: number;
}

function layerOf({ name }: TensorInfo): number {
  return Number(/(?:^|\.)blk\.(\d+)\./.exec(name)?.[1] ?? 0);
}

/** Describes each tensor that may change its type, by name. */
export function classifyWeights(tensors: readonly TensorInfo[], metadata: GgufMetadata): Map<string, WeightInfo> {
  const architecture = String(metadata.get("general.architecture"));
  // A hyperparameter that varies by layer is an array.
  const hyperparameter = (key: string): number => Number([metadata.get(`${architecture}.${key}`)].flat()[0]) || 0;
  const heads = hyperparameter("attention.head_count");
  const model = {
    architecture,
    experts: hyperparameter("expert_count"),
    gqaRatio: heads / (hyperparameter("attention.head_count_kv") || heads || 1),
    layers: hyperparameter("block_count") || tensors.reduce((max, tensor) => Math.max(max, layerOf(tensor) + 1), 0),
  };

  const tied = !tensors.some(({ name }) => ROLE_PATTERNS.output.test(name));
  const [exact, vocabulary] = Object.values(ROLE_KEYS).map((key) => new Set<unknown>([metadata.get(key)].flat()));
  const weights = quantizable(tensors)
    .filter(({ name }) => !exact.has(name))
    .sort((a, b) => layerOf(a) - layerOf(b) || (a.name < b.name ? -1 : 1));
  const valueCount = weights.filter(({ name }) => ROLE_PATTERNS.value.test(name)).length;
  const infos = new Map<string, WeightInfo>();
  const seen = new Map<TensorRole, number>();
  for (const tensor of weights) {
    const { name, shape } = tensor;
    const named = vocabulary.has(name) ? "output" : roleByName(name);
    const role = named === "embedding" && tied ? "output" : named;
    const ordinal = seen.get(role) ?? 0;
    seen.set(role, ordinal + 1);
    // In a hybrid model only some layers have attention, and V projections are counted among those layers.
    const position = role === "value" ? { layer: ordinal, layers: valueCount } : { layer: layerOf(tensor) };
    const stacked = /_(ch)?exps\./.test(name);
    infos.set(name, { ...model, ...position, role, ordinal, stacked, rowLength: shape[shape.length - 1] });
  }
  return infos;
}

function quantizable(tensors: readonly TensorInfo[]): TensorInfo[] {
  const matrices = tensors.filter(({ dtype, shape }) => !isInteger(dtype) && shape.slice(0, -1).some((n) => n > 1));
  const named = matrices.filter(({ name }) => name.endsWith("weight"));
  // If no name ends in "weight", the model follows another convention, and every matrix counts.
  return (named.length > 0 ? named : matrices).filter(({ name }) => !NEVER_QUANTIZED.some((kind) => kind.test(name)));
}
