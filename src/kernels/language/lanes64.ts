/**
 * Implements the operations on 64-bit lanes over the IR builder. Those that AVX2, NEON or SIMD128 lacks, such as
 * multiplying i64s or converting them to f64, are composed here once for every target.
 */
import { loadElements64, storeElements64 } from "./access.js";
import type { DoubleOps, Doubles, IntOps, LaneOps, LongOps, Longs, Vector, Vector64 } from "./emitter.js";
import { type Builder, checkInteger, type Operand, type Operation, type Register } from "./ir.js";

/** Adding this to a number below 2^51 rounds it to an integer, which is then the low bits of the sum. */
export const ROUNDING_BIAS_64 = 1.5 * 2 ** 52;

const LOW_WORD = 0xffffffffn;

const asDouble = new Float64Array(1);
const asLong = new BigInt64Array(asDouble.buffer);
const asWords = new Int32Array(asDouble.buffer);

export function doubleBits(value: number): bigint {
  asDouble[0] = value;
  return asLong[0];
}

/** The low and high words of an f64, or of an integer modulo 2^64. */
export function wordsOf(kind: Vector64["kind"], value: number | bigint): [low: number, high: number] {
  if (kind === "doubles") asDouble[0] = Number(value);
  else asLong[0] = BigInt(value);
  return [asWords[0], asWords[1]];
}

type Value = Vector | Vector64 | number | bigint;
type Apply<V> = (operation: Operation, ...values: Value[]) => V;

const doubles = ({ id }: Register | Vector64): Doubles => ({ kind: "doubles", id });
const longs = ({ id }: Register | Vector64): Longs => ({ kind: "longs", id });

export function operand64(b: Builder, kind: Vector64["kind"], value: Value): Operand {
  if (typeof value === "object") return b.register(value);
  const words = wordsOf(kind, value);
  return b.constant(Array.from({ length: b.lanes }, (_, lane) => words[lane % 2]));
}

function applier<V>(b: Builder, kind: Vector64["kind"], wrap: (register: Register) => V): Apply<V> {
  const operandOf = (value: Value): Operand => operand64(b, kind, value);
  return (operation, ...values) => wrap(b.vector(operation, values.map(operandOf)));
}

/** The operations that only move bits, and so are the same for both types. */
type MoveOps<V extends Vector64> = Pick<
  LaneOps<V, string, Longs, number | bigint>,
  "of" | "load" | "broadcast" | "store" | "select" | "swapLanes"
>;

function moves<V extends Vector64>(b: Builder, kind: V["kind"], wrap: (register: Register) => V): MoveOps<V> {
  const apply = applier(b, kind, wrap);
  return {
    of: (value) => apply("move", value),
    load: (_, address, access) => wrap(loadElements64(b, address, access)),
    broadcast: (_, address) => wrap(b.vector("splat.8", [b.address(address)])),
    store: (_, address, value, access) => storeElements64(b, address, b.register(value), access),
    select: (mask, whereSet, whereClear) => apply("select", mask, whereSet, whereClear),
    swapLanes(a, distance) {
      checkInteger("the logarithm of a lane distance", Math.log2(distance), 0, Math.log2(b.lanes) - 2);
      return wrap(b.vector("swapLanes", [b.register(a)], 2 * distance));
    },
  };
}

function widenHalf(b: Builder, operation: "widen.f32" | "widen.i32", a: Vector, half: number): Register {
  const isHigh = checkInteger("a half", half, 0, 1) === 1;
  return b.vector(operation, [isHigh ? b.vector("swapLanes", [b.register(a)], b.lanes / 2) : b.register(a)]);
}

/** The shuffles that transpose a square of elements, each of which is `width` 32-bit lanes. */
export function zipStages(b: Builder, square: readonly (Vector | Vector64)[], width: 1 | 2): Register[] {
  checkInteger("the number of rows to transpose", square.length, b.lanes / width, b.lanes / width);
  const rows = square.map((row) => b.register(row));
  for (let run = 1; run < rows.length; run *= 2) {
    for (let first = 0; first < rows.length; first++) {
      if (first % (2 * run) >= run) continue;
      const pair = [rows[first], rows[first + run]];
      rows[first] = b.vector("zip.low", pair, run * width);
      rows[first + run] = b.vector("zip.high", pair, run * width);
    }
  }
  return rows;
}

export function doubleOps(b: Builder): DoubleOps {
  const apply = applier(b, "doubles", doubles);
  const test = applier(b, "doubles", longs);
  const onBits = applier(b, "longs", doubles);
  return {
    ...moves<Doubles>(b, "doubles", doubles),
    add: (x, y) => apply("f64.add", x, y),
    sub: (x, y) => apply("f64.sub", x, y),
    mul: (x, y) => apply("f64.mul", x, y),
    div: (x, y) => apply("f64.div", x, y),
    min: (x, y) => apply("f64.min", x, y),
    max: (x, y) => apply("f64.max", x, y),
    mulAdd: (x, y, z) => apply("f64.mulAdd", x, y, z),
    abs: (a) => onBits("and", a, 2n ** 63n - 1n),
    sqrt: (a) => apply("f64.sqrt", a),
    round: (a, mode) => apply(`f64.round.${mode}`, a),
    compare: (x, comparison, y) => test(`f64.${comparison}`, x, y),
    fromBits: doubles,
    transpose: (rows) => zipStages(b, rows, 2).map(doubles),
    fromFloats: (a, half) => doubles(widenHalf(b, "widen.f32", a, half)),
    toFloats(low, high) {
      const { id } = apply("joinHalves", apply("pack.f32", low), apply("pack.f32", high));
      return { kind: "floats", id };
    },
    fromInts(a, half) {
      const biased = onBits("i64.add", longs(widenHalf(b, "widen.i32", a, half)), doubleBits(ROUNDING_BIAS_64));
      return apply("f64.sub", biased, ROUNDING_BIAS_64);
    },
    fromLongs(a) {
      // Each word becomes the fraction of a double, exactly, so that only the last sum rounds.
      const high = onBits("xor", longs(b.vector("i64.shiftRight", [b.register(a)], 32)), doubleBits(2 ** 84 + 2 ** 63));
      const low = onBits("or", onBits("and", a, LOW_WORD), doubleBits(2 ** 52));
      return apply("f64.add", apply("f64.sub", high, 2 ** 84 + 2 ** 63 + 2 ** 52), low);
    },
  };
}

export function longOps(b: Builder, i32: IntOps, f64: DoubleOps): LongOps {
  const apply = applier(b, "longs", longs);
  const shift = (operation: Operation, a: Longs, bits: number): Longs =>
    longs(b.vector(operation, [b.register(a)], checkInteger("a shift", bits, 0, 63)));
  return {
    ...moves<Longs>(b, "longs", longs),
    add: (x, y) => apply("i64.add", x, y),
    sub: (x, y) => apply("i64.sub", x, y),
    mul(x, y) {
      const factor = typeof y === "object" ? y : apply("move", y);
      // Each high word times the other's low word counts only modulo 2^32.
      const cross = apply("i32.mul", x, longs(b.vector("swapLanes", [b.register(factor)], 1)));
      const high = apply("i64.add", shift("i64.shiftLeft", cross, 32), apply("and", cross, ~LOW_WORD));
      return apply("i64.add", high, apply("i64.mulLowWords", x, factor));
    },
    min: (x, y) => apply("select", apply("i64.gt", x, y), y, x),
    max: (x, y) => apply("select", apply("i64.gt", x, y), x, y),
    abs(a) {
      const isNegative = apply("i64.gt", 0, a);
      return apply("i64.sub", apply("xor", a, isNegative), isNegative);
    },
    compare(x, comparison, y) {
      const [left, right] = comparison === "lt" || comparison === "ge" ? [y, x] : [x, y];
      const mask = apply(comparison === "eq" || comparison === "ne" ? "i64.eq" : "i64.gt", left, right);
      return comparison === "ne" || comparison === "le" || comparison === "ge" ? apply("xor", mask, -1) : mask;
    },
    and: (x, y) => apply("and", x, y),
    or: (x, y) => apply("or", x, y),
    xor: (x, y) => apply("xor", x, y),
    shiftLeft: (a, bits) => shift("i64.shiftLeft", a, bits),
    shiftRight: (a, bits) => shift("i64.shiftRight", a, bits),
    bitsOf: longs,
    gather: (table, { id }) => apply("and", i32.gather(table, { kind: "ints", id }), LOW_WORD),
    fromInts: (a, half) => longs(widenHalf(b, "widen.i32", a, half)),
    toInts: (low, high) => ({ kind: "ints", id: apply("pack.4", low, high).id }),
    fromDoubles(a) {
      const high = f64.mulAdd(a, 2 ** -32, ROUNDING_BIAS_64);
      const low = f64.mulAdd(f64.sub(high, ROUNDING_BIAS_64), -(2 ** 32), a);
      const lowBits = apply("i64.sub", f64.add(low, ROUNDING_BIAS_64), doubleBits(ROUNDING_BIAS_64));
      return apply("i64.add", shift("i64.shiftLeft", longs(high), 32), lowBits);
    },
  };
}
