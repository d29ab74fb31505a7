// MXFP4 as transformers stores it, in gpt-oss: one tensor of 4-bit codes, and another of their blocks' scales.
import { GgmlError } from "../../base/errors.js";
import { hasWholeBlocks, LAYOUTS } from "../../dtypes/layout.js";
import { shapeText } from "../messages.js";
import { blockwiseReader, isExtent, type LazyTensor, withScratch } from "../tensors/lazy-tensor.js";

const { blockLength: BLOCK_LENGTH, blockBytes: BLOCK_BYTES } = LAYOUTS.mxfp4;
const CODE_BYTES = BLOCK_LENGTH / 2;

/** Every `step`th row of each matrix, from row `start`. */
export interface RowSelection {
  readonly start: number;
  readonly step: number;
}

/**
 * The same values in ggml's blocks, as they are read. Only the bits' order changes.
 * @param shape That of the result, which has one row for every `step` that are stored.
 * @param read Gives the tensor of unsigned bytes with this suffix and shape, which safetensors' reader widens to i16.
 */
export function joinMxfp4(
  shape: readonly number[],
  { start, step }: RowSelection,
  read: (suffix: string, shape: readonly number[]) => LazyTensor,
): LazyTensor {
  const [rows, columns] = shape.slice(-2);
  if (shape.length < 2 || !hasWholeBlocks("mxfp4", shape) || !isExtent(start) || !isExtent(step) || start >= step) {
    const wanted = `rows ${start}, ${start + step} and so on in shape ${shapeText(shape)}`;
    throw new GgmlError("SHAPE", `MXFP4 has matrices in blocks of ${BLOCK_LENGTH}, and cannot give ${wanted}`);
  }
  const rowBlocks = columns / BLOCK_LENGTH;
  const scaleShape = [...shape.slice(0, -2), rows * step, rowBlocks];
  const [codes, scales] = [read("_blocks", [...scaleShape, CODE_BYTES]), read("_scales", scaleShape)];
  const readRange = blockwiseReader("mxfp4", columns, (bytes, firstValue, count) => {
    const [first, blocks] = [firstValue, count].map((values) => (step * values) / BLOCK_LENGTH);
    const codeBytes = 2 * blocks * CODE_BYTES;
    return withScratch(codeBytes + 2 * blocks, async (stored) => {
      await codes.readRange(stored.subarray(0, codeBytes), 2 * first * CODE_BYTES);
      await scales.readRange(stored.subarray(codeBytes), 2 * first);
      const words = new Int32Array(stored.buffer, 0, codeBytes / 4);
      const exponents = new Int16Array(stored.buffer, codeBytes, blocks);
      const out = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
      for (let row = 0; row < count / columns; row++) {
        writeBlocks(words, exponents, (row * step + start) * rowBlocks, rowBlocks, out, row * rowBlocks * BLOCK_BYTES);
      }
    });
  });
  return { name: codes.name, dtype: "mxfp4", shape, readRange };
}

/** transformers puts adjacent values in a byte, and ggml puts value `i` with value `i + 16`. A word has four values. */
function writeBlocks(
  words: Int32Array,
  exponents: Int16Array,
  first: number,
  count: number,
  out: DataView,
  at: number,
): void {
  for (let block = first; block < first + count; block++, at += BLOCK_BYTES) {
    out.setUint8(at, exponents[block]);
    for (let i = 0; i < 4; i++) {
      out.setInt32(at + 1 + 4 * i, spread(words[8 * block + i]) | (spread(words[8 * block + 4 + i]) << 4), true);
    }
  }
}

/** Gives each code of two widened bytes a byte of its own. */
function spread(word: number): number {
  return (word & 0x000f000f) | ((word & 0x00f000f0) << 4);
}
