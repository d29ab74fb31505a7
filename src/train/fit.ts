// `fit`: its options, and the loop over epochs and steps.
import {
  type Checked,
  checkCallback,
  checkChoice,
  checkFinite,
  checkFlag,
  checkInteger,
  checkOptions,
} from "../base/checks.js";
import { throwIfAborted } from "../base/errors.js";
import { now } from "../base/host/event-loop.js";
import { ProgressLine } from "../base/host/progress-line.js";
import { describeValue } from "../base/values.js";
import { GgmlError, type Tensor } from "../index.js";
import { type BatchOptions, type BatchSettings, batchSettings, checkDataset, type Dataset } from "./dataset.js";
import { Fingerprinter } from "./fingerprint.js";
import { type EpochReport, type FitCheckpointOptions, FitState } from "./fit-state.js";
import { accumulateMetrics, type Metrics, summarize } from "./metrics.js";
import { deviceOf, Evaluator, type Model, withLocation } from "./model.js";
import { checkOptimizer, type Optimizer, type Schedule } from "./optimizer.js";
import { variablesOf } from "./parameters.js";
import { batchesInOrder, shuffledBatches } from "./shuffle.js";
import { type StepResult, TrainStep } from "./train-step.js";

/** The argument of `onStep`. */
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

export interface FitOptions<Batch = Record<string, Tensor>> extends BatchOptions {
  /** It may train all of the model's parameters, or some. */
  readonly optimizer: Optimizer;
  /** In all, counting those before a resumed checkpoint. The default is 1. */
  readonly epochs?: number | null;
  readonly validation?: Dataset<Batch> | null;
  /** Splits each batch into micro-batches of at most this size, and accumulates their gradients, to save memory. */
  readonly microBatchSize?: number | null;
  /** Overrides the optimiser's learning rate. */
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
  /** Awaited after each step. If it returns `"stop"`, `fit` returns the history so far. */
  readonly onStep?: ((report: StepReport) => unknown) | null;
  /** As `onStep`, after each epoch. */
  readonly onEpoch?: ((report: EpochReport) => unknown) | null;
}

/**
 * Trains a model, and returns the history of its epochs.
 * @example
 * const history = await fit(model, training, { optimizer: adamW(model.parameters), epochs: 10, validation });
 */
export async function fit<Batch>(
  model: Model<Batch>,
  data: Dataset<Batch>,
  options: FitOptions<Batch>,
): Promise<EpochReport[]> {
  checkDataset("fit", "the data", data);
  const checked = checkFitOptions(options);
  throwIfAborted(checked.signal);
  return new FitLoop(model, data, checked).run();
}

class FitLoop<Batch> {
  readonly #data: Dataset<Batch>;
  readonly #options: CheckedFitOptions<Batch>;
  readonly #epochs: number;
  readonly #batching: BatchSettings;
  readonly #fitState: FitState;
  readonly #evaluator: Evaluator<Batch>;
  readonly #trainStep: TrainStep<Batch>;
  readonly #bar: ProgressLine | undefined;

  constructor(model: Model<Batch>, data: Dataset<Batch>, options: CheckedFitOptions<Batch>) {
    const { optimizer, epochs = 1, maxGradientNorm, checkpoint, progress = true } = options;
    this.#options = options;
    this.#epochs = epochs;
    this.#batching = batchSettings("fit", options);
    deviceOf("fit", model); // Checked first, so that the error does not blame validation.
    this.#evaluator = new Evaluator("fit: validation", model);
    checkOwnership(model, options);
    // Empty rather than absent, so that a checkpoint with state is refused for a model without any.
    const contents = { parameters: model.parameters, state: model.state ?? {}, optimizer };
    const fingerprinter = new Fingerprinter(model, data, options.signal);
    const trained = checkpoint ? fingerprinter : { model, data };
    this.#data = trained.data;
    this.#fitState = new FitState(contents, { ...this.#batching, size: data.size }, checkpoint, fingerprinter);
    this.#bar = progress ? new ProgressLine() : undefined;
    const microBatchSize = this.#microBatchSize < this.#batching.batchSize ? this.#microBatchSize : undefined;
    this.#trainStep = new TrainStep(trained.model, { optimizer, microBatchSize, maxGradientNorm });
  }

  async run(): Promise<EpochReport[]> {
    const fitState = this.#fitState;
    try {
      await fitState.resume();
      for (let shouldContinue = true; shouldContinue && fitState.epoch < this.#epochs; ) {
        shouldContinue = (await this.#trainEpoch()) && (await this.#endEpoch());
        await fitState.save();
      }
      return fitState.history;
    } finally {
      this.#bar?.clear();
      await this.#trainStep.dispose();
    }
  }

  get #microBatchSize(): number {
    return Math.min(this.#batching.batchSize, this.#options.microBatchSize ?? Number.POSITIVE_INFINITY);
  }

  get #title(): string {
    return `epoch ${this.#fitState.epoch + 1}/${this.#epochs}`;
  }

  /** Runs the epoch's remaining steps. False if `onStep` asked to stop. */
  async #trainEpoch(): Promise<boolean> {
    const fitState = this.#fitState;
    const { onStep, checkpoint, signal } = this.#options;
    const { batchSize, shuffle, seed } = this.#batching;
    const { size } = this.#data;
    const batches = shuffle
      ? await shuffledBatches(size, batchSize, seed, fitState.epoch, signal)
      : batchesInOrder(size, batchSize);
    const steps = fitState.step + (this.#epochs - fitState.epoch) * batches.length - fitState.batch;
    const title = this.#title;
    while (fitState.batch < batches.length) {
      const report = await this.#timed(() => this.#step(batches.at(fitState.batch), steps));
      this.#bar?.draw(
        title,
        fitState.batch / batches.length,
        () => `${title}  ${formatMetrics(summarize(fitState.current.meter))}`,
      );
      if ((await onStep?.(report)) === "stop") return false;
      if (checkpoint?.everySteps && !report.skipped && fitState.step % checkpoint.everySteps === 0)
        await fitState.save();
    }
    return true;
  }

  async #step(indices: Uint32Array, steps: number): Promise<StepReport> {
    const fitState = this.#fitState;
    const { schedule, signal, nonFinite } = this.#options;
    const [step, epoch] = [fitState.step + 1, fitState.epoch + 1];
    const location = `fit: step ${step} (epoch ${epoch})`;
    const learningRate = schedule && checkFinite([location, "the schedule's rate"], schedule(fitState.step, steps), 0);
    const stepResult = await this.#trainStep.step(this.#data, indices, learningRate, signal).catch((error) => {
      throw withLocation(error, location);
    });
    const { loss, gradientNorm, applied, microBatches } = stepResult;
    if (applied)
      for (const { metrics, items } of microBatches) accumulateMetrics(fitState.current.meter, metrics, items);
    else if (nonFinite === "skip") fitState.current.skippedSteps++;
    else throw notFinite(location, `${describeNonFinite(stepResult)}, so the step was not taken`);
    fitState.step++;
    fitState.batch++;
    return { step, steps, epoch, loss, gradientNorm, learningRate, skipped: !applied };
  }

  /** Validates and reports the epoch. False if `onEpoch` asked to stop. */
  async #endEpoch(): Promise<boolean> {
    const { validation, signal, nonFinite, onEpoch } = this.#options;
    const task = `${this.#title}  validating`;
    const draw = (fraction: number): void => this.#bar?.draw(task, fraction, () => task);
    const options = { batchSize: this.#microBatchSize, signal };
    const metrics = validation && (await this.#timed(() => this.#evaluator.run(validation, options, draw)));
    if (metrics !== undefined && !Number.isFinite(metrics.loss.mean) && nonFinite !== "skip") {
      const { step, epoch } = this.#fitState;
      throw notFinite(`fit: after step ${step} (epoch ${epoch + 1})`, `the validation loss is ${metrics.loss.mean}`);
    }
    const report = this.#fitState.endEpoch(metrics);
    this.#bar?.clear();
    return (await onEpoch?.(report)) !== "stop";
  }

  /** Adds the work's duration to the epoch's. An abort leaves no partial work, so a checkpoint follows it. */
  async #timed<T>(work: () => Promise<T>): Promise<T> {
    const { signal } = this.#options;
    const start = now();
    try {
      const result = await work();
      this.#fitState.current.seconds += (now() - start) / 1000;
      return result;
    } catch (error) {
      if (signal?.aborted && error instanceof GgmlError && error.code === "ABORTED") await this.#fitState.save();
      throw error;
    }
  }
}

const OPTION_NAMES = [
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

type CheckedFitOptions<Batch> = Checked<Omit<FitOptions<Batch>, "checkpoint">> & {
  readonly checkpoint?: Checked<FitCheckpointOptions>;
};

function checkFitOptions<Batch>(given: FitOptions<Batch>): CheckedFitOptions<Batch> {
  const options = checkOptions(given, OPTION_NAMES, "fit");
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

/** The optimiser may train only the model's parameters, since a checkpoint would miss any other. */
function checkOwnership<Batch>(model: Model<Batch>, { optimizer }: FitOptions<Batch>): void {
  const own = variablesOf("fit", "parameter", model.parameters);
  for (const [variable, path] of variablesOf("fit", "parameter", optimizer.parameters)) {
    if (own.has(variable)) continue;
    const name = path === "" ? variable : `"${path}"`;
    throw new GgmlError("ARGUMENT", `fit: the optimiser trains ${name}, which is not among the model's parameters`);
  }
}

function describeNonFinite({ loss, gradientNorm }: StepResult): string {
  return Number.isFinite(loss) ? `the gradient's norm is ${gradientNorm}` : `the loss is ${loss}`;
}

function notFinite(location: string, reason: string): GgmlError {
  const advice = 'check the data, lower the learning rate, or pass nonFinite: "skip"';
  return new GgmlError("NOT_FINITE", `${location}: ${reason}; ${advice}`);
}

function formatMetrics(metrics: Metrics): string {
  return Object.entries(metrics)
    .map(([name, { mean }]) => `${name} ${mean.toPrecision(4)}`)
    .join("  ");
}
