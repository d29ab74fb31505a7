// Gradient checking, like PyTorch's `gradcheck`. The function's result is reduced with random weights, and the device's
// gradient of that sum is compared with central finite differences, taken in f64 on the reference backend.
import { type Tolerance, unravel, valuesOf } from "../api/compare.js";
import { tensor } from "../api/creation.js";
import { Device, openDevice, Variable } from "../api/device.js";
import { grad } from "../api/grad.js";
import type { HostData, HostTensor, HostValues } from "../api/host-tensor.js";
import { nodeOf, type Tensor } from "../api/tensor.js";
import { checkInteger, checkNumber, checkOptions } from "../base/checks.js";
import { GgmlError, refuse } from "../base/errors.js";
import { fmix32, GOLDEN_RATIO } from "../base/math.js";
import { type DType, isFloat } from "../dtypes/layout.js";
import { formatShape } from "../graph/layout.js";
import { asOp } from "../graph/node.js";
import { isReal } from "../ops/checks.js";

/**
 * An element is right if it is within `absolute + relative * |estimate|`. Both limits follow the coarser dtype of the
 * input and the result: 1e-7 for f64, 1e-4 for f32, 4e-3 for f16 and 3e-2 for bf16.
 */
export interface GradientCheckOptions extends Tolerance {
  /** The number of points in each central difference. The default is 4. */
  readonly points?: 2 | 4;
  /** The step between the points. The default is 2^-17, or 2^-6 if the function rounds its result to f32 or less. */
  readonly step?: number;
  /**
   * For a function with kinks or jumps, the slopes that an element of its result can have: `[0, 1]` for relu. An input
   * element whose estimate matches none of them is skipped. With or without this list, an element is also skipped if
   * its gradient misses the estimate but lies between the one-sided slopes. At a jump, that test needs 4 points.
   */
  readonly derivatives?: readonly number[];
  /** The most elements to check in each input, chosen at random. The default is all. */
  readonly samples?: number;
  /** Seeds the choice of elements, and the loss's weights. The default is 0. */
  readonly seed?: number;
}

export interface GradientMismatch {
  /** The input's index in the list. */
  readonly input: number;
  readonly index: readonly number[];
  readonly gradient: number;
  readonly estimate: number;
}

export interface GradientReport {
  /** False if any element is wrong, if there is a NaN, or if every element of some input was skipped. */
  readonly passed: boolean;
  /** How many elements were compared. */
  readonly checked: number;
  /** How many more lay at a kink or a jump. */
  readonly skipped: number;
  readonly mismatches: readonly GradientMismatch[];
  /** The verdict in one line. */
  readonly summary: string;
}

type TensorFunction = (...inputs: Tensor[]) => Tensor;

const TOLERANCES: Partial<Record<DType, number>> = { f64: 1e-7, f32: 1e-4, f16: 4e-3, bf16: 3e-2 };

/**
 * Checks the gradient that a device computes for each floating-point input of `forward`, under a randomly weighted sum
 * of its result. The central differences are taken on the reference backend with the inputs in f64, so `forward` must
 * accept those, and get each variable as an input instead of capturing it. Each element costs a run for each point.
 */
export async function checkGradients(
  device: Device,
  forward: (...inputs: Tensor[]) => Tensor,
  inputs: readonly (HostData | Variable)[],
  options: GradientCheckOptions = {},
): Promise<GradientReport> {
  asOp("checkGradients", () => {
    if (!(device instanceof Device) || typeof forward !== "function" || !Array.isArray(inputs))
      refuse("ARGUMENT", "takes a device, a function, and an array of the function's inputs");
    options = checkGradientOptions(options);
  });
  return checkGradientsAgainst(device, forward, forward, inputs, options);
}

/** `checkGradients`, with finite differences of `unrounded`: `forward` without the roundings that gradients ignore. */
export async function checkGradientsAgainst(
  device: Device,
  forward: TensorFunction,
  unrounded: TensorFunction,
  inputs: readonly (HostData | Variable)[],
  options: GradientCheckOptions,
): Promise<GradientReport> {
  const { points = 4, derivatives, samples = Number.POSITIVE_INFINITY, seed = 0 } = options;
  const given = await Promise.all(
    inputs.map((input, i) =>
      input instanceof Variable ? input.read() : asOp("checkGradients", () => valuesOf(`input ${i}`, input)),
    ),
  );
  const floats = [...given.keys()].filter((i) => isFloat(given[i].dtype) && given[i].data.length > 0);
  if (floats.length === 0) throw new GgmlError("DTYPE", "checkGradients: no input has a floating-point element");

  const program = device.compile((tensors: Tensor[]) => {
    const result = forward(...tensors);
    asOp("checkGradients", () => nodeOf(result, "the function's result"));
    const parameters = floats.map((i) => tensors[i]);
    return { result, gradients: grad(weightedLoss(result, seed), parameters) };
  });
  const { result, gradients } = await program.run([...inputs]);

  await using reference = await openDevice({ backend: "reference" });
  const wide = given.map(inF64);
  const feed = given.map((each, i) => (isReal(each.dtype) ? wide[i] : each));
  const exact = reference.compile((tensors: Tensor[]) => unrounded(...tensors));
  const evaluate = (): Promise<HostTensor> => exact.run(feed);
  const centre = await evaluate().catch(explainReferenceFailure);
  const step = options.step ?? (isFloat(centre.dtype) && centre.dtype !== "f64" ? 2 ** -6 : 2 ** -17);
  const probe: DifferenceProbe = { evaluate, centre, weights: randomCotangent(centre.data.length, seed), points, step };

  const random = uniform(seed + 1);
  const mismatches: GradientMismatch[] = [];
  const problems = result.data.some(Number.isNaN) ? ["the result has a NaN"] : [];
  let [checked, skipped] = [0, 0];
  for (const [slot, input] of floats.entries()) {
    const gradient = gradients[slot];
    const limit = Math.max(...[gradient, result].map(({ dtype }) => TOLERANCES[dtype] ?? 0));
    const tolerance = { absolute: options.absolute ?? limit, relative: options.relative ?? limit };
    const checkedBefore = checked;
    for (const position of samplePositions(gradient, samples, random)) {
      const found = await estimate(probe, wide[input].data, position);
      const verdict = judge(gradient.data[position], found, tolerance, derivatives);
      if (verdict === "skipped") skipped++;
      else checked++;
      if (verdict !== "wrong") continue;
      const index = unravel(position, gradient.shape);
      mismatches.push({ input, index, gradient: gradient.data[position], estimate: found.slope });
    }
    if (gradient.data.some(Number.isNaN)) problems.push(`the gradient of input ${input} has a NaN`);
    if (checked === checkedBefore) problems.push(`every element of input ${input} was skipped; move it off the kinks`);
  }
  return reportOf(checked, skipped, mismatches, problems);
}

function checkGradientOptions(options: GradientCheckOptions): GradientCheckOptions {
  const known = ["absolute", "relative", "points", "step", "derivatives", "samples", "seed"] as const;
  options = checkOptions(options, known);
  const { absolute = 0, relative = 0, points = 4, step = 1, derivatives = [] } = options;
  for (const [name, value] of Object.entries({ absolute, relative, step })) {
    if (checkNumber(name, value) < 0) refuse("ARGUMENT", `${name} must not be negative, but is ${value}`);
  }
  if (step === 0) refuse("ARGUMENT", "step must be above 0");
  if (points !== 2 && points !== 4) refuse("ARGUMENT", `points must be 2 or 4, not ${points}`);
  if (!Array.isArray(derivatives) || !derivatives.every(Number.isFinite))
    refuse("ARGUMENT", "derivatives must be an array of finite numbers, such as [0, 1]");
  checkInteger("samples", options.samples ?? 1, 1);
  checkInteger("seed", options.seed ?? 0, 0);
  return options;
}

/** Weights of both signs, and never near zero. A plain sum would backpropagate ones, which hides misplaced elements. */
function randomCotangent(count: number, seed: number): Float32Array {
  const random = uniform(seed);
  return new Float32Array(count).map(() => (0.5 + random()) * (random() < 0.5 ? -1 : 1));
}

/** The loss whose gradient is checked. */
export function weightedLoss(result: Tensor, seed: number): Tensor {
  return result.mul(tensor({ data: randomCotangent(result.size, seed), shape: result.shape })).sum();
}

/** Draws half of the samples from non-zero elements, so that a sparse gradient is still checked. */
function samplePositions({ data }: HostTensor, samples: number, random: () => number): number[] {
  const all = [...data.keys()];
  if (all.length <= samples) return all;
  const chosen = new Set<number>();
  const drawUpTo = (count: number, pool: number[]): void => {
    while (chosen.size < count && pool.length > 0) chosen.add(pool.splice(Math.floor(random() * pool.length), 1)[0]);
  };
  const nonZero = all.filter((position) => data[position] !== 0);
  drawUpTo(samples / 2, nonZero);
  drawUpTo(samples, all);
  return [...chosen];
}

function judge(
  gradient: number,
  { slope, bounds, elementSlopes }: SlopeEstimate,
  { absolute, relative }: Required<Tolerance>,
  legal: readonly number[] | undefined,
): "right" | "wrong" | "skipped" {
  if (!Number.isFinite(gradient) || !Number.isFinite(slope)) return "wrong";
  const isNear = (a: number, b: number): boolean => Math.abs(a - b) <= absolute + relative * Math.abs(b);
  if (legal && !elementSlopes.every((each) => legal.some((allowed) => isNear(each, allowed)))) return "skipped";
  if (isNear(gradient, slope)) return "right";
  return isNear(gradient, Math.min(Math.max(gradient, bounds[0]), bounds[1])) ? "skipped" : "wrong";
}

function reportOf(
  checked: number,
  skipped: number,
  mismatches: GradientMismatch[],
  problems: string[],
): GradientReport {
  const wrong = mismatches.slice(0, 1).map(({ input, index, gradient, estimate }) => {
    const first = `input ${input} at ${formatShape(index)} has ${gradient}, but differences give ${estimate}`;
    return `${mismatches.length} of ${checked} gradients are wrong: ${first}`;
  });
  const failure = [...problems, ...wrong].join("; ");
  const summary = failure || `${checked} gradients are right, and ${skipped} were skipped`;
  return { passed: failure === "", checked, skipped, mismatches, summary };
}

function explainReferenceFailure(error: unknown): never {
  if (!(error instanceof GgmlError)) throw error;
  const advice = "so it must take f64, and get every variable as an input";
  throw new GgmlError(
    error.code,
    `checkGradients runs the function on the reference backend too, ${advice}: ${error.message}`,
  );
}

/** A seeded generator of uniform numbers in [0, 1). */
export function uniform(seed: number): () => number {
  let state = Math.imul(seed + 1, 0x9e3779b1);
  return () => {
    state = (state + GOLDEN_RATIO) | 0;
    return fmix32(state) / 2 ** 32;
  };
}

/** Central-difference stencils, by the number of points. `steps` is a point's offset from the centre. */
const STENCILS = {
  2: [
    { steps: -1, coefficient: -1 / 2 },
    { steps: 1, coefficient: 1 / 2 },
  ],
  4: [
    { steps: -2, coefficient: 1 / 12 },
    { steps: -1, coefficient: -8 / 12 },
    { steps: 1, coefficient: 8 / 12 },
    { steps: 2, coefficient: -1 / 12 },
  ],
} as const;

interface DifferenceProbe {
  /** The function's result, for the inputs' current contents. */
  evaluate(): Promise<HostTensor>;
  /** The result for the unperturbed inputs. */
  readonly centre: HostTensor;
  readonly weights: Float32Array;
  readonly points: keyof typeof STENCILS;
  readonly step: number;
}

interface SlopeEstimate {
  /** The derivative of the weighted sum. */
  readonly slope: number;
  /** At a kink or a jump, the least and the greatest slope between neighbouring points. */
  readonly bounds: readonly [number, number];
  /** The derivative of each element of the result that changed. */
  readonly elementSlopes: readonly number[];
}

/** The slopes to tolerate at a kink. Secants that change evenly mean smooth curvature, which gets no such allowance. */
function boundsOf(secants: readonly number[], slope: number): [number, number] {
  const [least, greatest] = [Math.min(...secants), Math.max(...secants)];
  const unevenness = secants.slice(2).map((secant, i) => Math.abs(secant - 2 * secants[i + 1] + secants[i]));
  const isSmooth = unevenness.length > 0 && Math.max(...unevenness) < (greatest - least) / 8;
  return isSmooth ? [slope, slope] : [least, greatest];
}

/** Perturbs one element of an input, and restores it. */
async function estimate(probe: DifferenceProbe, data: Float64Array, position: number): Promise<SlopeEstimate> {
  const { centre, weights, points, step } = probe;
  const original = data[position];
  const slopes = new Map<number, number>();
  const curve = [{ steps: 0, rise: 0 }];
  let slope = 0;
  for (const { steps, coefficient } of STENCILS[points]) {
    data[position] = original + steps * step;
    const values = (await probe.evaluate()).data;
    let rise = 0;
    // Subtracting before summing keeps out the rounding of unchanged elements, and lets them be infinite.
    for (let i = 0; i < values.length; i++) {
      if (values[i] === centre.data[i]) continue;
      const change = values[i] - centre.data[i];
      rise += weights[i] * change;
      slopes.set(i, (slopes.get(i) ?? 0) + (coefficient * change) / step);
    }
    slope += (coefficient * rise) / step;
    curve.push({ steps, rise });
  }
  data[position] = original;
  curve.sort((a, b) => a.steps - b.steps);
  const secants = curve.slice(1).map(({ rise }, i) => (rise - curve[i].rise) / step);
  return { slope, bounds: boundsOf(secants, slope), elementSlopes: [...slopes.values()] };
}

/** A copy in f64, which may be perturbed. */
function inF64({ shape, data }: HostTensor): HostValues & { readonly data: Float64Array } {
  return { shape, dtype: "f64", data: Float64Array.from(data) };
}
