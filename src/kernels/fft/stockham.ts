// A batch of FFTs that each fit in cache.
//
// Layout: each lane has a transform of its own, so one vector holds the same part of the same element of several.
// A group of transforms is gathered into scratch memory, by transposing where their elements are contiguous.
//
// Algorithm: Stockham's mixed-radix passes, between two buffers, which need no bit reversal. A real transform of even
// length is a complex one of half the length, with a pass that separates the spectra of the even and odd samples.
import { primeFactors } from "../../base/math.js";
import { bytesFor, elementCount } from "../../dtypes/layout.js";
import {
  type Access,
  type Address,
  at,
  type Doubles,
  type Emitter,
  type Floats,
  type Target,
  type Word,
} from "../language/emitter.js";
import { induction, nestCall, pointerLoop, times, vectorLoop } from "../loops.js";
import { boxSize, type Call, offsetBy, type Pointer, type Range, splitBox, taskCount, type Work } from "../task.js";
import { butterfly, type Complex, multiply, type RealOps } from "./butterflies.js";

/** The input or the output. Strides count real numbers. */
export interface Signals {
  readonly pointer: Pointer;
  readonly batchStrides: readonly number[];
  readonly elements: number;
  readonly elementStride: number;
  /** 1 for real elements, and 2 for complex ones. */
  readonly parts: number;
  readonly partStride: number;
}

/** If either side is real, the other has only the first `length / 2 + 1` bins. */
export interface FftProblem {
  readonly dtype: "f32" | "f64";
  readonly length: number;
  readonly inverse: boolean;
  readonly scale: number;
  /** At least one axis. The lanes run along the last. */
  readonly batch: readonly number[];
  readonly input: Signals;
  readonly output: Signals;
  /** `[length, 2]`: the powers of exp(-2πi / length), or of its conjugate for the inverse. */
  readonly roots: Pointer;
}

/** In nanoseconds, for one vector of complex elements in one pass. */
const PASS_COST = 1.2;

const lanesOf = (target: Target, { dtype }: FftProblem): number => (4 * target.lanes) / bytesFor(dtype, 1);
const isReal = ({ input, output }: FftProblem): boolean => input.parts === 1 || output.parts === 1;
const isHalved = (problem: FftProblem): boolean => isReal(problem) && problem.length % 2 === 0;
const complexLength = (problem: FftProblem): number => (isHalved(problem) ? problem.length / 2 : problem.length);

/** A buffer has room for the Nyquist bin. */
const bufferBytes = ({ lanes }: Target, problem: FftProblem): number => 2 * (complexLength(problem) + 1) * 4 * lanes;

/** The first pass has no twiddle factors, so it takes the largest radix. */
function radicesOf(length: number): number[] {
  const odd = primeFactors(length).filter((factor) => factor > 2);
  const twos = Math.log2(length / elementCount(odd));
  const fours = twos > 1 ? [0, 2, 1][twos % 3] : 0;
  const even = twos === 1 ? [2] : [...times((twos - 2 * fours) / 3, () => 8), ...times(fours, () => 4)];
  return [...even, ...odd].sort((a, b) => b - a);
}

export function fftWork(target: Target, problem: FftProblem, threads: number): Work {
  const { dtype, length, inverse, scale, batch, input, output } = problem;
  const sides = [input, output];
  const last = batch.length - 1;
  const lanes = Math.min(lanesOf(target, problem), batch[last]);
  const stepsAlong = (axis: number, count = 1): number[] => [
    ...sides.map(({ batchStrides }) => bytesFor(dtype, count * batchStrides[axis])),
    0,
  ];
  const values = Object.fromEntries(
    sides.flatMap((side, i) => [
      [`lane ${i}`, stepsAlong(last)[i]],
      [`element ${i}`, bytesFor(dtype, side.elementStride)],
      [`part ${i}`, bytesFor(dtype, side.partStride)],
    ]),
  );
  const patterns = sides.map((side) => `${side.parts} ${patternOf(problem, side)}`);

  const callFor = (outer: readonly Range[], first: number, groups: number): Call => {
    const corner = [...outer.map(({ start }) => start), first];
    const offsetOf = ({ batchStrides }: Signals): number =>
      corner.reduce((sum, i, axis) => sum + i * batchStrides[axis], 0);
    return nestCall({
      key: `fft ${dtype} ${length} inverse=${inverse} scale=${scale} lanes=${lanes} ${patterns}`,
      pointers: [...sides.map((side) => offsetBy(side.pointer, bytesFor(dtype, offsetOf(side)))), problem.roots],
      loops: [
        ...outer.map((range, axis) => ({ count: range.length, steps: stepsAlong(axis) })),
        { count: groups, steps: stepsAlong(last, lanes) },
      ],
      values,
      body(k, [from, to, roots], value) {
        const [source, destination] = [from, to].map((start, i): Group => {
          const step = (name: string) => (): Word => value(`${name} ${i}`);
          return { start, lanes, laneStep: step("lane"), elementStep: step("element"), partStep: step("part") };
        });
        new FftEmitter(k, problem, roots).transform(source, destination);
      },
    });
  };

  const points = complexLength(problem);
  const groupCost = PASS_COST * points * radicesOf(points).reduce((passes, radix) => passes + 1 + radix / 16, 4);
  const groups = batch.with(last, Math.floor(batch[last] / lanes));
  const tasks = splitBox(groups, taskCount(elementCount(groups) * groupCost, threads)).map((box) => {
    const [outer, { start, length: count }] = [box.slice(0, last), box[last]];
    const calls = [callFor(outer, start * lanes, count)];
    // The last group overlaps the one before, so that a tail needs no kernel of its own.
    if (start + count === groups[last] && batch[last] % lanes !== 0) calls.push(callFor(outer, batch[last] - lanes, 1));
    return { calls, cost: boxSize(box) * groupCost };
  });
  return { tasks, scratchBytes: 2 * bufferBytes(target, problem) };
}

/**
 * - `rows`: each transform is one contiguous run, with any imaginary parts interleaved.
 * - `planes`: each part of each transform is a contiguous run.
 * - `columns`: neighbouring transforms are contiguous, so a vector is loaded as it is.
 */
type Pattern = "rows" | "planes" | "columns" | "strided";

function patternOf({ dtype }: FftProblem, { batchStrides, elementStride, parts, partStride }: Signals): Pattern {
  if (batchStrides.at(-1) === 1) return "columns";
  if (dtype !== "f32") return "strided";
  if (elementStride === parts && (parts === 1 || partStride === 1)) return "rows";
  return elementStride === 1 ? "planes" : "strided";
}

/** One group of the input or the output. A step is loaded where it is used, and so holds no register. */
interface Group {
  readonly start: Word;
  readonly lanes: number;
  laneStep(): Word;
  elementStep(): Word;
  partStep(): Word;
}

type Reals = Floats | Doubles;

interface VectorOps extends RealOps<Reals> {
  of(value: number): Reals;
  load(element: string, address: Address, access?: Access): Reals;
  broadcast(element: string, address: Address): Reals;
  store(element: string, address: Address, value: Reals, access?: Access): void;
}

class FftEmitter {
  readonly #k: Emitter;
  readonly #f: VectorOps;
  readonly #problem: FftProblem;
  readonly #roots: Word;
  readonly #points: number;
  /** The bytes of one vector, of one complex element in scratch memory, and of one root of unity. */
  readonly #vectorBytes: number;
  readonly #elementBytes: number;
  readonly #rootBytes: number;
  /** The scratch offset of the buffer that holds the data. */
  #current = 0;

  constructor(k: Emitter, problem: FftProblem, roots: Word) {
    this.#k = k;
    this.#f = k[problem.dtype] as VectorOps;
    this.#problem = problem;
    this.#roots = roots;
    this.#points = complexLength(problem);
    this.#vectorBytes = 4 * k.target.lanes;
    this.#elementBytes = 2 * this.#vectorBytes;
    this.#rootBytes = bytesFor(problem.dtype, 2);
  }

  transform(source: Group, destination: Group): void {
    const problem = this.#problem;
    const { input, output, inverse } = problem;
    this.#move("load", input, source);
    if (output.parts === 1) this.#clearRealBins();
    if (isHalved(problem) && inverse) this.#untangle();
    else if (output.parts === 1) this.#mirror();
    else if (input.parts === 1 && !isHalved(problem)) this.#clearImaginaryParts();

    let done = 1;
    for (const radix of radicesOf(this.#points)) {
      this.#pass(radix, done);
      done *= radix;
    }

    const isUntangled = isHalved(problem) && !inverse;
    if (isUntangled) this.#untangle();
    if (input.parts === 1) this.#clearRealBins();
    this.#move("store", output, destination, isUntangled ? problem.scale / 2 : problem.scale);
  }

  #element(index: number, buffer = this.#current): Word {
    return this.#k.word.add(this.#k.scratch, buffer + index * this.#elementBytes);
  }

  #load(base: Word, index = 0): Complex<Reals> {
    const [re, im] = [0, 1].map((part) => this.#f.load(this.#problem.dtype, this.#partAt(base, index, part)));
    return { re, im };
  }

  #store(base: Word, { re, im }: Complex<Reals>, index = 0): void {
    for (const [part, value] of [re, im].entries()) {
      this.#f.store(this.#problem.dtype, this.#partAt(base, index, part), value);
    }
  }

  #partAt(base: Word, index: number, part: number): Address {
    return at(base, index * this.#elementBytes + part * this.#vectorBytes);
  }

  #root(address: Word): Complex<Reals> {
    const [re, im] = [0, 1].map((part) =>
      this.#f.broadcast(this.#problem.dtype, at(address, (part * this.#rootBytes) / 2)),
    );
    return { re, im };
  }

  /**
   * Combines `radix` transforms of length `done` into one. Before the pass, element `bin * radix * rest + j` is that bin
   * of the samples that are `j` modulo `radix * rest`.
   */
  #pass(radix: number, done: number): void {
    const [k, f, { length, inverse }, bytes] = [this.#k, this.#f, this.#problem, this.#elementBytes];
    const rest = this.#points / (done * radix);
    const other = bufferBytes(k.target, this.#problem) - this.#current;
    const bins = [
      induction(this.#element(0), radix * rest * bytes),
      induction(this.#element(0, other), rest * bytes),
      induction(k.word.of(0), (length / (done * radix)) * this.#rootBytes),
    ];
    pointerLoop(k, done, bins, ([binFrom, binTo, rootStep]) => {
      const combine = ([from, to]: Word[]): void => {
        const input = (j: number): Complex<Reals> => {
          const value = this.#load(from, j * rest);
          if (j === 0 || done === 1) return value;
          return multiply(f, value, this.#root(k.word.add(this.#roots, j === 1 ? rootStep : k.word.mul(rootStep, j))));
        };
        // The inverse DFT is the forward one with its outputs in reverse order.
        butterfly(f, radix, input, (j, value) =>
          this.#store(to, value, (inverse ? (radix - j) % radix : j) * done * rest),
        );
      };
      if (rest === 1) combine([binFrom, binTo]);
      else pointerLoop(k, rest, [induction(binFrom, bytes), induction(binTo, bytes)], combine);
    });
    this.#current = other;
  }

  /**
   * Turns the spectrum of `even + i * odd` samples into twice that of the real signal, in place. With the inverse's roots
   * negated, the same butterfly turns it back.
   */
  #untangle(): void {
    const [k, f, { inverse }, points] = [this.#k, this.#f, this.#problem, this.#points];
    if (!inverse) this.#store(this.#element(points), this.#load(this.#element(0)));
    const cursors = [
      induction(this.#element(0), this.#elementBytes),
      induction(this.#element(points), -this.#elementBytes),
      induction(k.word.add(this.#roots, inverse ? points * this.#rootBytes : 0), this.#rootBytes),
    ];
    pointerLoop(k, Math.floor(points / 2) + 1, cursors, ([low, high, root]) => {
      const [a, b] = [this.#load(low), this.#load(high)];
      const even = { re: f.add(a.re, b.re), im: f.sub(a.im, b.im) };
      const odd = multiply(f, { re: f.add(a.im, b.im), im: f.sub(b.re, a.re) }, this.#root(root));
      this.#store(low, { re: f.add(even.re, odd.re), im: f.add(even.im, odd.im) });
      this.#store(high, { re: f.sub(even.re, odd.re), im: f.sub(odd.im, even.im) });
    });
  }

  /** Completes the spectrum of a real signal of odd length: each bin is the conjugate of its mirror image. */
  #mirror(): void {
    const [points, bytes] = [this.#points, this.#elementBytes];
    const cursors = [induction(this.#element(1), bytes), induction(this.#element(points - 1), -bytes)];
    pointerLoop(this.#k, (points - 1) / 2, cursors, ([low, high]) => {
      const { re, im } = this.#load(low);
      this.#store(high, { re, im: this.#f.mul(im, -1) });
    });
  }

  #clearImaginaryPart(element: Word): void {
    this.#f.store(this.#problem.dtype, this.#partAt(element, 0, 1), this.#f.of(0));
  }

  #clearImaginaryParts(): void {
    const elements = [induction(this.#element(0), this.#elementBytes)];
    pointerLoop(this.#k, this.#points, elements, ([element]) => this.#clearImaginaryPart(element));
  }

  /** The DC and Nyquist bins of a real signal are real. */
  #clearRealBins(): void {
    this.#clearImaginaryPart(this.#element(0));
    if (isHalved(this.#problem)) this.#clearImaginaryPart(this.#element(this.#points));
  }

  /** Copies a group between its place in memory and the current buffer. */
  #move(action: "load" | "store", side: Signals, group: Group, scale = 1): void {
    const [k, f, { dtype }, vectorBytes] = [this.#k, this.#f, this.#problem, this.#vectorBytes];
    const { elements, parts } = side;
    const pattern = patternOf(this.#problem, side);
    // Halving takes each pair of samples for one complex element.
    const slotStep = parts === 1 && isHalved(this.#problem) ? vectorBytes : this.#elementBytes;
    const scaled = (value: Reals): Reals => (scale === 1 ? value : f.mul(value, scale));
    const partAt = (base: Word, part: number): Word => (part === 0 ? base : k.word.add(base, group.partStep()));

    if (pattern === "rows" && parts === 2) this.#transposeRuns(action, group, 2 * elements, 0, vectorBytes, scaled);
    else if (pattern === "rows" || pattern === "planes") {
      for (let part = 0; part < parts; part++) {
        this.#transposeRuns(action, { ...group, start: partAt(group.start, part) }, elements, part, slotStep, scaled);
      }
    } else {
      const access = { lanes: group.lanes, stride: pattern === "columns" ? undefined : group.laneStep() };
      const cursors = [induction(group.start, group.elementStep()), induction(this.#element(0), slotStep)];
      pointerLoop(k, elements, cursors, ([element, slot]) => {
        for (let part = 0; part < parts; part++) {
          const [inMemory, inBuffer] = [at(partAt(element, part)), at(slot, part * vectorBytes)];
          if (action === "load") f.store(dtype, inBuffer, f.load(dtype, inMemory, access));
          else f.store(dtype, inMemory, scaled(f.load(dtype, inBuffer)), access);
        }
      });
    }
  }

  /** Moves a contiguous run of f32s for each lane. In the buffer they start at this part, and are `step` bytes apart. */
  #transposeRuns(
    action: "load" | "store",
    group: Group,
    count: number,
    part: number,
    step: number,
    scaled: (value: Reals) => Reals,
  ): void {
    const k = this.#k;
    const { lanes } = k.target;
    const laneStep = group.laneStep();
    const first = k.word.add(this.#element(0), part * this.#vectorBytes);
    vectorLoop(
      k,
      count,
      1,
      [induction(group.start, 4 * lanes), induction(first, lanes * step)],
      ([run, slots], [tile]) => {
        const row = k.word.of(run);
        const nextRow = (lane: number): Address => {
          if (lane > 0) k.word.advance(row, laneStep);
          return at(row);
        };
        if (action === "load") {
          const rows = times(lanes, (lane) =>
            lane < group.lanes ? k.f32.load("f32", nextRow(lane), tile) : k.f32.of(0),
          );
          for (const [i, column] of k.f32.transpose(rows).slice(0, tile.lanes).entries()) {
            k.f32.store("f32", at(slots, i * step), column);
          }
          return;
        }
        const columns = times(lanes, (i) => (i < tile.lanes ? k.f32.load("f32", at(slots, i * step)) : k.f32.of(0)));
        for (const [lane, values] of k.f32.transpose(columns).slice(0, group.lanes).entries()) {
          this.#f.store("f32", nextRow(lane), scaled(values), tile);
        }
      },
    );
  }
}
