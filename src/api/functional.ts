// Ops that are functions and not methods, as in torch.nn.functional: linear algebra, norms, RoPE, attention and
// losses. Convolution and pooling are in spatial.ts, and the linear recurrences in recurrent.ts.
import { checkFlag, checkOptions } from "../base/checks.js";
import { alibiSlopes as alibiSlopesNode, attention as attentionNode } from "../ops/attention.js";
import { einsum as einsumNode } from "../ops/einsum.js";
import * as losses from "../ops/losses.js";
import { expertLinear as expertLinearNode } from "../ops/matmul.js";
import * as norms from "../ops/norms.js";
import { rope as ropeNode, type Yarn } from "../ops/rope.js";
import { solveTriangular as solveTriangularNode } from "../ops/triangular.js";
import { build, nodeOf, operandOf, optionalNodeOf, type Tensor } from "./tensor.js";

/**
 * Einstein summation. Each letter labels an axis, `...` stands for several, and labels that the output lacks are summed.
 * Without `->`, the output is the labels that occur once, in alphabetical order. Size 1 broadcasts. Operands are
 * contracted in pairs by matmuls, in a cheap order, so floats give f32 (or f64).
 * @example
 * einsum("bhqd,bhkd->bhqk", queries, keys);
 */
export function einsum(equation: string, ...operands: Tensor[] | [readonly Tensor[]]): Tensor {
  return build("einsum", () => {
    const tensors: readonly unknown[] = operands.length === 1 && Array.isArray(operands[0]) ? operands[0] : operands;
    const nodes = tensors.map((operand, i) => nodeOf(operand, `operand ${i}`));
    return einsumNode(equation, nodes);
  });
}

/**
 * A mixture-of-experts linear layer: each row's weight is chosen from `[experts, outputs, inputs]`. The ids broadcast
 * against all but the last axis of `x`: `[tokens, 1, inputs]` with ids `[tokens, used]` gives `[tokens, used,
 * outputs]`. An id out of range rejects the run. As in `linear`, quantised weights may quantise the activations.
 */
export function expertLinear(x: Tensor, experts: Tensor, ids: Tensor): Tensor {
  return build("expertLinear", () =>
    expertLinearNode(nodeOf(x, "the input"), nodeOf(experts, "the experts"), nodeOf(ids, "the ids")),
  );
}

export interface TriangularOptions {
  /** Which triangle of `a` is read. */
  readonly upper: boolean;
  /** True, the default, solves `a x = b`, and false `x a = b`. */
  readonly left?: boolean;
  /** Takes the diagonal to be ones, without reading it. */
  readonly unitriangular?: boolean;
}

/** Solves a triangular system, as `torch.linalg.solve_triangular` does. Batch axes broadcast. */
export function solveTriangular(a: Tensor, b: Tensor, options: TriangularOptions): Tensor {
  return build("solveTriangular", () => {
    const { upper, left = true, unitriangular = false } = checkOptions(options, ["upper", "left", "unitriangular"]);
    return solveTriangularNode(nodeOf(a, "a"), nodeOf(b, "b"), {
      upper: checkFlag("upper", upper),
      left: checkFlag("left", left),
      unitriangular: checkFlag("unitriangular", unitriangular),
    });
  });
}

export interface NormOptions {
  readonly weight?: Tensor;
  readonly bias?: Tensor;
  /** Added to the mean square or the variance, inside the square root. The default is 1e-5. */
  readonly eps?: number;
}

function normSettings(options: NormOptions): [eps: number, affine: norms.Affine] {
  const { weight, bias, eps = 1e-5 } = checkOptions(options, ["weight", "bias", "eps"]);
  return [eps, { weight: optionalNodeOf(weight, "weight"), bias: optionalNodeOf(bias, "bias") }];
}

function norm(name: "rmsNorm" | "layerNorm", x: Tensor, options: NormOptions): Tensor {
  return build(name, () => {
    const [eps, affine] = normSettings(options);
    return norms.normalize(nodeOf(x, "the input"), eps, name === "layerNorm", affine);
  });
}

/** Scales the last axis to a root mean square of 1. */
export function rmsNorm(x: Tensor, options: NormOptions = {}): Tensor {
  return norm("rmsNorm", x, options);
}

/** Shifts and scales the last axis to a mean of 0 and a variance of 1. */
export function layerNorm(x: Tensor, options: NormOptions = {}): Tensor {
  return norm("layerNorm", x, options);
}

/** Layer norm over each group of neighbouring channels of `[batch, channels, ...]`. Weight and bias are `[channels]`. */
export function groupNorm(x: Tensor, groups: number, options: NormOptions = {}): Tensor {
  return build("groupNorm", () => norms.groupNorm(nodeOf(x, "the input"), groups, ...normSettings(options)));
}

/**
 * Batch norm over `[batch, channels, ...]`, with a mean and a variance for each channel: the running ones of a trained
 * model, or, to train, the batch's own. Weight and bias are `[channels]` too.
 */
export function batchNorm(x: Tensor, mean: Tensor, variance: Tensor, options: NormOptions = {}): Tensor {
  return build("batchNorm", () => {
    const nodes = [nodeOf(x, "the input"), nodeOf(mean, "the mean"), nodeOf(variance, "the variance")] as const;
    return norms.batchNorm(...nodes, ...normSettings(options));
  });
}

export interface L2NormalizeOptions {
  /** The default is the last axis. */
  readonly axis?: number;
  /** A lower bound on the divisor. The default is 1e-12. */
  readonly eps?: number;
}

/** Scales vectors to an L2 norm of 1, as PyTorch's `normalize` does. */
export function l2Normalize(x: Tensor, options: L2NormalizeOptions = {}): Tensor {
  return build("l2Normalize", () => {
    const { axis = -1, eps = 1e-12 } = checkOptions(options, ["axis", "eps"]);
    return norms.l2Normalize(nodeOf(x, "the input"), axis, eps);
  });
}

export interface YarnOptions {
  /** The context length that the model was trained with. */
  readonly originalLength: number;
  /** A pair that makes at least this many rotations in the original length is not scaled. The default is 32. */
  readonly betaFast?: number;
  /** A pair that makes at most this many rotations is scaled in full. The default is 1. */
  readonly betaSlow?: number;
  /** The extrapolation factor: how far the high frequencies escape scaling, from 0 to 1. The default is 1. */
  readonly strength?: number;
  /** Whether the ramp between the two starts and ends at whole pairs. The default is true; gpt-oss has false. */
  readonly truncate?: boolean;
}

export interface RopeOptions {
  /** Pair `i` is rotated by `position * base ** (-2 * i / dimensions)`. The default is 10,000. */
  readonly base?: number;
  /** Where the rotated part starts in each row. The default is 0. */
  readonly offset?: number;
  /** How many elements of each row are rotated; by default, all from the offset. */
  readonly dimensions?: number;
  /** Pairs are adjacent, as in GGUF Llama files. By default element `i` pairs with `i + dimensions / 2`, as in NeoX. */
  readonly interleaved?: boolean;
  /** Divides each pair's frequency. */
  readonly frequencyFactors?: Tensor;
  /** Multiplies the positions: 0.25 stretches the context four times. */
  readonly positionScale?: number;
  /**
   * Applies `positionScale` only to the low frequencies, and scales the rotated part by `1 - 0.1 * ln(positionScale)`.
   */
  readonly yarn?: YarnOptions;
  /** Multiplies the rotated part. */
  readonly magnitude?: number;
  /**
   * M-RoPE, for positions with several coordinates on their last axis, such as time, row and column: the coordinate
   * that rotates each pair. Sections of 2, 1 and 1 pairs are `[0, 0, 1, 2]`.
   */
  readonly coordinates?: readonly number[];
}

const ROPE_OPTIONS = [
  "base",
  "offset",
  "dimensions",
  "interleaved",
  "frequencyFactors",
  "positionScale",
  "yarn",
  "magnitude",
  "coordinates",
] as const;

function yarnOf(options: YarnOptions): Yarn {
  options = checkOptions(options, ["originalLength", "betaFast", "betaSlow", "strength", "truncate"]);
  const { originalLength, betaFast = 32, betaSlow = 1, strength = 1, truncate = true } = options;
  return { originalLength, betaFast, betaSlow, strength, truncate };
}

/** Rotary position embedding (RoPE) of the last axis. The positions broadcast against the other axes. */
export function rope(x: Tensor, positions: Tensor, options: RopeOptions = {}): Tensor {
  return build("rope", () => {
    options = checkOptions(options, ROPE_OPTIONS);
    const { dimensions, frequencyFactors, yarn, coordinates } = options;
    const { base = 10_000, offset = 0, interleaved = false, positionScale = 1, magnitude = 1 } = options;
    return ropeNode(nodeOf(x, "the input"), nodeOf(positions, "the positions"), {
      base,
      offset,
      dimensions,
      interleaved,
      frequencyFactors: optionalNodeOf(frequencyFactors, "frequencyFactors"),
      positionScale,
      yarn: yarn === undefined ? undefined : yarnOf(yarn),
      magnitude,
      coordinates,
    });
  });
}

export interface AttentionOptions {
  /** Multiplies the scores. The default is `1 / sqrt(size)`, for the head size. */
  readonly scale?: number;
  /** A causal mask. The queries are the last of the `length` positions, and each attends to the keys up to its own. */
  readonly causal?: boolean;
  /**
   * A sliding window, which skips the keys outside it. A causal query attends to this many of the latest keys, its own
   * included. Otherwise query `i` attends to the keys `j` with `|i - j| < window`.
   */
  readonly window?: number;
  /**
   * How many keys are valid for each batch item, as in a partly filled KV cache. The rest are never read. By default,
   * all.
   */
  readonly length?: Tensor | number;
  /**
   * Broadcasts to `[...batch, heads, queries, keys]`. A bool mask is true where a query may attend; any other is added
   * to the scores.
   */
  readonly mask?: Tensor;
  /** `[heads]`, positive: multiplies each head's mask, so that all heads can share one. See `alibiSlopes`. */
  readonly maskScales?: Tensor;
  /** Bounds each scaled score `s` as `softcap * tanh(s / softcap)`, before the mask is added. */
  readonly softcap?: number;
  /** Attention sinks, `[heads]`: an extra logit in each softmax, which counts only in its denominator. */
  readonly sinks?: Tensor;
}

/**
 * Scaled dot-product attention. As in flash attention, the score matrix is never stored. Each operand is `[...batch,
 * heads, positions, size]`. Keys and values may have fewer heads, each serving a group of adjacent query heads (GQA).
 * The result is f32, and zero for a query that attends to no key.
 */
export function attention(queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions = {}): Tensor {
  return build("attention", () => {
    const known = ["scale", "causal", "window", "length", "mask", "maskScales", "softcap", "sinks"] as const;
    const { length, mask, maskScales, sinks, ...rest } = checkOptions(options, known);
    return attentionNode(nodeOf(queries, "the queries"), nodeOf(keys, "the keys"), nodeOf(values, "the values"), {
      ...rest,
      length: length === undefined ? undefined : operandOf(length),
      mask: optionalNodeOf(mask, "mask"),
      maskScales: optionalNodeOf(maskScales, "maskScales"),
      sinks: optionalNodeOf(sinks, "sinks"),
    });
  });
}

/**
 * ALiBi's slopes, `[heads]`, for attention's `maskScales`. They fall from near 1 to `2 ** -maxBias`.
 * @example
 * // A softmax ignores a shift, so under `causal` a key's position does the work of its distance from the query.
 * attention(q, k, v, { causal: true, mask: arange(keys).to("f32"), maskScales: alibiSlopes(heads) });
 */
export function alibiSlopes(heads: number, maxBias = 8): Tensor {
  return build("alibiSlopes", () => alibiSlopesNode(heads, maxBias));
}

export interface LossOptions {
  /** How the losses of all items are combined. The default is `"mean"`. */
  readonly reduction?: "mean" | "sum" | "none";
}

export interface CrossEntropyOptions extends LossOptions {
  /** `[classes]`: scales each class's loss. With class indices, the mean divides by the sum of their weights. */
  readonly weight?: Tensor;
  /** A target with this index has no loss, and does not count in the mean. The default is -100. */
  readonly ignoreIndex?: number;
  /** The share of the target, from 0 to 1, that is spread evenly over all classes. The default is 0. */
  readonly labelSmoothing?: number;
}

/** Classes are on the logits' last axis. The target holds integer class indices, or a probability for each class. */
export function crossEntropy(logits: Tensor, target: Tensor, options: CrossEntropyOptions = {}): Tensor {
  return build("crossEntropy", () => {
    const known = ["reduction", "weight", "ignoreIndex", "labelSmoothing"] as const;
    const { reduction = "mean", weight, ...rest } = checkOptions(options, known);
    const settings = { ...rest, weight: optionalNodeOf(weight, "weight") };
    return losses.crossEntropy(nodeOf(logits, "the logits"), nodeOf(target, "the target"), reduction, settings);
  });
}

export interface BinaryCrossEntropyOptions extends LossOptions {
  /** Scales each element's loss. It broadcasts to the logits. */
  readonly weight?: Tensor;
  /** Scales the loss of the positive class. It broadcasts to the logits, so it may have one value for each label. */
  readonly posWeight?: Tensor;
}

/** The cross-entropy of `logits.sigmoid()`, for logits of any size. The target is a probability for each logit. */
export function binaryCrossEntropyWithLogits(
  logits: Tensor,
  target: Tensor,
  options: BinaryCrossEntropyOptions = {},
): Tensor {
  return build("binaryCrossEntropyWithLogits", () => {
    const { reduction = "mean", weight, posWeight } = checkOptions(options, ["reduction", "weight", "posWeight"]);
    const settings = { weight: optionalNodeOf(weight, "weight"), posWeight: optionalNodeOf(posWeight, "posWeight") };
    return losses.binaryCrossEntropy(nodeOf(logits, "the logits"), nodeOf(target, "the target"), reduction, settings);
  });
}
