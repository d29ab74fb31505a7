import { type DType, LAYOUTS } from "../../dtypes/layout.js";
import {
  type Address,
  at,
  ELEMENT_BYTES,
  type Emitter,
  type Floats,
  type Ints,
  type Target,
  type Word,
} from "../language/emitter.js";
import { spaced } from "../nest.js";
import { type Blocks, type Factors, type Format, subBlockCount, subBlockLength } from "../weights/format.js";
import { type GroupLayout, groupLayout } from "./activations.js";
import { accumulate } from "./multiply.js";
import { readAhead } from "./prefetch.js";
import { type Operands, type Product, type Tile, tilesThatFit } from "./tiles.js";

/** With few rows the weights come from memory, which gives more to several streams than to one. */
const TILE_PANELS = [4, 3, 2, 1];
/** For a word of weights, and the codes taken from it. */
const UNPACKING_REGISTERS = 2;

/** Each row takes a general register. */
const MOST_ROWS = 10;

/** The float sums of a long group change so seldom that they can wait in memory, which makes room for more rows. */
const hasLongGroups = (format: Format): boolean => format.groupLength > 32;

/** Quantised weights times quantised activations. */
export function integerProduct(target: Target, dtype: DType, depth: number): Product {
  const { step, format } = groupLayout(target, dtype);
  const isLong = hasLongGroups(format);
  const widths = (rows: number): number[] => {
    // Under V8 arithmetic is the limit, and it spills the addresses that several panels share.
    if (target.hoistsLoads) return [target.lanes];
    // The code for several panels of long groups must still fit the processor's cache of decoded instructions.
    return (isLong ? [rows === 1 ? 2 : 1] : TILE_PANELS).map((panels) => panels * target.lanes);
  };
  // With short groups, each row needs an integer sum, and a float sum for each panel.
  const registers = (tile: Tile): number =>
    tile.rows * (isLong ? step.sumsPerRow : 1 + tile.columns / target.lanes) + UNPACKING_REGISTERS;
  return {
    key: `${dtype} depth=${depth}`,
    tiles: (rows) => tilesThatFit(target, Math.min(rows, MOST_ROWS), widths(rows), registers),
    sum: (k, tile, operands) => sumIntegers(k, dtype, depth, tile, operands),
    cost: step.element === "i8" ? 0.11 : 0.2,
    streamsPanels: true,
  };
}

function sumIntegers(k: Emitter, dtype: DType, depth: number, tile: Tile, operands: Operands): Floats[][] {
  const { lanes } = k.target;
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const layout = groupLayout(k.target, dtype);
  const groups = blockLength / layout.format.groupLength;
  const rows = spaced(k, operands.a, operands.value("rowStep"), tile.rows);
  const panels = spaced(k, operands.b, operands.value("panelStep"), Math.ceil(tile.columns / lanes));
  const sums = rows.map(() => panels.map(() => k.f32.of(0)));
  const prefetch = readAhead(k, panels, operands, depth / blockLength, blockBytes * lanes);

  const addBlock = (panel: Word, panelSums: Floats[]): void => {
    const blocks: Blocks = {
      word: (offset) => k.i32.load("i32", at(panel, offset * lanes)),
      unsigned: (element, offset) => k.i32.load(element, at(panel, offset * lanes)),
      half: (offset) => k.f32.load("f16", at(panel, offset * lanes)),
    };
    for (let index = 0; index < groups; index++) {
      const activations = (offset: number): Address[] => rows.map((row) => at(row, index * layout.bytes + offset));
      addGroup(k, { layout, blocks, index, activations }, panelSums);
    }
    k.word.advance(panel, blockBytes * lanes);
  };

  const addBlocks = (): void => {
    prefetch();
    for (const [index, panel] of panels.entries()) {
      const panelSums = sums.map((row) => row[index]);
      addBlock(panel, panelSums);
    }
    for (const row of rows) k.word.advance(row, groups * layout.bytes);
  };
  k.repeat(depth / blockLength, addBlocks, { hot: !hasLongGroups(layout.format) });
  return sums;
}

/** One group of a panel's weights, and the activations that face it. */
interface Group {
  readonly layout: GroupLayout;
  readonly blocks: Blocks;
  readonly index: number;
  /** So many bytes into the group, for each row. */
  activations(offset: number): Address[];
}

function addGroup(emitter: Emitter, group: Group, sums: Floats[]): void {
  // What earlier groups, or earlier parts of this one, added to the sums must stay settled.
  const k: Emitter = { ...emitter, settle: (vectors) => emitter.settle([...sums, ...vectors]) };
  const { f32 } = k;
  const { layout, blocks } = group;
  const { format } = layout;
  const field = (offset: number, row: number): Floats => f32.broadcast("f32", group.activations(offset)[row]);
  const add = (multiplier: Floats, term: (row: number) => Floats): void => {
    for (const [row, sum] of sums.entries()) k.set(sum, f32.mulAdd(term(row), multiplier, sum));
    emitter.settle(sums);
  };
  const scaled = (dots: Ints[], row: number): Floats => f32.mul(f32.fromInts(dots[row]), field(layout.scaleAt, row));

  const dots = dotProducts(k, group);
  const correctsOffset = format.offset !== 0 && !format.subBlocks;
  add(format.scale(k, blocks, group.index), (row) =>
    correctsOffset
      ? f32.mulAdd(f32.fromInts(dots[row]), field(layout.scaleAt, row), field(layout.sumsAt, row))
      : scaled(dots, row),
  );
  if (!format.minimum) return;
  const totals = format.subBlocks?.minimums && weightedSums(k, group, format.subBlocks.minimums);
  add(format.minimum(k, blocks), (row) => (totals ? scaled(totals, row) : field(layout.sumsAt, row)));
}

/** Where there are sub-blocks, these include their factors and the weights' offset. */
function dotProducts(k: Emitter, group: Group): Ints[] {
  const { format, step } = group.layout;
  const factors = format.subBlocks?.scales;
  const dots =
    factors && format.offset !== 0 ? weightedSums(k, group, factors).map((sum) => k.i32.mul(sum, -format.offset)) : [];
  const count = subBlockCount(format);
  const words: Ints[] = [];
  for (let index = 0; index < count; index++) {
    const factor =
      factors &&
      ((): Ints => {
        const four = Math.floor(index / 4);
        words[four] ??= factors(k, group.blocks, four);
        return asHalves(k, words[four], index % 4, index % 4);
      });
    const quads = format.quads(k, group.blocks, group.index * count + index);
    step.addDots(
      k,
      { quads, factor },
      group.activations(index * subBlockLength(format) * ELEMENT_BYTES[step.element]),
      dots,
    );
    if (factors) k.settle(dots);
  }
  return dots;
}

/** For each row, the sum of every sub-block's activations times its factor. */
function weightedSums(k: Emitter, { layout, blocks, activations }: Group, factors: Factors): Ints[] {
  const sums: Ints[] = [];
  for (let first = 0; first < subBlockCount(layout.format); first += 4) {
    const word = factors(k, blocks, first / 4);
    for (const byte of [0, 2]) {
      const pair = asHalves(k, word, byte, byte + 1);
      for (const [row, address] of activations(layout.sumsAt + 2 * (first + byte)).entries()) {
        accumulate(k, sums, row, k.packed.dotHalves(pair, k.i32.broadcast("i32", address)));
      }
      k.settle(sums);
    }
  }
  return sums;
}

/** Widens two signed bytes of each lane. */
function asHalves(k: Emitter, word: Ints, low: number, high: number): Ints {
  return k.packed.shiftHalvesRightSigned(k.packed.pickBytes(word, [-1, low, -1, high]), 8);
}
