/**
 * Quantised keys and values, decoded into scratch a block of rows at a time. A row has too few blocks to give each
 * lane one, as the products do, so here the lanes take neighbouring elements.
 */
import { LAYOUTS } from "../../dtypes/layout.js";
import { type Address, at, type Emitter, type Floats, type Word } from "../language/emitter.js";
import type { Block } from "./context.js";
import { CACHE_LINE } from "./design.js";
import { type Walk, walk } from "./loops.js";
import type { BlockType } from "./problem.js";

/** Gives each vector of a quantised block to `put`, with the position of its first element. */
type Decoder = (k: Emitter, byte: (offset: number) => Address, put: (position: number, values: Floats) => void) => void;

const DECODERS: Record<BlockType, Decoder> = {
  q8_0({ f32, i32, target }, byte, put) {
    const scale = f32.broadcast("f16", byte(0));
    for (let i = 0; i < 32; i += target.lanes) put(i, f32.mul(f32.fromInts(i32.load("i8", byte(2 + i))), scale));
  },
  q4_0({ f32, i32, target }, byte, put) {
    const scale = f32.broadcast("f16", byte(0));
    const least = f32.mul(scale, -8);
    for (let i = 0; i < 16; i += target.lanes) {
      const pairs = i32.load("u8", byte(2 + i));
      put(i, f32.mulAdd(f32.fromInts(i32.and(pairs, 15)), scale, least));
      put(i + 16, f32.mulAdd(f32.fromInts(i32.shiftRight(pairs, 4)), scale, least));
    }
  },
};

/** Writes the live rows as dense f32 at this offset of scratch, and describes them. */
export function decoded(k: Emitter, type: BlockType, rows: Omit<Block, "element">, live: Word, offset: number): Block {
  const { blockLength, blockBytes } = LAYOUTS[type];
  const { size } = rows;
  const blocks = size / blockLength;
  const start = k.word.add(k.scratch, offset);
  const eachRow: Walk[] = [
    [rows.start, rows.step],
    [start, size * 4],
  ];
  walk(k, live, eachRow, ([source, row]) => {
    const ahead = k.word.add(source, rows.ahead);
    for (let line = 0; line < blocks * blockBytes; line += CACHE_LINE) k.prefetch(at(ahead, line));
    const eachBlock: Walk[] = [
      [source, blockBytes],
      [row, blockLength * 4],
    ];
    walk(k, blocks, eachBlock, ([from, to]) =>
      DECODERS[type](
        k,
        (byte) => at(from, byte),
        (position, values) => k.f32.store("f32", at(to, position * 4), values),
      ),
    );
  });
  return { element: "f32", size, start, step: k.word.of(size * 4), ahead: k.word.of(0) };
}
