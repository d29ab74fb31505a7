// The elementwise primitives as vector code, under the names of their op records, and the conversions between dtypes.
// In a vector, floats are f32, integers are i32, and booleans are masks.
import {
  type Access,
  type Address,
  type Arithmetic,
  type Comparison,
  type Emitter,
  type Floats,
  type Ints,
  isFloatElement,
  type LaneOps,
  type Vector,
} from "../language/emitter.js";
import * as math from "../math.js";
import type { LaneType, ReduceKind } from "./problem.js";

const SIGN_BIT = -0x80000000;

interface ElementwiseOp {
  /** Roughly its number of instructions. */
  readonly cost: number;
  emit(k: Arithmetic, inputs: readonly Vector[], inputTypes: readonly LaneType[], dtype: LaneType): Vector;
}

function onFloats(cost: number, emit: (k: Arithmetic, x: Floats, y: Floats) => Floats): ElementwiseOp {
  return { cost, emit: (k, [x, y]) => emit(k, x as Floats, y as Floats) };
}

function arithmetic(name: "add" | "sub" | "mul"): ElementwiseOp {
  return { cost: 1, emit: (k, [a, b]) => opsFor(k, a)[name](a, b) };
}

function comparison(name: Comparison): ElementwiseOp {
  return {
    cost: 1,
    emit(k, inputs, [dtype]) {
      const [a, b] = inputs.map((input) => (dtype === "bool" ? convertValue(k, input, dtype, "i32") : input));
      return opsFor(k, a).compare(a, name, b);
    },
  };
}

function onInts(cost: number, emit: (k: Arithmetic, x: Ints, y: Ints) => Vector): ElementwiseOp {
  return { cost, emit: (k, [x, y]) => emit(k, x as Ints, y as Ints) };
}

/** One op for each shift count from 1 to 31. */
function shifts(
  name: string,
  cost: number,
  emit: (k: Arithmetic, x: Ints, by: number) => Ints,
): Record<string, ElementwiseOp> {
  const distances = Array.from({ length: 31 }, (_, i) => i + 1);
  return Object.fromEntries(distances.map((by) => [`${name}${by}`, onInts(cost, (k, x) => emit(k, x, by))]));
}

export const ELEMENTWISE_OPS: Readonly<Record<string, ElementwiseOp>> = {
  copy: { cost: 0, emit: (k, [x], [from], to) => convertValue(k, x, from, to) },
  add: arithmetic("add"),
  sub: arithmetic("sub"),
  mul: arithmetic("mul"),
  div: onFloats(10, (k, a, b) => k.f32.div(a, b)),
  neg: {
    cost: 1,
    emit: (k, [x]) => (x.kind === "floats" ? k.f32.fromBits(k.i32.xor(k.i32.bitsOf(x), SIGN_BIT)) : k.i32.sub(0, x)),
  },
  abs: { cost: 1, emit: (k, [x]) => opsFor(k, x).abs(x) },
  maximum: { cost: 4, emit: (k, [a, b]) => minOrMax(k, "max", a, b) },
  minimum: { cost: 4, emit: (k, [a, b]) => minOrMax(k, "min", a, b) },
  eq: comparison("eq"),
  ne: comparison("ne"),
  lt: comparison("lt"),
  le: comparison("le"),
  where: { cost: 2, emit: (k, [mask, a, b]) => opsFor(k, a).select(mask as Ints, a, b) },
  xor: onInts(1, (k, a, b) => k.i32.xor(a, b)),
  ...shifts("shiftRight", 1, (k, x, by) => k.i32.shiftRight(x, by)),
  ...shifts("rotateLeft", 3, (k, x, by) => k.i32.or(k.i32.shiftLeft(x, by), k.i32.shiftRight(x, 32 - by))),
  bitsOfFloat: { cost: 0, emit: (k, [x]) => k.i32.bitsOf(x as Floats) },
  floatOfBits: onInts(0, (k, x) => k.f32.fromBits(x)),
  sqrt: onFloats(12, (k, x) => k.f32.sqrt(x)),
  floor: onFloats(2, (k, x) => k.f32.round(x, "down")),
  ceil: onFloats(2, (k, x) => k.f32.round(x, "up")),
  trunc: onFloats(2, (k, x) => k.f32.round(x, "zero")),
  round: onFloats(2, (k, x) => k.f32.round(x, "even")),
  exp: onFloats(18, math.exp),
  sigmoidDivisor: onFloats(14, math.sigmoidDivisor),
  expm1: onFloats(25, math.expm1),
  log: onFloats(35, math.log),
  log1p: onFloats(45, math.log1p),
  log2: onFloats(37, math.log2),
  log10: onFloats(37, math.log10),
  atan2: onFloats(45, math.atan2),
  sin: onFloats(40, math.sin),
  cos: onFloats(40, math.cos),
  tanh: onFloats(40, math.tanh),
  tanhSlope: onFloats(3, (k, y) => k.f32.mul(k.f32.sub(1, y), k.f32.add(y, 1))),
  logistic: onFloats(24, (k, x) => k.f32.div(1, math.sigmoidDivisor(k, x))),
  logisticSlope: onFloats(2, (k, y) => k.f32.mul(k.f32.sub(1, y), y)),
  erf: onFloats(45, math.erf),
  pow: onFloats(110, math.pow),
};

/** The operations for this kind of vector. */
export function opsFor(
  k: Arithmetic,
  value: Vector,
): Omit<LaneOps<Vector, never>, "load" | "broadcast" | "store" | "swapLanes"> {
  return value.kind === "floats" ? k.f32 : k.i32;
}

export function identityOf(reduction: ReduceKind, isFloat: boolean): number {
  if (reduction === "sum") return 0;
  if (reduction === "prod") return 1;
  if (isFloat) return reduction === "max" ? Number.NEGATIVE_INFINITY : Number.POSITIVE_INFINITY;
  return reduction === "max" ? -(2 ** 31) : 2 ** 31 - 1;
}

export function combine(k: Arithmetic, reduction: ReduceKind, a: Vector, b: Vector): Vector {
  if (reduction === "prod") return opsFor(k, a).mul(a, b);
  return reduction === "sum" ? opsFor(k, a).add(a, b) : minOrMax(k, reduction, a, b);
}

/** Propagates a NaN from either side. */
function minOrMax(k: Arithmetic, which: "min" | "max", a: Vector, b: Vector): Vector {
  const result = opsFor(k, a)[which](a, b);
  return a.kind === "floats" ? k.f32.select(k.f32.compare(a, "ne", a), a, result as Floats) : result;
}

/** Without `access`, broadcasts one element. */
export function loadValue(k: Emitter, dtype: LaneType, address: Address, access: Access | undefined): Vector {
  if (isFloatElement(dtype)) return access ? k.f32.load(dtype, address, access) : k.f32.broadcast(dtype, address);
  const element = dtype === "bool" ? "u8" : dtype;
  const value = access ? k.i32.load(element, address, access) : k.i32.broadcast(element, address);
  return dtype === "bool" ? k.i32.compare(value, "gt", 0) : value;
}

export function storeValue(k: Emitter, dtype: LaneType, address: Address, value: Vector, access: Access): void {
  if (isFloatElement(dtype)) k.f32.store(dtype, address, value as Floats, access);
  else if (dtype === "bool") k.i32.store("u8", address, k.i32.and(value as Ints, 1), access);
  else k.i32.store(dtype, address, value as Ints, access);
}

/** Converts between floats, integers and masks. Rounding to a narrow type is left to the store, or to `roundToType`. */
export function convertValue(k: Arithmetic, value: Vector, from: LaneType, to: LaneType): Vector {
  if (from === to) return value;
  if (value.kind === "floats") {
    if (isFloatElement(to)) return value;
    if (to === "bool") return k.f32.compare(value, "ne", 0);
    return k.i32.and(k.i32.fromFloats(k.f32.round(value, "zero")), k.f32.compare(value, "eq", value));
  }
  if (to === "bool") return k.i32.compare(value, "ne", 0);
  const integer = from === "bool" ? k.i32.and(value, 1) : value;
  return isFloatElement(to) ? k.f32.fromInts(integer) : integer;
}

/** The value as it would be after a store and a load, so that fusion never changes a result. */
export function roundToType(k: Arithmetic, value: Vector, dtype: LaneType): Vector {
  if (dtype === "f16" || dtype === "bf16") return k.f32.narrow(value as Floats, dtype);
  if (dtype !== "i8" && dtype !== "i16") return value;
  const spareBits = dtype === "i8" ? 24 : 16;
  return k.i32.shiftRightSigned(k.i32.shiftLeft(value as Ints, spareBits), spareBits);
}
