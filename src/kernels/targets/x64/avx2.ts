/** AVX2 with FMA and F16C. */
import type { Target } from "../../language/emitter.js";
import type { VectorOperation } from "../../language/program.js";
import { defineTarget } from "../../language/target.js";
import type { Assembler } from "./assembler.js";
import { x64Machine } from "./machine.js";
import { isRegister, low, memory, type Pooled, type X64Operand, type X64Register, YMM } from "./operands.js";
import type { Rule } from "./words.js";

const VECTOR_BYTES = 32;
const QUIETLY = 8;
const ROUND = { even: 0, down: 1, up: 2, zero: 3 };
const PREDICATE = { eq: 0x00, ne: 0x04, lt: 0x11, le: 0x12, gt: 0x1e, ge: 0x1d };

/** A `vpshufb` control that gathers the even bytes, or pairs of bytes, at the bottom of each segment. */
function evenElements(bytes: number): Pooled {
  const source = (index: number): number => 2 * bytes * Math.floor((index % 8) / bytes) + (index % bytes);
  const control = Uint8Array.from({ length: VECTOR_BYTES }, (_, index) => source(index));
  return { kind: "constant", lanes: new Int32Array(control.buffer) };
}

const EVEN_HALVES = evenElements(2);
const EVEN_BYTES = evenElements(1);

function move(a: Assembler, to: X64Operand, from: X64Operand): void {
  const isZero = typeof from !== "number" && from.kind === "constant" && from.lanes.every((lane) => lane === 0);
  if (isZero) a.emit("vpxor", to, to, to);
  else if (to !== from) a.emit("vmovups", to, from);
}

const unary = (mnemonic: string, ...immediate: number[]): Rule => ({
  folds: () => true,
  emit: (a, operands) => a.emit(mnemonic, ...operands, ...immediate),
});
const binary = (mnemonic: string, ...immediate: number[]): Rule => ({
  ...unary(mnemonic, ...immediate),
  folds: (index) => index === 1,
});
const shift = (mnemonic: string): Rule => ({ emit: (a, operands, bits) => a.emit(mnemonic, ...operands, bits) });
const widen = (mnemonic: string): Rule => ({ emit: (a, [result, x]) => a.emit(mnemonic, result, low(x)) });
const moveLow = (mnemonic: string): Rule => ({ emit: (a, operands) => a.emit(mnemonic, ...operands.map(low)) });

/** Moves one element of the first segment. `first` is a cheaper instruction for element zero. */
const element = (mnemonic: string, first?: string): Rule => ({
  emit(a, operands, index) {
    if (first && index === 0) a.emit(first, ...operands.map(low));
    else a.emit(mnemonic, ...operands.map(low), index);
  },
});

const zip = (lanes: string, pairs: string, segments: number): Rule => ({
  emit(a, operands, run) {
    if (run === 4) a.emit("vperm2i128", ...operands, segments);
    else a.emit(run === 1 ? lanes : pairs, ...operands);
  },
});

/** Each form overwrites a different operand, so the choice follows from where the result was allocated. */
const mulAdd: Rule = {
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
};

function packHalves(a: Assembler, [result, x]: readonly X64Operand[]): void {
  a.emit("vpshufb", result, x, EVEN_HALVES);
  a.emit("vpermq", result, result, 0b10_00);
}

const rules: Readonly<Record<Exclude<VectorOperation, "i8.dotAdd">, Rule>> = {
  "f32.add": binary("vaddps"),
  "f32.sub": binary("vsubps"),
  "f32.mul": binary("vmulps"),
  "f32.div": binary("vdivps"),
  "f32.min": binary("vminps"),
  "f32.max": binary("vmaxps"),
  "f32.sqrt": unary("vsqrtps"),
  "f32.mulAdd": mulAdd,
  "f32.eq": binary("vcmpps", PREDICATE.eq),
  "f32.ne": binary("vcmpps", PREDICATE.ne),
  "f32.lt": binary("vcmpps", PREDICATE.lt),
  "f32.le": binary("vcmpps", PREDICATE.le),
  "f32.gt": binary("vcmpps", PREDICATE.gt),
  "f32.ge": binary("vcmpps", PREDICATE.ge),
  "f32.round.even": unary("vroundps", ROUND.even + QUIETLY),
  "f32.round.down": unary("vroundps", ROUND.down + QUIETLY),
  "f32.round.up": unary("vroundps", ROUND.up + QUIETLY),
  "f32.round.zero": unary("vroundps", ROUND.zero + QUIETLY),
  "f32.fromInts": unary("vcvtdq2ps"),

  "i32.add": binary("vpaddd"),
  "i32.sub": binary("vpsubd"),
  "i32.mul": binary("vpmulld"),
  "i32.min": binary("vpminsd"),
  "i32.max": binary("vpmaxsd"),
  "i32.abs": unary("vpabsd"),
  "i32.eq": binary("vpcmpeqd"),
  "i32.gt": binary("vpcmpgtd"),
  "i32.shiftLeft": shift("vpslld"),
  "i32.shiftRight": shift("vpsrld"),
  "i32.shiftRightSigned": shift("vpsrad"),
  "i32.fromFloats": unary("vcvtps2dq"),
  "i32.fromWord": {
    emit(a, [result, word]) {
      a.emit("vmovd", low(result), low(word));
      a.emit("vbroadcastss", result, low(result));
    },
  },
  "i16.add": binary("vpaddw"),
  "i16.shiftLeft": shift("vpsllw"),
  "i16.shiftRightSigned": shift("vpsraw"),
  "i16.dot": binary("vpmaddwd"),
  "i8.dot": binary("vpmaddubsw"),
  "i8.shuffle": binary("vpshufb"),
  and: binary("vpand"),
  or: binary("vpor"),
  xor: binary("vpxor"),

  select: {
    folds: (index) => index === 1,
    emit: (a, [result, mask, whereSet, whereClear]) => a.emit("vblendvps", result, whereClear, whereSet, mask),
  },
  swapLanes: {
    folds: () => true,
    emit: (a, operands, distance) =>
      a.emit(distance === 4 ? "vpermq" : "vpshufd", ...operands, distance === 1 ? 0b10_11_00_01 : 0b01_00_11_10),
  },
  "zip.low": zip("vpunpckldq", "vpunpcklqdq", 0x20),
  "zip.high": zip("vpunpckhdq", "vpunpckhqdq", 0x31),

  "widen.i8": widen("vpmovsxbd"),
  "widen.u8": widen("vpmovzxbd"),
  "widen.i16": widen("vpmovsxwd"),
  "widen.u16": widen("vpmovzxwd"),
  "widen.f16": widen("vcvtph2ps"),
  "pack.f16": { emit: (a, [result, x]) => a.emit("vcvtps2ph", low(result), x, ROUND.even) },
  "pack.2": { emit: packHalves },
  "pack.1": {
    emit(a, operands) {
      packHalves(a, operands);
      a.emit("vpshufb", operands[0], operands[0], EVEN_BYTES);
    },
  },

  gather: {
    emit(a, [result, zeros, ones, table, indices]) {
      a.emit("vpgatherdd", zeros, { ...memory(table as X64Register), index: indices as X64Register }, ones);
      move(a, result, zeros);
    },
  },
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
  "segment.insert": { emit: (a, [result, x, part], index) => a.emit("vinserti128", result, x, low(part), index) },
  "segment.extract": { emit: (a, [result, x], index) => a.emit("vextracti128", low(result), x, index) },
};

export const avx2: Target = defineTarget(
  {
    name: "avx2",
    lanes: VECTOR_BYTES / 4,
    vectorRegisters: YMM.length,
    hasFusedMulAdd: true,
    hasBytePairs: true,
    hasByteQuads: false,
    hasHalfLoads: true,
    hoistsLoads: false,
  },
  x64Machine({ bytes: VECTOR_BYTES, registers: YMM, rules, move }),
);
