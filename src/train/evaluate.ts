import { checkOptions } from "../base/checks.js";
import { throwIfAborted } from "../base/errors.js";
import type { RunOptions, Tensor } from "../index.js";
import { batchSettings, checkDataset, type Dataset } from "./dataset.js";
import { type Meter, type Metrics, record, summarize } from "./meter.js";
import { deviceOf, type Model, measure, placed } from "./model.js";
import { batchesInOrder } from "./order.js";
import { BatchPrograms } from "./programs.js";

export interface EvaluateOptions extends RunOptions {
  /** The default is 32. */
  readonly batchSize?: number;
}

/** @internal Keeps its programs from one pass to the next. */
export class Evaluator<Batch> {
  readonly #owner: string;
  readonly #programs: BatchPrograms<Batch, Record<string, Tensor>>;

  constructor(owner: string, model: Model<Batch>) {
    this.#owner = owner;
    const body = (batch: Batch, items: number): Record<string, Tensor> =>
      measure(owner, model, batch, items, false).metrics;
    this.#programs = new BatchPrograms(deviceOf(owner, model), body);
  }

  async run(
    data: Dataset<Batch>,
    { batchSize, signal }: EvaluateOptions & { readonly batchSize: number },
    onBatch?: (share: number) => void,
  ): Promise<Metrics> {
    const meter: Meter = {};
    const batches = batchesInOrder(data.size, batchSize);
    for (let i = 0; i < batches.length; i++) {
      throwIfAborted(signal);
      const indices = batches.at(i);
      const batch = await data.batch(indices);
      try {
        record(meter, await this.#programs.for(indices.length).run(batch, { signal }), indices.length);
      } catch (error) {
        throw placed(error, `${this.#owner}: items ${indices[0]} to ${indices.at(-1)}`);
      }
      onBatch?.((i + 1) / batches.length);
    }
    return summarize(meter);
  }
}

/** The model's loss and metrics over a data set, with `training` false. It takes no gradient, and no optimiser. */
export async function evaluate<Batch>(
  model: Model<Batch>,
  data: Dataset<Batch>,
  options: EvaluateOptions = {},
): Promise<Metrics> {
  options = checkOptions(options, ["batchSize", "signal"], "evaluate");
  const { batchSize } = batchSettings("evaluate", options);
  return new Evaluator("evaluate", model).run(checkDataset("evaluate", "the data", data), { ...options, batchSize });
}
