// Optimisers and learning-rate schedules. `Optimizer` owns the state and applies a step; AdamW and SGD are each an
// `UpdateRule` of pure functions.
import { checkFinite, checkFlag, checkFraction, checkInteger, checkOptions } from "../base/checks.js";
import { describeValue } from "../base/values.js";
import { full, GgmlError, type Gradients, Tensor, type Variable, Weights, where } from "../index.js";
import { ParameterSet, upcast, usageOf } from "./parameters.js";

/** What every optimiser takes. */
export interface OptimizerOptions {
  /** The default is 0.001. It may be a Variable, which is read at each step. */
  readonly learningRate?: Tensor | number;
  /** Parameters with their own learning rate or weight decay. */
  readonly groups?: readonly ParameterGroup[];
}

/** Some of an optimiser's parameters, with settings of their own. */
export interface ParameterGroup {
  /** Variables or `Weights`, nested in objects and arrays. */
  readonly parameters: unknown;
  /** Multiplies the learning rate, so that one schedule serves all groups. The default is 1. */
  readonly learningRateScale?: number;
  /** The default is the optimiser's. */
  readonly weightDecay?: number;
}

export interface StepOptions {
  /** Overrides the optimiser's learning rate. To follow a schedule, make it an input of the program. */
  readonly learningRate?: Tensor | number;
  /** One bool. If it is false, the step changes nothing: `gradientNorm(gradients).isFinite()` skips a bad one. */
  readonly when?: Tensor;
}

/** @internal A parameter and its moments. */
interface ParameterState<Value> {
  readonly parameter: Value;
  readonly moments: readonly Value[];
}

/** @internal */
interface StepInputs {
  /** Each parameter's count of steps, this one included. As a vector, it needs one kernel for all bias corrections. */
  readonly steps: Tensor;
  /** This parameter's index in `steps`. */
  readonly index: number;
  readonly learningRate: Tensor;
  readonly weightDecay: number;
}

/** @internal */
type GroupSettings = Required<Omit<ParameterGroup, "parameters">>;

/** @internal The mathematics of one kind of optimiser, as pure functions of tensors. */
interface UpdateRule {
  readonly name: string;
  /** Names of the per-parameter state tensors. Each is f32, has the parameter's shape, and starts at zero. */
  readonly moments: readonly string[];
  nextMoments(old: ParameterState<Tensor>, gradient: Tensor, inputs: StepInputs): Tensor[];
  /** Takes the old parameter and the updated moments. */
  nextParameter(entry: ParameterState<Tensor>, gradient: Tensor, inputs: StepInputs): Tensor;
}

/** Updates parameters from their gradients, as part of a compiled function. */
export class Optimizer<Parameters = unknown> {
  /**
   * The state between steps: `"step"`, the i32 count of steps taken, and each parameter's moments, under names such as
   * `"mean.layers[0].weight"`. `saveCheckpoint` saves it.
   */
  readonly state: Weights;
  readonly #rule: UpdateRule;
  readonly #learningRate: Tensor | number;
  readonly #parameters: ParameterSet;
  readonly #entries: readonly ParameterState<Variable>[];
  readonly #groupSettings: ReadonlyMap<Variable, GroupSettings>;
  /** For each parameter, how many of the steps skipped it because the loss did not use it. */
  readonly #skipped: Variable;
  #disposed = false;

  /** @internal */
  constructor(
    rule: UpdateRule,
    parameters: Parameters,
    settings: OptimizerOptions & { learningRate: Tensor | number; weightDecay: number },
  ) {
    const { learningRate, weightDecay, groups = [] } = settings;
    this.#rule = rule;
    this.#learningRate = checkLearningRate(rule.name, learningRate);
    this.#parameters = new ParameterSet(rule.name, parameters);
    this.#groupSettings = resolveGroups(rule.name, this.#parameters, groups, weightDecay);
    const [{ device }] = this.#parameters.distinct.keys();
    const state = new Map<string, Variable>();
    const addState = (name: string, shape: readonly number[], dtype: "i32" | "f32"): Variable => {
      const variable = device.variable({ shape, dtype }, { name });
      state.set(name, variable);
      return variable;
    };
    addState("step", [], "i32");
    this.#entries = [...this.#parameters.distinct].map(([parameter, path]) => ({
      parameter,
      moments: rule.moments.map((name) => addState(path === "" ? name : `${name}.${path}`, parameter.shape, "f32")),
    }));
    this.state = new Weights(state);
    this.#skipped = device.variable({ shape: [this.#entries.length], dtype: "i32" });
  }

  /** @internal The variables that it trains, nested as their gradients are. */
  get parameters(): unknown {
    return this.#parameters.tree;
  }

  /** @internal The counts of skipped steps that are above zero, by the parameter's path. */
  async readSkipped(): Promise<Map<string, number>> {
    const { data } = await this.#skipped.read();
    const counts = Array.from(this.#parameters.distinct.values(), (path, i) => [path, data[i]] as const);
    return new Map(counts.filter(([, count]) => count > 0));
  }

  /** @internal */
  writeSkipped(counts: ReadonlyMap<string, number>): Promise<void> {
    return this.#skipped.write(Int32Array.from(this.#parameters.distinct.values(), (path) => counts.get(path) ?? 0));
  }

  /**
   * Inside a compiled function: assigns the parameters and the state their next values. Each run of the program then
   * takes one step, and an aborted or failed run takes none. A parameter that the loss does not use keeps its value,
   * its moments and its own count of steps, as one whose `grad` is `None` does in PyTorch.
   */
  step(gradients: Gradients<Parameters>, options: StepOptions = {}): void {
    const { name, nextMoments, nextParameter } = this.#rule;
    if (this.#disposed) throw new GgmlError("DISPOSED", `${name}: the optimiser has been disposed of`);
    const { learningRate = this.#learningRate, when } = checkOptions(options, ["learningRate", "when"], name);
    if (when !== undefined && !(when instanceof Tensor && when.dtype === "bool" && when.size === 1)) {
      const given = when instanceof Tensor ? when : describeValue(when);
      throw new GgmlError("ARGUMENT", `${name}: when must be a Tensor of one bool, not ${given}`);
    }
    const gradientOf = this.#parameters.pair(gradients);
    const count = this.state.get("step");
    const rate = asScalar(checkLearningRate(name, learningRate));
    // The bound lets a user restart the optimiser by zeroing `state`.
    const skipped = this.#skipped.minimum(count);
    const steps = count.add(1).sub(skipped);
    // Assignments wait until the whole step is built, so that an error leaves no partial step in the program.
    const writes: [Variable, Tensor][] = [];
    const write = (variable: Variable, value: Tensor, isUsed: Tensor | true = true): Tensor => {
      const stepped = isUsed === true ? value : where(isUsed, value, variable);
      const next = when ? where(when.reshape([]), stepped, variable) : stepped;
      writes.push([variable, next]);
      return next;
    };
    write(count, count.add(1));
    write(this.#skipped, skipped.add(1).sub(usageOf(gradientOf.values())));
    for (const [index, { parameter, moments }] of this.#entries.entries()) {
      const given = gradientOf.get(parameter) as Tensor;
      const { isUsed } = given;
      if (isUsed === false) continue;
      const { learningRateScale: scale, weightDecay } = this.#groupSettings.get(parameter) as GroupSettings;
      const inputs = { steps, index, learningRate: scale === 1 ? rate : rate.mul(scale), weightDecay };
      const [value, gradient] = [upcast(parameter), upcast(given)];
      // The parameter is computed from the moments as they are written, which fuses into fewer kernels.
      const next = nextMoments({ parameter: value, moments }, gradient, inputs).map((each, i) =>
        write(moments[i], each, isUsed),
      );
      write(parameter, nextParameter({ parameter: value, moments: next }, gradient, inputs), isUsed);
    }
    for (const [variable, value] of writes) variable.assign(value);
  }

  /** Frees the state, but not the parameters. */
  async dispose(): Promise<void> {
    this.#disposed = true;
    await Promise.all([this.state.dispose(), this.#skipped.dispose()]);
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }
}

/** @internal */
export function checkOptimizer(owner: string, optimizer: unknown): Optimizer {
  if (optimizer instanceof Optimizer) return optimizer;
  const wanted = "the result of adamW() or sgd()";
  throw new GgmlError("ARGUMENT", `${owner}: optimizer must be ${wanted}, not ${describeValue(optimizer)}`);
}

/** @internal Each parameter's settings. */
function resolveGroups(
  owner: string,
  parameters: ParameterSet,
  groups: readonly ParameterGroup[],
  weightDecay: number,
): Map<Variable, GroupSettings> {
  if (!Array.isArray(groups)) {
    throw new GgmlError("ARGUMENT", `${owner}: groups must be an array, not ${describeValue(groups)}`);
  }
  const defaults = { learningRateScale: 1, weightDecay: checkFinite([owner, "weightDecay"], weightDecay, 0) };
  const groupSettings = new Map([...parameters.distinct.keys()].map((parameter) => [parameter, defaults]));
  for (const [i, given] of groups.entries()) {
    const name = `${owner}: groups[${i}]`;
    const group = checkOptions<ParameterGroup>(given, ["parameters", "learningRateScale", "weightDecay"], name);
    const settings = {
      learningRateScale: checkFinite([name, "learningRateScale"], group.learningRateScale ?? 1, 0),
      weightDecay: checkFinite([name, "weightDecay"], group.weightDecay ?? weightDecay, 0),
    };
    for (const member of new ParameterSet(name, group.parameters).distinct.keys()) {
      const path = parameters.distinct.get(member);
      if (path === undefined) throw new GgmlError("ARGUMENT", `${name}: ${member} is not one of the parameters`);
      if (groupSettings.get(member) !== defaults)
        throw new GgmlError("ARGUMENT", `${name}: "${path}" is in an earlier group`);
      groupSettings.set(member, settings);
    }
  }
  return groupSettings;
}

/** A number is a constant of the program. A tensor is data, so it can change at each run. */
function checkLearningRate(owner: string, rate: Tensor | number): Tensor | number {
  if (!(rate instanceof Tensor)) return checkFinite([owner, "learningRate"], rate, 0);
  if (rate.size === 1) return rate;
  throw new GgmlError("SHAPE", `${owner}: learningRate must have one element, but is ${rate}`);
}

function asScalar(value: Tensor | number): Tensor {
  return typeof value === "number" ? full([], value) : value.reshape([]).to("f32");
}

/** The defaults are PyTorch's. */
export interface AdamWOptions extends OptimizerOptions {
  /** Decay rates of the gradient's first and second moments. The default is `[0.9, 0.999]`. */
  readonly betas?: readonly [number, number];
  /** Added to the denominator, the root of the second moment. The default is 1e-8. */
  readonly eps?: number;
  /** Each step shrinks the parameters by this, times the learning rate. The default is 0.01. */
  readonly weightDecay?: number;
}

/**
 * Adam with decoupled weight decay, as PyTorch computes it. Its moments are named `mean` and `meanSquare`.
 * @param parameters Variables or `Weights`, nested in objects and arrays. One that appears twice counts once.
 * @example
 * const optimizer = adamW(parameters, { learningRate: 3e-4 });
 * const train = device.compile(({ x, y }) => {
 *   const loss = crossEntropy(model(parameters, x), y);
 *   optimizer.step(grad(loss, parameters));
 *   return loss;
 * });
 */
export function adamW<Parameters>(parameters: Parameters, options: AdamWOptions = {}): Optimizer<Parameters> {
  options = checkOptions(options, ["learningRate", "betas", "eps", "weightDecay", "groups"], "adamW");
  const { learningRate = 1e-3, betas = [0.9, 0.999], eps = 1e-8, weightDecay = 0.01, groups } = options;
  if (!Array.isArray(betas) || betas.length !== 2) {
    throw new GgmlError("ARGUMENT", `adamW: betas must be two numbers, such as [0.9, 0.999], not ${String(betas)}`);
  }
  const rule = adamWRule(
    checkFraction(["adamW", "betas[0]"], betas[0]),
    checkFraction(["adamW", "betas[1]"], betas[1]),
    checkFinite(["adamW", "eps"], eps, 0),
  );
  return new Optimizer(rule, parameters, { learningRate, weightDecay, groups });
}

function adamWRule(beta1: number, beta2: number, eps: number): UpdateRule {
  return {
    name: "adamW",
    moments: ["mean", "meanSquare"],
    nextMoments: ({ moments: [mean, meanSquare] }, gradient) => [
      mean.mul(beta1).add(gradient.mul(1 - beta1)),
      // Scaled before it is squared, as in PyTorch, since an overflow here would freeze the parameter for good.
      meanSquare.mul(beta2).add(gradient.mul(1 - beta2).mul(gradient)),
    ],
    nextParameter({ parameter, moments: [mean, meanSquare] }, _, { steps, index, learningRate, weightDecay }) {
      const denominator = meanSquare.sqrt().mul(biasCorrection(beta2, steps).rsqrt().select(0, index)).add(eps);
      const update = mean.div(denominator).mul(learningRate.div(biasCorrection(beta1, steps)).select(0, index));
      const decay = parameter.mul(learningRate.mul(weightDecay));
      return parameter.sub(decay.add(update));
    },
  };
}

/** `1 - beta ** step`, in a form that keeps its precision for a beta near 1. */
function biasCorrection(beta: number, step: Tensor): Tensor {
  return step.to("f32").mul(Math.log(beta)).expm1().neg();
}

/** The defaults are PyTorch's. */
export interface SgdOptions extends OptimizerOptions {
  /** The momentum factor. The default is 0, which needs no state. */
  readonly momentum?: number;
  /** Uses Nesterov momentum. The default is false. */
  readonly nesterov?: boolean;
  /** L2 penalty: the parameter times this is added to its gradient. The default is 0. */
  readonly weightDecay?: number;
}

/** Stochastic gradient descent, as PyTorch computes it. With momentum, it keeps a moment named `velocity`. */
export function sgd<Parameters>(parameters: Parameters, options: SgdOptions = {}): Optimizer<Parameters> {
  options = checkOptions(options, ["learningRate", "momentum", "nesterov", "weightDecay", "groups"], "sgd");
  const { learningRate = 1e-3, momentum = 0, nesterov = false, weightDecay = 0, groups } = options;
  checkFraction(["sgd", "momentum"], momentum);
  if (checkFlag(["sgd", "nesterov"], nesterov) && momentum === 0) {
    throw new GgmlError("ARGUMENT", "sgd: nesterov needs a momentum, such as 0.9");
  }
  return new Optimizer(sgdRule(momentum, nesterov), parameters, { learningRate, weightDecay, groups });
}

function sgdRule(momentum: number, nesterov: boolean): UpdateRule {
  return {
    name: "sgd",
    moments: momentum === 0 ? [] : ["velocity"],
    nextMoments: ({ parameter, moments }, gradient, { weightDecay }) =>
      moments.map((velocity) => velocity.mul(momentum).add(withWeightDecay(parameter, gradient, weightDecay))),
    nextParameter({ parameter, moments: [velocity] }, gradient, { learningRate, weightDecay }) {
      const decayed = withWeightDecay(parameter, gradient, weightDecay);
      const direction = nesterov ? decayed.add(velocity.mul(momentum)) : (velocity ?? decayed);
      return parameter.sub(direction.mul(learningRate));
    },
  };
}

function withWeightDecay(parameter: Tensor, gradient: Tensor, weightDecay: number): Tensor {
  return weightDecay === 0 ? gradient : gradient.add(parameter.mul(weightDecay));
}

/** The learning rate at `step`, which counts from 0, in a run of `steps` steps. */
export type Schedule = (step: number, steps: number) => number;

export interface DecayOptions {
  /** Steps of linear warm-up to the peak rate. The default is 0. */
  readonly warmup?: number;
  /** The rate after the last step. The default is 0. */
  readonly end?: number;
}

/** Decays from `peak` along half a cosine wave: PyTorch's `CosineAnnealingLR`. */
export function cosineDecay(peak: number, options: DecayOptions = {}): Schedule {
  return decay("cosineDecay", peak, options, (progress) => (1 + Math.cos(Math.PI * progress)) / 2);
}

/** Decays linearly from `peak`: PyTorch's `LinearLR`. */
export function linearDecay(peak: number, options: DecayOptions = {}): Schedule {
  return decay("linearDecay", peak, options, (progress) => 1 - progress);
}

/** Multiplies the rate by `factor`, 0.1 by default, every `every` steps: PyTorch's `StepLR`. */
export function stepDecay(rate: number, options: { readonly every: number; readonly factor?: number }): Schedule {
  const { every, factor = 0.1 } = checkOptions(options, ["every", "factor"], "stepDecay");
  checkFinite(["stepDecay", "the rate"], rate, 0);
  checkFinite(["stepDecay", "factor"], factor, 0);
  checkInteger(["stepDecay", "every"], every, 1);
  return (step) => rate * factor ** Math.floor(checkInteger(["stepDecay", "the step"], step, 0) / every);
}

/** `remaining` maps progress through the decay, from 0 to 1, to the fraction of the rate that is left. */
function decay(owner: string, peak: number, options: DecayOptions, remaining: (progress: number) => number): Schedule {
  const { warmup = 0, end = 0 } = checkOptions(options, ["warmup", "end"], owner);
  checkFinite([owner, "the peak rate"], peak, 0);
  checkFinite([owner, "end"], end, 0);
  checkInteger([owner, "warmup"], warmup, 0);
  return (step, steps) => {
    checkInteger([owner, "the number of steps"], steps, 1);
    if (checkInteger([owner, "the step"], step, 0) < warmup) return (peak * (step + 1)) / (warmup + 1);
    return step >= steps ? end : end + (peak - end) * remaining((step - warmup) / (steps - warmup));
  };
}
