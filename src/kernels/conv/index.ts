export { convolution } from "./forward.js";
export { gradientParts, weightGradient } from "./gradient.js";
export type { Geometry, Images } from "./problem.js";
