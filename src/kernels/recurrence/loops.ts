/**
 * The loops that the recurrences' forward and backward kernels share.
 *
 * A head's state is a matrix with a row for each value and a column for each key, and its rows never mix. So a kernel
 * takes a block of rows that fits L1 through all the tokens. For each token it makes a pass or two over the block, a
 * tile of four rows at a time, with lanes along the keys. The state is never transposed, and a row's arithmetic does
 * not depend on where its block or its sequence starts.
 */
import { at, CACHE_LINE, type Emitter, type Floats, type Word, type WordLike } from "../language/emitter.js";
import { induction, type MemoryRef, nestCall, pointerLoop, times, vectorLoop } from "../loops.js";
import type { Call } from "../task.js";

/** ops/linear-recurrence.ts defines each. */
export type RecurrenceForm = "linear" | "rwkv6" | "delta" | "rwkv7" | "selective";

/** No target has fewer lanes, so a number for each row of a tile fits one vector. */
export const TILE_ROWS = 4;

/** All that a kernel's code depends on. */
export interface RecurrenceConfig {
  readonly form: RecurrenceForm;
  readonly keySize: number;
  readonly hasScalarDecay: boolean;
  /** `TILE_ROWS`, or fewer for a head's last rows. */
  readonly tileRows: number;
}

/** What a stream holds for one token: a number for the head, or one for each key, row or element of the state. */
export type Extent = "head" | "key" | "row" | "element";

/** The memory that kernels walk through. A `d` marks a gradient. */
const EXTENTS = {
  /** The initial state, and the state before and after a token. */
  state: "element",
  previous: "element",
  next: "element",
  queries: "key",
  keys: "key",
  values: "row",
  decay: "key",
  beta: "head",
  a: "key",
  b: "key",
  steps: "row",
  rates: "element",
  output: "row",
  /** In scratch: what the state recalls for a key, and what the delta rule writes in the values' place. */
  recalled: "row",
  written: "row",
  dRecalled: "row",
  dOutput: "row",
  dFinal: "element",
  dState: "element",
  dQueries: "key",
  dKeys: "key",
  dValues: "row",
  dDecay: "key",
  dBeta: "row",
  dA: "key",
  dB: "key",
  dSteps: "row",
  dRates: "element",
} as const satisfies Record<string, Extent>;

export type StreamName = keyof typeof EXTENTS;

export function extentOf(name: StreamName, hasScalarDecay: boolean): Extent {
  return name === "decay" && hasScalarDecay ? "head" : EXTENTS[name];
}

/** Where a stream starts, and its strides in bytes. Within a token it is dense. */
export interface Stream {
  readonly start: MemoryRef;
  readonly itemStep: number;
  readonly blockStep: number;
  readonly tokenStep: number;
}

/** Equal blocks of one head's rows, in some items of the batch. */
export interface Blocks {
  readonly items: number;
  readonly blocks: number;
  /** In each block. */
  readonly tiles: number;
  readonly streams: Readonly<Partial<Record<StreamName, Stream>>>;
}

/** A call that runs `body` for each block. The key must determine which streams there are. */
export function blocksCall<Name extends string>(
  key: string,
  config: RecurrenceConfig,
  { items, blocks, tiles, streams }: Blocks,
  values: Readonly<Record<Name, number>>,
  body: (block: Block, value: (name: Name) => Word) => void,
): Call {
  const names = Object.keys(streams) as StreamName[];
  const all: Stream[] = Object.values(streams);
  const tokenSteps = Object.fromEntries(names.map((name, i) => [name, all[i].tokenStep])) as Record<StreamName, number>;
  return nestCall<Name | StreamName | "tiles">({
    key: `${key} ${config.form} ${config.tileRows}x${config.keySize} scalarDecay=${config.hasScalarDecay}`,
    pointers: all.map(({ start }) => start),
    loops: [
      { count: items, steps: all.map(({ itemStep }) => itemStep) },
      { count: blocks, steps: all.map(({ blockStep }) => blockStep) },
    ],
    values: { ...values, ...tokenSteps, tiles },
    body(k, starts, value) {
      const cursors = new Map(names.map((name, i) => [name, k.word.of(starts[i])]));
      body(new Block(k, config, cursors, value), value);
    },
  });
}

type Cursors = ReadonlyMap<StreamName, Word>;

const cursorOf = (cursors: Cursors, name: StreamName): Word => cursors.get(name) as Word;

/** The stride from one token to the next is too long for hardware prefetchers. */
const PREFETCH = { tokens: 2, maxBytes: 1024 };

/** A block of rows at the current token. Its methods ignore the names of streams that the kernel lacks. */
export class Block {
  readonly k: Emitter;
  readonly config: RecurrenceConfig;
  readonly #cursors: Cursors;
  readonly #value: (name: StreamName | "tiles") => Word;

  constructor(k: Emitter, config: RecurrenceConfig, cursors: Cursors, value: (name: StreamName | "tiles") => Word) {
    this.k = k;
    this.config = config;
    this.#cursors = cursors;
    this.#value = value;
  }

  cursor(name: StreamName): Word {
    return cursorOf(this.#cursors, name);
  }

  present(names: readonly StreamName[], ...extents: Extent[]): StreamName[] {
    const fits = (name: StreamName): boolean => extents.includes(extentOf(name, this.config.hasScalarDecay));
    return names.filter((name) => this.#cursors.has(name) && (extents.length === 0 || fits(name)));
  }

  /** Moves these streams by some tokens. */
  advance(names: readonly StreamName[], tokens: number): void {
    for (const name of this.present(names)) this.k.word.advance(this.cursor(name), this.#bytes(name, tokens));
  }

  /** Prefetches a later token of these streams, or with a direction of -1 an earlier one. */
  prefetch(names: readonly StreamName[], direction: 1 | -1): void {
    const { k, config } = this;
    const ahead = (name: StreamName): Word =>
      k.word.add(this.cursor(name), this.#bytes(name, direction * PREFETCH.tokens));
    const keyBytes = Math.min(4 * config.keySize, PREFETCH.maxBytes);
    for (const name of this.present(names, "head")) k.prefetch(at(ahead(name)));
    for (const name of this.present(names, "key")) k.prefetch(at(ahead(name)), keyBytes);
    const rows = this.present(names, "row").map((name) => induction(ahead(name), CACHE_LINE));
    // A cache line holds four tiles, and the block may start within one.
    const lines = k.word.shiftRight(k.word.add(this.#value("tiles"), 6), 2);
    pointerLoop(k, lines, rows, (cursors) => {
      for (const cursor of cursors) k.prefetch(at(cursor));
    });
  }

  /** A pass over the block's tiles, which may use these streams. */
  eachTile(names: readonly StreamName[], body: (tile: Tile) => void, count: WordLike = this.#value("tiles")): void {
    const { k, config } = this;
    const [rows, elements] = [this.present(names, "row"), this.present(names, "element")];
    const moving = [...rows, ...elements];
    const inductions = moving.map((name, i) =>
      induction(this.cursor(name), 4 * config.tileRows * (i < rows.length ? 1 : config.keySize)),
    );
    pointerLoop(k, count, inductions, (moved) => {
      const cursors = new Map([...this.#cursors, ...moving.map((name, i) => [name, moved[i]] as const)]);
      body(new Tile(k, config, cursors, [...this.present(names, "key"), ...elements]));
    });
  }

  #bytes(name: StreamName, tokens: number): Word {
    return tokens === 1 ? this.#value(name) : this.k.word.mul(this.#value(name), tokens);
  }
}

/** One vector of a tile's columns. Lanes past the last key load as zeros. */
export interface Columns {
  /** Its position in the unrolled loop. */
  readonly index: number;
  load(name: StreamName, row?: number): Floats;
  store(name: StreamName, value: Floats, row?: number): void;
  /** Prefetches what follows a row by this many bytes, once for each cache line. */
  prefetch(name: StreamName, row: number, distance: number): void;
}

export class Tile {
  readonly rows: readonly number[];
  readonly #k: Emitter;
  readonly #keySize: number;
  readonly #cursors: Cursors;
  readonly #alongKeys: readonly StreamName[];

  constructor(k: Emitter, config: RecurrenceConfig, cursors: Cursors, alongKeys: readonly StreamName[]) {
    this.rows = times(config.tileRows, (row) => row);
    this.#k = k;
    this.#keySize = config.keySize;
    this.#cursors = cursors;
    this.#alongKeys = alongKeys;
  }

  /** One row's number, or the head's, in every lane. */
  broadcast(name: StreamName, row = 0): Floats {
    return this.#k.f32.broadcast("f32", at(cursorOf(this.#cursors, name), 4 * row));
  }

  /** Each row's `broadcast`: held in registers, or else loaded again at each use. */
  broadcasts(name: StreamName, isHeld = true): (row: number) => Floats {
    const held = isHeld ? this.rows.map((row) => this.broadcast(name, row)) : undefined;
    return (row) => held?.[row] ?? this.broadcast(name, row);
  }

  /** The rows' numbers, one in each lane. */
  load(name: StreamName): Floats {
    return this.#k.f32.load("f32", at(cursorOf(this.#cursors, name)), { lanes: this.rows.length });
  }

  store(name: StreamName, value: Floats): void {
    this.#k.f32.store("f32", at(cursorOf(this.#cursors, name)), value, { lanes: this.rows.length });
  }

  accumulators(): Floats[] {
    return this.rows.map(() => this.#k.f32.of(0));
  }

  /** The horizontal sum of each row's accumulator, one in each lane. Every row's lanes are added in the same order. */
  sums(accumulators: readonly Floats[]): Floats {
    const { f32, i32, target } = this.#k;
    const fold = (x: Floats, y: Floats, run: 1 | 2): Floats => {
      const [low, high] = [0, 1].map((half) => f32.fromBits(i32.zip(i32.bitsOf(x), i32.bitsOf(y), run, half)));
      return f32.add(low, high);
    };
    const [a, b = a, c, d = c] = accumulators;
    const first = fold(a, b, 1);
    let sums = fold(first, c ? fold(c, d, 1) : first, 2);
    for (let distance = target.lanes / 2; distance >= TILE_ROWS; distance /= 2) {
      sums = f32.add(sums, f32.swapLanes(sums, distance));
    }
    return sums;
  }

  /** Loops along the keys. */
  eachVector(unroll: number, body: (columns: Columns) => void): void {
    const k = this.#k;
    const vectorBytes = 4 * k.target.lanes;
    const inductions = this.#alongKeys.map((name) => induction(cursorOf(this.#cursors, name), unroll * vectorBytes));
    vectorLoop(k, this.#keySize, unroll, inductions, (cursors, vectors) => {
      for (const [index, access] of vectors.entries()) {
        const address = (name: StreamName, row = 0, distance = 0): ReturnType<typeof at> =>
          at(cursors[this.#alongKeys.indexOf(name)], 4 * row * this.#keySize + index * vectorBytes + distance);
        body({
          index,
          load: (name, row) => k.f32.load("f32", address(name, row), access),
          store: (name, value, row) => k.f32.store("f32", address(name, row), value, access),
          prefetch(name, row, distance) {
            if ((index * vectorBytes) % CACHE_LINE === 0) k.prefetch(address(name, row, distance));
          },
        });
      }
    });
  }
}
