import { throwIfAborted } from "../base/errors.js";
import { storedBytes } from "../formats/tensors/lazy-tensor.js";
import {
  type Feed,
  GgmlError,
  grad,
  type HostData,
  type HostTensor,
  stopGradient,
  type Tensor,
  Variable,
  where,
} from "../index.js";
import type { Dataset } from "./dataset.js";
import { BatchPrograms, deviceOf, type Model, measure } from "./model.js";
import type { Optimizer } from "./optimizer.js";
import { clipped, GradientAccumulator, gradientNorm, variablesOf } from "./parameters.js";
import { runsOf } from "./shuffle.js";

export interface StepSettings {
  readonly optimizer: Optimizer;
  /** Undefined if a batch is taken whole. */
  readonly microBatchSize: number | undefined;
  readonly maxGradientNorm: number | undefined;
}

export interface Outcome {
  /** The mean over the batch's items. */
  readonly loss: number;
  readonly gradientNorm: number;
  /** Whether both are finite, so that the optimiser took the step. */
  readonly applied: boolean;
  readonly parts: readonly { readonly metrics: Record<string, HostTensor>; readonly items: number }[];
}

interface Inputs<Batch> {
  readonly batch: Batch;
  /** What this part's gradient counts for in the batch's. */
  readonly weight: Tensor;
  /** The loss of the parts before this one. */
  readonly lossSoFar: Tensor;
  readonly learningRate: Tensor | undefined;
}

interface Outputs {
  readonly metrics: Record<string, Tensor>;
  readonly objective: Tensor;
  /** From a batch's last part. */
  readonly update?: { readonly norm: Tensor; readonly applied: Tensor };
}

/** Takes one step for a batch, whole or in parts. A loss or a gradient that is not finite changes no weight, moment or statistic. */
export class Stepper<Batch> {
  readonly #model: Model<Batch>;
  readonly #settings: StepSettings;
  readonly #state: readonly Variable[];
  readonly #statistics: readonly Variable[];
  readonly #accumulator: GradientAccumulator | undefined;
  readonly #early: BatchPrograms<Inputs<Batch>, Outputs>;
  readonly #last: BatchPrograms<Inputs<Batch>, Outputs>;

  constructor(model: Model<Batch>, settings: StepSettings) {
    const device = deviceOf("fit", model);
    this.#model = model;
    this.#settings = settings;
    this.#state = [...variablesOf("fit", "state", model.state).keys()].filter(({ frozen }) => !frozen);
    // Random state is left to advance, so that a skipped step's draws are not met again.
    this.#statistics = this.#state.filter(({ dtype }) => /^b?f\d/.test(dtype));
    this.#early = new BatchPrograms(device, (inputs, items) => this.#build(inputs, items, false));
    this.#last = new BatchPrograms(device, (inputs, items) => this.#build(inputs, items, true));
    if (settings.microBatchSize !== undefined)
      this.#accumulator = new GradientAccumulator(settings.optimizer.parameters);
  }

  /** An abort leaves the model as it was before the step. The sums of gradients are then fit only for disposal. */
  async step(
    data: Dataset<Batch>,
    indices: Uint32Array,
    learningRate: number | undefined,
    signal: AbortSignal | undefined,
  ): Promise<Outcome> {
    const runs = runsOf(indices, this.#settings.microBatchSize ?? indices.length);
    if (runs.length === 1) return this.#takeParts(data, runs, indices.length, learningRate, signal);
    // A run is whole or absent, but the early parts' changes of state have to be undone by hand.
    const before = new Map<Variable, HostData>();
    for (const variable of signal ? this.#state : this.#statistics) before.set(variable, await contentsOf(variable));
    const restore = async (variables: Iterable<Variable>): Promise<void> => {
      for (const variable of variables) await variable.write(before.get(variable) as HostData);
    };
    const outcome = await this.#takeParts(data, runs, indices.length, learningRate, signal).catch(async (error) => {
      // If this fails too, the device is gone, and the first error says why.
      await restore(before.keys()).catch(() => {});
      throw error;
    });
    if (!outcome.applied) await restore(this.#statistics);
    return outcome;
  }

  async dispose(): Promise<void> {
    await this.#accumulator?.dispose();
  }

  async #takeParts(
    data: Dataset<Batch>,
    runs: readonly Uint32Array[],
    batchSize: number,
    learningRate: number | undefined,
    signal: AbortSignal | undefined,
  ): Promise<Outcome> {
    const sums = this.#model.reduction === "sum";
    const parts: Outcome["parts"][number][] = [];
    let lossSoFar = 0;
    for (let i = 0; ; i++) {
      throwIfAborted(signal);
      const items = runs[i].length;
      const weight = sums ? 1 : items / batchSize;
      const feed = { batch: await data.batch(runs[i]), weight, lossSoFar, learningRate } as Feed<Inputs<Batch>>;
      const program = (i < runs.length - 1 ? this.#early : this.#last).for(items);
      const { metrics, objective, update } = await program.run(feed, { signal });
      parts.push({ metrics, items });
      lossSoFar += weight * objective.item();
      if (update === undefined) continue;
      const loss = sums ? lossSoFar / batchSize : lossSoFar;
      return { loss, gradientNorm: update.norm.item(), applied: update.applied.item() === 1, parts };
    }
  }

  #build({ batch, weight, lossSoFar, learningRate }: Inputs<Batch>, items: number, isLast: boolean): Outputs {
    const { optimizer, maxGradientNorm } = this.#settings;
    const before = this.#statistics.map(stopGradient);
    const { objective, metrics } = measure("fit", this.#model, batch, items, true);
    if (!Variable.isAnyUsedBy(objective, variablesOf("fit", "parameter", optimizer.parameters).keys())) {
      throw new GgmlError("USAGE", "fit: the loss uses none of the optimiser's parameters, so nothing would be learnt");
    }
    const own = grad(objective, optimizer.parameters);
    this.#accumulator?.add(own, weight);
    if (!isLast) return { metrics, objective };
    const gradients = this.#accumulator?.take() ?? own;
    const norm = gradientNorm(gradients);
    const applied = objective.isFinite().logicalAnd(lossSoFar.isFinite()).logicalAnd(norm.isFinite());
    for (const [i, variable] of this.#statistics.entries()) variable.assign(where(applied, variable, before[i]));
    const bounded = maxGradientNorm === undefined ? gradients : clipped(gradients, norm, maxGradientNorm);
    optimizer.step(bounded, { learningRate, when: applied });
    return { metrics, objective, update: { norm, applied } };
  }
}

async function contentsOf(variable: Variable): Promise<HostData> {
  const { dtype, shape } = variable;
  const bytes = new Uint8Array(storedBytes({ name: "", dtype, shape }));
  await variable.readBytes(bytes);
  return { bytes, dtype, shape };
}
