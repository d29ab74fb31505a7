// A product across a weight's rows, as in its backward pass, stages each block by decoding and transposing it.
import { bytesFor, type DType, isQuantized, LAYOUTS } from "../../dtypes/layout.js";
import {
  type Access,
  type Address,
  at,
  CACHE_LINE,
  type Emitter,
  type Floats,
  type Target,
  type Word,
} from "../language/emitter.js";
import { nestCall, tilesAndTail, times } from "../loops.js";
import type { Range } from "../task.js";
import { offsetBy } from "../task.js";
import { isFloatElement } from "../weights/panels.js";
import { decodeSquares } from "./decode.js";
import { type Staged, scratchPanels } from "./pack.js";
import type { Matrix } from "./problem.js";

/** A part of `b`. The depth starts at a panel, and the columns at a block. */
export interface Part {
  readonly batches: number;
  readonly columns: Range;
  readonly depth: Range;
}

/** The same few elements, or one block, from each of some stored rows. */
interface Piece {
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

function prefetchPiece(k: Emitter, { dtype, length }: Piece, start: Word): void {
  for (let line = 0; line < k.target.lanes * bytesFor(dtype, length); line += CACHE_LINE) k.prefetch(at(start, line));
}

/** Gives each row's next `lanes` values to `take`, until the piece ends. */
function readSquares(k: Emitter, piece: Piece, source: Word, access: Access, take: (byRow: Floats[]) => void): void {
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
