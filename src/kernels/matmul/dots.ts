import { at, ELEMENT_BYTES, type Emitter, type FloatElement, type Floats, type Target } from "../language/emitter.js";
import { stridedPointers, times } from "../loops.js";
import { reduceLanes } from "../math.js";
import { type Operands, type Product, type Tile, tilesThatFit } from "./tiles.js";

/** No target has fewer lanes, so a row of the tile is one vector. */
const WIDEST_TILE = 4;
/** Enough sums to hide the latency of a multiply-add. */
const MOST_SUMS = 8;

/**
 * Dot products, with lanes along `k`, for an unpacked `b` that is contiguous that way. Each result costs a sum across
 * lanes, but with few rows or columns that is less than transposing `b` or leaving lanes idle.
 */
export function dotProduct(target: Target, element: FloatElement, columns: number, depth: number): Product {
  const spare = depth % target.lanes;
  const width = Math.min(columns, WIDEST_TILE);
  const registers = (tile: Tile): number => (tile.rows + 1) * width;
  return {
    key: `${element} dots spare=${spare}`,
    tiles: (rows) => tilesThatFit(target, Math.min(rows, Math.floor(MOST_SUMS / width)), [width], registers),
    sum: (k, tile, operands) => sumDots(k, element, spare, tile, operands),
    cost: 0.3,
  };
}

function sumDots(k: Emitter, element: FloatElement, spare: number, tile: Tile, operands: Operands): Floats[][] {
  const { lanes } = k.target;
  const rows = stridedPointers(k, operands.a, operands.value("rowStep"), tile.rows);
  const columns = stridedPointers(k, operands.b, operands.value("laneStep"), tile.columns);
  const sums = rows.map(() => columns.map(() => k.f32.of(0)));

  const addVector = (length: number): void => {
    const weights = columns.map((column) => k.f32.load(element, at(column), { lanes: length }));
    for (const [row, rowSums] of sums.entries()) {
      const values = k.f32.load("f32", at(rows[row]), { lanes: length });
      for (const [column, sum] of rowSums.entries()) k.set(sum, k.f32.mulAdd(values, weights[column], sum));
    }
    for (const row of rows) k.word.advance(row, length * 4);
    for (const column of columns) k.word.advance(column, length * ELEMENT_BYTES[element]);
  };
  k.repeat(k.word.shiftRight(operands.value("depth"), Math.log2(lanes)), () => addVector(lanes), { hot: true });
  if (spare > 0) addVector(spare);

  const onlyLane = (lane: number): number[] => times(lanes, (other) => (other === lane ? -1 : 0));
  return sums.map((rowSums) => [
    rowSums
      .map((sum) => reduceLanes(k, sum, (x, y) => k.f32.add(x, y)))
      .reduce((row, total, column) => k.f32.select(k.i32.ofLanes(onlyLane(column)), total, row)),
  ]);
}
