// The progress and history of a `fit` run, and saving them to a checkpoint and resuming from it.
import type { Checked } from "../base/checks.js";
import { statusOf } from "../base/host/files.js";
import { mapTree } from "../base/values.js";
import { localPath } from "../formats/locate.js";
import { GgmlError } from "../index.js";
import { type CheckpointContents, type CheckpointInfo, readCheckpoint, writeCheckpoint } from "./checkpoint.js";
import type { BatchSettings } from "./dataset.js";
import { type Fingerprinter, isFingerprint } from "./fingerprint.js";
import { type MetricStats, type Metrics, summarize } from "./metrics.js";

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
  /** The file is written after each epoch, and on a stop or an abort. If it exists, the run resumes from it. */
  readonly path: string | URL;
  /** If set, the checkpoint is also written at this interval, in steps. */
  readonly everySteps?: number | null;
  /** Returns the JSON to store in the checkpoint. */
  readonly user?: (() => unknown) | null;
  /** Called after the checkpoint has been loaded. */
  readonly onResume?: ((info: CheckpointInfo) => unknown) | null;
}

/** @internal Everything that determines the batches of an epoch. */
type SavedBatching = BatchSettings & { readonly size: number };

/** @internal */
interface EpochProgress {
  readonly meter: MetricStats;
  skippedSteps: number;
  seconds: number;
}

/** The JSON under `train.fit`. Its field names, and those of the types in it, are part of the checkpoint format. */
interface SavedRun {
  readonly batching: SavedBatching;
  readonly history: EpochReport[];
  readonly current: EpochProgress;
}

const newEpoch = (): EpochProgress => ({ meter: {}, skippedSteps: 0, seconds: 0 });

/** @internal */
export class FitState {
  step = 0;
  epoch = 0;
  batch = 0;
  history: EpochReport[] = [];
  current = newEpoch();
  readonly #contents: CheckpointContents;
  readonly #batching: SavedBatching;
  readonly #options: Checked<FitCheckpointOptions> | undefined;
  readonly #fingerprinter: Pick<Fingerprinter<unknown>, "begin" | "current">;

  constructor(
    contents: CheckpointContents,
    batching: SavedBatching,
    options: Checked<FitCheckpointOptions> | undefined,
    fingerprinter: Pick<Fingerprinter<unknown>, "begin" | "current">,
  ) {
    this.#fingerprinter = fingerprinter;
    this.#contents = contents;
    this.#batching = batching;
    this.#options = options;
  }

  endEpoch(validation: Metrics | undefined): EpochReport {
    const { meter, ...totals } = this.current;
    const report = { epoch: ++this.epoch, training: summarize(meter), ...(validation && { validation }), ...totals };
    this.history.push(report);
    this.batch = 0;
    this.current = newEpoch();
    return report;
  }

  async save(): Promise<void> {
    if (this.#options === undefined) return;
    const { step, epoch, batch, history, current } = this;
    const saved: SavedRun = { batching: this.#batching, history, current };
    // JSON has no NaN or Infinity, so they are kept as text.
    const text = JSON.stringify(saved, (_, value) =>
      typeof value === "number" && !Number.isFinite(value) ? `${value}` : value,
    );
    const user = await this.#options.user?.();
    const fingerprint = JSON.stringify(await this.#fingerprinter.current());
    await writeCheckpoint("fit", this.#options.path, this.#contents, { step, epoch, batch, user }, text, fingerprint);
  }

  /** Continues from the checkpoint. If there is none, writes one, so that a bad path fails before any work is done. */
  async resume(): Promise<void> {
    if (this.#options === undefined) return;
    const { path, onResume } = this.#options;
    if ((await statusOf(localPath(path))) === undefined) {
      await this.#fingerprinter.begin(0, undefined);
      return this.save();
    }
    const { info, fit, fingerprint, restore } = await readCheckpoint("fit", path, this.#contents);
    const saved = fit === undefined ? undefined : this.#checkSaved(fit, info.batch > 0);
    if (fingerprint !== undefined && !isFingerprint(fingerprint)) {
      throw new GgmlError("FORMAT", `fit: ${path} is damaged: train.fingerprint does not describe a run`);
    }
    const change = await this.#fingerprinter.begin(info.step, fingerprint);
    if (change !== undefined) {
      throw new GgmlError("ARGUMENT", `${path} was made with ${change}; resume with the same, or name another file`);
    }
    await restore();
    ({ step: this.step, epoch: this.epoch, batch: this.batch } = info);
    if (saved !== undefined) ({ history: this.history, current: this.current } = saved);
    await onResume?.(info);
  }

  #checkSaved(json: unknown, isMidEpoch: boolean): SavedRun {
    const label = `fit: ${this.#options?.path}`;
    const saved = mapTree(json, (leaf) => (typeof leaf === "string" ? Number(leaf) : leaf)) as SavedRun;
    if (!(saved?.batching && saved.current?.meter && Array.isArray(saved.history))) {
      throw new GgmlError("FORMAT", `${label} is damaged: train.fit does not hold a run's history`);
    }
    for (const name of ["size", "batchSize", "shuffle", "seed"] as const) {
      if (!isMidEpoch || saved.batching[name] === this.#batching[name]) continue;
      const change = `the data's ${name} was ${saved.batching[name]}, and is now ${this.#batching[name]}`;
      throw new GgmlError(
        "ARGUMENT",
        `${label} stopped in mid-epoch, when ${change}; resume with the same, or name another file`,
      );
    }
    return saved;
  }
}
