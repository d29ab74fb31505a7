/**
 * Dequantises rows to f32, from plain or packed storage, for embedding look-ups and casts. The kernel loops over rows
 * and then over vectors of blocks. Each lane decodes a different block of the row, so that the unpacking code is the
 * matmul's, and a transpose restores the order.
 */
import { bytesFor, type DType, LAYOUTS } from "../../dtypes/layout.js";
import type { Access, Address, Emitter, Floats, Ints, Target, Word } from "../language/emitter.js";
import { at, ELEMENT_BYTES, isFloatElement } from "../language/emitter.js";
import { times } from "../loops.js";
import { type Kernel, offsetBy, type Pointer, splitRange, taskCount, type Work } from "../task.js";
import { formatOf, packedFormatOf } from "../weights/catalog.js";
import { type BlockReader, dequantizeSubBlock, subBlockCount, subBlockLength } from "../weights/format.js";

/** Rows of quantised or packed storage, to be written as dense f32 `[count, depth]`. */
interface RowLookup {
  readonly dtype: DType;
  readonly packed: boolean;
  readonly pointer: Pointer;
  readonly rows: number;
  readonly depth: number;
  /** In elements. For packed storage it is the depth. */
  readonly rowStride: number;
  /** Dense i32 `[count]`. Without them, the first `count` rows are taken. */
  readonly indices?: Pointer;
  readonly count: number;
  readonly out: Pointer;
}

/** In nanoseconds. */
const COST_PER_ELEMENT = 0.4;

export function decodeRows(target: Target, lookup: RowLookup, threads: number): Work {
  const { dtype, packed, pointer, rows, depth, rowStride, indices, count, out } = lookup;
  const blocks = depth / LAYOUTS[dtype].blockLength;
  const width = Math.min(blocks, target.lanes);
  const kernel = decodeKernel(dtype, packed, indices !== undefined, width);
  // A second copy of the loop's long body would be slow to generate, so the first two vectors overlap instead.
  const loop = [Math.ceil(blocks / width), blocks % width || width];
  const tasks = splitRange(count, taskCount(count * depth * COST_PER_ELEMENT, threads)).map(({ start, length }) => {
    const first = indices ? offsetBy(indices, start * 4) : start;
    const args = [pointer, offsetBy(out, start * depth * 4), first, length, rows, bytesFor(dtype, rowStride), ...loop];
    return { calls: [{ kernel, args }], cost: length * depth * COST_PER_ELEMENT };
  });
  return { tasks, scratchBytes: 0 };
}

function decodeKernel(dtype: DType, packed: boolean, indexed: boolean, width: number): Kernel {
  return {
    key: `decode rows ${dtype} packed=${packed} indexed=${indexed} width=${width}`,
    emit(k) {
      const [storage, out, next, count, rows, rowStep, vectors, firstAdvance] = times(8, (index) => k.argument(index));
      const { lanes } = k.target;
      const { blockLength, blockBytes } = LAYOUTS[dtype];
      k.repeat(count, () => {
        const index = indexed ? k.word.load(at(next)) : k.word.of(next);
        k.word.advance(next, indexed ? 4 : 1);
        k.when([index, "lt", 0], () => k.fail(index));
        k.when([index, "ge", rows], () => k.fail(index));

        // A plain row is a panel of one.
        const height = packed ? lanes : 1;
        const firstRow = packed ? k.word.mul(k.word.shiftRight(index, Math.log2(lanes)), lanes) : index;
        const panel = k.word.add(storage, k.word.mul(firstRow, rowStep));
        const lane = k.word.sub(index, firstRow);
        const locate: Locate = (offset, unit) => at(k.word.add(panel, k.word.mul(lane, unit)), offset * height);
        const advance = k.word.of(firstAdvance);
        k.repeat(vectors, () => {
          decodeBlocks(k, dtype, locate, { lanes: width, stride: blockBytes * height }, out, packed);
          k.word.advance(panel, k.word.mul(advance, blockBytes * height));
          k.word.advance(out, k.word.mul(advance, blockLength * 4));
          k.set(advance, width);
        });
      });
    },
  };
}

/** The address of the `unit`-byte field at this offset in the first lane's block. */
type Locate = (offset: number, unit: number) => Address;

/** Decodes `access.lanes` consecutive blocks of a row to f32 at `out`. */
export function decodeBlocks(
  k: Emitter,
  dtype: DType,
  locate: Locate,
  access: { lanes: number; stride: number },
  out: Word,
  packed = false,
): void {
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  if (isFloatElement(dtype)) {
    k.f32.store("f32", at(out), k.f32.load(dtype, locate(0, blockBytes), access), { lanes: access.lanes });
    return;
  }
  decodeTransposed(k, { dtype, packed }, locate, access, (byBlock, position) => {
    for (let block = 0; block < access.lanes; block++) {
      k.f32.store("f32", at(out, (block * blockLength + position) * 4), byBlock[block]);
    }
  });
}

/**
 * Dequantises one block in each lane, and transposes `lanes` weights at a time. `consume` is called in order of
 * position, with a vector of consecutive weights from each block.
 */
export function decodeTransposed(
  k: Emitter,
  { dtype, packed }: Pick<RowLookup, "dtype" | "packed">,
  locate: Locate,
  access: Access,
  consume: (byBlock: Floats[], position: number) => void,
): void {
  const { blockLength } = LAYOUTS[dtype];
  const { lanes } = k.target;
  const format = (packed ? packedFormatOf : formatOf)(dtype);
  // Strided loads are slow and sub-blocks share words, so each word is loaded once.
  const words = new Map<number, Ints>();
  const blocks: BlockReader = {
    word(offset) {
      if (!words.has(offset)) words.set(offset, k.i32.load("i32", locate(offset, 4), access));
      return words.get(offset) as Ints;
    },
    unsigned: (element, offset) => k.i32.load(element, locate(offset, ELEMENT_BYTES[element]), access),
    f16: (offset) => k.f32.load("f16", locate(offset, 2), access),
  };
  const length = subBlockLength(format);
  for (let group = 0; group < blockLength / format.groupLength; group++) {
    const scale = format.scale(k, blocks, group);
    const min = format.min?.(k, blocks);
    for (let index = group * subBlockCount(format); index < (group + 1) * subBlockCount(format); index++) {
      const weight = dequantizeSubBlock(k, format, blocks, index, scale, min);
      for (let position = 0; position < length; position += lanes) {
        consume(k.f32.transpose(times(lanes, (next) => weight(position + next))), index * length + position);
      }
    }
  }
}
