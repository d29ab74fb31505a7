// Moves a group of transforms between memory, where they may have any strides, and the FFT kernel's buffer. There each
// element is two vectors, its real and its imaginary part, and each lane belongs to one transform.
import {
  type Access,
  type Address,
  at,
  CACHE_LINE,
  type Doubles,
  type Emitter,
  type Floats,
  type Word,
} from "../language/emitter.js";
import { induction, pointerLoop, times, vectorLoop } from "../loops.js";
import type { RealOps } from "./butterflies.js";

export type Reals = Floats | Doubles;

/** The operations on f32 or on f64 vectors. */
export interface VectorOps extends RealOps<Reals> {
  of(value: number): Reals;
  load(address: Address, access?: Access): Reals;
  broadcast(address: Address): Reals;
  store(address: Address, value: Reals, access?: Access): void;
}

/**
 * What is contiguous in memory: each transform's elements (`rows`), or the same element of neighbouring transforms
 * (`columns`). Real and imaginary parts are apart, unless they are `interleaved`.
 */
export type Pattern = "rows" | "interleaved rows" | "columns" | "interleaved columns" | "strided";

export interface Group {
  readonly start: Word;
  readonly lanes: number;
  readonly elements: number;
  readonly parts: number;
  readonly pattern: Pattern;
  /** Loads the bytes from one to the next. */
  step(of: "lane" | "element" | "part"): Word;
}

/** A way to walk the buffer's elements. */
export interface ElementOrder {
  cursorAt(index: number): Word;
  /** The bytes by which a cursor advances for each element. */
  readonly step: number;
  /** The addresses of the two parts of the element that is this far past a cursor. */
  partsAt(cursor: Word, index?: number): Address[];
}

/** Copies one way. A store also scales. */
export interface Transfer {
  readonly action: "load" | "store";
  readonly group: Group;
  readonly order: ElementOrder;
  readonly scale: number;
}

export function emitTransfer(k: Emitter, f: VectorOps, transfer: Transfer): void {
  const { pattern, parts } = transfer.group;
  if (pattern === "interleaved rows") transposeRows(k, f, transfer, [0, 1]);
  else if (pattern === "rows") for (let part = 0; part < parts; part++) transposeRows(k, f, transfer, [part]);
  else moveColumns(k, f, transfer);
}

const scaled = (f: VectorOps, value: Reals, scale: number): Reals => (scale === 1 ? value : f.mul(value, scale));

/** Moves one contiguous run for each lane, which holds these parts of each element, in square tiles. */
function transposeRows(k: Emitter, f: VectorOps, { action, group, order, scale }: Transfer, parts: number[]): void {
  const { lanes } = k.target;
  const laneStep = group.step("lane");
  const cursors = [
    induction(parts[0] === 0 ? group.start : k.word.add(group.start, group.step("part")), 4 * lanes),
    induction(order.cursorAt(0), (lanes / parts.length) * order.step),
  ];
  const transposed = (vectors: Reals[]): Reals[] =>
    k.f32.transpose(times(lanes, (i) => vectors[i] ?? f.of(0)) as Floats[]);
  vectorLoop(k, parts.length * group.elements, 1, cursors, ([run, cursor], [tile]) => {
    const row = k.word.of(run);
    const nextRow = (lane: number): Address => {
      if (lane > 0) k.word.advance(row, laneStep);
      return at(row);
    };
    const forEachColumn = (visit: (address: Address, column: number) => void): void => {
      for (let element = 0; element < tile.lanes / parts.length; element++) {
        const addresses = order.partsAt(cursor, element);
        for (const [i, part] of parts.entries()) visit(addresses[part], element * parts.length + i);
      }
    };
    if (action === "load") {
      const columns = transposed(times(group.lanes, (lane) => f.load(nextRow(lane), tile)));
      forEachColumn((address, column) => f.store(address, columns[column]));
    } else {
      const columns: Reals[] = [];
      forEachColumn((address) => columns.push(scaled(f, f.load(address), scale)));
      for (const [lane, values] of transposed(columns).slice(0, group.lanes).entries())
        f.store(nextRow(lane), values, tile);
    }
  });
}

/** Moves one element of every lane at a time. */
function moveColumns(k: Emitter, f: VectorOps, { action, group, order, scale }: Transfer): void {
  const { pattern, parts, lanes } = group;
  const isInterleaved = pattern === "interleaved columns";
  const access = { lanes, stride: pattern === "strided" ? group.step("lane") : undefined };
  const partStep = isInterleaved ? 4 * lanes : group.step("part");
  const exchanges = isInterleaved ? times(Math.log2(lanes), (bit) => exchangeOf(k, 2 ** bit)) : [];
  const cursors = [induction(group.start, group.step("element")), induction(order.cursorAt(0), order.step)];
  pointerLoop(k, group.elements, cursors, ([element, cursor]) => {
    const inMemory = times(parts, (part) => at(part === 0 ? element : k.word.add(element, partStep)));
    const inBuffer = order.partsAt(cursor).slice(0, parts);
    // The hardware does not prefetch at such strides. The next groups need the lines after these.
    const prefetch = action === "load" ? k.prefetch : k.prefetchForWrite;
    if (pattern !== "strided") for (const { base } of inMemory) prefetch(at(base, CACHE_LINE));
    if (action === "load") {
      const loaded = inMemory.map((address) => f.load(address, access));
      const values = exchanges.reduceRight((pair, exchange) => exchange(pair), loaded);
      for (const [part, address] of inBuffer.entries()) f.store(address, values[part]);
    } else {
      const loaded = inBuffer.map((address) => scaled(f, f.load(address), scale));
      const values = exchanges.reduce((pair, exchange) => exchange(pair), loaded);
      for (const [part, address] of inMemory.entries()) f.store(address, values[part], access);
    }
  });
}

/** Transposes the 2x2 blocks of two vectors whose columns are this far apart. All distances in turn interleave them. */
function exchangeOf({ f32, i32, target }: Emitter, distance: number): (pair: Reals[]) => Reals[] {
  const isFirst = i32.ofLanes(times(target.lanes, (lane) => (lane & distance ? 0 : -1)));
  return (pair) => {
    const [a, b] = pair as Floats[];
    return [f32.select(isFirst, a, f32.swapLanes(b, distance)), f32.select(isFirst, f32.swapLanes(a, distance), b)];
  };
}
