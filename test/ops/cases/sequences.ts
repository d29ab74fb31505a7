import {
  concat,
  expertLinear,
  gatedDeltaRule,
  gatedLinearAttention,
  type RecurrentResult,
  rwkv6,
  rwkv7,
  selectiveScan,
  solveTriangular,
  type Tensor,
} from "ggml-ts";
import { type Case, gradientOf } from "../pytorch-fixture.js";

const joined = ({ output, state }: RecurrentResult): Tensor => concat([output.flatten(), state.flatten()]);

const RECURRENCES: Record<string, (...inputs: Tensor[]) => Tensor> = {
  gatedLinearAttention: (queries, keys, values, decay, state) =>
    joined(gatedLinearAttention({ queries, keys, values, decay, state })),
  gatedDeltaRule: (queries, keys, values, decay, state, beta) =>
    joined(gatedDeltaRule({ queries, keys, values, decay, state, beta })),
  rwkv6: (queries, keys, values, decay, state, bonus) => joined(rwkv6({ queries, keys, values, decay, state, bonus })),
  rwkv7: (queries, keys, values, decay, state, a, b) => joined(rwkv7({ queries, keys, values, decay, state, a, b })),
  selectiveScan: (x, dt, a, b, c, state) => joined(selectiveScan({ x, dt, a, b, c, state })),
};

export const CASES: Record<string, Case> = {
  expertLinear,
  "grad of expertLinear": gradientOf((x, experts, ids) => expertLinear(x, experts, ids).square()),
  ...RECURRENCES,
  ...Object.fromEntries(
    Object.entries(RECURRENCES).map(([name, layer]) => [
      `grad of ${name}`,
      gradientOf((...inputs) => layer(...inputs).square()),
    ]),
  ),
  "grad of solveTriangular": gradientOf((a, b) => solveTriangular(a, b, { upper: true }).square()),
  solveTriangular: (a, b) => solveTriangular(a, b, { upper: false }),
  "solveTriangular upper": (a, b) => solveTriangular(a, b, { upper: true }),
  "solveTriangular right": (a, b) => solveTriangular(a, b, { upper: false, left: false }),
  "solveTriangular unit": (a, b) => solveTriangular(a, b, { upper: true, left: false, unitriangular: true }),
};
