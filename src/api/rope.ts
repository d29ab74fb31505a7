import { checkOptions } from "../base/checks.js";
import { rope as rotate } from "../ops/rope.js";
import type { Yarn } from "../ops/rope-frequencies.js";
import { build, nodeOf, optionalNodeOf, type Tensor } from "./tensor.js";

export interface YarnOptions {
  /** The context length that the model was trained with. */
  readonly originalLength: number;
  /** A pair that makes this many turns in the original length is not scaled. The default is 32. */
  readonly betaFast?: number;
  /** A pair that makes this few is scaled in full. The default is 1. */
  readonly betaSlow?: number;
  /** How far the fast pairs are spared, from 0 to 1. The default is 1. */
  readonly strength?: number;
}

export interface RopeOptions {
  /** Pair `i` turns by `position * base ** (-2 * i / dimensions)`. The default is 10,000. */
  readonly base?: number;
  /** Where the rotated part starts in each row. The default is 0. */
  readonly offset?: number;
  /** How many elements of each row are rotated; by default, all from the offset. */
  readonly dimensions?: number;
  /** Pairs are neighbours, as in GGUF Llama files. By default element `i` pairs with `i + dimensions / 2`. */
  readonly interleaved?: boolean;
  /** Divides each pair's frequency. */
  readonly frequencyFactors?: Tensor;
  /** Multiplies the positions: 0.25 stretches the context four times. */
  readonly positionScale?: number;
  /** Applies `positionScale` only to the slow pairs, and multiplies the rotated part by `1 - 0.1 * ln(positionScale)`. */
  readonly yarn?: YarnOptions;
  /** Multiplies the rotated part. */
  readonly magnitude?: number;
  /**
   * For positions with several coordinates on their last axis, such as time, row and column: which of them turns each
   * pair. Sections of 2, 1 and 1 pairs are `[0, 0, 1, 2]`.
   */
  readonly coordinates?: readonly number[];
}

const OPTIONS = [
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
  options = checkOptions(options, ["originalLength", "betaFast", "betaSlow", "strength"]);
  const { originalLength, betaFast = 32, betaSlow = 1, strength = 1 } = options;
  return { originalLength, betaFast, betaSlow, strength };
}

/** Rotary position embedding of the last axis. The positions broadcast against the other axes. */
export function rope(x: Tensor, positions: Tensor, options: RopeOptions = {}): Tensor {
  return build("rope", () => {
    options = checkOptions(options, OPTIONS);
    const { dimensions, frequencyFactors, yarn, coordinates } = options;
    const { base = 10_000, offset = 0, interleaved = false, positionScale = 1, magnitude = 1 } = options;
    return rotate(nodeOf(x, "the input"), nodeOf(positions, "the positions"), {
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
