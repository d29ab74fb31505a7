// What the models share in which only some layers have attention: the settings that tell which, and the short causal
// convolution of the other layers.
import type { Tensor } from "../../index.js";
import { type Chunk, type FolderTensor, type Stored, stored } from "../architecture.js";
import { type Heads, readHeads } from "./attention.js";
import type { Decoder, LayerScope } from "./decoder.js";

/** Keeps `convert` from writing a hybrid whose layers are all of one kind, since llama.cpp aborts on one. */
export function needsBothKindsInGguf({ config }: Decoder, attends: readonly boolean[]): void {
  if (new Set(attends).size > 1) return;
  config.fixedInGguf("layer_types", "one kind of layer", "layers with attention and without");
}

/**
 * The heads, and whether each layer has attention. GGUF marks one that has not by giving it no key-value heads.
 * @param attendsInFolder What config.json says of each layer.
 */
export function readHybridHeads(
  decoder: Decoder,
  attendsInFolder: readonly boolean[],
  defaults: Partial<Heads> = {},
): Heads & { readonly attends: readonly boolean[] } {
  const { config, layers } = decoder;
  let counts: readonly number[] = [];
  const heads = readHeads(decoder, defaults, (heads) => {
    const count = config.transformers.count("num_key_value_heads", defaults.kvHeads ?? heads);
    const implied = attendsInFolder.includes(false) ? attendsInFolder.map((has) => (has ? count : 0)) : count;
    counts = config.perLayer<number>([() => implied, "attention.head_count_kv"], layers, heads);
    const [kvHeads = heads, other] = new Set(counts.filter((each) => each > 0));
    config.check(other === undefined, `its layers have ${kvHeads} or ${other} key-value heads, and must all be alike`);
    return kvHeads;
  });
  return { ...heads, attends: counts.map((count) => count > 0) };
}

export interface ConvolutionOptions {
  readonly channels: number;
  readonly size: number;
  /** Whether a folder has a bias. */
  readonly bias?: boolean;
  /** Puts a folder's channels in GGUF's order. */
  readonly reorder?: (tensor: FolderTensor) => FolderTensor;
}

/** A causal depthwise convolution of `[tokens, channels]`, which a folder stores as a `Conv1d`. */
export function causalConvolution(
  layer: LayerScope,
  [module, gguf]: readonly [module: string, gguf: string],
  { channels, size, bias, reorder = (tensor): FolderTensor => tensor }: ConvolutionOptions,
): Stored<(x: Tensor, chunk: Chunk) => Tensor> {
  const hasBias = layer.decoder.config.isGguf ? layer.hasInGguf(`${gguf}.bias`) : bias;
  const weights = stored.module(layer.name(module, gguf), [channels, size], {
    bias: hasBias,
    from: ({ shape, read }) => reorder(shape.length === 1 ? read() : read([channels, 1, size]).reshape(shape)),
  });
  return stored.block(weights, ({ weight, bias }) => (x: Tensor, chunk: Chunk): Tensor => {
    const convolved = chunk.convolve(layer.index, x, weight);
    return bias ? convolved.add(bias) : convolved;
  });
}
