import { checkOptions } from "../base/checks.js";
import { describeValue } from "../base/values.js";
import { full, GgmlError, type Gradients, Tensor, type Variable, Weights, where } from "../index.js";
import { widened } from "./gradients.js";
import { type ParameterGroup, type Tuning, tuningsOf } from "./groups.js";
import { ParameterSet } from "./parameters.js";
import { checkLearningRate } from "./settings.js";

/** What every optimiser takes. */
export interface OptimizerOptions {
  /** The default is 0.001. It may be a Variable, which is read at each step. */
  readonly learningRate?: Tensor | number;
  /** Parameters that have another learning rate or weight decay than the rest. */
  readonly groups?: readonly ParameterGroup[];
}

export interface StepOptions {
  /** In place of the optimiser's own. To follow a schedule, make it an input of the program. */
  readonly learningRate?: Tensor | number;
  /** One bool. If it is false, the step changes nothing: `gradientNorm(gradients).isFinite()` skips a bad one. */
  readonly when?: Tensor;
}

/** @internal A parameter, and the values that a rule keeps for it. */
export interface Entry<Value> {
  readonly parameter: Value;
  readonly moments: readonly Value[];
}

/** @internal */
export interface StepValues {
  /** Counts from 1. */
  readonly step: Tensor;
  readonly learningRate: Tensor;
  readonly weightDecay: number;
}

/** @internal The mathematics of one kind of optimiser, as pure functions of tensors. */
export interface Rule {
  readonly name: string;
  /** The names of what it keeps for each parameter. Each is f32, has the parameter's shape, and starts at zero. */
  readonly moments: readonly string[];
  nextMoments(old: Entry<Tensor>, gradient: Tensor, now: StepValues): Tensor[];
  /** From the old parameter and the next moments. */
  nextParameter(entry: Entry<Tensor>, gradient: Tensor, now: StepValues): Tensor;
}

/** Updates parameters from their gradients, as part of a compiled function. */
export class Optimizer<Parameters = unknown> {
  /**
   * All that it remembers between steps: `"step"`, the i32 count of steps taken, and each parameter's moments, under
   * names such as `"mean.layers[0].weight"`. `saveCheckpoint` saves it.
   */
  readonly state: Weights;
  readonly #rule: Rule;
  readonly #learningRate: Tensor | number;
  readonly #parameters: ParameterSet;
  readonly #entries: readonly Entry<Variable>[];
  readonly #tunings: ReadonlyMap<Variable, Tuning>;
  #disposed = false;

  /** @internal */
  constructor(
    rule: Rule,
    parameters: Parameters,
    settings: OptimizerOptions & { learningRate: Tensor | number; weightDecay: number },
  ) {
    const { learningRate, weightDecay, groups = [] } = settings;
    this.#rule = rule;
    this.#learningRate = checkLearningRate(rule.name, learningRate);
    this.#parameters = new ParameterSet(rule.name, parameters);
    this.#tunings = tuningsOf(rule.name, this.#parameters, groups, weightDecay);
    const [{ device }] = this.#parameters.distinct.keys();
    const state = new Map<string, Variable>();
    const keep = (name: string, shape: readonly number[], dtype: "i32" | "f32"): Variable => {
      const variable = device.variable({ shape, dtype }, { name });
      state.set(name, variable);
      return variable;
    };
    keep("step", [], "i32");
    this.#entries = [...this.#parameters.distinct].map(([parameter, path]) => ({
      parameter,
      moments: rule.moments.map((name) => keep(path === "" ? name : `${name}.${path}`, parameter.shape, "f32")),
    }));
    this.state = new Weights(state);
  }

  /** @internal The variables that it trains, nested as their gradients are. */
  get parameters(): unknown {
    return this.#parameters.tree;
  }

  /**
   * Inside a compiled function: assigns the parameters and the state their next values. Each run of the program then
   * takes one step, and an aborted or failed run takes none.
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
    const [step, rate] = [count.add(1), asScalar(checkLearningRate(name, learningRate))];
    // Nothing is assigned until all is built, so that an error leaves no part of a step in the program.
    const writes: [Variable, Tensor][] = [];
    const write = (variable: Variable, value: Tensor): Tensor => {
      const next = when ? where(when.reshape([]), value, variable) : value;
      writes.push([variable, next]);
      return next;
    };
    write(count, step);
    for (const { parameter, moments } of this.#entries) {
      const { learningRateScale, weightDecay } = this.#tunings.get(parameter) as Tuning;
      const now = { step, learningRate: learningRateScale === 1 ? rate : rate.mul(learningRateScale), weightDecay };
      const [value, gradient] = [widened(parameter), widened(gradientOf.get(parameter) as Tensor)];
      // The parameter is computed from the moments as they are written, which fuses into fewer kernels.
      const next = nextMoments({ parameter: value, moments }, gradient, now).map((each, i) => write(moments[i], each));
      write(parameter, nextParameter({ parameter: value, moments: next }, gradient, now));
    }
    for (const [variable, value] of writes) variable.assign(value);
  }

  /** Frees its state. The parameters stay. */
  async dispose(): Promise<void> {
    this.#disposed = true;
    await this.state.dispose();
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

function asScalar(value: Tensor | number): Tensor {
  return typeof value === "number" ? full([], value) : value.reshape([]).to("f32");
}
