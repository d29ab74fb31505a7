export * from "./constants.js";
export * from "./contexts.js";
export * from "./getters.js";
export * from "./reading.js";
export * from "./setters.js";
export type { GgufContext } from "./state.js";
export * from "./tensors.js";
export * from "./writing.js";
