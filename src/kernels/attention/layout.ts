// What the parts of the flash attention kernel share: its configuration, its scratch layout and its arguments.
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

/** Keys per step of the online softmax. */
export const KV_BLOCK = 64;
export const PANEL_VECTORS = 2;
export const SCORE_ROW_BYTES = KV_BLOCK * 4;

/** All that a kernel's code depends on. A row is one query of one head. */
export interface KernelConfig {
  readonly headDim: number;
  readonly valueDim: number;
  readonly keyType: DType;
  readonly valueType: DType;
  readonly maskType: FloatElement | undefined;
  readonly hasMaskScales: boolean;
  readonly hasSoftcap: boolean;
  readonly hasSinks: boolean;
  readonly hasWindow: boolean;
  /** Whether enough rows share each KV block to repay packing it into scratch. Otherwise it is read in place. */
  readonly packed: boolean;
  /** Rows per register tile, which share each load of K or V. Results do not depend on it. */
  readonly tileRows: number;
}

/** The byte offset of each field, and the size of the whole. */
type Offsets<Name extends string> = Readonly<Record<Name | "bytes", number>>;

interface ScratchLayout {
  /** The width of a packed panel, in elements. */
  readonly panel: number;
  /**
   * A row's state between KV blocks: the scaled query and the output accumulator; the running max, the running sum and
   * the rescale factor, a vector each; and four words. It sees the keys from `start`, which may be negative, to below `limit`.
   */
  readonly row: Offsets<"q" | "acc" | "max" | "sum" | "rescale" | "start" | "limit" | "query" | "head">;
  /** Buffers for one KV block. The rows' states follow them. */
  readonly scratch: Offsets<
    | "scores"
    | "partialScores"
    | "keyPanels"
    | "valuePanels"
    | "untransposedKeys"
    | "dequantizedKeys"
    | "dequantizedValues"
  >;
}

export function structLayout<Name extends string>(sizes: Record<Name, number>): Offsets<Name> {
  const offsets: Record<string, number> = {};
  let bytes = 0;
  for (const [name, size] of Object.entries<number>(sizes)) {
    offsets[name] = bytes;
    bytes += size;
  }
  return { ...offsets, bytes: roundUp(bytes, CACHE_LINE) } as Offsets<Name>;
}

export function scratchLayout(
  { lanes }: Target,
  { headDim, valueDim, keyType, valueType, packed, tileRows }: KernelConfig,
): ScratchLayout {
  const panel = PANEL_VECTORS * lanes;
  const vector = lanes * 4;
  const [q, acc] = [headDim, valueDim].map((size) => roundUp(size, panel) * 4);
  const packedKeys = packed ? KV_BLOCK : 0;
  return {
    panel,
    row: structLayout({ q, acc, max: vector, sum: vector, rescale: vector, start: 4, limit: 4, query: 4, head: 4 }),
    scratch: structLayout({
      scores: tileRows * SCORE_ROW_BYTES,
      partialScores: packed ? 0 : tileRows * KV_BLOCK * vector,
      keyPanels: packedKeys * q,
      valuePanels: packedKeys * acc,
      untransposedKeys: packedKeys * q,
      dequantizedKeys: isQuantized(keyType) ? KV_BLOCK * headDim * 4 : 0,
      dequantizedValues: isQuantized(valueType) ? KV_BLOCK * valueDim * 4 : 0,
    }),
  };
}

/**
 * Query `t` sees the keys below both `length` and `limit = lengthFactor * length + firstLimit + t * limitStep`. Under a
 * window, it sees none below `limit - span`.
 */
export const RANGE_PARAMETERS = ["lengthFactor", "firstLimit", "limitStep", "span"] as const;

export type RangeParameter = (typeof RANGE_PARAMETERS)[number];

/** A query's range of keys. Without a window it has no start. Either bound may be negative. */
export function keyRange(
  k: Emitter,
  argumentOf: (name: RangeParameter) => Word,
  { query, length, hasWindow }: { query: Word; length: Word; hasWindow: boolean },
): { start?: Word; limit: Word } {
  const offset = k.word.add(k.word.mul(query, argumentOf("limitStep")), argumentOf("firstLimit"));
  if (!hasWindow) return { limit: k.word.add(offset, length) };
  const limit = k.word.add(offset, k.word.mul(length, argumentOf("lengthFactor")));
  return { start: k.word.sub(limit, argumentOf("span")), limit: k.word.min(limit, length) };
}

/**
 * A call takes consecutive rows of one group, ordered by query and then by head. Pointers are to the group's first
 * head and query, and steps are in bytes. Keys from `capacity` on are in a ring's second turn.
 */
export const PARAMETERS = [
  ...(["rows", "tiles", "firstQuery", "firstHead", "groupSize"] as const),
  ...(["length", "maxLength", "capacity", "scale", "softcap"] as const),
  ...RANGE_PARAMETERS,
  ...(["k", "kStep", "v", "vStep", "maskScales", "maskScalesStep", "sinks", "sinksStep"] as const),
  ...(["q", "qQueryStep", "qHeadStep"] as const),
  ...(["mask", "maskQueryStep", "maskHeadStep"] as const),
  ...(["out", "outQueryStep", "outHeadStep"] as const),
];

export type Parameter = (typeof PARAMETERS)[number];

export interface KernelContext {
  readonly k: Emitter;
  readonly config: KernelConfig;
  readonly layout: ScratchLayout;
}

/** One block of K or of V, with a row of `size` elements for each key. */
export interface KvBlock {
  readonly element: FloatElement;
  readonly size: number;
  readonly start: Word;
  readonly step: Word;
  /** The prefetch distance, in bytes. */
  readonly ahead: Word;
}

export function argument(k: Emitter, name: Parameter): Word {
  return k.argument(PARAMETERS.indexOf(name));
}

export function floatArgument(k: Emitter, name: Parameter): Floats {
  return k.f32.broadcast("f32", k.argumentAddress(PARAMETERS.indexOf(name)));
}

export const inScratch = (k: Emitter, offset: number): Word => k.word.add(k.scratch, offset);

export function vectorBytes(k: Emitter, element: FloatElement = "f32"): number {
  return k.target.lanes * ELEMENT_BYTES[element];
}

export function prefetch(k: Emitter, source: Pick<KvBlock, "element" | "ahead">, cursor: Word, vectors: number): void {
  k.prefetch(at(k.word.add(cursor, source.ahead)), vectors * vectorBytes(k, source.element));
}
