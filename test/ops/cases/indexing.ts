import type { Case } from "../pytorch-fixture.js";

export const CASES: Record<string, Case> = {
  gather: (x, indices) => x.gather(1, indices),
  "gather 0": (x, indices) => x.gather(0, indices),
  oneHot: (x) => x.oneHot(4),
};
