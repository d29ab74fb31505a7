import type { DType } from "../../dtypes/layout.js";
import type { Strided } from "../task.js";

const LANE_TYPES = ["f32", "f16", "bf16", "i32", "i16", "i8", "bool"] as const;
export type LaneType = (typeof LANE_TYPES)[number];

export function isLaneType(dtype: DType): dtype is LaneType {
  return (LANE_TYPES as readonly DType[]).includes(dtype);
}

export function isFloatLane(type: LaneType): type is "f32" | "f16" | "bf16" {
  return type === "f32" || type === "f16" || type === "bf16";
}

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

/** One walk over the reduced axes. */
export interface Pass {
  /** The reductions that it computes. */
  readonly folds: readonly number[];
  readonly stores: readonly Store[];
  /** The steady terms that it uses, to compute before it starts. */
  readonly steady: readonly number[];
  readonly streams: readonly number[];
}

export interface Schedule {
  readonly passes: readonly Pass[];
  /** Stores of one value for each reduced row; all of them, where nothing is reduced. */
  readonly finalStores: readonly Store[];
  /** The terms of each pass, a term counted again in each that computes it. */
  readonly computed: readonly number[];
}

/**
 * A reduction can start once those that it depends on are finished. Terms that vary along the reduced axes are
 * computed again in each pass that needs them, and stored in the last, when nothing will read their inputs again.
 */
export function schedulePasses({ reduced, streams, terms, stores }: MapProblem): Schedule {
  const isSteadyStream = (stream: number): boolean =>
    streams[stream].strides.every((stride, axis) => stride === 0 || !reduced[axis]);
  const isSteady: boolean[] = [];
  /** How many passes come before each term can be had. */
  const waits: number[] = [];
  for (const term of terms) {
    isSteady.push(
      term.kind === "load"
        ? isSteadyStream(term.stream)
        : term.kind === "fold" || term.inputs.every((input) => isSteady[input]),
    );
    waits.push(Math.max(0, ...term.inputs.map((input) => waits[input])) + Number(term.kind === "fold"));
  }

  const computed: number[] = [];
  const pass = (folds: readonly number[], passStores: readonly Store[]): Pass => {
    const needed = new Set([...folds.map((fold) => terms[fold].inputs[0]), ...passStores.map((store) => store.term)]);
    for (const term of needed) if (!isSteady[term]) for (const input of terms[term].inputs) needed.add(input);
    const varying = [...needed].filter((term) => !isSteady[term]);
    computed.push(...varying);
    const loaded = varying.map((term) => terms[term]).flatMap((term) => (term.kind === "load" ? [term.stream] : []));
    const steady = [...needed].filter((term) => isSteady[term] && terms[term].kind !== "constant");
    return { folds, stores: passStores, steady, streams: [...loaded, ...passStores.map((store) => store.stream)] };
  };

  const varyingStores = stores.filter((store) => !isSteadyStream(store.stream));
  const count = Math.max(...waits, ...varyingStores.map((store) => waits[store.term] + 1));
  const passes = Array.from({ length: count }, (_, index) => {
    const folds = [...terms.keys()].filter((term) => terms[term].kind === "fold" && waits[term] === index + 1);
    return pass(folds, index === count - 1 ? varyingStores : []);
  });
  const finalStores = stores.filter((store) => isSteadyStream(store.stream));
  return { passes, finalStores, computed: reduced.includes(true) ? computed : [...terms.keys()] };
}
