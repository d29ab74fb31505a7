// Losses and metrics, and their running means over an epoch.
import { checkChoice, checkOptions } from "../base/checks.js";
import { arange, GgmlError, type HostTensor, type LossOptions, type Tensor } from "../index.js";
import { checkTensor, upcast } from "./parameters.js";

/** PyTorch's `mse_loss`. The shapes must be equal, since broadcasting `[n, 1]` against `[n]` is a silent mistake. */
export function meanSquaredError(prediction: Tensor, target: Tensor, options: LossOptions = {}): Tensor {
  const owner = "meanSquaredError";
  const { reduction = "mean" } = checkOptions(options, ["reduction"], owner);
  checkChoice([owner, "reduction"], reduction, ["mean", "sum", "none"]);
  checkTensor(owner, "the prediction", prediction);
  if (String(checkTensor(owner, "the target", target).shape) !== String(prediction.shape)) {
    throw new GgmlError("SHAPE", `${owner}: the prediction is ${prediction}, but the target is ${target}; reshape one`);
  }
  const squares = upcast(prediction).sub(target).square();
  return reduction === "none" ? squares : squares[reduction]();
}

/**
 * For each item, 1 where the right class has the highest score, and 0 elsewhere. Classes lie on the last axis. The
 * target holds integer class indices, or a probability for each class.
 */
export function accuracy(logits: Tensor, target: Tensor): Tensor {
  const predicted = checkTensor("accuracy", "the logits", logits).argmax(-1);
  if (logits.shape.at(-1) === 1) {
    const advice = "for one score with a threshold, use logits.gt(0).eq(target)";
    throw new GgmlError("SHAPE", `accuracy: logits ${logits} have one class, which would always be right; ${advice}`);
  }
  const isDense = !checkTensor("accuracy", "the target", target).dtype.startsWith("i");
  const expected = isDense ? logits.shape : predicted.shape;
  if (String(target.shape) !== String(expected)) {
    const rule = `logits ${logits} need a ${target.dtype} target of shape [${expected.join(", ")}]`;
    throw new GgmlError("SHAPE", `accuracy: ${rule}, not ${target}`);
  }
  const hits = predicted.unsqueeze(-1).eq(arange(logits.shape.at(-1) as number));
  // A gather rejects an out-of-range label, where a comparison would count it as a miss.
  return hits
    .to("f32")
    .gather(-1, (isDense ? target.argmax(-1) : target).unsqueeze(-1))
    .squeeze(-1);
}

/** A mean over items. */
export interface Estimate {
  readonly mean: number;
  /** The standard error of the mean. NaN if there was only one sample. */
  readonly standardError: number;
}

/** The mean loss per item, and each further metric under its name. */
export type Metrics = { readonly loss: Estimate } & Readonly<Record<string, Estimate>>;

/** @internal Welford's running sums, for samples that are each the mean of some items. */
export interface RunningStats {
  samples: number;
  items: number;
  mean: number;
  /** Sum of squared deviations from the mean, each weighted by its number of items. */
  squares: number;
}

/**
 * @internal Keyed by metric. Checkpoints store it as JSON for an unfinished epoch, so the field names are part of the
 * format.
 */
export type MetricStats = Record<string, RunningStats>;

/** @internal Adds a batch. Each metric holds either a value for each item, or their mean. */
export function accumulateMetrics(byName: MetricStats, metrics: Record<string, HostTensor>, items: number): void {
  for (const [name, { data }] of Object.entries(metrics)) {
    if (!Object.hasOwn(byName, name)) byName[name] = { samples: 0, items: 0, mean: 0, squares: 0 };
    const stats = byName[name];
    const weight = items / data.length;
    for (const value of data) {
      const deviation = value - stats.mean;
      stats.samples++;
      stats.items += weight;
      // Keeps an infinite mean infinite, where the usual update would make it NaN.
      stats.mean += Number.isFinite(deviation) ? (deviation * weight) / stats.items : value;
      stats.squares += weight * deviation * (value - stats.mean);
    }
  }
}

/** @internal */
export function summarize(byName: MetricStats): Metrics {
  const estimates = Object.entries(byName).map(([name, { samples, items, mean, squares }]) => [
    name,
    { mean, standardError: samples > 1 ? Math.sqrt(squares / (samples - 1) / items) : Number.NaN },
  ]);
  return { loss: { mean: Number.NaN, standardError: Number.NaN }, ...Object.fromEntries(estimates) };
}
