// The `Model` interface, tracing its loss, and evaluating it over a data set.
import { checkChoice, checkOptions } from "../base/checks.js";
import { throwIfAborted } from "../base/errors.js";
import { describeValue } from "../base/values.js";
import { type Device, GgmlError, type Program, type RunOptions, Tensor, type Tensors } from "../index.js";
import { batchSettings, checkDataset, type Dataset } from "./dataset.js";
import { accumulateMetrics, type MetricStats, type Metrics, summarize } from "./metrics.js";
import { checkTensor, upcast, variablesOf } from "./parameters.js";
import { batchesInOrder } from "./shuffle.js";

/** What `fit` trains and `evaluate` measures. */
export interface Model<Batch = Record<string, Tensor>> {
  /** Variables or `Weights`, nested in objects and arrays. */
  readonly parameters: unknown;
  /** Variables that `loss` itself updates, such as random state and running statistics, nested likewise. */
  readonly state?: unknown;
  /**
   * Builds a batch's loss, or the loss and further metrics by name. Each is one number for the batch, or has a first
   * axis that counts the items, which gives better standard errors. Further axes are averaged.
   */
  loss(
    batch: Batch,
    mode: { readonly training: boolean },
  ): Tensor | ({ readonly loss: Tensor } & Readonly<Record<string, Tensor>>);
  /** `"sum"` trains on the sum of the loss's elements, instead of their mean. It is still reported for each item. */
  readonly reduction?: "mean" | "sum";
}

export interface EvaluateOptions extends RunOptions {
  /** The default is 32. */
  readonly batchSize?: number;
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

/** @internal Reuses its compiled programs from one evaluation to the next. */
export class Evaluator<Batch> {
  readonly #owner: string;
  readonly #programs: BatchPrograms<Batch, Record<string, Tensor>>;

  constructor(owner: string, model: Model<Batch>) {
    this.#owner = owner;
    const body = (batch: Batch, items: number): Record<string, Tensor> =>
      computeLoss(owner, model, batch, items, false).metrics;
    this.#programs = new BatchPrograms(deviceOf(owner, model), body);
  }

  async run(
    data: Dataset<Batch>,
    { batchSize, signal }: EvaluateOptions & { readonly batchSize: number },
    onBatch?: (fraction: number) => void,
  ): Promise<Metrics> {
    const stats: MetricStats = {};
    const batches = batchesInOrder(data.size, batchSize);
    for (let i = 0; i < batches.length; i++) {
      throwIfAborted(signal);
      const indices = batches.at(i);
      const batch = await data.batch(indices);
      try {
        accumulateMetrics(stats, await this.#programs.for(indices.length).run(batch, { signal }), indices.length);
      } catch (error) {
        throw withLocation(error, `${this.#owner}: items ${indices[0]} to ${indices.at(-1)}`);
      }
      onBatch?.((i + 1) / batches.length);
    }
    return summarize(stats);
  }
}

/** @internal Compiles a function once for each batch size, which the shapes of a batch need not reveal. */
export class BatchPrograms<Inputs, Outputs> {
  readonly #device: Device;
  readonly #body: (inputs: Inputs, items: number) => Outputs & Tensors<Outputs>;
  readonly #programs = new Map<number, Program<Inputs, Outputs>>();

  constructor(device: Device, body: (inputs: Inputs, items: number) => Outputs & Tensors<Outputs>) {
    this.#device = device;
    this.#body = body;
  }

  for(items: number): Program<Inputs, Outputs> {
    const program =
      this.#programs.get(items) ?? this.#device.compile<Inputs, Outputs>((inputs: Inputs) => this.#body(inputs, items));
    this.#programs.set(items, program);
    return program;
  }
}

/** @internal Checks a model, and returns its device. */
export function deviceOf<Batch>(owner: string, model: Model<Batch>): Device {
  if (typeof model?.loss !== "function") {
    const wanted = "{ parameters, loss(batch, { training }) }";
    throw new GgmlError(
      "ARGUMENT",
      `${owner}: the model must be ${wanted}, but its loss is ${describeValue(model?.loss)}`,
    );
  }
  checkChoice([owner, "reduction"], model.reduction ?? "mean", ["mean", "sum"]);
  const [first] = variablesOf(owner, "parameter", model.parameters).keys();
  if (first === undefined) throw new GgmlError("ARGUMENT", `${owner}: the model has no parameters`);
  return first.device;
}

/** @internal */
export interface LossOutputs {
  /** What is minimised. */
  readonly objective: Tensor;
  /** Each metric holds either a value for each item, or their mean. */
  readonly metrics: Record<string, Tensor>;
}

/** @internal */
export function computeLoss<Batch>(
  owner: string,
  model: Model<Batch>,
  batch: Batch,
  items: number,
  training: boolean,
): LossOutputs {
  const result = model.loss(batch, { training });
  const named = result instanceof Tensor ? { loss: result } : result;
  if (!(named?.loss instanceof Tensor)) {
    const wanted = "a Tensor, or { loss, ...metrics }";
    throw new GgmlError("ARGUMENT", `${owner}: the model's loss must return ${wanted}, not ${describeValue(result)}`);
  }
  const sums = model.reduction === "sum";
  const metrics = Object.entries(named).map(([name, value]) => {
    const values = upcast(checkTensor(owner, `the metric "${name}"`, value));
    const isSum = sums && name === "loss";
    if (values.rank > 0 && values.shape[0] === items)
      return [name, values.reshape([items, -1])[isSum ? "sum" : "mean"](1)];
    if (values.size === 1) return [name, values.reshape([]).div(isSum ? items : 1)];
    const rule = `it must be one number, or have a first axis of ${items}, the number of items in the batch`;
    throw new GgmlError("SHAPE", `${owner}: "${name}" is ${value}, but ${rule}`);
  });
  return { objective: upcast(named.loss)[sums ? "sum" : "mean"](), metrics: Object.fromEntries(metrics) };
}

/** @internal Adds the location to an index error, whose usual cause is a bad label. */
export function withLocation(error: unknown, location: string): unknown {
  if (!(error instanceof GgmlError && error.code === "INDEX")) return error;
  const hint = "a label must be at least 0, and below the number of classes";
  return new GgmlError("INDEX", `${location}: ${error.message}; ${hint}`, { cause: error });
}
