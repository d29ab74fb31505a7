import { GgmlError } from "../../base/errors.js";
import { dataViewOf } from "../../dtypes/codec.js";
import { damaged, type FileInfo, truncated } from "../messages.js";
import {
  FIXED_FORMATS,
  type FixedKind,
  type GgufValue,
  isFixed,
  LIMITS,
  VALUE_KINDS,
  type ValueKind,
} from "./format.js";

/** Thrown within the parser when the header goes on past the bytes at hand, though not past the file. */
export class MoreNeeded {
  readonly byteLength: number;

  constructor(byteLength: number) {
    this.byteLength = byteLength;
  }
}

/** A leading U+FEFF is part of a token, so it is kept. */
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

const JOINED_BYTES = 2 ** 14;

/** The fewest bytes that a value can take. */
function leastBytes(kind: ValueKind): number {
  return isFixed(kind) ? FIXED_FORMATS[kind].bytes : kind === "string" ? 8 : 12;
}

/** Walks a header, checking each step. It turns a big-endian header into a little-endian one, in place. */
export class Cursor {
  position: number;
  /** The part being read, for messages. */
  context = "the header";
  readonly #bytes: Uint8Array;
  readonly #view: DataView;
  readonly #file: FileInfo;
  readonly #swap: boolean;
  #arrayItems = 0;

  constructor(bytes: Uint8Array, position: number, file: FileInfo, swap = false) {
    this.position = position;
    this.#bytes = bytes;
    this.#view = dataViewOf(bytes);
    this.#file = file;
    this.#swap = swap;
  }

  u32(): number {
    return this.#view.getUint32(this.#number(4), true);
  }

  /** Inexact above 2^53, where no check of a size can pass. */
  u64(): number {
    const at = this.#number(8);
    return this.#view.getUint32(at, true) + this.#view.getUint32(at + 4, true) * 2 ** 32;
  }

  string(): string {
    const at = this.#advance(this.u64());
    return decoder.decode(this.#bytes.subarray(at, this.position));
  }

  kind(): ValueKind {
    const id = this.u32();
    if (id >= VALUE_KINDS.length) throw damaged(this.#file, `${this.context} has the unknown value type ${id}`);
    return VALUE_KINDS[id];
  }

  /** Checks that the file has room for `count` things, and that there are no more than `limit`. */
  expect(count: number, bytesEach: number, limit: number, things: string): void {
    const end = this.position + count * bytesEach;
    if (end > this.#file.size) throw truncated(this.#file, `${this.context}, with ${count} ${things},`, end);
    if (count > limit) throw damaged(this.#file, `${this.context} has ${count} ${things}, where at most ${limit} fit`);
  }

  /** Checks a value and passes over it, allocating nothing. */
  skipValue(kind: ValueKind, depth = 0): void {
    if (kind === "string") this.#advance(this.u64());
    else if (kind === "array") this.#skipArray(depth + 1);
    else this.#number(FIXED_FORMATS[kind].bytes);
  }

  /** Decodes a value that `skipValue` has checked. */
  value(kind: ValueKind): GgufValue {
    if (kind === "string") return this.string();
    if (kind !== "array") return FIXED_FORMATS[kind].get(this.#view, this.#number(FIXED_FORMATS[kind].bytes));
    const itemKind = this.kind();
    if (itemKind === "string") return Object.freeze(this.#strings(this.u64()));
    const count = this.u64();
    const items: GgufValue[] = [];
    if (itemKind === "array") for (let i = 0; i < count; i++) items.push(this.value(itemKind));
    else {
      const { get, bytes } = FIXED_FORMATS[itemKind];
      for (let at = this.#advance(count * bytes); at < this.position; at += bytes) items.push(get(this.#view, at));
    }
    return Object.freeze(items);
  }

  /** A call of the decoder costs more than a token's bytes do, so many are decoded at once, with a zero after each. */
  #strings(count: number): string[] {
    const strings: string[] = [];
    const joined = new Uint8Array(Math.min(JOINED_BYTES, 64 * count));
    let length = 0;
    const flush = (): void => {
      if (length > 0) for (const each of decoder.decode(joined.subarray(0, length - 1)).split("\0")) strings.push(each);
      length = 0;
    };
    const bytes = this.#bytes;
    for (let left = count; left > 0; left--) {
      const start = this.#advance(this.u64());
      const end = this.position;
      if (length + end - start >= joined.length) flush();
      let from = start;
      let to = length;
      if (end - start < joined.length) while (from < end && bytes[from] !== 0) joined[to++] = bytes[from++];
      if (from === end) {
        joined[to] = 0;
        length = to + 1;
      } else {
        flush();
        strings.push(decoder.decode(bytes.subarray(start, end)));
      }
    }
    flush();
    return strings;
  }

  #skipArray(depth: number): void {
    if (depth > LIMITS.nesting) throw damaged(this.#file, `${this.context} nests arrays over ${LIMITS.nesting} deep`);
    const kind = this.kind();
    const count = this.u64();
    this.expect(count, leastBytes(kind), LIMITS.arrayItems - this.#arrayItems, "items");
    this.#arrayItems += count;
    if (isFixed(kind) && !this.#swap) this.#advance(count * FIXED_FORMATS[kind].bytes);
    else for (let i = 0; i < count; i++) this.skipValue(kind, depth);
  }

  #number(width: number): number {
    const at = this.#advance(width);
    if (this.#swap) this.#bytes.subarray(at, this.position).reverse();
    return at;
  }

  #advance(length: number): number {
    const at = this.position;
    const end = at + length;
    if (end > this.#file.size) throw truncated(this.#file, this.context, end);
    if (end > LIMITS.headerBytes) {
      throw damaged(this.#file, `${this.context} ends at byte ${end}, past the limit of ${LIMITS.headerBytes}`);
    }
    if (end > this.#bytes.length) throw new MoreNeeded(end);
    this.position = end;
    return at;
  }
}

const encoder = new TextEncoder();

/** Builds a header, or part of one, in little-endian order. */
export class ByteWriter {
  #bytes = new Uint8Array(64);
  #view = dataViewOf(this.#bytes);
  #length = 0;

  bytes(bytes: Uint8Array): void {
    const at = this.#reserve(bytes.length);
    this.#bytes.set(bytes, at);
  }

  fixed(kind: FixedKind, value: number | bigint | boolean): void {
    const at = this.#reserve(FIXED_FORMATS[kind].bytes);
    FIXED_FORMATS[kind].set(this.#view, at, value);
  }

  kind(kind: ValueKind): void {
    this.fixed("u32", VALUE_KINDS.indexOf(kind));
  }

  string(text: string): void {
    const bytes = encoder.encode(text);
    this.fixed("u64", bytes.length);
    this.bytes(bytes);
  }

  finish(): Uint8Array {
    return this.#bytes.slice(0, this.#length);
  }

  #reserve(count: number): number {
    const at = this.#length;
    this.#length += count;
    if (this.#length > LIMITS.headerBytes) {
      throw new GgmlError("ARGUMENT", `metadata may take ${LIMITS.headerBytes} bytes; store large data as a tensor`);
    }
    if (this.#length > this.#bytes.length) {
      const grown = new Uint8Array(Math.max(this.#length, 2 * this.#bytes.length));
      grown.set(this.#bytes);
      this.#bytes = grown;
      this.#view = dataViewOf(grown);
    }
    return at;
  }
}
