import { checkOptionsOf } from "../api/options.js";
import { full, GgmlError, type Gradients, type Tensor, type Variable, Weights } from "../index.js";
import { ParameterSet } from "./parameters.js";
import { checkLearningRate } from "./settings.js";

export interface StepOptions {
  /** In place of the optimiser's own. To follow a schedule, make it an input of the program. */
  readonly learningRate?: Tensor | number;
}

/** @internal A parameter, and the values that a rule keeps for it. */
export interface Entry<Value> {
  readonly parameter: Value;
  readonly moments: readonly Value[];
}

/** @internal The mathematics of one kind of optimiser, as a pure function of tensors. */
export interface Rule {
  readonly name: string;
  /** The names of what it keeps for each parameter. Each is f32, has the parameter's shape, and starts at zero. */
  readonly moments: readonly string[];
  /** `step` counts from 1. */
  update(old: Entry<Tensor>, gradient: Tensor, now: { step: Tensor; learningRate: Tensor }): Entry<Tensor>;
}

/** Updates parameters from their gradients, as part of a compiled function. */
export class Optimizer<Parameters = unknown> {
  /**
   * All that it remembers between steps: `"step"`, the i32 count of steps taken, and each parameter's moments, under
   * names such as `"mean.layers[0].weight"`. Save it with `writeGguf`, and restore it by writing to its variables.
   */
  readonly state: Weights;
  readonly #rule: Rule;
  readonly #learningRate: Tensor | number;
  readonly #parameters: ParameterSet;
  readonly #entries: readonly Entry<Variable>[];
  #disposed = false;

  /** @internal */
  constructor(rule: Rule, parameters: Parameters, learningRate: Tensor | number) {
    this.#rule = rule;
    this.#learningRate = checkLearningRate(rule.name, learningRate);
    this.#parameters = new ParameterSet(rule.name, parameters);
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

  /**
   * Inside a compiled function: assigns the parameters and the state their next values. Each run of the program then
   * takes one step, and an aborted or failed run takes none.
   */
  step(gradients: Gradients<Parameters>, options: StepOptions = {}): void {
    const { name, update } = this.#rule;
    if (this.#disposed) throw new GgmlError("DISPOSED", `${name}: the optimiser has been disposed of`);
    const { learningRate = this.#learningRate } = checkOptionsOf(name, options, "learningRate");
    const gradientOf = this.#parameters.pair(gradients);
    const count = this.state.get("step");
    const now = { step: count.add(1), learningRate: asScalar(checkLearningRate(name, learningRate)) };
    // Nothing is assigned until all is built, so that an error leaves no part of a step in the program.
    const updates = this.#entries.map(({ parameter, moments }) =>
      update({ parameter: widened(parameter), moments }, widened(gradientOf.get(parameter) as Tensor), now),
    );
    count.assign(now.step);
    for (const [i, { parameter, moments }] of this.#entries.entries()) {
      parameter.assign(updates[i].parameter);
      for (const [j, moment] of moments.entries()) moment.assign(updates[i].moments[j]);
    }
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

/** A 16-bit parameter is updated in f32, and rounded once. */
function widened(x: Tensor): Tensor {
  return x.dtype === "f64" ? x : x.to("f32");
}

function asScalar(value: Tensor | number): Tensor {
  return typeof value === "number" ? full([], value) : value.reshape([]).to("f32");
}
