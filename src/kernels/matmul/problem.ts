import type { DType } from "../../dtypes/layout.js";
import type { Pointer } from "../task.js";

export interface Matrix {
  readonly dtype: DType;
  readonly pointer: Pointer;
  /** In elements: `[...batch, row, k]`. Quantised activations count whole rows instead. */
  readonly strides: readonly number[];
  /** Whole-depth rows in panels. The pointer and the batch strides fall on panel boundaries. */
  readonly packed?: boolean;
  /** Its blocks, or the rows that its panels hold, run along `n` and not `k`. The activations are then f32. */
  readonly transposeB?: boolean;
}

/** `out[..., m, n]` is the sum over `k` of `a[..., m, k] * b[..., n, k]`. No extent is zero. */
export interface MatmulProblem {
  readonly batch: readonly number[];
  readonly rows: number;
  readonly columns: number;
  readonly depth: number;
  /** f32 that is contiguous along `k`; or, where `b` is quantised, the output of `quantizeActivations`. */
  readonly a: Matrix;
  readonly b: Matrix;
  /** Dense f32 `[...batch, rows, columns]`. */
  readonly out: Pointer;
}

/** The same problem with as few batch axes as it can have, but at least one. Items that share `b` become rows. */
export function mergeBatches(problem: MatmulProblem): MatmulProblem {
  const { batch, a, b } = problem;
  const rank = batch.length;
  const rows = { extent: problem.rows, a: a.strides[rank], b: 0 };
  const axes = [rows];
  for (let axis = rank - 1; axis >= 0; axis--) {
    if (batch[axis] === 1) continue;
    const outer = { extent: batch[axis], a: a.strides[axis], b: b.strides[axis] };
    const [inner] = axes;
    if (inner.extent === 1) inner.a = outer.a;
    if (outer.a === inner.a * inner.extent && outer.b === inner.b * inner.extent) inner.extent *= outer.extent;
    else axes.unshift(outer);
  }
  const merged = axes.length > 1 ? axes.slice(0, -1) : [{ extent: 1, a: 0, b: 0 }];
  return {
    ...problem,
    batch: merged.map((axis) => axis.extent),
    rows: rows.extent,
    a: { ...a, strides: [...merged.map((axis) => axis.a), rows.a, a.strides[rank + 1]] },
    b: { ...b, strides: [...merged.map((axis) => axis.b), ...b.strides.slice(rank)] },
  };
}
