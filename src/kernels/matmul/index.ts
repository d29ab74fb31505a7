import { type DType, isQuantized } from "../../dtypes/layout.js";
import { isFloatElement } from "../weights/panels.js";

export { panelRows, unpackPanels } from "../weights/panels.js";
export { activationFormat, quantizeActivations } from "./activations.js";
export { decodeRows } from "./decode.js";
export { packInPlace } from "./pack.js";
export { matmul } from "./plan.js";
export type { MatmulProblem, Matrix } from "./problem.js";

/** Whether weights of this type can be multiplied, packed and decoded. */
export function hasMatmul(dtype: DType): boolean {
  return isFloatElement(dtype) || isQuantized(dtype);
}
