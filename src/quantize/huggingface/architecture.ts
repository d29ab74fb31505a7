// What an architecture says of itself in llama.cpp's terms, and how a checkpoint is matched against that.
import { GgmlError } from "../../base/errors.js";
import type { TensorInfo } from "../../dtypes/source.js";
import type { GgufInput } from "../../formats/gguf/encode-value.js";
import { quote, shapeText } from "../../formats/messages.js";
import type { LazyTensor } from "../../formats/tensors/lazy-tensor.js";
import { recode } from "../../formats/tensors/recode.js";
import type { Settings } from "./settings.js";

export type Keys = Record<string, GgufInput | undefined>;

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
  readonly vocabularySize: number;
  readonly layers: number;
  /** A checkpoint of the model without its head lacks this at the start of each name. */
  readonly prefix: string;
  /** Buffers, and tied copies, that some checkpoints hold. */
  readonly redundant: RegExp;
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
  return checkpoint.some(({ name }) => name.startsWith(prefix) || /^(wte|embed_tokens)\.weight$/.test(name));
}

/** The checkpoint under llama.cpp's names. Each of its tensors must be accounted for. */
export function renameTensors(architecture: Architecture, checkpoint: readonly LazyTensor[]): LazyTensor[] {
  const { prefix, redundant } = architecture;
  const unclaimed = new Map(checkpoint.map((tensor) => [tensor.name, tensor]));

  function claim({ from, to, shape, arrange }: TensorRule): LazyTensor {
    const found = unclaimed.get(from) ?? unclaimed.get(from.replace(prefix, ""));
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

  const tensors = architecture.outerTensors.map(claim);
  for (let layer = 0; layer < architecture.layers; layer++)
    tensors.push(...architecture.layerTensors(layer).map(claim));
  const stray = [...unclaimed.keys()].find((name) => !redundant.test(name));
  if (stray !== undefined) {
    const fix = "to keep every tensor under its own name, convert the weights from a folder without config.json";
    throw new GgmlError("UNSUPPORTED", `llama.cpp's form of this model has no place for ${quote(stray)}; ${fix}`);
  }
  return [...architecture.computedTensors, ...tensors];
}

export function withPrefix(prefix: string, keys: Keys): Keys {
  return Object.fromEntries(Object.entries(keys).map(([key, value]) => [`${prefix}.${key}`, value]));
}
