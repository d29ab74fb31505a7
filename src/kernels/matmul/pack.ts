import { bytesFor, type DType, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import {
  type Access,
  type Address,
  at,
  type Emitter,
  type FloatElement,
  type Floats,
  type Target,
  type Word,
} from "../language/emitter.js";
import { nestCall, offsetRef, stridedPointers, tilesAndTail, times } from "../loops.js";
import { type Call, offsetBy, type Pointer, splitRange, taskCount, type Work } from "../task.js";
import { fieldsOf, swapsOf } from "../weights/panels.js";
import { emitSwaps } from "../weights/swaps.js";
import type { Panels } from "./tiles.js";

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
