// RoPE's settings in both formats: its base, the part of each head that it rotates, and its scaling.
import { isRecord, show } from "../../base/values.js";
import { Config } from "../../formats/transformers/config.js";
import { GgmlError, type RopeOptions, rope, type Tensor, tensor } from "../../index.js";
import { type Checkpoint, type Chunk, type Stored, stored } from "../architecture.js";

/** Far above any real model's. It bounds what a config can make us allocate before the weights have been checked. */
const MAX_HEAD_SIZE = 2 ** 16;
const FACTORS_TENSOR = "rope_freqs.weight";
const TRUNCATE_KEY = "rope.scaling.yarn_truncate";
/** The frequency factor with which GGUF files keep a pair from rotating. */
const UNROTATED = 1e30;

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
  /** Whether llama.cpp reads YaRN's betas and `mscale_all_dim` for this architecture. */
  readonly hasYarnInGguf?: boolean;
  /** If YaRN's `truncate` may be false: what it is in a GGUF file that lacks the key. */
  readonly truncatesInGguf?: boolean;
  /** What transformers assumes where config.json has no `rope_scaling` or `rope_parameters`. */
  readonly defaultScaling?: Readonly<Record<string, unknown>>;
  /** If RoPE is proportional, as in Gemma 4: the share of the pairs that rotate where config.json is silent. */
  readonly defaultProportion?: number;
  /** Whose RoPE this is, in a model that has one for each type of layer. */
  readonly layerType?: "full_attention" | "sliding_attention";
  /** The top-level keys of older configs, if they are not `rope_theta` and `partial_rotary_factor`. */
  readonly olderKeys?: { readonly base?: string; readonly fraction?: string };
}

export interface Rotary {
  /** How many elements of each head are rotated. */
  readonly dimensions: number;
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
  const hasFactors = ggufShapes ? ggufShapes.has(FACTORS_TENSOR) && !isSliding(options) : factors !== undefined;
  const declared = hasFactors
    ? stored.tensor(FACTORS_TENSOR, [pairs], { from: (folder) => folder.constant(factors ?? []) })
    : undefined;
  const interleaved = config.isGguf && interleavesInGguf;
  return {
    dimensions: 2 * pairs,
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

/** GGUF gives the RoPE of sliding layers keys of its own, which end in `_swa`, and no scaling. */
const isSliding = ({ layerType }: RotaryOptions): boolean => layerType === "sliding_attention";

/** RoPE without its scaling, and the part of config.json that describes the scaling. */
export function readUnscaledRope(
  config: Config,
  options: RotaryOptions,
): { base: number; dimensions: number; settings: Config } {
  const { headSize, layerType, olderKeys, defaultBase = 10_000 } = options;
  config.check(headSize <= MAX_HEAD_SIZE, `the head size is ${headSize}, and the limit is ${MAX_HEAD_SIZE}`);
  const json = config.transformers;
  const own = layerType ? json.section("rope_parameters").section(layerType) : scalingIn(json, options);
  const older = json.section("rope_scaling");
  const settings = layerType === "full_attention" && older.keys().length > 0 ? overlaid(own, older) : own;
  const theta = (): number => settings.number("rope_theta", json.number(olderKeys?.base ?? "rope_theta", defaultBase));
  const base = config.number([theta, isSliding(options) ? "rope.freq_base_swa" : "rope.freq_base"], 10_000);
  return { base, dimensions: readDimensions(config, settings, options), settings };
}

/** transformers lays `rope_scaling` over the full layers' `rope_parameters`, key by key. */
function overlaid(under: Config, over: Config): Config {
  const entries = [under, over].flatMap((each) => each.keys().map((key) => [key, each.get(key)]));
  return new Config(over.label, Object.fromEntries(entries));
}

function readRotation(config: Config, options: RotaryOptions): Rotation {
  const { headSize, contextLength, defaultProportion } = options;
  const json = config.transformers;
  const { base, dimensions, settings } = readUnscaledRope(config, options);
  const plain = dimensions === headSize ? { base } : { base, dimensions };
  if (config.isGguf) return { rotation: isSliding(options) ? plain : { ...plain, ...scalingInGguf(config, options) } };
  if (defaultProportion !== undefined) {
    return { rotation: plain, factors: proportionalFactors(settings, headSize, defaultProportion) };
  }

  const types = ["default", "dynamic", "linear", "yarn", "llama3"] as const;
  const type = settings.choice(settings.has("rope_type") ? "rope_type" : "type", types, "default");
  // Dynamic NTK scaling has no effect within the context length.
  if (type === "default" || type === "dynamic") return { rotation: plain };
  if (isSliding(options)) config.fixedInGguf<string>("rope_parameters.sliding_attention.rope_type", type, "default");
  // In transformers, the top-level key takes precedence.
  const key = "original_max_position_embeddings";
  const originalLength = json.count(key, settings.count(key, contextLength));
  const isImplied = type === "yarn" && settings.isNull("factor");
  const factor = isImplied ? contextLength / originalLength : settings.number("factor");
  settings.check(factor > 0, "the factor must be above 0");
  if (type === "llama3") {
    if (!options.hasFactorsInGguf) config.fixedInGguf<string>("rope_type", type, "default");
    return { rotation: plain, factors: llama3Factors(settings, { base, dimensions, factor, originalLength }) };
  }
  config.inGguf({ "rope.scaling.type": type });
  const positionScale = 1 / config.number([() => factor, "rope.scaling.factor"]);
  if (type === "linear") return { rotation: { ...plain, positionScale } };
  config.inGguf({ "rope.scaling.original_context_length": originalLength });
  return { rotation: { ...plain, positionScale, ...yarnOf(config, settings, options, factor, originalLength) } };
}

function scalingIn(json: Config, { defaultScaling }: RotaryOptions): Config {
  // transformers 5 gathered rope_theta and rope_scaling into rope_parameters.
  const settings = json.section(json.section("rope_scaling").keys().length > 0 ? "rope_scaling" : "rope_parameters");
  if (defaultScaling && settings.keys().length === 0) return new Config(settings.label, defaultScaling);
  const nested = settings.keys().find((key) => isRecord(settings.get(key)));
  if (nested === undefined) return settings;
  const reason = `${settings.label} has settings for ${show(nested)}`;
  throw new GgmlError("UNSUPPORTED", `${reason}, but this architecture's RoPE does not vary by the type of layer`);
}

function readDimensions(config: Config, settings: Config, options: RotaryOptions): number {
  const { headSize, defaultFraction, defaultProportion, olderKeys } = options;
  const [json, key] = [config.transformers, "partial_rotary_factor"];
  let dimensions = headSize;
  if (defaultFraction === undefined) {
    for (const section of defaultProportion === undefined ? [json, settings] : []) section.choice(key, [1], 1);
    config.inGguf({ [isSliding(options) ? "rope.dimension_count_swa" : "rope.dimension_count"]: headSize });
  } else {
    const implied = (): number =>
      Math.floor(headSize * settings.number(key, json.number(olderKeys?.fraction ?? key, defaultFraction)));
    dimensions = config.count([implied, "rope.dimension_count"], headSize);
  }
  const rule = `RoPE needs an even ${dimensions === headSize ? "head size" : `size up to ${headSize}`}, not ${dimensions}`;
  config.check(dimensions % 2 === 0 && dimensions <= headSize, rule);
  return dimensions;
}

function scalingInGguf(config: Config, { contextLength, hasYarnInGguf, truncatesInGguf }: RotaryOptions): RopeOptions {
  const type = config.choice("rope.scaling.type", ["none", "linear", "yarn"], "linear");
  if (type !== "yarn" || !hasYarnInGguf) config.choice("rope.scaling.attn_factor", [1], 1);
  // Early files have rope.scale_linear, and a factor of 0 stands for none.
  const factor = config.number("rope.scaling.factor", config.number("rope.scale_linear", 1)) || 1;
  if (type === "none") return {};
  if (type === "linear") return { positionScale: 1 / factor };
  config.choice("rope.scaling.yarn_ext_factor", [1, -1], 1);
  const truncate = config.choice(TRUNCATE_KEY, truncations(truncatesInGguf), truncatesInGguf ?? true);
  // yarn_attn_factor is ignored, as in llama.cpp. Public files have it from "attn_factor", which transformers ignores.
  const originalLength = config.count("rope.scaling.original_context_length", contextLength);
  // llama.cpp runs most architectures with YaRN's usual constants, where transformers would take the file's.
  const constant = (key: string, usual: number): number =>
    hasYarnInGguf ? config.number(`rope.scaling.${key}`, usual) : config.choice(`rope.scaling.${key}`, [usual], usual);
  return {
    positionScale: 1 / factor,
    yarn: {
      originalLength,
      truncate,
      betaFast: constant("yarn_beta_fast", 32),
      betaSlow: constant("yarn_beta_slow", 1),
    },
    magnitude: constant("attn_factor", 1) / mscale(factor, constant("yarn_log_multiplier", 0)),
  };
}

const truncations = (inGguf: boolean | undefined): boolean[] => (inGguf === undefined ? [true] : [true, false]);

/** YaRN's magnitude. */
const mscale = (factor: number, multiplier = 1): number => 1 + 0.1 * multiplier * Math.log(factor);

function yarnOf(
  config: Config,
  settings: Config,
  { hasYarnInGguf, truncatesInGguf }: RotaryOptions,
  factor: number,
  originalLength: number,
): RopeOptions {
  settings.check(factor >= 1, "YaRN's factor must be 1 or more");
  const truncate = settings.choice("truncate", truncations(truncatesInGguf), true);
  if (truncatesInGguf !== undefined) config.inGguf({ [TRUNCATE_KEY]: truncate });
  if (!truncate) {
    const problem = `llama.cpp ignores YaRN's "truncate", which ggml-ts applies from the file`;
    config.log.warnings.push(`${problem}, so there some of RoPE's frequencies differ`);
  }
  const constant = (key: string, usual: number): number =>
    hasYarnInGguf
      ? config.number([() => settings.number(key, usual), `rope.scaling.yarn_${key}`])
      : config.fixedInGguf(key, settings.number(key, usual), usual);
  const yarn = { originalLength, truncate, betaFast: constant("beta_fast", 32), betaSlow: constant("beta_slow", 1) };

  // transformers heeds these two only together. `rope` itself multiplies by the usual magnitude.
  const [above, below] = ["mscale", "mscale_all_dim"].map((key) => settings.number(key, 0));
  const usual = mscale(factor);
  const implied = above && below ? mscale(factor, above) / mscale(factor, below) : usual;
  const whole = settings.number("attention_factor", implied);
  if (hasYarnInGguf) {
    // llama.cpp takes `mscale` to be 1, so any other goes into its attention factor.
    config.number([() => below, "rope.scaling.yarn_log_multiplier"]);
    config.number([() => (whole / usual) * mscale(factor, below), "rope.scaling.attn_factor"]);
  } else if (whole === implied && implied !== usual) config.fixedInGguf("mscale_all_dim", below, 0);
  else config.fixedInGguf("attention_factor", whole, usual);
  return { yarn, magnitude: whole / usual };
}

/** Only the first pairs rotate, at the frequencies that they would have if all did. */
function proportionalFactors(settings: Config, headSize: number, defaultProportion: number): number[] {
  const isGiven = settings.keys().length > 0;
  const types = ["proportional", "default"] as const;
  const type = settings.choice(settings.has("type") ? "type" : "rope_type", types, types[Number(isGiven)]);
  if (type === "default") return new Array(headSize / 2).fill(1);
  const pairs = Math.floor((settings.number("partial_rotary_factor", isGiven ? 1 : defaultProportion) * headSize) / 2);
  const factor = settings.number("factor", 1);
  settings.check(factor > 0 && 2 * pairs <= headSize, "the factor must be above 0, and the rotated share at most 1");
  return Array.from({ length: headSize / 2 }, (_, pair) => (pair < pairs ? factor : UNROTATED));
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
