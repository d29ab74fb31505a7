// The batch norm layer. Its running statistics are `state`, so they are committed together with the optimiser's step.
import { checkFinite, checkFlag, checkInteger, checkOptions } from "../base/checks.js";
import { batchNorm, customGradient, GgmlError, ones, type Tensor, type Variable, zeros } from "../index.js";
import { init } from "./init.js";
import {
  affineParameters,
  checkChannels,
  type Layer,
  layer,
  type VariableFactory,
  type WeightAndBias,
} from "./layer.js";
import { upcast } from "./parameters.js";

/** The defaults are PyTorch's. */
export interface BatchNormOptions {
  /** The default is 1e-5. */
  readonly eps?: number;
  /** The share of each batch in the running statistics: 0.1 by default. With null, all batches count alike. */
  readonly momentum?: number | null;
  /** False leaves out the weight and the bias. */
  readonly affine?: boolean;
  /** False leaves out the running statistics, so that evaluation uses the batch's own too. */
  readonly trackRunningStats?: boolean;
}

export interface RunningStatistics {
  readonly running_mean: Variable;
  /** Of the unbiased variances, although a batch is normalised by its biased one. */
  readonly running_var: Variable;
  /** An i64 scalar. */
  readonly num_batches_tracked: Variable;
}

export interface BatchNormLayer extends Layer<Partial<WeightAndBias>> {
  readonly state?: RunningStatistics;
}

const OWNER = "batchNorm";

/** @internal */
export function batchNormLayer(
  variables: VariableFactory,
  channels: number,
  options: BatchNormOptions,
): BatchNormLayer {
  const checked = checkOptions(options, ["eps", "momentum", "affine", "trackRunningStats"], OWNER);
  const { eps = 1e-5, affine = true, trackRunningStats = true } = checked;
  // `checkOptions` drops nulls, but this one is PyTorch's None.
  const { momentum = 0.1 } = options;
  checkInteger([OWNER, "channels"], channels, 1);
  checkFinite([OWNER, "eps"], eps, 0);
  if (momentum !== null) checkFinite([OWNER, "momentum"], momentum, 0, 1);
  checkFlag([OWNER, "trackRunningStats"], trackRunningStats);
  const parameters = checkFlag([OWNER, "affine"], affine) ? affineParameters(variables, channels) : undefined;
  const state = trackRunningStats ? runningStatistics(variables, channels) : undefined;

  const { forward } = layer(OWNER, { parameters }, (x, training) => {
    checkChannels(OWNER, x, channels);
    if (state && !training) return batchNorm(x, state.running_mean, state.running_var, { ...parameters, eps });
    if (x.size / channels < 2) {
      const reason = `a batch's statistics need more than one value for each channel, but the input is ${x}`;
      throw new GgmlError("SHAPE", `${OWNER}: ${reason}; choose a batch size that leaves no batch of one item`);
    }
    const wide = upcast(x).reshape([x.shape[0], channels, -1]);
    const { weight, bias } = parameters ?? { weight: ones([channels]), bias: zeros([channels]) };
    const y = normalizer(eps)(wide, weight.unsqueeze(1), bias.unsqueeze(1)).reshape(x.shape);
    // After the result, so that the statistics fuse with it and not with their running averages.
    if (state) track(state, wide, momentum);
    return x.dtype === "f16" || x.dtype === "bf16" ? y.to(x.dtype) : y;
  });
  return { parameters: parameters ?? {}, state, forward };
}

function runningStatistics(variables: VariableFactory, channels: number): RunningStatistics {
  return {
    running_mean: variables.parameter([channels], init.constant(0)),
    running_var: variables.parameter([channels], init.constant(1)),
    num_batches_tracked: variables.device.variable({ shape: [], dtype: "i64" }),
  };
}

// Below, `x` is `[batch, channels, positions]`, and a statistic is `[channels, 1]`.

const countOf = (x: Tensor): number => x.size / x.shape[1];
const channelSum = (x: Tensor): Tensor => x.sum([0, 2]).unsqueeze(1);
const channelMean = (x: Tensor): Tensor => channelSum(x).div(countOf(x));

/** The corrected two-pass algorithm, which a large mean does not upset. CSE merges the calls for one input. */
function statisticsOf(x: Tensor): { mean: Tensor; biasedVariance: Tensor; centred: Tensor } {
  const estimate = channelMean(x);
  const residuals = x.sub(estimate);
  const correction = channelMean(residuals);
  const biasedVariance = channelMean(residuals.square()).sub(correction.square()).maximum(0);
  return { mean: estimate.add(correction), biasedVariance, centred: residuals.sub(correction) };
}

function track(state: RunningStatistics, x: Tensor, momentum: number | null): void {
  const { mean, biasedVariance } = statisticsOf(x);
  const batches = state.num_batches_tracked;
  batches.assign(batches.add(1));
  const share = momentum ?? batches.to("f32").reciprocal();
  const update = (running: Variable, value: Tensor): void =>
    running.assign(running.sub(running.mul(share)).add(value.flatten().mul(share)));
  update(state.running_mean, mean);
  update(state.running_var, biasedVariance.mul(countOf(x) / (countOf(x) - 1)));
}

/** Normalises by the batch's statistics. The VJP is in closed form: a pass for two sums, and one for the input. */
function normalizer(eps: number): (x: Tensor, weight: Tensor, bias: Tensor) => Tensor {
  const standardize = (x: Tensor): { centred: Tensor; scale: Tensor } => {
    const { centred, biasedVariance } = statisticsOf(x);
    return { centred, scale: biasedVariance.add(eps).rsqrt() };
  };
  return customGradient(
    function batchNorm(x: Tensor, weight: Tensor, bias: Tensor): Tensor {
      const { centred, scale } = standardize(x);
      return centred.mul(scale.mul(weight)).add(bias);
    },
    (g, [x, weight]) => {
      const { centred, scale } = standardize(x);
      const [ofWeight, ofBias] = [channelSum(g.mul(centred)).mul(scale), channelSum(g)];
      const projected = g.sub(ofBias.div(countOf(x))).sub(centred.mul(ofWeight.mul(scale).div(countOf(x))));
      return [projected.mul(scale.mul(weight)), ofWeight, ofBias];
    },
  );
}
