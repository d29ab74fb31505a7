// Quantised products that read packed weights, and take them apart as they go.
import { type DType, LAYOUTS } from "../../dtypes/layout.js";
import {
  type Address,
  at,
  CACHE_LINE,
  ELEMENT_BYTES,
  type Emitter,
  type Floats,
  type Ints,
  type IntsLike,
  type Target,
  type Word,
} from "../language/emitter.js";
import { nestCall, stridedPointers, times } from "../loops.js";
import { inEachByte } from "../weights/bits.js";
import { type QuantFormat, subBlockCount, subBlockLength } from "../weights/format.js";
import { type GroupLayout, groupLayout } from "./activations.js";
import {
  addDots,
  addGroup,
  factorsOfSums,
  type Group,
  type GroupScales,
  type MultiplyStep,
  type Operand,
  packedGroups,
  type SubBlock,
  unitsIn,
} from "./int8-dot.js";
import { L1_AHEAD, type Operands, type Product, readAhead, type Tile, tilesThatFit } from "./microkernel.js";
import type { Extents, Staged } from "./pack.js";

/** With few rows the weights come from memory, which gives more to several streams than to one. */
const TILE_PANELS = [4, 3, 2, 1];
/** For a word of weights, and the codes taken from it. */
const UNPACKING_REGISTERS = 2;

const HELD_MASKS = 4;

/** Each row takes a general register. */
const MOST_ROWS = 10;

/** The float sums of a long group change so seldom that they can wait in memory, which makes room for more rows. */
export const hasLongGroups = (format: QuantFormat): boolean => format.groupLength > 32;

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
          if (format.subBlocks) k.schedulingBarrier(dots);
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

/**
 * Quantised products for many rows. Each block of weights is first expanded in scratch memory to the very vectors that
 * are multiplied, so that taking it apart is paid for once, and the loop that multiplies is short whatever the type.
 */

/** The weights that one round of the innermost loop multiplies, if a group has so many. */
const ROUND_LENGTH = 32;
const BYTES_AHEAD = 2048;

/** An expanded group is its parts, each of operands and then any multiplier, and then its scales. Counts are of vectors. */
interface Expansion {
  readonly layout: GroupLayout;
  /** A part is a sub-block, where there are any. */
  readonly parts: number;
  readonly operands: number;
  readonly partSize: number;
  readonly scaleAt: number;
  readonly minimumAt: number;
  readonly pairsAt: number;
  readonly size: number;
}

function expansionOf(target: Target, dtype: DType): Expansion {
  const layout = groupLayout(target, dtype);
  const { format, step } = layout;
  const length = Math.min(subBlockLength(format), ROUND_LENGTH);
  const parts = format.groupLength / length;
  const operands = (length * ELEMENT_BYTES[step.element]) / 4;
  const partSize = operands + (format.subBlocks ? 1 : 0);
  const scaleAt = parts * partSize;
  const pairsAt = scaleAt + (format.min ? 2 : 1);
  const size = pairsAt + (factorsOfSums(format) ? parts / 2 : 0);
  return { layout, parts, operands, partSize, scaleAt, minimumAt: scaleAt + 1, pairsAt, size };
}

/** For one column. */
export function expandedBytes(target: Target, dtype: DType, depth: number): number {
  const { layout, size } = expansionOf(target, dtype);
  return (depth / layout.format.groupLength) * size * 4;
}

/** Expands packed weights, in scratch memory that is free `after` so many bytes. */
export function expandToScratch(
  target: Target,
  dtype: DType,
  packed: Staged,
  { batches, rows, depth }: Extents,
  after: number,
): Staged {
  const source = packed.panels;
  const place = CACHE_LINE * Math.ceil(after / CACHE_LINE);
  const { lanes } = target;
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const panelStep = lanes * expandedBytes(target, dtype, depth);
  const panels = Math.ceil(rows / lanes);
  const batchStep = panels * panelStep;
  const call = nestCall({
    key: `expand ${dtype}`,
    pointers: [source.place, place],
    loops: [
      { count: batches, steps: [source.batchStep, batchStep] },
      { count: panels, steps: [source.panelStep, panelStep] },
      { count: depth / blockLength, steps: [lanes * blockBytes, lanes * expandedBytes(target, dtype, blockLength)] },
    ],
    values: {},
    body: (k, [from, to]) => expandBlock(k, dtype, from, to),
  });
  return { calls: [...packed.calls, call], panels: { place, batchStep, panelStep, laneStep: 0, depthStep: 0 } };
}

function expandBlock(k: Emitter, dtype: DType, from: Word, to: Word): void {
  const { lanes } = k.target;
  const { layout, parts, operands, partSize, scaleAt, minimumAt, pairsAt, size } = expansionOf(k.target, dtype);
  const { format } = layout;
  for (let line = 0; line < lanes * LAYOUTS[dtype].blockBytes; line += CACHE_LINE) {
    k.prefetch(at(from, BYTES_AHEAD + line));
  }
  for (const [index, group] of packedGroups(k, dtype, layout, from).entries()) {
    const store = (vector: number, value: Ints): void =>
      k.i32.store("i32", at(to, (index * size + vector) * lanes * 4), value);
    for (let part = 0; part < subBlockCount(format); part++) {
      const subBlock = group.subBlock(part);
      for (const { offset, weights } of subBlock.operands) store(part * partSize + offset / 4, weights);
      if (subBlock.multiplier) store(part * partSize + operands, subBlock.multiplier());
    }
    store(scaleAt, k.i32.bitsOf(group.scale()));
    if (format.min) store(minimumAt, k.i32.bitsOf(group.minimum()));
    if (factorsOfSums(format)) times(parts / 2, (pair) => store(pairsAt + pair, group.factorPair(pair)));
  }
}

export function expandedProduct(target: Target, dtype: DType): Product {
  const expansion = expansionOf(target, dtype);
  const { rows: tallest, vectors } = target.tuning.quantizedGemmTile;
  return {
    key: `expanded ${dtype}`,
    tiles: (rows) => [{ rows: Math.min(rows, tallest), columns: vectors * target.lanes }],
    sum: (k, tile, operands) => sumExpanded(k, expansion, tile, operands),
    cost: productCost(expansion.layout.step),
  };
}

function sumExpanded(k: Emitter, expansion: Expansion, tile: Tile, operands: Operands): Floats[][] {
  const { lanes } = k.target;
  const { layout, scaleAt, minimumAt, pairsAt, size } = expansion;
  const rows = stridedPointers(k, operands.a, operands.value("rowStep"), tile.rows);
  const panels = stridedPointers(k, operands.b, operands.value("panelStep"), Math.ceil(tile.columns / lanes));
  const sums = rows.map(() => panels.map(() => k.f32.of(0)));
  const scalesOf = (panel: Word): GroupScales => ({
    scale: () => k.f32.fromBits(vectorAt(k, panel, scaleAt)),
    minimum: () => k.f32.fromBits(vectorAt(k, panel, minimumAt)),
    factorPair: (pair) => vectorAt(k, panel, pairsAt + pair),
  });
  const group: Group = {
    layout,
    panels: panels.map(scalesOf),
    rows: rows.map((row) => at(row)),
    addSubBlocks: (k, dots) => addParts(k, expansion, panels, rows, dots),
  };
  k.repeat(unitsIn(k, operands.value("depth"), layout.format.groupLength), () => {
    addGroup(k, group, sums.flat());
    for (const panel of panels) k.word.advance(panel, size * lanes * 4);
    for (const row of rows) k.word.advance(row, layout.bytes);
  });
  return sums;
}

function vectorAt(k: Emitter, panel: Word, vector: number): Ints {
  return k.i32.load("i32", at(panel, vector * k.target.lanes * 4));
}

/** Leaves the cursors as they were. */
function addParts(k: Emitter, expansion: Expansion, panels: Word[], rows: Word[], dots: Ints[]): void {
  const { layout, parts, operands, partSize } = expansion;
  const { format, step } = layout;
  const rounds = Math.ceil(format.groupLength / ROUND_LENGTH);
  const partsEach = parts / rounds;
  function* operandsOf(panel: Word, first: number): Generator<Operand, void> {
    for (let index = 0; index < operands; index++) {
      if (k.target.tuning.aggressivePrefetch) k.prefetch(at(panel, (first + index) * k.target.lanes * 4 + L1_AHEAD.b));
      yield { offset: 4 * index, weights: vectorAt(k, panel, first + index) };
    }
  }
  const addRound = (totals: Ints[]): void => {
    for (let part = 0; part < partsEach; part++) {
      const subBlockOf = (panel: Word): SubBlock => ({
        operands: operandsOf(panel, part * partSize),
        multiplier: format.subBlocks && (() => vectorAt(k, panel, part * partSize + operands)),
      });
      const activations = rows.map((row) => at(row, part * operands * 4));
      addDots(k, step, panels.map(subBlockOf), activations, totals);
    }
  };
  if (rounds === 1) {
    addRound(dots);
    return;
  }
  const advance = (by: number): void => {
    for (const panel of panels) k.word.advance(panel, by * partSize * k.target.lanes * 4);
    for (const row of rows) k.word.advance(row, by * operands * 4);
  };
  while (dots.length < rows.length * panels.length) dots.push(k.i32.of(0));
  k.repeat(rounds, () => {
    const totals = [...dots];
    addRound(totals);
    for (const [cell, total] of totals.entries()) k.set(dots[cell], total);
    advance(partsEach);
  });
  advance(-parts);
}
