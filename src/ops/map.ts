import { refuse } from "../base/errors.js";
import type { DType } from "../dtypes/layout.js";
import { broadcastShapes, formatShape, type Shape } from "../graph/layout.js";
import type { Node, Op } from "../graph/node.js";

export interface MapAttrs {
  readonly dtype: DType;
}

export interface MapRecord {
  scalar(a: number, b: number, c: number): number;
  /** For i32, where f64 arithmetic would round instead of wrapping. */
  integer?(a: number, b: number): number;
  /** Given the result's gradient, the inputs, and the result. */
  gradient(g: Node, inputs: readonly Node[], y: Node): readonly (Node | undefined)[];
}

/** The rule of an op that is constant between its jumps. */
export function flat(): undefined[] {
  return [];
}

function commonShape(inputs: readonly Node[]): Shape {
  const shape = broadcastShapes(inputs.map((input) => input.shape));
  if (shape !== undefined) return shape;
  const shapes = inputs.map((input) => formatShape(input.shape)).join(" and ");
  refuse("SHAPE", `shapes ${shapes} do not broadcast: from the last axis back, sizes must be equal or 1`);
}

/** An elementwise primitive. It computes in f32 or wider, and rounds once to its result's dtype. */
export function mapOp(name: string, record: MapRecord): Op<MapAttrs> {
  return {
    name,
    kind: "map",
    infer: (inputs, { dtype }) => ({ dtype, shape: commonShape(inputs) }),
    gradient: (g, node) => record.gradient(g, node.inputs, node),
    reference(out, inputs) {
      const [a, b = a, c = a] = inputs.map((input) => input.broadcastTo(out.shape).read());
      const scalar = (out.dtype === "i32" && record.integer) || record.scalar;
      out.write(a.map((value, i) => scalar(value, b[i], c[i])));
    },
  };
}
