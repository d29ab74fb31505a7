import { checkFlag, checkOptions } from "../base/checks.js";
import { expertLinear as multiplyByExperts } from "../ops/experts.js";
import { solveTriangular as solve } from "../ops/solve.js";
import { build, nodeOf, type Tensor } from "./tensor.js";

/**
 * A linear layer whose weight is chosen for each row from `[experts, outputs, inputs]`. The ids broadcast against all
 * but the last axis of `x`: `[tokens, 1, inputs]` with ids `[tokens, used]` gives `[tokens, used, outputs]`. An id out
 * of range rejects the run. As in `linear`, quantised weights may quantise the activations.
 */
export function expertLinear(x: Tensor, experts: Tensor, ids: Tensor): Tensor {
  return build("expertLinear", () =>
    multiplyByExperts(nodeOf(x, "the input"), nodeOf(experts, "the experts"), nodeOf(ids, "the ids")),
  );
}

export interface TriangularOptions {
  /** Which triangle of `a` is read. */
  readonly upper: boolean;
  /** Solves `a x = b`, which is the default, or else `x a = b`. */
  readonly left?: boolean;
  /** Takes the diagonal to be ones, without reading it. */
  readonly unitriangular?: boolean;
}

/** Solves a triangular system, as `torch.linalg.solve_triangular` does. Batch axes broadcast. */
export function solveTriangular(a: Tensor, b: Tensor, options: TriangularOptions): Tensor {
  return build("solveTriangular", () => {
    const { upper, left = true, unitriangular = false } = checkOptions(options, ["upper", "left", "unitriangular"]);
    return solve(nodeOf(a, "a"), nodeOf(b, "b"), {
      upper: checkFlag("upper", upper),
      left: checkFlag("left", left),
      unitriangular: checkFlag("unitriangular", unitriangular),
    });
  });
}
