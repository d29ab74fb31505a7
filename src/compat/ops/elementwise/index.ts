export * from "./arithmetic.js";
export * from "./glu.js";
export * from "./layout.js";
export * from "./padding.js";
export * from "./reductions.js";
export * from "./rows.js";
export * from "./unary.js";
export * from "./writes.js";
