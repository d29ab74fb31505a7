import * as g from "ggml-ts/compat";
import { onTestFinished } from "vitest";
import { context, newTensor, write } from "./api/support.js";

export const { GGML_OPT_OPTIMIZER_TYPE_ADAMW: ADAMW, GGML_OPT_OPTIMIZER_TYPE_SGD: SGD, GGML_TYPE_F32: F32 } = g;
export const { GGML_OPT_LOSS_TYPE_MEAN: MEAN, GGML_OPT_LOSS_TYPE_SUM: SUM } = g;
export const { GGML_OPT_LOSS_TYPE_CROSS_ENTROPY: ENTROPY, GGML_OPT_LOSS_TYPE_MEAN_SQUARED_ERROR: SQUARES } = g;

export function schedulerFor(backend: g.GgmlBackend): g.GgmlScheduler {
  const sched = g.ggml_backend_sched_new([backend], null, 1, g.GGML_DEFAULT_GRAPH_SIZE, false, true);
  onTestFinished(() => g.ggml_backend_sched_free(sched));
  return sched;
}

export function parameter(ne: number[], values: number[], type = F32): g.GgmlTensor {
  const tensor = newTensor(context(), ne, values, type);
  g.ggml_set_param(tensor);
  return tensor;
}

/** One row of `data`, and of `labels`, for each datapoint. */
export function datasetOf(data: number[][], labels: number[][] = [], shard = 1): g.GgmlOptDataset {
  const dataset = g.ggml_opt_dataset_init(F32, F32, data[0].length, labels[0]?.length ?? 0, data.length, shard);
  onTestFinished(() => g.ggml_opt_dataset_free(dataset));
  g.ggml_get_data_f32(g.ggml_opt_dataset_data(dataset)).set(data.flat());
  if (labels.length > 0) g.ggml_get_data_f32(g.ggml_opt_dataset_labels(dataset) as g.GgmlTensor).set(labels.flat());
  return dataset;
}

export function optFor(sched: g.GgmlScheduler, loss: number, changes: Partial<g.GgmlOptParams> = {}): g.GgmlOptContext {
  const opt = g.ggml_opt_init({ ...g.ggml_opt_default_params(sched, loss), ...changes });
  onTestFinished(() => g.ggml_opt_free(opt));
  return opt;
}

export function settings(alpha: number, adamw: object = {}): g.GgmlOptOptimizerParams {
  const defaults = g.ggml_opt_get_default_optimizer_params(null);
  return { adamw: { ...defaults.adamw, alpha, ...adamw }, sgd: { alpha, wd: 0 } };
}

export function constant(params: g.GgmlOptOptimizerParams): Partial<g.GgmlOptParams> {
  return { get_opt_pars: g.ggml_opt_get_constant_optimizer_params, get_opt_pars_ud: params };
}

export function evaluate(opt: g.GgmlOptContext, backward: boolean, x: number[], result?: g.GgmlOptResult): void {
  g.ggml_opt_alloc(opt, backward);
  write(g.ggml_opt_inputs(opt) as g.GgmlTensor, x);
  g.ggml_opt_eval(opt, result ?? null);
}

/** The loss and the accuracy each come with their uncertainty. */
export function summary(result: g.GgmlOptResult): { ndata: number; loss: number[]; accuracy: number[] } {
  const refs = Array.from({ length: 5 }, () => ({ value: -1 }));
  g.ggml_opt_result_ndata(result, refs[0]);
  g.ggml_opt_result_loss(result, refs[1], refs[2]);
  g.ggml_opt_result_accuracy(result, refs[3], refs[4]);
  const values = refs.map(({ value }) => value);
  return { ndata: values[0], loss: values.slice(1, 3), accuracy: values.slice(3) };
}

export type Formula = (ctx: g.GgmlContext, x: g.GgmlTensor, w: g.GgmlTensor) => g.GgmlTensor;

export function network(formula: Formula, w: g.GgmlTensor, ne = [1, 1]) {
  const ctx_compute = context(true);
  const inputs = newTensor(context(), ne);
  return { ctx_compute, inputs, outputs: formula(ctx_compute, inputs, w) };
}
