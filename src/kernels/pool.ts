// Max and sum pooling along the middle axis of a dense `[outer, length, inner]` tensor, and their gradients.
//
// Layout: the lanes run across lines, so any stride, dilation and padding is just an offset. One vector of lines is staged
// in scratch with its padding: by plain loads where `inner` is over 1, and otherwise by transposes.
//
// Long lines are cut into chunks. A gradient's chunk owns a range of the input and visits every window that meets it, so
// no two tasks add to one element.
import type { ConvAxis } from "./conv/problem.js";
import { type Address, at, type Emitter, type Floats, type Ints, type Target, type Word } from "./language/emitter.js";
import { ceilDiv, induction, nestCall, pointerLoop, tilesAndTail, times } from "./loops.js";
import { type Call, offsetBy, type Pointer, type Range, splitBox, splitRange, taskCount, type Work } from "./task.js";

/** `padding` is before the input. Windows that overhang its end are padded too. */
export interface PoolProblem extends ConvAxis {
  readonly reduction: "max" | "sum";
  readonly outer: number;
  readonly inner: number;
  /** The input, which a sum's gradient does not need. */
  readonly x: Pointer | undefined;
  /** The output, or with `dx` its gradient. */
  readonly y: Pointer;
  /** If given, the input's gradient is the result. The first maximum of a window takes it, or the last NaN. */
  readonly dx?: Pointer;
}

/** A chunk's staged positions stay in L1, unless its windows are so long that it would mostly be their overhang. */
const CHUNK = { positions: 512, windows: 4 };
/** A block's last, partial vectors are a second call, which must find the block in L2. */
const BLOCK_ELEMENTS = 32 * 1024;
const MAX_UNROLLED_TAPS = 16;
/** Nanoseconds to stage an element, and for a vector's tap. */
const COST = { element: 0.3, tap: 0.4 };

/** A part of every line. Positions count from the first element of the input, so those in the padding may be negative. */
interface Chunk {
  readonly outputs: Range;
  readonly staged: Range;
  /** For a gradient: the positions that this chunk writes. */
  readonly owned: Range;
}

const between = (start: number, end: number): Range => ({ start, length: Math.max(0, end - start) });
const endOf = ({ start, length }: Range): number => start + length;

function chunksOf({ inputSize, outputSize, taps, stride, dilation, padding, dx }: PoolProblem): Chunk[] {
  const reach = (taps - 1) * dilation + 1;
  const count = Math.ceil(inputSize / Math.max(CHUNK.positions, CHUNK.windows * reach));
  const under = (outputs: Range): Range =>
    between(outputs.start * stride - padding, (endOf(outputs) - 1) * stride - padding + reach);
  if (!dx)
    return splitRange(outputSize, count).map((outputs) => ({ outputs, staged: under(outputs), owned: between(0, 0) }));
  return splitRange(inputSize, count).map((owned) => {
    const first = Math.max(0, Math.ceil((owned.start + padding - reach + 1) / stride));
    const outputs = between(first, Math.min(outputSize, Math.ceil((endOf(owned) + padding) / stride)));
    const read = outputs.length > 0 ? under(outputs) : owned;
    return { outputs, owned, staged: between(Math.min(owned.start, read.start), Math.max(endOf(owned), endOf(read))) };
  });
}

export function poolWork({ lanes }: Target, problem: PoolProblem, threads: number): Work {
  const { outer, inner, inputSize, outputSize, taps, dx } = problem;
  const chunks = chunksOf(problem);
  const lineCost = (dx ? 2 : 1) * ((inputSize + outputSize) * COST.element + (outputSize * taps * COST.tap) / lanes);
  const parts = taskCount(outer * inner * lineCost, threads);
  const extents = inner === 1 ? [1, outer] : [outer, inner];
  const cached = inner === 1 || inner % lanes === 0 ? 1 : (outer * inner * inputSize) / BLOCK_ELEMENTS;
  const blocks = splitBox(extents, Math.ceil(Math.max(parts, cached) / chunks.length), [1, lanes]);
  const pieces = blocks.flatMap((block) => chunks.map((chunk) => poolCalls(lanes, problem, block, chunk)));
  const tasks = splitRange(pieces.length, parts).map(({ start, length }) => ({
    calls: pieces.slice(start, start + length).flat(),
    cost: (outer * inner * lineCost * length) / pieces.length,
  }));
  const vectors = chunks.reduce((most, { staged, outputs }) => Math.max(most, 2 * staged.length + outputs.length), 0);
  return { tasks, scratchBytes: 4 * lanes * vectors };
}

/** Scratch has the staged input, then its gradient, then the output or its gradient. */
function poolCalls(
  lanes: number,
  problem: PoolProblem,
  [planes, lines]: readonly Range[],
  { outputs, staged, owned }: Chunk,
): Call[] {
  const { reduction, inner, inputSize, outputSize, taps, stride, dilation, x, y, dx } = problem;
  const [bytes, isTransposed] = [4 * lanes, inner === 1];
  const clamp = (position: number): number => Math.min(endOf(staged), Math.max(staged.start, position));
  const present = between(clamp(0), clamp(inputSize));
  const operands = [
    { pointer: x, size: inputSize, start: present.start },
    { pointer: y, size: outputSize, start: outputs.start },
    { pointer: dx, size: inputSize, start: owned.start },
  ].map(({ pointer, size, start }) => ({
    pointer: offsetBy(pointer ?? y, 4 * (planes.start * size + start) * inner),
    planeStep: 4 * size * inner,
    lineStep: isTransposed ? 4 * size : 4,
    // Between the rows of a transpose, or else between positions.
    step: 4 * (isTransposed ? size : inner),
  }));
  const values = {
    before: present.start - staged.start,
    present: present.length,
    after: endOf(staged) - endOf(present),
    staged: staged.length,
    outputs: outputs.length,
    firstWindow: bytes * (outputs.start * stride - problem.padding - staged.start),
    windowStep: bytes * stride,
    firstOwned: bytes * (owned.start - staged.start),
    owned: owned.length,
    xStep: operands[0].step,
    yStep: operands[1].step,
  };
  return tilesAndTail(lines.length, lanes).map(({ start, count, size }) =>
    nestCall({
      key: `pool ${reduction}${dx ? " gradient" : ""} ${taps} by ${dilation}, ${size}${isTransposed ? " transposed" : ""}`,
      pointers: operands.map(({ pointer, lineStep }) => offsetBy(pointer, (lines.start + start) * lineStep)),
      loops: [
        { count: planes.length, steps: operands.map(({ planeStep }) => planeStep) },
        { count, steps: operands.map(({ lineStep }) => size * lineStep) },
      ],
      values,
      body(k, [input, output, gradient], value) {
        const { word } = k;
        const vectorAt = (base: Word, index: Word): Word => word.add(word.mul(index, bytes), base);
        const move = (direction: Direction, memory: Word, step: Word, scratch: Word, count: Word): void =>
          (isTransposed ? moveTransposed : moveVectors)(k, { direction, lines: size, memory, step, scratch, count });
        const stagedGradient = vectorAt(k.scratch, value("staged"));
        const stagedOutput = vectorAt(stagedGradient, value("staged"));
        if (x) {
          const padding = reduction === "max" ? Number.NEGATIVE_INFINITY : 0;
          const first = fill(k, k.scratch, value("before"), padding);
          move("in", input, value("xStep"), first, value("present"));
          fill(k, vectorAt(first, value("present")), value("after"), padding);
        }
        if (dx) {
          move("in", output, value("yStep"), stagedOutput, value("outputs"));
          fill(k, stagedGradient, value("staged"), 0);
        }
        const windows = [k.scratch, ...(dx ? [stagedGradient] : [])].map((base) =>
          induction(word.add(base, value("firstWindow")), value("windowStep")),
        );
        pointerLoop(k, value("outputs"), [induction(stagedOutput, bytes), ...windows], ([result, window, sums]) => {
          if (dx) scatterWindow(k, problem, window, k.f32.load("f32", at(result)), sums);
          else k.f32.store("f32", at(result), reduceWindow(k, problem, window));
        });
        if (dx) move("out", gradient, value("xStep"), word.add(stagedGradient, value("firstOwned")), value("owned"));
        else move("out", output, value("yStep"), stagedOutput, value("outputs"));
      },
    }),
  );
}

/** Returns the address after the last vector. */
function fill(k: Emitter, start: Word, count: Word, value: number): Word {
  const vector = k.f32.of(value);
  return pointerLoop(k, count, [[start, 4 * k.target.lanes]], ([cursor]) => k.f32.store("f32", at(cursor), vector))[0];
}

/** Visits the taps from `first` on, with each one's address and its index in every lane. */
function forEachTap(
  k: Emitter,
  { taps, dilation }: PoolProblem,
  window: Word,
  first: number,
  visit: (address: Address, tap: Ints | number) => void,
): void {
  const step = 4 * k.target.lanes * dilation;
  if (taps <= MAX_UNROLLED_TAPS) {
    for (let tap = first; tap < taps; tap++) visit(at(window, tap * step), tap);
    return;
  }
  const tap = k.i32.of(first);
  pointerLoop(k, taps - first, [[window, step]], ([cursor]) => {
    visit(at(cursor, first * step), tap);
    k.set(tap, k.i32.add(tap, 1));
  });
}

function reduceWindow(k: Emitter, problem: PoolProblem, window: Word): Floats {
  const { f32, i32 } = k;
  const result = f32.load("f32", at(window));
  if (problem.reduction === "sum") {
    forEachTap(k, problem, window, 1, (address) => k.set(result, f32.add(result, f32.load("f32", address))));
    return result;
  }
  // `max` may drop a NaN, so they are noted apart. A mask that is set is itself a NaN.
  const hasNaN = f32.compare(result, "ne", result);
  forEachTap(k, problem, window, 1, (address) => {
    const value = f32.load("f32", address);
    k.set(hasNaN, i32.or(hasNaN, f32.compare(value, "ne", value)));
    k.set(result, f32.max(result, value));
  });
  return f32.fromBits(i32.or(i32.bitsOf(result), hasNaN));
}

/** Adds one output's gradient to the `sums` under its window. */
function scatterWindow(k: Emitter, problem: PoolProblem, window: Word, gradient: Floats, sums: Word): void {
  const { f32, i32 } = k;
  const winner = problem.reduction === "max" && winningTap(k, problem, window);
  forEachTap(k, problem, sums, 0, (address, tap) => {
    const share = winner ? f32.fromBits(i32.and(i32.bitsOf(gradient), i32.compare(winner, "eq", tap))) : gradient;
    f32.store("f32", address, f32.add(share, f32.load("f32", address)));
  });
}

function winningTap(k: Emitter, problem: PoolProblem, window: Word): Ints {
  const { f32, i32 } = k;
  const [best, winner] = [f32.load("f32", at(window)), i32.of(0)];
  forEachTap(k, problem, window, 1, (address, tap) => {
    const value = f32.load("f32", address);
    const wins = i32.or(f32.compare(value, "gt", best), f32.compare(value, "ne", value));
    k.set(best, f32.select(wins, value, best));
    k.set(winner, i32.max(winner, i32.and(wins, tap)));
  });
  return winner;
}

/** Into scratch memory, or out of it. */
type Direction = "in" | "out";

/** A copy of `count` positions of some lines, between memory and a vector for each position in scratch. */
interface Move {
  readonly direction: Direction;
  readonly lines: number;
  readonly memory: Word;
  readonly step: Word;
  readonly scratch: Word;
  readonly count: Word;
}

function moveVectors(k: Emitter, { direction, lines, memory, step, scratch, count }: Move, stride?: Word): void {
  const access = { lanes: lines, stride };
  pointerLoop(k, count, [induction(memory, step), induction(scratch, 4 * k.target.lanes)], ([outside, inside]) => {
    if (direction === "in") k.f32.store("f32", at(inside), k.f32.load("f32", at(outside), access));
    else k.f32.store("f32", at(outside), k.f32.load("f32", at(inside)), access);
  });
}

/** The last square overlaps the one before it. Lines shorter than a square move by strided accesses. */
function moveTransposed(k: Emitter, move: Move): void {
  const { direction, lines, memory, step, scratch, count } = move;
  const { f32, word } = k;
  const { lanes } = k.target;
  const moveSquare = ([position]: readonly Word[]): void => {
    const first = word.min(position, word.sub(count, lanes));
    const [line, square] = [word.add(word.mul(first, 4), memory), word.add(word.mul(first, 4 * lanes), scratch)];
    const vectorAt = (index: number): Address => at(square, 4 * lanes * index);
    if (direction === "in") {
      const rows = times(lines, (index) => {
        if (index > 0) word.advance(line, step);
        return f32.load("f32", at(line));
      });
      for (const [i, column] of f32.transpose(times(lanes, (i) => rows[i] ?? rows[0])).entries())
        f32.store("f32", vectorAt(i), column);
      return;
    }
    for (const row of f32.transpose(times(lanes, (i) => f32.load("f32", vectorAt(i)))).slice(0, lines)) {
      f32.store("f32", at(line), row);
      word.advance(line, step);
    }
  };
  k.when(
    [count, "ge", lanes],
    () => pointerLoop(k, ceilDiv(k, count, lanes), [[word.of(0), lanes]], moveSquare),
    () => moveVectors(k, { ...move, step: word.of(4) }, step),
  );
}
