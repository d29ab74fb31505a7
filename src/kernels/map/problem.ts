import type { Strided } from "../task.js";
import type { LaneType } from "./values.js";

/** A tensor that a kernel walks, with a stride for each axis of the problem. */
export interface Stream extends Strided {
  readonly type: LaneType;
  /** Neighbours along the last axis change places as they are loaded. */
  readonly swapsPairs?: boolean;
}

/** A value at each index of the problem. Terms refer to earlier ones by position. */
export type Term = { readonly type: LaneType; readonly inputs: readonly number[] } & (
  | { readonly kind: "load"; readonly stream: number }
  | { readonly kind: "constant"; readonly value: number }
  | { readonly kind: "scalar"; readonly name: string }
  | { readonly kind: "fold"; readonly name: Fold }
);

export type Fold = "sum" | "max" | "min";

export interface Store {
  readonly term: number;
  readonly stream: number;
}

/**
 * Elementwise terms and reductions over one index space. Lanes run along the last axis. A stream may be stored over
 * one that is loaded with the same strides.
 */
export interface MapProblem {
  /** At least one axis, and none empty. */
  readonly shape: readonly number[];
  /** Whether the folds reduce each axis. */
  readonly reduced: readonly boolean[];
  readonly streams: readonly Stream[];
  readonly terms: readonly Term[];
  readonly stores: readonly Store[];
}
