// ggml-opt.h: training over a whole data set, and its progress bar.
import { checkInteger } from "../../base/checks.js";
import { GgmlError } from "../../base/errors.js";
import { formatBar } from "../../base/host/progress-line.js";
import { writeToStandardError } from "../../base/host/system.js";
import type { GgmlContext } from "../core/builder.js";
import type { GgmlScheduler } from "../core/scheduler.js";
import { checkTensor, type GgmlTensor } from "../core/tensor.js";
import { ggml_time_us } from "../ggml/system.js";
import { ggml_opt_default_params, ggml_opt_free, ggml_opt_inputs, ggml_opt_labels } from "./context.js";
import {
  checkDataset,
  divideExactly,
  type GgmlOptDataset,
  ggml_opt_dataset_shuffle,
  loadBatch,
  prefixLength,
} from "./dataset.js";
import type { GgmlOptGetOptimizerParams } from "./optimizer.js";
import { checkResult, GgmlOptResult, type Measurement } from "./result.js";
import { checkOptContext, GgmlOptContext } from "./trainer.js";

const BAR_WIDTH = 16;
/** Redraws are limited, since a write can take longer than a small batch. */
const MAX_REDRAWS = 500;

/** Called after each batch. `ibatch` counts from 1, within the training or the validation part. */
export type GgmlOptEpochCallback = (
  train: boolean,
  opt_ctx: GgmlOptContext,
  dataset: GgmlOptDataset,
  result: GgmlOptResult | null,
  ibatch: number,
  ibatch_max: number,
  t_start_us: number,
) => void;

/** Trains on the datapoints before `idata_split`, or on all if it is negative, and only evaluates the rest. */
export function ggml_opt_epoch(
  opt_ctx: GgmlOptContext,
  dataset: GgmlOptDataset,
  result_train: GgmlOptResult | null,
  result_eval: GgmlOptResult | null,
  idata_split: number,
  callback_train: GgmlOptEpochCallback | null,
  callback_eval: GgmlOptEpochCallback | null,
): void {
  const caller = "ggml_opt_epoch";
  if (!checkOptContext(caller, opt_ctx).isStatic) {
    throw new GgmlError("USAGE", `${caller} needs static graphs; give ggml_opt_init ctx_compute, inputs and outputs`);
  }
  for (const result of [result_train, result_eval]) if (result) checkResult(caller, result);
  const inputs = ggml_opt_inputs(opt_ctx) as GgmlTensor;
  const batch = ["the batch of inputs", batchSize(caller, dataset, inputs)] as const;
  const total = divideExactly(caller, ["ndata", dataset.size], batch);
  const split = divideExactly(
    caller,
    ["idata_split", prefixLength(caller, dataset, "idata_split", idata_split)],
    batch,
  );
  const parts = [
    { train: true, first: 0, count: split, result: result_train, callback: callback_train },
    { train: false, first: split, count: total - split, result: result_eval, callback: callback_eval },
  ];
  for (const { train, first, count, result, callback } of parts) {
    const start = ggml_time_us();
    for (let i = 0; i < count; i++) {
      loadBatch(caller, dataset, inputs, ggml_opt_labels(opt_ctx), first + i);
      opt_ctx.allocate(caller, train);
      opt_ctx.evaluate(caller, result);
      callback?.(train, opt_ctx, dataset, result, i + 1, count, start);
    }
  }
}

/**
 * Trains for `nepoch` epochs, with a step for every `nbatch_logical` datapoints. It sets aside a random `val_split` of
 * the data, and shuffles the rest for each epoch. `get_opt_pars` is given `{ value: epoch }`, which counts from 1.
 */
export function ggml_opt_fit(
  backend_sched: GgmlScheduler,
  ctx_compute: GgmlContext,
  inputs: GgmlTensor,
  outputs: GgmlTensor,
  dataset: GgmlOptDataset,
  loss_type: number,
  optimizer: number,
  get_opt_pars: GgmlOptGetOptimizerParams<{ readonly value: number }>,
  nepoch: number,
  nbatch_logical: number,
  val_split: number,
  silent: boolean,
): void {
  const caller = "ggml_opt_fit";
  const start = ggml_time_us();
  checkInteger([caller, "nepoch"], nepoch, 0);
  const { opt_period, trainingSize } = splitForFit(caller, dataset, inputs, nbatch_logical, val_split);
  const epoch = { value: 1 };
  const opt_ctx = new GgmlOptContext(caller, {
    ...ggml_opt_default_params(backend_sched, loss_type),
    ...{ ctx_compute, inputs, outputs, opt_period, optimizer, get_opt_pars, get_opt_pars_ud: epoch },
  });
  const shuffle = (count: number): void => {
    // Order does not matter within one logical batch.
    if (count > nbatch_logical) ggml_opt_dataset_shuffle(opt_ctx, dataset, count);
  };
  const log = silent ? null : writeToStandardError;
  const bar = log && ggml_opt_epoch_callback_progress_bar;
  try {
    shuffle(dataset.size);
    for (let number = 1; number <= nepoch; number++) {
      epoch.value = number;
      shuffle(trainingSize);
      log?.(`epoch ${number}/${nepoch}\n`);
      ggml_opt_epoch(opt_ctx, dataset, bar && new GgmlOptResult(), bar && new GgmlOptResult(), trainingSize, bar, bar);
    }
  } finally {
    ggml_opt_free(opt_ctx);
  }
  log?.(`training took ${formatDuration(ggml_time_us() - start)}\n`);
}

/** A callback for `ggml_opt_epoch` that redraws one line on standard error. */
export function ggml_opt_epoch_callback_progress_bar(
  train: boolean,
  _opt_ctx: GgmlOptContext,
  _dataset: GgmlOptDataset,
  result: GgmlOptResult | null,
  ibatch: number,
  ibatch_max: number,
  t_start_us: number,
): void {
  const isLast = ibatch >= ibatch_max;
  if (!isLast && (ibatch - 1) % Math.ceil(ibatch_max / MAX_REDRAWS) !== 0) return;
  const fraction = isLast ? 1 : ibatch / ibatch_max;
  const fields = [`${train ? "train" : "val  "} ${formatBar(fraction, BAR_WIDTH)} ${ibatch}/${ibatch_max}`];
  if (result) {
    const { loss, accuracy } = checkResult("ggml_opt_epoch_callback_progress_bar", result);
    fields.push(`loss ${formatMeasurement(loss, 1, 5)}`);
    if (!Number.isNaN(accuracy.value)) fields.push(`accuracy ${formatMeasurement(accuracy, 100, 2)}%`);
  }
  const elapsed = ggml_time_us() - t_start_us;
  fields.push(isLast ? `took ${formatDuration(elapsed)}` : `${formatDuration(elapsed / fraction - elapsed)} left`);
  // The spaces cover the end of a longer line before it.
  writeToStandardError(`\r${fields.join("  ")}  ${isLast ? "\n" : ""}`);
}

/** How many physical batches make a step, and how many leading datapoints are trained on. */
function splitForFit(
  caller: string,
  dataset: GgmlOptDataset,
  inputs: GgmlTensor,
  nbatch_logical: number,
  val_split: number,
): { opt_period: number; trainingSize: number } {
  const logical = ["nbatch_logical", checkInteger([caller, "nbatch_logical"], nbatch_logical, 1)] as const;
  const opt_period = divideExactly(caller, logical, ["the batch of inputs", batchSize(caller, dataset, inputs)]);
  const batches = divideExactly(caller, ["ndata", dataset.size], logical);
  // In f32, so that the split falls where C's does.
  const trainingBatches = Math.floor(Math.fround(Math.fround(1 - Math.fround(val_split)) * batches));
  if (val_split >= 0 && trainingBatches > 0) return { opt_period, trainingSize: trainingBatches * nbatch_logical };
  const rule = `must be 0 or more, and leave some of the ${batches} logical batches to train on`;
  throw new GgmlError("ARGUMENT", `${caller}: val_split ${rule}, but it is ${String(val_split)}`);
}

/** The physical batch size: the datapoints that `inputs` holds, which must be whole shards. */
function batchSize(caller: string, dataset: GgmlOptDataset, inputs: GgmlTensor): number {
  const { data, shardSize } = checkDataset(caller, dataset);
  const [width, size, ...rest] = checkTensor(caller, inputs).ne;
  if (width !== data.ne[0] || size === 0 || rest.some((extent) => extent !== 1)) {
    throw new GgmlError("SHAPE", `${caller}: inputs must have ne[${data.ne[0]},batch], but it is ${inputs}`);
  }
  divideExactly(caller, ["the batch of inputs", size], ["ndata_shard", shardSize]);
  return size;
}

/** As h:mm:ss. */
function formatDuration(microseconds: number): string {
  const seconds = Math.floor(microseconds / 1e6);
  const parts = [Math.floor(seconds / 60), seconds].map((count) => `${count % 60}`.padStart(2, "0"));
  return [Math.floor(seconds / 3600), ...parts].join(":");
}

function formatMeasurement({ value, uncertainty }: Measurement, scale: number, digits: number): string {
  return [value, ...(Number.isNaN(uncertainty) ? [] : [uncertainty])].map((x) => (x * scale).toFixed(digits)).join("±");
}
