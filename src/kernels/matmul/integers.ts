// Quantised products that read packed weights, and take them apart as they go.
import { type DType, LAYOUTS } from "../../dtypes/layout.js";
import {
  type Address,
  at,
  ELEMENT_BYTES,
  type Emitter,
  type Floats,
  type Ints,
  type IntsLike,
  type Target,
  type Word,
} from "../language/emitter.js";
import { stridedPointers } from "../loops.js";
import { inEachByte } from "../weights/bits.js";
import { type Format, subBlockCount, subBlockLength } from "../weights/format.js";
import { groupLayout } from "./activations.js";
import { addGroup, type Group, packedGroups, unitsIn } from "./groups.js";
import { addDots, type MultiplyStep } from "./multiply.js";
import { readAhead } from "./prefetch.js";
import { type Operands, type Product, type Tile, tilesThatFit } from "./tiles.js";

/** With few rows the weights come from memory, which gives more to several streams than to one. */
const TILE_PANELS = [4, 3, 2, 1];
/** For a word of weights, and the codes taken from it. */
const UNPACKING_REGISTERS = 2;

const HELD_MASKS = 4;

/** Each row takes a general register. */
const MOST_ROWS = 10;

/** The float sums of a long group change so seldom that they can wait in memory, which makes room for more rows. */
export const hasLongGroups = (format: Format): boolean => format.groupLength > 32;

export const productCost = (step: MultiplyStep): number => (step.element === "i8" ? 0.11 : 0.2);

/** Quantised weights times quantised activations. */
export function integerProduct(target: Target, dtype: DType): Product {
  const { step, format } = groupLayout(target, dtype);
  const isLong = hasLongGroups(format);
  // The code for several panels of long groups would overflow the processor's cache of decoded instructions. Under V8
  // arithmetic is the limit, and it spills the addresses that several panels share.
  const widths = (isLong || target.hoistsLoads ? [1] : TILE_PANELS).map((panels) => panels * target.lanes);
  // With long groups, each row needs a total and a partial sum; with short ones, that and a float sum for each panel.
  const registers = (tile: Tile): number =>
    tile.rows * (isLong ? Math.min(2, step.run) : 1 + tile.columns / target.lanes) + UNPACKING_REGISTERS;
  return {
    key: dtype,
    tiles: (rows) => tilesThatFit(target, Math.ceil(rows / Math.ceil(rows / MOST_ROWS)), widths, registers),
    sum: (k, tile, operands) => sumIntegers(k, dtype, tile, operands),
    cost: productCost(step),
    streamsPanels: true,
  };
}

function sumIntegers(k: Emitter, dtype: DType, tile: Tile, operands: Operands): Floats[][] {
  const { lanes } = k.target;
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const layout = groupLayout(k.target, dtype);
  const { format, step } = layout;
  const subBlockBytes = subBlockLength(format) * ELEMENT_BYTES[step.element];
  const rows = stridedPointers(k, operands.a, operands.value("rowStep"), tile.rows);
  const panels = stridedPointers(k, operands.b, operands.value("panelStep"), Math.ceil(tile.columns / lanes));
  const sums = rows.map(() => panels.map(() => k.f32.of(0)));
  const blocks = unitsIn(k, operands.value("depth"), blockLength);
  const prefetch = readAhead(k, panels, operands, blocks, blockBytes * lanes);

  const parts = panels.length * (blockLength / subBlockLength(format));
  let part = 0;

  const addBlock = (unpacker: Emitter, joined: Word[], joinedSums: Floats[]): void => {
    const groups = joined.map((panel) => packedGroups(unpacker, dtype, layout, panel));
    for (const index of groups[0].keys()) {
      const weights = groups.map((each) => each[index]);
      const activations = (offset: number): Address[] => rows.map((row) => at(row, index * layout.bytes + offset));
      const addSubBlocks: Group["addSubBlocks"] = (k, dots) => {
        for (let subBlock = 0; subBlock < subBlockCount(format); subBlock++) {
          for (const _ of joined) prefetch(part++, parts);
          const subBlocks = weights.map((group) => group.subBlock(subBlock));
          addDots(k, step, subBlocks, activations(subBlock * subBlockBytes), dots);
          if (format.subBlocks) k.settle(dots);
        }
      };
      addGroup(k, { layout, panels: weights, rows: activations(0), addSubBlocks }, joinedSums);
    }
    for (const panel of joined) k.word.advance(panel, blockBytes * lanes);
  };

  const addBlocks = (): void => {
    // With one row, loads are the limit and registers are plenty: masks stay in them, and panels share activations.
    const hasRoom = tile.rows === 1 && !k.target.hoistsLoads;
    const unpacker = hasRoom ? holdingMasks(k) : k;
    const together = hasRoom ? 2 : 1;
    for (let first = 0; first < panels.length; first += together) {
      const joinedSums = sums.flatMap((row) => row.slice(first, first + together));
      addBlock(unpacker, panels.slice(first, first + together), joinedSums);
    }
    for (const row of rows) k.word.advance(row, (blockLength / format.groupLength) * layout.bytes);
  };
  k.repeat(blocks, addBlocks, { hot: !hasLongGroups(format) });
  return sums;
}

/** Keeps the first few masks that treat all bytes alike in registers, instead of loading them at each use. */
function holdingMasks(k: Emitter): Emitter {
  const held = new Map<number, Ints>();
  const and = (word: IntsLike, mask: IntsLike): Ints => {
    if (typeof mask !== "number" || mask !== inEachByte(mask & 0xff)) return k.i32.and(word, mask);
    if (!held.has(mask) && held.size < HELD_MASKS) held.set(mask, k.i32.of(mask));
    return k.i32.and(word, held.get(mask) ?? mask);
  };
  return { ...k, i32: { ...k.i32, and } };
}
