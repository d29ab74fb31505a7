import { customGradient, stopGradient, type Tensor } from "ggml-ts";
import { type Case, gradientOf } from "../pytorch-fixture.js";

export const CASES: Record<string, Case> = {
  "grad of arithmetic": gradientOf((a, b) => a.pow(3).mul(b).div(a.mul(a).add(1))),
  "grad of activations": gradientOf((x) =>
    x
      .tanh()
      .add(x.sigmoid())
      .add(x.silu())
      .add(x.gelu())
      .add(x.gelu({ approximate: "tanh" })),
  ),
  "grad of a product": gradientOf((a, b) => a.matmul(b).sin()),
  "grad of softmax": gradientOf((x) => x.softmax().add(x.logSoftmax(1)).add(x.logsumexp(0))),
  stopGradient: (a, b) => a.mul(stopGradient(a.mul(b))),
  customGradient: customGradient(
    (a: Tensor, b: Tensor) => a.mul(b).round(),
    (g, [a, b]) => [g.mul(b), g.mul(a)],
  ),
};
