import { GgmlError } from "../../base/errors.js";
import type { DType } from "../../dtypes/layout.js";
import type { Emitter } from "../language/emitter.js";
import type { Blocks, Format, Quad } from "./format.js";

const LOW_NIBBLES = 0x0f0f0f0f;

/** Sixteen bytes, whose low nibbles are the first half of the sub-block and whose high nibbles are the second. */
function* nibbles(k: Emitter, blocks: Blocks, offset: number): Iterable<Quad> {
  for (let position = 0; position < 16; position += 4) {
    const word = blocks.word(offset + position);
    yield { position, codes: k.i32.and(word, LOW_NIBBLES) };
    yield { position: position + 16, codes: k.i32.and(k.i32.shiftRight(word, 4), LOW_NIBBLES) };
  }
}

function* bytes(blocks: Blocks, offset: number): Iterable<Quad> {
  for (let position = 0; position < 32; position += 4) yield { position, codes: blocks.word(offset + position) };
}

const FORMATS: Partial<Record<DType, Format>> = {
  q4_0: {
    fields: [
      { unit: 2, count: 1 },
      { unit: 4, count: 4 },
    ],
    range: [0, 15],
    offset: 8,
    subBlocks: (k, blocks) => [{ scale: () => blocks.half(0), quads: () => nibbles(k, blocks, 2) }],
  },
  q8_0: {
    fields: [
      { unit: 2, count: 1 },
      { unit: 4, count: 8 },
    ],
    range: [-128, 127],
    offset: 0,
    subBlocks: (_k, blocks) => [{ scale: () => blocks.half(0), quads: () => bytes(blocks, 2) }],
  },
};

export function hasFormat(dtype: DType): boolean {
  return dtype in FORMATS;
}

export function formatOf(dtype: DType): Format {
  const format = FORMATS[dtype];
  if (format) return format;
  const known = Object.keys(FORMATS).join(", ");
  throw new GgmlError(
    "DTYPE",
    `there are no CPU kernels for ${dtype} weights; the quantised types with them are ${known}`,
  );
}
