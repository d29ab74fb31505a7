/** Instruction selection for the vector operations in which AVX2 and AVX-512 differ only in register width. */
import type { Comparison } from "../../language/emitter.js";
import type { VectorOperation } from "../../language/ir.js";
import { type Assembler, isRegister, low, type X64Operand } from "./assembler.js";
import type { X64Rule } from "./machine.js";

type Move = (a: Assembler, to: X64Operand, from: X64Operand) => void;

const SUPPRESS_INEXACT = 8;
export const ROUND = { even: 0, down: 1, up: 2, zero: 3 };
const PREDICATE: Readonly<Record<Comparison, number>> = { eq: 0x00, ne: 0x04, lt: 0x11, le: 0x12, gt: 0x1e, ge: 0x1d };

/** Shuffle controls that exchange neighbours, pairs, or the middle two, among four elements. */
export const SWAP = { neighbours: 0b10_11_00_01, pairs: 0b01_00_11_10, middle: 0b11_01_10_00 };
/** The shuffle control that takes the even elements of each operand. */
export const EVENS = 0b10_00_10_00;

const unary = (mnemonic: string, ...immediate: number[]): X64Rule => ({
  folds: () => true,
  emit: (a, operands) => a.emit(mnemonic, ...operands, ...immediate),
});
export const binary = (mnemonic: string, ...immediate: number[]): X64Rule => ({
  ...unary(mnemonic, ...immediate),
  folds: (index) => index === 1,
});
const shift = (mnemonic: string): X64Rule => ({ emit: (a, operands, bits) => a.emit(mnemonic, ...operands, bits) });
export const widen = (mnemonic: string, part = low): X64Rule => ({
  emit: (a, [result, x]) => a.emit(mnemonic, result, part(x)),
});
const moveLow = (mnemonic: string): X64Rule => ({ emit: (a, operands) => a.emit(mnemonic, ...operands.map(low)) });

/** Moves one element of the first segment. `first` is a cheaper instruction for element zero. */
const element = (mnemonic: string, first?: string): X64Rule => ({
  emit(a, operands, index) {
    if (first && index === 0) a.emit(first, ...operands.map(low));
    else a.emit(mnemonic, ...operands.map(low), index);
  },
});

/** `segments` is the instruction, with its control, for runs of a segment or more. */
export const zip = (lanes: string, pairs: string, segments: readonly [string, number]): X64Rule => ({
  emit(a, operands, run) {
    if (run >= 4) a.emit(segments[0], ...operands, segments[1]);
    else a.emit(run === 1 ? lanes : pairs, ...operands);
  },
});

/** Each form overwrites a different operand, so the choice follows from where the result was allocated. */
const mulAdd = (move: Move, suffix: "ps" | "pd"): X64Rule => ({
  folds: (index, inRegister) => index === 1 || (index === 2 && inRegister(1)),
  emit(a, [result, x, y, addend]) {
    if (result === addend || (result !== x && result !== y)) {
      move(a, result, addend);
      a.emit(`vfmadd231${suffix}`, result, x, y);
      return;
    }
    const factor = result === x ? y : x;
    if (isRegister(factor)) a.emit(`vfmadd213${suffix}`, result, factor, addend);
    else a.emit(`vfmadd132${suffix}`, result, addend, factor);
  },
});

/** `vpdpbusd` accumulates into its destination, so the machine ties the result to the addend. */
export const VNNI_DOT: X64Rule = {
  folds: (index) => index === 1,
  emit: (a, [result, unsigned, signed]) => a.emit("vpdpbusd", result, unsigned, signed),
};

/** Where the two instruction sets differ in `laneRules`. */
interface Dialect {
  readonly move: Move;
  /** Gives a vector of all ones or all zeros in each lane. */
  compare(mnemonic: string, ...predicate: number[]): X64Rule;
  /** The mnemonic, without `ps` or `pd`. */
  readonly round: string;
  readonly logic: readonly [and: string, or: string, xor: string];
}

type LaneOperation =
  | Exclude<Extract<VectorOperation, `${"f32" | "i32"}.${string}`>, `i32.${"fromWord" | `shift${string}`}`>
  | ("and" | "or" | "xor");

type FloatOperation<Type extends string> = Exclude<Extract<VectorOperation, `${Type}.${string}`>, "f32.fromInts">;

function floatRules<Type extends "f32" | "f64">(
  type: Type,
  { move, compare, round }: Omit<Dialect, "logic">,
): Record<FloatOperation<Type>, X64Rule> {
  const suffix = type === "f32" ? "ps" : "pd";
  return Object.fromEntries([
    ...["add", "sub", "mul", "div", "min", "max"].map((name) => [`${type}.${name}`, binary(`v${name}${suffix}`)]),
    [`${type}.sqrt`, unary(`vsqrt${suffix}`)],
    [`${type}.mulAdd`, mulAdd(move, suffix)],
    ...Object.entries(PREDICATE).map(([name, predicate]) => [`${type}.${name}`, compare(`vcmp${suffix}`, predicate)]),
    ...Object.entries(ROUND).map(([name, mode]) => [
      `${type}.round.${name}`,
      unary(round + suffix, mode + SUPPRESS_INEXACT),
    ]),
  ]);
}

/** The operations on lanes of 32 bits that can take an operand from memory. */
export function laneRules(dialect: Dialect): Record<LaneOperation, X64Rule> {
  const { compare, logic } = dialect;
  return {
    ...floatRules("f32", dialect),
    "f32.fromInts": unary("vcvtdq2ps"),
    "i32.add": binary("vpaddd"),
    "i32.sub": binary("vpsubd"),
    "i32.mul": binary("vpmulld"),
    "i32.min": binary("vpminsd"),
    "i32.max": binary("vpmaxsd"),
    "i32.abs": unary("vpabsd"),
    "i32.eq": compare("vpcmpeqd"),
    "i32.gt": compare("vpcmpgtd"),
    "i32.fromFloats": unary("vcvtps2dq"),
    and: binary(logic[0]),
    or: binary(logic[1]),
    xor: binary(logic[2]),
  };
}

/** The same for lanes of 64 bits. */
export function laneRules64(
  dialect: Omit<Dialect, "logic">,
): Record<FloatOperation<"f64"> | Exclude<Extract<VectorOperation, `i64.${string}`>, `i64.shift${string}`>, X64Rule> {
  return {
    ...floatRules("f64", dialect),
    "i64.add": binary("vpaddq"),
    "i64.sub": binary("vpsubq"),
    "i64.mulLowWords": binary("vpmuludq"),
    "i64.eq": dialect.compare("vpcmpeqq"),
    "i64.gt": dialect.compare("vpcmpgtq"),
  };
}

export const COMMON_RULES = {
  "i64.shiftLeft": shift("vpsllq"),
  "i64.shiftRight": shift("vpsrlq"),
  "i32.shiftLeft": shift("vpslld"),
  "i32.shiftRight": shift("vpsrld"),
  "i32.shiftRightSigned": shift("vpsrad"),
  "i16.add": binary("vpaddw"),
  "i16.shiftLeft": shift("vpsllw"),
  "i16.shiftRightSigned": shift("vpsraw"),
  "i16.dot": binary("vpmaddwd"),
  "i8.maddubs": binary("vpmaddubsw"),
  "i8.shuffle": binary("vpshufb"),

  "widen.i8": widen("vpmovsxbd"),
  "widen.u8": widen("vpmovzxbd"),
  "splat.1": widen("vpbroadcastb"),
  "splat.2": widen("vpbroadcastw"),
  "splat.4": widen("vbroadcastss"),
  "splat.8": widen("vbroadcastsd"),
  "loadLow.4": moveLow("vmovd"),
  "loadLow.8": moveLow("vmovq"),
  "loadLow.16": moveLow("vmovups"),
  "insert.1": element("vpinsrb"),
  "insert.2": element("vpinsrw"),
  "insert.4": element("vpinsrd"),
  "extract.1": element("vpextrb"),
  "extract.2": element("vpextrw"),
  "extract.4": element("vpextrd", "vmovd"),
  "extract.8": moveLow("vmovq"),
  "extract.16": moveLow("vmovups"),
} satisfies Partial<Record<VectorOperation, X64Rule>>;
