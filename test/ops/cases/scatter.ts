import { concat } from "ggml-ts";
import type { Case } from "../pytorch-fixture.js";

function along(axis: number): Record<string, Case> {
  return {
    [`indexSelect ${axis}`]: (x, indices) => x.indexSelect(axis, indices),
    [`narrow ${axis}`]: (x, start) => x.narrow(axis, start, 2),
    [`narrowScatter ${axis}`]: (x, values, start) => x.narrowScatter(values, axis, start),
  };
}

function scattering(name: "scatter" | "scatterAdd"): Record<string, Case> {
  return {
    [`${name} 0`]: (x, indices, values) => x[name](0, indices, values),
    [`${name} 1`]: (x, indices, values) => x[name](1, indices, values),
    [`${name} of rows`]: (x, indices, values) => x[name](1, indices.unsqueeze(-1).expand(values.shape), values),
  };
}

export const CASES: Record<string, Case> = {
  unbind: (x) => x.unbind()[1],
  "unbind -1": (x) => concat([3, 1].map((index) => x.unbind(-1)[index])),
  ...along(0),
  ...along(1),
  ...along(-1),
  "narrow of 64": (x, start) => x.narrow(1, start, 64),
  "narrow at a number": (x) => x.narrow(-1, -3, 2),
  "narrowScatter at a number": (x, values) => x.narrowScatter(values, -1, -3),
  "narrowScatter broadcast": (x, values, start) => x.narrowScatter(values, 1, start, 2),
  ...scattering("scatter"),
  ...scattering("scatterAdd"),
  "gather of rows": (x, indices) => x.gather(0, indices.unsqueeze(-1).expand([...indices.shape, 3])),
  "scatter number": (x, indices) => x.scatter(-1, indices, -2.5),
};
