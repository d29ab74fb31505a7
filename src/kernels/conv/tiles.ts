// The inner loop of a convolution. Lanes run along the places, and a table says where in the planes each tap starts.
import { at, CACHE_LINE, type Emitter, type Floats, type Target, type Word } from "../language/emitter.js";
import { type MemoryRef, nestCall, offsetRef, stridedPointers, type TileRun, tilesAndTail, times } from "../loops.js";
import type { Call, Pointer, Range } from "../task.js";
import type { Layout } from "./stage.js";

/** Sums for `rows` output channels, each with `width` vectors of places, or `width` taps. */
export interface Tile {
  readonly rows: number;
  readonly width: number;
}

/** A matrix with a row for each output channel. */
export interface Rows {
  readonly place: MemoryRef;
  readonly rowStep: number;
}

const WIDEST = 6;
const UNROLL = 8;
/** With fewer taps, a product is bound by its stores: it goes along its rows, and asks for them so many bytes ahead. */
const DEEP = 64;
const STORES_AHEAD = 1024;
const CACHED_WEIGHT_BYTES = 160 * 1024;

export function forwardTile({ vectorRegisters, hoistsLoads, tuning }: Target, outputs: number): Tile {
  const rows = Math.min(outputs, tuning.convolutionRows);
  return { rows, width: Math.min(WIDEST, Math.floor((vectorRegisters - (hoistsLoads ? rows : 1)) / (rows + 1))) };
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
function columnRuns(places: number, tile: Tile, lanes: number): TileRun[] {
  const [whole, half] = [tile.width * lanes, Math.ceil(tile.width / 2) * lanes];
  const rest = places % whole;
  if (places < whole || rest === 0 || rest > lanes) return tilesAndTail(places, whole);
  const start = places - rest - whole;
  const last = tilesAndTail(places - start, half).map((run) => ({ ...run, start: start + run.start }));
  return [...tilesAndTail(start, whole), ...last];
}

/** Outer products: each weight is broadcast from where it lies, and multiplies vectors of places. */
export function forwardCalls({ lanes, tuning }: Target, tile: Tile, layout: Layout, block: ForwardBlock): Call[] {
  const { weights, out, addend, taps, outputs, prefetches } = block;
  const bias = typeof addend === "object" ? addend : undefined;
  const values = {
    table: 4 * taps.start,
    rounds: Math.floor(taps.length / UNROLL),
    rest: taps.length % UNROLL,
    taps: taps.length,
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
  const isShallow = taps.length < DEEP;
  // A column of the planes then stays in the first cache, while the weights stream past from the second.
  const byColumns = !isShallow && 4 * outputs * taps.length <= CACHED_WEIGHT_BYTES;
  const streams = (isShallow || tuning.aggressivePrefetch) && typeof out.place !== "number";
  const variant = `onto ${bias ? "bias" : addend}${streams ? " streaming" : ""}`;
  return tilesAndTail(outputs, tile.rows).flatMap((rows) =>
    columnRuns(block.places, tile, lanes).map((columns) => {
      const down = { count: rows.count, steps: steps(rows.size, 0) };
      const along = { count: columns.count, steps: steps(0, columns.size) };
      // Each new length brings other partial tiles, and they do little of the work: so their code is kept short.
      const loop = columns.size % lanes !== 0 ? "short" : prefetches ? "prefetching" : "unrolled";
      return nestCall({
        key: `conv ${rows.size}x${columns.size} ${variant} ${loop}`,
        pointers: steps(rows.start, columns.start).map((step, i) => offsetRef(origins[i], step)),
        loops: [{ count: block.groups, steps: steps(outputs, 0, 1) }, ...(byColumns ? [along, down] : [down, along])],
        values,
        body(k, [weight, input, result, biases], value) {
          const part = { rows: rows.size, width: Math.ceil(columns.size / lanes) };
          const sums = sumOverTaps(k, part, [weight, input], value, loop);
          const [cursor, outStep] = [k.word.of(result), value("outStep")];
          for (const [row, vectors] of sums.entries()) {
            for (let line = 0; streams && line < 4 * columns.size; line += CACHE_LINE)
              k.prefetch(at(cursor, STORES_AHEAD + line));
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
  value: (name: "table" | "rounds" | "rest" | "taps" | "weightStep") => Word,
  loop: "short" | "unrolled" | "prefetching",
): Floats[][] {
  const rows = stridedPointers(k, weight, value("weightStep"), tile.rows);
  const nextTile = loop === "prefetching" && k.word.mul(value("weightStep"), tile.rows);
  const entry = k.word.add(k.scratch, value("table"));
  const sums = rows.map(() => times(tile.width, () => k.f32.of(0)));
  const addTaps = (count: number): void => {
    for (let tap = 0; tap < count; tap++) {
      if (tap > 0) k.schedulingBarrier(sums.flat());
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
  if (loop !== "short") k.repeat(value("rounds"), addRound, { hot: true });
  k.repeat(value(loop === "short" ? "taps" : "rest"), () => addTaps(1));
  return sums;
}
