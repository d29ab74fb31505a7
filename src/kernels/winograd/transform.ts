// The matrices of Winograd's minimal filtering algorithm F(m, r) along one axis, and the code that applies them. An
// input tile and the filter are each transformed to a few points, the points are multiplied in pairs, and the output
// tile is a linear combination of those products.
import type { ConvAxis } from "../conv/problem.js";
import type { Emitter, Floats } from "../language/emitter.js";
import { times } from "../loops.js";

type Coefficients = readonly (readonly number[])[];

export interface AxisTransform {
  readonly key: string;
  /** The outputs per tile, and the input elements that they read. */
  readonly outputTile: number;
  readonly inputTile: number;
  readonly points: number;
  /** B^T, with a row for each point. */
  readonly input: Coefficients;
  /** G, with a row for each point. Any points past the last row share that row. */
  readonly filter: Coefficients;
  /** A^T, with a row for each output. */
  readonly output: Coefficients;
}

/** Longer tiles save more multiplications, but lose precision fast. */
const MAX_OUTPUT_TILE = 4;
/** The interpolation points, besides infinity. Near-reciprocal pairs give less rounding error than 1 and 2 do. */
const NODES = [0, 0.625, -0.625, 1.5, -1.5];

/** One point's row of B^T, row of G and column of A^T. */
interface InterpolationPoint {
  readonly input: readonly number[];
  readonly filter: readonly number[];
  readonly output: readonly number[];
}

const oneHot = (length: number, index: number): number[] => times(length, (i) => Number(i === index));
const powers = (length: number, base: number): number[] => times(length, (power) => base ** power);

/** The coefficients of the monic polynomial with these roots, lowest power first. */
function withRoots(roots: readonly number[]): number[] {
  const timesFactor = (terms: number[], root: number): number[] =>
    [0, ...terms].map((term, i) => term - root * (terms[i] ?? 0));
  return roots.reduce(timesFactor, [1]);
}

/** The transpose of Toom-Cook multiplication, for a stride of 1. */
function pointsFor(outputTile: number, taps: number): InterpolationPoint[] {
  const count = outputTile + taps - 1;
  if (outputTile === 1 || taps === 1) {
    return times(count, (i) => ({
      input: oneHot(count, i),
      filter: oneHot(taps, i % taps),
      output: oneHot(outputTile, i % outputTile),
    }));
  }
  const nodes = NODES.slice(0, count - 1);
  const finite = nodes.map((node) => {
    const others = nodes.filter((other) => other !== node);
    const divisor = others.reduce((product, other) => product * (node - other), 1);
    return {
      input: withRoots(others),
      filter: powers(taps, node),
      output: powers(outputTile, node).map((power) => power / divisor),
    };
  });
  const last = { input: withRoots(nodes), filter: oneHot(taps, taps - 1), output: oneHot(outputTile, outputTile - 1) };
  return [...finite, last];
}

const cache = new Map<string, AxisTransform>();

/** Each phase of the stride is a separate convolution, with every `stride`th tap. Only the last may have one tap. */
export function axisTransform({ outputSize, taps, stride }: ConvAxis): AxisTransform {
  const outputTile = taps === 1 ? 1 : Math.ceil(outputSize / Math.ceil(outputSize / MAX_OUTPUT_TILE));
  const key = `${outputTile}x${taps}/${stride}`;
  const known = cache.get(key);
  if (known) return known;

  const inputTile = (outputTile - 1) * stride + taps;
  const points = times(stride, (phase) => {
    const dilate = (row: readonly number[], length: number): number[] =>
      times(length, (i) => row[(i - phase) / stride] ?? 0);
    return pointsFor(outputTile, Math.ceil((taps - phase) / stride)).map((point) => ({
      input: dilate(point.input, inputTile),
      filter: dilate(point.filter, taps),
      output: point.output,
    }));
  }).flat();
  const result = {
    key,
    outputTile,
    inputTile,
    points: points.length,
    input: points.map((point) => point.input),
    filter: points.map((point) => point.filter).filter((row, i, rows) => String(row) !== String(rows[i - 1])),
    output: times(outputTile, (position) => points.map((point) => point.output[position])),
  };
  cache.set(key, result);
  return result;
}

/** The indices of the non-zero factors. Those equal to 1 come first, so that a sum can start without a multiply. */
function termsOf(factors: readonly number[]): number[] {
  const used = [...factors.keys()].filter((i) => factors[i] !== 0);
  return [...used.filter((i) => factors[i] === 1), ...used.filter((i) => factors[i] !== 1)];
}

function combine({ f32 }: Emitter, factors: readonly number[], term: (index: number) => Floats): Floats {
  const [first, ...rest] = termsOf(factors);
  const start = factors[first] === 1 ? term(first) : f32.mul(term(first), factors[first]);
  return rest.reduce((sum, i) => f32.mulAdd(term(i), factors[i], sum), start);
}

/** Computes `down * X * across^T` on a matrix of vectors, and stores the results in row-major order. */
export function transform2d(
  k: Emitter,
  [down, across]: readonly Coefficients[],
  load: (row: number, column: number) => Floats,
  store: (value: Floats, row: number, column: number) => void,
): void {
  for (const [row, factors] of down.entries()) {
    const line = times(across[0].length, (column) => combine(k, factors, (i) => load(i, column)));
    for (const [column, others] of across.entries()) {
      const value = combine(k, others, (i) => line[i]);
      store(value, row, column);
    }
  }
}
