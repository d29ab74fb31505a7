// Quantised weights are decoded 32 at a time, from the same descriptions as on the CPU.
import { LAYOUTS } from "../../dtypes/layout.js";
import type { Floats, Ints } from "../language/emitter.js";
import { times } from "../loops.js";
import { formatOf } from "../weights/catalog.js";
import { type BlockReader, dequantizeSubBlock, subBlockCount, subBlockLength } from "../weights/format.js";
import { type Elements, halfToFloat } from "./elements.js";
import { Lanes } from "./lanes.js";
import type { Shader } from "./shader.js";

export const CHUNK = 32;

/** Declares a function from the index of a chunk's first weight to all of them, as `array<vec4f, 8>`. */
export function chunkDecoder(shader: Shader, weights: Elements): string {
  const name = shader.name("chunk");
  const parts = LAYOUTS[weights.dtype].blockLength / CHUNK;
  const cases = times(
    parts,
    (part) => `${part === 0 ? "default" : `case ${part}u`}: {\n${decoding(shader, weights, part)}\n}`,
  );
  return shader.declare(
    name,
    () => `fn ${name}(index: u32) -> array<vec4f, 8> {
      let block = ${weights.blockOf("index")};
      switch ((index / ${CHUNK}u) % ${parts}u) {\n${cases.join("\n")}\n}
    }`,
  );
}

function decoding(shader: Shader, weights: Elements, part: number): string {
  const format = formatOf(weights.dtype);
  const lanes = new Lanes(shader);
  const { k } = lanes;
  const isAligned = LAYOUTS[weights.dtype].blockBytes % 4 === 0;
  const words = new Map<number, Ints>();
  const blocks: BlockReader = {
    word(offset) {
      const address = `block + ${offset}u`;
      const word = isAligned && offset % 4 === 0 ? weights.word(`(${address}) >> 2u`) : weights.unalignedWord(address);
      if (!words.has(offset)) words.set(offset, lanes.ints(word));
      return words.get(offset) as Ints;
    },
    unsigned: (element, offset) => lanes.ints(weights.bytes(`block + ${offset}u`, element === "u8" ? 1 : 2)),
    f16: (offset) => lanes.floats(halfToFloat(shader, weights.bytes(`block + ${offset}u`, 2))),
  };

  const length = subBlockLength(format);
  const subBlocks = new Map<number, (position: number) => Floats>();
  const values = times(CHUNK, (i) => {
    const index = Math.floor((part * CHUNK + i) / length);
    if (!subBlocks.has(index)) {
      const scale = format.scale(k, blocks, Math.floor(index / subBlockCount(format)));
      subBlocks.set(index, dequantizeSubBlock(k, format, blocks, index, scale, format.min?.(k, blocks)));
    }
    return lanes.nameOf((subBlocks.get(index) as (position: number) => Floats)((part * CHUNK + i) % length));
  });
  return `${lanes.take()}\nreturn array(${times(8, (quad) => `vec4f(${values.slice(4 * quad, 4 * quad + 4)})`)});`;
}
