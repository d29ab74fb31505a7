// Functions that make a tensor: from host data, from a constant or a range, or by combining other tensors.
import { checkNumber, checkOptions } from "../base/checks.js";
import { refuse } from "../base/errors.js";
import { describeValue } from "../base/values.js";
import { type DType, isInteger, isQuantized } from "../dtypes/layout.js";
import { formatShape } from "../graph/layout.js";
import { apply, type Node } from "../graph/node.js";
import { cast } from "../ops/cast.js";
import { checkDType, checkShape } from "../ops/checks.js";
import { where as whereNode } from "../ops/elementwise.js";
import { literalOp, table } from "../ops/leaves.js";
import * as rearrange from "../ops/rearrange.js";
import { full as fullNode } from "../ops/views.js";
import { type Converted, type DTypeOf, type HostData, snapshot, toHostBytes } from "./host-tensor.js";
import { build, nodeOf, operandOf, type Tensor } from "./tensor.js";

export type NestedNumbers = readonly (number | NestedNumbers)[];

export interface DTypeOption<D extends DType = DType> {
  readonly dtype?: D;
}

function dtypeOption(options: DTypeOption): DType | undefined {
  const { dtype } = checkOptions(options, ["dtype"]);
  return dtype === undefined ? undefined : checkDType(dtype);
}

function flattenNested(nested: NestedNumbers): HostData {
  const shape: number[] = [];
  let level: readonly unknown[] = [nested];
  for (let first = level[0]; Array.isArray(first) && shape.length <= 8; first = level[0]) {
    shape.push(first.length);
    if (!level.every((item) => Array.isArray(item) && item.length === shape.at(-1))) {
      refuse("SHAPE", `the arrays are ragged: the first ones suggest shape ${formatShape(shape)}, and others differ`);
    }
    level = level.flat();
  }
  return { data: level as number[], shape };
}

/** A tensor with these values, copied now. It is uploaded at each run that uses it, so keep large data in a Variable. */
export function tensor<Values extends NestedNumbers | HostData, D extends DType = DTypeOf<Values>>(
  values: Values,
  options?: DTypeOption<D>,
): Tensor<Converted<NoInfer<D>>>;
export function tensor(values: NestedNumbers | HostData, options: DTypeOption = {}): Tensor {
  return build("tensor", () => {
    const wanted = dtypeOption(options);
    const data = Array.isArray(values) ? flattenNested(values) : values;
    const { dtype, shape, bytes } = toHostBytes("the data", data, wanted);
    return cast(apply(literalOp, [], { dtype, shape, bytes: snapshot(bytes) }), wanted ?? dtype);
  });
}

function fill(name: string, shape: readonly number[], value: number, options: DTypeOption): Tensor {
  return build(name, () => {
    const dtype = dtypeOption(options) ?? "f32";
    if (typeof value !== "number") checkNumber("the value", value);
    if (isInteger(dtype)) toHostBytes("the value", value, dtype);
    return cast(fullNode(checkShape(shape), value, isQuantized(dtype) ? "f32" : dtype), dtype);
  });
}

/** A tensor filled with one value. The default dtype is f32. */
export function full<D extends DType = "f32">(
  shape: readonly number[],
  value: number,
  options: DTypeOption<D> = {},
): Tensor<Converted<NoInfer<D>>> {
  return fill("full", shape, value, options);
}

/** A tensor of zeros. The default dtype is f32. */
export function zeros<D extends DType = "f32">(
  shape: readonly number[],
  options: DTypeOption<D> = {},
): Tensor<Converted<NoInfer<D>>> {
  return fill("zeros", shape, 0, options);
}

/** A tensor of ones. The default dtype is f32. */
export function ones<D extends DType = "f32">(
  shape: readonly number[],
  options: DTypeOption<D> = {},
): Tensor<Converted<NoInfer<D>>> {
  return fill("ones", shape, 1, options);
}

export interface ArangeOptions extends DTypeOption {
  readonly start?: number;
  readonly step?: number;
}

/** `start`, `start + step`, ... up to but not including `end`: i32 if all three are whole numbers, else f32. */
export function arange(end: number, options: ArangeOptions = {}): Tensor {
  return build("arange", () => {
    const { start = 0, step = 1, dtype } = checkOptions(options, ["start", "step", "dtype"]);
    const count = Math.max(0, Math.ceil((end - start) / step));
    if (![start, end, step].every(Number.isFinite) || step === 0 || !(count < 2 ** 31)) {
      refuse("ARGUMENT", `cannot count from ${start} to ${end} in steps of ${step}`);
    }
    const isWhole = [start, end, step].every((value) => value === (value | 0));
    const checked = checkDType(dtype ?? (isWhole ? "i32" : "f32"));
    return table(`arange ${start} ${step}`, checked, [count], (i) => start + i * step);
  });
}

function nodesOf(tensors: readonly Tensor[]): Node[] {
  if (!Array.isArray(tensors)) refuse("ARGUMENT", `needs an array of tensors, not ${describeValue(tensors)}`);
  return tensors.map((each) => nodeOf(each, "each part"));
}

/** `a` where the bool condition holds, and `b` elsewhere. */
export function where(condition: Tensor, a: Tensor | number, b: Tensor | number): Tensor {
  return build("where", () => whereNode(nodeOf(condition, "the condition"), operandOf(a), operandOf(b)));
}

/** Concatenates tensors along an existing axis. */
export function concat(tensors: readonly Tensor[], axis = 0): Tensor {
  return build("concat", () => rearrange.concat(nodesOf(tensors), axis));
}

/** Stacks tensors of one shape along a new axis. */
export function stack(tensors: readonly Tensor[], axis = 0): Tensor {
  return build("stack", () => rearrange.stack(nodesOf(tensors), axis));
}
