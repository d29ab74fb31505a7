// Converts a lazy tensor to another dtype as it is read. The tensor is cut into chunks, each of which a `Transcoder`
// decodes to floats and encodes again. A chunk is cut into slices where the work must yield or be shared by threads.
import { yieldIfDue } from "../../base/host/event-loop.js";
import { decode, encode } from "../../dtypes/codec.js";
import { bytesFor, type DType, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import { blockwiseReader, checkTensorInfo, forTensor, type LazyTensor } from "./lazy-tensor.js";

/** Fills an array with a chunk's bytes in the source dtype. */
export interface ChunkReader {
  (stored: Uint8Array): Promise<void>;
  /** A zero-copy view of the chunk. See `LazyTensor.borrow`. */
  readonly borrow?: () => Uint8Array;
}

/** Fills `bytes` with a chunk in the target dtype. */
export type Transcoder = (chunk: TranscodeChunk, read: ChunkReader, bytes: Uint8Array) => Promise<void>;

/** Plain data, so that it can be posted to a worker. */
interface Conversion {
  readonly name: string;
  readonly from: DType;
  readonly to: DType;
  /** The importance matrix's weight for each column. */
  readonly importance: Float32Array | undefined;
}

/** `count` values from index `first`. Both are multiples of the conversion's granularity. */
export interface TranscodeChunk extends Conversion {
  readonly first: number;
  readonly count: number;
}

// Reused between chunks, since faulting in fresh pages for each would add a third to the time of quantising it.
let storedScratch: WeakRef<ArrayBuffer> | undefined;
let valueScratch: WeakRef<ArrayBuffer> | undefined;

/** Types with values that f32 cannot hold. */
const WIDE_TYPES: ReadonlySet<DType> = new Set(["i32", "i64", "f64"]);

/** The slowest encoder takes a few milliseconds for this many values. */
const SLICE_VALUES = 4096;

/** Returns the tensor in another dtype, converted as it is read. */
export function recode(
  tensor: LazyTensor,
  dtype: DType,
  transcoder: Transcoder = transcodeInline,
  importance?: Float32Array,
): LazyTensor {
  const { name, shape, dtype: from, borrow: borrowTensor } = tensor;
  if (dtype === from) return tensor;
  checkTensorInfo({ name, dtype, shape });
  // Fail now, rather than halfway through a model, if either dtype has no codec.
  forTensor(name, () => {
    decode(from, new Uint8Array(), new Float32Array());
    encode(dtype, new Float32Array(), new Uint8Array(), 0, importance);
  });

  const conversion = { name, from, to: dtype, importance };
  const produce = (bytes: Uint8Array, first: number, count: number): Promise<void> => {
    const [start, end] = [bytesFor(from, first), bytesFor(from, first + count)];
    const read = (stored: Uint8Array): Promise<void> => tensor.readRange(stored, start);
    const borrow = borrowTensor && ((): Uint8Array => borrowTensor().subarray(start, end));
    return transcoder({ ...conversion, first, count }, Object.assign(read, { borrow }), bytes);
  };
  return { name, dtype, shape, readRange: blockwiseReader(dtype, granularityOf(conversion), produce) };
}

/** The default transcoder: the scalar codecs, on the calling thread. */
export const transcodeInline: Transcoder = async (chunk, read, bytes) => {
  const byteLength = bytesFor(chunk.from, chunk.count);
  const stored = new Uint8Array(reuseOrAllocate(storedScratch, byteLength), 0, byteLength);
  storedScratch = undefined; // Concurrent reads must not share it.
  await read(stored);
  if (!isQuantized(chunk.to)) transcode(chunk, stored, bytes);
  else {
    // The scale search for a whole chunk can take a second, which would freeze a web page.
    for (let slice = 0; slice * sliceLength(chunk) < chunk.count; slice++) {
      transcodeSlice(chunk, stored, bytes, slice);
      const pause = yieldIfDue();
      if (pause) await pause;
    }
  }
  storedScratch = new WeakRef(stored.buffer);
};

/** Converts one slice of a chunk. Both arrays span the whole chunk. */
export function transcodeSlice(chunk: TranscodeChunk, stored: Uint8Array, bytes: Uint8Array, slice: number): void {
  const start = slice * sliceLength(chunk);
  const part = { ...chunk, first: chunk.first + start, count: Math.min(sliceLength(chunk), chunk.count - start) };
  transcode(part, stored.subarray(bytesFor(chunk.from, start)), bytes.subarray(bytesFor(chunk.to, start)));
}

/** Converts a chunk with the scalar codecs. `stored` must be aligned to its element size. */
export function transcode(chunk: TranscodeChunk, stored: Uint8Array, bytes: Uint8Array): void {
  forTensor(chunk.name, () => encode(chunk.to, decodeChunk(chunk, stored), bytes, chunk.first, chunk.importance));
}

function decodeChunk({ from, count }: TranscodeChunk, stored: Uint8Array): Float32Array | Float64Array {
  const Values = WIDE_TYPES.has(from) ? Float64Array : Float32Array;
  if (from === "f32" || from === "f64") return new Values(stored.buffer as ArrayBuffer, stored.byteOffset, count);
  const buffer = reuseOrAllocate(valueScratch, count * Values.BYTES_PER_ELEMENT);
  if (buffer !== valueScratch?.deref()) valueScratch = new WeakRef(buffer);
  const values = new Values(buffer, 0, count);
  decode(from, stored.subarray(0, bytesFor(from, count)), values);
  return values;
}

function reuseOrAllocate(scratch: WeakRef<ArrayBuffer> | undefined, byteLength: number): ArrayBuffer {
  const buffer = scratch?.deref();
  return buffer && buffer.byteLength >= byteLength ? buffer : new ArrayBuffer(byteLength);
}

export function sliceLength(conversion: Conversion): number {
  const granularity = granularityOf(conversion);
  return Math.ceil(SLICE_VALUES / granularity) * granularity;
}

/** The smallest number of values that can be converted independently. */
function granularityOf({ from, to, importance }: Conversion): number {
  // Block lengths are powers of two, so the longer holds whole blocks of both.
  return Math.max(LAYOUTS[from].blockLength, LAYOUTS[to].blockLength, importance?.length ?? 0);
}
