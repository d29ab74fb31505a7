import type { Case } from "../pytorch-fixture.js";

function overAxes(name: "sum" | "mean" | "max" | "min" | "logsumexp"): Record<string, Case> {
  return {
    [`${name} -1`]: (x) => x[name](-1),
    [`${name} 0`]: (x) => x[name](0),
    [`${name} 1 kept`]: (x) => x[name](1, { keepDims: true }),
    [`${name} 0 and 2`]: (x) => x[name]([0, 2]),
  };
}

export const CASES: Record<string, Case> = {
  ...overAxes("sum"),
  ...overAxes("mean"),
  ...overAxes("max"),
  ...overAxes("min"),
  ...overAxes("logsumexp"),
  "var 1 kept, uncorrected": (x) => x.var(1, { correction: 0, keepDims: true }),
  "softmax 1": (x) => x.softmax(1),
  "logSoftmax 1": (x) => x.logSoftmax(1),
};
