/**
 * The packed form of a matrix. Each run of `target.lanes` rows is a panel, whose bytes are permuted so that one load
 * gives the same unit of every row: the unit at byte `offset` of row `lane` moves to `offset * lanes + lane * unit`.
 * Some formats also have bits swapped within each block.
 */
import { bytesFor, type DType, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import {
  type Access,
  type Address,
  at,
  CACHE_LINE,
  ELEMENT_BYTES,
  type Emitter,
  type FloatElement,
  type Floats,
  isFloatElement,
  type Target,
  type Word,
} from "../language/emitter.js";
import { nestCall, offsetRef, stridedPointers, tilesAndTail, times } from "../loops.js";
import type { Range } from "../task.js";
import { type Call, offsetBy, type Pointer, splitRange, taskCount, type Work } from "../task.js";
import { emitSwaps, undoSwaps } from "../weights/bits.js";
import { formatOf } from "../weights/catalog.js";
import type { BitSwap, BlockField } from "../weights/format.js";
import { decodeSquares } from "./decode.js";
import type { Panels } from "./microkernel.js";
import type { Matrix } from "./problem.js";

/** The fields of `length` weights, which for a quantised type are one block. */
export function fieldsOf(dtype: DType, length: number): readonly BlockField[] {
  if (!isFloatElement(dtype)) return formatOf(dtype).fields;
  return [{ unit: ELEMENT_BYTES[dtype] as BlockField["unit"], count: length }];
}

export function swapsOf(dtype: DType): readonly BitSwap[] | undefined {
  return isFloatElement(dtype) ? undefined : formatOf(dtype).packed?.swaps;
}

/** Storage that may be packed is allocated with its rows rounded up to a multiple of this. */
export function panelRows(target: Target, _dtype: DType): number {
  return target.lanes;
}

/** Restores whole panels to plain rows. The two arrays must not overlap. */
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

/** Weights as they lie in storage. Distances are in bytes. */
export interface Source extends Panels {
  readonly dtype: DType;
}

/** Strides count elements. */
export function sourceOf(
  target: Target,
  dtype: DType,
  pointer: Pointer,
  strides: readonly number[],
  packed = false,
): Source {
  const [batchStep, rowStep, depthStep] = strides.map((stride) => bytesFor(dtype, stride));
  const { blockBytes } = LAYOUTS[dtype];
  return {
    dtype,
    place: pointer,
    batchStep,
    panelStep: rowStep * target.lanes,
    laneStep: packed ? blockBytes : rowStep,
    depthStep: packed ? blockBytes * target.lanes : depthStep,
  };
}

export interface Extents {
  readonly batches: number;
  readonly rows: number;
  readonly depth: number;
}

/** Nanoseconds for each byte packed. */
export const PACK_COST = 0.08;

/** The calls that write a block of `b` to scratch memory, and how it then lies. */
export interface Staged {
  readonly calls: Call[];
  readonly panels: Panels;
}

export function scratchPanels({ lanes }: Target, dtype: DType, rows: number, depth: number): Panels {
  const panelStep = lanes * bytesFor(dtype, depth);
  const laneStep = LAYOUTS[dtype].blockBytes;
  return { place: 0, batchStep: Math.ceil(rows / lanes) * panelStep, panelStep, laneStep, depthStep: lanes * laneStep };
}

/**
 * Packs weights at the start of scratch memory, as `dtype`: their own type, or f32 for narrower floats. Rows that the
 * last panel lacks become zeros.
 */
export function packToScratch(target: Target, source: Source, dtype: DType, extents: Extents): Staged {
  const { lanes } = target;
  const panels = scratchPanels(target, dtype, extents.rows, extents.depth);
  const { panelStep, batchStep } = panels;
  const { blockLength, blockBytes } = LAYOUTS[source.dtype];
  const pieceLength = isQuantized(dtype) ? blockLength : lanes;
  const order = source.depthStep === blockBytes ? "along" : source.laneStep === blockBytes ? "across" : "scattered";
  const sourceOffset = (depth: number): number => (depth / blockLength) * source.depthStep;

  const calls = tilesAndTail(extents.rows, lanes).flatMap((rows) =>
    tilesAndTail(extents.depth, pieceLength).map((depth) => {
      const piece = { from: source.dtype, to: dtype, rows: rows.size, length: depth.size };
      const panel = rows.start / lanes;
      const overPanels = { count: rows.count, steps: [source.panelStep, panelStep] };
      const overDepth = {
        count: depth.count,
        steps: [sourceOffset(pieceLength), lanes * bytesFor(dtype, pieceLength)],
      };
      return nestCall({
        key: `pack ${source.dtype} to ${dtype} ${order} ${piece.rows}x${piece.length}`,
        pointers: [
          offsetRef(source.place, panel * source.panelStep + sourceOffset(depth.start)),
          panel * panelStep + lanes * bytesFor(dtype, depth.start),
        ],
        loops: [
          { count: extents.batches, steps: [source.batchStep, batchStep] },
          // The source is read in the order in which it lies.
          ...(source.laneStep < source.depthStep && source.panelStep < sourceOffset(extents.depth)
            ? [overDepth, overPanels]
            : [overPanels, overDepth]),
        ],
        values: { laneStep: source.laneStep, depthStep: source.depthStep },
        body(k, [from, to], value) {
          if (order === "along") transposePiece(k, piece, from, to, value("laneStep"));
          else
            gatherPiece(k, piece, from, to, value("depthStep"), order === "scattered" ? value("laneStep") : undefined);
        },
      });
    }),
  );
  return { calls, panels };
}

/** A block, or a few floats, from each row of one panel. */
interface Piece {
  readonly from: DType;
  readonly to: DType;
  readonly rows: number;
  readonly length: number;
}

const UNIT_ELEMENTS = { 1: "u8", 2: "u16", 4: "i32" } as const;

/** Moves units through the lanes of a vector: bit for bit, unless they are floats that widen on the way. */
interface Carrier {
  readonly storedBytes: number;
  load(address: Address, access: Access): Floats;
  store(address: Address, value: Floats): void;
}

function carrier(k: Emitter, { from, to }: Piece, unit: 1 | 2 | 4): Carrier {
  if (from !== to || unit === 4) {
    const element = unit === 4 ? "f32" : (from as FloatElement);
    return {
      storedBytes: 4,
      load: (address, access) => k.f32.load(element, address, access),
      store: (address, value) => k.f32.store("f32", address, value),
    };
  }
  return {
    storedBytes: unit,
    load: (address, access) => k.f32.fromBits(k.i32.load(UNIT_ELEMENTS[unit], address, access)),
    store: (address, value) => k.i32.store(UNIT_ELEMENTS[unit], address, k.i32.bitsOf(value)),
  };
}

const PREFETCH_BYTES = 256;

/** For rows that are contiguous along `k`. */
function transposePiece(k: Emitter, piece: Piece, from: Word, to: Word, laneStep: Word): void {
  const { lanes } = k.target;
  const rows = stridedPointers(k, from, laneStep, piece.rows);
  for (const row of rows) k.prefetch(at(row, PREFETCH_BYTES));
  let read = 0;
  let written = 0;
  for (const { unit, count } of fieldsOf(piece.from, piece.length)) {
    const { load, store, storedBytes } = carrier(k, piece, unit);
    for (let done = 0; done < count; done += lanes) {
      const units = Math.min(lanes, count - done);
      const loadRow = (row: number): Floats =>
        row < piece.rows ? load(at(rows[row], read), { lanes: units }) : k.f32.of(0);
      const vectors =
        units === 1
          ? [load(at(from, read), { lanes: piece.rows, stride: laneStep })]
          : k.f32.transpose(times(lanes, loadRow)).slice(0, units);
      for (const vector of vectors) {
        store(at(to, written), vector);
        written += lanes * storedBytes;
      }
      read += units * unit;
    }
  }
  emitSwaps(k, swapsOf(piece.to) ?? [], (offset) => at(to, offset * lanes));
}

/** For floats with any other strides. Without a `laneStep`, the panel's rows are adjacent. */
function gatherPiece(
  k: Emitter,
  piece: Piece,
  from: Word,
  to: Word,
  depthStep: Word,
  laneStep: Word | undefined,
): void {
  const [{ unit }] = fieldsOf(piece.from, piece.length);
  const { load, store, storedBytes } = carrier(k, piece, unit);
  const cursor = k.word.of(from);
  for (let step = 0; step < piece.length; step++) {
    store(at(to, step * k.target.lanes * storedBytes), load(at(cursor), { lanes: piece.rows, stride: laneStep }));
    k.word.advance(cursor, depthStep);
  }
}

export interface DenseWeight {
  readonly dtype: DType;
  readonly pointer: Pointer;
  readonly rows: number;
  readonly depth: number;
}

const IN_PLACE_BYTES = 128 * 1024;

/** Packs a weight whose storage is padded to whole panels, a few panels at a time through scratch memory. */
export function packInPlace(target: Target, { dtype, pointer, rows, depth }: DenseWeight, threads: number): Work {
  const { lanes } = target;
  const rowBytes = bytesFor(dtype, depth);
  const rowsAtOnce = lanes * Math.ceil(Math.min(rows, IN_PLACE_BYTES / rowBytes) / lanes);
  const rowCost = 2 * PACK_COST * rowBytes;
  const tasks = splitRange(rows, taskCount(rows * rowCost, threads), lanes).map(({ start, length }) => {
    const calls = times(Math.ceil(length / rowsAtOnce), (turn) => {
      const first = offsetBy(pointer, (start + turn * rowsAtOnce) * rowBytes);
      const extents = { batches: 1, rows: Math.min(rowsAtOnce, length - turn * rowsAtOnce), depth };
      const { calls, panels } = packToScratch(target, sourceOf(target, dtype, first, [0, depth, 1]), dtype, extents);
      return [...calls, ...copyFromScratch(target, first, panels.batchStep / 4)];
    });
    return { calls: calls.flat(), cost: length * rowCost };
  });
  return { tasks, scratchBytes: rowsAtOnce * rowBytes };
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

// A product across a weight's rows, as in its backward pass, stages each block by decoding and transposing it.

/** A part of `b`. The depth starts at a panel, and the columns at a block. */
export interface Part {
  readonly batches: number;
  readonly columns: Range;
  readonly depth: Range;
}

/** The same few elements, or one block, from each of some stored rows. */
interface TransposeChunk {
  readonly dtype: DType;
  readonly packed: boolean;
  readonly rows: number;
  readonly length: number;
}

/** Writes part of a turned `b`, which has one batch axis, as f32 panels at the start of scratch memory. */
export function turnToScratch(target: Target, b: Matrix, { batches, columns, depth }: Part): Staged {
  const { lanes } = target;
  const { dtype, packed = false } = b;
  const [batchStep, , rowStep] = b.strides.map((stride) => bytesFor(dtype, stride));
  const panels = scratchPanels(target, "f32", columns.length, depth.length);
  const pieceLength = isQuantized(dtype) ? LAYOUTS[dtype].blockLength : lanes;
  const from = (row: number, column: number): number => row * rowStep + bytesFor(dtype, column) * (packed ? lanes : 1);
  const to = (row: number, column: number): number => row * panels.depthStep + (column / lanes) * panels.panelStep;

  const calls = tilesAndTail(depth.length, lanes).flatMap((rows) =>
    tilesAndTail(columns.length, pieceLength).map((run) => {
      const piece = { dtype, packed, rows: rows.size, length: run.size };
      return nestCall({
        key: `turn ${dtype} packed=${packed} ${piece.rows}x${piece.length}`,
        pointers: [
          offsetBy(b.pointer, from(depth.start + rows.start, columns.start + run.start)),
          to(rows.start, run.start),
        ],
        loops: [
          { count: batches, steps: [batchStep, panels.batchStep] },
          { count: rows.count, steps: [from(lanes, 0), to(lanes, 0)] },
          { count: run.count, steps: [from(0, pieceLength), to(0, pieceLength)] },
        ],
        values: { rowStep, panelStep: panels.panelStep, ahead: from(PANELS_AHEAD * lanes, 0) },
        body(k, [source, destination], value) {
          if (packed) prefetchPiece(k, piece, k.word.add(source, value("ahead")));
          const panel = k.word.of(destination);
          readSquares(k, piece, source, packed ? {} : { lanes: piece.rows, stride: value("rowStep") }, (byRow) => {
            for (let row = 0; row < piece.rows; row++) k.f32.store("f32", at(panel, row * lanes * 4), byRow[row]);
            k.word.advance(panel, value("panelStep"));
          });
        },
      });
    }),
  );
  return { calls, panels };
}

/** Each panel gives a block only a short run of bytes, which the processor does not fetch ahead by itself. */
const PANELS_AHEAD = 2;

function prefetchPiece(k: Emitter, { dtype, length }: TransposeChunk, start: Word): void {
  for (let line = 0; line < k.target.lanes * bytesFor(dtype, length); line += CACHE_LINE) k.prefetch(at(start, line));
}

/** Gives each row's next `lanes` values to `take`, until the piece ends. */
function readSquares(
  k: Emitter,
  piece: TransposeChunk,
  source: Word,
  access: Access,
  take: (byRow: Floats[]) => void,
): void {
  const { lanes } = k.target;
  const { dtype, length } = piece;
  const locate = (offset: number): Address => at(source, piece.packed ? offset * lanes : offset);
  if (!isFloatElement(dtype)) {
    decodeSquares(k, piece, locate, access, take);
    return;
  }
  const column = (index: number): Floats =>
    index < length ? k.f32.load(dtype, locate(bytesFor(dtype, index)), access) : k.f32.of(0);
  take(k.f32.transpose(times(lanes, column)));
}
