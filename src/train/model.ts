import { checkChoice } from "../base/checks.js";
import { describeValue } from "../base/values.js";
import { type Device, GgmlError, Tensor } from "../index.js";
import { widened } from "./gradients.js";
import { variablesOf } from "./parameters.js";
import { checkTensor } from "./settings.js";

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

/** @internal Checks a model, and gives the device that it is on. */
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
export interface Measured {
  /** What is minimised. */
  readonly objective: Tensor;
  /** Each has a value for each item, or is their mean. */
  readonly metrics: Record<string, Tensor>;
}

/** @internal */
export function measure<Batch>(
  owner: string,
  model: Model<Batch>,
  batch: Batch,
  items: number,
  training: boolean,
): Measured {
  const result = model.loss(batch, { training });
  const named = result instanceof Tensor ? { loss: result } : result;
  if (!(named?.loss instanceof Tensor)) {
    const wanted = "a Tensor, or { loss, ...metrics }";
    throw new GgmlError("ARGUMENT", `${owner}: the model's loss must return ${wanted}, not ${describeValue(result)}`);
  }
  const sums = model.reduction === "sum";
  const metrics = Object.entries(named).map(([name, value]) => {
    const values = widened(checkTensor(owner, `the metric "${name}"`, value));
    const isSum = sums && name === "loss";
    if (values.rank > 0 && values.shape[0] === items)
      return [name, values.reshape([items, -1])[isSum ? "sum" : "mean"](1)];
    if (values.size === 1) return [name, values.reshape([]).div(isSum ? items : 1)];
    const rule = `it must be one number, or have a first axis of ${items}, the number of items in the batch`;
    throw new GgmlError("SHAPE", `${owner}: "${name}" is ${value}, but ${rule}`);
  });
  return { objective: widened(named.loss)[sums ? "sum" : "mean"](), metrics: Object.fromEntries(metrics) };
}

/** @internal Says where a run met an index out of range, which is most often a label. */
export function placed(error: unknown, place: string): unknown {
  if (!(error instanceof GgmlError && error.code === "INDEX")) return error;
  const hint = "a label must be at least 0, and below the number of classes";
  return new GgmlError("INDEX", `${place}: ${error.message}; ${hint}`, { cause: error });
}
