/** Quantised keys and values, decoded into scratch a block of rows at a time. */
import { type DType, LAYOUTS } from "../../dtypes/layout.js";
import { type Address, at, CACHE_LINE, type Emitter, type Floats, type Word } from "../language/emitter.js";
import { type Induction, pointerLoop, tilesAndTail } from "../loops.js";
import { decodeBlocks } from "../matmul/decode.js";
import type { Block } from "./context.js";

/** Gives each vector of a quantised block to `put`, with the position of its first element. */
type Decoder = (k: Emitter, byte: (offset: number) => Address, put: (position: number, values: Floats) => void) => void;

/** The usual types of a cache. Their lanes take neighbouring elements, since a row has too few blocks to give each one. */
const DECODERS: Partial<Record<DType, Decoder>> = {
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

function decodeRow(k: Emitter, type: DType, blocks: number, source: Word, row: Word): void {
  const { blockLength, blockBytes } = LAYOUTS[type];
  const decoder = DECODERS[type];
  let cursors = [source, row];
  for (const { count, size } of tilesAndTail(blocks, decoder ? 1 : k.target.lanes)) {
    const walks: Induction[] = [
      [cursors[0], size * blockBytes],
      [cursors[1], size * blockLength * 4],
    ];
    cursors = pointerLoop(k, count, walks, ([from, to]) => {
      const byte = (offset: number): Address => at(from, offset);
      if (decoder) decoder(k, byte, (position, values) => k.f32.store("f32", at(to, position * 4), values));
      else decodeBlocks(k, type, byte, { lanes: size, stride: blockBytes }, to);
    });
  }
}

/** Writes the live rows as dense f32 at this offset of scratch, and describes them. */
export function decoded(k: Emitter, type: DType, rows: Omit<Block, "element">, live: Word, offset: number): Block {
  const { blockLength, blockBytes } = LAYOUTS[type];
  const { size } = rows;
  const blocks = size / blockLength;
  const start = k.word.add(k.scratch, offset);
  const eachRow: Induction[] = [
    [rows.start, rows.step],
    [start, size * 4],
  ];
  pointerLoop(k, live, eachRow, ([source, row]) => {
    const ahead = k.word.add(source, rows.ahead);
    for (let line = 0; line < blocks * blockBytes; line += CACHE_LINE) k.prefetch(at(ahead, line));
    decodeRow(k, type, blocks, source, row);
  });
  return { element: "f32", size, start, step: k.word.of(size * 4), ahead: k.word.of(0) };
}
