// A language model with one sequence of tokens, as every side of the model rows offers it.

/** A setting that can make a peer faster or slower. */
export type Switch = "repack" | "flash" | "fused up-gate" | "merged QKV";

export interface SequenceOptions {
  readonly path: string;
  readonly contextLength: number;
  readonly threads: number;
  /** Those that are on. */
  readonly switches: readonly Switch[];
  /** For ggml-ts. The default is native. */
  readonly backend?: "wasm";
}

export interface Sequence {
  /** The switches that took effect. */
  readonly way: string;
  /** Appends tokens, and computes the logits of the last. */
  feed(tokens: readonly number[]): unknown;
  logits(): Float32Array;
  truncate(length: number): void;
  /** The KV cache, as a file. */
  readonly state?: { save(file: string): void; restore(file: string): void };
  /** Stops the threads from spinning until the next `feed`. */
  rest?(): void;
}

/** One run: from a cache that holds `depth` tokens, each batch is fed in turn. */
export interface Feeding {
  readonly depth: number;
  readonly batches: readonly (readonly number[])[];
}
