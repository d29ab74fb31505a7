// What an architecture says of itself in llama.cpp's terms, and how a checkpoint is matched against that.
import { GgmlError } from "../../base/errors.js";
import type { TensorInfo, TensorSource } from "../../dtypes/layout.js";
import type { GgufInput } from "../../formats/gguf/metadata.js";
import { quote, shapeText } from "../../formats/messages.js";
import { type LazyTensor, lazyTensorsOf } from "../../formats/tensors/lazy-tensor.js";
import { recode } from "../../formats/tensors/recode.js";
import { isCopy, tensorFinder } from "../../formats/transformers/rearrange.js";
import { checkNoHead, isBuffer } from "../../formats/transformers/variants.js";
import type { Settings } from "./model-files.js";

export type Keys = Record<string, GgufInput | undefined>;

export const KEEP_NAMES =
  "To keep every tensor under its own name, convert the weights from a folder without config.json";

/** One tensor of the checkpoint, the shape that it must have there, and what becomes of it. */
export interface TensorRule {
  readonly from: string;
  readonly to: string;
  readonly shape: readonly number[];
  readonly arrange?: (tensor: LazyTensor) => LazyTensor;
}

export interface Architecture {
  /** Without the architecture's name in front. */
  readonly hyperparameters: Keys;
  /** Whether it embeds texts, where the others generate them. */
  readonly isEncoder?: boolean;
  readonly vocabularySize: number;
  readonly contextLength: number;
  readonly layers: number;
  /** A checkpoint of the model without its head lacks this at the start of each name. */
  readonly prefix: string;
  /** Heads that some checkpoints hold, and that take no part in the result. */
  readonly ignored: RegExp;
  /** Whether the checkpoint may hold just one of the token embedding and the output layer. */
  readonly isTied?: boolean;
  readonly outerTensors: readonly TensorRule[];
  layerTensors(layer: number): TensorRule[];
  /** Tensors that llama.cpp wants, but that come from the config. */
  readonly computedTensors: readonly LazyTensor[];
}

export type ReadArchitecture = (config: Settings) => Architecture;

/** The rules for a module's weight and, if it has one, its bias. */
export function moduleRules(module: TensorRule, biasLength?: number): TensorRule[] {
  const weight = { ...module, from: `${module.from}.weight`, to: `${module.to}.weight` };
  if (biasLength === undefined) return [weight];
  return [weight, { from: `${module.from}.bias`, to: `${module.to}.bias`, shape: [biasLength] }];
}

/** False for weights that only lie beside the config, such as an adapter's. */
export function belongsTo({ prefix }: Architecture, checkpoint: readonly TensorInfo[]): boolean {
  return checkpoint.some(
    ({ name }) => name.startsWith(prefix) || /^(wte|embed_tokens|embeddings\.word_embeddings)\.weight$/.test(name),
  );
}

/** The checkpoint under llama.cpp's names. Each of its tensors must be accounted for. */
export async function renameTensors(
  architecture: Architecture,
  source: TensorSource,
  signal: AbortSignal | undefined,
): Promise<LazyTensor[]> {
  const { prefix, ignored } = architecture;
  const checkpoint = lazyTensorsOf(source);
  const find = tensorFinder(checkpoint, prefix);
  const unclaimed = new Set(checkpoint.map(({ name }) => name));

  /** A tied output layer is left out, unless it is stored and differs from the embedding. */
  async function withoutCopies(rules: readonly TensorRule[]): Promise<readonly TensorRule[]> {
    const [input, output] = ["token_embd.weight", "output.weight"].map((to) => rules.find((rule) => rule.to === to));
    if (!architecture.isTied || !input || !output) return rules;
    const [table, head] = [find(input.from), find(output.from)];
    if (table && head && !(await isCopy(source, [table, head], signal))) return rules;
    if (head) unclaimed.delete(head.name);
    const rest = rules.filter((rule) => rule !== output);
    return table || !head ? rest : rest.map((rule) => (rule === input ? { ...input, from: output.from } : rule));
  }

  function claim({ from, to, shape, arrange }: TensorRule): LazyTensor {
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
    unclaimed.delete(found.name);
    const tensor = found.dtype === "f64" ? recode(found, "f32") : found;
    return { ...(arrange?.(tensor) ?? tensor), name: to };
  }

  const tensors = (await withoutCopies(architecture.outerTensors)).map(claim);
  for (let layer = 0; layer < architecture.layers; layer++)
    tensors.push(...architecture.layerTensors(layer).map(claim));
  const strays = [...unclaimed].filter((name) => !isBuffer(name) && !ignored.test(name));
  checkNoHead(strays);
  if (strays.length > 0) {
    throw new GgmlError(
      "UNSUPPORTED",
      `llama.cpp's form of this model has no place for ${quote(strays[0])}. ${KEEP_NAMES}`,
    );
  }
  return [...architecture.computedTensors, ...tensors];
}

export function withPrefix(prefix: string, keys: Keys): Keys {
  return Object.fromEntries(Object.entries(keys).map(([key, value]) => [`${prefix}.${key}`, value]));
}
