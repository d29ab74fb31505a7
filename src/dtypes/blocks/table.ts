import type { QuantizedDType } from "../layout.js";
import type { BlockFormat } from "./format.js";
import * as fp4 from "./fp4.js";
import * as grids from "./grids.js";
import * as linear from "./linear.js";
import * as offsetGroups from "./offset-groups.js";
import { q4_0 } from "./q4_0.js";
import * as q8 from "./q8.js";
import * as signedGroups from "./signed-groups.js";
import * as ternaryGrids from "./ternary-grids.js";

export const BLOCK_FORMATS: Readonly<Record<QuantizedDType, BlockFormat>> = {
  q4_0,
  ...q8,
  ...linear,
  ...fp4,
  ...signedGroups,
  ...offsetGroups,
  ...grids,
  ...ternaryGrids,
};
