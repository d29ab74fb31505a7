// MXFP4 as transformers stores it, in gpt-oss: one tensor of 4-bit codes, and another of their blocks' scales.
import { LAYOUTS } from "../../dtypes/layout.js";
import { blockwiseReader, type LazyTensor } from "../tensors/lazy-tensor.js";

const { blockLength: BLOCK_LENGTH, blockBytes: BLOCK_BYTES } = LAYOUTS.mxfp4;
const CODE_BYTES = BLOCK_LENGTH / 2;

/**
 * The same values in ggml's blocks, as they are read. Only the bits' order changes.
 * @param read Gives the tensor of unsigned bytes with this suffix and shape, which safetensors' reader widens to i16.
 */
export function joinMxfp4(
  shape: readonly number[],
  read: (suffix: string, shape: readonly number[]) => LazyTensor,
): LazyTensor {
  const scaleShape = shape.with(-1, shape[shape.length - 1] / BLOCK_LENGTH);
  const [codes, scales] = [read("_blocks", [...scaleShape, CODE_BYTES]), read("_scales", scaleShape)];
  const readRange = blockwiseReader("mxfp4", BLOCK_LENGTH, async (bytes, firstValue, count) => {
    const [first, blocks] = [firstValue / BLOCK_LENGTH, count / BLOCK_LENGTH];
    const [words, exponents] = [new Int32Array((blocks * CODE_BYTES) / 2), new Int16Array(blocks)];
    await codes.readRange(new Uint8Array(words.buffer), 2 * first * CODE_BYTES);
    await scales.readRange(new Uint8Array(exponents.buffer), 2 * first);
    writeBlocks(words, exponents, new DataView(bytes.buffer, bytes.byteOffset, bytes.length));
  });
  return { name: codes.name, dtype: "mxfp4", shape, readRange };
}

/** transformers puts adjacent values in a byte, and ggml puts value `i` with value `i + 16`. A word has four values. */
function writeBlocks(words: Int32Array, exponents: Int16Array, out: DataView): void {
  for (let block = 0; block < exponents.length; block++) {
    const [from, to] = [8 * block, BLOCK_BYTES * block];
    out.setUint8(to, exponents[block]);
    for (let i = 0; i < 4; i++) {
      out.setInt32(to + 1 + 4 * i, spread(words[from + i]) | (spread(words[from + 4 + i]) << 4), true);
    }
  }
}

/** Gives each code of two widened bytes a byte of its own. */
function spread(word: number): number {
  return (word & 0x000f000f) | ((word & 0x00f000f0) << 4);
}
