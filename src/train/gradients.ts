import { mapTree } from "../api/tree.js";
import { checkFinite } from "../base/checks.js";
import { full, type Tensor } from "../index.js";
import { checkTensor } from "./settings.js";

/** @internal 16-bit values are worked on in f32, and rounded once. */
export function widened(x: Tensor): Tensor {
  return x.dtype === "f64" ? x : x.to("f32");
}

/** @internal Changes each tensor once, so that a tied parameter's gradient is still one tensor. */
function mapGradients<Tree>(owner: string, gradients: Tree, change: (gradient: Tensor) => Tensor): Tree {
  const changed = new Map<unknown, Tensor>();
  return mapTree(gradients, (leaf, path) => {
    if (!changed.has(leaf)) changed.set(leaf, change(checkTensor(owner, `gradient "${path}"`, leaf)));
    return changed.get(leaf);
  }) as Tree;
}

/** The Euclidean norm of all gradients as one vector, with a tied one counted once. It is finite only if they all are. */
export function gradientNorm(gradients: unknown): Tensor {
  let total = full([], 0);
  mapGradients("gradientNorm", gradients, (gradient) => {
    total = total.add(widened(gradient).square().sum());
    return gradient;
  });
  return total.sqrt();
}

/** Scales all gradients alike, so that their norm is at most `maxNorm`: PyTorch's `clip_grad_norm_`. */
export function clipGradients<Tree>(gradients: Tree, maxNorm: number): Tree {
  checkFinite(["clipGradients", "the norm"], maxNorm, 0);
  return clipped(gradients, gradientNorm(gradients), maxNorm);
}

/** @internal For a norm that is known already. */
export function clipped<Tree>(gradients: Tree, norm: Tensor, maxNorm: number): Tree {
  const scale = full([], maxNorm).div(norm.add(1e-6)).minimum(1);
  return mapGradients("clipGradients", gradients, (gradient) => widened(gradient).mul(scale));
}
