export { attention } from "./plan.js";
export type { AttentionProblem, Operand } from "./problem.js";
