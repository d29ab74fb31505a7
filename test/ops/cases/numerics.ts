import { type Case, gradientOf } from "../pytorch-fixture.js";

const ORDERS = [0, 1, 2, 3, 0.5, -1, Number.POSITIVE_INFINITY, Number.NEGATIVE_INFINITY];

function overAxes(name: "prod" | "any" | "all"): Record<string, Case> {
  return { [`${name} -1`]: (x) => x[name](-1), [`${name} 0 kept`]: (x) => x[name](0, { keepDims: true }) };
}

export const CASES: Record<string, Case> = {
  ...overAxes("prod"),
  ...overAxes("any"),
  ...overAxes("all"),
  "grad of prod": gradientOf((x) => x.prod(-1)),
  "std 1 kept, uncorrected": (x) => x.std(1, { correction: 0, keepDims: true }),
  ...Object.fromEntries(ORDERS.map((p): [string, Case] => [`norm ${p}`, (x) => x.norm(p, -1)])),
  "norm 2 over 0 and 2 kept": (x) => x.norm(2, [0, 2], { keepDims: true }),
  "grad of norm 2": gradientOf((x) => x.norm(2, -1)),
  "grad of norm 3": gradientOf((x) => x.norm(3, -1)),
};
