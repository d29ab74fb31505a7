/** For many rows: each block becomes f32 panels in scratch, and both products run as a matrix multiplication does. */
import { type Address, at, type Word } from "../language/emitter.js";
import { ceilDiv, type Induction, pointerLoop, times, vectorLoop } from "../loops.js";
import { type Block, type Context, prefetch, vectorBytes } from "./context.js";
import { BLOCK, PANEL_VECTORS, SCORE_ROW_BYTES } from "./design.js";
import { type BlockProducts, mixColumns, outerProducts, type Stream } from "./products.js";

export function stagedProducts(context: Context, keys: Block, values: Block, live: Word): BlockProducts {
  const { k, design, layout } = context;
  const { panel, scratch } = layout;
  const line = panel * 4;
  const inScratch = (offset: number): Word => k.word.add(k.scratch, offset);

  convert(context, keys, live, scratch.convertedKeys);
  transposeKeys(context, live);
  convert(context, values, live, scratch.valuePanels);

  return {
    score(tile, count) {
      const walks: Induction[] = [
        [inScratch(scratch.keyPanels), keyPanelBytes(context)],
        [inScratch(scratch.scores), line],
      ];
      pointerLoop(k, ceilDiv(k, count, panel), walks, ([keyPanel, scores]) => {
        const stream = panelStream(context, keyPanel, PANEL_VECTORS);
        const sums = outerProducts(context, design.depth, at(tile, layout.row.q), layout.row.bytes, stream);
        for (const [row, vectors] of sums.entries()) {
          for (const [vector, sum] of vectors.entries()) {
            k.f32.store("f32", at(scores, row * SCORE_ROW_BYTES + vector * vectorBytes(k)), sum);
          }
        }
      });
    },
    mix(tile, count) {
      const walks: Induction[] = [
        [inScratch(scratch.valuePanels), BLOCK * line],
        [tile, line],
      ];
      vectorLoop(k, design.width, PANEL_VECTORS, walks, ([valuePanel, columns], vectors) =>
        mixColumns(context, tile, columns, count, panelStream(context, valuePanel, vectors.length)),
      );
    },
  };
}

function keyPanelBytes({ design, layout: { panel } }: Context): number {
  return Math.ceil(design.depth / panel) * panel * panel * 4;
}

function panelStream({ k, layout }: Context, start: Word, vectors: number): Stream {
  const cursor = k.word.of(start);
  return {
    vectors,
    load: (step, vector) => k.f32.load("f32", at(cursor, step * layout.panel * 4 + vector * vectorBytes(k))),
    advance: (steps) => k.word.advance(cursor, steps * layout.panel * 4),
  };
}

/**
 * Writes `[size / panel, BLOCK, panel]`. Copies of the last live row fill up a panel's worth of rows, because what
 * scratch held before might be subnormal, and so very slow to multiply.
 */
function convert({ k, layout: { panel } }: Context, block: Block, live: Word, offset: number): void {
  const sourceBytes = vectorBytes(k, block.element);
  const last = k.word.sub(live, 1);
  const rows: Induction[] = [
    [k.word.of(0), 1],
    [k.word.add(k.scratch, offset), panel * 4],
  ];
  pointerLoop(k, k.word.mul(ceilDiv(k, live, panel), panel), rows, ([index, row]) => {
    const walks: Induction[] = [
      [k.word.add(block.start, k.word.mul(k.word.min(index, last), block.step)), PANEL_VECTORS * sourceBytes],
      [row, BLOCK * panel * 4],
    ];
    vectorLoop(k, block.size, PANEL_VECTORS, walks, ([from, to], vectors) => {
      prefetch(k, block, from, vectors.length);
      for (const [vector, access] of vectors.entries()) {
        const value = k.f32.load(block.element, at(from, vector * sourceBytes), access);
        k.f32.store("f32", at(to, vector * vectorBytes(k)), value);
      }
    });
  });
}

/** Turns the converted keys into `[BLOCK / panel, depth, panel]`, a square of `panel` by `panel` at a time. */
function transposeKeys(context: Context, live: Word): void {
  const { k, design, layout } = context;
  const { lanes } = k.target;
  const { panel, scratch } = layout;
  const line = panel * 4;
  const place = (square: Word, down: number, across: number, lane: number): Address =>
    at(square, (down * lanes + lane) * line + across * vectorBytes(k));

  const alongKeys: Induction[] = [
    [k.word.add(k.scratch, scratch.convertedKeys), panel * line],
    [k.word.add(k.scratch, scratch.keyPanels), keyPanelBytes(context)],
  ];
  pointerLoop(k, ceilDiv(k, live, panel), alongKeys, ([source, destination]) => {
    const alongDepth: Induction[] = [
      [source, BLOCK * line],
      [destination, panel * line],
    ];
    vectorLoop(k, design.depth, PANEL_VECTORS, alongDepth, ([from, to], vectors) => {
      for (let down = 0; down < PANEL_VECTORS; down++) {
        for (const across of vectors.keys()) {
          const columns = k.f32.transpose(times(lanes, (lane) => k.f32.load("f32", place(from, down, across, lane))));
          for (const [lane, column] of columns.entries()) k.f32.store("f32", place(to, across, down, lane), column);
        }
      }
    });
  });
}
