// Weight initialisers, and the seeded generator that layers draw from.
import { checkChoice, checkFinite, checkOptions } from "../base/checks.js";
import { GgmlError } from "../index.js";

/**
 * Fills a parameter of the given shape: the returned function is called for each element in turn. `random` returns
 * seeded numbers in [0, 1).
 */
export type Initializer = (shape: readonly number[], random: () => number) => () => number;

export interface KaimingOptions {
  /** The default, `sqrt(2)`, suits ReLU. */
  readonly gain?: number;
  /** `"fanIn"`, the default, keeps the variance of activations, and `"fanOut"` that of gradients. */
  readonly mode?: "fanIn" | "fanOut";
}

export interface XavierOptions {
  /** The default is 1. */
  readonly gain?: number;
}

function constant(value: number): Initializer {
  checkFinite(["init.constant", "value"], value);
  return () => () => value;
}

function uniform(low = 0, high = 1): Initializer {
  checkFinite(["init.uniform", "low"], low);
  checkFinite(["init.uniform", "high"], high);
  if (low > high) throw new GgmlError("ARGUMENT", `init.uniform: low, ${low}, is above high, ${high}`);
  return (_, random) => () => low + (high - low) * random();
}

function normal(mean = 0, deviation = 1): Initializer {
  checkFinite(["init.normal", "mean"], mean);
  checkFinite(["init.normal", "deviation"], deviation, 0);
  return (_, random) => () =>
    mean + deviation * Math.sqrt(-2 * Math.log(1 - random())) * Math.cos(2 * Math.PI * random());
}

/** A zero-mean distribution with this standard deviation. */
type Distribution = (deviation: number) => Initializer;
const uniformDistribution: Distribution = (deviation) => uniform(-Math.sqrt(3) * deviation, Math.sqrt(3) * deviation);
const normalDistribution: Distribution = (deviation) => normal(0, deviation);

type Fans = Readonly<Record<"fanIn" | "fanOut", number>>;

function varianceScaling(
  owner: string,
  distribution: Distribution,
  gain: number,
  fanOf: (fans: Fans) => number,
): Initializer {
  checkFinite([owner, "gain"], gain, 0);
  return (shape, random) => {
    if (shape.length < 2)
      throw new GgmlError("SHAPE", `${owner}: needs a shape [outputs, inputs, ...kernel], not [${shape.join(", ")}]`);
    const kernel = shape.slice(2).reduce((count, extent) => count * extent, 1);
    const fan = fanOf({ fanIn: shape[1] * kernel, fanOut: shape[0] * kernel });
    return distribution(gain / Math.sqrt(Math.max(fan, 1)))(shape, random);
  };
}

function kaiming(owner: string, distribution: Distribution, options: KaimingOptions): Initializer {
  const { gain = Math.SQRT2, mode = "fanIn" } = checkOptions(options, ["gain", "mode"], owner);
  checkChoice([owner, "mode"], mode, ["fanIn", "fanOut"]);
  return varianceScaling(owner, distribution, gain, (fans) => fans[mode]);
}

function xavier(owner: string, distribution: Distribution, options: XavierOptions): Initializer {
  const { gain = 1 } = checkOptions(options, ["gain"], owner);
  return varianceScaling(owner, distribution, gain, ({ fanIn, fanOut }) => (fanIn + fanOut) / 2);
}

/** The usual initialisers, with the distributions that PyTorch's `nn.init` gives them. */
export const init = Object.freeze({
  constant,
  uniform,
  normal,
  kaimingUniform: (options: KaimingOptions = {}): Initializer =>
    kaiming("init.kaimingUniform", uniformDistribution, options),
  kaimingNormal: (options: KaimingOptions = {}): Initializer =>
    kaiming("init.kaimingNormal", normalDistribution, options),
  xavierUniform: (options: XavierOptions = {}): Initializer =>
    xavier("init.xavierUniform", uniformDistribution, options),
  xavierNormal: (options: XavierOptions = {}): Initializer => xavier("init.xavierNormal", normalDistribution, options),
});

const WARM_UP_DRAWS = 16;

/** @internal Numbers in [0, 1), from Doty-Humphrey's Small Fast Counting generator, sfc32. */
export function seededRandom(seed: number): () => number {
  let [a, b, c, count] = [0, seed % 2 ** 32, Math.floor(seed / 2 ** 32), 1];
  const next = (): number => {
    const result = (a + b + count) | 0;
    count = (count + 1) | 0;
    a = b ^ (b >>> 9);
    b = (c + (c << 3)) | 0;
    c = (((c << 21) | (c >>> 11)) + result) | 0;
    return (result >>> 0) / 2 ** 32;
  };
  for (let i = 0; i < WARM_UP_DRAWS; i++) next();
  return next;
}
