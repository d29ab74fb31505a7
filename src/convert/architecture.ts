// An architecture as the converter sees it: its GGUF hyperparameters, and a map from the checkpoint's tensor names to
// llama.cpp's. `renameTensors` checks a checkpoint against that map, and applies it.
import { GgmlError } from "../base/errors.js";
import type { TensorInfo, TensorSource } from "../dtypes/layout.js";
import type { GgufInput } from "../formats/gguf/metadata.js";
import { quote, shapeText } from "../formats/messages.js";
import { type LazyTensor, lazyTensorsOf } from "../formats/tensors/lazy-tensor.js";
import { recode } from "../formats/tensors/recode.js";
import { isCopy, tensorFinder } from "../formats/transformers/rearrange.js";
import { checkNoHead, isBuffer } from "../formats/transformers/variants.js";
import type { StrictConfig } from "./model-files.js";

export type MetadataKeys = Record<string, GgufInput | undefined>;

export const KEEP_NAMES =
  "To keep every tensor under its own name, convert the weights from a folder without config.json";

/** A tensor's name in the checkpoint and in GGUF, its expected shape in the checkpoint, and any change of layout. */
export interface TensorMapping {
  readonly from: string;
  readonly to: string;
  readonly shape: readonly number[];
  readonly transform?: (tensor: LazyTensor) => LazyTensor;
}

export interface ArchitectureMapping {
  /** GGUF keys, without the architecture's prefix. The converter adds the layer count, context and vocabulary size. */
  readonly hyperparameters: MetadataKeys;
  /** True for an embedding model, and false for a causal language model. */
  readonly isEncoder?: boolean;
  readonly vocabularySize: number;
  readonly contextLength: number;
  readonly layers: number;
  /** The base model's prefix in tensor names, which a checkpoint without a head omits. */
  readonly prefix: string;
  /** Auxiliary heads that some checkpoints hold, and that are dropped. */
  readonly ignored: RegExp;
  /** Whether the embeddings are tied, so that the checkpoint may hold only the embedding or only the output layer. */
  readonly isTied?: boolean;
  readonly outerTensors: readonly TensorMapping[];
  layerTensors(layer: number): TensorMapping[];
  /** Tensors that llama.cpp expects, but that are computed from the config. */
  readonly computedTensors: readonly LazyTensor[];
}

export type ReadMapping = (config: StrictConfig) => ArchitectureMapping;

/** Maps a module's weight and, if it has one, its bias. */
export function mapModule(module: TensorMapping, biasLength?: number): TensorMapping[] {
  const weight = { ...module, from: `${module.from}.weight`, to: `${module.to}.weight` };
  if (biasLength === undefined) return [weight];
  return [weight, { from: `${module.from}.bias`, to: `${module.to}.bias`, shape: [biasLength] }];
}

/** False for unrelated weights in the config's folder, such as an adapter's. */
export function belongsTo({ prefix }: ArchitectureMapping, checkpoint: readonly TensorInfo[]): boolean {
  return checkpoint.some(
    ({ name }) => name.startsWith(prefix) || /^(wte|embed_tokens|embeddings\.word_embeddings)\.weight$/.test(name),
  );
}

/** The checkpoint under llama.cpp's names. Each of its tensors must be accounted for. */
export async function renameTensors(
  architecture: ArchitectureMapping,
  source: TensorSource,
  signal: AbortSignal | undefined,
): Promise<LazyTensor[]> {
  const { prefix, ignored } = architecture;
  const checkpoint = lazyTensorsOf(source);
  const find = tensorFinder(checkpoint, prefix);
  const unmapped = new Set(checkpoint.map(({ name }) => name));

  /** A tied output layer is left out, unless it is stored and differs from the embedding. */
  async function dropTiedCopy(mappings: readonly TensorMapping[]): Promise<readonly TensorMapping[]> {
    const [input, output] = ["token_embd.weight", "output.weight"].map((to) =>
      mappings.find((mapping) => mapping.to === to),
    );
    if (!architecture.isTied || !input || !output) return mappings;
    const [table, head] = [find(input.from), find(output.from)];
    if (table && head && !(await isCopy(source, [table, head], signal))) return mappings;
    if (head) unmapped.delete(head.name);
    const rest = mappings.filter((mapping) => mapping !== output);
    return table || !head
      ? rest
      : rest.map((mapping) => (mapping === input ? { ...input, from: output.from } : mapping));
  }

  function mapTensor({ from, to, shape, transform }: TensorMapping): LazyTensor {
    const found = find(from);
    if (!found) {
      const fix = "if the file is one shard, give the model's folder";
      throw new GgmlError("NOT_FOUND", `the weights lack the tensor "${from}", which config.json calls for; ${fix}`);
    }
    if (!["f32", "f16", "bf16", "f64"].includes(found.dtype)) {
      const fix = "convert the model's unquantised weights";
      throw new GgmlError("UNSUPPORTED", `tensor "${found.name}" is stored as ${found.dtype}, not as floats; ${fix}`);
    }
    if (String(found.shape) !== String(shape)) {
      const shapes = `has shape ${shapeText(found.shape)}, but config.json calls for ${shapeText(shape)}`;
      throw new GgmlError("SHAPE", `tensor "${found.name}" ${shapes}; do the config and the weights belong together?`);
    }
    unmapped.delete(found.name);
    const tensor = found.dtype === "f64" ? recode(found, "f32") : found;
    return { ...(transform?.(tensor) ?? tensor), name: to };
  }

  const tensors = (await dropTiedCopy(architecture.outerTensors)).map(mapTensor);
  for (let layer = 0; layer < architecture.layers; layer++)
    tensors.push(...architecture.layerTensors(layer).map(mapTensor));
  const unexpected = [...unmapped].filter((name) => !isBuffer(name) && !ignored.test(name));
  checkNoHead(unexpected);
  if (unexpected.length > 0) {
    throw new GgmlError(
      "UNSUPPORTED",
      `llama.cpp's form of this model has no place for ${quote(unexpected[0])}. ${KEEP_NAMES}`,
    );
  }
  return [...architecture.computedTensors, ...tensors];
}

export function withPrefix(prefix: string, keys: MetadataKeys): MetadataKeys {
  return Object.fromEntries(Object.entries(keys).map(([key, value]) => [`${prefix}.${key}`, value]));
}
