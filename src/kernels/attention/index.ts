export { attention } from "./plan.js";
export { type AttentionProblem, BLOCK_TYPES, type CacheType, type Operand } from "./problem.js";
