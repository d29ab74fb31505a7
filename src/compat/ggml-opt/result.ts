// ggml-opt.h: the loss and accuracy of a series of batches, with their uncertainties.
import { GgmlError } from "../../base/errors.js";
import { bytesOf } from "../../dtypes/codec.js";
import { bytesAt, handleCheck, type Ref } from "../core/arguments.js";

export interface BatchResult {
  /** In datapoints. */
  readonly size: number;
  readonly loss: number;
  readonly isMean: boolean;
  readonly predictions?: Int32Array;
  readonly correct?: number;
}

export interface Measurement {
  readonly value: number;
  readonly uncertainty: number;
}

/** A weighted running mean and variance, by Welford's method, which avoids cancellation. */
class RunningStats {
  count = 0;
  weight = 0;
  total = 0;
  #squares = 0;

  get mean(): number {
    return this.weight === 0 ? 0 : this.total / this.weight;
  }

  /** The variance of a sample of weight 1. */
  get variance(): number {
    return this.count < 2 ? Number.NaN : this.#squares / (this.count - 1);
  }

  add(value: number, weight: number): void {
    this.#squares += ((value - this.mean) ** 2 * weight * this.weight) / (this.weight + weight);
    this.count++;
    this.weight += weight;
    this.total += value * weight;
  }
}

/** C's `ggml_opt_result_t`. */
export class GgmlOptResult {
  /** @internal */
  size = 0;
  /** @internal */
  predictions: Int32Array[] = [];
  /** @internal */
  isFreed = false;
  #losses = new RunningStats();
  #isMean = false;
  /** NaN once a batch has had no classes. */
  #correct = 0;

  /** @internal */
  get loss(): Measurement {
    const { mean, total, variance, weight } = this.#losses;
    if (this.#isMean) return { value: mean, uncertainty: Math.sqrt(variance / weight) };
    return { value: total, uncertainty: Math.sqrt(variance) };
  }

  /** @internal */
  get accuracy(): Measurement {
    const value = this.#correct / this.size;
    return { value, uncertainty: Math.sqrt((value * (1 - value)) / (this.size - 1)) };
  }

  /** @internal */
  checkKind(caller: string, isMean: boolean): void {
    if (this.#losses.count === 0 || isMean === this.#isMean) return;
    throw new GgmlError("USAGE", `${caller}: a result cannot hold both sums and means; call ggml_opt_result_reset`);
  }

  /** @internal */
  add({ size, loss, isMean, predictions, correct = Number.NaN }: BatchResult): void {
    this.size += size;
    this.#isMean = isMean;
    this.#losses.add(loss, isMean ? size : 1);
    this.#correct += correct;
    if (predictions) this.predictions.push(predictions);
  }

  /** @internal */
  reset(): void {
    this.size = 0;
    this.predictions = [];
    this.#losses = new RunningStats();
    this.#correct = 0;
  }
}

export const checkResult = handleCheck(GgmlOptResult, "result");

export function ggml_opt_result_init(): GgmlOptResult {
  return new GgmlOptResult();
}

export function ggml_opt_result_free(result: GgmlOptResult | null): void {
  if (result === null || result?.isFreed) return;
  checkResult("ggml_opt_result_free", result).reset();
  result.isFreed = true;
}

export function ggml_opt_result_reset(result: GgmlOptResult): void {
  checkResult("ggml_opt_result_reset", result).reset();
}

export function ggml_opt_result_ndata(result: GgmlOptResult, ndata: Ref<number>): void {
  const caller = "ggml_opt_result_ndata";
  setRef(caller, ndata, checkResult(caller, result).size);
}

/**
 * The mean over all datapoints, with its standard error. For the sum loss it is the total, with the standard deviation
 * of one batch, as in C. With fewer than two batches, `unc` is NaN.
 */
export function ggml_opt_result_loss(result: GgmlOptResult, loss: Ref<number>, unc: Ref<number> | null): void {
  const caller = "ggml_opt_result_loss";
  setMeasurement(caller, checkResult(caller, result).loss, loss, unc);
}

/** The fraction of correct predictions, with its standard error. NaN unless the loss is cross entropy. */
export function ggml_opt_result_accuracy(result: GgmlOptResult, accuracy: Ref<number>, unc: Ref<number> | null): void {
  const caller = "ggml_opt_result_accuracy";
  setMeasurement(caller, checkResult(caller, result).accuracy, accuracy, unc);
}

/** Writes the predicted class of each datapoint, as an i32, in the order in which they were evaluated. */
export function ggml_opt_result_pred(result: GgmlOptResult, pred: ArrayBufferView): void {
  const caller = "ggml_opt_result_pred";
  const { predictions } = checkResult(caller, result);
  const size = predictions.reduce((bytes, batch) => bytes + batch.byteLength, 0);
  const target = bytesAt(caller, pred, size);
  let offset = 0;
  for (const batch of predictions) {
    target.set(bytesOf(batch), offset);
    offset += batch.byteLength;
  }
}

function setMeasurement(
  caller: string,
  estimate: Measurement,
  value: Ref<number>,
  uncertainty: Ref<number> | null,
): void {
  setRef(caller, value, estimate.value);
  if (uncertainty) setRef(caller, uncertainty, estimate.uncertainty);
}

function setRef(caller: string, target: Ref<number>, value: number): void {
  if (typeof target !== "object" || target === null) {
    throw new GgmlError(
      "ARGUMENT",
      `${caller}: an out-pointer is an object, whose value is set, not ${String(target)}`,
    );
  }
  target.value = value;
}
