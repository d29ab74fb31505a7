// The register of a model's linear layers, through which LoRA reaches them.
import type { Tensor } from "../../index.js";

/**
 * @internal LoRA factors by a layer's name in GGUF. `a` is `[rank, inputs]` and `b` is `[outputs, rank]`, and they add
 * `scale * b * a` to the weight. The token embedding's are `[tokens, rank]` and `[width, rank]`. Experts have
 * both factors for each expert, along a first axis.
 */
export type LoraAdapter = ReadonlyMap<string, { readonly a: Tensor; readonly b: Tensor; readonly scale: number }>;

/** @internal A model's linear layers, and the adapter that they apply. */
export class LinearLayers {
  /** By name in GGUF. */
  readonly shapes = new Map<string, readonly [outputs: number, inputs: number]>();
  /** Those that only a loaded adapter changes: the token embedding, the output layer, experts and their routers. */
  readonly untrainedShapes = new Map<string, { readonly shape: readonly number[]; readonly isLookup: boolean }>();
  adapter: LoraAdapter = new Map();

  /** Builds a graph with another adapter. Building is synchronous, so no other graph sees it. */
  adapted<T>(adapter: LoraAdapter, build: () => T): T {
    const before = this.adapter;
    this.adapter = adapter;
    try {
      return build();
    } finally {
      this.adapter = before;
    }
  }
}
