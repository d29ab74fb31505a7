export * from "./attention.js";
export * from "./norms.js";
export * from "./products.js";
export * from "./rope.js";
export * from "./softmax.js";
export * from "./training.js";
