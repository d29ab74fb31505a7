import type { DType, QuantizedDType } from "../../dtypes/layout.js";
import type { Format } from "./format.js";
import { GRID_FORMATS } from "./grids.js";
import { K_FORMATS } from "./k-types.js";
import { LEVEL_FORMATS } from "./levels.js";
import { LINEAR_FORMATS } from "./linear.js";

const FORMATS: Readonly<Record<QuantizedDType, Format>> = {
  ...LINEAR_FORMATS,
  ...K_FORMATS,
  ...LEVEL_FORMATS,
  ...GRID_FORMATS,
};

/** For a quantised type. */
export function formatOf(dtype: DType): Format {
  return FORMATS[dtype as QuantizedDType];
}

/** The same, for blocks that have been packed. */
export function packedFormatOf(dtype: DType): Format {
  const format = formatOf(dtype);
  return format.packed ? { ...format, quads: format.packed.quads } : format;
}
