/** WebAssembly with 128-bit SIMD, and with relaxed SIMD where the engine has it. */
import type { Target } from "../../language/emitter.js";
import { defineTarget } from "../../language/target.js";
import { BASE_TUNING } from "../../language/tuning.js";
import { floatBits } from "../../task.js";
import { type Bytes, encodeModule, OP } from "./binary.js";
import { INTS_EQUAL, RELAXED_DOT, RELAXED_MUL_ADD, RELAXED_RULES, STANDARD_RULES } from "./rules.js";
import { LOCALS, Writer } from "./writer.js";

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
      // An unfused product needs a register of its own.
      vectorRegisters: relaxed ? ENGINE_REGISTERS : ENGINE_REGISTERS - 1,
      hasFusedMulAdd: relaxed,
      hasBytePairs: relaxed && relaxedDotIsUnsigned(),
      hasHalfLoads: false,
      hasMaskedMoves: false,
      hoistsLoads: true,
      // Each row's load takes a register too.
      tuning: { ...BASE_TUNING, expandedTile: { rows: 3, vectors: 2 } },
    },
    {
      registers: { word: upTo(LOCALS.word), vector: upTo(LOCALS.vector) },
      parameters: [0, 1],
      reaches: (offset) => offset >= 0 && offset < 2 ** 32,
      folds: (_, operands, index) => operands[index].kind !== "memory",
      lower: (program) => Writer.lower(program, relaxed ? RELAXED_RULES : STANDARD_RULES),
    },
  );
}

/** Whether the engine has relaxed SIMD, with the standard's order of operands and a multiply-add that is fused. */
export function supportsRelaxedSimd(): boolean {
  const factor = 1 + 2 ** -12;
  return gives(RELAXED_MUL_ADD, [factor, factor, -1].map(floatBits), floatBits(factor * factor - 1));
}

/** The standard leaves open what bytes above 127 mean. On x86-64 they are unsigned, and the sums saturate. */
function relaxedDotIsUnsigned(): boolean {
  return gives(RELAXED_DOT, [0x7f7f01fe, 0xffff03c8], 0x7fff0000 + (0x10000 - 2 * 200 + 3));
}

/** Runs one instruction on vectors that hold these bits in every lane. */
function gives(instruction: Bytes, operands: readonly number[], expected: number): boolean {
  const splat = (bits: number): Bytes => OP.vectorConst(new Int32Array(LANES).fill(bits));
  const code = [...operands.map(splat), instruction, splat(expected), INTS_EQUAL, OP.allLanesTrue].flat();
  const bytes = encodeModule({ importsMemory: false, locals: [], code });
  if (!WebAssembly.validate(bytes)) return false;
  const { kernel } = new WebAssembly.Instance(new WebAssembly.Module(bytes)).exports;
  return (kernel as () => number)() === 1;
}
