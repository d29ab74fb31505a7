// Finds, compares and permutes the tensors of a transformers checkpoint as they are read. None is quantised.
import { throwIfAborted } from "../../base/errors.js";
import { yieldIfDue } from "../../base/host/event-loop.js";
import { bytesFor, elementCount, type TensorInfo, type TensorSource } from "../../dtypes/layout.js";
import { type LazyTensor, type RangeReader, storedBytes } from "../tensors/lazy-tensor.js";

/** Other suffixes under which PyTorch and transformers have saved the same tensors. */
const NAME_ALIASES = [
  [".weight_g", ".parametrizations.weight.original0"],
  [".weight_v", ".parametrizations.weight.original1"],
  ["LayerNorm.weight", "LayerNorm.gamma"],
  ["LayerNorm.bias", "LayerNorm.beta"],
];

export type FindTensor<T extends TensorInfo = TensorInfo> = (name: string) => T | undefined;

/** @param optionalPrefix The prefix of every name, which a checkpoint saved without its head omits. */
export function tensorFinder<T extends TensorInfo>(tensors: readonly T[], optionalPrefix: string): FindTensor<T> {
  const byName = new Map(tensors.map((tensor) => [tensor.name, tensor]));
  return (name) => {
    if (byName.has(name)) return byName.get(name);
    const names = [name, ...NAME_ALIASES.filter(([usual]) => name.endsWith(usual)).map(([a, b]) => name.replace(a, b))];
    const bare = names
      .filter((each) => each.startsWith(optionalPrefix))
      .map((each) => each.slice(optionalPrefix.length));
    return [...names, ...bare].map((each) => byName.get(each)).find((tensor) => tensor !== undefined);
  };
}

const COMPARE_CHUNK_BYTES = 2 ** 21;

/** Compares two tensors' bytes. transformers ties a stored output layer to the embedding only if they are equal. */
export async function isCopy(
  checkpoint: TensorSource,
  tensors: readonly [TensorInfo, TensorInfo],
  signal: AbortSignal | undefined,
): Promise<boolean> {
  const [first, second] = tensors;
  if (first.dtype !== second.dtype || String(first.shape) !== String(second.shape)) return false;
  const size = storedBytes(first);
  const [ours, theirs] = tensors.map(() => new Int32Array(Math.ceil(Math.min(size, COMPARE_CHUNK_BYTES) / 4)));
  for (let start = 0; start < size; start += COMPARE_CHUNK_BYTES) {
    const length = Math.min(COMPARE_CHUNK_BYTES, size - start);
    await Promise.all(
      [ours, theirs].map(({ buffer }, i) =>
        checkpoint.readBytes(tensors[i].name, new Uint8Array(buffer, 0, length), start),
      ),
    );
    // Beyond a short last chunk, both buffers still hold the previous chunk, which was equal.
    if (!areEqual(ours, theirs)) return false;
    await yieldIfDue();
    throwIfAborted(signal);
  }
  return true;
}

function areEqual(a: Int32Array, b: Int32Array): boolean {
  for (let i = 0; i < a.length; i++) if (a[i] !== b[i]) return false;
  return true;
}

/** Small enough that the rows being read and those being written both stay in L1. */
const TILE = 16;

export function transposed(tensor: LazyTensor): LazyTensor {
  const [rows, columns] = tensor.shape;
  const Elements = bytesFor(tensor.dtype, 1) === 4 ? Int32Array : Int16Array;
  const readRange = blockCachedReader(bytesFor(tensor.dtype, rows * columns), async () => {
    const [source, result] = [new Elements(rows * columns), new Elements(rows * columns)];
    await tensor.readRange(new Uint8Array(source.buffer), 0);
    for (let top = 0; top < rows; top += TILE) {
      const bottom = Math.min(top + TILE, rows);
      for (let column = 0; column < columns; column++) {
        for (let row = top; row < bottom; row++) result[column * rows + row] = source[row * columns + column];
      }
    }
    return new Uint8Array(result.buffer);
  });
  return { ...tensor, shape: [columns, rows], readRange };
}

/**
 * Permutes a Q or K projection's rows from transformers' RoPE layout, which pairs row i of a head with row i + headSize
 * / 2, to that of llama.cpp's Llama, which pairs adjacent rows. It takes the head size, since Q and K may differ in
 * their number of heads.
 */
export function interleaveRopeHalves(tensor: LazyTensor, headSize: number): LazyTensor {
  const rowBytes = bytesFor(tensor.dtype, elementCount(tensor.shape.slice(1)));
  const headBytes = headSize * rowBytes;
  const readRange = blockCachedReader(headBytes, async (head) => {
    const [source, result] = [new Uint8Array(headBytes), new Uint8Array(headBytes)];
    await tensor.readRange(source, head * headBytes);
    for (let row = 0; row < headSize; row++) {
      const from = (Math.floor(row / 2) + ((row % 2) * headSize) / 2) * rowBytes;
      result.set(source.subarray(from, from + rowBytes), row * rowBytes);
    }
    return result;
  });
  return { ...tensor, readRange };
}

/** Serves byte ranges from blocks that are produced whole. A block is cached until its last byte has been read. */
function blockCachedReader(blockBytes: number, produce: (index: number) => Promise<Uint8Array>): RangeReader {
  const cache = new Map<number, Promise<Uint8Array>>();
  return async (target: Uint8Array, byteOffset: number): Promise<void> => {
    for (let done = 0; done < target.length; ) {
      const index = Math.floor((byteOffset + done) / blockBytes);
      const start = byteOffset + done - index * blockBytes;
      const end = Math.min(blockBytes, start + target.length - done);
      const block = cache.get(index) ?? produce(index);
      if (end === blockBytes) cache.delete(index);
      else cache.set(index, block);
      target.set((await block).subarray(start, end), done);
      done += end - start;
    }
  };
}
