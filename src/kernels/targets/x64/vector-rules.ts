/** Instruction selection for the vector operations in which AVX2 and AVX-512 differ only in register width. */
import type { Comparison } from "../../language/emitter.js";
import type { VectorOperation } from "../../language/ir.js";
import { type Assembler, isRegister, low, type X64Operand } from "./assembler.js";
import type { X64Rule } from "./machine.js";

type Move = (a: Assembler, to: X64Operand, from: X64Operand) => void;

const SUPPRESS_INEXACT = 8;
export const ROUND = { even: 0, down: 1, up: 2, zero: 3 };
const PREDICATE: Readonly<Record<Comparison, number>> = { eq: 0x00, ne: 0x04, lt: 0x11, le: 0x12, gt: 0x1e, ge: 0x1d };

/** Shuffle controls that exchange neighbours, and pairs, among four elements. */
export const SWAP = { neighbours: 0b10_11_00_01, pairs: 0b01_00_11_10 };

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
const mulAdd = (move: Move): X64Rule => ({
  folds: (index, inRegister) => index === 1 || (index === 2 && inRegister(1)),
  emit(a, [result, x, y, addend]) {
    if (result === addend || (result !== x && result !== y)) {
      move(a, result, addend);
      a.emit("vfmadd231ps", result, x, y);
      return;
    }
    const factor = result === x ? y : x;
    if (isRegister(factor)) a.emit("vfmadd213ps", result, factor, addend);
    else a.emit("vfmadd132ps", result, addend, factor);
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
  readonly round: string;
  readonly logic: readonly [and: string, or: string, xor: string];
}

type LaneOperation =
  | Exclude<Extract<VectorOperation, `${"f32" | "i32"}.${string}`>, `i32.${"fromWord" | `shift${string}`}`>
  | ("and" | "or" | "xor");

/** The operations on lanes of 32 bits that can take an operand from memory. */
export function laneRules({ move, compare, round, logic }: Dialect): Record<LaneOperation, X64Rule> {
  return {
    "f32.add": binary("vaddps"),
    "f32.sub": binary("vsubps"),
    "f32.mul": binary("vmulps"),
    "f32.div": binary("vdivps"),
    "f32.min": binary("vminps"),
    "f32.max": binary("vmaxps"),
    "f32.sqrt": unary("vsqrtps"),
    "f32.mulAdd": mulAdd(move),
    "f32.eq": compare("vcmpps", PREDICATE.eq),
    "f32.ne": compare("vcmpps", PREDICATE.ne),
    "f32.lt": compare("vcmpps", PREDICATE.lt),
    "f32.le": compare("vcmpps", PREDICATE.le),
    "f32.gt": compare("vcmpps", PREDICATE.gt),
    "f32.ge": compare("vcmpps", PREDICATE.ge),
    "f32.round.even": unary(round, ROUND.even + SUPPRESS_INEXACT),
    "f32.round.down": unary(round, ROUND.down + SUPPRESS_INEXACT),
    "f32.round.up": unary(round, ROUND.up + SUPPRESS_INEXACT),
    "f32.round.zero": unary(round, ROUND.zero + SUPPRESS_INEXACT),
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

export const COMMON_RULES = {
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
