// Loads and stores an operand's elements in a shader, whatever their dtype and however many pages they span. Pages are
// bound as arrays of u32, so narrower elements are extracted from words, and stored with atomics.
import { type DType, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import type { Floats, Ints } from "../language/emitter.js";
import { times } from "../loops.js";
import type { Operand } from "../task.js";
import { formatOf } from "../weights/catalog.js";
import { type BlockReader, dequantizeSubBlock, subBlockCount, subBlockLength } from "../weights/format.js";
import { NARROW_FLOATS, WgslEmitter } from "./arithmetic.js";
import { pageRange } from "./dispatch.js";
import type { Shader } from "./shader.js";

/** The WGSL type of a loaded value: f32 for float and quantised types, and u32 for integers and masks. */
export const valueType = (dtype: DType): "f32" | "u32" => (/^(i\d+|bool)$/.test(dtype) ? "u32" : "f32");

/** An operand in a shader. An index is a u32 expression that counts elements from the operand's first, and may wrap. */
export class Accessor {
  readonly dtype: DType;
  readonly #shader: Shader;
  readonly #name: string;
  readonly #strides: readonly string[];
  readonly #pages: readonly number[];
  /** The first element's offset in the first page: in bytes for a quantised type, and otherwise in elements. */
  readonly #start: string;

  constructor(shader: Shader, operand: Operand, shape: readonly number[], use: "read" | "write" = "read") {
    const { dtype, pointer, strides } = operand;
    const { pageBytes } = shader.target;
    const elementBytes = isQuantized(dtype) ? 1 : LAYOUTS[dtype].blockBytes;
    const [first, last] = pageRange(operand, shape, pageBytes);
    const pageUse = use === "write" && elementBytes < 4 ? "patch" : use;
    this.dtype = dtype;
    this.#shader = shader;
    this.#name = shader.name("tensor");
    this.#pages = Array.from({ length: last - first + 1 }, (_, i) =>
      shader.bind({ region: pointer.region, index: first + i }, pageUse),
    );
    this.#start = shader.parameter((pointer.offset - first * pageBytes) / elementBytes);
    this.#strides = strides.map((stride, axis) => {
      if (stride === 0 || shape[axis] === 1) return "0u";
      return stride === 1 ? "1u" : shader.parameter(stride);
    });
  }

  /** The index at these coordinates, which start at axis `from`. Any others count as 0. */
  at(coordinates: readonly string[], from = 0): string {
    const terms = coordinates.flatMap((coordinate, i) => {
      const stride = this.#strides[from + i];
      if (coordinate === "0u" || stride === "0u") return [];
      return stride === "1u" ? `(${coordinate})` : `(${coordinate}) * ${stride}`;
    });
    return `(${terms.join(" + ") || "0u"})`;
  }

  /** Of the quantised types, only q8_0 can be read one element at a time. */
  load(index: string): string {
    const signature = `(index: u32) -> ${valueType(this.dtype)}`;
    return `${this.#function("Load", signature, () => this.#loadBody())}(${index})`;
  }

  store(index: string, value: string): string {
    const signature = `(index: u32, value: ${valueType(this.dtype)})`;
    return `${this.#function("Store", signature, () => this.#storeBody())}(${index}, ${value});`;
  }

  /** An f16 element as a WGSL f16. wgpu, under Firefox and Deno, cannot bitcast a word to two of them. */
  loadHalf(index: string): string {
    this.#shader.enable("f16");
    const body = (): string =>
      `let at = ${this.#start} + index; return f16(unpack2x16float(${this.word("at >> 1u")})[at & 1u]);`;
    return `${this.#function("Half", "(index: u32) -> f16", body)}(${index})`;
  }

  /** The byte address of the quantised block that holds an element. An index may be negative. */
  blockOf(index: string): string {
    const { blockLength, blockBytes } = LAYOUTS[this.dtype];
    return `(${this.#start} + bitcast<u32>(bitcast<i32>(${index}) >> ${Math.log2(blockLength)}u) * ${blockBytes}u)`;
  }

  /** Loads one or two bytes from a naturally aligned address, zero-extended. */
  bytes(address: string, count: 1 | 2): string {
    return `extractBits(${this.word(`(${address}) >> 2u`)}, 8u * ((${address}) & 3u), ${8 * count}u)`;
  }

  unalignedWord(address: string): string {
    const body = (): string => `let shift = 8u * (address & 3u);
      let low = ${this.word("address >> 2u")};
      return select((low >> shift) | (${this.word("(address + 3u) >> 2u")} << (32u - shift)), low, shift == 0u);`;
    return `${this.#function("Unaligned", "(address: u32) -> u32", body)}(${address})`;
  }

  /** A statement that stores the low one or two bytes of a value at a naturally aligned address. */
  patch(address: string, count: 1 | 2, value: string): string {
    const shift = `(8u * ((${address}) & 3u))`;
    const mask = `(${2 ** (8 * count) - 1}u << ${shift})`;
    return `${this.#paged("patch", "word: u32, mask: u32, value: u32")}((${address}) >> 2u, ${mask}, (${value}) << ${shift});`;
  }

  /** Loads a word, by its index from the start of the first page. */
  word(number: string): string {
    return `${this.#paged("read", "word: u32")}(${number})`;
  }

  #function(suffix: string, signature: string, body: () => string): string {
    const name = `${this.#name}${suffix}`;
    return this.#shader.declare(name, () => `fn ${name}${signature} {\n${body()}\n}`);
  }

  /** The page's own function or, with several pages, a wrapper that chooses among them. */
  #paged(verb: "read" | "write" | "patch", parameters: string): string {
    if (this.#pages.length === 1) return `${verb}${this.#pages[0]}`;
    const pageWords = this.#shader.target.pageBytes / 4;
    const passed = parameters.replace(/: u32/g, "");
    const [first, ...later] = this.#pages.map((page, i) => {
      const word = `word - ${i * pageWords}u`;
      // Every page is read, so the index is clamped: WGSL lets an out-of-bounds read end the invocation.
      const within = verb === "read" ? `min(${word}, arrayLength(&page${page}) - 1u)` : word;
      return `${verb}${page}(${passed.replace("word", within)})`;
    });
    // Reads use `select`, since hundreds of branches would take a compiler minutes.
    const body =
      verb === "read"
        ? `return ${later.reduce((earlier, call, i) => `select(${earlier}, ${call}, word >= ${(i + 1) * pageWords}u)`, first)};`
        : [first, ...later].map((call, i) => `if (word / ${pageWords}u == ${i}u) { ${call}; }`).join("\n");
    return this.#function(verb, `(${parameters})${verb === "read" ? " -> u32" : ""}`, () => body);
  }

  #loadBody(): string {
    const { dtype } = this;
    if (dtype === "q8_0") {
      return `let block = ${this.blockOf("index")};
        let quant = bitcast<i32>(${this.bytes("block + 2u + (index & 31u)", 1)} << 24u) >> 24u;
        return f32(quant) * ${halfToFloat(this.#shader, this.bytes("block", 2))};`;
    }
    const at = `let at = ${this.#start} + index;\n`;
    if (dtype === "i32") return `${at}return ${this.word("at")};`;
    if (dtype === "f32") return `${at}return bitcast<f32>(${this.word("at")});`;
    const bits = 8 * LAYOUTS[dtype].blockBytes;
    const word = `bitcast<i32>(${this.word(`at / ${32 / bits}u`)})`;
    const value = `bitcast<u32>(extractBits(${word}, (at * ${bits}u) & 31u, ${bits}u))`;
    if (dtype === "f16") return `${at}return ${halfToFloat(this.#shader, value)};`;
    if (dtype === "bf16") return `${at}return bitcast<f32>(${value} << 16u);`;
    return `${at}return ${dtype === "bool" ? `select(0u, 0xffffffffu, ${value} != 0u)` : value};`;
  }

  #storeBody(): string {
    const { dtype } = this;
    const size = LAYOUTS[dtype].blockBytes;
    const at = `let at = ${this.#start} + index;\n`;
    if (size === 4) return `${at}${this.#paged("write", "word: u32, value: u32")}(at, bitcast<u32>(value));`;
    const patch = (bits: string): string => this.patch(`at * ${size}u`, size as 1 | 2, bits);
    if (dtype !== "f16" && dtype !== "bf16") return at + patch(dtype === "bool" ? "value & 1u" : "value");
    const emitter = new WgslEmitter(this.#shader);
    const bits = emitter.nameOf(NARROW_FLOATS[dtype].encode(emitter.k, emitter.floats("value")));
    return `${at}${emitter.flush()}\n${patch(bits)}`;
  }
}

/** Converts the low 16 bits. WGSL's conversion may lose infinities and flush subnormals, which many scales are. */
function halfToFloat(shader: Shader, bits: string): string {
  const name = shader.declare(
    "halfToFloat",
    () => `fn halfToFloat(bits: u32) -> f32 {
      let magnitude = bits & 0x7fffu;
      let normal = (magnitude << 13u) + select(112u << 23u, 224u << 23u, magnitude >= 0x7c00u);
      let subnormal = bitcast<u32>(f32(magnitude) * 0x1p-24f);
      return bitcast<f32>(select(normal, subnormal, magnitude < 0x400u) | ((bits & 0x8000u) << 16u));
    }`,
  );
  return `${name}(${bits})`;
}

/** Quantised weights are dequantised this many at a time, from the same descriptions as on the CPU. */
export const CHUNK = 32;

/** Declares a function from the index of a chunk's first weight to all 32 weights, as `array<vec4f, 8>`. */
export function chunkDequantizer(shader: Shader, weights: Accessor): string {
  const name = shader.name("chunk");
  const parts = LAYOUTS[weights.dtype].blockLength / CHUNK;
  const cases = times(
    parts,
    (part) => `${part === 0 ? "default" : `case ${part}u`}: {\n${dequantizeBody(shader, weights, part)}\n}`,
  );
  return shader.declare(
    name,
    () => `fn ${name}(index: u32) -> array<vec4f, 8> {
      let block = ${weights.blockOf("index")};
      switch ((index / ${CHUNK}u) % ${parts}u) {\n${cases.join("\n")}\n}
    }`,
  );
}

function dequantizeBody(shader: Shader, weights: Accessor, part: number): string {
  const format = formatOf(weights.dtype);
  const emitter = new WgslEmitter(shader);
  const { k } = emitter;
  const isAligned = LAYOUTS[weights.dtype].blockBytes % 4 === 0;
  const words = new Map<number, Ints>();
  const blocks: BlockReader = {
    word(offset) {
      const address = `block + ${offset}u`;
      const word = isAligned && offset % 4 === 0 ? weights.word(`(${address}) >> 2u`) : weights.unalignedWord(address);
      if (!words.has(offset)) words.set(offset, emitter.ints(word));
      return words.get(offset) as Ints;
    },
    unsigned: (element, offset) => emitter.ints(weights.bytes(`block + ${offset}u`, element === "u8" ? 1 : 2)),
    f16: (offset) => emitter.floats(halfToFloat(shader, weights.bytes(`block + ${offset}u`, 2))),
  };

  const length = subBlockLength(format);
  const subBlocks = new Map<number, (position: number) => Floats>();
  const values = times(CHUNK, (i) => {
    const index = Math.floor((part * CHUNK + i) / length);
    if (!subBlocks.has(index)) {
      const scale = format.scale(k, blocks, Math.floor(index / subBlockCount(format)));
      subBlocks.set(index, dequantizeSubBlock(k, format, blocks, index, scale, format.min?.(k, blocks)));
    }
    return emitter.nameOf((subBlocks.get(index) as (position: number) => Floats)((part * CHUNK + i) % length));
  });
  return `${emitter.flush()}\nreturn array(${times(8, (quad) => `vec4f(${values.slice(4 * quad, 4 * quad + 4)})`)});`;
}
