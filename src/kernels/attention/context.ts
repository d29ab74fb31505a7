import {
  at,
  CACHE_LINE,
  ELEMENT_BYTES,
  type Emitter,
  type FloatElement,
  type Floats,
  type Word,
} from "../language/emitter.js";
import type { Design, Layout } from "./design.js";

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
