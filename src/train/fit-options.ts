import {
  type Checked,
  checkCallback,
  checkChoice,
  checkFinite,
  checkFlag,
  checkInteger,
  checkOptions,
} from "../base/checks.js";
import { describeValue } from "../base/values.js";
import { GgmlError, type Tensor } from "../index.js";
import type { CheckpointInfo } from "./checkpoint.js";
import { type BatchOptions, checkDataset, type Dataset } from "./dataset.js";
import type { Metrics } from "./meter.js";
import { checkOptimizer, type Optimizer } from "./optimizer.js";
import type { Schedule } from "./schedules.js";

/** What `onStep` is told. */
export interface StepReport {
  /** Counts from 1, through all epochs. */
  readonly step: number;
  /** How many steps the whole run has. */
  readonly steps: number;
  /** Counts from 1. */
  readonly epoch: number;
  /** The mean over the batch's items. */
  readonly loss: number;
  /** Before clipping. */
  readonly gradientNorm: number;
  /** From the schedule, if there is one. */
  readonly learningRate: number | undefined;
  /** True if the loss or the gradient was not finite. */
  readonly skipped: boolean;
}

/** One epoch of the history. */
export interface EpochReport {
  /** Counts from 1. */
  readonly epoch: number;
  /** Over the epoch's batches, each measured before its step. Skipped ones do not count. */
  readonly training: Metrics;
  /** Measured at the epoch's end, if there is validation data. */
  readonly validation?: Metrics;
  readonly skippedSteps: number;
  readonly seconds: number;
}

export interface FitCheckpointOptions {
  /** It is written after each epoch, and when the run is stopped or aborted. If it exists, the run resumes from it. */
  readonly path: string | URL;
  /** Also writes it after every so many steps. */
  readonly everySteps?: number | null;
  /** Gives the JSON to store in it. */
  readonly user?: (() => unknown) | null;
  /** Called once it has been loaded. */
  readonly onResume?: ((info: CheckpointInfo) => unknown) | null;
}

export interface FitOptions<Batch = Record<string, Tensor>> extends BatchOptions {
  /** It may train all of the model's parameters, or some. */
  readonly optimizer: Optimizer;
  /** In all, counting those before a resumed checkpoint. The default is 1. */
  readonly epochs?: number | null;
  readonly validation?: Dataset<Batch> | null;
  /** Takes each batch in parts of at most so many items, and accumulates their gradients. It saves memory. */
  readonly microBatchSize?: number | null;
  /** In place of the optimiser's learning rate. */
  readonly schedule?: Schedule | null;
  /** Clips each step's gradients to this norm. */
  readonly maxGradientNorm?: number | null;
  /** For a loss or a gradient that is not finite: `"stop"`, the default, throws NOT_FINITE; `"skip"` goes on. */
  readonly nonFinite?: "stop" | "skip" | null;
  readonly checkpoint?: FitCheckpointOptions | null;
  /** The default is true. The bar is drawn only if standard error is a terminal. */
  readonly progress?: boolean | null;
  /** Ends the run between two steps, and rejects it with the code ABORTED. */
  readonly signal?: AbortSignal | null;
  /** It is awaited. If it gives `"stop"`, `fit` returns the history so far. */
  readonly onStep?: ((report: StepReport) => unknown) | null;
  /** Likewise. */
  readonly onEpoch?: ((report: EpochReport) => unknown) | null;
}

const NAMES = [
  "optimizer",
  "epochs",
  "batchSize",
  "microBatchSize",
  "shuffle",
  "seed",
  "validation",
  "schedule",
  "maxGradientNorm",
  "nonFinite",
  "checkpoint",
  "progress",
  "signal",
  "onStep",
  "onEpoch",
] as const;

/** @internal */
export type CheckedFitOptions<Batch> = Checked<Omit<FitOptions<Batch>, "checkpoint">> & {
  readonly checkpoint?: Checked<FitCheckpointOptions>;
};

/** @internal */
export function checkFitOptions<Batch>(given: FitOptions<Batch>): CheckedFitOptions<Batch> {
  const options = checkOptions(given, NAMES, "fit");
  const { epochs = 1, microBatchSize = 1, maxGradientNorm = 0, nonFinite = "stop", progress = true } = options;
  const { optimizer, validation, checkpoint, schedule, onStep, onEpoch } = options;
  checkOptimizer("fit", optimizer);
  checkInteger(["fit", "epochs"], epochs, 0);
  checkInteger(["fit", "microBatchSize"], microBatchSize, 1);
  checkFinite(["fit", "maxGradientNorm"], maxGradientNorm, 0);
  checkChoice(["fit", "nonFinite"], nonFinite, ["stop", "skip"]);
  checkFlag(["fit", "progress"], progress);
  for (const [name, value] of Object.entries({ schedule, onStep, onEpoch })) checkCallback(["fit", name], value);
  if (validation !== undefined) checkDataset("fit", "validation", validation);
  return { ...options, checkpoint: checkpoint === undefined ? undefined : checkCheckpointOptions(checkpoint) };
}

function checkCheckpointOptions(given: FitCheckpointOptions): Checked<FitCheckpointOptions> {
  const owner = "fit: checkpoint";
  const options = checkOptions(given, ["path", "everySteps", "user", "onResume"], owner);
  const { path, everySteps = 1, user, onResume } = options;
  if (typeof path !== "string" && !(path instanceof URL)) {
    throw new GgmlError("ARGUMENT", `${owner}: path must name a file, but is ${describeValue(path)}`);
  }
  checkInteger([owner, "everySteps"], everySteps, 1);
  checkCallback([owner, "user"], user);
  checkCallback([owner, "onResume"], onResume);
  return options;
}
