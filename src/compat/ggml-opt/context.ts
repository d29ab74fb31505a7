// ggml-opt.h: contexts, and evaluating one batch.
import { GgmlError } from "../../base/errors.js";
import { GGML_OPT_BUILD_TYPE_OPT, GGML_OPT_OPTIMIZER_TYPE_ADAMW } from "../constants.js";
import { checkContext, type GgmlContext } from "../core/builder.js";
import { checkGraph, type GgmlGraph } from "../core/graph.js";
import type { GgmlScheduler } from "../core/scheduler.js";
import { checkTensor, type GgmlTensor } from "../core/tensor.js";
import { ggml_opt_get_default_optimizer_params } from "./optimizer.js";
import { checkResult, type GgmlOptResult } from "./result.js";
import { checkOptContext, GgmlOptContext, type GgmlOptParams } from "./trainer.js";

/** Dynamic graphs, and a step of AdamW for each batch. */
export function ggml_opt_default_params(backend_sched: GgmlScheduler, loss_type: number): GgmlOptParams {
  return {
    backend_sched,
    ctx_compute: null,
    inputs: null,
    outputs: null,
    loss_type,
    build_type: GGML_OPT_BUILD_TYPE_OPT,
    opt_period: 1,
    get_opt_pars: ggml_opt_get_default_optimizer_params,
    get_opt_pars_ud: null,
    optimizer: GGML_OPT_OPTIMIZER_TYPE_ADAMW,
  };
}

/** With static graphs, `inputs` must have memory already. */
export function ggml_opt_init(params: GgmlOptParams): GgmlOptContext {
  return new GgmlOptContext("ggml_opt_init", params);
}

export function ggml_opt_free(opt_ctx: GgmlOptContext | null): void {
  if (opt_ctx === null || opt_ctx?.isFreed) return;
  checkOptContext("ggml_opt_free", opt_ctx).state.free();
  opt_ctx.isFreed = true;
}

/** Zeroes the gradients and starts a new period. With `optimizer`, also resets the moments and the step count. */
export function ggml_opt_reset(opt_ctx: GgmlOptContext, optimizer: boolean): void {
  checkOptContext("ggml_opt_reset", opt_ctx).reset(optimizer);
}

export function ggml_opt_static_graphs(opt_ctx: GgmlOptContext): boolean {
  return checkOptContext("ggml_opt_static_graphs", opt_ctx).isStatic;
}

export function ggml_opt_context_optimizer_type(opt_ctx: GgmlOptContext): number {
  return checkOptContext("ggml_opt_context_optimizer_type", opt_ctx).optimizerType;
}

export function ggml_opt_inputs(opt_ctx: GgmlOptContext): GgmlTensor | null {
  return checkOptContext("ggml_opt_inputs", opt_ctx).forwardGraph?.inputs ?? null;
}

export function ggml_opt_outputs(opt_ctx: GgmlOptContext): GgmlTensor | null {
  return checkOptContext("ggml_opt_outputs", opt_ctx).forwardGraph?.outputs ?? null;
}

/** Null for the mean and sum losses. With dynamic graphs, each `ggml_opt_alloc` makes a new one. */
export function ggml_opt_labels(opt_ctx: GgmlOptContext): GgmlTensor | null {
  return checkOptContext("ggml_opt_labels", opt_ctx).graphs?.objective.labels ?? null;
}

/** As in C, every loss but the sum is divided by `opt_period` here, though not in a result. */
export function ggml_opt_loss(opt_ctx: GgmlOptContext): GgmlTensor | null {
  return checkOptContext("ggml_opt_loss", opt_ctx).graphs?.objective.loss ?? null;
}

/** Null unless the loss is cross entropy. */
export function ggml_opt_pred(opt_ctx: GgmlOptContext): GgmlTensor | null {
  return checkOptContext("ggml_opt_pred", opt_ctx).graphs?.objective.pred ?? null;
}

/** Null unless the loss is cross entropy. */
export function ggml_opt_ncorrect(opt_ctx: GgmlOptContext): GgmlTensor | null {
  return checkOptContext("ggml_opt_ncorrect", opt_ctx).graphs?.objective.ncorrect ?? null;
}

/** A parameter's accumulated gradient in this period. Null for static graphs that step on every batch. */
export function ggml_opt_grad_acc(opt_ctx: GgmlOptContext, node: GgmlTensor): GgmlTensor | null {
  const caller = "ggml_opt_grad_acc";
  return checkOptContext(caller, opt_ctx).graphs?.accumulator(checkTensor(caller, node)) ?? null;
}

/** Sets the next graph of a context with dynamic graphs. Graphs of equal structure share a plan. */
export function ggml_opt_prepare_alloc(
  opt_ctx: GgmlOptContext,
  ctx_compute: GgmlContext,
  gf: GgmlGraph,
  inputs: GgmlTensor,
  outputs: GgmlTensor,
): void {
  const caller = "ggml_opt_prepare_alloc";
  if (checkOptContext(caller, opt_ctx).isStatic) {
    throw new GgmlError("USAGE", `${caller}: the graphs are static; for dynamic ones, leave ctx_compute null`);
  }
  checkContext(caller, ctx_compute);
  const graph = checkGraph(caller, gf);
  opt_ctx.forwardGraph = { graph, inputs: checkTensor(caller, inputs), outputs: checkTensor(caller, outputs) };
}

/** Allocates the graph for the next `ggml_opt_eval`. Set the inputs and labels afterwards. */
export function ggml_opt_alloc(opt_ctx: GgmlOptContext, backward: boolean): void {
  checkOptContext("ggml_opt_alloc", opt_ctx).allocate("ggml_opt_alloc", backward);
}

/** Runs the allocated graph, and adds the batch to `result`. The last backward pass of a period also takes a step. */
export function ggml_opt_eval(opt_ctx: GgmlOptContext, result: GgmlOptResult | null): void {
  const caller = "ggml_opt_eval";
  checkOptContext(caller, opt_ctx).evaluate(caller, result ? checkResult(caller, result) : null);
}
