import { checkFlag, checkFraction, checkOptions } from "../base/checks.js";
import { GgmlError, type Tensor } from "../index.js";
import { Optimizer, type OptimizerOptions, type Rule } from "./optimizer.js";

/** The defaults are PyTorch's. */
export interface SgdOptions extends OptimizerOptions {
  /** How much of the velocity a step keeps. The default is 0, which needs no memory. */
  readonly momentum?: number;
  /** Steps by the gradient and the next velocity, instead of by this one. The default is false. */
  readonly nesterov?: boolean;
  /** The parameter times this is added to its gradient. The default is 0. */
  readonly weightDecay?: number;
}

function slope(parameter: Tensor, gradient: Tensor, weightDecay: number): Tensor {
  return weightDecay === 0 ? gradient : gradient.add(parameter.mul(weightDecay));
}

function sgdRule(momentum: number, nesterov: boolean): Rule {
  return {
    name: "sgd",
    moments: momentum === 0 ? [] : ["velocity"],
    nextMoments: ({ parameter, moments }, gradient, { weightDecay }) =>
      moments.map((velocity) => velocity.mul(momentum).add(slope(parameter, gradient, weightDecay))),
    nextParameter({ parameter, moments: [velocity] }, gradient, { learningRate, weightDecay }) {
      const here = slope(parameter, gradient, weightDecay);
      const direction = nesterov ? here.add(velocity.mul(momentum)) : (velocity ?? here);
      return parameter.sub(direction.mul(learningRate));
    },
  };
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
