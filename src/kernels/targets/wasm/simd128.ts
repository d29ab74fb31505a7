/**
 * The WebAssembly target: its description, probes for relaxed SIMD, and the instruction selection for SIMD128 with and
 * without it.
 */
import { BASE_TUNING, type Target } from "../../language/emitter.js";
import {
  type Constant,
  type MaskedOperation,
  type Operation,
  type OptionalMulAdd,
  SEGMENT_BYTES,
} from "../../language/ir.js";
import { defineTarget } from "../../language/target.js";
import { floatBits } from "../../task.js";
import { type Bytes, encodeModule, OP, simd } from "./binary.js";
import { LOCALS, type WasmRule, type WasmRules, Writer } from "./writer.js";

const LANES = 4;

/** Of x86-64's sixteen, V8 keeps one for itself. */
const ENGINE_REGISTERS = 15;

/** Ask for `relaxed` only where `supportsRelaxedSimd`. */
export function wasmTarget({ relaxed }: { relaxed: boolean }): Target {
  const upTo = (length: number): number[] => Array.from({ length }, (_, index) => index);
  return defineTarget(
    {
      name: relaxed ? "wasm-relaxed" : "wasm",
      lanes: LANES,
      // An unfused multiply needs a register of its own.
      vectorRegisters: relaxed ? ENGINE_REGISTERS : ENGINE_REGISTERS - 1,
      hasFusedMulAdd: relaxed,
      hasMaddubs: relaxed && relaxedDotIsUnsigned(),
      hasF16Loads: false,
      hasMaskedMoves: false,
      hoistsLoads: true,
      // Each row's load takes a register too.
      tuning: { ...BASE_TUNING, quantizedGemmTile: { rows: 3, vectors: 2 } },
    },
    {
      registers: { word: upTo(LOCALS.word), vector: upTo(LOCALS.vector) },
      parameters: [0, 1],
      fitsOffset: (offset) => offset >= 0 && offset < 2 ** 32,
      folds: (_, operands, index) => operands[index].kind !== "memory",
      lower: (ir) => Writer.lower(ir, relaxed ? RELAXED_RULES : STANDARD_RULES),
    },
  );
}

/** Whether the engine has relaxed SIMD, with the standard's order of operands and a multiply-add that is fused. */
export function supportsRelaxedSimd(): boolean {
  const factor = 1 + 2 ** -12;
  return probe(RELAXED_MUL_ADD, [factor, factor, -1].map(floatBits), floatBits(factor * factor - 1));
}

/** The standard leaves open what bytes above 127 mean. On x86-64 they are unsigned, and the sums saturate. */
function relaxedDotIsUnsigned(): boolean {
  return probe(RELAXED_DOT, [0x7f7f01fe, 0xffff03c8], 0x7fff0000 + (0x10000 - 2 * 200 + 3));
}

/** Whether one instruction, run on vectors with these bits in every lane, gives the expected bits. */
function probe(instruction: Bytes, operands: readonly number[], expected: number): boolean {
  const splat = (bits: number): Bytes => OP.vectorConst(new Int32Array(LANES).fill(bits));
  const code = [...operands.map(splat), instruction, splat(expected), INTS_EQUAL, OP.allLanesTrue].flat();
  const bytes = encodeModule({ importsMemory: false, locals: [], code });
  if (!WebAssembly.validate(bytes)) return false;
  const { kernel } = new WebAssembly.Instance(new WebAssembly.Module(bytes)).exports;
  return (kernel as () => number)() === 1;
}

const RELAXED_MUL_ADD = simd(0x105);
/** Takes the signed bytes first. */
const RELAXED_DOT = simd(0x112);
const INTS_EQUAL = simd(0x37);

const MUL = simd(0xe6);
const ADD = simd(0xe4);
const MUL_64 = simd(0xf2);
const ADD_64 = simd(0xf0);
const NEAREST = simd(0x6a);
const LOAD_32_ZERO = simd(0x5c);
const LOAD_32_LANE = simd(0x56);
const EXTRACT_LANE = simd(0x1b);

/** Pushes the operands in order, and follows them with this code. */
const apply =
  (...code: Bytes[]): WasmRule =>
  (w, operands) => {
    w.push(...operands);
    w.write(...code);
  };

const reversed =
  (code: Bytes): WasmRule =>
  (w, [x, y]) => {
    w.push(y, x);
    w.write(code);
  };

const shift =
  (code: Bytes): WasmRule =>
  (w, [x], bits) => {
    w.push(x);
    w.write(OP.const(bits), code);
  };

const minOrMax =
  (comparison: Bytes): WasmRule =>
  (w, [x, y]) => {
    w.push(x, y, x, y);
    w.write(comparison, OP.select);
  };

const select =
  (code: Bytes): WasmRule =>
  (w, [mask, whereSet, whereClear]) => {
    w.push(whereSet, whereClear, mask);
    w.write(code);
  };

/** A load or a store, whose address is its first operand. */
const access =
  (opcode: Bytes): WasmRule =>
  (w, operands) => {
    w.push(...operands);
    w.access(opcode, operands[0]);
  };

const extract =
  (opcode: Bytes): WasmRule =>
  (w, operands, lane) => {
    access(opcode)(w, operands, lane);
    w.write([lane]);
  };

const insert =
  (opcode: Bytes): WasmRule =>
  (w, [vector, address], lane) =>
    extract(opcode)(w, [address, vector], lane);

/** From memory, `load` does all the steps but those `afterLoad`. */
const widen =
  (steps: readonly Bytes[], load: Bytes, afterLoad: readonly Bytes[]): WasmRule =>
  (w, [source]) => {
    w.push(source);
    if (source.kind === "memory") w.access(load, source);
    w.write(...(source.kind === "memory" ? afterLoad : steps));
  };

const widenInt16 = (extend: Bytes, load: Bytes): WasmRule => widen([extend], load, []);
const widenBytes = (...steps: Bytes[]): WasmRule => widen(steps, LOAD_32_ZERO, steps);

/** `source` gives the byte of the operands, or of the one operand twice, that each byte of the result takes. */
const shuffle =
  (source: (byte: number, attribute: number) => number): WasmRule =>
  (w, [x, y = x], attribute) => {
    w.push(x, y);
    w.write(OP.shuffle(Array.from({ length: SEGMENT_BYTES }, (_, byte) => source(byte, attribute))));
  };

const zip = (start: number): WasmRule =>
  shuffle((byte, lanes) => {
    const run = Math.floor(byte / (4 * lanes));
    return start + (run % 2) * SEGMENT_BYTES + Math.floor(run / 2) * 4 * lanes + (byte % (4 * lanes));
  });

const lowWords: WasmRule = shuffle((byte) => 2 * byte - (byte % 4));

/** The addresses go on the stack first, so that each load finds its own beneath the vector so far. */
const gather: WasmRule = (w, [zeros, , table, indices]) => {
  const lanes = [0, 1, 2, 3];
  for (const lane of lanes) {
    w.push(table, indices);
    w.write(EXTRACT_LANE, [lane], OP.const(4), OP.mul, OP.add);
  }
  w.push(zeros);
  for (const lane of lanes.toReversed()) {
    w.access(LOAD_32_LANE, table);
    w.write([lane]);
  }
};

/** What `Writer` lowers itself, and what is never emitted for 128 bits without f16 loads, masks or int8 dots. */
type NeverSelected =
  | "parameter"
  | "move"
  | MaskedOperation
  | "i8.maddubs"
  | "i8.dotAdd"
  | OptionalMulAdd
  | "loadLow.16"
  | "extract.16"
  | `segment.${string}`
  | `${string}.f16`;

const STANDARD_RULES: Readonly<Record<Exclude<Operation, NeverSelected>, WasmRule>> = {
  "if.eq": apply(OP.eq, OP.if),
  "if.ne": apply(OP.ne, OP.if),
  "if.lt": apply(OP.lt, OP.if),
  "if.le": apply(OP.le, OP.if),
  "if.gt": apply(OP.gt, OP.if),
  "if.ge": apply(OP.ge, OP.if),
  else: apply(OP.else),
  endIf: apply(OP.end),
  loop: apply(OP.loop),
  decrement: apply(OP.const(1), OP.sub),
  endLoop: apply(OP.continueIf, OP.end),
  fail: apply(OP.const(1), OP.return),

  "word.add": apply(OP.add),
  "word.sub": apply(OP.sub),
  "word.mul": apply(OP.mul),
  "word.min": minOrMax(OP.lt),
  "word.max": minOrMax(OP.gt),
  "word.shiftRight": shift(OP.shiftRightSigned),
  "word.load": access(OP.load),
  "word.loadByte": access(OP.loadByte),
  "word.store": access(OP.store),
  "word.addressOf": (w, [table]) => w.pushAddress((table as Constant).lanes),
  prefetch: () => {},
  "prefetch.write": () => {},

  "f32.add": apply(ADD),
  "f32.sub": apply(simd(0xe5)),
  "f32.mul": apply(MUL),
  "f32.div": apply(simd(0xe7)),
  // `pmin` and `pmax` are one instruction each on x86-64, where `min` and `max` are eight. A NaN gives their first.
  "f32.min": reversed(simd(0xea)),
  "f32.max": reversed(simd(0xeb)),
  "f32.sqrt": apply(simd(0xe3)),
  "f32.mulAdd": (w, [x, y, addend]) => apply(MUL, ADD)(w, [addend, x, y], 0),
  "f32.eq": apply(simd(0x41)),
  "f32.ne": apply(simd(0x42)),
  "f32.lt": apply(simd(0x43)),
  "f32.gt": apply(simd(0x44)),
  "f32.le": apply(simd(0x45)),
  "f32.ge": apply(simd(0x46)),
  "f32.round.up": apply(simd(0x67)),
  "f32.round.down": apply(simd(0x68)),
  "f32.round.zero": apply(simd(0x69)),
  "f32.round.even": apply(NEAREST),
  "f32.fromInts": apply(simd(0xfa)),

  "f64.add": apply(ADD_64),
  "f64.sub": apply(simd(0xf1)),
  "f64.mul": apply(MUL_64),
  "f64.div": apply(simd(0xf3)),
  "f64.min": reversed(simd(0xf6)),
  "f64.max": reversed(simd(0xf7)),
  "f64.sqrt": apply(simd(0xef)),
  "f64.mulAdd": (w, [x, y, addend]) => apply(MUL_64, ADD_64)(w, [addend, x, y], 0),
  "f64.eq": apply(simd(0x47)),
  "f64.ne": apply(simd(0x48)),
  "f64.lt": apply(simd(0x49)),
  "f64.gt": apply(simd(0x4a)),
  "f64.le": apply(simd(0x4b)),
  "f64.ge": apply(simd(0x4c)),
  "f64.round.up": apply(simd(0x74)),
  "f64.round.down": apply(simd(0x75)),
  "f64.round.zero": apply(simd(0x7a)),
  "f64.round.even": apply(simd(0x94)),

  "i64.add": apply(simd(0xce)),
  "i64.sub": apply(simd(0xd1)),
  "i64.eq": apply(simd(0xd6)),
  "i64.gt": apply(simd(0xd9)),
  "i64.shiftLeft": shift(simd(0xcb)),
  "i64.shiftRight": shift(simd(0xcd)),
  "i64.mulLowWords"(w, operands) {
    for (const operand of operands) lowWords(w, [operand], 0);
    w.write(simd(0xde));
  },

  "i32.add": apply(simd(0xae)),
  "i32.sub": apply(simd(0xb1)),
  "i32.mul": apply(simd(0xb5)),
  "i32.min": apply(simd(0xb6)),
  "i32.max": apply(simd(0xb8)),
  "i32.abs": apply(simd(0xa0)),
  "i32.eq": apply(INTS_EQUAL),
  "i32.gt": apply(simd(0x3b)),
  "i32.shiftLeft": shift(simd(0xab)),
  "i32.shiftRightSigned": shift(simd(0xac)),
  "i32.shiftRight": shift(simd(0xad)),
  "i32.fromFloats": apply(NEAREST, simd(0xf8)),
  "i32.fromWord": apply(simd(0x11)),
  "i16.add": apply(simd(0x8e)),
  "i16.shiftLeft": shift(simd(0x8b)),
  "i16.shiftRightSigned": shift(simd(0x8c)),
  "i16.dot": apply(simd(0xba)),
  "i8.shuffle": apply(simd(0x0e)),
  and: apply(simd(0x4e)),
  or: apply(simd(0x50)),
  xor: apply(simd(0x51)),

  select: select(simd(0x52)),
  swapLanes: shuffle((byte, distance) => byte ^ (4 * distance)),
  "zip.low": zip(0),
  "zip.high": zip(SEGMENT_BYTES / 2),

  "widen.i8": widenBytes(simd(0x87), simd(0xa7)),
  "widen.u8": widenBytes(simd(0x89), simd(0xa9)),
  "widen.i16": widenInt16(simd(0xa7), simd(0x03)),
  "widen.u16": widenInt16(simd(0xa9), simd(0x04)),
  "pack.1": shuffle((byte) => 4 * (byte % 4)),
  "pack.2": shuffle((byte) => 4 * Math.floor((byte % 8) / 2) + (byte % 2)),
  "widen.i32": apply(simd(0xc7)),
  "widen.f32": apply(simd(0x5f)),
  "pack.f32": apply(simd(0x5e)),
  "pack.4": lowWords,
  joinHalves: (w, operands) => zip(0)(w, operands, 2),

  gather,
  store: access(OP.vectorStore),
  "splat.1": access(simd(0x07)),
  "splat.2": access(simd(0x08)),
  "splat.4": access(simd(0x09)),
  "splat.8": access(simd(0x0a)),
  "loadLow.4": access(LOAD_32_ZERO),
  "loadLow.8": access(simd(0x5d)),
  "insert.1": insert(simd(0x54)),
  "insert.2": insert(simd(0x55)),
  "insert.4": insert(LOAD_32_LANE),
  "extract.1": extract(simd(0x58)),
  "extract.2": extract(simd(0x59)),
  "extract.4": extract(simd(0x5a)),
  "extract.8": extract(simd(0x5b)),
};

const RELAXED_RULES: WasmRules = {
  ...STANDARD_RULES,
  "f32.mulAdd": apply(RELAXED_MUL_ADD),
  "f64.mulAdd": apply(simd(0x107)),
  "i32.fromFloats": apply(NEAREST, simd(0x101)),
  "i8.maddubs": reversed(RELAXED_DOT),
  "i8.shuffle": apply(simd(0x100)),
  select: select(simd(0x10b)),
};
