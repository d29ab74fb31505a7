import { checkChoice, checkOptions } from "../base/checks.js";
import { arange, GgmlError, type LossOptions, type Tensor } from "../index.js";
import { widened } from "./gradients.js";
import { checkTensor } from "./settings.js";

/** PyTorch's `mse_loss`. The shapes must be equal, since broadcasting `[n, 1]` against `[n]` is a silent mistake. */
export function meanSquaredError(prediction: Tensor, target: Tensor, options: LossOptions = {}): Tensor {
  const owner = "meanSquaredError";
  const { reduction = "mean" } = checkOptions(options, ["reduction"], owner);
  checkChoice([owner, "reduction"], reduction, ["mean", "sum", "none"]);
  checkTensor(owner, "the prediction", prediction);
  if (String(checkTensor(owner, "the target", target).shape) !== String(prediction.shape)) {
    throw new GgmlError("SHAPE", `${owner}: the prediction is ${prediction}, but the target is ${target}; reshape one`);
  }
  const squares = widened(prediction).sub(target).square();
  return reduction === "none" ? squares : squares[reduction]();
}

/**
 * For each item, 1 where the right class has the highest score, and 0 elsewhere. Classes lie on the last axis. The
 * target holds integer class indices, or a probability for each class.
 */
export function accuracy(logits: Tensor, target: Tensor): Tensor {
  const predicted = checkTensor("accuracy", "the logits", logits).argmax(-1);
  if (logits.shape.at(-1) === 1) {
    const advice = "for one score with a threshold, use logits.gt(0).eq(target)";
    throw new GgmlError("SHAPE", `accuracy: logits ${logits} have one class, which would always be right; ${advice}`);
  }
  const isDense = !checkTensor("accuracy", "the target", target).dtype.startsWith("i");
  const expected = isDense ? logits.shape : predicted.shape;
  if (String(target.shape) !== String(expected)) {
    const rule = `logits ${logits} need a ${target.dtype} target of shape [${expected.join(", ")}]`;
    throw new GgmlError("SHAPE", `accuracy: ${rule}, not ${target}`);
  }
  const hits = predicted.unsqueeze(-1).eq(arange(logits.shape.at(-1) as number));
  // Gathering rejects the run for a label that is out of range, where comparing would count a miss.
  return hits
    .to("f32")
    .gather(-1, (isDense ? target.argmax(-1) : target).unsqueeze(-1))
    .squeeze(-1);
}
