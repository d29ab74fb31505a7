// The kernel language's arithmetic as WGSL, with one lane per invocation. Through it the GPU shares the CPU's
// elementwise functions, which are more accurate than WGSL's own, and its descriptions of the quantised types.
import type { Arithmetic, Comparison, FloatElement, Floats, Ints, Vector } from "../language/emitter.js";
import { bf16, f16 } from "../language/float16.js";
import { floatBits } from "../task.js";
import { OPAQUE_ZERO, type Shader } from "./shader.js";

const OPERATORS: Readonly<Record<Comparison, string>> = { eq: "==", ne: "!=", lt: "<", le: "<=", gt: ">", ge: ">=" };
const ROUNDINGS = { even: "round", down: "floor", up: "ceil", zero: "trunc" } as const;

export const NARROW_FLOATS = { f16, bf16 };

const hex = (value: number): string => `0x${(value >>> 0).toString(16)}u`;

/** WGSL refuses a constant that is not finite, so those are hidden from the compiler. */
function floatLiteral(value: number): string {
  const rounded = Math.fround(value);
  const isOrdinary = Number.isFinite(rounded) && (Object.is(rounded, 0) || Math.abs(rounded) >= 2 ** -126);
  return isOrdinary ? `(${rounded.toExponential()}f)` : `bitcast<f32>(${hex(floatBits(value))} | ${OPAQUE_ZERO})`;
}

/** Tests the bits, since a compiler may assume that there are no NaNs. */
const isNaN32 = (x: string): string => `((bitcast<u32>(${x}) & 0x7fffffffu) > 0x7f800000u)`;

/** Emits straight-line code. Floats are f32, and integers and masks are u32. */
export class WgslEmitter {
  readonly k: Arithmetic;
  readonly #shader: Shader;
  #lines: string[] = [];
  #count = 0;

  constructor(shader: Shader) {
    this.#shader = shader;
    this.k = { f32: this.#floatOps(), i32: this.#intOps(), packed: this.#packedOps() };
  }

  floats(expression: string): Floats {
    return { kind: "floats", id: this.#define(expression) };
  }

  ints(expression: string): Ints {
    return { kind: "ints", id: this.#define(expression) };
  }

  nameOf({ id }: Vector): string {
    return `v${id}`;
  }

  emit(statement: string): void {
    this.#lines.push(statement);
  }

  /** Returns the code emitted since the last call. */
  flush(): string {
    const code = this.#lines.join("\n");
    this.#lines = [];
    return code;
  }

  #define(expression: string): number {
    this.emit(`let v${this.#count} = ${expression};`);
    return this.#count++;
  }

  #floatOps(): Arithmetic["f32"] {
    const f = (x: Floats | number): string => (typeof x === "number" ? floatLiteral(x) : this.nameOf(x));
    // Compilers reassociate sums, which would undo rounding tricks and range reduction. The opaque zero stops that.
    const pinned = (sum: string): Floats => this.floats(`bitcast<f32>(bitcast<u32>(${sum}) | ${OPAQUE_ZERO})`);
    const minOrMax = (name: string) => (a: Floats | number, b: Floats | number) =>
      this.floats(`select(${name}(${f(a)}, ${f(b)}), ${f(b)}, ${isNaN32(f(b))})`);
    const test = (a: string, comparison: Comparison, b: string): string => {
      if (comparison === "ne") return `!${test(a, "eq", b)}`;
      return comparison === "eq" && a === b ? `(!${isNaN32(a)})` : `(${a} ${OPERATORS[comparison]} ${b})`;
    };
    return {
      of: (value) => this.floats(f(value)),
      add: (a, b) => pinned(`${f(a)} + ${f(b)}`),
      sub: (a, b) => pinned(`${f(a)} - ${f(b)}`),
      mulAdd: (a, b, c) => pinned(`fma(${f(a)}, ${f(b)}, ${f(c)})`),
      mul: (a, b) => this.floats(`${f(a)} * ${f(b)}`),
      div: (a, b) => this.floats(`${f(a)} / ${f(b)}`),
      min: minOrMax("min"),
      max: minOrMax("max"),
      abs: (a) => this.floats(`abs(${f(a)})`),
      sqrt: (a) => this.floats(`sqrt(${f(a)})`),
      round: (a, mode) => this.floats(`${ROUNDINGS[mode]}(${f(a)})`),
      compare: (a, comparison, b) => this.#mask(test(f(a), comparison, f(b))),
      select: (mask, a, b) => this.floats(`select(${f(b)}, ${f(a)}, ${this.nameOf(mask)} != 0u)`),
      narrow: (a, element: FloatElement) =>
        element === "f32" ? a : NARROW_FLOATS[element].decode(this.k, NARROW_FLOATS[element].encode(this.k, a)),
      fromInts: (a) => this.floats(`f32(bitcast<i32>(${this.nameOf(a)}))`),
      fromBits: (a) => this.floats(`bitcast<f32>(${this.nameOf(a)})`),
    };
  }

  #intOps(): Arithmetic["i32"] {
    const u = (x: Ints | number): string => (typeof x === "number" ? hex(x) : this.nameOf(x));
    const signed = (x: Ints | number): string => `bitcast<i32>(${u(x)})`;
    const infix = (operator: string) => (a: Ints | number, b: Ints | number) =>
      this.ints(`${u(a)} ${operator} ${u(b)}`);
    const onSigned =
      (name: string) =>
      (...operands: (Ints | number)[]) =>
        this.ints(`bitcast<u32>(${name}(${operands.map(signed).join(", ")}))`);
    return {
      of: (value) => this.ints(u(value)),
      add: infix("+"),
      sub: infix("-"),
      mul: infix("*"),
      and: infix("&"),
      or: infix("|"),
      xor: infix("^"),
      shiftLeft: infix("<<"),
      shiftRight: infix(">>"),
      shiftRightSigned: (a, bits) => this.ints(`bitcast<u32>(${signed(a)} >> ${bits}u)`),
      min: onSigned("min"),
      max: onSigned("max"),
      abs: onSigned("abs"),
      compare: (a, comparison, b) => this.#mask(`${signed(a)} ${OPERATORS[comparison]} ${signed(b)}`),
      select: (mask, a, b) => this.ints(`select(${u(b)}, ${u(a)}, ${u(mask)} != 0u)`),
      gather: (table, indices) => this.ints(`${this.#shader.table(table)}(${u(indices)})`),
      fromFloats: (a) => this.ints(`bitcast<u32>(i32(round(${this.nameOf(a)})))`),
      bitsOf: (a) => this.ints(`bitcast<u32>(${this.nameOf(a)})`),
    };
  }

  #packedOps(): Arithmetic["packed"] {
    const joined = (byte: (index: number) => string): Ints =>
      this.ints([0, 1, 2, 3].map((index) => `(${byte(index)} << ${8 * index}u)`).join(" | "));
    const byteOf = (a: Ints, index: number): string => `((${this.nameOf(a)} >> ${8 * index}u) & 0xffu)`;
    return {
      shiftRightSignedInt16: (a, bits) => {
        const half = (first: number): string =>
          `bitcast<u32>(extractBits(bitcast<i32>(${this.nameOf(a)}), ${first + bits}u, ${16 - bits}u))`;
        return this.ints(`(${half(0)} & 0xffffu) | (${half(16)} << 16u)`);
      },
      lookUp: (table, indices) => {
        const words = new Uint32Array(Uint8Array.from(table).buffer);
        const entry = this.#shader.declare(
          "tableByte",
          () => `fn tableByte(table: vec4u, index: u32) -> u32 {
            let pair = select(table.xy, table.zw, index >= 8u);
            return (select(pair.x, pair.y, (index & 4u) != 0u) >> (8u * (index & 3u))) & 0xffu;
          }`,
        );
        return joined((index) => `${entry}(vec4u(${[...words].map(hex)}), ${byteOf(indices, index)})`);
      },
      shuffleBytes: (a, sources) => joined((index) => (sources[index] < 0 ? "0u" : byteOf(a, sources[index]))),
    };
  }

  #mask(condition: string): Ints {
    return this.ints(`select(0u, 0xffffffffu, ${condition})`);
  }
}
