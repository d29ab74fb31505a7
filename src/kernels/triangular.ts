/**
 * Triangular solves by substitution, with lanes along the right-hand sides. A panel of columns is solved from the top,
 * a few rows at a time: a GEMM microkernel sums what the solved rows contribute to a register tile, and the tile's own
 * triangle is then solved in registers. An upper triangle is the same problem with negative strides.
 */
import { at, type Emitter, type Floats, type Target, type Word } from "./language/emitter.js";
import { evenTiles, nestCall, stridedPointers, times } from "./loops.js";
import { boxSize, type Call, offsetBy, type Range, type Strided, splitBox, taskCount, type Work } from "./task.js";

/** All are f32, and no extent is zero. */
export interface TriangularProblem {
  readonly batch: number;
  readonly size: number;
  readonly columns: number;
  readonly upper: boolean;
  readonly unitriangular: boolean;
  /** `[batch, size, size]`, with any strides. */
  readonly a: Strided;
  /** `[batch, size, columns]`, with contiguous rows. */
  readonly b: Strided;
  readonly out: Strided;
}

const TILE_ROWS = 4;
/** Nanoseconds for one vector of multiply-adds, and for each row of a panel. */
const COST = { vector: 0.2, row: 6 };

/** As many as leave registers for one row of the panel, and for the elements of A that are in flight. */
function panelVectors({ vectorRegisters, hoistsLoads }: Target): number {
  return Math.min(4, Math.floor((vectorRegisters - (hoistsLoads ? TILE_ROWS : 1)) / (TILE_ROWS + 1)));
}

export function substitute(target: Target, problem: TriangularProblem, threads: number): Work {
  const { batch, size, columns } = problem;
  const width = panelVectors(target) * target.lanes;
  const columnCost = size * (((size / 2) * COST.vector) / target.lanes + COST.row / Math.min(width, columns));
  const boxes = splitBox([batch, columns], taskCount(batch * columns * columnCost, threads), [1, width]);
  const tasks = boxes.map((box) => ({
    calls: evenTiles(box[1].length, width, target.lanes).map((run) =>
      panelsCall(target, problem, box[0], box[1].start + run.start, run.count, run.size),
    ),
    cost: boxSize(box) * columnCost,
  }));
  return { tasks, scratchBytes: 4 * size * width };
}

function panelsCall(
  target: Target,
  problem: TriangularProblem,
  items: Range,
  column: number,
  panels: number,
  width: number,
): Call {
  const { size, upper, unitriangular, a, b, out } = problem;
  const [first, direction] = upper ? [size - 1, -4] : [0, 4];
  // A panel of one vector needs a taller tile, to hide the latency of a multiply-add.
  const tileRows = width <= target.lanes && !target.hoistsLoads ? 2 * TILE_ROWS : TILE_ROWS;
  const firstRows = size % tileRows;
  return nestCall({
    key: `substitute width=${width} firstRows=${firstRows} unit=${unitriangular}`,
    pointers: [
      offsetBy(a.pointer, 4 * (items.start * a.strides[0] + first * (a.strides[1] + a.strides[2]))),
      ...[b, out].map(({ pointer, strides }) =>
        offsetBy(pointer, 4 * (items.start * strides[0] + first * strides[1] + column)),
      ),
    ],
    loops: [
      { count: items.length, steps: [a, b, out].map(({ strides }) => 4 * strides[0]) },
      { count: panels, steps: [0, 4 * width, 4 * width] },
    ],
    values: {
      tiles: Math.floor(size / tileRows),
      aRowStep: direction * a.strides[1],
      aColumnStep: direction * a.strides[2],
      bStep: direction * b.strides[1],
      outStep: direction * out.strides[1],
    },
    body(k, starts, value) {
      const [a, b, out] = starts.map((start) => k.word.of(start));
      const panel = { width, unitriangular, a, b, out, solved: k.word.of(0), value };
      if (firstRows > 0) solveTile(k, panel, firstRows);
      k.repeat(value("tiles"), () => solveTile(k, panel, tileRows));
    },
  });
}

/** The cursors are at the first row that is not yet solved. */
interface Panel {
  readonly width: number;
  readonly unitriangular: boolean;
  readonly a: Word;
  readonly b: Word;
  readonly out: Word;
  /** How many rows are solved. They are also packed in scratch memory, where no stride makes them evict each other. */
  readonly solved: Word;
  value(name: "aRowStep" | "aColumnStep" | "bStep" | "outStep"): Word;
}

function solveTile(k: Emitter, { width, unitriangular, a, b, out, solved, value }: Panel, tileRows: number): void {
  const { f32, word } = k;
  const { lanes } = k.target;
  const vectors = times(Math.ceil(width / lanes), (i) => ({
    offset: 4 * i * lanes,
    lanes: Math.min(lanes, width - i * lanes),
  }));
  const rows = stridedPointers(k, a, value("aRowStep"), tileRows);
  const columnStep = value("aColumnStep");
  const packed = word.of(k.scratch);
  const sums = rows.map(() => vectors.map(() => f32.of(0)));

  /** Adds a solved row, times its column of A, to the sums from row `first` on. */
  const eliminate = (x: readonly Floats[], first: number): void => {
    for (let row = first; row < tileRows; row++) {
      const factor = f32.broadcast("f32", at(rows[row]));
      for (const [i, sum] of sums[row].entries()) k.set(sum, f32.mulAdd(factor, x[i], sum));
      word.advance(rows[row], columnStep);
    }
    word.advance(packed, 4 * lanes * vectors.length);
  };

  const packedRow = (): Floats[] => vectors.map(({ offset }) => f32.load("f32", at(packed, offset)));
  k.repeat(solved, () => eliminate(packedRow(), 0));
  for (let row = 0; row < tileRows; row++) {
    const x = vectors.map(({ offset, ...access }, i) => {
      const rest = f32.sub(f32.load("f32", at(b, offset), access), sums[row][i]);
      const solution = unitriangular ? rest : f32.div(rest, f32.broadcast("f32", at(rows[row])));
      f32.store("f32", at(packed, offset), solution);
      f32.store("f32", at(out, offset), solution, access);
      return solution;
    });
    eliminate(x, row + 1);
    word.advance(b, value("bStep"));
    word.advance(out, value("outStep"));
  }
  word.advance(a, word.mul(value("aRowStep"), tileRows));
  word.advance(solved, tileRows);
}
