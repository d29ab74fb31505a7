import { bytesFor, type DType, LAYOUTS } from "../../dtypes/layout.js";
import { formatOf } from "../formats/catalog.js";
import { type Blocks, SUB_BLOCK_LENGTH, type SubBlock } from "../formats/format.js";
import { type Address, at, type Emitter, type Floats, type Target } from "../language/emitter.js";
import { type GroupLayout, groupLayout } from "./activations.js";
import { times } from "./nest.js";
import type { Operands, Product, Tile } from "./tiles.js";

/** With few rows the weights come from memory, which gives more to several streams than to one. */
const MOST_STREAMS = 4;
const PREFETCH_BYTES = 1024;
const CACHE_LINE = 64;
/** For a word of weights, its codes, an activation and a product. */
const WORKING_REGISTERS = 4;

/** Quantised weights times quantised activations, whose rows are `rowStep` bytes apart. */
export function integerProduct(target: Target, dtype: DType, depth: number, rowStep: number): Product {
  const { element } = groupLayout(target, dtype).step;
  return {
    key: `${dtype} depth=${depth} rowStep=${rowStep}`,
    tiles: (rows) => integerTiles(target, rows),
    sum: (k, tile, operands) => sumIntegers(k, dtype, depth, rowStep, tile, operands),
    cost: element === "i8" ? 0.09 : 0.16,
  };
}

/** Each row needs an integer sum, and a float sum for each panel. The more rows, the more share each unpacking. */
function integerTiles(target: Target, rows: number): Tile[] {
  const free = target.vectorRegisters - WORKING_REGISTERS;
  const tallest = Math.min(rows, Math.floor(free / 2));
  return times(tallest, (less) => {
    const height = tallest - less;
    return { rows: height, columns: target.lanes * Math.max(1, Math.floor(MOST_STREAMS / height)) };
  });
}

function sumIntegers(
  k: Emitter,
  dtype: DType,
  depth: number,
  rowStep: number,
  tile: Tile,
  operands: Operands,
): Floats[][] {
  const { lanes } = k.target;
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const layout = groupLayout(k.target, dtype);
  const panels = Math.ceil(tile.columns / lanes);
  const a = k.word.of(operands.a);
  const b = k.word.of(operands.b);
  const sums = times(tile.rows, () => times(panels, () => k.f32.of(0)));

  const addBlock = (panel: number): void => {
    const start = panel * lanes * bytesFor(dtype, depth);
    const blocks: Blocks = {
      word: (offset) => k.i32.load("i32", at(b, start + offset * lanes)),
      half: (offset) => k.f32.load("f16", at(b, start + offset * lanes)),
    };
    for (let line = 0; line < blockBytes * lanes; line += CACHE_LINE) k.prefetch(at(b, start + PREFETCH_BYTES + line));
    for (const [index, subBlock] of formatOf(dtype).subBlocks(k, blocks).entries()) {
      const groups = times(tile.rows, (row) => at(a, row * rowStep + index * layout.bytes));
      addSubBlock(
        k,
        layout,
        subBlock,
        groups,
        sums.map((row) => row[panel]),
      );
    }
  };

  const addBlocks = (): void => {
    for (let panel = 0; panel < panels; panel++) addBlock(panel);
    k.word.advance(a, (blockLength / SUB_BLOCK_LENGTH) * layout.bytes);
    k.word.advance(b, blockBytes * lanes);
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
}
