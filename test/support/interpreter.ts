/**
 * Interprets a kernel's allocated IR, so that any machine can test what kernels do on a target that it cannot run: its
 * lanes, registers, masked moves and tuning. It does not test the encoding, which is checked against objdump.
 */
import { wasmMemory } from "../../src/backends/heap.js";
import { fromF16Bits, toF16Bits } from "../../src/dtypes/half.js";
import type { Target } from "../../src/kernels/language/emitter.js";
import type { Instruction, KernelIr, Machine, Operand } from "../../src/kernels/language/ir.js";
import { defineTarget } from "../../src/kernels/language/target.js";
import type { Kernel } from "../../src/kernels/task.js";

/** Addresses are in the WebAssembly memory. Gives 0, or 1 after `fail`. */
type Interpreted = (args: number, scratch: number) => number;

/** Runs the kernels of a target that this machine may lack. */
export interface Emulator {
  readonly target: Target;
  load(kernel: Kernel): Interpreted;
}

/** Gives the index of the next step, or nothing for the following one. */
type Step = () => unknown;

/** One vector's bytes, seen as each kind of element. */
function newVector(lanes: number) {
  const { buffer } = new Int32Array(lanes);
  return {
    f64: new Float64Array(buffer),
    i64: new BigInt64Array(buffer),
    f32: new Float32Array(buffer),
    i32: new Int32Array(buffer),
    i16: new Int16Array(buffer),
    u16: new Uint16Array(buffer),
    i8: new Int8Array(buffer),
    u8: new Uint8Array(buffer),
  };
}
type Vector = ReturnType<typeof newVector>;
type Lane = (i: number, a: Vector, b: Vector, c: Vector, attribute: number) => number | bigint;

/** What is left in an operand that its operation may overwrite: a NaN, and no valid index. */
const OVERWRITTEN = 0x7fffffff;

const COMPARISONS: Record<string, (a: number, b: number) => boolean> = {
  eq: (a, b) => a === b,
  ne: (a, b) => a !== b,
  lt: (a, b) => a < b,
  le: (a, b) => a <= b,
  gt: (a, b) => a > b,
  ge: (a, b) => a >= b,
};

const WORDS: Record<string, (a: number, b: number, attribute: number) => number> = {
  "word.add": (a, b) => a + b,
  "word.sub": (a, b) => a - b,
  "word.mul": (a, b) => a * b,
  "word.min": (a, b) => Math.min(a, b),
  "word.max": (a, b) => Math.max(a, b),
  "word.shiftRight": (a, _, bits) => Math.floor(a / 2 ** bits),
  decrement: (a) => a - 1,
};

function roundToEven(x: number): number {
  const nearest = Math.round(x);
  return nearest - x === 0.5 && nearest % 2 !== 0 ? nearest - 1 : nearest;
}

const zip =
  (high: number): Lane =>
  (i, a, b, _, run) => {
    const half = a.i32.length / 2;
    if (run >= 4) return (i < half ? a : b).i32[2 * ((i % half) & ~3) + 4 * high + (i & 3)];
    return ((i / run) & 1 ? b : a).i32[(i & ~3) + 2 * high + (run === 1 ? (i & 3) >> 1 : i & 1)];
  };

/** Adds the products of `count` bytes, from these positions, to a sum. */
function addProducts(sum: number, a: ArrayLike<number>, i: number, b: Int8Array, j: number, count: number): number {
  let total = sum;
  for (let byte = 0; byte < count; byte++) total += a[i + byte] * b[j + byte];
  return total;
}

const dotAdd =
  (first: "i8" | "u8"): Lane =>
  (i, a, b, sum) =>
    addProducts(sum.i32[i], a[first], 4 * i, b.i8, 4 * i, 4);

const highHalf = (x: number): number => x * (2 ** 27 + 1) - (x * (2 ** 27 + 1) - x);

/** By Dekker's product and Knuth's sum, so this is fused but for a rare double rounding, or a factor near overflow. */
function mulAdd64(a: number, b: number, c: number): number {
  const [aHigh, bHigh] = [highHalf(a), highHalf(b)];
  const [aLow, bLow, product] = [a - aHigh, b - bHigh, a * b];
  const sum = product + c;
  const sumError = product - (sum - (sum - product)) + (c - (sum - product));
  const error = sumError + (aHigh * bHigh - product + aHigh * bLow + aLow * bHigh + aLow * bLow);
  return Number.isFinite(error) && error !== 0 ? sum + error : sum;
}

const floatLanes = (f: "f32" | "f64", mask: "i32" | "i64"): Record<string, [keyof Vector, Lane]> => ({
  [`${f}.add`]: [f, (i, a, b) => a[f][i] + b[f][i]],
  [`${f}.sub`]: [f, (i, a, b) => a[f][i] - b[f][i]],
  [`${f}.mul`]: [f, (i, a, b) => a[f][i] * b[f][i]],
  [`${f}.div`]: [f, (i, a, b) => a[f][i] / b[f][i]],
  [`${f}.min`]: [f, (i, a, b) => (a[f][i] < b[f][i] ? a : b)[f][i]],
  [`${f}.max`]: [f, (i, a, b) => (a[f][i] > b[f][i] ? a : b)[f][i]],
  [`${f}.sqrt`]: [f, (i, a) => Math.sqrt(a[f][i])],
  [`${f}.round.even`]: [f, (i, a) => roundToEven(a[f][i])],
  [`${f}.round.down`]: [f, (i, a) => Math.floor(a[f][i])],
  [`${f}.round.up`]: [f, (i, a) => Math.ceil(a[f][i])],
  [`${f}.round.zero`]: [f, (i, a) => Math.trunc(a[f][i])],
  ...Object.fromEntries(
    Object.entries(COMPARISONS).map(([name, holds]): [string, [keyof Vector, Lane]] => {
      const [set, clear] = mask === "i32" ? [-1, 0] : [-1n, 0n];
      return [`${f}.${name}`, [mask, (i, a, b) => (holds(a[f][i], b[f][i]) ? set : clear)]];
    }),
  ),
});

/** Each operation's kind of element, and how one of them is computed. */
const LANES: Record<string, [keyof Vector, Lane]> = {
  ...floatLanes("f32", "i32"),
  ...floatLanes("f64", "i64"),
  // The product is exact in f64, so this is fused but for a rare double rounding.
  "f32.mulAdd": ["f32", (i, a, b, c) => a.f32[i] * b.f32[i] + c.f32[i]],
  "f32.fromInts": ["f32", (i, a) => a.i32[i]],
  "f64.mulAdd": ["f64", (i, a, b, c) => mulAdd64(a.f64[i], b.f64[i], c.f64[i])],
  "i64.add": ["i64", (i, a, b) => a.i64[i] + b.i64[i]],
  "i64.sub": ["i64", (i, a, b) => a.i64[i] - b.i64[i]],
  "i64.mulLowWords": ["i64", (i, a, b) => (a.i64[i] & 0xffffffffn) * (b.i64[i] & 0xffffffffn)],
  "i64.eq": ["i64", (i, a, b) => -BigInt(a.i64[i] === b.i64[i])],
  "i64.gt": ["i64", (i, a, b) => -BigInt(a.i64[i] > b.i64[i])],
  "i64.shiftLeft": ["i64", (i, a, _b, _c, bits) => a.i64[i] << BigInt(bits)],
  "i64.shiftRight": ["i64", (i, a, _b, _c, bits) => BigInt.asUintN(64, a.i64[i]) >> BigInt(bits)],
  "i32.add": ["i32", (i, a, b) => a.i32[i] + b.i32[i]],
  "i32.sub": ["i32", (i, a, b) => a.i32[i] - b.i32[i]],
  "i32.mul": ["i32", (i, a, b) => Math.imul(a.i32[i], b.i32[i])],
  "i32.mulAdd": ["i32", (i, a, b, c) => Math.imul(a.i32[i], b.i32[i]) + c.i32[i]],
  "i32.min": ["i32", (i, a, b) => Math.min(a.i32[i], b.i32[i])],
  "i32.max": ["i32", (i, a, b) => Math.max(a.i32[i], b.i32[i])],
  "i32.abs": ["i32", (i, a) => Math.abs(a.i32[i])],
  "i32.eq": ["i32", (i, a, b) => -(a.i32[i] === b.i32[i])],
  "i32.gt": ["i32", (i, a, b) => -(a.i32[i] > b.i32[i])],
  "i32.fromFloats": ["i32", (i, a) => (Math.abs(a.f32[i]) < 2 ** 31 ? roundToEven(a.f32[i]) : 2 ** 31)],
  "i32.fromWord": ["i32", (_, a) => a.i32[0]],
  "i32.shiftLeft": ["i32", (i, a, _b, _c, bits) => a.i32[i] << bits],
  "i32.shiftRight": ["i32", (i, a, _b, _c, bits) => a.i32[i] >>> bits],
  "i32.shiftRightSigned": ["i32", (i, a, _b, _c, bits) => a.i32[i] >> bits],
  "i16.add": ["i16", (i, a, b) => a.i16[i] + b.i16[i]],
  "i16.shiftLeft": ["i16", (i, a, _b, _c, bits) => a.i16[i] << bits],
  "i16.shiftRightSigned": ["i16", (i, a, _b, _c, bits) => a.i16[i] >> bits],
  "i16.dot": ["i32", (i, { i16: a }, { i16: b }) => a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1]],
  "i8.maddubs": [
    "i16",
    (i, { u8: a }, { i8: b }) => Math.max(-32768, Math.min(32767, a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1])),
  ],
  "i8.dotAddByLane": ["i32", (i, a, b, sum, lane) => addProducts(sum.i32[i], a.i8, 4 * i, b.i8, 4 * lane, 4)],
  "i8.matmulAdd": ["i32", (i, a, b, sum) => addProducts(sum.i32[i], a.i8, 8 * (i >> 1), b.i8, 8 * (i & 1), 8)],
  "i8.shuffle": ["i8", (i, a, b) => (b.i8[i] < 0 ? 0 : a.i8[(i & ~15) + (b.i8[i] & 15)])],
  and: ["i32", (i, a, b) => a.i32[i] & b.i32[i]],
  or: ["i32", (i, a, b) => a.i32[i] | b.i32[i]],
  xor: ["i32", (i, a, b) => a.i32[i] ^ b.i32[i]],
  select: ["i32", (i, mask, set, clear) => (mask.i32[i] & set.i32[i]) | (~mask.i32[i] & clear.i32[i])],
  swapLanes: ["i32", (i, a, _b, _c, distance) => a.i32[i ^ distance]],
  permute: ["i32", (i, { i32: at }, a, b) => (at[i] < at.length ? a : b).i32[at[i] % at.length]],
  "zip.low": ["i32", zip(0)],
  "zip.high": ["i32", zip(1)],
  "widen.i8": ["i32", (i, a) => a.i8[i]],
  "widen.u8": ["i32", (i, a) => a.u8[i]],
  "widen.i16": ["i32", (i, a) => a.i16[i]],
  "widen.u16": ["i32", (i, a) => a.u16[i]],
  "widen.f16": ["f32", (i, a) => fromF16Bits(a.u16[i])],
  "pack.1": ["i8", (i, a) => (i < a.i32.length ? a.i32[i] : 0)],
  "pack.2": ["i16", (i, a) => (i < a.i32.length ? a.i32[i] : 0)],
  "pack.f16": ["u16", (i, a) => (i < a.f32.length ? toF16Bits(a.f32[i]) : 0)],
  "widen.i32": ["i64", (i, a) => BigInt(a.i32[i])],
  "widen.f32": ["f64", (i, a) => a.f32[i]],
  "pack.f32": ["f32", (i, a) => a.f64[i] ?? 0],
  "pack.4": ["i32", (i, a, b) => a.i32[2 * i] ?? b.i32[2 * i - a.i32.length]],
  joinHalves: ["i32", (i, a, b) => (i < a.i64.length ? a.i32[i] : b.i32[i - a.i64.length])],
  "splat.8": ["i32", (i, a) => a.i32[i & 1]],
  "splat.1": ["i8", (_, a) => a.i8[0]],
  "splat.2": ["i16", (_, a) => a.i16[0]],
  "splat.4": ["i32", (_, a) => a.i32[0]],
  "segment.insert": ["i32", (i, a, b, _, index) => (i >> 2 === index ? b.i32[i & 3] : a.i32[i])],
  "segment.extract": ["i32", (i, a, _b, _c, index) => (i < 4 ? a.i32[4 * index + i] : 0)],
};

/** Where each branch, `else`, `endLoop` and `fail` leads. */
function jumpsOf(instructions: readonly Instruction[]): number[] {
  const [jumps, open]: number[][] = [[], []];
  for (const [index, { operation }] of instructions.entries()) {
    if (operation === "else" || operation === "endIf") jumps[open.pop() as number] = index + 1;
    if (operation === "endLoop") jumps[index] = open.pop() as number;
    if (operation === "else" || operation === "loop" || operation.startsWith("if.")) open.push(index);
  }
  return jumps;
}

function compile({ instructions, slots }: KernelIr, machine: Machine, { lanes, int8Dot }: Target): Interpreted {
  const operations: typeof LANES = { ...LANES, "i8.dotAdd": ["i32", dotAdd(int8Dot === "signed" ? "i8" : "u8")] };
  const firstSlot = 1 + Math.max(...machine.registers.word, ...machine.registers.vector);
  const words = new Float64Array(firstSlot + slots.word);
  const vectors = Array.from({ length: firstSlot + slots.vector }, () => newVector(lanes));
  const [result, ...loaded] = Array.from({ length: 4 }, () => newVector(lanes));
  const tables: Int32Array[] = [];
  const jumps = jumpsOf(instructions);
  let memory = new DataView<ArrayBufferLike>(new ArrayBuffer(0));
  let status = 0;

  const home = (operand: Operand): number =>
    operand.kind === "slot" ? firstSlot + operand.index : (operand as { physical: number }).physical;
  const address = (operand: Operand): number =>
    operand.kind === "memory" ? words[operand.base.physical] + operand.offset : Number.NaN;
  const word = (operand: Operand): number => {
    if (operand.kind === "immediate") return operand.value;
    return operand.kind === "memory" ? Number(memory.getBigInt64(address(operand), true)) : words[home(operand)];
  };
  const vector = (operand: Operand | undefined, into: Vector): Vector => {
    if (operand === undefined) return into;
    if (operand.kind === "constant") into.i32.set(operand.lanes);
    else if (operand.kind === "memory") {
      const [start, step] = [address(operand), operand.broadcast ? 0 : 4];
      for (let i = 0; i < lanes; i++) into.i32[i] = memory.getInt32(start + step * i, true);
    } else if ("bank" in operand && operand.bank === "vector") return vectors[home(operand)];
    else into.i32[0] = word(operand);
    return into;
  };
  /** Moves the elements of so many bytes that the mask names, of which the first is element `first` of the vector. */
  const transfer = (stores: boolean, { u8 }: Vector, start: number, size: number, mask: number, first = 0): void => {
    for (let byte = 0; mask >>> (byte / size) !== 0; byte++) {
      if (((mask >>> (byte / size)) & 1) === 0) continue;
      if (stores) memory.setUint8(start + byte, u8[first * size + byte]);
      else u8[first * size + byte] = memory.getUint8(start + byte);
    }
  };

  const setting =
    (index: number, value: () => number): Step =>
    () => {
      words[index] = value();
    };

  const moveStep = (to: Operand, from: Operand): Step => {
    if (![to, from].some((each) => "bank" in each && each.bank === "vector")) {
      return setting(home(to), () => word(from));
    }
    if (to.kind !== "memory") {
      const into = vectors[home(to)];
      return () => void (vector(from, into) === into || into.i32.set(vectors[home(from)].i32));
    }
    return () => {
      const [start, { i32 }] = [address(to), vectors[home(from)]];
      for (let i = 0; i < lanes; i++) memory.setInt32(start + 4 * i, i32[i], true);
    };
  };

  const stepOf = ({ operation, result: to, operands, attribute }: Instruction, index: number): Step => {
    const [a, b, c] = operands;
    const [family, suffix] = operation.split(".");
    const [size, out] = [Number(suffix), to ? to.physical : -1];
    if (operation in operations) {
      const [element, lane] = operations[operation];
      const [values, into] = [result[element], vectors[out].i32];
      return () => {
        const [x, y, z] = [vector(a, loaded[0]), vector(b, loaded[1]), vector(c, loaded[2])];
        for (let i = 0; i < values.length; i++) values[i] = lane(i, x, y, z, attribute);
        if (operation === "permute") x.i32.fill(OVERWRITTEN);
        into.set(result.i32);
      };
    }
    if (operation in WORDS) return setting(out, () => WORDS[operation](word(a), b ? word(b) : 0, attribute));
    switch (family === "word" ? operation : family) {
      case "move":
        return moveStep(to as Operand, a);
      case "store":
        return moveStep(a, b);
      case "word.load":
        return setting(out, () => memory.getInt32(address(a), true));
      case "word.loadByte":
        return setting(out, () => memory.getUint8(address(a)));
      case "word.store":
        return () => memory.setInt32(address(a), word(b), true);
      case "word.addressOf": {
        const table = tables.push((a as { lanes: Int32Array }).lanes) - 1;
        return setting(out, () => table);
      }
      case "gather":
        return () => {
          const entries = vectors[home(operands[3])].i32.map((at) => tables[word(c)][at]);
          for (const spent of [a, b]) vectors[home(spent)].i32.fill(OVERWRITTEN);
          vectors[out].i32.set(entries);
        };
      case "loadLow":
      case "loadMasked":
        return () => {
          vectors[out].i32.fill(0);
          transfer(false, vectors[out], address(a), size, family === "loadLow" ? 1 : attribute);
        };
      case "insert":
        return () => {
          vectors[out].i32.set(vector(a, loaded[0]).i32);
          transfer(false, vectors[out], address(b), size, 1, attribute);
          vectors[out].i32.fill(0, 4);
        };
      case "extract":
        return () => transfer(true, vectors[home(b)], address(a), size, 1, attribute);
      case "storeMasked":
        return () => transfer(true, vectors[home(b)], address(a), size, attribute);
      case "if":
        return () => (COMPARISONS[suffix](word(a), word(b)) ? undefined : jumps[index]);
      case "else":
        return () => jumps[index];
      case "endLoop":
        return () => (word(a) === 0 ? undefined : jumps[index]);
      case "fail":
        return () => {
          status = 1;
          return instructions.length;
        };
      case "parameter":
      case "prefetch":
      case "loop":
      case "endIf":
        return () => {};
      default:
        throw new Error(`the interpreter lacks ${operation}`);
    }
  };

  const steps = instructions.map(stepOf);
  return (...parameters) => {
    memory = new DataView(wasmMemory().buffer);
    status = 0;
    for (const [index, register] of machine.parameters.entries()) words[register] = parameters[index];
    for (let next = 0; next < steps.length; ) next = (steps[next]() as number | undefined) ?? next + 1;
    return status;
  };
}

/** Each kernel is still encoded, so that an operand which the machine has no form for is found. */
export function interpreterOf(real: Target, machine: Machine): Emulator {
  let latest: KernelIr;
  const lower = (ir: KernelIr): Uint8Array => {
    latest = ir;
    return machine.lower(ir);
  };
  const target = defineTarget(real, { ...machine, lower });
  const kernels = new Map<string, Interpreted>();
  return {
    target,
    load(kernel) {
      if (!kernels.has(kernel.key)) {
        target.assemble((k) => kernel.emit(k));
        kernels.set(kernel.key, compile(latest, machine, target));
      }
      return kernels.get(kernel.key) as Interpreted;
    },
  };
}
