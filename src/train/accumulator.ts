import { type Gradients, stopGradient, type Tensor, type Variable } from "../index.js";
import { widened } from "./gradients.js";
import { ParameterSet } from "./parameters.js";

/** Sums gradients over several runs, so that a batch which is too large for memory can be taken in parts. */
export class GradientAccumulator<Parameters = unknown> {
  readonly #parameters: ParameterSet;
  readonly #sums = new Map<Variable, Variable>();

  /** @internal */
  constructor(parameters: Parameters) {
    this.#parameters = new ParameterSet("gradientAccumulator", parameters);
    for (const parameter of this.#parameters.distinct.keys()) {
      this.#sums.set(parameter, parameter.device.variable({ shape: parameter.shape, dtype: widened(parameter).dtype }));
    }
  }

  /** Inside a compiled function: adds the gradients, times `weight`. For a mean loss, that is the part's share of items. */
  add(gradients: Gradients<Parameters>, weight: Tensor | number = 1): void {
    for (const [parameter, gradient] of this.#parameters.pair(gradients)) {
      const sum = this.#sums.get(parameter) as Variable;
      sum.assign(sum.add(widened(gradient).mul(weight)));
    }
  }

  /** Inside a compiled function: gives the sums, and starts again from zero. */
  take(): Gradients<Parameters> {
    // A variable stands for its latest value, so the present one is pinned before the zeros are assigned.
    const taken = new Map([...this.#sums].map(([parameter, sum]) => [parameter, stopGradient(sum)]));
    for (const sum of this.#sums.values()) sum.assign(0);
    return this.#parameters.nest(taken) as Gradients<Parameters>;
  }

  /** Frees the sums. */
  async dispose(): Promise<void> {
    await Promise.all([...this.#sums.values()].map((sum) => sum.dispose()));
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.dispose();
  }
}

/** For a loop of your own; `fit` makes one when it is given a `microBatchSize`. It keeps an f32 sum for each parameter. */
export function gradientAccumulator<Parameters>(parameters: Parameters): GradientAccumulator<Parameters> {
  return new GradientAccumulator(parameters);
}
