// Winograd's minimal filtering along one axis. A tile of the input and the taps are each turned into a few points, the
// points are multiplied in pairs, and sums of those products are the tile's places.
import type { Axis } from "../conv/problem.js";
import type { Emitter, Floats } from "../language/emitter.js";
import { times } from "../loops.js";

export type Matrix = readonly (readonly number[])[];

export interface Scheme {
  readonly key: string;
  /** How many places a tile has, and how many input elements lie under it. */
  readonly places: number;
  readonly reach: number;
  readonly points: number;
  /** A row for each point. */
  readonly input: Matrix;
  /** The same, but any points past its last row share that one. */
  readonly taps: Matrix;
  /** A row for each place. */
  readonly output: Matrix;
}

/** Longer tiles save more products, but lose precision fast. */
const MOST_PLACES = 4;
/** Where polynomials are evaluated, besides infinity. Near-reciprocal pairs round less than 1 and 2 do. */
const NODES = [0, 0.625, -0.625, 1.5, -1.5];

/** What one product takes of the input and of the taps, and gives to each place. */
interface Point {
  readonly input: readonly number[];
  readonly taps: readonly number[];
  readonly output: readonly number[];
}

const unit = (length: number, index: number): number[] => times(length, (i) => Number(i === index));
const powers = (length: number, base: number): number[] => times(length, (power) => base ** power);

/** The coefficients of the monic polynomial with these roots, lowest power first. */
function withRoots(roots: readonly number[]): number[] {
  const timesFactor = (terms: number[], root: number): number[] =>
    [0, ...terms].map((term, i) => term - root * (terms[i] ?? 0));
  return roots.reduce(timesFactor, [1]);
}

/** The transpose of Toom-Cook multiplication, for a stride of 1. */
function pointsFor(places: number, taps: number): Point[] {
  const count = places + taps - 1;
  if (places === 1 || taps === 1) {
    return times(count, (i) => ({
      input: unit(count, i),
      taps: unit(taps, i % taps),
      output: unit(places, i % places),
    }));
  }
  const nodes = NODES.slice(0, count - 1);
  const finite = nodes.map((node) => {
    const others = nodes.filter((other) => other !== node);
    const divisor = others.reduce((product, other) => product * (node - other), 1);
    return {
      input: withRoots(others),
      taps: powers(taps, node),
      output: powers(places, node).map((power) => power / divisor),
    };
  });
  return [...finite, { input: withRoots(nodes), taps: unit(taps, taps - 1), output: unit(places, places - 1) }];
}

const schemes = new Map<string, Scheme>();

/** Each phase of the stride is a convolution of its own, with every so many taps. Only the last may have just one. */
export function schemeFor({ places: extent, taps, stride }: Axis): Scheme {
  const places = taps === 1 ? 1 : Math.ceil(extent / Math.ceil(extent / MOST_PLACES));
  const key = `${places}x${taps}/${stride}`;
  const known = schemes.get(key);
  if (known) return known;

  const reach = (places - 1) * stride + taps;
  const points = times(stride, (phase) => {
    const spread = (row: readonly number[], length: number): number[] =>
      times(length, (i) => row[(i - phase) / stride] ?? 0);
    return pointsFor(places, Math.ceil((taps - phase) / stride)).map((point) => ({
      input: spread(point.input, reach),
      taps: spread(point.taps, taps),
      output: point.output,
    }));
  }).flat();
  const scheme = {
    key,
    places,
    reach,
    points: points.length,
    input: points.map((point) => point.input),
    taps: points.map((point) => point.taps).filter((row, i, rows) => String(row) !== String(rows[i - 1])),
    output: times(places, (place) => points.map((point) => point.output[place])),
  };
  schemes.set(key, scheme);
  return scheme;
}

/** The terms whose factors are not zero, with a plain one first where there is one. */
function termsOf(factors: readonly number[]): number[] {
  const used = [...factors.keys()].filter((i) => factors[i] !== 0);
  return [...used.filter((i) => factors[i] === 1), ...used.filter((i) => factors[i] !== 1)];
}

function combine({ f32 }: Emitter, factors: readonly number[], term: (index: number) => Floats): Floats {
  const [first, ...rest] = termsOf(factors);
  const start = factors[first] === 1 ? term(first) : f32.mul(term(first), factors[first]);
  return rest.reduce((sum, i) => f32.mulAdd(term(i), factors[i], sum), start);
}

/** Applies one matrix down a block of vectors and another across it. The results are given row by row. */
export function transform(
  k: Emitter,
  [down, across]: readonly Matrix[],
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
