/**
 * The kernel language. A kernel is a TypeScript function that calls an `Emitter`; each call appends instructions, in
 * the author's order. JavaScript loops unroll, and `repeat` emits a loop.
 *
 * Every operation returns a new virtual register. A register can be changed with `set`, which is how values cross
 * iterations and branches. It may be used only inside the `repeat` or `when` body that made it.
 */

/** A pointer-sized integer: 32 bits in WASM. Counts and indices are signed; pointers are added to, never compared. */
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

/** A number stands for a constant (in every lane), and holds no register between uses. */
export type WordLike = Word | number;
export type FloatsLike = Floats | number;
export type IntsLike = Ints | number;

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

/** The bytes that one `prefetch` brings. */
export const CACHE_LINE = 64;

export interface Access {
  /** Touches only the first `lanes` elements in memory. A load gives zero in the other lanes. */
  readonly lanes?: number;
  /** Bytes from one lane's element to the next, where they are not adjacent. */
  readonly stride?: WordLike;
}

/** Signed for integers. With a NaN, only `ne` holds. */
export type Comparison = "eq" | "ne" | "lt" | "le" | "gt" | "ge";
export type Condition = readonly [Word, Comparison, WordLike];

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
  /** Writes the low 32 bits. */
  store(address: Address, value: Word): void;
}

/** What both kinds of vector can do. Narrow elements widen on loading, and round (to even) or wrap on storing. */
export interface LaneOps<V extends Vector, Element> {
  /** A new register with this value. */
  of(value: V | number): V;
  load(element: Element, address: Address, access?: Access): V;
  /** Loads one element into every lane. */
  broadcast(element: Element, address: Address): V;
  store(element: Element, address: Address, value: V, access?: Access): void;
  add(a: V | number, b: V | number): V;
  sub(a: V | number, b: V | number): V;
  mul(a: V | number, b: V | number): V;
  /** `min` and `max` keep a NaN in `b`. With a NaN in `a`, or zeros of both signs, they may give either operand. */
  min(a: V | number, b: V | number): V;
  max(a: V | number, b: V | number): V;
  abs(a: V): V;
  compare(a: V | number, comparison: Comparison, b: V | number): Ints;
  select(mask: Ints, whereSet: V | number, whereClear: V | number): V;
  /** Lane `i` takes lane `i ^ distance`. The distance is a power of two below the lane count. */
  swapLanes(a: V, distance: number): V;
}

export interface FloatOps extends LaneOps<Floats, FloatElement> {
  div(a: FloatsLike, b: FloatsLike): Floats;
  sqrt(a: Floats): Floats;
  /** `a * b + c`, with one rounding where the target has that. */
  mulAdd(a: FloatsLike, b: FloatsLike, c: FloatsLike): Floats;
  round(a: Floats, mode: "even" | "down" | "up" | "zero"): Floats;
  /** The nearest value that the element type holds. */
  narrow(a: Floats, element: FloatElement): Floats;
  fromInts(a: Ints): Floats;
  /** The same register, seen as floats. */
  fromBits(a: Ints): Floats;
  /** Transposes a square of `target.lanes` vectors. */
  transpose(rows: readonly Floats[]): Floats[];
}

export interface IntOps extends LaneOps<Ints, IntElement> {
  /** A constant with its own value in each lane. */
  ofLanes(values: readonly number[]): Ints;
  fromWord(word: Word): Ints;
  /** Each lane takes its own entry of a table, which becomes part of the kernel. Indices must lie within it. */
  gather(table: Int32Array, indices: Ints): Ints;
  /** Rounds to even. A lane outside the range of i32, or a NaN, gives an unspecified value. */
  fromFloats(a: Floats): Ints;
  /** The same register, seen as integers. */
  bitsOf(a: Floats): Ints;
  and(a: IntsLike, b: IntsLike): Ints;
  or(a: IntsLike, b: IntsLike): Ints;
  xor(a: IntsLike, b: IntsLike): Ints;
  shiftLeft(a: Ints, bits: number): Ints;
  shiftRight(a: Ints, bits: number): Ints;
  shiftRightSigned(a: Ints, bits: number): Ints;
}

/** Arithmetic on the 16-bit halves and the bytes of each lane, from which quantised products are built. */
export interface PackedOps {
  addInt16(a: Ints, b: IntsLike): Ints;
  shiftLeftInt16(a: Ints, bits: number): Ints;
  shiftRightSignedInt16(a: Ints, bits: number): Ints;
  /** Per lane: the two products of signed halves, summed in 32 bits. */
  dotInt16(a: Ints, b: IntsLike): Ints;
  /** Per half: the two products of unsigned and signed bytes, summed with saturation. Needs `target.hasMaddubs`. */
  maddubs(unsigned: Ints, signed: IntsLike): Ints;
  /** Per lane: `sum` plus four products of bytes. `target.int8Dot` says how `a` is read; `b` is signed, and not -128. */
  dotInt8(a: Ints, b: Ints, sum: IntsLike): Ints;
  /** Per byte: the entry of a table of sixteen bytes. Indices must be below sixteen. */
  lookUp(table: ArrayLike<number>, indices: Ints): Ints;
  /** Per lane: byte `i` takes byte `sources[i]`, or zero where that is negative. */
  shuffleBytes(a: Ints, sources: readonly number[]): Ints;
}

type Positional = "load" | "broadcast" | "store" | "swapLanes" | "transpose" | "ofLanes" | "fromWord";

/** The part of the language in which a lane knows nothing of memory or of other lanes. WGSL has it too. */
export interface Arithmetic {
  readonly f32: Omit<FloatOps, Positional>;
  readonly i32: Omit<IntOps, Positional>;
  readonly packed: Pick<PackedOps, "shiftRightSignedInt16" | "lookUp" | "shuffleBytes">;
  /** Where it is offered: `usual` as it is if no lane of the mask is set, and otherwise what `mend` makes of it. */
  fixUpIfAny?<Values extends Vector[]>(mask: Ints, usual: Values, mend: () => Values): Values;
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
  readonly packed: PackedOps;

  /** This thread's own memory, aligned to 64 bytes. Do not change the register. */
  readonly scratch: Word;
  /** Loads the call's argument at this index into a new register. */
  argument(index: number): Word;
  /** Where that argument lies, to broadcast the 32 bits that it holds. */
  argumentAddress(index: number): Address;

  /** Changes a register. Where `value` was just computed and is not used again, this costs no move. */
  set<R extends Word | Vector>(register: R, value: R | number): void;
  /** Runs the body `count` times; never, if that is below one. The count is read once. */
  repeat(count: WordLike, body: () => void, options?: LoopOptions): void;
  when(condition: Condition, then: () => void, otherwise?: () => void): void;
  /** A hint, which may name any address. */
  prefetch(address: Address): void;
  /**
   * A hint for a target that `hoistsLoads`: these are computed before anything further is loaded. Name a value in every
   * later hint until it is used, or V8 computes it once for the hint and again, late, for its use.
   */
  schedulingBarrier(vectors: readonly Vector[]): void;
  /** Ends the kernel and fails the run. The 32-bit detail, such as a bad index, goes to the first scratch bytes. */
  fail(detail: Word): void;
}

/** An instruction set, as kernels see it. */
export interface Target {
  readonly name: string;
  readonly lanes: number;
  /** How many vectors a hot loop can keep in registers. */
  readonly vectorRegisters: number;
  readonly hasFusedMulAdd: boolean;
  readonly hasMaddubs: boolean;
  /** How `dotInt8` reads its first operand, if the target has it. */
  readonly int8Dot?: "signed" | "unsigned";
  /** Whether loading f16 is a single instruction. */
  readonly hasF16Loads: boolean;
  /** Whether partial vectors, and 32-bit elements at a stride of two, move at about the cost of a whole vector. */
  readonly hasMaskedMoves: boolean;
  /** Whether a compiler follows that does all the loads of straight-line code first, each in a register of its own. */
  readonly hoistsLoads: boolean;
  readonly tuning: Tuning;
  /**
   * Machine code, or a WebAssembly module, for `kernel(arguments, scratch)`, which returns 0, or 1 after `fail`.
   * Each argument takes 8 bytes, as a little-endian two's complement integer.
   */
  assemble(body: (k: Emitter) => void): Uint8Array;
}

/** Thrown by `assemble` when a hot loop needs more vector registers than there are: choose a smaller tile. */
export class RegisterPressure extends Error {}

/** What was found by measuring on a target's processors, where its lanes and registers do not decide. */
export interface Tuning {
  /** How much of L2 a GEMM's block of B may take. */
  readonly l2BlockBytes: number;
  /** Whether loads outrun the hardware's prefetchers, so that kernels prefetch even short runs, and what is in L2. */
  readonly aggressivePrefetch: boolean;
  /** Up to this many rows, a quantised matmul unpacks its weights in the microkernel, and not beforehand. */
  readonly maxGemvRows: number;
  /** The tile that multiplies weights unpacked beforehand. Its partial sums take about half of the registers. */
  readonly quantizedGemmTile: { readonly rows: number; readonly vectors: number };
  /** How many output channels a direct convolution's tile has. */
  readonly convolutionRows: number;
  /** How many output channels Winograd's tile has, where the outputs come in such multiples. */
  readonly winogradOutputs: number;
}

/** Measured with AVX2, on Zen and Xeon processors. Other targets change what they must. */
export const BASE_TUNING: Tuning = {
  l2BlockBytes: 256 * 1024,
  aggressivePrefetch: false,
  maxGemvRows: 8,
  quantizedGemmTile: { rows: 4, vectors: 2 },
  convolutionRows: 4,
  winogradOutputs: 16,
};
