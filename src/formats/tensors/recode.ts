import { yieldIfDue } from "../../base/host/event-loop.js";
import { decode, encode } from "../../dtypes/codec.js";
import { bytesFor, type DType, isQuantized } from "../../dtypes/layout.js";
import { checkTensorInfo, forTensor, type LazyTensor, readerInUnits } from "./lazy-tensor.js";
import { type Chunk, pieceLength, transcode, transcodePiece, unitLengthOf } from "./transcode.js";

/** Fills an array with a chunk as it is stored. */
export interface ChunkReader {
  (stored: Uint8Array): Promise<void>;
  /** The chunk where it lies, as `LazyTensor` has it. */
  readonly held?: () => Uint8Array;
}

/** Fills `bytes` with a chunk in its new dtype. */
export type Transcoder = (chunk: Chunk, read: ChunkReader, bytes: Uint8Array) => Promise<void>;

/** The last chunk's memory. Fresh pages for each would cost a third as much again as quantising them. */
let spare: WeakRef<ArrayBuffer> | undefined;

/** Uses the plain encoders, on the calling thread. */
export const transcodeHere: Transcoder = async (chunk, read, bytes) => {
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
    for (let piece = 0; piece * pieceLength(chunk) < chunk.count; piece++) {
      transcodePiece(chunk, stored, bytes, piece);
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
  transcoder: Transcoder = transcodeHere,
  importance?: Float32Array,
): LazyTensor {
  const { name, shape, dtype: from, held: whole } = tensor;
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
    const held = whole && ((): Uint8Array => whole().subarray(start, end));
    return transcoder({ ...conversion, first, count }, Object.assign(read, { held }), bytes);
  };
  return { name, dtype, shape, readRange: readerInUnits(dtype, unitLengthOf(conversion), produce) };
}
