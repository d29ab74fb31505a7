/**
 * Implements `Emitter` over the IR builder. `defineTarget` makes a `Target` of a `Machine`: it records a kernel,
 * allocates its registers and has the machine encode it.
 */
import { GgmlError } from "../../base/errors.js";
import { floatBits } from "../task.js";
import { broadcastElement, loadElements, storeElements } from "./access.js";
import type {
  Address,
  Comparison,
  Emitter,
  FloatElement,
  FloatOps,
  Floats,
  IntOps,
  Ints,
  PackedOps,
  Target,
  Vector,
  Vector64,
  Word,
  WordLike,
  WordOps,
} from "./emitter.js";
import { at, CACHE_LINE } from "./emitter.js";
import { bf16, f16, type NarrowFloat } from "./float16.js";
import type { Machine, Operand, Operation, Register } from "./ir.js";
import { Builder, checkInteger, SEGMENT_BYTES } from "./ir.js";
import { doubleOps, longOps, operand64, zipStages } from "./lanes64.js";
import { allocateRegisters } from "./regalloc.js";

const ARGUMENT_BYTES = 8;

/** The comparison that holds with its operands swapped. */
const MIRRORED: Readonly<Record<Comparison, Comparison>> = {
  eq: "eq",
  ne: "ne",
  lt: "gt",
  le: "ge",
  gt: "lt",
  ge: "le",
};

const word = ({ id }: Register): Word => ({ kind: "word", id });
const floats = ({ id }: Register | Vector): Floats => ({ kind: "floats", id });
const ints = ({ id }: Register | Vector): Ints => ({ kind: "ints", id });

export function defineTarget(description: Omit<Target, "assemble" | "assembleInPhases">, machine: Machine): Target {
  const target: Target = {
    ...description,
    assemble(body) {
      const phases = target.assembleInPhases(body);
      for (;;) {
        const next = phases.next();
        if (next.done) return next.value;
      }
    },
    *assembleInPhases(body) {
      const builder = new Builder(machine, target);
      body(createEmitter(builder, target));
      yield;
      allocateRegisters(builder.ir, machine);
      yield;
      return machine.lower(builder.ir);
    },
  };
  return target;
}

function createEmitter(b: Builder, target: Target): Emitter {
  const [args, scratch] = b.parameters().map(word);
  const argumentAddress = (index: number): Address => at(args, index * ARGUMENT_BYTES);
  const prefetch = (operation: Operation, { base, offset }: Address, bytes = CACHE_LINE): void => {
    for (let line = 0; line < bytes; line += CACHE_LINE)
      b.emit(operation, undefined, [b.address(at(base, offset + line))]);
  };
  let barriers = 0;
  const [i32, f64] = [intOps(b, target), doubleOps(b)];
  const k: Emitter = {
    target,
    word: wordOps(b),
    f32: floatOps(b, () => k),
    i32,
    f64,
    i64: longOps(b, i32, f64),
    packed: packedOps(b, target),
    scratch,
    argument: (index) => word(b.word("move", [b.address(argumentAddress(index))])),
    argumentAddress,
    set(register, value) {
      if (typeof value !== "number") b.emit("move", b.register(register), [b.register(value)]);
      else if (register.kind === "word") b.emit("move", b.register(register), [b.wordOperand(value)]);
      else b.emit("move", b.register(register), [vectorOperand(b, register.kind, value)]);
    },
    repeat(count, body, options) {
      const loop = (): void => {
        const counter = b.word("move", [b.wordOperand(count)]);
        b.nest(options?.hot ? "hot loop" : "loop", () => {
          b.emit("loop", undefined, []);
          body();
          b.emit("decrement", counter, [counter]);
          b.emit("endLoop", undefined, [counter]);
        });
      };
      if (typeof count !== "number") k.when([count, "gt", 0], loop);
      else if (count >= 1) loop();
    },
    when([left, comparison, right], then, otherwise) {
      b.emit(`if.${comparison}`, undefined, [b.register(left), b.wordOperand(right)]);
      b.nest("branch", then);
      if (otherwise) {
        b.emit("else", undefined, []);
        b.nest("branch", otherwise);
      }
      b.emit("endIf", undefined, []);
    },
    prefetch: (address, bytes) => prefetch("prefetch", address, bytes),
    prefetchForWrite: (address, bytes) => prefetch("prefetch.write", address, bytes),
    schedulingBarrier(vectors) {
      if (!target.hoistsLoads) return;
      // A dummy exit that uses the values. Scratch is aligned, so it is never taken. Each has its own constant, so that
      // V8 cannot merge them.
      k.when([scratch, "eq", 2 * ++barriers + 1], () => {
        for (const vector of vectors) b.emit("store", undefined, [b.address(at(scratch)), b.register(vector)]);
        b.emit("fail", undefined, []);
      });
    },
    fail(detail) {
      k.word.store(at(scratch), detail);
      b.emit("fail", undefined, []);
    },
  };
  return k;
}

function wordOps(b: Builder): WordOps {
  const apply = (operation: Operation, x: Word, y: WordLike): Word =>
    word(b.word(operation, [b.register(x), b.wordOperand(y)]));
  return {
    of: (value) => word(b.word("move", [b.wordOperand(value)])),
    add: (x, y) => apply("word.add", x, y),
    sub: (x, y) => (typeof y === "number" ? apply("word.add", x, -y) : apply("word.sub", x, y)),
    mul: (x, y) => apply("word.mul", x, y),
    min: (x, y) => apply("word.min", x, y),
    max: (x, y) => apply("word.max", x, y),
    shiftRight: (x, bits) => word(b.word("word.shiftRight", [b.register(x)], checkInteger("a shift", bits, 0, 31))),
    advance(x, by) {
      if (by !== 0) b.emit("word.add", b.register(x), [b.register(x), b.wordOperand(by)]);
    },
    load: (address) => word(b.word("word.load", [b.address(address)])),
    loadByte: (address) => word(b.word("word.loadByte", [b.address(address)])),
    store: (address, value) => b.emit("word.store", undefined, [b.address(address), b.register(value)]),
  };
}

function vectorOperand(b: Builder, kind: (Vector | Vector64)["kind"], value: Vector | number): Operand {
  if (typeof value !== "number") return b.register(value);
  if (kind === "doubles" || kind === "longs") return operand64(b, kind, value);
  return b.constant(kind === "floats" ? floatBits(value) : checkInteger("a lane", value, -(2 ** 31), 2 ** 32 - 1) | 0);
}

type Apply<V> = (operation: Operation, ...values: (Vector | number)[]) => V;

function applier<V extends Vector>(b: Builder, kind: Vector["kind"], wrap: (register: Register) => V): Apply<V> {
  const operandOf = (value: Vector | number): Operand => vectorOperand(b, kind, value);
  return (operation, ...values) => wrap(b.vector(operation, values.map(operandOf)));
}

function shift(b: Builder, operation: Operation, width: number): (a: Ints, bits: number) => Ints {
  return (a, bits) => ints(b.vector(operation, [b.register(a)], checkInteger("a shift", bits, 0, width - 1)));
}

function swapLanes(b: Builder, a: Vector, distance: number): Register {
  checkInteger("the logarithm of a lane distance", Math.log2(distance), 0, Math.log2(b.lanes) - 1);
  return b.vector("swapLanes", [b.register(a)], distance);
}

function transpose(b: Builder, square: readonly Floats[]): Floats[] {
  const rows = zipStages(b, square, 1);
  // The first two stages leave the middle two of every four columns swapped.
  return rows.map((_, column) => floats(rows[column + [0, 1, -1, 0][column % 4]]));
}

/** `emitter` gives the finished emitter, in which the f16 and bf16 conversions that the machine lacks are written. */
function floatOps(b: Builder, emitter: () => Emitter): FloatOps {
  const apply = applier(b, "floats", floats);
  const test = applier(b, "floats", ints);
  const stored = (element: FloatElement): "i32" | "f16" => (element === "f32" ? "i32" : "f16");
  const software = (element: FloatElement): NarrowFloat | undefined => {
    if (element === "bf16") return bf16;
    return element === "f16" && !emitter().target.hasF16Loads ? f16 : undefined;
  };
  return {
    of: (value) => apply("move", value),
    load(element, address, access) {
      const bits = (): Ints => ints(loadElements(b, "i16", address, access));
      return software(element)?.decode(emitter(), bits()) ?? floats(loadElements(b, stored(element), address, access));
    },
    broadcast(element, address) {
      const bits = (): Ints => ints(broadcastElement(b, "i16", address));
      return software(element)?.decode(emitter(), bits()) ?? floats(broadcastElement(b, stored(element), address));
    },
    store(element, address, value, access) {
      const bits = software(element)?.encode(emitter(), value);
      storeElements(b, bits ? "i16" : stored(element), address, b.register(bits ?? value), access);
    },
    narrow(a, element) {
      const format = software(element);
      if (format) return format.decode(emitter(), format.encode(emitter(), a));
      return element === "f32" ? apply("move", a) : apply("widen.f16", apply("pack.f16", a));
    },
    add: (x, y) => apply("f32.add", x, y),
    sub: (x, y) => apply("f32.sub", x, y),
    mul: (x, y) => apply("f32.mul", x, y),
    div: (x, y) => apply("f32.div", x, y),
    min: (x, y) => apply("f32.min", x, y),
    max: (x, y) => apply("f32.max", x, y),
    mulAdd: (x, y, z) => apply("f32.mulAdd", x, y, z),
    abs: (a) => floats(emitter().i32.and(ints(a), 0x7fffffff)),
    sqrt: (a) => apply("f32.sqrt", a),
    round: (a, mode) => apply(`f32.round.${mode}`, a),
    compare: (x, comparison, y) =>
      typeof x === "number" ? test(`f32.${MIRRORED[comparison]}`, y, x) : test(`f32.${comparison}`, x, y),
    select: (mask, whereSet, whereClear) => apply("select", mask, whereSet, whereClear),
    swapLanes: (a, distance) => floats(swapLanes(b, a, distance)),
    fromInts: (a) => apply("f32.fromInts", a),
    fromBits: floats,
    transpose: (rows) => transpose(b, rows),
  };
}

function intOps(b: Builder, { hasIntMulAdd }: Target): IntOps {
  const apply = applier(b, "ints", ints);
  return {
    of: (value) => apply("move", value),
    ofLanes(values) {
      checkInteger("the number of lanes in a constant", values.length, b.lanes, b.lanes);
      return ints(b.vector("move", [b.constant(values)]));
    },
    load: (element, address, access) => ints(loadElements(b, element, address, access)),
    broadcast: (element, address) => ints(broadcastElement(b, element, address)),
    store: (element, address, value, access) => storeElements(b, element, address, b.register(value), access),
    add: (x, y) => apply("i32.add", x, y),
    sub: (x, y) => apply("i32.sub", x, y),
    mul: (x, y) => apply("i32.mul", x, y),
    mulAdd: (x, y, z) => (hasIntMulAdd ? apply("i32.mulAdd", x, y, z) : apply("i32.add", z, apply("i32.mul", x, y))),
    min: (x, y) => apply("i32.min", x, y),
    max: (x, y) => apply("i32.max", x, y),
    abs: (a) => apply("i32.abs", a),
    compare(x, comparison, y) {
      const [left, right] = comparison === "lt" || comparison === "ge" ? [y, x] : [x, y];
      const mask = apply(comparison === "eq" || comparison === "ne" ? "i32.eq" : "i32.gt", left, right);
      return comparison === "ne" || comparison === "le" || comparison === "ge" ? apply("xor", mask, -1) : mask;
    },
    select: (mask, whereSet, whereClear) => apply("select", mask, whereSet, whereClear),
    swapLanes: (a, distance) => ints(swapLanes(b, a, distance)),
    zip: (x, y, run, half) => ints(b.vector(half === 0 ? "zip.low" : "zip.high", [b.register(x), b.register(y)], run)),
    fromWord: (word) => ints(b.vector("i32.fromWord", [b.register(word)])),
    gather(table, indices) {
      const start = b.word("word.addressOf", [{ kind: "constant", lanes: table }]);
      const [zeros, ones] = [0, -1].map((bits) => b.vector("move", [b.constant(bits)]));
      return ints(b.vector("gather", [zeros, ones, start, b.register(indices)]));
    },
    fromFloats: (a) => apply("i32.fromFloats", a),
    bitsOf: ints,
    and: (x, y) => apply("and", x, y),
    or: (x, y) => apply("or", x, y),
    xor: (x, y) => apply("xor", x, y),
    shiftLeft: shift(b, "i32.shiftLeft", 32),
    shiftRight: shift(b, "i32.shiftRight", 32),
    shiftRightSigned: shift(b, "i32.shiftRightSigned", 32),
  };
}

/** A constant with the same 16 bytes in every segment. */
function inEachSegment(b: Builder, byteAt: (index: number) => number): Operand {
  const bytes = Int8Array.from({ length: 4 * b.lanes }, (_, index) => byteAt(index % SEGMENT_BYTES));
  return b.constant([...new Int32Array(bytes.buffer)]);
}

function packedOps(b: Builder, target: Target): PackedOps {
  const apply = applier(b, "ints", ints);
  const needs = (capability: keyof Target, name: keyof PackedOps): void => {
    if (target[capability]) return;
    throw new GgmlError("UNSUPPORTED", `a kernel used ${name} on a target without it: check ${capability}`);
  };
  return {
    addInt16: (x, y) => apply("i16.add", x, y),
    shiftLeftInt16: shift(b, "i16.shiftLeft", 16),
    shiftRightSignedInt16: shift(b, "i16.shiftRightSigned", 16),
    dotInt16: (x, y) => apply("i16.dot", x, y),
    maddubs(unsigned, signed) {
      needs("hasMaddubs", "maddubs");
      return apply("i8.maddubs", unsigned, signed);
    },
    dotInt8(x, y, sum) {
      needs("int8Dot", "dotInt8");
      return apply("i8.dotAdd", x, y, sum);
    },
    dotInt8ByLane(x, y, lane, sum) {
      needs("hasDotByLane", "dotInt8ByLane");
      const operands = [x, y, sum].map((value) => vectorOperand(b, "ints", value));
      return ints(b.vector("i8.dotAddByLane", operands, checkInteger("a lane index", lane, 0, b.lanes - 1)));
    },
    matmulInt8(x, y, sum) {
      needs("hasInt8Matmul", "matmulInt8");
      return apply("i8.matmulAdd", x, y, sum);
    },
    lookUp(table, indices) {
      checkInteger("the length of a table of bytes", table.length, SEGMENT_BYTES, SEGMENT_BYTES);
      return ints(b.vector("i8.shuffle", [inEachSegment(b, (index) => table[index]), b.register(indices)]));
    },
    shuffleBytes(a, sources) {
      const source = (index: number): number =>
        sources[index % 4] < 0 ? -1 : index - (index % 4) + sources[index % 4];
      return ints(b.vector("i8.shuffle", [b.register(a), inEachSegment(b, source)]));
    },
  };
}
