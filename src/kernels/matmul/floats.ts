import { at, ELEMENT_BYTES, type Emitter, type FloatElement, type Floats, type Target } from "../language/emitter.js";
import { spaced, times } from "./nest.js";
import { liveLanes, type Operands, type Product, type Tile } from "./tiles.js";

/** Where the vectors of `b` lie: one after another in each panel, or side by side in rows that run along `n`. */
export type FloatLayout = "panels" | "rows";

const UNROLL_BITS = 2;
const UNROLL = 2 ** UNROLL_BITS;
const WIDEST_TILE = 4;
const PREFETCH_BYTES = 512;
const CACHE_LINE = 64;

/** Outer products: each value of `a` is broadcast, and multiplies vectors of output channels. */
export function floatProduct(target: Target, element: FloatElement, layout: FloatLayout): Product {
  return {
    key: `${element} ${layout}`,
    tiles: (rows) => floatTiles(target, rows),
    sum: (k, tile, operands) => sumFloats(k, element, layout, tile, operands),
    cost: target.hasFusedMulAdd ? 0.2 : 0.3,
  };
}

/** Registers hold the sums, one row of `b`, one broadcast value and, without a fused multiply-add, one product. */
function floatTiles(target: Target, rows: number): Tile[] {
  const free = target.vectorRegisters - (target.hasFusedMulAdd ? 1 : 2);
  const tallest = Math.min(rows, Math.floor(free / 2) - 1);
  const widest = Math.min(WIDEST_TILE, Math.floor(free / (tallest + 1)));
  const narrower = times(widest - 1, (less) => ({ rows: tallest, columns: (widest - less) * target.lanes }));
  const shorter = times(tallest - 1, (less) => ({ rows: tallest - 1 - less, columns: 2 * target.lanes }));
  return [...narrower, ...shorter];
}

function sumFloats(k: Emitter, element: FloatElement, layout: FloatLayout, tile: Tile, operands: Operands): Floats[][] {
  const { lanes } = k.target;
  const vectors = Math.ceil(tile.columns / lanes);
  const vectorBytes = lanes * ELEMENT_BYTES[element];
  const rows = spaced(k, operands.a, operands.value("rowStep"), tile.rows);
  const streams = spaced(k, operands.b, operands.value("panelStep"), layout === "panels" ? vectors : 1);
  const depthStep = layout === "rows" ? operands.value("depthStep") : undefined;
  const sums = rows.map(() => times(vectors, () => k.f32.of(0)));

  const loadWeights = (step: number): Floats[] => {
    if (!depthStep) return streams.map((panel) => k.f32.load(element, at(panel, step * vectorBytes)));
    const weights = times(vectors, (vector) =>
      k.f32.load(element, at(streams[0], vector * vectorBytes), { lanes: liveLanes(k.target, tile, vector) }),
    );
    k.word.advance(streams[0], depthStep);
    return weights;
  };

  const advance = (steps: number) => (): void => {
    for (let step = 0; step < steps; step++) {
      const weights = loadWeights(step);
      for (const [row, rowSums] of sums.entries()) {
        const value = k.f32.broadcast("f32", at(rows[row], step * 4));
        for (const [vector, sum] of rowSums.entries()) k.set(sum, k.f32.mulAdd(value, weights[vector], sum));
      }
    }
    for (const row of rows) k.word.advance(row, steps * 4);
    if (depthStep) return;
    for (const panel of streams) {
      for (let line = 0; line < steps * vectorBytes; line += CACHE_LINE) k.prefetch(at(panel, PREFETCH_BYTES + line));
      k.word.advance(panel, steps * vectorBytes);
    }
  };

  k.repeat(k.word.shiftRight(operands.value("depth"), UNROLL_BITS), advance(UNROLL), { hot: true });
  const depth = operands.value("depth");
  k.repeat(k.word.sub(depth, k.word.mul(k.word.shiftRight(depth, UNROLL_BITS), UNROLL)), advance(1));
  return sums;
}
