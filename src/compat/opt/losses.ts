// The built-in losses, and the tensors that each adds to a model.
import { GGML_TYPE_F32 } from "../constants.js";
import { type GgmlContext, ggml_dup_tensor } from "../context.js";
import { ggml_nelements } from "../ggml/shapes.js";
import { ggml_set_input, ggml_set_loss, ggml_set_name, ggml_set_output } from "../ggml/tensors.js";
import { ggml_cast } from "../ops/copies.js";
import { ggml_argmax, ggml_count_equal, ggml_scale, ggml_sqr, ggml_sub, ggml_sum } from "../ops/elementwise/index.js";
import { ggml_cross_entropy_loss } from "../ops/networks/index.js";
import type { GgmlTensor } from "../tensor.js";
import * as C from "./constants.js";

export interface Loss {
  /** Whether it averages over datapoints, and so over the batches of a period too. */
  readonly isMean: boolean;
  readonly labels?: "values" | "classes";
  build(ctx: GgmlContext, outputs: GgmlTensor, labels: GgmlTensor): GgmlTensor;
}

/** Null where the loss has no such tensor. */
export interface Objective {
  readonly loss: GgmlTensor;
  readonly labels: GgmlTensor | null;
  readonly pred: GgmlTensor | null;
  readonly ncorrect: GgmlTensor | null;
}

function mean(ctx: GgmlContext, x: GgmlTensor): GgmlTensor {
  return ggml_scale(ctx, ggml_sum(ctx, x), 1 / ggml_nelements(x));
}

function meanSquaredError(ctx: GgmlContext, outputs: GgmlTensor, labels: GgmlTensor): GgmlTensor {
  return mean(ctx, ggml_sqr(ctx, ggml_sub(ctx, outputs, labels)));
}

export const LOSSES: ReadonlyMap<number, Loss> = new Map<number, Loss>([
  [C.GGML_OPT_LOSS_TYPE_MEAN, { isMean: true, build: mean }],
  [C.GGML_OPT_LOSS_TYPE_SUM, { isMean: false, build: ggml_sum }],
  [C.GGML_OPT_LOSS_TYPE_CROSS_ENTROPY, { isMean: true, labels: "classes", build: ggml_cross_entropy_loss }],
  [C.GGML_OPT_LOSS_TYPE_MEAN_SQUARED_ERROR, { isMean: true, labels: "values", build: meanSquaredError }],
]);

/** The loss is in f32, and is divided by `divisor`. */
export function buildObjective(ctx: GgmlContext, kind: Loss, outputs: GgmlTensor, divisor: number): Objective {
  const widened = (x: GgmlTensor): GgmlTensor => (x.type === GGML_TYPE_F32 ? x : ggml_cast(ctx, x, GGML_TYPE_F32));
  const labels = kind.labels ? ggml_dup_tensor(ctx, outputs) : null;
  const whole = kind.build(ctx, widened(outputs), (labels && widened(labels)) as GgmlTensor);
  const loss = divisor === 1 ? whole : ggml_scale(ctx, whole, 1 / divisor);
  const pred = kind.labels === "classes" ? ggml_argmax(ctx, outputs) : null;
  const ncorrect = pred && labels && ggml_count_equal(ctx, pred, ggml_argmax(ctx, labels));

  const objective = { loss, labels, pred, ncorrect };
  for (const [name, tensor] of Object.entries(objective)) {
    if (tensor !== null) (tensor === labels ? ggml_set_input : ggml_set_output)(ggml_set_name(tensor, name));
  }
  ggml_set_loss(loss);
  return objective;
}
