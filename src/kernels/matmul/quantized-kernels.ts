/**
 * GEMV and GEMM microkernels for quantised weights and int8 activations. Both read B in packed panels, loop over groups
 * along K, then sub-blocks, then quads, then the tile's rows, and do the same arithmetic (int8-dot.ts).
 *
 * - The GEMV, for M up to `Tuning.maxGemvRows`, streams B from memory and unpacks its quants in registers.
 * - The GEMM reads a cache block that was first expanded, in scratch memory, to ready-to-multiply vectors.
 *   Unpacking is then paid for once per block, and the inner loop is short for every type.
 */
import { type DType, LAYOUTS } from "../../dtypes/layout.js";
import type { Address, Emitter, Floats, Ints, IntsLike, Target, Word } from "../language/emitter.js";
import { at, CACHE_LINE, ELEMENT_BYTES } from "../language/emitter.js";
import { nestCall, stridedPointers, times } from "../loops.js";
import { inEachByte } from "../weights/bits.js";
import { type QuantFormat, subBlockCount, subBlockLength } from "../weights/format.js";
import type { DotMethod, GroupLayout, GroupOperands, GroupScales, SubBlock, WeightVector } from "./int8-dot.js";
import { accumulateGroup, accumulateSubBlock, groupLayout, packedGroups, sumScalesOf } from "./int8-dot.js";
import type { Microkernel, MicrokernelArgs, Tile } from "./microkernel.js";
import { candidateTiles, L1_PREFETCH_DISTANCE, streamPrefetcher } from "./microkernel.js";
import type { BlockExtents, PackedBlock } from "./pack.js";

/** Tile widths, in panels. A GEMV's weights come from memory, and several streams get more bandwidth than one. */
const GEMV_TILE_PANELS = [4, 3, 2, 1];
/** One for a word of weights, and one for the quants unpacked from it. */
const UNPACKING_REGISTERS = 2;
const MAX_PINNED_MASKS = 4;
/** Each row takes a general-purpose register. */
const MAX_GEMV_TILE_ROWS = 10;
/** How many weights along K one iteration of the GEMM's innermost loop multiplies, if a group has so many. */
const GEMM_UNROLL = 32;
const EXPAND_PREFETCH_DISTANCE = 2048;

/** In groups of 256, the f32 accumulators change so seldom that they can spill, which makes room for more rows. */
export const hasLongGroups = (format: QuantFormat): boolean => format.groupLength > 32;

/** Nanoseconds for one vector of multiply-adds. */
const dotCost = (dot: DotMethod): number => (dot.element === "i8" ? 0.11 : 0.2);

export function quantizedGemv(target: Target, dtype: DType): Microkernel {
  const { dot, format } = groupLayout(target, dtype);
  const isLong = hasLongGroups(format);
  // The code for several panels of long groups would overflow the micro-op cache. Under V8 arithmetic is the limit, and
  // V8 spills the addresses that several panels share.
  const widths = (isLong || target.hoistsLoads ? [1] : GEMV_TILE_PANELS).map((panels) => panels * target.lanes);
  // With long groups, each row needs an int32 total and a partial sum. With short ones, it needs a total, and each of
  // its panels an f32 accumulator.
  const registers = (tile: Tile): number =>
    tile.rows * (isLong ? Math.min(2, dot.maxTerms) : 1 + tile.columns / target.lanes) + UNPACKING_REGISTERS;
  return {
    key: dtype,
    tiles: (rows) => candidateTiles(target, Math.ceil(rows / Math.ceil(rows / MAX_GEMV_TILE_ROWS)), widths, registers),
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
  const subBlockBytes = subBlockLength(format) * ELEMENT_BYTES[dot.element];
  const { rows, panels, sums } = beginTile(k, tile, args);
  const blocks = k.word.shiftRight(args.value("depth"), Math.log2(blockLength));
  const prefetch = streamPrefetcher(k, panels, args, blocks, blockBytes * lanes);

  const parts = panels.length * (blockLength / subBlockLength(format));
  let part = 0;

  const addBlock = (unpacker: Emitter, interleaved: Word[], panelSums: Floats[]): void => {
    const groups = interleaved.map((panel) => packedGroups(unpacker, dtype, layout, panel));
    for (const index of groups[0].keys()) {
      const weights = groups.map((each) => each[index]);
      const activations = (offset: number): Address[] => rows.map((row) => at(row, index * layout.bytes + offset));
      const addSubBlocks: GroupOperands["addSubBlocks"] = (k, dots) => {
        for (let subBlock = 0; subBlock < subBlockCount(format); subBlock++) {
          for (const _ of interleaved) prefetch(part++, parts);
          const subBlocks = weights.map((group) => group.subBlock(subBlock));
          accumulateSubBlock(k, dot, subBlocks, activations(subBlock * subBlockBytes), dots);
          if (format.subBlocks) k.schedulingBarrier(dots);
        }
      };
      accumulateGroup(k, { layout, panels: weights, rows: activations(0), addSubBlocks }, panelSums);
    }
    for (const panel of interleaved) k.word.advance(panel, blockBytes * lanes);
  };

  const addBlocks = (): void => {
    // With one row, loads are the limit and registers are plentiful: masks are pinned, and two panels share each
    // broadcast of A.
    const hasSpareRegisters = tile.rows === 1 && !k.target.hoistsLoads;
    const unpacker = hasSpareRegisters ? withPinnedMasks(k) : k;
    const interleave = hasSpareRegisters ? 2 : 1;
    for (let first = 0; first < panels.length; first += interleave) {
      const panelSums = sums.flatMap((row) => row.slice(first, first + interleave));
      addBlock(unpacker, panels.slice(first, first + interleave), panelSums);
    }
    for (const row of rows) k.word.advance(row, (blockLength / format.groupLength) * layout.bytes);
  };
  k.repeat(blocks, addBlocks, { hot: !hasLongGroups(format) });
  return sums;
}

/** A pointer for each row of A and each panel of B, and zeroed accumulators. */
function beginTile(k: Emitter, tile: Tile, args: MicrokernelArgs): { rows: Word[]; panels: Word[]; sums: Floats[][] } {
  const rows = stridedPointers(k, args.a, args.value("rowStep"), tile.rows);
  const panels = stridedPointers(k, args.b, args.value("panelStep"), Math.ceil(tile.columns / k.target.lanes));
  return { rows, panels, sums: rows.map(() => panels.map(() => k.f32.of(0))) };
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

/**
 * The layout of one expanded group: its parts, then its scale, its min and its `sumScalePair`s. A part is its weight
 * vectors and then any sub-block scale. Sizes and offsets count vectors.
 */
interface ExpandedLayout {
  readonly layout: GroupLayout;
  /** A part is a sub-block if the format has them, and otherwise at most `GEMM_UNROLL` weights. */
  readonly parts: number;
  /** The weight vectors in a part. */
  readonly operands: number;
  readonly partSize: number;
  readonly scaleOffset: number;
  readonly minOffset: number;
  readonly sumScalesOffset: number;
  readonly size: number;
}

function expandedLayout(target: Target, dtype: DType): ExpandedLayout {
  const layout = groupLayout(target, dtype);
  const { format, dot } = layout;
  const length = Math.min(subBlockLength(format), GEMM_UNROLL);
  const parts = format.groupLength / length;
  const operands = (length * ELEMENT_BYTES[dot.element]) / 4;
  const partSize = operands + (format.subBlocks ? 1 : 0);
  const scaleOffset = parts * partSize;
  const sumScalesOffset = scaleOffset + (format.min ? 2 : 1);
  const size = sumScalesOffset + (sumScalesOf(format) ? parts / 2 : 0);
  return { layout, parts, operands, partSize, scaleOffset, minOffset: scaleOffset + 1, sumScalesOffset, size };
}

/** The size of one expanded column of B. */
export function expandedBytes(target: Target, dtype: DType, depth: number): number {
  const { layout, size } = expandedLayout(target, dtype);
  return (depth / layout.format.groupLength) * size * 4;
}

/** Expands a packed block into the scratch memory that follows it. */
export function expandToScratch(
  target: Target,
  dtype: DType,
  packed: PackedBlock,
  { batches, rows, depth }: BlockExtents,
): PackedBlock {
  const source = packed.panels;
  const start = CACHE_LINE * Math.ceil(packed.scratchBytes / CACHE_LINE);
  const { lanes } = target;
  const { blockLength, blockBytes } = LAYOUTS[dtype];
  const panelStep = lanes * expandedBytes(target, dtype, depth);
  const panels = Math.ceil(rows / lanes);
  const batchStep = panels * panelStep;
  const call = nestCall({
    key: `expand ${dtype}`,
    pointers: [source.start, start],
    loops: [
      { count: batches, steps: [source.batchStep, batchStep] },
      { count: panels, steps: [source.panelStep, panelStep] },
      { count: depth / blockLength, steps: [lanes * blockBytes, lanes * expandedBytes(target, dtype, blockLength)] },
    ],
    values: {},
    body: (k, [from, to]) => expandBlock(k, dtype, from, to),
  });
  return {
    calls: [...packed.calls, call],
    panels: { start, batchStep, panelStep, laneStep: 0, depthStep: 0 },
    scratchBytes: start + batches * batchStep,
  };
}

function expandBlock(k: Emitter, dtype: DType, from: Word, to: Word): void {
  const { lanes } = k.target;
  const expanded = expandedLayout(k.target, dtype);
  const { layout, parts, operands, partSize, scaleOffset, minOffset, sumScalesOffset, size } = expanded;
  const { format } = layout;
  k.prefetch(at(from, EXPAND_PREFETCH_DISTANCE), lanes * LAYOUTS[dtype].blockBytes);
  for (const [index, group] of packedGroups(k, dtype, layout, from).entries()) {
    const store = (vector: number, value: Ints): void =>
      k.i32.store("i32", at(to, (index * size + vector) * lanes * 4), value);
    for (let part = 0; part < subBlockCount(format); part++) {
      const subBlock = group.subBlock(part);
      for (const { offset, weights } of subBlock.operands) store(part * partSize + offset / 4, weights);
      if (subBlock.multiplier) store(part * partSize + operands, subBlock.multiplier());
    }
    store(scaleOffset, k.i32.bitsOf(group.scale()));
    if (format.min) store(minOffset, k.i32.bitsOf(group.min()));
    if (sumScalesOf(format)) times(parts / 2, (pair) => store(sumScalesOffset + pair, group.sumScalePair(pair)));
  }
}

export function quantizedGemm(target: Target, dtype: DType): Microkernel {
  const expanded = expandedLayout(target, dtype);
  const { rows: tallest, vectors } = target.tuning.quantizedGemmTile;
  return {
    key: `expanded ${dtype}`,
    tiles: (rows) => [{ rows: Math.min(rows, tallest), columns: vectors * target.lanes }],
    emit: (k, tile, args) => emitGemm(k, expanded, tile, args),
    cost: dotCost(expanded.layout.dot),
  };
}

function emitGemm(k: Emitter, expanded: ExpandedLayout, tile: Tile, args: MicrokernelArgs): Floats[][] {
  const { lanes } = k.target;
  const { layout, scaleOffset, minOffset, sumScalesOffset, size } = expanded;
  const { rows, panels, sums } = beginTile(k, tile, args);
  const scalesOf = (panel: Word): GroupScales => ({
    scale: () => k.f32.fromBits(vectorAt(k, panel, scaleOffset)),
    min: () => k.f32.fromBits(vectorAt(k, panel, minOffset)),
    sumScalePair: (pair) => vectorAt(k, panel, sumScalesOffset + pair),
  });
  const group: GroupOperands = {
    layout,
    panels: panels.map(scalesOf),
    rows: rows.map((row) => at(row)),
    addSubBlocks: (k, dots) => addParts(k, expanded, panels, rows, dots),
  };
  k.repeat(k.word.shiftRight(args.value("depth"), Math.log2(layout.format.groupLength)), () => {
    accumulateGroup(k, group, sums.flat());
    for (const panel of panels) k.word.advance(panel, size * lanes * 4);
    for (const row of rows) k.word.advance(row, layout.bytes);
  });
  return sums;
}

function vectorAt(k: Emitter, panel: Word, vector: number): Ints {
  return k.i32.load("i32", at(panel, vector * k.target.lanes * 4));
}

/** Adds the dot products of one expanded group to `dots`. The pointers end where they began. */
function addParts(k: Emitter, expanded: ExpandedLayout, panels: Word[], rows: Word[], dots: Ints[]): void {
  const { layout, parts, operands, partSize } = expanded;
  const { format, dot } = layout;
  const iterations = Math.ceil(format.groupLength / GEMM_UNROLL);
  const partsEach = parts / iterations;
  function* operandsOf(panel: Word, first: number): Generator<WeightVector, void> {
    for (let index = 0; index < operands; index++) {
      if (k.target.tuning.aggressivePrefetch)
        k.prefetch(at(panel, (first + index) * k.target.lanes * 4 + L1_PREFETCH_DISTANCE.b));
      yield { offset: 4 * index, weights: vectorAt(k, panel, first + index) };
    }
  }
  const addIteration = (totals: Ints[]): void => {
    for (let part = 0; part < partsEach; part++) {
      const subBlockOf = (panel: Word): SubBlock => ({
        operands: operandsOf(panel, part * partSize),
        multiplier: format.subBlocks && (() => vectorAt(k, panel, part * partSize + operands)),
      });
      const activations = rows.map((row) => at(row, part * operands * 4));
      accumulateSubBlock(k, dot, panels.map(subBlockOf), activations, totals);
    }
  };
  if (iterations === 1) {
    addIteration(dots);
    return;
  }
  const advance = (by: number): void => {
    for (const panel of panels) k.word.advance(panel, by * partSize * k.target.lanes * 4);
    for (const row of rows) k.word.advance(row, by * operands * 4);
  };
  while (dots.length < rows.length * panels.length) dots.push(k.i32.of(0));
  k.repeat(iterations, () => {
    const totals = [...dots];
    addIteration(totals);
    for (const [cell, total] of totals.entries()) k.set(dots[cell], total);
    advance(partsEach);
  });
  advance(-parts);
}
