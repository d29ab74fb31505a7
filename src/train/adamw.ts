import { checkFinite, checkFraction, checkOptions } from "../base/checks.js";
import { GgmlError, type Tensor } from "../index.js";
import { Optimizer, type OptimizerOptions, type Rule } from "./optimizer.js";

/** The defaults are PyTorch's. */
export interface AdamWOptions extends OptimizerOptions {
  /** How much a step keeps of the gradient's running mean, and of its square's. The default is `[0.9, 0.999]`. */
  readonly betas?: readonly [number, number];
  /** Added to the root of the mean square. The default is 1e-8. */
  readonly eps?: number;
  /** Each step shrinks the parameters by this, times the learning rate. The default is 0.01. */
  readonly weightDecay?: number;
}

/** `1 - beta ** step`, in a form that keeps its precision for a beta near 1. */
function biasCorrection(beta: number, step: Tensor): Tensor {
  return step.to("f32").mul(Math.log(beta)).expm1().neg();
}

function adamWRule(beta1: number, beta2: number, eps: number): Rule {
  return {
    name: "adamW",
    moments: ["mean", "meanSquare"],
    nextMoments: ({ moments: [mean, meanSquare] }, gradient) => [
      mean.mul(beta1).add(gradient.mul(1 - beta1)),
      // Scaled before it is squared, as in PyTorch, since an overflow here would freeze the parameter for good.
      meanSquare.mul(beta2).add(gradient.mul(1 - beta2).mul(gradient)),
    ],
    nextParameter({ parameter, moments: [mean, meanSquare] }, _, { step, learningRate, weightDecay }) {
      const spread = meanSquare.sqrt().mul(biasCorrection(beta2, step).rsqrt()).add(eps);
      const move = mean.div(spread).mul(learningRate.div(biasCorrection(beta1, step)));
      const decay = parameter.mul(learningRate.mul(weightDecay));
      return parameter.sub(decay.add(move));
    },
  };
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
