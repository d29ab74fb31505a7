// RoPE's settings in both formats: its base, the part of each head that it rotates, and its scaling.
import { isRecord, show } from "../../base/values.js";
import { GgmlError, type RopeOptions, rope, type Tensor, tensor } from "../../index.js";
import { type Checkpoint, type Chunk, type Config, type Stored, stored } from "../architecture.js";

/** Far above any real model's. It bounds what a config can make us allocate before the weights have been checked. */
const MAX_HEAD_SIZE = 2 ** 16;
const FACTORS_TENSOR = "rope_freqs.weight";

export interface RotaryOptions {
  readonly headSize: number;
  readonly contextLength: number;
  /** What transformers assumes for the base. The default is 10,000. */
  readonly defaultBase?: number;
  /** If the model may rotate only a part of each head: what transformers assumes for `partial_rotary_factor`. */
  readonly defaultFraction?: number;
  /** Whether GGUF files reorder the rows of Q and K, so that adjacent elements form a pair. */
  readonly interleavesInGguf?: boolean;
  /** Whether llama.cpp reads Llama 3's frequency factors for this architecture. */
  readonly hasFactorsInGguf?: boolean;
  /** The scaling's part of config.json, if that is not `rope_scaling` or `rope_parameters` itself. */
  readonly settings?: Config;
}

export interface Rotary {
  /** Rotates `[tokens, heads, headSize]`. */
  readonly rotate: Stored<(x: Tensor, chunk: Pick<Chunk, "positions">) => Tensor>;
  /** The option for the projections of Q and K. */
  readonly ggufRow: ((row: number) => number) | undefined;
}

/** RoPE with linear, YaRN or Llama 3 scaling. */
export function readRotary(checkpoint: Checkpoint, options: RotaryOptions): Rotary {
  const { config, ggufShapes } = checkpoint;
  const { headSize, interleavesInGguf = false } = options;
  const { rotation, factors } = readRotation(config, options);
  const pairs = (rotation.dimensions ?? headSize) / 2;
  const hasFactors = ggufShapes?.has(FACTORS_TENSOR) ?? factors !== undefined;
  const declared = hasFactors
    ? stored.tensor(FACTORS_TENSOR, [pairs], { from: (folder) => folder.constant(factors ?? []) })
    : undefined;
  const interleaved = config.isGguf && interleavesInGguf;
  return {
    rotate: stored.block(
      declared,
      (frequencyFactors) =>
        (x: Tensor, { positions }: Pick<Chunk, "positions">): Tensor =>
          rope(x, positions.unsqueeze(-1), { ...rotation, frequencyFactors, interleaved }),
    ),
    ggufRow: interleavesInGguf ? (row: number): number => interleavedRow(row, headSize) : undefined,
  };
}

/**
 * A checkpoint's frequency base and scaling (linear, YaRN or Llama 3), as options for `rope`. A GGUF file keeps Llama
 * 3's scaling in the tensor `rope_freqs.weight`, which the architecture loads as `frequencyFactors`.
 */
export function readRope(
  { config }: Checkpoint,
  { headSize, contextLength }: { readonly headSize: number; readonly contextLength: number },
): RopeOptions {
  const { rotation, factors } = readRotation(config, { headSize, contextLength });
  return factors ? { ...rotation, frequencyFactors: tensor(factors) } : rotation;
}

/** The first half of a head goes to its even rows, and the second to its odd ones. */
function interleavedRow(row: number, headSize: number): number {
  const [index, half] = [row % headSize, headSize / 2];
  return row - index + 2 * (index % half) + Math.floor(index / half);
}

interface Rotation {
  readonly rotation: RopeOptions;
  /** The divisors of the pairs' frequencies, where config.json implies them. */
  readonly factors?: readonly number[];
}

function readRotation(config: Config, options: RotaryOptions): Rotation {
  const { headSize, contextLength, defaultBase = 10_000 } = options;
  config.check(headSize <= MAX_HEAD_SIZE, `the head size is ${headSize}, and the limit is ${MAX_HEAD_SIZE}`);
  const json = config.transformers;
  const settings = options.settings ?? scalingIn(json);
  const theta = (): number => settings.number("rope_theta", json.number("rope_theta", defaultBase));
  const base = config.number([theta, "rope.freq_base"], 10_000);
  const dimensions = readDimensions(config, settings, options);
  const plain = dimensions === headSize ? { base } : { base, dimensions };
  if (config.isGguf) return { rotation: { ...plain, ...scalingInGguf(config, contextLength) } };

  const types = ["default", "dynamic", "linear", "yarn", "llama3"] as const;
  const type = settings.choice(settings.has("rope_type") ? "rope_type" : "type", types, "default");
  // Dynamic NTK scaling has no effect within the context length.
  if (type === "default" || type === "dynamic") return { rotation: plain };
  const factor = settings.number("factor");
  settings.check(factor > 0, "the factor must be above 0");
  // In transformers, the top-level key takes precedence.
  const key = "original_max_position_embeddings";
  const originalLength = json.count(key, settings.count(key, contextLength));
  if (type === "llama3") {
    if (!options.hasFactorsInGguf) config.fixedInGguf<string>("rope_type", type, "default");
    return { rotation: plain, factors: llama3Factors(settings, { base, dimensions, factor, originalLength }) };
  }
  config.inGguf({ "rope.scaling.type": type });
  const positionScale = 1 / config.number([() => factor, "rope.scaling.factor"]);
  if (type === "linear") return { rotation: { ...plain, positionScale } };
  config.inGguf({ "rope.scaling.original_context_length": originalLength });
  return { rotation: { ...plain, positionScale, ...yarnOf(config, settings, factor, originalLength) } };
}

function scalingIn(json: Config): Config {
  // transformers 5 gathered rope_theta and rope_scaling into rope_parameters.
  const settings = json.section(json.section("rope_scaling").keys().length > 0 ? "rope_scaling" : "rope_parameters");
  const nested = settings.keys().find((key) => isRecord(settings.get(key)));
  if (nested === undefined) return settings;
  const reason = `${settings.label} has settings for ${show(nested)}`;
  throw new GgmlError("UNSUPPORTED", `${reason}, but this architecture's RoPE does not vary by the type of layer`);
}

function readDimensions(config: Config, settings: Config, { headSize, defaultFraction }: RotaryOptions): number {
  const [json, key] = [config.transformers, "partial_rotary_factor"];
  let dimensions = headSize;
  if (defaultFraction === undefined) {
    for (const section of [json, settings]) section.choice(key, [1], 1);
    config.inGguf({ "rope.dimension_count": headSize });
  } else {
    const implied = (): number => Math.floor(headSize * settings.number(key, json.number(key, defaultFraction)));
    dimensions = config.count([implied, "rope.dimension_count"], headSize);
  }
  const rule = `RoPE needs an even ${dimensions === headSize ? "head size" : `size up to ${headSize}`}, not ${dimensions}`;
  config.check(dimensions % 2 === 0 && dimensions <= headSize, rule);
  return dimensions;
}

function scalingInGguf(config: Config, contextLength: number): RopeOptions {
  config.choice("rope.scaling.attn_factor", [1], 1);
  const type = config.choice("rope.scaling.type", ["none", "linear", "yarn"], "linear");
  // Early files have rope.scale_linear, and a factor of 0 stands for none.
  const factor = config.number("rope.scaling.factor", config.number("rope.scale_linear", 1)) || 1;
  if (type === "none") return {};
  if (type === "linear") return { positionScale: 1 / factor };
  // llama.cpp runs these architectures with YaRN's usual constants, where transformers would take the file's.
  config.choice("rope.scaling.yarn_beta_fast", [32], 32);
  config.choice("rope.scaling.yarn_beta_slow", [1], 1);
  config.choice("rope.scaling.yarn_ext_factor", [1, -1], 1);
  config.choice("rope.scaling.yarn_log_multiplier", [0], 0);
  config.choice("rope.scaling.yarn_truncate", [true], true);
  // yarn_attn_factor is ignored, as in llama.cpp. Public files have it from "attn_factor", which transformers ignores.
  const originalLength = config.count("rope.scaling.original_context_length", contextLength);
  return { positionScale: 1 / factor, yarn: { originalLength } };
}

function yarnOf(config: Config, settings: Config, factor: number, originalLength: number): RopeOptions {
  settings.check(factor >= 1, "YaRN's factor must be 1 or more");
  settings.choice("truncate", [true], true);
  for (const key of ["mscale", "mscale_all_dim"]) settings.choice(key, [0], 0);
  const usually = (key: string, usual: number): number => config.fixedInGguf(key, settings.number(key, usual), usual);
  const usualMagnitude = 1 + 0.1 * Math.log(factor);
  return {
    yarn: { originalLength, betaFast: usually("beta_fast", 32), betaSlow: usually("beta_slow", 1) },
    magnitude: usually("attention_factor", usualMagnitude) / usualMagnitude,
  };
}

/**
 * Llama 3 divides low frequencies by `factor`, keeps high ones, and interpolates between them by the number of rotations
 * that each made over the original context.
 */
function llama3Factors(
  settings: Config,
  { base, dimensions, factor, originalLength }: Record<"base" | "dimensions" | "factor" | "originalLength", number>,
): number[] {
  const [low, high] = [settings.number("low_freq_factor"), settings.number("high_freq_factor")];
  return Array.from({ length: dimensions / 2 }, (_, pair) => {
    const rotations = (originalLength * base ** ((-2 * pair) / dimensions)) / (2 * Math.PI);
    const blend = rotations <= low ? 0 : Math.min(1, (rotations - low) / (high - low));
    return 1 / (blend + (1 - blend) / factor);
  });
}
