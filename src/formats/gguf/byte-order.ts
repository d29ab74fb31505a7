import { BLOCK_FORMATS } from "../../dtypes/blocks/table.js";
import { bytesFor, type DType, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import { forTensor, type LazyTensor, readerInUnits } from "../tensors/lazy-tensor.js";

export function swapBlocks(dtype: DType, bytes: Uint8Array): void {
  const { blockBytes } = LAYOUTS[dtype];
  const fields = isQuantized(dtype) ? BLOCK_FORMATS[dtype].wideFields : [[0, blockBytes]];
  for (const [offset, width] of fields) {
    for (let field = offset; field < bytes.length; field += blockBytes) {
      for (let low = field, high = field + width - 1; low < high; low++, high--) {
        const byte = bytes[low];
        bytes[low] = bytes[high];
        bytes[high] = byte;
      }
    }
  }
}

export function fromBigEndian(tensor: LazyTensor): LazyTensor {
  const { name, dtype } = tensor;
  async function produce(bytes: Uint8Array, firstValue: number): Promise<void> {
    await tensor.readRange(bytes, bytesFor(dtype, firstValue));
    forTensor(name, () => swapBlocks(dtype, bytes));
  }
  return { ...tensor, readRange: readerInUnits(dtype, LAYOUTS[dtype].blockLength, produce) };
}
