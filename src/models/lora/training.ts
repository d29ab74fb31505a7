import type { Checked } from "../../base/checks.js";
import { isRecord, show } from "../../base/values.js";
import { openGguf } from "../../gguf.js";
import { crossEntropy, type Feed, GgmlError, type Tensor, type Variable } from "../../index.js";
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
import { chunkFor } from "../forward.js";
import type { LanguageModel } from "../model.js";
import type { LowRanks } from "../weights/stored.js";
import { adapterContents } from "./adapter.js";
import type { Sequence } from "./corpus.js";
import { type Corpus, fingerprint } from "./corpus.js";
import type { FinetuneResult } from "./finetune.js";
import { checkSequenceCount, chosenLayers, type FinetuneOptions, type Validation } from "./options.js";

const MOST_WARMUP = 100;

/** What decides the result. A checkpoint holds them, and is resumed only with the same. */
type Settings = Readonly<Record<"steps" | "batchSize" | "learningRate" | "rank" | "alpha" | "seed" | "data", number>>;

/** One run of `finetune`. To `fit`, it is a single epoch that lists every step's sequences in order. */
export class Training {
  readonly #model: LanguageModel;
  readonly #corpus: Corpus;
  readonly #options: Checked<FinetuneOptions>;
  readonly #settings: Settings;
  readonly #factors: Record<string, { a: Variable; b: Variable }> = {};
  #optimizer: Optimizer | undefined;
  #validations: Validation[] = [];
  #pass: { readonly number: number; readonly order: Uint32Array } | undefined;

  constructor(model: LanguageModel, corpus: Corpus, options: Checked<FinetuneOptions>) {
    const { epochs = 1, batchSize = 1, learningRate = 5e-4, rank = 8, alpha = 2 * rank, seed = 0 } = options;
    const { steps = Math.ceil((epochs * corpus.training.length) / batchSize) } = options;
    checkSequenceCount(steps, batchSize);
    this.#model = model;
    this.#corpus = corpus;
    this.#options = options;
    this.#settings = { data: fingerprint(corpus), steps, batchSize, learningRate, rank, alpha, seed };
  }

  async complete(): Promise<FinetuneResult> {
    const { steps, batchSize, learningRate, alpha } = this.#settings;
    const { checkpoint, signal, onStep, validateEvery = 50 } = this.#options;
    // Before it resumes, `fit` reads some batches again, to compare them.
    let isResuming = checkpoint !== undefined && (await this.#checkResumable(checkpoint.path));
    const trainee = this.#trainee();
    const data: Dataset<Batch> = {
      size: steps * batchSize,
      batch: async ([index]) => {
        // Validating here, within a step, lets an abort save the checkpoint.
        const step = Math.floor(index / batchSize);
        if (!isResuming && step % validateEvery === 0) await this.#validate(trainee, step);
        const peers = Array.from({ length: batchSize }, (_, i) => this.#sequenceAt(step * batchSize + i));
        return batchOf(peers[index % batchSize], tokenWeight(peers), this.#corpus.contextLength);
      },
    };
    this.#optimizer = adamW(this.#factors, { weightDecay: 0 });
    await fit(trainee, data, {
      optimizer: this.#optimizer,
      schedule: cosineDecay(learningRate, { warmup: Math.min(MOST_WARMUP, Math.floor(steps / 10)) }),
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
        user: () => ({ finetune: this.#settings, model: this.#model.parts.settings, validations: this.#validations }),
        onResume: ({ step }) => {
          isResuming = false;
          return checkpoint.onResume?.({ step });
        },
      },
    });
    await this.#validate(trainee, steps);
    const adapter = await adapterContents(this.#model.architecture, alpha, this.#factors);
    return { adapter, steps, validations: this.#validations };
  }

  async dispose(): Promise<void> {
    const factors = Object.values(this.#factors).flatMap(({ a, b }) => [a, b]);
    await Promise.all([this.#optimizer, ...factors].map((owned) => owned?.dispose()));
  }

  /** As in the LoRA paper, `b` starts at zero, so that training starts from the model as it is. */
  #trainee(): Model<Batch> {
    const { rank, alpha, seed } = this.#settings;
    const { device, linearLayers } = this.#model.parts;
    const maker = layers(device, { seed });
    for (const [layer, [outputs, inputs]] of chosenLayers(linearLayers.shapes, this.#options.targets)) {
      const a = maker.parameter([rank, inputs], init.uniform(-(inputs ** -0.5), inputs ** -0.5));
      this.#factors[layer] = { a, b: device.variable({ shape: [outputs, rank] }) };
    }
    const scale = alpha / rank;
    const adapter = new Map(Object.entries(this.#factors).map(([layer, pair]) => [layer, { ...pair, scale }]));
    return { parameters: this.#factors, loss: (batch: Batch): Tensor => lossOf(this.#model, adapter, batch) };
  }

  /** The data is shuffled anew for each pass over it. */
  #sequenceAt(index: number): Sequence {
    const { training } = this.#corpus;
    const number = Math.floor(index / training.length);
    if (this.#pass?.number !== number) {
      const all = { size: training.length, batch: () => undefined };
      const [order] = batchIndices(all, number, { batchSize: training.length, seed: this.#settings.seed });
      this.#pass = { number, order };
    }
    return training[this.#pass.order[index % training.length]];
  }

  async #validate(trainee: Model<Batch>, step: number): Promise<void> {
    const { validation, contextLength } = this.#corpus;
    if (validation.length === 0 || this.#validations.at(-1)?.step === step) return;
    const weight = tokenWeight(validation);
    const data: Dataset<Batch> = {
      size: validation.length,
      batch: ([index]) => batchOf(validation[index], weight, contextLength),
    };
    const { loss } = await evaluate(trainee, data, { batchSize: 1, signal: this.#options.signal });
    this.#validations.push({ step, loss: loss.mean });
    this.#options.onValidation?.({ step, loss: loss.mean });
  }

  /** Whether there is a checkpoint. `fit` compares the weights, and would refuse some other settings too, in its own terms. */
  async #checkResumable(path: string | URL): Promise<boolean> {
    const user = await userDataOf(path);
    if (user === undefined) return false;
    if (!(isRecord(user) && isRecord(user.finetune) && Array.isArray(user.validations))) {
      throw new GgmlError("FORMAT", `${path} exists, and is not a checkpoint of finetune; name another file`);
    }
    const { settings } = this.#model.parts;
    // Version 1 has none.
    const saved = isRecord(user.model) ? user.model : settings;
    for (const key of Object.keys({ ...saved, ...settings })) {
      const [then, now] = [saved[key], settings[key]].map((value) => JSON.stringify(value) ?? "unset");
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

/** Undefined if there is no such file, and null if it holds none. */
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

// The loss of one sequence under an adapter. There is no KV cache: the sequence attends to itself.

/** Each is `[tokens]`. */
export interface Batch {
  readonly tokens: Tensor;
  readonly positions: Tensor;
  readonly targets: Tensor;
  /** What each target's loss counts for: nothing for a prompt or padding. */
  readonly weights: Tensor;
}

export function lossOf({ parts }: LanguageModel, adapter: LowRanks, batch: Batch): Tensor {
  const { tokens, positions, targets, weights } = batch;
  const chunk = chunkFor(parts.network, { tokens, positions, needed: (_, x) => x }, (_, keys, values) => ({
    keys,
    values,
  }));
  const logits = parts.linearLayers.adapted(adapter, () => parts.network.logits(chunk));
  return crossEntropy(logits, targets, { reduction: "none" }).mul(weights).sum();
}

/** The weight for a learnt token that makes the mean of these sequences' losses the mean over their learnt tokens. */
export function tokenWeight(sequences: readonly Sequence[]): number {
  return sequences.length / sequences.reduce((count, { isLearnt }) => count + isLearnt.filter(Boolean).length, 0);
}

export function batchOf({ tokens, isLearnt }: Sequence, weight: number, contextLength: number): Feed<Batch> {
  const length = Math.min(paddedLength(tokens.length - 1), contextLength);
  return {
    tokens: Int32Array.from({ length }, (_, i) => tokens[i] ?? 0),
    positions: Int32Array.from({ length }, (_, i) => i),
    targets: Int32Array.from({ length }, (_, i) => tokens[i + 1] ?? 0),
    weights: Float32Array.from({ length }, (_, i) => (isLearnt[i + 1] ? weight : 0)),
  };
}

/** Each length is planned once, so there are few: 16, 32, 48, 64, 96, 128, 192 and so on. */
function paddedLength(length: number): number {
  const step = Math.max(16, 2 ** (Math.ceil(Math.log2(length)) - 2));
  return Math.ceil(length / step) * step;
}
