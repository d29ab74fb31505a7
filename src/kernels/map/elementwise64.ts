// The elementwise primitives that need 64-bit lanes, which only the CPU has: all of them on f64 and i64, and floored
// division on any dtype. Also the conversions, loads and stores of every dtype, which leave the 32-bit ones to
// elementwise.ts. The emitter is `interleaved`, and a 64-bit value is a bundle of two registers for each vector.
import { isFloat, type PlainDType } from "../../dtypes/layout.js";
import { type DivisionResult, divideFloats, divideLongs, floorDivide, remainder } from "../division.js";
import type {
  Access,
  Address,
  Comparison,
  Doubles,
  Floats,
  Ints,
  LaneOps,
  Longs,
  Vector,
} from "../language/emitter.js";
import { at } from "../language/emitter.js";
import { ROUNDING_BIAS_64 } from "../language/lanes64.js";
import * as math from "../math64.js";
import { combine, convertValue, ELEMENTWISE_OPS, identityOf, loadValue, storeValue } from "./elementwise.js";
import { type AnyVector, bundleOf, type Interleaved, joinHalves, membersOf, splitHalves } from "./interleave.js";
import { isLaneType, type LaneType, type ReduceKind, type Term } from "./problem.js";

export interface CpuOp {
  /** Roughly its number of instructions, for `target.lanes` elements. */
  readonly cost: number;
  emit(k: Interleaved, inputs: readonly AnyVector[], inputTypes: readonly PlainDType[], dtype: PlainDType): AnyVector;
}

type AnyOps = Omit<LaneOps<AnyVector, never, AnyVector, number | bigint>, "load" | "broadcast" | "store">;

/** The operations for this kind of vector. */
export function opsOf({ f32, i32, f64, i64 }: Interleaved, { kind }: Pick<AnyVector, "kind">): AnyOps {
  return { floats: f32, ints: i32, doubles: f64, longs: i64 }[kind];
}

/** An op whose operands, which may be narrower floats, meet in f64 or i64. `cost` is for one register. */
function promoted<V extends AnyVector>(cost: number, emit: (k: Interleaved, a: V, b: V) => AnyVector): CpuOp {
  return {
    cost: 2 * cost,
    emit(k, inputs, types) {
      const [a, b] = inputs.map((input, i) => convert(k, input, types[i], isFloat(types[i]) ? "f64" : "i64") as V);
      return emit(k, a, b);
    },
  };
}

const onDoubles = promoted<Doubles>;

const arithmetic = (name: "add" | "sub" | "mul"): CpuOp => promoted(1, (k, a, b) => opsOf(k, a)[name](a, b));

const comparison = (name: Comparison): CpuOp =>
  promoted(2, (k, a, b) => joinHalves(opsOf(k, a).compare(a, name, b) as Longs, k.i64.toInts));

/** The quotient of two i32s is never rounded up to an integer in f64. Both results are zero where the divisor is. */
function divideInts(k: Interleaved, a: Ints, b: Ints, result: DivisionResult): Ints {
  const { i32, f64, i64 } = k;
  const exact = f64.div(splitHalves(a, f64.fromInts), splitHalves(b, f64.fromInts));
  const quotient = joinHalves(i64.bitsOf(f64.add(f64.round(exact, "down"), ROUNDING_BIAS_64)), i64.toInts);
  return i32.select(i32.compare(b, "eq", 0), 0, result === "quotient" ? quotient : i32.sub(a, i32.mul(quotient, b)));
}

function division(result: DivisionResult, ofDoubles: typeof remainder): CpuOp {
  const onFloats = onDoubles(30, ofDoubles);
  return {
    cost: onFloats.cost,
    emit(k, inputs, types, dtype) {
      const [a, b] = inputs;
      if (dtype === "i32") return divideInts(k, a as Ints, b as Ints, result);
      if (dtype === "i64") return divideLongs(k, a as Longs, b as Longs, result);
      const inF64 = (): AnyVector => convert(k, onFloats.emit(k, inputs, types, dtype), "f64", dtype);
      if (dtype !== "f32" || !k.target.hasFusedMulAdd) return inF64();
      const { value, isHard } = divideFloats(k, a as Floats, b as Floats, result);
      return k.fixUpIfAny(isHard, [value], () => [inF64() as Floats])[0];
    },
  };
}

const OPS_64: Readonly<Record<string, CpuOp>> = {
  copy: { cost: 2, emit: (k, [x], [from], to) => convert(k, x, from, to) },
  add: arithmetic("add"),
  sub: arithmetic("sub"),
  mul: arithmetic("mul"),
  div: onDoubles(6, (k, a, b) => k.f64.div(a, b)),
  floorDivide: division("quotient", floorDivide),
  remainder: division("remainder", remainder),
  neg: promoted<Doubles | Longs>(1, ({ f64, i64 }, x) =>
    x.kind === "doubles" ? f64.fromBits(i64.xor(i64.bitsOf(x), math.SIGN)) : i64.sub(0, x),
  ),
  abs: promoted(1, (k, x) => opsOf(k, x).abs(x)),
  maximum: promoted(4, (k, a, b) => combineAny(k, "max", a, b)),
  minimum: promoted(4, (k, a, b) => combineAny(k, "min", a, b)),
  eq: comparison("eq"),
  ne: comparison("ne"),
  lt: comparison("lt"),
  le: comparison("le"),
  where: {
    cost: 6,
    emit(k, [mask, ...choices], [, ...types], dtype) {
      const [a, b] = choices.map((choice, i) => convert(k, choice, types[i], dtype));
      return selectAny(k, mask as Ints, a, b);
    },
  },
  sqrt: onDoubles(6, (k, x) => k.f64.sqrt(x)),
  floor: onDoubles(2, (k, x) => k.f64.round(x, "down")),
  ceil: onDoubles(2, (k, x) => k.f64.round(x, "up")),
  trunc: onDoubles(2, (k, x) => k.f64.round(x, "zero")),
  round: onDoubles(2, (k, x) => k.f64.round(x, "even")),
  exp: onDoubles(24, math.exp),
  sigmoidDivisor: onDoubles(26, math.sigmoidDivisor),
  expm1: onDoubles(26, math.expm1),
  log: onDoubles(36, math.log),
  log1p: onDoubles(45, math.log1p),
  log2: onDoubles(36, math.log2),
  log10: onDoubles(45, math.log10),
  atan2: onDoubles(45, math.atan2),
  sin: onDoubles(40, math.sin),
  cos: onDoubles(40, math.cos),
  tanh: onDoubles(32, math.tanh),
  tanhSlope: onDoubles(3, (k, y) => k.f64.mul(k.f64.sub(1, y), k.f64.add(y, 1))),
  logistic: onDoubles(32, (k, x) => k.f64.div(1, math.sigmoidDivisor(k, x))),
  logisticSlope: onDoubles(2, (k, y) => k.f64.mul(k.f64.sub(1, y), y)),
  erf: onDoubles(55, math.erf),
  pow: onDoubles(120, math.pow),
};

/** The code for an op whose operands and result have these dtypes, if there is any. */
export function cpuOp(name: string, dtypes: readonly PlainDType[]): CpuOp | undefined {
  if (dtypes.every(isLaneType) && Object.hasOwn(ELEMENTWISE_OPS, name)) return ELEMENTWISE_OPS[name] as CpuOp;
  return Object.hasOwn(OPS_64, name) ? OPS_64[name] : undefined;
}

export function opOf(term: Extract<Term, { name: string }>, terms: readonly Term[]): CpuOp {
  return cpuOp(term.name, [term.dtype, ...term.inputs.map((input) => terms[input].dtype)]) as CpuOp;
}

export const is32Bit = (value: AnyVector): value is Vector => value.kind === "floats" || value.kind === "ints";

/** Takes a mask of 32-bit lanes, whatever it selects. */
export function selectAny(k: Interleaved, mask: Ints, a: AnyVector, b: AnyVector | number | bigint): AnyVector {
  return opsOf(k, a).select(is32Bit(a) ? mask : splitHalves(mask, k.i64.fromInts), a, b);
}

export function identityFor(reduction: ReduceKind, dtype: PlainDType): number | bigint {
  if (dtype !== "i64" || reduction === "sum" || reduction === "prod") return identityOf(reduction, isFloat(dtype));
  return reduction === "max" ? -(2n ** 63n) : 2n ** 63n - 1n;
}

/** New registers with this constant, for one vector of elements. */
export function filled(k: Interleaved, dtype: PlainDType, value: number | bigint): AnyVector {
  if (isLaneType(dtype)) return (isFloat(dtype) ? k.f32 : k.i32).of(Number(value));
  return bundleOf([0, 1].map(() => (dtype === "f64" ? k.f64.of(Number(value)) : k.i64.of(value))));
}

/** Propagates a NaN from either side. */
export function combineAny(k: Interleaved, reduction: ReduceKind, a: AnyVector, b: AnyVector): AnyVector {
  if (is32Bit(a)) return combine(k, reduction, a, b as Vector);
  if (reduction === "sum") return opsOf(k, a).add(a, b);
  if (reduction === "prod") return opsOf(k, a).mul(a, b);
  const result = opsOf(k, a)[reduction](a, b);
  return a.kind === "doubles" ? k.f64.select(k.f64.compare(a, "ne", a), a, result as Doubles) : result;
}

/** A horizontal reduction of one vector of elements, which leaves the result in every lane. */
export function reduceAllLanes(k: Interleaved, reduction: ReduceKind, value: AnyVector): AnyVector {
  const registers = membersOf(value);
  let folded = registers.reduce((low, high) => combineAny(k, reduction, low, high));
  for (let distance = k.target.lanes / registers.length / 2; distance >= 1; distance /= 2) {
    folded = combineAny(k, reduction, folded, opsOf(k, folded).swapLanes(folded, distance));
  }
  return bundleOf(registers.map(() => folded));
}

/** Clears this many low bits, and sets the next if any was. Rounding that to a narrower type is rounding only once. */
function roundToOdd({ i64 }: Interleaved, bits: Longs, count: number): Longs {
  const low = 2 ** count - 1;
  return i64.and(i64.or(bits, i64.add(i64.and(bits, low), low)), -low - 1);
}

function fromDoubles(k: Interleaved, x: Doubles, to: PlainDType): AnyVector {
  const { f64, i64 } = k;
  if (to === "f64") return x;
  if (to === "f32") return joinHalves(x, f64.toFloats);
  // 13 bits are enough for either 16-bit type, and f32 holds that many even among the subnormals of bf16.
  if (isFloat(to)) return joinHalves(f64.fromBits(roundToOdd(k, i64.bitsOf(x), 40)), f64.toFloats);
  if (to === "bool") return joinHalves(f64.compare(x, "ne", 0), i64.toInts);
  const whole = i64.fromDoubles(f64.round(x, "zero"));
  return fromLongs(k, i64.and(whole, f64.compare(f64.abs(x), "lt", 2 ** 83)), to);
}

function fromLongs(k: Interleaved, x: Longs, to: PlainDType): AnyVector {
  const { f64, i64 } = k;
  if (to === "i64") return x;
  if (to === "f64") return f64.fromLongs(x);
  if (!isFloat(to)) return joinHalves(to === "bool" ? i64.compare(x, "ne", 0) : x, i64.toInts);
  const short = i64.select(i64.compare(i64.abs(x), "gt", 2 ** 53), roundToOdd(k, x, 11), x);
  return fromDoubles(k, f64.fromLongs(short), to);
}

/** `convertValue`, for every dtype. */
export function convert(k: Interleaved, value: AnyVector, from: PlainDType, to: PlainDType): AnyVector {
  if (value.kind === "doubles") return fromDoubles(k, value, to);
  if (value.kind === "longs") return fromLongs(k, value, to);
  if (isLaneType(to)) return convertValue(k, value, from as LaneType, to);
  if (value.kind === "floats") return fromDoubles(k, splitHalves<Floats, Doubles>(value, k.f64.fromFloats), to);
  const integer = from === "bool" ? k.i32.and(value, 1) : value;
  return to === "f64" ? splitHalves(integer, k.f64.fromInts) : splitHalves(integer, k.i64.fromInts);
}

/** The address and the lanes of each register that an access to a vector of 64-bit elements touches. */
function halvesOf(k: Interleaved, address: Address, access: Access): [Address, Access][] {
  const half = k.target.lanes / 2;
  const { lanes = 2 * half, stride = 8 } = access;
  if (lanes <= half) return [[address, access]];
  const { base, offset } = address;
  const high =
    typeof stride === "number"
      ? at(base, offset + half * stride)
      : at(k.word.add(base, k.word.mul(stride, half)), offset);
  return [
    [address, { lanes: half, stride }],
    [high, { lanes: lanes - half, stride }],
  ];
}

/** `loadValue`, for every dtype. */
export function loadAny(k: Interleaved, dtype: PlainDType, address: Address, access: Access | undefined): AnyVector {
  if (isLaneType(dtype)) return loadValue(k, dtype, address, access);
  const [low, high = low] = access
    ? halvesOf(k, address, access).map((half) => k.i64.load("i64", ...half))
    : [k.i64.broadcast("i64", address)];
  const bits = bundleOf([low, high]);
  return dtype === "f64" ? k.f64.fromBits(bits) : bits;
}

export function storeAny(k: Interleaved, dtype: PlainDType, address: Address, value: AnyVector, access: Access): void {
  if (isLaneType(dtype)) {
    storeValue(k, dtype, address, value as Vector, access);
    return;
  }
  const registers = membersOf(value.kind === "doubles" ? k.i64.bitsOf(value) : (value as Longs));
  for (const [i, [start, lanes]] of halvesOf(k, address, access).entries())
    k.i64.store("i64", start, registers[i], lanes);
}
