/** `ggml-ts/train`: optimisers. They only build graph, so a whole training step is one program. */
export { type AdamWOptions, adamW } from "./adamw.js";
export type { Optimizer, StepOptions } from "./optimizer.js";
