/**
 * GEMV and GEMM microkernels for quantised weights and int8 activations. Both read B in packed panels, loop over groups
 * along K, then sub-blocks, then quads, then the tile's rows, and do the same arithmetic (int8-dot.ts).
 *
 * - The GEMV, for M up to `Tuning.maxGemvRows`, streams B from memory and unpacks its quants in registers.
 * - The GEMM reads a cache block that was first expanded, in scratch memory, to ready-to-multiply vectors (expand.ts).
 *   Unpacking is then paid for once per block, and the inner loop is short for every type.
 */
import { type DType, LAYOUTS } from "../../dtypes/layout.js";
import type { Emitter, Floats, Ints, IntsLike, Target, Word } from "../language/emitter.js";
import { at, CACHE_LINE } from "../language/emitter.js";
import { stridedPointers, times } from "../loops.js";
import { inEachByte } from "../weights/bits.js";
import { type QuantFormat, subBlockCount, subBlockLength } from "../weights/format.js";
import { type ExpandedLayout, expandedLayout, GEMM_UNROLL, stripReader } from "./expand.js";
import type { AddSubBlocks, DotMethod, RowReader } from "./int8-dot.js";
import {
  accumulateDots,
  accumulateGroup,
  accumulateMins,
  accumulateSubBlock,
  broadcastRow,
  emitOnce,
  groupLayout,
  packedGroups,
} from "./int8-dot.js";
import type { Microkernel, MicrokernelArgs, Tile } from "./microkernel.js";
import { candidateTiles, prefetchDistance, prefetchStreams } from "./microkernel.js";

/** Tile widths, in panels. A GEMV's weights come from memory, and several streams get more bandwidth than one. */
const GEMV_TILE_PANELS = [4, 3, 2, 1];
/** One for a word of weights, and one for the quants unpacked from it. */
const UNPACKING_REGISTERS = 2;
const MAX_PINNED_MASKS = 4;
/** Each row takes a general-purpose register. */
const MAX_GEMV_TILE_ROWS = 10;
/** With long groups and more rows than this, arithmetic is the limit, and one stream of weights is enough. */
const MAX_STREAMING_ROWS = 2;
/** What an iteration of the GEMM prefetches of the next block. It covers 4-bit weights from about ten rows up. */
const LOOKAHEAD_BYTES = 2 * CACHE_LINE;

/** In groups of 256, the f32 accumulators change so seldom that they can spill, which makes room for more rows. */
const hasLongGroups = (format: QuantFormat): boolean => format.groupLength > 32;

/** Nanoseconds for one vector of multiply-adds. */
const dotCost = (dot: DotMethod): number => (dot.element === "i8" ? 0.11 : 0.2);

export function quantizedGemv(target: Target, dtype: DType): Microkernel {
  const { dot, format } = groupLayout(target, dtype);
  const isLong = hasLongGroups(format);
  // Under V8 arithmetic is the limit, and V8 spills the addresses that several panels share.
  const widthsFor = (rows: number): number[] =>
    (target.hoistsLoads || (isLong && rows > MAX_STREAMING_ROWS) ? [1] : GEMV_TILE_PANELS).map(
      (panels) => panels * target.lanes,
    );
  // Each row needs an int32 total, and a partial sum if it widens more than once. Short groups also keep each panel's
  // f32 accumulator in a register.
  const integerSums = isLong || dot.maxTerms < format.groupLength / 4 ? Math.min(2, dot.maxTerms) : 1;
  const registers = (tile: Tile): number =>
    tile.rows * (integerSums + (isLong ? 0 : tile.columns / target.lanes)) + UNPACKING_REGISTERS;
  return {
    key: dtype,
    tiles: (rows) =>
      candidateTiles(target, Math.ceil(rows / Math.ceil(rows / MAX_GEMV_TILE_ROWS)), widthsFor(rows), registers),
    emit: (k, tile, args) => emitGemv(k, dtype, tile, args),
    cost: dotCost(dot),
    streamsPanels: true,
  };
}

function emitGemv(k: Emitter, dtype: DType, tile: Tile, args: MicrokernelArgs): Floats[][] {
  const { lanes } = k.target;
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const layout = groupLayout(k.target, dtype);
  const { format, dot } = layout;
  const { rows, panels } = tileCursors(k, tile, args);
  const sums = rows.map(() => panels.map(() => k.f32.of(0)));
  const blocks = k.word.shiftRight(args.value("depth"), Math.log2(blockLength));
  const nextDistance = prefetchDistance(k, panels.length, args, blocks, blockBytes * lanes);

  const addBlock = (unpacker: Emitter, interleaved: Word[], panelSums: Floats[], prefetch: () => void): void => {
    const groups = interleaved.map((panel) => packedGroups(unpacker, dtype, layout, panel));
    for (const index of groups[0].keys()) {
      const weights = groups.map((each) => each[index]);
      const activations = (offset: number): RowReader[] =>
        rows.map((row) => broadcastRow(k, row, index * layout.bytes + offset));
      const addSubBlocks: AddSubBlocks = (k, dots) => {
        for (let subBlock = 0; subBlock < subBlockCount(format); subBlock++) {
          for (const _ of interleaved) prefetch();
          const subBlocks = weights.map((group) => group.subBlock(subBlock));
          accumulateSubBlock(k, dot, subBlocks, activations(subBlock * layout.subBlockBytes), dots);
          if (format.subBlocks) k.schedulingBarrier(dots);
        }
      };
      accumulateGroup(k, { layout, panels: weights, rows: activations(0), sums: panelSums }, addSubBlocks);
    }
    for (const panel of interleaved) k.word.advance(panel, blockBytes * lanes);
  };

  /** Unrolls one block of each of the first `count` panels, and meanwhile prefetches `bytes` from each of `starts`. */
  const addPanels = (count: number, starts: readonly Word[], bytes: number): void => {
    const parts = count * (blockLength / subBlockLength(format));
    let part = 0;
    const prefetch = (): void => prefetchStreams(k, starts, bytes, part++, parts);
    // With one row, loads are the limit and registers are plentiful: masks are pinned, and two panels share each
    // broadcast of A.
    const hasSpareRegisters = tile.rows === 1 && !k.target.hoistsLoads;
    const unpacker = hasSpareRegisters ? withPinnedMasks(k) : k;
    const interleave = Math.min(count, hasSpareRegisters ? 2 : 1);
    for (let first = 0; first < count; first += interleave) {
      const panelSums = sums.flatMap((row) => row.slice(first, first + interleave));
      addBlock(unpacker, panels.slice(first, first + interleave), panelSums, prefetch);
    }
  };

  const addBlocks = (): void => {
    const distance = nextDistance();
    const starts = panels.map((panel) => k.word.add(panel, distance));
    if (!hasLongGroups(format) || panels.length === 1) addPanels(panels.length, starts, blockBytes * lanes);
    else {
      // The code for several panels of long groups would overflow the micro-op cache, so a loop takes them in turn.
      // Each turn prefetches a part of every panel, which keeps all the streams going.
      const share = Math.ceil((blockBytes * lanes) / panels.length);
      k.repeat(panels.length, () => {
        addPanels(1, starts, share);
        for (const start of starts) k.word.advance(start, share);
        rotate(k, panels, k.word.of(panels[0]));
        for (const row of sums) rotate(k, row, k.f32.of(row[0]));
      });
    }
    for (const row of rows) k.word.advance(row, (blockLength / format.groupLength) * layout.bytes);
  };
  k.repeat(blocks, addBlocks);
  return sums;
}

/** Moves each register's value to the one before it. `first` is a copy of the first, which goes last. */
function rotate<R extends Word | Floats>(k: Emitter, registers: readonly R[], first: R): void {
  for (const [i, register] of registers.entries()) k.set(register, registers[i + 1] ?? first);
}

/** A pointer for each row of A and each panel of B. */
interface TileCursors {
  readonly rows: readonly Word[];
  readonly panels: readonly Word[];
  /** Emits one iteration's share of the lookahead. */
  prefetchAhead(): void;
}

function tileCursors(k: Emitter, tile: Tile, args: MicrokernelArgs): TileCursors {
  const rows = stridedPointers(k, args.a, args.value("rowStep"), tile.rows);
  const panels = stridedPointers(k, args.b, args.value("panelStep"), Math.ceil(tile.columns / k.target.lanes));
  const ahead = args.ahead && k.word.of(args.ahead);
  const prefetchAhead = (): void => {
    if (!ahead) return;
    k.prefetch(at(ahead), LOOKAHEAD_BYTES);
    k.word.advance(ahead, args.value("aheadStep"));
  };
  return { rows, panels, prefetchAhead };
}

/** An emitter that keeps the first few byte masks in registers, instead of loading them at each use. */
function withPinnedMasks(k: Emitter): Emitter {
  const pinned = new Map<number, Ints>();
  const and = (word: IntsLike, mask: IntsLike): Ints => {
    if (typeof mask !== "number" || mask !== inEachByte(mask & 0xff)) return k.i32.and(word, mask);
    if (!pinned.has(mask) && pinned.size < MAX_PINNED_MASKS) pinned.set(mask, k.i32.of(mask));
    return k.i32.and(word, pinned.get(mask) ?? mask);
  };
  return { ...k, i32: { ...k.i32, and } };
}

export function quantizedGemm(target: Target, dtype: DType): Microkernel {
  const expanded = expandedLayout(target, dtype);
  const { rows: int8Rows, int16Rows = int8Rows, vectors } = target.tuning.quantizedGemmTile;
  const tallest = expanded.layout.dot.element === "i16" ? int16Rows : int8Rows;
  return {
    key: `expanded ${dtype}`,
    tiles: (rows) => [{ rows: Math.min(rows, tallest), columns: vectors * target.lanes }],
    emit: (k, tile, args) => (target.hasDotByLane ? emitStripGemm : emitGemm)(k, expanded, tile, args),
    cost: dotCost(expanded.layout.dot),
    prefetchesResult: true,
    // WebAssembly cannot prefetch.
    lookahead: target.hoistsLoads
      ? undefined
      : { depth: Math.min(GEMM_UNROLL, expanded.layout.format.groupLength), bytes: LOOKAHEAD_BYTES },
  };
}

/** Works on the whole tile at once, and broadcasts each quad of A from memory. */
function emitGemm(k: Emitter, expanded: ExpandedLayout, tile: Tile, args: MicrokernelArgs): Floats[][] {
  const { layout } = expanded;
  const cursors = tileCursors(k, tile, args);
  const rows = cursors.rows.map((row) => broadcastRow(k, row));
  const panels = cursors.panels.map((panel) => stripReader(k, expanded, panel));
  const sums = rows.map(() => panels.map(() => k.f32.of(0)));
  const addSubBlocks: AddSubBlocks = (k, dots) =>
    addParts(k, expanded, cursors, rows.length * panels.length, dots, (parts, totals) => {
      for (let part = 0; part < parts; part++) {
        accumulateSubBlock(
          k,
          layout.dot,
          panels.map((panel) => panel.part(part)),
          rows,
          totals,
        );
      }
    });
  forEachGroup(k, expanded, cursors, args, () =>
    accumulateGroup(k, { layout, panels, rows, sums: sums.flat() }, addSubBlocks),
  );
  return sums;
}

/**
 * For dot products that take A in whole vectors: `sdot` by element, and `smmla`. It keeps `GEMM_UNROLL` activations of
 * each row in registers, and works on one strip of B at a time. So only one strip has partial sums, and a tile of 16
 * accumulators fits in 32 registers. With `smmla`, the accumulators are 2x2 fragments until the loop ends.
 */
function emitStripGemm(k: Emitter, expanded: ExpandedLayout, tile: Tile, args: MicrokernelArgs): Floats[][] {
  const { layout } = expanded;
  const isPaired = expanded.strips === 2;
  const cursors = tileCursors(k, tile, args);
  const strips = cursors.panels.flatMap((panel) =>
    times(expanded.strips, (strip) => stripReader(k, expanded, panel, strip)),
  );
  const readRows = (): RowReader[] =>
    isPaired ? pairedRows(k, cursors.rows) : cursors.rows.map((row) => wholeRow(k, row));
  const height = Math.ceil(tile.rows / expanded.strips);
  const sums = strips.map(() => times(height, () => k.f32.of(0)));
  const addStrip = (strip: number, rows: RowReader[], parts: number, dots: Ints[]): Ints[] => {
    for (let part = 0; part < parts; part++) accumulateSubBlock(k, layout.dot, [strips[strip].part(part)], rows, dots);
    return dots;
  };
  const dotsOf = (all: Ints[], strip: number): Ints[] => all.slice(strip * height, (strip + 1) * height);

  const addGroup = (): void => {
    // A group of several parts keeps every strip's int32 totals in registers instead, while the accumulators spill.
    const isLong = expanded.parts > 1;
    const dots: Ints[] = [];
    if (isLong) {
      addParts(k, expanded, cursors, strips.length * height, dots, (parts, totals) => {
        const rows = readRows();
        for (const strip of strips.keys()) {
          totals.splice(strip * height, height, ...addStrip(strip, rows, parts, dotsOf(totals, strip)));
        }
      });
    }
    const rows = readRows();
    const groups = strips.map((panel, strip) => ({ layout, panels: [panel], rows, sums: sums[strip] }));
    for (const [strip, group] of groups.entries()) {
      accumulateDots(k, group, isLong ? dotsOf(dots, strip) : addStrip(strip, rows, 1, []));
    }
    for (const group of groups) accumulateMins(k, group);
  };
  forEachGroup(k, expanded, cursors, args, addGroup);

  return times(tile.rows, (row) =>
    times(cursors.panels.length, (panel) => {
      if (!isPaired) return sums[panel][row];
      const [left, right] = [0, 1].map((strip) => k.i32.bitsOf(sums[2 * panel + strip][row >> 1]));
      return k.f32.fromBits(k.i32.zip(left, right, 2, row % 2));
    }),
  );
}

/** Loads a row's activations a vector at a time, for `sdot` by element. */
function wholeRow(k: Emitter, row: Word): RowReader {
  const bytes = 4 * k.target.lanes;
  const vectorAt = emitOnce((index) => k.i32.load("i32", at(row, index * bytes)));
  return { ...broadcastRow(k, row), quants: (offset) => vectorAt(Math.floor(offset / bytes)) };
}

/**
 * Interleaves each two rows for `smmla`. An odd last row pairs with itself. Doing so here costs one shuffle for each
 * operand, which every strip then uses, and leaves A as plain rows that may be gathered, broadcast or split anywhere.
 */
function pairedRows(k: Emitter, rows: readonly Word[]): RowReader[] {
  const { i32 } = k;
  return times(Math.ceil(rows.length / 2), (index) => {
    const pair = rows.slice(2 * index, 2 * index + 2);
    const load = (offset: number, lanes: number): Ints[] => {
      const [upper, lower = upper] = pair.map((row) => i32.load("i32", at(row, offset), { lanes }));
      return [upper, lower];
    };
    const operands = emitOnce((vector) => {
      const [upper, lower] = load(16 * vector, 4);
      return times(2, (half) => i32.zip(upper, lower, 2, half));
    });
    const field = emitOnce((offset) => {
      const [upper, lower] = load(offset, 1);
      const both = i32.zip(upper, lower, 1, 0);
      return i32.zip(both, both, 1, 0);
    });
    return { quants: (offset) => operands(offset >> 4)[(offset >> 3) % 2], field };
  });
}

function forEachGroup(
  k: Emitter,
  { layout, size }: ExpandedLayout,
  { rows, panels, prefetchAhead }: TileCursors,
  args: MicrokernelArgs,
  body: () => void,
): void {
  k.repeat(k.word.shiftRight(args.value("depth"), Math.log2(layout.format.groupLength)), () => {
    if (layout.format.groupLength <= GEMM_UNROLL) prefetchAhead();
    body();
    for (const panel of panels) k.word.advance(panel, size * k.target.lanes * 4);
    for (const row of rows) k.word.advance(row, layout.bytes);
  });
}

/**
 * Adds the dot products of one expanded group to `dots`, of which there are to be `cells`. `addIteration` adds those of
 * so many parts at the cursors, which end where they began.
 */
function addParts(
  k: Emitter,
  { layout, parts, partBytes, partSize }: ExpandedLayout,
  { rows, panels, prefetchAhead }: TileCursors,
  cells: number,
  dots: Ints[],
  addIteration: (parts: number, totals: Ints[]) => void,
): void {
  const iterations = Math.ceil(layout.format.groupLength / GEMM_UNROLL);
  const partsEach = parts / iterations;
  if (iterations === 1) {
    addIteration(parts, dots);
    return;
  }
  const advance = (by: number): void => {
    for (const panel of panels) k.word.advance(panel, by * partSize * k.target.lanes * 4);
    for (const row of rows) k.word.advance(row, by * partBytes);
  };
  while (dots.length < cells) dots.push(k.i32.of(0));
  k.repeat(iterations, () => {
    prefetchAhead();
    const totals = [...dots];
    addIteration(partsEach, totals);
    for (const [cell, total] of totals.entries()) k.set(dots[cell], total);
    advance(partsEach);
  });
  advance(-parts);
}
