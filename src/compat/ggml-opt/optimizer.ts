// ggml-opt.h: AdamW and SGD, their hyperparameters, and the state that training keeps between graphs.
import { GgmlError } from "../../base/errors.js";
import { GGML_OPT_OPTIMIZER_TYPE_ADAMW, GGML_OPT_OPTIMIZER_TYPE_SGD, GGML_TYPE_F32 } from "../constants.js";
import { denseTensor, type GgmlContext } from "../core/builder.js";
import type { GgmlBufferType } from "../core/device.js";
import { allocateBuffer, type GgmlBuffer, type GgmlTensor } from "../core/tensor.js";
import { ggml_set_name, ggml_set_zero } from "../ggml/tensor.js";
import { ggml_backend_buffer_free } from "../ggml-backend/buffer.js";
import { ggml_set_f32 } from "../ggml-cpu/elements.js";
import { ggml_opt_step_adamw, ggml_opt_step_sgd } from "../ops/training.js";

/** C's `struct ggml_opt_optimizer_params`. `alpha` is the learning rate, and `wd` the weight decay. */
export interface GgmlOptOptimizerParams {
  adamw: { alpha: number; beta1: number; beta2: number; eps: number; wd: number };
  sgd: { alpha: number; wd: number };
}

/** Called before each optimiser step. The values are graph inputs, so a schedule causes no replanning. */
export type GgmlOptGetOptimizerParams<Data = unknown> = (userdata: Data) => GgmlOptOptimizerParams;

export interface OptimizerType {
  readonly name: string;
  /** State tensors for each parameter. */
  readonly momentCount: number;
  readonly hyperparameterCount: number;
  /** The contents of the step op's parameter tensor. `step` counts from 1. */
  hyperparameters(caller: string, params: GgmlOptOptimizerParams, step: number): number[];
  update(
    ctx: GgmlContext,
    a: GgmlTensor,
    grad: GgmlTensor,
    moments: GgmlTensor[],
    hyperparameters: GgmlTensor,
  ): GgmlTensor;
}

/** Checks a hyperparameter as the kernels will see it, rounded to f32. */
function checkHyperparameter(caller: string, name: string, value: number, limit = Number.POSITIVE_INFINITY): number {
  if (typeof value === "number" && value >= 0 && Math.fround(value) < limit) return Math.fround(value);
  const rule = `0 or more, and ${Number.isFinite(limit) ? `below ${limit}` : "finite"}`;
  throw new GgmlError("ARGUMENT", `${caller}: get_opt_pars gave ${String(value)} for ${name}, which must be ${rule}`);
}

const adamw: OptimizerType = {
  name: "adamw",
  momentCount: 2,
  hyperparameterCount: 7,
  hyperparameters(caller, params, step) {
    const given = params?.adamw;
    const [alpha, eps, wd] = (["alpha", "eps", "wd"] as const).map((key) =>
      checkHyperparameter(caller, `adamw.${key}`, given?.[key]),
    );
    const betas = (["beta1", "beta2"] as const).map((key) =>
      checkHyperparameter(caller, `adamw.${key}`, given[key], 1),
    );
    return [alpha, ...betas, eps, wd, ...betas.map((beta) => 1 / (1 - beta ** step))];
  },
  update: (ctx, a, grad, [m, v], hyperparameters) => ggml_opt_step_adamw(ctx, a, grad, m, v, hyperparameters),
};

const sgd: OptimizerType = {
  name: "sgd",
  momentCount: 0,
  hyperparameterCount: 2,
  hyperparameters: (caller, params) =>
    (["alpha", "wd"] as const).map((key) => checkHyperparameter(caller, `sgd.${key}`, params?.sgd?.[key])),
  update: (ctx, a, grad, _moments, hyperparameters) => ggml_opt_step_sgd(ctx, a, grad, hyperparameters),
};

export const OPTIMIZERS: Readonly<Record<number, OptimizerType>> = {
  [GGML_OPT_OPTIMIZER_TYPE_ADAMW]: adamw,
  [GGML_OPT_OPTIMIZER_TYPE_SGD]: sgd,
};

/** Returns a new object each time, which the caller may change. */
export function ggml_opt_get_default_optimizer_params(_userdata: unknown = null): GgmlOptOptimizerParams {
  return { adamw: { alpha: 1e-3, beta1: 0.9, beta2: 0.999, eps: 1e-8, wd: 0 }, sgd: { alpha: 1e-3, wd: 0 } };
}

/** Returns a copy of `userdata`, which must be a `GgmlOptOptimizerParams`. */
export function ggml_opt_get_constant_optimizer_params(userdata: unknown): GgmlOptOptimizerParams {
  const { adamw, sgd } = (userdata ?? {}) as GgmlOptOptimizerParams;
  return { adamw: { ...adamw }, sgd: { ...sgd } };
}

/** `"adamw"`, `"sgd"`, or `"undefined"` for any other number. */
export function ggml_opt_optimizer_name(optimizer: number): string {
  return (typeof optimizer === "number" && OPTIMIZERS[optimizer]?.name) || "undefined";
}

interface ParameterState {
  readonly accumulator: GgmlTensor | null;
  readonly moments: GgmlTensor[];
}

/** Gradient accumulators and moments. They are keyed by parameter, so dynamic graphs may differ in any way. */
export class TrainingState {
  readonly optimizer: OptimizerType;
  /** Steps that the optimiser has taken. */
  steps = 0;
  /** Backward passes so far in this period. */
  passes = 0;
  /** The parameters that those passes covered. */
  readonly parametersWithGradients = new Set<GgmlTensor>();
  readonly #bufferType: GgmlBufferType;
  readonly #accumulates: boolean;
  readonly #buffers: GgmlBuffer[] = [];
  readonly #parameters = new Map<GgmlTensor, ParameterState>();
  #seed: GgmlTensor | undefined;
  #hyperparameters: GgmlTensor | undefined;

  constructor(bufferType: GgmlBufferType, optimizer: OptimizerType, accumulates: boolean) {
    this.#bufferType = bufferType;
    this.optimizer = optimizer;
    this.#accumulates = accumulates;
  }

  /** The seed of the backward pass: the gradient of the loss, 1. */
  get seed(): GgmlTensor {
    this.#seed ??= ggml_set_f32(this.#zeros("gradient of the loss", [1]), 1);
    return this.#seed;
  }

  get hyperparameters(): GgmlTensor {
    this.#hyperparameters ??= this.#zeros(`${this.optimizer.name} settings`, [this.optimizer.hyperparameterCount]);
    return this.#hyperparameters;
  }

  /** Allocates tensors until `free`. */
  keep(tensors: readonly GgmlTensor[]): void {
    this.#buffers.push(allocateBuffer(this.#bufferType, tensors));
  }

  accumulator(parameter: GgmlTensor): GgmlTensor | null {
    return this.#of(parameter).accumulator;
  }

  moments(parameter: GgmlTensor): GgmlTensor[] {
    const { moments } = this.#of(parameter);
    while (moments.length < this.optimizer.momentCount) {
      moments.push(this.#zeros(`moment ${moments.length + 1} of ${parameter.name}`, parameter.ne));
    }
    return moments;
  }

  clearGradients(): void {
    for (const { accumulator } of this.#parameters.values()) if (accumulator) ggml_set_zero(accumulator);
    this.parametersWithGradients.clear();
    this.passes = 0;
  }

  clearOptimizer(): void {
    for (const { moments } of this.#parameters.values()) for (const moment of moments) ggml_set_zero(moment);
    this.steps = 0;
  }

  free(): void {
    for (const buffer of this.#buffers) ggml_backend_buffer_free(buffer);
  }

  #of(parameter: GgmlTensor): ParameterState {
    if (!this.#parameters.has(parameter)) {
      const accumulator = this.#accumulates ? this.#zeros(`gradient of ${parameter.name}`, parameter.ne) : null;
      this.#parameters.set(parameter, { accumulator, moments: [] });
    }
    return this.#parameters.get(parameter) as ParameterState;
  }

  #zeros(name: string, ne: readonly number[]): GgmlTensor {
    const tensor = ggml_set_name(denseTensor(GGML_TYPE_F32, ne), name);
    this.keep([tensor]);
    return tensor;
  }
}
