import { type DType, LAYOUTS } from "../../dtypes/layout.js";
import { type Address, at, type Emitter, type Floats, type Target, type Word } from "../language/emitter.js";
import { spaced } from "../nest.js";
import { formatOf } from "../weights/catalog.js";
import { type Blocks, SUB_BLOCK_LENGTH, type SubBlock } from "../weights/format.js";
import { type GroupLayout, groupLayout } from "./activations.js";
import { readAhead } from "./prefetch.js";
import { type Operands, type Product, type Tile, tilesThatFit } from "./tiles.js";

/** With few rows the weights come from memory, which gives more to several streams than to one. */
const TILE_PANELS = [4, 3, 2, 1];
/** For a word of weights, and the codes taken from it. */
const UNPACKING_REGISTERS = 2;

/** Quantised weights times quantised activations. */
export function integerProduct(target: Target, dtype: DType, depth: number): Product {
  const { element } = groupLayout(target, dtype).step;
  // Under V8 arithmetic is the limit, and it spills the addresses that several panels share.
  const widths = (target.hoistsLoads ? [1] : TILE_PANELS).map((panels) => panels * target.lanes);
  // Each row needs an integer sum, and a float sum for each panel.
  const registers = (tile: Tile): number => tile.rows * (1 + tile.columns / target.lanes) + UNPACKING_REGISTERS;
  return {
    key: `${dtype} depth=${depth}`,
    tiles: (rows) => tilesThatFit(target, rows, widths, registers),
    sum: (k, tile, operands) => sumIntegers(k, dtype, depth, tile, operands),
    cost: element === "i8" ? 0.11 : 0.2,
  };
}

function sumIntegers(k: Emitter, dtype: DType, depth: number, tile: Tile, operands: Operands): Floats[][] {
  const { lanes } = k.target;
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const layout = groupLayout(k.target, dtype);
  const rows = spaced(k, operands.a, operands.value("rowStep"), tile.rows);
  const panels = spaced(k, operands.b, operands.value("panelStep"), Math.ceil(tile.columns / lanes));
  const sums = rows.map(() => panels.map(() => k.f32.of(0)));
  const prefetch = readAhead(k, panels, operands.value("panelStep"), depth / blockLength, blockBytes * lanes);

  const addBlock = (panel: Word, panelSums: Floats[]): void => {
    const blocks: Blocks = {
      word: (offset) => k.i32.load("i32", at(panel, offset * lanes)),
      half: (offset) => k.f32.load("f16", at(panel, offset * lanes)),
    };
    for (const [index, subBlock] of formatOf(dtype).subBlocks(k, blocks).entries()) {
      const groups = rows.map((row) => at(row, index * layout.bytes));
      addSubBlock(k, layout, subBlock, groups, panelSums);
    }
    k.word.advance(panel, blockBytes * lanes);
  };

  const addBlocks = (): void => {
    prefetch();
    for (const [index, panel] of panels.entries()) {
      const panelSums = sums.map((row) => row[index]);
      addBlock(panel, panelSums);
    }
    for (const row of rows) k.word.advance(row, (blockLength / SUB_BLOCK_LENGTH) * layout.bytes);
  };
  k.repeat(depth / blockLength, addBlocks, { hot: true });
  return sums;
}

function addSubBlock(k: Emitter, layout: GroupLayout, subBlock: SubBlock, groups: Address[], sums: Floats[]): void {
  const dots = layout.step.dot(k, subBlock.quads(), groups);
  const scale = subBlock.scale();
  for (const [row, { base, offset }] of groups.entries()) {
    const field = (position: number): Floats => k.f32.broadcast("f32", at(base, offset + position));
    const dot = k.f32.fromInts(dots[row]);
    const scaled =
      layout.weightOffset === 0
        ? k.f32.mul(dot, field(layout.scaleAt))
        : k.f32.mulAdd(dot, field(layout.scaleAt), field(layout.correctionAt));
    k.set(sums[row], k.f32.mulAdd(scaled, scale, sums[row]));
  }
  k.settle(sums);
}
