/**
 * Packing of B. Each run of `target.lanes` rows becomes a panel, whose bytes are interleaved so that one vector load
 * gives the same unit (1, 2 or 4 bytes) of every row; f64 has half as many rows, of 8. Each lane is then one output channel.
 * The unit at byte `offset` of row `lane` moves to `offset * lanes + lane * unit`, and some formats also swap bits
 * within each block. Packing only permutes bits, so it can be done in place and undone.
 * A frozen weight is packed once, in place. Any other B is packed a cache block at a time to scratch memory, if at all.
 */

import { bytesFor, type DType, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import type { Access, Address, Emitter, FloatElement, Floats, Target, Word } from "../language/emitter.js";
import { at, isFloatElement } from "../language/emitter.js";
import { type MemoryRef, nestCall, offsetRef, stridedPointers, tilesAndTail, times } from "../loops.js";
import { bitMover, type Mover, precisionOf, type Reals, realOps } from "../precision.js";
import { type Call, offsetBy, type Pointer, type Range, splitRange, taskCount, type Work } from "../task.js";
import { emitSwaps, undoSwaps } from "../weights/bits.js";
import { formatOf } from "../weights/catalog.js";
import type { BitSwap } from "../weights/format.js";
import { decodeTransposed } from "./decode.js";

export interface Matrix {
  readonly dtype: DType;
  readonly pointer: Pointer;
  /** In elements: `[...batch, row, k]`. Quantised activations count whole rows instead. */
  readonly strides: readonly number[];
  /** Whether the storage is packed. The pointer and the batch strides then fall on panel boundaries. */
  readonly packed?: boolean;
  /** B is stored as [K, N]: its quantised blocks, or the rows of its panels, run along N. A is then f32. */
  readonly transposeB?: boolean;
}

/** Where a microkernel finds B. Steps are in bytes. */
export interface Panels {
  readonly start: MemoryRef;
  readonly batchStep: number;
  readonly panelStep: number;
  /** From one row of a panel to the next. */
  readonly laneStep: number;
  /** From one k to the next, or for a quantised type from one block to the next. */
  readonly depthStep: number;
}

/** One cache block of B. With `transposeB`, the depth starts at a panel, and the columns at a quantised block. */
interface BlockRange {
  readonly batches: number;
  readonly columns: Range;
  readonly depth: Range;
}

/** The size of a block of B, whose rows are columns of C. */
export interface BlockExtents {
  readonly batches: number;
  readonly rows: number;
  readonly depth: number;
}

/** The calls that write a block of B to scratch memory, if any, and the panels that a microkernel then reads. */
export interface PackedBlock {
  readonly calls: Call[];
  readonly panels: Panels;
  readonly scratchBytes: number;
}

interface SourcePanels extends Panels {
  readonly dtype: DType;
}

interface DenseWeight {
  readonly dtype: DType;
  readonly pointer: Pointer;
  readonly rows: number;
  readonly depth: number;
}

/** Nanoseconds for each byte packed. */
export const PACK_COST = 0.08;
/** About how much of a weight `packInPlace` moves through scratch memory at a time. */
const IN_PLACE_BYTES = 128 * 1024;
const PREFETCH_DISTANCE = 256;
/** With `transposeB`, a cache block takes only a short run of each panel, which the hardware does not prefetch. */
const PREFETCH_PANELS = 2;

/** The panels for one cache block of a B that has one batch axis: in scratch memory with `packAs`, or else in place. */
export function panelsFor(target: Target, b: Matrix, block: BlockRange, packAs: DType | undefined): PackedBlock {
  if (b.transposeB) return transposeToScratch(target, b, block);
  const { batches, columns, depth } = block;
  const firstRow = offsetBy(b.pointer, bytesFor(b.dtype, columns.start * b.strides[1]));
  const whole = sourcePanels(target, b.dtype, firstRow, b.strides, b.packed);
  const start = offsetBy(firstRow, (depth.start / LAYOUTS[b.dtype].blockLength) * whole.depthStep);
  const source = { ...whole, start };
  if (!packAs) return { calls: [], panels: source, scratchBytes: 0 };
  return packToScratch(target, source, packAs, { batches, rows: columns.length, depth: depth.length });
}

/** Packs a weight whose storage is padded to whole panels, a few panels at a time, through scratch memory. */
export function packInPlace(target: Target, { dtype, pointer, rows, depth }: DenseWeight, threads: number): Work {
  const { lanes } = target;
  const rowBytes = bytesFor(dtype, depth);
  const rowsPerPass = lanes * Math.ceil(Math.min(rows, IN_PLACE_BYTES / rowBytes) / lanes);
  const rowCost = 2 * PACK_COST * rowBytes;
  // Passes differ only in their first row, which `Call.bases` supplies.
  const byRows = new Map<number, Call[]>();
  const passCalls = (count: number): Call[] => {
    const first = { region: 0, offset: 0 };
    const source = sourcePanels(target, dtype, first, [0, depth, 1]);
    const packed = packToScratch(target, source, dtype, { batches: 1, rows: count, depth });
    return [...packed.calls, ...copyFromScratch(target, first, packed.scratchBytes / 4)];
  };
  const tasks = splitRange(rows, taskCount(rows * rowCost, threads), lanes).map(({ start, length }) => {
    const calls: Call[] = [];
    for (let done = 0; done < length; done += rowsPerPass) {
      const count = Math.min(rowsPerPass, length - done);
      if (!byRows.has(count)) byRows.set(count, passCalls(count));
      const bases = [offsetBy(pointer, (start + done) * rowBytes)];
      for (const { kernel, args } of byRows.get(count) as Call[]) calls.push({ kernel, args, bases });
    }
    return { calls, cost: length * rowCost };
  });
  return { tasks, scratchBytes: rowsPerPass * rowBytes };
}

/** Restores whole panels to plain rows, in JavaScript. The two arrays must not overlap. */
export function unpackPanels(target: Target, dtype: DType, depth: number, packed: Uint8Array, plain: Uint8Array): void {
  const { lanes } = target;
  const rowBytes = bytesFor(dtype, depth);
  const fields = fieldsOf(dtype, isQuantized(dtype) ? LAYOUTS[dtype].blockLength : depth);
  let from = 0;
  while (from < packed.length) {
    const panel = from;
    for (let offset = 0; offset < rowBytes; ) {
      for (const { unit, count } of fields) {
        for (const end = offset + unit * count; offset < end; offset += unit) {
          for (let lane = 0, to = panel + offset; lane < lanes; lane++, to += rowBytes) {
            for (let byte = 0; byte < unit; byte++) plain[to + byte] = packed[from++];
          }
        }
      }
    }
  }
  const swaps = swapsOf(dtype);
  if (swaps) undoSwaps(swaps, LAYOUTS[dtype].blockBytes, plain.subarray(0, packed.length));
}

/** The fields of `length` weights, which for a quantised type are one block. */
function fieldsOf(dtype: DType, length: number): readonly { unit: number; count: number }[] {
  return isQuantized(dtype) ? formatOf(dtype).fields : [{ unit: bytesFor(dtype, 1), count: length }];
}

function swapsOf(dtype: DType): readonly BitSwap[] | undefined {
  return isQuantized(dtype) ? formatOf(dtype).packed?.swaps : undefined;
}

/** Describes a stored matrix, plain or packed, as panels. Strides count elements. */
function sourcePanels(
  target: Target,
  dtype: DType,
  pointer: Pointer,
  strides: readonly number[],
  packed = false,
): SourcePanels {
  const [batchStep, rowStep, depthStep] = strides.map((stride) => bytesFor(dtype, stride));
  const { blockBytes } = LAYOUTS[dtype];
  return {
    dtype,
    start: pointer,
    batchStep,
    panelStep: rowStep * precisionOf(target, dtype).lanes,
    laneStep: packed ? blockBytes : rowStep,
    depthStep: packed ? blockBytes * target.lanes : depthStep,
  };
}

function scratchPanels(target: Target, dtype: DType, rows: number, depth: number): Panels {
  const { lanes } = precisionOf(target, dtype);
  const panelStep = lanes * bytesFor(dtype, depth);
  const laneStep = LAYOUTS[dtype].blockBytes;
  return { start: 0, batchStep: Math.ceil(rows / lanes) * panelStep, panelStep, laneStep, depthStep: lanes * laneStep };
}

/**
 * Packs a block at the start of scratch memory, as `dtype`: its own type, or f32 for narrower floats. The last panel is
 * padded with zeros.
 */
function packToScratch(target: Target, source: SourcePanels, dtype: DType, extents: BlockExtents): PackedBlock {
  const { lanes } = precisionOf(target, dtype);
  const panels = scratchPanels(target, dtype, extents.rows, extents.depth);
  const { panelStep, batchStep } = panels;
  const { blockLength, blockBytes } = LAYOUTS[source.dtype];
  const chunkLength = isQuantized(dtype) ? blockLength : lanes;
  const order = source.depthStep === blockBytes ? "along K" : source.laneStep === blockBytes ? "along N" : "strided";
  const sourceOffset = (depth: number): number => (depth / blockLength) * source.depthStep;

  const calls = tilesAndTail(extents.rows, lanes).flatMap((rows) =>
    tilesAndTail(extents.depth, chunkLength).map((depth) => {
      const chunk = { from: source.dtype, to: dtype, rows: rows.size, length: depth.size };
      const panel = rows.start / lanes;
      const overPanels = { count: rows.count, steps: [source.panelStep, panelStep] };
      const overDepth = {
        count: depth.count,
        steps: [sourceOffset(chunkLength), lanes * bytesFor(dtype, chunkLength)],
      };
      return nestCall({
        key: `pack ${source.dtype} to ${dtype} ${order} ${chunk.rows}x${chunk.length}`,
        pointers: [
          offsetRef(source.start, panel * source.panelStep + sourceOffset(depth.start)),
          panel * panelStep + lanes * bytesFor(dtype, depth.start),
        ],
        loops: [
          { count: extents.batches, steps: [source.batchStep, batchStep] },
          // The loop order follows the source's layout.
          ...(source.laneStep < source.depthStep && source.panelStep < sourceOffset(extents.depth)
            ? [overDepth, overPanels]
            : [overPanels, overDepth]),
        ],
        values: { laneStep: source.laneStep, depthStep: source.depthStep },
        body(k, [from, to], value) {
          if (order === "along K") transposeChunk(k, chunk, from, to, value("laneStep"));
          else gatherChunk(k, chunk, from, to, value("depthStep"), order === "strided" ? value("laneStep") : undefined);
        },
      });
    }),
  );
  return { calls, panels, scratchBytes: extents.batches * panels.batchStep };
}

/** What one iteration packs: a quantised block, or up to `lanes` floats, from each row of one panel. */
interface PackChunk {
  readonly from: DType;
  readonly to: DType;
  readonly rows: number;
  readonly length: number;
}

/** Moves one unit in each lane: bit for bit, except for floats that are widened. */
function unitMover(k: Emitter, { from, to }: PackChunk, unit: number): Mover & { readonly storedBytes: number } {
  if (from === to) return { ...bitMover(k, unit), storedBytes: unit };
  return {
    ...bitMover(k, 4),
    storedBytes: 4,
    load: (address, access) => k.f32.load(from as FloatElement, address, access),
  };
}

/** For rows that are contiguous along K. */
function transposeChunk(k: Emitter, chunk: PackChunk, from: Word, to: Word, laneStep: Word): void {
  const [{ lanes }, ops] = [precisionOf(k.target, chunk.to), realOps(k, chunk.to)];
  const rows = stridedPointers(k, from, laneStep, chunk.rows);
  for (const row of rows) k.prefetch(at(row, PREFETCH_DISTANCE));
  let read = 0;
  let written = 0;
  for (const { unit, count } of fieldsOf(chunk.from, chunk.length)) {
    const { load, store, storedBytes } = unitMover(k, chunk, unit);
    for (let done = 0; done < count; done += lanes) {
      const units = Math.min(lanes, count - done);
      const loadRow = (row: number): Reals =>
        row < chunk.rows ? load(at(rows[row], read), { lanes: units }) : ops.of(0);
      const vectors =
        units === 1
          ? [load(at(from, read), { lanes: chunk.rows, stride: laneStep })]
          : ops.transpose(times(lanes, loadRow)).slice(0, units);
      for (const vector of vectors) {
        store(at(to, written), vector);
        written += lanes * storedBytes;
      }
      read += units * unit;
    }
  }
  emitSwaps(k, swapsOf(chunk.to) ?? [], (offset) => at(to, offset * lanes));
}

/** For floats with any other strides. Without a `laneStep`, the source is contiguous along N. */
function gatherChunk(
  k: Emitter,
  chunk: PackChunk,
  from: Word,
  to: Word,
  depthStep: Word,
  laneStep: Word | undefined,
): void {
  const [{ unit }] = fieldsOf(chunk.from, chunk.length);
  const { load, store, storedBytes } = unitMover(k, chunk, unit);
  const { lanes } = precisionOf(k.target, chunk.to);
  const cursor = k.word.of(from);
  for (let step = 0; step < chunk.length; step++) {
    store(at(to, step * lanes * storedBytes), load(at(cursor), { lanes: chunk.rows, stride: laneStep }));
    k.word.advance(cursor, depthStep);
  }
}

function copyFromScratch(target: Target, out: Pointer, words: number): Call[] {
  return tilesAndTail(words, target.lanes).map(({ start, count, size }) =>
    nestCall({
      key: `copy ${size} words`,
      pointers: [start * 4, offsetBy(out, start * 4)],
      loops: [{ count, steps: [size * 4, size * 4] }],
      values: {},
      body: (k, [from, to]) =>
        k.i32.store("i32", at(to), k.i32.load("i32", at(from), { lanes: size }), { lanes: size }),
    }),
  );
}

/** What one iteration transposes: a quantised block, or up to `lanes` floats, from each of some stored rows. */
interface TransposeChunk {
  readonly dtype: DType;
  readonly packed: boolean;
  readonly rows: number;
  readonly length: number;
}

/** Decodes and transposes a block of a B that is stored as [K, N], to f32 panels at the start of scratch memory. */
function transposeToScratch(target: Target, b: Matrix, { batches, columns, depth }: BlockRange): PackedBlock {
  const { lanes } = target;
  const { dtype, packed = false } = b;
  const [batchStep, , rowStep] = b.strides.map((stride) => bytesFor(dtype, stride));
  const panels = scratchPanels(target, "f32", columns.length, depth.length);
  const chunkLength = isQuantized(dtype) ? LAYOUTS[dtype].blockLength : lanes;
  const from = (row: number, column: number): number => row * rowStep + bytesFor(dtype, column) * (packed ? lanes : 1);
  const to = (row: number, column: number): number => row * panels.depthStep + (column / lanes) * panels.panelStep;

  const calls = tilesAndTail(depth.length, lanes).flatMap((rows) =>
    tilesAndTail(columns.length, chunkLength).map((run) => {
      const chunk = { dtype, packed, rows: rows.size, length: run.size };
      return nestCall({
        key: `transpose ${dtype} packed=${packed} ${chunk.rows}x${chunk.length}`,
        pointers: [
          offsetBy(b.pointer, from(depth.start + rows.start, columns.start + run.start)),
          to(rows.start, run.start),
        ],
        loops: [
          { count: batches, steps: [batchStep, panels.batchStep] },
          { count: rows.count, steps: [from(lanes, 0), to(lanes, 0)] },
          { count: run.count, steps: [from(0, chunkLength), to(0, chunkLength)] },
        ],
        values: { rowStep, panelStep: panels.panelStep, ahead: from(PREFETCH_PANELS * lanes, 0) },
        body(k, [source, destination], value) {
          if (packed) k.prefetch(at(k.word.add(source, value("ahead"))), lanes * bytesFor(dtype, chunk.length));
          const panel = k.word.of(destination);
          loadTransposed(k, chunk, source, packed ? {} : { lanes: chunk.rows, stride: value("rowStep") }, (byRow) => {
            for (let row = 0; row < chunk.rows; row++) k.f32.store("f32", at(panel, row * lanes * 4), byRow[row]);
            k.word.advance(panel, value("panelStep"));
          });
        },
      });
    }),
  );
  return { calls, panels, scratchBytes: batches * panels.batchStep };
}

/** Calls `consume` with the next `lanes` values of each row, until the chunk ends. */
function loadTransposed(
  k: Emitter,
  chunk: TransposeChunk,
  source: Word,
  access: Access,
  consume: (byRow: Floats[]) => void,
): void {
  const { lanes } = k.target;
  const { dtype, length } = chunk;
  const locate = (offset: number): Address => at(source, chunk.packed ? offset * lanes : offset);
  if (!isFloatElement(dtype)) {
    decodeTransposed(k, chunk, locate, access, consume);
    return;
  }
  const column = (index: number): Floats =>
    index < length ? k.f32.load(dtype, locate(bytesFor(dtype, index)), access) : k.f32.of(0);
  consume(k.f32.transpose(times(lanes, column)));
}
