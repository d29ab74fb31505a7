import { GgmlError } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import type { TensorInfo, TensorSource } from "../../dtypes/layout.js";
import { bytesFor, type DType, elementCount, hasWholeBlocks, LAYOUTS, parseDType } from "../../dtypes/layout.js";
import { describe, quote, shapeText, withContext } from "../messages.js";

/** Fills `target` from a range that is known to lie within a tensor. */
export type RangeReader = (target: Uint8Array, byteOffset: number) => Promise<void>;

export interface LazyTensor extends TensorInfo {
  readonly readRange: RangeReader;
  /** Its bytes where they lie, if it is in memory. They are the user's, who may transfer them at any `await`. */
  readonly borrow?: () => Uint8Array;
}

/** Tensors are converted this many values at a time, which takes a few milliseconds. A multiple of every block. */
export const CHUNK_VALUES = 2 ** 19;

/** How many bytes a tensor takes in a file, which is how many `readBytes` can give. */
export function storedBytes({ dtype, shape }: TensorInfo): number {
  return bytesFor(dtype, elementCount(shape));
}

export function isExtent(value: unknown): value is number {
  return Number.isSafeInteger(value) && (value as number) >= 0;
}

/** Adds the tensor's name to an error of ours. */
export function forTensor<T>(name: string, action: () => T): T {
  return withContext(`tensor ${quote(name)}`, action);
}

/** Checks a description that came from a caller. */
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

/** The tensors of a source that came from a caller, checked. */
export function lazyTensorsOf(source: TensorSource & { unknownTensors?: readonly UnknownTensor[] }): LazyTensor[] {
  if (!Array.isArray(source?.tensors) || typeof source.readBytes !== "function") {
    const expected = "a TensorSource, such as an open file or the result of tensorsOf";
    throw new GgmlError("ARGUMENT", `expected ${expected}, but got ${describe(source)}`);
  }
  // They are not among `tensors`, so going on would lose them silently.
  if (source.unknownTensors?.length) throw unknownTypeError("copy the whole file", source.unknownTensors[0]);
  return source.tensors.map(({ name, dtype, shape }: TensorInfo) => {
    checkTensorInfo({ name, dtype, shape });
    return { name, dtype, shape, readRange: (target, byteOffset) => source.readBytes(name, target, byteOffset) };
  });
}

/**
 * Serves any byte range of a tensor whose bytes can be made only in whole units of `unitLength` values.
 * `produce` gets a bounded number of units at a time, and the event loop has its turns between them.
 */
export function blockwiseReader(
  dtype: DType,
  unitLength: number,
  produce: (bytes: Uint8Array, firstValue: number, valueCount: number) => Promise<void>,
): RangeReader {
  const unitBytes = bytesFor(dtype, unitLength);
  return async (target: Uint8Array, byteOffset: number): Promise<void> => {
    for (let done = 0; done < target.length; ) {
      const skip = (byteOffset + done) % unitBytes;
      const firstValue = ((byteOffset + done - skip) / unitBytes) * unitLength;
      const units = Math.min(Math.floor((target.length - done) / unitBytes), Math.ceil(CHUNK_VALUES / unitLength));
      if (skip === 0 && units > 0) {
        await produce(target.subarray(done, done + units * unitBytes), firstValue, units * unitLength);
        done += units * unitBytes;
      } else {
        const unit = new Uint8Array(unitBytes);
        await produce(unit, firstValue, unitLength);
        target.set(unit.subarray(skip, skip + target.length - done), done);
        done += unitBytes - skip;
      }
      await yieldIfDue();
    }
  };
}

/** A tensor of a type that ggml has retired, or that is newer than this library. It is listed, but cannot be read. */
export interface UnknownTensor {
  readonly name: string;
  /** The type's number in the file. */
  readonly typeId: number;
  readonly shape: readonly number[];
  /** Its place among all tensors of the file, known and unknown. */
  readonly index: number;
}

export function unknownTypeError(action: string, { name, typeId }: UnknownTensor): GgmlError {
  const reason = "which ggml has retired, or which is newer than this ggml-ts";
  return new GgmlError(
    "UNSUPPORTED",
    `cannot ${action}: tensor ${quote(name)} has the type number ${typeId}, ${reason}`,
  );
}
