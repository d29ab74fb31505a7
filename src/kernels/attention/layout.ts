import { roundUp } from "../../base/math.js";
import { type DType, isQuantized } from "../../dtypes/layout.js";
import {
  at,
  CACHE_LINE,
  ELEMENT_BYTES,
  type Emitter,
  type FloatElement,
  type Floats,
  type Target,
  type Word,
} from "../language/emitter.js";

/** How many keys take part in each step of the softmax. */
export const BLOCK = 64;
export const PANEL_VECTORS = 2;
export const SCORE_ROW_BYTES = BLOCK * 4;

/** All that a kernel's code depends on. A row is one query of one head. */
export interface Design {
  readonly depth: number;
  readonly width: number;
  readonly keyType: DType;
  readonly valueType: DType;
  readonly maskType: FloatElement | undefined;
  readonly hasMaskScales: boolean;
  readonly hasSoftcap: boolean;
  readonly hasSinks: boolean;
  /** Whether enough rows share each block to repay rearranging it in scratch. Otherwise it is read where it lies. */
  readonly staged: boolean;
  /** How many rows share each load of a key or a value. A row's result does not depend on it. */
  readonly tileRows: number;
}

/** Whether the sums of a tile fit in registers, with the factors of one step. */
export function tileFits(target: Target, rows: number, vectors: number): boolean {
  const factors = target.hoistsLoads ? rows + vectors : Math.min(rows, vectors) + 1;
  return rows * vectors + factors <= target.vectorRegisters;
}

/** Where each named part starts, and the size of the whole. */
type Offsets<Name extends string> = Readonly<Record<Name | "bytes", number>>;

export interface Layout {
  /** The elements across a panel of a staged block. */
  readonly panel: number;
  /** What a row carries from block to block. `largest`, `total` and `decay` are vectors, and the last three words. */
  readonly row: Offsets<"q" | "mixed" | "largest" | "total" | "decay" | "limit" | "query" | "head">;
  /** The rows follow these. */
  readonly scratch: Offsets<
    "scores" | "partialScores" | "keyPanels" | "valuePanels" | "convertedKeys" | "decodedKeys" | "decodedValues"
  >;
}

function placed<Name extends string>(sizes: Record<Name, number>): Offsets<Name> {
  const offsets: Record<string, number> = {};
  let bytes = 0;
  for (const [name, size] of Object.entries<number>(sizes)) {
    offsets[name] = bytes;
    bytes += size;
  }
  return { ...offsets, bytes: roundUp(bytes, CACHE_LINE) } as Offsets<Name>;
}

export function layOut({ lanes }: Target, { depth, width, keyType, valueType, staged, tileRows }: Design): Layout {
  const panel = PANEL_VECTORS * lanes;
  const vector = lanes * 4;
  const [q, mixed] = [depth, width].map((size) => roundUp(size, panel) * 4);
  const stagedKeys = staged ? BLOCK : 0;
  return {
    panel,
    row: placed({ q, mixed, largest: vector, total: vector, decay: vector, limit: 4, query: 4, head: 4 }),
    scratch: placed({
      scores: tileRows * SCORE_ROW_BYTES,
      partialScores: staged ? 0 : tileRows * BLOCK * vector,
      keyPanels: stagedKeys * q,
      valuePanels: stagedKeys * mixed,
      convertedKeys: stagedKeys * q,
      decodedKeys: isQuantized(keyType) ? BLOCK * depth * 4 : 0,
      decodedValues: isQuantized(valueType) ? BLOCK * width * 4 : 0,
    }),
  };
}

/**
 * A call takes consecutive rows of one group, ordered by query and then by head. Pointers are to the group's first
 * head and query, and steps are in bytes. Query `t` sees the first `length + firstLimit + t * limitStep` keys.
 */
export const PARAMETERS = [
  "rows",
  "tiles",
  "firstQuery",
  "firstHead",
  "groupHeads",
  "length",
  "capacity",
  "firstLimit",
  "limitStep",
  "scale",
  "softcap",
  "k",
  "kStep",
  "v",
  "vStep",
  "maskScales",
  "maskScalesStep",
  "sinks",
  "sinksStep",
  "q",
  "qQueryStep",
  "qHeadStep",
  "mask",
  "maskQueryStep",
  "maskHeadStep",
  "out",
  "outQueryStep",
  "outHeadStep",
] as const;

export type Parameter = (typeof PARAMETERS)[number];

/** What every part of the kernel is written with. */
export interface Context {
  readonly k: Emitter;
  readonly design: Design;
  readonly layout: Layout;
}

/** Keys or values, one to a row, from the first of a block. */
export interface Block {
  readonly element: FloatElement;
  readonly size: number;
  readonly start: Word;
  readonly step: Word;
  /** The bytes from each row to the one to prefetch with it. */
  readonly ahead: Word;
}

export function argument(k: Emitter, name: Parameter): Word {
  return k.argument(PARAMETERS.indexOf(name));
}

export function floatArgument(k: Emitter, name: Parameter): Floats {
  return k.f32.broadcast("f32", k.argumentAddress(PARAMETERS.indexOf(name)));
}

export function vectorBytes(k: Emitter, element: FloatElement = "f32"): number {
  return k.target.lanes * ELEMENT_BYTES[element];
}

export function prefetch(k: Emitter, source: Pick<Block, "element" | "ahead">, cursor: Word, vectors: number): void {
  const ahead = k.word.add(cursor, source.ahead);
  for (let line = 0; line < vectors * vectorBytes(k, source.element); line += CACHE_LINE) k.prefetch(at(ahead, line));
}
