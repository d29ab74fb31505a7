// Tensor: the public, immutable handle to a node. Each method checks its arguments and calls the op in ops/.
import { checkChoice, checkInteger, checkNoSurplus, checkNumber, checkOptions } from "../base/checks.js";
import { GgmlError, refuse } from "../base/errors.js";
import { describeValue } from "../base/values.js";
import type { DType } from "../dtypes/layout.js";
import { formatShape } from "../graph/layout.js";
import { asOp, type Node } from "../graph/node.js";
import * as activations from "../ops/activations.js";
import { cast, contiguous, type Operand } from "../ops/cast.js";
import { checkDType, checkRankLimit } from "../ops/checks.js";
import * as elementwise from "../ops/elementwise.js";
import * as indexing from "../ops/indexing.js";
import { linear, matmul } from "../ops/matmul.js";
import * as rearrange from "../ops/rearrange.js";
import * as reduce from "../ops/reduce.js";
import * as scatter from "../ops/scatter.js";
import * as softmax from "../ops/softmax.js";
import * as sort from "../ops/sort.js";
import * as statistics from "../ops/statistics.js";
import * as strided from "../ops/strided.js";
import * as views from "../ops/views.js";
import { type Converted, isHostData } from "./host-tensor.js";

/** One axis or several. Negative axes count from the last. */
export type Axes = number | readonly number[];

export interface ReduceOptions {
  /** Keeps each reduced axis, with size 1. */
  readonly keepDims?: boolean;
}

export interface SortOptions {
  readonly descending?: boolean;
}

/** Sorted values, and the index that each had along the axis. */
export interface Sorted {
  readonly values: Tensor;
  readonly indices: Tensor<"i32">;
}

export interface PadOptions {
  readonly mode?: "constant" | "reflect" | "replicate" | "circular";
  /** For the constant mode: 0 by default. */
  readonly value?: number;
}

/** @internal Builds the tensor of a public op. Errors, profiles and drawings of its nodes use `name`. */
export function build(name: string, make: () => Node): Tensor {
  return asOp(name, () => {
    const node = make();
    checkRankLimit(node.shape);
    return new Tensor(node);
  });
}

/** @internal `build` for an op with fewer arguments than PyTorch's. An overload hides the surplus from the types. */
export function buildStrict(name: string, surplus: readonly unknown[], advice: string, make: () => Node): Tensor {
  return build(name, () => {
    checkNoSurplus(surplus, advice);
    return make();
  });
}

/** @internal */
export const PLAIN_ARRAY_HINT =
  "run() makes a Tensor of each number in a plain array, so give it a typed array or { data, shape }";

function hintFor(value: unknown): string {
  if (value instanceof Promise) return "; is an await missing?";
  if (typeof value !== "object" || value === null) return "";
  let first: unknown = value;
  for (let depth = 0; depth < 8 && Array.isArray(first); depth++) [first] = first;
  if (first instanceof Tensor) return first.rank === 0 ? `; ${PLAIN_ARRAY_HINT}` : "; join tensors with stack()";
  return Array.isArray(value) || isHostData(value) ? "; pass data to run(), or wrap it in tensor()" : "";
}

/** @internal */
export function nodeOf(value: unknown, role = "the operand"): Node {
  if (value instanceof Tensor) return value.node;
  refuse("ARGUMENT", `${role} must be a Tensor, not ${describeValue(value)}${hintFor(value)}`);
}

/** @internal */
export function optionalNodeOf(value: Tensor | undefined, role: string): Node | undefined {
  return value === undefined ? undefined : nodeOf(value, role);
}

/** @internal */
export function operandOf(value: Tensor | number): Operand {
  return typeof value === "number" ? value : nodeOf(value);
}

const keepDimsOption = (options: ReduceOptions): boolean => checkOptions(options, ["keepDims"]).keepDims ?? false;
const descendingOption = (options: SortOptions): boolean => checkOptions(options, ["descending"]).descending ?? false;

function varianceOptions(options: ReduceOptions & { correction?: number }): [keepDims: boolean, correction: number] {
  const { keepDims = false, correction = 1 } = checkOptions(options, ["keepDims", "correction"]);
  return [keepDims, correction];
}

const sorted = ({ values, indices }: sort.SortResult): Sorted => ({
  values: new Tensor(values),
  indices: new Tensor(indices),
});

/**
 * A value in a graph. It is immutable and holds no data: a program's `run`, or `device.evaluate`, computes it.
 * Names mean what they mean in PyTorch. Operands broadcast, and any op takes any view.
 * `D` is its dtype where an op fixes that, as `to` and `argmax` do, and gives its result the right array type.
 */
export class Tensor<D extends DType = DType> {
  readonly #node: Node;
  /** @internal For a gradient: whether the loss uses its parameter. It is one bool where only a run can tell. */
  readonly isUsed: Tensor | boolean;

  /** @internal */
  constructor(node: Node, isUsed: Tensor | boolean = true) {
    if (node?.storage === undefined)
      refuse("USAGE", "make a tensor with tensor(), zeros() or device.variable(), not with new");
    this.#node = node;
    this.isUsed = isUsed;
  }

  /** @internal */
  get node(): Node {
    return this.#node;
  }

  /** A type-level brand. Methods are bivariant, so `Tensor` fits `Tensor<"f32">`, but `Tensor<"i32">` does not. */
  protected hasDType?(dtype: D): void;

  get dtype(): DType {
    return this.#node.dtype;
  }
  /** Outermost axis first. */
  get shape(): readonly number[] {
    return [...this.#node.shape];
  }
  get rank(): number {
    return this.#node.rank;
  }
  /** The number of elements. */
  get size(): number {
    return this.#node.size;
  }
  get name(): string | undefined {
    return this.#node.is(views.nameOp) ? this.#node.attrs : undefined;
  }

  /** The same value under a name, by which `Program.capture` returns it. */
  named(name: string): Tensor<D> {
    return build("named", () =>
      views.alias(this.node, typeof name === "string" ? name : refuse("ARGUMENT", "the name must be a string")),
    );
  }
  /** Converts to another dtype. Floats become integers by truncation. */
  to<To extends DType>(dtype: To): Tensor<Converted<To>> {
    return build("to", () => cast(this.node, checkDType(dtype)));
  }

  // Arithmetic

  add(other: Tensor | number): Tensor;
  add(other: Tensor | number, ...surplus: unknown[]): Tensor {
    return buildStrict("add", surplus, "scale the operand with mul", () =>
      elementwise.add(this.node, operandOf(other)),
    );
  }
  sub(other: Tensor | number): Tensor;
  sub(other: Tensor | number, ...surplus: unknown[]): Tensor {
    return buildStrict("sub", surplus, "scale the operand with mul", () =>
      elementwise.sub(this.node, operandOf(other)),
    );
  }
  mul(other: Tensor | number): Tensor {
    return build("mul", () => elementwise.mul(this.node, operandOf(other)));
  }
  /** True division: integers give f32. */
  div(other: Tensor | number): Tensor;
  div(other: Tensor | number, ...surplus: unknown[]): Tensor {
    return buildStrict("div", surplus, "to round the quotient, use floorDivide or trunc", () =>
      elementwise.div(this.node, operandOf(other)),
    );
  }
  /** Rounds the quotient down. Integers stay integers, and give 0 where the divisor is 0. */
  floorDivide(other: Tensor | number): Tensor {
    return build("floorDivide", () => elementwise.floorDivide(this.node, operandOf(other)));
  }
  /** The remainder of `floorDivide`, which has the divisor's sign. */
  remainder(other: Tensor | number): Tensor {
    return build("remainder", () => elementwise.remainder(this.node, operandOf(other)));
  }
  /** The result is floating-point. */
  pow(other: Tensor | number): Tensor {
    return build("pow", () => elementwise.pow(this.node, operandOf(other)));
  }
  maximum(other: Tensor | number): Tensor {
    return build("maximum", () => elementwise.maximum(this.node, operandOf(other)));
  }
  minimum(other: Tensor | number): Tensor {
    return build("minimum", () => elementwise.minimum(this.node, operandOf(other)));
  }
  neg(): Tensor {
    return build("neg", () => elementwise.neg(this.node));
  }
  abs(): Tensor {
    return build("abs", () => elementwise.abs(this.node));
  }
  sign(): Tensor {
    return build("sign", () => elementwise.sign(this.node));
  }
  square(): Tensor {
    return build("square", () => elementwise.square(this.node));
  }
  clamp(bounds: { readonly min?: Tensor | number; readonly max?: Tensor | number }): Tensor {
    return build("clamp", () => {
      const { min, max } = checkOptions(bounds, ["min", "max"]);
      const [low, high] = [min, max].map((bound) => (bound === undefined ? bound : operandOf(bound)));
      return elementwise.clamp(this.node, low, high);
    });
  }
  reciprocal(): Tensor {
    return build("reciprocal", () => elementwise.reciprocal(this.node));
  }
  sqrt(): Tensor {
    return build("sqrt", () => elementwise.sqrt(this.node));
  }
  rsqrt(): Tensor {
    return build("rsqrt", () => elementwise.rsqrt(this.node));
  }
  exp(): Tensor {
    return build("exp", () => elementwise.exp(this.node));
  }
  expm1(): Tensor {
    return build("expm1", () => elementwise.expm1(this.node));
  }
  log(): Tensor {
    return build("log", () => elementwise.log(this.node));
  }
  log1p(): Tensor {
    return build("log1p", () => elementwise.log1p(this.node));
  }
  log2(): Tensor {
    return build("log2", () => elementwise.log2(this.node));
  }
  log10(): Tensor {
    return build("log10", () => elementwise.log10(this.node));
  }
  sin(): Tensor {
    return build("sin", () => elementwise.sin(this.node));
  }
  cos(): Tensor {
    return build("cos", () => elementwise.cos(this.node));
  }
  /** The angle of the point whose y is this tensor, from -π to π. */
  atan2(x: Tensor | number): Tensor {
    return build("atan2", () => elementwise.atan2(this.node, operandOf(x)));
  }
  tanh(): Tensor {
    return build("tanh", () => elementwise.tanh(this.node));
  }
  erf(): Tensor {
    return build("erf", () => elementwise.erf(this.node));
  }
  floor(): Tensor {
    return build("floor", () => elementwise.floor(this.node));
  }
  ceil(): Tensor {
    return build("ceil", () => elementwise.ceil(this.node));
  }
  trunc(): Tensor {
    return build("trunc", () => elementwise.trunc(this.node));
  }
  /** Rounds half to even. */
  round(): Tensor;
  round(...surplus: unknown[]): Tensor {
    return buildStrict("round", surplus, "for decimals, scale before and after", () => elementwise.round(this.node));
  }

  // Activations

  relu(): Tensor {
    return build("relu", () => activations.relu(this.node));
  }
  leakyRelu(negativeSlope = 0.01): Tensor {
    return build("leakyRelu", () => activations.leakyRelu(this.node, checkNumber("the slope", negativeSlope)));
  }
  elu(alpha = 1): Tensor {
    return build("elu", () => activations.elu(this.node, checkNumber("alpha", alpha)));
  }
  softplus(): Tensor;
  softplus(...surplus: unknown[]): Tensor {
    return buildStrict("softplus", surplus, "for a beta, scale before and after", () =>
      activations.softplus(this.node),
    );
  }
  hardsigmoid(): Tensor {
    return build("hardsigmoid", () => activations.hardsigmoid(this.node));
  }
  hardswish(): Tensor {
    return build("hardswish", () => activations.hardswish(this.node));
  }
  sigmoid(): Tensor {
    return build("sigmoid", () => activations.sigmoid(this.node));
  }
  silu(): Tensor {
    return build("silu", () => activations.silu(this.node));
  }
  gelu(options: { readonly approximate?: "none" | "tanh" } = {}): Tensor {
    return build("gelu", () => {
      const { approximate = "none" } = checkOptions(options, ["approximate"]);
      const isExact = checkChoice("approximate", approximate, ["none", "tanh"]) === "none";
      return isExact ? activations.gelu(this.node) : activations.geluTanh(this.node);
    });
  }
  /** A row that is all -Infinity gives zeros. */
  softmax(axis?: number): Tensor;
  softmax(axis = -1, ...surplus: unknown[]): Tensor {
    return buildStrict("softmax", surplus, "convert with to", () => softmax.softmax(this.node, axis));
  }
  logSoftmax(axis?: number): Tensor;
  logSoftmax(axis = -1, ...surplus: unknown[]): Tensor {
    return buildStrict("logSoftmax", surplus, "convert with to", () => softmax.logSoftmax(this.node, axis));
  }

  // Comparisons and logic, which give bool

  eq(other: Tensor | number): Tensor<"bool"> {
    return build("eq", () => elementwise.eq(this.node, operandOf(other)));
  }
  ne(other: Tensor | number): Tensor<"bool"> {
    return build("ne", () => elementwise.ne(this.node, operandOf(other)));
  }
  lt(other: Tensor | number): Tensor<"bool"> {
    return build("lt", () => elementwise.lt(this.node, operandOf(other)));
  }
  le(other: Tensor | number): Tensor<"bool"> {
    return build("le", () => elementwise.le(this.node, operandOf(other)));
  }
  gt(other: Tensor | number): Tensor<"bool"> {
    return build("gt", () => elementwise.gt(this.node, operandOf(other)));
  }
  ge(other: Tensor | number): Tensor<"bool"> {
    return build("ge", () => elementwise.ge(this.node, operandOf(other)));
  }
  isNaN(): Tensor<"bool"> {
    return build("isNaN", () => elementwise.isNotANumber(this.node));
  }
  isFinite(): Tensor<"bool"> {
    return build("isFinite", () => elementwise.isFiniteNumber(this.node));
  }
  logicalNot(): Tensor<"bool"> {
    return build("logicalNot", () => elementwise.logicalNot(this.node));
  }
  logicalAnd(other: Tensor): Tensor<"bool"> {
    return build("logicalAnd", () => elementwise.logicalAnd(this.node, nodeOf(other)));
  }
  logicalOr(other: Tensor): Tensor<"bool"> {
    return build("logicalOr", () => elementwise.logicalOr(this.node, nodeOf(other)));
  }
  logicalXor(other: Tensor): Tensor<"bool"> {
    return build("logicalXor", () => elementwise.logicalXor(this.node, nodeOf(other)));
  }

  // Reductions, over all axes unless some are given

  sum(axes?: Axes, options: ReduceOptions = {}): Tensor {
    return build("sum", () => reduce.sum(this.node, axes, keepDimsOption(options)));
  }
  prod(axes?: Axes, options: ReduceOptions = {}): Tensor {
    return build("prod", () => reduce.prod(this.node, axes, keepDimsOption(options)));
  }
  mean(axes?: Axes, options: ReduceOptions = {}): Tensor {
    return build("mean", () => reduce.mean(this.node, axes, keepDimsOption(options)));
  }
  max(axes?: Axes, options: ReduceOptions = {}): Tensor {
    return build("max", () => reduce.max(this.node, axes, keepDimsOption(options)));
  }
  min(axes?: Axes, options: ReduceOptions = {}): Tensor {
    return build("min", () => reduce.min(this.node, axes, keepDimsOption(options)));
  }
  /** The variance. The divisor is the count minus `correction`, which is 1 by default. */
  var(axes?: Axes, options: ReduceOptions & { readonly correction?: number } = {}): Tensor {
    return build("var", () => reduce.variance(this.node, axes, ...varianceOptions(options)));
  }
  /** The square root of `var`. */
  std(axes?: Axes, options: ReduceOptions & { readonly correction?: number } = {}): Tensor {
    return build("std", () => statistics.standardDeviation(this.node, axes, ...varianceOptions(options)));
  }
  /** The p-norm of the elements as one vector. `p` may be any number: 0 counts non-zeros, and Infinity is the peak. */
  norm(p = 2, axes?: Axes, options: ReduceOptions = {}): Tensor {
    return build("norm", () => statistics.vectorNorm(this.node, p, axes, keepDimsOption(options)));
  }
  /** Whether any element is not zero. */
  any(axes?: Axes, options: ReduceOptions = {}): Tensor<"bool"> {
    return build("any", () => statistics.any(this.node, axes, keepDimsOption(options)));
  }
  /** Whether no element is zero. */
  all(axes?: Axes, options: ReduceOptions = {}): Tensor<"bool"> {
    return build("all", () => statistics.all(this.node, axes, keepDimsOption(options)));
  }
  logsumexp(axes?: Axes, options: ReduceOptions = {}): Tensor {
    return build("logsumexp", () => softmax.logsumexp(this.node, axes, keepDimsOption(options)));
  }
  /** Running sums along an axis. */
  cumsum(axis: number): Tensor;
  cumsum(axis: number, ...surplus: unknown[]): Tensor {
    return buildStrict("cumsum", surplus, "convert with to", () => reduce.cumsum(this.node, axis));
  }

  // Sorting. Indices are i32, and sorts are stable.

  /** The index of the first maximum, or of the first NaN. Without an axis, it indexes the flattened tensor. */
  argmax(axis?: number, options: ReduceOptions = {}): Tensor<"i32"> {
    return build("argmax", () => sort.argmax(this.node, axis, keepDimsOption(options)));
  }
  argmin(axis?: number, options: ReduceOptions = {}): Tensor<"i32"> {
    return build("argmin", () => sort.argmin(this.node, axis, keepDimsOption(options)));
  }
  /** NaN sorts as the largest value. */
  argsort(axis = -1, options: SortOptions = {}): Tensor<"i32"> {
    return build("argsort", () => sort.argsort(this.node, axis, descendingOption(options)));
  }
  sort(axis = -1, options: SortOptions = {}): Sorted {
    return asOp("sort", () => sorted(sort.sort(this.node, axis, descendingOption(options))));
  }
  /** The `k` largest elements, largest first; or the smallest, smallest first. */
  topk(k: number, axis = -1, options: { readonly largest?: boolean } = {}): Sorted {
    return asOp("topk", () => {
      const { largest = true } = checkOptions(options, ["largest"]);
      return sorted(sort.sort(this.node, axis, largest, checkInteger("k", k, 0)));
    });
  }

  // Views

  /** One size may be -1, and is then inferred. */
  reshape(shape: readonly number[]): Tensor<D> {
    return build("reshape", () => views.reshape(this.node, shape));
  }
  /** Merges the axes from `first` to `last`, both included. */
  flatten(first = 0, last = -1): Tensor<D> {
    return build("flatten", () => views.flatten(this.node, first, last));
  }
  squeeze(axes?: Axes): Tensor<D>;
  squeeze(axes?: Axes, ...surplus: unknown[]): Tensor<D> {
    return buildStrict("squeeze", surplus, "put the axes in one array", () => views.squeeze(this.node, axes));
  }
  unsqueeze(axis: number): Tensor<D> {
    return build("unsqueeze", () => views.unsqueeze(this.node, axis));
  }
  /** Axis `i` of the result is axis `axes[i]` of this tensor. */
  permute(axes: readonly number[]): Tensor<D> {
    return build("permute", () => views.permute(this.node, axes));
  }
  /** Swaps two axes: by default, the last two. */
  transpose(first = -2, second = -1): Tensor<D> {
    return build("transpose", () => views.transpose(this.node, first, second));
  }
  /** Broadcasts to a shape. */
  expand(shape: readonly number[]): Tensor<D> {
    return build("expand", () => views.expand(this.node, shape));
  }
  /** Python's `start:end:step` on one axis: negative bounds count from the end, and bounds are clamped. */
  slice(axis: number, start?: number, end?: number, step?: number): Tensor<D> {
    return build("slice", () => strided.slice(this.node, axis, start, end, step));
  }
  /**
   * `length` elements of an axis, from a start that counts from the end if it is negative. A tensor as the start is
   * read at run time, and the slice is then a copy. Unlike in `slice`, a range that does not fit is an error.
   */
  narrow(axis: number, start: Tensor | number, length: number): Tensor {
    return build("narrow", () => scatter.narrow(this.node, axis, operandOf(start), length));
  }
  /** The elements at one index of an axis, with that axis removed. */
  select(axis: number, index: number): Tensor<D> {
    return build("select", () => strided.select(this.node, axis, index));
  }
  flip(axes: Axes): Tensor<D>;
  flip(axes: Axes, ...surplus: unknown[]): Tensor<D> {
    return buildStrict("flip", surplus, "put the axes in one array", () => views.flip(this.node, axes));
  }
  /** Splits into views of the given sizes. Given one size, all have it but the last, which may be shorter. */
  split(sizes: number | readonly number[], axis = 0): Tensor[] {
    return asOp("split", () => rearrange.split(this.node, sizes, axis).map((part) => new Tensor(part)));
  }
  /** A view of each index of an axis, with that axis removed: the inverse of `stack`. */
  unbind(axis = 0): Tensor[] {
    return asOp("unbind", () => rearrange.unbind(this.node, axis).map((part) => new Tensor(part)));
  }
  /** Any view. Strides and offset index this tensor's elements in row-major order. The view's elements may overlap. */
  asStrided(shape: readonly number[], strides: readonly number[], offset = 0): Tensor {
    return build("asStrided", () => strided.asStrided(this.node, { shape, strides, offset }));
  }
  /** A contiguous copy, unless this is contiguous. No op needs one, but it can pay if a strided view is read often. */
  contiguous(): Tensor<D> {
    return build("contiguous", () => contiguous(this.node));
  }

  // Rearranging

  /** Tiles this tensor `counts[i]` times along axis `i`. Extra counts add leading axes. */
  repeat(counts: readonly number[]): Tensor {
    return build("repeat", () => rearrange.repeat(this.node, counts));
  }
  /** Shifts elements circularly, towards the end. Without axes, the flattened tensor is rolled. */
  roll(shifts: number | readonly number[], axes?: Axes): Tensor {
    return build("roll", () => rearrange.roll(this.node, shifts, axes));
  }
  /** The amounts go before and after the last axis, then the one before, and so on. Negative constant padding crops. */
  pad(amounts: readonly number[], options: PadOptions = {}): Tensor {
    return build("pad", () => {
      const { mode = "constant", value } = checkOptions(options, ["mode", "value"]);
      return rearrange.pad(this.node, amounts, mode, value);
    });
  }
  /** The lower triangle of each matrix, with zeros above. Diagonal 0 is the main one, and 1 is just above it. */
  tril(diagonal = 0): Tensor {
    return build("tril", () => rearrange.tril(this.node, diagonal));
  }
  /** The upper triangle of each matrix, with zeros below. */
  triu(diagonal = 0): Tensor {
    return build("triu", () => rearrange.triu(this.node, diagonal));
  }
  /** A matrix with this vector on a diagonal, or a diagonal of this matrix. */
  diag(diagonal = 0): Tensor {
    return build("diag", () => rearrange.diag(this.node, diagonal));
  }
  /** This tensor with `slice(axis, start, end, step)` replaced by `values`, which are broadcast and converted. */
  sliceScatter(values: Tensor, axis: number, start?: number, end?: number, step?: number): Tensor {
    return build("sliceScatter", () =>
      rearrange.sliceScatter(this.node, nodeOf(values, "the values"), axis, start, end, step),
    );
  }
  /** Like `sliceScatter`, for `narrow(axis, start, length)`. The length defaults to that of the values. */
  narrowScatter(values: Tensor, axis: number, start: Tensor | number, length?: number): Tensor {
    return build("narrowScatter", () =>
      scatter.narrowScatter(this.node, nodeOf(values, "the values"), axis, operandOf(start), length),
    );
  }
  /** Like `sliceScatter`, for the view `asStrided(shape, strides, offset)`, whose elements must not overlap. */
  asStridedScatter(values: Tensor, shape: readonly number[], strides: readonly number[], offset = 0): Tensor {
    return build("asStridedScatter", () =>
      strided.asStridedScatter(this.node, nodeOf(values, "the values"), { shape, strides, offset }),
    );
  }

  // Matrix multiplication, which gives f32

  matmul(other: Tensor): Tensor {
    return build("matmul", () => matmul(this.node, nodeOf(other)));
  }
  /** `x` times the transpose of a weight of shape `[outputs, inputs]`: ggml's `mul_mat(weight, x)`. */
  linear(weight: Tensor, bias?: Tensor): Tensor {
    return build("linear", () => linear(this.node, nodeOf(weight, "the weight"), optionalNodeOf(bias, "the bias")));
  }

  // Indexing by tensors. An index out of range rejects the run.

  /**
   * Gathers rows of `[...batch, rows, width]` at indices `[...batch, count]`. A matrix takes indices of any shape, as
   * an embedding does. Floats come as f32.
   */
  getRows(indices: Tensor): Tensor {
    return build("getRows", () => indexing.getRows(this.node, nodeOf(indices, "the indices")));
  }
  /** This tensor with the rows at `indices` replaced. Where an index repeats, its last value wins. */
  withRows(indices: Tensor, values: Tensor): Tensor {
    return build("withRows", () =>
      indexing.setRows(this.node, nodeOf(indices, "the indices"), nodeOf(values, "the values")),
    );
  }
  /** This tensor with the values added to the rows at `indices`: a scatter-add. */
  withRowsAdded(indices: Tensor, values: Tensor): Tensor {
    return build("withRowsAdded", () =>
      indexing.addRows(this.node, nodeOf(indices, "the indices"), nodeOf(values, "the values")),
    );
  }
  /** `out[i][j] = x[i][indices[i][j]]` for axis 1, and likewise for the others. */
  gather(axis: number, indices: Tensor): Tensor {
    return build("gather", () => indexing.gather(this.node, axis, nodeOf(indices, "the indices")));
  }
  /** The slices of one axis at a vector of indices. */
  indexSelect(axis: number, indices: Tensor): Tensor {
    return build("indexSelect", () => scatter.indexSelect(this.node, axis, nodeOf(indices, "the indices")));
  }
  /** This tensor with `x[i][indices[i][j]] = values[i][j]` for axis 1. Where an index repeats, its last value wins. */
  scatter(axis: number, indices: Tensor, values: Tensor | number): Tensor;
  scatter(axis: number, indices: Tensor, values: Tensor | number, ...surplus: unknown[]): Tensor {
    return buildStrict("scatter", surplus, "to add the values, use scatterAdd", () =>
      scatter.scatter(this.node, axis, nodeOf(indices, "the indices"), operandOf(values)),
    );
  }
  /** This tensor with `x[i][indices[i][j]] += values[i][j]` for axis 1, and likewise for the others. */
  scatterAdd(axis: number, indices: Tensor, values: Tensor | number): Tensor {
    return build("scatterAdd", () =>
      scatter.scatterAdd(this.node, axis, nodeOf(indices, "the indices"), operandOf(values)),
    );
  }
  /** The one-hot encoding of these integers, along a new last axis. */
  oneHot(classes: number): Tensor<"i32"> {
    return build("oneHot", () => indexing.oneHot(this.node, classes));
  }

  toString(): string {
    return `${this.constructor.name}(${this.name === undefined ? "" : `"${this.name}", `}${this.dtype} ${formatShape(this.shape)})`;
  }

  /** @internal JavaScript has no operator overloading, and `t * 2` would quietly be NaN. */
  [Symbol.toPrimitive](hint: string): string {
    if (hint === "string") return this.toString();
    const advice = "use methods such as t.mul(2) and t.gt(0), and device.evaluate(t) to get its values";
    throw new GgmlError(
      "USAGE",
      `${this.toString()} holds no data, so JavaScript's operators do not work on it: ${advice}`,
    );
  }

  /** @internal */
  [Symbol.for("nodejs.util.inspect.custom")](): string {
    return this.toString();
  }
}
