import { checkFinite, checkInteger, checkOptions } from "../base/checks.js";

/** The learning rate for a step, which counts from 0, in a run of so many steps. */
export type Schedule = (step: number, steps: number) => number;

export interface DecayOptions {
  /** For so many steps at the start, the rate rises in a line towards its peak. The default is 0. */
  readonly warmup?: number;
  /** The rate that it reaches after the last step. The default is 0. */
  readonly end?: number;
}

/** `remaining` maps the share of the decay that has passed to the share of the rate that is left. */
function decay(owner: string, peak: number, options: DecayOptions, remaining: (passed: number) => number): Schedule {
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

/** Falls from its peak along half a cosine wave: PyTorch's `CosineAnnealingLR`. */
export function cosineDecay(peak: number, options: DecayOptions = {}): Schedule {
  return decay("cosineDecay", peak, options, (passed) => (1 + Math.cos(Math.PI * passed)) / 2);
}

/** Falls from its peak in a line: PyTorch's `LinearLR`. */
export function linearDecay(peak: number, options: DecayOptions = {}): Schedule {
  return decay("linearDecay", peak, options, (passed) => 1 - passed);
}

/** Is multiplied by `factor`, 0.1 by default, after every so many steps: PyTorch's `StepLR`. */
export function stepDecay(rate: number, options: { readonly every: number; readonly factor?: number }): Schedule {
  const { every, factor = 0.1 } = checkOptions(options, ["every", "factor"], "stepDecay");
  checkFinite(["stepDecay", "the rate"], rate, 0);
  checkFinite(["stepDecay", "factor"], factor, 0);
  checkInteger(["stepDecay", "every"], every, 1);
  return (step) => rate * factor ** Math.floor(checkInteger(["stepDecay", "the step"], step, 0) / every);
}
