import { binaryCrossEntropyWithLogits, crossEntropy, type LossOptions, tensor } from "ggml-ts";
import { type Case, gradientOf, recordedFor } from "../pytorch-fixture.js";

/** The case with a name such as "crossEntropy sum, weighted, ignoring". */
function caseNamed(name: string): Case {
  const [op, ...words] = name.split(/,? /);
  const reduction = words[0] as LossOptions["reduction"];
  if (op !== "crossEntropy") {
    return (x, y, weight, posWeight) => binaryCrossEntropyWithLogits(x, y, { reduction, weight, posWeight });
  }
  return (logits, target) =>
    crossEntropy(logits, target, {
      reduction,
      weight: words.includes("weighted") ? tensor([0.5, 2, 0, 1.25]) : undefined,
      ignoreIndex: words.includes("ignoring") ? 1 : undefined,
      labelSmoothing: words.includes("smoothed") ? 0.2 : undefined,
    });
}

export const CASES: Record<string, Case> = {
  ...Object.fromEntries(recordedFor("losses").map(({ name }) => [name, caseNamed(name)])),
  "grad of crossEntropy with every option": gradientOf(caseNamed("crossEntropy mean, weighted, smoothed, ignoring")),
  "grad of binaryCrossEntropyWithLogits": gradientOf(caseNamed("binaryCrossEntropyWithLogits mean")),
};
