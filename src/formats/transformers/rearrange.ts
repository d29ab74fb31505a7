// Rearranges a folder's tensors into GGUF's layout as they are read. No step holds more than one matrix in memory.
import { GgmlError } from "../../base/errors.js";
import { bytesFor, type DType, elementCount, isQuantized } from "../../dtypes/layout.js";
import { quote, shapeText } from "../messages.js";
import {
  blockwiseReader,
  type LazyTensor,
  type RangeReader,
  storedBytes,
  withScratch,
} from "../tensors/lazy-tensor.js";
import { recode } from "../tensors/recode.js";

export type { LazyTensor };

/** Small enough that the rows being read and those being written both stay in L1. */
const TILE = 16;
/** Less than this is not worth a read of its own. */
const MIN_READ_BYTES = 2 ** 18;
/** How much of a matrix is read at a time, to be transposed. */
const STRIP_BYTES = 2 ** 21;

/** A tensor in a Hugging Face folder, or one made from those. Its methods read nothing, and keep its type. */
export class FolderTensor {
  readonly shape: readonly number[];
  /** @internal */
  readonly lazy: LazyTensor;

  /** @internal */
  constructor(lazy: LazyTensor) {
    this.shape = lazy.shape;
    this.lazy = lazy;
  }

  reshape(shape: readonly number[]): FolderTensor {
    const keepsBlocks = !isQuantized(this.lazy.dtype) || shape.at(-1) === this.shape.at(-1);
    this.#check(keepsBlocks && elementCount(shape) === elementCount(this.shape), `be reshaped to ${shapeText(shape)}`);
    return new FolderTensor({ ...this.lazy, shape });
  }

  /** The indices from `start` up to `end` of an axis. */
  slice(axis: number, start: number, end: number, step = 1): FolderTensor {
    const { outer, extent, itemBytes, shape } = this.#around(axis);
    const isValid =
      [start, end, step].every(Number.isInteger) && start >= 0 && start < end && end <= extent && step > 0;
    this.#check(isValid, `be sliced from ${start} to ${end} along axis ${axis}`);
    const count = Math.ceil((end - start) / step);
    if (count === extent) return this;
    if (step > 1 || (outer > 1 && count * itemBytes < MIN_READ_BYTES)) {
      return this.take(
        axis,
        Array.from({ length: count }, (_, i) => start + i * step),
      );
    }
    const readRange = inBlocks(count * itemBytes, (block, target, offset) =>
      this.lazy.readRange(target, (block * extent + start) * itemBytes + offset),
    );
    return new FolderTensor({ ...this.lazy, shape: shape(count), readRange });
  }

  /** These indices of an axis, in this order. */
  take(axis: number, indices: readonly number[]): FolderTensor {
    const { outer, extent, itemBytes, shape } = this.#around(axis);
    const isIndex = (index: number): boolean => Number.isInteger(index) && index >= 0 && index < extent;
    this.#check(indices.length > 0 && indices.every(isIndex), `give those indices of axis ${axis}`);
    const group = Math.ceil(MIN_READ_BYTES / (extent * itemBytes));
    const readRange = cachedBlocks(group * indices.length * itemBytes, async (block) => {
      const count = Math.min(group, outer - block * group);
      return withScratch(count * extent * itemBytes, async (source) => {
        await this.lazy.readRange(source, block * group * extent * itemBytes);
        const result = new Uint8Array(count * indices.length * itemBytes);
        takeItems(source, result, { extent, itemBytes, indices });
        return result;
      });
    });
    return new FolderTensor({ ...this.lazy, shape: shape(indices.length), readRange });
  }

  /** Swaps the last two axes. */
  transpose(): FolderTensor {
    const size = bytesFor(this.lazy.dtype, 1);
    this.#check(this.shape.length >= 2 && !isQuantized(this.lazy.dtype) && size <= 4, "be transposed");
    const [rows, columns] = this.shape.slice(-2);
    const stripRows = TILE * Math.ceil(STRIP_BYTES / (TILE * columns * size));
    const readRange = cachedBlocks(rows * columns * size, async (matrix) => {
      const result = new Uint8Array(rows * columns * size);
      for (let top = 0; top < rows; top += stripRows) {
        await withScratch(Math.min(stripRows, rows - top) * columns * size, async (strip) => {
          await this.lazy.readRange(strip, (matrix * rows + top) * columns * size);
          transposeStrip(elementsOf(strip, size), elementsOf(result, size).subarray(top), rows, columns);
        });
      }
      return result;
    });
    return new FolderTensor({ ...this.lazy, shape: [...this.shape.slice(0, -2), columns, rows], readRange });
  }

  /** Applies a function to each value. The result is f32. */
  map(change: (value: number) => number): FolderTensor {
    const floats = recode(this.lazy, "f32");
    const readRange = blockwiseReader("f32", 1, async (bytes, first, count) => {
      const values = new Float32Array(count);
      await floats.readRange(new Uint8Array(values.buffer), 4 * first);
      bytes.set(new Uint8Array(values.map((value) => change(value)).buffer));
    });
    return new FolderTensor({ ...floats, readRange });
  }

  /** The tensor as `[outer, extent, item]`, with that axis in the middle. */
  #around(axis: number): { outer: number; extent: number; itemBytes: number; shape(extent: number): number[] } {
    const { dtype, shape } = this.lazy;
    const at = axis < 0 ? axis + shape.length : axis;
    this.#check(at in shape && !(isQuantized(dtype) && at === shape.length - 1), `be indexed along axis ${axis}`);
    return {
      outer: elementCount(shape.slice(0, at)),
      extent: shape[at],
      itemBytes: bytesFor(dtype, elementCount(shape.slice(at + 1))),
      shape: (extent: number): number[] => shape.with(at, extent),
    };
  }

  #check(holds: boolean, action: string): void {
    if (holds) return;
    const { name, dtype, shape } = this.lazy;
    throw new GgmlError("SHAPE", `tensor ${quote(name)}, ${dtype} of shape ${shapeText(shape)}, cannot ${action}`);
  }
}

type Elements = Int32Array | Int16Array | Int8Array;

function elementsOf({ buffer, length }: Uint8Array, size: number): Elements {
  return new (size === 4 ? Int32Array : size === 2 ? Int16Array : Int8Array)(buffer as ArrayBuffer, 0, length / size);
}

/** Fills `result` with these items of each run of `extent`. */
function takeItems(
  source: Uint8Array,
  result: Uint8Array,
  { extent, itemBytes, indices }: { extent: number; itemBytes: number; indices: readonly number[] },
): void {
  const isElement = [1, 2, 4].includes(itemBytes);
  const [from, to] = [source, result].map((bytes) => elementsOf(bytes, isElement ? itemBytes : 1));
  for (let run = 0, at = 0; run < source.length / itemBytes; run += extent) {
    for (let i = 0; i < indices.length; i++, at++) {
      const item = run + indices[i];
      if (isElement) to[at] = from[item];
      else to.set(from.subarray(item * itemBytes, (item + 1) * itemBytes), at * itemBytes);
    }
  }
}

/** Writes some rows of a matrix of `[rows, columns]` as the first columns of `result`. */
function transposeStrip(strip: Elements, result: Elements, rows: number, columns: number): void {
  const height = strip.length / columns;
  for (let left = 0; left < columns; left += TILE) {
    const right = Math.min(left + TILE, columns);
    for (let top = 0; top < height; top += TILE) {
      const bottom = Math.min(top + TILE, height);
      for (let column = left; column < right; column++) {
        for (let row = top; row < bottom; row++) result[column * rows + row] = strip[row * columns + column];
      }
    }
  }
}

/** @internal Stacks tensors of one shape along a new first axis, in their common type or else in f32. */
export function stackTensors(tensors: readonly LazyTensor[]): LazyTensor {
  const [first] = tensors;
  if (first === undefined || tensors.some(({ shape }) => String(shape) !== String(first.shape))) {
    throw new GgmlError("SHAPE", "stack takes one or more tensors of the same shape");
  }
  const dtype: DType = tensors.every((each) => each.dtype === first.dtype) ? first.dtype : "f32";
  const parts = tensors.map((each) => recode(each, dtype));
  const readRange = inBlocks(storedBytes(parts[0]), (i, target, offset) => parts[i].readRange(target, offset));
  return { name: first.name, dtype, shape: [parts.length, ...first.shape], readRange };
}

/** Splits each read at the multiples of `blockBytes`. */
function inBlocks(
  blockBytes: number,
  read: (block: number, target: Uint8Array, offset: number) => Promise<void>,
): RangeReader {
  return async (target: Uint8Array, byteOffset: number): Promise<void> => {
    for (let done = 0; done < target.length; ) {
      const block = Math.floor((byteOffset + done) / blockBytes);
      const offset = byteOffset + done - block * blockBytes;
      const part = target.subarray(done, done + blockBytes - offset);
      await read(block, part, offset);
      done += part.length;
    }
  };
}

/**
 * @internal Serves byte ranges from blocks that are produced whole. The last may be short. A block is cached until its
 * last byte has been read or, where another reader has had its end, until the rest has.
 */
export function cachedBlocks(blockBytes: number, produce: (block: number) => Promise<Uint8Array>): RangeReader {
  const cache = new Map<number, Promise<Uint8Array>>();
  const served = new Map<number, number>();
  return inBlocks(blockBytes, async (block, target, offset) => {
    const pending = cache.get(block) ?? produce(block);
    cache.set(block, pending);
    let isDone = true;
    try {
      const bytes = await pending;
      target.set(bytes.subarray(offset, offset + target.length));
      const total = (served.get(block) ?? 0) + target.length;
      if (total < bytes.length) served.set(block, total);
      else served.delete(block);
      isDone = total >= bytes.length || offset + target.length === bytes.length;
    } finally {
      if (isDone) cache.delete(block);
    }
  });
}
