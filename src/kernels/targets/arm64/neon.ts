/** NEON, which every AArch64 processor has, alone or with the int8 extensions: `sdot`, and i8mm's `smmla`. */
import { BASE_TUNING, type Target } from "../../language/emitter.js";
import type { Machine, VectorOperation } from "../../language/ir.js";
import { defineTarget } from "../../language/target.js";
import { type Arm64Memory, type Assembler, SPARE_WORD } from "./assembler.js";
import type { FormName } from "./forms.js";
import { type Arm64Rule, arm64Machine, CONSTANT_VECTOR, moveVector, REGISTERS, SPARE_VECTOR } from "./machine.js";

const LANES = 4;

/** Each form after the first works on the result in place. */
const apply =
  (first: FormName, ...rest: FormName[]): Arm64Rule =>
  (a, { registers }) => {
    a.emit(first, ...registers);
    for (const name of rest) a.emit(name, registers[0], registers[0]);
  };

const reversed =
  (name: FormName): Arm64Rule =>
  (a, { registers: [result, x, y] }) =>
    a.emit(name, result, y, x);

/** A right shift cannot be by zero. */
const shift =
  (name: FormName): Arm64Rule =>
  (a, { registers: [result, x], attribute }) =>
    attribute === 0 ? moveVector(a, result, x) : a.emit(name, result, x, attribute);

const zip =
  (half: "zip1" | "zip2"): Arm64Rule =>
  (a, { registers, attribute }) =>
    a.emit(`${half}.${attribute === 1 ? "4s" : "2d"}`, ...registers);

const widen =
  (load: "ldr.4" | "ldr.8", ...steps: FormName[]): Arm64Rule =>
  (a, { registers: [result, x], address }) => {
    if (address) a.access(load, address, result);
    for (const [index, name] of steps.entries()) a.emit(name, result, address || index > 0 ? result : x);
  };

const loadLow =
  (bytes: 4 | 8): Arm64Rule =>
  (a, { registers: [result], address }) =>
    a.access(`ldr.${bytes}`, address as Arm64Memory, result);

const splat =
  (bytes: 1 | 2 | 4 | 8): Arm64Rule =>
  (a, operands) => {
    if (operands.element === 0) loadLow(4)(a, operands);
    else a.emit(`ld1r.${bytes}`, operands.registers[0], a.pointerTo(operands.address as Arm64Memory));
  };

const insert =
  (bytes: 1 | 2 | 4): Arm64Rule =>
  (a, { registers: [result, x], address, attribute }) => {
    moveVector(a, result, x);
    a.emit(`ld1.${bytes}`, result, attribute, a.pointerTo(address as Arm64Memory));
  };

const extract =
  (bytes: 1 | 2 | 4): Arm64Rule =>
  (a, { registers: [, x], address, attribute }) => {
    if (attribute === 0) a.access(`str.${bytes}`, address as Arm64Memory, x);
    else a.emit(`st1.${bytes}`, x, attribute, a.pointerTo(address as Arm64Memory));
  };

/** Takes the by-element form if a factor is a broadcast that fills only its first lane. */
const multiply =
  (name: "fmul" | "fmla" | "sdot"): Arm64Rule =>
  (a, { registers: [result, x, y], element }) => {
    if (element < 0) a.emit(name, result, x, y);
    else a.emit(`${name}.element`, result, ...(element === 1 ? [y, x] : [x, y]), 0);
  };

/** The instruction overwrites its addend, so that is copied first: to the result, unless a factor lies there. */
const accumulate =
  (rule: Arm64Rule): Arm64Rule =>
  (a, operands) => {
    const [result, x, y, addend] = operands.registers;
    const sum = result !== addend && (result === x || result === y) ? SPARE_VECTOR : result;
    moveVector(a, sum, addend);
    rule(a, { ...operands, registers: [sum, x, y] });
    moveVector(a, result, sum);
  };

/** Sums of adjacent products, twice as wide as the factors. It overwrites `to` only once both have been read. */
function sumPairs(a: Assembler, lanes: "4s" | "8h", to: number, x: number, y: number): void {
  a.emit(`smull.${lanes}`, SPARE_VECTOR, x, y);
  a.emit(`smull2.${lanes}`, to, x, y);
  a.emit(`addp.${lanes}`, to, SPARE_VECTOR, to);
}

/** The int8 dot product without `sdot`. Two products fit in 16 bits, since one side is never -128. */
const dotAddInPairs: Arm64Rule = (a, { registers: [result, x, y, addend] }) => {
  sumPairs(a, "8h", CONSTANT_VECTOR, x, y);
  moveVector(a, result, addend);
  a.emit("sadalp", result, CONSTANT_VECTOR);
};

/** What is never emitted for a 128-bit target without `maddubs`. */
type NeverSelected = "i8.maddubs" | "loadLow.16" | "extract.16" | `segment.${string}`;

const RULES: Readonly<Record<Exclude<VectorOperation, NeverSelected> | "i32.mulAdd", Arm64Rule>> = {
  "f32.add": apply("fadd"),
  "f32.sub": apply("fsub"),
  "f32.mul": multiply("fmul"),
  "f32.div": apply("fdiv"),
  // These keep a NaN in either operand.
  "f32.min": apply("fmin"),
  "f32.max": apply("fmax"),
  "f32.sqrt": apply("fsqrt"),
  "f32.mulAdd": accumulate(multiply("fmla")),
  "f32.eq": apply("fcmeq"),
  "f32.ne": apply("fcmeq", "not"),
  "f32.lt": reversed("fcmgt"),
  "f32.le": reversed("fcmge"),
  "f32.gt": apply("fcmgt"),
  "f32.ge": apply("fcmge"),
  "f32.round.even": apply("frintn"),
  "f32.round.down": apply("frintm"),
  "f32.round.up": apply("frintp"),
  "f32.round.zero": apply("frintz"),
  "f32.fromInts": apply("scvtf"),

  "f64.add": apply("fadd.2d"),
  "f64.sub": apply("fsub.2d"),
  "f64.mul": apply("fmul.2d"),
  "f64.div": apply("fdiv.2d"),
  "f64.min": apply("fmin.2d"),
  "f64.max": apply("fmax.2d"),
  "f64.sqrt": apply("fsqrt.2d"),
  "f64.mulAdd": accumulate(apply("fmla.2d")),
  "f64.eq": apply("fcmeq.2d"),
  "f64.ne": apply("fcmeq.2d", "not"),
  "f64.lt": reversed("fcmgt.2d"),
  "f64.le": reversed("fcmge.2d"),
  "f64.gt": apply("fcmgt.2d"),
  "f64.ge": apply("fcmge.2d"),
  "f64.round.even": apply("frintn.2d"),
  "f64.round.down": apply("frintm.2d"),
  "f64.round.up": apply("frintp.2d"),
  "f64.round.zero": apply("frintz.2d"),

  "i64.add": apply("add.2d"),
  "i64.sub": apply("sub.2d"),
  "i64.eq": apply("cmeq.2d"),
  "i64.gt": apply("cmgt.2d"),
  "i64.shiftLeft": shift("shl.2d"),
  "i64.shiftRight": shift("ushr.2d"),
  "i64.mulLowWords"(a, { registers: [result, x, y] }) {
    a.emit("xtn.2s", SPARE_VECTOR, x);
    a.emit("xtn.2s", result, y);
    a.emit("umull.2d", result, SPARE_VECTOR, result);
  },

  "i32.add": apply("add.4s"),
  "i32.sub": apply("sub.4s"),
  "i32.mul": apply("mul.4s"),
  "i32.mulAdd": accumulate(apply("mla")),
  "i32.min": apply("smin"),
  "i32.max": apply("smax"),
  "i32.abs": apply("abs"),
  "i32.eq": apply("cmeq"),
  "i32.gt": apply("cmgt"),
  "i32.shiftLeft": shift("shl.4s"),
  "i32.shiftRight": shift("ushr.4s"),
  "i32.shiftRightSigned": shift("sshr.4s"),
  "i32.fromFloats": apply("fcvtns"),
  "i32.fromWord": apply("dup"),
  "i16.add": apply("add.8h"),
  "i16.shiftLeft": shift("shl.8h"),
  "i16.shiftRightSigned": shift("sshr.8h"),
  "i16.dot": (a, { registers: [result, x, y] }) => sumPairs(a, "4s", result, x, y),
  "i8.dotAdd": dotAddInPairs,
  "i8.shuffle": apply("tbl"),
  and: apply("and"),
  or: apply("orr"),
  xor: apply("eor"),

  // Each form overwrites a different operand, so the choice follows from where the result was allocated.
  select(a, { registers: [result, mask, whereSet, whereClear] }) {
    if (result === whereClear) a.emit("bit", result, whereSet, mask);
    else if (result === whereSet) a.emit("bif", result, whereClear, mask);
    else {
      moveVector(a, result, mask);
      a.emit("bsl", result, whereSet, whereClear);
    }
  },
  swapLanes: (a, { registers: [result, x], attribute }) =>
    attribute === 1 ? a.emit("rev64", result, x) : a.emit("ext", result, x, x),
  "zip.low": zip("zip1"),
  "zip.high": zip("zip2"),

  "widen.i8": widen("ldr.4", "sxtl.8h", "sxtl.4s"),
  "widen.u8": widen("ldr.4", "uxtl.8h", "uxtl.4s"),
  "widen.i16": widen("ldr.8", "sxtl.4s"),
  "widen.u16": widen("ldr.8", "uxtl.4s"),
  "widen.f16": widen("ldr.8", "fcvtl"),
  "pack.f16": apply("fcvtn"),
  "pack.2": apply("xtn.4h"),
  "pack.1": apply("xtn.4h", "xtn.8b"),
  "widen.i32": apply("sxtl.2d"),
  "widen.f32": apply("fcvtl.2d"),
  "pack.f32": apply("fcvtn.2s"),
  "pack.4": apply("uzp1.4s"),
  joinHalves: apply("zip1.2d"),

  gather(a, { registers: [result, zeros, , table, indices] }) {
    for (let lane = 0; lane < LANES; lane++) {
      a.emit("umov", SPARE_WORD, indices, lane);
      a.emit("addTimes4", SPARE_WORD, table, SPARE_WORD);
      a.emit("ld1.4", zeros, lane, SPARE_WORD);
    }
    moveVector(a, result, zeros);
  },
  "splat.1": splat(1),
  "splat.2": splat(2),
  "splat.4": splat(4),
  "splat.8": splat(8),
  "loadLow.4": loadLow(4),
  "loadLow.8": loadLow(8),
  "insert.1": insert(1),
  "insert.2": insert(2),
  "insert.4": insert(4),
  "extract.1": extract(1),
  "extract.2": extract(2),
  "extract.4": extract(4),
  "extract.8": (a, { registers: [, x], address }) => a.access("str.8", address as Arm64Memory, x),
};

const DESCRIPTION = {
  lanes: LANES,
  vectorRegisters: REGISTERS.vector.length,
  hasFusedMulAdd: true,
  hasMaddubs: false,
  int8Dot: "signed" as const,
  hasIntMulAdd: true,
  hasF16Loads: true,
  hasMaskedMoves: false,
  hoistsLoads: false,
  tuning: { ...BASE_TUNING, quantizedGemmTile: { rows: 4, vectors: 4 } },
};

export const neon: Target = defineTarget(
  { name: "neon", ...DESCRIPTION },
  arm64Machine(RULES, ["f32.mul", "f32.mulAdd"]),
);

/** Serves both extensions, since a kernel gets `smmla` only where its target `hasInt8Matmul`. */
export const neonInt8Machine: Machine = arm64Machine(
  {
    ...RULES,
    "i8.dotAdd": accumulate(multiply("sdot")),
    "i8.dotAddByLane": accumulate((a, { registers, attribute }) => a.emit("sdot.element", ...registers, attribute)),
    "i8.matmulAdd": accumulate(apply("smmla")),
  },
  ["f32.mul", "f32.mulAdd", "i8.dotAdd"],
);

export const neonDot: Target = defineTarget({ name: "neon-dot", ...DESCRIPTION, hasDotByLane: true }, neonInt8Machine);

export const neonI8mm: Target = defineTarget({ ...neonDot, name: "neon-i8mm", hasInt8Matmul: true }, neonInt8Machine);
