// The LoRA training loop. It creates the factors, feeds `fit` one padded sequence at a time, validates, and checks that
// a checkpoint belongs to this run.
import type { Checked } from "../../base/checks.js";
import { isRecord, show } from "../../base/values.js";
import { crossEntropy, type Feed, GgmlError, type Tensor, type Variable, where } from "../../index.js";
import { openGguf } from "../../tensor-files.js";
import {
  adamW,
  batchIndices,
  cosineDecay,
  type Dataset,
  evaluate,
  fit,
  init,
  layers,
  type Model,
  type Optimizer,
} from "../../train/index.js";
import { createChunk } from "../chunk.js";
import type { LanguageModel } from "../model.js";
import type { LoraAdapter } from "../weights/linear-layers.js";
import { adapterContents } from "./adapter.js";
import { type Corpus, fingerprint, type TrainingSequence } from "./corpus.js";
import {
  checkSequenceCount,
  type FinetuneOptions,
  type FinetuneResult,
  targetLayers,
  type Validation,
} from "./options.js";

const MAX_WARMUP_STEPS = 100;

/** All that decides the result. A checkpoint stores these, and resumes only with the same. */
type RunSettings = Readonly<
  Record<"steps" | "batchSize" | "learningRate" | "rank" | "alpha" | "seed" | "data", number>
>;

/** One run of `finetune`. To `fit`, it is a single epoch that lists every step's sequences in order. */
export class Training {
  readonly #model: LanguageModel;
  readonly #corpus: Corpus;
  readonly #options: Checked<FinetuneOptions>;
  readonly #settings: RunSettings;
  readonly #factors: Record<string, { a: Variable; b: Variable }> = {};
  #optimizer: Optimizer | undefined;
  #validations: Validation[] = [];
  #epoch: { readonly number: number; readonly order: Uint32Array } | undefined;

  constructor(model: LanguageModel, corpus: Corpus, options: Checked<FinetuneOptions>) {
    const { epochs = 1, batchSize = 1, learningRate = 5e-4, rank = 8, alpha = 2 * rank, seed = 0 } = options;
    const { steps = Math.ceil((epochs * corpus.training.length) / batchSize) } = options;
    checkSequenceCount(steps, batchSize);
    this.#model = model;
    this.#corpus = corpus;
    this.#options = options;
    this.#settings = { data: fingerprint(corpus), steps, batchSize, learningRate, rank, alpha, seed };
  }

  async run(): Promise<FinetuneResult> {
    const { steps, batchSize, learningRate, alpha } = this.#settings;
    const { checkpoint, signal, onStep, validateEvery = 50 } = this.#options;
    // Before it resumes, `fit` reads some batches again, to compare them.
    let isResuming = checkpoint !== undefined && (await this.#checkResumable(checkpoint.path));
    const trainable = this.#createTrainable();
    const data: Dataset<Batch> = {
      size: steps * batchSize,
      batch: async ([index]) => {
        // Validating here, within a step, lets an abort save the checkpoint.
        const step = Math.floor(index / batchSize);
        if (!isResuming && step % validateEvery === 0) await this.#validate(trainable, step);
        const peers = Array.from({ length: batchSize }, (_, i) => this.#sequenceAt(step * batchSize + i));
        return batchOf(peers[index % batchSize], tokenWeight(peers), this.#corpus.contextLength);
      },
    };
    this.#optimizer = adamW(this.#factors, { weightDecay: 0 });
    await fit(trainable, data, {
      optimizer: this.#optimizer,
      schedule: cosineDecay(learningRate, { warmup: Math.min(MAX_WARMUP_STEPS, Math.floor(steps / 10)) }),
      maxGradientNorm: 1,
      batchSize,
      microBatchSize: 1,
      shuffle: false,
      progress: false,
      signal,
      onStep: async ({ step, loss, learningRate = 0 }) => void (await onStep?.({ step, steps, loss, learningRate })),
      checkpoint: checkpoint && {
        path: checkpoint.path,
        everySteps: checkpoint.everySteps ?? 50,
        user: () => ({
          finetune: this.#settings,
          model: this.#model.loaded.hyperparameters,
          validations: this.#validations,
        }),
        onResume: ({ step }) => {
          isResuming = false;
          return checkpoint.onResume?.({ step });
        },
      },
    });
    await this.#validate(trainable, steps);
    const adapter = await adapterContents(this.#model.loaded.ggufArchitecture, alpha, this.#factors);
    return { adapter, steps, validations: this.#validations };
  }

  async dispose(): Promise<void> {
    const factors = Object.values(this.#factors).flatMap(({ a, b }) => [a, b]);
    await Promise.all([this.#optimizer, ...factors].map((owned) => owned?.dispose()));
  }

  /** As in the LoRA paper, `b` starts at zero, so that training starts from the model as it is. */
  #createTrainable(): Model<Batch> {
    const { rank, alpha, seed } = this.#settings;
    const { device, linearLayers } = this.#model.loaded;
    const maker = layers(device, { seed });
    for (const [layer, [outputs, inputs]] of targetLayers(linearLayers.shapes, this.#options.targets)) {
      const a = maker.parameter([rank, inputs], init.uniform(-(inputs ** -0.5), inputs ** -0.5));
      this.#factors[layer] = { a, b: device.variable({ shape: [outputs, rank] }) };
    }
    const scale = alpha / rank;
    const adapter = new Map(Object.entries(this.#factors).map(([layer, pair]) => [layer, { ...pair, scale }]));
    return { parameters: this.#factors, loss: (batch: Batch): Tensor => lossOf(this.#model, adapter, batch) };
  }

  /** The data is shuffled anew for each epoch. */
  #sequenceAt(index: number): TrainingSequence {
    const { training } = this.#corpus;
    const number = Math.floor(index / training.length);
    if (this.#epoch?.number !== number) {
      const all = { size: training.length, batch: () => undefined };
      const [order] = batchIndices(all, number, { batchSize: training.length, seed: this.#settings.seed });
      this.#epoch = { number, order };
    }
    return training[this.#epoch.order[index % training.length]];
  }

  async #validate(trainable: Model<Batch>, step: number): Promise<void> {
    const { validation, contextLength } = this.#corpus;
    if (validation.length === 0 || this.#validations.at(-1)?.step === step) return;
    const weight = tokenWeight(validation);
    const data: Dataset<Batch> = {
      size: validation.length,
      batch: ([index]) => batchOf(validation[index], weight, contextLength),
    };
    const { loss } = await evaluate(trainable, data, { batchSize: 1, signal: this.#options.signal });
    this.#validations.push({ step, loss: loss.mean });
    this.#options.onValidation?.({ step, loss: loss.mean });
  }

  /** Whether there is a checkpoint. It checks the settings in `finetune`'s terms, before `fit` compares the weights. */
  async #checkResumable(path: string | URL): Promise<boolean> {
    const user = await userDataOf(path);
    if (user === undefined) return false;
    if (!(isRecord(user) && isRecord(user.finetune) && Array.isArray(user.validations))) {
      throw new GgmlError("FORMAT", `${path} exists, and is not a checkpoint of finetune; name another file`);
    }
    const { hyperparameters } = this.#model.loaded;
    // A checkpoint of version 1 has no hyperparameters.
    const saved = isRecord(user.model) ? user.model : hyperparameters;
    for (const key of Object.keys({ ...saved, ...hyperparameters })) {
      const [then, now] = [saved[key], hyperparameters[key]].map((value) => JSON.stringify(value) ?? "unset");
      if (then === now) continue;
      const change = `another model, whose "${key}" was ${then}, not ${now}`;
      throw new GgmlError("ARGUMENT", `${path} was made with ${change}; resume with the same, or delete it`);
    }
    for (const [name, now] of Object.entries(this.#settings)) {
      const then = user.finetune[name];
      if (then === now) continue;
      const change = name === "data" ? "other data, or another context length" : `${name} ${show(then)}, not ${now}`;
      throw new GgmlError("ARGUMENT", `${path} was made with ${change}; resume with the same, or delete it`);
    }
    this.#validations = user.validations;
    return true;
  }
}

/** Undefined if there is no such file, and null if the file has no user data. */
async function userDataOf(path: string | URL): Promise<unknown> {
  try {
    const file = await openGguf(path);
    await file.close();
    return JSON.parse(String(file.metadata.get("train.user") ?? null));
  } catch (error) {
    if (!(error instanceof GgmlError) || error.code === "FORMAT") return null;
    if (error.code === "NOT_FOUND") return undefined;
    throw error;
  }
}

/** Each is `[tokens]`. */
export interface Batch {
  readonly tokens: Tensor;
  readonly positions: Tensor;
  readonly targets: Tensor;
  /** Each target's weight in the loss: 0 for a prompt or padding. */
  readonly weights: Tensor;
}

/** There is no KV cache in training: a sequence attends only to itself. */
export function lossOf({ loaded }: LanguageModel, adapter: LoraAdapter, batch: Batch): Tensor {
  const { tokens, positions, targets, weights } = batch;
  // The sequence ends with its last target, and padding follows.
  const sequenceLength = where(weights.ne(0), positions, 0).max().add(2);
  const chunk = createChunk(loaded.network, { tokens, positions, sequenceLength });
  const logits = loaded.linearLayers.adapted(adapter, () => loaded.network.logits(chunk));
  return crossEntropy(logits, targets, { reduction: "none" }).mul(weights).sum();
}

/**
 * The weight of an unmasked token, such that the mean of these sequences' losses is the mean over their unmasked
 * tokens.
 */
export function tokenWeight(sequences: readonly TrainingSequence[]): number {
  return sequences.length / sequences.reduce((count, { lossMask }) => count + lossMask.filter(Boolean).length, 0);
}

export function batchOf({ tokens, lossMask }: TrainingSequence, weight: number, contextLength: number): Feed<Batch> {
  const length = Math.min(paddedLength(tokens.length - 1), contextLength);
  return {
    tokens: Int32Array.from({ length }, (_, i) => tokens[i] ?? 0),
    positions: Int32Array.from({ length }, (_, i) => i),
    targets: Int32Array.from({ length }, (_, i) => tokens[i + 1] ?? 0),
    weights: Float32Array.from({ length }, (_, i) => (lossMask[i + 1] ? weight : 0)),
  };
}

/** Each length is planned once, so there are few: 16, 32, 48, 64, 96, 128, 192 and so on. */
function paddedLength(length: number): number {
  const step = Math.max(16, 2 ** (Math.ceil(Math.log2(length)) - 2));
  return Math.ceil(length / step) * step;
}
