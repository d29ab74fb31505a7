// A lazy tensor is a name, a dtype, a shape and a function that reads any byte range. File readers produce them,
// conversions wrap them and writers stream them, so a model never has to be in memory all at once.
import { GgmlError } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import {
  bytesFor,
  type DType,
  elementCount,
  hasWholeBlocks,
  LAYOUTS,
  parseDType,
  type TensorInfo,
  type TensorSource,
} from "../../dtypes/layout.js";
import { describe, quote, shapeText, withContext } from "../messages.js";

/** Fills `target` from a byte range that the caller has checked against the tensor's size. */
export type RangeReader = (target: Uint8Array, byteOffset: number) => Promise<void>;

export interface LazyTensor extends TensorInfo {
  readonly readRange: RangeReader;
  /**
   * A zero-copy view, if the tensor is in memory. The user may transfer the buffer, so hold no view over an `await`.
   */
  readonly borrow?: () => Uint8Array;
}

/** A tensor of a type that ggml has retired, or that is newer than this library. It is listed, but cannot be read. */
export interface UnknownTensor {
  readonly name: string;
  /** The type id in the file. */
  readonly typeId: number;
  readonly shape: readonly number[];
  /** The tensor's position among all those in the file, known and unknown. */
  readonly index: number;
}

/** How many values are converted at a time, which takes a few milliseconds. A multiple of every block length. */
export const CHUNK_VALUES = 2 ** 19;

/** Validates a user's `TensorSource`, and wraps its tensors. */
export function lazyTensorsOf(source: TensorSource & { unknownTensors?: readonly UnknownTensor[] }): LazyTensor[] {
  if (!Array.isArray(source?.tensors) || typeof source.readBytes !== "function") {
    const expected = "a TensorSource, such as an open file or the result of tensorsOf";
    throw new GgmlError("ARGUMENT", `expected ${expected}, but got ${describe(source)}`);
  }
  // Unknown tensors are not in `tensors`, so carrying on would drop them silently.
  if (source.unknownTensors?.length) throw unknownTypeError("copy the whole file", source.unknownTensors[0]);
  return source.tensors.map(({ name, dtype, shape }: TensorInfo) => {
    checkTensorInfo({ name, dtype, shape });
    return { name, dtype, shape, readRange: (target, byteOffset) => source.readBytes(name, target, byteOffset) };
  });
}

/** Validates a user's tensor name, dtype and shape. */
export function checkTensorInfo({ name, dtype, shape }: TensorInfo): void {
  if (typeof name !== "string")
    throw new GgmlError("ARGUMENT", `a tensor's name is a string, but got ${describe(name)}`);
  forTensor(name, () => {
    const { blockLength } = LAYOUTS[parseDType(dtype)];
    if (!Array.isArray(shape) || !shape.every(isExtent) || !isExtent(storedBytes({ name, dtype, shape }))) {
      const given = Array.isArray(shape) ? shapeText(shape) : describe(shape);
      throw new GgmlError("SHAPE", `a shape is an array of whole numbers, with a product below 2^53, but got ${given}`);
    }
    if (!hasWholeBlocks(dtype, shape)) {
      const rule = `${dtype} needs a last axis that is a multiple of ${blockLength}`;
      throw new GgmlError("SHAPE", `${rule}, but the shape is ${shapeText(shape)}; use a plain type for this tensor`);
    }
  });
}

/** A tensor's size in a file, in bytes, which is also how many `readBytes` can give. */
export function storedBytes({ dtype, shape }: TensorInfo): number {
  return bytesFor(dtype, elementCount(shape));
}

export function isExtent(value: unknown): value is number {
  return Number.isSafeInteger(value) && (value as number) >= 0;
}

/**
 * Serves any byte range of a tensor whose bytes can be produced only in whole blocks of `blockLength` values.
 * `produce` gets about `CHUNK_VALUES` at most, and the reader yields to the event loop between calls.
 */
export function blockwiseReader(
  dtype: DType,
  blockLength: number,
  produce: (bytes: Uint8Array, firstValue: number, valueCount: number) => Promise<void>,
): RangeReader {
  const blockBytes = bytesFor(dtype, blockLength);
  return async (target: Uint8Array, byteOffset: number): Promise<void> => {
    for (let done = 0; done < target.length; ) {
      const skip = (byteOffset + done) % blockBytes;
      const firstValue = ((byteOffset + done - skip) / blockBytes) * blockLength;
      const blocks = Math.min(Math.floor((target.length - done) / blockBytes), Math.ceil(CHUNK_VALUES / blockLength));
      if (skip === 0 && blocks > 0) {
        await produce(target.subarray(done, done + blocks * blockBytes), firstValue, blocks * blockLength);
        done += blocks * blockBytes;
      } else {
        // A partial block, at either end of the range.
        const block = new Uint8Array(blockBytes);
        await produce(block, firstValue, blockLength);
        target.set(block.subarray(skip, skip + target.length - done), done);
        done += blockBytes - skip;
      }
      await yieldIfDue();
    }
  };
}

const spareBuffers: WeakRef<ArrayBuffer>[] = [];

/** Lends a buffer with any contents. Faulting in fresh pages for each part of a tensor costs more than reading it. */
export async function withScratch<T>(
  byteLength: number,
  use: (bytes: Uint8Array<ArrayBuffer>) => Promise<T>,
): Promise<T> {
  const spare = spareBuffers.pop()?.deref();
  const buffer = spare && spare.byteLength >= byteLength ? spare : new ArrayBuffer(byteLength);
  const result = await use(new Uint8Array(buffer, 0, byteLength));
  spareBuffers.push(new WeakRef(buffer));
  return result;
}

/** Adds the tensor's name to any `GgmlError` that `action` throws. */
export function forTensor<T>(name: string, action: () => T): T {
  return withContext(`tensor ${quote(name)}`, action);
}

export function unknownTypeError(action: string, { name, typeId }: UnknownTensor): GgmlError {
  const reason = "which ggml has retired, or which is newer than this ggml-ts";
  const message = `cannot ${action}: tensor ${quote(name)} has the type number ${typeId}, ${reason}`;
  return new GgmlError("UNSUPPORTED", message);
}
