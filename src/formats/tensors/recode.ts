import { yieldIfDue } from "../../base/host/event-loop.js";
import { decode, encode } from "../../dtypes/codec.js";
import { bytesFor, type DType, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import { blockwiseReader, checkTensorInfo, forTensor, type LazyTensor } from "./lazy-tensor.js";

/** Fills an array with a chunk as it is stored. */
export interface ChunkReader {
  (stored: Uint8Array): Promise<void>;
  /** The chunk where it lies, as `LazyTensor` has it. */
  readonly borrow?: () => Uint8Array;
}

/** Fills `bytes` with a chunk in its new dtype. */
export type Transcoder = (chunk: TranscodeChunk, read: ChunkReader, bytes: Uint8Array) => Promise<void>;

/** The last chunk's memory. Fresh pages for each would cost a third as much again as quantising them. */
let spare: WeakRef<ArrayBuffer> | undefined;

/** Uses the plain encoders, on the calling thread. */
export const transcodeInline: Transcoder = async (chunk, read, bytes) => {
  const byteLength = bytesFor(chunk.from, chunk.count);
  const last = spare?.deref();
  spare = undefined;
  const stored = new Uint8Array(
    last && last.byteLength >= byteLength ? last : new ArrayBuffer(byteLength),
    0,
    byteLength,
  );
  await read(stored);
  if (!isQuantized(chunk.to)) transcode(chunk, stored, bytes);
  else {
    // Searching for a whole chunk's scales can take a second, which a page would feel.
    for (let piece = 0; piece * sliceLength(chunk) < chunk.count; piece++) {
      transcodeSlice(chunk, stored, bytes, piece);
      const pause = yieldIfDue();
      if (pause) await pause;
    }
  }
  spare = new WeakRef(stored.buffer);
};

/** The same values in another dtype, converted as they are read. */
export function recode(
  tensor: LazyTensor,
  dtype: DType,
  transcoder: Transcoder = transcodeInline,
  importance?: Float32Array,
): LazyTensor {
  const { name, shape, dtype: from, borrow: whole } = tensor;
  if (dtype === from) return tensor;
  checkTensorInfo({ name, dtype, shape });
  // Fails now, and not halfway through a model, if either type has no codec.
  forTensor(name, () => {
    decode(from, new Uint8Array(), new Float32Array());
    encode(dtype, new Float32Array(), new Uint8Array(), 0, importance);
  });

  const conversion = { name, from, to: dtype, importance };
  const produce = (bytes: Uint8Array, first: number, count: number): Promise<void> => {
    const [start, end] = [bytesFor(from, first), bytesFor(from, first + count)];
    const read = (stored: Uint8Array): Promise<void> => tensor.readRange(stored, start);
    const borrow = whole && ((): Uint8Array => whole().subarray(start, end));
    return transcoder({ ...conversion, first, count }, Object.assign(read, { borrow }), bytes);
  };
  return { name, dtype, shape, readRange: blockwiseReader(dtype, unitLengthOf(conversion), produce) };
}

/** How a tensor changes its dtype. It is plain data, so that it can go to another thread. */
export interface Conversion {
  readonly name: string;
  readonly from: DType;
  readonly to: DType;
  /** One weight a column. */
  readonly importance: Float32Array | undefined;
}

/** `count` values from index `first`, both in whole units. */
export interface TranscodeChunk extends Conversion {
  readonly first: number;
  readonly count: number;
}

/** Types with values that f32 cannot hold. */
const WIDE_TYPES: ReadonlySet<DType> = new Set(["i32", "i64", "f64"]);

/** The fewest values that can be converted on their own. */
export function unitLengthOf({ from, to, importance }: Conversion): number {
  // Block lengths are powers of two, so the longer holds whole blocks of both.
  return Math.max(LAYOUTS[from].blockLength, LAYOUTS[to].blockLength, importance?.length ?? 0);
}

let spareValues: WeakRef<ArrayBuffer> | undefined;

function decoded({ from, count }: TranscodeChunk, stored: Uint8Array): Float32Array | Float64Array {
  const Values = WIDE_TYPES.has(from) ? Float64Array : Float32Array;
  if (from === "f32" || from === "f64") return new Values(stored.buffer as ArrayBuffer, stored.byteOffset, count);
  let buffer = spareValues?.deref();
  if (!buffer || buffer.byteLength < count * Values.BYTES_PER_ELEMENT) {
    buffer = new ArrayBuffer(count * Values.BYTES_PER_ELEMENT);
    spareValues = new WeakRef(buffer);
  }
  const values = new Values(buffer, 0, count);
  decode(from, stored.subarray(0, bytesFor(from, count)), values);
  return values;
}

/** Converts a chunk with the plain codecs. `stored` is aligned to its elements. */
export function transcode(chunk: TranscodeChunk, stored: Uint8Array, bytes: Uint8Array): void {
  forTensor(chunk.name, () => encode(chunk.to, decoded(chunk, stored), bytes, chunk.first, chunk.importance));
}

/** A few milliseconds of the slowest encoder. */
const PIECE_VALUES = 4096;

export function sliceLength(conversion: Conversion): number {
  const unit = unitLengthOf(conversion);
  return Math.ceil(PIECE_VALUES / unit) * unit;
}

/** Converts one piece of a chunk. The arrays hold the whole chunk. */
export function transcodeSlice(chunk: TranscodeChunk, stored: Uint8Array, bytes: Uint8Array, piece: number): void {
  const start = piece * sliceLength(chunk);
  const part = { ...chunk, first: chunk.first + start, count: Math.min(sliceLength(chunk), chunk.count - start) };
  transcode(part, stored.subarray(bytesFor(chunk.from, start)), bytes.subarray(bytesFor(chunk.to, start)));
}
