// Ops that take several tensors on an equal footing, or have many options.
import type { Node } from "../graph/node.js";
import { refuse } from "../graph/origin.js";
import * as assemble from "../ops/assemble.js";
import { attention as attend } from "../ops/attention.js";
import { where as choose } from "../ops/compare.js";
import { normalize } from "../ops/norms.js";
import { rope as rotate } from "../ops/rope.js";
import { crossEntropy as entropy } from "../ops/softmax.js";
import { checkOptions } from "./options.js";
import { build, nodeOf, operandOf, optionalNodeOf, type Tensor } from "./tensor.js";
import { describeValue } from "./tree.js";

function nodesOf(tensors: readonly Tensor[]): Node[] {
  if (!Array.isArray(tensors)) refuse("ARGUMENT", `needs an array of tensors, not ${describeValue(tensors)}`);
  return tensors.map((each) => nodeOf(each, "each part"));
}

/** `a` where the bool condition holds, and `b` elsewhere. */
export function where(condition: Tensor, a: Tensor | number, b: Tensor | number): Tensor {
  return build("where", () => choose(nodeOf(condition, "the condition"), operandOf(a), operandOf(b)));
}

/** Joins tensors along an axis that they have. */
export function concat(tensors: readonly Tensor[], axis = 0): Tensor {
  return build("concat", () => assemble.concat(nodesOf(tensors), axis));
}

/** Joins tensors of one shape along a new axis. */
export function stack(tensors: readonly Tensor[], axis = 0): Tensor {
  return build("stack", () => assemble.stack(nodesOf(tensors), axis));
}

export interface NormOptions {
  readonly weight?: Tensor;
  readonly bias?: Tensor;
  /** Added to the mean square, under the root. The default is 1e-5. */
  readonly eps?: number;
}

function norm(name: "rmsNorm" | "layerNorm", x: Tensor, options: NormOptions): Tensor {
  return build(name, () => {
    const { weight, bias, eps = 1e-5 } = checkOptions(options, "weight", "bias", "eps");
    return normalize(nodeOf(x, "the input"), eps, name === "layerNorm", {
      weight: optionalNodeOf(weight, "weight"),
      bias: optionalNodeOf(bias, "bias"),
    });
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

export interface RopeOptions {
  /** Pair `i` turns by `position * base ** (-2 * i / dimensions)`. The default is 10,000. */
  readonly base?: number;
  /** How many elements at the start of each row are rotated; by default, all. */
  readonly dimensions?: number;
  /** Pairs are neighbours, as in GGUF Llama files. By default element `i` pairs with `i + dimensions / 2`. */
  readonly interleaved?: boolean;
  /** Divides each pair's frequency. */
  readonly frequencyFactors?: Tensor;
}

/** Rotary position embedding of the last axis. The positions broadcast against the other axes. */
export function rope(x: Tensor, positions: Tensor, options: RopeOptions = {}): Tensor {
  return build("rope", () => {
    const {
      base = 10_000,
      dimensions,
      interleaved = false,
    } = checkOptions(options, "base", "dimensions", "interleaved", "frequencyFactors");
    const frequencyFactors = optionalNodeOf(options.frequencyFactors, "frequencyFactors");
    return rotate(nodeOf(x, "the input"), nodeOf(positions, "the positions"), {
      base,
      dimensions,
      interleaved,
      frequencyFactors,
    });
  });
}

export interface AttentionOptions {
  /** Multiplies the scores. The default is one over the root of the head size. */
  readonly scale?: number;
  /** The queries stand at the last of the live positions, and each sees the keys up to its own. */
  readonly causal?: boolean;
  /** How many keys are live, for each batch item; the rest are never read. By default, all. */
  readonly length?: Tensor | number;
  /** Broadcasts to `[...batch, heads, queries, keys]`. A bool mask is true where a query may look; any other is added. */
  readonly mask?: Tensor;
}

/**
 * Scaled dot-product attention, without the score matrix in memory. Each operand is `[...batch, heads, positions,
 * size]`; keys and values may have fewer heads, each serving a group of neighbouring query heads. The result is f32,
 * and zero for a query that sees no key.
 */
export function attention(queries: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions = {}): Tensor {
  return build("attention", () => {
    const { length, mask, ...rest } = checkOptions(options, "scale", "causal", "length", "mask");
    return attend(nodeOf(queries, "the queries"), nodeOf(keys, "the keys"), nodeOf(values, "the values"), {
      ...rest,
      length: length === undefined ? undefined : operandOf(length),
      mask: optionalNodeOf(mask, "mask"),
    });
  });
}

export interface LossOptions {
  /** How the losses of all items are combined. The default is `"mean"`. */
  readonly reduction?: "mean" | "sum" | "none";
}

/** Classes lie on the logits' last axis. The target holds integer class indices, or a probability for each class. */
export function crossEntropy(logits: Tensor, target: Tensor, options: LossOptions = {}): Tensor {
  return build("crossEntropy", () => {
    const { reduction = "mean" } = checkOptions(options, "reduction");
    return entropy(nodeOf(logits, "the logits"), nodeOf(target, "the target"), reduction);
  });
}
