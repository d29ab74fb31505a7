import { GgmlError } from "../../base/errors.js";
import { dataViewOf } from "../../dtypes/codec.js";
import { FIXED_FORMATS, type FixedKind, LIMITS, VALUE_KINDS, type ValueKind } from "./value-types.js";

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
