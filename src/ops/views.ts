// Views: ops that change only the shape, strides and offset of a tensor, and take no memory or time. Identity views
// carry a name or a rule for the backward pass. Slices are in strided.ts, since their VJP is a scatter.
import { refuse } from "../base/errors.js";
import { show } from "../base/values.js";
import { type DType, elementCount } from "../dtypes/layout.js";
import {
  broadcastStrides,
  broadcastsTo,
  formatShape,
  type Layout,
  reshapeStrides,
  type Shape,
  sameShape,
} from "../graph/layout.js";
import { apply, type Node, type Op } from "../graph/node.js";
import { copy } from "./cast.js";
import { type Axes, checkAxes, checkAxis, checkShape } from "./checks.js";
import { constant } from "./leaves.js";

/** Defines a view that rearranges its input, by its layout rule and its VJP. */
export function viewOp<Attrs>(
  name: string,
  layout: (x: Layout, attrs: Attrs) => Layout,
  gradient: (g: Node, x: Node, attrs: Attrs) => Node,
): Op<Attrs> {
  return {
    name,
    kind: "view",
    rearranges: true,
    infer(inputs, attrs) {
      const { shape, strides, offset } = layout(inputs[0], attrs);
      return { dtype: inputs[0].dtype, shape, strides, offset };
    },
    gradient: (g, node) => [gradient(g, node.inputs[0], node.attrs)],
  };
}

export const reshapeOp: Op<Omit<Layout, "offset">> = viewOp<Omit<Layout, "offset">>(
  "reshape",
  ({ offset }, { shape, strides }) => ({ shape, strides, offset }),
  (g, x) => reshape(g, x.shape),
);

/** A view where the strides allow one, and otherwise a copy. One size may be -1, and is then inferred. */
export function reshape(x: Node, wanted: Shape): Node {
  if (Array.isArray(wanted) && sameShape(x.shape, wanted)) return x;
  const inferred = Array.isArray(wanted) ? wanted.indexOf(-1) : -1;
  const known = checkShape(inferred < 0 ? wanted : wanted.with(inferred, 1));
  const shape = inferred < 0 ? known : known.with(inferred, Math.floor(x.size / elementCount(known)));
  if (elementCount(shape) !== x.size) {
    refuse("SHAPE", `the ${x.size} elements of shape ${formatShape(x.shape)} do not fill shape ${formatShape(wanted)}`);
  }
  if (sameShape(shape, x.shape)) return x;
  const strides = reshapeStrides(x, shape);
  return strides === undefined ? reshape(copy(x), shape) : apply(reshapeOp, [x], { shape, strides });
}

const inversePermutation = (axes: readonly number[]): number[] => axes.map((_, axis) => axes.indexOf(axis));

const permuteOp = viewOp<readonly number[]>(
  "permute",
  ({ shape, strides, offset }, axes) => ({
    shape: axes.map((axis) => shape[axis]),
    strides: axes.map((axis) => strides[axis]),
    offset,
  }),
  (g, _, axes) => permute(g, inversePermutation(axes)),
);

/** Axis `i` of the result is axis `axes[i]` of `x`. */
export function permute(x: Node, axes: readonly number[]): Node {
  const order = checkAxes(axes, x.shape);
  if (axes === undefined || order.length !== x.rank) {
    refuse(
      "SHAPE",
      `the order must list each of the ${x.rank} axes of shape ${formatShape(x.shape)}, not ${show(axes)}`,
    );
  }
  return order.every((axis, i) => axis === i) ? x : apply(permuteOp, [x], order);
}

export function transpose(x: Node, first = -2, second = -1): Node {
  const a = checkAxis(first, x.shape);
  const b = checkAxis(second, x.shape);
  const order = x.shape.map((_, axis) => (axis === a ? b : axis === b ? a : axis));
  return a === b ? x : apply(permuteOp, [x], order);
}

export function moveAxis(x: Node, from: number, to: number): Node {
  const source = checkAxis(from, x.shape);
  const others = [...x.shape.keys()].filter((axis) => axis !== source);
  return permute(x, others.toSpliced(checkAxis(to, x.shape), 0, source));
}

const expandOp: Op<Shape> = {
  name: "expand",
  kind: "view",
  infer: ([x], shape) => ({ dtype: x.dtype, shape, strides: broadcastStrides(x, shape), offset: x.offset }),
  // The backward pass sums any gradient down to its input's shape.
  gradient: (g) => [g],
};

export function expand(x: Node, shape: Shape): Node {
  if (Array.isArray(shape) && sameShape(x.shape, shape)) return x;
  checkShape(shape);
  if (shape.length < x.rank || !broadcastsTo(x.shape, shape)) {
    refuse(
      "SHAPE",
      `shape ${formatShape(x.shape)} does not broadcast to ${formatShape(shape)}: only axes of size 1 can grow`,
    );
  }
  return apply(expandOp, [x], [...shape]);
}

export function full(shape: Shape, value: number, dtype: DType = "f32"): Node {
  return expand(constant(value, dtype), shape);
}

/** `length` indices of one axis, from `start`, `step` apart. */
export interface SliceRange {
  readonly axis: number;
  readonly start: number;
  readonly length: number;
  readonly step: number;
}

export function sliceLayout({ shape, strides, offset }: Layout, { axis, start, length, step }: SliceRange): Layout {
  return {
    shape: shape.with(axis, length),
    strides: strides.with(axis, strides[axis] * step),
    offset: length === 0 ? offset : offset + start * strides[axis],
  };
}

const flipOp = viewOp<number>(
  "flip",
  (x, axis) => sliceLayout(x, { axis, start: x.shape[axis] - 1, length: x.shape[axis], step: -1 }),
  (g, _, axis) => flip(g, axis),
);

export function flip(x: Node, axes: Axes): Node {
  return checkAxes(axes, x.shape).reduce((flipped: Node, axis) => apply(flipOp, [flipped], axis), x);
}

export function unsqueeze(x: Node, axis: number): Node {
  return reshape(x, x.shape.toSpliced(checkAxis(axis, x.shape, x.rank + 1), 0, 1));
}

/** Drops these axes, which must have size 1. The default is every axis of size 1. */
export function squeeze(x: Node, axes?: Axes): Node {
  const dropped = checkAxes(axes, x.shape).filter((axis) => axes !== undefined || x.shape[axis] === 1);
  const wide = dropped.find((axis) => x.shape[axis] !== 1);
  if (wide !== undefined) refuse("SHAPE", `axis ${wide} of shape ${formatShape(x.shape)} does not have size 1`);
  const shape = x.shape.filter((_, axis) => !dropped.includes(axis));
  return reshape(x, shape);
}

/** Merges the axes from `first` to `last`, both included. */
export function flatten(x: Node, first = 0, last = -1): Node {
  if (x.rank === 0) return reshape(x, [1]);
  const [from, to] = [checkAxis(first, x.shape), checkAxis(last, x.shape)];
  if (from > to) refuse("SHAPE", `axis ${first} comes after axis ${last} in shape ${formatShape(x.shape)}`);
  return reshape(x, x.shape.toSpliced(from, to - from + 1, elementCount(x.shape.slice(from, to + 1))));
}

/** An identity view of the first input. These ops differ only in their VJP and their attributes. */
function identityOp<Attrs>(name: string, gradient: Op<Attrs>["gradient"]): Op<Attrs> {
  return { name, kind: "view", infer: ([x]) => x, gradient };
}

export const stopGradientOp: Op<undefined> = identityOp("stopGradient", () => []);
export const stopGradient = (x: Node): Node => apply(stopGradientOp, [x]);

export const nameOp: Op<string | undefined> = identityOp("named", (g) => [g]);
/** A new node for the same value. Its gradient counts only the uses of the new node. */
export const alias = (x: Node, name?: string): Node => apply(nameOp, [x], name);

/** A vector-Jacobian product: the gradient of each input, from the gradient `g` of the result `y`. */
export type Vjp = (g: Node, y: Node) => readonly (Node | undefined)[];

export const withGradientOp: Op<Vjp> = identityOp<Vjp>("withGradient", (g, node) => [
  undefined,
  ...node.attrs(g, node),
]);

/** A custom VJP: the backward pass skips the nodes behind `value`, and `rule` gives the gradients of `inputs`. */
export function withGradient(value: Node, inputs: readonly Node[], rule: Vjp): Node {
  return apply(withGradientOp, [value, ...inputs], rule);
}

/** Each input's gradient, from the gradients of several results. Undefined means zero. */
export type JointVjp = (gradients: readonly (Node | undefined)[]) => readonly (Node | undefined)[];

/** Holds a joint VJP and its inputs. Its value is of no use. */
export const jointOp: Op<JointVjp> = identityOp("joint", undefined);
/** The result with this index, of the joint node that is its second input. */
export const jointResultOp: Op<number> = identityOp("jointResult", undefined);

/** `withGradient` for several values. The backward pass calls `rule` once, when it has the gradients of them all. */
export function withJointGradient(values: readonly Node[], inputs: readonly Node[], rule: JointVjp): Node[] {
  const joint = apply(jointOp, [constant(0), ...inputs], rule);
  return values.map((value, index) => apply(jointResultOp, [value, joint], index));
}
