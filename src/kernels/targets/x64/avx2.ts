/** AVX2 with FMA and F16C, and with or without AVX-VNNI. */
import { BASE_TUNING, type Target } from "../../language/emitter.js";
import type { VectorOperation } from "../../language/ir.js";
import { defineTarget } from "../../language/target.js";
import type { Assembler, PoolConstant, X64Operand, X64Register } from "./assembler.js";
import { low, memory, VEX_REGISTERS, YMM } from "./assembler.js";
import { type X64Rule, x64Machine } from "./machine.js";
import {
  binary,
  COMMON_RULES,
  EVENS,
  laneRules,
  laneRules64,
  ROUND,
  SWAP,
  VNNI_DOT,
  widen,
  zip,
} from "./vector-rules.js";

const VECTOR_BYTES = 32;
const REGISTERS = YMM.slice(0, VEX_REGISTERS);

/** A `vpshufb` control that gathers the even bytes, or pairs of bytes, at the bottom of each segment. */
function evenElements(bytes: number): PoolConstant {
  const source = (index: number): number => 2 * bytes * Math.floor((index % 8) / bytes) + (index % bytes);
  const control = Uint8Array.from({ length: VECTOR_BYTES }, (_, index) => source(index));
  return { kind: "constant", lanes: new Int32Array(control.buffer) };
}

const EVEN_INT16S = evenElements(2);
const EVEN_BYTES = evenElements(1);

function move(a: Assembler, to: X64Operand, from: X64Operand): void {
  const isZero = typeof from !== "number" && from.kind === "constant" && from.lanes.every((lane) => lane === 0);
  if (isZero) a.emit("vpxor", to, to, to);
  else if (to !== from) a.emit("vmovups", to, from);
}

function packInt16(a: Assembler, [result, x]: readonly X64Operand[]): void {
  a.emit("vpshufb", result, x, EVEN_INT16S);
  a.emit("vpermq", result, result, 0b10_00);
}

const rules: Readonly<Record<Exclude<VectorOperation, "i8.dotAdd">, X64Rule>> = {
  ...COMMON_RULES,
  ...laneRules({ move, compare: binary, round: "vround", logic: ["vpand", "vpor", "vpxor"] }),
  ...laneRules64({ move, compare: binary, round: "vround" }),
  "i32.fromWord": {
    emit(a, [result, word]) {
      a.emit("vmovd", low(result), low(word));
      a.emit("vbroadcastss", result, low(result));
    },
  },
  select: {
    folds: (index) => index === 1,
    emit: (a, [result, mask, whereSet, whereClear]) => a.emit("vblendvps", result, whereClear, whereSet, mask),
  },
  swapLanes: {
    folds: () => true,
    emit: (a, operands, distance) =>
      a.emit(distance === 4 ? "vpermq" : "vpshufd", ...operands, distance === 1 ? SWAP.neighbours : SWAP.pairs),
  },
  "zip.low": zip("vpunpckldq", "vpunpcklqdq", ["vperm2i128", 0x20]),
  "zip.high": zip("vpunpckhdq", "vpunpckhqdq", ["vperm2i128", 0x31]),

  "widen.i16": widen("vpmovsxwd"),
  "widen.u16": widen("vpmovzxwd"),
  "widen.f16": widen("vcvtph2ps"),
  "pack.f16": { emit: (a, [result, x]) => a.emit("vcvtps2ph", low(result), x, ROUND.even) },
  "pack.2": { emit: packInt16 },
  "pack.1": {
    emit(a, operands) {
      packInt16(a, operands);
      a.emit("vpshufb", operands[0], operands[0], EVEN_BYTES);
    },
  },
  "widen.i32": widen("vpmovsxdq"),
  "widen.f32": widen("vcvtps2pd"),
  "pack.f32": { emit: (a, [result, x]) => a.emit("vcvtpd2ps", low(result), x) },
  "pack.4": {
    emit(a, [result, x, y]) {
      a.emit("vshufps", result, x, y, EVENS);
      a.emit("vpermq", result, result, SWAP.middle);
    },
  },
  joinHalves: { emit: (a, [result, x, y]) => a.emit("vinserti128", result, x, low(y), 1) },

  gather: {
    emit(a, [result, zeros, ones, table, indices]) {
      a.emit("vpgatherdd", zeros, { ...memory(table as X64Register), index: indices as X64Register }, ones);
      move(a, result, zeros);
    },
  },
  "segment.insert": { emit: (a, [result, x, part], index) => a.emit("vinserti128", result, x, low(part), index) },
  "segment.extract": { emit: (a, [result, x], index) => a.emit("vextracti128", low(result), x, index) },
};

const DESCRIPTION = {
  lanes: VECTOR_BYTES / 4,
  vectorRegisters: REGISTERS.length,
  hasFusedMulAdd: true,
  hasMaddubs: true,
  hasF16Loads: true,
  hasMaskedMoves: false,
  hoistsLoads: false,
  tuning: BASE_TUNING,
};
const UNIT = { bytes: VECTOR_BYTES, registers: REGISTERS, rules, move };

export const avx2: Target = defineTarget({ name: "avx2", ...DESCRIPTION }, x64Machine(UNIT));

export const avxVnni: Target = defineTarget(
  { name: "avx-vnni", ...DESCRIPTION, int8Dot: "unsigned" },
  x64Machine({ ...UNIT, rules: { ...rules, "i8.dotAdd": VNNI_DOT } }),
);
