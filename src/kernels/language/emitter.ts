/**
 * The kernel language: an embedded DSL for SIMD code. A kernel is a TypeScript function that calls an `Emitter`, and
 * each call appends IR instructions in the author's order. JavaScript loops unroll, and `repeat` emits a loop.
 *
 * Every operation returns a new virtual register. `set` changes a register, which is how values cross iterations and
 * branches. A register may be used only inside the `repeat` or `when` body that created it.
 */

/** A pointer-sized integer: 32 bits in wasm. Counts and indices are signed; pointers are added to, never compared. */
export interface Word {
  readonly kind: "word";
  readonly id: number;
}

/** `target.lanes` lanes of f32. */
export interface Floats {
  readonly kind: "floats";
  readonly id: number;
}

/** `target.lanes` lanes of 32 bits. A mask is one whose lanes are all ones or all zeros. */
export interface Ints {
  readonly kind: "ints";
  readonly id: number;
}

export type Vector = Floats | Ints;

/** `target.lanes / 2` lanes of f64. */
export interface Doubles {
  readonly kind: "doubles";
  readonly id: number;
}

/** `target.lanes / 2` lanes of 64 bits. Comparing 64-bit lanes gives a mask of this type. */
export interface Longs {
  readonly kind: "longs";
  readonly id: number;
}

export type Vector64 = Doubles | Longs;

/** A number stands for a constant (in every lane), and holds no register between uses. */
export type WordLike = Word | number;
export type FloatsLike = Floats | number;
export type IntsLike = Ints | number;
export type DoublesLike = Doubles | number;
export type LongsLike = Longs | number | bigint;

export interface Address {
  readonly base: Word;
  /** In bytes; may be negative. */
  readonly offset: number;
}

export function at(base: Word, offset = 0): Address {
  return { base, offset };
}

export type FloatElement = "f32" | "f16" | "bf16";
export type IntElement = "i32" | "i16" | "u16" | "i8" | "u8";

export function isFloatElement(dtype: string): dtype is FloatElement {
  return dtype === "f32" || dtype === "f16" || dtype === "bf16";
}

export const ELEMENT_BYTES: Readonly<Record<FloatElement | IntElement, number>> = {
  f32: 4,
  f16: 2,
  bf16: 2,
  i32: 4,
  i16: 2,
  u16: 2,
  i8: 1,
  u8: 1,
};

export const CACHE_LINE = 64;

export interface Access {
  /** Touches only the first `lanes` elements in memory. A load gives zero in the other lanes. */
  readonly lanes?: number;
  /** Bytes from one lane's element to the next, where they are not adjacent. */
  readonly stride?: WordLike;
}

/** Signed for integers. With a NaN, only `ne` holds. */
export type Comparison = "eq" | "ne" | "lt" | "le" | "gt" | "ge";
export type Rounding = "even" | "down" | "up" | "zero";
type Condition = readonly [Word, Comparison, WordLike];

export interface WordOps {
  /** A new register with this value. */
  of(value: WordLike): Word;
  add(a: Word, b: WordLike): Word;
  sub(a: Word, b: WordLike): Word;
  mul(a: Word, b: WordLike): Word;
  min(a: Word, b: WordLike): Word;
  max(a: Word, b: WordLike): Word;
  /** Keeps the sign. */
  shiftRight(a: Word, bits: number): Word;
  /** Adds in place. */
  advance(word: Word, by: WordLike): void;
  /** Reads a signed 32-bit integer. */
  load(address: Address): Word;
  /** Reads an unsigned byte. */
  loadByte(address: Address): Word;
  /** Writes the low 32 bits. */
  store(address: Address, value: Word): void;
}

/** The operations of every vector type. Narrow elements widen on loading, and round to even or wrap on storing. */
export interface LaneOps<V, Element, Mask = Ints, Scalar = number> {
  /** A new register with this value. */
  of(value: V | Scalar): V;
  load(element: Element, address: Address, access?: Access): V;
  /** Loads one element into every lane. */
  broadcast(element: Element, address: Address): V;
  store(element: Element, address: Address, value: V, access?: Access): void;
  add(a: V | Scalar, b: V | Scalar): V;
  sub(a: V | Scalar, b: V | Scalar): V;
  mul(a: V | Scalar, b: V | Scalar): V;
  /** `min` and `max` keep a NaN in `b`. With a NaN in `a`, or zeros of both signs, they may give either operand. */
  min(a: V | Scalar, b: V | Scalar): V;
  max(a: V | Scalar, b: V | Scalar): V;
  abs(a: V): V;
  compare(a: V | Scalar, comparison: Comparison, b: V | Scalar): Mask;
  select(mask: Mask, whereSet: V | Scalar, whereClear: V | Scalar): V;
  /** Lane `i` takes lane `i ^ distance`. The distance is a power of two below the lane count. */
  swapLanes(a: V, distance: number): V;
}

export interface FloatOps extends LaneOps<Floats, FloatElement> {
  div(a: FloatsLike, b: FloatsLike): Floats;
  sqrt(a: Floats): Floats;
  /** `a * b + c`, fused if the target `hasFusedMulAdd`. */
  mulAdd(a: FloatsLike, b: FloatsLike, c: FloatsLike): Floats;
  round(a: Floats, mode: Rounding): Floats;
  /** The nearest value that the element type holds. */
  narrow(a: Floats, element: FloatElement): Floats;
  fromInts(a: Ints): Floats;
  /** A bitcast, which emits nothing. */
  fromBits(a: Ints): Floats;
  /** Transposes a square of `target.lanes` vectors. */
  transpose(rows: readonly Floats[]): Floats[];
}

export interface IntOps extends LaneOps<Ints, IntElement> {
  /** A constant with its own value in each lane. */
  ofLanes(values: readonly number[]): Ints;
  fromWord(word: Word): Ints;
  /** Gathers from a constant table, which is embedded in the kernel. Indices are not checked. */
  gather(table: Int32Array, indices: Ints): Ints;
  /** Rounds to even. A lane outside the range of i32, or a NaN, gives an unspecified value. */
  fromFloats(a: Floats): Ints;
  /** `a * b + c`, in one instruction if the target `hasIntMulAdd`. */
  mulAdd(a: Ints, b: Ints, c: Ints): Ints;
  /** Interleaves runs of one or two lanes of `a` and `b`, from the low (0) or high (1) half of every four lanes. */
  zip(a: Ints, b: Ints, run: 1 | 2, half: number): Ints;
  /** A bitcast, which emits nothing. */
  bitsOf(a: Floats): Ints;
  and(a: IntsLike, b: IntsLike): Ints;
  or(a: IntsLike, b: IntsLike): Ints;
  xor(a: IntsLike, b: IntsLike): Ints;
  shiftLeft(a: Ints, bits: number): Ints;
  shiftRight(a: Ints, bits: number): Ints;
  shiftRightSigned(a: Ints, bits: number): Ints;
}

/** A `half` is 0 for the low lanes of a vector of 32-bit lanes, and 1 for the high. */
export interface DoubleOps extends LaneOps<Doubles, "f64", Longs> {
  div(a: DoublesLike, b: DoublesLike): Doubles;
  sqrt(a: Doubles): Doubles;
  /** `a * b + c`, fused if the target `hasFusedMulAdd`. */
  mulAdd(a: DoublesLike, b: DoublesLike, c: DoublesLike): Doubles;
  round(a: Doubles, mode: Rounding): Doubles;
  fromFloats(a: Floats, half: number): Doubles;
  toFloats(low: Doubles, high: Doubles): Floats;
  fromInts(a: Ints, half: number): Doubles;
  fromLongs(a: Longs): Doubles;
  /** A bitcast, which emits nothing. */
  fromBits(a: Longs): Doubles;
  /** Transposes a square of `target.lanes / 2` vectors. */
  transpose(rows: readonly Doubles[]): Doubles[];
}

export interface LongOps extends LaneOps<Longs, "i64", Longs, number | bigint> {
  /** Extends the sign, so a mask stays a mask. */
  fromInts(a: Ints, half: number): Longs;
  /** As for `IntOps`, with each entry read as unsigned. */
  gather(table: Int32Array, indices: Longs): Longs;
  /** Keeps the low 32 bits of each lane. */
  toInts(low: Longs, high: Longs): Ints;
  /** Rounds to even, and wraps. A lane of 2^83 or more in size, or a NaN, gives an unspecified value. */
  fromDoubles(a: Doubles): Longs;
  /** A bitcast, which emits nothing. */
  bitsOf(a: Doubles): Longs;
  and(a: LongsLike, b: LongsLike): Longs;
  or(a: LongsLike, b: LongsLike): Longs;
  xor(a: LongsLike, b: LongsLike): Longs;
  shiftLeft(a: Longs, bits: number): Longs;
  shiftRight(a: Longs, bits: number): Longs;
}

/** Packed int16 and int8 arithmetic within each 32-bit lane, from which quantised matmuls are built. */
export interface PackedOps {
  addInt16(a: Ints, b: IntsLike): Ints;
  shiftLeftInt16(a: Ints, bits: number): Ints;
  shiftRightSignedInt16(a: Ints, bits: number): Ints;
  /** `pmaddwd`: each lane is the sum of its two products of signed int16s. */
  dotInt16(a: Ints, b: IntsLike): Ints;
  /** `pmaddubsw`: each int16 is the saturated sum of two byte products. Needs `target.hasMaddubs`. */
  maddubs(unsigned: Ints, signed: IntsLike): Ints;
  /**
   * The int8 dot product, `sdot` or `vpdpbusd`: each lane is `sum` plus its four byte products. `target.int8Dot` gives
   * the signedness of `a`; `b` is signed, and never -128.
   */
  dotInt8(a: Ints, b: Ints, sum: IntsLike): Ints;
  /** `sdot` by element: `dotInt8` with one lane of `b` in the place of every lane. Needs `target.hasDotByLane`. */
  dotInt8ByLane(a: Ints, b: Ints, lane: number, sum: IntsLike): Ints;
  /**
   * `smmla`: `a` and `b` are 2x8 matrices of signed bytes, and `sum` gains the 2x2 matrix `a b^T`. All are row-major.
   * Needs `target.hasInt8Matmul`.
   */
  matmulInt8(a: Ints, b: Ints, sum: IntsLike): Ints;
  /** `pshufb` or `tbl`: each byte indexes a table of sixteen bytes. Indices must be below sixteen. */
  lookUp(table: ArrayLike<number>, indices: Ints): Ints;
  /** In each lane, byte `i` takes byte `sources[i]`, or zero if that is negative. */
  shuffleBytes(a: Ints, sources: readonly number[]): Ints;
}

type NonElementwise = "load" | "broadcast" | "store" | "swapLanes" | "transpose" | "zip" | "ofLanes" | "fromWord";

/** The elementwise subset of the language, with no memory access or cross-lane operation. WGSL implements it too. */
export interface Arithmetic {
  readonly f32: Omit<FloatOps, NonElementwise>;
  readonly i32: Omit<IntOps, NonElementwise | "mulAdd">;
  readonly packed: Pick<PackedOps, "shiftRightSignedInt16" | "lookUp" | "shuffleBytes">;
  /** An optional slow path behind a branch: gives `fast` if no lane of the mask is set, and otherwise `fixUp()`. */
  fixUpIfAny?<Values extends Vector[]>(mask: Ints, fast: Values, fixUp: () => Values): Values;
}

/** The same for 64-bit lanes, which only the CPU targets have. */
export interface Arithmetic64 {
  readonly f64: DoubleOps;
  readonly i64: LongOps;
  fixUpIfAny<Values extends Vector64[]>(mask: Longs, fast: Values, fixUp: () => Values): Values;
  /** Applies `step` to every lane as many times as the largest of `counts`, which are from 0 up to 2^31. */
  iterate(counts: Longs, initial: Doubles, step: (value: Doubles) => Doubles): Doubles;
}

export interface LoopOptions {
  /** A vector that would have to be spilled inside this loop throws `RegisterPressure` instead. */
  readonly hot?: boolean;
}

export interface Emitter {
  readonly target: Target;
  readonly word: WordOps;
  readonly f32: FloatOps;
  readonly i32: IntOps;
  readonly f64: DoubleOps;
  readonly i64: LongOps;
  readonly packed: PackedOps;

  /** This thread's scratch memory, aligned to 64 bytes. Do not change the register. */
  readonly scratch: Word;
  /** Loads the call's argument at this index into a new register. */
  argument(index: number): Word;
  /** The address of an argument, for broadcasting its low 32 bits. */
  argumentAddress(index: number): Address;

  /** Assigns to a register. The move is coalesced if `value` was just computed and is not used again. */
  set<R extends Word | Vector | Vector64>(register: R, value: R | number): void;
  /** Emits a loop that runs `count` times, or not at all if that is below one. The count is read once. */
  repeat(count: WordLike, body: () => void, options?: LoopOptions): void;
  when(condition: Condition, then: () => void, otherwise?: () => void): void;
  /** Prefetches one cache line, or one for each `CACHE_LINE` of `bytes`. It never faults, whatever the address. */
  prefetch(address: Address, bytes?: number): void;
  /** The same for lines that will be stored to. It takes them from other cores' caches, so that the stores need not. */
  prefetchForWrite(address: Address, bytes?: number): void;
  /**
   * On a target that `hoistsLoads`, forces these values to be computed before any later load. Name a value in every
   * later barrier until it is used, or V8 computes it once for the barrier and again, late, for its use.
   */
  schedulingBarrier(vectors: readonly (Vector | Vector64)[]): void;
  /** Ends the kernel and fails the run. The 32-bit detail, such as a bad index, goes to the first scratch bytes. */
  fail(detail: Word): void;
}

/** An instruction set's capabilities. Kernels test these, and never the name. */
export interface Target {
  readonly name: string;
  readonly lanes: number;
  /** How many vectors a hot loop can keep in registers. */
  readonly vectorRegisters: number;
  readonly hasFusedMulAdd: boolean;
  /** Whether the target has `maddubs`: x86-64's `pmaddubsw`, or a relaxed SIMD dot product that compiles to it. */
  readonly hasMaddubs: boolean;
  /** If the target has `dotInt8`, the signedness of its first operand: signed for `sdot`, unsigned for `vpdpbusd`. */
  readonly int8Dot?: "signed" | "unsigned";
  readonly hasDotByLane?: boolean;
  readonly hasInt8Matmul?: boolean;
  readonly hasIntMulAdd?: boolean;
  /** Whether loading f16 is a single instruction. */
  readonly hasF16Loads: boolean;
  /** Whether partial vectors, and 32-bit elements at a stride of two, move at about the cost of a whole vector. */
  readonly hasMaskedMoves: boolean;
  /** Whether a later compiler (V8) hoists all loads in straight-line code, each into a register of its own. */
  readonly hoistsLoads: boolean;
  readonly tuning: Tuning;
  /**
   * Machine code, or a WebAssembly module, for `kernel(arguments, scratch)`, which returns 0, or 1 after `fail`.
   * Each argument takes 8 bytes, as a little-endian two's complement integer.
   */
  assemble(body: (k: Emitter) => void): Uint8Array;
  /** The same, with points at which to pause: a large kernel takes tens of milliseconds before the JIT has warmed up. */
  assembleInPhases(body: (k: Emitter) => void): Generator<undefined, Uint8Array>;
}

/** Parameters that were measured on a target's processors, and do not follow from its lanes and registers. */
export interface Tuning {
  /** How much of L2 a GEMM's block of B may take. */
  readonly l2BlockBytes: number;
  /** Whether loads outrun the hardware prefetchers, so that kernels prefetch even short runs and data that is in L2. */
  readonly aggressivePrefetch: boolean;
  /** Up to this M, a quantised matmul takes the GEMV microkernel, which unpacks weights in registers. */
  readonly maxGemvRows: number;
  /**
   * The register tile of the quantised GEMM. Its partial sums take about half of the registers. Products in int16 are
   * twice as many for each accumulator, so there a taller tile can pay for spilling the accumulators.
   */
  readonly quantizedGemmTile: { readonly rows: number; readonly vectors: number; readonly int16Rows?: number };
  /** How many output channels a direct convolution's tile has. */
  readonly convolutionRows: number;
  /** How many output channels Winograd's tile has, where the outputs come in such multiples. */
  readonly winogradOutputs: number;
}

/** Measured with AVX2, on Zen and Xeon processors. Other targets override what differs. */
export const BASE_TUNING: Tuning = {
  l2BlockBytes: 256 * 1024,
  aggressivePrefetch: false,
  maxGemvRows: 8,
  quantizedGemmTile: { rows: 4, vectors: 2, int16Rows: 6 },
  convolutionRows: 4,
  winogradOutputs: 16,
};

/** Thrown by `assemble` when a hot loop needs more vector registers than there are: choose a smaller tile. */
export class RegisterPressure extends Error {}
