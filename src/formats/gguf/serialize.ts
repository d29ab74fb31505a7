// Reads and writes the primitives of a GGUF header: numbers, strings and arrays. Every read is bounds-checked.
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

/** A leading U+FEFF is part of a token, so it is kept. */
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

const STRING_BATCH_BYTES = 2 ** 14;

const encoder = new TextEncoder();

/** Thrown inside the parser when the header continues past the bytes read so far, but not past the end of the file. */
export class NeedMoreBytes {
  readonly byteLength: number;

  constructor(byteLength: number) {
    this.byteLength = byteLength;
  }
}

/** A bounds-checked reader. With `swap`, it byte-swaps a big-endian header to little-endian in place as it advances. */
export class Cursor {
  position: number;
  /** What is being read, for error messages. */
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
    return this.#view.getUint32(this.#advanceNumber(4), true);
  }

  /** Inexact above 2^53, but any such value fails the size checks. */
  u64(): number {
    const at = this.#advanceNumber(8);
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

  /** Checks that `count` items fit in the rest of the file, and do not exceed `limit`. */
  checkCount(count: number, bytesEach: number, limit: number, noun: string): void {
    const end = this.position + count * bytesEach;
    if (end > this.#file.size) throw truncated(this.#file, `${this.context}, with ${count} ${noun},`, end);
    if (count > limit) throw damaged(this.#file, `${this.context} has ${count} ${noun}, where at most ${limit} fit`);
  }

  /** Validates a value and skips it, allocating nothing. */
  skipValue(kind: ValueKind, depth = 0): void {
    if (kind === "string") this.#advance(this.u64());
    else if (kind === "array") this.#skipArray(depth + 1);
    else this.#advanceNumber(FIXED_FORMATS[kind].bytes);
  }

  /** Decodes a value that `skipValue` has validated. */
  value(kind: ValueKind): GgufValue {
    if (kind === "string") return this.string();
    if (kind !== "array") return FIXED_FORMATS[kind].get(this.#view, this.#advanceNumber(FIXED_FORMATS[kind].bytes));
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

  /**
   * A `TextDecoder` call costs more than decoding one token, so strings are decoded in NUL-separated batches. A string
   * that contains a NUL, or exceeds a batch, is decoded alone.
   */
  #strings(count: number): string[] {
    const strings: string[] = [];
    const batch = new Uint8Array(Math.min(STRING_BATCH_BYTES, 64 * count));
    let length = 0;
    const flush = (): void => {
      if (length > 0) for (const each of decoder.decode(batch.subarray(0, length - 1)).split("\0")) strings.push(each);
      length = 0;
    };
    const bytes = this.#bytes;
    for (let left = count; left > 0; left--) {
      const start = this.#advance(this.u64());
      const end = this.position;
      if (length + end - start >= batch.length) flush();
      let from = start;
      let to = length;
      if (end - start < batch.length) while (from < end && bytes[from] !== 0) batch[to++] = bytes[from++];
      if (from === end) {
        batch[to] = 0;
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
    this.checkCount(count, minValueBytes(kind), LIMITS.arrayItems - this.#arrayItems, "items");
    this.#arrayItems += count;
    if (isFixed(kind) && !this.#swap) this.#advance(count * FIXED_FORMATS[kind].bytes);
    else {
      const skipped = kind === "string" && !this.#swap ? this.#skipStringsAtHand(count) : 0;
      for (let i = skipped; i < count; i++) this.skipValue(kind, depth);
    }
  }

  /** The fast path for a vocabulary: skips up to `count` strings that are plainly in bounds, and returns how many. */
  #skipStringsAtHand(count: number): number {
    const view = this.#view;
    const limit = Math.min(this.#bytes.length, this.#file.size, LIMITS.headerBytes);
    let skipped = 0;
    for (let at = this.position; skipped < count && at + 8 <= limit; skipped++) {
      const end = at + 8 + view.getUint32(at, true);
      if (end > limit || view.getUint32(at + 4, true) !== 0) break;
      this.position = at = end;
    }
    return skipped;
  }

  #advanceNumber(width: number): number {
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
    if (end > this.#bytes.length) throw new NeedMoreBytes(end);
    this.position = end;
    return at;
  }
}

/** The size of a scalar, or of an empty string or array. */
function minValueBytes(kind: ValueKind): number {
  return isFixed(kind) ? FIXED_FORMATS[kind].bytes : kind === "string" ? 8 : 12;
}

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
