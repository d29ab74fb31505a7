/**
 * AVX-512 F, BW, DQ and VL, with or without VNNI: 32 registers of 16 lanes, masked moves for tails, and embedded
 * broadcasts. The language's masks are vectors, so a mask register lives only within the encoding of one operation,
 * and one is enough.
 */
import type { Target } from "../../language/emitter.js";
import type { Machine, MaskedOperation, VectorOperation } from "../../language/ir.js";
import { defineTarget } from "../../language/target.js";
import type { Assembler, X64Memory, X64Operand, X64Register } from "./assembler.js";
import { isRegister, K, low, lowHalf, memory, XMM, YMM, ZMM } from "./assembler.js";
import { type X64Rule, x64Machine } from "./machine.js";
import { COMMON_RULES, EVENS, laneRules, laneRules64, ROUND, SWAP, VNNI_DOT, widen, zip } from "./vector-rules.js";

const VECTOR_BYTES = 64;
const MASK = K[1];

/** A splat constant becomes an embedded broadcast, and takes 4 bytes of the pool and the cache instead of 64. */
function compact(a: Assembler, operand: X64Operand): X64Operand {
  if (typeof operand === "number" || operand.kind !== "constant") return operand;
  const [first] = operand.lanes;
  return operand.lanes.every((lane) => lane === first) ? { ...a.scalar(first), broadcast: true } : operand;
}

function move(a: Assembler, to: X64Operand, given: X64Operand): void {
  if (to === given) return;
  const from = compact(a, given) as X64Memory | Extract<X64Operand, { kind: "constant" }>;
  if (!from.broadcast) a.emit("vmovups", to, from);
  else if (from.kind === "constant" && from.lanes[0] === 0) a.emit("vpxord", to, to, to);
  else a.emit("vbroadcastss", to, { ...from, broadcast: false });
}

const broadcasting = (rule: X64Rule): X64Rule => ({
  folds: rule.folds,
  broadcasts: true,
  emit: (a, operands, attribute) =>
    rule.emit(
      a,
      operands.map((operand) => compact(a, operand)),
      attribute,
    ),
});

/** `toVector` fills each lane from its bit of the mask register. */
const comparing =
  (toVector: string) =>
  (mnemonic: string, ...predicate: number[]): X64Rule => ({
    folds: (index) => index === 1,
    emit(a, [result, x, y]) {
      a.emit(mnemonic, MASK, x, y, ...predicate);
      a.emit(toVector, result, MASK);
    },
  });

/** The columns of a truth table for `vpternlogd`'s three operands. */
const TRUTH_COLUMNS = [0xf0, 0xcc, 0xaa];

/** `vpternlogd` overwrites its first operand and reads memory only as its last, so the truth table follows the order. */
const select: X64Rule = {
  folds: (index, inRegister) => index === 1 || (index === 2 && inRegister(1)),
  emit(a, [result, ...inputs]) {
    const first = Math.max(0, inputs.indexOf(result));
    const others = [0, 1, 2].filter((index) => index !== first);
    const order = [first, ...(isRegister(inputs[others[0]]) ? others : others.toReversed())];
    const [mask, whereSet, whereClear] = [0, 1, 2].map((index) => TRUTH_COLUMNS[order.indexOf(index)]);
    move(a, result, inputs[first]);
    a.emit("vpternlogd", result, inputs[order[1]], inputs[order[2]], (mask & whereSet) | (~mask & whereClear));
  },
};

const MASKED_MOVES = { 1: "vmovdqu8", 2: "vmovdqu16", 4: "vmovups" };
const PLAIN_MOVES: Readonly<Partial<Record<number, string>>> = { 4: "vmovd", 8: "vmovq", 16: "vmovups", 32: "vmovups" };

/** Takes the narrowest register that holds the elements: a wider access would cross more cache lines, masked or not. */
const maskedMove = (size: 1 | 2 | 4): X64Rule => ({
  emit(a, operands, mask) {
    const count = 32 - Math.clz32(mask);
    const bytes = count * size;
    const bank = bytes <= 16 ? XMM : bytes <= 32 ? YMM : ZMM;
    const [to, from] = operands.map((operand) => (isRegister(operand) ? bank[operand.number] : (operand as X64Memory)));
    const plain = PLAIN_MOVES[bytes];
    if (plain && mask === 2 ** count - 1) {
      a.emit(plain, to, from);
      return;
    }
    a.emit("kmovw", MASK, a.scalar(mask));
    a.emit(MASKED_MOVES[size], { ...to, mask: { register: MASK, zeroes: isRegister(to) } }, from);
  },
});

const onLanes = laneRules({
  move,
  compare: comparing("vpmovm2d"),
  round: "vrndscale",
  logic: ["vpandd", "vpord", "vpxord"],
});

const rules: Readonly<Record<Exclude<VectorOperation, "i8.dotAdd"> | MaskedOperation, X64Rule>> = {
  ...COMMON_RULES,
  ...(Object.fromEntries(Object.entries(onLanes).map(([name, rule]) => [name, broadcasting(rule)])) as typeof onLanes),
  ...laneRules64({ move, compare: comparing("vpmovm2q"), round: "vrndscale" }),
  "i32.fromWord": { emit: (a, [result, word]) => a.emit("vpbroadcastd", result, low(word)) },
  select: broadcasting(select),
  swapLanes: {
    emit(a, [result, x], distance) {
      const control = distance === 1 || distance === 4 ? SWAP.neighbours : SWAP.pairs;
      if (distance < 4) a.emit("vpshufd", result, x, control);
      else a.emit("vshufi32x4", result, x, x, control);
    },
  },
  "zip.low": zip("vpunpckldq", "vpunpcklqdq", ["vshufi32x4", EVENS]),
  "zip.high": zip("vpunpckhdq", "vpunpckhqdq", ["vshufi32x4", 0b11_01_11_01]),

  "widen.i16": widen("vpmovsxwd", lowHalf),
  "widen.u16": widen("vpmovzxwd", lowHalf),
  "widen.f16": widen("vcvtph2ps", lowHalf),
  "pack.f16": { emit: (a, [result, x]) => a.emit("vcvtps2ph", lowHalf(result), x, ROUND.even) },
  "pack.2": { emit: (a, [result, x]) => a.emit("vpmovdw", lowHalf(result), x) },
  "pack.1": { emit: (a, [result, x]) => a.emit("vpmovdb", low(result), x) },
  "widen.i32": widen("vpmovsxdq", lowHalf),
  "widen.f32": widen("vcvtps2pd", lowHalf),
  "pack.f32": { emit: (a, [result, x]) => a.emit("vcvtpd2ps", lowHalf(result), x) },
  "pack.4": {
    emit(a, [result, x, y]) {
      a.emit("vshufps", result, x, y, EVENS);
      a.emit("vpermq", result, result, SWAP.middle);
      a.emit("vshufi32x4", result, result, result, SWAP.middle);
    },
  },
  joinHalves: { emit: (a, operands) => a.emit("vshufi32x4", ...operands, 0b01_00_01_00) },

  gather: {
    emit(a, [result, zeros, , table, indices]) {
      a.emit("kxnorw", MASK, K[0], K[0]);
      const gathered = { ...(zeros as X64Register), mask: { register: MASK, zeroes: false } };
      a.emit("vpgatherdd", gathered, { ...memory(table as X64Register), index: indices as X64Register });
      move(a, result, zeros);
    },
  },
  "segment.insert": { emit: (a, [result, x, part], index) => a.emit("vinserti32x4", result, x, low(part), index) },
  "segment.extract": { emit: (a, [result, x], index) => a.emit("vextracti32x4", low(result), x, index) },
  permute: {
    emit(a, [result, indices, x, y]) {
      a.emit("vpermi2d", indices, x, y);
      move(a, result, indices);
    },
  },
  "loadMasked.1": maskedMove(1),
  "loadMasked.2": maskedMove(2),
  "loadMasked.4": maskedMove(4),
  "storeMasked.1": maskedMove(1),
  "storeMasked.2": maskedMove(2),
  "storeMasked.4": maskedMove(4),
};

const DESCRIPTION = {
  lanes: VECTOR_BYTES / 4,
  vectorRegisters: ZMM.length,
  hasFusedMulAdd: true,
  hasMaddubs: true,
  hasF16Loads: true,
  hasMaskedMoves: true,
  hoistsLoads: false,
  // Measured on Skylake-SP, whose L2 has 1 MiB.
  tuning: {
    l2BlockBytes: 512 * 1024,
    aggressivePrefetch: true,
    maxGemvRows: 24,
    quantizedGemmTile: { rows: 6, vectors: 2 },
    convolutionRows: 6,
    winogradOutputs: 32,
  },
};
const UNIT = { bytes: VECTOR_BYTES, registers: ZMM, rules, move };

export const avx512Machine: Machine = x64Machine(UNIT);
export const avx512: Target = defineTarget({ name: "avx512", ...DESCRIPTION }, avx512Machine);

export const avx512VnniMachine: Machine = x64Machine({
  ...UNIT,
  rules: { ...rules, "i8.dotAdd": broadcasting(VNNI_DOT) },
});
export const avx512Vnni: Target = defineTarget(
  { name: "avx512-vnni", ...DESCRIPTION, int8Dot: "unsigned" },
  avx512VnniMachine,
);
