// The inner loops. In both, lanes run along the places, and a table says where in the planes each tap starts.
import { at, type Emitter, type Floats, type Target, type Word } from "../language/emitter.js";
import { moved, nestCall, type Place, type Run, spaced, times, wholeAndRest } from "../nest.js";
import type { Range } from "../split.js";
import type { Call, Pointer } from "../task.js";
import type { Layout } from "./stage.js";

/** Sums for `rows` output channels, each with `width` vectors of places, or `width` taps. */
export interface Tile {
  readonly rows: number;
  readonly width: number;
}

/** A matrix with a row for each output channel. */
export interface Rows {
  readonly place: Place;
  readonly rowStep: number;
}

const TALLEST = 4;
const WIDEST = 6;
const UNROLL = 8;
const DEEP = 64;
/** Every target's vectors have at least this many lanes, to fold a sum into each. */
const TAPS_AT_ONCE = 4;

export function forwardTile({ vectorRegisters, hoistsLoads }: Target, outputs: number): Tile {
  const rows = Math.min(outputs, TALLEST);
  return { rows, width: Math.min(WIDEST, Math.floor((vectorRegisters - (hoistsLoads ? rows : 1)) / (rows + 1))) };
}

export function gradientTile({ vectorRegisters, hoistsLoads }: Target): Tile {
  const width = hoistsLoads ? TAPS_AT_ONCE - 1 : TAPS_AT_ONCE;
  return { rows: Math.min(WIDEST, Math.floor((vectorRegisters - (hoistsLoads ? 2 : 1)) / (width + 1))), width };
}

export interface ForwardBlock {
  readonly groups: number;
  /** In each group. */
  readonly outputs: number;
  readonly places: number;
  /** Entries of the table. */
  readonly taps: Range;
  readonly weights: Rows;
  readonly out: Rows;
  /** What the sums are added to: the result so far, or a value for each row. */
  readonly addend: "out" | Pointer | undefined;
  /** Whether the weights are used so few times that waiting for them would show. */
  readonly prefetches: boolean;
}

/** A last tile of one vector would have too few sums to hide their latency, so it takes from the one before. */
function columnRuns(places: number, tile: Tile, lanes: number): Run[] {
  const [whole, half] = [tile.width * lanes, Math.ceil(tile.width / 2) * lanes];
  const rest = places % whole;
  if (places < whole || rest === 0 || rest > lanes) return wholeAndRest(places, whole);
  const start = places - rest - whole;
  const last = wholeAndRest(places - start, half).map((run) => ({ ...run, start: start + run.start }));
  return [...wholeAndRest(start, whole), ...last];
}

/** Outer products: each weight is broadcast from where it lies, and multiplies vectors of places. */
export function forwardCalls({ lanes }: Target, tile: Tile, layout: Layout, block: ForwardBlock): Call[] {
  const { weights, out, addend, taps, outputs, prefetches } = block;
  const bias = typeof addend === "object" ? addend : undefined;
  const values = {
    table: 4 * taps.start,
    rounds: Math.floor(taps.length / UNROLL),
    rest: taps.length % UNROLL,
    weightStep: weights.rowStep,
    outStep: out.rowStep,
  };
  const steps = (rows: number, columns: number, groups = 0): number[] => [
    rows * weights.rowStep,
    4 * columns + groups * layout.groupStep,
    rows * out.rowStep + 4 * columns,
    ...(bias ? [4 * rows] : []),
  ];
  const origins = [weights.place, layout.inputs, out.place, ...(bias ? [bias] : [])];
  // A column of the planes then stays in the first cache. Shallow products are bound by their stores, which go by rows.
  const byColumns = taps.length >= DEEP;
  return wholeAndRest(outputs, tile.rows).flatMap((rows) =>
    columnRuns(block.places, tile, lanes).map((columns) => {
      const down = { count: rows.count, steps: steps(rows.size, 0) };
      const along = { count: columns.count, steps: steps(0, columns.size) };
      return nestCall({
        key: `conv ${rows.size}x${columns.size} onto ${bias ? "bias" : addend}${prefetches ? " prefetching" : ""}`,
        places: steps(rows.start, columns.start).map((step, i) => moved(origins[i], step)),
        loops: [{ count: block.groups, steps: steps(outputs, 0, 1) }, ...(byColumns ? [along, down] : [down, along])],
        values,
        body(k, [weight, input, result, biases], value) {
          const part = { rows: rows.size, width: Math.ceil(columns.size / lanes) };
          const sums = sumOverTaps(k, part, [weight, input], value, prefetches);
          const [cursor, outStep] = [k.word.of(result), value("outStep")];
          for (const [row, vectors] of sums.entries()) {
            const rowBias = bias && k.f32.broadcast("f32", at(biases, 4 * row));
            for (const [vector, sum] of vectors.entries()) {
              const address = at(cursor, 4 * vector * lanes);
              const access = { lanes: Math.min(lanes, columns.size - vector * lanes) };
              const other = addend === "out" ? k.f32.load("f32", address, access) : rowBias;
              k.f32.store("f32", address, other ? k.f32.add(sum, other) : sum, access);
            }
            k.word.advance(cursor, outStep);
          }
        },
      });
    }),
  );
}

function sumOverTaps(
  k: Emitter,
  tile: Tile,
  [weight, input]: readonly Word[],
  value: (name: "table" | "rounds" | "rest" | "weightStep") => Word,
  prefetches: boolean,
): Floats[][] {
  const rows = spaced(k, weight, value("weightStep"), tile.rows);
  const nextTile = prefetches && k.word.mul(value("weightStep"), tile.rows);
  const entry = k.word.add(k.scratch, value("table"));
  const sums = rows.map(() => times(tile.width, () => k.f32.of(0)));
  const addTaps = (count: number): void => {
    for (let tap = 0; tap < count; tap++) {
      if (tap > 0) k.settle(sums.flat());
      const start = k.word.add(k.word.load(at(entry, 4 * tap)), input);
      const inputs = times(tile.width, (vector) => k.f32.load("f32", at(start, 4 * vector * k.target.lanes)));
      for (const [row, rowSums] of sums.entries()) {
        const factor = k.f32.broadcast("f32", at(rows[row], 4 * tap));
        for (const [vector, sum] of rowSums.entries()) k.set(sum, k.f32.mulAdd(factor, inputs[vector], sum));
      }
    }
    for (const cursor of [entry, ...rows]) k.word.advance(cursor, 4 * count);
  };
  const addRound = (): void => {
    if (nextTile) for (const row of rows) k.prefetch(at(k.word.add(row, nextTile)));
    addTaps(UNROLL);
  };
  k.repeat(value("rounds"), addRound, { hot: true });
  k.repeat(value("rest"), () => addTaps(1));
  return sums;
}

export interface GradientBlock {
  readonly groups: number;
  /** In each group. */
  readonly outputs: number;
  readonly taps: number;
  readonly out: Rows;
  /** Whether `out` already holds the sums over earlier boxes. */
  readonly resumes: boolean;
}

/** Dot products of the staged rows, which are zero between the places, with what each tap meets. */
export function gradientCalls({ lanes }: Target, tile: Tile, layout: Layout, block: GradientBlock): Call[] {
  const { out, outputs, resumes } = block;
  const { inputs, groupStep, rowStep } = layout;
  return wholeAndRest(outputs, tile.rows).flatMap((rows) =>
    wholeAndRest(block.taps, tile.width).map((taps) =>
      nestCall({
        key: `conv gradient ${rows.size}x${taps.size}${resumes ? " resumed" : ""}`,
        places: [
          layout.rows + rows.start * rowStep,
          4 * taps.start,
          moved(out.place, rows.start * out.rowStep + 4 * taps.start),
          inputs,
        ],
        loops: [
          { count: block.groups, steps: [outputs * rowStep, 0, outputs * out.rowStep, groupStep] },
          { count: rows.count, steps: [rows.size * rowStep, 0, rows.size * out.rowStep, 0] },
          { count: taps.count, steps: [0, 4 * taps.size, 4 * taps.size, 0] },
        ],
        values: { rowStep, outStep: out.rowStep, vectors: Math.ceil(layout.planes.span / lanes) },
        body(k, [first, entry, result, planes], value) {
          const starts = times(taps.size, (tap) => k.word.add(k.word.load(at(entry, 4 * tap)), planes));
          const sums = sumOverPlaces(k, spaced(k, first, value("rowStep"), rows.size), starts, value("vectors"));
          const [cursor, access] = [k.word.of(result), { lanes: taps.size }];
          for (const row of sums) {
            const totals = foldEach(k, row);
            const all = resumes ? k.f32.add(totals, k.f32.load("f32", at(cursor), access)) : totals;
            k.f32.store("f32", at(cursor), all, access);
            k.word.advance(cursor, value("outStep"));
          }
        },
      }),
    ),
  );
}

function sumOverPlaces(k: Emitter, rows: readonly Word[], taps: readonly Word[], vectors: Word): Floats[][] {
  const sums = rows.map(() => taps.map(() => k.f32.of(0)));
  const addVector = (): void => {
    const factors = rows.map((row) => k.f32.load("f32", at(row)));
    for (const [tap, start] of taps.entries()) {
      const inputs = k.f32.load("f32", at(start));
      for (const [row, factor] of factors.entries())
        k.set(sums[row][tap], k.f32.mulAdd(factor, inputs, sums[row][tap]));
    }
    for (const cursor of [...rows, ...taps]) k.word.advance(cursor, 4 * k.target.lanes);
  };
  k.repeat(vectors, addVector, { hot: true });
  return sums;
}

/** Lane `i` of the result is the sum of the lanes of vector `i`. Each round halves the number of vectors. */
function foldEach(k: Emitter, vectors: readonly Floats[], distance = 1): Floats {
  const { f32, i32, target } = k;
  if (distance === target.lanes) return vectors[0];
  const folded = times(Math.ceil(vectors.length / 2), (pair) => {
    const [low, high] = vectors.slice(2 * pair);
    if (high === undefined) return f32.add(low, f32.swapLanes(low, distance));
    const isHigh = i32.ofLanes(times(target.lanes, (lane) => (lane & distance ? -1 : 0)));
    return f32.add(f32.select(isHigh, high, low), f32.swapLanes(f32.select(isHigh, low, high), distance));
  });
  return foldEach(k, folded, 2 * distance);
}
