// The frame of a decoder: its common settings, the names of a layer's weights, and the stack of layers between the token
// embedding and the output layer.
import { show } from "../../base/values.js";
import { GgmlError, layerNorm, rmsNorm, type Tensor } from "../../index.js";
import {
  type Checkpoint,
  type Chunk,
  type Config,
  type FromFolder,
  type LanguageNetwork,
  type LayerCache,
  type Linear,
  type LinearOptions,
  type Name,
  type Stored,
  type StoredLinear,
  stored,
} from "../architecture.js";

/** Far above any real model's. It bounds what a config can make us allocate before the weights have been checked. */
const MAX_LAYERS = 4096;

export interface DecoderOptions {
  /** What transformers assumes where config.json is silent. */
  readonly defaults?: Partial<
    Pick<Decoder, "vocabularySize" | "contextLength" | "layers" | "width" | "eps" | "isTied">
  >;
  /** The default is RMS norm. With `"offsetRms"`, as in Gemma, a folder stores each weight less 1. */
  readonly norm?: "rms" | "offsetRms" | "layer";
  /** The norms' epsilon in config.json. The default is `rms_norm_eps`. */
  readonly epsKey?: string;
  /** What the tensors' names start with in a folder. The default is `model.`. */
  readonly prefix?: string;
}

/** A checkpoint, with the settings that every decoder has. */
export interface Decoder extends Checkpoint {
  readonly vocabularySize: number;
  readonly contextLength: number;
  readonly layers: number;
  readonly width: number;
  readonly eps: number;
  /** Whether the token embedding may serve as the output layer. */
  readonly isTied: boolean;
  readonly prefix: string;
  /** A norm of the model's kind, over the last axis. */
  norm(name: Name, size?: number): Stored<Linear>;
}

/** Declares the weights of one layer, by their names within it in transformers and in GGUF. */
export interface LayerScope {
  readonly decoder: Decoder;
  readonly index: number;
  name(module: string, gguf: string): Name;
  /** Whether this is a GGUF file in which the layer has this tensor. */
  hasInGguf(tensor: string): boolean;
  /** The `bias` option is for a folder. In a GGUF file, a layer has a bias if one is stored. */
  linear(module: string, gguf: string, shape: readonly [number, number], options?: LinearOptions): StoredLinear;
  norm(module: string, gguf: string, size?: number): Stored<Linear>;
}

/**
 * Maps `[tokens, width]` to `[rows, width]`. One that mixes tokens gives only the rows that `chunk.needed` keeps. A whole
 * layer also gets its part of the stack's `layerInputs`.
 */
export type Block = (x: Tensor, chunk: Chunk, layerInput?: Tensor) => Tensor;

/** A layer, or its part that mixes tokens, with the state that it keeps between chunks. */
export interface DecoderLayer {
  readonly cache: LayerCache;
  readonly forward: Stored<Block>;
}

export function readDecoder(checkpoint: Checkpoint, options: DecoderOptions = {}): Decoder {
  const { config, ggufShapes } = checkpoint;
  const { defaults = {}, norm: kind = "rms", epsKey = "rms_norm_eps", prefix = "model." } = options;
  const layers = config.count(["num_hidden_layers", "block_count"], { transformers: defaults.layers });
  config.check(layers <= MAX_LAYERS, `it has ${layers} layers, and the limit is ${MAX_LAYERS}`);
  const width = config.count(["hidden_size", "embedding_length"], { transformers: defaults.width });
  const ggufEps = kind === "layer" ? "attention.layer_norm_epsilon" : "attention.layer_norm_rms_epsilon";
  const eps = config.number([epsKey, ggufEps], { transformers: defaults.eps ?? 1e-6 });
  const from: FromFolder | undefined = kind === "offsetRms" ? (folder) => folder.read().map((x) => x + 1) : undefined;
  return {
    ...checkpoint,
    vocabularySize: readVocabularySize(checkpoint, defaults.vocabularySize),
    contextLength: readContextLength(config, defaults.contextLength),
    layers,
    width,
    eps,
    isTied: config.transformers.flag("tie_word_embeddings", {
      transformers: defaults.isTied ?? false,
      gguf: !ggufShapes?.has("output.weight"),
    }),
    prefix,
    norm: (name: Name, size = width): Stored<Linear> =>
      stored.block(stored.module(name, [size], { bias: kind === "layer", from }), (affine) => {
        const normalize = kind === "layer" ? layerNorm : rmsNorm;
        return (x: Tensor): Tensor => normalize(x, { ...affine, eps });
      }),
  };
}

/** A GGUF file's key for it is optional, and can be stale, so its token embedding decides. */
export function readVocabularySize({ config, ggufShapes }: Checkpoint, fallback?: number): number {
  if (ggufShapes) return ggufShapes.get("token_embd.weight")?.[0] ?? 0;
  return config.count(["vocab_size", "vocab_size"], fallback);
}

function readContextLength(config: Config, fallback: number | undefined): number {
  return config.count(["max_position_embeddings", "context_length"], { transformers: fallback });
}

/**
 * What each layer's type in config.json stands for, or undefined if it has no `layer_types`.
 * @param meanings By the names of the types that the architecture has.
 */
export function readLayerTypes<T>({ config, layers }: Decoder, meanings: Readonly<Record<string, T>>): T[] | undefined {
  const json = config.transformers;
  if (!json.has("layer_types")) return undefined;
  const types = json.texts("layer_types");
  config.check(types.length === layers, `"layer_types" has ${types.length} items, for ${layers} layers`);
  return types.map((type) => {
    if (Object.hasOwn(meanings, type)) return meanings[type];
    const reason = `${config.label} has ${show(type)} in "layer_types", which is not supported`;
    throw new GgmlError("UNSUPPORTED", `${reason}; the known values are ${Object.keys(meanings).map(show).join(", ")}`);
  });
}

function layerScope(decoder: Decoder, index: number): LayerScope {
  const name = (module: string, gguf: string): Name => [
    `${decoder.prefix}layers.${index}.${module}`,
    `blk.${index}.${gguf}`,
  ];
  const hasInGguf = (tensor: string): boolean => decoder.ggufShapes?.has(`blk.${index}.${tensor}`) ?? false;
  return {
    decoder,
    index,
    name,
    hasInGguf,
    linear(module, gguf, shape, options): StoredLinear {
      const bias = decoder.config.isGguf ? hasInGguf(`${gguf}.bias`) : options?.bias;
      return stored.linear(name(module, gguf), shape, { ...options, bias });
    },
    norm: (module, gguf, size): Stored<Linear> => decoder.norm(name(module, gguf), size),
  };
}

/** The usual layer: the mixer and then the MLP each read a norm of the residual stream, and add to it. */
export function preNormLayer(
  layer: LayerScope,
  mixer: DecoderLayer,
  mlp: Stored<Block>,
  options: {
    /** By default `input_layernorm` and `post_attention_layernorm`, which are `attn_norm` and `ffn_norm` in GGUF. */
    readonly norms?: readonly [Stored<Linear>, Stored<Linear>];
    /** Multiplies what each part adds. */
    readonly residualScale?: number;
  } = {},
): DecoderLayer {
  const [mixerNorm, mlpNorm] = options.norms ?? [
    layer.norm("input_layernorm", "attn_norm"),
    layer.norm("post_attention_layernorm", "ffn_norm"),
  ];
  const forward = stored.block(
    { mixerNorm, mixer: mixer.forward, mlpNorm, mlp },
    (parts): Block =>
      (x, chunk) => {
        const mixed = parts.mixer(parts.mixerNorm(x), chunk);
        x = chunk.needed(layer.index, x).add(scaled(mixed, options.residualScale));
        return x.add(scaled(parts.mlp(parts.mlpNorm(x), chunk), options.residualScale));
      },
  );
  return { cache: mixer.cache, forward };
}

export interface StackOptions {
  /** Multiplies the token embeddings. */
  readonly embeddingScale?: number;
  /** From the scaled token embeddings, `[tokens, layers, size]`: an input for each layer, beside the residual stream. */
  readonly layerInputs?: Stored<Block>;
  /** Multiplies the logits. */
  readonly logitScale?: number;
  /** Unless this is 0, a logit `x` becomes `softcap * tanh(x / softcap)`. */
  readonly softcap?: number;
  /** The modules outside the layers. By default they are named as in Llama. */
  readonly names?: { readonly embedding?: Name; readonly norm?: Name; readonly output?: Name };
  /** Stored tensors that do not affect the result. */
  readonly ignore?: readonly RegExp[];
}

export interface DecoderNetwork extends LanguageNetwork {
  readonly width: number;
  /** The final norm's `[rows, width]`, from which the logits are made. */
  hidden(chunk: Chunk): Tensor;
}

/** Loads the token embedding, the layers that `declare` gives, the final norm and the output layer. */
export async function loadDecoder(
  decoder: Decoder,
  declare: (layer: LayerScope) => DecoderLayer,
  options: StackOptions = {},
): Promise<DecoderNetwork> {
  const { vocabularySize, contextLength, width, prefix, isTied } = decoder;
  const { embeddingScale, logitScale, softcap = 0, names = {}, ignore = [] } = options;
  const cache: LayerCache[] = [];
  const { embedding, layerInputs, layers, norm } = await decoder.load(
    {
      embedding: stored.embedding(names.embedding ?? [`${prefix}embed_tokens`, "token_embd"], [vocabularySize, width], {
        output: names.output ?? ["lm_head", "output"],
        tied: isTied || decoder.mayLackHead,
      }),
      layerInputs: options.layerInputs,
      layers: stored.layers(decoder.layers, (index) => {
        const layer = declare(layerScope(decoder, index));
        cache[index] = layer.cache;
        return layer.forward;
      }),
      norm: decoder.norm(names.norm ?? [`${prefix}norm`, "output_norm"]),
    },
    // A value head serves only reinforcement learning.
    { optionalPrefix: prefix, ignore: [/^v_head\./, ...ignore] },
  );

  // From here on, layers write no state, so a prompt's other tokens need not go through them.
  const firstStateless =
    cache.findLastIndex((each) => each.sharesWith === undefined || each.convolution || each.recurrent) + 1;

  function hidden(chunk: Chunk): Tensor {
    let x = scaled(embedding.embed(chunk.tokens), embeddingScale);
    let inputs = layerInputs?.(x, chunk);
    for (const [index, layer] of layers.entries()) {
      const last = index === firstStateless ? chunk.lastToken?.() : undefined;
      if (last) [x, inputs, chunk] = [last.pick(x), inputs && last.pick(inputs), last.chunk];
      x = layer(x, chunk, inputs?.select(1, index));
    }
    return norm(x);
  }
  function logits(chunk: Chunk): Tensor {
    const scores = scaled(embedding.unembed(hidden(chunk)), logitScale);
    return softcap === 0 ? scores : scores.div(softcap).tanh().mul(softcap);
  }
  return { vocabularySize, contextLength, width, cache, hidden, logits };
}

function scaled(x: Tensor, factor = 1): Tensor {
  return factor === 1 ? x : x.mul(factor);
}
