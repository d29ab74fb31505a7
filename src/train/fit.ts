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
import { type Batching, type BatchOptions, batchSettings, checkDataset, type Dataset } from "./dataset.js";
import { Fingerprinter } from "./fingerprint.js";
import { type EpochReport, type FitCheckpointOptions, Journal } from "./fit-state.js";
import type { Metrics } from "./metrics.js";
import { record, summarize } from "./metrics.js";
import { deviceOf, Evaluator, type Model, placed } from "./model.js";
import type { Schedule } from "./optimizer.js";
import { checkOptimizer, type Optimizer } from "./optimizer.js";
import { variablesOf } from "./parameters.js";
import { batchesInOrder, shuffledBatches } from "./shuffle.js";
import { type Outcome, Stepper } from "./train-step.js";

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

/**
 * Trains a model, and gives the history of its epochs.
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
  return new Run(model, data, checked).complete();
}

class Run<Batch> {
  readonly #data: Dataset<Batch>;
  readonly #options: CheckedFitOptions<Batch>;
  readonly #epochs: number;
  readonly #batching: Batching;
  readonly #journal: Journal;
  readonly #evaluator: Evaluator<Batch>;
  readonly #stepper: Stepper<Batch>;
  readonly #bar: ProgressLine | undefined;

  constructor(model: Model<Batch>, data: Dataset<Batch>, options: CheckedFitOptions<Batch>) {
    const { optimizer, epochs = 1, maxGradientNorm, checkpoint, progress = true } = options;
    this.#options = options;
    this.#epochs = epochs;
    this.#batching = batchSettings("fit", options);
    deviceOf("fit", model); // A fault of the model itself is not the validation's.
    this.#evaluator = new Evaluator("fit: validation", model);
    checkOwnership(model, options);
    // A file with state must not suit a model with none.
    const contents = { parameters: model.parameters, state: model.state ?? {}, optimizer };
    const fingerprinter = new Fingerprinter(model, data, options.signal);
    const trained = checkpoint ? fingerprinter : { model, data };
    this.#data = trained.data;
    this.#journal = new Journal(contents, { ...this.#batching, size: data.size }, checkpoint, fingerprinter);
    this.#bar = progress ? new ProgressLine() : undefined;
    const microBatchSize = this.#itemsAtOnce < this.#batching.batchSize ? this.#itemsAtOnce : undefined;
    this.#stepper = new Stepper(trained.model, { optimizer, microBatchSize, maxGradientNorm });
  }

  async complete(): Promise<EpochReport[]> {
    const journal = this.#journal;
    try {
      await journal.open();
      for (let goesOn = true; goesOn && journal.epoch < this.#epochs; ) {
        goesOn = (await this.#train()) && (await this.#closeEpoch());
        await journal.save();
      }
      return journal.history;
    } finally {
      this.#bar?.clear();
      await this.#stepper.dispose();
    }
  }

  get #itemsAtOnce(): number {
    return Math.min(this.#batching.batchSize, this.#options.microBatchSize ?? Number.POSITIVE_INFINITY);
  }

  get #title(): string {
    return `epoch ${this.#journal.epoch + 1}/${this.#epochs}`;
  }

  /** Takes the epoch's remaining steps. False if it was told to stop. */
  async #train(): Promise<boolean> {
    const journal = this.#journal;
    const { onStep, checkpoint, signal } = this.#options;
    const { batchSize, shuffle, seed } = this.#batching;
    const { size } = this.#data;
    const batches = shuffle
      ? await shuffledBatches(size, batchSize, seed, journal.epoch, signal)
      : batchesInOrder(size, batchSize);
    const steps = journal.step + (this.#epochs - journal.epoch) * batches.length - journal.batch;
    const title = this.#title;
    while (journal.batch < batches.length) {
      const report = await this.#timed(() => this.#step(batches.at(journal.batch), steps));
      this.#bar?.draw(
        title,
        journal.batch / batches.length,
        () => `${title}  ${shown(summarize(journal.current.meter))}`,
      );
      if ((await onStep?.(report)) === "stop") return false;
      if (checkpoint?.everySteps && !report.skipped && journal.step % checkpoint.everySteps === 0) await journal.save();
    }
    return true;
  }

  async #step(indices: Uint32Array, steps: number): Promise<StepReport> {
    const journal = this.#journal;
    const { schedule, signal, nonFinite } = this.#options;
    const [step, epoch] = [journal.step + 1, journal.epoch + 1];
    const place = `fit: step ${step} (epoch ${epoch})`;
    const learningRate = schedule && checkFinite([place, "the schedule's rate"], schedule(journal.step, steps), 0);
    const outcome = await this.#stepper.step(this.#data, indices, learningRate, signal).catch((error) => {
      throw placed(error, place);
    });
    const { loss, gradientNorm, applied, parts } = outcome;
    if (applied) for (const { metrics, items } of parts) record(journal.current.meter, metrics, items);
    else if (nonFinite === "skip") journal.current.skippedSteps++;
    else throw notFinite(place, `${faultOf(outcome)}, so the step was not taken`);
    journal.step++;
    journal.batch++;
    return { step, steps, epoch, loss, gradientNorm, learningRate, skipped: !applied };
  }

  /** False if it was told to stop. */
  async #closeEpoch(): Promise<boolean> {
    const { validation, signal, nonFinite, onEpoch } = this.#options;
    const task = `${this.#title}  validating`;
    const draw = (share: number): void => this.#bar?.draw(task, share, () => task);
    const options = { batchSize: this.#itemsAtOnce, signal };
    const metrics = validation && (await this.#timed(() => this.#evaluator.run(validation, options, draw)));
    if (metrics !== undefined && !Number.isFinite(metrics.loss.mean) && nonFinite !== "skip") {
      const { step, epoch } = this.#journal;
      throw notFinite(`fit: after step ${step} (epoch ${epoch + 1})`, `the validation loss is ${metrics.loss.mean}`);
    }
    const report = this.#journal.closeEpoch(metrics);
    this.#bar?.clear();
    return (await onEpoch?.(report)) !== "stop";
  }

  /** Does work that counts towards the epoch's time. An abort leaves no part of it done, so a checkpoint can follow. */
  async #timed<T>(work: () => Promise<T>): Promise<T> {
    const { signal } = this.#options;
    const start = now();
    try {
      const result = await work();
      this.#journal.current.seconds += (now() - start) / 1000;
      return result;
    } catch (error) {
      if (signal?.aborted && error instanceof GgmlError && error.code === "ABORTED") await this.#journal.save();
      throw error;
    }
  }
}

/** A checkpoint would lack a parameter that the model does not list. */
function checkOwnership<Batch>(model: Model<Batch>, { optimizer }: FitOptions<Batch>): void {
  const own = variablesOf("fit", "parameter", model.parameters);
  for (const [variable, path] of variablesOf("fit", "parameter", optimizer.parameters)) {
    if (own.has(variable)) continue;
    const name = path === "" ? variable : `"${path}"`;
    throw new GgmlError("ARGUMENT", `fit: the optimiser trains ${name}, which is not among the model's parameters`);
  }
}

function faultOf({ loss, gradientNorm }: Outcome): string {
  return Number.isFinite(loss) ? `the gradient's norm is ${gradientNorm}` : `the loss is ${loss}`;
}

function notFinite(place: string, fault: string): GgmlError {
  const advice = 'check the data, lower the learning rate, or pass nonFinite: "skip"';
  return new GgmlError("NOT_FINITE", `${place}: ${fault}; ${advice}`);
}

function shown(metrics: Metrics): string {
  return Object.entries(metrics)
    .map(([name, { mean }]) => `${name} ${mean.toPrecision(4)}`)
    .join("  ");
}
