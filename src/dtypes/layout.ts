// The dtypes and their block sizes, and how a stored tensor is described.
import { GgmlError } from "../base/errors.js";

/** Elements are stored in blocks along the last axis. A plain type has blocks of one element. */
export interface BlockLayout {
  /** The type's number in ggml and in GGUF files. `bool` has none. */
  readonly ggmlId: number | undefined;
  readonly blockLength: number;
  readonly blockBytes: number;
}

function layout(ggmlId: number | undefined, blockLength: number, blockBytes: number): BlockLayout {
  return { ggmlId, blockLength, blockBytes };
}

const PLAIN = {
  bool: layout(undefined, 1, 1),
  i8: layout(24, 1, 1),
  i16: layout(25, 1, 2),
  i32: layout(26, 1, 4),
  i64: layout(27, 1, 8),
  f16: layout(1, 1, 2),
  bf16: layout(30, 1, 2),
  f32: layout(0, 1, 4),
  f64: layout(28, 1, 8),
};

const QUANTIZED = {
  q1_0: layout(41, 128, 18),
  q2_0: layout(42, 64, 18),
  q4_0: layout(2, 32, 18),
  q4_1: layout(3, 32, 20),
  q5_0: layout(6, 32, 22),
  q5_1: layout(7, 32, 24),
  q8_0: layout(8, 32, 34),
  q8_1: layout(9, 32, 36),
  q2_k: layout(10, 256, 84),
  q3_k: layout(11, 256, 110),
  q4_k: layout(12, 256, 144),
  q5_k: layout(13, 256, 176),
  q6_k: layout(14, 256, 210),
  q8_k: layout(15, 256, 292),
  iq1_s: layout(19, 256, 50),
  iq1_m: layout(29, 256, 56),
  iq2_xxs: layout(16, 256, 66),
  iq2_xs: layout(17, 256, 74),
  iq2_s: layout(22, 256, 82),
  iq3_xxs: layout(18, 256, 98),
  iq3_s: layout(21, 256, 110),
  iq4_nl: layout(20, 32, 18),
  iq4_xs: layout(23, 256, 136),
  tq1_0: layout(34, 256, 54),
  tq2_0: layout(35, 256, 66),
  mxfp4: layout(39, 32, 17),
  nvfp4: layout(40, 64, 36),
};

export type PlainDType = keyof typeof PLAIN;
export type QuantizedDType = keyof typeof QUANTIZED;
/** How a tensor's elements are stored. */
export type DType = PlainDType | QuantizedDType;

export const LAYOUTS: Readonly<Record<DType, BlockLayout>> = { ...PLAIN, ...QUANTIZED };
export const DTYPES = Object.keys(LAYOUTS) as readonly DType[];

export function isQuantized(dtype: DType): dtype is QuantizedDType {
  return LAYOUTS[dtype].blockLength > 1;
}

/** True for the plain floating-point types. */
export function isFloat(dtype: DType): boolean {
  return dtype === "f32" || dtype === "f16" || dtype === "bf16" || dtype === "f64";
}

export function isInteger(dtype: DType): boolean {
  return dtype === "i32" || dtype === "i64" || dtype === "i16" || dtype === "i8";
}

/** Checks a type name that came from a user. */
export function parseDType(name: unknown): DType {
  if (typeof name === "string" && Object.hasOwn(LAYOUTS, name)) return name as DType;
  throw new GgmlError("DTYPE", `unknown dtype "${String(name)}"; the dtypes are ${DTYPES.join(", ")}`);
}

/** The bytes that `count` elements take. Sizes exceed 32 bits, so this uses no bitwise operators. */
export function bytesFor(dtype: DType, count: number): number {
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  return Math.ceil(count / blockLength) * blockBytes;
}

export function elementCount(shape: readonly number[]): number {
  let count = 1;
  for (const extent of shape) count *= extent;
  return count;
}

export function hasWholeBlocks(dtype: DType, shape: readonly number[]): boolean {
  return (shape.at(-1) ?? 1) % LAYOUTS[dtype].blockLength === 0;
}

export interface TensorInfo {
  readonly name: string;
  readonly dtype: DType;
  /** Outermost axis first. */
  readonly shape: readonly number[];
}

/** Named tensors that can be read in byte ranges: a GGUF file, a safetensors file, or an object of your own. */
export interface TensorSource {
  readonly tensors: readonly TensorInfo[];
  /**
   * Fills `target` with the tensor's stored bytes (dense, little-endian), starting `byteOffset` bytes into it. Several
   * tensors may be read at once.
   */
  readBytes(name: string, target: Uint8Array, byteOffset: number): Promise<void>;
  /** @internal Whether a tensor is read straight from disk, so that reads which start together become a few large ones. */
  gathersReads?(name: string): boolean;
}
