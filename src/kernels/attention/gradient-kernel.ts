// The backward pass of flash attention, for a range of one head's queries. With P = softmax(S) and dP = dO V^T:
//
//   dS = P * (dP - rowSum(P * dP))    dV += P^T dO    dK += dS^T Q    dQ += dS K
//
// Layout: a block of queries keeps S and dP for all of the keys that it sees in scratch memory, transposed. So it needs
// neither the output nor the log-sum-exp of the forward pass, the softmax needs no horizontal reduction, and K and V are
// read in place. Only Q and dO are packed.
//
// Loop order: blocks of queries, and for each three passes over blocks of the keys that it sees. The first
// computes S, dP and the maxima; the second the exponentials and their sums; and the third dS and the three gradients.
import { roundUp } from "../../base/math.js";
import {
  type Address,
  at,
  ELEMENT_BYTES,
  type Emitter,
  type FloatElement,
  type Floats,
  type Target,
  type Word,
} from "../language/emitter.js";
import { ceilDiv, induction, pointerLoop, times, unrolledLoop, vectorLoop } from "../loops.js";
import { bundleOf, interleaved, memberOf } from "../map/interleave.js";
import { tanh } from "../math.js";
import { gemmTile, outerProducts, panelStream, type Stream, scalarStream } from "../outer-products.js";
import type { Kernel } from "../task.js";
import { LOWEST_FLOAT, softmaxExp } from "./kernel.js";
import { inScratch, keyRange, RANGE_PARAMETERS, structLayout, vectorBytes } from "./layout.js";

export const MAX_BLOCK_QUERIES = 64;
/** A multiple of the tile's rows. A block's S and dP stay in L1. */
const BLOCK_KEYS = 48;
/** One f32 for each of a block's queries. */
const LINE = 4 * MAX_BLOCK_QUERIES;
/** Where a key's row in scratch has S, which becomes P; dP, which becomes dS; and the soft cap's derivative. */
const [SCORES, GRADIENTS, SLOPES] = [0, LINE, 2 * LINE];

/** All that a kernel's code depends on. */
export interface GradientConfig {
  readonly headDim: number;
  readonly valueDim: number;
  readonly maskType: FloatElement | undefined;
  readonly hasMaskScales: boolean;
  readonly hasSoftcap: boolean;
  readonly hasSinks: boolean;
  readonly hasWindow: boolean;
  /** The width of a panel of queries, in vectors: the tile's, or a smaller power of two if there are few queries. */
  readonly panelVectors: number;
}

/**
 * Pointers are to the head's first query or key, and steps are in bytes. The gradients are dense, and are added to,
 * apart from `dSinks`, which gets each query's term.
 */
export const GRADIENT_PARAMETERS = [
  ...(["firstQuery", "endQuery", "blocks", "blockQueries", "length"] as const),
  ...RANGE_PARAMETERS,
  ...(["scale", "softcap", "maskScale", "sink", "mask", "maskStep"] as const),
  ...(["q", "qStep", "k", "kStep", "v", "vStep", "dOut", "dOutStep", "dQ", "dK", "dV", "dSinks"] as const),
];

export type GradientParameter = (typeof GRADIENT_PARAMETERS)[number];

const argument = (k: Emitter, name: GradientParameter): Word => k.argument(GRADIENT_PARAMETERS.indexOf(name));
const floatArgument = (k: Emitter, name: GradientParameter): Floats =>
  k.f32.broadcast("f32", k.argumentAddress(GRADIENT_PARAMETERS.indexOf(name)));

/** Q and dO are packed twice: as panels of their columns (`Rows`), and transposed, as panels of queries (`Columns`). */
function scratchLayout(target: Target, { headDim, valueDim, maskType, hasSoftcap }: GradientConfig) {
  const [q, dOut] = [headDim, valueDim].map((size) => roundUp(size, gemmTile(target).vectors * target.lanes) * LINE);
  const packed = { qRows: q, qColumns: q, dOutRows: dOut, dOutColumns: dOut, mask: maskType ? BLOCK_KEYS * LINE : 0 };
  const offsets = structLayout({ ...packed, starts: LINE, limits: LINE, maxima: LINE, sums: LINE, deltas: LINE });
  return { ...offsets, keyBytes: hasSoftcap ? 3 * LINE : 2 * LINE };
}

/** The keys' rows come last. The last tile may overhang them. */
export function gradientScratchBytes(target: Target, config: GradientConfig, keys: number): number {
  const { bytes, keyBytes } = scratchLayout(target, config);
  return bytes + (keys + gemmTile(target).rows) * keyBytes;
}

/** A block of queries. */
interface QueryBlock {
  readonly k: Emitter;
  readonly config: GradientConfig;
  readonly layout: ReturnType<typeof scratchLayout>;
  readonly first: Word;
  readonly queries: Word;
  /** The width of a panel of queries, and how many panels cover the block. */
  readonly panel: number;
  readonly panels: Word;
}

interface KeyBlock {
  readonly first: Word;
  readonly keys: Word;
  /** The first key's row in scratch. */
  readonly rows: Word;
}

export function attentionGradientKernel(config: GradientConfig): Kernel {
  return {
    key: `attention gradient ${Object.values(config).join()}`,
    emit(k) {
      const [layout, panel] = [scratchLayout(k.target, config), config.panelVectors * k.target.lanes];
      const starts = induction(argument(k, "firstQuery"), () => argument(k, "blockQueries"));
      pointerLoop(k, argument(k, "blocks"), [starts], ([first]) => {
        const queries = k.word.min(k.word.sub(argument(k, "endQuery"), first), argument(k, "blockQueries"));
        differentiateBlock({ k, config, layout, first, queries, panel, panels: ceilDiv(k, queries, panel) });
      });
    },
  };
}

function differentiateBlock(block: QueryBlock): void {
  const { k, config, layout } = block;
  const { headDim, valueDim } = config;
  const end = initQueries(block);
  const forEachKeyBlock = (body: (keys: KeyBlock) => void): void => {
    // The language has no division, so this counts too many blocks, and skips the rest.
    const start = config.hasWindow ? k.word.max(k.word.load(at(k.scratch, layout.starts)), 0) : k.word.of(0);
    const blocks = ceilDiv(k, k.word.sub(end, start), 2 ** Math.floor(Math.log2(BLOCK_KEYS)));
    const starts = [induction(start, BLOCK_KEYS), induction(inScratch(k, layout.bytes), BLOCK_KEYS * layout.keyBytes)];
    pointerLoop(k, blocks, starts, ([first, rows]) =>
      k.when([first, "lt", end], () => body({ first, rows, keys: k.word.min(k.word.sub(end, first), BLOCK_KEYS) })),
    );
  };
  pack(block, "q", headDim);
  pack(block, "dOut", valueDim);

  forEachKeyBlock((keys) => {
    scoreKeys(block, keys, "k", headDim, layout.qColumns, SCORES);
    scoreKeys(block, keys, "v", valueDim, layout.dOutColumns, GRADIENTS);
    if (config.maskType) packMask(block, keys, config.maskType);
    maskScores(block, keys);
  });
  forEachKeyBlock((keys) => exponentiate(block, keys));
  finishSums(block);
  forEachKeyBlock((keys) => {
    scoreGradients(block, keys);
    addKeyGradients(block, keys, "dV", valueDim, SCORES, layout.dOutRows);
    addKeyGradients(block, keys, "dK", headDim, GRADIENTS, layout.qRows);
    addQueryGradients(block, keys);
  });
}

function rowOf(k: Emitter, operand: "q" | "k" | "v" | "dOut" | "mask", index: Word): Word {
  return k.word.add(argument(k, operand), k.word.mul(index, argument(k, `${operand}Step`)));
}

/** Loops over whole panels of queries, giving each one's index. The last query is repeated to fill its panel. */
function forEachPaddedQuery(
  block: QueryBlock,
  offset: number,
  step: number,
  body: (query: Word, to: Word) => void,
): void {
  const { k, first, queries, panel, panels } = block;
  const last = k.word.add(k.word.add(first, queries), -1);
  pointerLoop(
    k,
    k.word.mul(panels, panel),
    [induction(first, 1), induction(inScratch(k, offset), step)],
    ([query, to]) => body(k.word.min(query, last), to),
  );
}

/** Loops over the vectors of the per-query statistics. The body gets the address of each in a given array. */
function forEachQueryVector({ k, config, panels }: QueryBlock, body: (of: (array: number) => Address) => void): void {
  pointerLoop(k, k.word.mul(panels, config.panelVectors), [[k.scratch, vectorBytes(k)]], ([cursor]) =>
    body((array) => at(cursor, array)),
  );
}

const loadSink = (k: Emitter): Floats => k.f32.broadcast("f32", at(argument(k, "sink")));

/** Returns the key limit of the block's last query, which may be negative. */
function initQueries(block: QueryBlock): Word {
  const { k, config, layout } = block;
  const { f32 } = k;
  const limit = k.word.of(0);
  const length = k.word.load(at(argument(k, "length")));
  forEachPaddedQuery(block, layout.limits, 4, (query, to) => {
    const range = keyRange(k, (name) => argument(k, name), { query, length, hasWindow: config.hasWindow });
    if (range.start) k.word.store(at(to, layout.starts - layout.limits), range.start);
    k.set(limit, range.limit);
    k.word.store(at(to), limit);
  });
  forEachQueryVector(block, (of) => {
    f32.store("f32", of(layout.maxima), config.hasSinks ? f32.max(LOWEST_FLOAT, loadSink(k)) : f32.of(LOWEST_FLOAT));
    for (const array of [layout.sums, layout.deltas]) f32.store("f32", of(array), f32.of(0));
  });
  return limit;
}

/** Packs the block's rows of an operand as `[size / width, queries, width]` and as `[queries / panel, size, panel]`. */
function pack(block: QueryBlock, operand: "q" | "dOut", size: number): void {
  const { k, config, layout, panel, panels } = block;
  const { f32, target } = k;
  const [{ vectors }, bytes] = [gemmTile(target), vectorBytes(k)];
  const rowBytes = vectors * bytes;
  const scale = operand === "q" && floatArgument(k, "scale");
  forEachPaddedQuery(block, layout[`${operand}Rows`], rowBytes, (query, row) => {
    const pointers = [induction(rowOf(k, operand, query), rowBytes), induction(row, MAX_BLOCK_QUERIES * rowBytes)];
    vectorLoop(k, size, vectors, pointers, ([from, to], accesses) => {
      for (const [i, access] of accesses.entries()) {
        const value = f32.load("f32", at(from, i * bytes), access);
        f32.store("f32", at(to, i * bytes), scale ? f32.mul(value, scale) : value);
      }
    });
  });

  const eachPanel = [
    induction(inScratch(k, layout[`${operand}Rows`]), panel * rowBytes),
    induction(inScratch(k, layout[`${operand}Columns`]), 4 * size * panel),
  ];
  pointerLoop(k, panels, eachPanel, ([rows, columns]) => {
    const eachVector = [induction(rows, target.lanes * rowBytes), induction(columns, bytes)];
    pointerLoop(k, config.panelVectors, eachVector, ([source, destination]) => {
      const along = [induction(source, MAX_BLOCK_QUERIES * rowBytes), induction(destination, rowBytes * panel)];
      vectorLoop(k, size, vectors, along, ([from, to], accesses) => {
        for (const [i, { lanes }] of accesses.entries()) {
          const square = times(target.lanes, (row) => f32.load("f32", at(from, row * rowBytes + i * bytes)));
          for (const [lane, column] of f32.transpose(square).slice(0, lanes).entries())
            f32.store("f32", at(to, 4 * panel * (i * target.lanes + lane)), column);
        }
      });
    });
  });
}

/** Loops over the register tiles that cover `count` rows, which is at most `max`. The last tile may overhang. */
function forEachTile(k: Emitter, count: Word, max: number, body: (first: Word) => void): void {
  const { rows } = gemmTile(k.target);
  pointerLoop(k, Math.ceil(max / rows), [[k.word.of(0), rows]], ([first]) =>
    k.when([first, "lt", count], () => body(first)),
  );
}

/** S^T = K Q^T, or dP^T = V dO^T. */
function scoreKeys(
  block: QueryBlock,
  keys: KeyBlock,
  operand: "k" | "v",
  size: number,
  columns: number,
  field: number,
): void {
  const { k, config, layout, panel } = block;
  const eachPanel = [induction(inScratch(k, columns), 4 * size * panel), induction(keys.rows, 4 * panel)];
  pointerLoop(k, block.panels, eachPanel, ([queries, results]) =>
    forEachTile(k, keys.keys, BLOCK_KEYS, (first) => {
      const last = k.word.add(keys.keys, -1);
      const rows = times(gemmTile(k.target).rows, (row) =>
        rowOf(k, operand, k.word.add(keys.first, k.word.min(k.word.add(first, row), last))),
      );
      const left: Stream = {
        count: rows.length,
        load: (step, row) => k.f32.broadcast("f32", at(rows[row], 4 * step)),
        advance(steps) {
          for (const row of rows) k.word.advance(row, 4 * steps);
        },
      };
      const sums = outerProducts(k, size, left, panelStream(k, queries, config.panelVectors, 4 * panel));
      const tile = k.word.add(results, k.word.mul(first, layout.keyBytes));
      for (const [row, vectors] of sums.entries()) {
        for (const [i, sum] of vectors.entries())
          k.f32.store("f32", at(tile, field + row * layout.keyBytes + i * vectorBytes(k)), sum);
      }
    }),
  );
}

/** Copies the block's part of the mask to f32 `[queries, BLOCK_KEYS]`. */
function packMask(block: QueryBlock, keys: KeyBlock, element: FloatElement): void {
  const { k, config, layout } = block;
  const scale = config.hasMaskScales && k.f32.broadcast("f32", at(argument(k, "maskScale")));
  forEachPaddedQuery(block, layout.mask, 4 * BLOCK_KEYS, (query, row) => {
    const [from, to] = [
      k.word.add(rowOf(k, "mask", query), k.word.mul(keys.first, ELEMENT_BYTES[element])),
      k.word.of(row),
    ];
    unrolledLoop(k, keys.keys, k.target.lanes, (lanes) => {
      const added = k.f32.load(element, at(from), { lanes });
      k.f32.store("f32", at(to), scale ? k.f32.mul(added, scale) : added, { lanes });
      k.word.advance(from, lanes * ELEMENT_BYTES[element]);
      k.word.advance(to, lanes * 4);
    });
  });
}

/** Loads and stores a panel's vectors together, as one bundle. */
interface PanelAccess {
  load(offset: number): Floats;
  store(offset: number, value: Floats): void;
}

function panelAt({ k, config }: QueryBlock, base: Word): PanelAccess {
  const addresses = (offset: number): Address[] =>
    times(config.panelVectors, (i) => at(base, offset + i * vectorBytes(k)));
  return {
    load: (offset) => bundleOf(addresses(offset).map((address) => k.f32.load("f32", address))) as Floats,
    store(offset, value) {
      for (const [i, address] of addresses(offset).entries()) k.f32.store("f32", address, memberOf(value, i));
    },
  };
}

/** `k.set` for a panel's bundle of registers. */
function setPanel({ k, config }: QueryBlock, registers: Floats, value: Floats): void {
  for (let i = 0; i < config.panelVectors; i++) k.set(memberOf(registers, i), memberOf(value, i));
}

/** An elementwise pass. For each panel, the body gets its statistics, a loop over the keys, and its first query's index. */
function forEachPanel(
  block: QueryBlock,
  keys: KeyBlock,
  body: (
    statistics: PanelAccess,
    forEachKey: (visit: (row: PanelAccess, key: Word) => void) => void,
    query: Word,
  ) => void,
): void {
  const { k, layout, panel } = block;
  pointerLoop(k, block.panels, [[k.word.of(0), panel]], ([query]) => {
    const offset = k.word.mul(query, 4);
    const forEachKey = (visit: (row: PanelAccess, key: Word) => void): void => {
      const eachKey = [induction(k.word.add(keys.rows, offset), layout.keyBytes), induction(k.word.of(0), 1)];
      pointerLoop(k, keys.keys, eachKey, ([row, key]) => {
        for (const field of [SCORES, GRADIENTS]) k.prefetch(at(row, field + BLOCK_KEYS * layout.keyBytes), 4 * panel);
        visit(panelAt(block, row), key);
      });
    };
    body(panelAt(block, k.word.add(k.scratch, offset)), forEachKey, query);
  });
}

/** Applies the soft cap and the masks, and updates each query's maximum. */
function maskScores(block: QueryBlock, keys: KeyBlock): void {
  const { k, config, layout } = block;
  const bundled = interleaved(k);
  const { f32, i32 } = bundled;
  const maskBytes = 4 * BLOCK_KEYS;
  forEachPanel(block, keys, (statistics, forEachKey, query) => {
    const limits = i32.sub(i32.bitsOf(statistics.load(layout.limits)), k.i32.fromWord(keys.first));
    const [maxima, keyInLanes] = [statistics.load(layout.maxima), k.i32.of(0)];
    forEachKey((row, key) => {
      let scores = row.load(SCORES);
      if (config.hasSoftcap) {
        const [squashed, softcap] = [tanh(bundled, scores), floatArgument(k, "softcap")];
        scores = f32.mul(squashed, softcap);
        row.store(SLOPES, f32.sub(softcap, f32.mul(scores, squashed)));
      }
      if (config.maskType) {
        const column = k.word.add(k.word.add(k.word.mul(query, maskBytes), k.word.mul(key, 4)), k.scratch);
        const added = times(config.panelVectors, (i) =>
          k.f32.load("f32", at(column, layout.mask + i * k.target.lanes * maskBytes), { stride: maskBytes }),
        );
        scores = f32.add(scores, bundleOf(added) as Floats);
      }
      scores = f32.select(i32.compare(limits, "gt", keyInLanes), scores, Number.NEGATIVE_INFINITY);
      if (config.hasWindow) {
        const starts = i32.sub(i32.bitsOf(statistics.load(layout.starts)), k.i32.fromWord(keys.first));
        scores = f32.select(i32.compare(starts, "gt", keyInLanes), Number.NEGATIVE_INFINITY, scores);
      }
      row.store(SCORES, scores);
      setPanel(block, maxima, f32.max(scores, maxima));
      k.set(keyInLanes, k.i32.add(keyInLanes, 1));
    });
    statistics.store(layout.maxima, maxima);
  });
}

/** Replaces S with exp(S - max), and adds to each query's sum of that, and of its products with dP. */
function exponentiate(block: QueryBlock, keys: KeyBlock): void {
  const { k, config, layout } = block;
  const bundled = interleaved(k);
  const { f32 } = bundled;
  forEachPanel(block, keys, (statistics, forEachKey) => {
    const [sums, deltas] = times(2, () => bundleOf(times(config.panelVectors, () => k.f32.of(0))) as Floats);
    forEachKey((row) => {
      const weights = softmaxExp(bundled, f32.sub(row.load(SCORES), statistics.load(layout.maxima)));
      row.store(SCORES, weights);
      setPanel(block, sums, f32.add(sums, weights));
      setPanel(block, deltas, f32.mulAdd(weights, row.load(GRADIENTS), deltas));
    });
    statistics.store(layout.sums, f32.add(sums, statistics.load(layout.sums)));
    statistics.store(layout.deltas, f32.add(deltas, statistics.load(layout.deltas)));
  });
}

/** Replaces each sum with its inverse, or 0 for a query that sees nothing, and normalises rowSum(P * dP). */
function finishSums(block: QueryBlock): void {
  const { k, config, layout } = block;
  const { f32 } = k;
  forEachQueryVector(block, (of) => {
    const sink = config.hasSinks && softmaxExp(k, f32.sub(loadSink(k), f32.load("f32", of(layout.maxima))));
    const sum = sink ? f32.add(sink, f32.load("f32", of(layout.sums))) : f32.load("f32", of(layout.sums));
    const inverse = f32.select(f32.compare(sum, "eq", 0), 0, f32.div(1, sum));
    const delta = f32.mul(inverse, f32.load("f32", of(layout.deltas)));
    f32.store("f32", of(layout.sums), inverse);
    f32.store("f32", of(layout.deltas), delta);
    // The maxima are no longer needed.
    if (sink) f32.store("f32", of(layout.maxima), f32.mul(f32.mul(sink, inverse), f32.sub(0, delta)));
  });
  if (!config.hasSinks) return;
  const terms = [inScratch(k, layout.maxima), k.word.add(argument(k, "dSinks"), k.word.mul(block.first, 4))];
  const eachQuery = terms.map((start) => induction(start, 4));
  pointerLoop(k, block.queries, eachQuery, ([from, to]) => k.word.store(at(to), k.word.load(at(from))));
}

/** Replaces the exponentials with P, and dP with dS. */
function scoreGradients(block: QueryBlock, keys: KeyBlock): void {
  const { k, config, layout } = block;
  const { f32 } = interleaved(k);
  forEachPanel(block, keys, (statistics, forEachKey) => {
    const [inverses, deltas] = [statistics.load(layout.sums), statistics.load(layout.deltas)];
    forEachKey((row) => {
      const weights = f32.mul(row.load(SCORES), inverses);
      const gradients = f32.mul(weights, f32.sub(row.load(GRADIENTS), deltas));
      row.store(SCORES, weights);
      row.store(GRADIENTS, config.hasSoftcap ? f32.mul(gradients, row.load(SLOPES)) : gradients);
    });
  });
}

/** Rows of a dense gradient. */
interface GradientRows {
  readonly name: "dQ" | "dK" | "dV";
  readonly size: number;
  readonly first: Word;
  readonly count: Word;
  readonly maxCount: number;
}

/** Adds a product to the rows, a panel of columns at a time. `multiply` gets B's panel, and the tile's first row. */
function addToRows(
  k: Emitter,
  { name, size, first, count, maxCount }: GradientRows,
  panels: readonly [start: Word, step: number],
  multiply: (panel: Word, accesses: readonly { lanes: number }[], row: Word) => Floats[][],
): void {
  const [tile, bytes] = [gemmTile(k.target), vectorBytes(k)];
  const columns = induction(k.word.add(argument(k, name), k.word.mul(first, 4 * size)), tile.vectors * bytes);
  vectorLoop(k, size, tile.vectors, [panels, columns], ([panel, column], accesses) =>
    forEachTile(k, count, maxCount, (firstRow) => {
      const corner = k.word.add(column, k.word.mul(firstRow, 4 * size));
      for (let row = 0; row < tile.rows; row++) k.prefetchForWrite(at(corner, 4 * size * row), accesses.length * bytes);
      const sums = multiply(panel, accesses, firstRow);
      const scale = name === "dQ" && floatArgument(k, "scale");
      const remaining = k.word.sub(count, firstRow);
      for (const [row, vectors] of sums.entries()) {
        k.when([remaining, "gt", row], () => {
          for (const [i, sum] of vectors.entries()) {
            const address = at(corner, 4 * size * row + i * bytes);
            const earlier = k.f32.load("f32", address, accesses[i]);
            k.f32.store(
              "f32",
              address,
              scale ? k.f32.mulAdd(sum, scale, earlier) : k.f32.add(sum, earlier),
              accesses[i],
            );
          }
        });
      }
    }),
  );
}

/** dV += P^T dO, or dK += dS^T Q. The packed Q has the scale in it. */
function addKeyGradients(
  block: QueryBlock,
  keys: KeyBlock,
  name: "dK" | "dV",
  size: number,
  field: number,
  packed: number,
): void {
  const { k, layout } = block;
  const tile = gemmTile(k.target);
  const rowBytes = tile.vectors * vectorBytes(k);
  const rows = { name, size, first: keys.first, count: keys.keys, maxCount: BLOCK_KEYS };
  addToRows(k, rows, [inScratch(k, packed), MAX_BLOCK_QUERIES * rowBytes], (panel, accesses, key) => {
    const start = k.word.add(k.word.add(keys.rows, field), k.word.mul(key, layout.keyBytes));
    const left = scalarStream(k, start, tile.rows, layout.keyBytes, 4);
    return outerProducts(k, block.queries, left, panelStream(k, panel, accesses.length, rowBytes));
  });
}

/** dQ += dS K. */
function addQueryGradients(block: QueryBlock, keys: KeyBlock): void {
  const { k, config, layout, first, queries } = block;
  const tile = gemmTile(k.target);
  const rows = { name: "dQ", size: config.headDim, first, count: queries, maxCount: MAX_BLOCK_QUERIES } as const;
  addToRows(k, rows, [rowOf(k, "k", keys.first), tile.vectors * vectorBytes(k)], (panel, accesses, query) => {
    const start = k.word.add(k.word.add(keys.rows, GRADIENTS), k.word.mul(query, 4));
    const [cursor, keyStep] = [k.word.of(panel), argument(k, "kStep")];
    const right: Stream = {
      count: accesses.length,
      load(step, i) {
        if (i === 0 && step > 0) k.word.advance(cursor, keyStep);
        return k.f32.load("f32", at(cursor, i * vectorBytes(k)), accesses[i]);
      },
      advance: () => k.word.advance(cursor, keyStep),
    };
    return outerProducts(k, keys.keys, scalarStream(k, start, tile.rows, 4, layout.keyBytes), right);
  });
}
