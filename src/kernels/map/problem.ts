// A map is a fused group of elementwise ops and reductions over one index space. This file describes one, and schedules
// its reductions into passes. The CPU and the WGSL kernels both start from here.
import type { DType, PlainDType } from "../../dtypes/layout.js";
import type { Operand } from "../task.js";

/** The dtypes whose elements fit a 32-bit lane. The GPU has no others. */
const LANE_TYPES = ["f32", "f16", "bf16", "i32", "i16", "i8", "bool"] as const;
export type LaneType = (typeof LANE_TYPES)[number];

export function isLaneType(dtype: DType): dtype is LaneType {
  return (LANE_TYPES as readonly DType[]).includes(dtype);
}

/** An input or an output, with a stride for each axis of the problem. */
export interface MapOperand extends Operand<PlainDType> {
  /** Adjacent pairs along the last axis are swapped as they are loaded. */
  readonly swapsPairs?: boolean;
}

/** A node of the expression that is evaluated at each index. `inputs` are the indices of earlier terms. */
export type Term = { readonly dtype: PlainDType; readonly inputs: readonly number[] } & (
  | { readonly kind: "load"; readonly operand: number }
  | { readonly kind: "constant"; readonly value: number }
  | { readonly kind: "elementwise"; readonly name: string }
  | { readonly kind: "reduce"; readonly name: ReduceKind }
);

export type ReduceKind = "sum" | "prod" | "max" | "min";

export interface MapStore {
  readonly term: number;
  readonly operand: number;
}

/** The lanes run along the last axis. An output may alias an input that has the same strides. */
export interface MapProblem {
  /** At least one axis, and none empty. */
  readonly shape: readonly number[];
  /** Whether each axis is reduced. All of the reductions are over the same axes. */
  readonly reduced: readonly boolean[];
  readonly operands: readonly MapOperand[];
  readonly terms: readonly Term[];
  readonly stores: readonly MapStore[];
}

export function isConstantAlong({ strides }: MapOperand, axes: readonly boolean[]): boolean {
  return strides.every((stride, axis) => stride === 0 || !axes[axis]);
}

/** One loop over the reduced axes. */
export interface ReducePass {
  /** The indices of the terms that it reduces. */
  readonly reductions: readonly number[];
  readonly stores: readonly MapStore[];
  /** The loop-invariant terms that it uses, which are computed before the loop. */
  readonly invariant: readonly number[];
  /** The terms that it computes at each index. */
  readonly varying: readonly number[];
  readonly operands: readonly number[];
  /** A term that the pass before has stored, and that this one loads instead of computing it again. */
  readonly reload?: MapStore;
}

export interface PassSchedule {
  readonly passes: readonly ReducePass[];
  /** The stores that follow the passes: of one value per reduced row, or all of them if nothing is reduced. */
  readonly finalStores: readonly MapStore[];
  /** The terms that the passes compute, once for each pass that does, for estimating cost. */
  readonly computed: readonly number[];
}

/**
 * Puts each reduction in the first pass after those that it depends on: softmax takes three, for its max, its sum and
 * its output. Terms that vary along the reduced axes are recomputed in each pass that needs them. They are stored in
 * the last pass, when nothing will read their inputs again.
 *
 * One term that `isCostly`, such as softmax's exponential, may instead reach the last pass through an output.
 */
export function schedulePasses(problem: MapProblem, isCostly = (_: Term): boolean => false): PassSchedule {
  const { reduced, operands, terms, stores } = problem;
  const isInvariantOperand = (operand: number): boolean => isConstantAlong(operands[operand], reduced);
  const isInvariant: boolean[] = [];
  /** How many passes must finish before each term is available. */
  const passesBefore: number[] = [];
  for (const term of terms) {
    isInvariant.push(
      term.kind === "load"
        ? isInvariantOperand(term.operand)
        : term.kind === "reduce" || term.inputs.every((input) => isInvariant[input]),
    );
    passesBefore.push(Math.max(0, ...term.inputs.map((input) => passesBefore[input])) + Number(term.kind === "reduce"));
  }

  const pass = (reductions: readonly number[], passStores: readonly MapStore[], reload?: MapStore): ReducePass => {
    const needed = new Set([
      ...reductions.map((reduction) => terms[reduction].inputs[0]),
      ...passStores.map((store) => store.term),
    ]);
    const isComputed = (term: number): boolean => !isInvariant[term] && term !== reload?.term;
    for (const term of needed) if (isComputed(term)) for (const input of terms[term].inputs) needed.add(input);
    const varying = [...needed].filter(isComputed);
    const loaded = varying.map((term) => terms[term]).flatMap((term) => (term.kind === "load" ? [term.operand] : []));
    const invariant = [...needed].filter((term) => isInvariant[term] && terms[term].kind !== "constant");
    return {
      reductions,
      stores: passStores,
      invariant,
      varying,
      reload,
      operands: [...loaded, ...passStores.map((store) => store.operand)],
    };
  };

  const varyingStores = stores.filter((store) => !isInvariantOperand(store.operand));
  const count = Math.max(...passesBefore, ...varyingStores.map((store) => passesBefore[store.term] + 1));
  const passes = Array.from({ length: count }, (_, index) => {
    const reductions = [...terms.keys()].filter(
      (term) => terms[term].kind === "reduce" && passesBefore[term] === index + 1,
    );
    return pass(reductions, index === count - 1 ? varyingStores : []);
  });
  const [before, last] = passes.slice(-2);
  const term = last?.varying.find((each) => isCostly(terms[each]) && before.varying.includes(each));
  const output = varyingStores.find(
    ({ operand }) => term !== undefined && operands[operand].dtype === terms[term].dtype,
  );
  if (term !== undefined && output !== undefined) {
    const saved = { term, operand: output.operand };
    const shorter = pass(last.reductions, varyingStores, saved);
    const { region } = operands[output.operand].pointer;
    // The output may alias an input, which the last pass must then no longer need.
    const isOverwritten = (each: Term): boolean =>
      each.kind === "load" && operands[each.operand].pointer.region === region;
    if (!shorter.varying.some((each) => isOverwritten(terms[each])))
      passes.splice(-2, 2, pass(before.reductions, [saved]), shorter);
  }
  const finalStores = stores.filter((store) => isInvariantOperand(store.operand));
  const computed = passes.flatMap(({ varying }) => varying);
  return { passes, finalStores, computed: reduced.includes(true) ? computed : [...terms.keys()] };
}
