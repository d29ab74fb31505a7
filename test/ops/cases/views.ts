import { arange, concat, full, ones, stack, tensor, zeros } from "ggml-ts";
import type { Case } from "../pytorch-fixture.js";

export const CASES: Record<string, Case> = {
  reshape: (x) => x.reshape([4, -1]),
  "flatten 1 to 2": (x) => x.flatten(1, 2),
  "squeeze -2": (x) => x.squeeze(-2),
  unsqueeze: (x) => x.unsqueeze(1).unsqueeze(-1),
  permute: (x) => x.permute([2, 0, 1]),
  "transpose 0 and 2": (x) => x.transpose(0, 2),
  expand: (x) => x.expand([2, 3, 4]),
  slice: (x) => x.slice(1, 1, -1, 2),
  "slice past the end": (x) => x.slice(-1, -3, 99),
  select: (x) => x.select(1, -2),
  flip: (x) => x.flip([0, -1]),
  split: (x) => concat(x.split(3, -1).reverse(), -1),
  "split sizes": (x) => concat(x.split([1, 0, 3]).reverse()),
  asStrided: (x) => x.asStrided([2, 3], [1, 7], 2),
  "asStrided overlapping": (x) => x.asStrided([4, 3, 2], [2, 1, 3], 1),
  "asStrided repeating": (x) => x.asStrided([3, 4], [0, 2]),
  contiguous: (x) => x.transpose().contiguous(),
  named: (x) => x.named("x").exp(),
  concat: (...parts) => concat(parts),
  "concat -2": (...parts) => concat(parts, -2),
  "concat itself": (x) => concat([x, x.exp(), x], 1),
  stack: (...parts) => stack(parts),
  "stack -1": (...parts) => stack(parts, -1),
  tensor: () =>
    tensor([
      [1, 2.5],
      [-3, 4],
    ]),
  zeros: () => zeros([2, 3]),
  ones: () => ones([2, 3], { dtype: "i32" }),
  full: () => full([2, 3], 0.1, { dtype: "f16" }),
  arange: () => arange(5),
  "arange down": () => arange(-1, { start: 2, step: -0.75 }),
};
