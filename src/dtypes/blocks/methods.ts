// How each format chooses its scales and quants, as data. The scalar encoders and kernels/encode both follow these
// descriptions, step for step, so that they give the same bytes.
import type { Grid } from "./codebooks.js";

/** The bit layout of a block's unsigned quants, or of its sub-block scales. */
export interface BitLayout {
  unpack(bytes: Uint8Array, at: number, quants: Uint8Array): void;
  pack(quants: Uint8Array, bytes: Uint8Array, at: number): void;
}

/** Each byte of a run holds `digits` trits, of values that are `run` apart. */
export interface TritRun {
  readonly offset: number;
  readonly first: number;
  readonly run: number;
  readonly digits: number;
}

/** A value is `d * scale * quant - dmin * min`. */
export interface AffineLayout {
  readonly subBlockLength: number;
  readonly maxQuant: number;
  readonly quants: BitLayout;
  /** The byte offset of `d`, which `dmin` follows. */
  readonly dAt: number;
  /** Every sub-block's scale, then every sub-block's min. */
  readonly scales: BitLayout;
  readonly maxScale: number;
  /** See `GroupSearch.fitScaleAndMin`. */
  readonly clipMargins: Float64Array;
}

/** A search for the scale of one group of values. */
export interface ScaleSearch {
  readonly levels: Int8Array;
  /** See `GroupSearch.fitScale`. */
  readonly peakLevels: Float64Array;
  readonly quants: BitLayout;
}

/** A value is `d * (scale - scaleBias) * levels[quant]`, so a sub-block's scale has either sign. */
export interface SymmetricLayout extends ScaleSearch {
  readonly subBlockLength: number;
  readonly dAt: number;
  readonly scales: BitLayout;
  readonly scaleBias: number;
  /** Whether, with no importance matrix, errors are weighted by `outlierWeights` in k-quants.ts. */
  readonly weighsOutliers?: boolean;
}

/** The fields of a block of a grid type. */
export interface GridFit {
  readonly entries: Uint16Array;
  /** For each vector of 8 values, its sign bits; in the IQ1 types, 1 if its delta is negative. */
  readonly signs: Uint8Array;
  readonly subScales: Uint8Array;
  /** The super-block scale, as the bits of an f16. */
  readonly dBits: number;
}

/** A value is `d / divisor * (2 * subScale + 1) * level`, where each `width` levels come from an entry of the grid. */
export interface GridLayout {
  readonly grid: Grid;
  readonly width: 4 | 8;
  /** If set, this many values, at most 32, share a delta. Otherwise the grid holds magnitudes, and values have signs. */
  readonly deltaSpan?: number;
  /** Whether each vector must have an even number of negative values. */
  readonly evenSigns?: boolean;
  readonly subBlockLength: number;
  readonly maxSubScale: number;
  readonly divisor: number;
  pack(fit: GridFit, bytes: Uint8Array, at: number): void;
}

/** Unless a method says where, an f16 scale starts the block. */
export type EncodingMethod =
  /** The value of largest magnitude becomes quant 0. */
  | { readonly kind: "peak"; readonly zeroPoint: number; readonly quants: BitLayout }
  /** The least value, which is stored after the scale, becomes quant 0, and the greatest `maxQuant`. */
  | { readonly kind: "range"; readonly maxQuant: number; readonly quants: BitLayout }
  | { readonly kind: "sign"; readonly quants: BitLayout }
  | { readonly kind: "ternary"; readonly scaleAt: number; readonly quants: BitLayout | readonly TritRun[] }
  | { readonly kind: "int8"; readonly storesSum: boolean }
  | { readonly kind: "q8_k" }
  /** `scaleCode` is monotonic in the absmax, and changes at most once in a binade. */
  | { readonly kind: "mxfp4"; readonly scales: Float64Array; scaleCode(absMax: number): number }
  | { readonly kind: "nvfp4"; readonly scales: Float64Array; readonly maxCode: number; readonly overflow: number }
  | ({ readonly kind: "scaleSearch" } & ScaleSearch)
  | ({ readonly kind: "affineKQuant" } & AffineLayout)
  | ({ readonly kind: "symmetricKQuant" } & SymmetricLayout)
  | ({ readonly kind: "grid" } & GridLayout);
