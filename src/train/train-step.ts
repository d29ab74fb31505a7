// One training step: forward, backward, gradient accumulation over micro-batches, clipping and the optimiser.
import { throwIfAborted } from "../base/errors.js";
import { storedBytes } from "../formats/tensors/lazy-tensor.js";
import { type Feed, GgmlError, grad, type HostData, type HostTensor, Tensor, Variable, where } from "../index.js";
import type { Dataset } from "./dataset.js";
import { BatchPrograms, computeLoss, deviceOf, type Model } from "./model.js";
import type { Optimizer } from "./optimizer.js";
import { clipWithNorm, GradientAccumulator, gradientNorm, variablesOf } from "./parameters.js";
import { splitIndices } from "./shuffle.js";

interface TrainStepSettings {
  readonly optimizer: Optimizer;
  /** Undefined if a batch is not split. */
  readonly microBatchSize: number | undefined;
  readonly maxGradientNorm: number | undefined;
}

export interface StepResult {
  /** The mean over the batch's items. */
  readonly loss: number;
  readonly gradientNorm: number;
  /** Whether both are finite, so that the optimiser took the step. */
  readonly applied: boolean;
  readonly microBatches: readonly { readonly metrics: Record<string, HostTensor>; readonly items: number }[];
}

interface StepInputs<Batch> {
  readonly batch: Batch;
  /** The weight of this micro-batch's gradient in the batch's. */
  readonly weight: Tensor;
  /** The weighted loss of the earlier micro-batches. */
  readonly lossSoFar: Tensor;
  readonly learningRate: Tensor | undefined;
}

interface StepOutputs {
  readonly metrics: Record<string, Tensor>;
  readonly objective: Tensor;
  /** Only from a batch's last micro-batch. */
  readonly update?: { readonly norm: Tensor; readonly applied: Tensor };
}

/** A step whose loss or gradient is not finite changes no weight, moment or running statistic. */
export class TrainStep<Batch> {
  readonly #model: Model<Batch>;
  readonly #settings: TrainStepSettings;
  readonly #state: readonly Variable[];
  readonly #statistics: readonly Variable[];
  readonly #accumulator: GradientAccumulator | undefined;
  readonly #accumulatePrograms: BatchPrograms<StepInputs<Batch>, StepOutputs>;
  readonly #updatePrograms: BatchPrograms<StepInputs<Batch>, StepOutputs>;

  constructor(model: Model<Batch>, settings: TrainStepSettings) {
    const device = deviceOf("fit", model);
    this.#model = model;
    this.#settings = settings;
    this.#state = [...variablesOf("fit", "state", model.state).keys()].filter(({ frozen }) => !frozen);
    // Random state is not rolled back, so a skipped step's draws are not repeated.
    this.#statistics = this.#state.filter(({ isRandomState }) => !isRandomState);
    this.#accumulatePrograms = new BatchPrograms(device, (inputs, items) => this.#build(inputs, items, false));
    this.#updatePrograms = new BatchPrograms(device, (inputs, items) => this.#build(inputs, items, true));
    if (settings.microBatchSize !== undefined)
      this.#accumulator = new GradientAccumulator(settings.optimizer.parameters);
  }

  /** An abort leaves the model as it was before the step, but the gradient accumulator can then only be disposed of. */
  async step(
    data: Dataset<Batch>,
    indices: Uint32Array,
    learningRate: number | undefined,
    signal: AbortSignal | undefined,
  ): Promise<StepResult> {
    const chunks = splitIndices(indices, this.#settings.microBatchSize ?? indices.length);
    if (chunks.length === 1) return this.#runMicroBatches(data, chunks, indices.length, learningRate, signal);
    // Each program run is atomic, but state changed by earlier micro-batches must be rolled back here.
    const before = new Map<Variable, HostData>();
    for (const variable of signal ? this.#state : this.#statistics) before.set(variable, await contentsOf(variable));
    const restore = async (variables: Iterable<Variable>): Promise<void> => {
      for (const variable of variables) await variable.write(before.get(variable) as HostData);
    };
    const result = await this.#runMicroBatches(data, chunks, indices.length, learningRate, signal).catch(
      async (error) => {
        // If this fails too, the device is gone, and the first error says why.
        await restore(before.keys()).catch(() => {});
        throw error;
      },
    );
    if (!result.applied) await restore(this.#statistics);
    return result;
  }

  async dispose(): Promise<void> {
    await this.#accumulator?.dispose();
  }

  async #runMicroBatches(
    data: Dataset<Batch>,
    chunks: readonly Uint32Array[],
    batchSize: number,
    learningRate: number | undefined,
    signal: AbortSignal | undefined,
  ): Promise<StepResult> {
    const sums = this.#model.reduction === "sum";
    const microBatches: StepResult["microBatches"][number][] = [];
    let lossSoFar = 0;
    for (let i = 0; ; i++) {
      throwIfAborted(signal);
      const items = chunks[i].length;
      const weight = sums ? 1 : items / batchSize;
      const feed = { batch: await data.batch(chunks[i]), weight, lossSoFar, learningRate } as Feed<StepInputs<Batch>>;
      const program = (i < chunks.length - 1 ? this.#accumulatePrograms : this.#updatePrograms).for(items);
      const { metrics, objective, update } = await program.run(feed, { signal });
      microBatches.push({ metrics, items });
      lossSoFar += weight * objective.item();
      if (update === undefined) continue;
      const loss = sums ? lossSoFar / batchSize : lossSoFar;
      return { loss, gradientNorm: update.norm.item(), applied: update.applied.item() === 1, microBatches };
    }
  }

  #build({ batch, weight, lossSoFar, learningRate }: StepInputs<Batch>, items: number, isLast: boolean): StepOutputs {
    const { optimizer, maxGradientNorm } = this.#settings;
    const before = this.#statistics.map(({ node }) => new Tensor(node));
    const { objective, metrics } = computeLoss("fit", this.#model, batch, items, true);
    const parameters = variablesOf("fit", "parameter", optimizer.parameters);
    if (!Variable.usedBy(objective).some((variable) => parameters.has(variable))) {
      throw new GgmlError("USAGE", "fit: the loss uses none of the optimiser's parameters, so nothing would be learnt");
    }
    const microGradients = grad(objective, optimizer.parameters);
    this.#accumulator?.add(microGradients, weight);
    if (!isLast) return { metrics, objective };
    const gradients = this.#accumulator?.take() ?? microGradients;
    const norm = gradientNorm(gradients);
    const applied = objective.isFinite().logicalAnd(lossSoFar.isFinite()).logicalAnd(norm.isFinite());
    for (const [i, variable] of this.#statistics.entries())
      if (variable.node !== before[i].node) variable.assign(where(applied, variable, before[i]));
    const clipped = maxGradientNorm === undefined ? gradients : clipWithNorm(gradients, norm, maxGradientNorm);
    optimizer.step(clipped, { learningRate, when: applied });
    return { metrics, objective, update: { norm, applied } };
  }
}

async function contentsOf(variable: Variable): Promise<HostData> {
  const { dtype, shape } = variable;
  const bytes = new Uint8Array(storedBytes({ name: "", dtype, shape }));
  await variable.readBytes(bytes);
  return { bytes, dtype, shape };
}
